//! One read, from top to bottom: RAM, then disk, then the source.
//!
//! A read returns all the bytes that the file has in its range, of one version, or an error.

use super::{Vfs, counters::Waiting};
use crate::{
    cache::{BLOCK_BYTES, Block, blocks_of, bytes_of},
    catalog::{Binding, FileId, KEEPS_CHANGING, Nodes, Requester},
    fetch::{Demand, Piece, Sample, Staged, Tier},
    prefetch::Read,
    source::{Error, Result},
};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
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

/// Bytes of a file, in the pieces that hold them.
#[derive(Default)]
pub struct Data {
    pieces: Vec<Piece>,
    bytes: Range<u64>,
    /// Instead of pieces, for a file that is changing.
    uncached: Vec<u8>,
}

impl Data {
    fn cached(mut pieces: Vec<Piece>, bytes: Range<u64>) -> Self {
        pieces.sort_unstable_by_key(|piece| piece.start);
        Self {
            pieces,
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
        let cached = self.pieces.iter().map(|Piece { start, block }| {
            let end = block.len().min((self.bytes.end - start) as usize);
            &block[self.bytes.start.saturating_sub(*start) as usize..end]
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

impl Vfs {
    pub fn read(self: &Arc<Self>, id: FileId, offset: u64, len: u32, reader: Requester) -> Outcome {
        self.jobs.note_read(reader.uid, reader.thread);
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
        self.floor.note(id, &bytes);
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
        let first = blocks_of(bytes.clone()).start;
        let missing = (first..).zip(&blocks).filter(|(_, block)| block.is_none());
        let is_cached = missing.clone().next().is_none();
        let staged = (!is_cached).then(|| {
            self.fetcher
                .staged(&sample, &bytes, missing.map(|(index, _)| index))
        });
        let staged = staged.flatten();
        let at_hand = match &staged {
            Some(staged) => staged.pieces(),
            None => is_cached.then(Vec::new),
        };
        if let Some(mut pieces) = at_hand {
            pieces.extend(as_pieces(first, blocks.iter().cloned()));
            if self.mark_served(&sample, &pieces) {
                self.reads.count(Some(slowest), &bytes);
                // Before the reply, or the reader's next read could overtake this one.
                self.prefetcher.note(read, reader.uid);
                return Outcome::Now(Data::cached(pieces, bytes));
            }
        }
        let demand = self.demand(&sample, first, blocks, staged);
        (read.fetched_bytes, read.waits_for_source) =
            (demand.fetched_bytes, demand.waits_for_source);
        self.prefetcher.note(read, reader.uid);
        self.record_end(&sample);
        let (vfs, start) = (self.clone(), Instant::now());
        let later = async move {
            let waiting = demand
                .waits_for_source
                .then(|| Waiting::since(&vfs.reads, id, start));
            let pieces = demand.blocks.await;
            let tier = waiting.is_none().then_some(Tier::Disk);
            drop(waiting);
            match pieces {
                Ok(pieces) if vfs.mark_served(&sample, &pieces) => {
                    vfs.reads.count(tier, &bytes);
                    Ok(Data::cached(pieces, bytes))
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

    /// Waits for whichever of `blocks` is None: for its `staged` parts if there are any, and for
    /// the whole block if there are none or their prefetch fails.
    fn demand(
        &self,
        sample: &Sample,
        first: u32,
        blocks: Vec<Option<Block>>,
        staged: Option<Staged>,
    ) -> Demand<BoxFuture<'static, Result<Vec<Piece>>>> {
        let whole =
            move |blocks: Vec<Block>| as_pieces(first, blocks.into_iter().map(Some)).collect();
        let Some(staged) = staged else {
            let demand = self.fetcher.demand(sample, first, blocks);
            return demand.map(|blocks| blocks.map_ok(whole).boxed());
        };
        let (fetcher, sample) = (self.fetcher.clone(), sample.clone());
        staged.wait().map(|parts| {
            let pieces = async move {
                match parts.await? {
                    Some(parts) => Ok(as_pieces(first, blocks).chain(parts).collect()),
                    None => fetcher
                        .demand(&sample, first, blocks)
                        .blocks
                        .await
                        .map(whole),
                }
            };
            pieces.boxed()
        })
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
        let demand = self.demand(sample, total - 1, last, None);
        let (vfs, sample) = (self.clone(), sample.clone());
        self.runtime.spawn(async move {
            if let Ok(pieces) = demand.blocks.await {
                vfs.mark_served(&sample, &pieces);
            }
        });
    }

    /// Notes that `pieces` are about to be served. False if the file has moved to another version
    /// meanwhile.
    fn mark_served(&self, sample: &Sample, pieces: &[Piece]) -> bool {
        let (nodes, visible) = (&self.catalog.nodes, sample.visible_bytes);
        let (id, binding, total) = (sample.id, sample.binding, blocks_of(0..visible).end);
        if self.catalog.source.backend().directory().is_none() {
            return nodes.mark_served(id, binding);
        }
        pieces.iter().all(|Piece { start, block }| {
            let index = (start / BLOCK_BYTES) as u32;
            if block.len() < sample.block_len(index) as usize {
                return nodes.record_served_pages(id, binding, total, *start, block);
            }
            let seen = bytes_of(index..index + 1, visible);
            let block = &block[..(seen.end - seen.start) as usize];
            nodes.record_served(id, binding, total, [(index, block)].into_iter())
        })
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

/// The blocks from number `first` on that are not None.
fn as_pieces(
    first: u32,
    blocks: impl IntoIterator<Item = Option<Block>>,
) -> impl Iterator<Item = Piece> {
    (first..).zip(blocks).filter_map(|(index, block)| {
        let start = u64::from(index) * BLOCK_BYTES;
        Some(Piece {
            start,
            block: block?,
        })
    })
}

fn failed(why: &str) -> Outcome {
    Outcome::Later(std::future::ready(Err(Error::Failed(why.into()))).boxed())
}

pub(super) fn has_served_end(nodes: &Nodes, id: FileId, visible_bytes: u64) -> bool {
    let total = blocks_of(0..visible_bytes).end;
    total > 0 && nodes.has_served(id, total - 1, total)
}
