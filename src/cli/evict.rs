//! `aicache evict`

use super::place::Place;
use crate::control::Request;
use anyhow::Context;
use bytesize::ByteSize;
use std::{path::PathBuf, process::ExitCode};

/// Drop files and subtrees from the cache, and unpin them
#[derive(clap::Args)]
pub struct Args {
    /// Files or directories of a mount
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut bytes = 0;
    for (client, paths) in Place::group(&args.paths)? {
        bytes += client
            .call::<u64>(&Request::Evict, &paths, |_| {})
            .context("cannot evict")?;
    }
    super::print(format_args!("evicted {}", ByteSize(bytes)))?;
    Ok(ExitCode::SUCCESS)
}
