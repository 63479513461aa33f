//! A pass over files whose order nobody gave, and what is safe to guess in it.
//!
//! Every sample that this epoch has not read yet will be read in it, so free space is filled with
//! those. Swapping read samples for unread ones fetches nothing extra only if this node reads
//! nearly the same files each epoch, so it needs evidence of that, and stops on any to the contrary.

use super::{
    epochs::Epochs,
    jumps::{Runs, Step},
    shares::Share,
    subtrees::{Extension, Scope},
};
use crate::{
    cache::{BLOCK_BYTES, Claim, NextUse, blocks_of, bytes_of},
    catalog::{FileId, Nodes},
    fetch::{Progress, Want},
    prefetch::{
        reads::{Pace, Read, SILENCE},
        sweep::{Confirming, Item, Request, Sweep},
    },
    stats::PassStats,
};
use std::collections::VecDeque;
use tokio::time::Instant;

/// Fewer files than this are a glance, and nothing is guessed from them.
pub const GUESS_AFTER_FILES: u64 = 16;
/// Each byte that is read earns this many bytes of guesses.
const CREDIT: u64 = 32;
const MAX_CREDIT_BYTES: u64 = 4 << 30;
/// Guesses are of whole files, so readers must take this share of each.
const WHOLE_FILE: f64 = 0.875;
const RECENT_FILES: usize = 64;
const REQUEST_BYTES: u64 = 1 << 20;
/// A pass lists this many files, and this many more for each that it has read.
const WALK_ALLOWANCE: (u64, u64) = (200_000, 2_000);

/// One of the last files to be opened.
struct Visit {
    file: FileId,
    /// Until it has been read to its end, it must not be swapped out from under its reader.
    is_open: bool,
    /// Whether its size is still to be added to the pass's [`Volume`].
    is_uncounted: bool,
}

/// How much has been read of how many files, leaving out those that only the page cache served.
#[derive(Default)]
struct Volume {
    files: f64,
    file_bytes: f64,
    /// Those of the blocks that reads have entered, since a block is fetched whole.
    read_bytes: f64,
}

impl Volume {
    fn add(&mut self, read: &Read, is_first: bool) {
        if is_first {
            self.files += 1.0;
            self.file_bytes += read.file_bytes as f64;
        }
        let mut blocks = blocks_of(read.bytes.clone());
        blocks.start += u32::from(!is_first && !read.bytes.start.is_multiple_of(BLOCK_BYTES));
        let bytes = bytes_of(blocks, read.file_bytes);
        self.read_bytes += bytes.end.saturating_sub(bytes.start) as f64;
    }

    /// A job may look at every header first, and then read whole files.
    fn fade(&mut self) {
        for sum in [&mut self.files, &mut self.file_bytes, &mut self.read_bytes] {
            *sum /= 16.0;
        }
    }

    /// False for readers of a header, a column or a clip.
    fn is_of_whole_files(&self) -> bool {
        self.read_bytes >= self.file_bytes * WHOLE_FILE
    }
}

pub struct FilePass {
    pub id: u64,
    pub scope: Scope,
    pub pace: Pace,
    /// The files in its scope, in the order of their names.
    files: Vec<FileId>,
    /// This counts files of other types too.
    listed: u64,
    /// Whether listing them has begun, and whether it has ended.
    pub is_walked: bool,
    pub all_listed: bool,
    pub sweep: Sweep,
    /// Since the pass began.
    pub files_read: u64,
    /// The least served pass guesses first.
    pub served_bytes: u64,
    pub share: Share,
    epochs: Epochs,
    visits: VecDeque<Visit>,
    volume: Volume,
    runs: Runs,
    credit_bytes: u64,
    /// The last guess found no room.
    is_full: bool,
    guessed_bytes: u64,
    /// `guessed_bytes` and the cache's wasted bytes when this epoch began.
    at_epoch_start: (u64, u64),
    /// The first epoch that may swap again, and how many the next failure costs.
    back_off: (u64, u64),
}

impl FilePass {
    pub fn new(id: u64, scope: Scope, wasted_bytes: u64, now: Instant) -> Self {
        Self {
            id,
            scope,
            pace: Pace::new(now),
            files: Vec::new(),
            listed: 0,
            is_walked: false,
            all_listed: false,
            sweep: Sweep::default(),
            files_read: 0,
            served_bytes: 0,
            share: Share::new(now),
            epochs: Epochs::default(),
            visits: VecDeque::new(),
            volume: Volume::default(),
            runs: Runs::default(),
            credit_bytes: 0,
            is_full: false,
            guessed_bytes: 0,
            at_epoch_start: (0, wasted_bytes),
            back_off: (0, 2),
        }
    }

    pub fn is_guessing(&self, now: Instant) -> bool {
        self.files_read >= GUESS_AFTER_FILES
            && now - self.pace.last < SILENCE
            && self.volume.is_of_whole_files()
    }

    pub fn needs_walk(&self, now: Instant) -> bool {
        !self.is_walked && self.is_guessing(now)
    }

    /// Returns whether its reads warrant listing more.
    pub fn add_listed(&mut self, files: &[FileId], nodes: &Nodes, now: Instant) -> bool {
        let is_alike = |file: &&FileId| Extension::of(**file, nodes) == self.scope.extension;
        self.files.extend(files.iter().filter(is_alike));
        self.listed += files.len() as u64;
        let allowed = WALK_ALLOWANCE.0 + WALK_ALLOWANCE.1 * self.files_read;
        self.is_guessing(now) && self.listed <= allowed
    }

    /// Returns whether `read` showed a new epoch.
    pub fn observe(
        &mut self,
        read: &Read,
        starts_file: bool,
        wasted_bytes: u64,
        now: Instant,
    ) -> bool {
        self.pace.note(now);
        let bytes = read.bytes.end - read.bytes.start;
        self.share.count_read(bytes, read.fetched_bytes);
        self.credit_bytes = (self.credit_bytes + bytes * CREDIT).min(MAX_CREDIT_BYTES);
        let is_new = !self.epochs.has_read(read.file);
        self.files_read += u64::from(is_new);
        self.visit(read, is_new);
        // A thread that reads several files in turns comes back to the middle of each.
        let is_reopened = starts_file && read.bytes.start == 0;
        let starts_epoch = (is_new || is_reopened) && self.epochs.note(read.file);
        if starts_epoch {
            self.share.end_epoch(self.epochs.number == 1, now);
            self.at_epoch_start = (self.guessed_bytes, wasted_bytes);
            self.volume.fade();
            self.sweep = Sweep::default();
        }
        starts_epoch
    }

    /// Returns where read-ahead should stop, if this pass reads only a part of each file.
    pub fn follow_run(&mut self, step: &Step) -> Option<u64> {
        self.runs.note(step);
        let is_partial = !self.volume.is_of_whole_files();
        is_partial.then(|| self.runs.likely_end(step)).flatten()
    }

    fn visit(&mut self, read: &Read, is_new: bool) {
        let known = self.visits.iter().position(|visit| visit.file == read.file);
        let known = known.and_then(|at| self.visits.remove(at));
        let is_uncounted = is_new || known.is_some_and(|visit| visit.is_uncounted);
        let has_bytes = !read.bytes.is_empty();
        if has_bytes {
            self.volume.add(read, is_uncounted);
        }
        self.visits.truncate(RECENT_FILES - 1);
        self.visits.push_front(Visit {
            file: read.file,
            is_open: !has_bytes || read.bytes.end < read.file_bytes,
            is_uncounted: is_uncounted && !has_bytes,
        });
    }

    fn swaps(&self) -> bool {
        let files = self.all_listed.then_some(self.files.len());
        self.epochs.is_predictable(files) && self.epochs.number >= self.back_off.0
    }

    /// Stops swapping for some epochs, more each time, if much of what was guessed goes unread.
    pub fn weigh_waste(&mut self, wasted_bytes: u64) {
        // The last epoch's guesses are evicted once it is known which files the job leaves out.
        if self.epochs.has_just_settled() {
            self.at_epoch_start = (self.guessed_bytes, wasted_bytes);
        }
        let guessed = self.guessed_bytes - self.at_epoch_start.0;
        let wasted = wasted_bytes - self.at_epoch_start.1;
        if self.swaps() && wasted > guessed / 5 + 8 * REQUEST_BYTES {
            let epochs = self.back_off.1;
            self.back_off = (self.epochs.number + epochs, (epochs * 2).min(64));
        }
    }

    pub fn can_go_on(&self, now: Instant) -> bool {
        self.is_guessing(now)
            && (self.sweep.item as usize) < self.files.len()
            && (self.swaps() || !self.is_full)
    }

    pub fn next(&mut self, nodes: &Nodes, confirming: &mut Confirming) -> Option<Request> {
        if self.credit_bytes == 0 {
            self.sweep.stalled = true;
            return None;
        }
        let (epochs, swaps) = (&self.epochs, self.swaps());
        let is_wanted = |&file: &FileId| !epochs.has_read(file) && epochs.expects(file, swaps);
        let wanted = |at: u32| {
            Some(self.files[at as usize])
                .filter(is_wanted)
                .map(Item::whole)
        };
        let (id, blocks) = self
            .sweep
            .next(self.files.len() as u32, wanted, nodes, confirming)?;
        let want = Want::lasting(
            blocks,
            if swaps { Claim::Swap } else { Claim::Guess },
            REQUEST_BYTES,
        );
        Some(Request { id, want })
    }

    pub fn advance(&mut self, progress: Progress) {
        self.sweep.advance(progress);
        self.is_full = progress.blocks == 0;
        self.share.count_guess(progress.fetched_bytes);
        self.guessed_bytes += progress.fetched_bytes;
        self.credit_bytes = self.credit_bytes.saturating_sub(progress.fetched_bytes);
    }

    /// For a file in its scope. With `may_swap`, a guess is looking for a read block to replace.
    pub fn next_use(&self, file: FileId, may_swap: bool, now: Instant) -> NextUse {
        let swaps = self.swaps();
        let is_open = |visit: &Visit| visit.file == file && visit.is_open;
        if !self.pace.is_expected_back(now) {
            NextUse::Unknown
        } else if !self.epochs.expects(file, swaps) {
            NextUse::Overdue
        } else if !self.volume.is_of_whole_files() || (self.epochs.number > 0 && !swaps) {
            NextUse::IfRead
        } else if may_swap && self.epochs.has_read(file) && !self.visits.iter().any(is_open) {
            NextUse::NextEpoch
        } else {
            NextUse::ThisEpoch
        }
    }

    pub fn bytes(&self) -> u64 {
        size_of_val(&self.files[..]) as u64 + self.epochs.bytes()
    }

    pub fn stats(&self, nodes: &Nodes, now: Instant) -> PassStats {
        let state = match self.is_guessing(now) {
            true if self.swaps() => "swapping",
            true => "filling",
            false => "idle",
        };
        PassStats {
            path: self.scope.pattern(nodes),
            epoch: self.epochs.number + 1,
            files: self.files.len() as u64,
            files_read: self.epochs.read_count,
            guessed_bytes: self.guessed_bytes,
            state: state.into(),
        }
    }
}
