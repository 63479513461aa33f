//! Counts reads by what served them, and the time that they waited for the source.

use crate::{
    catalog::FileId,
    fetch::Tier,
    stats::{Counter, ReadStats},
};
use parking_lot::Mutex;
use std::ops::Range;
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Counters {
    /// Reads and bytes, from RAM, from disk and from the source.
    served: [(Counter, Counter); 3],
    waited_micros: Counter,
    /// How many reads of each file wait for the source.
    waiting: Mutex<foldhash::HashMap<FileId, u64>>,
    pub errors: Counter,
}

impl Counters {
    pub fn count(&self, tier: Option<Tier>, bytes: &Range<u64>) {
        let (reads, total) = &self.served[tier.map_or(2, |tier| tier as usize)];
        reads.add(1);
        total.add(bytes.end - bytes.start);
    }

    pub fn is_waiting(&self, id: FileId) -> bool {
        self.waiting.lock().contains_key(&id)
    }

    pub fn stats(&self) -> ReadStats {
        let [ram, disk, source] = &self.served;
        ReadStats {
            ram_hits: ram.0.get(),
            disk_hits: disk.0.get(),
            misses: source.0.get(),
            ram_bytes: ram.1.get(),
            disk_bytes: disk.1.get(),
            miss_bytes: source.1.get(),
            waited_seconds: self.waited_micros.get() as f64 / 1e6,
            waiting: self.waiting.lock().values().sum(),
            errors: self.errors.get(),
            ..ReadStats::default()
        }
    }
}

/// Counts a read as waiting for the source, until it is answered or its reader is killed.
pub(super) struct Waiting<'a> {
    counters: &'a Counters,
    id: FileId,
    start: Instant,
}

impl<'a> Waiting<'a> {
    pub fn since(counters: &'a Counters, id: FileId, start: Instant) -> Self {
        *counters.waiting.lock().entry(id).or_default() += 1;
        Self {
            counters,
            id,
            start,
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut waiting = self.counters.waiting.lock();
        match waiting.get_mut(&self.id) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(waiting.remove(&self.id)),
        }
        let waited = self.start.elapsed().as_micros() as u64;
        self.counters.waited_micros.add(waited);
    }
}
