//! What a request does not say about the thread that made it.

use crate::{
    catalog::Requester,
    sys::process::{is_visible, status_field},
};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};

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

pub fn requester(request: &fuser::Request) -> Requester {
    Requester {
        uid: request.uid().unwrap_or(u32::MAX),
        gid: request.gid().unwrap_or(u32::MAX),
        thread: request.pid(),
    }
}
