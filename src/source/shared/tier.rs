//! The store behind the shared cache. Each request is tried once, and a failure is only a miss.

use super::{
    SharedStats,
    entry::Segment,
    gate::{Gate, Outcome},
};
use crate::source::{Error, Result, store::Store};
use parking_lot::Mutex;
use std::{ops::Range, pin::pin, sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};

const TICK: Duration = Duration::from_millis(100);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// After this many writes have failed in a row, one is tried each `WRITE_PAUSE`.
const WRITE_FAILURES: u32 = 32;
const WRITE_PAUSE: Duration = Duration::from_secs(1);

pub struct Tier {
    store: Store,
    name: String,
    state: Mutex<State>,
}

struct State {
    gate: Gate,
    stats: SharedStats,
    lookups: usize,
    failed_writes: u32,
    last_write: Instant,
}

/// Counts a lookup as under way, however it ends.
struct Lookup<'a>(&'a Tier);

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        self.0.state.lock().lookups -= 1;
    }
}

impl Tier {
    pub fn new(store: Store, name: String) -> Self {
        let now = Instant::now();
        let state = State {
            gate: Gate::new(now),
            stats: SharedStats::default(),
            lookups: 0,
            failed_writes: 0,
            last_write: now,
        };
        Self {
            store,
            name,
            state: Mutex::new(state),
        }
    }

    pub fn stats(&self) -> SharedStats {
        let state = self.state.lock();
        SharedStats {
            usable: state.gate.is_open(),
            ..state.stats.clone()
        }
    }

    pub fn count(&self, change: impl FnOnce(&mut SharedStats)) {
        change(&mut self.state.lock().stats);
    }

    pub fn source_answered(&self, took: Duration) {
        self.state.lock().gate.source_answered(took);
    }

    /// Whether to look `segment` up. If not, it may serve to probe the store.
    pub fn is_worth_asking(self: &Arc<Self>, segment: Segment) -> bool {
        let mut state = self.state.lock();
        if state.gate.take_probe(Instant::now()) {
            let (tier, start) = (self.clone(), segment.range().start);
            tokio::spawn(async move { tier.fetch(&segment, &(start..start + 1), true).await });
        }
        state.gate.is_open()
    }

    /// The checked bytes of `part`.
    pub async fn get(&self, segment: &Segment, part: &Range<u64>) -> Option<Vec<u8>> {
        let stored = self.fetch(segment, part, false).await;
        let found = stored.map(|stored| stored.map(|stored| segment.open(part, stored)));
        let stats = &mut self.state.lock().stats;
        match &found {
            Ok(Some(Some(_))) => stats.hits += 1,
            Ok(Some(None)) => stats.damaged += 1,
            Ok(None) => stats.misses += 1,
            Err(_) => stats.errors += 1,
        }
        found.ok()??
    }

    async fn fetch(
        &self,
        segment: &Segment,
        part: &Range<u64>,
        is_probe: bool,
    ) -> Result<Option<Vec<u8>>> {
        self.state.lock().lookups += 1;
        let (_lookup, started, name) = (Lookup(self), Instant::now(), segment.name());
        let mut request = pin!(self.store.get_raw(&name, segment.stored(part)));
        let found = loop {
            match timeout(TICK, &mut request).await {
                Ok(found) => break found,
                Err(_)
                    if self
                        .state
                        .lock()
                        .gate
                        .has_waited_enough(started, Instant::now()) =>
                {
                    break Err(Error::Unavailable("no answer".into()));
                }
                Err(_) => {}
            }
        };
        let mut state = self.state.lock();
        let (took, others, was_open) = (started.elapsed(), state.lookups - 1, state.gate.is_open());
        let outcome = match found {
            Ok(_) => Outcome::Answered { took, others },
            Err(_) => Outcome::Failed { took },
        };
        state.gate.record(outcome, is_probe, Instant::now());
        let is_open = state.gate.is_open();
        drop(state);
        if was_open && !is_open {
            let cause = found
                .as_ref()
                .err()
                .map_or("slower than the source".into(), Error::to_string);
            tracing::warn!(store = ?self.name, cause, "the shared cache steps aside");
        } else if is_open && !was_open {
            tracing::info!(store = ?self.name, "the shared cache is back");
        }
        found
    }

    pub fn takes_a_write(&self) -> bool {
        let mut state = self.state.lock();
        let paused =
            state.failed_writes >= WRITE_FAILURES && state.last_write.elapsed() < WRITE_PAUSE;
        if !paused {
            state.last_write = Instant::now();
        }
        state.gate.is_open() && !paused
    }

    pub async fn put(&self, segment: &Segment, object: Vec<u8>) {
        let written = timeout(
            WRITE_TIMEOUT,
            self.store.put_raw(&segment.name(), object.into()),
        )
        .await;
        let written = written.unwrap_or_else(|_| Err(Error::Unavailable("no answer".into())));
        let bytes = segment.range().end - segment.range().start;
        let mut state = self.state.lock();
        let Err(cause) = written else {
            state.failed_writes = 0;
            state.stats.written_bytes += bytes;
            return;
        };
        state.stats.errors += 1;
        state.stats.dropped_bytes += bytes;
        state.failed_writes = state.failed_writes.saturating_add(1);
        if state.failed_writes == WRITE_FAILURES {
            drop(state);
            tracing::warn!(store = ?self.name, %cause, "the shared cache takes no writes");
        }
    }
}
