//! With no order given, guessing pays on whole passes and never runs away on anything else.

use crate::world::{JOB, Job, SAMPLE_BYTES, World};
use std::time::Duration;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn a_first_epoch_that_fits_fills_the_link() {
    let world = World::holding(1.1);
    let epoch = world.epoch(&world.store.shuffled(0), JOB).await;
    assert!(world.speed(&epoch, 1.0) > 0.85 && epoch.fetched == 1.0);
}

#[tokio::test(start_paused = true)]
async fn swapping_fetches_the_floor_and_finds_each_epoch() {
    let world = World::holding(0.5);
    for number in 0..4 {
        let epoch = world.epoch(&world.store.shuffled(number), JOB).await;
        let speed = world.speed(&epoch, 0.5);
        assert!(number == 0 || (speed > 0.52 && epoch.fetched < 0.56));
        assert_eq!(world.vfs.stats().passes[0].epoch, number + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn partial_passes_cost_no_more_than_a_fixed_share() {
    for with_replacement in [false, true] {
        let world = World::holding(0.5);
        let mut fetched = 0.0;
        for number in 0..24 {
            let mut rng = crate::world::rng(number);
            let part: Vec<_> = match with_replacement {
                true => (0..250).map(|_| rng.usize(..2000)).collect(),
                false => world.store.shuffled(number)[..250].into(),
            };
            let epoch = world.epoch(&part, JOB).await;
            fetched += if number < 4 { 0.0 } else { epoch.fetched };
        }

        assert!(fetched < 20.0 / 8.0 * 0.5 * 1.15, "{fetched}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_turns_to_an_eighth_stops_swapping() {
    let world = World::holding(0.5);
    for number in 0..2 {
        world.epoch(&world.store.shuffled(number), JOB).await;
    }
    let mut fetched = 0.0;
    for number in 2..18 {
        fetched += world
            .epoch(&world.store.shuffled(number)[..250], JOB)
            .await
            .fetched;
    }
    // The first eighth looks like the start of one more whole epoch, and is swapped for.
    assert!(fetched < 16.0 / 8.0 * 0.5 * 1.25, "{fetched}");
}

#[tokio::test(start_paused = true)]
async fn a_glance_guesses_nothing_and_guessing_stops_with_the_reads() {
    let world = World::holding(1.1);
    let order = world.store.shuffled(0);
    world.epoch(&order[..8], JOB).await;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(world.store.fetched_bytes(), 8 * SAMPLE_BYTES);
    world.epoch(&order[8..40], JOB).await;
    sleep(Duration::from_secs(3)).await;
    assert!((100..=33 * 40).contains(&(world.store.fetched_bytes() / SAMPLE_BYTES)));
    assert_eq!(
        world.measure(sleep(Duration::from_secs(600))).await.fetched,
        0.0
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_dataset_takes_the_place_of_an_old_one() {
    let world = World::holding(0.15);
    let in_dir = |dir: usize| -> Vec<_> {
        world
            .store
            .shuffled(0)
            .into_iter()
            .filter(|s| s % 10 == dir)
            .collect()
    };
    for dir in 0..3 {
        let job = Job {
            first_thread: 100 + 4 * dir as u32,
            ..JOB
        };
        world.epoch(&in_dir(dir), job).await;
        // Victims are found by sampling, so the last few may take another epoch.
        assert!(
            world.epoch(&in_dir(dir), job).await.fetched < 0.1 / 40.0,
            "dataset {dir}"
        );
        sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_reader_the_source_is_asked_nothing() {
    let world = World::holding(0.5);
    let order = world.store.shuffled(0);
    world.plan("train", &[&order]).await;
    world.epoch(&order[..500], JOB).await;
    sleep(Duration::from_secs(10)).await;
    let requests = || {
        let source = world.vfs.stats().source;
        source.read_requests + source.list_requests + source.stat_requests
    };
    let before = requests();
    sleep(Duration::from_secs(3600)).await;
    assert_eq!(requests(), before);
}
