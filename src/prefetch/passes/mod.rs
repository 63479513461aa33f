//! Recognises passes among the reads that no plan explains, and has them take turns at guessing.
//!
//! A pass goes over the files of one type in one subtree, or over the bytes of large files. Images
//! and their labels, or training and validation, are thus separate passes. Each has its own epochs
//! and its own share of the cache, and files of a type that nobody reads are never guessed.

mod epochs;
mod files;
mod generation;
mod jumps;
mod scatter;
mod shares;
mod subtrees;
mod zones;

use super::{
    reads::{LAPSE, Read},
    sweep::{Confirming, Request},
};
use crate::{
    cache::{BLOCK_BYTES, NextUse},
    catalog::{FileId, Nodes},
    fetch::Progress,
    stats::PassStats,
};
use files::FilePass;
use jumps::{Jumps, Step};
use scatter::BytePass;
use std::cmp::Reverse;
use subtrees::{Extension, Loose, Scope};
use tokio::time::Instant;

const MAX_FILE_PASSES: usize = 32;
const MAX_BYTE_PASSES: usize = 16;
/// When passes take turns, a request counts as at least this many bytes.
const REQUEST_COST_BYTES: u64 = 16 << 10;
/// How far a pass that was new or stalled may catch up with the others.
const CATCH_UP_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Files(usize),
    Bytes(usize),
}

/// What a read means for the other predictors.
#[derive(Default)]
pub struct Observed {
    /// A round of prefetch is due.
    pub is_due: bool,
    /// The read's pass takes only parts of its files, so read-ahead should stop at this offset.
    pub record_end: Option<u64>,
}

#[derive(Default)]
pub struct Passes {
    over_files: Vec<FilePass>,
    /// This includes those that have too little evidence to be passes yet.
    over_bytes: Vec<BytePass>,
    loose: Loose,
    jumps: Jumps,
    /// The pass whose request is with the fetcher.
    turn: Option<Turn>,
    last_id: u64,
}

impl Passes {
    pub fn observe(
        &mut self,
        read: &Read,
        starts_file: bool,
        nodes: &Nodes,
        (cache_bytes, wasted_bytes): (u64, u64),
        now: Instant,
    ) -> Observed {
        let is_large = !read.bytes.is_empty() && read.file_bytes > BLOCK_BYTES;
        let step = is_large.then(|| self.jumps.observe(read, now));
        let in_bytes = |step| self.observe_bytes(read, step, nodes, cache_bytes, now);
        if let Some(observed) = step.as_ref().and_then(in_bytes) {
            return observed;
        }
        let extension = Extension::of(read.file, nodes);
        let holds = |pass: &FilePass| pass.scope.holds(read.file, extension, nodes);
        let mut record_end = None;
        if let Some(index) = self.over_files.iter().position(holds) {
            record_end = step.and_then(|step| self.over_files[index].follow_run(&step));
            if self.over_files[index].observe(read, starts_file, wasted_bytes, now) {
                let live = self.over_files.iter();
                let live = live.filter(|pass| pass.pace.is_expected_back(now));
                let shares = live.map(|pass| (pass.id, &pass.share));
                let grant = self.over_files[index].share.due(shares);
                self.over_files[index].share.accept(grant);
            }
        } else if let Some((scopes, witnesses)) = self.loose.add(read, nodes, cache_bytes, now) {
            for scope in scopes {
                self.start(scope, witnesses, nodes, wasted_bytes, now);
            }
        }
        Observed {
            is_due: self.over_files.iter().any(|pass| pass.needs_walk(now)),
            record_end,
        }
    }

    /// None unless `read` belongs to a pass over bytes.
    fn observe_bytes(
        &mut self,
        read: &Read,
        step: &Step,
        nodes: &Nodes,
        cache_bytes: u64,
        now: Instant,
    ) -> Option<Observed> {
        if read.file_bytes < scatter::MIN_FILE_BYTES {
            return None;
        }
        let passes = &mut self.over_bytes;
        let tracking = passes.iter().position(|pass| pass.tracks(read.file));
        if tracking.is_none() && step.jump.is_none() {
            return None;
        }
        let near = || {
            passes
                .iter()
                .position(|pass| pass.is_near(read.file, nodes))
        };
        let index = tracking.or_else(near).unwrap_or_else(|| {
            passes.sort_by_key(|pass| Reverse((pass.is_recognised(), pass.pace.last)));
            passes.truncate(MAX_BYTE_PASSES - 1);
            passes.push(BytePass::new(read.file, nodes, cache_bytes, now));
            passes.len() - 1
        });
        let pass = &mut passes[index];
        pass.observe(read, step, nodes, now).then(|| Observed {
            is_due: pass.can_go_on(now),
            record_end: pass.runs.likely_end(step),
        })
    }

    /// Starts a pass over `scope`, in place of any that it contains.
    fn start(
        &mut self,
        scope: Scope,
        witnesses: u64,
        nodes: &Nodes,
        wasted_bytes: u64,
        now: Instant,
    ) {
        let passes = &mut self.over_files;
        if passes.iter().any(|pass| pass.scope.contains(scope, nodes)) {
            return;
        }
        let scope = scope.widened(passes.iter().map(|pass| pass.scope), nodes);
        self.last_id += 1;
        let mut pass = FilePass::new(self.last_id, scope, wasted_bytes, now);
        for read in self.loose.take(scope, nodes) {
            pass.observe(&read, true, wasted_bytes, now);
        }
        pass.files_read = pass.files_read.max(witnesses);
        passes.retain(|other| !scope.contains(other.scope, nodes));
        passes.sort_by_key(|pass| Reverse(pass.pace.last));
        passes.truncate(MAX_FILE_PASSES - 1);
        passes.push(pass);
    }

    /// Takes note of a read that a plan has claimed. Its thread's last reads of such files were
    /// unexplained only because the plan was not sure of them yet.
    pub fn excuse(&mut self, read: &Read, nodes: &Nodes) {
        self.loose.excuse(read, nodes);
        self.jumps.excuse(read.thread);
    }

    /// Drops what has lapsed, and judges the guesses by the cache's count of wasted bytes.
    pub fn tick(&mut self, wasted_bytes: u64, now: Instant) {
        self.loose.drop_lapsed(now);
        self.jumps.drop_lapsed(now);
        self.over_bytes.retain(|pass| !pass.has_lapsed(now));
        self.over_files.retain(|pass| now - pass.pace.last < LAPSE);
        for pass in &mut self.over_files {
            pass.weigh_waste(wasted_bytes);
        }
    }

    pub fn start_round(&mut self, now: Instant) {
        let served = self.over_files.iter().map(|pass| pass.served_bytes);
        let served = served.chain(self.over_bytes.iter().map(|pass| pass.served_bytes));
        let least = served.max().unwrap_or(0).saturating_sub(CATCH_UP_BYTES);
        for pass in &mut self.over_files {
            pass.sweep.stalled = !pass.is_guessing(now);
            pass.served_bytes = pass.served_bytes.max(least);
        }
        for pass in &mut self.over_bytes {
            pass.start_round(now);
            pass.served_bytes = pass.served_bytes.max(least);
        }
    }

    /// Whether some pass may have a request in this round.
    pub fn is_ready(&self) -> bool {
        self.least_served().is_some()
    }

    fn least_served(&self) -> Option<Turn> {
        let files = (0..).zip(&self.over_files);
        let files = files.filter(|(_, pass)| !pass.sweep.stalled);
        let bytes = (0..).zip(&self.over_bytes);
        let bytes = bytes.filter(|(_, pass)| pass.is_ready());
        let files = files.map(|(index, pass)| (Turn::Files(index), pass.served_bytes));
        let bytes = bytes.map(|(index, pass)| (Turn::Bytes(index), pass.served_bytes));
        let first = files.chain(bytes).min_by_key(|&(_, served)| served);
        first.map(|(turn, _)| turn)
    }

    /// The next request of the pass whose turn it is. It must be followed by [`Self::advance`].
    pub fn next(&mut self, nodes: &Nodes, confirming: &mut Confirming) -> Option<Request> {
        let turn = self.least_served()?;
        let request = match turn {
            Turn::Files(index) => self.over_files[index].next(nodes, confirming),
            Turn::Bytes(index) => self.over_bytes[index].next(nodes),
        }?;
        self.turn = Some(turn);
        Some(request)
    }

    pub fn advance(&mut self, progress: Progress) {
        let cost = match progress.fetched_bytes {
            0 => 0,
            bytes => bytes.max(REQUEST_COST_BYTES),
        };
        match self.turn.take() {
            Some(Turn::Files(index)) => {
                self.over_files[index].served_bytes += cost;
                self.over_files[index].advance(progress);
            }
            Some(Turn::Bytes(index)) => {
                self.over_bytes[index].served_bytes += cost;
                self.over_bytes[index].advance(progress);
            }
            None => {}
        }
    }

    /// Whether reads will make room or credit for more guesses.
    pub fn is_guessing(&self, now: Instant) -> bool {
        self.over_files.iter().any(|pass| pass.can_go_on(now))
            || self.over_bytes.iter().any(|pass| pass.can_go_on(now))
    }

    pub fn next_use(&self, file: FileId, block: u32, nodes: &Nodes, now: Instant) -> NextUse {
        let in_bytes = self.over_bytes.iter();
        let in_bytes = in_bytes.map(|pass| pass.next_use(file, block, now));
        let extension = Extension::of(file, nodes);
        let holds = |pass: &&FilePass| pass.scope.holds(file, extension, nodes);
        let guesser = match self.turn {
            Some(Turn::Files(index)) => self.over_files.get(index),
            _ => None,
        };
        let in_files = self.over_files.iter().find(holds).map(|pass| {
            let may_swap = |by: &FilePass| by.id == pass.id || by.share.takes_from(pass.id);
            pass.next_use(file, guesser.is_some_and(may_swap), now)
        });
        in_bytes.chain(in_files).max().unwrap_or(NextUse::Unknown)
    }

    /// The id and the root of each pass whose subtree is now to be listed.
    pub fn start_walks(&mut self, now: Instant) -> Vec<(u64, FileId)> {
        let passes = self.over_files.iter_mut();
        let start = |pass: &mut FilePass| {
            pass.is_walked = true;
            (pass.id, pass.scope.root)
        };
        let due = passes.filter(|pass| pass.needs_walk(now));
        due.map(start).collect()
    }

    /// Gives a pass some of its subtree's files. Returns whether listing may go on now, or None if
    /// the pass has ended.
    pub fn add_listed(
        &mut self,
        id: u64,
        files: &[FileId],
        nodes: &Nodes,
        now: Instant,
    ) -> Option<bool> {
        Some(self.by_id(id)?.add_listed(files, nodes, now))
    }

    pub fn end_walk(&mut self, id: u64, is_complete: bool) {
        if let Some(pass) = self.by_id(id) {
            pass.all_listed = is_complete;
        }
    }

    fn by_id(&mut self, id: u64) -> Option<&mut FilePass> {
        self.over_files.iter_mut().find(|pass| pass.id == id)
    }

    pub fn bytes(&self) -> u64 {
        let files = self.over_files.iter().map(FilePass::bytes);
        files
            .chain(self.over_bytes.iter().map(BytePass::bytes))
            .sum()
    }

    pub fn stats(&self, nodes: &Nodes, now: Instant) -> Vec<PassStats> {
        let files = self.over_files.iter().map(|pass| pass.stats(nodes, now));
        let bytes = self.over_bytes.iter().filter(|pass| pass.is_recognised());
        let bytes = bytes.map(|pass| pass.stats(nodes, now));
        files.chain(bytes).collect()
    }
}
