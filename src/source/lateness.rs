//! Tells a request that is probably stuck from one that is as slow as its kind usually is.
//!
//! A limit on requests in flight protects a source that is working. A request to a dead part of
//! the source loads nothing, so it gives up its place once it is late.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{Instant, timeout};

const SOONEST: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Lateness {
    /// The slowest recent request, in microseconds: it rises at once and falls slowly.
    slowest: AtomicU64,
}

impl Lateness {
    /// Awaits `request`, and calls `on_late` if it takes far longer than the slowest recent one.
    pub async fn watch<T>(
        &self,
        mut request: impl Future<Output = T> + Unpin,
        on_late: impl FnOnce(),
    ) -> T {
        let slowest = Duration::from_micros(self.slowest.load(Relaxed));
        let (started, allowed) = (Instant::now(), SOONEST.max(slowest * 4));
        let answer = match timeout(allowed, &mut request).await {
            Ok(answer) => answer,
            Err(_) => {
                on_late();
                request.await
            }
        };
        // The end of an outage says little about the next request, so it counts for little.
        let took = started.elapsed().min(allowed / 2).as_micros() as u64;
        let update = |slowest: u64| Some(took.max(slowest - slowest / 32));
        let _ = self.slowest.fetch_update(Relaxed, Relaxed, update);
        answer
    }
}
