//! Reads a file in chunks, and yields each only after the server has confirmed the version.
//!
//! A chunk is one job: open, read, confirm. Nothing is asked before the read, because a file that
//! still has its version afterwards had it throughout.

use super::{beneath::Root, inode::Inode};
use crate::{
    pool::Pool,
    source::{Attrs, Error, Result, Version, buffers::Buffers},
};
use bytes::Bytes;
use futures_util::{Stream, stream};
use moka::{policy::EvictionPolicy, sync::Cache};
use rustix::{
    buffer::spare_capacity,
    fs::{Advice, OFlags, fadvise},
    io::{Errno, pread},
};
use std::{num::NonZeroU64, ops::Range, os::fd::OwnedFd, sync::Arc, time::Duration};
use tokio::sync::oneshot;

const THREADS: usize = 512;
const CHUNK_BYTES: u64 = 2 << 20;
const MAX_HELD: u64 = 256;
const HELD_IDLE: Duration = Duration::from_secs(600);

pub struct Reader {
    root: Arc<Root>,
    pool: Pool,
    buffers: Buffers,
    /// Files that are read in parts stay open, so that they outlive their names.
    held: Cache<(Vec<u8>, Version), Arc<Held>>,
}

struct Held {
    file: OwnedFd,
    number: u64,
}

struct Wanted {
    key: (Vec<u8>, Version),
    size: u64,
    mtime_ns: i64,
}

impl Wanted {
    fn is(&self, inode: &Inode) -> bool {
        inode.attrs.version == self.key.1 && inode.attrs.size == self.size
    }
}

impl Reader {
    pub fn new(root: Arc<Root>) -> Self {
        let held = Cache::builder()
            .max_capacity(MAX_HELD)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(HELD_IDLE);
        Self {
            root,
            pool: Pool::new("source-reads", THREADS),
            buffers: Buffers::new(crate::source::BUFFER_BYTES),
            held: held.build(),
        }
    }

    pub fn stream(
        self: Arc<Self>,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> impl Stream<Item = Result<Bytes>> + use<> {
        let wanted = Arc::new(Wanted {
            key: (path.into(), attrs.version.clone()),
            size: attrs.size,
            mtime_ns: attrs.mtime_ns,
        });
        let chunks = range.clone().step_by(CHUNK_BYTES as usize);
        futures_util::StreamExt::then(stream::iter(chunks), move |start| {
            self.clone()
                .chunk(wanted.clone(), start..range.end.min(start + CHUNK_BYTES))
        })
    }

    async fn chunk(self: Arc<Self>, wanted: Arc<Wanted>, range: Range<u64>) -> Result<Bytes> {
        let share = self.buffers.share(range.end - range.start).await;
        let (sender, result) = oneshot::channel();
        self.pool.clone().spawn(move || {
            if sender.is_closed() {
                return;
            }
            // Closing can be a round trip too, so it comes after the answer.
            let mut to_close = None;
            let read = self.read(&wanted, range, &mut to_close);
            let _ = sender.send(read.map(|bytes| share.hold(bytes)));
        });
        match result.await {
            Ok(Err(Error::NotFound)) => Err(Error::Changed),
            Ok(read) => read,
            Err(lost) => Err(Error::Failed(lost.to_string())),
        }
    }

    fn read(
        &self,
        wanted: &Wanted,
        range: Range<u64>,
        to_close: &mut Option<OwnedFd>,
    ) -> Result<Vec<u8>> {
        let in_parts = range != (0..wanted.size);
        if in_parts && let Some(held) = self.held.get(&wanted.key) {
            match self.read_held(&held, wanted, range.clone()) {
                Ok(bytes) => return Ok(bytes),
                // The descriptor may be stale while the path is good.
                Err(_) => self.held.invalidate(&wanted.key),
            }
        }
        // Should the name now be a FIFO's, opening does not block and `pread` refuses it.
        let file = self
            .root
            .open(&wanted.key.0, OFlags::NONBLOCK | OFlags::NOCTTY)?;
        // Without read-ahead, the pages that are read are the only ones to drop.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let bytes = read_uncached(&file, range);
        let inode = Inode::of(&file)?;
        if !wanted.is(&inode) {
            return Err(Error::Changed);
        }
        if in_parts {
            let held = Held {
                file,
                number: inode.number,
            };
            self.held.insert(wanted.key.clone(), Arc::new(held));
        } else {
            *to_close = Some(file);
        }
        bytes
    }

    fn read_held(&self, held: &Held, wanted: &Wanted, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = read_uncached(&held.file, range)?;
        let now = Inode::of(&held.file)?;
        if wanted.is(&now) {
            return Ok(bytes);
        }
        // Losing its name changes a file's ctime, and nothing else about it.
        let named = self.root.open(&wanted.key.0, OFlags::PATH);
        let lost_name = match named.and_then(|file| Inode::of(&file)) {
            Ok(named) => named.number != held.number,
            Err(error) => matches!(error, Error::NotFound),
        };
        let same = (now.attrs.size, now.attrs.mtime_ns) == (wanted.size, wanted.mtime_ns);
        (lost_name && same).then_some(bytes).ok_or(Error::Changed)
    }
}

/// Reads all of `range`, and takes it out of the page cache again.
fn read_uncached(file: &OwnedFd, range: Range<u64>) -> Result<Vec<u8>> {
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    while bytes.len() < length as usize {
        let offset = range.start + bytes.len() as u64;
        match pread(file, spare_capacity(&mut bytes), offset) {
            Ok(0) => return Err(Error::Failed("the file is shorter than its size".into())),
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let _ = fadvise(file, range.start, NonZeroU64::new(length), Advice::DontNeed);
    Ok(bytes)
}
