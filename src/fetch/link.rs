//! How many requests prefetch may have in flight, and when the next may start.
//!
//! Enough to keep the link full is its rate times a request's unloaded duration. Much more than
//! that only queues at the bottleneck, in front of the next reader's miss. Pure: time is passed in.

use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

const MIN_REQUESTS: usize = 4;
/// What one connection is assumed to carry at least, in bytes a second.
const CONNECTION_RATE: f64 = 50e6;
/// Requests that take this many times their unloaded duration are queueing.
const FULL_STRETCH: f64 = 1.3;
/// The best rate of this period and of the one before counts.
const RATE_PERIOD: Duration = Duration::from_secs(1);
/// A source that throttles more than this share of requests gets fewer of them. A few refusals
/// that do not depend on load are no reason to slow down.
const THROTTLED_SHARE: f64 = 0.2;
const THROTTLE_SAMPLE: u64 = 64;
/// How much unused time a bandwidth cap carries over, which makes up for late timers.
const CAP_SLACK: Duration = Duration::from_millis(20);
/// A request is stuck once it has taken this long, and this many times as long as is usual, and one
/// that started later has been answered. With no answers at all, a few are stuck after the last.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const STUCK_FACTOR: f64 = 8.0;
const STUCK_IN_SILENCE: Duration = Duration::from_secs(3);

/// How far past the bare minimum a link is filled.
#[derive(Clone, Copy)]
pub enum Depth {
    /// Readers wait for these very requests, so a queue costs them nothing.
    Deep,
    /// Readers wait for other requests.
    Shallow,
}

/// One request, from its start.
pub struct Ticket {
    number: u64,
    started: Instant,
    delivered_before: u64,
}

/// Seconds to a first byte.
#[derive(Clone, Copy)]
struct Latency {
    smoothed: f64,
    deviation: f64,
    /// What it is with no queue: the least that it has been, allowing for runs of luck.
    unloaded: f64,
}

pub struct Link {
    max_requests: usize,
    /// Allowed before anything is known of the link.
    first_requests: usize,
    /// When each request started, but for those that are stuck in a dead part of the source.
    in_flight: BTreeMap<u64, Instant>,
    stuck: usize,
    started: u64,
    /// The number of the latest request that has been answered, and when any last was.
    answered: (u64, Instant),
    peak: usize,
    delivered: u64,
    /// The best delivery rates, in bytes a second, of the period that began then and the one before.
    rates: (Instant, [f64; 2]),
    request_bytes: f64,
    request_seconds: f64,
    latency: Option<Latency>,
    /// What throttling has left of `max_requests`.
    tolerated: usize,
    /// Requests ended, and the source's count of throttled ones, at the last adjustment.
    sample: (u64, u64),
    ended: u64,
    cap: Option<u64>,
    paid_until: Instant,
}

impl Link {
    pub fn new(first_requests: usize, max_requests: usize, cap: Option<u64>, now: Instant) -> Self {
        Self {
            max_requests,
            first_requests,
            in_flight: BTreeMap::new(),
            stuck: 0,
            started: 0,
            answered: (0, now),
            peak: 0,
            delivered: 0,
            rates: (now, [0.0; 2]),
            request_bytes: 0.0,
            request_seconds: 0.0,
            latency: None,
            tolerated: max_requests,
            sample: (0, 0),
            ended: 0,
            cap,
            paid_until: now,
        }
    }

    pub fn has_room(&mut self, depth: Depth, throttled: u64, now: Instant) -> bool {
        self.heed_throttling(throttled);
        self.set_stuck_aside(now);
        self.in_flight.len() < self.limit(depth, now) && self.paid_until <= now
    }

    fn set_stuck_aside(&mut self, now: Instant) {
        let usual = Duration::from_secs_f64(self.request_seconds * STUCK_FACTOR);
        while let Some(oldest) = self.in_flight.first_entry() {
            let is_stuck = match *oldest.key() < self.answered.0 {
                true => {
                    now - *oldest.get() > usual.max(STUCK_AFTER) && self.stuck < self.max_requests
                }
                false => {
                    now - self.answered.1.max(*oldest.get()) > usual.max(STUCK_IN_SILENCE)
                        && self.stuck < self.first_requests
                }
            };
            if !is_stuck {
                return;
            }
            oldest.remove();
            self.stuck += 1;
        }
    }

    /// When the bandwidth cap next allows a request, if it is in the way.
    pub fn capped_until(&self, now: Instant) -> Option<Instant> {
        (self.paid_until > now).then_some(self.paid_until)
    }

    /// The most that one request should ask for, so that the cap is kept smoothly.
    pub fn max_request_bytes(&self) -> u64 {
        self.cap.map_or(u64::MAX, |cap| cap / 50)
    }

    /// Whether requests are queueing, so that more of them would bring no more bytes.
    pub fn is_full(&self, now: Instant) -> bool {
        let queues = |latency| self.stretch(latency) > FULL_STRETCH;
        self.capped_until(now).is_some()
            || (!self.in_flight.is_empty() && self.latency.is_some_and(queues))
    }

    fn unloaded_seconds(&self, latency: Latency) -> f64 {
        latency.unloaded + self.request_bytes / CONNECTION_RATE
    }

    fn stretch(&self, latency: Latency) -> f64 {
        self.request_seconds / self.unloaded_seconds(latency)
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    /// Counts a request, and says when the bandwidth cap lets it be sent.
    pub fn start(&mut self, bytes: u64, now: Instant) -> (Ticket, Option<Instant>) {
        let wait_until = self.capped_until(now);
        self.started += 1;
        self.in_flight
            .insert(self.started, wait_until.unwrap_or(now));
        self.peak = self.peak.max(self.in_flight.len() + self.stuck);
        if let Some(cap) = self.cap {
            let earliest = now.checked_sub(CAP_SLACK).unwrap_or(now);
            let cost = Duration::from_secs_f64(bytes as f64 / cap.max(1) as f64);
            self.paid_until = self.paid_until.max(earliest) + cost;
        }
        let ticket = Ticket {
            number: self.started,
            started: wait_until.unwrap_or(now),
            delivered_before: self.delivered,
        };
        (ticket, wait_until)
    }

    pub fn deliver(&mut self, bytes: u64) {
        self.delivered += bytes;
    }

    /// `answer` is when the first byte came and how many came in all, if the request succeeded.
    pub fn end(&mut self, ticket: Ticket, answer: Option<(Instant, u64)>, now: Instant) {
        let unloaded = self.in_flight.len() <= MIN_REQUESTS;
        self.stuck -= usize::from(self.in_flight.remove(&ticket.number).is_none());
        self.ended += 1;
        let Some((first_byte, bytes)) = answer else {
            return;
        };
        self.answered = (self.answered.0.max(ticket.number), now);
        let seconds = (first_byte - ticket.started).as_secs_f64();
        let latency = self.latency.get_or_insert(Latency {
            smoothed: seconds,
            deviation: 0.0,
            unloaded: seconds,
        });
        latency.deviation += ((seconds - latency.smoothed).abs() - latency.deviation) / 16.0;
        latency.smoothed += (seconds - latency.smoothed) / 16.0;
        let likely = latency.smoothed + latency.deviation / 2.0;
        // With so little in flight there is no queue, so a higher latency is the source's own.
        latency.unloaded = if unloaded {
            likely
        } else {
            latency.unloaded.min(likely)
        };
        let weight = if self.request_bytes == 0.0 {
            1.0
        } else {
            1.0 / 16.0
        };
        self.request_bytes += (bytes as f64 - self.request_bytes) * weight;
        let seconds = (now - ticket.started).as_secs_f64().max(1e-4);
        self.request_seconds += (seconds - self.request_seconds) * weight;
        let rate = (self.delivered - ticket.delivered_before) as f64 / seconds;
        let (since, [current, before]) = &mut self.rates;
        if now - *since >= RATE_PERIOD {
            *before = if now - *since < RATE_PERIOD * 2 {
                *current
            } else {
                0.0
            };
            (*since, *current) = (now, 0.0);
        }
        *current = current.max(rate);
    }

    fn limit(&self, depth: Depth, now: Instant) -> usize {
        let (since, [current, before]) = self.rates;
        let Some(latency) = self.latency.filter(|_| now - since < RATE_PERIOD * 4) else {
            return self.first_requests.min(self.tolerated);
        };
        let duration = self.unloaded_seconds(latency);
        let needed = current.max(before) / self.request_bytes.max(1.0) * duration;
        let gain = match depth {
            Depth::Deep => 2.5,
            Depth::Shallow if self.stretch(latency) < 1.05 => 1.5,
            Depth::Shallow => 1.1,
        };
        // The first answers say little, since the link was not yet full when they were asked for.
        let least = if self.ended < 3 * self.first_requests as u64 {
            self.first_requests
        } else {
            MIN_REQUESTS
        };
        ((needed * gain).ceil() as usize)
            .max(least)
            .min(self.tolerated)
    }

    fn heed_throttling(&mut self, throttled: u64) {
        let (ended, refused) = (self.ended - self.sample.0, throttled - self.sample.1);
        if ended + refused < THROTTLE_SAMPLE {
            return;
        }
        self.sample = (self.ended, throttled);
        let tolerated = match refused as f64 > (ended + refused) as f64 * THROTTLED_SHARE {
            true => self.tolerated.min(self.in_flight.len()) * 3 / 4,
            false => self.tolerated + self.tolerated / 8 + 1,
        };
        self.tolerated = tolerated.clamp(MIN_REQUESTS, self.max_requests);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(link: &mut Link, throttled: u64, now: Instant) -> Vec<Ticket> {
        let start = || {
            link.has_room(Depth::Deep, throttled, now)
                .then(|| link.start(100_000, now).0)
        };
        std::iter::from_fn(start).collect()
    }

    /// How many requests are in flight after some rounds on a 20 ms link of `rate` bytes a second.
    fn settle(rate: f64, throttled_a_round: impl Fn(usize) -> u64) -> usize {
        let (mut now, mut throttled) = (Instant::now(), 0);
        let mut link = Link::new(32, 512, None, now);
        for _ in 0..100 {
            let tickets = fill(&mut link, throttled, now);
            throttled += throttled_a_round(tickets.len());
            link.heed_throttling(throttled);
            let first_byte = now + Duration::from_millis(20);
            now += Duration::from_secs_f64((tickets.len() as f64 * 1e5 / rate).max(0.02));
            link.deliver(tickets.len() as u64 * 100_000);
            for ticket in tickets {
                link.end(ticket, Some((first_byte, 100_000)), now);
            }
        }
        fill(&mut link, throttled, now).len()
    }

    #[test]
    fn requests_in_flight_follow_the_link() {
        assert_eq!(settle(5e6, |_| 0), MIN_REQUESTS);
        assert!((40..=120).contains(&settle(200e6, |_| 0)));
        assert_eq!(settle(1e10, |_| 0), 512);
    }

    #[test]
    fn a_source_that_throttles_under_load_gets_fewer_requests() {
        assert!(settle(1e10, |requests| requests.saturating_sub(20) as u64 * 4) <= 32);
        assert_eq!(settle(1e10, |requests| requests as u64 / 10), 512);
    }
}
