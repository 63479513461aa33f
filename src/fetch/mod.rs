//! The one path from the source into the cache.
//!
//! A block is fetched once however many want it: it is in `flights` from the moment that someone
//! decides to fetch it until it is in the cache. A reader's miss starts at once; prefetch only
//! starts while the link has room.

mod ahead;
mod link;
mod parts;
mod request;

pub use ahead::{Exact, Progress, Want};
pub use link::Depth;
pub use parts::{Part, Parts, Staged};

use crate::{
    cache::{
        Block, BlockKey, Cache, Claim, FileKey, MAX_FILE_BYTES, Oracle, Presence, blocks_of,
        bytes_of,
    },
    catalog::{Binding, Bound, Catalog, FileId},
    source::{Attrs, Error, Kind, Lateness, Result},
    stats::Counter,
};
use foldhash::HashMap;
use link::Link;
use parking_lot::Mutex;
use request::Target;
use std::{collections::VecDeque, ops::Range, sync::Arc};
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore, oneshot},
    time::Instant,
};

/// Requests whose connections are part of the fixed overhead, and what each further one is charged.
const FREE_REQUESTS: usize = 64;
const CONNECTION_BYTES: u64 = 96 << 10;
const FIRST_REQUESTS: usize = 48;
/// For a store, enough for small samples to fill 100 Gb/s at 30 ms. A directory takes a thread for each.
const MAX_REQUESTS: usize = 4096;
const MAX_DIRECTORY_REQUESTS: usize = 512;
/// Readers' requests that may be late, beside those limits.
const MAX_LATE_REQUESTS: usize = 1024;

/// One version of one file, with all that it takes to find and fetch its blocks.
#[derive(Clone)]
pub struct Sample {
    pub id: FileId,
    pub binding: Binding,
    pub key: FileKey,
    pub attrs: Attrs,
    /// How much of it readers see, which is all unless it has grown under them.
    pub visible_bytes: u64,
    path: Vec<u8>,
}

impl Sample {
    /// None unless `id` is a file whose version is known.
    pub fn of(catalog: &Catalog, id: FileId) -> Option<Self> {
        Self::bound(catalog, id, catalog.nodes.bound(id)?)
    }

    pub fn bound(catalog: &Catalog, id: FileId, bound: Bound) -> Option<Self> {
        if bound.attrs.kind != Kind::File || bound.binding.is_following() {
            return None;
        }
        let (binding, visible_bytes) = (bound.binding, bound.visible_bytes());
        let attrs = bound.attrs;
        let path = catalog.nodes.path(id);
        (attrs.size <= MAX_FILE_BYTES).then(|| Self {
            id,
            binding,
            key: FileKey::new(catalog.identity(), &path, &attrs),
            attrs,
            visible_bytes,
            path,
        })
    }

    pub fn blocks(&self) -> Range<u32> {
        blocks_of(0..self.attrs.size)
    }

    pub fn block_len(&self, index: u32) -> u32 {
        let bytes = bytes_of(index..index + 1, self.attrs.size);
        (bytes.end - bytes.start) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Ram,
    Disk,
}

/// A block, or a part of one, and where in its file it starts.
#[derive(Clone)]
pub struct Piece {
    pub start: u64,
    pub block: Block,
}

/// A block that is on its way into RAM.
#[derive(Default)]
struct Flight {
    /// They get None if a prefetch fails, and then fetch the block themselves.
    waiters: Vec<oneshot::Sender<Option<Result<Block>>>>,
    prefetch: bool,
    resident: bool,
    /// It is coming from the cache's own disk.
    from_disk: bool,
}

type Arrival = oneshot::Receiver<Option<Result<Block>>>;

/// Blocks that a reader waits for.
pub struct Demand<T> {
    /// What nobody had asked for yet.
    pub fetched_bytes: u64,
    pub waits_for_source: bool,
    pub blocks: T,
}

impl<T> Demand<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Demand<U> {
        Demand {
            fetched_bytes: self.fetched_bytes,
            waits_for_source: self.waits_for_source,
            blocks: change(self.blocks),
        }
    }
}

pub struct Fetcher {
    pub catalog: Arc<Catalog>,
    pub cache: Arc<Cache>,
    /// Locked before `flights`, which is locked before anything in the cache.
    oracle: Arc<Mutex<dyn Oracle>>,
    flights: Mutex<HashMap<BlockKey, Flight>>,
    pub parts: Arc<Parts>,
    link: Mutex<Link>,
    /// Readers' requests that are not late, and all of them.
    prompt_demands: Semaphore,
    demands: Semaphore,
    lateness: Lateness,
    runtime: Handle,
    /// Told whenever prefetch may be able to go on.
    pub wake: Notify,
    pub prefetched_bytes: Counter,
    pub late_bytes: Counter,
}

impl Fetcher {
    pub fn new(
        catalog: Arc<Catalog>,
        cache: Arc<Cache>,
        oracle: Arc<Mutex<dyn Oracle>>,
        bandwidth: Option<u64>,
    ) -> Arc<Self> {
        let affordable = (cache.ram_bytes() / 8 / CONNECTION_BYTES) as usize;
        let most = if catalog.lists_attrs() {
            MAX_REQUESTS
        } else {
            MAX_DIRECTORY_REQUESTS
        };
        let max_requests = (FREE_REQUESTS + affordable).min(most);
        // A read from a directory takes up to four round trips, where a store takes one.
        let first_requests = FIRST_REQUESTS * if catalog.lists_attrs() { 1 } else { 4 };
        Arc::new(Self {
            catalog,
            cache,
            oracle,
            flights: Mutex::default(),
            parts: Arc::default(),
            link: Mutex::new(Link::new(
                first_requests,
                max_requests,
                bandwidth,
                Instant::now(),
            )),
            prompt_demands: Semaphore::new(max_requests),
            demands: Semaphore::new(max_requests + MAX_LATE_REQUESTS),
            lateness: Lateness::default(),
            runtime: Handle::current(),
            wake: Notify::new(),
            prefetched_bytes: Counter::default(),
            late_bytes: Counter::default(),
        })
    }

    /// The block, if that takes no more than a read of the cache's disk, which happens on this thread.
    /// A block of which only a part is wanted stays in RAM, since the rest is likely to follow.
    pub fn cached(&self, sample: &Sample, index: u32, whole: bool) -> Option<(Block, Tier)> {
        let key = sample.key.block(index);
        if let Some(block) = self.cache.get(&key, sample.id) {
            return Some((block, Tier::Ram));
        }
        let block = self.cache.load(&key, |len| match whole {
            true => self.cache.free_buffer(len),
            false => self.cache.spare_buffer(len, &*self.oracle.lock()),
        });
        block.map(|block| (block, Tier::Disk))
    }

    pub fn is_here_or_coming(&self, sample: &Sample, index: u32) -> bool {
        let key = sample.key.block(index);
        self.cache.presence(&key, sample.id) != Presence::Missing || self.is_in_flight(&key)
    }

    /// Says which file each block from an earlier mount belongs to.
    pub fn recognise_blocks(&self) {
        let samples = (self.catalog.nodes.ids()).filter_map(|id| Sample::of(&self.catalog, id));
        self.cache
            .recognise(samples.map(|sample| (sample.id, sample.key)));
    }

    /// Starts to fetch whichever of `blocks` is None and not on its way yet.
    pub fn demand(
        self: &Arc<Self>,
        sample: &Sample,
        first: u32,
        mut blocks: Vec<Option<Block>>,
    ) -> Demand<impl Future<Output = Result<Vec<Block>>> + use<>> {
        let first_round = self.join(sample, first, &mut blocks);
        let (fetcher, sample, mut arrivals) = (self.clone(), sample.clone(), first_round.blocks);
        let filled = async move {
            while !arrivals.is_empty() {
                for (place, arrival) in arrivals {
                    blocks[place] = arrival.await.map_err(|_| stopping())?.transpose()?;
                }
                arrivals = fetcher.join(&sample, first, &mut blocks).blocks;
            }
            Ok(blocks.into_iter().flatten().collect())
        };
        Demand {
            fetched_bytes: first_round.fetched_bytes,
            waits_for_source: first_round.waits_for_source,
            blocks: filled,
        }
    }

    fn join(
        self: &Arc<Self>,
        sample: &Sample,
        first: u32,
        blocks: &mut [Option<Block>],
    ) -> Demand<Vec<(usize, Arrival)>> {
        let (mut arrivals, mut missing, mut waits_for_source) = (Vec::new(), Vec::new(), false);
        let mut flights = self.flights.lock();
        for (index, block) in (first..).zip(blocks).filter(|(_, block)| block.is_none()) {
            let key = sample.key.block(index);
            if !flights.contains_key(&key) {
                // It may have landed since the caller looked.
                *block = self.cache.get(&key, sample.id);
                if block.is_some() {
                    continue;
                }
                missing.push(index);
            }
            let flight = flights.entry(key).or_default();
            if flight.prefetch && !flight.from_disk && flight.waiters.is_empty() {
                self.late_bytes.add(sample.block_len(index).into());
            }
            waits_for_source |= !flight.from_disk;
            let (sender, arrival) = oneshot::channel();
            flight.waiters.push(sender);
            arrivals.push(((index - first) as usize, arrival));
        }
        drop(flights);
        for run in missing.chunk_by(|a, b| a + 1 == *b) {
            let blocks = run[0]..run[0] + run.len() as u32;
            let (fetcher, sample) = (self.clone(), sample.clone());
            self.runtime.spawn(async move {
                let reserve = || fetcher.reserve_for_reader(&sample, blocks);
                fetcher.fetch_for_reader(&sample, reserve).await;
            });
        }
        let bytes = missing
            .iter()
            .map(|&index| u64::from(sample.block_len(index)));
        Demand {
            fetched_bytes: bytes.sum(),
            waits_for_source,
            blocks: arrivals,
        }
    }

    fn reserve_for_reader(&self, sample: &Sample, blocks: Range<u32>) -> Option<VecDeque<Target>> {
        let mut targets = VecDeque::new();
        {
            let oracle = self.oracle.lock();
            let mut flights = self.flights.lock();
            for index in blocks.clone() {
                let len = sample.block_len(index);
                let Some(reservation) = self.cache.reserve(len, Claim::Demand, true, &*oracle)
                else {
                    break;
                };
                let flight = flights.entry(sample.key.block(index)).or_default();
                flight.resident = reservation.is_resident();
                targets.push_back(Target::Block(index, reservation));
            }
        }
        if targets.len() == blocks.len() {
            return Some(targets);
        }
        for index in blocks.skip(targets.len()) {
            self.fail_flight(sample, index, &out_of_memory());
        }
        for target in targets {
            self.fail(sample, target, &out_of_memory());
        }
        None
    }
}

fn out_of_memory() -> Error {
    Error::Failed("out of memory".into())
}

fn stopping() -> Error {
    Error::Unavailable("the daemon is stopping".into())
}
