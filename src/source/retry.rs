//! Repeats a request until it is answered, or the timeout has passed without progress.
//!
//! A request that fails is sent again after a pause. One that meets silence is joined by a second,
//! which is replaced every [`STALL`]; the first stays, as the server may only be slow.

use super::{
    Backend, Error, Result,
    health::{Health, Lane, Watch},
    hedge::Hedger,
    lateness::Lateness,
    scan::Skipped,
};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

const STALL: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often a waiting request looks at the clock.
const TICK: Duration = Duration::from_millis(250);
/// A page of a listing is about 350 KB while it is parsed.
const MAX_LISTS: usize = 48;
const MAX_STATS: usize = 128;
/// Requests that are late do not count against those limits, but against these multiples of them.
const LATE_LISTS: usize = 4;
const LATE_STATS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Read,
    List,
    Stat,
    /// Of the directories above a name. The kernel usually answers it, so it is not in the stats.
    StatAbove,
}

#[derive(Default)]
pub struct Counts {
    requests: [AtomicU64; 4],
    pub fetched_bytes: AtomicU64,
    pub retries: AtomicU64,
    pub throttled: AtomicU64,
    pub hedged: AtomicU64,
}

impl Counts {
    pub fn requests(&self, request: Request) -> &AtomicU64 {
        &self.requests[request as usize]
    }
}

/// What all the requests to one source share.
pub struct Retrier {
    pub counts: Counts,
    pub health: Health,
    pub skipped: Skipped,
    timeout: Duration,
    repeats: bool,
    hedger: Mutex<Hedger>,
    lists: Limit,
    stats: Limit,
}

/// A bound on requests in flight that those to a dead part of the source cannot use up.
struct Limit {
    prompt: Semaphore,
    all: Semaphore,
    lateness: Lateness,
}

impl Limit {
    fn new(prompt: usize, multiple: usize) -> Self {
        Self {
            prompt: Semaphore::new(prompt),
            all: Semaphore::new(prompt * multiple),
            lateness: Lateness::default(),
        }
    }
}

impl Retrier {
    pub fn new(backend: &dyn Backend, timeout: Duration) -> Self {
        Self {
            counts: Counts::default(),
            health: Health::new(backend.name()),
            skipped: Skipped::default(),
            timeout,
            repeats: backend.worth_repeating(),
            hedger: Mutex::default(),
            lists: Limit::new(MAX_LISTS, LATE_LISTS),
            stats: Limit::new(MAX_STATS, LATE_STATS),
        }
    }

    /// How long a body may pause before it is given up.
    pub fn stall(&self) -> Duration {
        match self.repeats {
            true => STALL.min(self.timeout),
            false => self.timeout,
        }
    }

    pub fn has_room_for_a_list(&self) -> bool {
        self.lists.prompt.available_permits() > 0
    }

    /// Makes a request for metadata, once there is room for it.
    pub async fn ask<T, F>(&self, request: Request, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut patience = Patience::new(self, request);
        let limit = match request {
            Request::List => &self.lists,
            _ => &self.stats,
        };
        let _place = limit.all.acquire().await;
        let prompt = limit.prompt.acquire().await;
        // Time in a queue that moves is not time without progress.
        patience.progress = patience.watch.quiet_since();
        patience.watch.sent();
        let answer = pin!(patience.until_answered(attempt));
        limit.lateness.watch(answer, || drop(prompt)).await
    }
}

/// One operation's wait, over all of its attempts.
pub struct Patience<'a> {
    retrier: &'a Retrier,
    request: Request,
    watch: Watch<'a>,
    progress: Instant,
    failures: u32,
}

impl<'a> Patience<'a> {
    pub fn new(retrier: &'a Retrier, request: Request) -> Self {
        let lane = match request {
            Request::Read => Lane::Data,
            Request::List | Request::Stat | Request::StatAbove => Lane::Metadata,
        };
        Self {
            retrier,
            request,
            watch: retrier.health.watch(lane),
            progress: Instant::now(),
            failures: 0,
        }
    }

    pub fn progressed(&mut self) {
        (self.progress, self.failures) = (Instant::now(), 0);
        self.watch.answered();
    }

    pub async fn until_answered<T, F>(&mut self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match self.race(&attempt).await {
                Ok(answer) => {
                    // A read is answered by its bytes, which the caller reports.
                    if self.request != Request::Read {
                        self.watch.answered();
                    }
                    return Ok(answer);
                }
                Err(error) => self.back_off(error).await?,
            }
        }
    }

    /// Pauses before the next attempt, or returns the error if there is to be none.
    pub async fn back_off(&mut self, error: Error) -> Result<()> {
        if !error.is_transient() {
            self.watch.answered();
            return Err(error);
        }
        let counts = &self.retrier.counts;
        if matches!(error, Error::Throttled(_)) {
            counts.throttled.fetch_add(1, Relaxed);
        }
        self.failures += 1;
        if self.failures > 1 {
            self.watch.unanswered(Some(&error));
        }
        if self.left().is_zero() {
            let timeout = humantime::format_duration(self.retrier.timeout);
            return Err(Error::Unavailable(format!(
                "gave up after {timeout}: {error}"
            )));
        }
        counts.retries.fetch_add(1, Relaxed);
        let pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (self.failures - 1).min(10)));
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0).min(self.left())).await;
        Ok(())
    }

    fn left(&self) -> Duration {
        self.retrier.timeout.saturating_sub(self.progress.elapsed())
    }

    async fn race<T, F>(&self, attempt: &impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Retrier { counts, hedger, .. } = self.retrier;
        let hedges = self.retrier.repeats && self.request == Request::Read;
        let send = || async {
            counts.requests(self.request).fetch_add(1, Relaxed);
            let sent = Instant::now();
            let answer = attempt().await;
            if hedges && answer.is_ok() {
                hedger.lock().answered(sent.elapsed());
            }
            answer
        };
        let mut first = pin!(send());
        let mut second = None;
        let mut last_sent = Instant::now();
        loop {
            tokio::select! {
                biased;
                answer = &mut first => return answer,
                Some(answer) = OptionFuture::from(second.as_mut()) => return answer,
                () = sleep(TICK) => {}
            }
            self.watch.unanswered(None);
            if self.left().is_zero() {
                return Err(Error::Unavailable("no answer".into()));
            }
            let waited = last_sent.elapsed();
            let count = if self.retrier.repeats && waited >= STALL {
                &counts.retries
            } else if hedges && second.is_none() && hedger.lock().permits(waited) {
                &counts.hedged
            } else {
                continue;
            };
            count.fetch_add(1, Relaxed);
            (second, last_sent) = (Some(Box::pin(send())), Instant::now());
        }
    }
}
