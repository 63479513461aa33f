//! What the processes around one mount point tell each other, with no file and no socket.
//!
//! A mark is a shared lock on one byte of the mount point's parent directory. It can be seen
//! whether the mount is there, hung or gone, and the kernel removes it when its holder dies.
//!
//! Any user who can read that directory can lock any byte of it. So a lock counts as a mark only
//! if /proc shows it among the open files of a process of a trusted user.

use super::peers::{self, Thread};
use crate::{mount_table::Entry, sys::process::has_own_proc};
use anyhow::{Context, Result};
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::signal::{Signal, kill},
    unistd::{Pid, geteuid},
};
use std::{
    cell::RefCell,
    fs::{self, File},
    io::ErrorKind,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    /// A trusted process that is running.
    Live,
    /// Only a trusted process that has ended, but for threads that are stuck in the kernel.
    Dead,
    /// Another user, or a process that cannot be seen from here.
    Stranger,
}

/// One holder's view. It sees only the marks of others.
pub struct Marks {
    directory: File,
    place: blake3::Hasher,
    trusted_users: Vec<u32>,
    /// The file under /proc that last showed a mark, which saves a search while it still does.
    witness: RefCell<PathBuf>,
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
        Ok(Self {
            directory,
            place,
            trusted_users: vec![geteuid().as_raw()],
            witness: RefCell::default(),
        })
    }

    /// The marks around a mount. Root also believes those of the user who made it.
    pub fn of_mount(entry: &Entry) -> Result<Self> {
        let mut marks = Self::of(&entry.point)?;
        marks
            .trusted_users
            .extend(entry.owner().filter(|_| geteuid().is_root()));
        Ok(marks)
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

    /// Whether another process of a trusted user holds `mark`.
    pub fn seen(&self, mark: Mark) -> bool {
        self.holder(mark) == Some(Holder::Live)
    }

    /// As `seen`, for a caller that is waiting for the mark to go. A holder that has been stopped
    /// would never let go, so it is woken.
    pub fn seen_and_woken(&self, mark: Mark) -> bool {
        let is_seen = self.seen(mark);
        let witness = self.witness.borrow();
        let pid = witness
            .iter()
            .nth(2)
            .and_then(|pid| pid.to_str()?.parse().ok());
        if let Some(pid) = pid.filter(|_| is_seen && has_own_proc()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
        is_seen
    }

    /// Who else holds `mark`, if anyone does.
    pub fn holder(&self, mark: Mark) -> Option<Holder> {
        let offset = self.offset(mark);
        let mut lock = range(libc::F_WRLCK, offset, 1);
        fcntl(&self.directory, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
        if i32::from(lock.l_type) == libc::F_UNLCK {
            return None;
        } else if shows_lock(&self.witness.borrow(), offset) {
            return Some(Holder::Live);
        }
        let own = fs::canonicalize("/proc/self/fdinfo").unwrap_or_default();
        let own = own.join(self.directory.as_raw_fd().to_string());
        let is_witness = |file: &PathBuf| *file != own && shows_lock(file, offset);
        let witness_in = |thread: &Path| {
            peers::entries(thread.join("fdinfo")).map(|files| files.into_iter().find(is_witness))
        };
        let mut holder = Holder::Stranger;
        for process in peers::of(&self.trusted_users) {
            let found = witness_in(&process);
            if Thread::read(&process).is_none_or(|main| main.is_exiting) {
                let threads = peers::entries(process.join("task")).unwrap_or_default();
                if threads
                    .iter()
                    .any(|it| matches!(witness_in(it), Ok(Some(_))))
                {
                    holder = Holder::Dead;
                }
                continue;
            }
            match found {
                Ok(Some(file)) => *self.witness.borrow_mut() = file,
                // A process with another group hides its files even from its own user.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                _ => continue,
            }
            return Some(Holder::Live);
        }
        Some(holder)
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

/// Whether this file of a process's `fdinfo` lists a lock on the byte at `offset`. The offset is a
/// hash, so no other file has a lock there.
fn shows_lock(fdinfo: &Path, offset: i64) -> bool {
    let range = format!(" {offset} {offset}");
    let text = fs::read_to_string(fdinfo).unwrap_or_default();
    text.lines()
        .any(|line| line.starts_with("lock:") && line.ends_with(&range))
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
