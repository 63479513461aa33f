//! Choosing and locking the cache directory.
//!
//! The directory that comes out belongs to this user, is closed to all others, holds nothing but
//! a cache, and is used by no other mount.

use super::mount_point::resolve;
use crate::mount_table::Table;
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// An empty file that says that a directory is a cache.
const SIGN: &str = "aicache.tag";
/// How many mounts of one source may use default directories at once.
const MAX_DEFAULTS: usize = 256;
/// A mount that has just been unmounted, or killed, lets go within this time.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub struct CacheDir {
    pub path: PathBuf,
    pub(super) lock: File,
    is_new: bool,
}

/// Where the caches of mounts with no `--cache-dir` go.
pub fn default_root() -> Result<PathBuf> {
    let base = match std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(base) if base.is_absolute() => base,
        _ if geteuid().is_root() => "/var/cache".into(),
        _ => std::env::home_dir()
            .context("there is no home directory for the cache; name one with --cache-dir")?
            .join(".cache"),
    };
    resolve(&base.join("aicache"))
}

/// A cache that is no nearer than the source would only add to the load on the network.
pub fn ensure_local(root: &Path) -> Result<()> {
    let table = Table::read()?;
    match table.holding(root).filter(|mount| mount.is_remote()) {
        None => Ok(()),
        Some(mount) => bail!(
            "the default cache directory {} is on a network filesystem ({}); name a local disk \
             with --cache-dir",
            root.display(),
            mount.fstype
        ),
    }
}

/// The default directories of a dataset under `root`, in the order in which mounts take them.
pub(super) fn defaults(root: &Path, source: &str, endpoint: &str) -> impl Iterator<Item = PathBuf> {
    let last = source
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or("");
    let readable = last.chars().filter(char::is_ascii_alphanumeric);
    let readable: String = readable.take(32).collect();
    let hash = blake3::hash(format!("{source}\0{endpoint}").as_bytes()).to_hex();
    (1..=MAX_DEFAULTS).map(move |slot| root.join(format!("{readable}_{}_{slot}", &hash[..12])))
}

/// The directory that the user named or, if that is shared, a private one inside it.
pub(super) fn within_named(path: &Path) -> PathBuf {
    match is_shared(path) {
        true => private_inside(path),
        false => path.into(),
    }
}

impl CacheDir {
    pub(super) fn named(path: &Path) -> Result<Self> {
        let path = within_named(path);
        let start = Instant::now();
        while start.elapsed() < LOCK_PATIENCE {
            if let Some(directory) = Self::try_lock(&path)? {
                return Ok(directory);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        bail!(
            "the cache directory {} is in use by another mount; each needs a --cache-dir of its own",
            path.display()
        )
    }

    /// The first free directory of this dataset under `root`, so a remount finds its cache again.
    pub(super) fn default_for(root: &Path, source: &str, endpoint: &str) -> Result<Self> {
        for path in defaults(root, source, endpoint) {
            if let Some(directory) = Self::try_lock(&path)? {
                return Ok(directory);
            }
        }
        bail!("this source is mounted {MAX_DEFAULTS} times already; name a --cache-dir")
    }

    fn try_lock(path: &Path) -> Result<Option<Self>> {
        let is_new = !path.exists();
        let lock = open_private(path).with_context(|| {
            format!(
                "cannot use {} as the cache directory (--cache-dir)",
                path.display()
            )
        })?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self {
                path: path.into(),
                lock,
                is_new,
            })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }

    /// The mount has come up. Until this, a directory that was made for it goes again with it.
    pub(super) fn keep(&mut self) {
        self.is_new = false;
    }
}

impl Drop for CacheDir {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_dir_all(&self.path);
        }
        // Closing is not enough: a serving process that is stuck in the kernel has a copy.
        let _ = self.lock.unlock();
    }
}

/// This user's directory inside a shared one: `aicache-UID` or, if someone else has taken that
/// name, the same with an ending that nobody could have guessed.
fn private_inside(shared: &Path) -> PathBuf {
    let name = format!("aicache-{}", geteuid());
    let is_ours = |path: &Path| {
        path.symlink_metadata()
            .map(|it| it.uid() == geteuid().as_raw())
    };
    let (usual, prefix) = (shared.join(&name), name + ".");
    let entries = shared.read_dir().into_iter().flatten().flatten();
    let mut others = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .map(|entry| entry.path())
        .filter(|path| is_ours(path).unwrap_or(false) && path.join(SIGN).exists());
    let unguessable = || shared.join(format!("{prefix}{:016x}", fastrand::u64(..)));
    match is_ours(&usual) {
        Ok(true) => usual,
        Ok(false) => others.next().unwrap_or_else(unguessable),
        Err(_) => others.next().unwrap_or(usual),
    }
}

/// Whether `path` is there for more than this cache, as `/scratch` or the root of a disk is.
fn is_shared(path: &Path) -> bool {
    let Ok(directory) = path.metadata() else {
        return false;
    };
    if directory.uid() != geteuid().as_raw() {
        // Any owner but root could swap what is inside, and is refused.
        return directory.is_dir() && directory.uid() == 0;
    }
    let has_files = path
        .read_dir()
        .is_ok_and(|mut names| names.next().is_some());
    // A mount closes its directory before it locks it, so a lock on an open one is a stranger's.
    let is_locked = |it: File| matches!(it.try_lock(), Err(TryLockError::WouldBlock));
    let is_taken = directory.mode() & 0o044 != 0 && File::open(path).is_ok_and(is_locked);
    directory.mode() & libc::S_ISVTX != 0 || (has_files || is_taken) && !path.join(SIGN).exists()
}

/// Opens the directory itself, whose lock outlasts the deletion of any file and needs no free space.
fn open_private(path: &Path) -> Result<File> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    if path.symlink_metadata().is_err() {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    }
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = File::options().read(true).custom_flags(flags).open(path)?;
    let found = directory.metadata()?;
    let owner = found.uid();
    ensure!(owner == geteuid().as_raw(), "it belongs to user {owner}");
    if found.mode() & 0o077 != 0 {
        directory.set_permissions(Permissions::from_mode(0o700))?;
    }
    // On a disk that is full or read-only the mount still works, and the disk tier says what is wrong.
    let _ = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path.join(SIGN));
    Ok(directory)
}
