//! The settings of a mount, its defaults, and what it refuses.

use crate::harness::{Mount, aicache, fail, is_mounted, names, succeed, testbed_with};
use crate::lifecycle::small_dataset;
use crate::processes::{isolated_shell, refused};
use aicache::testbed::{Faults, Series, Testbed};
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

fn bare_mount(source: impl AsRef<Path>, point: &Path, cache_home: &Path) -> Command {
    let mut command = aicache();
    command.arg("mount").arg(source.as_ref()).arg(point);
    command.env("XDG_CACHE_HOME", cache_home);
    command
}

#[test]
fn a_file_can_say_everything_and_a_flag_wins_over_it() {
    let (source, mount) = small_dataset();
    let text = format!(
        "source = {:?}\nmountpoint = 'mount'\ncache-dir = 'cache'\n\
         ram-size = '16MiB'\ncache-size = '32MiB'\n",
        source.path()
    );
    let file = mount.scratch_file("mount.toml", text);
    succeed(
        aicache()
            .args(["mount", "--ram-size", "24MiB", "--config"])
            .arg(file),
    );
    assert_eq!(mount.read("a"), b"sample");
    assert_eq!(mount.stat("/ram/limit_bytes"), 24 << 20);
    assert_eq!(mount.stat("/disk/limit_bytes"), 32 << 20);
    assert!(mount.cache_dir.is_dir());
}

#[test]
fn objects_show_with_the_owner_and_modes_that_were_given() {
    let testbed = Testbed::start().unwrap();
    testbed.put("d/a", "sample");
    let flags = [
        "--uid",
        "12",
        "--gid",
        "34",
        "--file-mode",
        "604",
        "--dir-mode",
        "0705",
    ];
    let mount = Mount::s3(&testbed, &flags);
    for (path, mode) in [("d", 0o705), ("d/a", 0o604)] {
        let found = mount.path(path).metadata().unwrap();
        assert_eq!(
            (found.uid(), found.gid(), found.mode() & 0o7777),
            (12, 34, mode)
        );
    }
}

#[test]
fn mounts_with_no_flags_neither_collide_nor_overcommit_and_find_their_cache_again() {
    let (source, first) = small_dataset();
    let second = Mount::prepare("unused", &[]);
    let home = first.scratch.path();
    for mount in [&first, &second] {
        succeed(&mut bare_mount(&source, &mount.root, home));
        assert_eq!(mount.read("a"), b"sample");
    }
    let total = |pointer| first.stat(pointer) + second.stat(pointer);
    let memory = nix::sys::sysinfo::sysinfo().unwrap().ram_total();
    let disk = nix::sys::statvfs::statvfs(home).unwrap();
    assert!(total("/ram/limit_bytes") <= memory / 4);
    assert!(total("/disk/limit_bytes") < disk.blocks_available() * disk.fragment_size());
    let caches = names(&home.join("aicache"));
    assert_eq!(caches.len(), 2);
    first.umount();
    succeed(&mut bare_mount(&source, &first.root, home));
    assert_eq!(names(&home.join("aicache")), caches);
}

#[test]
fn a_cache_directory_with_other_files_in_it_is_left_as_it_is() {
    let (_source, mount) = small_dataset();
    fs::create_dir(&mount.cache_dir).unwrap();
    fs::write(mount.cache_dir.join("index"), "mine").unwrap();
    let mode = || mount.cache_dir.metadata().unwrap().mode();
    let before = mode();
    mount.mount();
    mount.read("a");
    mount.umount();
    assert_eq!(fs::read(mount.cache_dir.join("index")).unwrap(), b"mine");
    assert_eq!((names(&mount.cache_dir).len(), mode()), (2, before));
}

#[test]
fn a_default_cache_on_a_network_filesystem_is_refused_with_the_flag_to_use() {
    let (source, mount) = small_dataset();
    let testbed = Testbed::start().unwrap();
    let home = tempfile::tempdir().unwrap();
    let _remote = testbed.mount_directory(home.path()).unwrap();
    let cause = "name a local disk with --cache-dir";
    refused(
        &mut bare_mount(&source, &mount.root, home.path()),
        &mount.root,
        cause,
    );
}

#[test]
fn bad_settings_get_one_line() {
    let (source, mount) = small_dataset();
    let file = mount.scratch_file("bad.toml", "\n\"ram\\nsize\" = '1GB'\n");
    for (flags, cause) in [
        (["--cache-size", "100"], "needs a unit"),
        (["--ram-size", "1MiB"], "at least 8MiB"),
        (["--metadata-ttl", "60"], "with a unit"),
        (["--cache-sise", "1GB"], "--cache-size"),
        (["--file-mode", "600"], "for object stores"),
        (["--config", "/no/such.toml"], "cannot read /no/such.toml"),
        (["--config", "/dev/zero"], "larger than"),
        (
            ["--config", file.to_str().unwrap()],
            r"line 2: unknown key `ram\nsize`",
        ),
    ] {
        let mut command = bare_mount(&source, &mount.root, mount.scratch.path());
        refused(command.args(flags), &mount.root, cause);
    }
    refused(
        aicache().arg("mount").arg(source.path()),
        &mount.root,
        "no mountpoint",
    );
}

#[test]
fn paths_that_clash_get_one_line_and_leave_the_source_alone() {
    let (source, mount) = small_dataset();
    let (data, point, scratch) = (source.path(), &mount.root, mount.scratch.path());
    let link = scratch.join("link");
    symlink(data, &link).unwrap();
    let file = mount.scratch_file("file", "");
    for (source, point, cache, cause) in [
        (data, point, &link.join("cache"), "inside the source"),
        (data, point, &point.join("cache"), "inside the mount"),
        (data, point, &file, "--cache-dir"),
        (
            data,
            &link.join("inner"),
            &mount.cache_dir,
            "lies inside it",
        ),
        (data, &link, &mount.cache_dir, "it is the source"),
        (data, &file, &mount.cache_dir, "Not a directory"),
        (
            data,
            &scratch.join("a/b"),
            &mount.cache_dir,
            "nor its parent",
        ),
        (data, &scratch.into(), &"/no/cache".into(), "not empty"),
        (
            Path::new("/no/such/data"),
            point,
            &mount.cache_dir,
            "/no/such/data",
        ),
    ] {
        let mut command = bare_mount(source, point, scratch);
        refused(command.arg("--cache-dir").arg(cache), point, cause);
    }
    assert_eq!(names(data), ["a"]);
    assert_eq!(names(scratch), ["file", "link", "mount"]);
}

#[test]
fn a_cache_directory_serves_one_mount_at_a_time() {
    let (source, first) = small_dataset();
    let second = Mount::prepare("unused", &[]);
    first.mount();
    let mut command = bare_mount(&source, &second.root, second.scratch.path());
    refused(
        command.arg("--cache-dir").arg(&first.cache_dir),
        &second.root,
        "in use",
    );
    assert_eq!(first.read("a"), b"sample");
}

#[test]
fn a_source_that_cannot_be_listed_gets_one_line() {
    let testbed = testbed_with(&Series::new(1, 1));
    let endpoint = testbed.endpoint();
    let mount = Mount::prepare(
        "s3://absent",
        &["--endpoint-url", &endpoint, "--region", "r"],
    );
    refused(&mut mount.command(), &mount.root, "s3://absent");
    testbed.set_faults(Faults {
        hang: true,
        ..Faults::default()
    });
    let mount = Mount::prepare_s3(&testbed, "", &[]);
    refused(&mut mount.command(), &mount.root, "cannot list");
}

#[test]
fn a_host_without_fuse_is_told_how_to_get_it() {
    let (source, mount) = small_dataset();
    let script = r#"mount -t tmpfs none /dev; touch /dev/null; "$AICACHE" mount "$0" mount --cache-dir cache"#;
    let message = fail(isolated_shell(mount.scratch.path(), script).arg(source.path()));
    assert!(message.contains("modprobe fuse"), "{message}");
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_closed_output_is_no_panic() {
    let (_source, mount) = small_dataset();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    succeed(mount.command().stdout(writer.try_clone().unwrap()));
    succeed(aicache().arg("--help").stdout(writer));
    assert_eq!(mount.read("a"), b"sample");
}
