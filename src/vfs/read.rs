//! One read, from top to bottom: RAM, then disk, then the source.
//!
//! A read returns all the bytes that the file has in its range, of one version, or an error.

use super::Vfs;
use crate::{
    cache::{BLOCK_BYTES, Block, blocks_of, bytes_of},
    catalog::{Binding, FileId, KEEPS_CHANGING, Nodes, Requester},
    fetch::{Sample, Tier},
    prefetch::Read,
    source::{Error, Result},
    stats::{Counter, ReadStats},
};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A file may change again while it is moved to its new version, but not for ever.
const MAX_VERSIONS: usize = 6;
const MISSED_PAUSE: Duration = Duration::from_millis(100);
/// A file of this size, which is not read in one go, has its end read with its first miss.
pub(super) const LARGE_BYTES: u64 = 4 << 20;
/// Readers in a process namespace that the daemon cannot see all have thread 0. They are spread
/// over this many, by file, which is enough for plans to follow them.
const UNSEEN_THREADS: u32 = 32;

/// Bytes of a file, in the blocks that hold them.
#[derive(Default)]
pub struct Data {
    blocks: Vec<Block>,
    bytes: Range<u64>,
    /// Instead of blocks, for a file that is changing.
    uncached: Vec<u8>,
}

impl Data {
    fn cached(blocks: Vec<Block>, bytes: Range<u64>) -> Self {
        Self {
            blocks,
            bytes,
            ..Self::default()
        }
    }

    pub(super) fn uncached(uncached: Vec<u8>) -> Self {
        Self {
            uncached,
            ..Self::default()
        }
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let starts = blocks_of(self.bytes.clone()).map(|index| u64::from(index) * BLOCK_BYTES);
        let cached = self.blocks.iter().zip(starts).map(|(block, start)| {
            let end = block.len().min((self.bytes.end - start) as usize);
            &block[self.bytes.start.saturating_sub(start) as usize..end]
        });
        cached.chain(Some(&self.uncached[..]).filter(|bytes| !bytes.is_empty()))
    }
}

pub enum Outcome {
    Now(Data),
    Later(BoxFuture<'static, Result<Data>>),
}

impl Outcome {
    /// The bytes, for a caller that can wait.
    pub async fn finish(self) -> Result<Data> {
        match self {
            Self::Now(data) => Ok(data),
            Self::Later(data) => data.await,
        }
    }
}

#[derive(Default)]
pub(super) struct Counters {
    /// Reads and bytes, from RAM, from disk and from the source.
    served: [(Counter, Counter); 3],
    waited_micros: Counter,
    /// How many reads of each file wait for the source.
    waiting: Mutex<foldhash::HashMap<FileId, u64>>,
    errors: Counter,
}

impl Counters {
    fn count(&self, tier: Option<Tier>, bytes: &Range<u64>) {
        let (reads, total) = &self.served[tier.map_or(2, |tier| tier as usize)];
        reads.add(1);
        total.add(bytes.end - bytes.start);
    }

    pub fn is_waiting(&self, id: FileId) -> bool {
        self.waiting.lock().contains_key(&id)
    }

    pub fn stats(&self) -> ReadStats {
        let [ram, disk, source] = &self.served;
        ReadStats {
            ram_hits: ram.0.get(),
            disk_hits: disk.0.get(),
            misses: source.0.get(),
            ram_bytes: ram.1.get(),
            disk_bytes: disk.1.get(),
            miss_bytes: source.1.get(),
            waited_seconds: self.waited_micros.get() as f64 / 1e6,
            waiting: self.waiting.lock().values().sum(),
            errors: self.errors.get(),
        }
    }
}

/// Counts a read as waiting for the source, until it is answered or its reader is killed.
struct Waiting<'a> {
    counters: &'a Counters,
    id: FileId,
    start: Instant,
}

impl<'a> Waiting<'a> {
    fn since(counters: &'a Counters, id: FileId, start: Instant) -> Self {
        *counters.waiting.lock().entry(id).or_default() += 1;
        Self {
            counters,
            id,
            start,
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut waiting = self.counters.waiting.lock();
        match waiting.get_mut(&self.id) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(waiting.remove(&self.id)),
        }
        let waited = self.start.elapsed().as_micros() as u64;
        self.counters.waited_micros.add(waited);
    }
}

impl Vfs {
    pub fn read(self: &Arc<Self>, id: FileId, offset: u64, len: u32, reader: Requester) -> Outcome {
        self.read_version(id, offset..offset.saturating_add(len.into()), reader, 1)
    }

    fn read_version(
        self: &Arc<Self>,
        id: FileId,
        wanted: Range<u64>,
        reader: Requester,
        version: usize,
    ) -> Outcome {
        let Some(bound) = self.catalog.nodes.bound(id) else {
            return failed("not a file");
        };
        if bound.binding.is_following() {
            return self.read_changed(id, wanted, reader, version, bound.binding);
        }
        let Some(sample) = Sample::bound(&self.catalog, id, bound) else {
            return failed("not a file, or larger than 512 TiB");
        };
        if self.keeps_changing(&sample) {
            return self.read_changed(id, wanted, reader, version, sample.binding);
        }
        let (size, visible) = (sample.attrs.size, sample.visible_bytes);
        let bytes = wanted.start.min(visible)..wanted.end.min(visible);
        if bytes.is_empty() {
            return Outcome::Now(Data::default());
        }
        let mut slowest = Tier::Ram;
        let cached = blocks_of(bytes.clone()).map(|index| {
            let held = bytes_of(index..index + 1, size);
            let is_whole = bytes.start <= held.start && held.end <= bytes.end;
            let (block, tier) = self.fetcher.cached(&sample, index, is_whole)?;
            slowest = slowest.max(tier);
            Some(block)
        });
        let blocks: Vec<Option<Block>> = cached.collect();
        let mut read = self.describe(id, bytes.clone(), size, reader.thread);
        if blocks.iter().all(Option::is_some)
            && self.mark_served(&sample, &bytes, blocks.iter().flatten())
        {
            self.reads.count(Some(slowest), &bytes);
            let blocks = blocks.into_iter().flatten().collect();
            // Before the reply, or the reader's next read could overtake this one.
            self.prefetcher.note(read, reader.uid);
            return Outcome::Now(Data::cached(blocks, bytes));
        }
        let demand = self
            .fetcher
            .demand(&sample, blocks_of(bytes.clone()).start, blocks);
        (read.fetched_bytes, read.waits_for_source) =
            (demand.fetched_bytes, demand.waits_for_source);
        self.prefetcher.note(read, reader.uid);
        self.record_end(&sample);
        let (vfs, start) = (self.clone(), Instant::now());
        let later = async move {
            let waiting = demand
                .waits_for_source
                .then(|| Waiting::since(&vfs.reads, id, start));
            let blocks = demand.blocks.await;
            let tier = waiting.is_none().then_some(Tier::Disk);
            drop(waiting);
            match blocks {
                Ok(blocks) if vfs.mark_served(&sample, &bytes, blocks.iter()) => {
                    vfs.reads.count(tier, &bytes);
                    Ok(Data::cached(blocks, bytes))
                }
                Ok(_) | Err(Error::NotFound | Error::Changed) => {
                    let again = vfs.read_changed(id, wanted, reader, version, sample.binding);
                    again.finish().await
                }
                Err(error) => Err(vfs.note_failure(id, error)),
            }
        };
        Outcome::Later(later.boxed())
    }

    /// Reads a file whose version in `failed` the source does not have, or cannot be trusted to keep.
    fn read_changed(
        self: &Arc<Self>,
        id: FileId,
        wanted: Range<u64>,
        reader: Requester,
        version: usize,
        failed: Binding,
    ) -> Outcome {
        let vfs = self.clone();
        let later = async move {
            let waiting = Waiting::since(&vfs.reads, id, Instant::now());
            let followed = match vfs.catalog.source.backend().directory() {
                Some(_) => vfs.follow(id, wanted.clone(), failed, reader).await,
                None => vfs.may_read_again(id, failed, version).await.map(|()| None),
            };
            drop(waiting);
            match followed {
                Ok(Some(data)) => {
                    vfs.reads.count(None, &(0..data.uncached.len() as u64));
                    Ok(data)
                }
                Ok(None) if version < MAX_VERSIONS => {
                    let again = vfs.read_version(id, wanted, reader, version + 1);
                    again.finish().await
                }
                Ok(None) => Err(vfs.note_failure(id, Error::Changed)),
                Err(error) => Err(vfs.note_failure(id, error)),
            }
        };
        Outcome::Later(later.boxed())
    }

    /// An object is read again if its inode has moved, or if the store still lists its version, since
    /// a proxy or one server of a store can miss an object for a moment.
    async fn may_read_again(&self, id: FileId, failed: Binding, attempts: usize) -> Result<()> {
        let nodes = &self.catalog.nodes;
        if nodes.bound(id).is_some_and(|it| it.binding != failed) {
            return Ok(());
        }
        if nodes.is_detached(id) || self.catalog.is_frozen() {
            return Err(Error::Changed);
        }
        tokio::time::sleep(MISSED_PAUSE * attempts as u32).await;
        Ok(())
    }

    /// Whether it is of no use to wait for the file to settle.
    fn keeps_changing(&self, sample: &Sample) -> bool {
        self.catalog.recent_changes(sample.id) >= Some(KEEPS_CHANGING)
            && self.catalog.is_unsettled(&sample.attrs)
    }

    /// Records the last block of a directory source's large file as served. Where a reader may have
    /// been told an old size, only that block can tell an append from a longer rewrite.
    fn record_end(self: &Arc<Self>, sample: &Sample) {
        let (nodes, visible) = (&self.catalog.nodes, sample.visible_bytes);
        let total = blocks_of(0..visible).end;
        if visible < LARGE_BYTES
            || self.catalog.source.backend().directory().is_none()
            || self.catalog.is_frozen()
            || has_served_end(nodes, sample.id, visible)
            || self.fetcher.is_in_flight(&sample.key.block(total - 1))
        {
            return;
        }
        let cached = self.fetcher.cached(sample, total - 1, true);
        let last = vec![cached.map(|(block, _)| block)];
        let demand = self.fetcher.demand(sample, total - 1, last);
        let (vfs, sample) = (self.clone(), sample.clone());
        self.runtime.spawn(async move {
            if let Ok(blocks) = demand.blocks.await {
                vfs.mark_served(&sample, &(visible - 1..visible), blocks.iter());
            }
        });
    }

    /// Notes that the `blocks` that hold `bytes` are about to be served. False if the file has
    /// moved to another version meanwhile.
    fn mark_served<'a>(
        &self,
        sample: &Sample,
        bytes: &Range<u64>,
        blocks: impl Iterator<Item = &'a Block>,
    ) -> bool {
        let (nodes, visible) = (&self.catalog.nodes, sample.visible_bytes);
        if self.catalog.source.backend().directory().is_none() {
            return nodes.mark_served(sample.id, sample.binding);
        }
        let blocks = blocks_of(bytes.clone()).zip(blocks).map(|(index, block)| {
            let seen = bytes_of(index..index + 1, visible);
            (index, &block[..(seen.end - seen.start) as usize])
        });
        nodes.record_served(sample.id, sample.binding, blocks_of(0..visible).end, blocks)
    }

    fn note_failure(&self, id: FileId, error: Error) -> Error {
        self.reads.errors.add(1);
        let path = self.catalog.nodes.path(id);
        tracing::warn!("cannot read {:?}: {error}", String::from_utf8_lossy(&path));
        error
    }

    /// Notes that `id` has been opened, which is all that shows of a read from the page cache.
    pub fn opened(&self, id: FileId, reader: Requester) {
        self.prefetcher
            .note(self.describe(id, 0..0, 0, reader.thread), reader.uid);
    }

    fn describe(&self, id: FileId, bytes: Range<u64>, file_bytes: u64, thread: u32) -> Read {
        Read {
            id,
            file: self.catalog.nodes.origin(id),
            bytes,
            file_bytes,
            thread: if thread == 0 {
                u32::MAX - id.0 % UNSEEN_THREADS
            } else {
                thread
            },
            fetched_bytes: 0,
            waits_for_source: false,
        }
    }
}

fn failed(why: &str) -> Outcome {
    Outcome::Later(std::future::ready(Err(Error::Failed(why.into()))).boxed())
}

pub(super) fn has_served_end(nodes: &Nodes, id: FileId, visible_bytes: u64) -> bool {
    let total = blocks_of(0..visible_bytes).end;
    total > 0 && nodes.has_served(id, total - 1, total)
}
