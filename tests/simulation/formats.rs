//! What earlier releases stored must stay readable. The files in `stored/` are never rewritten:
//! a new format gets a new directory beside them.

use crate::{
    disk::MemoryDisk,
    world::{JOB, MIB, Store, World},
};
use aicache::cache::disk::DiskFile;
use std::sync::Arc;

const FORMAT_1: [(DiskFile, &[u8]); 3] = [
    (DiskFile::Index, include_bytes!("stored/1/index")),
    (DiskFile::Names, include_bytes!("stored/1/names")),
    (DiskFile::Data(0), include_bytes!("stored/1/data.0")),
];

fn stored() -> Arc<MemoryDisk> {
    let disk = MemoryDisk::default();
    disk.files
        .lock()
        .extend(FORMAT_1.map(|(file, bytes)| (file, bytes.to_vec())));
    disk.into()
}

#[tokio::test(start_paused = true)]
async fn a_cache_of_format_1_opens_with_its_blocks_pins_and_names() {
    let world = World::new(Store::new(3, 100), 8 * MIB, MIB, stored());
    let stats = world.vfs.stats();
    assert_eq!((stats.catalog.names, stats.disk.pinned_bytes), (14, 4096));
    assert_eq!(world.epoch(&[0, 1, 2], JOB).await.fetched, 0.0);
}

#[tokio::test(start_paused = true)]
async fn any_one_damaged_byte_costs_at_most_a_block() {
    for (file, bytes) in FORMAT_1 {
        for at in (0..bytes.len().min(200)).step_by(3) {
            let disk = stored();
            disk.files.lock().get_mut(&file).unwrap()[at] ^= 0x10;
            let world = World::new(Store::new(3, 100), 8 * MIB, MIB, disk);
            assert!(world.epoch(&[0, 1, 2], JOB).await.fetched < 0.34);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_of_a_later_format_is_refused_and_left_alone() {
    let disk = stored();
    let mut header = FORMAT_1[0].1[..44].to_vec();
    header[14] = 2;
    header.extend(blake3::hash(&header).as_bytes()[..4].to_vec());
    disk.files.lock().get_mut(&DiskFile::Index).unwrap()[..48].copy_from_slice(&header);
    let before = disk.files.lock().clone();
    let error = World::try_new(Store::new(3, 100), 8 * MIB, MIB, disk.clone())
        .err()
        .unwrap();
    assert!(error.to_string().contains("format 2") && *disk.files.lock() == before);
}
