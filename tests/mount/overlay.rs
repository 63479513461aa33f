//! Programs can create files beside the data, and the source stays as it is.

use crate::harness::{Mount, drop_from_page_cache, names, succeed, testbed_with, wait_until};
use crate::mapping::Mapping;
use crate::processes::{isolated_shell, refused, replace_server, server, supervisor};
use aicache::testbed::Series;
use aicache::vfs::overlay::MARKER;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use tempfile::TempDir;

/// A source with `a` and `train/deep/b`, and a mount of it that is yet to be made.
struct Scene {
    mount: Mount,
    source: TempDir,
    overlay: PathBuf,
}

impl Scene {
    fn prepare() -> Self {
        let source = tempfile::tempdir().unwrap();
        fs::create_dir_all(source.path().join("train/deep")).unwrap();
        fs::write(source.path().join("a"), "sample a").unwrap();
        fs::write(source.path().join("train/deep/b"), "sample b").unwrap();
        let mut mount = Mount::prepare(source.path().to_str().unwrap(), &[]);
        let overlay = mount.scratch.path().join("overlay");
        mount.set_flag("--overlay", overlay.to_str().unwrap());
        Self {
            mount,
            source,
            overlay,
        }
    }

    fn mounted() -> Self {
        let scene = Self::prepare();
        scene.mount.mount();
        scene
    }

    fn parked(&self) -> usize {
        names(&self.overlay.join(MARKER)).len()
    }
}

/// Every path beneath `root`, with its content or target.
fn tree(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let (mut found, mut dirs) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
            let (path, kind) = (entry.path(), entry.file_type().unwrap());
            let content = if kind.is_dir() {
                dirs.push(path.clone());
                b"a directory".into()
            } else if kind.is_symlink() {
                path.read_link()
                    .unwrap()
                    .into_os_string()
                    .into_encoded_bytes()
            } else {
                drop_from_page_cache(&path);
                fs::read(&path).unwrap()
            };
            let twice = found.insert(path.strip_prefix(root).unwrap().into(), content);
            assert!(twice.is_none(), "{path:?} is listed twice");
        }
    }
    found
}

fn errno<T>(outcome: io::Result<T>) -> Option<i32> {
    outcome.err().and_then(|error| error.raw_os_error())
}

fn create(path: impl AsRef<Path>) -> File {
    File::create_new(path).unwrap()
}

fn content(file: &File) -> Vec<u8> {
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn files_are_made_beside_the_data_and_outlast_the_mount() {
    let scene = Scene::mounted();
    let (mount, before) = (&scene.mount, tree(scene.source.path()));
    let mut file = create(mount.path("train/deep/tmp"));
    let bytes: Vec<u8> = (0..3_000_000u32).map(|it| (it % 251) as u8).collect();
    file.write_all(&bytes).unwrap();
    file.set_len(2_000_000).unwrap();
    Mapping::store(&file, b"mapped");
    file.sync_all().unwrap();
    let expected = [b"mapped", &bytes[6..2_000_000]].concat();
    assert!(fs::read(scene.overlay.join("train/deep/tmp")).unwrap() == expected);

    file.lock().unwrap();
    assert!(
        File::open(mount.path("train/deep/tmp"))
            .unwrap()
            .try_lock()
            .is_err()
    );
    let time = SystemTime::UNIX_EPOCH + Duration::new(1_000_000, 7);
    file.set_modified(time).unwrap();
    file.set_permissions(Permissions::from_mode(0o440)).unwrap();
    drop(file);
    fs::create_dir(mount.path("train/out")).unwrap();
    fs::rename(mount.path("train/deep/tmp"), mount.path("train/out/index")).unwrap();
    symlink("../deep/b", mount.path("train/out/link")).unwrap();
    File::open(mount.path("train")).unwrap().sync_all().unwrap();

    mount.remount();
    assert_eq!(names(&mount.root), ["a", "train"]);
    assert_eq!(names(&mount.path("train")), ["deep", "out"]);
    assert_eq!(names(&scene.overlay.join("train")), ["out"]);
    assert!(mount.read("train/out/index") == expected);
    assert_eq!(mount.read("train/out/link"), b"sample b");
    let found = mount.path("train/out/index").metadata().unwrap();
    assert_eq!(
        (found.mode() & 0o7777, found.modified().unwrap()),
        (0o440, time)
    );
    assert_eq!(tree(scene.source.path()), before);
    assert!(succeed(&mut mount.subcommand("doctor")).contains("go to the overlay"));
}

#[test]
fn the_sources_own_files_refuse_every_change_with_erofs() {
    let scene = Scene::mounted();
    let at = |path| scene.mount.path(path);
    fs::write(at("train/own"), "own").unwrap();
    fs::create_dir(at("dir")).unwrap();
    let before = (tree(&scene.mount.root), tree(scene.source.path()));
    let set_xattr = rustix::fs::setxattr(at("a"), "user.x", b"", rustix::fs::XattrFlags::empty());
    let outcomes = [
        errno(File::options().write(true).open(at("a"))),
        errno(fs::write(at("train/deep/b"), "")),
        errno(nix::unistd::truncate(&at("a"), 0).map_err(Into::into)),
        errno(File::open(at("a")).unwrap().set_modified(SystemTime::now())),
        errno(fs::set_permissions(at("a"), Permissions::from_mode(0o777))),
        errno(fs::set_permissions(
            at("train"),
            Permissions::from_mode(0o777),
        )),
        errno(set_xattr.map_err(Into::into)),
        errno(fs::remove_file(at("a"))),
        errno(fs::remove_dir(at("train"))),
        errno(fs::hard_link(at("a"), at("linked"))),
        errno(fs::rename(at("a"), at("moved"))),
        errno(fs::rename(at("train"), at("moved"))),
        errno(fs::rename(at("train/own"), at("a"))),
        errno(fs::rename(at("dir"), at("train/deep"))),
    ];
    assert_eq!(outcomes, [Some(libc::EROFS); 14]);
    assert_eq!(errno(fs::create_dir(at(MARKER))), Some(libc::EPERM));
    assert_eq!((tree(&scene.mount.root), tree(scene.source.path())), before);
}

#[test]
fn doctor_names_the_overlay_as_the_cure_for_erofs() {
    let (_source, mount) = crate::lifecycle::small_dataset();
    mount.mount();
    let report = succeed(&mut mount.subcommand("doctor"));
    assert!(report.contains("EROFS") && report.contains("--overlay DIR"));
}

#[test]
fn any_sequence_of_changes_ends_as_on_a_local_disk() {
    let scene = Scene::mounted();
    let local = tempfile::tempdir().unwrap();
    fs::create_dir(local.path().join("deep")).unwrap();
    fs::write(local.path().join("deep/b"), "sample b").unwrap();
    let (root, mut random) = (scene.mount.path("train"), fastrand::Rng::with_seed(7));
    for step in 0..3000 {
        let mut path = || {
            let start = PathBuf::from(["", "deep"][random.usize(..2)]);
            (0..random.usize(1..3)).fold(start, |path, _| path.join(["x", "y"][random.usize(..2)]))
        };
        let (one, other, action) = (path(), path(), random.u8(..8));
        let act = |root: &Path| {
            let one = root.join(&one);
            errno(match action {
                0 => fs::write(one, format!("step {step}")),
                1 => (File::options().append(true).open(one)).and_then(|it| (&it).write_all(b"+")),
                2 | 3 => fs::create_dir(one),
                4 => fs::remove_file(one),
                5 => fs::remove_dir(one),
                _ => fs::rename(one, root.join(&other)),
            })
        };
        assert_eq!(
            act(&root),
            act(local.path()),
            "{step}: {action} {one:?} {other:?}"
        );
        match step % 1000 {
            300 => replace_server(&scene.mount, server(&scene.mount), Signal::SIGKILL),
            600 => scene.mount.remount(),
            _ => {}
        }
        if step % 50 == 0 {
            assert_eq!(tree(&root), tree(local.path()), "{step}");
        }
    }
}

#[test]
fn a_removed_file_stays_usable_through_crashes_and_is_freed_once_closed() {
    let scene = Scene::mounted();
    let mount = &scene.mount;
    let files = ["train/unlinked", "train/replaced"].map(|name| create(mount.path(name)));
    fs::create_dir(mount.path("dir")).unwrap();
    let dir = File::open(mount.path("dir")).unwrap();
    fs::remove_dir(mount.path("dir")).unwrap();
    fs::remove_file(mount.path("train/unlinked")).unwrap();
    fs::write(mount.path("new"), "new").unwrap();
    fs::rename(mount.path("new"), mount.path("train/replaced")).unwrap();
    for mut file in &files {
        file.write_all(b"before, ").unwrap();
    }
    replace_server(mount, server(mount), Signal::SIGKILL);
    replace_server(mount, supervisor(mount), Signal::SIGHUP);
    for mut file in &files {
        file.write_all(b"after").unwrap();
        file.sync_all().unwrap();
        assert_eq!(content(file), b"before, after");
        assert_eq!(file.metadata().unwrap().nlink(), 0);
    }
    assert!(dir.metadata().unwrap().is_dir());
    assert_eq!(names(&mount.path("train")), ["deep", "replaced"]);
    assert_eq!(mount.read("train/replaced"), b"new");
    assert_eq!(scene.parked(), 3);
    drop((files, dir));
    wait_until("their space is free", || scene.parked() == 0);
}

/// Each writer's every step would fail, or leave the wrong thing, if it were done twice or not at all.
fn kills_are_pauses_for_writers(mount: &Mount) {
    let stopped = AtomicBool::new(false);
    let write = |dir: PathBuf| {
        for round in (0u32..).take_while(|_| !stopped.load(Relaxed)) {
            let (made, moved) = (dir.join("made"), dir.join("moved"));
            fs::create_dir(&made).unwrap();
            let (mut file, bytes) = (create(made.join("tmp")), round.to_le_bytes().repeat(60_000));
            file.write_all(&bytes).unwrap();
            symlink("tmp", made.join("link")).unwrap();
            fs::rename(&made, &moved).unwrap();
            assert_eq!(names(&moved), ["link", "tmp"]);
            fs::rename(moved.join("link"), moved.join("tmp")).unwrap();
            fs::remove_file(moved.join("tmp")).unwrap();
            fs::remove_dir(&moved).unwrap();
            assert!(content(&file) == bytes);
        }
    };
    std::thread::scope(|scope| {
        for dir in ["", "train", "train/deep"] {
            scope.spawn(move || write(mount.path(dir)));
        }
        let kills = scope.spawn(|| {
            (0..30).for_each(|_| replace_server(mount, server(mount), Signal::SIGKILL));
            replace_server(mount, supervisor(mount), Signal::SIGHUP);
        });
        let killed = kills.join();
        stopped.store(true, Relaxed);
        killed.unwrap();
    });
}

#[test]
fn a_crash_is_a_pause_for_writers_with_resend_and_with_the_journal() {
    for variables in [&[][..], &[("AICACHE_FORCE_JOURNAL", "1")]] {
        let scene = Scene::prepare();
        succeed(scene.mount.command().envs(variables.iter().copied()));
        kills_are_pauses_for_writers(&scene.mount);
        scene.mount.remount();
        assert_eq!(
            (names(&scene.overlay), scene.parked()),
            (vec![MARKER.into()], 0)
        );
    }
}

#[test]
fn a_listing_shows_each_lasting_name_once_across_changes_and_a_crash() {
    let series = Series {
        directories: 0,
        ..Series::new(1500, 10)
    };
    let (testbed, scratch) = (testbed_with(&series), tempfile::tempdir().unwrap());
    let overlay = scratch.path().join("overlay");
    let mount = Mount::s3(&testbed, &["--overlay", overlay.to_str().unwrap()]);
    (0..1500).for_each(|index| drop(create(mount.path(format!("own-{index}")))));
    let (expected, mut seen) = (names(&mount.root), Vec::new());
    assert_eq!(expected.len(), 3000);
    for entry in fs::read_dir(&mount.root).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.starts_with("own-") {
            fs::remove_file(mount.path(&name)).unwrap();
        }
        seen.push(name);
        if seen.len() % 900 == 0 {
            replace_server(&mount, server(&mount), Signal::SIGKILL);
        }
    }
    seen.sort();
    assert_eq!(seen, expected);
    mount.read_samples(&series, &[0, 1499], 1);
}

#[test]
fn a_name_that_the_source_gains_stays_the_overlays_but_directories_merge() {
    let scene = Scene::mounted();
    let (mount, source) = (&scene.mount, scene.source.path());
    for (root, text) in [(&*mount.root, "overlay"), (source, "source")] {
        fs::create_dir(root.join("both")).unwrap();
        fs::write(root.join("both").join(text), text).unwrap();
        fs::write(root.join("file"), text).unwrap();
    }
    succeed(&mut mount.subcommand("refresh"));
    wait_until("the directories merge", || {
        names(&mount.path("both")) == ["overlay", "source"]
    });
    assert_eq!(names(&mount.root), ["a", "both", "file", "train"]);
    assert_eq!(mount.read("file"), b"overlay");
    fs::remove_file(mount.path("file")).unwrap();
    assert_eq!(mount.read("file"), b"source");

    fs::remove_dir_all(source.join("both")).unwrap();
    succeed(&mut mount.subcommand("refresh"));
    assert_eq!(names(&mount.path("both")), ["overlay"]);
}

#[test]
fn a_symlink_in_the_directory_is_never_followed() {
    let scene = Scene::mounted();
    let (mount, outside) = (&scene.mount, tempfile::tempdir().unwrap());
    fs::write(outside.path().join("file"), "outside").unwrap();
    let before = outside.path().metadata().unwrap().modified().unwrap();
    symlink(outside.path(), mount.path("link")).unwrap();
    succeed(
        std::process::Command::new("touch")
            .args(["-hd", "2001-01-01"])
            .arg(mount.path("link")),
    );
    assert!(mount.path("link").symlink_metadata().unwrap().mtime() < 1_000_000_000);

    fs::write(mount.path("train/file"), "own").unwrap();
    replace_server(mount, server(mount), Signal::SIGKILL);
    fs::remove_dir_all(scene.overlay.join("train")).unwrap();
    symlink(outside.path(), scene.overlay.join("train")).unwrap();
    for name in ["train/file", "train/new", "train/deep/new"] {
        assert!(fs::write(mount.path(name), "changed").is_err());
    }
    assert!(fs::remove_file(mount.path("train/file")).is_err());
    assert_eq!(
        tree(outside.path()),
        [("file".into(), b"outside".into())].into()
    );
    assert_eq!(
        outside.path().metadata().unwrap().modified().unwrap(),
        before
    );
    assert_eq!(mount.read("train/deep/b"), b"sample b");
}

#[test]
fn a_directory_that_is_unfit_is_refused_with_the_reason() {
    let (taken, mut scene) = (Scene::mounted(), Scene::prepare());
    let (mount, source) = (&mut scene.mount, scene.source.path());
    let [open, later] = ["open", "later"].map(|name| mount.scratch.path().join(name));
    fs::create_dir_all(open.join("something")).unwrap();
    fs::set_permissions(&open, Permissions::from_mode(0o755)).unwrap();
    fs::create_dir_all(later.join(".aicache-overlay-2")).unwrap();
    for (overlay, cause) in [
        (source.join("over"), "lies inside the source"),
        (mount.root.join("over"), "lies inside the mount"),
        (
            mount.cache_dir.join("over"),
            "lies inside the cache directory",
        ),
        (mount.scratch.path().into(), "holds the mount"),
        (mount.scratch_file("file", ""), "not a directory"),
        (taken.overlay.clone(), "in use by another mount"),
        (open, "other users have access"),
        (later, "another release"),
    ] {
        mount.set_flag("--overlay", overlay.to_str().unwrap());
        refused(&mut mount.command(), &mount.root, cause);
    }
    assert_eq!(names(source), ["a", "train"]);
}

/// Runs `script` as root beside a source that only root may write. Anyone else cannot become
/// another user, so for them the source's mode does the refusing.
fn with_other_users(script: &str) {
    const SETUP: &str = r#"
        mkdir -p device source/closed source/open && touch aicache && chown 54321 . && chmod 755 .
        echo sample >source/closed/a && chmod 555 source/closed && chmod 1777 source/open
        mount -t tmpfs none device && mknod -m 666 device/fuse c 10 229
        mount --bind device/fuse /dev/fuse && mount --bind "$AICACHE" aicache
        { cat /etc/passwd; echo 'trainer:x:54321:54321::/:/bin/sh'; } >passwd
        mount --bind passwd /etc/passwd
        trap 'umount -l mount 2>/dev/null || true' EXIT
        flags='--cache-dir cache --ram-size 8MiB --cache-size 0 --overlay overlay'
        as_other() { setpriv --reuid=54322 --regid=54322 --clear-groups "$@"; }
        denied() { if "$@"; then echo "allowed: $*" >&2; exit 1; fi; }
        set -x
    "#;
    if geteuid().is_root() {
        let home = tempfile::tempdir().unwrap();
        succeed(&mut isolated_shell(home.path(), &[SETUP, script].concat()));
    } else {
        let scene = Scene::prepare();
        let closed = scene.source.path().join("closed");
        fs::create_dir(&closed).unwrap();
        fs::set_permissions(&closed, Permissions::from_mode(0o555)).unwrap();
        scene.mount.mount();
        fs::write(scene.mount.path("closed/own"), "own").unwrap();
    }
}

#[test]
fn whoever_mounts_may_create_in_any_directory_of_the_source() {
    with_other_users(
        r#"
        as_user ./aicache mount source mount $flags
        as_user sh -euc '
            cd mount/closed
            exec 3>kept && chmod 400 kept && echo written >&3
            mkdir -p shut/in && chmod 0 shut
            if rm -f a; then exit 1; fi'
        as_user ./aicache umount mount
        as_user ./aicache mount source mount $flags
        [ "$(as_user cat mount/closed/kept)" = written ]
        [ "$(as_user stat -c %a mount/closed/kept mount/closed/shut | xargs)" = '400 0' ]
        as_user chmod 700 mount/closed/shut
        as_user rmdir mount/closed/shut/in
        as_user ./aicache umount mount
        [ "$(ls source/closed)" = a ]
        "#,
    );
}

#[test]
fn other_users_get_the_usual_permissions() {
    with_other_users(
        r#"
        ./aicache mount source mount $flags --allow-other
        touch mount/closed/roots
        denied as_user touch mount/closed/mine
        denied as_user rm -f mount/closed/roots
        as_user sh -c 'umask 027; echo secret >mount/open/mine'
        [ "$(stat -c %u:%g:%a mount/open/mine)" = 54321:54321:640 ]
        denied as_other cat mount/open/mine
        denied as_other rm -f mount/open/mine
        denied as_other chmod 666 mount/open/mine
        denied as_user ls overlay
        mkdir mount/team && chown :54323 mount/team && chmod 2777 mount/team
        as_other mkdir mount/team/run
        ./aicache umount mount
        ./aicache mount source mount $flags --allow-other
        [ -g mount/team/run ]
        [ "$(stat -c %u:%g mount/team/run)" = 54322:54323 ]
        as_user rm mount/open/mine
        ./aicache umount mount
        "#,
    );
}

#[test]
fn a_full_disk_gives_enospc_and_removing_a_file_cures_it() {
    with_other_users(
        r#"
        mkdir overlay && mount -t tmpfs -o size=1m,nr_inodes=8,mode=700 none overlay
        ./aicache mount source mount $flags
        dd if=/dev/zero of=mount/large bs=1M count=2 2>&1 | grep -q 'No space'
        touch $(seq -f mount/%g 10) 2>&1 | grep -q 'No space'
        [ "$(cat mount/closed/a)" = sample ]
        exec 3<mount/large
        rm mount/large
        [ "$(wc -c <&3)" -gt 0 ]
        exec 3<&-
        timeout 60 sh -c 'until echo fits >mount/closed/small; do rm -f mount/[0-9]; done'
        ./aicache umount mount
        "#,
    );
}
