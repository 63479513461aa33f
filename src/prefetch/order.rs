//! A plan's entries, and where in them any read could belong.

use super::{reads::Spot, sweep::Item};
use crate::{
    cache::pages_of,
    catalog::{FileId, Nodes},
};
use std::{collections::BTreeSet, ops::Range};

/// An item and its place in the index.
const ENTRY_BYTES: u64 = 32;
/// Stands for the first page in the index's key of a whole file.
const WHOLE: u32 = u32::MAX;
/// Byte ranges near one read that are looked at.
const MAX_RANGES: usize = 512;
/// Entries that are considered for one read.
pub const FEW: usize = 8;
const SAMPLED_ITEMS: usize = 1024;

pub struct Order {
    /// Grows as paths are looked up. Positions count through all epochs.
    pub items: Vec<Item>,
    /// Where each epoch ends, known from the start.
    pub epoch_ends: Vec<u32>,
    /// File, first page, position.
    index: BTreeSet<(FileId, u32, u32)>,
    /// Pages in the longest byte range.
    longest: u32,
    /// The lowest directory that holds every item.
    pub root: FileId,
}

impl Order {
    pub fn new(epoch_ends: Vec<u32>) -> Self {
        Self {
            items: Vec::new(),
            epoch_ends,
            index: BTreeSet::new(),
            longest: 0,
            root: FileId::NONE,
        }
    }

    pub fn extend(&mut self, items: &[Item], nodes: &Nodes) {
        for &item in items {
            let position = self.len();
            self.items.push(item);
            if item.file == FileId::NONE {
                continue;
            }
            let first = if item.is_whole() { WHOLE } else { item.first };
            self.index.insert((item.file, first, position));
            if !item.is_whole() {
                self.longest = self.longest.max(item.end - item.first);
            }
            self.root = match self.root {
                FileId::NONE => nodes.parent(item.file),
                root => nodes.common_dir(root, item.file),
            };
        }
    }

    /// The entries that have been looked up.
    pub fn len(&self) -> u32 {
        self.items.len() as u32
    }

    pub fn full_len(&self) -> u32 {
        self.epoch_ends.last().copied().unwrap_or(0)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.len()) * ENTRY_BYTES
    }

    /// The epoch that `position` is in. Past the end, the last.
    pub fn epoch_of(&self, position: u32) -> usize {
        let ended = self.epoch_ends.partition_point(|&end| end <= position);
        ended.min(self.epoch_ends.len().saturating_sub(1))
    }

    pub fn epoch(&self, epoch: usize) -> Range<u32> {
        let end =
            |epoch: Option<usize>| epoch.and_then(|epoch| self.epoch_ends.get(epoch)).copied();
        end(epoch.checked_sub(1)).unwrap_or(0)..end(Some(epoch)).unwrap_or(0)
    }

    pub fn offset_in_epoch(&self, position: u32) -> u32 {
        position.saturating_sub(self.epoch(self.epoch_of(position)).start)
    }

    /// The first few positions from `from` on at which all of `file` is read.
    pub fn whole_positions(&self, file: FileId, from: u32) -> impl Iterator<Item = u32> {
        let whole = self
            .index
            .range((file, WHOLE, from)..=(file, WHOLE, u32::MAX));
        whole.take(FEW).map(|key| key.2)
    }

    /// Some of the positions from `from` on whose byte ranges overlap `spot`, in no order.
    pub fn range_positions(&self, spot: &Spot, from: u32) -> impl Iterator<Item = u32> {
        let file = spot.file;
        let earliest = spot
            .pages
            .start
            .saturating_sub(self.longest.saturating_sub(1));
        let near = (self.longest > 0).then(|| {
            self.index
                .range((file, earliest, 0)..(file, spot.pages.end, 0))
        });
        let near = near
            .into_iter()
            .flatten()
            .rev()
            .take(MAX_RANGES)
            .map(|key| key.2);
        near.filter(move |&at| at >= from && self.items[at as usize].covers(spot))
    }

    /// Some of the positions from `from` on whose items cover `spot`, in no order.
    pub fn covering(&self, spot: &Spot, from: u32) -> impl Iterator<Item = u32> {
        (self.whole_positions(spot.file, from)).chain(self.range_positions(spot, from))
    }

    /// An estimate of the bytes that the entries at `positions` read, each counted once. A sampled
    /// entry counts in part, by how many entries hold one of its pages, which is picked at random.
    pub fn distinct_bytes(&self, positions: Range<u32>, nodes: &Nodes) -> u64 {
        let mut rng = fastrand::Rng::with_seed(0);
        let sizes = self.sample(positions.clone()).filter_map(|item| {
            if item.file == FileId::NONE {
                return Some(0.0);
            }
            let bytes = item.bytes(nodes.attrs(nodes.latest(item.file))?.size);
            if bytes.is_empty() {
                return Some(0.0);
            }
            let offset = rng.u64(bytes.clone());
            let spot = Spot {
                file: item.file,
                pages: pages_of(offset..offset + 1),
            };
            let sharers = self
                .covering(&spot, positions.start)
                .filter(|&at| at < positions.end);
            Some((bytes.end - bytes.start) as f64 / sharers.count().max(1) as f64)
        });
        let (count, sum) = sizes.fold((0.0, 0.0), |(count, sum), size| (count + 1.0, sum + size));
        (sum / f64::max(count, 1.0) * positions.len() as f64) as u64
    }

    /// Evenly spaced items of those at `positions` that have been looked up.
    pub fn sample(&self, positions: Range<u32>) -> impl Iterator<Item = Item> {
        let known =
            positions.start.min(self.len()) as usize..positions.end.min(self.len()) as usize;
        let step = known.len().div_ceil(SAMPLED_ITEMS).max(1);
        self.items[known].iter().copied().step_by(step)
    }

    /// Whether most of `earlier` is absent from this order's entries at `positions`.
    pub fn drops_most_of(
        &self,
        earlier: impl Iterator<Item = Item>,
        positions: Range<u32>,
    ) -> bool {
        let kept_minus_dropped = earlier
            .filter(|item| item.file != FileId::NONE)
            .map(|item| {
                let (file, pages) = (item.file, item.first..item.first.saturating_add(1));
                let spot = Spot { file, pages };
                match self
                    .covering(&spot, positions.start)
                    .any(|at| at < positions.end)
                {
                    true => 1,
                    false => -2,
                }
            });
        kept_minus_dropped.sum::<i32>() < 0
    }
}
