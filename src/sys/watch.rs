//! Lets a task wait until a descriptor is readable.

use std::{io, os::fd::OwnedFd};
use tokio::io::{Interest, unix::AsyncFd};

pub fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
