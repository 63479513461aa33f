//! Seeded mixes of stalls, evictions, refreshes, overlay writes, expiry, signals and crashes.
//! However they fall, no task may be left waiting in the kernel, and no living task may fail.

use crate::harness::{aicache, wait_until};
use crate::processes::{Task, children, has_exited, status, within};
use crate::shutdown::{KILL_LIMIT, Kind, Rig, STOP_LIMIT};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const ROUNDS: usize = 4;
const STEPS: usize = 40;
/// Enough for the retries that were backing off to come round.
const RECOVERY_LIMIT: Duration = Duration::from_secs(30);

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

    fn step(&mut self) {
        let (rig, rng) = (&self.rig, &mut self.rng);
        let index = rng.u64(..rig.series.count);
        let key = rig.series.key(index);
        let directory = Path::new(&key).parent().unwrap().to_str().unwrap();
        let (file, inside) = (rig.mount.path(&key), rig.mount.path(directory));
        match rng.u32(..20) {
            0..6 => {
                let content = rig.series.content(index).to_vec();
                let expected = rig.mount.scratch_file(rng.u64(..).to_string(), content);
                self.start(Command::new("cmp").arg(file).arg(expected), true);
            }
            6 => self.start(Command::new("ls").arg(inside), true),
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
                self.start(aicache().arg("evict").arg(path), false);
            }
            13 => self.start(aicache().arg("refresh").arg(inside), false),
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
            _ => std::thread::sleep(Duration::from_millis(rng.u64(..300))),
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
    let flags = ["--metadata-ttl", "300ms", "--overlay", overlay];
    let mut chaos = Chaos {
        tasks: Vec::new(),
        rig: Rig::new(kind, uses_journal, &flags),
        rng: Rng::with_seed(seed),
    };
    for round in 0..ROUNDS {
        chaos.stir();
        if round % 2 == 0 {
            // A killed task may wait in the kernel for a lock that a living one holds, so all go.
            let tasks = chaos.tasks.iter();
            tasks.for_each(|(task, _)| task.signal(Signal::SIGKILL));
            chaos.drain(KILL_LIMIT, "SIGKILL");
        } else {
            chaos.rig.heal();
            for (mut task, must_succeed) in chaos.drain(RECOVERY_LIMIT, "the source came back") {
                let output = task.output();
                assert!(
                    task.has_succeeded() || !must_succeed,
                    "{}: {output}",
                    task.command
                );
            }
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
