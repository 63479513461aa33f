//! Samples of several files, and several datasets at once.

use crate::world::{Epoch, JOB, Job, RATE, SAMPLE_BYTES, Sample, Store, World, rng};
use futures_util::future::join;
use std::ops::Range;

/// A path in which `#` stands for the sample's number and `%` for its class, and a size.
type Part = (&'static str, u64);

const IMAGES: Part = ("images/train/%/#.jpg", SAMPLE_BYTES);
const LABELS: Part = ("labels/train/%/#.txt", 200);

/// Samples of which each has one file for each of `parts`, in a store that also has `unread` ones.
struct Dataset {
    world: World,
    count: usize,
    parts: usize,
    /// The share of the store that an epoch of all samples reads.
    read_share: f64,
}

impl Dataset {
    /// The tiers hold `share` of what is read.
    fn new(count: usize, parts: &[Part], unread: &[Part], share: f64) -> Self {
        let files = parts.iter().chain(unread).flat_map(|&(path, size)| {
            (0..count).map(move |sample| {
                let path = path.replace('#', &format!("{sample:06}"));
                (path.replace('%', &(sample % 10).to_string()), size)
            })
        });
        let store = Store::of(files.collect(), RATE);
        let read_bytes = count as u64 * parts.iter().map(|part| part.1).sum::<u64>();
        let read_share = read_bytes as f64 / store.total_bytes() as f64;
        Self {
            world: World::holding_of(store, share * read_share),
            count,
            parts: parts.len(),
            read_share,
        }
    }

    /// The first `count` samples in a new order, each with the files of `parts`.
    fn order(&self, seed: u64, count: usize, parts: Range<usize>) -> Vec<Sample> {
        let files = |sample| parts.clone().map(move |part| part * self.count + sample);
        let samples = (0..count).map(|sample| self.world.store.whole(files(sample)));
        let mut order: Vec<_> = samples.collect();
        rng(seed).shuffle(&mut order);
        order
    }

    async fn epoch(&self, seed: u64) -> Epoch {
        let order = self.order(seed, self.count, 0..self.parts);
        self.world.read_samples(&order, JOB).await
    }

    /// The share of the limit at which an epoch ran, and the share of the samples that it fetched.
    fn judge(&self, epoch: &Epoch, floor: f64) -> (f64, f64) {
        let speed = self.world.speed(epoch, floor * self.read_share);
        (speed, epoch.fetched / self.read_share)
    }
}

#[tokio::test(start_paused = true)]
async fn samples_of_several_files_swap_as_those_of_one_do() {
    let layouts: [(&[Part], &[Part]); 5] = [
        (&[IMAGES, LABELS], &[("images/val/%/#.jpg", SAMPLE_BYTES)]),
        (
            &[("#.jpg", SAMPLE_BYTES), ("#.txt", 200)],
            &[("#.xml", 9000)],
        ),
        (
            &[("a/#.png", 114_000), ("b/#.png", 114_000)],
            &[("c/#.png", 114_000)],
        ),
        (&[IMAGES, ("masks/#.png", 10_000), LABELS], &[]),
        (&[("#/image", SAMPLE_BYTES), ("#/label", 200)], &[]),
    ];
    for (parts, unread) in layouts {
        let dataset = Dataset::new(1500, parts, unread, 0.5);
        // Masks that are always resident leave less of the cache to the images.
        let least_speed = if parts.len() > 2 { 0.42 } else { 0.5 };
        for number in 0..3 {
            let (speed, fetched) = dataset.judge(&dataset.epoch(number).await, 0.5);
            assert!(
                number == 0 || (speed > least_speed && fetched < 0.56),
                "{parts:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_epoch_guesses_only_the_subtrees_and_types_that_it_reads() {
    let unread = [
        ("images/val/%/#.jpg", SAMPLE_BYTES),
        ("images/train/%/#.npy", SAMPLE_BYTES),
    ];
    let dataset = Dataset::new(2000, &[IMAGES, LABELS], &unread, 1.2);
    let (speed, fetched) = dataset.judge(&dataset.epoch(0).await, 1.0);
    assert!(speed > 0.75 && fetched < 1.001);
}

#[tokio::test(start_paused = true)]
async fn a_plan_keeps_every_label_resident_and_runs_at_the_limit() {
    let dataset = Dataset::new(3000, &[IMAGES, LABELS], &[], 0.5);
    let orders: Vec<_> = (0..4).map(|seed| dataset.order(seed, 3000, 0..2)).collect();
    let entries = |order: &Vec<Sample>| order.iter().flatten().map(|part| (part.0, None)).collect();
    let (world, entries) = (
        &dataset.world,
        orders.iter().map(entries).collect::<Vec<_>>(),
    );
    world.plan_as(0, "train", &entries).await;
    for (number, order) in orders[..3].iter().enumerate() {
        let (speed, _) = dataset.judge(&world.read_samples(order, JOB).await, 0.5);
        assert!(number < 2 || speed > 0.92);
    }
    assert!(world.vfs.stats().passes.is_empty());
    let labels = dataset.order(0, 3000, 1..2);
    assert_eq!(world.read_samples(&labels, JOB).await.waited_seconds, 0.0);
}

#[tokio::test(start_paused = true)]
async fn labels_are_guessed_beside_a_plan_of_the_images_alone() {
    let dataset = Dataset::new(2000, &[IMAGES, LABELS], &[], 1.2);
    let order = dataset.order(0, 2000, 0..2);
    let images: Vec<_> = order.iter().map(|sample| sample[0].0).collect();
    dataset.world.plan("train", &[&images]).await;
    let (speed, _) = dataset.judge(&dataset.world.read_samples(&order, JOB).await, 1.0);
    assert!(speed > 0.6);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_keeps_to_part_of_a_directory_swaps_within_it() {
    let dataset = Dataset::new(2000, &[IMAGES], &[], 0.35);
    for number in 0..4 {
        let order = dataset.order(number, 1400, 0..1);
        let (speed, fetched) = dataset.judge(&dataset.world.read_samples(&order, JOB).await, 0.35);
        assert!(number < 2 || (speed > 0.5 && fetched < 0.35 * 1.12));
    }
}

#[tokio::test(start_paused = true)]
async fn two_jobs_each_swap_within_their_own_share() {
    let parts = [("a/%/#.jpg", SAMPLE_BYTES), ("b/%/#.jpg", SAMPLE_BYTES)];
    let dataset = &Dataset::new(1000, &parts, &[], 0.5);
    // The second job starts each of its epochs in the middle of one of the first's.
    let job = |part: usize, seeds: Range<u64>| async move {
        let orders = seeds.flat_map(|seed| dataset.order(seed, 1000, part..part + 1));
        let order: Vec<_> = orders.collect();
        let first_thread = 100 * (part as u32 + 1);
        let job = Job {
            first_thread,
            batch: 8,
            ..JOB
        };
        dataset.world.read_samples(&order, job).await
    };
    join(job(0, 0..2), job(1, 10..11)).await;
    let both = dataset
        .world
        .measure(join(job(0, 2..5), job(1, 11..14)))
        .await;
    let (speed, fetched) = dataset.judge(&both, 1.5);
    assert!(speed > 0.65 && fetched < 1.5 * 1.12);
}

#[tokio::test(start_paused = true)]
async fn training_and_validation_share_the_cache() {
    let parts = [
        ("train/%/#.jpg", SAMPLE_BYTES),
        ("val/%/#.jpg", SAMPLE_BYTES / 2),
    ];
    let dataset = Dataset::new(1200, &parts, &[], 0.5);
    for number in 0..7 {
        let both = dataset.world.measure(async {
            for part in 0..2 {
                let order = dataset.order(number, 1200, part..part + 1);
                dataset.world.read_samples(&order, JOB).await;
            }
        });
        let (speed, fetched) = dataset.judge(&both.await, 0.5);
        assert!(number < 6 || (speed > 0.35 && fetched < 0.56));
    }
}

#[tokio::test(start_paused = true)]
async fn every_label_stays_resident_with_no_plan_too() {
    let dataset = Dataset::new(1170, &[IMAGES, LABELS], &[], 0.5);
    for seed in 0..3 {
        dataset.epoch(seed).await;
    }
    let labels = dataset.order(0, 1170, 1..2);
    let epoch = dataset.world.read_samples(&labels, JOB).await;
    assert_eq!(epoch.waited_seconds, 0.0);
}
