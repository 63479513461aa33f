//! Attributes and errors in the kernel's terms.

use crate::{
    catalog::FileId,
    source::{Attrs, Error, Kind},
};
use fuser::{Errno, FileAttr, FileType, INodeNo};
use std::time::{Duration, SystemTime};

/// Buffered readers size their buffer by `st_blksize`. One that covers a small file gets it in one
/// READ, but a large one would turn each small read of a large file into megabytes.
const WHOLE_FILE_BYTES: u64 = 256 << 10;
const PAGE_BYTES: u64 = 4096;

pub fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
    }
}

pub fn file_attr(id: FileId, attrs: &Attrs) -> FileAttr {
    let time = |ns: i64| match (Duration::from_nanos(ns.unsigned_abs()), ns < 0) {
        (before, true) => SystemTime::UNIX_EPOCH - before,
        (after, false) => SystemTime::UNIX_EPOCH + after,
    };
    let block_bytes = match attrs.size {
        size if attrs.kind == Kind::File && size <= WHOLE_FILE_BYTES => size.next_power_of_two(),
        _ => PAGE_BYTES,
    };
    FileAttr {
        ino: INodeNo(id.0.into()),
        size: attrs.size,
        blocks: attrs.size.div_ceil(512),
        atime: time(attrs.mtime_ns),
        mtime: time(attrs.mtime_ns),
        ctime: time(attrs.ctime_ns),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(attrs.kind),
        perm: attrs.mode,
        // For a directory, 1 tells `find` not to count subdirectories by it.
        nlink: 1,
        uid: attrs.uid,
        gid: attrs.gid,
        rdev: 0,
        blksize: block_bytes.max(PAGE_BYTES) as u32,
        flags: 0,
    }
}

pub fn errno(error: &Error) -> Errno {
    match error {
        Error::NotFound => Errno::ENOENT,
        Error::Changed => Errno::ESTALE,
        Error::Denied(_) => Errno::EACCES,
        Error::Throttled(_) | Error::Unavailable(_) | Error::Failed(_) => Errno::EIO,
    }
}
