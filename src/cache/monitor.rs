//! Tells a cache disk that is slow from one that is hung, by counting the calls that end.

use super::disk::{Disk, DiskFile};
use crate::stats::Counter;
use std::{
    io::{self, IoSliceMut},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

/// Work is given up after four seconds without progress. They are counted in checks, so that the
/// time for which a job is suspended is not taken for a hang.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_CHECKS: u32 = 40;

/// A disk whose calls are counted, except for the reads of blocks that serve readers.
pub struct Monitored {
    disk: Arc<dyn Disk>,
    /// Calls that have succeeded, and other steps of loading or saving the cache.
    pub progress: Counter,
    calls_in_flight: Counter,
}

impl Monitored {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            progress: Counter::default(),
            calls_in_flight: Counter::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.calls_in_flight.get() == 0
    }

    /// Returns a check that says whether there has been progress since it was last made.
    pub fn progress_check(&self) -> impl FnMut() -> bool {
        let mut seen = self.progress.get();
        move || std::mem::replace(&mut seen, self.progress.get()) != seen
    }

    fn count<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.calls_in_flight.add(1);
        let outcome = call();
        self.calls_in_flight.sub(1);
        self.progress.add(outcome.is_ok().into());
        outcome
    }
}

impl Disk for Monitored {
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>> {
        self.count(|| self.disk.files())
    }

    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.count(|| self.disk.read(file, offset, into))
    }

    fn read_parts(
        &self,
        file: DiskFile,
        offset: u64,
        parts: &mut [IoSliceMut<'_>],
    ) -> io::Result<()> {
        self.disk.read_parts(file, offset, parts)
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()> {
        self.count(|| self.disk.write(file, offset, data))
    }

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()> {
        self.count(|| self.disk.truncate(file, len))
    }

    fn sync(&self) -> io::Result<()> {
        self.count(|| self.disk.sync_in_steps(&|| self.progress.add(1)))
    }

    fn threads(&self) -> usize {
        self.disk.threads()
    }
}

/// Runs `work` on a thread of its own, and waits for as long as it makes progress. Work that is
/// given up goes on in the background.
pub fn while_progressing<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    mut has_progressed: impl FnMut() -> bool,
) -> io::Result<Option<T>> {
    let (sender, result) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    let mut idle_checks = 0;
    while idle_checks < IDLE_CHECKS {
        match result.recv_timeout(CHECK_INTERVAL) {
            Err(RecvTimeoutError::Timeout) if has_progressed() => idle_checks = 0,
            Err(RecvTimeoutError::Timeout) => idle_checks += 1,
            outcome => return Ok(outcome.ok()),
        }
    }
    Ok(None)
}
