//! What mount(8) and umount(8) run for an fstab line: this binary, under another name.

use crate::{
    config::Flags,
    daemon::{launch, setup::Setup},
};
use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

/// Options that are for mount(8) and systemd, or that cannot change what an aicache mount is.
const IGNORED: &str = "defaults auto noauto nofail _netdev comment ro rw dev nodev suid nosuid exec \
                       atime noatime relatime nouser default_permissions";

#[derive(Parser)]
#[command(no_binary_name = true)]
pub enum Helper {
    /// Mount an aicache line of /etc/fstab; mount(8) runs this
    #[command(name = "mount.aicache", alias = "mount.fuse.aicache")]
    Mount(MountArgs),
    /// Unmount, and wait for the cache to be saved; umount(8) runs this
    #[command(name = "umount.fuse.aicache")]
    Umount(UmountArgs),
}

#[derive(clap::Args)]
pub struct MountArgs {
    /// A directory or the URL of an object store
    source: String,
    /// An empty directory
    mountpoint: String,
    /// Flags of `aicache mount` without their dashes, as in allow-other,cache-size=2TB,config=FILE
    #[arg(short, value_delimiter = ',')]
    options: Vec<String>,
    /// Check the options and mount nothing
    #[arg(short)]
    fake: bool,
    #[command(flatten)]
    unused: Unused,
}

#[derive(clap::Args)]
pub struct UmountArgs {
    /// Where the dataset is mounted
    mountpoint: PathBuf,
    /// Unmount even if busy
    #[arg(short)]
    lazy: bool,
    /// Unmount even if busy, and fail whatever is still reading
    #[arg(short)]
    force: bool,
    #[command(flatten)]
    unused: Unused,
}

// What mount(8) passes to every helper.
#[derive(clap::Args)]
struct Unused {
    #[arg(short = 'n', short_aliases = ['v', 's', 'r'], hide = true, action = clap::ArgAction::Count)]
    switches: u8,
    #[arg(short = 't', hide = true)]
    fstype: Option<String>,
}

impl Helper {
    /// The command line, if the program was run by a helper's name.
    pub fn invoked() -> Option<Result<Self, clap::Error>> {
        let mut arguments = std::env::args_os();
        let name = Path::new(&arguments.next()?).file_name()?.to_owned();
        Self::command().find_subcommand(&name)?;
        Some(Self::try_parse_from([name].into_iter().chain(arguments)))
    }

    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Mount(args) => mount(&args),
            Self::Umount(args) => super::umount::run(super::umount::Args {
                mountpoint: args.mountpoint,
                lazy: args.lazy,
                force: args.force,
            }),
        }
    }
}

fn mount(args: &MountArgs) -> Result<ExitCode> {
    let (mut flags, mut file) = (Flags::default(), None);
    let here = std::env::current_dir()?;
    flags.insert("source", &args.source, &here)?;
    flags.insert("mountpoint", &args.mountpoint, &here)?;
    for option in &args.options {
        match option.split_once('=').unwrap_or((option, "true")) {
            ("config", path) => file = Some(here.join(path)),
            (key, _) if IGNORED.split(' ').any(|ignored| ignored == key) => {}
            (key, _) if key.is_empty() || key.to_lowercase().starts_with("x-") => {}
            (key, value) => flags
                .insert(key, value, &here)
                .context("in the mount options")?,
        }
    }
    let setup = Setup::new(flags.over_file(file.as_deref())?)?;
    if !args.fake {
        launch::background(&setup, false)?;
    }
    Ok(ExitCode::SUCCESS)
}
