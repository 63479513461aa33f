//! The disk tier's I/O: checked reads, writes, and stepping aside while the disk fails.
//!
//! All files together stay within the tier's size: a sixty-fourth of it is set aside for the index
//! and the names, and data is only ever placed in the rest.

use super::{
    disk::{Disk, DiskFile, Stream},
    index::{self, Record, SLOT_BYTES},
    monitor::Monitored,
};
use crate::{
    extents::{UNIT, padded},
    stats::Counter,
    sys::memory::Buffer,
};
use parking_lot::Mutex;
use std::{
    io::{self, IoSliceMut},
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};
use tokio::time::Instant;

pub const DATA_FILE_BYTES: u64 = 1 << 30;
const METADATA_SHARE: u64 = 64;
/// How long a failing disk is left alone before it is tried again.
const PROBE_AFTER: Duration = Duration::from_secs(2);

/// Whether one direction of I/O is working.
pub struct Health {
    doing: &'static str,
    /// Failures in a row that set it aside.
    tolerance: u32,
    failures: AtomicU32,
    last_failure: Mutex<Instant>,
}

impl Health {
    fn new(doing: &'static str, tolerance: u32) -> Self {
        Self {
            doing,
            tolerance,
            failures: AtomicU32::new(0),
            last_failure: Mutex::new(Instant::now()),
        }
    }

    pub fn is_failing(&self) -> bool {
        self.failures.load(Relaxed) >= self.tolerance
    }

    pub fn may_try(&self) -> bool {
        !self.is_failing() || self.last_failure.lock().elapsed() >= PROBE_AFTER
    }

    fn record(&self, outcome: &io::Result<()>) {
        let doing = self.doing;
        match outcome {
            Ok(()) if self.failures.load(Relaxed) == 0 => {}
            Ok(()) => {
                if self.failures.swap(0, Relaxed) >= self.tolerance {
                    tracing::info!("{doing} the cache disk works again");
                }
            }
            Err(error) => {
                *self.last_failure.lock() = Instant::now();
                if self.failures.fetch_add(1, Relaxed).wrapping_add(1) == self.tolerance {
                    tracing::warn!("{doing} the cache disk failed, so it is set aside: {error}");
                }
            }
        }
    }
}

pub struct Tier {
    pub disk: Monitored,
    is_ready: AtomicBool,
    pub limit_bytes: u64,
    pub reads: Health,
    pub writes: Health,
    pub written_bytes: Counter,
    pub errors: Counter,
}

impl Tier {
    pub fn new(disk: Arc<dyn Disk>, limit_bytes: u64) -> Self {
        Self {
            disk: Monitored::new(disk),
            is_ready: AtomicBool::new(false),
            limit_bytes,
            // One bad sector is no reason to stop reading the others.
            reads: Health::new("reading", 3),
            writes: Health::new("writing to", 1),
            written_bytes: Counter::default(),
            errors: Counter::default(),
        }
    }

    pub fn data_bytes(&self) -> u64 {
        (self.limit_bytes - self.metadata_bytes()) / UNIT * UNIT
    }

    /// Even blocks of one page each leave a quarter of this to the names.
    pub fn metadata_bytes(&self) -> u64 {
        self.limit_bytes.div_ceil(METADATA_SHARE)
    }

    pub fn file(&self, file: DiskFile, limit: u64) -> Stream<'_> {
        let (disk, offset) = (&self.disk, 0);
        Stream {
            disk,
            file,
            offset,
            limit,
        }
    }

    pub fn len_of(&self, file: DiskFile) -> u64 {
        let files = self.disk.files().unwrap_or_default();
        files.iter().find(|f| f.0 == file).map_or(0, |f| f.1)
    }

    /// Whether what an earlier mount left has been taken over. Nothing may be stored before that.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Acquire)
    }

    pub fn set_ready(&self) {
        self.is_ready.store(true, Release);
    }

    /// Cuts off whatever data lies beyond the tier's size.
    pub fn cut_to_size(&self) {
        for (file, len) in self.disk.files().unwrap_or_default() {
            if let DiskFile::Data(number) = file {
                let start = u64::from(number) * DATA_FILE_BYTES;
                let allowed = self.data_bytes().saturating_sub(start);
                if len > allowed {
                    self.writes.record(&self.disk.truncate(file, allowed));
                }
            }
        }
    }

    /// Fills the buffers of blocks that lie one after the other. They are still to be checked.
    pub fn read(&self, run: &mut [(Record, Buffer)]) -> bool {
        let (file, offset) = place(run[0].0.offset);
        let mut parts: Vec<_> = run
            .iter_mut()
            .map(|(_, buffer)| IoSliceMut::new(buffer.pages_mut()))
            .collect();
        match self.disk.read_parts(file, offset, &mut parts) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => false,
            read => self.note(&self.reads, read),
        }
    }

    pub fn write(&self, offset: u64, block: &Buffer) -> bool {
        let (file, offset) = place(offset);
        let written = self.note(&self.writes, self.disk.write(file, offset, block.pages()));
        self.written_bytes
            .add(if written { block.len() as u64 } else { 0 });
        written
    }

    /// Slot 0 is the header.
    pub fn write_slots(&self, first: u32, slots: &[index::Slot]) -> bool {
        let offset = u64::from(first) * SLOT_BYTES as u64;
        let written = self
            .disk
            .write(DiskFile::Index, offset, slots.as_flattened());
        // The index is written through the page cache, so a success says nothing of the disk.
        written.is_ok() || self.note(&self.writes, written)
    }

    fn note(&self, health: &Health, outcome: io::Result<()>) -> bool {
        health.record(&outcome);
        self.errors.add(outcome.is_err().into());
        outcome.is_ok()
    }

    pub fn state(&self) -> &'static str {
        match self.data_bytes() {
            0 => "off",
            _ if self.reads.is_failing() || !self.is_ready() => "not reading",
            _ if self.writes.is_failing() => "not writing",
            _ => "ok",
        }
    }
}

/// A size of tier with space for this much data, and for this much of index and names.
pub fn size_to_hold(data_bytes: u64, metadata_bytes: u64) -> u64 {
    let for_data = data_bytes + data_bytes.div_ceil(METADATA_SHARE - 1);
    for_data.max((metadata_bytes + 2 * UNIT).saturating_mul(METADATA_SHARE))
}

/// Whether one read can bring both blocks.
pub fn are_adjacent(first: &Record, second: &Record) -> bool {
    first.offset + padded(first.len.into()) == second.offset
        && place(first.offset).0 == place(second.offset).0
}

/// The data file that a position lies in, and the offset there.
pub fn place(offset: u64) -> (DiskFile, u64) {
    let number = u32::try_from(offset / DATA_FILE_BYTES).unwrap_or(u32::MAX);
    (DiskFile::Data(number), offset % DATA_FILE_BYTES)
}
