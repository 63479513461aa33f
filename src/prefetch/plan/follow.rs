//! Where in a plan its readers are.
//!
//! Readers are found by their reads being in step with the order, not by where they were last. So a
//! plan follows a resumed job or an early break, and is not moved by another job's reads of its files.

use super::Plan;
use crate::{
    cache::{PAGE_BYTES, bytes_of},
    prefetch::{
        reads::{History, MAX_THREADS, Read, SILENCE},
        sweep::{Item, Sweep},
    },
};
use std::time::Duration;
use tokio::time::Instant;

/// A read is in step if its thread's last read, or anyone's recent read, is this few entries before.
const OWN_STEP: usize = 8;
const ANY_STEP: usize = 4;
/// A thread's score rises with each read in step and falls with each other read of the plan's files.
const FOLLOWS: u8 = 2;
const SURELY_FOLLOWS: u8 = 5;
const MAX_SCORE: u8 = 8;
/// How far past the readers a read is believed without being sure of its thread.
pub(super) const REACH: u32 = 8192;
const MIN_REACH: u32 = 64;
/// Workers start at different times, so at first the earliest one says nothing of what was skipped.
const START_UP: Duration = Duration::from_millis(200);

pub(super) struct Reader {
    score: u8,
    /// The entry that it is reading, and the last one that it read in step.
    pub current: Option<u32>,
    position: Option<u32>,
    at: Instant,
}

impl Plan {
    /// Takes `read` if it comes from one of this plan's readers.
    pub fn claim(&mut self, read: &Read, history: &History, now: Instant) -> bool {
        let spot = read.spot();
        if self.readers.len() >= MAX_THREADS {
            self.readers.clear();
        }
        if let Some(reader) = self.readers.get_mut(&read.thread)
            && let Some(current) = reader.current
            && self.order.items[current as usize].covers(&spot)
        {
            let follows = reader.score >= FOLLOWS;
            self.touch(current, read, now);
            return follows;
        }
        let mut candidates = self.order.positions(&spot, self.low);
        let epoch = self.order.epoch(self.order.epoch_of(self.low));
        if epoch.start < self.low {
            let behind = self.order.positions(&spot, epoch.start);
            candidates.extend(behind.first().filter(|&&at| at < self.low));
        }
        if candidates.is_empty() {
            return false;
        }
        let own_last = history.last_of(read.thread).filter(|last| **last != spot);
        let in_step = candidates.iter().copied().filter(|&at| {
            let mut before = self.order.items[..at as usize].iter().rev();
            let is_recent = |item: &Item| history.recent.iter().any(|spot| item.covers(spot));
            own_last.is_some_and(|last| before.clone().take(OWN_STEP).any(|item| item.covers(last)))
                || before.by_ref().take(ANY_STEP).any(is_recent)
        });
        let reader = self.readers.entry(read.thread).or_insert(Reader {
            score: self.score,
            current: None,
            position: None,
            at: now,
        });
        let in_step = in_step.min_by_key(|&at| match reader.position {
            Some(last) => (at <= last, at < self.low),
            None => (at < self.low, self.done.contains(at)),
        });
        for score in [&mut reader.score, &mut self.score] {
            *score = match in_step {
                Some(_) => (*score + 1).min(MAX_SCORE),
                None => score.saturating_sub(1),
            };
        }
        let is_sure = reader.score >= SURELY_FOLLOWS;
        let near = self.low
            ..self
                .high
                .saturating_add(REACH.min(epoch.len() as u32 / 8).max(MIN_REACH));
        if reader.score < FOLLOWS {
            reader.position = None;
            return false;
        }
        match in_step {
            Some(at) if is_sure || near.contains(&at) => {
                reader.position = Some(at);
                if at < self.low {
                    self.rewind(at);
                }
                self.high = self.high.max(at + 1);
                self.followed_since.get_or_insert(now);
                self.touch(at, read, now);
            }
            // The first entry of a batch is in step with nothing.
            _ if self.touch_nearby(read, now) => {}
            _ => return false,
        }
        if is_sure {
            self.surely_followed = Some(now);
            self.pace.note(now);
        }
        self.match_share += (1.0 - self.match_share) / 16.0;
        true
    }

    /// Where the byte range that `thread` is reading ends, if it is reading one.
    pub fn range_end(&self, thread: u32) -> Option<u64> {
        let item = self.order.items[self.readers.get(&thread)?.current? as usize];
        (!item.is_whole()).then(|| u64::from(item.end) * PAGE_BYTES)
    }

    /// Notes a read that no plan has claimed. It may be the first of a new reader.
    pub fn see_stray(&mut self, read: &Read, is_new: bool, now: Instant) {
        if is_new {
            self.match_share -= self.match_share / 16.0;
            self.touch_nearby(read, now);
        }
    }

    fn touch_nearby(&mut self, read: &Read, now: Instant) -> bool {
        let positions = self.order.positions(&read.spot(), self.low);
        // The same file in a later epoch is only meant once this one is all but over.
        let epoch = self.order.epoch(
            self.order.epoch_of(
                self.high
                    .saturating_add(self.order.full_len().min(REACH) / 64),
            ),
        );
        let reach = epoch.end.min(self.high.saturating_add(REACH));
        let unread = positions
            .into_iter()
            .find(|&at| at < reach && !self.done.contains(at));
        unread.inspect(|&at| self.touch(at, read, now)).is_some()
    }

    fn touch(&mut self, at: u32, read: &Read, now: Instant) {
        self.done.insert(at);
        self.fetched_bytes[self.order.epoch_of(at)] += read.fetched_bytes;
        if !self.is_doubted(now) {
            self.pace.note(now);
        }
        let left = self.readers.get_mut(&read.thread).and_then(|reader| {
            reader.at = now;
            reader.current.replace(at).filter(|&before| before != at)
        });
        let is_used_up = self.holds.get(&at).is_some_and(|hold| {
            let held = bytes_of(hold.end_block - 1..hold.end_block, read.file_bytes);
            match self.order.items[at as usize].is_whole() {
                true => !read.bytes.is_empty() && read.bytes.end >= held.end,
                false => read.bytes.end > held.start,
            }
        });
        for at in left.into_iter().chain(is_used_up.then_some(at)) {
            self.held_bytes -= self.holds.remove(&at).map_or(0, |hold| hold.bytes);
        }
    }

    /// The first `position` entries have been read.
    pub fn report(&mut self, position: u32, now: Instant) {
        self.skip_to(position.min(self.order.len()));
        self.surely_followed = Some(now);
        self.pace.note(now);
    }

    pub fn skip_to(&mut self, low: u32) {
        if low <= self.low {
            return;
        }
        (self.low, self.high) = (low, self.high.max(low));
        while let Some(hold) = self.holds.first_entry().filter(|hold| *hold.key() < low) {
            self.held_bytes -= hold.remove().bytes;
        }
        if self.sweep.item < low {
            self.sweep = Sweep::at(low);
        }
    }

    fn rewind(&mut self, to: u32) {
        if self.done.contains(to) {
            self.done.truncate(to);
            self.high = to;
        }
        (self.low, self.confirmed_to) = (to, to);
        self.holds.clear();
        (self.held_bytes, self.sweep) = (0, Sweep::at(to));
    }

    /// Gives up the entries that every reader has passed.
    pub fn settle(&mut self, now: Instant) {
        self.readers.retain(|_, reader| now - reader.at < SILENCE);
        let positions = || self.readers.values().filter_map(|reader| reader.position);
        // Not the highest ever, which one chance match would leave too high for good.
        self.high = positions()
            .max()
            .map_or(self.high, |at| self.low.max(at + 1));
        match positions().min() {
            Some(slowest) if self.followed_since.is_some_and(|at| now - at >= START_UP) => {
                self.skip_to(slowest);
            }
            Some(_) => {}
            None => {
                self.followed_since = None;
                let is_open = |at: &u32| !self.done.contains(*at) || self.holds.contains_key(at);
                self.skip_to(
                    (self.low..self.order.len())
                        .find(is_open)
                        .unwrap_or(self.order.len()),
                );
            }
        }
    }
}
