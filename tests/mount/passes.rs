//! Jobs that give no order: samples of several files, and random reads in one large file.

use crate::harness::{Mount, testbed_with, wait_until};
use aicache::testbed::{Content, Series, Testbed};
use std::{fs::File, os::unix::fs::FileExt};

const MIB: u64 = 1 << 20;

#[test]
fn images_and_labels_with_half_cached_fetch_little_more_than_the_floor() {
    let series = |prefix: &str, size| Series {
        prefix: prefix.into(),
        ..Series::new(1170, size)
    };
    let (images, labels) = (series("images/", 114_660), series("labels/", 200));
    let testbed = testbed_with(&images);
    testbed.generate(&labels);
    let unread = series("test/", 114_660);
    testbed.generate(&unread);
    let mount = Mount::s3(&testbed, &["--ram-size", "32MiB", "--cache-size", "32MiB"]);
    let epoch = |seed| {
        for index in images.shuffled(seed) {
            for series in [&images, &labels] {
                assert!(
                    series
                        .content(index)
                        .matches(&mount.read(series.key(index)))
                );
            }
        }
        testbed.take_counters()
    };
    assert_eq!(epoch(0).bytes_of(&unread.key(0)), 0);
    epoch(1);
    let counters = epoch(2);
    let copies = counters.body_bytes as f64 / images.total_bytes() as f64;
    assert!(copies < 0.6, "{copies} copies");
    // A pause of the machine can cost a few labels. The simulation checks that otherwise all stay.
    let fetched = (0..labels.count).filter(|&index| counters.bytes_of(&labels.key(index)) > 0);
    let fetched = fetched.count() as u64;
    assert!(fetched < labels.count / 4, "{fetched} labels");
}

#[test]
fn packed_files_are_saved_for_the_next_mount() {
    let labels = Series::new(1000, 200);
    let testbed = testbed_with(&labels);
    let mount = Mount::s3(&testbed, &["--cache-size", "32MiB"]);
    for expected in [labels.total_bytes(), 0] {
        mount.read_samples(&labels, &labels.shuffled(expected), 4);
        assert_eq!(testbed.take_counters().body_bytes, expected);
        mount.remount();
    }
}

#[test]
fn random_reads_in_a_large_file_bring_one_copy_of_it_in_large_requests() {
    let (testbed, size) = (Testbed::start().unwrap(), 96 * MIB);
    let content = Content::Generated { seed: 1, size };
    testbed.put("tokens.bin", content.clone());
    let mount = Mount::s3(&testbed, &["--ram-size", "256MiB"]);
    let file = File::open(mount.path("tokens.bin")).unwrap();
    let (mut rng, mut slice) = (fastrand::Rng::with_seed(1), [0; 2048]);
    wait_until("the file is cached", || {
        let offset = rng.u64(..size - 2048);
        file.read_exact_at(&mut slice, offset).unwrap();
        assert!(content.matches_at(offset, &slice));
        testbed.counters().body_bytes >= size
    });
    assert!(content.matches(&mount.read("tokens.bin")));
    assert_eq!(testbed.counters().body_bytes, size);
    // It has 768 blocks.
    assert!(testbed.counters().requests() < 256);
}
