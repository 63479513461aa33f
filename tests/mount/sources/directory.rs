//! What only a directory source has: symlinks, special files, ACLs and a page cache.

use super::*;
use crate::harness::wait_until;
use aicache::source::Error;
use rustix::fs::{XattrFlags, setxattr};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

async fn open_directory(path: &Path, allow_other: bool) -> Source {
    open(
        path.to_str().unwrap(),
        &Access {
            allow_other,
            ..Access::default()
        },
    )
    .await
}

fn fifo(path: &Path) {
    nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
}

/// Gives `path` an ACL that leaves its mode at 644 and shuts one user out.
pub fn deny_one_user(path: &Path) -> Vec<u8> {
    let entries = [
        (0x01, 6, !0),
        (0x02, 0, 4242),
        (0x04, 4, !0),
        (0x10, 4, !0),
        (0x20, 4, !0),
    ];
    let words = entries
        .into_iter()
        .flat_map(|(tag, rights, id): (u32, u32, u32)| [tag | rights << 16, id]);
    let acl: Vec<u8> = [2]
        .into_iter()
        .chain(words)
        .flat_map(u32::to_le_bytes)
        .collect();
    setxattr(path, "system.posix_acl_access", &acl, XattrFlags::empty()).unwrap();
    acl
}

#[tokio::test]
async fn symlinks_show_and_are_never_followed_and_special_files_are_hidden() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name| dir.path().join(name);
    fs::create_dir(at("real")).unwrap();
    fs::write(at("real/file"), "bytes").unwrap();
    symlink("real", at("link")).unwrap();
    fifo(&at("fifo"));
    let _socket = std::os::unix::net::UnixListener::bind(at("socket")).unwrap();
    let source = open_directory(dir.path(), false).await;
    assert_eq!(names(&source, "").await, ["link", "real/"]);
    assert_eq!(source.stats().skipped_names, 2);
    let link = stat(&source, "link").await;
    assert_eq!((link.kind, &link.extra[..]), (Kind::Symlink, &b"real"[..]));
    for hidden in ["link/file", "fifo", "socket"] {
        assert!(matches!(
            source.stat(hidden.as_bytes()).await,
            Err(Error::NotFound)
        ));
    }
    assert!(matches!(source.list(b"link").await, Err(Error::NotFound)));

    let file = stat(&source, "real/file").await;
    for swapped in ["link/file", "link", "fifo", "real"] {
        assert!(matches!(
            read(&source, swapped, &file, 0..5).await,
            Err(Error::Changed)
        ));
    }
}

#[tokio::test]
async fn a_rewrite_that_keeps_size_and_mtime_is_a_new_version() {
    let dir = tempfile::tempdir().unwrap();
    let file = File::create(dir.path().join("file")).unwrap();
    file.write_all_at(b"first", 0).unwrap();
    let before = file.metadata().unwrap();
    let source = open_directory(dir.path(), false).await;
    let old = stat(&source, "file").await;
    assert_eq!(read(&source, "file", &old, 0..2).await.unwrap(), b"fi");
    wait_until("the file's clock has ticked", || {
        file.write_all_at(b"other", 0).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        file.metadata().unwrap().ctime_nsec() != before.ctime_nsec()
    });
    assert!(matches!(
        read(&source, "file", &old, 2..5).await,
        Err(Error::Changed)
    ));
    assert_ne!(stat(&source, "file").await.version, old.version);
}

#[tokio::test]
async fn a_root_that_is_made_anew_is_followed() {
    let dir = tempfile::tempdir().unwrap();
    let source = open_directory(dir.path(), false).await;
    assert!(names(&source, "").await.is_empty());
    fs::remove_dir(&dir).unwrap();
    fs::create_dir(&dir).unwrap();
    fs::write(dir.path().join("new"), "").unwrap();
    stat(&source, "").await;
    assert_eq!(names(&source, "").await, ["new"]);
}

#[tokio::test]
async fn a_small_file_costs_one_open_and_leaves_no_copy_in_the_page_cache() {
    let (testbed, dir) = (
        aicache::testbed::Testbed::start().unwrap(),
        tempfile::tempdir().unwrap(),
    );
    testbed.put("file", noise(1, 114_660));
    let _mounted = testbed.mount_directory(dir.path()).unwrap();
    let source = open_directory(dir.path(), false).await;
    let attrs = stat(&source, "file").await;
    for _ in 0..2 {
        testbed.take_counters();
        assert!(read(&source, "file", &attrs, 0..attrs.size).await.unwrap() == noise(1, 114_660));
        let asked = testbed.counters();
        assert_eq!(
            (asked.opens, asked.reads, asked.body_bytes),
            (1, 1, attrs.size)
        );
    }
}

#[tokio::test]
async fn other_users_get_the_acls_and_the_rules_of_directories_above_the_source() {
    // Under /tmp whatever TMPDIR says, since every directory above the source counts.
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let root = dir.path().join("set");
    let chmod =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    fs::create_dir(&root).unwrap();
    chmod(&root, 0o755);
    fs::write(root.join("file"), "").unwrap();
    let acl = deny_one_user(&root.join("file"));
    let source = open_directory(&root, true).await;
    assert_eq!(stat(&source, "file").await.extra, acl);
    for (above, shown) in [(0o711, 0o755), (0o750, 0o750), (0o700, 0o700)] {
        chmod(dir.path(), above);
        assert_eq!(stat(&source, "").await.mode, shown);
    }
    assert_eq!(
        stat(&open_directory(&root, false).await, "").await.mode,
        0o755
    );
}
