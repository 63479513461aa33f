//! How long to wait before starting a serving process again.

use std::time::Duration;

/// A process that served for this long was not in a crash loop.
const HEALTHY: Duration = Duration::from_secs(10);
const FREE_RESTARTS: u32 = 3;
const FIRST: Duration = Duration::from_millis(25);
const LONGEST: Duration = Duration::from_secs(5);
/// Being killed is no fault of the process, so waiting longer would only hold up its readers.
const LONGEST_WHEN_KILLED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Backoff {
    /// Short lives in a row.
    pub crashes: u32,
    /// Those of them that ended by a fault of their own.
    faults: u32,
    /// How long has been spent waiting after those.
    pub failing: Duration,
}

impl Backoff {
    pub fn after(&mut self, lived: Duration, killed: bool) -> Duration {
        if lived >= HEALTHY {
            *self = Self::default();
        }
        self.crashes = self.crashes.saturating_add(1);
        if killed {
            return doubling(self.crashes).min(LONGEST_WHEN_KILLED);
        }
        self.faults = self.faults.saturating_add(1);
        let delay = doubling(self.faults).min(LONGEST);
        self.failing += delay;
        delay
    }
}

fn doubling(count: u32) -> Duration {
    let doublings = count.checked_sub(FREE_RESTARTS + 1);
    doublings.map_or(Duration::ZERO, |doublings| FIRST * (1 << doublings.min(16)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(backoff: &mut Backoff, killed: bool) -> Vec<Duration> {
        (0..100)
            .map(|_| backoff.after(Duration::ZERO, killed))
            .collect()
    }

    #[test]
    fn a_crash_loop_slows_down_until_a_process_stays_up() {
        let mut backoff = Backoff::default();
        let delays = delays(&mut backoff, false);
        assert!(delays.is_sorted());
        assert_eq!((delays[0], delays[99]), (Duration::ZERO, LONGEST));
        assert_eq!(backoff.after(HEALTHY, false), Duration::ZERO);
    }

    #[test]
    fn being_killed_again_and_again_stays_a_short_pause() {
        let mut backoff = Backoff::default();
        assert_eq!(delays(&mut backoff, true)[99], LONGEST_WHEN_KILLED);
        assert_eq!(backoff.failing, Duration::ZERO);
    }
}
