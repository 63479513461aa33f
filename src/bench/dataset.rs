//! The files of a benchmark: finding them, ordering them, and making some.

use crate::testbed::Series;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

pub struct Dataset {
    pub root: PathBuf,
    /// Relative to the root, and sorted.
    files: Vec<PathBuf>,
}

impl Dataset {
    /// Finds every file and every link to one. Hidden names and links to directories are left out.
    pub fn scan(root: &Path, progress: &ProgressBar) -> Result<Self> {
        let (mut files, mut directories) = (Vec::new(), vec![PathBuf::new()]);
        while let Some(directory) = directories.pop() {
            let path = root.join(&directory);
            let failure = || format!("cannot list {}", path.display());
            for entry in fs::read_dir(&path).with_context(failure)? {
                let entry = entry.with_context(failure)?;
                if entry.file_name().as_encoded_bytes().starts_with(b".") {
                    continue;
                }
                let kind = entry.file_type().with_context(failure)?;
                if kind.is_dir() {
                    directories.push(directory.join(entry.file_name()));
                } else if kind.is_file() || (kind.is_symlink() && entry.path().is_file()) {
                    files.push(directory.join(entry.file_name()));
                    progress.inc(1);
                }
            }
        }
        ensure!(
            !files.is_empty(),
            "{} holds no files; --generate makes some",
            root.display()
        );
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(Self {
            root: root.into(),
            files,
        })
    }

    pub fn file_count(&self) -> u64 {
        self.files.len() as u64
    }

    /// Asks for the size of every file.
    pub fn total_bytes(&self) -> Result<u64> {
        let size = |file| {
            let path = self.root.join(file);
            let attrs = nix::sys::stat::stat(&path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            Ok(attrs.st_size as u64)
        };
        self.files.iter().map(size).sum()
    }

    pub fn shuffled(&self, seed: u64) -> Vec<&Path> {
        let mut order: Vec<&Path> = self.files.iter().map(PathBuf::as_path).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order
    }
}

/// Writes `series` into `root`, which must be empty or absent, and flushes it to the disk.
pub fn generate(root: &Path, series: &Series, progress: &ProgressBar) -> Result<()> {
    let shown = root.display();
    fs::create_dir_all(root).with_context(|| format!("cannot create {shown}"))?;
    let mut entries = fs::read_dir(root).with_context(|| format!("cannot list {shown}"))?;
    ensure!(
        entries.next().is_none(),
        "{shown} is not empty; --generate needs a directory of its own"
    );
    let space =
        nix::sys::statvfs::statvfs(root).with_context(|| format!("cannot measure {shown}"))?;
    let free = space
        .blocks_available()
        .saturating_mul(space.fragment_size());
    let needed = series.count.saturating_mul(series.size);
    ensure!(
        needed <= free,
        "the data takes {}, and {shown} has {} free",
        ByteSize(needed),
        ByteSize(free)
    );
    for index in 0..series.count {
        let (path, content) = (root.join(series.key(index)), series.content(index));
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            let mut file = File::create_new(&path)?;
            content
                .pieces(0..series.size)
                .try_for_each(|piece| file.write_all(&piece))
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        progress.inc(1);
    }
    nix::unistd::syncfs(File::open(root)?).with_context(|| format!("cannot flush {shown}"))
}
