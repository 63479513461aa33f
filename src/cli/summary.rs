//! The line that closes a job: how long its reads waited, and what was fetched against the floor.
//!
//! `aicache run` becomes its command, so a detached process of ours waits for that to end. The
//! figures are each mount's totals over the job's time, for the mounts that it read from.

use super::{complain, stats::percent};
use crate::{
    control::Client,
    mount_table::{FSTYPE, Table},
    stats::Stats,
    sys::process,
};
use anyhow::Result;
use bytesize::ByteSize;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc,
    time::{Duration, Instant},
};

/// A mount that does not answer in this time is left out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long such a mount can hold up the start of a job.
const START_TIMEOUT_MILLIS: u16 = 1000;

/// The stats of some mounts at one moment, by mount point, each with whether the job has read it.
pub struct Totals {
    job: u32,
    mounts: BTreeMap<PathBuf, (Stats, Option<bool>)>,
}

impl Totals {
    pub fn of(job: u32, points: impl IntoIterator<Item = PathBuf>) -> Self {
        let (answer, answers) = mpsc::channel();
        for point in points {
            let answer = answer.clone();
            let ask = move || {
                let client = Client::open(&point).ok()?;
                let found = (client.stats().ok()?, client.has_job_read(job).ok()?);
                answer.send((point, found)).ok()
            };
            let _ = std::thread::Builder::new().spawn(ask);
        }
        drop(answer);
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let next = || {
            answers
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
                .ok()
        };
        let mounts = std::iter::from_fn(next).collect();
        Self { job, mounts }
    }

    /// Says what has happened since on the mounts that the job has read, or may have.
    pub fn report(self) {
        let now = Self::of(self.job, self.mounts.keys().cloned()).mounts;
        let read = now
            .iter()
            .filter(|(_, (_, has_read))| *has_read != Some(false));
        let parts = read.filter_map(|(point, (now, _))| {
            Some(format!(
                "{}: {}",
                point.display(),
                describe(&self.mounts[point].0, now)?
            ))
        });
        let parts: Vec<_> = parts.collect();
        if !parts.is_empty() {
            complain(parts.join("; "));
        }
    }
}

fn describe(before: &Stats, now: &Stats) -> Option<String> {
    let change = |counter: fn(&Stats) -> u64| counter(now).saturating_sub(counter(before));
    let fetched = change(|it| it.source.fetched_bytes);
    // A new serving process counts from zero.
    (before.pid == now.pid && change(|it| it.reads.count()) > 0).then(|| {
        format!(
            "reads waited {:.1} s in all, {} were planned, and {} was fetched against a floor of {}",
            now.reads.waited_seconds - before.reads.waited_seconds,
            percent(change(|it| it.reads.planned), change(|it| it.reads.count())),
            ByteSize(fetched),
            ByteSize(change(|it| it.floor_bytes).min(fetched)),
        )
    })
}

/// One mount point of each aicache mount.
fn mount_points() -> Vec<PathBuf> {
    let mounts = Table::read().map_or(Vec::new(), |table| table.0);
    let ours = mounts
        .into_iter()
        .rev()
        .filter(|entry| entry.fstype == FSTYPE);
    let by_device: BTreeMap<_, _> = ours.map(|entry| (entry.device, entry.point)).collect();
    by_device.into_values().collect()
}

/// Has a summary printed when this process, or what it becomes, has ended.
pub fn print_at_exit() -> io::Result<()> {
    // A container ends with its first process, which would also inherit the one that waits.
    if std::process::id() == 1 || mount_points().is_empty() {
        return Ok(());
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg0("aicache").arg("summarise").current_dir("/");
    let mut child = command
        .stdin(process::own_pidfd()?)
        .stdout(Stdio::piped())
        .spawn()?;
    if let Some(output) = child.stdout.take() {
        wait_until_readable(output, START_TIMEOUT_MILLIS.into());
    }
    child.wait().map(drop)
}

/// The process that `print_at_exit` starts. It closes its output once it has the first totals.
pub fn summarise() -> Result<()> {
    let job = std::os::unix::process::parent_id();
    process::close_inherited()?;
    nix::unistd::daemon(true, true)?;
    let (totals, null) = (Totals::of(job, mount_points()), File::open("/dev/null")?);
    nix::unistd::dup2_stdout(&null)?;
    wait_until_readable(io::stdin(), PollTimeout::NONE);
    totals.report();
    // A thread that is stuck on a mount would keep the job's pipe open.
    Ok(nix::unistd::dup2_stderr(&null)?)
}

fn wait_until_readable(descriptor: impl AsFd, timeout: PollTimeout) {
    let mut waiting = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
    while poll(&mut waiting, timeout) == Err(nix::errno::Errno::EINTR) {}
}
