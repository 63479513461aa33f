//! A read gives one version of a file, and an open shows what the source held a lifetime ago at most.

use crate::harness::{Mount, drop_from_page_cache, names, succeed, wait_until};
use aicache::testbed::{Content, Faults, Testbed};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const LIFETIME: Duration = Duration::from_secs(1);
const LARGE: u64 = 64 << 20;

/// Either kind of source, with the same ways to change it.
enum Source {
    Bucket(Testbed),
    Directory(TempDir),
}

impl Source {
    fn bucket() -> Self {
        Self::Bucket(Testbed::start().unwrap())
    }

    fn directory() -> Self {
        Self::Directory(tempfile::tempdir().unwrap())
    }

    fn mount(&self, lifetime: &str) -> Mount {
        let flags = ["--metadata-ttl", lifetime];
        match self {
            Self::Bucket(testbed) => Mount::s3(testbed, &flags),
            Self::Directory(root) => Mount::directory(root.path(), &flags),
        }
    }

    /// In a directory this rewrites the file in place.
    fn put(&self, key: &str, content: impl Into<Content>) {
        match self {
            Self::Bucket(testbed) => testbed.put(key, content),
            Self::Directory(root) => {
                let path = root.path().join(key);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, content.into().to_vec()).unwrap();
            }
        }
    }

    fn delete(&self, key: &str) {
        match self {
            Self::Bucket(testbed) => testbed.delete(key),
            Self::Directory(root) => fs::remove_file(root.path().join(key)).unwrap(),
        }
    }
}

/// The promise is about time itself, so the first look after it must already be right.
fn outlive_the_lifetime() {
    let changed = Instant::now();
    // The kernel counts a lifetime in ticks, and rounds up.
    wait_until("the lifetime is over", || {
        changed.elapsed() > LIFETIME + Duration::from_millis(50)
    });
}

fn changes_show(source: &Source, lifetime: &str, then: impl Fn(&Mount)) {
    for name in ["deleted", "grown", "replaced", "retyped", "same", "shrunk"] {
        source.put(&format!("d/{name}"), "first");
    }
    let mount = source.mount(lifetime);
    let read =
        |name: &str| fs::read_to_string(mount.path("d").join(name)).map_err(|error| error.kind());
    for name in names(&mount.path("d")) {
        assert_eq!(read(&name).unwrap(), "first");
    }
    assert_eq!(read("new"), Err(ErrorKind::NotFound));
    source.delete("d/deleted");
    source.delete("d/retyped");
    let changes = [
        ("grown", "first and more"),
        ("replaced", "other"),
        ("shrunk", "fi"),
        ("new", "new"),
        ("retyped/x", "x"),
    ];
    for (name, text) in changes {
        source.put(&format!("d/{name}"), text);
    }
    then(&mount);
    for (name, text) in changes {
        assert_eq!(read(name).as_deref(), Ok(text), "{name}");
    }
    assert_eq!(read("deleted"), Err(ErrorKind::NotFound));
    assert_eq!(
        names(&mount.path("d")),
        ["grown", "new", "replaced", "retyped", "same", "shrunk"]
    );
    let fetched = mount.stat("/source/fetched_bytes");
    drop_from_page_cache(&mount.path("d/same"));
    assert_eq!(read("same").unwrap(), "first");
    assert_eq!(
        mount.stat("/source/fetched_bytes"),
        fetched,
        "an unchanged file stays cached"
    );
}

fn refresh(mount: &Mount) {
    succeed(&mut mount.subcommand("refresh"));
}

#[test]
fn changes_in_a_bucket_show_after_the_lifetime() {
    changes_show(&Source::bucket(), "1s", |_| outlive_the_lifetime());
}

#[test]
fn changes_in_a_directory_show_after_the_lifetime() {
    changes_show(&Source::directory(), "1s", |_| outlive_the_lifetime());
}

#[test]
fn refresh_shows_changes_at_once() {
    changes_show(&Source::bucket(), "indefinite", refresh);
    changes_show(&Source::directory(), "indefinite", refresh);
}

#[test]
fn changes_made_while_unmounted_show_after_the_lifetime() {
    for source in [Source::bucket(), Source::directory()] {
        changes_show(&source, "1s", |mount| {
            mount.remount();
            outlive_the_lifetime();
        });
    }
}

#[test]
fn a_rewrite_that_keeps_size_and_mtime_is_noticed() {
    let source = tempfile::tempdir().unwrap();
    let path = source.path().join("file");
    fs::write(&path, "first").unwrap();
    let modified = path.metadata().unwrap().modified().unwrap();
    let mount = Mount::directory(source.path(), &["--metadata-ttl", "1s"]);
    assert_eq!(fs::read(mount.path("file")).unwrap(), b"first");
    fs::write(&path, "other").unwrap();
    File::open(&path).unwrap().set_modified(modified).unwrap();
    outlive_the_lifetime();
    assert_eq!(fs::read(mount.path("file")).unwrap(), b"other");
}

/// Reads a file's head, replaces the file, and says whether its middle can still be read.
fn survives_replacement(source: &Source, new_size: u64) -> bool {
    let old = Content::Generated {
        seed: 1,
        size: LARGE,
    };
    let new = Content::Generated {
        seed: 2,
        size: new_size,
    };
    source.put("file", old.clone());
    let mount = source.mount("indefinite");
    let (file, mut data) = (File::open(mount.path("file")).unwrap(), vec![0; 4096]);
    file.read_exact_at(&mut data, 0).unwrap();
    source.put("file", new.clone());
    let mut read_at = |offset| match file.read_at(&mut data, offset) {
        Ok(length) => {
            assert!(
                length == data.len() && old.matches_at(offset, &data),
                "a mix or a short file"
            );
            true
        }
        Err(_) => false,
    };
    let before_refresh = read_at(LARGE / 2);
    refresh(&mount);
    assert!(new.matches(&mount.read("file")));
    read_at(LARGE - 4096) && before_refresh
}

#[test]
fn an_open_file_gives_its_own_version_or_an_error() {
    for new_size in [LARGE, 100] {
        assert!(!survives_replacement(&Source::bucket(), new_size));
        assert!(!survives_replacement(&Source::directory(), new_size));
    }
}

#[test]
fn a_server_that_ignores_if_match_causes_no_mix() {
    let testbed = Testbed::start().unwrap();
    testbed.set_faults(Faults {
        ignore_if_match: true,
        ..Faults::default()
    });
    assert!(!survives_replacement(&Source::Bucket(testbed), LARGE));
}

#[test]
fn a_bucket_that_keeps_versions_serves_an_open_file_to_its_end() {
    let testbed = Testbed::start().unwrap();
    testbed.enable_versioning();
    assert!(survives_replacement(&Source::Bucket(testbed), 100));
}

#[test]
fn a_file_that_was_seen_and_then_replaced_at_another_size_reads_at_the_first_open() {
    for source in [Source::bucket(), Source::directory()] {
        // With more, a pass would be recognised and would fetch their old versions.
        let files: Vec<_> = (10..24).map(|index| index.to_string()).collect();
        files.iter().for_each(|name| source.put(name, "first"));
        let mount = source.mount("indefinite");
        assert_eq!(names(&mount.root), files);
        for (name, text) in files.iter().zip(["the second", "2nd"].iter().cycle()) {
            assert_eq!(mount.path(name).metadata().unwrap().len(), 5);
            source.put(name, *text);
            assert_eq!(fs::read_to_string(mount.path(name)).unwrap(), *text);
        }
    }
}

#[test]
fn a_long_listing_by_another_program_does_not_make_the_next_open_fail() {
    for source in [Source::bucket(), Source::directory()] {
        (0..100).for_each(|index| source.put(&index.to_string(), "first"));
        let mount = source.mount("60s");
        succeed(std::process::Command::new("ls").arg("-l").arg(&mount.root));
        source.put("50", "the second");
        assert_eq!(mount.read("50"), b"the second");
    }
}

#[test]
fn a_reader_that_was_told_an_old_size_gets_an_error_rather_than_a_cut_file() {
    for source in [Source::bucket(), Source::directory()] {
        // So many names in a row are a job's, and the last is opened without asking the source.
        let files: Vec<_> = (0..1500).map(|index| index.to_string()).collect();
        files.iter().for_each(|name| source.put(name, "first"));
        let mount = source.mount("indefinite");
        files
            .iter()
            .for_each(|name| assert!(mount.path(name).exists()));
        source.put("1499", "the second");
        wait_until("the new version is read", || {
            let file = File::open(mount.path("1499")).unwrap();
            let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
            let is_read = file.read_exact_at(&mut bytes, 0).is_ok();
            assert!(!is_read || bytes == b"the second");
            is_read
        });
    }
}

#[test]
fn a_buckets_directories_have_a_date_that_an_archive_can_hold() {
    let source = Source::bucket();
    source.put("dir/file", "bytes");
    let mount = source.mount("1s");
    for dir in ["", "dir"] {
        assert_eq!(mount.path(dir).metadata().unwrap().mtime(), 946_684_800);
    }
}

#[test]
fn a_directory_that_was_removed_shows_nothing_to_those_still_in_it() {
    let testbed = Testbed::start().unwrap();
    testbed.put("keep", Vec::new());
    testbed.put("dir/file", b"old".to_vec());
    let mount = Mount::s3(&testbed, &["--metadata-ttl", "0s"]);
    let dir = std::fs::File::open(mount.path("dir")).unwrap();
    let is_found = || rustix::fs::statat(&dir, "file", rustix::fs::AtFlags::empty()).is_ok();
    assert!(is_found());
    testbed.delete("dir/file");
    assert!(!mount.path("dir").exists());
    testbed.put("dir/file", b"new".to_vec());
    assert!(!is_found() && mount.read("dir/file") == b"new");
}
