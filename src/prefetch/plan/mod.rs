//! One plan: how far ahead of its readers it has fetched, and what it holds for them.

mod follow;

use super::{
    bits::Bits,
    order::Order,
    reads::{Pace, Read, SILENCE, Spot},
    sweep::{Confirming, Request, Sweep},
};
use crate::{
    cache::{BLOCK_BYTES, Claim, NextUse, bytes_of, pages_of},
    catalog::{Catalog, FileId, Nodes},
    fetch::{Progress, Want},
    stats::{PlanStats, Traffic},
};
use foldhash::HashMap;
use follow::{REACH, Reader};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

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

impl Label {
    pub fn is(&self, uid: u32, name: &str) -> bool {
        self.uid == uid && self.name.as_deref() == Some(name)
    }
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
    /// For each epoch.
    fetched_bytes: Vec<u64>,
    reads: u64,
    waited_reads: u64,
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
            reads: 0,
            waited_reads: 0,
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

    /// Counts a read that it has claimed.
    pub fn count(&mut self, read: &Read) {
        self.reads += u64::from(!read.bytes.is_empty());
        self.waited_reads += u64::from(read.waits_for_source);
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            reads: self.reads,
            waited_reads: self.waited_reads,
            fetched_bytes: self.fetched_bytes.iter().sum(),
        }
    }

    pub fn next_use(&self, file: FileId, block: u32, nodes: &Nodes, now: Instant) -> NextUse {
        let pages = pages_of(bytes_of(block..block + 1, u64::MAX));
        let spot = &Spot { file, pages };
        let ahead = self.order.positions(spot, self.low);
        let is_held = |at| {
            self.holds
                .get(at)
                .is_some_and(|hold| block < hold.end_block)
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
            // Before any read, the estimate is only a guess.
            match_share: if self.high == 0 {
                0.0
            } else {
                self.match_share.into()
            },
            fetched_bytes: self.fetched_bytes[epoch],
            floor_bytes: epoch_bytes.saturating_sub(cache_bytes),
            state: state.into(),
        }
    }
}
