//! Makes room for a block: a home where the policy grants one, and a buffer to receive it.
//!
//! The work for one block is bounded, however large the cache is.

use super::{
    key::BLOCK_BYTES,
    ledger::{Home, Ledger, Queue},
    policy::{self, Candidate, Claim, NextUse, Oracle},
};
use crate::{extents::padded, sys::memory::Buffer};
use std::sync::atomic::Ordering::Relaxed;

/// Entries looked at for one victim.
const SCAN: usize = 64;
/// A swap keeps up with the readers, so few blocks are left that it may take.
const SWAP_ROUNDS: usize = 6;
/// Victims for one block: enough for a whole block to replace the smallest ones.
const MAX_VICTIMS: usize = 48;
/// Copies looked at for one that is not about to be read.
const QUEUE_SCAN: usize = 4096;

/// A home that has been set aside for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Window,
    Ram,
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
            if self.len() < self.max_entries {
                if use_disk && let Some(offset) = self.disk.allocate(bytes) {
                    self.writing_bytes += bytes;
                    return Room::Disk(offset);
                }
                if use_ram && self.ram_resident_bytes + bytes <= self.ram_resident_limit(oracle) {
                    self.ram_resident_bytes += bytes;
                    return Room::Ram;
                }
            }
            match self.victim(claim, oracle, use_disk, use_ram) {
                Some(victim) => self.unpin_and_evict(victim),
                None => break,
            }
        }
        Room::Window
    }

    /// Frees a home that no entry has taken.
    pub fn free_room(&mut self, room: Room, len: u32) {
        let bytes = padded(len.into());
        match room {
            Room::Window => {}
            Room::Ram => self.ram_resident_bytes -= bytes,
            Room::Disk(offset) => {
                self.writing_bytes -= bytes;
                self.disk.free(offset, bytes);
            }
        }
    }

    /// None if all of RAM is resident by right, about to be read, or not yet written.
    pub fn find_buffer(&mut self, len: u32, oracle: &dyn Oracle) -> Option<Buffer> {
        self.find_buffer_among(len, oracle.window_bytes() / 4, oracle)
    }

    /// As `find_buffer`, for a caller that can do without. Parts of blocks leave many small holes,
    /// and a resident that is dropped to close them has to be fetched again.
    pub fn find_spare_buffer(&mut self, len: u32, oracle: &dyn Oracle) -> Option<Buffer> {
        self.find_buffer_among(len, oracle.window_bytes() * 3 / 4, oracle)
    }

    /// Drops residents only once more than `hole_bytes` are free in pieces that are too small.
    fn find_buffer_among(
        &mut self,
        len: u32,
        hole_bytes: u64,
        oracle: &dyn Oracle,
    ) -> Option<Buffer> {
        loop {
            if let Some(buffer) = self.arena.allocate(len) {
                return Some(buffer);
            }
            if self.drop_copy(Queue::Spare, oracle) {
                continue;
            }
            let scattered = self.arena.free_bytes() > hole_bytes + BLOCK_BYTES;
            let too_many = self.ram_resident_bytes > self.ram_resident_limit(oracle);
            if !((scattered || too_many) && self.drop_copy(Queue::Residents, oracle)) {
                return None;
            }
        }
    }

    /// Leaves about `bytes` of the arena unused, moving a little towards that at each call.
    pub fn adjust_ballast(&mut self, bytes: u64, oracle: &dyn Oracle) {
        let wanted = (bytes.min(self.arena.size() / 2) / BLOCK_BYTES) as usize;
        self.ballast.truncate(wanted + 8);
        for _ in (self.ballast.len()..wanted).take(8) {
            let Some(mut buffer) = self.find_buffer(BLOCK_BYTES as u32, oracle) else {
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
        claim: Claim,
        oracle: &dyn Oracle,
        on_disk: bool,
        in_ram: bool,
    ) -> Option<u32> {
        let (entries, clock, hand) = (&self.entries, self.clock, &mut self.hand);
        // A warm-up was promised its room, however little else is left.
        let rounds = match claim {
            Claim::Warm => usize::MAX,
            Claim::Swap => SWAP_ROUNDS,
            _ => 1,
        };
        let rounds = rounds.min(entries.len().div_ceil(SCAN));
        let mut candidates = std::iter::repeat_with(|| {
            *hand = (*hand + 1) % entries.len();
            let entry = &entries[*hand];
            let frees_room = match entry.home {
                Home::Disk => on_disk,
                Home::Ram => in_ram,
                _ => false,
            };
            frees_room.then(|| Candidate {
                entry: *hand as u32,
                next_use: oracle.next_use(entry.file(), entry.key.index),
                pinned: entry.pinned,
                idle: clock.wrapping_sub(entry.last_use.load(Relaxed)),
            })
        });
        let scan = SCAN.min(entries.len());
        (0..rounds).find_map(|_| policy::victim(claim, candidates.by_ref().take(scan).flatten()))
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
