//! Whether the source is answering. Metadata and data are judged apart, since one can fail alone.
//!
//! Only requests that somebody wanted are evidence: nothing here probes the source.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::Instant};

/// With no request waiting, an outage is believed for this long after its last evidence.
const BELIEF: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Metadata,
    Data,
}

impl Lane {
    /// For how long requests must fail, or meet silence, with no answer to any other.
    fn tolerance(self, failed: bool) -> Duration {
        Duration::from_millis(match (self, failed) {
            (Self::Metadata, true) => 500,
            (Self::Metadata, false) => 4_000,
            (Self::Data, true) => 2_000,
            (Self::Data, false) => 10_000,
        })
    }
}

pub struct Health {
    source: String,
    state: Mutex<State>,
    went: Notify,
}

struct State {
    lanes: [LaneState; 2],
    reachable: bool,
}

#[derive(Clone, Copy)]
struct LaneState {
    waiting: usize,
    answered: Instant,
    /// When the lane was last seen to be down, if nothing has been answered since.
    down: Option<Instant>,
}

impl LaneState {
    fn is_down(&mut self) -> bool {
        let idle = self.waiting == 0;
        self.down.take_if(|seen| idle && seen.elapsed() > BELIEF);
        self.down.is_some()
    }
}

impl Health {
    pub fn new(source: &str) -> Self {
        let lane = LaneState {
            waiting: 0,
            answered: Instant::now(),
            down: None,
        };
        Self {
            source: source.into(),
            state: Mutex::new(State {
                lanes: [lane; 2],
                reachable: true,
            }),
            went: Notify::new(),
        }
    }

    pub fn reachable(&self) -> bool {
        self.state.lock().reachable
    }

    pub async fn outage(&self) {
        loop {
            let went = self.went.notified();
            if self.state.lock().lanes[Lane::Metadata as usize].is_down() {
                return;
            }
            went.await;
        }
    }

    /// Counts one operation as waiting for as long as the result lives.
    pub fn watch(&self, lane: Lane) -> Watch<'_> {
        let state = &mut self.state.lock().lanes[lane as usize];
        // An old outage lapses now, or this operation would keep it alive.
        state.is_down();
        state.waiting += 1;
        Watch {
            health: self,
            lane,
            started: Instant::now(),
        }
    }
}

pub struct Watch<'a> {
    health: &'a Health,
    lane: Lane,
    started: Instant,
}

impl Watch<'_> {
    /// Since when this operation has waited with no answer to it or to any other in its lane.
    pub fn quiet_since(&self) -> Instant {
        let answered = self.health.state.lock().lanes[self.lane as usize].answered;
        answered.max(self.started)
    }

    pub fn answered(&self) {
        let mut state = self.health.state.lock();
        let lane = &mut state.lanes[self.lane as usize];
        (lane.answered, lane.down) = (Instant::now(), None);
        let failing = |lane: &LaneState| lane.down.is_some() && lane.waiting > 0;
        if !state.reachable && !state.lanes.iter().any(failing) {
            state.reachable = true;
            drop(state);
            tracing::info!(source = ?self.health.source, "the source is reachable again");
        }
    }

    /// Reports that this operation still waits, after repeated failures or in silence.
    pub fn unanswered(&self, failure: Option<&super::Error>) {
        if self.quiet_since().elapsed() < self.lane.tolerance(failure.is_some()) {
            return;
        }
        let mut state = self.health.state.lock();
        let was_down = state.lanes[self.lane as usize].down.replace(Instant::now());
        let was_reachable = std::mem::replace(&mut state.reachable, false);
        drop(state);
        if was_down.is_none() {
            self.health.went.notify_waiters();
        }
        if was_reachable {
            tracing::warn!(
                source = ?self.health.source,
                cause = failure.map_or("no answer".into(), ToString::to_string),
                "the source is unreachable; what is cached is served, and other reads wait"
            );
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.health.state.lock().lanes[self.lane as usize].waiting -= 1;
    }
}
