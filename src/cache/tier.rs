//! The disk tier's I/O: checked reads, writes, and stepping aside while the disk fails.
//!
//! All files together stay within the tier's size: a sixty-fourth of it is set aside for the index
//! and the names, and data is only ever placed in the rest.

use super::{
    disk::{Disk, DiskFile, Stream},
    index::{self, Record, SLOT_BYTES},
};
use crate::{
    extents::{UNIT, padded},
    stats::Counter,
    sys::memory::Buffer,
};
use parking_lot::Mutex;
use std::{
    io::{self, BufReader, IoSliceMut, Read},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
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
    pub disk: Arc<dyn Disk>,
    pub limit_bytes: u64,
    pub reads: Health,
    pub writes: Health,
    pub written_bytes: Counter,
    pub errors: Counter,
}

impl Tier {
    pub fn new(disk: Arc<dyn Disk>, limit_bytes: u64) -> Self {
        Self {
            disk,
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
        let (disk, offset) = (&*self.disk, 0);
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

    /// The stored blocks and their slots, in order of offset. Cuts the data to the tier's size.
    pub fn open(&self) -> anyhow::Result<Vec<(u32, Record)>> {
        let files = self.disk.files().unwrap_or_default();
        let mut slots = BufReader::with_capacity(
            1 << 20,
            self.file(DiskFile::Index, self.len_of(DiskFile::Index)),
        );
        let mut slots = std::iter::from_fn(|| {
            let mut slot = [0; SLOT_BYTES];
            slots.read_exact(&mut slot).ok().map(|()| slot)
        });
        if let Some(version) = slots.next().and_then(|header| index::version(&header)) {
            anyhow::ensure!(
                version == index::VERSION,
                "the cache has format {version}, and this aicache reads {}: \
                 upgrade aicache, or give another --cache-dir",
                index::VERSION
            );
        }
        let mut data_lens = foldhash::HashMap::default();
        for (file, len) in files {
            if let DiskFile::Data(number) = file {
                let start = u64::from(number) * DATA_FILE_BYTES;
                let room = self.data_bytes().saturating_sub(start);
                if len > room {
                    self.writes.record(&self.disk.truncate(file, room));
                }
                data_lens.insert(file, len.min(room));
            }
        }
        let is_there = |record: &Record| {
            let (file, offset) = place(record.offset);
            data_lens
                .get(&file)
                .is_some_and(|&len| offset + u64::from(record.len) <= len)
        };
        let records = slots.map(|slot| Record::decode(&slot).filter(is_there));
        let mut records: Vec<_> = (1..)
            .zip(records)
            .filter_map(|(n, r)| Some((n, r?)))
            .collect();
        records.sort_unstable_by_key(|(_, record)| record.offset);
        Ok(records)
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
            _ if self.reads.is_failing() => "not reading",
            _ if self.writes.is_failing() => "not writing",
            _ => "ok",
        }
    }
}

/// Whether one read can bring both blocks.
pub fn are_adjacent(first: &Record, second: &Record) -> bool {
    first.offset + padded(first.len.into()) == second.offset
        && place(first.offset).0 == place(second.offset).0
}

fn place(offset: u64) -> (DiskFile, u64) {
    let number = u32::try_from(offset / DATA_FILE_BYTES).unwrap_or(u32::MAX);
    (DiskFile::Data(number), offset % DATA_FILE_BYTES)
}
