//! Takes over what an earlier mount left on the cache disk, and fits it into this mount's sizes.
//!
//! Pinned blocks are the last to be dropped. The disk tier is bypassed until all this has ended,
//! so a disk that hangs here does not keep the mount from serving.

use super::{
    Cache,
    disk::{Disk, DiskFile, Stream},
    index::{self, Record, SLOT_BYTES},
    monitor::while_progressing,
    ram_to_index,
    tier::{self, DATA_FILE_BYTES},
};
use crate::extents::{UNIT, padded};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use std::{
    io::{BufReader, Read},
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// The smallest sizes with which a mount keeps all that a cache holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub disk_bytes: u64,
    /// It may be 0 where the RAM at hand is enough.
    pub ram_bytes: u64,
}

impl Footprint {
    /// The index is read only if its length allows that `ram_at_hand` may be too little.
    pub fn of(disk: &dyn Disk, ram_at_hand: u64) -> Self {
        let (mut data_end, mut metadata_bytes, mut blocks) = (0, 0, 0);
        for (file, len) in disk.files().unwrap_or_default() {
            match file {
                DiskFile::Data(_) if len == 0 => {}
                DiskFile::Data(number) => {
                    data_end = data_end.max(u64::from(number) * DATA_FILE_BYTES + padded(len));
                }
                DiskFile::Names | DiskFile::Mixed => metadata_bytes += len,
                DiskFile::Index => {
                    metadata_bytes += len;
                    if ram_to_index(len / SLOT_BYTES as u64) > ram_at_hand {
                        let used = slots(disk, len).skip(1).filter(|it| *it != [0; SLOT_BYTES]);
                        blocks = used.count() as u64;
                    }
                }
            }
        }
        if data_end + metadata_bytes <= SLOT_BYTES as u64 {
            return Self::default();
        }
        Self {
            disk_bytes: tier::size_to_hold(data_end, metadata_bytes),
            ram_bytes: ram_to_index(blocks),
        }
    }
}

/// The slots of an index of `limit` bytes, as far as they can be read.
fn slots(disk: &dyn Disk, limit: u64) -> impl Iterator<Item = index::Slot> {
    let stream = Stream {
        disk,
        file: DiskFile::Index,
        offset: 0,
        limit,
    };
    let mut stream = BufReader::with_capacity(1 << 20, stream);
    std::iter::from_fn(move || {
        let mut slot = [0; SLOT_BYTES];
        stream.read_exact(&mut slot).ok().map(|()| slot)
    })
}

/// The bytes that blocks take on disk.
#[derive(Clone, Copy)]
struct Held {
    bytes: u64,
    pinned_bytes: u64,
}

impl Held {
    fn by(records: impl Iterator<Item = Record>) -> Self {
        let (mut bytes, mut pinned_bytes) = (0, 0);
        for record in records {
            bytes += padded(record.len.into());
            pinned_bytes += padded(record.len.into()) * u64::from(record.pinned);
        }
        Self {
            bytes,
            pinned_bytes,
        }
    }
}

impl Cache {
    /// Returns once the disk tier is ready, or its disk has stopped answering.
    pub(super) fn restore(self: &Arc<Self>) -> Result<()> {
        // With no disk tier, whatever an earlier mount stored is left for a later one.
        if self.tier.limit_bytes == 0 {
            return Ok(());
        } else if self.disk_threads() == 0 {
            return self.load_index();
        }
        let (cache, disk) = (self.clone(), &self.tier.disk);
        let mut has_progressed = disk.progress_check();
        let loaded = while_progressing(
            move || cache.load_index(),
            || has_progressed() || disk.is_idle(),
        )?;
        loaded.unwrap_or_else(|| {
            tracing::warn!("the cache disk does not answer, so it is bypassed until it does");
            Ok(())
        })
    }

    /// What this mount's sizes made it drop of the cache that it found, as a line for the user.
    pub fn dropped_at_start(&self) -> Option<&str> {
        self.dropped_at_start.get().map(String::as_str)
    }

    fn load_index(&self) -> Result<()> {
        let (mut records, data_bytes) = (self.stored_blocks()?, self.tier.data_bytes());
        let found = Held::by(records.iter().map(|&(_, record)| record));
        let lacks_disk = records.iter().any(|(_, it)| end_of(it) > data_bytes);
        let lacks_ram = records.len() as u64 > self.max_blocks();
        self.move_pins_down(&mut records);
        self.tier.cut_to_size();

        let max_slots = u32::try_from(data_bytes / UNIT + 1).unwrap_or(u32::MAX);
        let mut ledger = self.ledger.write();
        let slots = ledger.restore(records, max_slots);
        let kept = Held::by(ledger.entries.iter().filter_map(|entry| entry.record()));
        drop(ledger);
        self.tier.write_slots(0, &[index::header()]);
        self.names_bytes
            .store(self.tier.len_of(DiskFile::Names), Relaxed);
        self.write_index();
        let _ = (self.tier.disk).truncate(DiskFile::Index, u64::from(slots) * SLOT_BYTES as u64);
        self.tier.set_ready();

        let cause = match (lacks_disk, lacks_ram) {
            (true, true) => "--cache-size and --ram-size are too small for the cache",
            (true, false) => "--cache-size is too small for the cache",
            (false, true) => "--ram-size is too small to index the cache",
            (false, false) => return Ok(()),
        };
        if kept.bytes < found.bytes {
            let pinned = match found.pinned_bytes - kept.pinned_bytes {
                0 => "none".into(),
                bytes => ByteSize(bytes).to_string(),
            };
            let line = format!(
                "{cause}: dropped {} of its {}, of which {pinned} was pinned",
                ByteSize(found.bytes - kept.bytes),
                ByteSize(found.bytes),
            );
            tracing::warn!("{line}");
            let _ = self.dropped_at_start.set(line);
        }
        Ok(())
    }

    /// The blocks that the data files hold, with their slots, in order of offset.
    fn stored_blocks(&self) -> Result<Vec<(u32, Record)>> {
        let files = self.tier.disk.files().unwrap_or_default();
        let lens: foldhash::HashMap<_, _> = files.into_iter().collect();
        let len_of = |file| lens.get(&file).copied().unwrap_or(0);
        let mut slots = slots(&self.tier.disk, len_of(DiskFile::Index));
        if let Some(version) = slots.next().and_then(|header| index::version(&header)) {
            ensure!(
                version == index::VERSION,
                "the cache has format {version}, and this aicache reads {}: \
                 upgrade aicache, or give another --cache-dir",
                index::VERSION
            );
        }
        let is_there = |record: &Record| {
            let (file, offset) = tier::place(record.offset);
            offset + u64::from(record.len) <= len_of(file)
        };
        let records = slots.map(|slot| Record::decode(&slot).filter(is_there));
        let mut records: Vec<_> = (1..)
            .zip(records)
            .filter_map(|(slot, record)| Some((slot, record?)))
            .collect();
        records.sort_unstable_by_key(|(_, record)| record.offset);
        Ok(records)
    }

    /// Brings the pinned blocks that lie beyond the tier's end within it. They may land on unpinned
    /// blocks, which the ledger then drops, as it does whatever is still beyond the end.
    fn move_pins_down(&self, records: &mut [(u32, Record)]) {
        let mut pins: Vec<_> = records.iter_mut().filter(|it| it.1.pinned).collect();
        let layout: Vec<_> = pins.iter().map(|(_, record)| *record).collect();
        for (number, to) in moves(&layout, self.tier.data_bytes()) {
            let (slot, record) = &mut *pins[number];
            if self.copy_block(record, to).is_some() {
                record.offset = to;
                self.tier.write_slots(*slot, &[record.encode()]);
            }
        }
    }

    fn copy_block(&self, record: &Record, to: u64) -> Option<()> {
        let (mut buffer, (file, offset)) = (self.scratch(record.len)?, tier::place(record.offset));
        self.tier.disk.read(file, offset, buffer.pages_mut()).ok()?;
        self.tier.write(to, &buffer).then_some(())
    }
}

fn end_of(record: &Record) -> u64 {
    record.offset.saturating_add(padded(record.len.into()))
}

/// Which of `pins`, in order of offset, must move for them to fit in `data_bytes`, and where to.
/// The moves are to be made in order: none goes up, so none lands on a pin that has yet to move.
fn moves(pins: &[Record], data_bytes: u64) -> Vec<(usize, u64)> {
    // Packing the last pins against the end moves, and displaces, as little as possible.
    let (mut packed, mut start) = (Vec::new(), data_bytes);
    for (number, pin) in pins.iter().enumerate().rev() {
        let len = padded(pin.len.into());
        if end_of(pin) <= start {
            break;
        } else if (1..len).contains(&(start % DATA_FILE_BYTES)) {
            start -= start % DATA_FILE_BYTES;
        }
        let Some(to) = start.checked_sub(len) else {
            return pack_from_start(pins, data_bytes);
        };
        packed.push((number, to));
        start = to;
    }
    packed.reverse();
    packed
}

/// As [`moves`], where the last pins must be given up.
fn pack_from_start(pins: &[Record], data_bytes: u64) -> Vec<(usize, u64)> {
    let (mut packed, mut end) = (Vec::new(), 0);
    for (number, pin) in pins.iter().enumerate() {
        let len = padded(pin.len.into());
        if end % DATA_FILE_BYTES + len > DATA_FILE_BYTES {
            end = end.next_multiple_of(DATA_FILE_BYTES);
        }
        if end + len > data_bytes {
            break;
        }
        packed.extend((end < pin.offset).then_some((number, end)));
        end += len;
    }
    packed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cache::{BLOCK_BYTES, BlockKey},
        extents::Extents,
    };

    #[test]
    fn no_move_harms_another_pin_and_pins_are_lost_only_when_they_fill_the_tier() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..300 {
            // Half the layouts straddle the end of a data file.
            let base = (round % 2) * (DATA_FILE_BYTES - 200 * UNIT);
            let mut space = Extents::new(2 * DATA_FILE_BYTES, DATA_FILE_BYTES);
            let mut pins = Vec::new();
            for _ in 0..40 {
                let (offset, len) = (
                    base + rng.u64(..400) * UNIT,
                    rng.u32(1..=BLOCK_BYTES as u32),
                );
                let (key, checksum, pinned) = (BlockKey::default(), [0; 16], true);
                let pin = Record {
                    key,
                    checksum,
                    offset,
                    len,
                    pinned,
                };
                pins.extend(space.take(offset, len.into()).then_some(pin));
            }
            pins.sort_by_key(|pin| pin.offset);
            let data_bytes = base + rng.u64(..450) * UNIT;
            for (number, to) in moves(&pins, data_bytes) {
                let pin = &mut pins[number];
                space.free(pin.offset, pin.len.into());
                assert!(space.take(to, pin.len.into()));
                pin.offset = to;
            }
            let kept = Held::by(pins.iter().copied().filter(|pin| end_of(pin) <= data_bytes));
            let all = Held::by(pins.into_iter());
            assert!(kept.bytes == all.bytes || kept.bytes + BLOCK_BYTES > data_bytes);
        }
    }
}
