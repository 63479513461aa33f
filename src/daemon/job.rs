//! A mount for the life of a command, shared by every command that asks for the same one.
//!
//! Each task holds a mark, and the supervisor unmounts when it sees none. So the mount also goes
//! when its last task is killed.

use super::{
    launch,
    marks::{Holder, Mark, Marks},
    mount_point,
    setup::Setup,
};
use crate::sys::process;
use anyhow::{Context, Result, ensure};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use std::{
    process::{Command, ExitStatus},
    time::Duration,
};

/// As long as the task whose turn it is may take to mount.
const JOIN_PATIENCE: Duration = Duration::from_secs(900);

/// Every signal but those that stop and continue a process, which must act on this one too.
fn passed_on() -> SigSet {
    use Signal::{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
    let mut signals = SigSet::all();
    [SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU]
        .into_iter()
        .for_each(|it| signals.remove(it));
    signals
}

/// This process's need of a mount.
pub struct Task {
    marks: Marks,
    device: String,
}

impl Task {
    /// Uses the mount that is there, or makes it.
    pub fn join(setup: &Setup) -> Result<Self> {
        let marks = Marks::of(&setup.point).with_context(|| setup.failure())?;
        let turn = marks.take_turn(Mark::Joining, JOIN_PATIENCE)?;
        ensure!(
            turn,
            "{}: another task is stuck mounting it",
            setup.failure()
        );
        marks.set(Mark::Task)?;
        let occupant = || mount_point::occupant(&setup.point).with_context(|| setup.failure());
        if occupant()?.is_none() {
            launch::background(setup, true)?;
        }
        let entry = occupant()?.context("the mount went as soon as it was made")?;
        let dataset = setup.dataset();
        let serves = Marks::of_mount(&entry)?.holder(Mark::Serves(&entry.device, &dataset));
        // The marks of a mount that another user made cannot be told from a stranger's.
        ensure!(
            serves == Some(Holder::Live)
                || serves.is_some() && entry.source == setup.source.to_string(),
            "{}: it is busy: another dataset, from {}, is mounted there",
            setup.failure(),
            entry.source
        );
        passed_on().thread_block()?;
        marks.clear(Mark::Joining);
        let device = entry.device;
        Ok(Self { marks, device })
    }

    /// Runs `command` to its end, and passes on the signals that have come since the join.
    pub fn run(&self, command: &mut Command) -> std::io::Result<ExitStatus> {
        let signals = SignalFd::with_flags(&passed_on(), SfdFlags::SFD_CLOEXEC)?;
        process::watch_children(command)?;
        let mut child = process::unblock_signals(command).spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            // What the terminal sends, it sends to the command too.
            let sent = signals
                .read_signal()?
                .filter(|signal| signal.ssi_code != libc::SI_KERNEL);
            if let Some(signal) = sent.filter(|sent| sent.ssi_signo != libc::SIGCHLD as u32) {
                process::send_signal(child.id(), signal.ssi_signo);
            }
        }
    }
}

impl Drop for Task {
    /// The last task waits for the cache to be saved, since the job's processes end with it.
    fn drop(&mut self) {
        self.marks.clear(Mark::Task);
        let seen = |mark| self.marks.seen(mark);
        while (seen(Mark::Job(&self.device)) || seen(Mark::Saving)) && !seen(Mark::Task) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
