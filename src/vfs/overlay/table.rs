//! Every name in the overlay, with its inode number, in memory that outlives the serving process.
//!
//! Each record is stored by one write within one page, which a kill cannot tear. A record's slot is
//! reused, but an inode number never is. Nothing here touches a disk.

use crate::source::Kind;
use foldhash::HashMap;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
};

/// Changes when the records do, so that an upgraded process refuses a table that it cannot read.
const LAYOUT: u8 = 1;
const PAGE_BYTES: usize = 4096;
/// A row with the longest name takes 290 bytes.
const SLOT_BYTES: usize = 292;
const SLOTS_IN_PAGE: usize = PAGE_BYTES / SLOT_BYTES;
const MAX_NAMES: usize = 10_000_000;
/// Listing offsets from here on are the overlay's.
pub const FIRST_OFFSET: u64 = 1 << 62;

/// The inode number of a file, symlink or directory of the overlay. The source's are all lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OwnId(pub u64);

impl OwnId {
    pub const ROOT: Self = Self(1 << 32);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub dir: OwnId,
    pub name: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub id: OwnId,
    pub kind: Kind,
    /// None once it has been removed, for as long as the kernel still holds it.
    pub place: Option<Place>,
    pub lookups: u64,
    #[serde(skip)]
    slot: usize,
    /// [`Table::changes`] when its path was last made durable.
    #[serde(skip)]
    pub synced_at: Option<u64>,
    /// Holds a removed file that could not be given a name to wait under.
    #[serde(skip)]
    pub anchor: Option<Arc<File>>,
}

/// One name being made (no `from`), moved, or removed (no `to`).
#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    /// The kernel's number for the request, if it asked for this.
    pub request: Option<u64>,
    pub thread: i32,
    pub id: OwnId,
    pub kind: Kind,
    pub from: Option<Place>,
    pub to: Option<Place>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Header {
    layout: u8,
    ids_given: u64,
    /// The last requests that were carried out, which a crash may have left unanswered.
    pub done: VecDeque<(u64, OwnId)>,
    /// The last change that was begun.
    pub begun: Option<Change>,
}

pub struct Table {
    memory: File,
    pub header: Header,
    rows: HashMap<OwnId, Row>,
    /// By directory and listing offset.
    names: BTreeMap<(OwnId, u64), OwnId>,
    free: Vec<usize>,
    pub changes: u64,
}

/// A hash, so that it names the entry in every process and whatever else comes and goes.
fn offset_of(name: &[u8]) -> u64 {
    let mut hash = [0; 8];
    let mut output = blake3::Hasher::new().update(name).finalize_xof();
    output.fill(&mut hash);
    FIRST_OFFSET | u64::from_le_bytes(hash) >> 2
}

impl Place {
    fn key(&self) -> (OwnId, u64) {
        (self.dir, offset_of(&self.name))
    }
}

impl Table {
    /// Takes over whatever an earlier serving process left in `memory`.
    pub fn open(memory: File) -> io::Result<Self> {
        let pages = (memory.metadata()?.len() as usize).div_ceil(PAGE_BYTES);
        let mut table = Self {
            memory,
            header: Header::default(),
            rows: HashMap::default(),
            names: BTreeMap::new(),
            free: Vec::new(),
            changes: 0,
        };
        for index in 0..pages {
            let mut page = [0; PAGE_BYTES];
            table
                .memory
                .read_at(&mut page, (index * PAGE_BYTES) as u64)?;
            match index.checked_sub(1) {
                None if page[0] == LAYOUT => table.header = decode(&page)?,
                None => return Err(io::Error::other("another release made this mount: remount")),
                Some(index) => table.load(index * SLOTS_IN_PAGE, &page)?,
            }
        }
        Ok(table)
    }

    fn load(&mut self, first: usize, page: &[u8]) -> io::Result<()> {
        for (slot, record) in (first..).zip(page.as_chunks::<SLOT_BYTES>().0) {
            match decode::<Option<Row>>(record)? {
                Some(row) => {
                    let name = row.place.as_ref().map(|place| (place.key(), row.id));
                    self.names.extend(name);
                    self.rows.insert(row.id, Row { slot, ..row });
                }
                None => self.free.push(slot),
            }
        }
        Ok(())
    }

    /// Whether no process has filled it yet.
    pub fn is_new(&self) -> bool {
        self.header.layout == 0
    }

    pub fn save_header(&mut self) -> io::Result<()> {
        self.header.layout = LAYOUT;
        write(&self.memory, 0, &self.header)
    }

    /// A number for a new name. The header must be saved before the kernel hears of it.
    pub fn new_id(&mut self) -> io::Result<OwnId> {
        if self.rows.len() >= MAX_NAMES {
            let limit = "an overlay holds ten million names at most";
            return Err(io::Error::new(io::ErrorKind::StorageFull, limit));
        }
        self.header.ids_given += 1;
        Ok(OwnId(OwnId::ROOT.0 + self.header.ids_given))
    }

    pub fn row(&self, id: OwnId) -> io::Result<&Row> {
        Ok(self.rows.get(&id).ok_or(Errno::STALE)?)
    }

    /// For the fields that are not stored.
    pub fn row_mut(&mut self, id: OwnId) -> Option<&mut Row> {
        self.rows.get_mut(&id)
    }

    pub fn place(&self, id: OwnId) -> Option<&Place> {
        self.rows.get(&id)?.place.as_ref()
    }

    /// The row that has the listing offset of `name`, which is that name's but for a collision.
    pub fn occupant(&self, dir: OwnId, name: &[u8]) -> Option<&Row> {
        self.rows.get(self.names.get(&(dir, offset_of(name)))?)
    }

    pub fn child(&self, dir: OwnId, name: &[u8]) -> Option<&Row> {
        let has_name = |row: &&Row| row.place.as_ref().is_some_and(|place| place.name == name);
        self.occupant(dir, name).filter(has_name)
    }

    /// The first entry of `dir` after `offset`, with its own offset.
    pub fn next_child(&self, dir: OwnId, offset: u64) -> Option<(u64, &Row)> {
        let mut rest = self.names.range((dir, offset.checked_add(1)?)..);
        let (&(_, offset), id) = rest.next().filter(|((found, _), _)| *found == dir)?;
        Some((offset, self.rows.get(id)?))
    }

    /// The places of `id` and of each directory above it. None for the root, or if it is removed.
    pub fn ancestry(&self, id: OwnId) -> impl Iterator<Item = &Place> {
        std::iter::successors(self.place(id), |place| self.place(place.dir))
    }

    pub fn path(&self, id: OwnId) -> Vec<Vec<u8>> {
        let mut names: Vec<_> = self.ancestry(id).map(|it| it.name.clone()).collect();
        names.reverse();
        names
    }

    pub fn insert(&mut self, id: OwnId, kind: Kind, place: Place, lookups: u64) -> io::Result<()> {
        let key = place.key();
        let row = Row {
            id,
            kind,
            place: Some(place),
            lookups,
            slot: self.free.last().copied().unwrap_or(self.rows.len()),
            synced_at: None,
            anchor: None,
        };
        write_slot(&self.memory, row.slot, Some(&row))?;
        self.free.pop();
        self.names.insert(key, id);
        self.rows.insert(id, row);
        Ok(())
    }

    /// Returns the row if that was the end of it.
    pub fn set_place(&mut self, id: OwnId, place: Option<Place>) -> io::Result<Option<Row>> {
        if let Some(old) = self.place(id).map(Place::key) {
            self.names.remove(&old);
        }
        self.names.extend(place.as_ref().map(|it| (it.key(), id)));
        self.changes += 1;
        self.update(id, |row| row.place = place)
    }

    /// Counts what the kernel takes or gives back. Returns the row if that was the end of it.
    pub fn count(&mut self, id: OwnId, lookups: i64) -> io::Result<Option<Row>> {
        self.update(id, |row| {
            row.lookups = row.lookups.saturating_add_signed(lookups);
        })
    }

    fn update(&mut self, id: OwnId, edit: impl FnOnce(&mut Row)) -> io::Result<Option<Row>> {
        let row = self.rows.get_mut(&id).ok_or(Errno::NOENT)?;
        edit(row);
        if row.place.is_some() || row.lookups > 0 {
            return write_slot(&self.memory, row.slot, Some(row)).map(|()| None);
        }
        write_slot(&self.memory, row.slot, None)?;
        self.free.push(row.slot);
        Ok(self.rows.remove(&id))
    }
}

fn write_slot(memory: &File, slot: usize, row: Option<&Row>) -> io::Result<()> {
    let page = 1 + slot / SLOTS_IN_PAGE;
    let at = page * PAGE_BYTES + slot % SLOTS_IN_PAGE * SLOT_BYTES;
    write(memory, at, &row)
}

fn write(memory: &File, at: usize, record: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(record).map_err(io::Error::other)?;
    memory.write_all_at(&bytes, at as u64)
}

fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record at its offset: the header, a directory `d`, a symlink `d/l` in the second page
    /// of rows, and a removed file that the kernel still holds.
    const GOLDEN: [(u64, &[u8]); 4] = [
        (0, b"\x01\x03\x01\x08\x81\x80\x80\x80\x10\x01\x01\x0a\x0e\x82\x80\x80\x80\x10\x02\x00\x01\x81\x80\x80\x80\x10\x01l"),
        (4096, b"\x01\x81\x80\x80\x80\x10\x01\x01\x80\x80\x80\x80\x10\x01d\x02"),
        (4096 + 292, b"\x01\x83\x80\x80\x80\x10\x00\x00\x01"),
        (8192, b"\x01\x82\x80\x80\x80\x10\x02\x01\x81\x80\x80\x80\x10\x01l\x05"),
    ];

    #[test]
    fn the_table_keeps_the_layout_that_running_mounts_have() {
        let memory = tempfile::tempfile().unwrap();
        for (offset, record) in GOLDEN {
            memory.write_all_at(record, offset).unwrap();
        }
        let mut table = Table::open(memory.try_clone().unwrap()).unwrap();
        let [dir, link, removed] = [1, 2, 3].map(|number| OwnId((1 << 32) + number));
        let row = |id| table.row(id).map(|row| (row.kind, row.lookups)).unwrap();
        assert_eq!(
            [dir, link, removed].map(row),
            [(Kind::Directory, 2), (Kind::Symlink, 5), (Kind::File, 1)]
        );
        assert_eq!(table.path(link), [b"d", b"l"]);
        assert!(table.place(removed).is_none() && table.header.done == [(8, dir)]);
        let begun = table.header.begun.clone().unwrap();
        assert_eq!((begun.request, begun.thread, begun.id), (Some(10), 7, link));
        assert!(begun.from.is_none() && begun.to.as_ref() == table.place(link));
        // A listing that is under way goes on from this offset.
        assert_eq!(
            table.next_child(dir, 0).unwrap().0,
            8_911_312_382_757_649_838
        );

        memory.set_len(0).unwrap();
        table.save_header().unwrap();
        for id in [dir, link, removed] {
            table.count(id, 0).unwrap();
        }
        for (offset, record) in GOLDEN {
            let mut written = vec![0; record.len()];
            memory.read_exact_at(&mut written, offset).unwrap();
            assert_eq!(written, record);
        }
        assert_eq!(table.new_id().unwrap(), OwnId((1 << 32) + 4));
    }
}
