//! When a file's times can be trusted to stand for its content.
//!
//! A write sets the times as it begins, and two writes within one tick of the filesystem's clock
//! get the same times. So content is read for the cache only once its ctime is old enough that
//! the write has ended and the next one will get another time.

use crate::source::Attrs;
use parking_lot::Mutex;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

const NANOS: i64 = 1_000_000_000;
/// One tick of the filesystem's clock, and some disagreement between that clock and ours.
const FINE_TICK: Duration = Duration::from_millis(500);
/// The same where times count whole seconds, as Lustre's do.
const COARSE_TICK: Duration = Duration::from_secs(3);
/// The slowest that one `write` is assumed to go, in bytes a second, and the most that it takes.
const WRITE_RATE: f64 = 400e6;
const MAX_WRITE_BYTES: u64 = 2 << 30;

/// How long after its ctime a file may still change without showing it.
fn unsettled_for(attrs: &Attrs) -> Duration {
    let tick = match attrs.ctime_ns % NANOS {
        0 => COARSE_TICK,
        _ => FINE_TICK,
    };
    tick + Duration::from_secs_f64(attrs.size.min(MAX_WRITE_BYTES) as f64 / WRITE_RATE)
}

/// The source's time, as far as it can be told from ours and from the times of its files.
#[derive(Default)]
pub struct Clock {
    /// The latest ctime that was ahead of our clock, and when it was first seen.
    ahead: Mutex<Option<(i64, Instant)>>,
}

impl Clock {
    /// How much longer the file had to stay unchanged to be settled, as of `ago` before now.
    pub fn settles_in(&self, attrs: &Attrs, ago: Duration) -> Duration {
        unsettled_for(attrs).saturating_sub(self.age(attrs.ctime_ns).saturating_sub(ago))
    }

    fn age(&self, ctime_ns: i64) -> Duration {
        let since = |now_ns: i64| u64::try_from(now_ns.saturating_sub(ctime_ns)).ok();
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        if let Some(nanos) = since(now.map_or(0, |now| now.as_nanos() as i64)) {
            return Duration::from_nanos(nanos);
        }
        // The source's clock is ahead of ours, and has at least reached every ctime that we saw.
        let mut ahead = self.ahead.lock();
        match ahead.and_then(|(latest, seen)| Some((since(latest)?, seen))) {
            Some((nanos, seen)) => Duration::from_nanos(nanos) + seen.elapsed(),
            None => {
                *ahead = Some((ctime_ns, Instant::now()));
                Duration::ZERO
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(seconds_ago: i64, nanos: i64, size: u64) -> Attrs {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        Attrs {
            ctime_ns: (now.as_secs() as i64 - seconds_ago) * NANOS + nanos,
            size,
            ..Attrs::default()
        }
    }

    #[test]
    fn whole_seconds_and_large_files_take_longer_to_settle() {
        let is_settled = |attrs| {
            Clock::default()
                .settles_in(&attrs, Duration::ZERO)
                .is_zero()
        };
        assert!(is_settled(changed(1, 1, 1000)) && !is_settled(changed(0, 0, 1000)));
        assert!(!is_settled(changed(2, 1, 1 << 40)) && is_settled(changed(9, 0, 1 << 40)));
    }

    #[test]
    fn a_source_whose_clock_is_ahead_makes_only_its_newest_files_wait() {
        let clock = Clock::default();
        let wait = |seconds_ago| clock.settles_in(&changed(seconds_ago, 1, 0), Duration::ZERO);
        assert_eq!(wait(-3600), FINE_TICK);
        assert_eq!((wait(-3000), wait(60)), (Duration::ZERO, Duration::ZERO));
    }
}
