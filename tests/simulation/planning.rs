//! With the order known, the link stays busy and carries little more than the floor.

use crate::world::{JOB, Job, MIB, SAMPLE_BYTES, Store, World};
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

fn orders(world: &World, count: u64) -> Vec<Vec<usize>> {
    (0..count).map(|seed| world.store.shuffled(seed)).collect()
}

async fn plan_all(world: &World, orders: &[Vec<usize>]) {
    world
        .plan(
            "train",
            &orders.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        )
        .await;
}

#[tokio::test(start_paused = true)]
async fn planned_epochs_run_at_the_limit_and_leave_the_disk_alone() {
    for share in [0.1, 0.25, 0.5, 0.75] {
        let world = World::holding(share);
        let orders = orders(&world, 4);
        plan_all(&world, &orders).await;
        world.epoch(&orders[0], JOB).await;
        world.epoch(&orders[1], JOB).await;
        let epoch = world.epoch(&orders[2], JOB).await;
        assert!(
            world.speed(&epoch, epoch.fetched) > 0.97,
            "the link idled at {share}"
        );
        assert!(epoch.fetched < 1.0 - share + 0.05 && epoch.written == 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_for_each_epoch_keeps_the_resident_share() {
    let world = World::holding(0.5);
    for (number, order) in (0..).zip(orders(&world, 3)) {
        world.plan("train", &[&order]).await;
        let epoch = world
            .epoch(
                &order,
                Job {
                    first_thread: 100 + number * 4,
                    ..JOB
                },
            )
            .await;
        assert!(world.speed(&epoch, epoch.fetched) > 0.93);
        assert!(number == 0 || (epoch.fetched < 0.57 && epoch.written == 0.0));
        sleep(Duration::from_secs(20)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn readers_that_ask_for_less_than_the_link_do_not_wait() {
    let world = World::holding(0.5);
    let (orders, job) = (
        orders(&world, 3),
        Job {
            compute: Duration::from_millis(120),
            ..JOB
        },
    );
    plan_all(&world, &orders).await;
    world.epoch(&orders[0], job).await;
    let epoch = world.epoch(&orders[1], job).await;
    world.speed(&epoch, 0.5);
    assert!(epoch.waited_seconds < epoch.seconds * 4.0 * 0.05);
}

#[tokio::test(start_paused = true)]
async fn a_plan_starts_before_any_read_and_stops_where_the_cache_is_full() {
    let world = World::holding(0.25);
    let order = world.store.shuffled(0);
    let idle = world.measure(async {
        world.plan("train", &[&order]).await;
        sleep(Duration::from_secs(30)).await;
    });
    assert!((0.22..=0.25).contains(&idle.await.fetched));
    assert_eq!(
        world
            .epoch(
                &order[..420],
                Job {
                    compute: Duration::ZERO,
                    ..JOB
                }
            )
            .await
            .waited_seconds,
        0.0
    );
    assert_eq!(world.vfs.stats().prefetch.wasted_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_plan_follows_many_workers_small_batches_and_hidden_reads() {
    for job in [
        Job {
            workers: 16,
            batch: 1,
            ..JOB
        },
        Job { workers: 1, ..JOB },
        Job {
            workers: 12,
            batch: 4,
            ..JOB
        },
        Job { hidden: 0.3, ..JOB },
    ] {
        let world = World::holding(0.1);
        let orders = orders(&world, 2);
        plan_all(&world, &orders).await;
        world.epoch(&orders[0], job).await;
        let epoch = world.epoch(&orders[1], job).await;
        assert!(world.speed(&epoch, 0.93) > 0.85 && epoch.fetched < 1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_finds_a_job_that_resumes_breaks_early_or_starts_over() {
    let world = World::holding(0.1);
    let orders = orders(&world, 2);
    plan_all(&world, &orders).await;
    for (part, first_thread) in [
        (&orders[0][640..1600], 100),
        (&orders[1][..960], 100),
        (&orders[1][..960], 200),
    ] {
        let epoch = world
            .epoch(
                part,
                Job {
                    first_thread,
                    ..JOB
                },
            )
            .await;
        assert!(world.speed(&epoch, epoch.fetched) > 0.8 && epoch.fetched < 0.6);
        sleep(Duration::from_secs(3)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_keeps_a_fixed_share_instead_of_rewriting_the_disk() {
    let world = World::holding(0.25);
    let parts: Vec<_> = orders(&world, 8)
        .into_iter()
        .map(|order| order[..500].to_vec())
        .collect();
    for number in 0..7 {
        world
            .plan("rank", &[&parts[number], &parts[number + 1]])
            .await;
        let epoch = world.epoch(&parts[number], JOB).await;
        world.speed(&epoch, epoch.fetched);
        assert!(number < 2 || (epoch.written == 0.0 && epoch.fetched < 0.25 * 0.9));
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_in_their_own_orders_share_one_copy() {
    let world = World::holding(1.1);
    let orders = orders(&world, 8);
    let job = |number: usize| {
        let (world, order) = (&world, &orders[number]);
        async move {
            world.plan(&number.to_string(), &[order]).await;
            world
                .epoch(
                    order,
                    Job {
                        workers: 1,
                        first_thread: number as u32 + 1,
                        ..JOB
                    },
                )
                .await
        }
    };
    let all = world.measure(join_all((0..8).map(job))).await;
    assert!(world.speed(&all, 1.0) > 0.9 && all.fetched == 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_user_with_many_plans_does_not_starve_another() {
    let world = World::new(Store::new(4000, SAMPLE_BYTES), 32 * MIB, 0, Arc::default());
    let order = world.store.shuffled(0);
    let job = |number: usize| {
        let (world, part) = (&world, &order[number * 800..][..800]);
        async move {
            let entries = part.iter().map(|&sample| (sample, None)).collect();
            world
                .plan_as(u32::from(number > 0), &number.to_string(), &[entries])
                .await;
            world
                .epoch(
                    part,
                    Job {
                        workers: 1,
                        first_thread: number as u32 + 1,
                        ..JOB
                    },
                )
                .await
        }
    };
    let epochs = join_all((0..5).map(job)).await;
    assert!(world.speed(&epochs[0], 0.2) > 0.4);
    assert!(
        epochs[1..]
            .iter()
            .all(|epoch| (epoch.seconds / epochs[1].seconds - 1.0).abs() < 0.15)
    );
}

#[tokio::test(start_paused = true)]
async fn training_and_validation_interleave() {
    let world = World::holding(0.25);
    let order = world.store.shuffled(0);
    let (train, validation) = order.split_at(1600);
    world.plan("train", &[train]).await;
    world.plan("validation", &[validation, validation]).await;
    let all = world.measure(async {
        for half in train.chunks(800) {
            world.epoch(half, JOB).await;
            world
                .epoch(
                    validation,
                    Job {
                        first_thread: 200,
                        ..JOB
                    },
                )
                .await;
        }
    });
    let all = all.await;
    assert!(world.speed(&all, all.fetched) > 0.85 && all.fetched < 1.25);
}

#[tokio::test(start_paused = true)]
async fn a_wholly_wrong_plan_costs_little() {
    let mut seconds = Vec::new();
    for wrong in [None, Some(0..1000), Some(1000..2000)] {
        let world = World::holding(1.1);
        let in_order = |seed, keep: &dyn Fn(&usize) -> bool| -> Vec<_> {
            world
                .store
                .shuffled(seed)
                .into_iter()
                .filter(keep)
                .collect()
        };
        if let Some(samples) = wrong {
            let is_planned = |sample: &usize| samples.contains(&(sample % 2 * 1000));
            world.plan("wrong", &[&in_order(1, &is_planned)]).await;
        }
        seconds.push(
            world
                .epoch(&in_order(0, &|sample| sample % 2 == 0), JOB)
                .await
                .seconds,
        );
    }
    assert!(
        seconds.iter().all(|with| *with < seconds[0] * 1.1),
        "{seconds:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_wrong_order_does_not_hinder_swapping() {
    let world = World::holding(0.5);
    let orders = orders(&world, 4);
    world.epoch(&orders[0], JOB).await;
    let without = world.epoch(&orders[1], JOB).await;
    world.plan("wrong", &[&orders[3]]).await;
    let with = world.epoch(&orders[2], JOB).await;
    assert!(world.speed(&with, 0.5) > world.speed(&without, 0.5) / 1.1);
}

#[tokio::test(start_paused = true)]
async fn a_plan_that_nobody_follows_lapses_and_gives_up_its_space() {
    let world = World::holding(0.25);
    let order = world.store.shuffled(0);
    world.plan("forgotten", &[&order[..1000]]).await;
    sleep(Duration::from_secs(590)).await;
    assert_eq!(world.vfs.stats().plans.len(), 1);
    sleep(Duration::from_secs(20)).await;
    assert!(world.vfs.stats().plans.is_empty());
    let other = &order[1000..1250];
    world.plan("other", &[other, other]).await;
    world.epoch(other, JOB).await;
    assert_eq!(world.epoch(other, JOB).await.fetched, 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_miss_does_not_queue_behind_a_plan() {
    let world = World::holding(1.1);
    let order = world.store.shuffled(0);
    world.plan("train", &[&order[1..]]).await;
    sleep(Duration::from_millis(500)).await;
    let miss = world
        .measure(world.read(order[0], 0..SAMPLE_BYTES, 1))
        .await;
    assert!(miss.seconds < 0.075, "{miss:?}");
}

#[tokio::test(start_paused = true)]
async fn readers_that_drift_apart_each_get_their_own_batches_in_time() {
    for (workers, batch, pause_ms) in [(4, 32, 90), (3, 8, 16), (8, 1, 5)] {
        let world = World::new(
            Store::new(4000, SAMPLE_BYTES),
            32 * MIB,
            187 * MIB,
            Arc::default(),
        );
        let orders = orders(&world, 3);
        plan_all(&world, &orders[..1]).await;
        world.epoch(&orders[0], JOB).await;
        plan_all(&world, &orders[1..]).await;
        let (world, orders) = (&world, &orders);
        let work = |worker: usize| async move {
            for (epoch, order) in orders[1..].iter().enumerate() {
                for batch in order.chunks(batch).skip(worker).step_by(workers) {
                    for &sample in batch {
                        world
                            .read(sample, 0..SAMPLE_BYTES, 200 + worker as u32)
                            .await;
                    }
                    // One worker falls behind in the first epoch, and has to catch up in the second.
                    if (worker, epoch) == (0, 0) {
                        sleep(Duration::from_millis(pause_ms)).await;
                    }
                }
            }
        };
        let both = world.measure(join_all((0..workers).map(work))).await;
        assert!(
            world.speed(&both, 1.0) > 0.9 && both.fetched < 1.08,
            "{workers} workers"
        );
    }
}

/// A round of prefetch that never ended would keep the simulated clock from moving.
#[tokio::test(start_paused = true)]
async fn very_many_stalled_plans_leave_the_daemon_idle() {
    let world = World::holding(0.1);
    let order = world.store.shuffled(0);
    for (number, part) in (0..).zip(order.chunks(10).take(140)) {
        let entries = part.iter().map(|&sample| (sample, None)).collect();
        world
            .plan_as(number % 2, &number.to_string(), &[entries])
            .await;
    }
    sleep(Duration::from_millis(400)).await;
    assert_eq!(world.vfs.stats().plans.len(), 140);
    assert_eq!(
        world
            .measure(sleep(Duration::from_millis(400)))
            .await
            .fetched,
        0.0
    );
}
