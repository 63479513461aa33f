//! Moves blocks between RAM and disk, and keeps the disk's index in step with the ledger.
//!
//! No lock is held during I/O. A block's room may be reused while it is being read, which its
//! checksum then shows.

use super::{
    Block, BlockKey, Cache, Claim, Oracle,
    disk::{Disk, DiskFile, Stream},
    index::{self, Record, SLOT_BYTES},
    ledger::{Home, Ledger},
    room::Room,
    tier::are_adjacent,
};
use crate::{
    extents::{UNIT, padded},
    sys::memory::Buffer,
};
use parking_lot::RwLockWriteGuard;
use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

/// A disk that finishes no write for this long is not waited for.
const STUCK_AFTER: Duration = Duration::from_secs(30);

fn no_answer() -> io::Error {
    io::Error::other("the cache disk does not answer")
}

impl Cache {
    /// Reads a block from disk and checks it. It stays in RAM if it is given a buffer there.
    pub fn load(
        &self,
        key: &BlockKey,
        buffer: impl FnOnce(u32) -> Option<Buffer>,
    ) -> Option<Block> {
        let record = self.readable(key)?;
        let buffer = buffer(record.len);
        let stays = buffer.is_some();
        let mut run = [(record, buffer.or_else(|| self.scratch(record.len))?)];
        let was_read = self.tier.read(&mut run);
        let [(_, buffer)] = run;
        self.check(record, was_read.then_some(buffer), stays)
    }

    /// Brings blocks into RAM in as few reads as their places allow, and shows `loaded` each.
    pub fn load_all(
        &self,
        blocks: Vec<(BlockKey, Buffer)>,
        loaded: impl Fn(BlockKey, Option<Block>),
    ) {
        let mut stored = Vec::with_capacity(blocks.len());
        for (key, buffer) in blocks {
            match self
                .readable(&key)
                .filter(|record| record.len as usize == buffer.len())
            {
                Some(record) => stored.push((record, buffer)),
                None => loaded(key, None),
            }
        }
        let runs = stored.chunk_by_mut(|a, b| are_adjacent(&a.0, &b.0));
        let were_read: Vec<bool> = runs
            .flat_map(|run| std::iter::repeat_n(self.tier.read(run), run.len()))
            .collect();
        for ((record, buffer), was_read) in stored.into_iter().zip(were_read) {
            loaded(
                record.key,
                self.check(record, was_read.then_some(buffer), true),
            );
        }
    }

    fn readable(&self, key: &BlockKey) -> Option<Record> {
        self.ledger
            .read()
            .get(key)?
            .record()
            .filter(|_| self.tier.reads.may_try())
    }

    /// Passes what was read if it is the block in `record`, and otherwise drops that from the cache.
    fn check(&self, record: Record, read: Option<Buffer>, stays: bool) -> Option<Block> {
        let block = read
            .filter(|bytes| record.key.checksum(bytes) == record.checksum)
            .map(Arc::new);
        if block.is_some() && !stays {
            return block;
        }
        let mut ledger = self.ledger.write();
        let is_same = |&number: &u32| ledger.entries[number as usize].record() == Some(record);
        match (ledger.find(&record.key).filter(is_same), &block) {
            (None, _) => {}
            (Some(number), Some(block)) => ledger.set_ram(number, Some(block.clone())),
            (Some(number), None) => {
                ledger.evict(number);
                self.damaged_blocks.add(1);
                let count = self.damaged_blocks.get();
                if count.is_power_of_two() {
                    tracing::warn!("blocks found damaged on the cache disk, and dropped: {count}");
                }
            }
        }
        block
    }

    /// Runs `read` on one of the disk's own threads.
    pub fn in_background(&self, read: impl FnOnce() + Send + 'static) {
        self.readers.spawn(read);
    }

    pub(super) fn write_back(
        self: &Arc<Self>,
        mut ledger: RwLockWriteGuard<'_, Ledger>,
        number: u32,
        offset: u64,
    ) {
        ledger.set_home(number, Home::Writing);
        let entry = &mut ledger.entries[number as usize];
        entry.offset = offset;
        let (cache, key, block) = (self.clone(), entry.key, entry.ram.clone());
        drop(ledger);
        if let Some(block) = block {
            self.writes_queued.add(1);
            self.writers.spawn(move || cache.write(key, block, offset));
        }
    }

    fn write(&self, key: BlockKey, block: Block, offset: u64) {
        let (checksum, len) = (key.checksum(&block), block.len() as u32);
        let is_packed = block.is_packed();
        let written = match is_packed {
            true => self.scratch(len).is_some_and(|mut page| {
                page.pages_mut().fill(0);
                page.copy_from_slice(&block);
                self.tier.write(offset, &page)
            }),
            false => self.tier.write(offset, &block),
        };
        drop(block);
        let mut ledger = self.ledger.write();
        let waiting = ledger.find(&key).filter(|&number| {
            let entry = &ledger.entries[number as usize];
            entry.home == Home::Writing && entry.offset == offset
        });
        match waiting {
            Some(number) if written => {
                ledger.entries[number as usize].checksum = checksum;
                ledger.set_home(number, Home::Disk);
                ledger.writing_bytes -= padded(len.into());
            }
            _ => {
                waiting.inspect(|&number| ledger.set_home(number, Home::Window));
                ledger.free_room(Room::Disk(offset), len);
            }
        }
        // Nothing pays for a packed copy once the block has another home.
        match waiting.filter(|_| is_packed) {
            Some(number) if written => ledger.set_ram(number, None),
            Some(number) => ledger.evict(number),
            None => {}
        }
        drop(ledger);
        self.write_index();
        self.writes_done.add(1);
        self.written.notify_waiters();
    }

    /// False if some change did not reach the index.
    pub(super) fn write_index(&self) -> bool {
        let _indexing = self.indexing.lock();
        let changes = std::mem::take(&mut self.ledger.write().slot_changes);
        let mut written = true;
        // Only the last change to a slot matters, and neighbours go out together.
        let last_changes: std::collections::BTreeMap<_, _> = changes.into_iter().collect();
        let last_changes: Vec<_> = last_changes.into_iter().collect();
        for run in last_changes.chunk_by(|a, b| a.0 + 1 == b.0) {
            let slots = run
                .iter()
                .map(|(_, r)| r.map_or([0; SLOT_BYTES], |r| r.encode()));
            written &= self.tier.write_slots(run[0].0, &slots.collect::<Vec<_>>());
        }
        // The index comes before the names, which can be listed again.
        let room = self.room_for_names();
        if self.names_bytes.load(Relaxed) > room {
            self.names_bytes.store(room / 2, Relaxed);
            let _ = self.tier.disk.truncate(DiskFile::Names, room / 2);
        }
        written
    }

    /// Sends a block that is only in RAM to disk. False if there is no room for it there.
    pub fn persist(self: &Arc<Self>, key: &BlockKey, claim: Claim, oracle: &dyn Oracle) -> bool {
        let mut ledger = self.ledger.write();
        let only_in_ram = |&n: &u32| ledger.entries[n as usize].home.is_only_in_ram();
        let Some(number) = ledger.find(key).filter(only_in_ram) else {
            return true;
        };
        let len = ledger.entries[number as usize].len;
        match ledger.find_room(len, claim, oracle, self.is_writable()) {
            Room::Disk(offset) => self.write_back(ledger, number, offset),
            _ => return false,
        }
        true
    }

    /// The blocks that an unmount would lose.
    pub fn only_in_ram(&self) -> Vec<BlockKey> {
        let mut keys = Vec::new();
        self.for_each_entry(|entry| {
            keys.extend(entry.home.is_only_in_ram().then_some(entry.key));
        });
        keys
    }

    /// Waits for the writes under way, and makes the disk tier survive a power cut.
    pub async fn sync(self: &Arc<Self>) -> io::Result<()> {
        let stuck = |_| no_answer();
        if !self.has_disk_tier()? {
            return Ok(());
        }
        let queued = self.writes_queued.get();
        loop {
            let written = self.written.notified();
            if self.writes_done.get() >= queued {
                break;
            }
            tokio::time::timeout(STUCK_AFTER, written)
                .await
                .map_err(stuck)?;
        }
        let cache = self.clone();
        let synced = self.readers.run(move || {
            let indexed = cache.tier.write_slots(0, &[index::header()]) & cache.write_index();
            cache.tier.disk.sync()?;
            indexed
                .then_some(())
                .ok_or_else(|| io::Error::other("cannot write the index"))
        });
        tokio::time::timeout(STUCK_AFTER, synced)
            .await
            .map_err(stuck)?
    }

    /// Whether the block is on disk, and if so whether it is pinned.
    pub fn stored(&self, key: &BlockKey) -> Option<bool> {
        let ledger = self.ledger.read();
        Some(ledger.get(key)?.record()?.pinned)
    }

    pub fn pin(&self, key: &BlockKey) {
        let mut ledger = self.ledger.write();
        ledger
            .find(key)
            .inspect(|&number| ledger.set_pinned(number, true));
    }

    /// Drops and unpins every block whose file `is_unwanted`, and returns their bytes.
    pub fn evict(&self, is_unwanted: impl Fn(crate::catalog::FileId) -> bool) -> u64 {
        let mut bytes = 0;
        for first in (0..).step_by(1024) {
            let mut ledger = self.ledger.write();
            if first >= ledger.entries.len() {
                break;
            }
            for number in first..ledger.entries.len().min(first + 1024) {
                let entry = &ledger.entries[number];
                if entry.home != Home::Vacant && is_unwanted(entry.file()) {
                    bytes += if entry.home == Home::Lost {
                        0
                    } else {
                        u64::from(entry.len)
                    };
                    ledger.unpin_and_evict(number as u32);
                }
            }
        }
        bytes
    }

    /// The names that an earlier mount saved.
    pub fn saved_names(&self) -> Stream<'_> {
        let len = self.names_bytes.load(Relaxed);
        self.tier.file(DiskFile::Names, len)
    }

    /// Replaces the saved names with what `write` gives, or as much of it as there is room for.
    pub fn save_names(
        &self,
        write: impl FnOnce(&mut Stream<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.has_disk_tier()? {
            return Ok(());
        }
        let mut file = self.tier.file(DiskFile::Names, self.room_for_names());
        let written = write(&mut file);
        if written.is_err() && file.offset == 0 {
            // The names that were saved before are still whole.
            return written;
        }
        self.names_bytes.store(file.offset, Relaxed);
        self.tier
            .disk
            .truncate(DiskFile::Names, file.offset)
            .and(written)
    }

    /// Fails for a tier whose disk has yet to answer.
    fn has_disk_tier(&self) -> io::Result<bool> {
        match self.tier.data_bytes() {
            0 => Ok(false),
            _ if self.tier.is_ready() => Ok(true),
            _ => Err(no_answer()),
        }
    }

    /// What is left of the room for metadata, less a page of rounding for each of its files.
    fn room_for_names(&self) -> u64 {
        let index_bytes = u64::from(self.ledger.read().slots()) * SLOT_BYTES as u64;
        self.tier
            .metadata_bytes()
            .saturating_sub(index_bytes + 2 * UNIT)
    }
}
