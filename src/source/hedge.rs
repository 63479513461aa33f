//! When a read is slow enough to be worth sending twice.
//!
//! A full link slows every request, and a second copy would only add to it. So a read must be far
//! slower than the slowest recent answer, and at most one read in 32 is ever repeated.

use std::time::Duration;

const SOONEST: Duration = Duration::from_millis(500);
const READS_PER_HEDGE: u32 = 32;
const MOST_SAVED: u32 = 16 * READS_PER_HEDGE;

#[derive(Default)]
pub struct Hedger {
    /// The slowest recent first byte: it rises at once and falls slowly.
    slowest: Duration,
    credit: u32,
}

impl Hedger {
    pub fn answered(&mut self, took: Duration) {
        self.slowest = took.max(self.slowest - self.slowest / 32);
        self.credit = MOST_SAVED.min(self.credit + 1);
    }

    /// Whether to repeat a read that has waited this long. A yes is charged to the budget.
    pub fn permits(&mut self, waited: Duration) -> bool {
        let permitted = waited >= SOONEST.max(self.slowest * 3) && self.credit >= READS_PER_HEDGE;
        if permitted {
            self.credit -= READS_PER_HEDGE;
        }
        permitted
    }
}
