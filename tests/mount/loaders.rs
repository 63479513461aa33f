//! The system calls that data loaders make.

use crate::harness::{Mount, drop_from_page_cache, names, succeed, testbed_with};
use crate::mapping::Mapping;
use aicache::testbed::{Content, Series, Testbed};
use nix::dir::{Dir, Type};
use nix::fcntl::OFlag;
use nix::sys::{stat::Mode, statvfs};
use nix::unistd::{Whence, lseek};
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::process::Command;

const MIB: u64 = 1 << 20;

#[test]
fn random_preads_and_maps_are_exact_with_a_tenth_of_the_data_cached() {
    let testbed = Testbed::start().unwrap();
    let edges = [4096, 128 << 10, MIB, 4 * MIB]
        .into_iter()
        .flat_map(|at| [at - 1, at, at + 1]);
    let sizes: Vec<u64> = [0, 1, 114_660, 70 * MIB + 7, 150 * MIB]
        .into_iter()
        .chain(edges)
        .collect();
    for (seed, &size) in (0..).zip(&sizes) {
        testbed.put(&size.to_string(), Content::Generated { seed, size });
    }
    let mount = Mount::s3(&testbed, &["--ram-size", "8MiB", "--cache-size", "16MiB"]);
    let probe = |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for size in sizes.iter().chain(&sizes) {
            let (key, size) = (size.to_string(), *size);
            let (content, file) = (
                testbed.content(&key).unwrap(),
                File::open(mount.path(&key)).unwrap(),
            );
            let maps = if size == 0 {
                Vec::new()
            } else {
                vec![Mapping::of(&file), Mapping::private(&file)]
            };
            for _ in 0..2 + size / (8 * MIB) {
                let (offset, length) = (rng.u64(0..size + 2), rng.u64(1..MIB) >> rng.u32(0..12));
                let mut data = vec![0; length as usize];
                let got = file.read_at(&mut data, offset).unwrap();
                assert_eq!(
                    got as u64,
                    length.min(size.saturating_sub(offset)),
                    "{key} at {offset}"
                );
                assert!(
                    content.matches_at(offset, &data[..got]),
                    "{key} at {offset}"
                );
                for map in &maps {
                    let offset = rng.u64(0..size);
                    let data = &map[offset as usize..size.min(offset + length) as usize];
                    assert!(content.matches_at(offset, data), "{key} mapped at {offset}");
                }
            }
            drop(maps);
            drop_from_page_cache(&mount.path(&key));
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || probe(seed)))));
    for key in sizes.iter().map(u64::to_string) {
        assert!(
            testbed.content(&key).unwrap().matches(&mount.read(&key)),
            "{key} from start to end"
        );
    }
}

#[test]
fn flock_and_statfs_work() {
    let series = Series::new(1, 100);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let [first, second] = [0, 0].map(|index| File::open(mount.path(series.key(index))).unwrap());
    first.lock_shared().unwrap();
    assert!(matches!(second.try_lock(), Err(TryLockError::WouldBlock)));
    first.unlock().unwrap();
    second.try_lock().unwrap();
    let usage = statvfs::statvfs(&mount.root).unwrap();
    assert_eq!(usage.name_max(), 255);
    assert!(usage.block_size() > 0 && usage.flags().contains(statvfs::FsFlags::ST_RDONLY));
}

#[test]
fn listings_fill_in_the_type_of_each_entry() {
    let source = tempfile::tempdir().unwrap();
    fs::create_dir(source.path().join("directory")).unwrap();
    fs::write(source.path().join("file"), "x").unwrap();
    symlink("file", source.path().join("link")).unwrap();
    let mount = Mount::directory(source.path(), &[]);
    let mut stream = Dir::open(&mount.root, OFlag::O_RDONLY, Mode::empty()).unwrap();
    let describe = |entry: nix::dir::Entry| {
        (
            entry.file_name().to_str().unwrap().to_owned(),
            entry.file_type().unwrap(),
        )
    };
    let mut entries: Vec<_> = stream
        .iter()
        .map(|entry| describe(entry.unwrap()))
        .collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let directories = [".", "..", "directory"].map(|name| (name, Type::Directory));
    let expected = directories
        .into_iter()
        .chain([("file", Type::File), ("link", Type::Symlink)]);
    assert_eq!(
        entries,
        expected
            .map(|(name, kind)| (name.to_owned(), kind))
            .collect::<Vec<_>>()
    );
}

#[test]
fn a_listing_rewinds_and_seeks_even_after_the_directory_has_changed() {
    let series = Series {
        directories: 0,
        ..Series::new(3000, 1)
    };
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let open = || File::open(&mount.root).unwrap();
    let all = |stream: &mut Dir| -> Vec<String> {
        stream
            .iter()
            .map(|entry| entry.unwrap().file_name().to_str().unwrap().into())
            .collect()
    };
    let mut stream = Dir::from_fd(open().into()).unwrap();
    let whole = all(&mut stream);
    assert_eq!(whole.len(), 3002);
    assert_eq!(all(&mut stream), whole, "after a rewind");

    // One entry makes the C library read a page, and the shared descriptor then says where that ended.
    let shared = open();
    let mut stream = Dir::from_fd(shared.try_clone().unwrap().into())
        .unwrap()
        .into_iter();
    stream.next().unwrap().unwrap();
    let offset = lseek(&shared, 0, Whence::SeekCur).unwrap();
    let from_offset = || {
        let file = open();
        lseek(&file, offset, Whence::SeekSet).unwrap();
        all(&mut Dir::from_fd(file.into()).unwrap())
    };
    let rest = from_offset();
    assert!(!rest.is_empty() && rest.len() < whole.len() && whole.ends_with(&rest));
    testbed.delete(&whole[2]);
    succeed(&mut mount.subcommand("refresh"));
    assert_eq!(from_offset(), rest, "after an earlier entry has gone");
}

#[test]
fn a_child_goes_on_reading_an_inherited_descriptor() {
    let series = Series::new(1, 3 * MIB);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let mut file = File::open(mount.path(series.key(0))).unwrap();
    let mut data = vec![0; 1000];
    file.read_exact(&mut data).unwrap();
    data.extend(Command::new("cat").stdin(file).output().unwrap().stdout);
    assert!(series.content(0).matches(&data));
}

#[test]
fn every_change_is_refused_with_erofs_and_the_source_is_never_written() {
    let testbed = Testbed::start().unwrap();
    testbed.put("directory/file", "x");
    let mount = Mount::s3(&testbed, &[]);
    let [directory, file, new] = ["directory", "directory/file", "new"].map(|it| mount.path(it));
    let changes = [
        ("create", fs::write(&new, "y")),
        (
            "append",
            OpenOptions::new().append(true).open(&file).map(drop),
        ),
        (
            "truncate",
            nix::unistd::truncate(&file, 0).map_err(Into::into),
        ),
        (
            "chmod",
            fs::set_permissions(&file, fs::Permissions::from_mode(0o600)),
        ),
        (
            "utime",
            File::open(&file)
                .unwrap()
                .set_modified(std::time::UNIX_EPOCH),
        ),
        ("rename", fs::rename(&file, &new)),
        ("link", fs::hard_link(&file, &new)),
        ("symlink", symlink("x", &new)),
        ("unlink", fs::remove_file(&file)),
        ("mkdir", fs::create_dir(&new)),
        ("rmdir", fs::remove_dir(&directory)),
    ];
    for (call, result) in changes {
        assert_eq!(
            result.map_err(|error| error.kind()),
            Err(ErrorKind::ReadOnlyFilesystem),
            "{call}"
        );
    }
    assert_eq!(names(&mount.root), ["directory"]);
    assert_eq!(testbed.counters().writes, 0);
}
