//! The processes behind a mount.
//!
//! A small [`supervisor`] mounts, and holds all that must outlive a crash: the kernel connection,
//! the lock on the cache directory, and the memory that names and plans live in. It starts one
//! serving process ([`serve`]) after another, never two on the same cache.

mod backoff;
mod cache_dir;
pub mod doctor;
pub mod job;
pub mod kernel;
pub mod launch;
mod link;
mod log;
mod marks;
pub mod mount_point;
mod mounted;
mod overlay_dir;
mod peers;
mod probe;
pub mod serve;
pub mod setup;
mod sizes;
pub mod supervisor;
mod systemd;
mod worker;

pub use mounted::shared_memory;

use nix::sys::signal::{SigSet, Signal};
use std::{sync::mpsc, thread, time::Duration};

/// Runs `work` on a thread that is left behind if it hangs, as any call to a filesystem may.
pub fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, result) = mpsc::channel();
    let thread = thread::Builder::new().spawn(move || drop(sender.send(work())));
    thread.ok().and_then(|_| result.recv_timeout(limit).ok())
}

/// What a terminal or a scheduler sends to every process of a job. None may end one of ours outright.
fn handled_signals() -> SigSet {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    SIGHUP | SIGINT | SIGQUIT | SIGTERM | SIGUSR1 | SIGUSR2
}
