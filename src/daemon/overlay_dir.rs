//! Checking, marking and locking the overlay's directory.
//!
//! The directory that comes out belongs to this user and is closed to all others, so nobody gets
//! past the mount's permissions by going to it. No other mount uses it.

use super::mounted::shared_memory;
use crate::vfs::overlay::{MARKER, MARKER_STEM};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::Path,
    time::{Duration, Instant},
};

/// A mount that has just been unmounted, or killed, lets go within this time.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub struct OverlayDir {
    dir: File,
    /// The inode numbers of its files, for one serving process after another.
    memory: File,
}

impl OverlayDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let dir = prepare(path)
            .with_context(|| format!("cannot use {} as the overlay (--overlay)", path.display()))?;
        let memory = shared_memory("aicache-overlay")?;
        Ok(Self { dir, memory })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.dir.as_fd(), self.memory.as_fd()]
    }
}

impl Drop for OverlayDir {
    /// Closing is not enough: a serving process that is stuck in the kernel has a copy.
    fn drop(&mut self) {
        let _ = self.dir.unlock();
    }
}

fn prepare(path: &Path) -> Result<File> {
    ensure!(path.is_dir() || !path.exists(), "it is not a directory");
    let is_new = !path.exists();
    fs::create_dir_all(path)?;
    let dir = File::open(path)?;
    let found = dir.metadata()?;
    let owner = found.uid();
    ensure!(owner == geteuid().as_raw(), "it belongs to user {owner}");
    let start = Instant::now();
    while let Err(error) = dir.try_lock() {
        match error {
            TryLockError::Error(error) => return Err(error).context("it cannot be locked"),
            _ if start.elapsed() > LOCK_PATIENCE => bail!("it is in use by another mount"),
            _ => std::thread::sleep(Duration::from_millis(20)),
        }
    }

    let (mut is_marked, mut is_empty) = (false, true);
    for entry in path.read_dir()? {
        let name = entry?.file_name();
        let is_marker = name.as_encoded_bytes().starts_with(MARKER_STEM.as_bytes());
        ensure!(
            !is_marker || name == MARKER,
            "its format is that of another release ({name:?})"
        );
        (is_marked, is_empty) = (is_marked || is_marker, false);
    }
    if found.mode() & 0o077 != 0 {
        // Closing a directory that is there for something else, such as /tmp, would do harm.
        ensure!(
            is_marked || is_empty && found.mode() & libc::S_ISVTX == 0,
            "other users have access to it and it may be in use; name a new directory, or close \
             this one with `chmod 700`"
        );
        dir.set_permissions(Permissions::from_mode(0o700))?;
    }
    if !is_marked {
        DirBuilder::new().mode(0o700).create(path.join(MARKER))?;
        dir.sync_all()?;
    }
    // What `fsync` confirms in it is only as safe as the directory's own name.
    for above in path.ancestors().skip(1).filter(|_| is_new) {
        let _ = File::open(above).and_then(|above| above.sync_all());
    }
    Ok(dir)
}
