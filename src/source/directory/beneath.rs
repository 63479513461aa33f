//! Opens paths beneath the source's root, never through a symlink.
//!
//! The root is whatever directory has its path now, so a filesystem that is mounted again is
//! found again. The bare mount point that shows in between counts as an outage, not as a dataset
//! whose files were all deleted.

use super::inode::Status;
use crate::{
    mount_table::Table,
    source::{Attrs, Error, Inode, Result, check_path},
};
use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, Mode, OFlags, ResolveFlags, openat, openat2},
    io::Errno,
};
use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::watch;

const STEP: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// While the source is in use, the root's path is opened again this often.
const REOPEN_AFTER: Duration = Duration::from_secs(1);

pub struct Root {
    path: PathBuf,
    state: Mutex<State>,
    /// Counts the filesystems that have held the root before this one.
    remounts: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    /// The descriptor, and when its path was last opened.
    open: Option<(Arc<OwnedFd>, Instant)>,
    filesystem: Option<Filesystem>,
    /// The root as it was when it last had entries, until it is first opened.
    expected: Option<Attrs>,
}

#[derive(Clone, Copy)]
struct Filesystem {
    device: u64,
    /// Of the root. A bind mount can have the device of its bare mount point.
    inode: Option<Inode>,
    /// The number of steps in the path of its mount point.
    depth: usize,
    has_stable_numbers: bool,
    is_local: bool,
}

impl Root {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            state: Mutex::default(),
            remounts: watch::Sender::new(0),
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

    pub fn expect(&self, earlier: Attrs) {
        self.state.lock().expected = Some(earlier);
    }

    pub fn remounts(&self) -> u64 {
        *self.remounts.borrow()
    }

    /// Gives up on a call that hangs on a filesystem whose place another has taken.
    pub async fn unless_remounted<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut remounts = self.remounts.subscribe();
        tokio::select! {
            biased;
            answer = call => answer,
            _ = remounts.changed() => Err(Error::Unavailable("it was mounted again".into())),
        }
    }

    /// Whether files on `device` keep their inode numbers. In doubt, they do.
    pub fn has_stable_numbers(&self, device: u64) -> bool {
        let filesystem = self.state.lock().filesystem;
        filesystem.is_none_or(|it| it.device != device || it.has_stable_numbers)
    }

    pub fn is_local(&self) -> bool {
        self.state.lock().filesystem.is_some_and(|it| it.is_local)
    }

    /// Opens `path` itself, even if it is a symlink, which only `O_PATH` can do.
    pub fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        check_path(path)?;
        let root = self.descriptor(path.is_empty())?;
        let path = if path.is_empty() { b"." } else { path };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(match openat2(&*root, path, flags, Mode::empty(), resolve) {
            // A kernel before 5.6, a seccomp filter, or a path over `PATH_MAX`.
            Err(Errno::NOSYS | Errno::PERM | Errno::NAMETOOLONG) => walk(&root, path, flags),
            opened => opened,
        }?)
    }

    /// No descriptor is closed under the lock, since that can hang too.
    fn descriptor(&self, must_reopen: bool) -> Result<Arc<OwnedFd>> {
        if let Some((descriptor, opened)) = &mut self.state.lock().open {
            if !must_reopen && opened.elapsed() < REOPEN_AFTER {
                return Ok(descriptor.clone());
            }
            // The other threads go on with the descriptor that there is.
            *opened = Instant::now();
        }
        let reopened = self.reopen();
        let open = reopened.clone().ok().map(|it| (it, Instant::now()));
        let before = std::mem::replace(&mut self.state.lock().open, open);
        drop(before);
        reopened
    }

    fn reopen(&self) -> Result<Arc<OwnedFd>> {
        // A root that is missing is a filesystem that is not mounted, not a deleted dataset.
        let opened = rustix::fs::open(&self.path, STEP, Mode::empty())
            .map_err(|errno| Error::Unavailable(errno.to_string()))?;
        let status = Status::of(&opened, AtFlags::STATX_DONT_SYNC)?;
        let (before, expected) = {
            let state = self.state.lock();
            (state.filesystem, state.expected.clone())
        };
        if before.is_some_and(|it| (it.device, it.inode) == (status.device, status.attrs.inode)) {
            return Ok(opened.into());
        }
        let filesystem = self.filesystem(&status);
        let is_empty = || std::fs::read_dir(&self.path).is_ok_and(|mut it| it.next().is_none());
        let is_mount_point = filesystem.depth == self.path.components().count();
        let is_unmounted = match (before, expected) {
            (Some(before), _) => filesystem.depth < before.depth,
            (None, Some(earlier)) => {
                !is_mount_point && !status.attrs.is_same_inode(&earlier) && is_empty()
            }
            (None, None) => false,
        };
        if is_unmounted {
            return Err(Error::Unavailable("its filesystem is not mounted".into()));
        }
        let replaced = self.state.lock().filesystem.replace(filesystem);
        if replaced.is_some_and(|it| it.device != filesystem.device) {
            tracing::info!("the source's filesystem has been mounted again");
            self.remounts.send_modify(|count| *count += 1);
        }
        Ok(opened.into())
    }

    fn filesystem(&self, root: &Status) -> Filesystem {
        let table = Table::read().unwrap_or(Table(Vec::new()));
        let mount = table.holding(&self.path);
        Filesystem {
            device: root.device,
            inode: root.attrs.inode,
            depth: mount.map_or(0, |mount| mount.point.components().count()),
            has_stable_numbers: !mount.is_some_and(|mount| mount.may_renumber()),
            is_local: mount.is_some_and(|mount| !mount.is_remote()),
        }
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
        let root = Root::new(dir.path().into()).descriptor(false).unwrap();
        let open = |path: &[u8]| walk(&root, path, OFlags::NOFOLLOW).map(drop);
        assert_eq!(open(b"a/b/file"), Ok(()));
        assert_eq!(open(b"a/to-dir/file"), Err(Errno::NOTDIR));
        assert_eq!(open(b"a/to-file"), Err(Errno::LOOP));
    }
}
