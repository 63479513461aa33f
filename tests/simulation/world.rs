//! A store behind a slow link, the filesystem over it, and readers that check every byte.

use crate::disk::MemoryDisk;
use aicache::{
    catalog::{Caller, FileId},
    prefetch::wire,
    source::{Attrs, Backend, Cursor, Entry, Error, Kind, Page, Result, Source, Version},
    vfs::{Memory, Options, Ownership, Vfs},
};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};
use tokio::time::{Instant, sleep, sleep_until};

pub const MIB: u64 = 1 << 20;
pub const SAMPLE_BYTES: u64 = 114_660;
pub const RATE: f64 = 100e6;
const LATENCY: Duration = Duration::from_millis(20);
const DIRS: usize = 10;
const READ_BYTES: u64 = 128 << 10;
const PATTERN_BYTES: usize = 1_000_003;

/// The files and byte ranges that one index of a dataset reads.
pub type Sample = Vec<(usize, Range<u64>)>;

pub struct Store {
    pub count: usize,
    /// The size of the first file, which is that of all in a store of equal samples.
    pub size: u64,
    /// Each file's path and size.
    pub files: Vec<(String, u64)>,
    numbers: BTreeMap<String, usize>,
    /// In bytes a second.
    rate: f64,
    pattern: Bytes,
    /// When the link is next free, and how many bytes it has carried.
    link: Mutex<(Instant, u64)>,
}

/// Generators whose seeds are neighbours give related numbers, so the seed is mixed first.
pub fn rng(seed: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(seed).fork()
}

pub fn path(sample: usize) -> String {
    format!("{}/{sample:06}", sample % DIRS)
}

impl Store {
    pub fn new(count: usize, size: u64) -> Arc<Self> {
        Self::of(
            (0..count).map(|sample| (path(sample), size)).collect(),
            RATE,
        )
    }

    pub fn of(files: Vec<(String, u64)>, rate: f64) -> Arc<Self> {
        let mut pattern = vec![0; PATTERN_BYTES + READ_BYTES as usize];
        // The stored caches hold these bytes, so they must never change.
        blake3::Hasher::new()
            .finalize_xof()
            .fill(&mut pattern[..PATTERN_BYTES]);
        pattern.copy_within(..READ_BYTES as usize, PATTERN_BYTES);
        let link = Mutex::new((Instant::now(), 0));
        Arc::new(Self {
            count: files.len(),
            size: files[0].1,
            numbers: files.iter().map(|file| file.0.clone()).zip(0..).collect(),
            files,
            rate,
            pattern: pattern.into(),
            link,
        })
    }

    pub fn total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.1).sum()
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.link.lock().1
    }

    pub fn shuffled(&self, seed: u64) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.count).collect();
        rng(seed).shuffle(&mut order);
        order
    }

    /// A sample that is the whole of each of `files`.
    pub fn whole(&self, files: impl IntoIterator<Item = usize>) -> Sample {
        let whole = |file: usize| (file, 0..self.files[file].1);
        files.into_iter().map(whole).collect()
    }

    fn content(&self, sample: usize, bytes: Range<u64>) -> Bytes {
        let start = (sample * 7919 + bytes.start as usize) % PATTERN_BYTES;
        self.pattern
            .slice(start..start + (bytes.end - bytes.start) as usize)
    }

    fn number(&self, path: &str) -> Option<usize> {
        self.numbers.get(path).copied()
    }

    /// Any path that is not a file's is a directory's.
    fn attrs(&self, path: &str) -> Attrs {
        let (kind, size) = match self.number(path) {
            Some(number) => (Kind::File, self.files[number].1),
            None => (Kind::Directory, 0),
        };
        Attrs {
            kind,
            size,
            version: Version(vec![1]),
            ..Attrs::default()
        }
    }
}

pub struct Remote(pub Arc<Store>);

#[async_trait::async_trait]
impl Backend for Remote {
    fn name(&self) -> &str {
        "simulated"
    }

    fn lists_attrs(&self) -> bool {
        true
    }

    async fn list(&self, dir: &[u8], _: Cursor) -> Result<Page> {
        sleep(LATENCY).await;
        let prefix = match dir {
            [] => String::new(),
            _ => format!("{}/", String::from_utf8_lossy(dir)),
        };
        let paths = self.0.numbers.range(prefix.clone()..);
        let names: BTreeSet<_> = paths
            .map_while(|(path, _)| path.strip_prefix(&prefix)?.split('/').next())
            .collect();
        let mut page = Page::default();
        for name in names {
            let attrs = self.0.attrs(&format!("{prefix}{name}"));
            page.entries.push(&Entry {
                name: name.as_bytes(),
                kind: attrs.kind,
                attrs: Some(attrs),
            });
        }
        Ok(page)
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        sleep(LATENCY).await;
        Ok(self.0.attrs(&String::from_utf8_lossy(path)))
    }

    /// The first byte comes after the latency, and the rest take turns on the link.
    async fn read(
        &self,
        path: &[u8],
        _: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let sample = self.0.number(&String::from_utf8_lossy(path));
        let sample = sample.ok_or(Error::NotFound)?;
        sleep(LATENCY).await;
        let (store, first) = (
            self.0.clone(),
            self.0.content(sample, range.start..range.start + 1),
        );
        store.link.lock().1 += 1;
        let rest = stream::iter((range.start + 1..range.end).step_by(READ_BYTES as usize)).then(
            move |start| {
                let chunk = store.content(sample, start..range.end.min(start + READ_BYTES));
                let mut link = store.link.lock();
                // Timers round up to a millisecond, which must not count as an idle link.
                let free = link.0.max(Instant::now() - Duration::from_millis(1));
                *link = (
                    free + Duration::from_secs_f64(chunk.len() as f64 / store.rate),
                    link.1 + chunk.len() as u64,
                );
                let arrival = link.0;
                async move {
                    sleep_until(arrival).await;
                    Ok(chunk)
                }
            },
        );
        Ok(stream::iter([Ok(first)]).chain(rest).boxed())
    }
}

/// How one epoch's readers behave.
#[derive(Clone, Copy)]
pub struct Job {
    pub workers: usize,
    pub batch: usize,
    /// Its workers' thread ids start here.
    pub first_thread: u32,
    /// Spent on each batch.
    pub compute: Duration,
    /// The share of samples that the page cache serves, so that the filesystem sees nothing of them.
    pub hidden: f64,
}

pub const JOB: Job = Job {
    workers: 4,
    batch: 32,
    first_thread: 100,
    compute: Duration::from_millis(2),
    hidden: 0.0,
};

#[derive(Debug, Default)]
pub struct Epoch {
    pub seconds: f64,
    /// These two are shares of the dataset.
    pub fetched: f64,
    pub written: f64,
    pub waited_seconds: f64,
}

/// A sample, and perhaps a range of its bytes.
type Planned = (usize, Option<Range<u64>>);

pub struct World {
    pub store: Arc<Store>,
    pub disk: Arc<MemoryDisk>,
    pub vfs: Arc<Vfs>,
}

impl World {
    /// 2,000 samples, and tiers that hold `share` of them.
    pub fn holding(share: f64) -> Self {
        Self::holding_of(Store::new(2000, SAMPLE_BYTES), share)
    }

    pub fn holding_of(store: Arc<Store>, share: f64) -> Self {
        let bytes = (store.total_bytes() as f64 * share) as u64;
        let ram_bytes = (bytes / 2).min(32 * MIB);
        Self::new(store, ram_bytes, bytes - ram_bytes, Arc::default())
    }

    pub fn new(store: Arc<Store>, ram_bytes: u64, disk_bytes: u64, disk: Arc<MemoryDisk>) -> Self {
        Self::try_new(store, ram_bytes, disk_bytes, disk).unwrap()
    }

    pub fn try_new(
        store: Arc<Store>,
        ram_bytes: u64,
        disk_bytes: u64,
        disk: Arc<MemoryDisk>,
    ) -> anyhow::Result<Self> {
        fastrand::seed(0);
        let options = Options {
            ram_bytes,
            cache_dir: Default::default(),
            disk_bytes,
            metadata_ttl: Some(Duration::from_secs(60)),
            source_bandwidth: None,
            snapshot: None,
            ownership: Some(Ownership {
                uid: 0,
                gid: 0,
                file_mode: 0o644,
                dir_mode: 0o755,
            }),
            allow_other: false,
        };
        let memory = Memory {
            catalog: tempfile::tempfile()?,
            plans: tempfile::tempfile()?,
        };
        let source = Source::new(Arc::new(Remote(store.clone())), Duration::from_secs(600));
        let vfs = Vfs::open_on(disk.clone(), source, options, memory)?;
        Ok(Self { store, disk, vfs })
    }

    pub async fn plan(&self, name: &str, epochs: &[&[usize]]) {
        let whole = |epoch: &&[usize]| epoch.iter().map(|&sample| (sample, None)).collect();
        self.plan_as(0, name, &epochs.iter().map(whole).collect::<Vec<_>>())
            .await;
    }

    pub async fn plan_as(&self, uid: u32, name: &str, epochs: &[Vec<Planned>]) {
        let mut body = Vec::new();
        for epoch in epochs {
            for (sample, bytes) in epoch.iter().cloned() {
                wire::Entry {
                    path: self.store.files[sample].0.as_bytes(),
                    bytes,
                }
                .encode(&mut body);
            }
            wire::end_epoch(&mut body);
        }
        let plan = self.vfs.prefetcher.plan(
            Caller::operator(uid),
            FileId::ROOT,
            Some(name.into()),
            body.into(),
        );
        assert_eq!(plan.await.unwrap().missing, 0);
    }

    /// Reads as the kernel would, a block's length at a time.
    pub async fn read(&self, sample: usize, bytes: Range<u64>, thread: u32) {
        let mut id = FileId::ROOT;
        let (path, size) = &self.store.files[sample];
        for name in path.split('/') {
            id = self.vfs.catalog.lookup(id, name.as_bytes()).await.unwrap();
        }
        // As Python does, which gives prefetch a turn between the open and the read.
        if bytes == (0..*size) && thread.is_multiple_of(2) {
            self.vfs
                .opened(id, aicache::catalog::Requester::root(thread));
            tokio::task::yield_now().await;
        }
        for start in bytes.clone().step_by(READ_BYTES as usize) {
            let end = bytes.end.min(start + READ_BYTES);
            let data = self
                .vfs
                .read(
                    id,
                    start,
                    (end - start) as u32,
                    aicache::catalog::Requester::root(thread),
                )
                .finish()
                .await
                .unwrap();
            let (read, expected) = (
                data.slices().collect::<Vec<_>>().concat(),
                self.store.content(sample, start..end),
            );
            assert!(read == expected, "sample {sample} is wrong at {start}");
            tokio::task::yield_now().await;
        }
    }

    /// Reads the files of `order` whole.
    pub async fn epoch(&self, order: &[usize], job: Job) -> Epoch {
        let samples: Vec<_> = order.iter().map(|&file| self.store.whole([file])).collect();
        self.read_samples(&samples, job).await
    }

    /// Batch `k` goes to worker `k % workers`.
    pub async fn read_samples(&self, order: &[Sample], job: Job) -> Epoch {
        let work = |worker: usize| async move {
            let mut rng = rng(worker as u64);
            for batch in order.chunks(job.batch).skip(worker).step_by(job.workers) {
                let seen = batch.iter().filter(|_| rng.f64() >= job.hidden);
                for (file, bytes) in seen.flatten() {
                    self.read(*file, bytes.clone(), job.first_thread + worker as u32)
                        .await;
                }
                sleep(job.compute).await;
            }
        };
        self.measure(join_all((0..job.workers).map(work))).await
    }

    pub async fn measure(&self, work: impl Future) -> Epoch {
        let (start, before) = (
            Instant::now(),
            (self.store.fetched_bytes(), self.vfs.stats()),
        );
        work.await;
        let (total, stats) = (self.store.total_bytes() as f64, self.vfs.stats());
        Epoch {
            seconds: start.elapsed().as_secs_f64(),
            fetched: (self.store.fetched_bytes() - before.0) as f64 / total,
            written: (stats.disk.written_bytes - before.1.disk.written_bytes) as f64 / total,
            waited_seconds: stats.reads.waited_seconds - before.1.reads.waited_seconds,
        }
    }

    /// The share of the link that an epoch would have used had it fetched `share` of the dataset.
    pub fn speed(&self, epoch: &Epoch, share: f64) -> f64 {
        let speed = share * self.store.total_bytes() as f64 / self.store.rate / epoch.seconds;
        println!("{speed:.3} of the link at {share:.3}: {epoch:.3?}");
        speed
    }
}
