//! What a request does not say about the thread that made it.

use crate::catalog::Caller;
use std::time::Duration;

const KILL_POLL: Duration = Duration::from_millis(500);

fn status_field(thread: u32, field: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    values.next().map(|value| value.trim().into())
}

/// Returns once `thread` has a fatal signal pending. The kernel keeps even a killed thread waiting
/// for its answer, and marks every fatal signal by adding `SIGKILL`.
pub async fn killed(thread: u32) {
    let is_killed = || {
        let pending = u64::from_str_radix(&status_field(thread, "SigPnd")?, 16).ok()?;
        Some(pending >> (libc::SIGKILL - 1) & 1 != 0)
    };
    loop {
        tokio::time::sleep(KILL_POLL).await;
        if is_killed() == Some(true) {
            return;
        }
    }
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
