//! `aicache mount`, and the two hidden commands that are the processes behind it.

use super::summary::Totals;
use crate::{
    config::Flags,
    daemon::{job::Task, launch, serve, setup::Setup},
};
use anyhow::Result;
use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Command, ExitCode},
};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file whose keys are these flags; a flag wins over the file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    flags: Flags,

    /// Keep the mount only while this runs as under `aicache run`, and exit as it does
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let setup = Setup::new(args.flags.over_file(args.config.as_deref())?)?;
    if let [program, arguments @ ..] = &args.command[..] {
        return run_job(&setup, &mut super::run::with_client(program, arguments));
    } else if setup.settings.foreground {
        launch::foreground(setup)?;
    } else {
        super::print(crate::text::one_line(launch::background(&setup, false)?))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The exit status is the one that a shell would give.
fn run_job(setup: &Setup, command: &mut Command) -> Result<ExitCode> {
    let task = Task::join(setup)?;
    let totals = Totals::of(std::process::id(), [setup.point.clone()]);
    let outcome = task.run(command);
    totals.report();
    Ok(match outcome {
        Ok(status) => {
            ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)
        }
        Err(error) => super::not_run(command, &error),
    })
}

#[derive(clap::Args)]
pub struct SuperviseArgs {
    #[arg(long)]
    job: bool,

    #[command(flatten)]
    flags: Flags,
}

pub fn supervise(args: SuperviseArgs) -> Result<ExitCode> {
    launch::supervise(Setup::new(args.flags), args.job)?;
    Ok(ExitCode::SUCCESS)
}

pub fn serve(flags: &Flags) -> Result<ExitCode> {
    match serve::run(&flags.settings()?)? {}
}
