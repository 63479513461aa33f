//! Where in a plan its readers are.
//!
//! Readers are found by their reads being in step with the order, not by where they were last. So a
//! plan follows a resumed job or an early break, and is not moved by another job's reads of its files.

use super::Plan;
use crate::{
    cache::bytes_of,
    prefetch::{
        Item,
        reads::{History, MAX_THREADS, Read, SILENCE},
    },
};
use std::{ops::Range, time::Duration};
use tokio::time::Instant;

/// A read is in step if its thread's last read, or anyone's recent read, is this few entries before.
pub(super) const OWN_STEP: usize = 8;
const ANY_STEP: usize = 4;
/// A thread's score rises with each read in step and falls with each other read of the plan's files.
const FOLLOWS: u8 = 2;
const SURELY_FOLLOWS: u8 = 5;
const MAX_SCORE: u8 = 8;
/// How far past the readers a read is believed without being sure of its thread.
pub(super) const REACH: u32 = 8192;
/// A thread that moves on by more entries than this has leapt.
const MAX_STEP: u32 = 256;
const MIN_REACH: u32 = 64;
/// Workers start at different times, so at first the earliest one says nothing of what was skipped.
const START_UP: Duration = Duration::from_millis(200);

pub(super) struct Reader {
    score: u8,
    /// The entry that it is reading, and the last one that it read in step.
    pub current: Option<u32>,
    pub position: Option<u32>,
    /// The pages of its first read for `current`, and where its reads for that have ended.
    first_read: Range<u32>,
    asked_end: u32,
    /// The entries before `current`, the latest first.
    previous: [Option<u32>; 2],
    /// The last entry that seemed to be in step, whether or not that was believed.
    last_match: Option<u32>,
    at: Instant,
}

impl Plan {
    /// Takes `read` if it comes from one of this plan's readers.
    pub fn claim(&mut self, read: &Read, history: &History, now: Instant) -> bool {
        let spot = read.spot();
        if self.readers.len() >= MAX_THREADS {
            self.readers.clear();
        }
        if let Some(reader) = self.readers.get(&read.thread) {
            let follows = reader.score >= FOLLOWS;
            if let Some(current) = reader.current.filter(|&at| self.is_for(at, &spot)) {
                self.touch(current, read, now);
                return follows;
            }
            // The kernel's last read past a range may be overtaken by those for the next ones.
            let is_late =
                |&at: &u32| !self.order.items[at as usize].is_whole() && self.is_for(at, &spot);
            if reader.previous.iter().flatten().any(is_late) {
                return follows;
            }
        }
        let epoch = self.order.epoch(self.order.epoch_of(self.low));
        let candidates = self.candidates(read.thread, &spot);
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
            first_read: 0..0,
            asked_end: 0,
            previous: [None; 2],
            last_match: None,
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
        // A leap is believed only at the next read if a chance match would drop what is staged, and
        // among byte ranges, of which each read overlaps several.
        let is_believed = |&at: &u32| {
            let is_just_before = |last: u32| last < at && at - last <= MAX_STEP;
            let is_harmless = at >= self.low && !self.lanes.are_split();
            (is_harmless && self.order.items[at as usize].is_whole())
                || [reader.position, reader.last_match]
                    .into_iter()
                    .flatten()
                    .any(is_just_before)
        };
        let believed = in_step.filter(is_believed);
        reader.last_match = in_step.or(reader.last_match);
        match believed {
            Some(at) if is_sure || near.contains(&at) => {
                let from = reader.position.replace(at);
                if at < self.low {
                    self.rewind(at);
                }
                self.high = self.high.max(at + 1);
                self.advance_lane(from, at);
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

    /// Notes a read that no plan has claimed. It may be the first of a new reader.
    pub fn see_stray(&mut self, read: &Read, is_new: bool, now: Instant) {
        if is_new {
            self.match_share -= self.match_share / 16.0;
            // While nobody follows it, a read of none of its next entries counts twice against it.
            if !self.touch_nearby(read, now) && self.high == 0 && self.is_resolved() {
                self.match_share -= self.match_share / 16.0;
            }
        }
    }

    fn touch_nearby(&mut self, read: &Read, now: Instant) -> bool {
        let positions = self.candidates(read.thread, &read.spot());
        // The same file in a later epoch is only meant once this one is all but over.
        let epoch = self.order.epoch(
            self.order.epoch_of(
                self.high
                    .saturating_add(self.order.full_len().min(REACH) / 64),
            ),
        );
        let reach = epoch.end.min(self.high.saturating_add(REACH));
        let own = self
            .readers
            .get(&read.thread)
            .and_then(|reader| reader.position);
        let unread = positions
            .into_iter()
            .filter(|&at| (self.low..reach).contains(&at) && !self.done.contains(at))
            .min_by_key(|&at| own.is_some_and(|own| at < own));
        unread.inspect(|&at| self.touch(at, read, now)).is_some()
    }

    fn touch(&mut self, at: u32, read: &Read, now: Instant) {
        self.done.insert(at);
        self.fetched_bytes[self.order.epoch_of(at)] += read.fetched_bytes;
        if !self.is_doubted(now) {
            self.pace.note(now);
        }
        if let Some(reader) = self.readers.get_mut(&read.thread) {
            reader.at = now;
            let pages = read.spot().pages;
            if reader.current != Some(at) {
                self.move_reader(read.thread, at, pages);
            } else {
                reader.asked_end = reader.asked_end.max(pages.end);
            }
        }
        let item = self.order.items[at as usize];
        let is_used_up = self.holds.get(&at).is_some_and(|hold| {
            let held = bytes_of(0..hold.end_block, read.file_bytes);
            let wanted = self.margins.around(item).bytes(read.file_bytes);
            !read.bytes.is_empty() && read.bytes.end >= held.end.min(wanted.end)
        });
        if is_used_up {
            self.release(at);
        }
    }

    /// Moves a thread to the entry `at`, of which it has asked for `pages`, and learns from the last.
    fn move_reader(&mut self, thread: u32, at: u32, pages: Range<u32>) {
        let Some(reader) = self.readers.get_mut(&thread) else {
            return;
        };
        let asked_end = std::mem::replace(&mut reader.asked_end, pages.end);
        let first_read = std::mem::replace(&mut reader.first_read, pages);
        let Some(left) = reader.current.replace(at) else {
            return;
        };
        let item = self.order.items[left as usize];
        // Among neighbours, what the kernel reads past a range is the next ones.
        let is_alone = !self
            .order
            .items
            .get(left as usize + 1)
            .is_some_and(|next| next.touches(&item));
        // A read that began at the range, or was centred on its start as for a page fault, was its own.
        let centre = first_read.start.midpoint(first_read.end);
        let is_own = first_read.start.abs_diff(item.first) <= 1 || centre == item.first;
        if !item.is_whole()
            && is_alone
            && is_own
            && self.margins.observe(item, first_read.start..asked_end)
        {
            self.lanes.repeat_from(self.low);
        }
        // A range keeps its parts a little longer, for reads that have been overtaken.
        let [before, oldest] = reader.previous;
        reader.previous = [Some(left), before];
        let done = [
            oldest.filter(|&oldest| oldest != at),
            item.is_whole().then_some(left),
        ];
        for done in done.into_iter().flatten() {
            self.release(done);
        }
    }

    /// Moves the lane of the entry `at` there, and lets go of what its reader has passed over.
    fn advance_lane(&mut self, from: Option<u32>, at: u32) {
        let offset = self.order.offset_in_epoch(at);
        if let Some(from) =
            from.filter(|&from| !self.has_barrier && from < at && at - from <= offset)
        {
            self.lanes
                .see_step(offset - (at - from), offset, self.followers);
        }
        if self.lanes.are_split() {
            let lane = self.lane_of(at);
            let held = self.holds.range(self.lanes.front_of(lane).min(at)..at);
            let is_passed = |&at: &u32| self.lane_of(at) == lane && !self.done.contains(at);
            let passed: Vec<_> = held.map(|(&at, _)| at).filter(is_passed).collect();
            passed.into_iter().for_each(|at| self.release(at));
        }
        self.lanes.see_read(at, offset);
    }

    /// The first `position` entries have been read.
    pub fn report(&mut self, position: u32, now: Instant) {
        self.skip_to(position.min(self.order.len()));
        if !std::mem::replace(&mut self.has_barrier, true) {
            self.lanes.forget_stride();
        }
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
        self.lanes.skip_to(low);
    }

    fn rewind(&mut self, to: u32) {
        // A read that was taken for one of the next few entries is no reason to start over.
        if self.low - to <= OWN_STEP as u32 && !self.order.items[to as usize].is_whole() {
            self.low = to;
            return;
        }
        if self.done.contains(to) {
            self.done.truncate(to);
            self.high = to;
        }
        (self.low, self.confirmed_to) = (to, to);
        self.holds.clear();
        self.held_bytes = 0;
        self.lanes.join_at(to);
    }

    /// Gives up the entries that every reader has passed.
    pub fn settle(&mut self, now: Instant) {
        self.readers.retain(|_, reader| now - reader.at < SILENCE);
        let positions = || self.readers.values().filter_map(|reader| reader.position);
        self.followers = positions().count() as u32;
        // Not the highest ever, which one chance match would leave too high for good.
        self.high = positions()
            .max()
            .map_or(self.high, |at| self.low.max(at + 1));
        match positions().min() {
            Some(slowest) if self.followed_since.is_some_and(|at| now - at >= START_UP) => {
                self.skip_to(slowest);
                let positions = self.readers.values().filter_map(|reader| reader.position);
                let readers = positions.map(|at| (at, self.order.offset_in_epoch(at)));
                self.lanes.rearrange(self.low, readers);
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
