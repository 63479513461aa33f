//! What a request does not say about the thread that made it.

use crate::{
    catalog::Requester,
    sys::process::{exists, is_visible, status_field},
};

/// Whether `thread` has been killed or has exited, if that can be seen. The kernel marks every
/// fatal signal by adding `SIGKILL`. Only read-ahead outlives its thread, and whoever else needs
/// those pages asks again if it fails.
pub fn is_dying(thread: u32) -> Option<bool> {
    is_visible(thread).then_some(())?;
    if !exists(thread) {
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
