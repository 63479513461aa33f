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
    fs::{AtFlags, Dir, DirEntry, Mode, OFlags, ResolveFlags, openat, openat2},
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
const MAX_MOUNT_POINTS: usize = 256;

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
    /// The topmost directories beneath the root that were seen on another filesystem.
    mount_points: Vec<Vec<u8>>,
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
    is_lustre: bool,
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

    pub fn is_lustre(&self) -> bool {
        self.state.lock().filesystem.is_some_and(|it| it.is_lustre)
    }

    pub fn note_directory(&self, path: &[u8], device: u64) {
        let mut state = self.state.lock();
        if state.filesystem.is_some_and(|it| it.device != device)
            && !path.is_empty()
            && state.mount_point_of(path).is_none()
            && state.mount_points.len() < MAX_MOUNT_POINTS
        {
            state.mount_points.push(path.into());
        }
    }

    /// Opens `path` itself, even if it is a symlink, which only `O_PATH` can do.
    pub fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        let opened = self.open_beneath(path, flags);
        let point = self.state.lock().mount_point_of(path).map(<[_]>::to_vec);
        let is_suspect = |point: &Vec<u8>| point == path || matches!(opened, Err(Error::NotFound));
        match point.filter(is_suspect) {
            Some(point) if self.is_bare(&point) => Err(not_mounted()),
            _ => opened,
        }
    }

    /// Whether nothing is mounted on `point` and it is empty. Opening it brings an automount back.
    fn is_bare(&self, point: &[u8]) -> bool {
        let Ok(directory) = self.open_beneath(point, OFlags::DIRECTORY) else {
            return false;
        };
        let device = Status::of(&directory, AtFlags::STATX_DONT_SYNC).map(|it| it.device);
        let is_on_root = device.ok() == self.state.lock().filesystem.map(|it| it.device);
        is_on_root && is_empty(directory)
    }

    fn open_beneath(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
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
        let is_empty = || openat(&opened, ".", OFlags::CLOEXEC, Mode::empty()).is_ok_and(is_empty);
        let is_mount_point = filesystem.depth == self.path.components().count();
        let is_unmounted = match (before, expected) {
            (Some(before), _) => filesystem.depth < before.depth,
            (None, Some(earlier)) => {
                !is_mount_point && !status.attrs.is_same_inode(&earlier) && is_empty()
            }
            (None, None) => false,
        };
        if is_unmounted {
            return Err(not_mounted());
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
            is_lustre: mount.is_some_and(|mount| mount.fstype == "lustre"),
        }
    }
}

impl State {
    fn mount_point_of(&self, path: &[u8]) -> Option<&[u8]> {
        let holds = |point: &&[u8]| {
            let rest = path.strip_prefix(*point);
            rest.is_some_and(|rest| rest.first().is_none_or(|&next| next == b'/'))
        };
        self.mount_points.iter().map(Vec::as_slice).find(holds)
    }
}

fn is_empty(directory: OwnedFd) -> bool {
    let is_dot = |entry: DirEntry| matches!(entry.file_name().to_bytes(), b"." | b"..");
    Dir::new(directory).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_dot)))
}

fn not_mounted() -> Error {
    Error::Unavailable("its filesystem is not mounted".into())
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
