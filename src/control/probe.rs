//! Asks whether a source is really there, for `aicache doctor`.

use crate::{catalog::Catalog, mount_table::Table, pool::Pool};
use anyhow::{Context, Result, bail};
use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

/// Fails if a running mount could not use its source now, even if no reader has noticed yet.
pub(super) async fn source_of(catalog: &Catalog) -> Result<()> {
    static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::new("probe", 2));
    let backend = catalog.source.backend();
    let directory = backend.directory().map(|_| PathBuf::from(backend.name()));
    let probed = async {
        if let Some(directory) = directory {
            let knows_names = catalog.nodes.len() > 1;
            let check = move || ensure_mounted(&directory, || knows_names);
            POOL.run(check).await?;
        } else if catalog.is_frozen() {
            // The credentials of a snapshot's mount need not allow listing.
            return match backend.check().await {
                Err(error) if error.is_transient() => Err(error.into()),
                _ => Ok(()),
            };
        }
        Ok(catalog.source.check().await?)
    };
    let outcome = tokio::time::timeout(ANSWER_TIMEOUT, probed).await;
    outcome.with_context(|| format!("no answer in {ANSWER_TIMEOUT:?}"))?
}

/// Fails if `directory` is empty in the way that a mount point is while nothing is mounted on it.
pub fn ensure_mounted(directory: &Path, cache_knows_names: impl FnOnce() -> bool) -> Result<()> {
    if !directory.read_dir().is_ok_and(|mut it| it.next().is_none()) {
        return Ok(());
    }
    let (shown, table) = (directory.display(), Table::read()?);
    let is_missing = |point: &PathBuf| {
        point.parent().is_some() && directory.starts_with(point) && table.at(point).is_none()
    };
    if let Some(point) = crate::mount_table::fstab_points()
        .into_iter()
        .find(is_missing)
    {
        let point = point.display();
        bail!("{shown} is empty, and {point} is in /etc/fstab but is not mounted; mount it");
    } else if cache_knows_names() {
        bail!("{shown} is empty, though the cache knows files of it; is its filesystem mounted?");
    }
    Ok(())
}
