//! The attributes of one file, as its server has them now.

use super::{acl, beneath::Root};
use crate::source::{Attrs, Error, Inode, Kind, Result};
use rustix::{
    fs::{AtFlags, FileType, OFlags, StatxFlags, fstat, makedev, readlinkat, statx},
    io::Errno,
};
use std::os::fd::OwnedFd;

/// Asks the server, whatever the kernel has cached.
pub const FROM_SERVER: AtFlags = AtFlags::STATX_FORCE_SYNC;

pub struct Status {
    pub attrs: Attrs,
    pub device: u64,
    links: u32,
}

impl Status {
    /// A special file is not found.
    pub fn of(file: &OwnedFd, sync: AtFlags) -> Result<Self> {
        let nanos = |seconds: i64, nanos: u32| {
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(nanos.into())
        };
        let flags = AtFlags::EMPTY_PATH | sync;
        let (attrs, number, mode, device, links);
        match statx(file, "", flags, StatxFlags::BASIC_STATS) {
            Ok(s) => {
                (number, mode, links) = (s.stx_ino, s.stx_mode.into(), s.stx_nlink);
                device = makedev(s.stx_dev_major, s.stx_dev_minor);
                attrs = Attrs {
                    size: s.stx_size,
                    mtime_ns: nanos(s.stx_mtime.tv_sec, s.stx_mtime.tv_nsec),
                    ctime_ns: nanos(s.stx_ctime.tv_sec, s.stx_ctime.tv_nsec),
                    uid: s.stx_uid,
                    gid: s.stx_gid,
                    ..Attrs::default()
                };
            }
            Err(Errno::NOSYS) => {
                let s = fstat(file)?;
                (number, mode, links) = (s.st_ino, s.st_mode, s.st_nlink as u32);
                device = s.st_dev;
                attrs = Attrs {
                    size: s.st_size as u64,
                    mtime_ns: nanos(s.st_mtime, s.st_mtime_nsec as u32),
                    ctime_ns: nanos(s.st_ctime, s.st_ctime_nsec as u32),
                    uid: s.st_uid,
                    gid: s.st_gid,
                    ..Attrs::default()
                };
            }
            Err(errno) => return Err(errno.into()),
        }
        let inode = Inode {
            number,
            is_stable: true,
            may_be_linked_or_migrated: false,
        };
        let attrs = Attrs {
            kind: kind(FileType::from_raw_mode(mode)).ok_or(Error::NotFound)?,
            mode: (mode & 0o7777) as u16,
            version: inode.version(attrs.mtime_ns, attrs.ctime_ns),
            inode: Some(inode),
            ..attrs
        };
        Ok(Self {
            attrs,
            device,
            links,
        })
    }

    /// Adds what takes more than a `stat` to learn.
    pub fn complete(self, root: &Root, file: &OwnedFd, with_acls: bool) -> Result<Attrs> {
        let mut attrs = self.attrs;
        if let Some(inode) = &mut attrs.inode {
            inode.is_stable = root.has_stable_numbers(self.device);
            inode.may_be_linked_or_migrated =
                attrs.kind == Kind::File && (self.links > 1 || root.is_lustre());
        }
        if attrs.kind == Kind::Symlink {
            attrs.extra = readlinkat(file, "", Vec::new())?.into_bytes();
        } else if with_acls {
            acl::mirror(file, &mut attrs)?;
        }
        Ok(attrs)
    }
}

pub fn kind(file_type: FileType) -> Option<Kind> {
    match file_type {
        FileType::RegularFile => Some(Kind::File),
        FileType::Directory => Some(Kind::Directory),
        FileType::Symlink => Some(Kind::Symlink),
        _ => None,
    }
}

pub fn attrs(root: &Root, path: &[u8], with_acls: bool, sync: AtFlags) -> Result<Attrs> {
    let mut file = root.open(path, OFlags::PATH)?;
    let mut status = Status::of(&file, sync)?;
    if status.links == 0 {
        // An NFS client had the name cached for a file since replaced. It now knows, and asks again.
        file = root.open(path, OFlags::PATH)?;
        status = Status::of(&file, sync)?;
    }
    if status.attrs.kind == Kind::Directory {
        root.note_directory(path, status.device);
    }
    let mut attrs = status.complete(root, &file, with_acls)?;
    if with_acls && path.is_empty() {
        acl::mirror_ancestors(root.path(), &mut attrs, sync)?;
    }
    Ok(attrs)
}

/// The paths of the root and of each directory down to the one that holds `path`.
pub fn directories_above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ends = [0].into_iter().chain(memchr::memchr_iter(b'/', path));
    ends.map(|end| &path[..end])
}
