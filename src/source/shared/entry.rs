//! How a file is laid out in the shared cache.
//!
//! A file is cut into segments, and each is one object. An object is its blocks in order, each
//! followed by a BLAKE3 hash that is keyed by the source, the path and the version, and covers the
//! block's place in the file. So any run of blocks can be fetched and checked alone, and bytes that
//! are damaged, misplaced or another file's all fail the check.

use crate::source::Attrs;
use std::ops::Range;

pub const SEGMENT_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: u64 = 128 << 10;
const HASH_BYTES: u64 = blake3::OUT_LEN as u64;

/// One version of one file of one source.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct File {
    key: [u8; 32],
    size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Segment {
    file: File,
    start: u64,
}

impl File {
    pub fn new(source: &str, path: &[u8], attrs: &Attrs) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("aicache shared cache, format 1");
        for field in [
            source.as_bytes(),
            path,
            &attrs.version.0,
            &attrs.size.to_le_bytes(),
        ] {
            hasher
                .update(&(field.len() as u64).to_le_bytes())
                .update(field);
        }
        Self {
            key: hasher.finalize().into(),
            size: attrs.size,
        }
    }

    pub fn segment_at(self, offset: u64) -> Segment {
        Segment {
            file: self,
            start: offset - offset % SEGMENT_BYTES,
        }
    }

    /// The part of `range` that lies in each segment.
    pub fn parts(self, range: Range<u64>) -> impl Iterator<Item = (Segment, Range<u64>)> {
        let starts =
            (self.segment_at(range.start).start..range.end).step_by(SEGMENT_BYTES as usize);
        starts.map(move |start| {
            let part = range.start.max(start)..range.end.min(start + SEGMENT_BYTES);
            (self.segment_at(start), part)
        })
    }
}

impl Segment {
    /// Where it lies in its file.
    pub fn range(&self) -> Range<u64> {
        self.start..self.file.size.min(self.start + SEGMENT_BYTES)
    }

    /// Its object's name, which shows nothing of the file's.
    pub fn name(&self) -> String {
        let hex = blake3::hash(&self.file.key).to_hex();
        format!(
            "v1/{}/{}-{}",
            &hex[..2],
            &hex[2..40],
            self.start / SEGMENT_BYTES
        )
    }

    /// The whole blocks that hold `part`.
    pub fn blocks(&self, part: &Range<u64>) -> Range<u64> {
        part.start - part.start % BLOCK_BYTES
            ..part.end.next_multiple_of(BLOCK_BYTES).min(self.file.size)
    }

    /// Where those blocks and their hashes lie in the object.
    pub fn stored(&self, part: &Range<u64>) -> Range<u64> {
        let place = |offset: u64| {
            offset - self.start + (offset - self.start).div_ceil(BLOCK_BYTES) * HASH_BYTES
        };
        let blocks = self.blocks(part);
        place(blocks.start)..place(blocks.end)
    }

    /// The object for these bytes, which are the whole segment's.
    pub fn seal(&self, bytes: &[u8]) -> Vec<u8> {
        let mut object = Vec::with_capacity(self.stored(&self.range()).end as usize);
        for (block, offset) in bytes.chunks(BLOCK_BYTES as usize).zip(offsets(self.start)) {
            object.extend_from_slice(block);
            object.extend_from_slice(self.hash(offset, block).as_bytes());
        }
        object
    }

    /// The bytes of `part`, if `stored` is exactly what was sealed at `self.stored(part)`.
    pub fn open(&self, part: &Range<u64>, mut stored: Vec<u8>) -> Option<Vec<u8>> {
        let (place, blocks) = (self.stored(part), self.blocks(part));
        let mut records = stored
            .chunks((BLOCK_BYTES + HASH_BYTES) as usize)
            .zip(offsets(blocks.start));
        let intact = stored.len() as u64 == place.end - place.start
            && records.all(|(record, offset)| {
                record
                    .split_last_chunk()
                    .is_some_and(|(block, hash)| self.hash(offset, block) == *hash)
            });
        if !intact {
            return None;
        }
        let (block, record) = (BLOCK_BYTES as usize, (BLOCK_BYTES + HASH_BYTES) as usize);
        for index in 1..stored.len().div_ceil(record) {
            let end = stored.len().min(index * record + block);
            stored.copy_within(index * record..end, index * block);
        }
        stored.truncate((part.end - blocks.start) as usize);
        stored.drain(..(part.start - blocks.start) as usize);
        Some(stored)
    }

    fn hash(&self, offset: u64, block: &[u8]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.file.key);
        hasher
            .update(block)
            .update(&offset.to_le_bytes())
            .finalize()
    }
}

fn offsets(start: u64) -> impl Iterator<Item = u64> {
    (start..).step_by(BLOCK_BYTES as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Version;

    fn file(source: &str, path: &[u8], version: u8, size: u64) -> File {
        File::new(
            source,
            path,
            &Attrs {
                size,
                version: Version(vec![version]),
                ..Attrs::default()
            },
        )
    }

    #[test]
    fn any_part_opens_to_its_bytes_and_no_damaged_one_opens() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 3 << 20];
        rng.fill(&mut bytes);
        let slice =
            |all: &[u8], range: &Range<u64>| all[range.start as usize..range.end as usize].to_vec();
        for size in [1, BLOCK_BYTES, BLOCK_BYTES + 1, SEGMENT_BYTES, 2_828_486].repeat(10) {
            let start = rng.u64(..size);
            for (segment, part) in file("s", b"p", 1, size).parts(start..rng.u64(start + 1..=size))
            {
                let object = segment.seal(&slice(&bytes, &segment.range()));
                let mut stored = slice(&object, &segment.stored(&part));
                assert!(segment.open(&part, stored.clone()) == Some(slice(&bytes, &part)));
                assert!(segment.open(&part, stored[1..].into()).is_none());
                let at = rng.usize(..stored.len());
                stored[at] ^= 1;
                assert!(segment.open(&part, stored).is_none());
            }
        }
    }

    #[test]
    fn an_entry_belongs_to_one_place_in_one_version_of_one_path_of_one_source() {
        let segment = file("s", b"p", 1, SEGMENT_BYTES + 3).segment_at(SEGMENT_BYTES);
        for other in [
            file("t", b"p", 1, SEGMENT_BYTES + 3).segment_at(SEGMENT_BYTES),
            file("s", b"q", 1, SEGMENT_BYTES + 3).segment_at(SEGMENT_BYTES),
            file("s", b"p", 2, SEGMENT_BYTES + 3).segment_at(SEGMENT_BYTES),
            file("s", b"p", 1, 3).segment_at(0),
        ] {
            assert_ne!(other.name(), segment.name());
            assert!(other.open(&other.range(), segment.seal(b"abc")).is_none());
        }
    }

    #[test]
    fn the_format_is_what_other_nodes_wrote() {
        let segment = file("s", b"p", 1, 3).segment_at(0);
        assert_eq!(
            segment.name(),
            "v1/a9/06987261bc5b0d6ef94331258f6a05d2129808-0"
        );
        assert_eq!(
            blake3::hash(&segment.seal(b"abc")).to_hex()[..16],
            *"4cb71e6f96833d9a"
        );
    }
}
