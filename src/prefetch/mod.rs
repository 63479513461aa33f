//! What is wanted, and how soon: plans, passes and streams, and the loop that fetches for them.
//!
//! Nothing here can change what a read returns. A wrong prediction costs time only.

mod bits;
mod intake;
mod item;
mod keep;
mod loaders;
mod order;
mod passes;
mod pins;
mod plan;
mod plans;
mod predictors;
mod reads;
mod recording;
mod stream;
mod sweep;
mod warm;
pub mod wire;

pub use intake::Receipt;
pub use item::Item;
pub use reads::Read;
pub use recording::Start;
pub use warm::{WarmOptions, WarmProgress};

use crate::{
    cache::{Cache, Claim},
    catalog::{Caller, Catalog, FileId, LONG_AGO},
    fetch::{Fetcher, Progress, Sample},
    pool::Pool,
    source::Kind,
    stats::{LoaderStats, Stats},
};
use parking_lot::Mutex;
use predictors::{Predictors, Step};
use recording::Recorder;
use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};
use tokio::time::Instant;

const TICK: Duration = Duration::from_millis(50);
/// Guesses go by the clock. Sent on a hit, they would share the link with that reader's next miss.
const GUESS_TICK: Duration = Duration::from_millis(3);
const IDLE_TICK: Duration = Duration::from_secs(5);
/// Steps taken before the predictors' lock is let go.
const ROUND_STEPS: usize = 128;

pub struct Prefetcher {
    pub fetcher: Arc<Fetcher>,
    predictors: Arc<Mutex<Predictors>>,
    /// Reads that found the predictors locked. No reader waits for them.
    inbox: Mutex<Vec<Read>>,
    recorder: Mutex<Recorder>,
    /// Whether the recorder logs any thread. Otherwise reads do not take its lock.
    is_logging: AtomicBool,
    /// Holds the plans for the next serving process.
    memory: Mutex<File>,
    keeper: Pool,
    /// How many versions had ended when the pins were last gone through.
    pins_checked_at: AtomicU64,
}

impl Prefetcher {
    /// Takes over the plans that an earlier serving process left in `memory`.
    pub fn start(
        catalog: Arc<Catalog>,
        cache: Arc<Cache>,
        bandwidth: Option<u64>,
        memory: File,
    ) -> Arc<Self> {
        let predictors = Predictors::new(catalog.clone(), cache.ram_bytes(), cache.disk_bytes());
        let recorder = Recorder::new(cache.ram_bytes() / 4);
        let threads = cache.disk_threads().min(1);
        let predictors = Arc::new(Mutex::new(predictors));
        let prefetcher = Arc::new(Self {
            fetcher: Fetcher::new(catalog, cache, predictors.clone(), bandwidth),
            predictors,
            inbox: Mutex::default(),
            recorder: Mutex::new(recorder),
            is_logging: AtomicBool::new(false),
            memory: Mutex::new(memory),
            keeper: Pool::new("keep-plans", threads),
            pins_checked_at: AtomicU64::new(0),
        });
        tokio::spawn(prefetcher.clone().restore_plans());
        tokio::spawn(prefetcher.clone().run());
        tokio::spawn(prefetcher.clone().end_pins_now_and_then());
        prefetcher
    }

    /// Shows the predictors a read by `uid`.
    pub fn note(&self, read: Read, uid: u32) {
        if self.is_logging.load(Relaxed) {
            let nodes = &self.fetcher.catalog.nodes;
            let file_bytes = || nodes.attrs(read.id).map_or(0, |attrs| attrs.size);
            let mut recorder = self.recorder.lock();
            let nanos = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            recorder.log(uid, &read, file_bytes, nanos);
        }
        let due = match self.predictors.try_lock() {
            Some(mut predictors) => {
                self.drain_inbox(&mut predictors) | predictors.observe(&read, Instant::now())
            }
            None => {
                self.inbox.lock().push(read);
                true
            }
        };
        if due {
            self.fetcher.wake.notify_one();
        }
    }

    fn drain_inbox(&self, predictors: &mut Predictors) -> bool {
        let reads = std::mem::take(&mut *self.inbox.lock());
        let observe = |due, read| due | predictors.observe(read, Instant::now());
        reads.iter().fold(false, observe)
    }

    async fn run(self: Arc<Self>) {
        loop {
            let written = self.fetcher.cache.written.notified();
            let Some(pause) = self.round() else {
                tokio::task::yield_now().await;
                continue;
            };
            let deadline = Instant::now() + pause;
            let deadline = self
                .fetcher
                .capped_until()
                .map_or(deadline, |at| at.min(deadline));
            tokio::select! {
                biased;
                () = self.fetcher.wake.notified() => {}
                () = written, if self.fetcher.cache.is_backed_up() => {}
                () = tokio::time::sleep_until(deadline) => {}
            }
        }
    }

    /// Starts what there is room for. Returns how long the next round can wait, if at all.
    fn round(self: &Arc<Self>) -> Option<Duration> {
        let (fetcher, now) = (&self.fetcher, Instant::now());
        let mut predictors = self.predictors.lock();
        self.drain_inbox(&mut predictors);
        if predictors.tick(TICK, fetcher, now) {
            let mut recorder = self.recorder.lock();
            recorder.drop_lapsed(now);
            self.is_logging.store(recorder.is_logging(), Relaxed);
            predictors.recorded_bytes = recorder.bytes();
        }
        predictors.start_round(now);
        // Each plan may take a step only to find that it is stalled.
        let steps = ROUND_STEPS + predictors.plans.cursors();
        let ended = (0..steps).any(|_| match predictors.next(|depth| fetcher.has_room(depth)) {
            Step::Fetch(turn, request) => {
                let mut parts = Vec::new();
                let progress = match Sample::of(&fetcher.catalog, request.id) {
                    Some(sample) => {
                        fetcher.prefetch(&sample, &request.want, &*predictors, &mut parts)
                    }
                    None => Progress::past(&request.want),
                };
                predictors.advance(turn, progress, parts);
                false
            }
            Step::Again => false,
            Step::Done => true,
        });
        for id in predictors.confirming.new.drain(..) {
            tokio::spawn(self.clone().confirm(id));
        }
        for (pass, root) in predictors.passes.start_walks(now) {
            tokio::spawn(self.clone().walk(pass, root));
        }
        fetcher.cache.plan_bytes.store(predictors.bytes(), Relaxed);
        let pause = match predictors.is_busy() {
            true if predictors.is_guessing() => GUESS_TICK,
            true => TICK,
            false => IDLE_TICK,
        };
        if std::mem::take(&mut predictors.plans.changed) {
            drop(predictors);
            let prefetcher = self.clone();
            self.keeper.spawn(move || prefetcher.keep_plans());
        }
        ended.then_some(pause)
    }

    async fn confirm(self: Arc<Self>, id: FileId) {
        let catalog = &self.fetcher.catalog;
        catalog
            .confirm_unless_hung(id, catalog.early_horizon())
            .await;
        self.predictors.lock().confirming.under_way.remove(&id);
        self.fetcher.wake.notify_one();
    }

    /// Lists the subtree of a pass, no faster than its reads warrant and only while they go on.
    async fn walk(self: Arc<Self>, pass: u64, root: FileId) {
        let (catalog, this) = (&self.fetcher.catalog, &self);
        let visit = |children: Vec<FileId>| async move {
            let nodes = &catalog.nodes;
            let files = children
                .into_iter()
                .filter(|&id| nodes.kind(id) == Kind::File);
            let mut files: Vec<_> = files.map(|id| nodes.origin(id)).collect();
            loop {
                let (files, now) = (std::mem::take(&mut files), Instant::now());
                let goes_on = (this.predictors.lock().passes).add_listed(pass, &files, nodes, now);
                let Some(goes_on) = goes_on else {
                    return Ok(false);
                };
                if goes_on {
                    this.fetcher.wake.notify_one();
                    return Ok(true);
                }
                tokio::time::sleep(TICK * 4).await;
            }
        };
        let walked = catalog.walk(root, LONG_AGO, |_| true, visit).await;
        self.predictors.lock().passes.end_walk(pass, walked.is_ok());
    }

    /// False if `uid` has no plan of that name.
    pub fn report_position(&self, uid: u32, name: &str, position: u64) -> bool {
        let position = u32::try_from(position).unwrap_or(u32::MAX);
        let mut predictors = self.predictors.lock();
        let plan = predictors.plans.by_name(uid, name);
        let known = plan
            .map(|plan| plan.report(position, Instant::now()))
            .is_some();
        self.fetcher.wake.notify_one();
        known
    }

    pub fn forget_plan(&self, uid: u32, name: &str) {
        let plan = self.predictors.lock().plans.remove(uid, name);
        self.fetcher.wake.notify_one();
        drop(plan);
    }

    /// Keeps what the client in `process` says of one of its loaders.
    pub fn describe_loader(&self, loader: LoaderStats, process: Option<u32>) {
        self.predictors
            .lock()
            .plans
            .loaders
            .describe(loader, process);
    }

    /// Learns what the samples in `starts` read, from the log of `reader`, a user and a thread.
    pub fn record(
        &self,
        reader: (u32, u32),
        dataset: String,
        starts: &[Start],
    ) -> anyhow::Result<()> {
        let mut recorder = self.recorder.lock();
        self.is_logging.store(true, Relaxed);
        recorder.record(reader, dataset, starts, Instant::now())
    }

    pub fn recall(&self, uid: u32, dataset: String, indices: &[u64]) -> Vec<Vec<Item>> {
        // Readers wait for the recorder's lock, so it is let go between chunks.
        let recall = |chunk| {
            self.recorder
                .lock()
                .recall(uid, dataset.clone(), chunk, Instant::now())
        };
        indices.chunks(1024).flat_map(recall).collect()
    }

    /// Sends the blocks that are only in RAM to disk, as far as there is room.
    pub fn save_ram(&self) {
        let cache = &self.fetcher.cache;
        for key in cache.only_in_ram() {
            cache.persist(&key, Claim::Save, &*self.predictors.lock());
        }
    }

    /// Fills in what the predictors know. Users other than the operator see their own plans alone.
    pub fn add_stats(&self, stats: &mut Stats, caller: &Caller) {
        let (nodes, now) = (&self.fetcher.catalog.nodes, Instant::now());
        let mut predictors = self.predictors.lock();
        self.drain_inbox(&mut predictors);
        let counts = &predictors.counts;
        (stats.reads.planned, stats.reads.planned_misses) =
            (counts.planned_reads, counts.planned_misses);
        let may_see = |uid| caller.is_operator || uid == caller.uid;
        let plans = predictors.plans.all.iter();
        stats.plans = (plans.filter(|plan| may_see(plan.label.uid)))
            .map(|plan| plan.stats(nodes, predictors.cache_bytes, now))
            .collect();
        stats.loaders = predictors
            .plans
            .loader_stats()
            .filter(|it| may_see(it.uid))
            .collect();
        if caller.is_operator {
            stats.passes = predictors.passes.stats(nodes, now);
        }
    }
}
