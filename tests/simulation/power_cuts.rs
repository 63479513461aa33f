//! Whatever happens to the cache disk costs time only.

use crate::{
    disk::MemoryDisk,
    world::{JOB, MIB, SAMPLE_BYTES, Store, World},
};
use aicache::cache::{
    Cache, FileKey, Footprint,
    disk::{Disk, DiskFile},
    index::{self, Record},
};
use std::{io, sync::Arc, time::Duration};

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

#[tokio::test(start_paused = true)]
async fn a_failed_save_of_names_keeps_the_old_ones_and_is_tried_again() {
    let (store, disk) = (Store::new(100, 1000), Arc::<MemoryDisk>::default());
    let world = World::new(store.clone(), 8 * MIB, 64 * MIB, disk.clone());
    let names = || disk.files.lock()[&DiskFile::Names].len();
    world.vfs.save_names().await;
    world.epoch(&[0], JOB).await;
    world.vfs.save_names().await;
    let few = names();
    world.epoch(&store.shuffled(0), JOB).await;
    *disk.errnos.lock() = (None, Some(libc::ENOSPC));
    world.vfs.save_names().await;
    *disk.errnos.lock() = (None, None);
    assert_eq!(names(), few);
    world.vfs.close().await;
    assert!(names() > few);
}

/// The slots are made up, and only the index is looked at.
#[tokio::test(start_paused = true)]
async fn the_footprint_of_a_cache_keeps_every_block_and_less_ram_drops_pins_last() {
    const BLOCKS: u32 = 220_000;
    let slot = |number: u32| {
        let record = Record {
            key: FileKey::default().block(number),
            checksum: [0; 16],
            offset: u64::from(number) * 4096,
            len: 4096,
            pinned: number >= BLOCKS - 100,
        };
        record.encode()
    };
    let disk = Arc::new(IndexOnly::default());
    let slots = [index::header()].into_iter().chain((0..BLOCKS).map(slot));
    disk.0
        .files
        .lock()
        .insert(DiskFile::Index, slots.flatten().collect());

    let needed = Footprint::of(&*disk, 8 * MIB);
    let cache = Cache::open(needed.ram_bytes, disk.clone(), needed.disk_bytes).unwrap();
    assert_eq!(cache.stats().1.used_bytes, u64::from(BLOCKS) * 4096);
    assert_eq!(cache.dropped_at_start(), None);
    let cache = Cache::open(8 * MIB, disk, needed.disk_bytes).unwrap();
    let said = cache.dropped_at_start().unwrap();
    assert!(
        said.starts_with("--ram-size") && said.ends_with("none was pinned"),
        "{said}"
    );
    assert_eq!(cache.stats().1.pinned_bytes, 100 * 4096);
}

/// A disk that claims to have one full data file.
#[derive(Default)]
struct IndexOnly(MemoryDisk);

impl Disk for IndexOnly {
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>> {
        Ok([self.0.files()?, vec![(DiskFile::Data(0), 1 << 30)]].concat())
    }

    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read(file, offset, into)
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()> {
        self.0.write(file, offset, data)
    }

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()> {
        assert_eq!(file, DiskFile::Index, "data was cut");
        self.0.truncate(file, len)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn threads(&self) -> usize {
        0
    }
}
