//! Plans of byte ranges in a file that does not fit, and what a job is told when it ends.

use crate::harness::{Mount, drop_from_page_cache, succeed, wait_until};
use crate::{mapping::Mapping, processes::isolated_shell};
use aicache::testbed::Testbed;
use std::{
    fs::{self, File, Permissions},
    ops::Range,
    os::unix::fs::{FileExt, PermissionsExt},
};

const FILE_BYTES: usize = 96 << 20;
const SMALL_CACHE: [&str; 4] = ["--ram-size", "16MiB", "--cache-size", "0"];

fn content() -> Vec<u8> {
    let mut bytes = vec![0; FILE_BYTES];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Plans records of many lengths, in a shuffled order, that lie `spacing` apart up to the file's end.
fn plan_records(mount: &Mount, spacing: usize) -> Vec<Range<usize>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let ends = (spacing..=FILE_BYTES).rev().step_by(spacing);
    let mut records: Vec<_> = ends.map(|end| end - rng.usize(1..40_000)..end).collect();
    rng.shuffle(&mut records);
    let line = |record: &Range<usize>| format!("records\t{}\t{}\n", record.start, record.len());
    let order = mount.scratch_file("order", records.iter().map(line).collect::<String>());
    succeed(
        mount
            .subcommand("plan")
            .args(["--name", "job", "--order"])
            .arg(order),
    );
    records
}

fn read(file: &File, record: &Range<usize>) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; record.len()];
    file.read_exact_at(&mut bytes, record.start as u64)
        .map(|()| bytes)
}

#[test]
fn planned_records_are_exact_and_cost_their_own_pages_once_the_cache_is_full() {
    let (testbed, content) = (Testbed::start().unwrap(), content());
    testbed.put("records", content.clone());
    let mount = Mount::s3(&testbed, &SMALL_CACHE);
    let records = plan_records(&mount, 150_001);
    let file = File::open(mount.path("records")).unwrap();
    for record in &records {
        assert!(
            read(&file, record).unwrap() == content[record.clone()],
            "{record:?}"
        );
    }
    // Whole blocks would come to the whole file.
    let fetched = testbed.counters().body_bytes;
    assert!(fetched < FILE_BYTES as u64 / 2, "{fetched}");

    drop_from_page_cache(&mount.path("records"));
    let (records, map) = (plan_records(&mount, 70_001), Mapping::of(&file));
    for record in records {
        assert!(map[record.clone()] == content[record.clone()], "{record:?}");
    }
}

#[test]
fn a_reader_of_parts_of_blocks_survives_a_chmod_but_not_a_rewrite_of_what_it_read() {
    let content = content();
    for is_rewritten in [false, true] {
        let source = tempfile::tempdir().unwrap();
        let path = source.path().join("records");
        fs::write(&path, &content).unwrap();
        let mount = Mount::directory(source.path(), &SMALL_CACHE);
        let records = plan_records(&mount, 300_001);
        let file = File::open(mount.path("records")).unwrap();
        wait_until("the cache is full", || {
            mount.stat("/prefetch/bytes") > 12 << 20
        });
        for record in &records {
            assert!(read(&file, record).unwrap() == content[record.clone()]);
        }
        if is_rewritten {
            let last = records
                .iter()
                .rfind(|record| record.end < FILE_BYTES)
                .unwrap();
            let writer = File::options().write(true).open(&path).unwrap();
            writer
                .write_all_at(&[!content[last.start]], last.start as u64)
                .unwrap();
        }
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        let unread = records
            .iter()
            .map(|record| record.end - 150_000..record.end - 149_000);
        let outcomes: Vec<_> = unread
            .map(|it| read(&file, &it).map(|got| got == content[it]))
            .collect();
        assert!(outcomes.iter().flatten().all(|&is_exact| is_exact));
        assert_eq!(outcomes.iter().any(Result::is_err), is_rewritten);
    }
}

#[test]
fn a_job_that_read_from_a_mount_ends_with_one_line_about_it() {
    let home = tempfile::tempdir().unwrap();
    let script = r#"
        mkdir source
        head -c 3M /dev/zero >source/a
        head -c 1M /dev/zero >source/b
        echo other >source/other
        export XDG_CACHE_HOME=$PWD
        set -- mount source mount --cache-dir cache --ram-size 32MiB --cache-size 0
        "$AICACHE" "$@" >/dev/null
        trap '"$AICACHE" umount mount' EXIT
        mkfifo go back
        (read -r _ <go; cp mount/other /dev/null; echo >back) &
        "$AICACHE" run -- sh -c 'echo >go; read -r _ <back' 2>&1 | cat
        "$AICACHE" run -- cp mount/a /dev/null 2>&1 | cat
        "$AICACHE" "$@" -- cp mount/b /dev/null 2>&1
    "#;
    let said = succeed(&mut isolated_shell(home.path(), script));
    let lines: Vec<_> = said.lines().collect();
    assert_eq!(lines.len(), 2, "{said}");
    for (line, size) in lines.into_iter().zip(["3.0 MiB", "1.0 MiB"]) {
        let end = format!("0% were planned, and {size} was fetched against a floor of {size}");
        assert!(
            line.contains("/mount: reads waited") && line.ends_with(&end),
            "{line}"
        );
    }
}
