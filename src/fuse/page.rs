//! The reply to either kind of listing.

use super::attr::{file_attr, file_type};
use crate::{
    source::Kind,
    vfs::{DirEntry, Entry, Vfs},
};
use fuser::{Errno, Generation, INodeNo, ReplyDirectory, ReplyDirectoryPlus};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

/// What a READDIRPLUS entry takes beside its name.
const ENTRY_BYTES: usize = 152;

/// Each way to add an entry says whether there was room.
pub trait Page: Send + 'static {
    fn add_name(&mut self, number: u64, next_offset: u64, kind: Kind, name: &[u8]) -> bool;

    /// Adds the entry's attributes too, where the reply takes them and the kernel is to hold it.
    fn add_held(&mut self, _: &Vfs, entry: &DirEntry<'_>) -> bool {
        self.add_entry(entry)
    }

    fn send(self, outcome: Result<(), Errno>);

    fn add_entry(&mut self, entry: &DirEntry<'_>) -> bool {
        self.add_name(entry.id.0.into(), entry.next_offset, entry.kind, entry.name)
    }
}

impl Page for ReplyDirectory {
    fn add_name(&mut self, number: u64, next_offset: u64, kind: Kind, name: &[u8]) -> bool {
        !self.add(
            INodeNo(number),
            next_offset,
            file_type(kind),
            OsStr::from_bytes(name),
        )
    }

    fn send(self, outcome: Result<(), Errno>) {
        match outcome {
            Ok(()) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}

impl Page for ReplyDirectoryPlus {
    fn add_name(&mut self, number: u64, next_offset: u64, kind: Kind, name: &[u8]) -> bool {
        !self.add_without_attr(
            INodeNo(number),
            next_offset,
            file_type(kind),
            OsStr::from_bytes(name),
        )
    }

    fn add_held(&mut self, vfs: &Vfs, entry: &DirEntry<'_>) -> bool {
        let (next, name) = (entry.next_offset, OsStr::from_bytes(entry.name));
        if self.remaining_capacity() < (ENTRY_BYTES + name.len()).next_multiple_of(8) {
            return false;
        }
        let Some(Entry { id, attrs, lease }) = vfs.hold_listed(entry) else {
            return self.add_entry(entry);
        };
        let attr = file_attr(id, &attrs);
        !self.add_with_ttls(next, name, &lease.attrs, &lease.name, &attr, Generation(0))
    }

    fn send(self, outcome: Result<(), Errno>) {
        match outcome {
            Ok(()) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}
