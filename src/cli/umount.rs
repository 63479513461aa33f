//! `aicache umount`.

use crate::daemon::mount_point;
use anyhow::{Context, Result};
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct Args {
    /// Where the dataset is mounted
    pub mountpoint: PathBuf,

    /// Unmount even if busy; the cache is then saved when the last reader leaves
    #[arg(long)]
    pub lazy: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    mount_point::unmount(&args.mountpoint, args.lazy)
        .with_context(|| format!("cannot unmount {}", args.mountpoint.display()))?;
    Ok(ExitCode::SUCCESS)
}
