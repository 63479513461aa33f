//! A pin lasts as long as its version, and no longer.

use crate::harness::{Mount, aicache, fail, succeed, wait_until};
use aicache::testbed::Content;
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

const FILES: u64 = 10;
const SIZE: u64 = 1 << 20;
const FLAGS: [&str; 2] = ["--cache-size", "16MiB"];

fn write_files(source: &Path, seed: u64) {
    fs::create_dir_all(source.join("d")).unwrap();
    for index in 0..FILES {
        let (seed, size) = (seed * FILES + index, SIZE);
        fs::write(
            source.join(format!("d/{index}")),
            Content::Generated { seed, size }.to_vec(),
        )
        .unwrap();
    }
}

fn pin(mount: &Mount) {
    succeed(aicache().args(["warm", "--pin"]).arg(&mount.root));
    assert_eq!(mount.stat("/disk/pinned_bytes"), FILES * SIZE);
}

#[test]
fn replaced_files_can_be_pinned_in_the_space_of_their_old_versions() {
    let notices: [fn(&Mount); 4] = [
        |mount| drop(succeed(&mut mount.subcommand("refresh"))),
        Mount::remount,
        |mount| {
            succeed(&mut mount.subcommand("refresh"));
            mount.remount();
        },
        |mount| {
            mount.umount();
            fs::remove_file(mount.cache_dir.join("names")).unwrap();
            mount.mount();
        },
    ];
    let source = tempfile::tempdir().unwrap();
    write_files(source.path(), 0);
    let mount = Mount::directory(source.path(), &FLAGS);
    pin(&mount);
    for (seed, notice) in (1..).zip(notices) {
        write_files(source.path(), seed);
        notice(&mount);
        pin(&mount);
    }
}

#[test]
fn a_pin_outlasts_a_chmod_and_ends_with_its_directory() {
    let source = tempfile::tempdir().unwrap();
    write_files(source.path(), 0);
    let mount = Mount::directory(source.path(), &FLAGS);
    pin(&mount);
    for index in 0..FILES {
        let path = source.path().join(format!("d/{index}"));
        fs::set_permissions(path, Permissions::from_mode(0o640)).unwrap();
    }
    succeed(&mut mount.subcommand("refresh"));
    wait_until("they are pinned again", || {
        let check = aicache()
            .args(["warm", "--check"])
            .arg(&mount.root)
            .output();
        check.unwrap().status.success() && mount.stat("/disk/pinned_bytes") == FILES * SIZE
    });
    fs::remove_dir_all(source.path().join("d")).unwrap();
    succeed(&mut mount.subcommand("refresh"));
    assert_eq!(mount.stat("/disk/pinned_bytes"), 0);
}

#[test]
fn the_pins_of_another_source_in_the_same_cache_are_not_taken_for_old_versions() {
    let sources = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [first, mut second] = sources.each_ref().map(|source| {
        write_files(source.path(), 0);
        Mount::prepare(source.path().to_str().unwrap(), &FLAGS)
    });
    second.cache_dir = first.cache_dir.clone();
    first.mount();
    pin(&first);
    first.umount();
    for _ in 0..2 {
        second.mount();
        assert!(fail(&mut second.subcommand("warm")).contains("that is pinned"));
        second.umount();
    }
    first.mount();
    succeed(first.subcommand("warm").arg("--check"));
    assert_eq!(first.stat("/disk/pinned_bytes"), FILES * SIZE);
}
