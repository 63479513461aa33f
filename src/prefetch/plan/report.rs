//! What a plan counts, and how `stats` shows it.

use super::Plan;
use crate::{
    catalog::{FileId, Nodes},
    prefetch::reads::Read,
    stats::{PlanStats, Traffic},
};
use tokio::time::Instant;

impl Plan {
    /// Counts what read-ahead fetched of a file, if a reader of this plan is in it.
    pub fn count_read_ahead(&mut self, file: FileId, bytes: u64) {
        let mut current = self.readers.values().filter_map(|reader| reader.current);
        if let Some(at) = current.find(|&at| self.order.items[at as usize].file == file) {
            self.fetched_bytes[self.order.epoch_of(at)] += bytes;
        }
    }

    /// Counts a read that it has claimed.
    pub fn count(&mut self, read: &Read) {
        self.reads += u64::from(!read.bytes.is_empty());
        self.waited_reads += u64::from(read.waits_for_source);
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            reads: self.reads,
            waited_reads: self.waited_reads,
            fetched_bytes: self.fetched_bytes.iter().sum(),
        }
    }

    pub fn stats(&self, nodes: &Nodes, cache_bytes: u64, now: Instant) -> PlanStats {
        let position = self.high.max(self.low);
        let epoch = self.order.epoch_of(position.saturating_sub(1));
        let entries = self.order.epoch(epoch);
        let epoch_bytes = self.order.distinct_bytes(entries.clone(), nodes);
        let state = match self.followed_since {
            _ if self.is_finished() => "finished",
            _ if self.is_doubted(now) => "not followed",
            Some(_) => "followed",
            None => "waiting",
        };
        PlanStats {
            name: self
                .label
                .name
                .clone()
                .unwrap_or_else(|| format!("#{}", self.id)),
            uid: self.label.uid,
            epoch: epoch as u64 + 1,
            epochs: self.order.epoch_ends.len() as u64,
            position: position.saturating_sub(entries.start).into(),
            length: entries.len() as u64,
            ahead: self.lanes.reached().saturating_sub(position).into(),
            missing: self.label.missing,
            examples: self.label.examples.clone(),
            resolved: self.is_resolved(),
            // Before any read, the estimate is only a guess.
            match_share: if self.high == 0 {
                0.0
            } else {
                self.match_share.into()
            },
            fetched_bytes: self.fetched_bytes[epoch],
            floor_bytes: epoch_bytes.saturating_sub(cache_bytes),
            state: state.into(),
        }
    }
}
