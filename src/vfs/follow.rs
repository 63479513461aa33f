//! Reads of a file that has changed in place at a directory source while it may be open.
//!
//! A `chmod`, a new link or an append moves the times just as a rewrite does. So the blocks that
//! were served are read again and compared. If they are the same, the inode goes on with what the
//! file holds now, and a reader still gets the bytes of one version.
//!
//! While the file keeps changing, its times prove nothing and none of it is cached. Blocks are then
//! known by their digests: if two passes over them agree, there was a moment between the two at
//! which the file held them all. The known part doubles with each such pair of passes, so a whole
//! file costs a few times its size.

use super::{Data, Vfs};
use crate::{
    cache::{BLOCK_BYTES, blocks_of, bytes_of},
    catalog::{Binding, Bound, FileId, Requester, Served, digest},
    source::{Attrs, CURRENT_BYTES, Error, Result, Version},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};
use tokio::time::Instant;

const CHUNK_BLOCKS: usize = (CURRENT_BYTES / BLOCK_BYTES) as usize;
const PARALLEL_CHUNKS: usize = 8;
/// Passes that may disagree about blocks that nobody has seen, before the read fails.
const ATTEMPTS: usize = 4;

type Digests = BTreeMap<u32, u64>;

/// What is known of a file that is being followed.
#[derive(Default)]
pub(super) struct Known {
    /// Blocks that the file held at one moment, together with all that were served.
    digests: Digests,
    /// A version that has been found to differ from what was served.
    refused: Option<Version>,
    last_pass: Duration,
}

/// One reading of some blocks.
struct Pass {
    digests: Digests,
    /// The sum of the digests of the pages that were served of those blocks.
    sum_of_pages: u64,
    /// The bytes of those blocks that a reader waits for.
    wanted: Vec<u8>,
    /// Whether the file still had the expected version after each block.
    is_unchanged: bool,
}

struct File<'a> {
    vfs: &'a Vfs,
    id: FileId,
    path: Vec<u8>,
    bound: Bound,
    reader: Requester,
}

impl Vfs {
    /// None if the file has a version that the cache can serve by now, other than the one that `failed`.
    pub(super) async fn follow(
        self: &Arc<Self>,
        id: FileId,
        wanted: Range<u64>,
        failed: Binding,
        reader: Requester,
    ) -> Result<Option<Data>> {
        let (vfs, known) = (
            self.clone(),
            self.followed.lock().entry(id).or_default().clone(),
        );
        // It runs to its end even if its reader is killed, or the file would stay half moved.
        let task = tokio::spawn(async move {
            let (mut known, nodes) = (known.lock().await, &vfs.catalog.nodes);
            let mut bound = nodes.bound(id).ok_or(Error::Changed)?;
            let was_following = bound.binding.is_following();
            let is_current = was_following || bound.binding == failed;
            let stopped = is_current.then(|| nodes.set_following(id, bound.binding, true));
            let Some(binding) = stopped.flatten() else {
                return Ok(None);
            };
            bound.binding = binding;
            let (vfs, path) = (&*vfs, nodes.path(id));
            let data = File {
                vfs,
                id,
                path,
                bound,
                reader,
            }
            .read(&mut known, wanted)
            .await;
            if data.is_err() && !was_following {
                // What is cached of its old version can still be served.
                nodes.set_following(id, binding, false);
            }
            data
        });
        task.await.unwrap_or(Err(Error::Changed))
    }
}

impl File<'_> {
    async fn read(mut self, known: &mut Known, wanted: Range<u64>) -> Result<Option<Data>> {
        let (catalog, nodes) = (&self.vfs.catalog, &self.vfs.catalog.nodes);
        let mut digests = std::mem::take(&mut known.digests);
        for _ in 0..ATTEMPTS {
            let (_, now) = self.read_current(0..0).await?;
            let is_settled = self.is_settled(&now, known);
            let visible = self.bound.visible_bytes();
            let blocks = blocks_of(wanted.start.min(visible)..wanted.end.min(visible));
            if !is_settled && is_known(&digests, &blocks) && wanted.start < visible {
                let pass = self
                    .pass(
                        blocks.clone().collect(),
                        &blocks,
                        visible,
                        &now,
                        &Served::default(),
                    )
                    .await?;
                if agrees(&pass.digests, &digests) {
                    known.digests = digests;
                    return self.serve(pass.wanted, wanted).map(Some);
                }
                digests.clear();
            } else if is_settled {
                digests.clear();
            }
            let total = blocks_of(0..visible).end;
            let served = nodes.served(self.id, total).ok_or(Error::Changed)?;
            let size = self.size_in(&now, &served, &digests)?;
            if known.refused.as_ref() == Some(&now.version)
                || !catalog
                    .may_move(self.id, &self.bound.attrs, &now, Some(self.reader))
                    .await?
            {
                return Err(Error::Changed);
            }
            let blocks = blocks_of(wanted.start.min(size)..wanted.end.min(size));
            let mut all = served.blocks.clone();
            all.extend(served.pages.keys());
            if !is_settled {
                let batch = next_batch(&digests, &served, &blocks, blocks_of(0..size).end);
                digests.append(
                    &mut self
                        .pass(batch, &(0..0), size, &now, &served)
                        .await?
                        .digests,
                );
                all.extend(digests.keys());
            }
            all.sort_unstable();
            all.dedup();
            let started = Instant::now();
            let pass = self.pass(all, &blocks, size, &now, &served).await?;
            known.last_pass = started.elapsed();
            let again = served.blocks.iter().map(|index| pass.digests[index]);
            if again.fold(pass.sum_of_pages, u64::wrapping_add) != served.sum {
                known.refused = (is_settled && pass.is_unchanged).then_some(now.version);
                return Err(Error::Changed);
            }
            if is_settled && !pass.is_unchanged {
                continue;
            }
            if !is_settled && !agrees(&digests, &pass.digests) {
                digests.clear();
                continue;
            }
            nodes.grow_record(self.id, total, blocks_of(0..size).end);
            catalog
                .move_on(self.id, &self.bound, &now, size, is_settled)
                .await?;
            if is_settled {
                *known = Known::default();
                return Ok(None);
            }
            known.digests = pass.digests;
            self.bound = nodes.bound(self.id).ok_or(Error::Changed)?;
            return self.serve(pass.wanted, wanted).map(Some);
        }
        Err(Error::Changed)
    }

    /// Whether the file has been quiet for long enough that a pass is likely to end before it changes.
    fn is_settled(&self, now: &Attrs, known: &Known) -> bool {
        let directory = self.vfs.catalog.source.backend().directory();
        directory.is_some_and(|it| it.settles_in(now, known.last_pass * 4).is_zero())
    }

    /// The size that the inode is to have as a version of `now`, unless that could cut the file.
    fn size_in(&self, now: &Attrs, served: &Served, known: &Digests) -> Result<u64> {
        let visible = self.bound.visible_bytes();
        if now.size == visible {
            return Ok(visible);
        }
        if now.size < visible || !now.is_same_inode(&self.bound.attrs) {
            return Err(Error::Changed);
        }
        let last = blocks_of(0..visible).next_back();
        if last.is_some_and(|last| served.blocks.last() == Some(&last) || known.contains_key(&last))
        {
            return Ok(visible);
        }
        // This may be a rewrite, and a reader who was told the old size afterwards would cut it.
        let catalog = &self.vfs.catalog;
        match catalog.may_have_been_opened_since(self.id, now.mtime_ns.min(now.ctime_ns)) {
            true => Err(Error::Changed),
            false => Ok(now.size),
        }
    }

    /// Reads `blocks`, which are sorted, as those of a file of `size` bytes.
    async fn pass(
        &self,
        blocks: Vec<u32>,
        wanted: &Range<u32>,
        size: u64,
        expected: &Attrs,
        served: &Served,
    ) -> Result<Pass> {
        let runs = blocks
            .chunk_by(|a, b| a + 1 == *b)
            .flat_map(|run| run.chunks(CHUNK_BLOCKS));
        let runs: Vec<_> = runs.map(|run| run[0]..run[0] + run.len() as u32).collect();
        let reads = stream::iter(runs).map(|run| async move {
            let (bytes, attrs) = self.read_current(bytes_of(run.clone(), size)).await?;
            // The bytes are let go at once, since other reads wait for their buffers.
            let parts = run.zip(bytes.chunks(BLOCK_BYTES as usize));
            let digests = parts
                .clone()
                .map(|(index, part)| (index, digest(index, part)));
            let pages = parts
                .clone()
                .map(|(index, part)| served.sum_of_pages(index, part));
            let kept = parts.filter(|(index, _)| wanted.contains(index));
            Ok::<_, Error>(Pass {
                digests: digests.collect(),
                sum_of_pages: pages.fold(0, u64::wrapping_add),
                wanted: kept.map(|(_, part)| part).collect::<Vec<_>>().concat(),
                is_unchanged: (&attrs.version, attrs.size) == (&expected.version, expected.size),
            })
        });
        let whole = Pass {
            digests: Digests::new(),
            sum_of_pages: 0,
            wanted: Vec::new(),
            is_unchanged: true,
        };
        let join = |mut whole: Pass, mut part: Pass| {
            whole.digests.extend(part.digests);
            whole.sum_of_pages = whole.sum_of_pages.wrapping_add(part.sum_of_pages);
            whole.wanted.append(&mut part.wanted);
            whole.is_unchanged &= part.is_unchanged;
            std::future::ready(Ok(whole))
        };
        reads.buffered(PARALLEL_CHUNKS).try_fold(whole, join).await
    }

    async fn read_current(&self, range: Range<u64>) -> Result<(bytes::Bytes, Attrs)> {
        let source = &self.vfs.catalog.source;
        source
            .read_current(&self.path, &self.bound.attrs, range)
            .await
    }

    /// `bytes` are the whole blocks that hold `wanted`.
    fn serve(&self, mut bytes: Vec<u8>, wanted: Range<u64>) -> Result<Data> {
        let (visible, nodes) = (self.bound.visible_bytes(), &self.vfs.catalog.nodes);
        if wanted.start >= visible {
            return Ok(Data::default());
        }
        let blocks = blocks_of(wanted.clone());
        let parts = (blocks.start..).zip(bytes.chunks(BLOCK_BYTES as usize));
        if !nodes.record_served(
            self.id,
            self.bound.binding,
            blocks_of(0..visible).end,
            parts,
        ) {
            return Err(Error::Changed);
        }
        let start = u64::from(blocks.start) * BLOCK_BYTES;
        bytes.truncate((wanted.end - start) as usize);
        bytes.drain(..(wanted.start - start) as usize);
        Ok(Data::uncached(bytes))
    }
}

fn is_known(digests: &Digests, blocks: &Range<u32>) -> bool {
    blocks.clone().all(|index| digests.contains_key(&index))
}

/// Whether `all` has the same digest for each block of `some`.
fn agrees(some: &Digests, all: &Digests) -> bool {
    some.iter()
        .all(|(index, digest)| all.get(index) == Some(digest))
}

/// The blocks to come to know next: those that are `wanted`, and as many more as are known already.
fn next_batch(known: &Digests, served: &Served, wanted: &Range<u32>, total: u32) -> Vec<u32> {
    let count = wanted.len() + known.len().max(served.blocks.len()).max(CHUNK_BLOCKS);
    let unknown = (wanted.start..total).chain(0..wanted.start.min(total));
    let mut batch: Vec<_> = unknown
        .filter(|it| !known.contains_key(it))
        .take(count)
        .collect();
    batch.sort_unstable();
    batch
}
