//! One plan: how far ahead of its readers it has fetched, and what it holds for them.

mod fetch;
mod follow;
mod lanes;
mod margins;
mod matching;
mod report;

use super::{
    Item,
    bits::Bits,
    order::Order,
    reads::{Pace, SILENCE, Spot},
    sweep::Confirming,
};
use crate::{
    cache::{NextUse, bytes_of, pages_of},
    catalog::{Catalog, FileId, Nodes},
    fetch::Part,
    stats::Counter,
};
use foldhash::HashMap;
use follow::{REACH, Reader};
use lanes::Lanes;
use margins::{Margin, Margins};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

const DOUBTED_BELOW: f32 = 0.15;
/// A plan that is neither new nor read for this long gives way to those that are.
const IDLE: Duration = Duration::from_secs(5);
const PAUSED: Duration = Duration::from_millis(100);
const MIN_CONFIRM_AHEAD: u32 = 256;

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

/// How much of the entry that a thread is reading its plan fetches, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    /// It is a whole file, or no entry.
    Unknown,
    /// It is a long range. Read-ahead may fetch it up to this offset.
    Until(u64),
    All,
}

/// What an entry keeps in staging RAM until it has been read.
#[derive(Default)]
struct Hold {
    /// Of the whole blocks before `end_block`, which eviction spares.
    bytes: u64,
    end_block: u32,
    parts: Vec<Arc<Part>>,
}

pub struct Plan {
    pub id: u64,
    pub label: Label,
    pub order: Order,
    pub pace: Pace,
    /// It has replaced a plan of which an epoch was read.
    pub has_predecessor: bool,
    pub lanes: Lanes,
    pub margins: Margins,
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
    /// The bytes of the blocks in `holds`, and of the parts that were made for it.
    held_bytes: u64,
    part_bytes: Arc<Counter>,
    /// The byte range and its neighbours that `next` has just asked for.
    requesting: Option<Item>,
    readers: HashMap<u32, Reader>,
    /// A client reports one position for all readers, as it can for a loader whose workers keep together.
    has_barrier: bool,
    /// How many of the readers were in step when the round began.
    followers: u32,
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
            has_predecessor: false,
            lanes: Lanes::default(),
            margins: Margins::default(),
            served: 0,
            weight: 1,
            share: 0,
            low: 0,
            high: 0,
            done: Bits::default(),
            holds: BTreeMap::new(),
            held_bytes: 0,
            part_bytes: Arc::default(),
            requesting: None,
            readers: HashMap::default(),
            has_barrier: false,
            followers: 0,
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
        let slack = (len / 100).min(64);
        self.high + slack >= len && self.lanes.all_are_near(len - slack)
    }

    pub fn has_ended_an_epoch(&self) -> bool {
        self.high >= self.order.epoch(0).end / 8 * 7
    }

    pub fn has_more_to_fetch(&self) -> bool {
        self.lanes.reached() < self.order.full_len()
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
        while self.staged_bytes() > self.share
            && must
            && let Some((at, hold)) = self.holds.pop_last()
        {
            self.held_bytes -= hold.bytes;
            self.lanes.repeat_from(at);
        }
    }

    pub fn holds_window(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn holds_parts(&self) -> bool {
        self.part_bytes.get() > 0
    }

    fn staged_bytes(&self) -> u64 {
        self.held_bytes + self.part_bytes.get()
    }

    fn lane_of(&self, at: u32) -> usize {
        self.lanes.lane_of(self.order.offset_in_epoch(at))
    }

    fn release(&mut self, at: u32) {
        self.held_bytes -= self.holds.remove(&at).map_or(0, |hold| hold.bytes);
    }

    /// Whether enough of the window is free again to be worth a round.
    pub fn can_go_on(&self) -> bool {
        self.lanes.is_stalled()
            && self.has_more_to_fetch()
            && self.staged_bytes() < self.share - self.share / 16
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

    pub fn next_use(&self, file: FileId, block: u32, nodes: &Nodes, now: Instant) -> NextUse {
        // A block is wanted by the ranges in whose margins it lies.
        let Margin { before, after } = self.margins.widest;
        let pages = pages_of(bytes_of(block..block + 1, u64::MAX));
        let pages = pages.start.saturating_sub(after)..pages.end.saturating_add(before);
        let spot = &Spot { file, pages };
        let is_held = |at| {
            self.holds
                .get(&at)
                .is_some_and(|hold| block < hold.end_block)
        };
        if self.order.whole_positions(file, self.low).any(is_held) {
            return NextUse::Soon;
        }
        if self.is_doubted(now) || (self.is_finished() && !self.pace.is_expected_back(now)) {
            return NextUse::Unknown;
        }
        let epoch = self.order.epoch(self.order.epoch_of(self.low));
        // Any block may turn out to be in the part that is still being looked up. And a rank gains
        // nothing by trading one random part of its dataset for another.
        let belongs = !self.is_resolved()
            || (self.label.rotates && nodes.is_within(spot.file, self.order.root))
            || self.order.covering(spot, epoch.start).next().is_some();
        if belongs {
            NextUse::ThisEpoch
        } else {
            NextUse::Unknown
        }
    }
}
