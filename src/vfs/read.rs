//! One read, from top to bottom: RAM, then disk, then the source.
//!
//! A read returns all the bytes that the file has in its range, of one version, or an error.

use super::Vfs;
use crate::{
    cache::{BLOCK_BYTES, Block, blocks_of, bytes_of},
    catalog::FileId,
    fetch::{Sample, Tier},
    prefetch::Read,
    source::{Error, Result},
    stats::{Counter, ReadStats},
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{ops::Range, sync::Arc};
use tokio::time::Instant;

/// A file may change again while it is moved to its new version, but not for ever.
const MAX_VERSIONS: usize = 3;
/// Readers in a process namespace that the daemon cannot see all have thread 0. They are spread
/// over this many, by file, which is enough for plans to follow them.
const UNSEEN_THREADS: u32 = 32;

/// Bytes of a file, in the blocks that hold them.
#[derive(Default)]
pub struct Data {
    blocks: Vec<Block>,
    bytes: Range<u64>,
}

impl Data {
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let starts = blocks_of(self.bytes.clone()).map(|index| u64::from(index) * BLOCK_BYTES);
        self.blocks.iter().zip(starts).map(|(block, start)| {
            let end = block.len().min((self.bytes.end - start) as usize);
            &block[self.bytes.start.saturating_sub(start) as usize..end]
        })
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
    waiting: Counter,
    errors: Counter,
}

impl Counters {
    fn count(&self, tier: Option<Tier>, bytes: &Range<u64>) {
        let (reads, total) = &self.served[tier.map_or(2, |tier| tier as usize)];
        reads.add(1);
        total.add(bytes.end - bytes.start);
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
            waiting: self.waiting.get(),
            errors: self.errors.get(),
        }
    }
}

/// Counts a read as waiting for the source, until it is answered or its reader is killed.
struct Waiting<'a>(&'a Counters, Instant);

impl<'a> Waiting<'a> {
    fn since(counters: &'a Counters, start: Instant) -> Self {
        counters.waiting.add(1);
        Self(counters, start)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.sub(1);
        self.0
            .waited_micros
            .add(self.1.elapsed().as_micros() as u64);
    }
}

impl Vfs {
    pub fn read(self: &Arc<Self>, id: FileId, offset: u64, len: u32, thread: u32) -> Outcome {
        self.read_version(id, offset..offset.saturating_add(len.into()), thread, 1)
    }

    fn read_version(
        self: &Arc<Self>,
        id: FileId,
        wanted: Range<u64>,
        thread: u32,
        version: usize,
    ) -> Outcome {
        let Some(sample) = Sample::of(&self.catalog, id) else {
            let error = Error::Failed("not a file, or larger than 512 TiB".into());
            return Outcome::Later(std::future::ready(Err(error)).boxed());
        };
        let size = sample.attrs.size;
        let bytes = wanted.start.min(size)..wanted.end.min(size);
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
        let mut read = self.describe(id, bytes.clone(), size, thread);
        if blocks.iter().all(Option::is_some) && self.catalog.nodes.mark_served(id, sample.binding)
        {
            self.reads.count(Some(slowest), &bytes);
            let blocks = blocks.into_iter().flatten().collect();
            // Before the reply, or the reader's next read could overtake this one.
            self.prefetcher.note(read);
            return Outcome::Now(Data { blocks, bytes });
        }
        let demand = self
            .fetcher
            .demand(&sample, blocks_of(bytes.clone()).start, blocks);
        (read.fetched_bytes, read.waits_for_source) =
            (demand.fetched_bytes, demand.waits_for_source);
        self.prefetcher.note(read);
        let (vfs, start) = (self.clone(), Instant::now());
        let later = async move {
            let waiting = demand
                .waits_for_source
                .then(|| Waiting::since(&vfs.reads, start));
            let blocks = demand.blocks.await;
            let tier = waiting.is_none().then_some(Tier::Disk);
            drop(waiting);
            let nodes = &vfs.catalog.nodes;
            let error = match blocks {
                Ok(blocks) if nodes.mark_served(id, sample.binding) => {
                    vfs.reads.count(tier, &bytes);
                    return Ok(Data { blocks, bytes });
                }
                Ok(_) | Err(Error::NotFound) => Error::Changed,
                Err(error) => error,
            };
            let was_rebound = nodes
                .bound(id)
                .is_some_and(|(now, _)| now != sample.binding);
            if was_rebound && version < MAX_VERSIONS {
                return vfs
                    .read_version(id, wanted, thread, version + 1)
                    .finish()
                    .await;
            }
            vfs.reads.errors.add(1);
            tracing::warn!(
                "cannot read {:?}: {error}",
                String::from_utf8_lossy(&nodes.path(id))
            );
            Err(error)
        };
        Outcome::Later(later.boxed())
    }

    /// Notes that `id` has been opened, which is all that shows of a read from the page cache.
    pub fn opened(&self, id: FileId, thread: u32) {
        self.prefetcher.note(self.describe(id, 0..0, 0, thread));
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
