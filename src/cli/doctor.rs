//! `aicache doctor`: one line a check, and a failure if any found something that stops reads.

use crate::{
    config::{Flags, SourceFlags},
    daemon::{
        doctor::{self, Finding, Running},
        setup::{Setup, locate},
    },
    source::Access,
    text::one_line,
};
use anyhow::Result;
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

/// Check this host, and a mount or a source, and say how to fix what is wrong
#[derive(clap::Args)]
pub struct Args {
    /// A mount that is running
    #[arg(conflicts_with_all = ["config", "source", "cache_dir", "SourceFlags"])]
    mountpoint: Option<PathBuf>,

    /// The TOML file of a mount that is yet to be made
    #[arg(long, value_name = "FILE", conflicts_with_all = ["source", "cache_dir", "SourceFlags"])]
    config: Option<PathBuf>,

    /// A source to list, which also tries the credentials
    #[arg(long)]
    source: Option<String>,

    /// A cache directory to check instead of the default one
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    #[command(flatten)]
    reach: SourceFlags,
}

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    fn show(&mut self, topic: &str, result: Result<Finding>) -> Result<()> {
        self.failed |= result.is_err();
        let (verdict, text) = match result {
            Ok(Finding::Fine(text)) => ("ok", text),
            Ok(Finding::Warning(text)) => ("warn", text),
            Err(error) => ("FAIL", format!("{error:#}")),
        };
        super::print(format_args!("{verdict:<5} {topic:<11} {}", one_line(text)))
    }

    fn running(&mut self, path: &Path) -> Result<()> {
        let mount = match Running::at(path) {
            Ok(mount) => mount,
            Err(error) => return self.show("mount", Err(error)),
        };
        self.show("mount", Ok(mount.reads()))?;
        self.show("writes", Ok(mount.writes()))?;
        self.show("source", mount.source())?;
        self.show("disk tier", Ok(mount.disk_tier()))?;
        match mount.cache_dir {
            Some(directory) => self.show("cache disk", doctor::cache_disk(Some(&directory))),
            None => Ok(()),
        }
    }

    fn configured(&mut self, file: &Path) -> Result<()> {
        let checked = || {
            let setup = Setup::new(Flags::default().over_file(Some(file))?)?;
            let apart = setup.check().and_then(|()| setup.cache_place());
            apart.map_err(|error| error.context(setup.failure()))?;
            Ok(setup)
        };
        let Setup {
            settings,
            source,
            point,
            ..
        } = match checked() {
            Ok(setup) => setup,
            Err(error) => return self.show("config", Err(error)),
        };
        self.show(
            "config",
            Ok(Finding::Fine(format!(
                "mounts {source} on {}",
                point.display()
            ))),
        )?;
        if settings.allow_other {
            self.show("other users", doctor::other_users())?;
        }
        self.show(
            "cache disk",
            doctor::cache_disk(settings.cache_dir.as_deref()),
        )?;
        let access = Access {
            allow_other: settings.allow_other,
            ..settings.reach.access()
        };
        self.show(
            "source",
            doctor::source(&source, &access, settings.cache_dir.as_deref()),
        )
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = Report::default();
    // A mount can be read where none could be made, as in a container.
    if args.mountpoint.is_none() {
        report.show("FUSE", doctor::fuse())?;
    }
    report.show("kernel", doctor::kernel())?;
    report.show("open files", doctor::open_files())?;
    report.show("memory", doctor::memory())?;
    if let Some(path) = &args.mountpoint {
        report.running(path)?;
    } else if let Some(file) = &args.config {
        report.configured(file)?;
    } else {
        report.show("cache disk", doctor::cache_disk(args.cache_dir.as_deref()))?;
        if let Some(source) = &args.source {
            let listed = locate(source).and_then(|source| {
                doctor::source(&source, &args.reach.access(), args.cache_dir.as_deref())
            });
            report.show("source", listed)?;
        }
    }
    Ok(ExitCode::from(u8::from(report.failed)))
}
