//! The filesystem without the kernel: it opens and saves the layers below, and serves reads.
//!
//! Whatever can be answered from the cache is answered on the caller's thread. All else comes back
//! as a future, so that a slow source holds up nobody but those who wait for it.

mod counters;
mod floor;
mod follow;
mod jobs;
mod names;
mod opening;
pub mod overlay;
mod read;

pub use crate::catalog::Ownership;
pub use names::{DirEntry, Entry, Lookup};
pub use read::{Data, Outcome};

use crate::{
    cache::{Cache, disk},
    catalog::{Caller, Catalog, FileId, Lifetime},
    fetch::Fetcher,
    pool::Pool,
    prefetch::Prefetcher,
    source::Source,
    stats::{PrefetchStats, Stats},
};
use anyhow::{Context, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::{
    fs::File,
    io::BufReader,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// How often changed names are saved, for a mount that ends in a power cut.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);
/// Nobody waits longer for a disk to take the names.
const SAVE_TIMEOUT: Duration = Duration::from_secs(120);
const IDLE_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Options {
    pub ram_bytes: u64,
    /// Exists, is private, and is in use by no other process.
    pub cache_dir: PathBuf,
    /// 0 for no disk tier.
    pub disk_bytes: u64,
    /// None for indefinite.
    pub metadata_ttl: Option<Duration>,
    pub source_bandwidth: Option<u64>,
    pub snapshot: Option<PathBuf>,
    /// None for a source that has owners and modes of its own.
    pub ownership: Option<Ownership>,
    pub allow_other: bool,
}

/// Memory that one serving process leaves to the next. Both files are empty for the first.
pub struct Memory {
    pub catalog: File,
    pub plans: File,
}

pub struct Vfs {
    pub catalog: Arc<Catalog>,
    pub cache: Arc<Cache>,
    pub prefetcher: Arc<Prefetcher>,
    pub options: Options,
    pub jobs: jobs::Jobs,
    fetcher: Arc<Fetcher>,
    floor: floor::Floor,
    reads: counters::Counters,
    /// Inodes that the kernel holds, of those that this process gave it.
    held: AtomicU64,
    opening: opening::Opening,
    followed: Mutex<HashMap<FileId, Arc<tokio::sync::Mutex<follow::Known>>>>,
    runtime: tokio::runtime::Handle,
    saver: Pool,
    saved_changes: AtomicU64,
}

impl Vfs {
    /// Asks the source nothing.
    pub async fn open(source: Source, options: Options, memory: Memory) -> Result<Arc<Self>> {
        let disk = Arc::new(disk::Directory::new(options.cache_dir.clone()));
        Self::open_on(disk, source, options, memory)
    }

    /// Must be called within a runtime.
    pub fn open_on(
        disk: Arc<dyn disk::Disk>,
        source: Source,
        options: Options,
        memory: Memory,
    ) -> Result<Arc<Self>> {
        let lifetime = match (&options.snapshot, options.metadata_ttl) {
            (Some(_), _) => Lifetime::Frozen,
            (None, Some(ttl)) => Lifetime::For(ttl),
            (None, None) => Lifetime::Indefinite,
        };
        let saver = Pool::new("save", disk.threads().min(1));
        let catalog = Catalog::open(source, memory.catalog, lifetime, options.ownership)
            .context("cannot set up the catalog")?;
        let is_first_process = catalog.nodes.len() == 1 && !catalog.nodes.is_bound(FileId::ROOT);
        let cache = Cache::open(options.ram_bytes, disk, options.disk_bytes)?;
        if is_first_process && catalog.is_of_another_source(cache.saved_names()) {
            cache.mark_mixed();
        }
        match &options.snapshot {
            _ if !is_first_process => {}
            Some(path) => (File::open(path).map_err(Into::into))
                .and_then(|file| catalog.load(BufReader::new(file)))
                .with_context(|| format!("cannot use the snapshot {}", path.display()))?,
            // Saved names only save time, so whatever part of them can be read will do.
            None => drop(catalog.load(cache.saved_names())),
        }
        catalog.expect_root();
        let prefetcher = Prefetcher::start(
            catalog.clone(),
            cache.clone(),
            options.source_bandwidth,
            memory.plans,
        );
        let vfs = Arc::new(Self {
            jobs: jobs::Jobs::default(),
            fetcher: prefetcher.fetcher.clone(),
            floor: floor::Floor::new(cache.ram_bytes() + cache.disk_bytes()),
            saved_changes: AtomicU64::new(if is_first_process { 0 } else { u64::MAX }),
            catalog,
            cache,
            prefetcher,
            options,
            reads: counters::Counters::default(),
            held: AtomicU64::new(0),
            opening: opening::Opening::default(),
            followed: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
            saver,
        });
        let recogniser = vfs.fetcher.clone();
        vfs.saver.spawn(move || recogniser.recognise_blocks());
        tokio::spawn(vfs.clone().save_now_and_then());
        Ok(vfs)
    }

    async fn save_now_and_then(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            self.save_names().await;
        }
    }

    pub async fn save_names(self: &Arc<Self>) {
        let vfs = self.clone();
        let saved = self.saver.run(move || {
            let changes = vfs.catalog.changes();
            if vfs.saved_changes.load(Relaxed) == changes {
                return;
            }
            let saved = vfs.cache.save_names(|file| vfs.catalog.save(file));
            if let Err(error) = &saved {
                tracing::info!("not every name was saved for the next mount: {error}");
            }
            // After a failure of the disk, the next save tries again. Names that do not fit in
            // the cache would not fit then either.
            if saved
                .err()
                .is_none_or(|error| error.kind() == std::io::ErrorKind::FileTooLarge)
            {
                vfs.saved_changes.store(changes, Relaxed);
            }
        });
        let _ = tokio::time::timeout(SAVE_TIMEOUT, saved).await;
    }

    /// Saves what is only in RAM, and the names. It never waits for the source, and reads go on.
    pub async fn close(self: &Arc<Self>) {
        self.prefetcher.keep_plans();
        self.prefetcher.end_old_pins().await;
        self.prefetcher.save_ram();
        self.save_names().await;
        if let Err(error) = self.cache.sync().await {
            tracing::warn!("the cache may not have been saved in full: {error}");
        }
    }

    /// Drops and unpins what is cached at and beneath `ids`, and returns its bytes.
    pub async fn evict(self: &Arc<Self>, ids: Vec<FileId>) -> Result<u64> {
        let vfs = self.clone();
        let evicted = self.saver.run(move || {
            let nodes = &vfs.catalog.nodes;
            let unwanted: foldhash::HashSet<_> = ids.iter().map(|&id| nodes.origin(id)).collect();
            let is_unwanted = |id| {
                nodes
                    .ancestry(id)
                    .any(|id| unwanted.contains(&nodes.origin(id)))
            };
            let everything = unwanted.contains(&FileId::ROOT);
            vfs.fetcher.recognise_blocks();
            let bytes = vfs
                .cache
                .evict(|id| everything || (id != FileId::NONE && is_unwanted(id)));
            // Dropping a page waits for a read of it, so files with such reads come later.
            let ids = nodes
                .ids()
                .filter(|&id| nodes.is_held(id) && (everything || is_unwanted(id)));
            let (busy, idle): (Vec<_>, _) = ids.partition(|&id| vfs.reads.is_waiting(id));
            vfs.catalog.drop_pages(idle.into_iter());
            vfs.drop_pages_when_idle(busy);
            bytes
        });
        let bytes = evicted.await;
        self.cache
            .sync()
            .await
            .context("cannot write to the cache disk")?;
        Ok(bytes)
    }

    fn drop_pages_when_idle(self: &Arc<Self>, mut ids: Vec<FileId>) {
        let vfs = self.clone();
        self.runtime.spawn(async move {
            while !ids.is_empty() {
                tokio::time::sleep(IDLE_POLL).await;
                let idle = ids.extract_if(.., |&mut id| !vfs.reads.is_waiting(id));
                vfs.catalog.drop_pages(idle);
            }
        });
    }

    pub fn stats(&self) -> Stats {
        self.stats_for(&Caller::operator(0))
    }

    pub fn stats_for(&self, caller: &Caller) -> Stats {
        let (ram, disk, prefetch) = self.cache.stats();
        let mut stats = Stats {
            pid: std::process::id(),
            source: self.catalog.source.stats(),
            reads: self.reads.stats(),
            floor_bytes: self.floor.bytes(),
            prefetch: PrefetchStats {
                bytes: self.fetcher.prefetched_bytes.get(),
                late_bytes: self.fetcher.late_bytes.get(),
                used_bytes: prefetch.used_bytes + self.fetcher.parts.used_bytes.get(),
                wasted_bytes: prefetch.wasted_bytes + self.fetcher.parts.wasted_bytes.get(),
            },
            ram,
            disk,
            catalog: self.catalog.stats(),
            ..Stats::default()
        };
        self.prefetcher.add_stats(&mut stats, caller);
        stats
    }
}
