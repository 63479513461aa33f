//! What the kernel has been given of each file, and when a row may therefore change its version.
//!
//! The times of a directory source's file cannot tell a `chmod` from a rewrite. So each row keeps
//! a bit for every block that was served, and the sum of those blocks' digests. A row may move to
//! another version if that has the same bytes in all of them, since no reader can then tell.
//! Where only a part of a block was fetched, the same is done for its pages.

use super::nodes::{
    ATTRS, Binding, FOLLOWING, FileId, LEASED, LISTED, Nodes, Notes, PLACE, SERVED,
};
use crate::source::Attrs;
use std::{
    collections::BTreeMap,
    io,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

/// A file's `LISTED` word has the place of its record from this bit on, counted in words.
const RECORD_SHIFT: u32 = 32;

/// The kernel's page, of which a block has 32.
const PAGE_BYTES: usize = 4096;
const BLOCK_PAGES: u64 = 32;
/// The pages of a file with more blocks than this, 1 TiB, cannot be recorded.
pub const MAX_PAGED_BLOCKS: u32 = 8 << 20;

/// The blocks of a file that were served, in order, and the wrapping sum of their digests.
#[derive(Default)]
pub struct Served {
    pub blocks: Vec<u32>,
    /// For each block that was served in part, a bit for each of those pages. They count in the sum.
    pub pages: BTreeMap<u32, u32>,
    pub sum: u64,
}

impl Served {
    /// The sum of the digests of the pages that were served of `block`, if it holds `bytes`.
    pub fn sum_of_pages(&self, block: u32, bytes: &[u8]) -> u64 {
        let mask = self.pages.get(&block).copied().unwrap_or(0);
        let pages = (0..)
            .zip(bytes.chunks(PAGE_BYTES))
            .filter(|(page, _)| mask >> page & 1 != 0);
        let digests =
            pages.map(|(page, bytes)| page_digest(u64::from(block) * BLOCK_PAGES + page, bytes));
        digests.fold(0, u64::wrapping_add)
    }
}

fn page_digest(page: u64, bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(!page, bytes)
}

pub fn digest(block: u32, bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot_with_seed(block.into(), bytes)
}

/// The sum, a bit for each block, and the place of the bits for pages if there are any. Those come
/// after a word that has their length in words.
#[derive(Clone, Copy)]
struct Record<'a>(&'a [AtomicU64]);

impl<'a> Record<'a> {
    fn words(blocks: u32) -> usize {
        2 + blocks.div_ceil(64) as usize
    }

    fn pages_at(self) -> &'a AtomicU64 {
        &self.0[self.0.len() - 1]
    }

    fn has(self, block: u32) -> bool {
        self.0[1 + block as usize / 64].load(SeqCst) >> (block % 64) & 1 != 0
    }

    fn add(self, block: u32, digest: u64) {
        if !self.has(block) {
            self.0[0].fetch_add(digest, SeqCst);
            self.0[1 + block as usize / 64].fetch_or(1 << (block % 64), SeqCst);
        }
    }
}

impl Nodes {
    /// Notes that a file whose content never changes in place is being served. False if its
    /// version is no longer the one in `binding`.
    pub fn mark_served(&self, id: FileId, binding: Binding) -> bool {
        let word = &self.row(id)[ATTRS];
        word.load(SeqCst) == binding.0 | SERVED || {
            let _changing = self.lock(id);
            let swapped = word.compare_exchange(binding.0, binding.0 | SERVED, SeqCst, SeqCst);
            swapped.unwrap_or_else(|now| now) & !SERVED == binding.0
        }
    }

    /// As [`Nodes::mark_served`], and records these of the file's `total` blocks.
    pub fn record_served<'a>(
        &self,
        id: FileId,
        binding: Binding,
        total: u32,
        blocks: impl Iterator<Item = (u32, &'a [u8])>,
    ) -> bool {
        let (word, record) = (&self.row(id)[ATTRS], self.record(id, total));
        let new = blocks.filter(|&(index, _)| !record.is_some_and(|it| it.has(index)));
        let new: Vec<_> = new
            .map(|(index, bytes)| (index, digest(index, bytes)))
            .collect();
        if new.is_empty() {
            return word.load(SeqCst) == binding.0 | SERVED;
        }
        self.add_to_record(id, binding, total, |record| {
            new.into_iter()
                .for_each(|(index, digest)| record.add(index, digest));
        })
    }

    /// As [`Nodes::record_served`], for whole pages from `offset` on.
    pub fn record_served_pages(
        &self,
        id: FileId,
        binding: Binding,
        total: u32,
        offset: u64,
        bytes: &[u8],
    ) -> bool {
        let pages = (offset / PAGE_BYTES as u64..).zip(bytes.chunks(PAGE_BYTES));
        let digests: Vec<_> = pages
            .map(|(page, bytes)| (page, page_digest(page, bytes)))
            .collect();
        self.add_to_record(id, binding, total, |record| {
            let Some(words) = self.page_bits_for(record, total) else {
                return self.set_record(id, None);
            };
            for (page, digest) in digests {
                let (word, bit) = (&words[page as usize / 64], 1 << (page % 64));
                if word.load(SeqCst) & bit == 0 {
                    record.0[0].fetch_add(digest, SeqCst);
                    word.fetch_or(bit, SeqCst);
                }
            }
        })
    }

    fn add_to_record(
        &self,
        id: FileId,
        binding: Binding,
        total: u32,
        add: impl FnOnce(Record<'_>),
    ) -> bool {
        let _changing = self.lock(id);
        let word = &self.row(id)[ATTRS];
        let now = word.load(SeqCst);
        if now & !SERVED != binding.0 {
            return false;
        }
        // A record that began after some blocks were served would pass a comparison without them.
        if now & SERVED == 0 && self.record(id, total).is_none() {
            self.allocate_record(id, total, None);
        }
        word.store(now | SERVED, SeqCst);
        self.record(id, total).map(add);
        true
    }

    fn page_bits(&self, record: Record<'_>) -> &[AtomicU64] {
        match record.pages_at().load(SeqCst) {
            0 => &[],
            at => {
                let len = self.tables().log_words(at, 1)[0].load(SeqCst);
                self.tables().log_words(at + 1, len as usize)
            }
        }
    }

    /// The bits for the pages of `total` blocks. None if there is no room for them.
    fn page_bits_for(&self, record: Record<'_>, total: u32) -> Option<&[AtomicU64]> {
        let (old, len) = (self.page_bits(record), total.div_ceil(2) as usize);
        if old.len() < len {
            let at = self.tables().append_words(1 + len).ok()?;
            let new = self.tables().log_words(at, 1 + len);
            new[0].store(len as u64, SeqCst);
            copy(old, &new[1..]);
            record.pages_at().store(at, SeqCst);
        }
        Some(self.page_bits(record))
    }

    /// Whether `block`, of the file's `total`, is on record as served.
    pub fn has_served(&self, id: FileId, block: u32, total: u32) -> bool {
        self.record(id, total)
            .is_some_and(|record| record.has(block))
    }

    pub fn is_served(&self, id: FileId) -> bool {
        self.row(id)[ATTRS].load(SeqCst) & SERVED != 0
    }

    /// None if some of the file's `total` blocks were served without a record.
    pub fn served(&self, id: FileId, total: u32) -> Option<Served> {
        let _changing = self.lock(id);
        if !self.is_served(id) {
            return Some(Served::default());
        }
        let record = self.record(id, total)?;
        let masks = self.page_bits(record).iter().map(|word| word.load(SeqCst));
        let masks = masks.flat_map(|word| [word as u32, (word >> 32) as u32]);
        Some(Served {
            pages: (0..).zip(masks).filter(|&(_, mask)| mask != 0).collect(),
            blocks: (0..total).filter(|&index| record.has(index)).collect(),
            sum: record.0[0].load(SeqCst),
        })
    }

    /// Starts afresh with a file of `total` blocks, if the kernel has forgotten it.
    pub fn clear_served(&self, id: FileId, total: u32) {
        let _changing = self.lock(id);
        if !self.is_held(id) {
            if let Some(record) = self.record(id, total) {
                let words = record.0[..record.0.len() - 1]
                    .iter()
                    .chain(self.page_bits(record));
                words.for_each(|word| word.store(0, SeqCst));
            }
            self.row(id)[ATTRS].fetch_and(!SERVED, SeqCst);
            self.clear_leased(id);
        }
    }

    /// Makes the record of a file that has grown from `before` blocks hold `total`.
    pub fn grow_record(&self, id: FileId, before: u32, total: u32) {
        let _changing = self.lock(id);
        if let Some(old) = self.record(id, before)
            && Record::words(total) > old.0.len()
        {
            self.allocate_record(id, total, Some(old));
        }
    }

    /// Notes that the file may be opened without the source being asked for its size.
    pub fn mark_leased(&self, id: FileId) {
        self.row(id)[PLACE].fetch_or(LEASED, SeqCst);
    }

    pub(super) fn clear_leased(&self, id: FileId) {
        self.row(id)[PLACE].fetch_and(!LEASED, SeqCst);
    }

    pub fn is_leased(&self, id: FileId) -> bool {
        self.row(id)[PLACE].load(SeqCst) & LEASED != 0
    }

    /// Moves a file to another version, unless any of its bytes have been served.
    pub(super) fn rebind(
        &self,
        id: FileId,
        old: Binding,
        attrs: &Attrs,
        notes: Notes,
    ) -> io::Result<bool> {
        let word = self.store_attrs(attrs, notes)?;
        let _changing = self.lock(id);
        let swapped = self.row(id)[ATTRS].compare_exchange(old.0, word, SeqCst, SeqCst);
        Ok(swapped.is_ok())
    }

    /// Stops or resumes serving a file's version from the cache, if it is still the one in
    /// `binding`. Returns the binding that it has afterwards.
    pub fn set_following(&self, id: FileId, binding: Binding, following: bool) -> Option<Binding> {
        let _changing = self.lock(id);
        let (word, flag) = (&self.row(id)[ATTRS], if following { FOLLOWING } else { 0 });
        let (now, new) = (word.load(SeqCst), binding.0 & !FOLLOWING | flag);
        (now & !SERVED == binding.0).then(|| {
            word.store(new | now & SERVED, SeqCst);
            Binding(new)
        })
    }

    /// Moves a file that is being followed to a version that has all the bytes that were served.
    pub(super) fn move_on(&self, id: FileId, attrs: &Attrs, notes: Notes) -> io::Result<Binding> {
        let new = self.store_attrs(attrs, notes)? | FOLLOWING;
        let _changing = self.lock(id);
        let word = &self.row(id)[ATTRS];
        word.store(new | word.load(SeqCst) & SERVED, SeqCst);
        Ok(Binding(new))
    }

    fn record(&self, id: FileId, total: u32) -> Option<Record<'_>> {
        let at = self.row(id)[LISTED].load(SeqCst) >> RECORD_SHIFT;
        (at != 0).then(|| Record(self.tables().log_words(at, Record::words(total))))
    }

    /// With no room for it, the file has no record.
    fn allocate_record(&self, id: FileId, total: u32, from: Option<Record<'_>>) {
        let words = Record::words(total);
        let at = self.tables().append_words(words).ok();
        let at = at.filter(|&at| u32::try_from(at).is_ok());
        if let Some((at, from)) = at.zip(from) {
            let new = Record(self.tables().log_words(at, words));
            copy(&from.0[..from.0.len() - 1], new.0);
            new.pages_at().store(from.pages_at().load(SeqCst), SeqCst);
        }
        self.set_record(id, at);
    }

    fn set_record(&self, id: FileId, at: Option<u64>) {
        let place = |word| Some(u64::from(word as u32) | at.unwrap_or(0) << RECORD_SHIFT);
        let _ = self.row(id)[LISTED].fetch_update(SeqCst, SeqCst, place);
    }
}

fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    for (from, to) in from.iter().zip(to) {
        to.store(from.load(SeqCst), SeqCst);
    }
}
