//! A failing source costs time only.

use crate::harness::{Mount, names, testbed_with, wait_until};
use aicache::testbed::{Content, Counters, Faults, Series, Testbed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

const SAMPLE: u64 = 114_660;

fn everything_reads_exactly(faults: Faults) -> Counters {
    let series = Series::new(200, SAMPLE);
    let testbed = testbed_with(&series);
    let large = Content::Generated {
        seed: 1,
        size: 12 << 20,
    };
    testbed.put("large", large.clone());
    testbed.set_faults(faults);
    let mount = Mount::s3(&testbed, &[]);
    let order = series.shuffled(0);
    mount.plan(&series, &order[..100]);
    mount.read_samples(&series, &order, 8);
    assert!(large.matches(&mount.read("large")));
    assert_eq!(mount.stat("/reads/errors"), 0);
    testbed.counters()
}

#[test]
fn throttling_and_cut_bodies_cause_no_error() {
    let counters = everything_reads_exactly(Faults {
        throttle_share: 0.1,
        cut_share: 0.05,
        ..Faults::default()
    });
    assert!(counters.throttled > 0 && counters.broken > 0);
}

#[test]
fn bodies_that_stall_for_ever_are_fetched_another_way() {
    assert!(
        everything_reads_exactly(Faults {
            stall_share: 0.03,
            ..Faults::default()
        })
        .broken
            > 0
    );
}

#[test]
fn servers_that_ignore_ranges_or_give_no_etags_cause_no_wrong_byte() {
    everything_reads_exactly(Faults {
        ignore_range: true,
        ignore_if_match: true,
        ..Faults::default()
    });
    everything_reads_exactly(Faults {
        no_etags: true,
        ..Faults::default()
    });
}

#[test]
fn five_hundred_hung_reads_block_no_hit_and_finish_after_recovery() {
    let series = Series::new(501, 20_000);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    mount.read_samples(&series, &[500], 1);
    testbed.set_faults(Faults {
        hang: true,
        reads_only: true,
        ..Faults::default()
    });
    thread::scope(|scope| {
        scope.spawn(|| mount.read_samples(&series, &Vec::from_iter(0..500), 500));
        let _recovery = Recovery(&testbed);
        wait_until("all 500 wait", || mount.stat("/reads/waiting") >= 500);
        mount.read_samples(&series, &[500], 1);
        assert_eq!(
            mount.path(series.key(7)).metadata().unwrap().len(),
            series.size
        );
    });
}

/// Ends the faults when dropped, so that a failed test leaves no reader waiting.
struct Recovery<'a>(&'a Testbed);

impl Drop for Recovery<'_> {
    fn drop(&mut self) {
        self.0.set_faults(Faults::default());
    }
}

#[test]
fn while_the_source_is_gone_cached_files_are_served_and_others_wait() {
    for fault in [
        Faults {
            down: true,
            ..Faults::default()
        },
        Faults {
            hang: true,
            ..Faults::default()
        },
    ] {
        let series = Series {
            directories: 1,
            ..Series::new(2, SAMPLE)
        };
        let testbed = testbed_with(&series);
        let mount = Mount::s3(&testbed, &["--metadata-ttl", "100ms"]);
        mount.read_samples(&series, &[0], 1);
        assert_eq!(names(&mount.path("class0000")).len(), 2);
        testbed.set_faults(fault);
        thread::scope(|scope| {
            let _recovery = Recovery(&testbed);
            let waiter = scope.spawn(|| mount.read_samples(&series, &[1], 1));
            wait_until("the stats say so", || {
                mount.read_samples(&series, &[0], 1);
                mount.stats()["source"]["reachable"] == false
            });
            mount.read_samples(&series, &[0], 1);
            assert_eq!(names(&mount.path("class0000")).len(), 2);
            assert!(!waiter.is_finished());
        });
        wait_until("the source is back", || {
            mount.stats()["source"]["reachable"] == true
        });
    }
}

#[test]
fn a_read_fails_after_the_source_timeout_and_the_next_one_works() {
    let series = Series::new(1, SAMPLE);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &["--source-timeout", "1s"]);
    testbed.set_faults(Faults {
        down: true,
        reads_only: true,
        ..Faults::default()
    });
    let error = fs::read(mount.path(series.key(0))).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    testbed.set_faults(Faults::default());
    mount.read_samples(&series, &[0], 1);
}

fn cat(mount: &Mount, key: &str) -> Child {
    Command::new("cat")
        .arg(mount.path(key))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

#[test]
fn a_reader_that_waits_for_a_name_or_for_bytes_can_be_killed() {
    for (size, reads_only) in [(SAMPLE, false), (SAMPLE, true), (100, true)] {
        let series = Series::new(1, size);
        let testbed = testbed_with(&series);
        let mount = Mount::s3(&testbed, &[]);
        let _recovery = Recovery(&testbed);
        testbed.set_faults(Faults {
            hang: true,
            reads_only,
            ..Faults::default()
        });
        let mut reader = cat(&mount, &series.key(0));
        wait_until("the reader waits", || testbed.counters().hung > 0);
        reader.kill().unwrap();
        wait_until("the reader is dead", || {
            reader.try_wait().unwrap().is_some()
        });
    }
}

#[test]
fn signals_to_a_waiting_reader_cause_no_error() {
    for reads_only in [false, true] {
        let series = Series::new(1, 100);
        let testbed = testbed_with(&series);
        let mount = Mount::s3(&testbed, &[]);
        testbed.set_faults(Faults {
            down: true,
            reads_only,
            ..Faults::default()
        });
        let reader = cat(&mount, &series.key(0));
        for signal in [Signal::SIGSTOP, Signal::SIGCONT] {
            let attempts = || match testbed.counters() {
                counters if reads_only => counters.reads,
                counters => counters.requests(),
            };
            let before = attempts();
            wait_until("the source is asked again", || attempts() > before + 1);
            kill(Pid::from_raw(reader.id() as i32), signal).unwrap();
        }
        testbed.set_faults(Faults::default());
        assert!(
            series
                .content(0)
                .matches(&reader.wait_with_output().unwrap().stdout)
        );
    }
}

#[test]
fn a_hung_directory_source_blocks_no_hit_and_no_unmount() {
    let series = Series::new(2, SAMPLE);
    let testbed = testbed_with(&series);
    let source = tempfile::tempdir().unwrap();
    let _directory = testbed.mount_directory(source.path()).unwrap();
    let mount = Mount::directory(source.path(), &[]);
    let _recovery = Recovery(&testbed);
    mount.read_samples(&series, &[0], 1);
    testbed.set_faults(Faults {
        hang: true,
        ..Faults::default()
    });
    let mut reader = cat(&mount, &series.key(1));
    wait_until("the reader waits", || testbed.counters().hung > 0);
    mount.read_samples(&series, &[0], 1);
    reader.kill().unwrap();
    wait_until("the reader is dead", || {
        reader.try_wait().unwrap().is_some()
    });
    mount.umount();
}
