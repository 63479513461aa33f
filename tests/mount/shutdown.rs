//! No exit leaves a request unanswered, no stop waits for what hangs, and a killed reader goes.

use crate::harness::{Mount, aicache, is_mounted, succeed, testbed_with, wait_until};
use crate::lifecycle::small_dataset;
use crate::processes::{
    Rescue, Task, isolated_shell, log, replace_server, server, status, supervisor, wait_for_exit,
    within,
};
use aicache::testbed::{Faults, Series, SlowDirectory, Testbed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const STOP_LIMIT: Duration = Duration::from_secs(10);
pub const KILL_LIMIT: Duration = Duration::from_secs(2);
/// Several pages of a listing, so that a lookup need not list its directory.
pub const DIRECTORY_SAMPLES: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    S3,
    Directory,
}

/// A mount whose source can stall. Fields drop in order.
pub struct Rig {
    _rescue: Rescue,
    pub mount: Mount,
    _directory: Option<(SlowDirectory, TempDir)>,
    pub testbed: Testbed,
    pub series: Series,
    pub supervisor: Pid,
    kind: Kind,
}

impl Rig {
    pub fn new(kind: Kind, uses_journal: bool, flags: &[&str]) -> Self {
        let series = Series {
            directories: 3,
            ..Series::new(3 * DIRECTORY_SAMPLES, 300_000)
        };
        let testbed = testbed_with(&series);
        let directory = (kind == Kind::Directory).then(|| {
            let point = tempfile::tempdir().unwrap();
            (testbed.mount_directory(point.path()).unwrap(), point)
        });
        let mount = match &directory {
            Some((_, point)) => Mount::prepare(point.path().to_str().unwrap(), flags),
            None => Mount::prepare_s3(&testbed, "", flags),
        };
        let journal = uses_journal.then_some(("AICACHE_FORCE_JOURNAL", "1"));
        succeed(mount.command().envs(journal));
        Self {
            _rescue: Rescue::of(&mount.root),
            supervisor: supervisor(&mount),
            mount,
            _directory: directory,
            testbed,
            series,
            kind,
        }
    }

    /// Requests for keys with this prefix get no answer until `heal`.
    pub fn stall(&self, prefix: &str, reads_only: bool) {
        self.testbed.set_faults(Faults {
            prefix: prefix.into(),
            reads_only,
            down: true,
            ..Faults::default()
        });
    }

    pub fn heal(&self) {
        self.testbed.set_faults(Faults::default());
    }

    /// Leaves four readers waiting for bytes, with their pages being invalidated. With a directory
    /// source, threads of the serving process are then stuck in the kernel.
    fn stall_readers(&self) -> Vec<Task> {
        let paths = (0..4).map(|index| self.mount.path(self.series.key(index)));
        let files: Vec<_> = paths.map(|path| File::open(path).unwrap()).collect();
        // With a directory, calls other than reads stall too, since those cannot be killed.
        self.stall("", self.kind == Kind::S3);
        let cat = |file| Task::spawn(Command::new("cat").stdin(file));
        let readers = files.into_iter().map(cat).collect();
        wait_until("the readers wait", || {
            self.mount.stat("/reads/waiting") >= 4
        });
        succeed(&mut self.mount.subcommand("evict"));
        readers
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.heal();
    }
}

fn for_each_rig(check: impl Fn(&Rig)) {
    for kind in [Kind::S3, Kind::Directory] {
        for uses_journal in [false, true] {
            println!("{kind:?}, journal: {uses_journal}");
            check(&Rig::new(kind, uses_journal, &[]));
        }
    }
}

fn all_end(tasks: &mut [Task], limit: Duration) {
    within(limit, "every task has ended", || {
        tasks.iter_mut().all(|task| task.status().is_some())
    });
}

/// A process that is inside the mount, and has not asked it anything yet.
fn latecomer(rig: &Rig) -> impl FnOnce() -> Task + use<> {
    let file = File::open(rig.mount.path(rig.series.key(9))).unwrap();
    || Task::spawn(Command::new("cat").stdin(file))
}

#[test]
fn sigterm_ends_every_request_whatever_the_serving_process_is_stuck_in() {
    for_each_rig(|rig| {
        let latecomer = latecomer(rig);
        let mut readers = rig.stall_readers();
        kill(rig.supervisor, Signal::SIGTERM).unwrap();
        all_end(&mut readers, STOP_LIMIT);
        within(STOP_LIMIT, "the supervisor has gone", || {
            status(rig.supervisor, "State:").is_none_or(|state| state.starts_with('Z'))
        });
        all_end(&mut [latecomer()], KILL_LIMIT);
    });
}

#[test]
fn a_supervisor_that_cannot_abort_the_connection_answers_the_requests_itself() {
    for uses_journal in [false, true] {
        let rig = Rig::new(Kind::Directory, uses_journal, &[]);
        let latecomer = latecomer(&rig);
        let mut readers = rig.stall_readers();
        // It can then open no control file.
        let process = format!("--pid={}", rig.supervisor);
        succeed(Command::new("prlimit").arg(process).arg("--nofile=3:"));
        kill(rig.supervisor, Signal::SIGTERM).unwrap();
        all_end(&mut readers, STOP_LIMIT);
        all_end(&mut [latecomer()], KILL_LIMIT);
        rig.heal();
        wait_for_exit(rig.supervisor);
    }
}

#[test]
fn a_crash_or_a_reload_in_an_outage_is_a_pause() {
    for_each_rig(|rig| {
        let mut readers = rig.stall_readers();
        let start = Instant::now();
        replace_server(&rig.mount, server(&rig.mount), Signal::SIGKILL);
        replace_server(&rig.mount, rig.supervisor, Signal::SIGHUP);
        assert!(start.elapsed() < STOP_LIMIT);
        rig.heal();
        all_end(&mut readers, STOP_LIMIT);
        assert!(readers.iter_mut().all(Task::has_succeeded));
    });
}

#[test]
fn umount_does_not_wait_for_the_reads_of_killed_readers() {
    for_each_rig(|rig| {
        let mut readers = rig.stall_readers();
        readers.iter().for_each(|it| it.signal(Signal::SIGKILL));
        all_end(&mut readers, KILL_LIMIT);
        let mut umount = [Task::spawn(&mut rig.mount.subcommand("umount"))];
        all_end(&mut umount, STOP_LIMIT);
        assert!(umount[0].has_succeeded());
    });
}

#[test]
fn a_serving_process_that_has_lost_its_supervisor_ends_every_request_as_it_exits() {
    let rig = Rig::new(Kind::Directory, false, &[]);
    let (child, mut readers) = (server(&rig.mount), rig.stall_readers());
    kill(rig.supervisor, Signal::SIGKILL).unwrap();
    wait_for_exit(rig.supervisor);
    kill(child, Signal::SIGTERM).unwrap();
    all_end(&mut readers, STOP_LIMIT);
    wait_until("the cache is free", || {
        File::open(&rig.mount.cache_dir).unwrap().try_lock().is_ok()
    });
}

#[test]
fn umount_clears_a_mount_whose_killed_processes_are_stuck_in_the_source() {
    let rig = Rig::new(Kind::Directory, false, &[]);
    let (child, mut readers) = (server(&rig.mount), rig.stall_readers());
    kill(rig.supervisor, Signal::SIGKILL).unwrap();
    wait_for_exit(rig.supervisor);
    kill(child, Signal::SIGKILL).unwrap();
    wait_until("its main thread has gone", || {
        status(child, "State:").is_none_or(|state| state.starts_with('Z'))
    });
    succeed(&mut rig.mount.subcommand("umount"));
    all_end(&mut readers, KILL_LIMIT);
    assert!(!is_mounted(&rig.mount.root));
}

#[test]
fn a_stopped_serving_process_delays_no_umount_and_no_reload() {
    let (_source, mount) = small_dataset();
    mount.mount();
    let (parent, child, start) = (supervisor(&mount), server(&mount), Instant::now());
    kill(child, Signal::SIGSTOP).unwrap();
    kill(parent, Signal::SIGHUP).unwrap();
    wait_for_exit(child);
    assert_eq!(mount.read("a"), b"sample");
    kill(server(&mount), Signal::SIGSTOP).unwrap();
    mount.umount();
    assert!(start.elapsed() < STOP_LIMIT);
    mount.mount();
    assert_eq!(mount.read("a"), b"sample");
    assert_eq!(mount.stat("/source/fetched_bytes"), 0);
}

#[test]
fn umount_wakes_a_mount_whose_processes_are_all_stopped() {
    let (_source, mount) = small_dataset();
    mount.mount();
    let _frozen = Frozen::new(&mount);
    mount.umount();
    File::open(&mount.cache_dir).unwrap().try_lock().unwrap();
}

/// Stops the processes of a mount until it is dropped, which hangs every call to that mount.
struct Frozen([Pid; 2]);

impl Frozen {
    fn new(mount: &Mount) -> Self {
        let processes = [supervisor(mount), server(mount)];
        for process in processes {
            kill(process, Signal::SIGSTOP).unwrap();
        }
        Self(processes)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|&it| _ = kill(it, Signal::SIGCONT));
    }
}

#[test]
fn a_hung_cache_disk_delays_no_reload_and_no_umount_and_is_used_again_when_it_answers() {
    let (empty, written) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let disk = Mount::directory(
        empty.path(),
        &["--overlay", written.path().to_str().unwrap()],
    );
    let (source, mut mount) = small_dataset();
    fs::write(source.path().join("pinned"), "pinned").unwrap();
    // The log is there too.
    mount.cache_dir = disk.path("cache");
    mount.mount();
    let _rescue = Rescue::of(&mount.root);
    succeed(aicache().args(["warm", "--pin"]).arg(mount.path("pinned")));
    let parent = supervisor(&mount);

    let (frozen, start) = (Frozen::new(&disk), Instant::now());
    replace_server(&mount, parent, Signal::SIGHUP);
    assert_eq!(mount.read("pinned"), b"pinned");
    assert!(start.elapsed() < STOP_LIMIT, "{:?}", start.elapsed());
    drop(frozen);
    wait_until("the disk is used again", || {
        mount.stats()["disk"]["state"] == "ok"
    });
    assert_eq!(mount.stat("/disk/pinned_bytes"), 4096);
    wait_until("the log says why", || log(&mount).contains("bypassed"));

    let _frozen = Frozen::new(&disk);
    let mut umount = [Task::spawn(&mut mount.subcommand("umount"))];
    all_end(&mut umount, STOP_LIMIT);
    assert!(umount[0].has_succeeded());
}

/// Waits until each task sleeps in the kernel, in the program that it was to run.
fn wait_until_blocked(tasks: &[Task]) {
    let is_blocked = |task: &Task| {
        let place = fs::read_to_string(format!("/proc/{}/wchan", task.pid())).unwrap();
        let places = [
            "request_wait_answer",
            "d_alloc_parallel",
            "d_wait_lookup",
            "folio_wait",
        ];
        places.iter().any(|it| place.contains(it))
    };
    wait_until("every task waits for the mount", || {
        tasks.iter().all(is_blocked)
    });
}

#[test]
fn a_reader_gets_the_pages_that_a_killed_one_had_asked_for() {
    let rig = Rig::new(Kind::S3, false, &[]);
    let path = rig.mount.path(rig.series.key(0));
    let expected = rig
        .mount
        .scratch_file("expected", rig.series.content(0).to_vec());
    rig.stall("", true);
    let reader = || [Task::spawn(Command::new("cmp").arg(&path).arg(&expected))];
    let mut first = reader();
    wait_until("the first waits", || rig.mount.stat("/reads/waiting") > 0);
    let mut second = reader();
    wait_until_blocked(&second);
    first[0].signal(Signal::SIGKILL);
    all_end(&mut first, KILL_LIMIT);
    wait_until("the first one's read has been failed", || {
        rig.mount.stats()["reads"]["waited_seconds"].as_f64() > Some(0.0)
    });
    rig.heal();
    all_end(&mut second, 3 * STOP_LIMIT);
    assert!(second[0].has_succeeded(), "{}", second[0].output());
}

/// Eight readers of one name, one of another, and one of a directory, all waiting for the source.
fn stalled_workers(testbed: &Testbed, root: &Path, run: impl Fn(&str) -> Command) -> Vec<Task> {
    let spawn = |program, path| Task::spawn(run(program).arg(root.join(path)));
    let before = testbed.counters().requests();
    let mut tasks: Vec<_> = (0..8).map(|_| spawn("cat", "d/a")).collect();
    tasks.extend([spawn("cat", "d/b"), spawn("ls", "e")]);
    wait_until("the source has been asked again and again", || {
        testbed.counters().requests() > before + 8
    });
    wait_until_blocked(&tasks);
    tasks
}

fn testbed_for_workers() -> Testbed {
    let testbed = Testbed::start().unwrap();
    for key in ["d/a", "d/b", "e/a"] {
        testbed.put(key, b"sample".to_vec());
    }
    testbed
}

/// Kills stalled workers, and then signals some others that must not notice.
fn check_kills_and_signals(testbed: &Testbed, root: &Path, run: impl Fn(&str) -> Command) {
    succeed(run("stat").arg(root.join("d")).arg(root.join("e")));
    testbed.set_faults(Faults {
        down: true,
        ..Faults::default()
    });
    let mut killed = stalled_workers(testbed, root, &run);
    killed.iter().for_each(|it| it.signal(Signal::SIGKILL));
    all_end(&mut killed, KILL_LIMIT);

    let mut living = stalled_workers(testbed, root, &run);
    for signal in [Signal::SIGSTOP, Signal::SIGCONT].repeat(2) {
        living.iter().for_each(|it| it.signal(signal));
        let before = testbed.counters().requests();
        wait_until("the source is asked again", || {
            testbed.counters().requests() > before + 1
        });
    }
    testbed.set_faults(Faults::default());
    all_end(&mut living, 3 * STOP_LIMIT);
    assert!(living.iter_mut().all(Task::has_succeeded));
    assert_eq!(living[9].output(), "a\n");
}

#[test]
fn killed_workers_all_go_at_once_and_signalled_ones_get_no_error() {
    let testbed = testbed_for_workers();
    let mount = Mount::s3(&testbed, &[]);
    let _rescue = Rescue::of(&mount.root);
    check_kills_and_signals(&testbed, &mount.root, |program| Command::new(program));
}

#[test]
fn the_same_holds_for_a_daemon_in_a_pid_namespace_of_its_own() {
    const SCRIPT: &str = r#"exec unshare --pid --kill-child --mount-proc "$AICACHE" "$@""#;
    for journal in [None, Some(("AICACHE_FORCE_JOURNAL", "1"))] {
        let testbed = testbed_for_workers();
        let mount = Mount::prepare_s3(&testbed, "", &["--foreground"]);
        let mut shell = isolated_shell(mount.scratch.path(), SCRIPT);
        shell
            .arg("sh")
            .args(mount.command().get_args())
            .envs(journal);
        let daemon = Task::spawn(&mut shell);
        let table = format!("/proc/{}/mounts", daemon.pid());
        wait_until("it is mounted", || {
            let table = fs::read_to_string(&table).unwrap();
            table.contains(mount.root.to_str().unwrap())
        });
        check_kills_and_signals(&testbed, &mount.root, |program| {
            let mut command = Command::new("nsenter");
            command.arg(format!("--target={}", daemon.pid()));
            if !geteuid().is_root() {
                command.args(["--user", "--preserve-credentials"]);
            }
            command.args(["--mount", program]);
            command
        });
    }
}
