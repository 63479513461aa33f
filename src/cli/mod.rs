//! The command line: arguments in, text out, one file a subcommand.
//!
//! Every failure ends here, as one line on standard error and a non-zero exit.

mod advice;
mod bench;
mod demo;
mod doctor;
mod evict;
mod helper;
mod mount;
mod packaging;
mod place;
mod plan;
mod refresh;
mod run;
mod snapshot;
mod stats;
mod summary;
mod testbed;
mod umount;
mod warm;
mod watch;

use crate::text::one_line;
use clap::{Parser, error::ErrorKind};
use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

const USAGE_ERROR: u8 = 2;

/// Mounts a training dataset, caches it in RAM and on disk, and prefetches each epoch
#[derive(Parser)]
#[command(name = "aicache", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Mount a dataset, and return once it can be read
    Mount(mount::Args),
    /// Unmount, and return once the cache is saved and free for the next mount
    Umount(umount::Args),
    Doctor(doctor::Args),
    #[command(hide = true)]
    Supervise(mount::SuperviseArgs),
    #[command(hide = true)]
    Serve(crate::config::Flags),
    Plan(plan::Args),
    #[command(hide = true)]
    Manual(packaging::ManualArgs),
    #[command(hide = true)]
    Setting(packaging::SettingArgs),
    Run(run::Args),
    #[command(hide = true)]
    Summarise,
    Warm(warm::Args),
    Evict(evict::Args),
    Refresh(refresh::Args),
    Snapshot(snapshot::Args),
    Stats(stats::Args),
    Bench(bench::Args),
    Demo(demo::Args),
    #[command(hide = true)]
    Testbed(testbed::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Mount(args) => mount::run(args),
            Self::Umount(args) => umount::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Supervise(args) => mount::supervise(args),
            Self::Serve(flags) => mount::serve(&flags),
            Self::Plan(args) => plan::run(args),
            Self::Manual(args) => packaging::manual(args),
            Self::Setting(args) => packaging::setting(args),
            Self::Run(args) => run::run(args),
            Self::Summarise => summary::summarise().map(|()| ExitCode::SUCCESS),
            Self::Warm(args) => warm::run(args),
            Self::Evict(args) => evict::run(args),
            Self::Refresh(args) => refresh::run(args),
            Self::Snapshot(args) => snapshot::run(args),
            Self::Stats(args) => stats::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Testbed(args) => testbed::run(args),
        }
    }
}

pub fn main() -> ExitCode {
    crate::sys::process::restore_home();
    let parsed = match helper::Helper::invoked() {
        Some(helper) => helper.map(helper::Helper::run),
        None => Cli::try_parse().map(|cli| cli.command.run()),
    };
    let result = match parsed {
        Ok(result) => result,
        Err(error) if is_help(&error) => error.exit(),
        Err(error) => {
            complain(usage_line(&error));
            return ExitCode::from(USAGE_ERROR);
        }
    };
    match result {
        Ok(code) => code,
        Err(error) if error.is::<OutputClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            complain(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Whoever read the output has had enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct OutputClosed;

/// Writes a line to standard output. Unlike `println!`, it does not panic on a closed pipe.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

/// Writes `aicache: MESSAGE` to standard error, as one line.
pub fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "aicache: {}", one_line(message));
}

/// Says why a user's command did not start, and returns the status that a shell would.
fn not_run(command: &std::process::Command, error: &io::Error) -> ExitCode {
    complain(format_args!(
        "cannot run {}: {error}",
        command.get_program().display()
    ));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    })
}

fn is_help(error: &clap::Error) -> bool {
    !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

/// clap's message and tips, without the usage text that follows them.
fn usage_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    paragraphs
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.lines().map(str::trim).collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}
