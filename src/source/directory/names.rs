//! Lists a directory a page at a time, with names and kinds only.
//!
//! Between pages the directory stays open, since its offsets need not survive a second open. If it
//! has been lost to an error, the listing starts over, and sorting removes the repeats.

use super::{
    beneath::Root,
    inode::{self, FROM_SERVER, Status},
};
use crate::source::{Cursor, Entry, Error, Page, Result, is_name};
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::Mutex;
use rustix::fs::{Dir, FileType, Mode, OFlags, openat};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

const PAGE_NAMES: usize = 4096;
const MAX_UNFINISHED: u64 = 256;

pub struct Lister {
    root: Arc<Root>,
    unfinished: Cache<String, Arc<Mutex<Dir>>>,
    tokens: AtomicU64,
}

impl Lister {
    pub fn new(root: Arc<Root>) -> Self {
        let unfinished = Cache::builder()
            .max_capacity(MAX_UNFINISHED.min(super::descriptor_limit() / 8))
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(Duration::from_secs(60));
        Self {
            root,
            unfinished: unfinished.build(),
            tokens: AtomicU64::new(0),
        }
    }

    pub fn page(&self, dir: &[u8], from: &Cursor) -> Result<Page> {
        let unfinished = match from {
            Cursor::Token(token) => self.unfinished.remove(token),
            Cursor::Start | Cursor::After(_) => None,
        };
        let stream = match unfinished {
            Some(stream) => stream,
            None => Arc::new(Mutex::new(Dir::new(
                self.root.open(dir, OFlags::DIRECTORY)?,
            )?)),
        };
        let mut page = Page::default();
        if !fill(&mut page, &mut stream.lock())? {
            let token = self.tokens.fetch_add(1, Relaxed).to_string();
            self.unfinished.insert(token.clone(), stream);
            page.next = Some(Cursor::Token(token));
        }
        Ok(page)
    }
}

/// Returns whether the directory has ended.
fn fill(page: &mut Page, stream: &mut Dir) -> Result<bool> {
    for _ in 0..PAGE_NAMES {
        let Some(entry) = stream.read().transpose()? else {
            return Ok(true);
        };
        let name = entry.file_name().to_bytes();
        if matches!(name, b"." | b"..") {
            continue;
        }
        let kind = match entry.file_type() {
            _ if !is_name(name) => None,
            FileType::Unknown => {
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let file = openat(stream.fd()?, name, flags, Mode::empty());
                match file
                    .map_err(Error::from)
                    .and_then(|file| Status::of(&file, FROM_SERVER))
                {
                    Ok(status) => Some(status.attrs.kind),
                    Err(error) if error.is_transient() => return Err(error),
                    Err(_) => None,
                }
            }
            known => inode::kind(known),
        };
        match kind {
            Some(kind) => page.entries.push(&Entry {
                name,
                kind,
                attrs: None,
            }),
            None => page.skipped.push(String::from_utf8_lossy(name).into()),
        }
    }
    Ok(false)
}
