//! A cursor that goes through a list of files block by block. Plans, passes and warm-ups each have one.
//!
//! A file cannot be fetched until its version is known, so the cursor has that found out ahead of it.

pub use super::item::Item;
use crate::{
    catalog::{FileId, Nodes},
    fetch::{Progress, Want},
};
use foldhash::HashSet;
use std::ops::Range;

const CONFIRM_AHEAD: u32 = 512;
const MAX_CONFIRMING: usize = 192;
/// Items passed over in one call, which bounds how long the caller holds its lock.
const MAX_SKIPPED: u32 = 4096;

/// What a predictor asks of the fetcher.
pub struct Request {
    pub id: FileId,
    pub want: Want,
}

/// Files whose names are being confirmed for a predictor.
#[derive(Default)]
pub struct Confirming {
    pub under_way: HashSet<FileId>,
    /// Those that the driver has yet to start.
    pub new: Vec<FileId>,
}

impl Confirming {
    /// False if too many are under way.
    pub fn ask(&mut self, id: FileId) -> bool {
        let has_room = self.under_way.len() < MAX_CONFIRMING;
        if has_room && self.under_way.insert(id) {
            self.new.push(id);
        }
        has_room
    }
}

#[derive(Default)]
pub struct Sweep {
    pub item: u32,
    /// Within the item, once part of it has been done.
    block: u32,
    end: u32,
    confirmed_to: u32,
    /// Nothing more can be done in this round.
    pub stalled: bool,
}

impl Sweep {
    pub fn at(item: u32) -> Self {
        Self {
            item,
            ..Self::default()
        }
    }

    /// The next blocks of the `len` items, passing over those that `wanted` does not give.
    /// None with `stalled` unset means that there is more to pass over.
    pub fn next(
        &mut self,
        len: u32,
        wanted: impl Fn(u32) -> Option<Item>,
        nodes: &Nodes,
        confirming: &mut Confirming,
    ) -> Option<(FileId, Range<u32>)> {
        let latest = |index| {
            let item = wanted(index).filter(|item| item.file != FileId::NONE)?;
            Some((nodes.latest(item.file), item)).filter(|&(id, _)| !nodes.is_gone(id))
        };
        for _ in 0..MAX_SKIPPED {
            self.confirmed_to = self.confirmed_to.max(self.item);
            while self.confirmed_to < len.min(self.item + CONFIRM_AHEAD)
                && latest(self.confirmed_to)
                    .is_none_or(|(id, _)| nodes.is_bound(id) || confirming.ask(id))
            {
                self.confirmed_to += 1;
            }
            if self.item >= self.confirmed_to {
                self.stalled = true;
                return None;
            }
            if let Some((id, item)) = latest(self.item) {
                let Some(attrs) = nodes.attrs(id) else {
                    self.stalled = confirming.under_way.contains(&id);
                    if !self.stalled {
                        self.skip();
                    }
                    return None;
                };
                let blocks = item.blocks(attrs.size);
                (self.block, self.end) = (self.block.max(blocks.start), blocks.end);
                if self.block < self.end {
                    return Some((id, self.block..self.end));
                }
            }
            self.skip();
        }
        None
    }

    /// Moves past what the fetcher took of the blocks that `next` gave. Returns where that ends.
    pub fn advance(&mut self, progress: Progress) -> u32 {
        self.stalled = progress.blocks == 0;
        let reached = self.block.saturating_add(progress.blocks).min(self.end);
        self.block = reached;
        if reached == self.end {
            self.skip();
        }
        reached
    }

    /// Everything before this item and block has been asked for.
    pub fn position(&self) -> (u32, u32) {
        (self.item, self.block)
    }

    pub fn skip(&mut self) {
        (self.item, self.block) = (self.item + 1, 0);
    }
}
