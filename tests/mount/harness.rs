//! Mounts for tests. Each has directories of its own and is unmounted however its test ends.

use aicache::testbed::{self, BUCKET, REGION, Series, Testbed};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::Value;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// How long a condition may take before its test counts as hung.
const PATIENCE: Duration = Duration::from_secs(90);

/// The binary under test, with dummy credentials and none of the user's.
pub fn aicache() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aicache"));
    testbed::isolate(&mut command).stdin(Stdio::null());
    command
}

/// Runs `command`, which must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {status}: {}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8(stdout).unwrap()
}

/// Runs `command`, which must fail, and returns its standard error.
#[track_caller]
pub fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

/// Makes the next read of `path` reach its filesystem.
pub fn drop_from_page_cache(path: &Path) {
    posix_fadvise(
        File::open(path).unwrap(),
        0,
        0,
        PosixFadviseAdvice::POSIX_FADV_DONTNEED,
    )
    .unwrap();
}

/// Asks the kernel's table, so that a dead mount counts too.
pub fn is_mounted(path: &Path) -> bool {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let wanted = path.to_str().unwrap().replace(' ', "\\040");
    table
        .lines()
        .any(|line| line.split(' ').nth(1) == Some(&wanted))
}

/// What the files directly in a directory take on disk.
pub fn disk_bytes(directory: &Path) -> u64 {
    let files = fs::read_dir(directory)
        .unwrap()
        .filter_map(|entry| entry.ok()?.metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}

/// The sorted names in a directory.
#[track_caller]
pub fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<String> = entries
        .map(|it| it.unwrap().file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

/// A testbed that holds `series`.
pub fn testbed_with(series: &Series) -> Testbed {
    let testbed = Testbed::start().unwrap();
    testbed.generate(series);
    testbed
}

/// Declare it after its source, so that it is dropped first.
pub struct Mount {
    /// The mount point.
    pub root: PathBuf,
    pub cache_dir: PathBuf,
    /// For a test's other files.
    pub scratch: TempDir,
    source: String,
    flags: Vec<String>,
}

impl Mount {
    /// Mounts the testbed's bucket.
    #[track_caller]
    pub fn s3(testbed: &Testbed, flags: &[&str]) -> Self {
        Self::prepare_s3(testbed, "", flags).mounted()
    }

    #[track_caller]
    pub fn directory(source: &Path, flags: &[&str]) -> Self {
        Self::prepare(source.to_str().unwrap(), flags).mounted()
    }

    /// Makes the directories and mounts nothing yet. The tiers are small unless `flags` size them.
    pub fn prepare(source: &str, flags: &[&str]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let base = scratch.path().canonicalize().unwrap();
        let (root, cache_dir) = (base.join("mount"), base.join("cache"));
        fs::create_dir(&root).unwrap();
        let mut mount = Self {
            root,
            cache_dir,
            scratch,
            source: source.into(),
            flags: Vec::new(),
        };
        for (flag, size) in [("--ram-size", "64MiB"), ("--cache-size", "256MiB")] {
            if !flags.contains(&flag) {
                mount.set_flag(flag, size);
            }
        }
        mount.flags.extend(flags.iter().map(ToString::to_string));
        mount
    }

    pub fn prepare_s3(testbed: &Testbed, prefix: &str, flags: &[&str]) -> Self {
        let mut mount = Self::prepare(&format!("s3://{BUCKET}/{prefix}"), flags);
        mount.set_flag("--endpoint-url", &testbed.endpoint());
        mount.set_flag("--region", REGION);
        mount
    }

    /// Takes effect at the next mount.
    pub fn set_flag(&mut self, flag: &str, value: &str) {
        match self.flags.iter().position(|it| it == flag) {
            Some(at) => self.flags[at + 1] = value.into(),
            None => self.flags.extend([flag.into(), value.into()]),
        }
    }

    /// The command that mounts it, for a test to add to or to see fail.
    pub fn command(&self) -> Command {
        let mut command = aicache();
        command.arg("mount").arg(&self.source).arg(&self.root);
        command
            .arg("--cache-dir")
            .arg(&self.cache_dir)
            .args(&self.flags);
        command
    }

    #[track_caller]
    pub fn mounted(self) -> Self {
        self.mount();
        self
    }

    #[track_caller]
    pub fn mount(&self) {
        succeed(&mut self.command());
    }

    #[track_caller]
    pub fn umount(&self) {
        succeed(&mut self.subcommand("umount"));
    }

    #[track_caller]
    pub fn remount(&self) {
        self.umount();
        self.mount();
    }

    /// `aicache NAME MOUNTPOINT`.
    pub fn subcommand(&self, name: &str) -> Command {
        let mut command = aicache();
        command.arg(name).arg(&self.root);
        command
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Reads a whole file, and leaves none of it in the page cache.
    #[track_caller]
    pub fn read(&self, relative: impl AsRef<Path>) -> Vec<u8> {
        let path = self.path(relative);
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        drop_from_page_cache(&path);
        bytes
    }

    /// Reads these samples, shared among `readers` threads in turn, and checks every byte.
    pub fn read_samples(&self, series: &Series, order: &[u64], readers: usize) {
        std::thread::scope(|scope| {
            for reader in 0..readers {
                scope.spawn(move || {
                    for &index in order.iter().skip(reader).step_by(readers) {
                        let key = series.key(index);
                        assert!(
                            series.content(index).matches(&self.read(&key)),
                            "wrong bytes in {key}"
                        );
                    }
                });
            }
        });
    }

    /// Writes a file in the scratch directory.
    pub fn scratch_file(&self, name: impl AsRef<OsStr>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.scratch.path().join(name.as_ref());
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Gives the mount one epoch's order.
    #[track_caller]
    pub fn plan(&self, series: &Series, order: &[u64]) {
        let lines: String = order
            .iter()
            .map(|&index| series.key(index) + "\n")
            .collect();
        succeed(
            self.subcommand("plan")
                .arg("--order")
                .arg(self.scratch_file("order", lines)),
        );
    }

    #[track_caller]
    pub fn stats(&self) -> Value {
        serde_json::from_str(&succeed(self.subcommand("stats").arg("--json"))).unwrap()
    }

    /// One number of the stats, such as `/reads/misses`.
    #[track_caller]
    pub fn stat(&self, pointer: &str) -> u64 {
        let stats = self.stats();
        let number = stats.pointer(pointer).and_then(Value::as_u64);
        number.unwrap_or_else(|| panic!("no {pointer} in {stats}"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if is_mounted(&self.root) {
            let _ = self.subcommand("umount").output();
        }
        if is_mounted(&self.root) {
            let _ = Command::new("fusermount3")
                .arg("-uz")
                .arg(&self.root)
                .output();
        }
    }
}
