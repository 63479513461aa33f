//! `aicache snapshot`

use crate::{
    catalog::{Caller, Catalog, FileId, Lifetime},
    config::SourceFlags,
    daemon::setup::locate,
    source::{Access, Location, Source},
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

/// Write a dataset's names, sizes and versions to one file
///
/// `mount --snapshot FILE` then shows exactly this dataset, and asks the source for no metadata.
#[derive(clap::Args)]
pub struct Args {
    /// A directory, or a URL such as s3://bucket/prefix
    source: String,
    /// Where to write the snapshot
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    flags: SourceFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // It records the source as a mount will name it, however it is spelled here.
    let location = locate(&args.source)?;
    let cannot_write = || format!("cannot write {}", args.output.display());
    let output = std::path::absolute(&args.output).with_context(cannot_write)?;
    ensure!(!output.is_dir(), "{}: it is a directory", cannot_write());
    let dir = output
        .parent()
        .unwrap_or(Path::new("/"))
        .canonicalize()
        .with_context(cannot_write)?;
    if let Location::Directory(source) = &location {
        ensure!(
            !dir.starts_with(source),
            "{}: it lies inside the source, which is never written to",
            cannot_write()
        );
    }
    // The umask decides who may read it, as for any new file.
    let mut file = tempfile::Builder::new();
    let file = file
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&dir)
        .with_context(cannot_write)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let surveyed = runtime.block_on(async {
        // The snapshot may be mounted for other users, who need the ACLs.
        let access = Access {
            allow_other: true,
            ..args.flags.access()
        };
        let source = Source::open(&location, &access).await?;
        source.check().await?;
        let memory = crate::daemon::shared_memory("catalog")?;
        let catalog = Catalog::open(source, memory, Lifetime::Indefinite, None)?;
        let spinner = ProgressBar::new_spinner();
        let progress = |files| spinner.set_message(format!("{files} files"));
        let files = catalog
            .survey(
                &Caller::operator(0),
                FileId::ROOT,
                catalog.horizon(),
                &progress,
            )
            .await;
        spinner.finish_and_clear();
        anyhow::Ok((files?.len(), catalog))
    });
    runtime.shutdown_background();
    let (files, catalog) = surveyed.with_context(|| format!("cannot list {location}"))?;
    catalog
        .save(file.as_file())
        .and_then(|()| file.as_file().sync_all())
        .with_context(cannot_write)?;
    let size = ByteSize(
        file.persist(&output)
            .with_context(cannot_write)?
            .metadata()?
            .len(),
    );
    super::print(format_args!(
        "wrote {files} files to {} ({size})",
        args.output.display()
    ))?;
    Ok(ExitCode::SUCCESS)
}
