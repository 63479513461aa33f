//! A damaged, full or missing cache costs time only.

use crate::harness::{Mount, succeed, testbed_with};
use crate::processes::isolated_shell;
use aicache::testbed::{Series, Testbed};
use std::fs::{self, OpenOptions};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const SMALL_RAM: [&str; 2] = ["--ram-size", "8MiB"];
const FLIPS: u64 = 50;

/// Reads and checks every sample, and says how many came from the source.
fn samples_fetched(mount: &Mount, testbed: &Testbed, series: &Series) -> u64 {
    testbed.take_counters();
    mount.read_samples(series, &series.shuffled(1), 4);
    testbed.counters().body_bytes.div_ceil(series.size)
}

fn cache_files(mount: &Mount, prefixes: &[&str]) -> Vec<PathBuf> {
    let entries = fs::read_dir(&mount.cache_dir).unwrap().map(Result::unwrap);
    let chosen = entries.filter(|entry| {
        prefixes
            .iter()
            .any(|it| entry.file_name().to_string_lossy().starts_with(it))
    });
    let paths: Vec<_> = chosen.map(|entry| entry.path()).collect();
    assert!(!paths.is_empty(), "the cache has none of {prefixes:?}");
    paths
}

fn flip_bytes(path: &Path) {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();
    let (size, mut rng, mut byte) = (
        file.metadata().unwrap().len(),
        fastrand::Rng::with_seed(0),
        [0],
    );
    for offset in (0..FLIPS.min(size)).map(|_| rng.u64(0..size)) {
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[!byte[0]], offset).unwrap();
    }
    file.sync_all().unwrap();
}

fn truncate(path: &Path) {
    let file = OpenOptions::new().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}

fn delete(path: &Path) {
    fs::remove_file(path).unwrap();
}

type Damage = fn(&Path);

/// Each damage, and how many samples it may cost if it is done to the data or the index.
fn damages(series: &Series) -> [(Damage, RangeInclusive<u64>); 3] {
    let (all, half) = (series.count, series.count / 2);
    [
        (flip_bytes, 1..=FLIPS),
        (truncate, half - 1..=half + 2),
        (delete, all..=all),
    ]
}

#[test]
fn damage_between_mounts_is_refetched_once() {
    let series = Series::new(150, 114_660);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &SMALL_RAM);
    mount.read_samples(&series, &series.shuffled(0), 4);
    for (damage, cost) in damages(&series) {
        for prefix in ["data.", "index", "names"] {
            mount.umount();
            cache_files(&mount, &[prefix])
                .iter()
                .for_each(|path| damage(path));
            mount.mount();
            let lost = samples_fetched(&mount, &testbed, &series);
            let cost = if prefix == "names" {
                0..=0
            } else {
                cost.clone()
            };
            assert!(cost.contains(&lost), "{prefix}: {lost} is not in {cost:?}");
            assert_eq!(samples_fetched(&mount, &testbed, &series), 0, "{prefix}");
        }
    }
}

#[test]
fn damage_under_a_live_mount_gives_no_wrong_byte() {
    let series = Series::new(300, 114_660);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &SMALL_RAM);
    for (damage, cost) in damages(&series) {
        // Everything is then on disk alone, and the counters start from zero.
        mount.remount();
        mount.read_samples(&series, &series.shuffled(0), 4);
        mount.remount();
        cache_files(&mount, &["data.", "index", "names"])
            .iter()
            .for_each(|path| damage(path));
        let lost = samples_fetched(&mount, &testbed, &series);
        assert!(cost.contains(&lost), "{lost} is not in {cost:?}");
        assert_eq!(mount.stat("/disk/damaged_blocks"), lost);
    }
    mount.remount();
    mount.read_samples(&series, &series.shuffled(2), 4);
}

#[test]
fn a_disk_that_someone_else_fills_is_set_aside_and_comes_back() {
    let home = tempfile::tempdir().unwrap();
    let script = r#"
        mkdir disk mount
        mount -t tmpfs -o size=80m tmpfs disk
        "$AICACHE" bench source --generate 200
        "$AICACHE" mount source mount --cache-dir disk/cache --ram-size 8MiB --cache-size 64MiB
        trap '"$AICACHE" umount mount' EXIT
        epoch() { "$AICACHE" bench mount --epochs 1 --verify --drop-page-cache --no-plan; }
        until_state() {
            for try in $(seq 600); do
                epoch
                if "$AICACHE" stats mount --json | grep -q "\"state\": *\"$1\""; then return; fi
                sleep 0.1
            done
            echo "the disk never became '$1'" >&2
            exit 1
        }
        cat /dev/zero > disk/filler || true
        until_state 'not writing'
        rm disk/filler
        until_state ok
        epoch
        du -m disk/cache | cut -f 1
    "#;
    let output = succeed(&mut isolated_shell(home.path(), script));
    let mebibytes: u64 = output.lines().last().unwrap().parse().unwrap();
    assert!(
        mebibytes > 0,
        "nothing was written after the disk came back"
    );
}
