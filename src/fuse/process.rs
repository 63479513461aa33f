//! What a request does not say about the thread that made it.

use crate::{catalog::Caller, sys::process::has_own_proc};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};

/// The kernel gives 0 for a thread in a pid namespace that cannot be seen from here.
pub fn is_visible(thread: u32) -> bool {
    thread != 0 && has_own_proc()
}

fn status_field(thread: u32, field: &str) -> Option<String> {
    is_visible(thread).then_some(())?;
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    values.next().map(|value| value.trim().into())
}

/// Whether `thread` has been killed or has exited, if that can be seen. The kernel marks every
/// fatal signal by adding `SIGKILL`. Only read-ahead outlives its thread, and whoever else needs
/// those pages asks again if it fails.
pub fn is_dying(thread: u32) -> Option<bool> {
    let id = i32::try_from(thread).ok().filter(|_| is_visible(thread))?;
    if kill(Pid::from_raw(id), None) == Err(Errno::ESRCH) {
        return Some(true);
    }
    let pending = u64::from_str_radix(&status_field(thread, "SigPnd")?, 16).ok()?;
    Some(pending >> (libc::SIGKILL - 1) & 1 != 0 || status_field(thread, "State")?.starts_with('Z'))
}

/// A thread that cannot be seen from here has only its primary group.
pub fn caller(uid: u32, gid: u32, thread: u32) -> Caller {
    if uid == 0 || uid == nix::unistd::geteuid().as_raw() {
        return Caller::operator(uid);
    }
    let groups = status_field(thread, "Groups").unwrap_or_default();
    let groups = groups
        .split_whitespace()
        .filter_map(|group| group.parse().ok());
    Caller {
        uid,
        groups: groups.chain([gid]).collect(),
        is_operator: false,
    }
}
