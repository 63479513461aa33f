//! Blocks in RAM and on disk, within hard limits.
//!
//! Room is reserved before a block is fetched, so buffers in flight count against the RAM limit.
//! Whatever goes wrong here turns into a miss, never into an error.

pub mod disk;
pub mod index;
mod key;
mod ledger;
pub mod monitor;
mod pins;
pub mod policy;
mod restore;
mod room;
mod store;
mod tier;

pub use key::{
    BLOCK_BYTES, BLOCK_PAGES, BlockKey, FileKey, MAX_FILE_BYTES, PAGE_BYTES, blocks_of, bytes_of,
    pages_of,
};
pub use policy::{Claim, NextUse, Oracle};
pub use restore::Footprint;

use crate::{
    catalog::FileId,
    pool::Pool,
    stats::{Counter, DiskStats, PrefetchStats, RamStats},
    sys::memory::{Arena, Buffer},
};
use disk::Disk;
use ledger::{ENTRY_BYTES, Home, Ledger};
use parking_lot::{Mutex, RwLock};
use room::Room;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};
use tier::Tier;
use tokio::sync::Notify;

/// Buffers for reads that the arena has no room for. Part of the fixed overhead.
const SCRATCH_BYTES: u64 = 4 << 20;
/// Bookkeeping that is part of the fixed overhead. The rest comes out of the RAM tier.
const FREE_BOOKKEEPING_BYTES: u64 = 12 << 20;
/// Prefetch waits for a slow disk rather than queue more than this, or most of RAM.
const MAX_WRITING_BYTES: u64 = 1 << 30;

/// The index may take two fifths of the RAM tier.
fn indexable_blocks(ram_bytes: u64) -> u64 {
    (FREE_BOOKKEEPING_BYTES + ram_bytes * 2 / 5) / ENTRY_BYTES
}

/// The inverse of [`indexable_blocks`].
fn ram_to_index(blocks: u64) -> u64 {
    ((blocks * ENTRY_BYTES).saturating_sub(FREE_BOOKKEEPING_BYTES) * 5).div_ceil(2)
}

pub type Block = Arc<Buffer>;

/// Where a block is, as far as a prefetcher cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Missing,
    /// In RAM, but only while a predictor says that it is wanted soon.
    Passing,
    /// Resident, and in RAM.
    InRam,
    /// Resident, and on disk alone.
    OnDisk,
}

/// Room for one block, to be given back through [`Cache::commit`] or [`Cache::abandon`].
pub struct Reservation {
    pub buffer: Buffer,
    /// None for a scratch buffer, which is not cached.
    room: Option<Room>,
}

impl Reservation {
    pub fn is_resident(&self) -> bool {
        self.room.is_some_and(|room| room != Room::Window)
    }
}

pub struct Cache {
    ledger: RwLock<Ledger>,
    arena: Arc<Arena>,
    scratch: Arc<Arena>,
    tier: Tier,
    readers: Pool,
    writers: Pool,
    /// Held while changes are written to the index, which keeps them in order.
    indexing: Mutex<()>,
    /// Told when a write ends.
    pub written: Notify,
    /// Memory that other layers hold on the cache's account.
    pub plan_bytes: AtomicU64,
    pub connection_bytes: AtomicU64,
    names_bytes: AtomicU64,
    dropped_at_start: OnceLock<String>,
    writes_queued: Counter,
    writes_done: Counter,
    used_bytes: Counter,
    damaged_blocks: Counter,
}

impl Cache {
    /// Opens the cache with whatever an earlier mount left on `disk`.
    pub fn open(ram_bytes: u64, disk: Arc<dyn Disk>, disk_bytes: u64) -> anyhow::Result<Arc<Self>> {
        let arena = Arena::new(ram_bytes)
            .map_err(|error| anyhow::anyhow!("cannot reserve --ram-size: {error}"))?;
        let threads = disk.threads();
        let tier = Tier::new(disk, disk_bytes);
        let max_entries = indexable_blocks(ram_bytes);
        if max_entries * BLOCK_BYTES < tier.data_bytes() {
            let most = bytesize::ByteSize(max_entries * BLOCK_BYTES);
            tracing::warn!(
                "--ram-size can index {most} of --cache-size at most; raise it to use more"
            );
        }
        let max_entries = max_entries.min(u32::MAX.into()) as usize;
        let cache = Arc::new(Self {
            ledger: RwLock::new(Ledger::new(arena.clone(), tier.data_bytes(), max_entries)),
            arena,
            scratch: Arena::new(SCRATCH_BYTES)?,
            tier,
            readers: Pool::new("cache-read", threads),
            writers: Pool::new("cache-write", threads / 2),
            indexing: Mutex::new(()),
            written: Notify::new(),
            plan_bytes: AtomicU64::new(0),
            connection_bytes: AtomicU64::new(0),
            names_bytes: AtomicU64::new(0),
            dropped_at_start: OnceLock::new(),
            writes_queued: Counter::default(),
            writes_done: Counter::default(),
            used_bytes: Counter::default(),
            damaged_blocks: Counter::default(),
        });
        cache.restore()?;
        Ok(cache)
    }

    /// The block, if it is in RAM.
    pub fn get(&self, key: &BlockKey, file: FileId) -> Option<Block> {
        let ledger = self.ledger.read();
        let entry = ledger.get(key).filter(|entry| entry.home != Home::Lost)?;
        entry.file.store(file.0, Relaxed);
        entry.last_use.store(ledger.clock, Relaxed);
        if entry.unread.swap(false, Relaxed) {
            self.used_bytes.add(entry.len.into());
        }
        entry.ram.clone()
    }

    pub fn presence(&self, key: &BlockKey, file: FileId) -> Presence {
        let ledger = self.ledger.read();
        let Some(entry) = ledger.get(key) else {
            return Presence::Missing;
        };
        entry.file.store(file.0, Relaxed);
        match entry.home {
            Home::Window => Presence::Passing,
            _ if entry.ram.is_some() => Presence::InRam,
            Home::Disk if self.tier.reads.may_try() => Presence::OnDisk,
            _ => Presence::Missing,
        }
    }

    /// Sets room aside for a block of `len` bytes. Unless `may_pass`, that must be a lasting home.
    /// A demand is refused only if the system is out of memory.
    pub fn reserve(
        &self,
        len: u32,
        claim: Claim,
        may_pass: bool,
        oracle: &dyn Oracle,
    ) -> Option<Reservation> {
        let mut ledger = self.ledger.write();
        let lent = self.plan_bytes.load(Relaxed) + self.connection_bytes.load(Relaxed);
        let bookkeeping = ledger.overhead_bytes() + lent;
        ledger.adjust_ballast(bookkeeping.saturating_sub(FREE_BOOKKEEPING_BYTES), oracle);
        if claim != Claim::Demand
            && ledger.writing_bytes >= (ledger.ram_bytes() * 3 / 4).min(MAX_WRITING_BYTES)
        {
            return None;
        }
        let room = ledger.find_room(len, claim, oracle, self.is_writable());
        if room == Room::Window && !may_pass {
            return None;
        }
        // A block that will be packed needs a page only for a moment, which would fragment the arena.
        let passing = (room == Room::Packed).then(|| self.scratch.allocate(len));
        let buffer = passing
            .flatten()
            .or_else(|| ledger.find_buffer(len, claim, oracle));
        let (buffer, room) = match buffer {
            Some(buffer) => (buffer, Some(room)),
            None => {
                ledger.free_room(room, len);
                (self.scratch(len).filter(|_| claim == Claim::Demand)?, None)
            }
        };
        Some(Reservation { buffer, room })
    }

    pub fn abandon(&self, reservation: Reservation) {
        if let Some(room) = reservation.room {
            let len = reservation.buffer.len() as u32;
            self.ledger.write().free_room(room, len);
        }
    }

    /// Caches a block whose buffer has been filled.
    pub fn commit(
        self: &Arc<Self>,
        reservation: Reservation,
        key: BlockKey,
        file: FileId,
        prefetched: bool,
    ) -> Block {
        let block = Arc::new(reservation.buffer);
        let Some(room) = reservation.room else {
            return block;
        };
        let len = block.len() as u32;
        let mut ledger = self.ledger.write();
        let number = ledger.find(&key).unwrap_or_else(|| ledger.insert(key, len));
        ledger.clock = ledger.clock.wrapping_add(1);
        let entry = &ledger.entries[number as usize];
        entry.file.store(file.0, Relaxed);
        entry.last_use.store(ledger.clock, Relaxed);
        entry.unread.store(prefetched, Relaxed);
        let has_home = !matches!(entry.home, Home::Lost | Home::Window);
        ledger.entries[number as usize].len = len;
        let is_packed = match has_home {
            true => ledger.entries[number as usize].home == Home::Packed,
            false => room == Room::Packed,
        };
        let copy = match is_packed {
            true => Arc::new(Buffer::packed(&block)),
            false => block.clone(),
        };
        ledger.set_ram(number, Some(copy));
        match room {
            _ if has_home => ledger.free_room(room, len),
            Room::Window => ledger.set_home(number, Home::Window),
            Room::Ram => ledger.set_home(number, Home::Ram),
            Room::Packed => ledger.set_home(number, Home::Packed),
            Room::Disk(offset) => self.write_back(ledger, number, offset),
        }
        block
    }

    /// A buffer to read a block from disk into, at the cost of a spare copy if need be.
    pub fn spare_buffer(&self, len: u32, oracle: &dyn Oracle) -> Option<Buffer> {
        self.ledger.write().find_spare_buffer(len, oracle)
    }

    /// As `spare_buffer`, but None only if the system is out of memory.
    pub fn buffer_for_reader(&self, len: u32, oracle: &dyn Oracle) -> Option<Buffer> {
        self.spare_buffer(len, oracle).or_else(|| self.scratch(len))
    }

    /// A buffer that costs no other block its place.
    pub fn free_buffer(&self, len: u32) -> Option<Buffer> {
        self.arena.allocate(len)
    }

    fn scratch(&self, len: u32) -> Option<Buffer> {
        let own = || Arena::new(len.into()).ok()?.allocate(len);
        self.scratch.allocate(len).or_else(own)
    }

    /// Says which file each block from an earlier mount belongs to, so that it has a next use.
    pub fn recognise(&self, files: impl Iterator<Item = (FileId, FileKey)>) {
        let mut unknown = foldhash::HashMap::default();
        self.for_each_entry(|entry| {
            if entry.home == Home::Disk && entry.file() == FileId::NONE {
                unknown.insert(entry.key.file, FileId::NONE);
            }
        });
        if unknown.is_empty() {
            return;
        }
        for (id, key) in files {
            unknown.entry(key).and_modify(|file| *file = id);
            // A save of names waits behind this, and must not be taken for hung.
            self.tier.disk.progress.add(1);
        }
        self.for_each_entry(|entry| {
            if let Some(file) = unknown.get(&entry.key.file) {
                let _ = (entry.file).compare_exchange(FileId::NONE.0, file.0, Relaxed, Relaxed);
            }
        });
    }

    /// Lets go of the ledger now and then, so that a large cache holds up no reader.
    fn for_each_entry(&self, mut visit: impl FnMut(&ledger::Entry)) {
        for batch in 0.. {
            let ledger = self.ledger.read();
            match ledger.entries.chunks(1024).nth(batch) {
                Some(entries) => entries.iter().for_each(&mut visit),
                None => return,
            }
        }
    }

    /// Whether enough waits to be written that prefetch may be held up by it.
    pub fn is_backed_up(&self) -> bool {
        self.writes_queued.get() > self.writes_done.get() + 4
    }

    fn is_writable(&self) -> bool {
        let tier = &self.tier;
        tier.data_bytes() > 0 && tier.is_ready() && tier.writes.may_try() && tier.reads.may_try()
    }

    /// Returns a check that says whether saving has got any further since it was last made.
    pub fn progress_check(&self) -> impl FnMut() -> bool {
        self.tier.disk.progress_check()
    }

    /// 0 in a simulation, where nothing may run beside the clock.
    pub fn disk_threads(&self) -> usize {
        self.tier.disk.threads()
    }

    pub fn ram_bytes(&self) -> u64 {
        self.arena.size()
    }

    /// The room for blocks on disk.
    pub fn disk_bytes(&self) -> u64 {
        self.tier.data_bytes()
    }

    pub fn max_blocks(&self) -> u64 {
        self.ledger.read().max_entries as u64
    }

    pub fn wasted_bytes(&self) -> u64 {
        self.ledger.read().wasted_bytes
    }

    /// Leaves the prefetch figures that only the fetcher knows at zero.
    pub fn stats(&self) -> (RamStats, DiskStats, PrefetchStats) {
        let ledger = self.ledger.read();
        let ram = RamStats {
            used_bytes: self.arena.size() - self.arena.free_bytes(),
            limit_bytes: self.arena.size(),
        };
        let disk = DiskStats {
            used_bytes: self.disk_bytes() - ledger.disk.free_bytes() - ledger.writing_bytes,
            limit_bytes: self.tier.limit_bytes,
            written_bytes: self.tier.written_bytes.get(),
            pinned_bytes: ledger.pinned_bytes,
            damaged_blocks: self.damaged_blocks.get(),
            errors: self.tier.errors.get(),
            state: self.tier.state().into(),
        };
        let prefetch = PrefetchStats {
            used_bytes: self.used_bytes.get(),
            wasted_bytes: ledger.wasted_bytes,
            ..PrefetchStats::default()
        };
        (ram, disk, prefetch)
    }
}
