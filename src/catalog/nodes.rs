//! One row for each version of each name, in memory that outlives the serving process.
//!
//! A row's number is its inode number and is never reused. Each change is a single atomic store,
//! so a process that is killed at any point leaves a table that the next one can use.

use crate::{
    source::{Attrs, Inode, Kind},
    sys::memory::SharedTables,
};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

/// Names one version of one file, or one directory through all its changes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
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
/// Layout 1 is the same without `LEASED`, `FOLLOWING`, notes and records of served blocks.
const LAYOUT: u64 = 2;
const WORDS: usize = 6;
// The words of a row. Row 0 holds the row count and the layout instead.
/// The parent, the kind, `GONE` and `LEASED`.
pub(super) const PLACE: usize = 0;
const NAME: usize = 1;
/// 0 until the attributes are known. It also has `SERVED` and `FOLLOWING`.
pub(super) const ATTRS: usize = 2;
const CONFIRMED: usize = 3;
/// When a directory was listed. A file has the other end of its line of versions in the low half,
/// and the place of its record of served blocks in the high half.
pub(super) const LISTED: usize = 4;
const LOOKUPS: usize = 5;

const KIND_SHIFT: u32 = 32;
const GONE: u64 = 1 << 40;
pub(super) const LEASED: u64 = 1 << 41;
pub(super) const SERVED: u64 = 1 << 63;
pub(super) const FOLLOWING: u64 = 1 << 62;
const LEN_BITS: u32 = 20;
const LOCKS: usize = 64;

/// Which attributes a file had at some instant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding(pub(super) u64);

impl Binding {
    /// Whether the file is changing, so that its reads go to the source and are compared there.
    pub fn is_following(self) -> bool {
        self.0 & FOLLOWING != 0
    }
}

/// What is kept with a row's attributes, and is never saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// The size that a file keeps for readers who have seen its end, though it has grown since.
    pub visible_bytes: Option<u64>,
    /// The last row that had been made when someone lost a right here.
    pub narrowed_at: u32,
    /// The last row that had been made when another directory took this one's name.
    pub replaced_at: u32,
}

pub struct Bound {
    pub binding: Binding,
    pub attrs: Attrs,
    pub notes: Notes,
}

impl Bound {
    pub fn visible_bytes(&self) -> u64 {
        self.notes.visible_bytes.unwrap_or(self.attrs.size)
    }
}

pub struct Nodes {
    tables: SharedTables,
    adding: Mutex<()>,
    /// Held to change a row's attributes or its record of served blocks.
    locks: [Mutex<()>; LOCKS],
}

impl Nodes {
    pub fn open(memory: File) -> io::Result<Self> {
        let nodes = Self {
            tables: SharedTables::open(memory)?,
            adding: Mutex::new(()),
            locks: [const { Mutex::new(()) }; LOCKS],
        };
        let layout = &nodes.row(FileId::NONE)[NAME];
        if nodes.is_empty() {
            layout.store(LAYOUT, SeqCst);
            nodes.add(FileId::ROOT, b"", Kind::Directory)?;
        }
        if layout.load(SeqCst) == 1 {
            nodes.ids().for_each(|id| nodes.mark_leased(id));
            layout.store(LAYOUT, SeqCst);
        }
        if layout.load(SeqCst) != LAYOUT {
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

    pub(super) fn ancestry_with_root(&self, id: FileId) -> impl Iterator<Item = FileId> {
        self.ancestry(id).chain([FileId::ROOT])
    }

    pub fn path(&self, id: FileId) -> Vec<u8> {
        let mut names: Vec<_> = self.ancestry(id).map(|id| self.name(id)).collect();
        names.reverse();
        names.join(&b'/')
    }

    /// The path of `name` in `dir`.
    pub fn path_in(&self, dir: FileId, name: &[u8]) -> Vec<u8> {
        let mut path = self.path(dir);
        path.extend((!path.is_empty()).then_some(b'/'));
        path.extend(name);
        path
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
        for (id, other) in [(new, origin), (origin, new)] {
            let link = |word: u64| Some(word & !u64::from(u32::MAX) | u64::from(other.0));
            let _ = self.row(id)[LISTED].fetch_update(SeqCst, SeqCst, link);
        }
    }

    fn other_end(&self, id: FileId) -> FileId {
        match self.row(id)[LISTED].load(SeqCst) as u32 {
            other if other != 0 && self.kind(id) == Kind::File => FileId(other),
            _ => id,
        }
    }

    pub fn is_bound(&self, id: FileId) -> bool {
        self.row(id)[ATTRS].load(SeqCst) != 0
    }

    /// None for a name that has only been seen in a listing without attributes.
    pub fn attrs(&self, id: FileId) -> Option<Attrs> {
        self.bound(id).map(|bound| bound.attrs)
    }

    pub fn bound(&self, id: FileId) -> Option<Bound> {
        let word = self.row(id)[ATTRS].load(SeqCst) & !SERVED;
        let packed = (word != 0).then(|| self.load(word & !FOLLOWING))?;
        let (mut attrs, rest): (Attrs, _) = postcard::take_from_bytes(packed).ok()?;
        let notes;
        (attrs.inode, notes) = postcard::from_bytes(rest).unwrap_or_default();
        Some(Bound {
            binding: Binding(word),
            attrs,
            notes,
        })
    }

    /// The notes of `id` and of the directories above it.
    pub(super) fn notes_above(&self, id: FileId) -> impl Iterator<Item = Notes> {
        let rows = self.ancestry_with_root(id);
        rows.filter_map(|id| Some(self.bound(id)?.notes))
    }

    /// Sets attributes that say nothing new about a file's content. A followed file keeps its own.
    pub(super) fn set_attrs(&self, id: FileId, attrs: &Attrs, notes: Notes) -> io::Result<()> {
        let word = self.store_attrs(attrs, notes)?;
        let _changing = self.lock(id);
        let keep_served = |old| (old & FOLLOWING == 0).then_some(old & SERVED | word);
        let _ = self.row(id)[ATTRS].fetch_update(SeqCst, SeqCst, keep_served);
        Ok(())
    }

    /// When a request was sent whose answer showed these attributes under this name.
    pub fn confirmed(&self, id: FileId) -> Moment {
        self.row(id)[CONFIRMED].load(SeqCst)
    }

    pub(super) fn set_confirmed(&self, id: FileId, at: Moment) {
        self.row(id)[CONFIRMED].fetch_max(at, SeqCst);
    }

    /// Makes the row count as never confirmed, and returns when it was.
    pub(super) fn doubt(&self, id: FileId) -> Moment {
        self.row(id)[CONFIRMED].swap(NEVER, SeqCst)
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

    pub(super) fn row(&self, id: FileId) -> &[AtomicU64; WORDS] {
        self.tables.words(id.0 as usize)
    }

    pub(super) fn tables(&self) -> &SharedTables {
        &self.tables
    }

    pub(super) fn lock(&self, id: FileId) -> MutexGuard<'_, ()> {
        self.locks[id.0 as usize % LOCKS].lock()
    }

    /// The inode and the notes follow the attributes, unless there are none.
    pub(super) fn store_attrs(&self, attrs: &Attrs, notes: Notes) -> io::Result<u64> {
        let rest: (Option<Inode>, Notes) = (attrs.inode, notes);
        let packed = match rest == Default::default() {
            true => postcard::to_extend(attrs, Vec::with_capacity(128)),
            false => postcard::to_extend(&(attrs, rest), Vec::with_capacity(128)),
        };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Version;
    use std::os::unix::fs::FileExt;

    const LOG_OFFSET: u64 = 48 << 20;

    fn attrs() -> Attrs {
        Attrs {
            size: 300,
            mtime_ns: 1,
            ctime_ns: 2,
            mode: 0o644,
            uid: 7,
            gid: 8,
            version: Version(b"v1".into()),
            ..Attrs::default()
        }
    }

    /// The root and a file `f` with [`attrs`] that has been served and is held once.
    fn table(layout: u64, file_flags: u64) -> (Vec<u8>, Vec<u8>) {
        let root = [1 | 1 << 32, 8 << 20, 0, 0, 0, 0];
        let file = [1 | file_flags, 8 << 20 | 1, 1 << 63 | 9 << 20 | 13, 5, 0, 1];
        let rows = [[2, layout, 0, 0, 0, 0], root, file];
        let rows = rows
            .as_flattened()
            .iter()
            .flat_map(|word| word.to_ne_bytes());
        let packed = b"f\x00\xac\x02\x02\x04\xa4\x03\x07\x08\x02v1\x00";
        (rows.collect(), [&22u64.to_ne_bytes()[..], packed].concat())
    }

    fn read(memory: &File, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        memory.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    }

    #[test]
    fn a_table_of_layout_1_is_taken_over_with_its_served_files() {
        let (memory, (rows, log)) = (tempfile::tempfile().unwrap(), table(1, 0));
        memory.set_len(2 * LOG_OFFSET).unwrap();
        memory.write_all_at(&rows, 0).unwrap();
        memory.write_all_at(&log, LOG_OFFSET).unwrap();
        let (nodes, id) = (Nodes::open(memory).unwrap(), FileId(2));
        assert_eq!(
            (nodes.path(id), nodes.attrs(id)),
            (b"f".into(), Some(attrs()))
        );
        assert!(nodes.is_held(id) && nodes.is_leased(id) && nodes.served(id, 1).is_none());
    }

    #[test]
    fn the_layout_changes_only_with_its_number() {
        let memory = tempfile::tempfile().unwrap();
        let nodes = Nodes::open(memory.try_clone().unwrap()).unwrap();
        let id = nodes.add(FileId::ROOT, b"f", Kind::File).unwrap();
        nodes.set_attrs(id, &attrs(), Notes::default()).unwrap();
        nodes.set_confirmed(id, 5);
        nodes.hold(id);
        nodes.mark_leased(id);
        assert!(nodes.mark_served(id, nodes.bound(id).unwrap().binding));
        let (rows, log) = table(2, 1 << 41);
        assert_eq!(read(&memory, 0, rows.len()), rows);
        assert_eq!(read(&memory, LOG_OFFSET, log.len()), log);

        let id = nodes.add(FileId::ROOT, b"g", Kind::File).unwrap();
        let (number, is_stable) = (9, true);
        let inode = Some(Inode {
            number,
            is_stable,
            may_be_linked_or_migrated: false,
        });
        let notes = Notes {
            visible_bytes: Some(3),
            narrowed_at: 4,
            replaced_at: 5,
        };
        let binding = nodes
            .move_on(id, &Attrs { inode, ..attrs() }, notes)
            .unwrap();
        assert!(nodes.record_served(id, binding, 3, [(2, &b"abc"[..])].into_iter()));
        let row = [1, 22 << 20 | 1, 3 << 62 | 23 << 20 | 20, 0, 6 << 32, 0u64];
        assert_eq!(
            read(&memory, 3 * 48, 48),
            row.map(u64::to_ne_bytes).concat()
        );
        assert_eq!(read(&memory, LOG_OFFSET + 36, 7), [1, 9, 1, 1, 3, 4, 5]);
        let record = [0xe2af_69ba_da30_6fec, 1u64 << 2].map(u64::to_ne_bytes);
        assert_eq!(read(&memory, LOG_OFFSET + 48, 16), record.concat());
    }
}
