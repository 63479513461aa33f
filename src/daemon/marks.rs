//! What the processes around one mount point tell each other, with no file and no socket.
//!
//! A mark is a shared lock on one byte of the mount point's parent directory. It can be seen
//! whether the mount is there, hung or gone, and the kernel removes it when its holder dies.

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use std::{
    fs::File,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    time::{Duration, Instant},
};

/// Those that belong to one mount name its device, so that no later mount is taken for it.
#[derive(Clone, Copy, Debug)]
pub enum Mark<'a> {
    /// A turn at mounting.
    Mounting,
    /// A turn at choosing default sizes.
    Sizing,
    /// A turn at joining or ending a job's mount.
    Joining,
    /// A job's command needs the mount.
    Task,
    /// The mount on this device ends with its last task.
    Job(&'a str),
    /// The mount on this device shows this dataset.
    Serves(&'a str, &'a str),
    /// The kernel connection of this device is alive.
    Connected(&'a str),
    /// The mount on this device holds its cache.
    Holding(&'a str),
    /// A mount that has gone from here is still saving its cache.
    Saving,
}

/// One holder's view. It sees only the marks of others.
pub struct Marks {
    directory: File,
    place: blake3::Hasher,
}

impl Marks {
    pub fn of(point: &Path) -> Result<Self> {
        let above = point.parent().unwrap_or(point);
        let (ancestor, directory) = above
            .ancestors()
            .find_map(|ancestor| Some((ancestor, File::open(ancestor).ok()?)))
            .context("no directory above it can be read")?;
        let mut place = blake3::Hasher::new();
        // Some filesystems share locks among hosts, where each mounts on the same path.
        place.update(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        place.update(point.strip_prefix(ancestor)?.as_os_str().as_bytes());
        Ok(Self { directory, place })
    }

    pub fn set(&self, mark: Mark) -> Result<()> {
        let lock = range(libc::F_RDLCK, self.offset(mark), 1);
        fcntl(&self.directory, FcntlArg::F_OFD_SETLK(&lock))
            .context("cannot lock the directory above it")?;
        Ok(())
    }

    pub fn clear(&self, mark: Mark) {
        self.unlock(self.offset(mark), 1);
    }

    /// Whether anyone else holds `mark`.
    pub fn seen(&self, mark: Mark) -> bool {
        let mut lock = range(libc::F_WRLCK, self.offset(mark), 1);
        let asked = fcntl(&self.directory, FcntlArg::F_OFD_GETLK(&mut lock));
        asked.is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
    }

    /// Sets `mark` once nobody else holds it, or returns false after `patience`.
    pub fn take_turn(&self, mark: Mark, patience: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            // A directory takes no exclusive lock. Of two that set and then look, one sees the other.
            if !self.seen(mark) {
                self.set(mark)?;
                if !self.seen(mark) {
                    return Ok(true);
                }
                self.clear(mark);
            }
            if start.elapsed() >= patience {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..20)));
        }
    }

    fn unlock(&self, start: i64, length: i64) {
        let lock = range(libc::F_UNLCK, start, length);
        let _ = fcntl(&self.directory, FcntlArg::F_OFD_SETLK(&lock));
    }

    fn offset(&self, mark: Mark) -> i64 {
        let name = match mark {
            Mark::Mounting => "mounting".into(),
            Mark::Sizing => "sizing".into(),
            Mark::Joining => "joining".into(),
            Mark::Task => "task".into(),
            Mark::Job(device) => format!("job {device}"),
            Mark::Serves(device, dataset) => format!("serves {device} {dataset}"),
            Mark::Connected(device) => format!("connected {device}"),
            Mark::Holding(device) => format!("holding {device}"),
            Mark::Saving => "saving".into(),
        };
        let mut bytes = [0; 8];
        let mut hash = self.place.clone();
        hash.update(b"\0").update(name.as_bytes());
        hash.finalize_xof().fill(&mut bytes);
        (u64::from_le_bytes(bytes) >> 2) as i64
    }
}

impl AsFd for Marks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Marks {
    /// Closing is not enough: a serving process that is stuck in the kernel has a copy.
    fn drop(&mut self) {
        self.unlock(0, 0);
    }
}

fn range(kind: i32, l_start: i64, l_len: i64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start,
        l_len,
        l_pid: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_excludes_others_at_that_mount_point_until_its_holder_goes() {
        let parent = tempfile::tempdir().unwrap();
        let marks = |name| Marks::of(&parent.path().join(name)).unwrap();
        let turn = |marks: &Marks| marks.take_turn(Mark::Mounting, Duration::ZERO).unwrap();
        let (first, second) = (marks("a"), marks("a"));
        assert!(turn(&first));
        assert!(!turn(&second));
        assert!(turn(&marks("b")));
        drop(first);
        assert!(turn(&second));
    }
}
