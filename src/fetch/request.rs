//! One request to the source, from its start until its bytes have reached whoever waits for them.

use super::{CONNECTION_BYTES, FREE_REQUESTS, Fetcher, Flight, Part, Sample, link::Ticket};
use crate::{
    cache::{BLOCK_BYTES, Reservation},
    source::Error,
    sys::memory::Buffer,
};
use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use tokio::time::Instant;

/// Where some of a request's bytes go.
pub(super) enum Target {
    /// The block with this number.
    Block(u32, Reservation),
    Part(Arc<Part>, Buffer),
}

impl Target {
    pub fn bytes(&self) -> Range<u64> {
        match self {
            Self::Block(index, reservation) => {
                let start = u64::from(*index) * BLOCK_BYTES;
                start..start + reservation.buffer.len() as u64
            }
            Self::Part(part, _) => part.bytes.clone(),
        }
    }

    fn buffer(&mut self) -> &mut Buffer {
        match self {
            Self::Block(_, reservation) => &mut reservation.buffer,
            Self::Part(_, buffer) => buffer,
        }
    }
}

/// A request that the link has counted. Its targets are adjacent, and in order.
pub(super) struct Request {
    targets: VecDeque<Target>,
    bytes: Range<u64>,
    ticket: Ticket,
    wait_until: Option<Instant>,
}

impl Fetcher {
    /// Fetches what `reserve` gives, once it is a reader's turn. If that gives nothing, it has told
    /// the readers why.
    pub(super) async fn fetch_for_reader(
        &self,
        sample: &Sample,
        reserve: impl FnOnce() -> Option<VecDeque<Target>>,
    ) {
        let _place = self.demands.acquire().await;
        let turn = self.prompt_demands.acquire().await;
        if let Some(targets) = reserve() {
            // Boxed, so that the thousands that may be queueing above stay small.
            let fetched = Box::pin(self.fetch(sample, self.start(targets)));
            self.lateness.watch(fetched, || drop(turn)).await;
        }
    }

    pub(super) fn start(&self, targets: VecDeque<Target>) -> Request {
        let start = targets.front().map_or(0, |first| first.bytes().start);
        let bytes = start..targets.back().map_or(0, |last| last.bytes().end);
        let mut link = self.link.lock();
        let (ticket, wait_until) = link.start(bytes.end - bytes.start, Instant::now());
        let charged = link.peak().saturating_sub(FREE_REQUESTS) as u64 * CONNECTION_BYTES;
        // A small RAM tier has too little in flight to fill the source's buffers.
        let buffers = (self.catalog.source.buffer_bytes()).min(self.cache.ram_bytes() / 8);
        (self.cache.connection_bytes).store(charged + buffers, Relaxed);
        Request {
            targets,
            bytes,
            ticket,
            wait_until,
        }
    }

    /// Lands each target as soon as it is full.
    pub(super) async fn fetch(&self, sample: &Sample, request: Request) {
        let Request {
            mut targets,
            bytes,
            ticket,
            wait_until,
        } = request;
        if let Some(turn) = wait_until {
            tokio::time::sleep_until(turn).await;
        }
        let (len, mut filled, mut first_byte) = (bytes.end - bytes.start, 0, None);
        let mut sink = |mut chunk: &[u8]| {
            first_byte.get_or_insert_with(Instant::now);
            self.link.lock().deliver(chunk.len() as u64);
            while let Some(next) = targets.front_mut().filter(|_| !chunk.is_empty()) {
                let free = &mut next.buffer()[filled..];
                let part;
                (part, chunk) = chunk.split_at(free.len().min(chunk.len()));
                free[..part.len()].copy_from_slice(part);
                filled += part.len();
                if let Some(full) = targets.pop_front_if(|next| filled == next.buffer().len()) {
                    self.land(sample, full);
                    filled = 0;
                }
            }
        };
        let source = &self.catalog.source;
        let outcome = source
            .read(&sample.path, &sample.attrs, bytes, &mut sink)
            .await;
        let answer = first_byte.filter(|_| outcome.is_ok()).map(|at| (at, len));
        self.link.lock().end(ticket, answer, Instant::now());
        self.wake.notify_one();
        if !targets.is_empty() {
            let short = Error::Failed("the source sent too few bytes".into());
            let error = outcome.err().unwrap_or(short);
            if matches!(error, Error::Changed | Error::NotFound) {
                let _ = Box::pin(self.catalog.recover(sample.id, sample.binding)).await;
            }
            targets
                .into_iter()
                .for_each(|target| self.fail(sample, target, &error));
        }
    }

    fn land(&self, sample: &Sample, target: Target) {
        let (key, reservation) = match target {
            Target::Block(index, reservation) => (sample.key.block(index), reservation),
            Target::Part(part, buffer) => {
                if part.is_prefetch() {
                    self.prefetched_bytes.add(buffer.len() as u64);
                }
                return part.finish(Some(Ok(Arc::new(buffer))));
            }
        };
        let is_unasked = |flight: &Flight| flight.prefetch && flight.waiters.is_empty();
        let unasked = self.flights.lock().get(&key).is_some_and(is_unasked);
        let block = self.cache.commit(reservation, key, sample.id, unasked);
        let flight = self.flights.lock().remove(&key).unwrap_or_default();
        if flight.prefetch {
            self.prefetched_bytes.add(block.len() as u64);
        }
        for waiter in flight.waiters {
            let _ = waiter.send(Some(Ok(block.clone())));
        }
    }

    pub(super) fn fail(&self, sample: &Sample, target: Target, error: &Error) {
        match target {
            Target::Block(index, reservation) => {
                self.cache.abandon(reservation);
                self.fail_flight(sample, index, error);
            }
            Target::Part(part, _) => part.finish((!part.is_prefetch()).then(|| Err(error.clone()))),
        }
    }

    pub(super) fn fail_flight(&self, sample: &Sample, index: u32, error: &Error) {
        let flight = self.flights.lock().remove(&sample.key.block(index));
        let flight = flight.unwrap_or_default();
        for waiter in flight.waiters {
            let _ = waiter.send((!flight.prefetch).then(|| Err(error.clone())));
        }
    }
}
