//! Whatever happens to the cache disk costs time only.

use crate::{
    disk::MemoryDisk,
    world::{JOB, MIB, SAMPLE_BYTES, Store, World},
};
use std::{sync::Arc, time::Duration};

#[tokio::test(start_paused = true)]
async fn a_power_cut_at_any_write_leaves_every_byte_right() {
    let (store, disk, disk_bytes) = (Store::new(40, 20_000), MemoryDisk::recording(), 600 << 10);
    let world = World::new(store.clone(), 8 * MIB, disk_bytes, disk.clone());
    // Evicting between epochs makes later blocks land on the room and slots of earlier ones.
    for number in 0..3 {
        world
            .vfs
            .evict(vec![aicache::catalog::FileId::ROOT])
            .await
            .unwrap();
        world.epoch(&store.shuffled(number), JOB).await;
    }
    world.vfs.close().await;
    let (mut rng, mut survived) = (crate::world::rng(1), Vec::new());
    for changes in 0..=disk.changes() {
        let after = World::new(
            store.clone(),
            8 * MIB,
            disk_bytes,
            disk.after_power_cut(changes, &mut rng),
        );
        survived.push(1.0 - after.epoch(&store.shuffled(9), JOB).await.fetched);
        assert!(after.disk.bytes() <= disk_bytes);
    }
    assert!(
        survived.len() > 150 && survived[survived.len() - 1] > 0.7,
        "{survived:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_failing_disk_steps_aside_and_comes_back() {
    for (errnos, state) in [
        ((None, Some(libc::ENOSPC)), "not writing"),
        ((Some(libc::EIO), Some(libc::EIO)), "not reading"),
    ] {
        let world = World::new(
            Store::new(600, SAMPLE_BYTES),
            8 * MIB,
            80 * MIB,
            Arc::default(),
        );
        let order = world.store.shuffled(0);
        world.plan("half", &[&order[..300]]).await;
        world.epoch(&order[..300], JOB).await;
        *world.disk.errnos.lock() = errnos;
        world.epoch(&order, JOB).await;
        assert_eq!(world.vfs.stats().disk.state, state);
        *world.disk.errnos.lock() = (None, None);
        tokio::time::sleep(Duration::from_secs(3)).await;
        world.epoch(&world.store.shuffled(1), JOB).await;
        assert_eq!(world.vfs.stats().disk.state, "ok");
        assert!(world.epoch(&world.store.shuffled(2), JOB).await.fetched < 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_smaller_size_shrinks_the_cache_and_keeps_what_fits() {
    let (store, disk) = (Store::new(300, SAMPLE_BYTES), Arc::<MemoryDisk>::default());
    let world = World::new(store.clone(), 8 * MIB, 64 * MIB, disk.clone());
    world.epoch(&store.shuffled(0), JOB).await;
    world.vfs.close().await;
    let smaller = World::new(store.clone(), 8 * MIB, 16 * MIB, disk.clone());
    assert!(disk.bytes() <= 16 * MIB && smaller.vfs.stats().disk.used_bytes > 15 * MIB);
    smaller.epoch(&store.shuffled(1), JOB).await;
    assert!(disk.bytes() <= 16 * MIB && smaller.vfs.stats().disk.damaged_blocks == 0);
}

#[tokio::test(start_paused = true)]
async fn an_unmount_saves_what_was_only_in_ram() {
    let (store, disk) = (Store::new(100, SAMPLE_BYTES), Arc::<MemoryDisk>::default());
    let world = World::new(store.clone(), 32 * MIB, 64 * MIB, disk.clone());
    *disk.errnos.lock() = (None, Some(libc::ENOSPC));
    world.epoch(&store.shuffled(0), JOB).await;
    *disk.errnos.lock() = (None, None);
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(world.vfs.stats().disk.used_bytes, 0);
    world.vfs.close().await;
    let again = World::new(store.clone(), 32 * MIB, 64 * MIB, disk);
    assert_eq!(again.epoch(&store.shuffled(1), JOB).await.fetched, 0.0);
}
