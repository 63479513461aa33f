//! The attributes of one file, as its server has them now.

use super::{acl, beneath::Root};
use crate::source::{Attrs, Error, Kind, Result, Version};
use rustix::{
    fs::{AtFlags, FileType, OFlags, StatxFlags, fstat, readlinkat, statx},
    io::Errno,
};
use std::os::fd::OwnedFd;

pub struct Inode {
    pub number: u64,
    pub attrs: Attrs,
    unlinked: bool,
}

impl Inode {
    /// Asks the server, whatever the kernel has cached. A special file is not found.
    pub fn of(file: &OwnedFd) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let (number, unlinked, mode, uid, gid, size, times) =
            match statx(file, "", flags, StatxFlags::BASIC_STATS) {
                Ok(s) => {
                    let times = [s.stx_mtime, s.stx_ctime].map(|t| (t.tv_sec, t.tv_nsec));
                    (
                        s.stx_ino,
                        s.stx_nlink == 0,
                        s.stx_mode.into(),
                        s.stx_uid,
                        s.stx_gid,
                        s.stx_size,
                        times,
                    )
                }
                Err(Errno::NOSYS) => {
                    let s = fstat(file)?;
                    let times = [
                        (s.st_mtime, s.st_mtime_nsec as u32),
                        (s.st_ctime, s.st_ctime_nsec as u32),
                    ];
                    (
                        s.st_ino,
                        s.st_nlink == 0,
                        s.st_mode,
                        s.st_uid,
                        s.st_gid,
                        s.st_size as u64,
                        times,
                    )
                }
                Err(errno) => return Err(errno.into()),
            };
        let [mtime_ns, ctime_ns] = times.map(|(seconds, nanos)| {
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(nanos.into())
        });
        // The device number is left out: it changes when a network filesystem is mounted again.
        let identity = [number as i64, mtime_ns, ctime_ns].map(i64::to_le_bytes);
        let attrs = Attrs {
            kind: kind(FileType::from_raw_mode(mode)).ok_or(Error::NotFound)?,
            size,
            mtime_ns,
            ctime_ns,
            mode: (mode & 0o7777) as u16,
            uid,
            gid,
            version: Version(blake3::hash(identity.as_flattened()).as_bytes()[..8].into()),
            extra: Vec::new(),
        };
        Ok(Self {
            number,
            attrs,
            unlinked,
        })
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

pub fn attrs(root: &Root, path: &[u8], with_acls: bool) -> Result<Attrs> {
    if path.is_empty() {
        root.follow_replacement();
    }
    let mut file = root.open(path, OFlags::PATH)?;
    let mut inode = Inode::of(&file)?;
    if inode.unlinked {
        // An NFS client had the name cached for a file since replaced. It now knows, and asks again.
        file = root.open(path, OFlags::PATH)?;
        inode = Inode::of(&file)?;
    }
    let mut attrs = inode.attrs;
    if attrs.kind == Kind::Symlink {
        attrs.extra = readlinkat(&file, "", Vec::new())?.into_bytes();
    } else if with_acls {
        acl::mirror(&file, &mut attrs)?;
        if path.is_empty() {
            acl::mirror_ancestors(root.path(), &mut attrs)?;
        }
    }
    Ok(attrs)
}
