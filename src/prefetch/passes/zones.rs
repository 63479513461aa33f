//! Which blocks of large files have been read lately, one bit each.

use super::generation::Generation;
use crate::catalog::FileId;
use std::{collections::BTreeMap, ops::Range};

/// A zone is 16 MiB of a file. It is the unit in which blocks are tracked and guessed.
pub const ZONE_BLOCKS: u32 = u128::BITS;
/// A zone and its place in the map.
pub const ZONE_ENTRY_BYTES: u64 = 96;

#[derive(Default)]
struct Zone {
    /// The blocks that were read in `generation`, and in the one before.
    read: [u128; 2],
    generation: u64,
}

impl Zone {
    fn read_by(&self, generation: u64) -> [u128; 2] {
        match generation - self.generation {
            0 => self.read,
            1 => [0, self.read[0]],
            _ => [0, 0],
        }
    }
}

pub struct Zones {
    zones: BTreeMap<(FileId, u32), Zone>,
    max_zones: usize,
    pub generation: Generation,
}

impl Zones {
    pub fn new(max_zones: usize) -> Self {
        Self {
            zones: BTreeMap::new(),
            max_zones,
            generation: Generation::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.zones.len()
    }

    pub fn is_full(&self) -> bool {
        self.zones.len() >= self.max_zones
    }

    /// Whether `block` was read in this generation or the last. None if its zone is not tracked.
    pub fn was_read(&self, file: FileId, block: u32) -> Option<bool> {
        let zone = self.zones.get(&(file, block / ZONE_BLOCKS))?;
        let [current, last] = zone.read_by(self.generation.number);
        Some((current | last) >> (block % ZONE_BLOCKS) & 1 != 0)
    }

    /// Notes a read of `blocks`. One that it has not `entered` was being read already.
    pub fn note(&mut self, file: FileId, blocks: Range<u32>, entered: impl Fn(u32) -> bool) {
        for block in blocks {
            let (key, number) = ((file, block / ZONE_BLOCKS), self.generation.number);
            if self.is_full() && !self.zones.contains_key(&key) {
                continue;
            }
            let (zone, bit) = (
                self.zones.entry(key).or_default(),
                1 << (block % ZONE_BLOCKS),
            );
            (zone.read, zone.generation) = (zone.read_by(number), number);
            let is_first = zone.read[0] & bit == 0;
            zone.read[0] |= bit;
            // Zones that have gone cold make way for others.
            if (is_first || entered(block)) && self.generation.count(is_first) && self.is_full() {
                self.zones.retain(|_, zone| zone.generation == number);
            }
        }
    }
}
