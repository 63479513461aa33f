//! `warm`, `evict` and `--source-bandwidth`.

use crate::harness::{Mount, aicache, fail, succeed, testbed_with, wait_until};
use aicache::testbed::{Faults, Series, Testbed};
use std::process::{Command, Stdio};

const SAMPLE: u64 = 114_660;
const SMALL: [&str; 4] = ["--ram-size", "8MiB", "--cache-size", "16MiB"];

fn series(prefix: &str, count: u64) -> Series {
    Series {
        prefix: prefix.into(),
        ..Series::new(count, SAMPLE)
    }
}

fn on(mount: &Mount, arguments: &[&str], path: &str) -> Command {
    let mut command = aicache();
    command.args(arguments).arg(mount.path(path));
    command
}

fn order_file(mount: &Mount, series: &Series, order: &[u64]) -> String {
    let lines: String = order
        .iter()
        .map(|&index| series.key(index) + "\n")
        .collect();
    mount.scratch_file("order", lines).to_str().unwrap().into()
}

fn set_down(testbed: &Testbed, down: bool) {
    testbed.set_faults(Faults {
        down,
        ..Faults::default()
    });
}

#[test]
fn what_was_warmed_is_on_disk_and_reads_with_the_source_gone() {
    let (series, large) = (
        series("", 80),
        Series {
            prefix: "large/".into(),
            ..Series::new(1, 5 << 20)
        },
    );
    let testbed = testbed_with(&series);
    testbed.generate(&large);
    let mount = Mount::s3(
        &testbed,
        &[&SMALL[..], &["--metadata-ttl", "200ms"]].concat(),
    );
    fail(&mut on(&mount, &["warm", "--check"], ""));
    assert_eq!(testbed.counters().body_bytes, 0);
    assert!(succeed(&mut mount.subcommand("warm")).starts_with("81 of 81 files"));
    set_down(&testbed, true);
    crate::processes::replace_server(
        &mount,
        crate::processes::server(&mount),
        nix::sys::signal::SIGKILL,
    );
    mount.read_samples(&series, &series.shuffled(0), 4);
    mount.read_samples(&large, &[0], 1);
    wait_until("the names have expired and the outage shows", || {
        succeed(&mut on(&mount, &["warm", "--check"], ""));
        mount.stats()["source"]["reachable"] == false
    });
    assert_eq!(
        testbed.counters().body_bytes,
        series.total_bytes() + large.total_bytes()
    );
}

#[test]
fn a_set_that_cannot_fit_fails_at_once_unless_its_beginning_will_do() {
    let series = series("", 300);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &SMALL);
    let message = fail(&mut mount.subcommand("warm"));
    assert!(
        message.contains("32.8 MiB") && message.contains("15.8 MiB"),
        "{message}"
    );
    assert_eq!(testbed.counters().body_bytes, 0);
    let order = series.shuffled(0);
    let file = order_file(&mount, &series, &order);
    assert!(
        succeed(&mut on(
            &mount,
            &["warm", "--what-fits", "--order", &file],
            ""
        ))
        .contains("do not fit")
    );
    let file = order_file(&mount, &series, &order[..130]);
    succeed(&mut on(&mount, &["warm", "--check", "--order", &file], ""));
}

#[test]
fn a_pin_outlasts_other_reads_and_remounts_until_it_is_evicted() {
    let (pinned, other) = (series("pinned/", 60), series("other/", 400));
    let testbed = testbed_with(&pinned);
    testbed.generate(&other);
    let mount = Mount::s3(&testbed, &SMALL);
    succeed(&mut on(&mount, &["warm", "--pin"], "pinned"));
    for epoch in 0..2 {
        mount.remount();
        mount.read_samples(&other, &other.shuffled(epoch), 4);
        succeed(&mut on(&mount, &["warm", "--check"], "pinned"));
    }
    let file = order_file(&mount, &other, &other.shuffled(0)[..120]);
    let mut warm_other = on(&mount, &["warm", "--order", &file], "");
    assert!(fail(&mut warm_other).contains("pinned"));
    mount.remount();
    assert!(succeed(&mut on(&mount, &["evict"], "pinned")).contains("6.6 MiB"));
    mount.remount();
    assert_eq!(mount.stat("/disk/pinned_bytes"), 0);
    fail(&mut on(&mount, &["warm", "--check"], "pinned"));
    succeed(&mut warm_other);
}

#[test]
fn shards_split_the_work_without_gap_or_overlap() {
    let series = series("", 90);
    let testbed = testbed_with(&series);
    for shard in ["0/3", "1/3", "2/3"] {
        let before = testbed.counters().body_bytes;
        succeed(&mut on(
            &Mount::s3(&testbed, &SMALL),
            &["warm", "--shard", shard],
            "",
        ));
        assert!(testbed.counters().body_bytes - before > 15 * SAMPLE);
    }
    assert!((0..90).all(|index| testbed.counters().bytes_of(&series.key(index)) == SAMPLE));
}

#[test]
fn an_interrupted_warm_up_resumes() {
    let (first, second) = (series("a/", 20), series("b/", 20));
    let testbed = testbed_with(&first);
    testbed.generate(&second);
    let mount = Mount::s3(&testbed, &SMALL);
    testbed.set_faults(Faults {
        prefix: "b/".into(),
        reads_only: true,
        down: true,
        ..Faults::default()
    });
    let mut warm = mount
        .subcommand("warm")
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("half is on disk", || {
        mount.stat("/disk/written_bytes") == first.total_bytes()
    });
    warm.kill().unwrap();
    warm.wait().unwrap();
    mount.remount();
    set_down(&testbed, false);
    succeed(&mut mount.subcommand("warm"));
    assert_eq!(testbed.counters().body_bytes, 40 * SAMPLE);
}

#[test]
fn under_a_bandwidth_cap_a_reader_goes_before_a_warm_up() {
    let (waiting, wanted) = (series("warm/", 120), series("read/", 3));
    let testbed = testbed_with(&waiting);
    testbed.generate(&wanted);
    let mount = Mount::s3(
        &testbed,
        &[&SMALL[..], &["--source-bandwidth", "300kB/s"]].concat(),
    );
    let mut warm = on(&mount, &["warm"], "warm")
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the warm-up has begun", || {
        testbed.counters().body_bytes > 0
    });
    mount.read_samples(&wanted, &[0, 1, 2], 1);
    assert!(testbed.counters().body_bytes < waiting.total_bytes() / 2);
    warm.kill().unwrap();
    warm.wait().unwrap();
}
