//! A directory's entries, packed so that millions of them cost little more than their names.

use super::{Attrs, Kind};
use serde::{Deserialize, Serialize};

/// One name in a directory.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub kind: Kind,
    /// Present where listing gives attributes for free, as an object store's does.
    pub attrs: Option<Attrs>,
}

/// A part grows to about this size, so that no buffer is ever large enough for a copy to matter.
const PART_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Listing {
    parts: Vec<Vec<u8>>,
    starts: Vec<Start>,
}

#[derive(Clone, Copy, Debug)]
struct Start {
    part: u32,
    offset: u32,
}

impl Start {
    /// The entry that starts here, or as many of its first fields as `T` has.
    fn unpack<'a, T: Deserialize<'a>>(self, parts: &'a [Vec<u8>]) -> T {
        let packed = &parts[self.part as usize][self.offset as usize..];
        postcard::from_bytes(packed).expect("`push` wrote these bytes")
    }
}

impl Listing {
    pub fn push(&mut self, entry: &Entry<'_>) {
        if self
            .parts
            .last()
            .is_none_or(|last| last.len() >= PART_BYTES)
        {
            self.parts.push(Vec::new());
        }
        let part = self.parts.len() - 1;
        self.starts.push(Start {
            part: part as u32,
            offset: self.parts[part].len() as u32,
        });
        postcard::to_io(entry, &mut self.parts[part]).expect("a Vec takes every write");
    }

    /// Joins pages that are each sorted, and copies no entry.
    pub(super) fn merge(mut pages: Vec<Listing>) -> Listing {
        // With the pages in order, the sort below has little to do.
        pages.sort_by(|a, b| a.names().next().cmp(&b.names().next()));
        let mut whole = Listing::default();
        whole
            .starts
            .reserve_exact(pages.iter().map(Listing::len).sum());
        for page in pages {
            let base = whole.parts.len() as u32;
            let moved = |start: &Start| Start {
                part: base + start.part,
                ..*start
            };
            whole.starts.extend(page.starts.iter().map(moved));
            whole.parts.extend(page.parts);
        }
        whole.sort();
        whole
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&[u8], Kind) -> bool) {
        self.starts.retain(|start| {
            let (name, kind) = start.unpack(&self.parts);
            keep(name, kind)
        });
    }

    /// Names and kinds, without the cost of unpacking attributes.
    pub(super) fn heads(&self) -> impl Iterator<Item = (&[u8], Kind)> {
        self.starts.iter().map(|start| start.unpack(&self.parts))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.starts.iter().map(|start| start.unpack(&self.parts))
    }

    /// Sorts by name and leaves each name once. A directory wins a clash with a file.
    pub fn sort(&mut self) {
        self.parts.iter_mut().for_each(Vec::shrink_to_fit);
        if self.names().is_sorted_by(|a, b| a < b) {
            return;
        }
        let head = |start: Start| {
            let (name, kind): (&[u8], Kind) = start.unpack(&self.parts);
            (name, kind != Kind::Directory)
        };
        self.starts.sort_by_key(|&start| head(start));
        self.starts.dedup_by_key(|start| head(*start).0);
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.starts.iter().map(|start| start.unpack(&self.parts))
    }
}
