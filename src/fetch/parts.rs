//! Parts of blocks, for planned byte ranges that get no place in the cache.
//!
//! A part is whole pages within one block. It is held in staging RAM for as long as a plan or a
//! reader refers to it, and never enters the cache. The parts of a file do not overlap.

use super::{Demand, Fetcher, Piece, Sample, Target};
use crate::{
    cache::{BLOCK_BYTES, Block, FileKey, PAGE_BYTES, blocks_of, bytes_of},
    catalog::MAX_PAGED_BLOCKS,
    source::Result,
    stats::Counter,
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::sync::SetOnce;

pub struct Part {
    parts: Arc<Parts>,
    file: FileKey,
    pub(super) bytes: Range<u64>,
    /// None if a prefetch failed, so that a reader has to fetch the bytes itself.
    outcome: SetOnce<Option<Result<Block>>>,
    /// Counts the staged bytes of the plan that asked for it. None if a reader did.
    account: Option<Arc<Counter>>,
    is_wanted: AtomicBool,
}

/// Each part with its end, by its file and first byte.
type Index = BTreeMap<(FileKey, u64), (u64, Weak<Part>)>;

#[derive(Default)]
pub struct Parts {
    /// No part may be dropped while this is locked.
    all: Mutex<Index>,
    /// Prefetched bytes that arrived in time and were read, and that nobody read.
    pub used_bytes: Counter,
    pub wasted_bytes: Counter,
}

/// The parts that hold some bytes, in order, and those of them that are still to be fetched.
#[derive(Default)]
pub(super) struct Cover {
    pub all: Vec<Arc<Part>>,
    pub new: Vec<Arc<Part>>,
}

impl Part {
    pub(super) fn len(&self) -> u32 {
        (self.bytes.end - self.bytes.start) as u32
    }

    pub(super) fn is_prefetch(&self) -> bool {
        self.account.is_some()
    }

    /// Wakes its readers. A part that has failed is forgotten, so that the next read tries again.
    pub(super) fn finish(&self, outcome: Option<Result<Block>>) {
        if !matches!(outcome, Some(Ok(_))) {
            self.forget();
        }
        let _ = self.outcome.set(outcome);
    }

    fn piece(&self) -> Option<Piece> {
        let block = self.outcome.get()?.as_ref()?.as_ref().ok()?.clone();
        Some(Piece {
            start: self.bytes.start,
            block,
        })
    }

    fn forget(&self) {
        let (mut all, key) = (self.parts.all.lock(), (self.file, self.bytes.start));
        if all
            .get(&key)
            .is_some_and(|(_, part)| std::ptr::eq(part.as_ptr(), self))
        {
            all.remove(&key);
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.forget();
        if let Some(account) = &self.account {
            account.sub(self.len().into());
            if !self.is_wanted.load(Relaxed) && self.piece().is_some() {
                self.parts.wasted_bytes.add(self.len().into());
            }
        }
    }
}

impl Parts {
    fn has_any(&self, file: FileKey) -> bool {
        self.all
            .lock()
            .range((file, 0)..=(file, u64::MAX))
            .next()
            .is_some()
    }

    /// How many of a block's `bytes` are in parts.
    pub(super) fn bytes_in(&self, file: FileKey, bytes: Range<u64>) -> u64 {
        let all = self.all.lock();
        let parts = all.range((file, bytes.start)..(file, bytes.end));
        parts.map(|(key, (end, _))| end - key.1).sum()
    }

    /// Adds the parts that hold `bytes`, which lie in one block, and makes new ones for the gaps.
    pub(super) fn cover(
        self: &Arc<Self>,
        file: FileKey,
        bytes: Range<u64>,
        account: Option<&Arc<Counter>>,
        cover: &mut Cover,
    ) {
        let mut all = self.all.lock();
        let block_start = bytes.start - bytes.start % BLOCK_BYTES;
        let known = all.range((file, block_start)..(file, bytes.end));
        let known = known.filter(|(_, (end, _))| *end > bytes.start);
        let known: Vec<_> = known.filter_map(|(_, (_, part))| part.upgrade()).collect();
        let mut at = bytes.start;
        for next in known.into_iter().map(Some).chain([None]) {
            let gap = at..next.as_ref().map_or(bytes.end, |part| part.bytes.start);
            if !gap.is_empty() {
                account.inspect(|account| account.add(gap.end - gap.start));
                let part = Arc::new(Part {
                    parts: self.clone(),
                    file,
                    bytes: gap.clone(),
                    outcome: SetOnce::new(),
                    account: account.cloned(),
                    is_wanted: AtomicBool::new(false),
                });
                all.insert((file, gap.start), (gap.end, Arc::downgrade(&part)));
                cover.new.push(part.clone());
                cover.all.push(part);
            }
            at = next.as_ref().map_or(at, |part| part.bytes.end);
            cover.all.extend(next);
        }
    }
}

impl Sample {
    /// The pages of a block that hold any of `bytes`. The last block is never split, since a
    /// directory source's file is compared by it when it has grown.
    pub(super) fn part_of(&self, index: u32, bytes: &Range<u64>) -> Range<u64> {
        let block = bytes_of(index..index + 1, self.attrs.size);
        let total = blocks_of(0..self.visible_bytes).end;
        if index + 1 >= total || (self.attrs.inode.is_some() && total > MAX_PAGED_BLOCKS) {
            return block;
        }
        let start = bytes.start - bytes.start % PAGE_BYTES;
        start.max(block.start)..bytes.end.next_multiple_of(PAGE_BYTES).min(block.end)
    }
}

/// The parts that one read needs.
pub struct Staged {
    parts: Vec<Arc<Part>>,
    fetched_bytes: u64,
}

impl Staged {
    /// None unless all have arrived.
    pub fn pieces(&self) -> Option<Vec<Piece>> {
        self.parts.iter().map(|part| part.piece()).collect()
    }

    /// The pieces are None if a prefetch has failed.
    pub fn wait(self) -> Demand<impl Future<Output = Result<Option<Vec<Piece>>>>> {
        Demand {
            fetched_bytes: self.fetched_bytes,
            waits_for_source: true,
            blocks: async move {
                for part in &self.parts {
                    part.outcome.wait().await.clone().transpose()?;
                }
                Ok(self.pieces())
            },
        }
    }
}

impl Fetcher {
    /// Finds or starts to fetch what the `missing` blocks hold of `bytes`. None if they are better
    /// read whole: no plan has staged any of the file, or one of them is on its way already.
    pub fn staged(
        self: &Arc<Self>,
        sample: &Sample,
        bytes: &Range<u64>,
        missing: impl Iterator<Item = u32> + Clone,
    ) -> Option<Staged> {
        let is_coming = |index| self.is_in_flight(&sample.key.block(index));
        if !self.parts.has_any(sample.key) || missing.clone().any(is_coming) {
            return None;
        }
        let mut cover = Cover::default();
        for index in missing {
            (self.parts).cover(sample.key, sample.part_of(index, bytes), None, &mut cover);
        }
        (cover.all).retain(|part| part.bytes.start < bytes.end && bytes.start < part.bytes.end);
        for part in cover.all.iter().filter(|part| part.is_prefetch()) {
            if !part.is_wanted.swap(true, Relaxed) {
                let counter = match part.outcome.initialized() {
                    true => &self.parts.used_bytes,
                    false => &self.late_bytes,
                };
                counter.add(part.len().into());
            }
        }
        for run in cover.new.chunk_by(|a, b| a.bytes.end == b.bytes.start) {
            let (fetcher, sample, run) = (self.clone(), sample.clone(), run.to_vec());
            self.runtime.spawn(async move {
                let targets = || {
                    let oracle = fetcher.oracle.lock();
                    let target = |part: &Arc<Part>| {
                        let buffer = fetcher.cache.buffer_for_reader(part.len(), &*oracle)?;
                        Some(Target::Part(part.clone(), buffer))
                    };
                    let targets = run.iter().map(target).collect::<Option<_>>();
                    if targets.is_none() {
                        run.iter()
                            .for_each(|part| part.finish(Some(Err(super::out_of_memory()))));
                    }
                    targets
                };
                fetcher.fetch_for_reader(&sample, targets).await;
            });
        }
        Some(Staged {
            fetched_bytes: cover.new.iter().map(|part| u64::from(part.len())).sum(),
            parts: cover.all,
        })
    }
}
