//! How files are cut into blocks, and what a block is called.
//!
//! A key depends on the source, the path and the version alone. So it means the same bytes in every
//! mount, and a changed file can never be served from its old blocks.

use crate::source::Attrs;
use std::ops::Range;

pub const BLOCK_BYTES: u64 = 128 << 10;
/// Byte ranges are planned and fetched in pages, as the kernel reads them.
pub const PAGE_BYTES: u64 = 4 << 10;
pub const BLOCK_PAGES: u32 = (BLOCK_BYTES / PAGE_BYTES) as u32;
/// Block numbers are 32 bits wide, which is enough for 512 TiB.
pub const MAX_FILE_BYTES: u64 = BLOCK_BYTES * u32::MAX as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileKey(pub [u8; 12]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub file: FileKey,
    pub index: u32,
}

pub type Checksum = [u8; 16];

impl FileKey {
    pub fn new(source: &str, path: &[u8], attrs: &Attrs) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in [source.as_bytes(), path, &attrs.version.0] {
            hasher.update(&(part.len() as u32).to_le_bytes());
            hasher.update(part);
        }
        hasher.update(&attrs.size.to_le_bytes());
        Self(prefix(hasher.finalize()))
    }

    pub fn block(self, index: u32) -> BlockKey {
        BlockKey { file: self, index }
    }
}

impl BlockKey {
    /// Covers the key too, so that another block's bytes never pass for this one's.
    pub fn checksum(&self, data: &[u8]) -> Checksum {
        let mut key = [0; 32];
        key[..12].copy_from_slice(&self.file.0);
        key[12..16].copy_from_slice(&self.index.to_le_bytes());
        prefix(blake3::keyed_hash(&key, data))
    }
}

pub(super) fn prefix<const N: usize>(hash: blake3::Hash) -> [u8; N] {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// The blocks that hold any of `bytes`.
pub fn blocks_of(bytes: Range<u64>) -> Range<u32> {
    let index = |block: u64| u32::try_from(block).unwrap_or(u32::MAX);
    index(bytes.start / BLOCK_BYTES)..index(bytes.end.div_ceil(BLOCK_BYTES))
}

/// The pages that hold any of `bytes`, within the first 16 TiB of a file.
pub fn pages_of(bytes: Range<u64>) -> Range<u32> {
    let index = |page: u64| page.min(u64::from(u32::MAX - 1)) as u32;
    index(bytes.start / PAGE_BYTES)..index(bytes.end.div_ceil(PAGE_BYTES))
}

/// Where `blocks` lie in a file of `size` bytes.
pub fn bytes_of(blocks: Range<u32>, size: u64) -> Range<u64> {
    let offset = |index: u32| (u64::from(index) * BLOCK_BYTES).min(size);
    offset(blocks.start)..offset(blocks.end)
}
