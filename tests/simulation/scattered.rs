//! Random reads in large files are a pass over their bytes, and glances at such files are not.

use crate::world::{JOB, Job, MIB, RATE, Sample, Store, World, rng};
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::sleep;

const PAGE_BYTES: u64 = 4096;
const ONE_READER: Job = Job {
    workers: 1,
    compute: Duration::ZERO,
    ..JOB
};

fn shards(count: usize, size: u64, rate: f64) -> Arc<Store> {
    let files = (0..count).map(|shard| (format!("data/{shard:04}.bin"), size));
    Store::of(files.collect(), rate)
}

/// Reads of `len` bytes at random pages of `part` of any file.
fn slices(store: &Store, seed: u64, count: usize, len: u64, part: Range<u64>) -> Vec<Sample> {
    let mut rng = rng(seed);
    let slice = |_| {
        let start = rng.u64(part.start..=part.end - len) / PAGE_BYTES * PAGE_BYTES;
        vec![(rng.usize(..store.count), start..start + len)]
    };
    (0..count).map(slice).collect()
}

/// Each record of `len` bytes in each file once, in a new order.
fn records(store: &Store, seed: u64, len: u64) -> Vec<Sample> {
    let in_file =
        |file| (0..store.size / len).map(move |at| vec![(file, at * len..(at + 1) * len)]);
    let mut order: Vec<_> = (0..store.count).flat_map(in_file).collect();
    rng(seed).shuffle(&mut order);
    order
}

#[tokio::test(start_paused = true)]
async fn random_slices_of_a_file_that_fits_fill_the_link_with_one_copy() {
    // A page fault reads 128 KiB around its page, unless the map is advised to be random.
    for (seed, len, ram_bytes) in [(0, 128 << 10, 32 * MIB), (1, PAGE_BYTES, 1024 * MIB)] {
        let store = shards(1, 768 * MIB, 200e6);
        let order = slices(&store, seed, 1500, len, 0..store.size);
        let world = World::new(store, ram_bytes, 1024 * MIB - ram_bytes, Arc::default());
        let epoch = world.read_samples(&order, ONE_READER).await;
        assert!(world.speed(&epoch, epoch.fetched) > 0.8);
        assert!((0.97..=1.0).contains(&epoch.fetched));
        let requests = world.vfs.stats().source.read_requests;
        assert!(requests < 1000, "{requests}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_epoch_of_records_in_shards_fills_the_link_with_one_copy() {
    for (count, size) in [(1, 384 * MIB), (6, 64 * MIB), (96, 4 * MIB)] {
        let world = World::holding_of(shards(count, size, RATE), 1.1);
        let order = records(&world.store, 0, 114_660);
        let epoch = world.read_samples(&order, JOB).await;
        assert!(world.speed(&epoch, 1.0) > 0.75 && epoch.fetched <= 1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn records_of_which_half_fit_keep_a_fixed_share() {
    for (count, size) in [(1, 256 * MIB), (32, 8 * MIB)] {
        let world = World::holding_of(shards(count, size, RATE), 0.5);
        for number in 0..3 {
            let order = records(&world.store, number, 128 << 10);
            let epoch = world.read_samples(&order, JOB).await;
            world.speed(&epoch, 0.5);
            assert!(epoch.fetched < if number == 0 { 1.02 } else { 0.56 });
            assert!(number == 0 || epoch.written < 0.01);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_part_of_a_file_that_is_read_is_guessed() {
    let world = World::holding_of(shards(1, 2048 * MIB, RATE), 0.5);
    let order = slices(&world.store, 0, 1000, PAGE_BYTES, 512 * MIB..640 * MIB);
    world.read_samples(&order, JOB).await;
    sleep(Duration::from_secs(10)).await;
    assert_eq!(world.store.fetched_bytes(), 128 * MIB);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_moves_on_in_a_file_takes_the_cache_with_it() {
    let world = World::new(shards(1, 512 * MIB, RATE), 64 * MIB, 0, Arc::default());
    for start in [0, 256 * MIB] {
        let part = start..start + 48 * MIB;
        let order = slices(&world.store, 0, 5000, PAGE_BYTES, part);
        world.read_samples(&order[..4500], JOB).await;
        let late = world.read_samples(&order[4500..], JOB).await;
        assert!(late.fetched * 512.0 < 3.0, "{late:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_column_or_a_header_fetches_little() {
    // Each reader takes a footer, and then one chunk from each of its row groups.
    for (count, size, groups, workers) in [(1, 768, 96, 1), (1, 768, 96, 8), (64, 32, 4, 4)] {
        let (store, size) = (shards(count, size * MIB, RATE), size * MIB);
        let world = World::new(store, 1024 * MIB, 0, Arc::default());
        let chunk = |file, group| {
            let start = size / groups * group + MIB;
            (file, start..start + (128 << 10))
        };
        let column = |file| {
            let chunks = (0..groups).map(move |group| chunk(file, group));
            [(file, size - 65_536..size)].into_iter().chain(chunks)
        };
        let files = world.store.shuffled(0).into_iter();
        let order: Vec<_> = files.flat_map(column).map(|read| vec![read]).collect();
        let batch = order.len().div_ceil(workers);
        let job = Job {
            workers,
            batch,
            ..JOB
        };
        world.read_samples(&order, job).await;
        let guessed = world.vfs.stats().passes.into_iter();
        assert_eq!(guessed.map(|pass| pass.guessed_bytes).sum::<u64>(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_reads_that_a_plan_misses_start_no_pass() {
    let world = World::holding_of(shards(1, 512 * MIB, RATE), 1.1);
    let order = &records(&world.store, 0, 128 << 10)[..1024];
    let entries = order.iter().flatten().cloned();
    let entries = entries.map(|(file, bytes)| (file, Some(bytes))).collect();
    world.plan_as(0, "records", &[entries]).await;
    let job = Job {
        workers: 16,
        batch: 4,
        ..JOB
    };
    assert!(world.read_samples(order, job).await.fetched < 0.27);
    assert!(world.vfs.stats().passes.is_empty());
}
