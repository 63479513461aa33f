//! `aicache testbed`: runs the testbed for a script, which controls it over HTTP.

use crate::testbed::Testbed;
use anyhow::Context;
use std::{io, path::PathBuf, process::ExitCode};

/// Serve an empty bucket on loopback, print its endpoint, and stop when standard input closes
#[derive(clap::Args)]
pub struct Args {
    /// Also show the bucket as a slow directory here
    #[arg(long, value_name = "MOUNTPOINT")]
    directory: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let testbed = Testbed::start().context("cannot start the testbed")?;
    let mount = |path: PathBuf| {
        testbed
            .mount_directory(&path)
            .with_context(|| format!("cannot mount {}", path.display()))
    };
    let _directory = args.directory.map(mount).transpose()?;
    super::print(testbed.endpoint())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(ExitCode::SUCCESS)
}
