//! Making a directory ready to be mounted on, and giving it back.
//!
//! Nothing here waits on the mount itself or on its source.

use super::{
    kernel::{self, Busy},
    marks::{Holder, Mark, Marks},
    within,
};
use crate::mount_table::{Entry, FSTYPE, Table};
use anyhow::{Context, Result, bail, ensure};
use nix::{errno::Errno, sys::statfs::statfs};
use std::{
    io::ErrorKind,
    path::{Component, Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

const POLL: Duration = Duration::from_millis(5);
const MAX_SYMLINKS: usize = 40;
/// A liveness probe, or a reader that is just exiting, makes a mount busy for a moment.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
const DISCONNECT_PATIENCE: Duration = Duration::from_secs(5);

/// An absolute path with no symlink in it. Unlike `canonicalize`, it needs nothing to exist and
/// asks for no attributes, which a dead mount could not give.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    'again: for _ in 0..MAX_SYMLINKS {
        let mut resolved = PathBuf::new();
        let mut components = path.components();
        while let Some(component) = components.next() {
            if component == Component::ParentDir {
                resolved.pop();
            } else if let Ok(target) = resolved.join(component).read_link() {
                path = resolved.join(target).join(components.as_path());
                continue 'again;
            } else {
                resolved.push(component);
            }
        }
        return Ok(resolved);
    }
    bail!("{} has too many levels of symlinks", path.display())
}

/// The live FUSE mount on `point`, once any dead ones have been cleared away.
pub(super) fn occupant(point: &Path) -> Result<Option<Entry>> {
    loop {
        let table = Table::read()?;
        let Some(entry) = table.at(point).filter(|entry| entry.is_fuse()) else {
            return Ok(None);
        };
        if !is_dead(entry)? {
            return Ok(Some(entry.clone()));
        }
        abort(entry);
        kernel::detach(point, true).context("cannot clear the dead mount that is there")?;
    }
}

fn is_in_place(entry: &Entry) -> bool {
    Table::read().is_ok_and(|table| table.at(&entry.point) == Some(entry))
}

/// Fails every request of a mount that is still on its mount point.
fn abort(entry: &Entry) {
    kernel::abort(&entry.device, || is_in_place(entry));
}

pub(super) fn is_dead(entry: &Entry) -> Result<bool> {
    match Marks::of_mount(entry)?.holder(Mark::Connected(&entry.device)) {
        Some(Holder::Live) => return Ok(false),
        Some(Holder::Dead) => return Ok(true),
        Some(Holder::Stranger) | None => {}
    }
    let point = entry.point.clone();
    let answer = within(Duration::from_secs(2), move || statfs(&point).err());
    Ok(matches!(
        answer.flatten(),
        Some(Errno::ENOTCONN | Errno::ECONNABORTED)
    ))
}

/// Checks that `point` is free to be mounted on. The caller has the turn at mounting.
pub(super) fn vacate(point: &Path, marks: &Marks) -> Result<()> {
    if let Some(entry) = occupant(point)? {
        bail!("it is busy: {} is already mounted there", entry.source);
    }
    while marks.seen_and_woken(Mark::Saving) {
        sleep(POLL);
    }
    match point.read_dir().map(|mut entries| entries.next()) {
        Ok(None) => Ok(()),
        Ok(Some(_)) => bail!("it is not empty, and a mount would hide its files"),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let in_a_directory = point.parent().is_some_and(Path::is_dir);
            ensure!(in_a_directory, "neither it nor its parent exists");
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}

/// What an unmount does about processes that are using the mount.
#[derive(Clone, Copy, PartialEq)]
pub enum IfBusy {
    Refuse,
    /// Leaves them to finish, and does not wait for them.
    Detach,
    /// Fails their requests.
    Abort,
}

/// Unmounts, and returns once the cache is saved and free.
pub fn unmount(path: &Path, if_busy: IfBusy) -> Result<()> {
    let point = resolve(path)?;
    let table = Table::read()?;
    let entry = table.at(&point).filter(|entry| entry.fstype == FSTYPE);
    let entry = entry.context("it is not the mount point of an aicache mount")?;
    let marks = Marks::of_mount(entry)?;
    let is_forced = if_busy == IfBusy::Abort || is_dead(entry)?;
    if is_forced {
        abort(entry);
    }
    let lazy = is_forced || if_busy == IfBusy::Detach;
    let start = Instant::now();
    while let Err(error) = kernel::detach(&point, false) {
        if lazy {
            kernel::detach(&point, true)?;
            if is_forced {
                break;
            }
            return Ok(());
        } else if !error.is::<Busy>() || start.elapsed() > BUSY_PATIENCE {
            return Err(error);
        }
        sleep(10 * POLL);
    }
    // The kernel gives a device number out again at once, so the marks may be a newer mount's.
    while marks.seen_and_woken(Mark::Holding(&entry.device)) && !is_in_place(entry) {
        if start.elapsed() > DISCONNECT_PATIENCE && marks.seen(Mark::Connected(&entry.device)) {
            ensure!(
                lazy,
                "it is gone from there, but still busy in a bind mount or in another mount namespace, \
                 such as a container's; its cache is saved and freed when the last of those goes"
            );
            break;
        }
        sleep(POLL);
    }
    Ok(())
}
