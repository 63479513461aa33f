//! Brings a set of files to disk, after everyone else's reads, and proves that it is there.

use super::{Prefetcher, Receipt, bits::Bits, predictors::WarmUp, sweep::Sweep, wire};
use crate::{
    cache::BlockKey,
    catalog::{Caller, FileId, LONG_AGO, Moment},
    extents::padded,
    fetch::Sample,
    source::Kind,
};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use std::{sync::Arc, time::Duration};

const POLL: Duration = Duration::from_millis(10);
const BATCH: usize = 2048;
/// Times that the set is gone through without getting any further.
const ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WarmOptions {
    pub pin: bool,
    /// Fetch nothing, and only report.
    pub check: bool,
    /// Take as many of the first entries as fit, instead of failing.
    pub what_fits: bool,
    /// This node's number, from 0, and how many nodes there are.
    pub shard: Option<(u32, u32)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WarmProgress {
    /// False while files are still being found.
    pub listed: bool,
    pub files: u64,
    pub bytes: u64,
    pub cached_files: u64,
    pub cached_bytes: u64,
    /// Files at the end of the order that there is no room for.
    pub left_out: u64,
    pub paths: Receipt,
}

/// Ends a warm-up, also one whose caller has gone.
struct Running<'a>(&'a Prefetcher, Arc<[FileId]>);

impl Running<'_> {
    fn with_sweep<T>(&self, action: impl FnOnce(&mut Sweep) -> T) -> Option<T> {
        let mut predictors = self.0.predictors.lock();
        let own = predictors
            .warm_ups
            .iter_mut()
            .find(|w| Arc::ptr_eq(&w.files, &self.1));
        own.map(|warm_up| action(&mut warm_up.sweep))
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        (self.0.predictors.lock().warm_ups).retain(|w| !Arc::ptr_eq(&w.files, &self.1));
    }
}

impl Prefetcher {
    pub async fn warm(
        self: &Arc<Self>,
        caller: &Caller,
        base: FileId,
        body: &[u8],
        options: WarmOptions,
        report: &(dyn Fn(&WarmProgress) + Sync),
    ) -> Result<WarmProgress> {
        let catalog = &self.fetcher.catalog;
        let gather = |since| self.gather((caller, base), body, options, since, report);
        let (mut files, mut progress) = tokio::select! {
            biased;
            gathered = gather(catalog.horizon()) => gathered?,
            // What is cached can be checked and pinned by the names that are known.
            () = catalog.source.outage() => gather(LONG_AGO).await?,
        };
        if !options.check && !self.fits(&files, options).await {
            tokio::select! {
                biased;
                revalidated = self.revalidate_pins() => revalidated?,
                () = catalog.source.stalled() => {}
            }
        }
        self.measure(&mut files, options, &mut progress).await?;
        if options.check {
            self.count_cached(&files, &mut progress, |_| {}).await;
            return Ok(progress);
        }
        self.bring_to_disk(files, options, progress, report).await
    }

    /// False if pins may be what keeps some of `files` out.
    async fn fits(&self, files: &[FileId], options: WarmOptions) -> bool {
        let whole = WarmOptions {
            what_fits: false,
            ..options
        };
        self.fetcher.cache.stats().1.pinned_bytes == 0
            || (self
                .measure(&mut files.to_vec(), whole, &mut WarmProgress::default())
                .await)
                .is_ok()
    }

    pub(super) async fn bring_to_disk(
        &self,
        files: Vec<FileId>,
        options: WarmOptions,
        mut progress: WarmProgress,
        report: &(dyn Fn(&WarmProgress) + Sync),
    ) -> Result<WarmProgress> {
        let mut members = Bits::default();
        for file in &files {
            members.insert(file.0);
        }
        let running = Running(self, files.into());
        let (files, sweep) = (running.1.clone(), Sweep::default());
        self.predictors.lock().warm_ups.push(WarmUp {
            files,
            members,
            sweep,
        });
        let (cache, files) = (&self.fetcher.cache, &running.1);
        let (mut attempts, mut best) = (0, 0);
        loop {
            self.fetcher.wake.notify_one();
            self.await_sweep(&running, &mut progress, report).await;
            cache
                .sync()
                .await
                .context("cannot write to the cache disk")?;
            let Some((sample, block)) = self.count_cached(files, &mut progress, |_| {}).await
            else {
                break;
            };
            attempts = if progress.cached_bytes > best {
                1
            } else {
                attempts + 1
            };
            best = best.max(progress.cached_bytes);
            if attempts == ATTEMPTS {
                let path = String::from_utf8_lossy(&self.fetcher.catalog.nodes.path(sample.id))
                    .into_owned();
                let read = self.fetcher.demand(&sample, block, vec![None]).blocks;
                read.await
                    .with_context(|| format!("cannot read {path:?}"))?;
                bail!(
                    "the cache disk, which is {}, did not take {path:?}",
                    cache.stats().1.state
                );
            }
            running.with_sweep(|sweep| *sweep = Sweep::default());
        }
        if options.pin {
            self.count_cached(files, &mut progress, |key| cache.pin(key))
                .await;
            cache
                .sync()
                .await
                .context("cannot write to the cache disk")?;
        }
        Ok(progress)
    }

    /// The files that `body` names, each once, in order.
    async fn gather(
        &self,
        (caller, base): (&Caller, FileId),
        body: &[u8],
        options: WarmOptions,
        since: Moment,
        report: &(dyn Fn(&WarmProgress) + Sync),
    ) -> Result<(Vec<FileId>, WarmProgress)> {
        let catalog = &self.fetcher.catalog;
        let (nodes, mut progress) = (&catalog.nodes, WarmProgress::default());
        let len = wire::epoch_ends(body)?.pop().unwrap_or(0);
        (progress.paths.paths, progress.paths.resolved) = (len.into(), true);
        if let Some((index, count)) = options.shard {
            ensure!(
                index < count,
                "shard {index} of {count} does not exist: they count from 0"
            );
        }
        // By path, so that every node draws the same lines whatever it has listed.
        let is_ours = |&id: &FileId| {
            options.shard.is_none_or(|(index, count)| {
                let [a, b, c, d, ..] = *blake3::hash(&nodes.path(id)).as_bytes();
                u32::from_le_bytes([a, b, c, d]) % count == index
            })
        };
        let (mut files, mut seen, mut entries) = (Vec::new(), Bits::default(), wire::entries(body));
        loop {
            let batch: Vec<_> = entries.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                break;
            }
            let mut ids = Vec::new();
            for (entry, id) in batch
                .iter()
                .zip(self.find_all(caller, base, &batch, len > 256, false).await)
            {
                match id {
                    Some(dir) if nodes.kind(dir) == Kind::Directory => {
                        let found = |count| {
                            let files = (files.len() + ids.len() + count) as u64;
                            report(&WarmProgress {
                                files,
                                ..WarmProgress::default()
                            });
                        };
                        ids.append(&mut catalog.survey(caller, dir, since, &found).await?);
                    }
                    Some(file) => ids.push(file),
                    None => progress.paths.miss(entry.path),
                }
            }
            ids.retain(is_ours);
            let ids = catalog.confirm_all(ids, since).await?.into_iter();
            let named = ids
                .filter(|&id| nodes.kind(id) == Kind::File)
                .map(|id| nodes.origin(id));
            files.extend(named.filter(|file| seen.insert(file.0)));
            progress.files = files.len() as u64;
            report(&progress);
        }
        match progress.paths.missing == progress.paths.paths {
            true => Err(progress.paths.nothing_found()),
            false => Ok((files, progress)),
        }
    }

    /// Totals the set, and cuts it down or refuses it if it cannot fit beside what is pinned.
    async fn measure(
        &self,
        files: &mut Vec<FileId>,
        options: WarmOptions,
        progress: &mut WarmProgress,
    ) -> Result<()> {
        let cache = &self.fetcher.cache;
        let pinned = cache.stats().1.pinned_bytes;
        let mut own_pinned = 0;
        if pinned > 0 {
            for sample in self.samples(files) {
                let is_pinned = |&index: &u32| cache.stored(&sample.key.block(index)) == Some(true);
                let lens = sample
                    .blocks()
                    .filter(is_pinned)
                    .map(|index| sample.block_len(index));
                own_pinned += lens.map(|len| padded(len.into())).sum::<u64>();
                tokio::task::consume_budget().await;
            }
        }
        let others_pinned = pinned.saturating_sub(own_pinned);
        let room = cache.disk_bytes().saturating_sub(others_pinned);
        // Blocks of mixed sizes never pack without gaps.
        let room = if options.what_fits {
            room - room / 32
        } else {
            room
        };
        let (nodes, max_blocks) = (&self.fetcher.catalog.nodes, cache.max_blocks());
        let (mut needed, mut blocks, count) = (0u64, 0u64, files.len());
        files.retain(|&file| {
            let size = nodes
                .attrs(nodes.latest(file))
                .map_or(0, |attrs| attrs.size);
            needed = needed.saturating_add(padded(size));
            blocks += crate::cache::blocks_of(0..size).len() as u64;
            let is_taken = !options.what_fits || (needed <= room && blocks <= max_blocks);
            progress.bytes = progress
                .bytes
                .saturating_add(if is_taken { size } else { 0 });
            is_taken
        });
        (progress.files, progress.left_out) = (files.len() as u64, (count - files.len()) as u64);
        progress.listed = true;
        if options.check || options.what_fits {
            return Ok(());
        }
        let beside = match others_pinned {
            0 => String::new(),
            bytes => format!(" beside {} that is pinned", ByteSize(bytes)),
        };
        let (needed_size, room_size) = (ByteSize(needed), ByteSize(room));
        ensure!(
            needed <= room,
            "the set needs {needed_size} and the disk tier has room for {room_size}{beside}: raise --cache-size"
        );
        ensure!(
            blocks <= max_blocks,
            "the set has {blocks} blocks and there is memory to index {max_blocks}: raise --ram-size"
        );
        Ok(())
    }

    /// Waits until the sweep has ended or can get no further, and its fetches have landed.
    async fn await_sweep(
        &self,
        running: &Running<'_>,
        progress: &mut WarmProgress,
        report: &(dyn Fn(&WarmProgress) + Sync),
    ) {
        let (files, fetcher) = (&running.1, &self.fetcher);
        let mut shown = WarmProgress {
            cached_files: 0,
            cached_bytes: 0,
            ..progress.clone()
        };
        let (mut landed, mut block, mut stuck_polls) = (0, 0, 0);
        while landed < files.len() && stuck_polls < 100 {
            tokio::time::sleep(POLL).await;
            let (item, item_block) = running
                .with_sweep(|sweep| sweep.position())
                .unwrap_or_default();
            let before = (landed, block);
            let mut in_flight = false;
            while landed < files.len() && (landed as u32, block) < (item, item_block) && !in_flight
            {
                match self.samples(&files[landed..=landed]).next() {
                    Some(sample) if block < sample.blocks().end => {
                        in_flight = fetcher.is_in_flight(&sample.key.block(block));
                        if !in_flight {
                            shown.cached_bytes += u64::from(sample.block_len(block));
                            block += 1;
                        }
                    }
                    _ => (landed, block, shown.cached_files) = (landed + 1, 0, landed as u64 + 1),
                }
                tokio::task::consume_budget().await;
            }
            let is_moving =
                before != (landed, block) || fetcher.is_busy() || fetcher.cache.is_backed_up();
            stuck_polls = if is_moving { 0 } else { stuck_polls + 1 };
            report(&shown);
        }
    }

    /// Counts what is on disk, shows `visit` each such block, and returns the first that is not.
    async fn count_cached(
        &self,
        files: &[FileId],
        progress: &mut WarmProgress,
        visit: impl Fn(&BlockKey),
    ) -> Option<(Sample, u32)> {
        let mut first_missing = None;
        (progress.cached_files, progress.cached_bytes) = (0, 0);
        for sample in self.samples(files) {
            let mut is_whole = true;
            for index in sample.blocks() {
                let key = sample.key.block(index);
                if self.fetcher.cache.stored(&key).is_some() {
                    progress.cached_bytes += u64::from(sample.block_len(index));
                    visit(&key);
                } else {
                    is_whole = false;
                    first_missing.get_or_insert_with(|| (sample.clone(), index));
                }
            }
            progress.cached_files += u64::from(is_whole);
            tokio::task::consume_budget().await;
        }
        first_missing
    }

    /// The latest versions of those `files` that still exist.
    fn samples(&self, files: &[FileId]) -> impl Iterator<Item = Sample> {
        let catalog = &self.fetcher.catalog;
        let ids = files.iter().map(|&file| catalog.nodes.latest(file));
        ids.filter(|&id| !catalog.nodes.is_gone(id))
            .filter_map(|id| Sample::of(catalog, id))
    }
}
