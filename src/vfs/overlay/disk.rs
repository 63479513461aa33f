//! The overlay's directory: plain files at the paths that they have in the mount.
//!
//! Paths are walked a name at a time from the root's descriptor, and no step follows a symlink.
//! What is reached is held by an `O_PATH` handle, and everything else is done to that handle.

use super::table::OwnId;
use crate::source::Kind;
use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, linkat, mkdirat, openat, unlinkat},
    io::Errno,
};
use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
};

/// The one name in the root that is not a user's. It marks the directory as an overlay, gives its
/// format, and holds the files that have been removed but are still open.
pub const MARKER: &str = ".aicache-overlay-1";
/// What the markers of all formats begin with.
pub const MARKER_STEM: &str = ".aicache-overlay-";

pub struct Disk {
    pub root: File,
}

/// A handle on `name` itself, even if that is a symlink.
pub fn handle(dir: &File, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(dir, name, flags, Mode::empty())?.into())
}

/// A path that leads to exactly what `handle` holds, for calls that take no such handle.
pub fn path_of(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

pub fn set_mode(handle: &File, mode: u32) -> io::Result<()> {
    fs::set_permissions(path_of(handle), Permissions::from_mode(mode & 0o7777))
}

/// Opens a directory for reading, or a file for reading and writing.
pub fn reopen(handle: &File) -> io::Result<File> {
    let found = handle.metadata()?;
    if !found.is_file() && !found.is_dir() {
        return Err(Errno::INVAL.into());
    }
    let mut options = File::options();
    options.read(true).write(found.is_file());
    options.open(path_of(handle))
}

pub fn unlink(dir: &File, name: &[u8], kind: Kind) -> io::Result<()> {
    let flags = match kind {
        Kind::Directory => AtFlags::REMOVEDIR,
        _ => AtFlags::empty(),
    };
    match unlinkat(dir, name, flags) {
        Err(Errno::NOENT) => Ok(()),
        unlinked => Ok(unlinked?),
    }
}

/// Gives the owner every right until it is dropped. A daemon that is not root needs that to go on
/// writing a file that was made read-only while it was open.
pub struct Lifted {
    handle: File,
    mode: Option<u32>,
}

impl Lifted {
    pub fn new(handle: File) -> io::Result<Self> {
        let mode = Some(handle.metadata()?.mode()).filter(|mode| mode & 0o700 != 0o700);
        if let Some(mode) = mode {
            set_mode(&handle, mode | 0o700)?;
        }
        Ok(Self { handle, mode })
    }
}

impl Drop for Lifted {
    fn drop(&mut self) {
        if let Some(mode) = self.mode {
            let _ = set_mode(&self.handle, mode);
        }
    }
}

impl Disk {
    pub fn open(&self, path: &[Vec<u8>]) -> io::Result<File> {
        let mut names = path.iter();
        names.try_fold(self.root.try_clone()?, |dir, name| handle(&dir, name))
    }

    /// Where a removed file waits until the kernel has let go of it.
    pub fn parked(id: OwnId) -> [Vec<u8>; 2] {
        [MARKER.into(), id.0.to_string().into()]
    }

    /// Gives what is about to be removed a second name. An empty directory gets a stand-in.
    pub fn park(&self, dir: &File, name: &[u8], id: OwnId, kind: Kind) -> io::Result<()> {
        let [marker, parked] = Self::parked(id);
        let marker = handle(&self.root, &marker)?;
        let made = match kind {
            Kind::Directory => mkdirat(&marker, parked, Mode::from_raw_mode(0o755)),
            _ => linkat(dir, name, &marker, parked, AtFlags::empty()),
        };
        match made {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    }

    pub fn discard(&self, id: OwnId, kind: Kind) -> io::Result<()> {
        let [marker, parked] = Self::parked(id);
        unlink(&handle(&self.root, &marker)?, &parked, kind)
    }

    /// Frees what an earlier process left parked and nobody needs.
    pub fn sweep(&self, is_needed: impl Fn(OwnId) -> bool) -> io::Result<()> {
        let marker = handle(&self.root, MARKER.as_bytes())?;
        let id = |name: &[u8]| str::from_utf8(name).ok()?.parse().ok().map(OwnId);
        let mut parked = entries(&marker)?;
        parked.retain(|(name, _)| !id(name).is_some_and(&is_needed));
        (parked.iter()).try_for_each(|(name, kind)| unlink(&marker, name, *kind))
    }

    /// Shows `add` every name, each directory before what is in it.
    pub fn scan(
        &self,
        mut add: impl FnMut(OwnId, &[u8], Kind) -> io::Result<OwnId>,
    ) -> io::Result<()> {
        let device = self.root.metadata()?.dev();
        let enter = |id, handle| {
            let dir = Lifted::new(handle)?;
            io::Result::Ok((id, entries(&dir.handle)?, dir))
        };
        let mut stack = vec![enter(OwnId::ROOT, self.root.try_clone()?)?];
        while let Some((id, rest, dir)) = stack.last_mut() {
            match rest.pop() {
                None => drop(stack.pop()),
                Some((name, _)) if *id == OwnId::ROOT && name == MARKER.as_bytes() => {}
                Some((name, Kind::Directory)) => {
                    let inner = handle(&dir.handle, &name)?;
                    if inner.metadata()?.dev() == device {
                        let inner = enter(add(*id, &name, Kind::Directory)?, inner)?;
                        stack.push(inner);
                    }
                }
                Some((name, kind)) => drop(add(*id, &name, kind)?),
            }
        }
        Ok(())
    }
}

/// Devices, pipes and sockets are left out.
fn entries(dir: &File) -> io::Result<Vec<(Vec<u8>, Kind)>> {
    let mut found = Vec::new();
    for entry in Dir::new(reopen(dir)?)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        let file_type = match entry.file_type() {
            FileType::Unknown => FileType::from_raw_mode(handle(dir, name)?.metadata()?.mode()),
            known => known,
        };
        let kind = match file_type {
            FileType::RegularFile => Kind::File,
            FileType::Directory if name != b"." && name != b".." => Kind::Directory,
            FileType::Symlink => Kind::Symlink,
            _ => continue,
        };
        found.push((name.into(), kind));
    }
    Ok(found)
}
