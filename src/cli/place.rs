//! Finds the mount that a path on the command line is on, and spells paths for its daemon.

use crate::{
    control::{
        Client,
        order_file::{self, Roots},
    },
    prefetch::{Receipt, wire},
};
use anyhow::{Context, Result, ensure};
use std::{
    fs::File,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

pub struct Place {
    /// Speaks to the highest directory of the mount that can be opened from here.
    pub client: Client,
    top: PathBuf,
    given: PathBuf,
    /// From `top` to the path that was given.
    relative: PathBuf,
}

impl Place {
    /// The path need not exist, if a directory above it does.
    pub fn of(path: &Path) -> Result<Self> {
        let given = std::path::absolute(path).with_context(|| format!("cannot use {path:?}"))?;
        let dir = given.ancestors().find(|dir| dir.is_dir()).unwrap_or(&given);
        let real = dir
            .canonicalize()
            .with_context(|| format!("cannot open {}", dir.display()))?;
        let device = |dir: &Path| Some(File::open(dir).ok()?.metadata().ok()?.dev());
        let own_device = device(&real);
        let above = real
            .ancestors()
            .take_while(|dir| own_device.is_some() && device(dir) == own_device);
        let top = above.last().unwrap_or(&real).to_path_buf();
        let client = Client::open(&top).and_then(|client| client.info().map(|_| client));
        let client = client.or_else(|_| Client::open(path))?;
        let relative = real.strip_prefix(&top)?.join(given.strip_prefix(dir)?);
        Ok(Self {
            client,
            top,
            given,
            relative,
        })
    }

    /// The paths as one order for each mount that they are on.
    pub fn group(paths: &[PathBuf]) -> Result<Vec<(Client, Vec<u8>)>> {
        let mut groups: Vec<(Self, Vec<u8>)> = Vec::new();
        for path in paths {
            let (place, mut entry) = (Self::of(path)?, Vec::new());
            let path = Path::new(".")
                .join(&place.relative)
                .components()
                .collect::<PathBuf>();
            let path = path
                .strip_prefix(".")
                .ok()
                .filter(|rest| *rest != Path::new(""))
                .unwrap_or(&path);
            wire::Entry {
                path: path.as_os_str().as_bytes(),
                bytes: None,
            }
            .encode(&mut entry);
            match groups.iter_mut().find(|(other, _)| other.top == place.top) {
                Some((_, body)) => body.extend(entry),
                None => groups.push((place, entry)),
            }
        }
        Ok(groups
            .into_iter()
            .map(|(place, body)| (place.client, body))
            .collect())
    }

    /// One order from `files`, an epoch each, whose relative paths start from this place.
    pub fn read_orders(&self, files: &[PathBuf]) -> Result<Vec<u8>> {
        ensure!(
            self.given.is_dir(),
            "{} is not a directory",
            self.given.display()
        );
        let bytes = |path: &Path| {
            path.components()
                .collect::<PathBuf>()
                .as_os_str()
                .as_bytes()
                .to_vec()
        };
        let info = self.client.info()?;
        let source = format!("{}/{}", info.source.trim_end_matches('/'), info.path);
        let roots = Roots {
            relative: bytes(&self.relative),
            absolute: vec![
                (bytes(&self.top), Vec::new()),
                (bytes(&self.given), bytes(&self.relative)),
                (source.into(), Vec::new()),
            ],
        };
        let mut body = Vec::new();
        for file in files {
            let entries = match file.to_str() {
                Some("-") => order_file::read(io::stdin().lock(), &roots, &mut body),
                _ => File::open(file)
                    .map_err(Into::into)
                    .and_then(|file| order_file::read(file, &roots, &mut body)),
            };
            let entries =
                entries.with_context(|| format!("cannot read the order {}", file.display()))?;
            ensure!(entries > 0, "the order {} has no paths", file.display());
        }
        Ok(body)
    }
}

/// Names the paths that were not found, if any.
pub fn report_missing(receipt: &Receipt) {
    if receipt.missing > 0 {
        let examples: Vec<_> = receipt
            .examples
            .iter()
            .map(|path| format!("{path:?}"))
            .collect();
        let more = if receipt.missing > examples.len() as u64 {
            ", ..."
        } else {
            ""
        };
        let (missing, paths, examples) = (receipt.missing, receipt.paths, examples.join(", "));
        super::complain(format_args!(
            "{missing} of {paths} paths are missing: {examples}{more}"
        ));
    }
}
