//! A plan's cursors: one for the whole order, or one for each reader once they have drifted apart.
//!
//! Loaders deal batches to their workers in turn. With no barrier between them, one worker can be
//! further ahead of another than staging RAM reaches. The batch size and the number of workers show
//! in the positions that each thread reads, and tell whose batch any later position is in.

use crate::prefetch::{Item, sweep::Sweep};

/// A stride gains a vote with each new batch that bears it out, and loses several with any read
/// that does not.
const VOTES_NEEDED: u32 = 8;
const VOTES_LOST: u32 = 8;
const MAX_VOTES: u32 = 32;
const MAX_LANES: u32 = 256;

/// Batch `k` of an epoch, of `batch` entries, goes to reader `k % readers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    batch: u32,
    readers: u32,
}

impl Stride {
    const UNKNOWN: Self = Self {
        batch: 1,
        readers: 1,
    };

    /// The lane of the entry at `offset` in its epoch.
    pub fn lane_of(self, offset: u32) -> usize {
        (offset / self.batch % self.readers) as usize
    }

    fn period(self) -> u32 {
        self.batch * self.readers
    }

    /// How many entries of one lane there are between two of its positions this far apart.
    fn entries_in(self, distance: u32) -> u32 {
        let (rounds, rest) = (distance / self.period(), distance % self.period());
        let others = if rest < self.batch {
            0
        } else {
            self.period() - self.batch
        };
        rounds * self.batch + rest.saturating_sub(others)
    }
}

#[derive(Default)]
struct Lane {
    sweep: Sweep,
    /// The position after the last that was read in it.
    front: u32,
    /// The pages that its last request for neighbouring byte ranges got.
    requested: Item,
}

pub struct Lanes {
    all: Vec<Lane>,
    stride: Stride,
    /// The stride that reads have lately shown, and its votes.
    likely: (Stride, u32),
    /// The lane that `pick` gave last.
    turn: usize,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            all: vec![Lane::default()],
            stride: Stride::UNKNOWN,
            likely: (Stride::UNKNOWN, 0),
            turn: 0,
        }
    }
}

impl Lanes {
    /// Notes that one of `readers` threads went from one offset in an epoch to a later one.
    pub fn see_step(&mut self, from: u32, to: u32, readers: u32) {
        let (likely, votes) = &mut self.likely;
        if *votes == 0 {
            // At the end of a batch, a thread passes over one of each other thread.
            let (skipped, others) = (to - from - 1, readers.saturating_sub(1));
            if skipped == 0 || !(1..MAX_LANES).contains(&others) || skipped % others != 0 {
                return;
            }
            *likely = Stride {
                batch: skipped / others,
                readers,
            };
        }
        if likely.lane_of(from) != likely.lane_of(to) {
            *votes = votes.saturating_sub(VOTES_LOST);
        } else if from / likely.batch != to / likely.batch {
            *votes = MAX_VOTES.min(*votes + 1);
        }
    }

    pub fn forget_stride(&mut self) {
        self.likely.1 = 0;
    }

    /// Notes that the entry at `position`, and at `offset` in its epoch, has been read.
    pub fn see_read(&mut self, position: u32, offset: u32) {
        self.all[self.stride.lane_of(offset)].front = position + 1;
    }

    /// Gives each reader a lane if the fastest has left the one cursor far behind, and goes
    /// back to one if the stride no longer holds.
    /// `readers` has the position of each, and its offset in its epoch.
    pub fn rearrange(&mut self, low: u32, readers: impl Iterator<Item = (u32, u32)> + Clone) {
        let (likely, votes) = self.likely;
        if votes == 0 && self.are_split() {
            return self.join_at(low);
        }
        let is_past = |(at, _): (u32, u32)| {
            at > self.reached() && at.saturating_sub(low) > 2 * likely.period()
        };
        if likely == self.stride || votes < VOTES_NEEDED || !readers.clone().any(is_past) {
            return;
        }
        self.stride = likely;
        self.all.resize_with(likely.readers as usize, Lane::default);
        self.restart_at(low);
        for (position, offset) in readers {
            self.see_read(position, offset);
        }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn are_split(&self) -> bool {
        self.all.len() > 1
    }

    pub fn lane_of(&self, offset: u32) -> usize {
        self.stride.lane_of(offset)
    }

    pub fn front_of(&self, lane: usize) -> u32 {
        self.all[lane].front
    }

    /// Whether every lane's reader has reached its last batch before `position`.
    pub fn all_are_near(&self, position: u32) -> bool {
        let is_near = |lane: &Lane| lane.front + self.stride.period() >= position;
        !self.are_split() || self.all.iter().all(is_near)
    }

    /// Everything before this position has been asked for.
    pub fn reached(&self) -> u32 {
        self.all
            .iter()
            .map(|lane| lane.sweep.item)
            .min()
            .unwrap_or(0)
    }

    /// Goes back to one cursor.
    pub fn join_at(&mut self, position: u32) {
        *self = Self {
            likely: self.likely,
            ..Self::default()
        };
        self.restart_at(position);
    }

    fn restart_at(&mut self, position: u32) {
        for lane in &mut self.all {
            (lane.sweep, lane.front) = (Sweep::at(position), position);
        }
    }

    /// Has the entries from `position` on gone over again.
    pub fn repeat_from(&mut self, position: u32) {
        for lane in self
            .all
            .iter_mut()
            .filter(|lane| lane.sweep.item >= position)
        {
            lane.sweep = Sweep::at(position);
        }
    }

    pub fn skip_to(&mut self, position: u32) {
        for lane in &mut self.all {
            lane.front = lane.front.max(position);
            if lane.sweep.item < position {
                lane.sweep = Sweep::at(position);
            }
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.all.iter().all(|lane| lane.sweep.stalled)
    }

    pub fn set_stalled(&mut self, stalled: bool) {
        self.all
            .iter_mut()
            .for_each(|lane| lane.sweep.stalled = stalled);
    }

    /// Gives the turn to the lane that has the least fetched ahead of its reader.
    pub fn pick(&mut self) -> (usize, Stride) {
        let key = |lane: &Lane| {
            (
                lane.sweep.stalled,
                self.stride
                    .entries_in(lane.sweep.item.saturating_sub(lane.front)),
            )
        };
        self.turn = (0..self.all.len())
            .min_by_key(|&index| key(&self.all[index]))
            .unwrap_or(0);
        (self.turn, self.stride)
    }

    pub fn requested(&mut self) -> &mut Item {
        &mut self.all[self.turn].requested
    }

    /// The cursor of the lane whose turn it is.
    pub fn sweep(&mut self) -> &mut Sweep {
        &mut self.all[self.turn].sweep
    }
}
