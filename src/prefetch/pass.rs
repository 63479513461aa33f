//! One pass over a subtree whose order nobody gave: its epochs, and what is safe to guess in it.
//!
//! Every sample that this epoch has not read yet will be read in it, so free space is filled with
//! those. Swapping read samples for unread ones fetches nothing extra only if this node reads
//! nearly the whole subtree each epoch, so it needs evidence of that, and stops on any to the contrary.

use super::{
    bits::Bits,
    reads::{Pace, Read, SILENCE},
    sweep::{Confirming, Item, Request, Sweep},
};
use crate::{
    cache::{Claim, NextUse},
    catalog::{FileId, Nodes},
    fetch::{Progress, Want},
    stats::PassStats,
};
use std::collections::VecDeque;
use tokio::time::Instant;

/// Fewer files than this are a glance, and nothing is guessed from them.
pub const GUESS_AFTER_FILES: u64 = 16;
/// Each byte that is read earns this many bytes of guesses.
const CREDIT: u64 = 32;
const MAX_CREDIT_BYTES: u64 = 4 << 30;
/// An epoch has ended when half of this many reads are of files that it has read already.
const LAST_READS: usize = 16;
/// The share of the subtree that an epoch must read for swapping to pay.
const WHOLE_EPOCH: f64 = 0.85;
/// With no epoch to go by, more than a half without repeats cannot be one rank's part.
const MOST_OF_FIRST_EPOCH: f64 = 0.55;
/// Files that have been opened and not read to their end, and must not be swapped out from under their readers.
const OPEN_FILES: usize = 64;
const REQUEST_BYTES: u64 = 1 << 20;

pub struct Pass {
    pub root: FileId,
    pub pace: Pace,
    /// The subtree's files, in the order of their names.
    pub files: Vec<FileId>,
    /// Whether listing them has begun, and whether it has ended.
    pub is_walked: bool,
    pub all_listed: bool,
    pub sweep: Sweep,
    /// Since the pass began.
    pub files_read: u64,
    /// How many files have been read to their end, and their total size.
    sizes: (u64, u64),
    epoch: u64,
    read: Bits,
    read_count: u64,
    read_last_epoch: Bits,
    /// The last reads, and whether each was a repeat.
    last: VecDeque<(FileId, bool)>,
    repeats: u64,
    open: VecDeque<FileId>,
    last_coverage: Option<f64>,
    credit_bytes: u64,
    /// The last guess found no room.
    is_full: bool,
    guessed_bytes: u64,
    /// `guessed_bytes` and the cache's wasted bytes when this epoch began.
    at_epoch_start: (u64, u64),
    /// The first epoch that may swap again, and how many the next failure costs.
    back_off: (u64, u64),
}

impl Pass {
    pub fn new(root: FileId, wasted_bytes: u64, now: Instant) -> Self {
        Self {
            root,
            pace: Pace::new(now),
            files: Vec::new(),
            is_walked: false,
            all_listed: false,
            sweep: Sweep::default(),
            files_read: 0,
            sizes: (0, 0),
            epoch: 0,
            read: Bits::default(),
            read_count: 0,
            read_last_epoch: Bits::default(),
            last: VecDeque::new(),
            repeats: 0,
            open: VecDeque::new(),
            last_coverage: None,
            credit_bytes: 0,
            is_full: false,
            guessed_bytes: 0,
            at_epoch_start: (0, wasted_bytes),
            back_off: (0, 2),
        }
    }

    pub fn is_guessing(&self, now: Instant) -> bool {
        self.files_read >= GUESS_AFTER_FILES && now - self.pace.last < SILENCE
    }

    pub fn observe(&mut self, read: &Read, starts_file: bool, wasted_bytes: u64, now: Instant) {
        self.pace.note(now);
        let earned = (read.bytes.end - read.bytes.start) * CREDIT;
        self.credit_bytes = (self.credit_bytes + earned).min(MAX_CREDIT_BYTES);
        if !read.bytes.is_empty() && read.bytes.end >= read.file_bytes {
            self.open.retain(|&file| file != read.file);
            self.sizes = (
                self.sizes.0 + 1,
                self.sizes.1.saturating_add(read.file_bytes),
            );
        } else if !self.open.contains(&read.file) {
            self.open.truncate(OPEN_FILES - 1);
            self.open.push_front(read.file);
        }
        let is_new = self.read.insert(read.file.0);
        // A thread that reads several files in turns comes back to the middle of each.
        let is_reopened = starts_file && read.bytes.start == 0;
        if !(is_new || is_reopened) {
            return;
        }
        self.files_read += u64::from(is_new);
        self.read_count += u64::from(is_new);
        self.repeats += u64::from(!is_new);
        self.last.truncate(LAST_READS - 1);
        self.last.push_front((read.file, !is_new));
        if !is_new && self.repeated().len() * 2 >= LAST_READS {
            self.start_epoch(wasted_bytes);
        }
    }

    /// The different files among the last reads that were repeats. An index file that is read
    /// again for every sample counts once.
    fn repeated(&self) -> Vec<FileId> {
        let mut files: Vec<_> = self
            .last
            .iter()
            .filter(|last| last.1)
            .map(|last| last.0)
            .collect();
        files.sort_unstable();
        files.dedup();
        files
    }

    fn start_epoch(&mut self, wasted_bytes: u64) {
        self.last_coverage = Some(self.coverage());
        self.read_last_epoch = std::mem::take(&mut self.read);
        let repeated = self.repeated();
        for file in &repeated {
            self.read.insert(file.0);
        }
        (self.read_count, self.repeats) = (repeated.len() as u64, 0);
        self.last.clear();
        self.epoch += 1;
        self.at_epoch_start = (self.guessed_bytes, wasted_bytes);
        self.sweep = Sweep::default();
    }

    fn coverage(&self) -> f64 {
        match self.all_listed {
            true => self.read_count as f64 / self.files.len().max(1) as f64,
            false => 0.0,
        }
    }

    pub fn swaps(&self) -> bool {
        // Sampling with replacement and another rank's part both repeat long before the end.
        let repeats_early = self.repeats > LAST_READS as u64 / 2 + self.read_count / 32;
        let reads_all = match self.last_coverage {
            Some(coverage) => coverage >= WHOLE_EPOCH,
            None => self.coverage() >= MOST_OF_FIRST_EPOCH,
        };
        reads_all && !repeats_early && self.epoch >= self.back_off.0
    }

    /// Stops swapping for some epochs, more each time, if much of what was guessed goes unread.
    pub fn weigh_waste(&mut self, wasted_bytes: u64) {
        let guessed = self.guessed_bytes - self.at_epoch_start.0;
        let wasted = wasted_bytes - self.at_epoch_start.1;
        if self.swaps() && wasted > guessed / 5 + 8 * REQUEST_BYTES {
            self.back_off = (self.epoch + self.back_off.1, (self.back_off.1 * 2).min(64));
        }
    }

    pub fn can_go_on(&self) -> bool {
        (self.sweep.item as usize) < self.files.len() && (self.swaps() || !self.is_full)
    }

    pub fn next(&mut self, nodes: &Nodes, confirming: &mut Confirming) -> Option<Request> {
        if self.credit_bytes == 0 {
            self.sweep.stalled = true;
            return None;
        }
        let file_at =
            |at: u32| Some(self.files[at as usize]).filter(|file| !self.read.contains(file.0));
        let wanted = |at| file_at(at).map(Item::whole);
        let (id, blocks) = self
            .sweep
            .next(self.files.len() as u32, wanted, nodes, confirming)?;
        let want = Want {
            blocks,
            claim: if self.swaps() {
                Claim::Swap
            } else {
                Claim::Guess
            },
            window_bytes: 0,
            request_bytes: REQUEST_BYTES,
            promote: false,
            exact: None,
        };
        Some(Request { id, want })
    }

    pub fn advance(&mut self, progress: Progress) {
        self.sweep.advance(progress);
        self.is_full = progress.blocks == 0;
        self.guessed_bytes += progress.fetched_bytes;
        self.credit_bytes = self.credit_bytes.saturating_sub(progress.fetched_bytes);
    }

    pub fn next_use(&self, file: FileId, nodes: &Nodes, now: Instant) -> NextUse {
        if !self.pace.is_expected_back(now) || !nodes.is_within(file, self.root) {
            NextUse::Unknown
        } else if self.read.contains(file.0) {
            let is_done = self.swaps() && !self.open.contains(&file);
            if is_done {
                NextUse::NextEpoch
            } else {
                NextUse::ThisEpoch
            }
        } else if self.epoch == 0 || self.swaps() || self.read_last_epoch.contains(file.0) {
            NextUse::ThisEpoch
        } else {
            NextUse::Overdue
        }
    }

    /// The number of files times the mean size of those that have been read.
    pub fn working_set_bytes(&self) -> u64 {
        let files = self.read_count.max(self.files.len() as u64);
        files.saturating_mul(self.sizes.1 / self.sizes.0.max(1))
    }

    pub fn bytes(&self) -> u64 {
        size_of_val(&self.files[..]) as u64 + self.read.bytes() + self.read_last_epoch.bytes()
    }

    pub fn stats(&self, nodes: &Nodes, now: Instant) -> PassStats {
        let state = match self.is_guessing(now) {
            true if self.swaps() => "swapping",
            true => "filling",
            false => "idle",
        };
        PassStats {
            path: format!("/{}", String::from_utf8_lossy(&nodes.path(self.root))),
            epoch: self.epoch + 1,
            files: self.files.len() as u64,
            files_read: self.read_count,
            guessed_bytes: self.guessed_bytes,
            state: state.into(),
        }
    }
}
