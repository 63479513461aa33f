//! Large files: read-ahead for those who read on, and little for those who do not.

use crate::world::{JOB, Job, MIB, Store, World};
use aicache::catalog::{Caller, FileId, Requester};
use futures_util::future::join_all;
use std::sync::Arc;

fn world(count: usize, size: u64, ram_bytes: u64, disk_bytes: u64) -> World {
    World::new(
        Store::new(count, size),
        ram_bytes,
        disk_bytes,
        Arc::default(),
    )
}

#[tokio::test(start_paused = true)]
async fn streams_in_one_file_fill_the_link_with_one_copy() {
    for (readers, ram_bytes) in [(1, 32 * MIB), (8, 32 * MIB), (8, 512 * MIB)] {
        let (world, part) = (world(1, 256 * MIB, ram_bytes, 0), 256 * MIB / readers);
        let read =
            |reader: u64| world.read(0, reader * part..(reader + 1) * part, reader as u32 + 1);
        let all = world.measure(join_all((0..readers).map(read))).await;
        assert!(world.speed(&all, 1.0) > 0.88 && all.fetched < 1.1);
    }
}

#[tokio::test(start_paused = true)]
async fn scattered_reads_fetch_only_their_own_blocks() {
    let world = world(1, 200 << 30, 32 * MIB, 0);
    let mut rng = crate::world::rng(1);
    for _ in 0..200 {
        let offset = rng.u64(..199 << 30);
        world.read(0, offset..offset + (128 << 10), 1).await;
    }
    assert!(world.store.fetched_bytes() <= 200 * (256 << 10));
}

#[tokio::test(start_paused = true)]
async fn an_index_at_the_end_and_a_range_take_few_round_trips() {
    let (world, size) = (world(1, 1 << 30, 64 * MIB, 0), 1 << 30);
    world
        .vfs
        .catalog
        .resolve(
            &aicache::catalog::Caller::operator(0),
            aicache::catalog::FileId::ROOT,
            b"0/000000",
            true,
        )
        .await
        .unwrap();
    let all = world.measure(async {
        world.read(0, size - 65_536..size, 1).await;
        world.read(0, size - MIB..size - 65_536, 1).await;
        world.read(0, 100 * MIB..103 * MIB, 1).await;
    });
    let all = all.await;
    assert!(
        all.seconds < 4.0 * MIB as f64 / 100e6 + 3.5 * 0.02,
        "{all:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn shards_keep_a_fixed_share_with_a_plan_or_without() {
    for planned in [true, false] {
        let world = world(12, 24 * MIB, 32 * MIB, 112 * MIB);
        for number in 0..3 {
            let order = world.store.shuffled(number);
            if planned {
                world.plan("shards", &[&order]).await;
            }
            let epoch = world.epoch(&order, Job { batch: 1, ..JOB }).await;
            assert!(world.speed(&epoch, epoch.fetched) > 0.85);
            assert!(number == 0 || epoch.fetched < 0.6);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn planned_byte_ranges_arrive_before_their_readers() {
    let (world, len) = (world(2, 4 << 30, 32 * MIB, 0), 256 << 10);
    let mut rng = crate::world::rng(1);
    let ranges: Vec<_> = (0..800)
        .map(|_| (rng.usize(..2), rng.u64(..16_000) * len))
        .collect();
    let entries = ranges
        .iter()
        .map(|&(file, start)| (file, Some(start..start + len)))
        .collect();
    world.plan_as(0, "records", &[entries]).await;
    let (world, ranges) = (&world, &ranges);
    let work = |worker: usize| async move {
        for &(file, start) in ranges.chunks(8).skip(worker).step_by(4).flatten() {
            world
                .read(file, start..start + len, worker as u32 + 1)
                .await;
        }
    };
    let (all, share) = (
        world.measure(join_all((0..4).map(work))).await,
        (800 * len) as f64 / (8u64 << 30) as f64,
    );
    assert!(world.speed(&all, share) > 0.9 && all.fetched < share * 1.05);
}

#[tokio::test(start_paused = true)]
async fn large_reads_that_overtake_each_other_stay_one_stream() {
    let world = world(1, 1 << 30, 64 * MIB, 0);
    world.read(0, 0..1, 1).await;
    let catalog = &world.vfs.catalog;
    let id = catalog
        .resolve(&Caller::operator(0), FileId::ROOT, b"0/000000", true)
        .await
        .unwrap();
    for step in (0..14).chain([15, 14]) {
        let read = world
            .vfs
            .read(id, step * MIB, MIB as u32, Requester::root(1));
        read.finish().await.unwrap();
    }
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let fetched = world.store.fetched_bytes();
    assert!(fetched > 26 * MIB, "{fetched}");
}
