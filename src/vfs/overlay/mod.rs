//! Files that programs make beside the data. They live in a directory of their own, and nothing
//! here asks the source to change.
//!
//! Every name is in memory, so the source's files are found and listed without the overlay's disk.
//! Where both sides have a name the overlay's shows, except that two directories are one, the
//! source's, with the entries of both.

mod change;
mod content;
mod disk;
mod table;

pub use change::{New, Request};
pub use content::{Edit, Stat};
pub use disk::{MARKER, MARKER_STEM};
pub use table::{FIRST_OFFSET, OwnId};

use crate::{
    catalog::{Catalog, FileId},
    pool::Pool,
    source::Kind,
};
use disk::Disk;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use std::{fs::File, io, sync::Arc};
use table::{Place, Row, Table};

const CONTENT_THREADS: usize = 32;

/// What an inode number stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    Source(FileId),
    Own(OwnId),
}

impl Node {
    pub fn at_source(self) -> Option<FileId> {
        match self {
            Self::Source(id) => Some(id),
            Self::Own(_) => None,
        }
    }
}

pub struct Listed {
    pub number: u64,
    pub name: Vec<u8>,
    pub kind: Kind,
    pub next_offset: u64,
}

pub struct Overlay {
    catalog: Arc<Catalog>,
    disk: Disk,
    /// Never held while waiting for the disk, or for a lock of the catalog.
    table: RwLock<Table>,
    /// Held to change names on the disk, and shared to follow them.
    paths: RwLock<()>,
    descriptors: Mutex<HashMap<OwnId, Arc<File>>>,
    /// For all that touches the disk, but for changes of names.
    pub content_pool: Pool,
    /// One thread, so that each change is answered before the next begins.
    pub change_pool: Pool,
}

impl Overlay {
    /// `dir` is marked and locked. `memory` is empty, or was left by an earlier serving process.
    pub fn open(catalog: Arc<Catalog>, dir: File, memory: File) -> io::Result<Arc<Self>> {
        let (disk, mut table) = (Disk { root: dir }, Table::open(memory)?);
        if table.is_new() {
            disk.sweep(|_| false)?;
            disk.scan(|dir, name, kind| {
                let (id, name) = (table.new_id()?, name.into());
                table.insert(id, kind, Place { dir, name }, 0).map(|()| id)
            })?;
            table.save_header()?;
        }
        // The kernel lets root into any directory, and anyone else only into their own.
        let user = nix::unistd::geteuid();
        if !user.is_root() {
            catalog.give_directories_to(user.as_raw());
        }
        let overlay = Arc::new(Self {
            catalog,
            disk,
            table: RwLock::new(table),
            paths: RwLock::default(),
            descriptors: Mutex::default(),
            content_pool: Pool::new("overlay", CONTENT_THREADS),
            change_pool: Pool::new("overlay-names", 1),
        });
        overlay.recover()?;
        let this = overlay.clone();
        overlay.content_pool.spawn(move || {
            let _ = this.disk.sweep(|id| this.table.read().row(id).is_ok());
        });
        Ok(overlay)
    }

    /// Returns once the disk takes changes, by removing a name that never exists.
    pub fn await_disk(&self) {
        let name = format!("{MARKER_STEM}probe");
        let _ = rustix::fs::unlinkat(&self.disk.root, name, rustix::fs::AtFlags::empty());
    }

    pub fn node(&self, number: u64) -> Option<Node> {
        match OwnId(number) {
            id if id > OwnId::ROOT => Some(Node::Own(id)),
            _ => self.catalog.nodes.checked(number).map(Node::Source),
        }
    }

    /// The overlay's directory at the path of `dir` or else nearest above it, and the names of
    /// those that are missing beneath that, innermost first.
    fn nearest(&self, dir: Node) -> (OwnId, Vec<&[u8]>) {
        let nodes = &self.catalog.nodes;
        let mut names: Vec<_> = match dir {
            Node::Own(id) => return (id, Vec::new()),
            Node::Source(id) => nodes.ancestry(id).map(|id| nodes.name(id)).collect(),
        };
        let (table, mut at) = (self.table.read(), OwnId::ROOT);
        while let Some(row) = names.last().and_then(|name| table.child(at, name))
            && row.kind == Kind::Directory
        {
            at = row.id;
            names.pop();
        }
        (at, names)
    }

    /// The directory that holds the overlay's entries of `dir`, if it has any.
    pub fn counterpart(&self, dir: Node) -> Option<OwnId> {
        let (id, missing) = self.nearest(dir);
        missing.is_empty().then_some(id)
    }

    pub fn child(&self, dir: OwnId, name: &[u8]) -> Option<(OwnId, Kind)> {
        let table = self.table.read();
        table.child(dir, name).map(|row| (row.id, row.kind))
    }

    /// Whether the overlay's `dir` has an entry that shows instead of this one of the source.
    pub fn hides(&self, dir: OwnId, name: &[u8], kind: Kind) -> bool {
        let own = self.child(dir, name);
        own.is_some_and(|(_, own)| (own, kind) != (Kind::Directory, Kind::Directory))
    }

    /// Whether `name` shows something of the source's, by what the source last said.
    fn is_sources(&self, dir: Node, name: &[u8]) -> bool {
        let Node::Source(id) = dir else {
            return false;
        };
        self.catalog.child(id, name).is_some_and(|child| {
            let kind = self.catalog.nodes.kind(child);
            !(self.counterpart(dir)).is_some_and(|own| self.hides(own, name, kind))
        })
    }

    /// The overlay's entries of `dir` after `offset`. They follow those of the source.
    pub fn list(&self, dir: Node, offset: u64) -> impl Iterator<Item = Listed> {
        let own = self.counterpart(dir);
        let after = move |offset| {
            let table = self.table.read();
            let (next_offset, row) = table.next_child(own?, offset)?;
            Some(Listed {
                number: row.id.0,
                name: row.place.as_ref()?.name.clone(),
                kind: row.kind,
                next_offset,
            })
        };
        let dots = match dir {
            Node::Own(id) => vec![(id.0, ".", 1), (self.parent_number(id), "..", 2)],
            Node::Source(_) => Vec::new(),
        };
        let dots = dots.into_iter().filter(move |dot| dot.2 > offset);
        let dots = dots.map(|(number, name, next_offset)| Listed {
            number,
            name: name.into(),
            kind: Kind::Directory,
            next_offset,
        });
        let entries = std::iter::successors(after(offset), move |last| after(last.next_offset));
        dots.chain(entries.filter(move |entry| !self.is_sources(dir, &entry.name)))
    }

    fn parent_number(&self, id: OwnId) -> u64 {
        let parent = self.table.read().place(id).map_or(id, |place| place.dir);
        let path = self.table.read().path(parent);
        let is_dir = |&id: &FileId| self.catalog.nodes.kind(id) == Kind::Directory;
        let step = |dir, name: &Vec<u8>| self.catalog.child(dir, name).filter(is_dir);
        let at_source = path.iter().try_fold(FileId::ROOT, step);
        at_source.map_or(parent.0, |id| id.0.into())
    }

    pub fn forget(self: &Arc<Self>, id: OwnId, lookups: u64) {
        let fewer = 0i64.saturating_sub_unsigned(lookups);
        let ended = self.table.write().count(id, fewer);
        if let Ok(Some(row)) = ended {
            self.discard(row);
        }
    }

    /// Frees a removed file in the background. If that fails, the next mount does it.
    fn discard(self: &Arc<Self>, row: Row) {
        let overlay = self.clone();
        self.content_pool.spawn(move || {
            overlay.close(row.id);
            let _ = overlay.disk.discard(row.id, row.kind);
            drop(row);
        });
    }
}
