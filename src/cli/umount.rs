//! `aicache umount`.

use crate::daemon::mount_point::{self, IfBusy};
use anyhow::{Context, Result};
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct Args {
    /// Where the dataset is mounted
    pub mountpoint: PathBuf,

    /// Unmount even if busy; the cache is then saved when the last reader leaves
    #[arg(long)]
    pub lazy: bool,

    /// Unmount even if busy, and fail whatever is still reading
    #[arg(long)]
    pub force: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let if_busy = match (args.force, args.lazy) {
        (true, _) => IfBusy::Abort,
        (false, true) => IfBusy::Detach,
        (false, false) => IfBusy::Refuse,
    };
    mount_point::unmount(&args.mountpoint, if_busy)
        .with_context(|| format!("cannot unmount {}", args.mountpoint.display()))?;
    Ok(ExitCode::SUCCESS)
}
