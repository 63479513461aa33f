//! A mount as it was asked for, with its paths resolved and checked against each other.

use super::{
    cache_dir::{self, CacheDir},
    mount_point::resolve,
    overlay_dir::OverlayDir,
    within,
};
use crate::{
    config::{Flags, Settings},
    source::Location,
};
use anyhow::{Context, Result, ensure};
use std::{
    path::{Path, PathBuf},
    time::Duration,
};

const SOURCE_PATIENCE: Duration = Duration::from_secs(8);

pub struct Setup {
    pub flags: Flags,
    pub settings: Settings,
    pub source: Location,
    pub point: PathBuf,
}

/// Parses a source. A directory is resolved once, so a restart cannot follow a link elsewhere.
pub fn locate(source: &str) -> Result<Location> {
    match source.parse()? {
        Location::Directory(path) => {
            let resolved = within(SOURCE_PATIENCE, move || resolve(&path));
            let path =
                resolved.with_context(|| format!("the source {source} does not answer"))??;
            ensure!(
                path.to_str().is_some(),
                "the path of the source is not UTF-8"
            );
            Ok(Location::Directory(path))
        }
        store => Ok(store),
    }
}

impl Setup {
    pub fn new(mut flags: Flags) -> Result<Self> {
        let settings = flags.settings()?;
        let missing = |key| {
            format!(
                "no {key} is given: run `aicache mount SOURCE MOUNTPOINT`, or set `{key}` in the --config file"
            )
        };
        let source = locate(
            settings
                .source
                .as_ref()
                .with_context(|| missing("source"))?,
        )?;
        let point = resolve(
            settings
                .mountpoint
                .as_ref()
                .with_context(|| missing("mountpoint"))?,
        )?;
        flags.set("source", source.to_string());
        flags.set("mountpoint", &point);
        Ok(Self {
            flags,
            settings,
            source,
            point,
        })
    }

    /// The start of every error.
    pub fn failure(&self) -> String {
        format!("cannot mount {}", self.point.display())
    }

    /// What two mounts must agree on to show the same files.
    pub(super) fn dataset(&self) -> String {
        let snapshot = self.settings.snapshot.clone().unwrap_or_default();
        let overlay = self.settings.overlay.clone().unwrap_or_default();
        format!(
            "{}\0{}\0{}\0{}",
            self.source,
            self.endpoint(),
            snapshot.display(),
            overlay.display()
        )
    }

    fn endpoint(&self) -> &str {
        self.settings.reach.endpoint_url.as_deref().unwrap_or("")
    }

    /// Refuses what would make the daemon read its own mount, or write to the source.
    pub fn check(&self) -> Result<()> {
        if let Location::Directory(source) = &self.source {
            ensure!(
                !self.point.starts_with(source),
                "it is the source, or lies inside it"
            );
            ensure!(
                !source.starts_with(&self.point),
                "the source lies inside it"
            );
            let Settings {
                uid,
                gid,
                file_mode,
                dir_mode,
                ..
            } = self.settings;
            ensure!(
                uid.or(gid).is_none() && file_mode.or(dir_mode).is_none(),
                "a directory source keeps its own owners and modes; --uid, --gid, --file-mode and \
                 --dir-mode are for object stores"
            );
        }
        if let Some(log) = &self.settings.log_file {
            self.ensure_apart(&resolve(log)?, "the log", "--log-file")?;
        }
        self.overlay_place().map(drop)
    }

    /// The overlay shows all that is in its directory, so nothing else may lie there either.
    fn overlay_place(&self) -> Result<Option<PathBuf>> {
        let Some(place) = self.settings.overlay.as_deref().map(resolve).transpose()? else {
            return Ok(None);
        };
        let mut others = vec![("the mount", self.point.clone())];
        if let Location::Directory(source) = &self.source {
            others.push(("the source", source.clone()));
        }
        others.push(("the cache directory", self.cache_place()?));
        for (what, other) in others {
            ensure!(
                !place.starts_with(&other) && !other.starts_with(&place),
                "the overlay {} {} {what}; name another with --overlay",
                place.display(),
                if place.starts_with(&other) {
                    "lies inside"
                } else {
                    "holds"
                },
            );
        }
        Ok(Some(place))
    }

    pub(super) fn lock_overlay(&self) -> Result<Option<OverlayDir>> {
        self.overlay_place()?
            .as_deref()
            .map(OverlayDir::lock)
            .transpose()
    }

    /// The cache directory or, by default, the directory that it will be made in.
    pub fn cache_place(&self) -> Result<PathBuf> {
        let place = match &self.settings.cache_dir {
            Some(named) => resolve(named)?,
            None => cache_dir::default_root()?,
        };
        self.ensure_apart(&place, "the cache directory", "--cache-dir")?;
        if self.settings.cache_dir.is_none() && self.settings.cache_size != Some(0) {
            cache_dir::ensure_local(&place)?;
        }
        Ok(place)
    }

    pub(super) fn lock_cache(&self) -> Result<CacheDir> {
        let place = self.cache_place()?;
        let cache = match self.settings.cache_dir {
            Some(_) => CacheDir::named(&place)?,
            None => CacheDir::default_for(&place, &self.source.to_string(), self.endpoint())?,
        };
        ensure!(
            !self.point.starts_with(&cache.path),
            "it lies inside the cache directory; name another with --cache-dir"
        );
        Ok(cache)
    }

    fn ensure_apart(&self, path: &Path, what: &str, flag: &str) -> Result<()> {
        let inside = |outer| {
            format!(
                "{what} {} lies inside {outer}; name another with {flag}",
                path.display()
            )
        };
        ensure!(!path.starts_with(&self.point), inside("the mount"));
        if let Location::Directory(source) = &self.source {
            ensure!(!path.starts_with(source), inside("the source"));
        }
        Ok(())
    }
}
