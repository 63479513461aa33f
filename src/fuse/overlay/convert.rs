//! The overlay's attributes in the kernel's terms, and the reverse.

use crate::{
    fuse::attr::file_type,
    source::Kind,
    vfs::overlay::{Edit, New, Request, Stat},
};
use fuser::{
    Errno, FileAttr, Generation, INodeNo, Mode, Owner, ReplyAttr, ReplyEmpty, ReplyEntry, SetAttr,
    TimeOrNow,
};
use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use std::{
    io,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

/// Short, because a directory becomes the source's if the source gains one of that name.
pub const LEASE: Duration = Duration::from_secs(1);
/// Buffered writers send this much at a time.
const BLOCK_BYTES: u32 = 64 << 10;
/// The kernel sets this in the number of a request that it sends again.
const RESENT: u64 = 1 << 63;
const NANOS: i128 = 1_000_000_000;

pub fn request(request: &fuser::Request) -> Request {
    Request(request.request_id().0 & !RESENT)
}

pub fn new(kind: Kind, mode: Mode, umask: Mode, owner: &Owner) -> New {
    New {
        kind,
        mode: mode.difference(umask).bits().into(),
        uid: owner.uid,
        gid: owner.gid,
        target: Vec::new(),
    }
}

pub fn edit(changes: &SetAttr) -> Edit {
    Edit {
        size: changes.size,
        uid: changes.uid,
        gid: changes.gid,
        mode: changes.mode.map(|mode| mode.bits().into()),
        times: changes.atime.or(changes.mtime).map(|_| Timestamps {
            last_access: timespec(changes.atime),
            last_modification: timespec(changes.mtime),
        }),
    }
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let (tv_sec, tv_nsec) = match time {
        None => (0, UTIME_OMIT),
        Some(TimeOrNow::Now) => (0, UTIME_NOW),
        Some(TimeOrNow::SpecificTime(time)) => {
            let nanos = match time.duration_since(SystemTime::UNIX_EPOCH) {
                Ok(after) => after.as_nanos() as i128,
                Err(before) => -(before.duration().as_nanos() as i128),
            };
            (nanos.div_euclid(NANOS) as i64, nanos.rem_euclid(NANOS) as _)
        }
    };
    Timespec { tv_sec, tv_nsec }
}

pub fn attr(stat: &Stat) -> FileAttr {
    let (found, epoch) = (&stat.found, SystemTime::UNIX_EPOCH);
    let changed = Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
    FileAttr {
        ino: INodeNo(stat.id.0),
        size: found.size(),
        blocks: found.blocks(),
        atime: found.accessed().unwrap_or(epoch),
        mtime: found.modified().unwrap_or(epoch),
        ctime: epoch.checked_add(changed).unwrap_or(epoch),
        crtime: epoch,
        kind: file_type(stat.kind),
        perm: (found.mode() & 0o7777) as u16,
        nlink: (!stat.is_removed).into(),
        uid: found.uid(),
        gid: found.gid(),
        rdev: 0,
        blksize: BLOCK_BYTES,
        flags: 0,
    }
}

pub fn errno(error: io::Error) -> Errno {
    match error.raw_os_error() {
        // The kernel would take this to be about the request, and never send its like again.
        Some(libc::ENOSYS) => Errno::EOPNOTSUPP,
        Some(code) => Errno::from_i32(code),
        None if error.kind() == io::ErrorKind::StorageFull => Errno::ENOSPC,
        None => Errno::EIO,
    }
}

pub fn send_entry(reply: ReplyEntry, stat: Stat) {
    reply.entry(&LEASE, &attr(&stat), Generation(0));
}

pub fn send_attrs(reply: ReplyAttr, stat: Stat) {
    reply.attr(&LEASE, &attr(&stat));
}

pub fn send_data(reply: fuser::ReplyData, bytes: Vec<u8>) {
    reply.data(&bytes);
}

pub fn send_done(reply: ReplyEmpty, outcome: io::Result<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}
