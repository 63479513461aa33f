//! Makes room for a block: a home where the policy grants one, and a buffer to receive it.
//!
//! The work for one block is bounded, however large the cache is.

use super::{
    key::BLOCK_BYTES,
    ledger::{ENTRY_BYTES, Home, Ledger, MAX_PACKED_BYTES, Queue, packed_size},
    policy::{self, Candidate, Claim, Newcomer, NextUse, Oracle},
};
use crate::{
    extents::{UNIT, padded},
    sys::memory::Buffer,
};
use std::sync::atomic::Ordering::Relaxed;

/// Entries looked at for one victim.
const SCAN: usize = 64;
/// A swap keeps up with the readers, so few blocks are left that it may take.
const SWAP_ROUNDS: usize = 6;
/// Victims for one block: enough for a whole block to replace the smallest ones.
const MAX_VICTIMS: usize = 48;
/// Copies looked at for one that is not about to be read.
const QUEUE_SCAN: usize = 4096;
/// Tiny blocks go to disk, where they survive a crash, until their pages take this share of it or
/// this many bytes. Later ones are packed.
const TINY_ON_DISK: (u64, u64) = (1024, 256 << 10);
/// Packed blocks that a search for a victim may pass over, for each other entry that it looks at.
const SKIPPED_PACKED: usize = 7;
/// Each buffer that is found lowers the estimate of fragmentation by this fraction of its size.
const FRAGMENTATION_DECAY: u64 = 64;

/// A home that has been set aside for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Window,
    Ram,
    Packed,
    Disk(u64),
}

impl Ledger {
    pub fn find_room(
        &mut self,
        len: u32,
        claim: Claim,
        oracle: &dyn Oracle,
        use_disk: bool,
    ) -> Room {
        let bytes = padded(len.into());
        let use_ram = !claim.needs_disk();
        for _ in 0..MAX_VICTIMS {
            let has_entry = self.index_bytes() < self.max_index_bytes();
            if has_entry {
                let may_pack = use_ram && self.may_pack(len);
                let (share, least) = TINY_ON_DISK;
                let spares_disk = self.tiny_on_disk * UNIT >= (self.disk.size() / share).max(least);
                if use_disk
                    && !(may_pack && spares_disk)
                    && let Some(offset) = self.disk.allocate(bytes)
                {
                    self.writing_bytes += bytes;
                    self.tiny_on_disk += u64::from(len <= MAX_PACKED_BYTES);
                    return Room::Disk(offset);
                }
                if may_pack {
                    self.packed_bytes += packed_size(len);
                    return Room::Packed;
                }
                let taken = self.ram_resident_bytes + self.fragmented_bytes;
                if use_ram && taken + bytes <= self.ram_resident_limit(oracle) {
                    self.ram_resident_bytes += bytes;
                    return Room::Ram;
                }
            }
            let newcomer = Newcomer {
                claim,
                len: has_entry.then_some(len),
            };
            match self.victim(newcomer, oracle, use_disk, use_ram) {
                Some(victim) => self.unpin_and_evict(victim),
                None => break,
            }
        }
        Room::Window
    }

    /// Packed blocks share the index's allowance of RAM, and may take half of it.
    fn may_pack(&self, len: u32) -> bool {
        len <= MAX_PACKED_BYTES && self.packed_bytes < self.max_index_bytes() / 2
    }

    fn index_bytes(&self) -> u64 {
        self.len() as u64 * ENTRY_BYTES + self.packed_bytes
    }

    fn max_index_bytes(&self) -> u64 {
        self.max_entries as u64 * ENTRY_BYTES
    }

    /// Frees a home that no entry has taken.
    pub fn free_room(&mut self, room: Room, len: u32) {
        let bytes = padded(len.into());
        match room {
            Room::Window => {}
            Room::Ram => self.ram_resident_bytes -= bytes,
            Room::Packed => self.packed_bytes -= packed_size(len),
            Room::Disk(offset) => {
                self.writing_bytes -= bytes;
                self.tiny_on_disk -= u64::from(len <= MAX_PACKED_BYTES);
                self.disk.free(offset, bytes);
            }
        }
    }

    /// None if all of RAM is resident by right, about to be read, or not yet written.
    ///
    /// Blocks of many sizes fragment the arena, and then residents are dropped to make a hole. What
    /// that frees is kept from new residents, or they would fill it and be dropped in their turn.
    /// A guess is not worth a resident, so it only notes the fragmentation.
    pub fn find_buffer(&mut self, len: u32, claim: Claim, oracle: &dyn Oracle) -> Option<Buffer> {
        self.find_buffer_among(len, claim, oracle.window_bytes() / 4, oracle)
    }

    /// As `find_buffer`, for a caller that can do without. Parts of blocks leave many small holes,
    /// and a resident that is dropped to close them has to be fetched again.
    pub fn find_spare_buffer(&mut self, len: u32, oracle: &dyn Oracle) -> Option<Buffer> {
        self.find_buffer_among(len, Claim::Ahead, oracle.window_bytes() * 3 / 4, oracle)
    }

    /// Drops residents only once more than `hole_bytes` are free in pieces that are too small.
    fn find_buffer_among(
        &mut self,
        len: u32,
        claim: Claim,
        hole_bytes: u64,
        oracle: &dyn Oracle,
    ) -> Option<Buffer> {
        let is_guess = matches!(claim, Claim::Guess | Claim::Swap);
        loop {
            if let Some(buffer) = self.arena.allocate(len) {
                let decay = u64::from(len) / FRAGMENTATION_DECAY;
                self.fragmented_bytes = self.fragmented_bytes.saturating_sub(decay);
                return Some(buffer);
            }
            if self.drop_copy(Queue::Spare, oracle) {
                continue;
            }
            let free_bytes = self.arena.free_bytes();
            let scattered = free_bytes > hole_bytes + BLOCK_BYTES;
            let too_many = self.ram_resident_bytes > self.ram_resident_limit(oracle);
            if scattered {
                self.fragmented_bytes = free_bytes;
            }
            if is_guess || !((scattered || too_many) && self.drop_copy(Queue::Residents, oracle)) {
                return None;
            }
        }
    }

    /// Leaves about `bytes` of the arena unused, moving a little towards that at each call.
    pub fn adjust_ballast(&mut self, bytes: u64, oracle: &dyn Oracle) {
        let wanted = (bytes.min(self.arena.size() / 2) / BLOCK_BYTES) as usize;
        self.ballast.truncate(wanted + 8);
        for _ in (self.ballast.len()..wanted).take(8) {
            let Some(mut buffer) = self.find_buffer(BLOCK_BYTES as u32, Claim::Demand, oracle)
            else {
                return;
            };
            buffer.release_pages();
            self.ballast.push(buffer);
        }
    }

    /// The arena without its ballast.
    pub fn ram_bytes(&self) -> u64 {
        self.arena.size() - self.ballast.len() as u64 * BLOCK_BYTES
    }

    fn ram_resident_limit(&self, oracle: &dyn Oracle) -> u64 {
        self.ram_bytes().saturating_sub(oracle.window_bytes())
    }

    fn victim(
        &mut self,
        newcomer: Newcomer,
        oracle: &dyn Oracle,
        on_disk: bool,
        in_ram: bool,
    ) -> Option<u32> {
        let (entries, clock, hand) = (&self.entries, self.clock, &mut self.hand);
        // A warm-up was promised its room, however little else is left.
        let rounds = match newcomer.claim {
            Claim::Warm => usize::MAX,
            Claim::Swap => SWAP_ROUNDS,
            _ => 1,
        };
        let rounds = rounds.min(entries.len().div_ceil(SCAN));
        // A swap must find one of few victims, and gains nothing for a whole page from packed ones.
        let needs_page = newcomer.len.is_some_and(|len| len > MAX_PACKED_BYTES);
        let skips_packed = needs_page && newcomer.claim == Claim::Swap;
        let mut candidates = std::iter::repeat_with(|| {
            for _ in 0..=SKIPPED_PACKED {
                *hand = (*hand + 1) % entries.len();
                if !(skips_packed && entries[*hand].home == Home::Packed) {
                    break;
                }
            }
            let entry = &entries[*hand];
            let frees_room = match entry.home {
                Home::Disk => on_disk,
                Home::Ram => in_ram,
                Home::Packed => in_ram || newcomer.len.is_none(),
                _ => false,
            };
            let unread = entry.unread.load(Relaxed);
            frees_room.then(|| Candidate {
                entry: *hand as u32,
                next_use: oracle.next_use(entry.file(), entry.key.index).given(unread),
                len: entry.len,
                pinned: entry.pinned,
                unread,
                idle: clock.wrapping_sub(entry.last_use.load(Relaxed)),
            })
        });
        let scan = SCAN.min(entries.len());
        (0..rounds).find_map(|_| policy::victim(newcomer, candidates.by_ref().take(scan).flatten()))
    }

    /// Drops the oldest RAM copy in `queue` that no reader is about to reach.
    fn drop_copy(&mut self, queue: Queue, oracle: &dyn Oracle) -> bool {
        for _ in 0..self.queues[queue as usize].len().min(QUEUE_SCAN) {
            let Some(number) = self.queues[queue as usize].pop_front() else {
                break;
            };
            let entry = &mut self.entries[number as usize];
            entry.queued &= !(1 << queue as u8);
            if entry.queue() != Some(queue) {
                continue;
            }
            match entry.home {
                _ if oracle.next_use(entry.file(), entry.key.index) == NextUse::Soon => {
                    self.enqueue(number);
                    continue;
                }
                Home::Disk => self.set_ram(number, None),
                _ => self.evict(number),
            }
            return true;
        }
        false
    }
}
