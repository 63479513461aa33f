//! Threads for calls that may block for ever, such as reads from a hung NFS server.
//!
//! Unlike tokio's blocking pool, nothing waits for these threads at exit, and a job whose caller
//! has gone away is dropped without being run.

use parking_lot::{Condvar, Mutex};
use std::{collections::VecDeque, sync::Arc, time::Duration};
use tokio::sync::oneshot;

const IDLE_EXIT: Duration = Duration::from_secs(30);
const STACK_BYTES: usize = 256 << 10;

type Job = Box<dyn FnOnce() + Send>;

/// A queue of jobs and a bounded number of threads, started as they are needed.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl Pool {
    /// With no threads, each job runs on its caller, which keeps a simulation deterministic.
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self(Arc::new(Shared {
            name,
            max_threads,
            state: Mutex::default(),
            wake: Condvar::new(),
        }))
    }

    /// Runs `job` some time, in the order given.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.jobs.len() >= state.idle && state.threads < self.0.max_threads {
            let shared = self.0.clone();
            let started = std::thread::Builder::new()
                .name(self.0.name.into())
                .stack_size(STACK_BYTES)
                .spawn(move || shared.work());
            state.threads += usize::from(started.is_ok());
        }
        if state.threads == 0 {
            drop(state);
            return job();
        }
        state.jobs.push_back(Box::new(job));
        drop(state);
        self.0.wake.notify_one();
    }

    /// Runs `job` and returns its result. Dropping the future before the job starts cancels it.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = oneshot::channel();
        self.spawn(move || {
            if !sender.is_closed() {
                let _ = sender.send(job());
            }
        });
        result.await.expect("a queued job runs unless it panics")
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                parking_lot::MutexGuard::unlocked(&mut state, job);
                continue;
            }
            state.idle += 1;
            let timed_out = self.wake.wait_for(&mut state, IDLE_EXIT).timed_out();
            state.idle -= 1;
            if timed_out && state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}
