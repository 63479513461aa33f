//! Files of a directory source that change in place: readers survive what they would survive at
//! the source, and never get a mix.

use crate::{
    disks::Disk,
    harness::{Mount, succeed, wait_until},
    mapping::Mapping,
    processes::{replace_server, server, through},
};
use aicache::testbed::{Content, Faults, Testbed};
use nix::sys::signal::Signal;
use std::{
    fs::{self, File, Permissions},
    io::{IoSlice, Write},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant, SystemTime},
};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
/// Far more than is read ahead, and than the cache of a [`Scene`] holds.
const SIZE: u64 = 24 * MIB;
const TINY_CACHE: [&str; 4] = ["--ram-size", "8MiB", "--cache-size", "0"];

fn noise(seed: u64, size: u64) -> Vec<u8> {
    Content::Generated { seed, size }.to_vec()
}

fn append(path: &Path, bytes: &[u8]) {
    File::options()
        .append(true)
        .open(path)
        .unwrap()
        .write_all(bytes)
        .unwrap();
}

/// Overwrites part of a file and puts its mtime back, as `cp -p` does.
fn overwrite_unseen(path: &Path, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, offset).unwrap();
    file.set_modified(modified).unwrap();
}

fn drop_pages(file: &File) {
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

fn page(file: &File, offset: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 4096];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// A mount of a directory with one large `file`.
struct Scene {
    mount: Mount,
    path: PathBuf,
    bytes: Vec<u8>,
    _source: TempDir,
}

impl Scene {
    fn new(flags: &[&str]) -> Self {
        let (source, bytes) = (tempfile::tempdir().unwrap(), noise(1, SIZE - 1000));
        let path = source.path().join("file");
        fs::write(&path, &bytes).unwrap();
        Self {
            mount: Mount::directory(source.path(), &[&TINY_CACHE, flags].concat()),
            path,
            bytes,
            _source: source,
        }
    }

    fn open(&self) -> File {
        File::open(self.mount.path("file")).unwrap()
    }

    #[track_caller]
    fn expect(&self, file: &File, offset: u64) {
        let expected = &self.bytes[offset as usize..][..4096];
        assert!(
            page(file, offset).as_deref() == Some(expected),
            "at {offset}"
        );
    }
}

const HARMLESS: [fn(&Path); 6] = [
    |path| fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap(),
    |path| std::os::unix::fs::chown(path, Some(7), Some(7)).unwrap(),
    |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
    |path| append(path, &[7; 4096]),
    |path| {
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::now())
            .unwrap()
    },
    |path| {
        fs::write(path.with_extension("new"), "another file").unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    },
];

#[test]
fn a_reader_and_a_map_survive_chmod_chown_links_appends_and_renames() {
    for flags in [&[][..], &["--metadata-ttl", "0s"]] {
        let scene = Scene::new(flags);
        let file = scene.open();
        let map = Mapping::of(&file);
        scene.expect(&file, 0);
        for (step, change) in (1..).zip(HARMLESS) {
            change(&scene.path);
            // A read comes first, since a map's error would end the whole test run.
            let offset = step * 3 * MIB;
            scene.expect(&file, offset);
            assert_eq!(
                map[offset as usize + 700_000],
                scene.bytes[offset as usize + 700_000]
            );
        }
        assert!(map[..] == scene.bytes);
        assert_eq!(scene.mount.stat("/reads/errors"), 0);
    }
}

#[test]
fn a_listing_after_an_append_does_not_fail_the_reader() {
    for (size, has_saved_names) in [(3 * MIB, false), (3 * MIB, true), (SIZE, false)] {
        let (mut scene, bytes) = (Scene::new(&[]), noise(8, size - 77));
        fs::write(&scene.path, &bytes).unwrap();
        if has_saved_names {
            scene.mount.set_flag("--cache-size", "8MiB");
            scene.mount.remount();
            assert!(scene.mount.path("file").exists());
            scene.mount.remount();
        }
        let file = scene.open();
        assert!(page(&file, 0).is_some());
        append(&scene.path, &[7; 4096]);
        for _ in 0..40 {
            succeed(
                std::process::Command::new("ls")
                    .arg("-l")
                    .arg(&scene.mount.root),
            );
        }
        let mut read = vec![0; bytes.len()];
        file.read_exact_at(&mut read, 0).unwrap();
        assert!(read == bytes);
    }
}

#[test]
fn a_file_that_is_being_read_outlives_its_name() {
    let scene = Scene::new(&[]);
    let file = scene.open();
    scene.expect(&file, 0);
    HARMLESS[5](&scene.path);
    scene.expect(&file, 10 * MIB);
    fs::remove_file(&scene.path).unwrap();
    scene.expect(&file, 20 * MIB);
}

#[test]
fn a_file_that_was_read_to_its_end_keeps_its_size_after_an_append_and_a_crash() {
    let scene = Scene::new(&[]);
    let file = scene.open();
    let read_all = || {
        drop_pages(&file);
        let mut bytes = vec![0; SIZE as usize];
        let len = file.read_at(&mut bytes, 0).unwrap();
        assert!(bytes[..len] == scene.bytes);
    };
    read_all();
    replace_server(&scene.mount, server(&scene.mount), Signal::SIGKILL);
    append(&scene.path, &[7; 5000]);
    read_all();
    read_all();
    assert_eq!(file.metadata().unwrap().len(), scene.bytes.len() as u64);
}

#[test]
fn a_file_that_is_opened_and_then_appended_to_reads_whole() {
    let scene = Scene::new(&[]);
    let mut file = scene.open();
    append(&scene.path, &[7; 5000]);
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut file, &mut bytes).unwrap();
    assert!(bytes == fs::read(&scene.path).unwrap());
}

#[test]
fn a_rewrite_of_what_was_served_fails_the_reader_whatever_hides_it() {
    let hidings: [fn(&Path); 4] = [
        |_| {},
        |path| fs::rename(path, path.with_extension("moved")).unwrap(),
        HARMLESS[0],
        HARMLESS[3],
    ];
    for hide in hidings {
        let scene = Scene::new(&[]);
        let file = scene.open();
        // What is served in between pushes the first blocks out of the cache.
        (0..16 * MIB)
            .step_by(128 << 10)
            .for_each(|offset| scene.expect(&file, offset));
        overwrite_unseen(&scene.path, 2 * MIB + 5, b"changed");
        overwrite_unseen(&scene.path, 23 * MIB, b"changed");
        hide(&scene.path);
        let old = &scene.bytes[23 * MIB as usize..][..4096];
        drop_pages(&file);
        assert!(
            page(&file, 23 * MIB).is_none_or(|bytes| bytes == old),
            "a mix"
        );
    }
}

#[test]
fn a_file_that_keeps_growing_can_always_be_opened_and_read() {
    let source = tempfile::tempdir().unwrap();
    let (path, whole) = (source.path().join("log"), noise(2, 64 * MIB));
    fs::write(&path, &whole[..5 * MIB as usize]).unwrap();
    let (mount, stop) = (
        &Mount::directory(source.path(), &[]),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            let lines = whole[5 * MIB as usize..].chunks(100);
            for line in lines.take_while(|_| !stop.load(Relaxed)) {
                append(&path, line);
                thread::sleep(Duration::from_micros(200));
            }
        });
        let read = move || {
            let size = fs::metadata(mount.path("log"))?.len();
            Ok::<_, std::io::Error>((size, fs::read(mount.path("log"))?))
        };
        let readers =
            [(); 4].map(|()| scope.spawn(move || (0..6).map(|_| read()).collect::<Vec<_>>()));
        let reads = readers.map(|reader| reader.join().unwrap());
        stop.store(true, Relaxed);
        for (size, bytes) in reads.into_iter().flatten().map(Result::unwrap) {
            assert!(bytes.len() as u64 >= size && whole.starts_with(&bytes));
        }
    });
}

#[test]
fn a_file_that_is_replaced_more_often_than_it_settles_is_read_all_the_same() {
    let disk = Disk::with_whole_seconds();
    let replace = |round: u32| {
        fs::write(disk.path("next"), format!("{round:05}").repeat(20)).unwrap();
        fs::rename(disk.path("next"), disk.path("status")).unwrap();
    };
    replace(0);
    let (mount, stop) = (Mount::directory(&disk.point, &[]), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in (1..).take_while(|_| !stop.load(Relaxed)) {
                replace(round);
                thread::sleep(Duration::from_millis(200));
            }
        });
        let reads: Vec<_> = (0..20).map(|_| fs::read(mount.path("status"))).collect();
        stop.store(true, Relaxed);
        for bytes in reads.into_iter().map(Result::unwrap) {
            assert_eq!(bytes, bytes[..5].repeat(20));
        }
    });
}

#[test]
fn in_the_middle_of_a_job_an_append_is_survived_and_a_longer_rewrite_is_never_cut() {
    for is_append in [true, false] {
        let scene = Scene::new(&[]);
        let others = (0..1100).map(|index| index.to_string());
        others
            .clone()
            .for_each(|name| fs::write(scene.path.with_file_name(name), "x").unwrap());
        scene.mount.read("1099");
        others.for_each(|name| assert!(scene.mount.path(name).exists()));
        scene.expect(&scene.open(), 0);
        wait_until("what the read began has ended", || {
            let fetched = || scene.mount.stat("/source/fetched_bytes");
            fetched() == fetched()
        });
        if !is_append {
            overwrite_unseen(&scene.path, 12 * MIB, &noise(9, 12 * MIB));
        }
        append(&scene.path, &[7; 5000]);
        let file = scene.open();
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        match file.read_exact_at(&mut bytes, 0) {
            Ok(()) => assert!(bytes == scene.bytes || bytes == fs::read(&scene.path).unwrap()),
            Err(error) => assert!(!is_append, "{error}"),
        }
    }
}

#[test]
fn a_manifest_that_is_appended_to_between_opens_reads_every_time() {
    let source = tempfile::tempdir().unwrap();
    let (path, mut lines) = (source.path().join("manifest"), Vec::from(*b"first\n"));
    fs::write(&path, &lines).unwrap();
    let mount = Mount::directory(source.path(), &[]);
    for round in 0..20 {
        let known = fs::metadata(mount.path("manifest")).unwrap().len() as usize;
        append(&path, format!("line {round}\n").as_bytes());
        lines.extend(format!("line {round}\n").bytes());
        let read = mount.read("manifest");
        assert!(read.len() >= known && lines.starts_with(&read) && read.ends_with(b"\n"));
    }
}

#[test]
fn a_file_that_is_filled_in_the_second_it_was_made_is_never_cached_unfilled() {
    let disk = Disk::with_whole_seconds();
    let mount = Mount::directory(&disk.point, &[]);
    let (small, large) = (noise(3, 4096), noise(4, 8 * MIB));
    let mut attempt = 0;
    wait_until(
        "files are made, opened and filled within one second",
        || {
            attempt += 1;
            let files = [("small", &small), ("large", &large)].map(|(name, bytes)| {
                let name = format!("{name}{attempt}");
                let file = File::create(disk.path(&name)).unwrap();
                file.set_len(bytes.len() as u64).unwrap();
                (
                    file.metadata().unwrap().ctime(),
                    file,
                    mount.path(name),
                    bytes,
                )
            });
            thread::scope(|scope| {
                let readers = files
                    .each_ref()
                    .map(|(_, _, path, _)| scope.spawn(move || fs::read(path)));
                let has_read = || readers.iter().all(|it| it.is_finished());
                wait_until("they are being read", || {
                    has_read() || mount.stat("/reads/waiting") >= 2
                });
                files
                    .iter()
                    .for_each(|(_, file, _, bytes)| file.write_all_at(bytes, 0).unwrap());
            });
            files
                .iter()
                .all(|(made, file, ..)| file.metadata().unwrap().ctime() == *made)
        },
    );
    for _ in 0..2 {
        assert!(mount.read(format!("small{attempt}")) == small);
        assert!(mount.read(format!("large{attempt}")) == large);
        mount.remount();
    }
}

#[test]
fn a_read_during_one_long_write_does_not_cache_the_old_bytes() {
    let (testbed, slow) = (Testbed::start().unwrap(), tempfile::tempdir().unwrap());
    let (head, tail) = (noise(5, MIB), noise(6, MIB));
    testbed.put("tail", tail.clone());
    let _slow = testbed.mount_directory(slow.path()).unwrap();
    let disk = Disk::new();
    fs::write(disk.path("file"), noise(7, 2 * MIB)).unwrap();
    let mount = Mount::directory(&disk.point, &[]);
    let hang = |hang| {
        testbed.set_faults(Faults {
            hang,
            reads_only: true,
            ..Faults::default()
        });
    };
    hang(true);
    thread::scope(|scope| {
        // The write stops half way, at the first page that it must fault in.
        scope.spawn(|| {
            let map = Mapping::of(&File::open(slow.path().join("tail")).unwrap());
            let mut file = File::options().write(true).open(disk.path("file")).unwrap();
            let written = file.write_vectored(&[IoSlice::new(&head), IoSlice::new(&map)]);
            assert_eq!(written.unwrap() as u64, 2 * MIB);
        });
        wait_until("the write has stopped", || testbed.counters().hung > 0);
        let (reader, started) = (scope.spawn(|| fs::read(mount.path("file"))), Instant::now());
        wait_until("the write is older than a tick of the clock", || {
            reader.is_finished() || started.elapsed() > Duration::from_secs(2)
        });
        hang(false);
    });
    mount.remount();
    assert!(mount.read("file") == [head, tail].concat());
}

#[test]
fn a_snapshot_survives_what_moves_only_the_ctime_but_not_a_rewrite() {
    let (source, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (path, snapshot) = (
        |name| source.path().join(name),
        home.path().join("snapshot"),
    );
    for name in ["chmod", "link", "rewritten", "replaced", "unseen"] {
        fs::write(path(name), "first").unwrap();
    }
    let mut take = crate::harness::aicache();
    succeed(
        take.arg("snapshot")
            .arg(source.path())
            .arg("-o")
            .arg(&snapshot),
    );
    HARMLESS[0](&path("chmod"));
    HARMLESS[2](&path("link"));
    fs::write(path("rewritten"), "other").unwrap();
    overwrite_unseen(&path("unseen"), 0, b"other");
    fs::write(path("new"), "other").unwrap();
    let modified = path("replaced").metadata().unwrap().modified().unwrap();
    File::open(path("new"))
        .unwrap()
        .set_modified(modified)
        .unwrap();
    fs::rename(path("new"), path("replaced")).unwrap();
    let mount = Mount::directory(source.path(), &["--snapshot", snapshot.to_str().unwrap()]);
    assert!(mount.read("chmod") == b"first" && mount.read("link") == b"first");
    for name in ["rewritten", "replaced", "unseen"] {
        assert!(fs::read(mount.path(name)).is_err(), "{name}");
    }
}

#[test]
fn more_large_files_than_descriptors_can_be_read() {
    let source = tempfile::tempdir().unwrap();
    for index in 0..400 {
        let file = File::create(source.path().join(index.to_string())).unwrap();
        file.write_all_at(&noise(index, 4096), 8 * MIB).unwrap();
        file.set_len(16 * MIB).unwrap();
    }
    let mount = Mount::prepare(source.path().to_str().unwrap(), &["--source-timeout", "5s"]);
    let limited = ["--nofile=256", env!("CARGO_BIN_EXE_aicache")];
    succeed(&mut through("prlimit", &limited, &mount.command()));
    for index in 0..400 {
        let file = File::open(mount.path(index.to_string())).unwrap();
        assert_eq!(page(&file, 8 * MIB), Some(noise(index, 4096)));
    }
}

/// Another mount of aicache is the source, since it numbers its inodes in the order of their lookups.
#[test]
fn files_that_only_get_new_inode_numbers_stay_cached_but_swapped_ones_do_not() {
    let disk = Disk::with_whole_seconds();
    let names = ["kept/a", "kept/b", "one/twin", "two/twin"];
    wait_until("all are made within one second", || {
        let times = names.map(|name| {
            fs::create_dir_all(disk.path(name).parent().unwrap()).unwrap();
            fs::write(disk.path(name), name).unwrap();
            disk.path(name).metadata().unwrap().ctime()
        });
        times.iter().all(|&time| time == times[0])
    });
    let lower = Mount::directory(&disk.point, &["--cache-size", "0"]);
    let upper = Mount::directory(&lower.root, &[]);
    names
        .iter()
        .for_each(|name| assert_eq!(upper.read(name), name.as_bytes()));
    let snapshot = upper.scratch.path().join("snapshot");
    let mut take = crate::harness::aicache();
    succeed(
        take.arg("snapshot")
            .arg(&lower.root)
            .arg("-o")
            .arg(&snapshot),
    );
    let number = |name| lower.path(name).metadata().unwrap().ino();
    let before = names.map(number);
    upper.umount();
    for (from, to) in [("one", "spare"), ("two", "one"), ("spare", "two")] {
        fs::rename(disk.path(from), disk.path(to)).unwrap();
    }
    fs::create_dir_all(disk.path("x/y/z/z/z/z/z/z")).unwrap();
    lower.remount();
    number("x/y/z/z/z/z/z/z");
    assert!(
        names
            .iter()
            .zip(before)
            .all(|(name, before)| number(name) != before)
    );

    upper.mount();
    assert!(upper.read("kept/a") == b"kept/a" && upper.read("kept/b") == b"kept/b");
    assert_eq!(upper.stat("/source/fetched_bytes"), 0);
    assert_eq!(upper.read("one/twin"), b"two/twin");
    succeed(&mut upper.subcommand("evict"));
    assert_eq!(upper.read("kept/a"), b"kept/a");
    let frozen = Mount::directory(&lower.root, &["--snapshot", snapshot.to_str().unwrap()]);
    assert!(frozen.read("kept/b") == b"kept/b" && fs::read(frozen.path("one/twin")).is_err());
}
