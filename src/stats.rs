//! What a mount reports about itself. `aicache stats --json` prints these as they are, and
//! counters run from the start of the serving process.

use crate::source::SourceStats;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn sub(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// The serving process.
    pub pid: u32,
    pub source: SourceStats,
    /// An estimate of the least that any cache of this size would have fetched.
    #[serde(default)]
    pub floor_bytes: u64,
    pub reads: ReadStats,
    pub prefetch: PrefetchStats,
    pub ram: RamStats,
    pub disk: DiskStats,
    pub catalog: CatalogStats,
    pub plans: Vec<PlanStats>,
    pub passes: Vec<PassStats>,
    #[serde(default)]
    pub loaders: Vec<LoaderStats>,
}

/// Reads that reached the daemon, by the slowest tier that each needed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReadStats {
    pub ram_hits: u64,
    pub disk_hits: u64,
    pub misses: u64,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
    pub miss_bytes: u64,
    /// Summed over all reads that waited for the source.
    pub waited_seconds: f64,
    /// Reads that are waiting now.
    pub waiting: u64,
    pub errors: u64,
    /// Reads that a plan foresaw, and those of them that still waited.
    #[serde(default)]
    pub planned: u64,
    #[serde(default)]
    pub planned_misses: u64,
}

impl ReadStats {
    pub fn count(&self) -> u64 {
        self.ram_hits + self.disk_hits + self.misses
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PrefetchStats {
    pub bytes: u64,
    /// Arrived in time and was read.
    pub used_bytes: u64,
    /// Was still on its way when a reader asked.
    pub late_bytes: u64,
    /// Was evicted unread.
    pub wasted_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RamStats {
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskStats {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub written_bytes: u64,
    pub pinned_bytes: u64,
    pub damaged_blocks: u64,
    pub errors: u64,
    /// `ok`, `off`, `not writing` or `not reading`.
    pub state: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CatalogStats {
    pub names: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PlanStats {
    pub name: String,
    pub uid: u32,
    /// Counted from 1.
    pub epoch: u64,
    pub epochs: u64,
    /// Entries of this epoch that readers have reached, and how many it has.
    pub position: u64,
    pub length: u64,
    /// Entries past the readers that are cached or on their way.
    pub ahead: u64,
    pub missing: u64,
    pub examples: Vec<String>,
    /// Whether every path has been looked up.
    pub resolved: bool,
    /// The share of recent reads that came in this plan's order, of those that no other plan explains.
    pub match_share: f64,
    /// Fetched for this epoch.
    pub fetched_bytes: u64,
    /// What this epoch holds beyond the size of the cache.
    pub floor_bytes: u64,
    /// `waiting`, `followed`, `not followed` or `finished`.
    pub state: String,
}

/// A pass over a subtree that was recognised without a plan.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PassStats {
    /// The subtree, and the extension of its files if they have one, as in `/train/*.jpg`.
    pub path: String,
    pub epoch: u64,
    pub files: u64,
    pub files_read: u64,
    pub guessed_bytes: u64,
    /// `filling`, `swapping` or `idle`.
    pub state: String,
}

/// A loader that a client has reported. It stays listed after its job has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoaderStats {
    /// Also the name of its plan.
    pub name: String,
    pub uid: u32,
    /// How the client knows what its samples read, or `none`.
    pub method: String,
    /// Why it has no plan.
    pub reason: Option<String>,
    pub has_plan: bool,
    /// Whether its process is known to be alive.
    pub running: bool,
    /// Over all of its plans.
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// The reads that followed a plan, and what was fetched for it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub reads: u64,
    /// Those that had to wait for the source.
    pub waited_reads: u64,
    pub fetched_bytes: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.reads += other.reads;
        self.waited_reads += other.waited_reads;
        self.fetched_bytes += other.fetched_bytes;
    }
}
