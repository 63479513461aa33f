//! A dataset of equal samples that is described, not stored. Keys ascend with their index.

use super::Content;
use serde::Deserialize;

/// Samples named `PREFIXclass0003/sample_00001234.bin`. Sample `i` has the seed `seed + i`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Series {
    /// Empty, or ends with `/`.
    pub prefix: String,
    /// At most a hundred million.
    pub count: u64,
    /// At most ten thousand. With none, the samples lie directly under the prefix.
    pub directories: u64,
    pub size: u64,
    pub seed: u64,
}

impl Series {
    /// `count` samples of `size` bytes in ten class directories.
    pub fn new(count: u64, size: u64) -> Self {
        Self {
            prefix: String::new(),
            count,
            directories: 10,
            size,
            seed: 0,
        }
    }

    pub fn key(&self, index: u64) -> String {
        let prefix = &self.prefix;
        match self.directories {
            0 => format!("{prefix}sample_{index:08}.bin"),
            all => format!(
                "{prefix}class{:04}/sample_{index:08}.bin",
                index * all / self.count
            ),
        }
    }

    pub fn content(&self, index: u64) -> Content {
        Content::Generated {
            seed: self.seed + index,
            size: self.size,
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.count * self.size
    }

    /// Every index once, in an order that `seed` decides.
    pub fn shuffled(&self, seed: u64) -> Vec<u64> {
        let mut order: Vec<u64> = (0..self.count).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order
    }

    /// The index that a sample's name holds.
    pub fn index_in(key: &str) -> Option<u64> {
        key.strip_suffix(".bin")?.rsplit_once('_')?.1.parse().ok()
    }

    pub(super) fn index_of(&self, key: &str) -> Option<u64> {
        let index = Self::index_in(key)?;
        (index < self.count && self.key(index) == key).then_some(index)
    }

    /// The first index whose key is not before `key`.
    pub(super) fn seek(&self, key: &str) -> u64 {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle).as_str() < key {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}
