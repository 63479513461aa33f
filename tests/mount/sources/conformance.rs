//! One suite over every kind of source.

use super::clouds::{Api, Mock};
use super::*;
use aicache::source::Error;
use aicache::testbed::Testbed;
use std::fs;
use tempfile::TempDir;

enum Place {
    Directory(TempDir),
    S3(Testbed),
    Mock(Api, Mock),
}

impl Place {
    /// The source is a prefix, so that there is something outside it.
    fn write(&self, path: &str, bytes: Option<&[u8]>) {
        let key = format!("the set/{path}");
        match (self, bytes) {
            (Self::Directory(dir), None) => fs::remove_file(dir.path().join(key)).unwrap(),
            (Self::Directory(dir), Some(bytes)) => {
                let (path, new) = (dir.path().join(key), dir.path().join("new"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(&new, bytes).unwrap();
                fs::rename(new, path).unwrap();
            }
            (Self::S3(testbed), None) => testbed.delete(&key),
            (Self::S3(testbed), Some(bytes)) => testbed.put(&key, bytes.to_vec()),
            (Self::Mock(_, mock), bytes) => mock.write(&key, bytes),
        }
    }

    fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.write(path, Some(bytes.as_ref()));
    }

    async fn open_bucket(&self, bucket: &str) -> Source {
        let (scheme, endpoint) = match self {
            Self::Directory(dir) => {
                let path = dir.path().join(bucket.replace("data/", ""));
                return open(path.to_str().unwrap(), &Access::default()).await;
            }
            Self::S3(testbed) => ("s3", testbed.endpoint()),
            Self::Mock(Api::Gcs, mock) => ("gs", mock.endpoint.clone()),
            Self::Mock(Api::Azure, mock) => ("az", mock.endpoint.clone()),
        };
        open(&format!("{scheme}://{bucket}"), &anonymous(&endpoint)).await
    }

    async fn open(&self) -> Source {
        self.open_bucket("data/the set").await
    }
}

macro_rules! suite {
    ($kind:ident, $place:expr $(, $extra:ident)*) => {
        suite!(@all $kind, $place,
            every_name_that_can_be_a_path_lists_and_reads,
            any_range_reads_exactly,
            a_listing_and_a_stat_agree,
            nothing_outside_the_source_is_found,
            a_changed_file_never_reads_as_its_old_version,
            a_directory_of_many_pages_lists_whole,
            a_missing_source_is_named_in_one_line
            $(, $extra)*);
    };
    (@all $kind:ident, $place:expr, $($promise:ident),*) => {
        mod $kind {
            use super::*;
            $(#[tokio::test]
            async fn $promise() {
                super::$promise(&$place).await
            })*
        }
    };
}

macro_rules! store_suite {
    ($kind:ident, $place:expr) => {
        suite!(
            $kind,
            $place,
            keys_that_cannot_be_paths_hide_no_others,
            a_kept_version_is_read_after_it_is_replaced
        );
    };
}

suite!(directory, Place::Directory(tempfile::tempdir().unwrap()));
store_suite!(s3, Place::S3(Testbed::start().unwrap()));
store_suite!(gcs, Place::Mock(Api::Gcs, Mock::start(Api::Gcs)));
store_suite!(azure, Place::Mock(Api::Azure, Mock::start(Api::Azure)));

async fn every_name_that_can_be_a_path_lists_and_reads(place: &Place) {
    let longest = "n".repeat(255);
    let mut odd = [
        " a ",
        "a",
        "a b",
        "a+b",
        "a%20b",
        "%",
        "%2F",
        "%2e%2e",
        "#?&=",
        "<'\">",
        "&amp;",
        "\\",
        "...",
        "~*",
        "\u{1}\t\u{7f}",
        "two\r\nlines",
        "é",
        "e\u{301}",
        "猫🐈",
        &longest,
    ];
    odd.sort();
    for name in odd {
        place.put(&format!("{name}/{name}"), name);
    }
    let source = place.open().await;
    assert_eq!(names(&source, "").await, odd.map(|name| format!("{name}/")));
    for name in odd {
        assert_eq!(names(&source, name).await, [name]);
        assert_eq!(
            read_whole(&source, &format!("{name}/{name}")).await,
            name.as_bytes()
        );
    }
    assert_eq!(source.stats().skipped_names, 0);
}

async fn any_range_reads_exactly(place: &Place) {
    let bytes = noise(1, 5_000_001);
    place.put("large", &bytes);
    place.put("empty", "");
    let source = place.open().await;
    assert_eq!(read_whole(&source, "empty").await, b"");
    let attrs = stat(&source, "large").await;
    for range in [
        0..5_000_001,
        0..1,
        5_000_000..5_000_001,
        7..7,
        131_071..4_200_000,
    ] {
        let read = read(
            &source,
            "large",
            &attrs,
            range.start as u64..range.end as u64,
        )
        .await;
        assert!(read.unwrap() == bytes[range]);
    }
}

async fn a_listing_and_a_stat_agree(place: &Place) {
    for path in ["a", "a-", "a.d/file", "b/c/file"] {
        place.put(path, path);
    }
    let source = place.open().await;
    let before_any_listing = stat(&source, "a").await;
    assert_eq!(stat(&source, "").await.kind, Kind::Directory);
    assert_eq!(names(&source, "").await, ["a", "a-", "a.d/", "b/"]);
    for entry in source.list_if_small(b"").await.unwrap().unwrap().iter() {
        let attrs = source.stat(entry.name).await.unwrap();
        assert_eq!(attrs.kind, entry.kind);
        assert_eq!(entry.attrs, source.backend().lists_attrs().then_some(attrs));
    }
    assert_eq!(stat(&place.open().await, "a").await, before_any_listing);
    assert_eq!(stat(&source, "a").await, before_any_listing);
}

async fn nothing_outside_the_source_is_found(place: &Place) {
    place.put("dir/file", "in");
    place.put("../outside", "out");
    let source = place.open().await;
    let long = ["x"; 3000].join("/");
    for path in [
        "di",
        "dir/fil",
        "dir/file/x",
        "../outside",
        "dir/../dir",
        "/dir",
        "dir/",
        "dir//file",
        "a\0",
        &long,
    ] {
        assert!(
            matches!(source.stat(path.as_bytes()).await, Err(Error::NotFound)),
            "{path}"
        );
    }
}

async fn a_changed_file_never_reads_as_its_old_version(place: &Place) {
    place.put("file", "first");
    let source = place.open().await;
    for next in [Some("other"), Some("cut"), Some("has grown"), None] {
        let old = stat(&source, "file").await;
        place.write("file", next.map(str::as_bytes));
        for range in [0..old.size, 1..old.size] {
            assert!(matches!(
                read(&source, "file", &old, range).await,
                Err(Error::Changed)
            ));
        }
        if let Some(next) = next {
            assert_eq!(read_whole(&source, "file").await, next.as_bytes());
        }
    }
}

async fn a_directory_of_many_pages_lists_whole(place: &Place) {
    let name = |n| format!("img_{n:07}{}", if n % 7 == 0 { "/" } else { "" });
    let expected: Vec<_> = (0..9000).map(name).collect();
    for name in &expected {
        place.put(&format!("many/{}", name.replace('/', "/file")), "");
    }
    let source = place.open().await;
    assert!(names(&source, "many").await == expected);
    assert!(source.list_if_small(b"many").await.unwrap().is_none());
}

async fn a_missing_source_is_named_in_one_line(place: &Place) {
    place.put("file", "");
    place.open().await.check().await.unwrap();
    for missing in ["absent", "data/absent", "data/the set/file"] {
        let error = place
            .open_bucket(missing)
            .await
            .check()
            .await
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&missing.replace("data/", "")) && !error.contains('\n'),
            "{error}"
        );
    }
}

async fn keys_that_cannot_be_paths_hide_no_others(place: &Place) {
    let too_long = format!("a/{}", "n".repeat(256));
    for key in [
        "",
        "a/",
        "a//b",
        "a/../b",
        "a/.",
        &too_long,
        "a/z",
        "clash",
        "clash/inner",
        "empty/",
    ] {
        place.put(key, "");
    }
    let source = place.open().await;
    assert_eq!(names(&source, "").await, ["a/", "clash/", "empty/"]);
    for directory in ["a", "clash", "empty"] {
        assert_eq!(stat(&source, directory).await.kind, Kind::Directory);
    }
    assert!(names(&source, "empty").await.is_empty());
    for _ in 0..2 {
        assert_eq!(names(&source, "a").await, ["z"]);
        assert_eq!(source.stats().skipped_names, 4);
    }
}

async fn a_kept_version_is_read_after_it_is_replaced(place: &Place) {
    match place {
        Place::S3(testbed) => testbed.enable_versioning(),
        Place::Mock(_, mock) => mock.state.lock().keeps_versions = true,
        Place::Directory(_) => unreachable!("a directory keeps no versions"),
    }
    place.put("a file", "older");
    place.put("a file", "first");
    let source = place.open().await;
    let old = stat(&source, "a file").await;
    for next in [Some(&b"other"[..]), None] {
        place.write("a file", next);
        assert_eq!(
            read(&place.open().await, "a file", &old, 1..5)
                .await
                .unwrap(),
            b"irst"
        );
    }
}
