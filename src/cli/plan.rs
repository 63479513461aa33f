//! `aicache plan`

use super::place::{Place, report_missing};
use crate::{control::Request, prefetch::Receipt};
use std::{path::PathBuf, process::ExitCode};

/// Prefetch files in the order that a job will read them
///
/// It returns at once, and the daemon goes on ahead of the job's readers.
#[derive(clap::Args)]
pub struct Args {
    /// The directory of a mount that relative paths start from
    dir: PathBuf,
    /// One epoch's paths, one a line, or - for standard input. Repeat it for later epochs
    #[arg(long, value_name = "FILE", required = true)]
    order: Vec<PathBuf>,
    /// Replace your earlier plan of this name, instead of joining the others
    #[arg(long)]
    name: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let place = Place::of(&args.dir)?;
    let order = place.read_orders(&args.order)?;
    let receipt: Receipt = place
        .client
        .call(&Request::Plan { name: args.name }, &order, |_| {})?;
    report_missing(&receipt);
    let rest = match receipt.resolved {
        true => "",
        false => "; `aicache stats` reports any that turn out to be missing",
    };
    super::print(format_args!(
        "planned {} paths{rest}",
        receipt.paths - receipt.missing
    ))?;
    Ok(ExitCode::SUCCESS)
}
