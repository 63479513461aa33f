//! The one link that all bodies share. They take turns, a slice each, and a slice is delivered
//! only when its turn has ended. Time in which no body was waiting is never given out later.

use serde::Deserialize;
use std::time::{Duration, Instant};

/// How far a body may catch up after this process, or its reader, was late.
const CATCH_UP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Link {
    /// The time before any request is answered.
    pub latency_ms: f64,
    /// Zero for no limit.
    pub bytes_per_second: u64,
}

impl Link {
    pub fn new(latency_ms: f64, bytes_per_second: u64) -> Self {
        Self {
            latency_ms,
            bytes_per_second,
        }
    }

    pub(super) fn latency(&self) -> Duration {
        Duration::try_from_secs_f64(self.latency_ms / 1e3).unwrap_or_default()
    }

    /// The most that a body sends in one turn: a few milliseconds' worth.
    pub(super) fn slice_bytes(&self) -> u64 {
        match self.bytes_per_second {
            0 => 1 << 20,
            rate => (rate / 400).clamp(4 << 10, 256 << 10),
        }
    }
}

pub(super) struct Schedule {
    pub link: Link,
    free_at: Instant,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            link: Link::default(),
            free_at: Instant::now(),
        }
    }

    /// Books a turn for `bytes` that have been waiting since `ready`, and says when it ends.
    pub fn book(&mut self, bytes: u64, ready: Instant, now: Instant) -> Instant {
        let rate = self.link.bytes_per_second;
        if rate == 0 {
            return now;
        }
        let start = self
            .free_at
            .max(ready)
            .max(now.checked_sub(CATCH_UP).unwrap_or(now));
        self.free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        self.free_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_share_the_rate_and_idle_time_is_not_banked() {
        let mut schedule = Schedule::new();
        schedule.link = Link::new(0.0, 1000);
        let later = Instant::now() + Duration::from_secs(60);
        assert_eq!(
            schedule.book(1000, later, later),
            later + Duration::from_secs(1)
        );
        assert_eq!(
            schedule.book(2000, later, later),
            later + Duration::from_secs(3)
        );
        let resumed = later + Duration::from_secs(60);
        assert_eq!(
            schedule.book(1000, later, resumed),
            resumed - CATCH_UP + Duration::from_secs(1)
        );
    }
}
