//! The bytes of the disk tier's index: a header, then one fixed slot for each stored block.
//!
//! Every slot checks itself and every block is checked against its slot, so no order of writes
//! matters and nothing needs a sync: a lost or torn write loses only that block.

use super::key::{BLOCK_BYTES, BlockKey, Checksum, FileKey, prefix};

pub const SLOT_BYTES: usize = 48;
pub const VERSION: u16 = 1;
const MAGIC: &[u8; 14] = b"aicache index\n";
const CHECKED_BYTES: usize = 44;
const PINNED: u32 = 1 << 31;

pub type Slot = [u8; SLOT_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: BlockKey,
    pub checksum: Checksum,
    pub offset: u64,
    pub len: u32,
    pub pinned: bool,
}

fn sealed(fields: &[&[u8]]) -> Slot {
    let mut slot = [0; SLOT_BYTES];
    let bytes = fields.iter().copied().flatten();
    slot.iter_mut()
        .zip(bytes)
        .for_each(|(to, from)| *to = *from);
    let check: [u8; 4] = prefix(blake3::hash(&slot[..CHECKED_BYTES]));
    slot[CHECKED_BYTES..].copy_from_slice(&check);
    slot
}

fn is_sealed(slot: &Slot) -> bool {
    blake3::hash(&slot[..CHECKED_BYTES]).as_bytes()[..4] == slot[CHECKED_BYTES..]
}

fn field<const N: usize>(slot: &Slot, at: usize) -> [u8; N] {
    std::array::from_fn(|index| slot[at + index])
}

pub fn header() -> Slot {
    sealed(&[MAGIC, &VERSION.to_le_bytes()])
}

/// None if the header is damaged.
pub fn version(header: &Slot) -> Option<u16> {
    let version = u16::from_le_bytes(field(header, MAGIC.len()));
    (header.starts_with(MAGIC) && is_sealed(header)).then_some(version)
}

impl Record {
    pub fn encode(&self) -> Slot {
        sealed(&[
            &self.key.file.0,
            &self.key.index.to_le_bytes(),
            &self.checksum,
            &self.offset.to_le_bytes(),
            &(self.len | if self.pinned { PINNED } else { 0 }).to_le_bytes(),
        ])
    }

    /// None for an empty or damaged slot.
    pub fn decode(slot: &Slot) -> Option<Self> {
        let len_and_pin = u32::from_le_bytes(field(slot, 40));
        let len = len_and_pin & !PINNED;
        ((1..=BLOCK_BYTES).contains(&len.into()) && is_sealed(slot)).then(|| Self {
            key: FileKey(field(slot, 0)).block(u32::from_le_bytes(field(slot, 12))),
            checksum: field(slot, 16),
            offset: u64::from_le_bytes(field(slot, 32)),
            len,
            pinned: len_and_pin & PINNED != 0,
        })
    }
}
