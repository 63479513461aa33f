//! Telling a serving process that works from one that is stuck. A hung source is neither's fault,
//! and no probe depends on it.

use super::{link::Order, worker::Worker};
use crate::fuse::session::Connection;
use std::{
    path::Path,
    thread::JoinHandle,
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// Counted in probes and not in time, so that suspending a job is not mistaken for a hang.
const MISSES: u32 = 6;

#[derive(PartialEq)]
pub enum Health {
    Good,
    Unknown,
    Stuck,
}

pub struct Probe {
    sent: Instant,
    misses: u32,
    /// Whether the last ping was answered, which takes the runtime and the cache's locks.
    answered: bool,
    /// A request through the kernel, which takes a FUSE thread.
    statfs: Option<JoinHandle<()>>,
}

impl Probe {
    pub fn new() -> Self {
        Self {
            sent: Instant::now(),
            misses: 0,
            answered: true,
            statfs: None,
        }
    }

    /// Notes the answer to a ping. If requests are queued, it also checks that they are taken.
    ///
    /// A `statfs` that waits keeps the mount busy, so none is sent to a process that is silent, or
    /// to a mount that nobody else is waiting for.
    pub fn note_answer(&mut self, connection: &Connection, point: &Path) {
        self.answered = true;
        if self.has_returned() && connection.has_backlog() {
            let point = point.to_owned();
            let ask = move || _ = nix::sys::statfs::statfs(&point);
            self.statfs = std::thread::Builder::new().spawn(ask).ok();
        }
    }

    fn has_returned(&self) -> bool {
        self.statfs.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// When it is time, judges the last probe and sends the next.
    pub fn step(&mut self, worker: &Worker, connection: &Connection) -> Health {
        if self.sent.elapsed() < INTERVAL {
            return Health::Unknown;
        }
        // With nothing queued, `statfs` is stuck on the way to the mount point, not in the mount.
        let good = self.answered && (self.has_returned() || !connection.has_backlog());
        self.misses = if good { 0 } else { self.misses + 1 };
        (self.sent, self.answered) = (Instant::now(), false);
        worker.tell(&Order::Ping, &[]);
        match self.misses {
            0 => Health::Good,
            1..MISSES => Health::Unknown,
            _ => Health::Stuck,
        }
    }
}
