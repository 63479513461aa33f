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

#[derive(Debug, Default)]
pub struct Listing {
    packed: Vec<u8>,
    starts: Vec<usize>,
}

impl Listing {
    pub fn push(&mut self, entry: &Entry<'_>) {
        self.starts.push(self.packed.len());
        postcard::to_io(entry, &mut self.packed).expect("a Vec takes every write");
    }

    pub fn append(&mut self, other: &Listing) {
        let base = self.packed.len();
        self.starts.extend(other.starts.iter().map(|at| base + at));
        self.packed.extend_from_slice(&other.packed);
    }

    /// Joins parts that are each sorted, freeing each as it goes.
    pub(super) fn merge(mut parts: Vec<Listing>) -> Listing {
        // With the parts in order, the sort below has little to do.
        parts.sort_by(|a, b| a.names().next().cmp(&b.names().next()));
        let mut whole = Listing::default();
        for part in parts {
            whole.append(&part);
        }
        whole.sort();
        whole
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&[u8]) -> bool) {
        self.starts.retain(|&at| keep(unpack(&self.packed[at..])));
    }

    /// Names and kinds, without the cost of unpacking attributes.
    pub(super) fn heads(&self) -> impl Iterator<Item = (&[u8], Kind)> {
        self.starts.iter().map(|&at| unpack(&self.packed[at..]))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.heads().map(|(name, _)| name)
    }

    /// Sorts by name and leaves each name once. A directory wins a clash with a file.
    pub fn sort(&mut self) {
        let packed = &self.packed;
        let head = |at: usize| {
            let (name, kind): (&[u8], Kind) = unpack(&packed[at..]);
            (name, kind != Kind::Directory)
        };
        self.starts.sort_by_key(|&at| head(at));
        self.starts.dedup_by_key(|at| head(*at).0);
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.starts.iter().map(|&at| unpack(&self.packed[at..]))
    }
}

fn unpack<'a, T: Deserialize<'a>>(packed: &'a [u8]) -> T {
    postcard::from_bytes(packed).expect("`push` wrote these bytes")
}
