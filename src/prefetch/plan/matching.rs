//! Which of a plan's entries a read may be for.

use super::{Plan, follow::OWN_STEP, margins::MAX_MARGIN};
use crate::prefetch::{order::FEW, reads::Spot};

impl Plan {
    /// The first few entries from `low` on that a thread's read may be for, and then one that the
    /// readers have passed in this epoch.
    pub(super) fn candidates(&self, thread: u32, spot: &Spot) -> Vec<u32> {
        let epoch_start = self.order.epoch(self.order.epoch_of(self.low)).start;
        let behind = self.order.whole_positions(spot.file, epoch_start).next();
        let mut all: Vec<_> = (self.candidate_ranges(thread, spot, epoch_start).into_iter())
            .chain(behind.filter(|&at| at < self.low))
            .chain(self.order.whole_positions(spot.file, self.low))
            .collect();
        all.sort_unstable();
        let (behind, ahead) = all.split_at(all.partition_point(|&at| at < self.low));
        ahead
            .iter()
            .take(FEW)
            .chain(behind.first())
            .copied()
            .collect()
    }

    /// A read overlaps the neighbours of its own byte range too. So it is for one of its thread's
    /// next few ranges, or else for one that starts in it, and best for one whose margin does.
    fn candidate_ranges(&self, thread: u32, spot: &Spot, from: u32) -> Vec<u32> {
        let item = |at: u32| self.order.items[at as usize];
        let reader = self.readers.get(&thread);
        let own = reader
            .into_iter()
            .flat_map(|reader| [reader.position, reader.current]);
        let mut next = own
            .flatten()
            .flat_map(|last| (last + 1..self.order.len()).take(OWN_STEP));
        if let Some(at) = next.find(|&at| !item(at).is_whole() && item(at).covers(spot)) {
            return vec![at];
        }
        // The first page may be cached, as the end of the range before.
        let starts = spot.pages.start.saturating_sub(1)..spot.pages.end;
        let ranges = self.order.range_positions(spot, from);
        let mut ranges: Vec<_> = ranges
            .filter(|&at| starts.contains(&item(at).first))
            .collect();
        let fits = |&at: &u32| {
            self.margins
                .around(item(at))
                .first
                .abs_diff(spot.pages.start)
                <= 1
        };
        if self.margins.are_known() && ranges.iter().any(fits) {
            ranges.retain(fits);
        }
        ranges
    }

    /// Whether a read by the thread that is at the entry `current` is still for that entry. The
    /// kernel reads past a byte range, into others that the thread is not about to read.
    pub(super) fn is_for(&self, current: u32, spot: &Spot) -> bool {
        let item = self.order.items[current as usize];
        if item.is_whole() {
            return item.covers(spot);
        }
        let next = self.order.items[current as usize + 1..]
            .iter()
            .take(OWN_STEP);
        let is_next = || next.clone().any(|next| next.covers(spot));
        let expected = self.margins.around(item);
        (item.file == spot.file && spot.pages.is_empty())
            || (expected.covers(spot) && spot.pages.end <= expected.end)
            || (MAX_MARGIN.around(item).covers(spot) && !is_next())
    }
}
