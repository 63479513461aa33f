//! How keys and a directory's files show in a mount.

use crate::harness::{Mount, names, succeed};
use aicache::testbed::Testbed;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

#[test]
fn every_key_that_can_be_a_path_lists_and_reads() {
    let longest = "n".repeat(255);
    let mut keys = vec![
        " lead",
        "trail ",
        "a b",
        "a+b",
        "a%20b",
        "100%",
        "#1",
        "why?",
        "a&b=<c>",
        "\"q'",
        "back\\slash",
        "*",
        "caf\u{e9}",
        "cafe\u{301}",
        "数据",
        "🙂",
        "...",
        ".hidden",
        "Case",
        "case",
        "tab\there",
        "new\nline",
        &longest,
    ];
    keys.sort_unstable();
    let testbed = Testbed::start().unwrap();
    for key in &keys {
        testbed.put(&format!("set 1+%/{key}"), *key);
        testbed.put(&format!("set 1+%/nested/{key}/file"), *key);
    }
    let mount = Mount::prepare_s3(&testbed, "set 1+%", &[]).mounted();
    for key in &keys {
        assert_eq!(mount.read(key), key.as_bytes());
        assert_eq!(mount.read(format!("nested/{key}/file")), key.as_bytes());
    }
    assert_eq!(names(&mount.path("nested")), keys);
    assert_eq!(names(&mount.root).len(), keys.len() + 1);
}

#[test]
fn a_key_that_cannot_be_a_path_is_counted_and_hides_no_other() {
    let testbed = Testbed::start().unwrap();
    for key in [
        "a//b",
        "a/../b",
        "a/./b",
        &format!("a/{}", "n".repeat(256)),
        "a/-first",
        "a/z",
    ] {
        testbed.put(key, key);
    }
    let mount = Mount::s3(&testbed, &[]);
    assert_eq!(names(&mount.path("a")), ["-first", "z"]);
    assert_eq!(mount.read("a/z"), b"a/z");
    assert_eq!(mount.stat("/source/skipped_names"), 4);
}

#[test]
fn a_directory_wins_a_clash_and_a_marker_is_a_directory() {
    let testbed = Testbed::start().unwrap();
    for key in ["a", "a-", "a-/x", "a/x", "empty/"] {
        testbed.put(key, if key.ends_with('/') { "" } else { key });
    }
    let mount = Mount::s3(&testbed, &[]);
    assert_eq!(mount.read("a/x"), b"a/x");
    assert_eq!(names(&mount.root), ["a", "a-", "empty"]);
    assert!(mount.path("a-").is_dir());
    assert_eq!(names(&mount.path("empty")), [""; 0]);
    assert_eq!(
        fs::read(mount.path("absent")).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn a_prefix_shows_nothing_of_its_neighbours() {
    let testbed = Testbed::start().unwrap();
    for key in ["train/x", "train2/y", "train.txt"] {
        testbed.put(key, key);
    }
    assert_eq!(
        names(&Mount::prepare_s3(&testbed, "train", &[]).mounted().root),
        ["x"]
    );
}

#[test]
fn modes_owners_times_and_links_show_as_at_a_directory_source() {
    let source = tempfile::tempdir().unwrap();
    let raw = OsStr::from_bytes(b"not utf-8 \xff");
    let at = |name: &OsStr| source.path().join(name);
    fs::write(at(raw), "bytes").unwrap();
    fs::set_permissions(at(raw), Permissions::from_mode(0o451)).unwrap();
    File::open(at(raw))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::new(1_000_000_000, 123))
        .unwrap();
    fs::create_dir(at("directory".as_ref())).unwrap();
    fs::set_permissions(at("directory".as_ref()), Permissions::from_mode(0o2750)).unwrap();
    symlink("../nowhere", at("link".as_ref())).unwrap();
    let mount = Mount::directory(source.path(), &[]);
    for name in [raw, "directory".as_ref(), "link".as_ref()] {
        let describe = |path| {
            let it = fs::symlink_metadata(path).unwrap();
            (
                it.mode(),
                it.uid(),
                it.gid(),
                it.modified().unwrap(),
                (!it.is_dir()).then_some(it.len()),
            )
        };
        assert_eq!(describe(mount.path(name)), describe(at(name)), "{name:?}");
    }
    assert_eq!(
        fs::read_link(mount.path("link")).unwrap().as_os_str(),
        "../nowhere"
    );
    assert_eq!(mount.read(raw), b"bytes");
}

#[test]
fn the_daemon_does_not_follow_a_directory_that_became_a_link() {
    let (source, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let inside = source.path().join("directory");
    fs::create_dir(&inside).unwrap();
    fs::write(inside.join("file"), "inside ").unwrap();
    fs::write(outside.path().join("file"), "outside").unwrap();
    let mount = Mount::directory(source.path(), &["--metadata-ttl", "indefinite"]);
    let file = mount.path("directory/file");
    assert_eq!(file.metadata().unwrap().len(), 7);
    fs::remove_dir_all(&inside).unwrap();
    symlink(outside.path(), &inside).unwrap();
    assert!(fs::read(&file).is_err());
    assert_eq!(mount.stat("/source/fetched_bytes"), 0);
    succeed(&mut mount.subcommand("refresh"));
    assert_eq!(
        fs::read_link(mount.path("directory")).unwrap(),
        outside.path()
    );
}
