//! What a plan asks of the fetcher next, and what it holds of the answer.

use super::{Coverage, Plan};
use crate::{
    cache::{BLOCK_BYTES, BLOCK_PAGES, Claim, PAGE_BYTES, blocks_of},
    catalog::Nodes,
    fetch::{Exact, Part, Progress, Want},
    prefetch::{
        Item,
        reads::{Read, Spot},
        sweep::{Confirming, Request},
    },
};
use std::sync::Arc;

const MAX_REQUEST_BYTES: u64 = 4 << 20;
/// Entries that are looked at for the neighbours of a byte range.
const MAX_NEIGHBOURS: usize = 1024;
const SHORT_RANGE_PAGES: u32 = BLOCK_PAGES / 4;
const MANY_WAITS: u64 = 256;
/// A block that is wanted again within this many entries is worth fetching whole.
const SOON: u32 = 1024;
/// A byte range that is longer than this is also read ahead as a stream, from disk too.
const LONG_RANGE_BYTES: u64 = 1 << 20;

impl Plan {
    pub fn next(&mut self, nodes: &Nodes, confirming: &mut Confirming) -> Option<Request> {
        let (lane, stride) = self.lanes.pick();
        let wanted = |at| {
            let is_wanted =
                !self.done.contains(at) && stride.lane_of(self.order.offset_in_epoch(at)) == lane;
            is_wanted.then(|| self.margins.around(self.order.items[at as usize]))
        };
        let sweep = self.lanes.sweep();
        let (id, mut blocks) = sweep.next(self.order.len(), wanted, nodes, confirming)?;
        let at = sweep.item;
        let request_bytes = (self.share / 4).clamp(BLOCK_BYTES, MAX_REQUEST_BYTES);
        let mut exact = None;
        if !self.order.items[at as usize].is_whole() {
            let own = self.margins.around(self.order.items[at as usize]);
            let requested = *self.lanes.requested();
            let is_requested = requested.overlaps(&own) && own.end <= requested.end;
            let range = if is_requested {
                own
            } else {
                self.with_neighbours(at, request_bytes)
            };
            let bytes = range.bytes(nodes.attrs(id).map_or(0, |attrs| attrs.size));
            blocks.end = blocks.end.max(blocks_of(bytes.clone()).end);
            self.requesting = (!is_requested).then_some(range);
            exact = Some(Exact {
                bytes,
                prefers_parts: self.prefers_parts(at, range),
                account: self.part_bytes.clone(),
            });
        }
        let want = Want {
            blocks,
            claim: Claim::Ahead,
            window_bytes: self.share.saturating_sub(self.staged_bytes()),
            request_bytes,
            promote: false,
            exact,
        };
        Some(Request { id, want })
    }

    /// Whole blocks would double the traffic for a short range. So in a job's first epoch the cache
    /// is filled with those only as far as the link has time to spare, unless that pays back soon.
    /// Readers who wait even so gain by filling it first.
    fn prefers_parts(&self, at: u32, with_neighbours: Item) -> bool {
        let item = self.order.items[at as usize];
        let is_behind = self.waited_reads >= MANY_WAITS && self.waited_reads > self.reads / 4;
        let first = item.first - item.first % BLOCK_PAGES;
        let block = Spot {
            file: item.file,
            pages: first..first.saturating_add(BLOCK_PAGES),
        };
        let pays_soon = || {
            self.order
                .covering(&block, at + 1)
                .any(|next| next - at < SOON)
        };
        item.end - item.first <= SHORT_RANGE_PAGES
            && with_neighbours == self.margins.around(item)
            && !self.has_predecessor
            && self.order.epoch_of(at) == 0
            && !is_behind
            && !pays_soon()
    }

    /// The byte range at `at`, and the entries after it in its lane for as long as each continues
    /// the last.
    fn with_neighbours(&self, at: u32, request_bytes: u64) -> Item {
        let entries =
            (at..self.order.len()).take_while(|&next| self.lane_of(next) == self.lane_of(at));
        let mut entries = entries.map(|at| self.margins.around(self.order.items[at as usize]));
        let mut range = entries.next().unwrap_or(Item::MISSING);
        for next in entries.take(MAX_NEIGHBOURS) {
            let is_full = u64::from(range.end - range.first) * PAGE_BYTES >= request_bytes;
            if is_full || next.is_whole() || next.first < range.first || !range.touches(&next) {
                break;
            }
            range.extend(&next);
        }
        range
    }

    pub fn advance(&mut self, progress: Progress, mut parts: Vec<Arc<Part>>) {
        let (at, first_block) = self.lanes.sweep().position();
        if let Some(range) = self.requesting.take().filter(|_| progress.blocks > 0) {
            let reached = first_block
                .saturating_add(progress.blocks)
                .saturating_mul(BLOCK_PAGES);
            *self.lanes.requested() = Item {
                end: range.end.min(reached),
                ..range
            };
        }
        let sweep = self.lanes.sweep();
        let end_block = sweep.advance(progress);
        self.fetched_bytes[self.order.epoch_of(at)] += progress.fetched_bytes;
        self.served += progress.fetched_bytes * self.weight;
        if progress.blocks == 0 {
            // The next staging RAM that comes free is for this lane, which is the neediest.
            return self.lanes.set_stalled(true);
        }
        if progress.held_bytes == 0 && parts.is_empty() {
            return;
        }
        let hold = self.holds.entry(at).or_default();
        // An entry that is gone over again has its blocks counted already.
        if end_block > hold.end_block {
            self.held_bytes += progress.held_bytes;
            (hold.bytes, hold.end_block) = (hold.bytes + progress.held_bytes, end_block);
        }
        hold.parts.append(&mut parts);
        // Other workers wait for the entries after a large one. Read-ahead fetches its rest.
        let item = self.order.items[at as usize];
        let is_large = match item.is_whole() {
            true => hold.bytes >= self.share / 4,
            false => {
                let blocks = end_block.saturating_sub(item.first / BLOCK_PAGES + 1);
                u64::from(blocks) * BLOCK_BYTES > (self.share / 4).max(LONG_RANGE_BYTES)
            }
        };
        if sweep.item == at && is_large {
            sweep.skip();
        }
    }

    pub fn coverage(&self, read: &Read) -> Coverage {
        let current = self
            .readers
            .get(&read.thread)
            .and_then(|reader| reader.current);
        let item = current.map(|at| self.order.items[at as usize]);
        let Some(item) = item.filter(|item| item.file == read.file && !item.is_whole()) else {
            return Coverage::Unknown;
        };
        let bytes = self.margins.around(item).bytes(u64::MAX);
        match bytes.end - bytes.start > LONG_RANGE_BYTES {
            true => Coverage::Until(bytes.end),
            false => Coverage::All,
        }
    }
}
