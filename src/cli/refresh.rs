//! `aicache refresh`

use super::place::Place;
use crate::control::Request;
use anyhow::Context;
use std::{path::PathBuf, process::ExitCode};

/// Confirm files and subtrees with the source now, without waiting for --metadata-ttl
#[derive(clap::Args)]
pub struct Args {
    /// Files or directories of a mount
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    for (client, paths) in Place::group(&args.paths)? {
        client
            .call::<()>(&Request::Refresh, &paths, |_| {})
            .context("cannot refresh")?;
    }
    Ok(ExitCode::SUCCESS)
}
