//! Fetches that no reader waits for yet. Each call starts one request, or one for each gap
//! between the parts of a block, and never waits.

use super::{Depth, Fetcher, Flight, Part, Sample, Target, parts::Cover};
use crate::{
    cache::{BLOCK_BYTES, BlockKey, Claim, Oracle, Presence, bytes_of},
    stats::Counter,
};
use std::{collections::VecDeque, ops::Range, sync::Arc};
use tokio::time::Instant;

/// Cached blocks passed over in one call, which bounds how long the caller holds its lock.
const MAX_BLOCKS: usize = 256;
/// Blocks brought from disk by one read.
const DISK_READ_BLOCKS: usize = 8;

/// Blocks of one file that a predictor wants.
pub struct Want {
    pub blocks: Range<u32>,
    pub claim: Claim,
    /// How many bytes may be held in the window if they get no lasting home.
    pub window_bytes: u64,
    pub request_bytes: u64,
    /// Whether blocks on disk are wanted in RAM.
    pub promote: bool,
    /// For a byte range. A block that gets no lasting home is then fetched only in part.
    pub exact: Option<Exact>,
}

impl Want {
    /// Whole blocks that are worth fetching only if they get a lasting home.
    pub fn lasting(blocks: Range<u32>, claim: Claim, request_bytes: u64) -> Self {
        Self {
            blocks,
            claim,
            window_bytes: 0,
            request_bytes,
            promote: false,
            exact: None,
        }
    }
}

pub struct Exact {
    pub bytes: Range<u64>,
    /// Whether blocks are fetched whole only while staging RAM is full and the link is not.
    pub prefers_parts: bool,
    /// Counts the bytes of the parts that are made for it, for as long as they exist.
    pub account: Arc<Counter>,
}

/// How far a [`Want`] got. No blocks means that there is no room for the first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub blocks: u32,
    /// Of those, what is in the window and must be called `Soon` until it is read.
    pub held_bytes: u64,
    pub fetched_bytes: u64,
}

impl Progress {
    /// Passes over what cannot be fetched.
    pub fn past(want: &Want) -> Self {
        let blocks = want.blocks.len() as u32;
        Self {
            blocks,
            ..Self::default()
        }
    }
}

impl Fetcher {
    pub fn has_room(&self, depth: Depth) -> bool {
        let throttled = self.catalog.source.throttled();
        self.link.lock().has_room(depth, throttled, Instant::now())
    }

    pub fn capped_until(&self) -> Option<Instant> {
        self.link.lock().capped_until(Instant::now())
    }

    pub fn link_is_full(&self) -> bool {
        self.link.lock().is_full(Instant::now())
    }

    pub fn is_busy(&self) -> bool {
        !self.flights.lock().is_empty() || self.capped_until().is_some()
    }

    pub fn is_in_flight(&self, key: &BlockKey) -> bool {
        self.flights.lock().contains_key(key)
    }

    /// The caller holds the lock on `oracle`. The parts that hold an exact want are added to `parts`.
    pub fn prefetch(
        self: &Arc<Self>,
        sample: &Sample,
        want: &Want,
        oracle: &dyn Oracle,
        parts: &mut Vec<Arc<Part>>,
    ) -> Progress {
        let request_bytes = want.request_bytes.min(self.link.lock().max_request_bytes());
        let mut progress = Progress::default();
        let (mut targets, mut promoted, mut staged_bytes) = (VecDeque::new(), Vec::new(), 0);
        let in_parts = |index| {
            let bytes = bytes_of(index..index + 1, sample.attrs.size);
            self.parts.bytes_in(sample.key, bytes)
        };
        let has_time =
            want.exact.is_some() && want.window_bytes < 2 * BLOCK_BYTES && !self.link_is_full();
        let is_stream = want.claim == Claim::Ahead && want.exact.is_none();
        let mut flights = self.flights.lock();
        for index in want.blocks.clone().take(MAX_BLOCKS) {
            let (key, len) = (sample.key.block(index), sample.block_len(index));
            let presence = match flights.get(&key) {
                Some(flight) if flight.resident => Presence::InRam,
                Some(_) => Presence::Passing,
                None => self.cache.presence(&key, sample.id),
            };
            let request_is_full = progress.fetched_bytes + BLOCK_BYTES > request_bytes;
            if !targets.is_empty() && (presence != Presence::Missing || request_is_full) {
                break;
            }
            let may_pass =
                want.exact.is_none() && progress.held_bytes + u64::from(len) <= want.window_bytes;
            let mut flight = Flight {
                prefetch: true,
                ..Flight::default()
            };
            let held = match presence {
                Presence::InRam | Presence::Passing if want.claim.needs_disk() => {
                    if !self.cache.persist(&key, want.claim, oracle) {
                        break;
                    }
                    false
                }
                Presence::OnDisk if want.promote => {
                    let Some(buffer) = self.cache.spare_buffer(len, oracle) else {
                        break;
                    };
                    (flight.resident, flight.from_disk) = (true, true);
                    flights.insert(key, flight);
                    promoted.push((key, buffer));
                    false
                }
                Presence::InRam | Presence::OnDisk => false,
                Presence::Passing if want.exact.is_some() => false,
                // A guess has no window, and passes over what another's holds.
                Presence::Passing if may_pass || want.claim != Claim::Ahead => may_pass,
                Presence::Passing => break,
                Presence::Missing if is_stream && in_parts(index) == u64::from(len) => false,
                Presence::Missing => {
                    // Looking for a home is costly, and has failed lately if parts are in use.
                    let may_stay = want.exact.as_ref().is_none_or(|exact| {
                        staged_bytes + in_parts(index) == 0 && (has_time || !exact.prefers_parts)
                    });
                    let reserve = || self.cache.reserve(len, want.claim, may_pass, oracle);
                    match (may_stay.then(reserve).flatten(), &want.exact) {
                        (Some(reserved), _) => {
                            let resident = reserved.is_resident();
                            flights.insert(key, Flight { resident, ..flight });
                            targets.push_back(Target::Block(index, reserved));
                            progress.fetched_bytes += u64::from(len);
                            !resident
                        }
                        (None, Some(exact)) => {
                            let bytes = sample.part_of(index, &exact.bytes);
                            if staged_bytes + bytes.end - bytes.start > want.window_bytes {
                                break;
                            }
                            let staged = self.stage(sample, bytes, exact, oracle, parts);
                            let Some(staged) = staged else { break };
                            for target in staged {
                                let bytes = target.bytes();
                                staged_bytes += bytes.end - bytes.start;
                                progress.fetched_bytes += bytes.end - bytes.start;
                                targets.push_back(target);
                            }
                            false
                        }
                        (None, None) => break,
                    }
                }
            };
            progress.blocks += 1;
            progress.held_bytes += if held { len.into() } else { 0 };
        }
        drop(flights);
        while !promoted.is_empty() {
            let (fetcher, blocks) = (
                self.clone(),
                promoted
                    .drain(..promoted.len().min(DISK_READ_BLOCKS))
                    .collect(),
            );
            self.cache.in_background(move || {
                fetcher.cache.load_all(blocks, |key, block| {
                    let flight = fetcher.flights.lock().remove(&key).unwrap_or_default();
                    for waiter in flight.waiters {
                        let _ = waiter.send(block.clone().map(Ok));
                    }
                });
            });
        }
        while !targets.is_empty() {
            let is_apart = |&at: &usize| targets[at - 1].bytes().end != targets[at].bytes().start;
            let adjacent = (1..targets.len()).find(is_apart).unwrap_or(targets.len());
            let request = self.start(targets.drain(..adjacent).collect());
            let (fetcher, sample) = (self.clone(), sample.clone());
            (self.runtime).spawn(async move { fetcher.fetch(&sample, request).await });
        }
        progress
    }

    /// Adds the parts that hold `bytes` of one block to `parts`, and returns what is to be fetched
    /// for them. None if there is no RAM for that.
    fn stage(
        &self,
        sample: &Sample,
        bytes: Range<u64>,
        exact: &Exact,
        oracle: &dyn Oracle,
        parts: &mut Vec<Arc<Part>>,
    ) -> Option<Vec<Target>> {
        let mut cover = Cover::default();
        (self.parts).cover(sample.key, bytes, Some(&exact.account), &mut cover);
        let target = |part: &Arc<Part>| {
            let buffer = self.cache.spare_buffer(part.len(), oracle)?;
            Some(Target::Part(part.clone(), buffer))
        };
        let targets = cover.new.iter().map(target).collect::<Option<_>>();
        match targets {
            Some(_) => parts.append(&mut cover.all),
            None => cover.new.iter().for_each(|part| part.finish(None)),
        }
        targets
    }
}
