//! `aicache snapshot`, and mounts of what it writes.

use crate::{
    harness::{Mount, aicache, fail, names, succeed, testbed_with},
    processes::refused,
};
use aicache::testbed::{BUCKET, REGION, Series, Testbed};
use std::fs;

/// Takes a snapshot, and prepares a mount of it.
fn snapshot(testbed: &Testbed) -> Mount {
    let mut mount = Mount::prepare_s3(testbed, "", &[]);
    let file = mount.scratch_file("snapshot", "");
    let source = [
        "snapshot",
        &format!("s3://{BUCKET}"),
        "--region",
        REGION,
        "--endpoint-url",
        &testbed.endpoint(),
    ];
    succeed(aicache().args(source).arg("-o").arg(&file));
    mount.set_flag("--snapshot", file.to_str().unwrap());
    mount
}

#[test]
fn a_snapshot_asks_for_no_metadata_and_shows_nothing_that_came_later() {
    let series = Series::new(2500, 1000);
    let testbed = testbed_with(&series);
    let mount = snapshot(&testbed);
    testbed.put("later", b"later".to_vec());
    testbed.take_counters();
    mount.mount();
    mount.read_samples(&series, &series.shuffled(0)[..200], 4);
    assert!(!mount.path("later").exists() && !names(&mount.path("")).contains(&"later".into()));
    assert!(fail(&mut mount.subcommand("refresh")).contains("snapshot"));
    assert_eq!(testbed.counters().lists + testbed.counters().stats, 0);
}

#[test]
fn a_file_that_has_changed_is_read_at_its_old_version_or_not_at_all() {
    for keeps_versions in [true, false] {
        let testbed = Testbed::start().unwrap();
        if keeps_versions {
            testbed.enable_versioning();
        }
        testbed.put("file", b"old".to_vec());
        let mount = snapshot(&testbed).mounted();
        testbed.put("file", b"new".to_vec());
        assert_eq!(
            fs::read(mount.path("file")).ok(),
            keeps_versions.then(|| b"old".to_vec())
        );
    }
}

#[test]
fn a_snapshot_of_a_directory_keeps_its_files_links_and_empty_directories() {
    let (source, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (path, file) = (
        |name| source.path().join(name),
        elsewhere.path().join("snapshot"),
    );
    fs::create_dir(path("empty")).unwrap();
    fs::write(path("file"), "bytes").unwrap();
    std::os::unix::fs::symlink("file", path("link")).unwrap();
    let take = |output| {
        let mut command = aicache();
        command
            .arg("snapshot")
            .arg(source.path())
            .arg("-o")
            .arg(output);
        command
    };
    assert!(fail(&mut take(path("inside"))).contains("inside the source"));
    succeed(&mut take(file.clone()));
    fs::write(path("empty/later"), "").unwrap();
    let mount = Mount::directory(source.path(), &["--snapshot", file.to_str().unwrap()]);
    assert_eq!(names(&mount.path("")), ["empty", "file", "link"]);
    assert!(names(&mount.path("empty")).is_empty() && mount.read("link") == b"bytes");
}

#[test]
fn a_damaged_snapshot_or_one_of_another_source_is_refused() {
    let testbed = testbed_with(&Series::new(50, 10));
    let mount = snapshot(&testbed);
    let file = mount.scratch_file("unused", "").with_file_name("snapshot");
    let whole = fs::read(&file).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, cause) in [
        (&flipped[..], "damaged"),
        (&whole[..whole.len() - 1], "cut short"),
        (b"a\nb\n", "not an aicache snapshot"),
    ] {
        fs::write(&file, bytes).unwrap();
        refused(&mut mount.command(), &mount.path(""), cause);
    }
    fs::write(&file, whole).unwrap();
    let other = Mount::prepare_s3(&testbed, "other", &["--snapshot", file.to_str().unwrap()]);
    refused(&mut other.command(), &other.path(""), "not of");
}

#[test]
fn a_snapshot_mounts_however_it_and_the_mount_spell_the_source() {
    let home = tempfile::tempdir().unwrap();
    let path = |name: &str| home.path().canonicalize().unwrap().join(name);
    fs::create_dir(path("data")).unwrap();
    fs::write(path("data/file"), "bytes").unwrap();
    std::os::unix::fs::symlink("data", path("link")).unwrap();
    let file = path("snapshot");
    let mounts = |source: &str| {
        let mount = Mount::directory(&path(source), &["--snapshot", file.to_str().unwrap()]);
        assert_eq!(mount.read("file"), b"bytes");
    };
    for spelling in ["link", "data/../link/"] {
        succeed(
            aicache()
                .arg("snapshot")
                .arg(path(spelling))
                .arg("-o")
                .arg(&file),
        );
        mounts(spelling);

        // 0.1.0 recorded the path as it was spelled. It is the first record of the only chunk.
        let (whole, resolved) = (fs::read(&file).unwrap(), path("data").as_os_str().len());
        let spelled = path(spelling.trim_end_matches('/'));
        let spelled = postcard::to_stdvec(spelled.to_str().unwrap()).unwrap();
        let (header, chunk) = (&whole[..16], &whole[16 + 36..]);
        let chunk = [&chunk[..1], &spelled, &chunk[2 + resolved..]].concat();
        let (len, hash) = (chunk.len() as u32, blake3::keyed_hash(&[0; 32], &chunk));
        fs::write(
            &file,
            [header, &len.to_le_bytes(), hash.as_bytes(), &chunk].concat(),
        )
        .unwrap();
        mounts(spelling);
        mounts("data");
    }
}
