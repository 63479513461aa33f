//! A disk in memory that can fail, and that loses or tears unsynced writes in a power cut.

use aicache::cache::disk::{Disk, DiskFile};
use parking_lot::Mutex;
use std::{collections::BTreeMap, io, sync::Arc};

type Files = BTreeMap<DiskFile, Vec<u8>>;

#[derive(Clone)]
enum Change {
    Write(DiskFile, usize, Vec<u8>),
    Truncate(DiskFile, usize),
    Sync,
}

#[derive(Default)]
pub struct MemoryDisk {
    pub files: Mutex<Files>,
    /// Every change, if they are being recorded.
    log: Mutex<Option<Vec<Change>>>,
    /// What reads and writes fail with.
    pub errnos: Mutex<(Option<i32>, Option<i32>)>,
}

impl Change {
    fn apply(&self, files: &mut Files) {
        match self {
            Self::Write(file, offset, data) => {
                let bytes = files.entry(*file).or_default();
                let gap = (offset + data.len()).saturating_sub(bytes.len());
                bytes.extend_from_slice(&vec![0; gap]);
                bytes[*offset..offset + data.len()].copy_from_slice(data);
            }
            Self::Truncate(file, len) => files.entry(*file).or_default().resize(*len, 0),
            Self::Sync => {}
        }
    }
}

impl MemoryDisk {
    pub fn recording() -> Arc<Self> {
        let disk = Self::default();
        *disk.log.lock() = Some(Vec::new());
        disk.into()
    }

    pub fn changes(&self) -> usize {
        self.log.lock().as_ref().map_or(0, Vec::len)
    }

    pub fn bytes(&self) -> u64 {
        self.files
            .lock()
            .values()
            .map(|file| file.len() as u64)
            .sum()
    }

    /// What is left if power fails after `changes` changes. Each since the last sync may be lost,
    /// and a write may land in part.
    pub fn after_power_cut(&self, changes: usize, rng: &mut fastrand::Rng) -> Arc<Self> {
        let log = self.log.lock();
        let log = &log.as_ref().unwrap()[..changes];
        let synced = log
            .iter()
            .rposition(|change| matches!(change, Change::Sync))
            .unwrap_or(0);
        let disk = Self::default();
        for (index, change) in log.iter().enumerate() {
            let mut change = change.clone();
            match (&mut change, if index < synced { 0 } else { rng.u8(..4) }) {
                (_, 1) => continue,
                (Change::Write(_, _, data), 2) => data.truncate(rng.usize(..=data.len())),
                _ => {}
            }
            change.apply(&mut disk.files.lock());
        }
        disk.into()
    }

    fn change(&self, change: Change) -> io::Result<()> {
        if let Some(errno) = self.errnos.lock().1 {
            return Err(io::Error::from_raw_os_error(errno));
        }
        change.apply(&mut self.files.lock());
        if let Some(log) = &mut *self.log.lock() {
            log.push(change);
        }
        Ok(())
    }
}

impl Disk for MemoryDisk {
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>> {
        Ok(self
            .files
            .lock()
            .iter()
            .map(|(file, bytes)| (*file, bytes.len() as u64))
            .collect())
    }

    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()> {
        if let Some(errno) = self.errnos.lock().0 {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let (files, offset) = (self.files.lock(), offset as usize);
        let bytes = files
            .get(&file)
            .and_then(|bytes| bytes.get(offset..offset + into.len()));
        into.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()> {
        self.change(Change::Write(file, offset as usize, data.into()))
    }

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()> {
        self.change(Change::Truncate(file, len as usize))
    }

    fn sync(&self) -> io::Result<()> {
        self.change(Change::Sync)
    }

    fn threads(&self) -> usize {
        0
    }
}
