//! Evens out the shares of the cache that passes over files have.
//!
//! A pass swaps only within its own share. If two could take each other's read blocks, each would
//! start its epochs with the least, and fetch far more than the floor. But a pass with no share
//! waits for every file, so one that misses much more than the others takes some of theirs.

use std::time::Duration;
use tokio::time::Instant;

/// Passes whose miss ratios are closer than this keep their shares.
const MISS_RATIO_GAP: f64 = 0.15;

/// What a pass read and fetched in one epoch.
#[derive(Clone, Copy, Default)]
struct Tally {
    read_bytes: u64,
    fetched_bytes: u64,
    duration: Duration,
}

impl Tally {
    fn miss_ratio(&self) -> f64 {
        (self.fetched_bytes as f64 / self.read_bytes.max(1) as f64).min(1.0)
    }
}

/// How much one pass may take in this epoch, and the ids of the passes that it may take from.
#[derive(Default)]
pub struct Grant {
    bytes: u64,
    donors: Vec<u64>,
}

pub struct Share {
    epoch_start: Instant,
    current: Tally,
    /// None until an epoch has ended that did not start cold.
    last: Option<Tally>,
    grant: Grant,
}

impl Share {
    pub fn new(now: Instant) -> Self {
        Self {
            epoch_start: now,
            current: Tally::default(),
            last: None,
            grant: Grant::default(),
        }
    }

    pub fn count_read(&mut self, read_bytes: u64, fetched_bytes: u64) {
        self.current.read_bytes += read_bytes;
        self.current.fetched_bytes += fetched_bytes;
    }

    /// What is fetched into a granted share will be cached in the next epoch, so it is no miss.
    pub fn count_guess(&mut self, bytes: u64) {
        let granted = bytes.min(self.grant.bytes);
        self.grant.bytes -= granted;
        self.current.fetched_bytes += bytes - granted;
    }

    pub fn end_epoch(&mut self, was_first: bool, now: Instant) {
        self.current.duration = now - self.epoch_start;
        let last = (!was_first).then_some(self.current);
        *self = Self {
            last,
            ..Self::new(now)
        };
    }

    /// What would give this pass the same miss ratio as those of `others` that miss much less.
    /// A pass with shorter epochs saves more traffic with each byte, and gives nothing up.
    pub fn due<'a>(&self, others: impl Iterator<Item = (u64, &'a Self)>) -> Grant {
        let Some(own) = self.last else {
            return Grant::default();
        };
        let (mut all, mut donors) = (own, Vec::new());
        for (id, other) in others.filter_map(|(id, other)| Some((id, other.last?))) {
            if other.miss_ratio() + MISS_RATIO_GAP < own.miss_ratio()
                && other.duration * 3 >= own.duration * 2
            {
                all.read_bytes += other.read_bytes;
                all.fetched_bytes += other.fetched_bytes;
                donors.push(id);
            }
        }
        let bytes = ((own.miss_ratio() - all.miss_ratio()) * own.read_bytes as f64) as u64;
        Grant { bytes, donors }
    }

    pub fn accept(&mut self, grant: Grant) {
        self.grant = grant;
    }

    pub fn takes_from(&self, pass: u64) -> bool {
        self.grant.bytes > 0 && self.grant.donors.contains(&pass)
    }
}
