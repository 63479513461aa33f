//! How much cache keeps the accelerators busy.
//!
//! With a share `c` of the dataset cached and the order known, an epoch fetches `1 - c` of it, so a
//! link of `L` feeds a demand of `L / (1 - c)`.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The share of the link that a planned epoch is held to, whatever the size of the cache.
const LINK_USE: f64 = 0.9;

#[derive(Debug, Serialize, Deserialize)]
pub struct Sizing {
    pub dataset_bytes: u64,
    pub demand_bytes_per_second: u64,
    pub link_bytes_per_second: u64,
    /// `--ram-size` and `--cache-size` together, for a job that gives its order.
    pub cache_bytes: u64,
    /// What an LRU cache would need, if latency were no obstacle to it.
    pub lru_cache_bytes: u64,
}

impl Sizing {
    pub fn new(dataset_bytes: u64, demand: f64, link_bytes_per_second: u64) -> Self {
        let hits = (1.0 - LINK_USE * link_bytes_per_second as f64 / demand).max(0.0);
        let bytes = |share: f64| (share * dataset_bytes as f64) as u64;
        Self {
            dataset_bytes,
            demand_bytes_per_second: demand as u64,
            link_bytes_per_second,
            cache_bytes: bytes(hits),
            lru_cache_bytes: bytes(lru_share_for(hits)),
        }
    }
}

/// Over shuffled epochs, an LRU cache with a share `c` hits `c + (1 - c) ln(1 - c)` of the time.
fn lru_share_for(hits: f64) -> f64 {
    let (mut low, mut high) = (0.0_f64, 1.0);
    for _ in 0..40 {
        let share = low.midpoint(high);
        if share + (1.0 - share) * (1.0 - share).ln() < hits {
            low = share;
        } else {
            high = share;
        }
    }
    low
}

impl fmt::Display for Sizing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes| ByteSize(bytes).display().si();
        let share = |bytes| 100.0 * bytes as f64 / self.dataset_bytes as f64;
        let (demand, link) = (
            size(self.demand_bytes_per_second),
            size(self.link_bytes_per_second),
        );
        write!(
            f,
            "The accelerators ask for {demand}/s, and the link carries {link}/s. "
        )?;
        if self.cache_bytes == 0 {
            return write!(f, "Prefetching alone keeps them busy.");
        }
        write!(
            f,
            "After the first epoch,\n{} of cache ({:.0}% of {}) keeps them busy, if the job gives its order. \
             An LRU cache needs {:.0}%.",
            size(self.cache_bytes),
            share(self.cache_bytes),
            size(self.dataset_bytes),
            share(self.lru_cache_bytes),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_meets_the_demand_needs_no_cache() {
        let sizing = Sizing::new(1 << 40, 1e8, 200_000_000);
        assert_eq!((sizing.cache_bytes, sizing.lru_cache_bytes), (0, 0));
    }

    #[test]
    fn the_lru_formula_agrees_with_a_simulated_cache() {
        let (samples, wanted) = (2000, 0.4);
        let capacity = (lru_share_for(wanted) * samples as f64) as usize;
        let (mut recent, mut hits) = (Vec::new(), 0);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..11 {
            let mut order: Vec<usize> = (0..samples).collect();
            rng.shuffle(&mut order);
            for sample in order {
                let held = recent.iter().position(|&it| it == sample);
                hits += usize::from(held.map(|at| recent.remove(at)).is_some());
                recent.insert(0, sample);
                recent.truncate(capacity);
            }
        }
        assert!(
            (hits as f64 / (10 * samples) as f64 - wanted).abs() < 0.02,
            "{hits} hits"
        );
    }
}
