//! A pass over bytes: reads at random places in one large file, or in several beside each other.
//!
//! Once it is recognised, each read that misses has the rest of its zone fetched into free capacity.
//! So guesses stay near the reads, and come at the pace of the misses. A block holds several records
//! or parts of them, which are read at unrelated times, so a full cache keeps a fixed share.

use super::{
    jumps::{Jump, Runs, Step},
    subtrees::{Extension, LONGEST_GAP, Scope},
    zones::{ZONE_BLOCKS, ZONE_ENTRY_BYTES, Zones},
};
use crate::{
    cache::{BLOCK_BYTES, Claim, NextUse, blocks_of},
    catalog::{FileId, Nodes},
    fetch::{Progress, Want},
    prefetch::{
        reads::{LAPSE, Pace, Read, SILENCE},
        sweep::Request,
    },
    stats::PassStats,
};
use foldhash::HashMap;
use std::{collections::VecDeque, ops::Range};
use tokio::time::Instant;

pub const MIN_FILE_BYTES: u64 = 1 << 20;
/// Reads are random once they have jumped to this many new places, this many of them far back.
const MIN_PLACES: u64 = 12;
const MIN_PLACES_BEHIND: u64 = 5;
/// At least one place in this many must lie far back. In a uniform order, three in eight do.
const PLACE_BEHIND_IN: u64 = 5;
/// A file is only glanced at until it has been read at one place for this many of its bytes.
const BYTES_OF_PLACE: u64 = 64 << 20;
const REQUEST_BYTES: u64 = 4 << 20;
const MAX_QUEUED_ZONES: usize = 256;
/// Zones and files are tracked for this many times the capacity of the cache, and a few more.
const TRACKED_CAPACITIES: u64 = 4;
const MIN_TRACKED: u64 = 4096;
const FILE_ENTRY_BYTES: u64 = 64;

struct File {
    size: u64,
    /// How many new places readers have jumped to, the blocks that those span, and the last.
    places: u64,
    span: Range<u32>,
    last_place: u32,
}

impl File {
    /// Returns whether `block` lies far behind the last place.
    fn add_place(&mut self, block: u32) -> bool {
        self.places += 1;
        self.span = self.span.start.min(block)..self.span.end.max(block);
        let last = std::mem::replace(&mut self.last_place, block);
        last.saturating_sub(block) > self.span.len() as u32 / 8
    }

    fn is_dense(&self) -> bool {
        self.places >= self.size / BYTES_OF_PLACE
    }
}

/// A zone that is to be fetched, from block `next` on.
struct Fill {
    id: FileId,
    zone: u32,
    next: u32,
    end: u32,
}

pub struct BytePass {
    scope: Scope,
    pub pace: Pace,
    /// The least served pass guesses first.
    pub served_bytes: u64,
    files: HashMap<FileId, File>,
    max_files: usize,
    zones: Zones,
    /// The new places that readers have jumped to lately, and those of them that lay far back.
    places: u64,
    places_behind: u64,
    is_recognised: bool,
    pub runs: Runs,
    fills: VecDeque<Fill>,
    /// The last guess found no room, and one did so in this round.
    is_full: bool,
    is_stalled: bool,
    guessed_bytes: u64,
    /// One cache's worth is guessed at most, so that no churn in the cache can keep it going.
    cache_bytes: u64,
    credit_bytes: u64,
}

impl BytePass {
    pub fn new(file: FileId, nodes: &Nodes, cache_bytes: u64, now: Instant) -> Self {
        let zone_bytes = u64::from(ZONE_BLOCKS) * BLOCK_BYTES;
        let tracked = (MIN_TRACKED + cache_bytes / zone_bytes * TRACKED_CAPACITIES) as usize;
        Self {
            scope: Scope {
                root: nodes.parent(file),
                extension: Extension::of(file, nodes),
            },
            pace: Pace::new(now),
            served_bytes: 0,
            files: HashMap::default(),
            max_files: tracked,
            zones: Zones::new(tracked),
            places: 0,
            places_behind: 0,
            is_recognised: false,
            runs: Runs::default(),
            fills: VecDeque::new(),
            is_full: false,
            is_stalled: false,
            guessed_bytes: 0,
            cache_bytes,
            credit_bytes: cache_bytes,
        }
    }

    pub fn is_recognised(&self) -> bool {
        self.is_recognised
    }

    pub fn tracks(&self, file: FileId) -> bool {
        self.files.contains_key(&file)
    }

    /// Whether `file` is of its type, and in its subtree or in a directory beside that.
    pub fn is_near(&self, file: FileId, nodes: &Nodes) -> bool {
        let extension = Extension::of(file, nodes);
        let beside = nodes.parent(nodes.parent(file)) == nodes.parent(self.scope.root);
        self.scope.holds(file, extension, nodes) || (beside && extension == self.scope.extension)
    }

    /// One that has filled its tables and shown no random reads starts afresh.
    pub fn has_lapsed(&self, now: Instant) -> bool {
        match self.is_recognised {
            true => now - self.pace.last >= LAPSE,
            false => now - self.pace.last >= LONGEST_GAP || self.zones.is_full(),
        }
    }

    /// Returns whether `read` is part of a recognised pass.
    pub fn observe(&mut self, read: &Read, step: &Step, nodes: &Nodes, now: Instant) -> bool {
        if !self.pace.is_expected_back(now) {
            // Others may have taken its share meanwhile.
            self.credit_bytes = self.cache_bytes;
        }
        self.pace.note(now);
        self.runs.note(step);
        let (blocks, jump) = (blocks_of(read.bytes.clone()), step.jump);
        if !self.tracks(read.file) {
            if self.files.len() >= self.max_files {
                return false;
            }
            self.scope.root = nodes.common_dir(self.scope.root, read.file);
        }
        let file = self.files.entry(read.file).or_insert(File {
            size: 0,
            places: 0,
            span: blocks.start..blocks.start,
            last_place: blocks.start,
        });
        file.size = read.file_bytes;
        // A thread that reads several ranges in turns jumps too, but to where it left off.
        let is_new = |block| self.zones.was_read(read.file, block) != Some(true);
        let is_new_place = is_new(blocks.start) && is_new(blocks.start.saturating_sub(1));
        if let Some(jump) = jump.filter(|_| is_new_place) {
            let is_behind = file.add_place(blocks.start) && jump == Jump::Elsewhere;
            self.places += 1;
            self.places_behind += u64::from(is_behind);
        }
        let is_dense = file.is_dense();
        self.weigh_evidence();
        let is_entered =
            |block| jump.is_some() || u64::from(block) * BLOCK_BYTES >= read.bytes.start;
        self.zones.note(read.file, blocks.clone(), is_entered);
        let belongs = self.is_recognised && is_dense;
        if belongs && read.fetched_bytes > 0 && jump.is_some() {
            self.queue(read, blocks.start / ZONE_BLOCKS);
        }
        belongs
    }

    fn weigh_evidence(&mut self) {
        self.is_recognised |= self.places >= MIN_PLACES
            && self.places_behind >= MIN_PLACES_BEHIND.max(self.places / PLACE_BEHIND_IN);
        // Old evidence fades, so that a scan does not hide the random reads that follow it.
        if self.places > MIN_PLACES * 16 + self.files.len() as u64 * 2 {
            (self.places, self.places_behind) = (self.places / 2, self.places_behind / 2);
        }
    }

    fn queue(&mut self, read: &Read, zone: u32) {
        let is_queued = |fill: &Fill| (fill.id, fill.zone) == (read.id, zone);
        if self.fills.len() < MAX_QUEUED_ZONES && !self.fills.iter().any(is_queued) {
            let (id, next) = (read.id, zone * ZONE_BLOCKS);
            let end = (next.saturating_add(ZONE_BLOCKS)).min(blocks_of(0..read.file_bytes).end);
            self.fills.push_back(Fill {
                id,
                zone,
                next,
                end,
            });
        }
    }

    fn is_guessing(&self, now: Instant) -> bool {
        now - self.pace.last < SILENCE && self.credit_bytes > 0
    }

    pub fn can_go_on(&self, now: Instant) -> bool {
        self.is_guessing(now) && !self.fills.is_empty() && !self.is_full
    }

    pub fn start_round(&mut self, now: Instant) {
        self.is_stalled = false;
        if !self.is_guessing(now) {
            self.fills.clear();
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.is_stalled && !self.fills.is_empty() && self.credit_bytes > 0
    }

    pub fn next(&mut self, nodes: &Nodes) -> Option<Request> {
        let Fill { id, next, end, .. } = *self.fills.front()?;
        if nodes.is_gone(id) {
            self.fills.pop_front();
            return None;
        }
        let want = Want::lasting(next..end, Claim::Guess, REQUEST_BYTES);
        Some(Request { id, want })
    }

    pub fn advance(&mut self, progress: Progress) {
        self.is_full = progress.blocks == 0;
        self.is_stalled = self.is_full;
        self.guessed_bytes += progress.fetched_bytes;
        self.credit_bytes = self.credit_bytes.saturating_sub(progress.fetched_bytes);
        self.fills.pop_front_if(|fill| {
            fill.next = fill.next.saturating_add(progress.blocks);
            fill.next >= fill.end
        });
    }

    pub fn next_use(&self, file: FileId, block: u32, now: Instant) -> NextUse {
        let is_member = self.is_recognised
            && self.pace.is_expected_back(now)
            && self.files.get(&file).is_some_and(File::is_dense);
        if !is_member {
            NextUse::Unknown
        } else if self.zones.generation.number == 0
            || self.zones.was_read(file, block) == Some(true)
        {
            NextUse::ThisEpoch
        } else {
            NextUse::Overdue
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files.len() as u64 * FILE_ENTRY_BYTES + self.zones.len() as u64 * ZONE_ENTRY_BYTES
    }

    pub fn stats(&self, nodes: &Nodes, now: Instant) -> PassStats {
        let state = match self.is_guessing(now) {
            true => "filling",
            false => "idle",
        };
        PassStats {
            path: self.scope.pattern(nodes),
            epoch: 1,
            files: self.files.len() as u64,
            files_read: self.files.len() as u64,
            guessed_bytes: self.guessed_bytes,
            state: state.into(),
        }
    }
}
