//! `--metrics` and `stats --watch`.

use crate::harness::{Mount, fail, is_mounted, testbed_with, wait_until};
use aicache::testbed::Series;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Stdio,
};

fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

fn ask(address: &str, request: &str) -> String {
    let mut connection = TcpStream::connect(address).unwrap();
    connection.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    // A process that is killed may take this connection with it.
    let _ = connection.read_to_string(&mut response);
    response
}

fn metric(address: &str, name: &str) -> Option<f64> {
    let page = ask(address, "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n");
    let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    page.lines().find_map(value)
}

#[test]
fn metrics_count_reads_and_their_port_stays_open_through_a_crash() {
    let series = Series::new(3, 5000);
    let testbed = testbed_with(&series);
    let (_, address) = listener();
    let mount = Mount::s3(&testbed, &["--metrics", &address]);
    let _silent = TcpStream::connect(&address).unwrap();
    assert!(ask(&address, "\0 nonsense\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(ask(&address, "GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    mount.read(series.key(0));
    let fetched = metric(&address, "aicache_source_fetched_bytes_total");
    assert_eq!(fetched, Some(5000.0));

    let started = || metric(&address, "aicache_start_time_seconds");
    let first = started();
    kill(Pid::from_raw(mount.stat("/pid") as i32), Signal::SIGKILL).unwrap();
    wait_until("the next process serves metrics", || started() > first);
    mount.remount();
    assert!(started() > first);
}

#[test]
fn a_metrics_port_in_use_fails_the_mount_in_one_line() {
    let testbed = testbed_with(&Series::new(1, 1));
    let (_taken, address) = listener();
    let mut mount = Mount::prepare_s3(&testbed, "", &[]);
    mount.set_flag("--metrics", &address);
    let error = fail(&mut mount.command());
    assert!(
        error.contains(&address) && error.contains("in use"),
        "{error}"
    );
    assert_eq!(error.lines().count(), 1);
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_watch_ends_with_its_mount() {
    let testbed = testbed_with(&Series::new(1, 1));
    let mount = Mount::s3(&testbed, &[]);
    let mut command = mount.subcommand("stats");
    command.arg("--watch").stdout(Stdio::piped());
    let mut watch = command.stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("IDLE")));
    wait_until("the mount is free", || {
        let output = mount.subcommand("umount").output();
        output.unwrap().status.success()
    });
    assert!(!watch.wait().unwrap().success());
}
