//! One row for each version of each name, in memory that outlives the serving process.
//!
//! A row's number is its inode number and is never reused. Each change is a single atomic store,
//! so a process that is killed at any point leaves a table that the next one can use.

use crate::{
    source::{Attrs, Kind},
    sys::memory::SharedTables,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

/// Names one version of one file, or one directory through all its changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub u32);

impl FileId {
    pub const NONE: Self = Self(0);
    pub const ROOT: Self = Self(1);
}

/// Microseconds on a clock that every process of one mount shares.
pub type Moment = u64;
pub const NEVER: Moment = 0;
/// Before this mount, and so expired under any lifetime.
pub const LONG_AGO: Moment = 1;

/// Changes when the table's layout does, so that an upgraded process refuses one it cannot read.
const LAYOUT: u64 = 1;
const WORDS: usize = 6;
// The words of a row. Row 0 holds the row count and the layout instead.
const PLACE: usize = 0; // parent, kind, GONE
const NAME: usize = 1;
const ATTRS: usize = 2; // 0 until known, and SERVED
const CONFIRMED: usize = 3;
const LISTED: usize = 4; // directories; for a file, the other end of its line of versions
const LOOKUPS: usize = 5;

const KIND_SHIFT: u32 = 32;
const GONE: u64 = 1 << 40;
const SERVED: u64 = 1 << 63;
const LEN_BITS: u32 = 20;

/// Which attributes a file had at some instant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding(u64);

pub struct Nodes {
    tables: SharedTables,
    adding: Mutex<()>,
}

impl Nodes {
    pub fn open(memory: File) -> io::Result<Self> {
        let tables = SharedTables::open(memory)?;
        let adding = Mutex::new(());
        let nodes = Self { tables, adding };
        let header = nodes.row(FileId::NONE);
        if nodes.is_empty() {
            header[NAME].store(LAYOUT, SeqCst);
            nodes.add(FileId::ROOT, b"", Kind::Directory)?;
        }
        if header[NAME].load(SeqCst) != LAYOUT {
            return Err(io::Error::other("another release made this mount: remount"));
        }
        Ok(nodes)
    }

    pub fn len(&self) -> u32 {
        self.row(FileId::NONE)[PLACE].load(SeqCst) as u32
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn ids(&self) -> impl Iterator<Item = FileId> + use<> {
        (1..=self.len()).map(FileId)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.len()) * size_of::<[u64; WORDS]>() as u64 + self.tables.log_len()
    }

    /// The row for a number that came from outside.
    pub fn checked(&self, number: u64) -> Option<FileId> {
        let known = 1..=u64::from(self.len());
        known.contains(&number).then_some(FileId(number as u32))
    }

    pub(super) fn add(&self, parent: FileId, name: &[u8], kind: Kind) -> io::Result<FileId> {
        let name = self.store(name)?;
        let _adding = self.adding.lock();
        let id = FileId(self.len() + 1);
        self.tables.grow_words(id.0 as usize * WORDS)?;
        let row = self.row(id);
        row[PLACE].store(u64::from(parent.0) | (kind as u64) << KIND_SHIFT, SeqCst);
        row[NAME].store(name, SeqCst);
        self.row(FileId::NONE)[PLACE].store(id.0.into(), SeqCst);
        Ok(id)
    }

    pub fn parent(&self, id: FileId) -> FileId {
        FileId(self.row(id)[PLACE].load(SeqCst) as u32)
    }

    pub fn kind(&self, id: FileId) -> Kind {
        match (self.row(id)[PLACE].load(SeqCst) >> KIND_SHIFT) as u8 {
            kind if kind == Kind::File as u8 => Kind::File,
            kind if kind == Kind::Directory as u8 => Kind::Directory,
            _ => Kind::Symlink,
        }
    }

    pub fn name(&self, id: FileId) -> &[u8] {
        self.load(self.row(id)[NAME].load(SeqCst))
    }

    /// The names from `id` up to, but not including, the root.
    pub fn ancestry(&self, id: FileId) -> impl Iterator<Item = FileId> {
        std::iter::successors(Some(id), |&id| Some(self.parent(id)))
            .take_while(|&id| id != FileId::ROOT)
    }

    pub fn path(&self, id: FileId) -> Vec<u8> {
        let mut names: Vec<_> = self.ancestry(id).map(|id| self.name(id)).collect();
        names.reverse();
        names.join(&b'/')
    }

    pub fn is_within(&self, id: FileId, dir: FileId) -> bool {
        dir == FileId::ROOT || self.ancestry(id).any(|above| above == dir)
    }

    /// The lowest directory that is, or is above, `dir` and holds `id`.
    pub fn common_dir(&self, dir: FileId, id: FileId) -> FileId {
        let mut above = self.ancestry(dir);
        let common = above.find(|&dir| self.is_within(id, dir));
        common.unwrap_or(FileId::ROOT)
    }

    /// Whether the name now leads elsewhere or nowhere. Descriptors may still lead here.
    pub fn is_gone(&self, id: FileId) -> bool {
        self.row(id)[PLACE].load(SeqCst) & GONE != 0
    }

    /// Whether it, or a directory above it, is gone.
    pub fn is_detached(&self, id: FileId) -> bool {
        self.ancestry(id).any(|id| self.is_gone(id))
    }

    pub(super) fn retire(&self, id: FileId) {
        self.row(id)[PLACE].fetch_or(GONE, SeqCst);
    }

    /// The first version of this file, which stands for its name in plans and passes.
    pub fn origin(&self, id: FileId) -> FileId {
        self.other_end(id).min(id)
    }

    pub fn latest(&self, origin: FileId) -> FileId {
        self.other_end(origin).max(origin)
    }

    pub(super) fn succeed(&self, old: FileId, new: FileId) {
        let origin = self.origin(old);
        self.row(new)[LISTED].store(origin.0.into(), SeqCst);
        self.row(origin)[LISTED].store(new.0.into(), SeqCst);
    }

    fn other_end(&self, id: FileId) -> FileId {
        match self.row(id)[LISTED].load(SeqCst) {
            other if other != 0 && self.kind(id) == Kind::File => FileId(other as u32),
            _ => id,
        }
    }

    pub fn is_bound(&self, id: FileId) -> bool {
        self.row(id)[ATTRS].load(SeqCst) != 0
    }

    /// None for a name that has only been seen in a listing without attributes.
    pub fn attrs(&self, id: FileId) -> Option<Attrs> {
        self.bound(id).map(|(_, attrs)| attrs)
    }

    pub fn bound(&self, id: FileId) -> Option<(Binding, Attrs)> {
        let word = self.row(id)[ATTRS].load(SeqCst) & !SERVED;
        let attrs = (word != 0).then(|| postcard::from_bytes(self.load(word)).ok())??;
        Some((Binding(word), attrs))
    }

    /// Sets attributes that say nothing new about a file's content.
    pub(super) fn set_attrs(&self, id: FileId, attrs: &Attrs) -> io::Result<()> {
        let word = self.store_attrs(attrs)?;
        let keep_served = |old| Some(old & SERVED | word);
        let _ = self.row(id)[ATTRS].fetch_update(SeqCst, SeqCst, keep_served);
        Ok(())
    }

    /// Moves a file to another version, unless any of its bytes have been served.
    pub(super) fn rebind(&self, id: FileId, old: Binding, attrs: &Attrs) -> io::Result<bool> {
        let word = self.store_attrs(attrs)?;
        let swapped = self.row(id)[ATTRS].compare_exchange(old.0, word, SeqCst, SeqCst);
        Ok(swapped.is_ok())
    }

    /// Fixes the file's version for good. False if it is no longer the one in `binding`.
    pub fn mark_served(&self, id: FileId, binding: Binding) -> bool {
        let word = &self.row(id)[ATTRS];
        word.load(SeqCst) == binding.0 | SERVED || {
            let swapped = word.compare_exchange(binding.0, binding.0 | SERVED, SeqCst, SeqCst);
            swapped.unwrap_or_else(|now| now) & !SERVED == binding.0
        }
    }

    /// When a request was sent whose answer showed these attributes under this name.
    pub fn confirmed(&self, id: FileId) -> Moment {
        self.row(id)[CONFIRMED].load(SeqCst)
    }

    pub(super) fn set_confirmed(&self, id: FileId, at: Moment) {
        self.row(id)[CONFIRMED].fetch_max(at, SeqCst);
    }

    pub fn listed(&self, dir: FileId) -> Moment {
        self.row(dir)[LISTED].load(SeqCst)
    }

    pub(super) fn set_listed(&self, dir: FileId, at: Moment) {
        self.row(dir)[LISTED].fetch_max(at, SeqCst);
    }

    /// Whether the kernel may know this inode.
    pub fn is_held(&self, id: FileId) -> bool {
        self.row(id)[LOOKUPS].load(SeqCst) != 0
    }

    /// Counts one lookup by the kernel, and says whether it is the first.
    pub fn hold(&self, id: FileId) -> bool {
        self.row(id)[LOOKUPS].fetch_add(1, SeqCst) == 0
    }

    /// Takes back `lookups`, and says whether they were the last.
    pub fn forget(&self, id: FileId, lookups: u64) -> bool {
        let fewer = |held: u64| Some(held.saturating_sub(lookups));
        let before = self.row(id)[LOOKUPS].fetch_update(SeqCst, SeqCst, fewer);
        before.is_ok_and(|held| (1..=lookups).contains(&held))
    }

    fn row(&self, id: FileId) -> &[AtomicU64; WORDS] {
        self.tables.words(id.0 as usize)
    }

    fn store_attrs(&self, attrs: &Attrs) -> io::Result<u64> {
        let packed = postcard::to_extend(attrs, Vec::with_capacity(128));
        self.store(&packed.map_err(io::Error::other)?)
    }

    fn store(&self, bytes: &[u8]) -> io::Result<u64> {
        if bytes.len() >> LEN_BITS != 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(self.tables.append(bytes)? << LEN_BITS | bytes.len() as u64)
    }

    fn load(&self, word: u64) -> &[u8] {
        let len = word & ((1 << LEN_BITS) - 1);
        self.tables.bytes(word >> LEN_BITS, len as usize)
    }
}
