//! Which blocks are cached and where. No I/O happens here.
//!
//! Every entry has one home. A block at home on disk may have a copy in RAM as well, but that copy
//! is the first to go, so the capacities of the tiers add up.

use super::{
    Block,
    index::Record,
    key::{BlockKey, Checksum},
    tier::DATA_FILE_BYTES,
};
use crate::{
    catalog::FileId,
    extents::{Extents, padded},
    sys::memory::{Arena, Buffer},
};
use hashbrown::HashTable;
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

/// An entry, its place in the table and in the queues.
pub const ENTRY_BYTES: u64 = size_of::<Entry>() as u64 + 16;
/// What sharing a block in RAM adds.
const RAM_COPY_BYTES: u64 = 64;
/// Blocks up to this size would leave at least half of a page unused.
pub const MAX_PACKED_BYTES: u32 = 2048;

/// What a packed block of `len` bytes takes of the heap.
pub fn packed_size(len: u32) -> u64 {
    u64::from(len).next_multiple_of(16) + 16
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Home {
    /// The entry is not in use.
    #[default]
    Vacant,
    /// In RAM only until that is needed for something else.
    Window,
    Ram,
    /// On the heap, where a tiny block takes only its own size. It is paid for as the index is.
    Packed,
    /// In RAM, and on its way to `offset`.
    Writing,
    Disk,
    /// A pinned block that was lost. The entry keeps the pin until it is fetched again.
    Lost,
}

impl Home {
    pub fn is_only_in_ram(self) -> bool {
        matches!(self, Self::Window | Self::Ram | Self::Packed)
    }
}

#[derive(Default)]
pub struct Entry {
    pub key: BlockKey,
    pub checksum: Checksum,
    pub offset: u64,
    pub ram: Option<Block>,
    pub len: u32,
    /// In the disk's index.
    pub slot: u32,
    /// `FileId::NONE` for a block from an earlier mount, until it is recognised.
    pub file: AtomicU32,
    pub last_use: AtomicU32,
    pub home: Home,
    pub pinned: bool,
    /// Prefetched, and not read since.
    pub unread: AtomicBool,
    /// Which of the ledger's queues hold this entry's number, one bit each. It outlives the entry.
    pub queued: u8,
}

impl Entry {
    pub fn file(&self) -> FileId {
        FileId(self.file.load(Relaxed))
    }

    pub fn record(&self) -> Option<Record> {
        (self.home == Home::Disk).then_some(Record {
            key: self.key,
            checksum: self.checksum,
            offset: self.offset,
            len: self.len,
            pinned: self.pinned,
        })
    }

    /// The queue that its RAM copy, if that may be dropped, waits in.
    pub fn queue(&self) -> Option<Queue> {
        match self.home {
            Home::Ram => Some(Queue::Residents),
            Home::Window | Home::Disk if self.ram.is_some() => Some(Queue::Spare),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// Copies whose loss does not shrink the resident share.
    Spare,
    Residents,
}

pub struct Ledger {
    pub entries: Vec<Entry>,
    table: HashTable<u32>,
    vacant: Vec<u32>,
    pub max_entries: usize,
    /// Oldest first. A number may be stale, which `Entry::queue` shows.
    pub queues: [VecDeque<u32>; 2],
    /// Where the search for a victim goes on.
    pub hand: usize,
    /// Counts blocks that came in.
    pub clock: u32,
    pub arena: Arc<Arena>,
    /// Parts of the arena that are left unused, to pay for bookkeeping.
    pub ballast: Vec<Buffer>,
    pub disk: Extents,
    /// Slots of the index that are free, and the first that was never used.
    free_slots: Vec<u32>,
    next_slot: u32,
    /// Changes to the index that are still to be written, in order.
    pub slot_changes: Vec<(u32, Option<Record>)>,
    /// These three count blocks that are still being fetched as well.
    pub ram_resident_bytes: u64,
    pub packed_bytes: u64,
    pub writing_bytes: u64,
    /// An estimate of the arena's free bytes that lie in holes too small to use.
    pub fragmented_bytes: u64,
    /// Blocks with a place on disk that are small enough to be packed.
    pub tiny_on_disk: u64,
    ram_copies: u64,
    pub pinned_bytes: u64,
    pub wasted_bytes: u64,
}

impl Ledger {
    pub fn new(arena: Arc<Arena>, disk_bytes: u64, max_entries: usize) -> Self {
        Self {
            entries: Vec::new(),
            table: HashTable::new(),
            vacant: Vec::new(),
            max_entries,
            queues: Default::default(),
            hand: 0,
            clock: 0,
            arena,
            ballast: Vec::new(),
            disk: Extents::new(disk_bytes, DATA_FILE_BYTES),
            free_slots: Vec::new(),
            next_slot: 1,
            slot_changes: Vec::new(),
            ram_resident_bytes: 0,
            packed_bytes: 0,
            writing_bytes: 0,
            fragmented_bytes: 0,
            tiny_on_disk: 0,
            ram_copies: 0,
            pinned_bytes: 0,
            wasted_bytes: 0,
        }
    }

    /// Takes in the index of an earlier mount, without what overlaps or no longer fits. Returns
    /// the number of slots that the index needs from now on.
    pub fn restore(&mut self, records: Vec<(u32, Record)>, max_slots: u32) -> u32 {
        let entries = &self.entries;
        let rehash = |&number: &u32| hash(&entries[number as usize].key);
        self.table
            .reserve(records.len().min(self.max_entries), rehash);
        let mut used = vec![true];
        let mut moved = Vec::new();
        // Pinned blocks go first, in case there is not room for all.
        let (pinned, others) = (records.iter().filter(|r| r.1.pinned), records.iter());
        for &(slot, record) in pinned.chain(others.filter(|r| !r.1.pinned)) {
            // A block that was fetched while the disk hung gives way to the stored one and its pin.
            let is_in_ram = |&number: &u32| self.entries[number as usize].home != Home::Disk;
            if let Some(number) = self.find(&record.key).filter(is_in_ram) {
                self.unpin_and_evict(number);
            }
            if self.table.len() >= self.max_entries
                || self.find(&record.key).is_some()
                || !self.disk.take(record.offset, record.len.into())
            {
                self.slot_changes
                    .extend((slot < max_slots).then_some((slot, None)));
                continue;
            }
            let number = self.insert(record.key, record.len);
            let entry = &mut self.entries[number as usize];
            (entry.checksum, entry.offset) = (record.checksum, record.offset);
            (entry.home, entry.slot, entry.pinned) = (Home::Disk, slot, record.pinned);
            self.tiny_on_disk += u64::from(record.len <= MAX_PACKED_BYTES);
            self.pinned_bytes += if record.pinned {
                padded(record.len.into())
            } else {
                0
            };
            if slot < max_slots {
                used.resize(used.len().max(slot as usize + 1), false);
                used[slot as usize] = true;
            } else {
                moved.push(number);
            }
        }
        self.next_slot = used.len() as u32;
        self.free_slots = (1..self.next_slot)
            .rev()
            .filter(|&n| !used[n as usize])
            .collect();
        for number in moved {
            self.give_slot(number);
        }
        self.next_slot
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn slots(&self) -> u32 {
        self.next_slot
    }

    pub fn overhead_bytes(&self) -> u64 {
        self.entries.len() as u64 * ENTRY_BYTES
            + self.ram_copies * RAM_COPY_BYTES
            + self.packed_bytes
    }

    pub fn find(&self, key: &BlockKey) -> Option<u32> {
        let is_it = |&number: &u32| self.entries[number as usize].key == *key;
        self.table.find(hash(key), is_it).copied()
    }

    pub fn get(&self, key: &BlockKey) -> Option<&Entry> {
        self.find(key).map(|number| &self.entries[number as usize])
    }

    /// Adds an entry with no home, for a key that has none.
    pub fn insert(&mut self, key: BlockKey, len: u32) -> u32 {
        let number = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as u32 - 1
        });
        let entry = &mut self.entries[number as usize];
        (entry.key, entry.len, entry.home) = (key, len, Home::Lost);
        let entries = &self.entries;
        let rehash = |&number: &u32| hash(&entries[number as usize].key);
        self.table.insert_unique(hash(&key), number, rehash);
        number
    }

    pub fn set_ram(&mut self, number: u32, block: Option<Block>) {
        let entry = &mut self.entries[number as usize];
        self.ram_copies += u64::from(block.is_some());
        self.ram_copies -= u64::from(std::mem::replace(&mut entry.ram, block).is_some());
        self.enqueue(number);
    }

    /// Moves an entry to a home whose room has been set aside, and frees its old one. Whoever is
    /// writing a block frees that room, since the write may still land there.
    pub fn set_home(&mut self, number: u32, home: Home) {
        let entry = &mut self.entries[number as usize];
        match std::mem::replace(&mut entry.home, home) {
            Home::Ram => self.ram_resident_bytes -= padded(entry.len.into()),
            Home::Packed => self.packed_bytes -= packed_size(entry.len),
            Home::Disk => {
                self.tiny_on_disk -= u64::from(entry.len <= MAX_PACKED_BYTES);
                self.disk.free(entry.offset, entry.len.into());
                self.free_slots.push(entry.slot);
                self.slot_changes.push((entry.slot, None));
            }
            _ => {}
        }
        if home == Home::Disk {
            self.give_slot(number);
        }
        self.enqueue(number);
    }

    pub fn set_pinned(&mut self, number: u32, pinned: bool) {
        let entry = &mut self.entries[number as usize];
        if std::mem::replace(&mut entry.pinned, pinned) != pinned {
            let bytes = padded(entry.len.into());
            match pinned {
                true => self.pinned_bytes += bytes,
                false => self.pinned_bytes -= bytes,
            }
            let change = entry.record().map(|record| (entry.slot, Some(record)));
            self.slot_changes.extend(change);
        }
    }

    /// Drops the block, and the entry too unless it has a pin to keep.
    pub fn evict(&mut self, number: u32) {
        self.set_home(number, Home::Lost);
        self.set_ram(number, None);
        let entry = &mut self.entries[number as usize];
        if std::mem::take(entry.unread.get_mut()) {
            self.wasted_bytes += u64::from(entry.len);
        }
        if !entry.pinned {
            entry.home = Home::Vacant;
            *entry.file.get_mut() = FileId::NONE.0;
            if let Ok(found) = self.table.find_entry(hash(&entry.key), |&n| n == number) {
                found.remove();
            }
            self.vacant.push(number);
        }
    }

    pub fn unpin_and_evict(&mut self, number: u32) {
        self.set_pinned(number, false);
        self.evict(number);
    }

    pub fn enqueue(&mut self, number: u32) {
        let entry = &mut self.entries[number as usize];
        if let Some(queue) = entry.queue()
            && entry.queued & 1 << queue as u8 == 0
        {
            entry.queued |= 1 << queue as u8;
            self.queues[queue as usize].push_back(number);
        }
    }

    fn give_slot(&mut self, number: u32) {
        let entry = &mut self.entries[number as usize];
        entry.slot = self.free_slots.pop().unwrap_or_else(|| {
            self.next_slot += 1;
            self.next_slot - 1
        });
        self.slot_changes.push((entry.slot, entry.record()));
    }
}

/// The key is mostly a hash already.
fn hash(key: &BlockKey) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = key.file.0;
    let index = u64::from(key.index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    u64::from_le_bytes([a, b, c, d, e, f, g, h]) ^ index
}
