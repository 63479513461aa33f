//! Fetches that no reader waits for yet. Each call starts one request at most, and never waits.

use super::{Depth, Fetcher, Flight, Sample};
use crate::cache::{BLOCK_BYTES, BlockKey, Claim, Oracle, Presence};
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

    /// The caller holds the lock on `oracle`.
    pub fn prefetch(
        self: &Arc<Self>,
        sample: &Sample,
        want: &Want,
        oracle: &dyn Oracle,
    ) -> Progress {
        let request_bytes = want.request_bytes.min(self.link.lock().max_request_bytes());
        let mut progress = Progress::default();
        let (mut room, mut promoted) = (VecDeque::new(), Vec::new());
        let mut flights = self.flights.lock();
        for index in want.blocks.clone().take(MAX_BLOCKS) {
            let (key, len) = (sample.key.block(index), sample.block_len(index));
            let presence = match flights.get(&key) {
                Some(flight) if flight.resident => Presence::InRam,
                Some(_) => Presence::Passing,
                None => self.cache.presence(&key, sample.id),
            };
            let request_is_full = progress.fetched_bytes + BLOCK_BYTES > request_bytes;
            if !room.is_empty() && (presence != Presence::Missing || request_is_full) {
                break;
            }
            let may_pass = progress.held_bytes + u64::from(len) <= want.window_bytes;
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
                // A guess has no window, and passes over what another's holds.
                Presence::Passing if may_pass || want.claim != Claim::Ahead => may_pass,
                Presence::Passing => break,
                Presence::Missing => {
                    let Some(reserved) = self.cache.reserve(len, want.claim, may_pass, oracle)
                    else {
                        break;
                    };
                    let resident = reserved.is_resident();
                    flights.insert(key, Flight { resident, ..flight });
                    room.push_back(reserved);
                    progress.fetched_bytes += u64::from(len);
                    !resident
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
        if !room.is_empty() {
            let end = want.blocks.start + progress.blocks;
            let blocks = end - room.len() as u32..end;
            let start = self.start(sample, blocks.clone());
            let (fetcher, sample) = (self.clone(), sample.clone());
            (self.runtime).spawn(async move { fetcher.fetch(&sample, blocks, room, start).await });
        }
        progress
    }
}
