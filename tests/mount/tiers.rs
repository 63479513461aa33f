//! The two tiers: what they hold, what they save, and their limits.

use crate::harness::{
    Mount, aicache, disk_bytes, drop_from_page_cache, succeed, testbed_with, wait_until,
};
use crate::processes::{isolated_shell, log, server};
use aicache::testbed::{Content, Link, Series, Testbed};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

const MIB: u64 = 1 << 20;
const SAMPLE: u64 = 114_660;

#[test]
fn a_remount_fetches_nothing_again() {
    let series = Series::new(300, SAMPLE);
    let testbed = testbed_with(&series);
    let large = Content::Generated {
        seed: 1,
        size: 20 * MIB + 1,
    };
    testbed.put("large", large.clone());
    let mount = Mount::s3(&testbed, &[]);
    for expected in [series.total_bytes() + large.size(), 0] {
        mount.read_samples(&series, &series.shuffled(expected), 4);
        assert!(large.matches(&mount.read("large")));
        assert_eq!(testbed.take_counters().body_bytes, expected);
        mount.remount();
    }
}

#[test]
fn eight_readers_of_the_same_cold_samples_cause_one_fetch() {
    let series = Series::new(60, SAMPLE);
    let testbed = testbed_with(&series);
    testbed.set_link(Link::new(5.0, 0));
    let mount = Mount::s3(&testbed, &[]);
    let order: Vec<u64> = series
        .shuffled(0)
        .into_iter()
        .flat_map(|index| [index; 8])
        .collect();
    mount.read_samples(&series, &order, 8);
    let counters = testbed.counters();
    assert_eq!(
        (counters.body_bytes, counters.reads),
        (series.total_bytes(), series.count)
    );
}

#[test]
fn the_capacities_of_the_tiers_add_up() {
    // 80 MiB, which neither tier holds alone.
    let series = Series::new(730, SAMPLE);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &["--ram-size", "48MiB", "--cache-size", "48MiB"]);
    for epoch in 0..3 {
        testbed.take_counters();
        mount.read_samples(&series, &series.shuffled(epoch), 4);
    }
    assert_eq!(testbed.counters().body_bytes, 0);
    assert!(mount.stat("/reads/ram_hits") > 0 && mount.stat("/disk/used_bytes") > 0);
}

#[test]
fn both_limits_hold_while_a_thousand_open_files_bring_ten_times_the_cache() {
    let (ram, disk, overhead, step) = (8 * MIB, 16 * MIB, 64 * MIB, 64 << 10);
    let series = Series::new(1000, 4 * step);
    let testbed = testbed_with(&series);
    testbed.set_link(Link::new(2.0, 0));
    let mount = Mount::s3(&testbed, &["--ram-size", "8MiB", "--cache-size", "16MiB"]);
    let files: Vec<_> = (0..series.count)
        .map(|it| File::open(mount.path(series.key(it))).unwrap())
        .collect();
    let read = |index: u64, file: &File| {
        let mut data = vec![0; step as usize];
        for offset in (0..series.size).step_by(data.len()) {
            file.read_exact_at(&mut data, offset).unwrap();
            assert!(series.content(index).matches_at(offset, &data));
        }
    };
    std::thread::scope(|scope| {
        let readers: Vec<_> = (0..)
            .zip(&files)
            .map(|(index, file)| scope.spawn(move || read(index, file)))
            .collect();
        wait_until("the readers finish", || {
            assert!(disk_bytes(&mount.cache_dir) <= disk);
            readers.iter().all(|reader| reader.is_finished())
        });
    });
    let status = fs::read_to_string(format!("/proc/{}/status", server(&mount))).unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    let peak = peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10;
    assert!(
        peak <= ram + mount.stat("/catalog/bytes") + overhead,
        "{} MiB",
        peak / MIB
    );
    assert!(mount.stat("/ram/used_bytes") <= ram);
}

#[test]
fn a_smaller_cache_size_shrinks_the_cache_at_the_next_mount() {
    let series = Series::new(400, SAMPLE);
    let testbed = testbed_with(&series);
    let mut mount = Mount::s3(&testbed, &[]);
    mount.read_samples(&series, &series.shuffled(0), 4);
    mount.umount();
    assert!(disk_bytes(&mount.cache_dir) >= series.total_bytes());
    mount.set_flag("--cache-size", "16MiB");
    mount.mount();
    assert!(disk_bytes(&mount.cache_dir) <= 16 * MIB);
    testbed.take_counters();
    mount.read_samples(&series, &series.shuffled(1), 4);
    assert!(
        testbed.counters().body_bytes < series.total_bytes(),
        "what fits is kept"
    );
}

#[test]
fn a_smaller_cache_size_drops_pins_last_and_says_what_it_dropped() {
    let series = Series {
        directories: 2,
        ..Series::new(200, SAMPLE)
    };
    let testbed = testbed_with(&series);
    let mut mount = Mount::s3(&testbed, &[]);
    let [first, last] = [0, 199].map(|it| mount.path(series.key(it)).parent().unwrap().to_owned());
    succeed(aicache().arg("warm").arg(first));
    succeed(aicache().args(["warm", "--pin"]).arg(last));
    let pinned = mount.stat("/disk/pinned_bytes");
    let mut remount_with = |size| {
        mount.umount();
        mount.set_flag("--cache-size", size);
        let said = String::from_utf8(mount.command().output().unwrap().stderr).unwrap();
        assert!(log(&mount).contains(said.trim_start_matches("aicache: ")));
        let (pinned, on_disk) = (
            mount.stat("/disk/pinned_bytes"),
            disk_bytes(&mount.cache_dir),
        );
        testbed.take_counters();
        mount.read_samples(&series, &(100..200).collect::<Vec<_>>(), 4);
        assert_eq!(mount.stat("/disk/damaged_blocks"), 0);
        (said, pinned, on_disk, testbed.counters().body_bytes)
    };
    assert_eq!(remount_with("32MiB").0, "");

    let (said, kept, on_disk, fetched) = remount_with("16MiB");
    assert!(
        said.contains("--cache-size is too small") && said.contains("none was pinned"),
        "{said}"
    );
    assert!((kept, fetched) == (pinned, 0) && on_disk <= 16 * MIB);

    let (said, kept, on_disk, fetched) = remount_with("8MiB");
    assert!(said.contains("3.1 MiB was pinned"), "{said}");
    assert!(kept > 7 * MIB + MIB / 2 && on_disk <= 8 * MIB && fetched < 4 * MIB);
}

#[test]
fn a_default_size_drops_nothing_of_a_cache_whose_disk_has_since_been_claimed_or_filled() {
    const SCRIPT: &str = r#"
        mkdir disk a b empty && mount -t tmpfs -o size=64m tmpfs disk
        "$AICACHE" bench source --generate 260 >/dev/null
        trap 'for it in a b; do "$AICACHE" umount $it 2>/dev/null || true; done' EXIT
        "$AICACHE" mount source a --cache-dir disk/a --cache-size 40MiB && "$AICACHE" warm --pin a
        "$AICACHE" umount a
        "$AICACHE" mount empty b --cache-dir disk/b
        for _ in 1 2; do
            "$AICACHE" mount source a --cache-dir disk/a && "$AICACHE" warm --check a
            "$AICACHE" umount a
            cat /dev/zero >disk/filler || true
        done
    "#;
    let home = tempfile::tempdir().unwrap();
    let output = succeed(&mut isolated_shell(home.path(), SCRIPT));
    assert_eq!(output.matches("260 of 260").count(), 3, "{output}");
}

#[test]
fn a_cache_is_private_and_serves_no_other_source() {
    let [first, second] = ["first", "other"].map(|text| {
        let testbed = Testbed::start().unwrap();
        testbed.put("file", text);
        testbed
    });
    let mut mount = Mount::s3(&first, &["--metadata-ttl", "indefinite"]);
    assert_eq!(mount.read("file"), b"first");
    mount.set_flag("--endpoint-url", &second.endpoint());
    mount.remount();
    assert_eq!(mount.read("file"), b"other");
    for entry in fs::read_dir(&mount.cache_dir).unwrap().map(Result::unwrap) {
        assert_eq!(
            entry.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{entry:?}"
        );
    }
}

#[test]
fn a_forward_read_is_fetched_ahead_and_scattered_reads_fetch_little() {
    let (testbed, huge) = (
        Testbed::start().unwrap(),
        Content::Generated {
            seed: 1,
            size: 200 << 30,
        },
    );
    testbed.put("forward", huge.clone());
    testbed.put("scattered", huge.clone());
    let mount = Mount::s3(&testbed, &[]);
    let [forward, scattered] =
        ["forward", "scattered"].map(|key| File::open(mount.path(key)).unwrap());
    let read = |file: &File, offset: u64, length: u64| {
        let mut data = vec![0; length as usize];
        file.read_exact_at(&mut data, offset).unwrap();
        assert!(huge.matches_at(offset, &data));
    };
    let mut rng = fastrand::Rng::with_seed(0);
    (0..50).for_each(|_| read(&scattered, rng.u64(0..199 << 30), 2048));
    (0..16).for_each(|step| read(&forward, step * MIB, MIB));
    wait_until("it is fetched ahead", || {
        // Read-ahead stops for a reader that has been silent, as this one may be on a busy machine.
        drop_from_page_cache(&mount.path("forward"));
        read(&forward, 15 * MIB, MIB);
        testbed.counters().bytes_of("forward") > 20 * MIB
    });
    assert!(testbed.counters().bytes_of("scattered") <= 50 * (256 << 10));
}

#[test]
fn stats_tell_hits_from_misses_and_agree_with_the_source() {
    let series = Series::new(3, SAMPLE);
    let testbed = testbed_with(&series);
    testbed.set_link(Link::new(2.0, 0));
    let mount = Mount::s3(&testbed, &[]);
    mount.read_samples(&series, &[0, 0], 1);
    let stats = mount.stats();
    assert_eq!(
        stats["source"]["fetched_bytes"],
        testbed.counters().body_bytes
    );
    assert_eq!(
        [&stats["reads"]["miss_bytes"], &stats["reads"]["ram_bytes"]],
        [SAMPLE; 2]
    );
    assert!(stats["reads"]["waited_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(
        [&stats["ram"]["limit_bytes"], &stats["disk"]["limit_bytes"]],
        [64 * MIB, 256 * MIB]
    );
    mount.remount();
    mount.read_samples(&series, &[0], 1);
    assert_eq!(mount.stat("/reads/disk_bytes"), SAMPLE);
    assert!(succeed(&mut mount.subcommand("stats")).contains("s3://data"));
}
