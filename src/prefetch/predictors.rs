//! All predictors as one: they see every read, name the next blocks to fetch, and give each
//! cached block its next use. No I/O happens here.
//!
//! Streams go first, since their readers are already in the file. Then come plans, warm-ups and guesses.

use super::{
    bits::Bits,
    passes::Passes,
    plan::Coverage,
    plans::Plans,
    reads::{History, Read, SILENCE},
    stream::{self, Streams},
    sweep::{Confirming, Item, Request, Sweep},
};
use crate::{
    cache::{Claim, NextUse, Oracle, policy::Window},
    catalog::{Catalog, FileId},
    fetch::{Depth, Fetcher, Part, Progress, Want},
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

const SLOW_ADAPTATION: Duration = Duration::from_millis(400);
const WARM_REQUEST_BYTES: u64 = 4 << 20;

/// Files that are to be brought to disk and kept there for now.
pub struct WarmUp {
    pub files: Arc<[FileId]>,
    pub members: Bits,
    pub sweep: Sweep,
}

/// Who made a request.
pub enum Turn {
    Stream(stream::Turn),
    Plan(usize),
    WarmUp(usize),
    Pass,
}

pub enum Step {
    Fetch(Turn, Request),
    /// Nothing to fetch yet, but more to look at.
    Again,
    Done,
}

#[derive(Default)]
pub struct Counts {
    /// Reads that a plan claimed, and those of them that waited for the source.
    pub planned_reads: u64,
    pub planned_misses: u64,
}

pub struct Predictors {
    catalog: Arc<Catalog>,
    pub plans: Plans,
    pub passes: Passes,
    pub warm_ups: Vec<WarmUp>,
    streams: Streams,
    history: History,
    pub confirming: Confirming,
    pub cache_bytes: u64,
    /// The memory that recordings took at the last tick.
    pub recorded_bytes: u64,
    /// What plans need.
    window: Window,
    window_adapted_at: Instant,
    /// What plans and streams have in this round.
    window_bytes: u64,
    planned_read_waited: bool,
    wasted_bytes: u64,
    pub counts: Counts,
    now: Instant,
    pub last_read: Instant,
    last_tick: Instant,
}

impl Predictors {
    pub fn new(catalog: Arc<Catalog>, ram_bytes: u64, disk_bytes: u64) -> Self {
        let (now, window) = (Instant::now(), Window::new(ram_bytes, disk_bytes));
        Self {
            catalog,
            plans: Plans::default(),
            passes: Passes::default(),
            warm_ups: Vec::new(),
            streams: Streams::default(),
            history: History::default(),
            confirming: Confirming::default(),
            cache_bytes: ram_bytes + disk_bytes,
            recorded_bytes: 0,
            window,
            window_adapted_at: now,
            window_bytes: window.least,
            planned_read_waited: false,
            wasted_bytes: 0,
            counts: Counts::default(),
            now,
            last_read: now,
            last_tick: now,
        }
    }

    /// Returns whether a round of prefetch is due before the next tick.
    pub fn observe(&mut self, read: &Read, now: Instant) -> bool {
        let was_silent = now - std::mem::replace(&mut self.last_read, now) >= SILENCE;
        self.now = now;
        let starts_file = self
            .history
            .last_of(read.thread)
            .is_none_or(|last| last.file != read.file);
        let (mut due, mut coverage) = (was_silent, Coverage::Unknown);
        let mut record_end = None;
        if self.plans.observe(read, &self.history, now) {
            let coverages = self.plans.all.iter().map(|plan| plan.coverage(read));
            coverage = coverages.max().unwrap_or(coverage);
            self.passes.excuse(read, &self.catalog.nodes);
            self.planned_read_waited |= read.waits_for_source;
            self.counts.planned_reads += u64::from(!read.bytes.is_empty());
            self.counts.planned_misses += u64::from(read.waits_for_source);
        } else {
            let cache = (self.cache_bytes, self.wasted_bytes);
            let observed = self
                .passes
                .observe(read, starts_file, &self.catalog.nodes, cache, now);
            due |= observed.is_due;
            record_end = observed.record_end;
        }
        due |= match (coverage, record_end) {
            (Coverage::Unknown, None) => self.streams.observe(read, None, now),
            (Coverage::Unknown, Some(end)) => self.streams.observe_record(read, end, now),
            (Coverage::Until(end), _) => self.streams.observe(read, Some(end), now),
            (Coverage::All, _) => false,
        };
        self.history.record(read, now);
        due || self.plans.all.iter().any(|plan| plan.can_go_on())
    }

    /// Drops what has lapsed and takes measurements, if `interval` has passed. Says whether it has.
    pub fn tick(&mut self, interval: Duration, fetcher: &Fetcher, now: Instant) -> bool {
        let elapsed = now - self.last_tick;
        if elapsed < interval {
            return false;
        }
        (self.last_tick, self.wasted_bytes) = (now, fetcher.cache.wasted_bytes());
        // RAM that staging gives back is filled with whole blocks, of which a range needs only a part.
        let is_costly = self.plans.all.iter().any(|plan| plan.holds_parts());
        if !is_costly || now - self.window_adapted_at >= SLOW_ADAPTATION {
            let waited = std::mem::take(&mut self.planned_read_waited);
            self.window.adapt(waited, fetcher.link_is_full());
            self.window_adapted_at = now;
        }
        self.history.forget_silent(now);
        self.plans.drop_lapsed(now);
        self.passes.tick(self.wasted_bytes, now);
        self.streams.drop_lapsed(now);
        for plan in &mut self.plans.all {
            plan.measure_speed(elapsed);
        }
        true
    }

    pub fn start_round(&mut self, now: Instant) {
        self.now = now;
        let stream_bytes = self.streams.find_active(now);
        let streaming = stream_bytes > 0;
        let planning = self
            .plans
            .all
            .iter()
            .any(|plan| !plan.is_doubted(now) && !plan.is_finished());
        let planned_bytes = if streaming {
            self.window.most
        } else {
            self.window.bytes
        };
        self.window_bytes = match planning {
            true => planned_bytes,
            false => self.window.without_plans(stream_bytes),
        };
        // The rest is for readers' own misses and for blocks on their way to disk.
        let shared = match streaming || planning {
            true => planned_bytes,
            false => self.window_bytes,
        } * 7
            / 8
            / if streaming && planning { 2 } else { 1 };
        self.streams.share_out(if streaming {
            shared
        } else {
            self.window.most / 2
        });
        self.plans.start_round(shared, now);
        for plan in self.plans.all.iter_mut().filter(|plan| plan.is_active(now)) {
            plan.confirm_ahead(&self.catalog, &mut self.confirming);
        }
        for warm_up in &mut self.warm_ups {
            warm_up.sweep.stalled = false;
        }
        self.passes.start_round(now);
    }

    pub fn next(&mut self, has_room: impl Fn(Depth) -> bool) -> Step {
        let (nodes, confirming) = (&self.catalog.nodes, &mut self.confirming);
        let step = |turn, request: Option<_>| request.map_or(Step::Again, |r| Step::Fetch(turn, r));
        if !has_room(Depth::Deep) {
            return Step::Done;
        }
        if let Some((turn, request)) = self.streams.next() {
            return Step::Fetch(Turn::Stream(turn), request);
        }
        if let Some(index) = self.plans.turn(self.now) {
            return step(
                Turn::Plan(index),
                self.plans.all[index].next(nodes, confirming),
            );
        }
        if self.now - self.last_read < SILENCE && !has_room(Depth::Shallow) {
            return Step::Done;
        }
        if let Some(index) = self
            .warm_ups
            .iter()
            .position(|warm_up| !warm_up.sweep.stalled)
        {
            let WarmUp { files, sweep, .. } = &mut self.warm_ups[index];
            let wanted = |at: u32| Some(Item::whole(files[at as usize]));
            let next = sweep.next(files.len() as u32, wanted, nodes, confirming);
            let request = next.map(|(id, blocks)| {
                let want = Want::lasting(
                    blocks,
                    Claim::Warm,
                    WARM_REQUEST_BYTES.min(self.window.most / 8),
                );
                Request { id, want }
            });
            return step(Turn::WarmUp(index), request);
        }
        match self.passes.is_ready() {
            true => step(Turn::Pass, self.passes.next(nodes, confirming)),
            false => Step::Done,
        }
    }

    pub fn advance(&mut self, turn: Turn, progress: Progress, parts: Vec<Arc<Part>>) {
        match turn {
            Turn::Stream(turn) => {
                self.streams.advance(&turn, progress);
                let file = self.catalog.nodes.origin(turn.id);
                for plan in self
                    .plans
                    .all
                    .iter_mut()
                    .filter(|_| progress.fetched_bytes > 0)
                {
                    plan.count_read_ahead(file, progress.fetched_bytes);
                }
            }
            Turn::Plan(index) => self.plans.all[index].advance(progress, parts),
            Turn::WarmUp(index) => drop(self.warm_ups[index].sweep.advance(progress)),
            Turn::Pass => self.passes.advance(progress),
        }
    }

    /// Whether reads will make room or credit for more guesses.
    pub fn is_guessing(&self) -> bool {
        self.passes.is_guessing(self.now)
    }

    /// Whether anything could change without a read or a request.
    pub fn is_busy(&self) -> bool {
        self.now - self.last_read < SILENCE * 2
            || !self.warm_ups.is_empty()
            || self.plans.all.iter().any(|plan| plan.is_active(self.now))
    }

    pub fn bytes(&self) -> u64 {
        self.recorded_bytes + self.plans.bytes() + self.passes.bytes()
    }
}

impl Oracle for Predictors {
    fn next_use(&self, id: FileId, block: u32) -> NextUse {
        let (nodes, now) = (&self.catalog.nodes, self.now);
        if id == FileId::NONE {
            return NextUse::Unknown;
        }
        if self.streams.will_read(id, block, now) {
            return NextUse::Soon;
        }
        if nodes.is_gone(id) {
            // Whoever still has it open can get it nowhere else.
            return if nodes.is_held(id) {
                NextUse::Unknown
            } else {
                NextUse::Never
            };
        }
        let file = nodes.origin(id);
        let plans = self
            .plans
            .all
            .iter()
            .map(|plan| plan.next_use(file, block, nodes, now));
        let passes = [self.passes.next_use(file, block, nodes, now)];
        let is_kept = self
            .warm_ups
            .iter()
            .any(|warm_up| warm_up.members.contains(file.0));
        let all = plans.chain(passes).chain(is_kept.then_some(NextUse::Kept));
        all.max().unwrap_or(NextUse::Unknown)
    }

    fn window_bytes(&self) -> u64 {
        self.window_bytes
    }
}
