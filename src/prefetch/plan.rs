//! One plan: where its readers are, and how far ahead of them it has fetched.
//!
//! Readers are found by their reads being in step with the order, not by where they were last. So a
//! plan follows a resumed job or an early break, and is not moved by another job's reads of its files.

use super::{
    bits::Bits,
    order::Order,
    reads::{History, MAX_THREADS, Pace, Read, SILENCE, Spot},
    sweep::{Confirming, Request, Sweep},
};
use crate::{
    cache::{BLOCK_BYTES, Claim, NextUse, bytes_of},
    catalog::{Catalog, FileId, Nodes},
    fetch::{Progress, Want},
    stats::PlanStats,
};
use foldhash::HashMap;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// A read is in step if its thread's last read, or anyone's recent read, is this few entries before.
const OWN_STEP: usize = 8;
const ANY_STEP: usize = 4;
/// A thread's score rises with each read in step and falls with each other read of the plan's files.
const FOLLOWS: u8 = 2;
const SURELY_FOLLOWS: u8 = 5;
const MAX_SCORE: u8 = 8;
/// How far past the readers a read is believed without being sure of its thread.
const REACH: u32 = 8192;
const MIN_REACH: u32 = 64;
/// Workers start at different times, so at first the earliest one says nothing of what was skipped.
const START_UP: Duration = Duration::from_millis(200);
const DOUBTED_BELOW: f32 = 0.15;
/// A plan that is neither new nor read for this long gives way to those that are.
const IDLE: Duration = Duration::from_secs(5);
const PAUSED: Duration = Duration::from_millis(100);
const MIN_CONFIRM_AHEAD: u32 = 256;
const MAX_REQUEST_BYTES: u64 = 4 << 20;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Label {
    pub uid: u32,
    pub name: Option<String>,
    pub missing: u64,
    pub examples: Vec<String>,
    /// Its epochs are different parts of one dataset, as a rank's are.
    pub rotates: bool,
}

struct Reader {
    score: u8,
    /// The entry that it is reading, and the last one that it read in step.
    current: Option<u32>,
    position: Option<u32>,
    at: Instant,
}

/// Blocks of an entry that wait in the window.
struct Hold {
    bytes: u64,
    end_block: u32,
}

pub struct Plan {
    pub id: u64,
    pub label: Label,
    pub order: Order,
    pub pace: Pace,
    pub sweep: Sweep,
    /// Bytes fetched, each times `weight`. The least served plan goes first.
    pub served: u64,
    pub weight: u64,
    /// Its part of the window in this round.
    pub share: u64,
    /// Every reader is at or past `low`, and none is past `high`.
    pub low: u32,
    high: u32,
    done: Bits,
    holds: BTreeMap<u32, Hold>,
    held_bytes: u64,
    readers: HashMap<u32, Reader>,
    /// Of all threads together. A new thread starts with it.
    score: u8,
    followed_since: Option<Instant>,
    surely_followed: Option<Instant>,
    match_share: f32,
    confirmed_to: u32,
    /// `high` at the last tick, and entries a second.
    speed: (u32, f32),
    fetched_bytes: Vec<u64>,
}

impl Plan {
    pub fn new(id: u64, label: Label, order: Order, now: Instant) -> Self {
        Self {
            id,
            label,
            fetched_bytes: vec![0; order.epoch_ends.len().max(1)],
            order,
            pace: Pace::new(now),
            sweep: Sweep::default(),
            served: 0,
            weight: 1,
            share: 0,
            low: 0,
            high: 0,
            done: Bits::default(),
            holds: BTreeMap::new(),
            held_bytes: 0,
            readers: HashMap::default(),
            score: 0,
            followed_since: None,
            surely_followed: None,
            match_share: 0.5,
            confirmed_to: 0,
            speed: (0, 0.0),
        }
    }

    pub fn is_resolved(&self) -> bool {
        self.order.len() == self.order.full_len()
    }

    /// The page cache may have hidden the last few reads.
    pub fn is_finished(&self) -> bool {
        let len = self.order.full_len();
        self.high + (len / 100).min(64) >= len
    }

    pub fn has_more_to_fetch(&self) -> bool {
        self.sweep.item < self.order.full_len()
    }

    pub fn is_active(&self, now: Instant) -> bool {
        now - self.pace.last < IDLE && !self.is_doubted(now)
    }

    /// Readers are reading, and not this.
    pub fn is_doubted(&self, now: Instant) -> bool {
        self.match_share < DOUBTED_BELOW && self.surely_followed.is_none_or(|at| now - at > SILENCE)
    }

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
            let is_recent =
                |item: &super::Item| history.recent.iter().any(|spot| item.covers(spot));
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
        (!item.is_whole()).then(|| u64::from(item.end) * BLOCK_BYTES)
    }

    /// Notes a read that no plan has claimed. It may be the first of a new reader.
    pub fn see_stray(&mut self, read: &Read, starts_file: bool, now: Instant) {
        if starts_file {
            self.match_share -= self.match_share / 16.0;
        }
        if starts_file
            || self
                .order
                .items
                .first()
                .is_some_and(|item| !item.is_whole())
        {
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

    /// Gives up what it holds beyond its share, latest first, if it has no readers or they have
    /// paused while another plan's have not.
    pub fn make_way(&mut self, for_another: bool, now: Instant) {
        let must = self.is_doubted(now) || (for_another && now - self.pace.last > PAUSED);
        while self.held_bytes > self.share
            && must
            && let Some((at, hold)) = self.holds.pop_last()
        {
            self.held_bytes -= hold.bytes;
            self.sweep = Sweep::at(at);
        }
    }

    pub fn holds_window(&self) -> bool {
        self.held_bytes > 0
    }

    /// Whether enough of the window is free again to be worth a round.
    pub fn can_go_on(&self) -> bool {
        self.sweep.stalled
            && self.has_more_to_fetch()
            && self.held_bytes < self.share - self.share / 16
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

    pub fn measure_speed(&mut self, elapsed: Duration) {
        let (last_high, speed) = &mut self.speed;
        let advanced = self
            .high
            .saturating_sub(std::mem::replace(last_high, self.high));
        *speed += (advanced.min(REACH) as f32 / elapsed.as_secs_f32() - *speed) / 4.0;
    }

    /// Has the names that readers will open next confirmed before they expire.
    pub fn confirm_ahead(&mut self, catalog: &Catalog, confirming: &mut Confirming) {
        let since = catalog.early_horizon();
        // Further ahead, a confirmation would expire before its reader came.
        let lead =
            Duration::from_micros(since - catalog.horizon().min(since)).min(Duration::from_secs(1));
        let ahead = ((self.speed.1 * lead.as_secs_f32()) as u32).max(MIN_CONFIRM_AHEAD);
        self.confirmed_to = self.confirmed_to.max(self.low);
        while self.confirmed_to < self.order.len().min(self.high.saturating_add(ahead)) {
            let (nodes, file) = (
                &catalog.nodes,
                self.order.items[self.confirmed_to as usize].file,
            );
            if file != FileId::NONE && !self.done.contains(self.confirmed_to) {
                let id = nodes.latest(file);
                if nodes.confirmed(id) < since && !confirming.ask(id) {
                    return;
                }
            }
            self.confirmed_to += 1;
        }
    }

    pub fn next(&mut self, nodes: &Nodes, confirming: &mut Confirming) -> Option<Request> {
        let wanted = |at| (!self.done.contains(at)).then(|| self.order.items[at as usize]);
        let (id, blocks) = self
            .sweep
            .next(self.order.len(), wanted, nodes, confirming)?;
        let want = Want {
            blocks,
            claim: Claim::Ahead,
            window_bytes: self.share.saturating_sub(self.held_bytes),
            request_bytes: (self.share / 4).clamp(BLOCK_BYTES, MAX_REQUEST_BYTES),
            promote: false,
        };
        Some(Request { id, want })
    }

    pub fn advance(&mut self, progress: Progress) {
        let at = self.sweep.item;
        let end_block = self.sweep.advance(progress);
        self.fetched_bytes[self.order.epoch_of(at)] += progress.fetched_bytes;
        self.served += progress.fetched_bytes * self.weight;
        if progress.held_bytes > 0 {
            self.held_bytes += progress.held_bytes;
            let hold = self.holds.entry(at).or_insert(Hold {
                bytes: 0,
                end_block,
            });
            (hold.bytes, hold.end_block) = (hold.bytes + progress.held_bytes, end_block);
            // Other workers wait for the files after a large one. Read-ahead fetches its rest.
            if self.sweep.item == at && hold.bytes >= self.share / 4 {
                self.sweep.skip();
            }
        }
    }

    /// Counts what read-ahead fetched of a file, if a reader of this plan is in it.
    pub fn count_read_ahead(&mut self, file: FileId, bytes: u64) {
        let mut current = self.readers.values().filter_map(|reader| reader.current);
        if let Some(at) = current.find(|&at| self.order.items[at as usize].file == file) {
            self.fetched_bytes[self.order.epoch_of(at)] += bytes;
        }
    }

    pub fn next_use(&self, spot: &Spot, nodes: &Nodes, now: Instant) -> NextUse {
        let ahead = self.order.positions(spot, self.low);
        let is_held = |at| {
            self.holds
                .get(at)
                .is_some_and(|hold| spot.blocks.start < hold.end_block)
        };
        if ahead.iter().any(is_held) {
            return NextUse::Soon;
        }
        if self.is_doubted(now) || (self.is_finished() && !self.pace.is_expected_back(now)) {
            return NextUse::Unknown;
        }
        let epoch = self.order.epoch(self.order.epoch_of(self.low));
        // Any block may turn out to be in the part that is still being looked up. And a rank gains
        // nothing by trading one random part of its dataset for another.
        let belongs = !ahead.is_empty()
            || !self.is_resolved()
            || (self.label.rotates && nodes.is_within(spot.file, self.order.root))
            || !self.order.positions(spot, epoch.start).is_empty();
        if belongs {
            NextUse::ThisEpoch
        } else {
            NextUse::Unknown
        }
    }

    pub fn stats(&self, nodes: &Nodes, cache_bytes: u64, now: Instant) -> PlanStats {
        let position = self.high.max(self.low);
        let epoch = self.order.epoch_of(position.saturating_sub(1));
        let entries = self.order.epoch(epoch);
        let sizes = self.order.sample(entries.clone()).filter_map(|item| {
            let Some(file) = Some(item.file).filter(|&file| file != FileId::NONE) else {
                return Some(0);
            };
            let size = nodes.attrs(nodes.latest(file))?.size;
            let bytes = bytes_of(item.blocks(size), size);
            Some(bytes.end.saturating_sub(bytes.start))
        });
        let (count, sum) = sizes.fold((0.0, 0.0), |(count, sum), size| {
            (count + 1.0, sum + size as f64)
        });
        let epoch_bytes = (sum / f64::max(count, 1.0) * entries.len() as f64) as u64;
        let state = match self.followed_since {
            _ if self.is_finished() => "finished",
            _ if self.is_doubted(now) => "not followed",
            Some(_) => "followed",
            None => "waiting",
        };
        PlanStats {
            name: self
                .label
                .name
                .clone()
                .unwrap_or_else(|| format!("#{}", self.id)),
            uid: self.label.uid,
            epoch: epoch as u64 + 1,
            epochs: self.order.epoch_ends.len() as u64,
            position: position.saturating_sub(entries.start).into(),
            length: entries.len() as u64,
            ahead: self.sweep.item.saturating_sub(position).into(),
            missing: self.label.missing,
            examples: self.label.examples.clone(),
            resolved: self.is_resolved(),
            match_share: self.match_share.into(),
            fetched_bytes: self.fetched_bytes[epoch],
            floor_bytes: epoch_bytes.saturating_sub(cache_bytes),
            state: state.into(),
        }
    }
}
