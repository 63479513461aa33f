//! Tells from the files that a pass reads where its epochs end, and which files it is sure to read.

use super::generation::Generation;
use crate::{catalog::FileId, prefetch::bits::Bits};
use std::collections::VecDeque;

/// An epoch has ended when half of this many reads are of files that it has read already.
const LAST_READS: usize = 16;
/// The share of a subtree that an epoch must read for swapping to pay. Swapping fetches all of the
/// subtree that is not cached, so it multiplies the traffic by the inverse of this at most.
const WHOLE_EPOCH: f64 = 0.92;
/// With no epoch to go by, more than a half without repeats cannot be one rank's part.
const MOST_OF_FIRST_EPOCH: f64 = 0.55;
/// An epoch reads the same files as the last if at most one in this many is new.
const NEW_FILE_IN: u64 = 32;

#[derive(Default)]
pub struct Epochs {
    /// Counted from 0.
    pub number: u64,
    read: Bits,
    /// The files that this epoch has read, and those of them that the last did not.
    pub read_count: u64,
    new_count: u64,
    last_read: Bits,
    last_count: u64,
    last_was_alike: bool,
    /// The last reads, and whether each was a repeat.
    recent: VecDeque<(FileId, bool)>,
    repeats: u64,
    generation: Generation,
    /// The files that this generation has read, and the last.
    seen: [Bits; 2],
}

impl Epochs {
    pub fn has_read(&self, file: FileId) -> bool {
        self.read.contains(file.0)
    }

    /// Notes that a reader has started on `file`. Returns whether that showed a new epoch.
    pub fn note(&mut self, file: FileId) -> bool {
        if self.generation.count(self.seen[0].insert(file.0)) {
            self.seen[1] = std::mem::take(&mut self.seen[0]);
        }
        let is_new = self.read.insert(file.0);
        self.read_count += u64::from(is_new);
        self.new_count += u64::from(is_new && !self.last_read.contains(file.0));
        self.repeats += u64::from(!is_new);
        self.recent.truncate(LAST_READS - 1);
        self.recent.push_front((file, !is_new));
        if is_new {
            return false;
        }
        // An index file that is read again for every sample counts once.
        let repeated = self.recent.iter().filter(|recent| recent.1);
        let mut repeated: Vec<_> = repeated.map(|recent| recent.0).collect();
        repeated.sort_unstable();
        repeated.dedup();
        if repeated.len() * 2 < LAST_READS {
            return false;
        }
        *self = Self {
            number: self.number + 1,
            last_was_alike: self.is_like_last(),
            last_read: std::mem::take(&mut self.read),
            last_count: self.read_count,
            read_count: repeated.len() as u64,
            generation: std::mem::take(&mut self.generation),
            seen: std::mem::take(&mut self.seen),
            ..Self::default()
        };
        for file in repeated {
            self.read.insert(file.0);
        }
        true
    }

    /// Whether this epoch reads the files that the last one did, as a job does that keeps to one
    /// part of a subtree.
    fn is_like_last(&self) -> bool {
        let has_evidence = self.last_was_alike || self.read_count >= 2 * NEW_FILE_IN;
        self.number > 0 && has_evidence && self.new_count <= self.read_count / NEW_FILE_IN
    }

    /// Whether this epoch will read nearly all that it is expected to. `files` is the size of the
    /// subtree, if that is known.
    pub fn is_predictable(&self, files: Option<usize>) -> bool {
        // Sampling with replacement and another rank's part both repeat long before the end.
        let repeats_early = self.repeats > LAST_READS as u64 / 2 + self.read_count / 32;
        let covers =
            |count: u64, share| files.is_some_and(|all| count as f64 >= share * all as f64);
        !repeats_early
            && match self.number {
                0 => covers(self.read_count, MOST_OF_FIRST_EPOCH),
                _ => covers(self.last_count, WHOLE_EPOCH) || self.is_like_last(),
            }
    }

    /// Whether this is the first epoch to read the same files as the one before.
    pub fn has_just_settled(&self) -> bool {
        self.is_like_last() && !self.last_was_alike
    }

    /// Whether `file` is worth a place in the cache. All are to a pass that `swaps` through its
    /// whole subtree.
    pub fn expects(&self, file: FileId, swaps: bool) -> bool {
        match self.is_like_last() {
            true => self.has_read(file) || self.last_read.contains(file.0),
            false => {
                let was_seen = self.seen.iter().any(|seen| seen.contains(file.0));
                swaps || was_seen || self.generation.number == 0
            }
        }
    }

    pub fn bytes(&self) -> u64 {
        let all = [&self.read, &self.last_read].into_iter().chain(&self.seen);
        all.map(Bits::bytes).sum()
    }
}
