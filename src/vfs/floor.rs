//! Estimates the floor: the least that a cache of this size could have fetched for the reads so far.
//!
//! A page must be fetched when it is first read. In a shuffled order, a later read of it must be
//! fetched with the probability that it does not fit. Both follow from the set of pages that have
//! been read lately, of which a sample is kept, chosen by a hash.

use crate::{cache::PAGE_BYTES, catalog::FileId};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::{
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;

/// This many keep the error near 1%.
const MAX_SAMPLES: usize = 16_384;
/// A page that has not been read for this long is no longer part of the working set.
const LIFETIME: Duration = Duration::from_secs(6 * 3600);

pub struct Floor {
    cache_bytes: u64,
    /// A page is sampled if its hash has this many leading zeros.
    level: AtomicU32,
    samples: Mutex<Samples>,
}

struct Samples {
    /// By hash: the page's length, and when it was last read.
    pages: HashMap<u64, (u64, Instant)>,
    bytes: u64,
    pruned_at: Instant,
    floor_bytes: f64,
}

fn hash(file: FileId, page: u64) -> u64 {
    twox_hash::XxHash3_64::oneshot(&(u128::from(file.0) << 64 | u128::from(page)).to_le_bytes())
}

impl Floor {
    pub fn new(cache_bytes: u64) -> Self {
        let samples = Samples {
            pages: HashMap::default(),
            bytes: 0,
            pruned_at: Instant::now(),
            floor_bytes: 0.0,
        };
        Self {
            cache_bytes,
            level: AtomicU32::new(0),
            samples: Mutex::new(samples),
        }
    }

    pub fn note(&self, file: FileId, bytes: &Range<u64>) {
        for page in bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES) {
            let hash = hash(file, page);
            if hash.leading_zeros() >= self.level.load(Relaxed) {
                self.note_sample(hash, (bytes.end - page * PAGE_BYTES).min(PAGE_BYTES));
            }
        }
    }

    fn note_sample(&self, hash: u64, len: u64) {
        let (mut samples, now) = (self.samples.lock(), Instant::now());
        let is_full = samples.pages.len() >= MAX_SAMPLES;
        let level = self.level.fetch_add(is_full.into(), Relaxed) + u32::from(is_full);
        if is_full || now - samples.pruned_at > LIFETIME / 8 {
            let stays = |hash: u64, at| hash.leading_zeros() >= level && now - at < LIFETIME;
            samples.pages.retain(|&hash, &mut (_, at)| stays(hash, at));
            samples.bytes = samples.pages.values().map(|page| page.0).sum();
            samples.pruned_at = now;
        }
        if hash.leading_zeros() < level {
            return;
        }
        let scale = f64::from(level).exp2();
        let earlier = samples.pages.insert(hash, (len, now));
        samples.bytes = samples.bytes + len - earlier.map_or(0, |page| page.0);
        let fits = self.cache_bytes as f64 / (samples.bytes as f64 * scale);
        let missed = earlier.map_or(1.0, |_| 1.0 - fits.min(1.0));
        samples.floor_bytes += len as f64 * scale * missed;
    }

    pub fn bytes(&self) -> u64 {
        self.samples.lock().floor_bytes as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_is_one_copy_and_then_what_does_not_fit_in_each_epoch() {
        for (files, size, cached) in [(100, 600, 2.0), (5000, 114_660, 0.5), (5000, 114_660, 0.1)] {
            let total = f64::from(files) * size as f64;
            let floor = Floor::new((total * cached) as u64);
            for file in (0..3).flat_map(|_| 0..files) {
                floor.note(FileId(file), &(0..size));
            }
            let expected = total * (1.0 + 2.0 * f64::max(0.0, 1.0 - cached));
            assert!(
                (floor.bytes() as f64 / expected - 1.0).abs() < 0.03,
                "{}",
                floor.bytes()
            );
        }
    }
}
