//! Plans of byte ranges, read as the kernel reads for `pread` and for a map.

use crate::world::{MIB, Store, World, rng};
use futures_util::future::join_all;
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::sleep;

const PAGE: u64 = 4096;
/// The kernel's read-ahead.
const STEP: u64 = 128 << 10;

#[derive(Clone, Copy, Debug)]
enum Access {
    /// With `POSIX_FADV_RANDOM`.
    Advised,
    Pread,
    Map,
}

impl Access {
    /// What the kernel asks for, when none of it is in the page cache.
    fn asked(self, record: &Range<u64>, size: u64) -> Range<u64> {
        let (start, end) = (
            record.start / PAGE * PAGE,
            record.end.next_multiple_of(PAGE),
        );
        let (start, end) = match self {
            Self::Pread if end - start > STEP => {
                (start, start + (end - start).next_multiple_of(STEP) + STEP)
            }
            Self::Advised | Self::Pread => (start, end),
            Self::Map => {
                let around = start.saturating_sub(STEP / 2);
                match end - around {
                    bytes if bytes <= STEP * 3 / 4 => (around, around + STEP),
                    bytes => (around, around + bytes.next_multiple_of(STEP) + STEP),
                }
            }
        };
        start..end.min(size)
    }
}

/// Records that fill one file, and a cache that holds `share` of it.
fn records(count: usize, lengths: Range<u64>, share: f64) -> (World, Vec<Range<u64>>) {
    let (mut rng, mut size) = (rng(0), 0);
    let mut next = |_| {
        let start = size;
        size += rng.u64(lengths.clone());
        start..size
    };
    let records: Vec<_> = (0..count).map(&mut next).collect();
    let disk_bytes = ((size as f64 * share) as u64).saturating_sub(32 * MIB);
    (
        World::new(Store::new(1, size), 32 * MIB, disk_bytes, Arc::default()),
        records,
    )
}

/// Plans and reads `order` with four workers. Returns the share of the file that the kernel asked for.
async fn epoch(world: &World, order: &[Range<u64>], access: Access, pause: Duration) -> f64 {
    let entries = order.iter().map(|record| (0, Some(record.clone())));
    world.plan_as(0, "records", &[entries.collect()]).await;
    let size = world.store.size;
    let work = |worker: usize| async move {
        for record in order.chunks(32).skip(worker).step_by(4).flatten() {
            world
                .read(0, access.asked(record, size), worker as u32 + 1)
                .await;
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    };
    join_all((0..4).map(work)).await;
    let asked = order.iter().map(|record| access.asked(record, size));
    asked.map(|bytes| bytes.end - bytes.start).sum::<u64>() as f64 / size as f64
}

#[tokio::test(start_paused = true)]
async fn records_that_do_not_stay_cached_are_fetched_as_the_kernel_asks_for_them() {
    for access in [Access::Advised, Access::Pread, Access::Map] {
        let (world, mut order) = records(3000, 28_000..200_000, 0.5);
        rng(1).shuffle(&mut order);
        epoch(&world, &order, access, Duration::ZERO).await;
        rng(2).shuffle(&mut order);
        let (mut asked, wasted) = (0.0, world.vfs.stats().prefetch.wasted_bytes);
        let second =
            world.measure(async { asked = epoch(&world, &order, access, Duration::ZERO).await });
        let second = second.await;
        let stats = world.vfs.stats();
        assert!(world.speed(&second, second.fetched) > 0.9, "{access:?}");
        assert!(
            second.fetched < asked * 0.56 && second.written == 0.0,
            "{access:?}: {asked}"
        );
        assert!(
            stats.prefetch.wasted_bytes - wasted < world.store.size / 50,
            "{access:?}"
        );
        let floor = stats.plans[0].floor_bytes as f64 / world.store.size as f64;
        assert!((floor - 0.5).abs() < 0.03, "{floor}");
    }
}

#[tokio::test(start_paused = true)]
async fn slices_of_a_map_arrive_with_the_pages_around_them() {
    for share in [0.1, 1.1] {
        let (world, mut order) = records(250_000, 2048..2049, share);
        rng(1).shuffle(&mut order);
        epoch(
            &world,
            &order[..2000],
            Access::Map,
            Duration::from_millis(20),
        )
        .await;
        let reads = world.vfs.stats().reads;
        assert!(reads.misses < 2000 / 20, "{share}: {reads:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn neighbouring_ranges_share_a_request() {
    let (world, order) = records(20_000, 4096..12_000, 0.0);
    let all = world
        .measure(epoch(&world, &order, Access::Advised, Duration::ZERO))
        .await;
    assert!(world.speed(&all, 1.0) > 0.85 && all.fetched < 1.1);
    let requests = world.vfs.stats().source.read_requests;
    assert!(requests < 20_000 / 10, "{requests}");
}
