//! Starting a supervisor, here or in the background. Both ends of the latter are in this file.

use super::{
    link::{Link, Report},
    log,
    setup::Setup,
    supervisor::{self, Mode},
};
use crate::sys::process;
use anyhow::{Context, Result, bail};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use std::{
    io::{self, Write},
    process::{Command, Stdio},
};

/// Returns once the mount has gone again.
pub fn foreground(setup: Setup) -> Result<()> {
    log::start()?;
    supervisor::run(setup, Mode::Foreground, |_, _| Ok(()))
}

/// Returns once reads work, with a line for the user. Warnings go to standard error.
pub fn background(setup: &Setup, for_job: bool) -> Result<String> {
    let (link, input) = Link::new()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("supervise").args(for_job.then_some("--job"));
    command
        .args(setup.flags.arguments())
        .env_remove("NOTIFY_SOCKET");
    command
        .stdin(input)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = command.spawn().context("cannot start the supervisor")?;
    drop(command);
    let why = loop {
        match link.receive() {
            Some((Report::Warning(line), _)) => _ = writeln!(io::stderr(), "aicache: {line}"),
            Some((Report::Mounted(summary), _)) => return Ok(summary),
            Some((Report::Failed(why), _)) => break why,
            _ => break format!("{}: the supervisor ended as it started", setup.failure()),
        }
    };
    let _ = child.wait();
    bail!(why)
}

/// The process that [`background`] starts. If nobody is left to tell of the mount, it undoes it.
pub fn supervise(setup: Result<Setup>, for_job: bool) -> Result<()> {
    let link = Link::to_parent()?;
    nix::unistd::setsid()?;
    process::close_inherited()?;
    if for_job {
        use_every_cpu();
    }
    log::start()?;
    let mode = if for_job { Mode::Job } else { Mode::Background };
    let ready = |summary: &str, warnings: &[String]| {
        for line in warnings {
            link.send(&Report::Warning(line.clone()), &[])?;
        }
        Ok(link.send(&Report::Mounted(summary.into()), &[])?)
    };
    let result = setup.and_then(|setup| supervisor::run(setup, mode, ready));
    if let Err(error) = &result {
        let _ = link.send(&Report::Failed(format!("{error:#}")), &[]);
    }
    result
}

/// A launcher binds each task to its own cores, but the mount serves them all. The kernel keeps
/// it within the job's cpuset.
fn use_every_cpu() {
    let mut all = CpuSet::new();
    (0..CpuSet::count()).for_each(|cpu| _ = all.set(cpu));
    let _ = sched_setaffinity(Pid::from_raw(0), &all);
}
