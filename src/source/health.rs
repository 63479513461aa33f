//! Whether the source is answering. Metadata and data are judged apart, since one can fail alone.
//!
//! The whole source is down when nothing is answered. A part of it, such as one Lustre server, is
//! down when some request for metadata hangs while others are answered.
//!
//! Only requests that somebody wanted are evidence: nothing here probes the source.

use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::{sync::Notify, time::Instant};

/// With no request waiting, an outage is believed for this long after its last evidence.
const BELIEF: Duration = Duration::from_secs(5);
/// A request for metadata that has had no answer for this long hangs.
const HUNG_AFTER: Duration = Duration::from_millis(2_750);
/// While some request hangs, another is given this long, or twice what the slowest answers take.
const LEAST_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Metadata,
    Data,
}

impl Lane {
    /// For how long requests must fail, or meet silence, with no answer to any other.
    fn tolerance(self, failed: bool) -> Duration {
        match (self, failed) {
            (Self::Metadata, true) => Duration::from_millis(500),
            (Self::Metadata, false) => HUNG_AFTER,
            (Self::Data, true) => Duration::from_secs(2),
            (Self::Data, false) => Duration::from_secs(10),
        }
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
    /// Requests for metadata that hang.
    hung: usize,
    /// The longest that a recent answer about metadata took: it rises at once and falls slowly.
    slowest: Duration,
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
                hung: 0,
                slowest: Duration::ZERO,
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

    pub async fn stalled(&self) {
        let started = Instant::now();
        let late = async {
            loop {
                let went = self.went.notified();
                let wait = {
                    let state = self.state.lock();
                    (state.hung > 0).then(|| LEAST_WAIT.max(state.slowest * 2))
                };
                match wait {
                    Some(wait) if started.elapsed() >= wait => return,
                    Some(wait) => tokio::time::sleep_until(started + wait).await,
                    None => went.await,
                }
            }
        };
        tokio::select! {
            biased;
            () = self.outage() => {}
            () = late => {}
        }
    }

    pub fn hung(&self) -> usize {
        self.state.lock().hung
    }

    pub fn has_answered_since(&self, moment: Instant) -> bool {
        self.state.lock().lanes[Lane::Metadata as usize].answered > moment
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
            sent: Instant::now(),
            is_hung: AtomicBool::new(false),
        }
    }
}

pub struct Watch<'a> {
    health: &'a Health,
    lane: Lane,
    started: Instant,
    sent: Instant,
    is_hung: AtomicBool,
}

impl Watch<'_> {
    /// Since when this operation has waited with no answer to it or to any other in its lane.
    pub fn quiet_since(&self) -> Instant {
        let answered = self.health.state.lock().lanes[self.lane as usize].answered;
        answered.max(self.started)
    }

    /// Notes that the operation has left its queue.
    pub fn sent(&mut self) {
        self.sent = Instant::now();
    }

    pub fn answered(&self) {
        let mut state = self.health.state.lock();
        if self.is_hung.swap(false, Relaxed) {
            state.hung -= 1;
        } else if self.lane == Lane::Metadata {
            state.slowest = self.sent.elapsed().max(state.slowest - state.slowest / 8);
        }
        let lane = &mut state.lanes[self.lane as usize];
        (lane.answered, lane.down) = (Instant::now(), None);
        let failing = |lane: &LaneState| lane.down.is_some() && lane.waiting > 0;
        if !state.reachable && state.hung == 0 && !state.lanes.iter().any(failing) {
            state.reachable = true;
            drop(state);
            tracing::info!(source = ?self.health.source, "the source is reachable again");
        }
    }

    /// Reports that this operation still waits, after repeated failures or in silence.
    pub fn unanswered(&self, failure: Option<&super::Error>) {
        let is_down = self.quiet_since().elapsed() >= self.lane.tolerance(failure.is_some());
        let begins_to_hang = self.lane == Lane::Metadata
            && self.sent.elapsed() >= HUNG_AFTER
            && !self.is_hung.swap(true, Relaxed);
        if !is_down && !begins_to_hang {
            return;
        }
        let mut state = self.health.state.lock();
        state.hung += usize::from(begins_to_hang);
        let down = &mut state.lanes[self.lane as usize].down;
        let goes_down = is_down && down.replace(Instant::now()).is_none();
        let is_news = goes_down || (begins_to_hang && state.hung == 1);
        let was_reachable = std::mem::replace(&mut state.reachable, false);
        drop(state);
        if is_news {
            self.health.went.notify_waiters();
        }
        if was_reachable {
            tracing::warn!(
                source = ?self.health.source,
                cause = failure.map_or("no answer".into(), ToString::to_string),
                "{}the source is unreachable; what is cached is served, and other reads wait",
                if is_down { "" } else { "part of " },
            );
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut state = self.health.state.lock();
        state.lanes[self.lane as usize].waiting -= 1;
        state.hung -= usize::from(*self.is_hung.get_mut());
    }
}
