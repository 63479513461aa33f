//! Random changes at the source, against a map of what it holds. Names come from so small an
//! alphabet that files and directories keep taking each other's.

use crate::{
    harness::{Mount, names, succeed},
    processes::{replace_server, server},
};
use aicache::testbed::Testbed;
use nix::sys::signal::Signal;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::Path,
};

/// `-` sorts before `/`, so a store lists these in another order than a directory has them.
const NAMES: [&str; 3] = ["a", "a-", "b"];
const SIZES: [usize; 5] = [0, 1, 5000, 131_072, 300_000];
const STEPS: usize = 120;

type Files = BTreeMap<String, Vec<u8>>;

fn is_beneath(path: &str, dir: &str) -> bool {
    dir.is_empty()
        || path
            .strip_prefix(dir)
            .is_some_and(|rest| rest.starts_with('/'))
}

fn random_path(rng: &mut fastrand::Rng) -> String {
    let names: Vec<_> = (0..rng.usize(1..=3))
        .map(|_| NAMES[rng.usize(..3)])
        .collect();
    names.join("/")
}

/// A directory wins a clash with a file.
fn check(mount: &Mount, files: &Files, path: &str) {
    let beneath = files.keys().filter(|file| is_beneath(file, path));
    let rest = beneath.map(|file| file[path.len()..].trim_start_matches('/'));
    let children: BTreeSet<_> = rest.map(|rest| rest.split('/').next().unwrap()).collect();
    if !children.is_empty() {
        assert_eq!(
            names(&mount.path(path)),
            Vec::from_iter(children),
            "in {path:?}"
        );
    } else if let Some(content) = files.get(path) {
        assert!(
            fs::read(mount.path(path)).unwrap() == *content,
            "{path} differs"
        );
    } else {
        let error = fs::metadata(mount.path(path)).expect_err(path);
        assert!(
            matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
            "{path}: {error}"
        );
    }
}

/// `change` puts or deletes a file, in the source and in the map. `settle` makes changes due to show.
fn run(
    mount: &Mount,
    seed: u64,
    mut change: impl FnMut(&mut Files, &str, Option<Vec<u8>>),
    settle: impl Fn(),
) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut files = Files::from([("keep".into(), Vec::new())]);
    let mut open: Vec<(File, Vec<u8>)> = Vec::new();
    for _ in 0..STEPS {
        for _ in 0..rng.usize(1..4) {
            let mut content = vec![0; SIZES[rng.usize(..SIZES.len())]];
            rng.fill(&mut content);
            change(
                &mut files,
                &random_path(&mut rng),
                rng.bool().then_some(content),
            );
        }
        settle();
        match rng.usize(..30) {
            0 => replace_server(mount, server(mount), Signal::SIGKILL),
            1 => {
                open.clear();
                mount.remount();
            }
            _ => {}
        }
        for _ in 0..6 {
            let path = if rng.usize(..8) == 0 {
                String::new()
            } else {
                random_path(&mut rng)
            };
            check(mount, &files, &path);
        }
        let path = random_path(&mut rng);
        if mount.path(&path).is_file() {
            let file = File::open(mount.path(&path)).unwrap();
            // A descriptor's version is fixed by its first read.
            assert_eq!(
                file.read_at(&mut [0], 0).unwrap(),
                files[&path].len().min(1)
            );
            open.push((file, files[&path].clone()));
        }
        // Whatever has happened to its name, a descriptor gives its own version or an error.
        for (file, content) in open.iter().rev().take(4) {
            let mut read = vec![0; content.len()];
            match file.read_exact_at(&mut read, 0) {
                Ok(()) => assert!(read == *content, "an open file changed"),
                Err(error) => assert_ne!(error.kind(), ErrorKind::UnexpectedEof),
            }
        }
    }
}

fn settle(mount: &Mount, refreshes: bool) -> impl Fn() {
    move || drop(refreshes.then(|| succeed(&mut mount.subcommand("refresh"))))
}

const LIFETIMES: [(&str, bool); 2] = [("0s", false), ("indefinite", true)];

#[test]
fn a_bucket_shows_as_its_model_through_changes_crashes_and_remounts() {
    for (seed, (lifetime, refreshes)) in (1..).zip(LIFETIMES) {
        let testbed = Testbed::start().unwrap();
        testbed.put("keep", Vec::new());
        let mount = Mount::s3(&testbed, &["--metadata-ttl", lifetime]);
        let change = |files: &mut Files, path: &str, content: Option<Vec<u8>>| match content {
            Some(content) => {
                testbed.put(path, content.clone());
                files.insert(path.into(), content);
            }
            None => {
                testbed.delete(path);
                files.remove(path);
            }
        };
        run(&mount, seed, change, settle(&mount, refreshes));
    }
}

fn remove(root: &Path, file: &str) {
    fs::remove_file(root.join(file)).unwrap();
    for dir in Path::new(file).ancestors().skip(1) {
        let _ = fs::remove_dir(root.join(dir));
    }
}

#[test]
fn a_directory_shows_as_its_model_through_changes_crashes_and_remounts() {
    for (seed, (lifetime, refreshes)) in (3..).zip(LIFETIMES) {
        let source = tempfile::tempdir().unwrap();
        let root = source.path();
        fs::write(root.join("keep"), "").unwrap();
        let mount = Mount::directory(root, &["--metadata-ttl", lifetime]);
        let change = |files: &mut Files, path: &str, content: Option<Vec<u8>>| {
            let is_in_the_way = |file: &String, _: &mut _| {
                file == path || is_beneath(file, path) || is_beneath(path, file)
            };
            // The new file exists before the old one goes, so that it cannot get the same inode
            // and, within one tick of the clock, the same times.
            fs::write(root.join("new"), content.as_deref().unwrap_or_default()).unwrap();
            files
                .extract_if(.., is_in_the_way)
                .for_each(|(file, _)| remove(root, &file));
            match content {
                Some(content) => {
                    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
                    fs::rename(root.join("new"), root.join(path)).unwrap();
                    files.insert(path.into(), content);
                }
                None => fs::remove_file(root.join("new")).unwrap(),
            }
        };
        run(&mount, seed, change, settle(&mount, refreshes));
    }
}
