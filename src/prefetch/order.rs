//! A plan's entries, and where in them any read could belong.

use super::{reads::Spot, sweep::Item};
use crate::catalog::{FileId, Nodes};
use std::{collections::BTreeSet, ops::Range};

/// An item and its place in the index.
const ENTRY_BYTES: u64 = 32;
/// Stands for the first page in the index's key of a whole file.
const WHOLE: u32 = u32::MAX;
/// Byte ranges near one read that are looked at.
const MAX_RANGES: usize = 256;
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

    /// The first few positions from `from` on whose items cover `spot`.
    pub fn positions(&self, spot: &Spot, from: u32) -> Vec<u32> {
        const FEW: usize = 8;
        let file = spot.file;
        let whole = self
            .index
            .range((file, WHOLE, from)..=(file, WHOLE, u32::MAX));
        let mut positions: Vec<u32> = whole.take(FEW).map(|key| key.2).collect();
        if self.longest > 0 {
            let earliest = spot.pages.start.saturating_sub(self.longest - 1);
            let near = self
                .index
                .range((file, earliest, 0)..(file, spot.pages.end, 0));
            let near = near.rev().take(MAX_RANGES).map(|key| key.2);
            positions.extend(near.filter(|&at| at >= from && self.items[at as usize].covers(spot)));
            positions.sort_unstable();
            positions.truncate(FEW);
        }
        positions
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
                let next = self.positions(&Spot { file, pages }, positions.start);
                if next.first().is_some_and(|at| positions.contains(at)) {
                    1
                } else {
                    -2
                }
            });
        kept_minus_dropped.sum::<i32>() < 0
    }
}
