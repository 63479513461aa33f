//! A crash or an upgrade of the serving process is a pause, not an error.

use crate::harness::{
    Mount, drop_from_page_cache, is_mounted, names, succeed, testbed_with, wait_until,
};
use crate::lifecycle::small_dataset;
use crate::mapping::Mapping;
use crate::processes::{
    isolated_shell, log, replace_server, server, supervisor, through, wait_for_exit,
};
use aicache::control::{Client, Request};
use aicache::testbed::{Faults, Link, Series, Testbed};
use nix::sys::signal::{Signal, kill};
use parking_lot::Mutex;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Ends the readers however the test ends.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `disturb` under readers of every kind, each of which checks all that it gets.
fn under_readers(mount: &Mount, series: &Series, disturb: impl FnOnce()) {
    let (stopped, longest) = (AtomicBool::new(false), Mutex::new(Duration::ZERO));
    let repeat = |step: &mut dyn FnMut(u64)| {
        for round in (0..).take_while(|_| !stopped.load(Relaxed)) {
            let start = Instant::now();
            step(round);
            let took = start.elapsed();
            let mut longest = longest.lock();
            *longest = took.max(*longest);
        }
    };
    let directory = mount.path(series.key(0)).parent().unwrap().to_owned();
    let listing = names(&directory);
    let mut shell = shell_inside(mount, series);
    let (mut requests, answers) = (shell.stdin.take().unwrap(), shell.stdout.take().unwrap());
    let mut answers = BufReader::new(answers).lines();
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            repeat(&mut |round| mount.read_samples(series, &[4 + round % (series.count - 4)], 1))
        });
        scope.spawn(|| {
            let path = mount.path(series.key(1));
            let (file, mut bytes) = (File::open(&path).unwrap(), vec![0; series.size as usize]);
            repeat(&mut |_| {
                file.read_exact_at(&mut bytes, 0).unwrap();
                assert!(series.content(1).matches(&bytes));
                drop_from_page_cache(&path);
            });
        });
        scope.spawn(|| {
            let path = mount.path(series.key(2));
            let mut map = Mapping::of(&File::open(&path).unwrap());
            repeat(&mut |_| {
                assert!(series.content(2).matches(&map));
                map.drop_pages();
                drop_from_page_cache(&path);
            });
        });
        scope.spawn(|| {
            let (mut stream, mut seen) = (fs::read_dir(&directory).unwrap(), Vec::new());
            repeat(&mut |_| match stream.next() {
                Some(entry) => seen.push(entry.unwrap().file_name().into_string().unwrap()),
                None => {
                    seen.sort();
                    assert_eq!(std::mem::take(&mut seen), listing);
                    stream = fs::read_dir(&directory).unwrap();
                }
            });
        });
        scope.spawn(|| {
            repeat(&mut |_| {
                writeln!(requests).unwrap();
                assert_eq!(answers.next().unwrap().unwrap(), "same");
            });
        });
        disturb();
    });
    drop(requests);
    assert!(shell.wait().unwrap().success());
    println!("the longest pause was {:?}", longest.into_inner());
}

/// A shell whose working directory is in the mount, and that checks sample 3 for each line of input.
/// As root it sees only a bind mount of that directory, as a container would.
fn shell_inside(mount: &Mount, series: &Series) -> std::process::Child {
    const CHECK: &str = r#"
        here=$(env pwd -P)
        while read -r _; do
            [ "$(env pwd -P)" = "$here" ] && cmp "$1" "$2" && echo same
            dd if="$1" iflag=nocache count=0 status=none
        done
    "#;
    const BIND: &str = r#"mkdir bound; mount --bind "$0" bound; umount -lc "$PWD/mount"; cd bound"#;
    let expected = mount.scratch_file("expected", series.content(3).to_vec());
    let path = mount.path(series.key(3));
    let mut shell = Command::new("sh");
    shell.arg("-euc").arg(format!("cd \"$0\"{CHECK}"));
    if nix::unistd::geteuid().is_root() {
        shell = isolated_shell(mount.scratch.path(), &[BIND, CHECK].concat());
    }
    shell
        .arg(path.parent().unwrap())
        .arg(path.file_name().unwrap())
        .arg(expected);
    shell
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// More than the cache holds, behind a slow link, so that requests are always in flight.
fn slow_dataset() -> (Series, Testbed, Mount) {
    let series = Series {
        directories: 2,
        ..Series::new(2000, 300_000)
    };
    let testbed = testbed_with(&series);
    testbed.set_link(Link::new(5.0, 100_000_000));
    let flags = [
        "--ram-size",
        "16MiB",
        "--cache-size",
        "64MiB",
        "--metadata-ttl",
        "1s",
    ];
    let mount = Mount::prepare_s3(&testbed, "", &flags);
    (series, testbed, mount)
}

fn kill_under_readers(mount: &Mount, series: &Series, kills: usize) {
    under_readers(mount, series, || {
        for _ in 0..kills {
            wait_until("readers are being served", || {
                mount.stat("/source/fetched_bytes") > 0
            });
            replace_server(mount, server(mount), Signal::SIGKILL);
        }
    });
    assert!(log(mount).contains("crash loop"));
}

#[test]
fn a_hundred_kills_give_no_reader_an_error_or_a_wrong_byte() {
    let (series, _testbed, mount) = slow_dataset();
    kill_under_readers(&mount.mounted(), &series, 100);
}

#[test]
fn nor_do_kills_on_a_kernel_that_cannot_resend() {
    let (series, _testbed, mount) = slow_dataset();
    succeed(mount.command().env("AICACHE_FORCE_JOURNAL", "1"));
    kill_under_readers(&mount, &series, 30);
}

#[test]
fn a_restart_needs_no_source_and_keeps_the_disk_cache_and_the_plans() {
    let series = Series::new(20, 100_000);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let order: Vec<u64> = (0..20).collect();
    mount.read_samples(&series, &order, 1);
    mount.remount();
    mount.plan(&series, &order);
    mount.read_samples(&series, &order[..5], 1);
    testbed.set_faults(Faults {
        down: true,
        ..Faults::default()
    });
    replace_server(&mount, server(&mount), Signal::SIGKILL);
    assert_eq!(mount.stat("/plans/0/length"), 20);
    mount.read_samples(&series, &order, 1);
}

#[test]
fn sighup_upgrades_a_live_mount_and_a_broken_binary_changes_nothing() {
    let (series, _testbed, mount) = slow_dataset();
    let binary = mount.scratch.path().join("aicache");
    // Another process writes the file: a descriptor of ours could be inherited, and block the exec.
    let install = |from: &str| {
        succeed(Command::new("install").arg(from).arg(&binary));
        binary.metadata().unwrap().ino()
    };
    let running = || {
        fs::metadata(format!("/proc/{}/exe", server(&mount)))
            .unwrap()
            .ino()
    };
    // The other release differs in one message, which shows whose code is serving.
    const OLD_WORDS: &str = "there is no plan";
    const NEW_WORDS: &str = "no plan is named";
    let mut code = fs::read(env!("CARGO_BIN_EXE_aicache")).unwrap();
    while let Some(at) = memchr::memmem::find(&code, OLD_WORDS.as_bytes()) {
        code[at..at + NEW_WORDS.len()].copy_from_slice(NEW_WORDS.as_bytes());
    }
    let other_release = mount.scratch_file("other release", code);
    let refusal = || {
        let (name, position) = ("none".into(), 0);
        let (client, request) = (
            Client::open(&mount.root),
            Request::Position { name, position },
        );
        let reply = client.unwrap().call::<()>(&request, &[], |_| {});
        reply.unwrap_err().to_string()
    };
    let first = install(env!("CARGO_BIN_EXE_aicache"));
    succeed(&mut through(&binary, &[], &mount.command()));
    under_readers(&mount, &series, || {
        install("/bin/false");
        let before = server(&mount);
        kill(supervisor(&mount), Signal::SIGHUP).unwrap();
        wait_until("the upgrade is refused", || {
            log(&mount).contains("not upgraded")
        });
        assert_eq!(server(&mount), before);
        replace_server(&mount, before, Signal::SIGKILL);
        assert_eq!(running(), first);

        assert!(refusal().contains(OLD_WORDS));

        let second = install(other_release.to_str().unwrap());
        replace_server(&mount, supervisor(&mount), Signal::SIGHUP);
        assert!(refusal().contains(NEW_WORDS));
        replace_server(&mount, server(&mount), Signal::SIGKILL);
        assert_eq!(running(), second);
    });
}

#[test]
fn an_upgrade_keeps_what_was_only_in_ram() {
    let series = Series::new(100, 100_000);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let order: Vec<u64> = (0..100).collect();
    mount.read_samples(&series, &order, 2);
    replace_server(&mount, supervisor(&mount), Signal::SIGHUP);
    mount.read_samples(&series, &order, 2);
    assert_eq!(mount.stat("/source/fetched_bytes"), 0);
}

#[test]
fn when_no_process_can_start_readers_fail_after_the_timeout_and_the_mount_recovers() {
    let (_source, mut mount) = small_dataset();
    mount.set_flag("--source-timeout", "1s");
    mount.mount();
    let (parent, child) = (supervisor(&mount), server(&mount));
    let limit_files = |count: u32| {
        succeed(
            Command::new("prlimit")
                .arg(format!("--pid={parent}"))
                .arg(format!("--nofile={count}:")),
        )
    };
    limit_files(3);
    kill(child, Signal::SIGKILL).unwrap();
    wait_for_exit(child);
    let error = fs::read(mount.path("a")).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    assert!(log(&mount).contains("crash loop"));
    limit_files(1024);
    assert_eq!(mount.read("a"), b"sample");
}

#[test]
fn a_serving_process_that_stops_answering_is_replaced() {
    let (_source, mount) = small_dataset();
    mount.mount();
    kill(server(&mount), Signal::SIGSTOP).unwrap();
    wait_until("it is given up", || {
        log(&mount).contains("stopped answering")
    });
    assert_eq!(mount.read("a"), b"sample");
}

#[test]
fn the_mount_outlives_its_supervisor() {
    let (_source, mount) = small_dataset();
    mount.mount();
    let parent = supervisor(&mount);
    kill(parent, Signal::SIGKILL).unwrap();
    wait_for_exit(parent);
    assert_eq!(mount.read("a"), b"sample");
    mount.umount();
    assert!(!is_mounted(&mount.root));
    File::open(&mount.cache_dir).unwrap().try_lock().unwrap();
}

#[test]
fn the_log_of_a_background_mount_is_private_and_bounded() {
    let (_source, mount) = small_dataset();
    mount.mount();
    let path = mount.cache_dir.join("aicache.log");
    let mut file = File::options().append(true).open(&path).unwrap();
    file.write_all(&[b'\n'; 3 << 20]).unwrap();
    wait_until("the log is cut", || {
        path.metadata().unwrap().len() < 1 << 10
    });
    let previous = path.with_added_extension("1").metadata().unwrap();
    assert_eq!(
        (previous.len(), previous.permissions().mode() & 0o777),
        (512 << 10, 0o600)
    );
}
