//! Opens paths beneath the source's root, never through a symlink.

use crate::source::{Error, Result, check_path};
use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fstat, openat, openat2},
    io::Errno,
};
use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

const STEP: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Root {
    path: PathBuf,
    /// Opened on first use, and again once it has gone stale.
    descriptor: Mutex<Option<Arc<OwnedFd>>>,
}

impl Root {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            descriptor: Mutex::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn check(&self) -> Result<()> {
        // The final `.` needs the right to search the directory, as every other path will.
        let opened = std::fs::read_dir(self.path.join("."));
        opened
            .map(drop)
            .map_err(|error| Error::Failed(error.to_string()))
    }

    /// Opens `path` itself, even if it is a symlink, which only `O_PATH` can do.
    pub fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        check_path(path)?;
        let path = if path.is_empty() { b"." } else { path };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = self.descriptor()?;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let opened = match openat2(&*root, path, flags, Mode::empty(), resolve) {
            // A kernel before 5.6, a seccomp filter, or a path over `PATH_MAX`.
            Err(Errno::NOSYS | Errno::PERM | Errno::NAMETOOLONG) => walk(&root, path, flags),
            opened => opened,
        };
        if matches!(opened, Err(Errno::STALE | Errno::NOTCONN | Errno::SHUTDOWN)) {
            // `root` is still held, so nothing is closed under the lock.
            self.descriptor
                .lock()
                .take_if(|held| Arc::ptr_eq(held, &root));
        }
        Ok(opened?)
    }

    /// Moves to a directory that has taken the root's name. One on another device is passed over:
    /// that is the bare mount point of a filesystem that was detached.
    pub fn follow_replacement(&self) {
        let Some(held) = self.descriptor.lock().clone() else {
            return;
        };
        let Ok(named) = rustix::fs::open(&self.path, STEP, Mode::empty()) else {
            return;
        };
        let replaced = match (fstat(&*held), fstat(&named)) {
            (Ok(old), Ok(new)) => old.st_dev == new.st_dev && old.st_ino != new.st_ino,
            (old, new) => old.is_err() && new.is_ok(),
        };
        if replaced {
            let before = self.descriptor.lock().replace(Arc::new(named));
            drop(before);
        }
    }

    fn descriptor(&self) -> Result<Arc<OwnedFd>> {
        if let Some(held) = &*self.descriptor.lock() {
            return Ok(held.clone());
        }
        // A root that is missing is a filesystem that is not mounted, not a deleted dataset.
        let opened = rustix::fs::open(&self.path, STEP, Mode::empty())
            .map_err(|errno| Error::Unavailable(errno.to_string()))?;
        let opened = Arc::new(opened);
        Ok(self
            .descriptor
            .lock()
            .get_or_insert_with(|| opened.clone())
            .clone())
    }
}

fn walk(root: &OwnedFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let mut steps = path.split(|&byte| byte == b'/');
    let name = steps.next_back().unwrap_or(path);
    let mut parent = None;
    for step in steps {
        let from = parent.as_ref().unwrap_or(root);
        parent = Some(openat(from, step, STEP | OFlags::NOFOLLOW, Mode::empty())?);
    }
    openat(parent.as_ref().unwrap_or(root), name, flags, Mode::empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn without_openat2_no_symlink_is_followed_either() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("a/b")).unwrap();
        std::fs::write(dir.path().join("a/b/file"), "x").unwrap();
        symlink("b", dir.path().join("a/to-dir")).unwrap();
        symlink("b/file", dir.path().join("a/to-file")).unwrap();
        let root = Root::new(dir.path().into()).descriptor().unwrap();
        let open = |path: &[u8]| walk(&root, path, OFlags::NOFOLLOW).map(drop);
        assert_eq!(open(b"a/b/file"), Ok(()));
        assert_eq!(open(b"a/to-dir/file"), Err(Errno::NOTDIR));
        assert_eq!(open(b"a/to-file"), Err(Errno::LOOP));
    }
}
