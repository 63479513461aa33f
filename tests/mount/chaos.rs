//! Seeded mixes of stalls, evictions, refreshes, overlay writes, expiry, signals and crashes.
//! However they fall, no task may be left waiting in the kernel, no living task may fail, and a
//! cached file must still be read.

use crate::harness::{aicache, succeed, wait_until};
use crate::processes::{Task, children, has_exited, status, within};
use crate::shutdown::{DIRECTORY_SAMPLES, KILL_LIMIT, Kind, Rig, STOP_LIMIT};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const LIFETIME: Duration = Duration::from_millis(300);
const ROUNDS: usize = 4;
const STEPS: usize = 40;
/// Enough for the retries that were backing off to come round.
const RECOVERY_LIMIT: Duration = Duration::from_secs(30);

/// These samples, each in a directory of its own, are warmed and never evicted.
const WARMED: [u64; 2] = [0, DIRECTORY_SAMPLES];
/// One wait for the source, and time for a restart on a busy machine.
const CACHED_READ_LIMIT: Duration = Duration::from_secs(6);

struct Chaos {
    /// Each with whether it must succeed unless it is killed.
    tasks: Vec<(Task, bool)>,
    rig: Rig,
    rng: Rng,
}

impl Chaos {
    fn start(&mut self, command: &mut Command, must_succeed: bool) {
        self.tasks.push((Task::spawn(command), must_succeed));
    }

    fn reader(&mut self, index: u64) -> Task {
        let (mount, series) = (&self.rig.mount, &self.rig.series);
        let name = self.rng.u64(..).to_string();
        let expected = mount.scratch_file(name, series.content(index).to_vec());
        Task::spawn(
            Command::new("cmp")
                .arg(mount.path(series.key(index)))
                .arg(expected),
        )
    }

    /// Takes the whole source down, and reads cached files that expire beside a stalled lookup.
    fn stall_a_lookup(&mut self) {
        self.read_cached_files();
        self.rig.stall("", false);
        let reader = self.reader(DIRECTORY_SAMPLES - 1);
        self.tasks.push((reader, true));
        std::thread::sleep(LIFETIME);
        self.read_cached_files();
    }

    fn read_cached_files(&mut self) {
        let readers = WARMED.map(|index| (self.reader(index), true));
        let others = std::mem::replace(&mut self.tasks, readers.into());
        self.expect_success(CACHED_READ_LIMIT, "opening a cached file");
        self.tasks = others;
    }

    fn expect_success(&mut self, limit: Duration, after: &str) {
        for (mut task, must_succeed) in self.drain(limit, after) {
            let output = task.output();
            assert!(
                task.has_succeeded() || !must_succeed,
                "{}: {output}",
                task.command
            );
        }
    }

    fn step(&mut self) {
        let (rig, rng) = (&self.rig, &mut self.rng);
        let index = rng.u64(..3) * DIRECTORY_SAMPLES + rng.u64(..20);
        // The first directory is never listed, so that each of its names needs a lookup.
        let may_list = index >= DIRECTORY_SAMPLES;
        let key = rig.series.key(index);
        let directory = Path::new(&key).parent().unwrap().to_str().unwrap();
        let (file, inside) = (rig.mount.path(&key), rig.mount.path(directory));
        match rng.u32(..20) {
            0..6 => {
                let reader = self.reader(index);
                self.tasks.push((reader, true));
            }
            6 if may_list => self.start(Command::new("ls").arg(inside), true),
            7 => self.start(Command::new("cat").arg(inside.join("changing")), false),
            8 => rig.testbed.put(
                &format!("{directory}/changing"),
                vec![7; rng.usize(1..9000)],
            ),
            9 | 10 => {
                let own = format!("of={}/own-{}", inside.display(), rng.u64(..));
                let write = ["if=/dev/zero", "bs=20k", "count=2", "status=none", &own];
                self.start(Command::new("dd").args(write), true);
            }
            11 | 12 => {
                let path = if rng.bool() { file } else { inside };
                let is_spared = |&it: &u64| rig.mount.path(rig.series.key(it)).starts_with(&path);
                if !WARMED.iter().any(is_spared) {
                    self.start(aicache().arg("evict").arg(path), false);
                }
            }
            13 if may_list => self.start(aicache().arg("refresh").arg(inside), false),
            14 | 15 => rig.stall(["", directory, &key][rng.usize(..3)], rng.bool()),
            16 | 17 => {
                for (task, _) in self.tasks.iter().filter(|_| rng.bool()) {
                    task.signal(Signal::SIGSTOP);
                    task.signal(Signal::SIGCONT);
                }
            }
            18 if rng.bool() => kill(rig.supervisor, Signal::SIGHUP).unwrap(),
            18 => children(rig.supervisor).for_each(|it| _ = kill(it, Signal::SIGKILL)),
            // This is a part of the mix: it lets names expire.
            _ => std::thread::sleep(LIFETIME.mul_f64(rng.f64())),
        }
    }

    fn stir(&mut self) {
        for _ in 0..STEPS {
            self.step();
            std::thread::sleep(Duration::from_millis(self.rng.u64(..10)));
        }
    }

    /// Returns the tasks, all of which have ended.
    fn drain(&mut self, limit: Duration, after: &str) -> Vec<(Task, bool)> {
        let start = Instant::now();
        wait_until("the tasks have ended, or the time is up", || {
            let has_ended = |(task, _): &mut (Task, _)| task.status().is_some();
            start.elapsed() > limit || self.tasks.iter_mut().all(has_ended)
        });
        let left = self.tasks.iter_mut().filter_map(|(task, _)| {
            let stack = fs::read_to_string(format!("/proc/{}/stack", task.pid()));
            let (state, stack) = (status(task.pid(), "State:"), stack.unwrap_or_default());
            (task.status().is_none()).then(|| format!("{}: {state:?}\n{stack}", task.command))
        });
        let left: String = left.collect();
        assert!(left.is_empty(), "{limit:?} after {after}:\n{left}");
        std::mem::take(&mut self.tasks)
    }
}

fn run(kind: Kind, uses_journal: bool, seed: u64) {
    let seed = std::env::var("AICACHE_TEST_SEED").map_or(seed, |it| it.parse().unwrap());
    println!("AICACHE_TEST_SEED={seed}");
    let written = tempfile::tempdir().unwrap();
    let overlay = written.path().to_str().unwrap();
    let lifetime = format!("{}ms", LIFETIME.as_millis());
    let flags = ["--metadata-ttl", &lifetime, "--overlay", overlay];
    let mut chaos = Chaos {
        tasks: Vec::new(),
        rig: Rig::new(kind, uses_journal, &flags),
        rng: Rng::with_seed(seed),
    };
    let warmed = WARMED.map(|index| chaos.rig.mount.path(chaos.rig.series.key(index)));
    succeed(aicache().args(["warm", "--pin"]).args(warmed));
    chaos.stall_a_lookup();
    for round in 0..ROUNDS {
        chaos.stir();
        // Once as the mix left things, and once after what that read renewed has expired.
        chaos.read_cached_files();
        std::thread::sleep(LIFETIME);
        chaos.read_cached_files();
        if round % 2 == 0 {
            // A killed task may wait in the kernel for a lock that a living one holds, so all go.
            let tasks = chaos.tasks.iter();
            tasks.for_each(|(task, _)| task.signal(Signal::SIGKILL));
            chaos.drain(KILL_LIMIT, "SIGKILL");
        } else {
            chaos.rig.heal();
            chaos.expect_success(RECOVERY_LIMIT, "the source came back");
        }
    }
    chaos.rig.stall("", chaos.rng.bool());
    chaos.stir();
    let parent = chaos.rig.supervisor;
    let daemons: Vec<_> = children(parent).chain([parent]).collect();
    kill(parent, Signal::SIGTERM).unwrap();
    chaos.drain(STOP_LIMIT, "SIGTERM");
    chaos.rig.heal();
    within(STOP_LIMIT, "no thread of the mount is left", || {
        daemons.iter().all(|&it| has_exited(it))
    });
}

#[test]
fn no_mix_of_faults_leaves_a_task_waiting_on_an_object_store() {
    run(Kind::S3, false, 1);
}

#[test]
fn no_mix_of_faults_leaves_a_task_waiting_on_a_directory() {
    run(Kind::Directory, false, 2);
}

#[test]
fn no_mix_of_faults_leaves_a_task_waiting_on_a_kernel_that_cannot_resend() {
    run(Kind::S3, true, 3);
    run(Kind::Directory, true, 4);
}
