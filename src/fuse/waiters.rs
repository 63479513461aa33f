//! Lets go of threads that are killed while their request waits for the source.
//!
//! The kernel keeps even a killed thread waiting for its answer. It sends one INTERRUPT for any
//! signal, fatal or not, and a thread that lives on must never get an error. So a thread that /proc
//! shows to be dying gets `EINTR`. One that cannot be seen, as from another pid namespace, gets an
//! answer that makes it ask again, and the kernel drops that second request if the thread is dying.

use super::process;
use crate::sys::gate;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};
use tokio::sync::Notify;

/// No INTERRUPT comes for read-ahead, nor for a kill that follows another signal.
const POLL: Duration = Duration::from_millis(500);
/// How long no request is taken, for dying threads to ask again and be dropped.
const PAUSE: Duration = Duration::from_millis(100);
/// The least time between two pauses, so that a stream of signals cannot stop the mount.
const PAUSE_INTERVAL: Duration = Duration::from_millis(400);
/// A thread that asks again still has its signal pending, so its INTERRUPT follows within this.
const INTERRUPT_DELAY: Duration = Duration::from_millis(400);
/// The longest that a thread takes from one answer to the next request of the same system call.
const RETRY_GAP: Duration = Duration::from_secs(2);

type Answer = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Waiters {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_request: HashMap<u64, Arc<Notify>>,
    /// Requests that are waiting and may be a second attempt. The kernel makes no third.
    retries: usize,
    /// When a thread last got an answer after which it may be making a second attempt.
    last_retry: Option<Instant>,
    /// When an unseen thread last got `ESTALE` for another reason than a signal. Its second attempt
    /// has no signal pending, so it cannot be told from a first one by its INTERRUPT.
    last_stale: Option<Instant>,
    /// To the thread that sends the answers which cause retries, once there is one.
    answers: Option<mpsc::Sender<Answer>>,
}

pub enum Release {
    Dying,
    /// The thread has had a signal, may be dying, and will repeat its request if told to.
    Unseen,
}

/// One request that waits.
pub struct Waiter {
    waiters: Arc<Waiters>,
    request: u64,
    thread: u32,
    interrupted: Arc<Notify>,
    /// When it came, if that was while some thread may have been making a second attempt.
    came_during_retry: Option<Instant>,
    is_retry: bool,
    follows_stale: bool,
}

impl Waiters {
    pub fn add(self: &Arc<Self>, request: u64, thread: u32) -> Waiter {
        let (interrupted, mut state) = (Arc::<Notify>::default(), self.state.lock());
        state.by_request.insert(request, interrupted.clone());
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < RETRY_GAP);
        Waiter {
            waiters: self.clone(),
            request,
            thread,
            interrupted,
            came_during_retry: (is_recent(state.last_retry) || state.retries > 0)
                .then(Instant::now),
            is_retry: false,
            follows_stale: is_recent(state.last_stale),
        }
    }

    pub fn interrupt(&self, request: u64) {
        if let Some(interrupted) = self.state.lock().by_request.get(&request) {
            interrupted.notify_one();
        }
    }

    /// Notes that the requests which come next may be second attempts.
    pub fn expect_retries(&self) {
        self.state.lock().last_retry = Some(Instant::now());
    }

    /// Sends `answer`, which makes its thread ask again, while no request is being taken.
    fn cause_retry(self: &Arc<Self>, answer: Answer) {
        let start = || {
            let ((sender, answers), waiters) = (mpsc::channel(), self.clone());
            let thread = std::thread::Builder::new().name("retries".into());
            let _ = thread.spawn(move || waiters.send_in_pauses(&answers));
            sender
        };
        let sent = self
            .state
            .lock()
            .answers
            .get_or_insert_with(start)
            .send(answer);
        if let Err(mpsc::SendError(answer)) = sent {
            self.expect_retries();
            answer();
        }
    }

    fn send_in_pauses(&self, answers: &mpsc::Receiver<Answer>) {
        while let Ok(first) = answers.recv() {
            gate::while_closed(|| {
                self.expect_retries();
                first();
                answers.try_iter().for_each(|answer| answer());
                std::thread::sleep(PAUSE);
                self.expect_retries();
            });
            std::thread::sleep(PAUSE_INTERVAL);
        }
    }
}

impl Waiter {
    /// Returns when the request should be answered early. It is `Unseen` only if it `can_retry`.
    pub async fn released(&mut self, can_retry: bool) -> Release {
        loop {
            let signalled = tokio::time::timeout(POLL, self.interrupted.notified()).await;
            match process::is_dying(self.thread) {
                Some(true) => return Release::Dying,
                None if signalled.is_ok() && !self.is_retry => {
                    let is_prompt = |came: Instant| came.elapsed() < INTERRUPT_DELAY;
                    if self.came_during_retry.is_some_and(is_prompt) {
                        self.is_retry = true;
                        self.waiters.state.lock().retries += 1;
                    } else if can_retry && !self.follows_stale {
                        return Release::Unseen;
                    }
                }
                _ => {}
            }
        }
    }

    /// Notes that the request is about to get `ESTALE` as its own outcome.
    pub fn note_stale(&self) {
        if !crate::sys::process::is_visible(self.thread) {
            self.waiters.state.lock().last_stale = Some(Instant::now());
        }
    }

    pub fn answer_for_retry(self, answer: impl FnOnce() + Send + 'static) {
        self.waiters.cause_retry(Box::new(answer));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut state = self.waiters.state.lock();
        state.by_request.remove(&self.request);
        if self.is_retry {
            state.retries -= 1;
            state.last_retry = Some(Instant::now());
        }
    }
}
