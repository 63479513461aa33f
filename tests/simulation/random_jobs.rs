//! Guessing never costs more than it saves: on any job with no plan, traffic stays within 1.15
//! times that of a cache that keeps a fixed share and prefetches nothing.
//!
//! `AICACHE_SEEDS=100..400` runs other seeds than the usual ones.

use crate::world::{Job, MIB, RATE, Sample, Store, World, rng};
use aicache::cache::{BLOCK_BYTES, blocks_of, bytes_of, policy::Window};
use fastrand::Rng;
use futures_util::future::join_all;
use std::{collections::HashSet, ops::Range, sync::Arc, time::Duration};

const SEEDS: Range<u64> = 0..5;
const KIB: u64 = 1 << 10;
/// Epochs that fill the cache and show what the job does, and those that are then measured.
const EPOCHS: (u64, u64) = (4, 3);

/// Which samples an epoch reads.
#[derive(Clone, Copy, Debug)]
enum Sampler {
    Shuffle,
    InOrder,
    /// One of this many ranks, which gets another part in each epoch.
    Rank(usize),
    /// The same percentage of the samples in each epoch, or another one each time.
    Subset(usize),
    Dropping(usize),
    Replacement,
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    /// This many files a sample, in subtrees of their own or beside each other.
    Files {
        parts: usize,
        are_apart: bool,
    },
    /// The first part of each of many files.
    Heads,
    Records {
        shards: usize,
    },
}

#[derive(Debug)]
struct Dataset {
    layout: Layout,
    sampler: Sampler,
    /// The mean size of a sample's first file or of a record, and how far sizes stray from it.
    size: u64,
    spread: f64,
    workers: usize,
    batch: usize,
    /// Between batches. Workers have no barrier, so they drift apart.
    compute: Duration,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Dataset {
    fn new(rng: &mut Rng) -> Self {
        let (parts, are_apart) = (rng.usize(1..=3), rng.bool());
        let files = Layout::Files { parts, are_apart };
        let shards = pick(rng, &[1, 3, 24]);
        let records = Layout::Records { shards };
        let (ranks, percent) = (pick(rng, &[2, 3, 4]), rng.usize(30..100));
        Self {
            layout: pick(rng, &[files, files, files, records, records, Layout::Heads]),
            sampler: pick(
                rng,
                &[
                    Sampler::Shuffle,
                    Sampler::Shuffle,
                    Sampler::InOrder,
                    Sampler::Rank(ranks),
                    Sampler::Subset(percent),
                    Sampler::Dropping(percent),
                    Sampler::Replacement,
                ],
            ),
            size: pick(rng, &[40 * KIB, 114_660, 114_660, 300 * KIB, 700 * KIB]),
            spread: pick(rng, &[0.0, 0.3, 0.9]),
            workers: pick(rng, &[1, 4, 4, 16]),
            batch: pick(rng, &[1, 8, 32]),
            compute: Duration::from_millis(pick(rng, &[0, 2, 40])),
        }
    }

    /// Adds about `bytes` of samples under `root` to `files`, and perhaps files that are never read.
    fn generate(
        &self,
        root: &str,
        bytes: u64,
        files: &mut Vec<(String, u64)>,
        rng: &mut Rng,
    ) -> Vec<Sample> {
        let sizes = [self.size, pick(rng, &[200, 9000, self.size]), 200];
        let (classes, has_unread) = (pick(rng, &[1, 2, 10]), rng.bool());
        let extensions = pick(
            rng,
            &[[".jpg", ".png", ".txt"], ["_a.npy", "_b.npy", "_c.npy"]],
        );
        let mut draw =
            |mean: u64| (mean as f64 * (1.0 + self.spread * (2.0 * rng.f64() - 1.0))) as u64;
        let (mut samples, mut total, first) = (Vec::new(), 0, files.len());
        if let Layout::Records { shards } = self.layout {
            files.extend((0..shards).map(|shard| (format!("{root}/{shard:03}.rec"), 0)));
        }
        while total < bytes {
            let (number, mut sample) = (samples.len(), Sample::new());
            let name = format!("{}/{number:05}", number % classes);
            match self.layout {
                Layout::Files { parts, are_apart } => {
                    for part in 0..parts {
                        let (dir, size) = (if are_apart { part } else { 0 }, draw(sizes[part]));
                        sample.push((files.len(), 0..size));
                        files.push((format!("{root}/{dir}/{name}{}", extensions[part]), size));
                    }
                }
                Layout::Heads => {
                    let len = draw(self.size);
                    sample.push((files.len(), 0..len));
                    files.push((format!("{root}/0/{name}.mp4"), 8 * len));
                }
                Layout::Records { shards } => {
                    let shard = first + number % shards;
                    let start = files[shard].1;
                    files[shard].1 += draw(self.size);
                    sample.push((shard, start..files[shard].1));
                }
            }
            if has_unread && number % 2 == 0 {
                files.push((format!("{root}/test/{name}{}", extensions[0]), self.size));
            }
            total += sample
                .iter()
                .map(|part| part.1.end - part.1.start)
                .sum::<u64>();
            samples.push(sample);
        }
        samples
    }

    fn order(&self, samples: &[Sample], epoch: u64) -> Vec<Sample> {
        let (mut order, count) = (samples.to_vec(), samples.len());
        if let Sampler::Subset(percent) = self.sampler {
            rng(u64::MAX).shuffle(&mut order);
            order.truncate(count * percent / 100);
        }
        let mut rng = rng(epoch);
        rng.shuffle(&mut order);
        match self.sampler {
            Sampler::InOrder => order = samples.to_vec(),
            Sampler::Rank(ranks) => order.truncate(count / ranks),
            Sampler::Dropping(percent) => order.truncate(count * percent / 100),
            Sampler::Replacement => order.fill_with(|| samples[rng.usize(..count)].clone()),
            Sampler::Shuffle | Sampler::Subset(_) => {}
        }
        order
    }
}

/// A cache that keeps the first blocks that it is asked for, and fetches any other for each read.
struct FixedShare {
    blocks: HashSet<(usize, u32)>,
    free_bytes: u64,
}

impl FixedShare {
    /// Returns the bytes that it fetches for `sample`.
    fn read(&mut self, store: &Store, sample: &Sample) -> u64 {
        let mut fetched = 0;
        for (file, bytes) in sample {
            for block in blocks_of(bytes.clone()) {
                if self.blocks.contains(&(*file, block)) {
                    continue;
                }
                let bytes = bytes_of(block..block + 1, store.files[*file].1);
                let len = bytes.end - bytes.start;
                fetched += len;
                if let Some(left) = self.free_bytes.checked_sub(len.next_multiple_of(4 * KIB)) {
                    self.free_bytes = left;
                    self.blocks.insert((*file, block));
                }
            }
        }
        fetched
    }
}

/// Returns the traffic against that of a fixed share, and a description of the workload.
async fn run(seed: u64) -> (f64, String) {
    let mut rng = rng(seed);
    let count = pick(&mut rng, &[1, 1, 2]);
    let (at_once, share) = (rng.bool(), pick(&mut rng, &[0.2, 0.35, 0.5, 0.65]));
    let datasets: Vec<_> = (0..count).map(|_| Dataset::new(&mut rng)).collect();
    // Read-ahead may stage 16 MiB in any cache, so large samples need a dataset of realistic size.
    let has_large = datasets.iter().any(|dataset| dataset.size > BLOCK_BYTES);
    let (mut files, bytes) = (Vec::new(), if has_large { 288 } else { 96 } * MIB);
    let mut generate = |(number, dataset): (usize, &Dataset)| {
        dataset.generate(&format!("set{number}"), bytes / count, &mut files, &mut rng)
    };
    let samples: Vec<_> = datasets.iter().enumerate().map(&mut generate).collect();
    let used = datasets.iter().map(|dataset| match dataset.sampler {
        Sampler::Subset(percent) => bytes / count * percent as u64 / 100,
        _ => bytes / count,
    });
    let capacity = ((used.sum::<u64>() as f64 * share) as u64).max(16 * MIB);
    let ram_bytes = pick(&mut rng, &[8 * MIB, 16 * MIB, capacity]);
    let disk_bytes = capacity - ram_bytes;
    let world = &World::new(
        Store::of(files, RATE),
        ram_bytes,
        disk_bytes,
        Arc::default(),
    );
    // No cache keeps blocks in the RAM that its misses pass through, or where its index is.
    let staging_bytes = Window::new(ram_bytes, disk_bytes).least;
    let fixed_share = |_| FixedShare {
        blocks: HashSet::new(),
        free_bytes: capacity - disk_bytes / 64 - staging_bytes,
    };
    // Two datasets can divide a fixed share in any way. Each gets its fill first in one of these,
    // and the worse outcome counts.
    let mut fixed = [0, 1].map(fixed_share);
    for ((fixed, dataset), samples) in fixed.iter_mut().zip(&datasets).zip(&samples) {
        for sample in (0..EPOCHS.0).flat_map(|epoch| dataset.order(samples, epoch)) {
            fixed.read(&world.store, &sample);
        }
    }
    let (mut fetched, mut fixed_fetched) = (0, [0; 2]);
    for epoch in 0..EPOCHS.0 + EPOCHS.1 {
        let order = |(dataset, samples): (&Dataset, &Vec<_>)| dataset.order(samples, epoch);
        let orders: Vec<_> = datasets.iter().zip(&samples).map(order).collect();
        let jobs = (1..)
            .zip(&datasets)
            .zip(&orders)
            .map(|((number, dataset), order)| {
                let job = Job {
                    workers: dataset.workers,
                    batch: dataset.batch,
                    first_thread: number * 1000 + epoch as u32 * 32,
                    compute: dataset.compute,
                    hidden: 0.0,
                };
                world.read_samples(order, job)
            });
        let before = world.store.fetched_bytes();
        if at_once {
            join_all(jobs).await;
        } else {
            for job in jobs {
                job.await;
            }
        }
        let is_measured = u64::from(epoch >= EPOCHS.0);
        fetched += (world.store.fetched_bytes() - before) * is_measured;
        for (fixed, fetched) in fixed.iter_mut().zip(&mut fixed_fetched) {
            let reads = orders.iter().flatten();
            let bytes = reads.map(|sample| fixed.read(&world.store, sample));
            *fetched += bytes.sum::<u64>() * is_measured;
        }
    }
    let (ram, disk) = (ram_bytes / MIB, disk_bytes / MIB);
    (
        fetched as f64 / fixed_fetched[0].max(fixed_fetched[1]).max(1) as f64,
        format!("{ram} + {disk} MiB, at once: {at_once}, {datasets:?}"),
    )
}

#[test]
fn guessing_fetches_little_more_than_a_fixed_share_on_any_job() {
    let seeds = std::env::var("AICACHE_SEEDS").map_or(SEEDS, |seeds| {
        let (first, end) = seeds.split_once("..").expect("a range such as 0..100");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |&seed: &u64| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().start_paused(true).build().unwrap();
        let (ratio, workload) = runtime.block_on(run(seed));
        println!("{ratio:.3} for seed {seed}: {workload}");
        ratio > 1.15
    };
    let failed: Vec<_> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}
