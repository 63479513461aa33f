//! What has been asked of the testbed. A request counts when it arrives, a byte when it is sent.

use serde::Serialize;
use std::collections::HashMap;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Counters {
    /// GETs of an object, and reads in the slow directory.
    pub reads: u64,
    pub lists: u64,
    /// HEADs, and lookups and `getattr`s in the slow directory.
    pub stats: u64,
    /// Of files in the slow directory.
    pub opens: u64,
    /// PUTs and DELETEs.
    pub writes: u64,
    /// Of objects, not of listings.
    pub body_bytes: u64,
    pub connections: u64,
    pub throttled: u64,
    /// Bodies that were cut or stalled.
    pub broken: u64,
    pub hung: u64,
    #[serde(skip)]
    pub bytes_by_key: HashMap<String, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Read,
    List,
    Stat,
    Open,
    Write,
}

impl Counters {
    pub fn requests(&self) -> u64 {
        self.reads + self.lists + self.stats + self.opens + self.writes
    }

    pub fn bytes_of(&self, key: &str) -> u64 {
        self.bytes_by_key.get(key).copied().unwrap_or(0)
    }

    pub(super) fn count(&mut self, call: Call) {
        *match call {
            Call::Read => &mut self.reads,
            Call::List => &mut self.lists,
            Call::Stat => &mut self.stats,
            Call::Open => &mut self.opens,
            Call::Write => &mut self.writes,
        } += 1;
    }

    pub(super) fn sent(&mut self, key: &str, bytes: u64) {
        self.body_bytes += bytes;
        *self.bytes_by_key.entry(key.into()).or_default() += bytes;
    }
}
