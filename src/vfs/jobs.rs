//! Finds out whether a job has read from this mount, for the line that closes it.
//!
//! A job is a process and its descendants. While some job has not read yet, each new reading thread
//! has its ancestors looked up, once.

use crate::sys::process::{exists, status_field};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

const MAX_JOBS: usize = 4096;
const MAX_THREADS: usize = 4096;
const MAX_ANCESTORS: usize = 32;
/// A job's closing line asks about it just after it has ended.
const KEPT_AFTER_END: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Jobs {
    is_any_unseen: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By user and process.
    jobs: HashMap<(u32, u32), Job>,
    looked_up: HashSet<u32>,
}

#[derive(Default)]
struct Job {
    has_read: bool,
    ended_at: Option<Instant>,
}

impl State {
    /// Drops jobs that ended long ago, and returns whether any that runs has not read yet.
    fn prune(&mut self) -> bool {
        self.jobs.retain(|&(_, process), job| {
            job.ended_at = job
                .ended_at
                .or_else(|| (!exists(process)).then(Instant::now));
            job.ended_at.is_none_or(|at| at.elapsed() < KEPT_AFTER_END)
        });
        self.jobs
            .values()
            .any(|job| !job.has_read && job.ended_at.is_none())
    }
}

impl Jobs {
    /// Whether the job in `process` has read as `uid` since this was first asked.
    pub fn has_read(&self, uid: u32, process: u32) -> bool {
        let mut state = self.state.lock();
        if !state.jobs.contains_key(&(uid, process)) && state.jobs.len() < MAX_JOBS {
            state.jobs.insert((uid, process), Job::default());
            state.looked_up.clear();
        }
        self.is_any_unseen.store(state.prune(), Relaxed);
        state
            .jobs
            .get(&(uid, process))
            .is_some_and(|job| job.has_read)
    }

    pub fn note_read(&self, uid: u32, thread: u32) {
        if !self.is_any_unseen.load(Relaxed) || !self.state.lock().looked_up.insert(thread) {
            return;
        }
        let field = |id, name| status_field(id, name)?.parse::<u32>().ok();
        let ancestors = std::iter::successors(field(thread, "Tgid"), |&id| field(id, "PPid"));
        let ancestors: Vec<_> = ancestors.take(MAX_ANCESTORS).collect();
        let mut state = self.state.lock();
        for process in ancestors {
            state
                .jobs
                .entry((uid, process))
                .and_modify(|job| job.has_read = true);
        }
        if state.looked_up.len() > MAX_THREADS {
            state.looked_up.clear();
        }
        self.is_any_unseen.store(state.prune(), Relaxed);
    }
}
