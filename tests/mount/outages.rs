//! A source, a part of one, or an overlay that does not answer holds up only those who need it.

use crate::{
    disks::Disk,
    harness::{Mount, aicache, names, succeed, testbed_with, wait_until},
    processes::{Rescue, Task, isolated_shell, status, within},
};
use aicache::testbed::{Faults, Series, Testbed};
use nix::sys::signal::Signal;
use std::{
    fs,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

/// The promises are 4 s and 2 s. These leave room for a machine that runs other tests too.
const ONE_WAIT: Duration = Duration::from_secs(8);
const KILLED: Duration = Duration::from_secs(5);

fn run(program: &str, paths: impl IntoIterator<Item = PathBuf>) -> Task {
    Task::spawn(Command::new(program).args(paths))
}

#[track_caller]
fn reads_soon(paths: impl IntoIterator<Item = PathBuf>) {
    let mut reader = run("cat", paths);
    within(ONE_WAIT, "the files are read", || reader.status().is_some());
    assert!(reader.has_succeeded());
}

#[track_caller]
fn dies_soon(mut task: Task) {
    assert!(task.status().is_none(), "{} did not wait", task.command);
    task.signal(Signal::SIGKILL);
    within(KILLED, "it is gone", || task.status().is_some());
}

fn wait_until_blocked(task: &Task) {
    let (mut since, pid) = (Instant::now(), task.pid());
    wait_until("it has been asleep for a while", || {
        if status(pid, "State:").is_some_and(|state| state.starts_with('R')) {
            since = Instant::now();
        }
        since.elapsed() > Duration::from_millis(300)
    });
}

/// What starts with `prefix` gets no answer until this is dropped.
struct Outage<'a>(&'a Testbed);

impl<'a> Outage<'a> {
    fn of(testbed: &'a Testbed, prefix: &str, reads_only: bool) -> Self {
        testbed.set_faults(Faults {
            prefix: prefix.into(),
            hang: true,
            reads_only,
            ..Faults::default()
        });
        Self(testbed)
    }
}

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        self.0.set_faults(Faults::default());
    }
}

fn flat(prefix: &str, count: u64, size: u64) -> Series {
    Series {
        prefix: prefix.into(),
        directories: 0,
        ..Series::new(count, size)
    }
}

fn paths(mount: &Mount, series: &Series, count: u64) -> Vec<PathBuf> {
    (0..count)
        .map(|index| mount.path(series.key(index)))
        .collect()
}

#[test]
fn a_stalled_lookup_or_listing_or_create_blocks_no_cached_file_beside_it() {
    for has_overlay in [false, true] {
        let series = flat("d/", 3000, 100);
        let testbed = testbed_with(&series);
        let mut mount = Mount::prepare_s3(&testbed, "", &["--metadata-ttl", "1s"]);
        if has_overlay {
            let overlay = mount.scratch.path().join("overlay");
            mount.set_flag("--overlay", overlay.to_str().unwrap());
        }
        mount.mount();
        let _rescue = Rescue::of(&mount.root);
        mount.read_samples(&series, &[0, 1, 2], 1);
        let outage = Outage::of(&testbed, "", false);
        let unknown = || [mount.path(series.key(2000))];
        let mut waiting = vec![run("cat", unknown()), run("ls", [mount.path("d")])];
        waiting.extend(has_overlay.then(|| run("touch", [mount.path("d/lock")])));
        let second = run("cat", unknown());
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(6) {
            reads_soon(paths(&mount, &series, 3));
        }
        dies_soon(second);
        assert!(waiting.iter_mut().all(|task| task.status().is_none()));
        drop(outage);
        wait_until("the others go on", || {
            waiting.iter_mut().all(|it| it.status().is_some())
        });
        assert!(waiting.iter_mut().all(Task::has_succeeded));
        assert!(waiting[1].output().lines().count() >= 3000);
    }
}

#[test]
fn a_hung_overlay_blocks_no_file_of_the_source_and_its_writers_go_on_afterwards() {
    let (series, disk) = (flat("d/", 3, 100), Disk::new());
    let (testbed, overlay) = (testbed_with(&series), disk.path("overlay"));
    let mount = Mount::s3(&testbed, &["--overlay", overlay.to_str().unwrap()]);
    let _rescue = Rescue::of(&mount.root);
    fs::write(mount.path("d/old"), "old").unwrap();
    fs::write(mount.path("d/log"), "").unwrap();
    let frozen = disk.freeze();
    let mut writers =
        [("mkdir", "d/made"), ("rm", "d/old")].map(|(it, path)| run(it, [mount.path(path)]));
    let doomed = ["d/lock", "d/log"].map(|path| run("touch", [mount.path(path)]));
    writers.iter().chain(&doomed).for_each(wait_until_blocked);
    reads_soon(paths(&mount, &series, 3));
    doomed.into_iter().for_each(dies_soon);
    drop(frozen);
    wait_until("the writers go on", || {
        writers.iter_mut().all(|it| it.status().is_some())
    });
    assert!(writers.iter_mut().all(Task::has_succeeded));
    assert_eq!(names(&overlay.join("d")), ["log", "made"]);
}

#[test]
fn a_busy_thread_lets_go_of_its_directory_in_a_second_outage_too() {
    let (dead, overlay) = (flat("dead/", 2, 100), tempfile::tempdir().unwrap());
    let flags = ["--overlay", overlay.path().to_str().unwrap()];
    with_two_servers(&dead, &flags, |testbed, mount, _| {
        let script = r#"i=0; while :; do [ -e "$0/new$i" ]; i=$((i + 1)); done"#;
        let _worker = Task::spawn(
            Command::new("sh")
                .args(["-c", script])
                .arg(mount.path("dead")),
        );
        for round in 0..2 {
            let asked = testbed.counters().stats;
            wait_until("the worker is busy", || {
                testbed.counters().stats > asked + 50
            });
            let _outage = Outage::of(testbed, "dead/new", false);
            wait_until("it has stalled", || !is_reachable(mount));
            let mut writer = run("touch", [mount.path(format!("dead/lock{round}"))]);
            within(ONE_WAIT, "a name is made beside it", || {
                writer.has_succeeded()
            });
        }
    });
}

/// A directory source of which the files that start with `dead` can be made to hang.
fn with_two_servers(dead: &Series, flags: &[&str], test: impl FnOnce(&Testbed, &Mount, &Series)) {
    let (testbed, healthy) = (testbed_with(dead), flat("well/", 10, 5000));
    testbed.generate(&healthy);
    let source = tempfile::tempdir().unwrap();
    let _directory = testbed.mount_directory(source.path()).unwrap();
    let mount = Mount::directory(source.path(), flags);
    let _rescue = Rescue::of(&mount.root);
    test(&testbed, &mount, &healthy);
}

#[test]
fn hung_reads_of_large_files_and_hung_stats_hold_up_no_healthy_file() {
    for (dead, reads_only) in [
        (flat("dead/", 40, 64 << 20), true),
        (flat("dead/", 200, 100), false),
    ] {
        with_two_servers(&dead, &[], |testbed, mount, healthy| {
            let _outage = Outage::of(testbed, "dead/sample", reads_only);
            let whole = |path: PathBuf| {
                Task::spawn(
                    Command::new("dd")
                        .args(["bs=4M", "status=none"])
                        .arg(format!("if={}", path.display())),
                )
            };
            let _readers: Vec<_> = paths(mount, &dead, dead.count)
                .into_iter()
                .map(whole)
                .collect();
            wait_until("all of them hang", || testbed.counters().hung >= dead.count);
            reads_soon(paths(mount, healthy, 10));
        });
    }
}

#[test]
fn the_cached_files_of_a_dead_server_cost_one_wait_together() {
    let dead = flat("dead/", 20, 100);
    with_two_servers(
        &dead,
        &["--metadata-ttl", "0s"],
        |testbed, mount, healthy| {
            mount.read_samples(&dead, &dead.shuffled(0), 1);
            let outage = Outage::of(testbed, "dead/sample", false);
            let mixed = paths(mount, &dead, 20)
                .into_iter()
                .flat_map(|it| [it, mount.path(healthy.key(0))]);
            reads_soon(mixed);
            assert_eq!(mount.stats()["source"]["reachable"], false);
            drop(outage);
            wait_until("the source is whole again", || {
                mount.stats()["source"]["reachable"] == true
            });
        },
    );
}

#[test]
fn files_that_hang_keep_no_other_file_of_a_plan_from_being_prefetched() {
    for (dead_files, reads_only, is_listed) in
        [(1, false, false), (1, false, true), (300, true, true)]
    {
        let dead = flat("dead/", dead_files, 100);
        with_two_servers(&dead, &[], |testbed, mount, healthy| {
            if is_listed {
                assert_eq!(
                    names(&mount.path("dead")).len() + names(&mount.path("well")).len(),
                    dead_files as usize + 10
                );
            }
            let _outage = Outage::of(testbed, "dead/sample", reads_only);
            let keys = (0..dead_files)
                .map(|it| dead.key(it))
                .chain((0..10).map(|it| healthy.key(it)));
            let order = mount.scratch_file("order", keys.collect::<Vec<_>>().join("\n"));
            succeed(mount.subcommand("plan").arg("--order").arg(order));
            wait_until("the others are prefetched", || {
                mount.stat("/prefetch/bytes") >= healthy.total_bytes()
            });
        });
    }
}

fn is_reachable(mount: &Mount) -> bool {
    mount.stats()["source"]["reachable"] == true
}

#[test]
fn a_source_that_is_unmounted_is_unreachable_and_is_found_again() {
    let disk = Disk::new();
    fs::write(disk.path("pinned"), "pinned").unwrap();
    let mount = Mount::directory(&disk.point, &["--metadata-ttl", "100ms"]);
    succeed(aicache().args(["warm", "--pin"]).arg(&mount.root));
    for (round, remounts) in [false, true].into_iter().enumerate() {
        let listed = names(&mount.root);
        disk.detach();
        if remounts {
            mount.remount();
        }
        wait_until("the stats say so", || {
            assert!(mount.read("pinned") == b"pinned" && names(&mount.root) == listed);
            !is_reachable(&mount)
        });
        disk.mount();
        fs::write(disk.path(round.to_string()), "new").unwrap();
        wait_until("the source is found again", || {
            mount.path(round.to_string()).exists()
        });
        assert_eq!(mount.stat("/disk/pinned_bytes"), 4096);
    }
}

#[test]
fn a_source_that_is_mounted_only_later_is_found() {
    let disk = Disk::new();
    fs::write(disk.path("file"), "bytes").unwrap();
    disk.detach();
    let mount = Mount::directory(&disk.point, &["--metadata-ttl", "100ms"]);
    assert!(names(&mount.root).is_empty());
    disk.mount();
    wait_until("the source is found", || names(&mount.root) == ["file"]);
    assert_eq!(mount.read("file"), b"bytes");
}

#[test]
fn a_bind_mount_or_a_mount_within_the_source_that_is_taken_away_is_not_empty_either() {
    let script = r#"
        trap '"$AICACHE" umount --lazy mount' EXIT
        echo bytes >source/d/file
        "$AICACHE" mount source mount --cache-dir cache --ram-size 8MiB --cache-size 8MiB --metadata-ttl 0s
        "$AICACHE" warm mount && umount -l $point
        [ "$(cat mount/d/file)" = bytes ]
        [ "$(ls mount/d)" = file ]
        "$AICACHE" stats mount --json | grep -E '"reachable": ?false'
    "#;
    for setup in [
        "point=source; mount --bind real $point",
        "point=source/d; mkdir $point; mount -t tmpfs none $point",
    ] {
        let home = tempfile::tempdir().unwrap();
        let script = format!("mkdir -p real/d source mount; {setup}; {script}");
        succeed(&mut isolated_shell(home.path(), &script));
    }
}
