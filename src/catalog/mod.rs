//! Names, attributes and versions, and how recently the source confirmed each.
//!
//! Nothing here asks the source anything unless a caller wants a name or a listing that is too old.

pub mod archive;
mod confirm;
mod kernel;
mod merge;
mod nodes;
mod resolve;
mod rights;

pub use kernel::{Invalidation, Lease};
pub use nodes::{Binding, FileId, LONG_AGO, Moment, NEVER, Nodes};
pub use resolve::MAX_PATH_BYTES;
pub use rights::Caller;

use crate::{
    pool::Pool,
    source::{Attrs, Error, Kind, Source},
    stats::{CatalogStats, Counter},
};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use std::{
    fs::File,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64},
    },
    time::Duration,
};
use tokio::{runtime::Handle, time::Instant};

/// How many names that do not exist are remembered.
const ABSENT_NAMES: u64 = 16_384;
const BACKGROUND_THREADS: usize = 16;

/// How objects, which have no owner or mode of their own, are shown.
#[derive(Clone, Copy, Debug)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u16,
    pub dir_mode: u16,
}

#[derive(Clone, Copy, Debug)]
pub enum Lifetime {
    For(Duration),
    /// Each name is confirmed once in each mount.
    Indefinite,
    /// The names are a snapshot, and the source is never asked about them.
    Frozen,
}

pub struct Catalog {
    pub nodes: Nodes,
    pub source: Source,
    identity: String,
    lifetime: Lifetime,
    ownership: Option<Ownership>,
    dir_owner: OnceLock<u32>,
    dirs: RwLock<HashMap<FileId, Arc<Dir>>>,
    absent: moka::sync::Cache<(FileId, Vec<u8>), Moment>,
    stats_in_flight: Mutex<HashMap<(FileId, Vec<u8>), confirm::Request>>,
    invalidate: OnceLock<kernel::Invalidate>,
    pool: Pool,
    runtime: Handle,
    clock: (Moment, Instant),
    changes: Counter,
}

#[derive(Default)]
struct Dir {
    /// Sorted by name. Changed only under `changing`.
    children: RwLock<Vec<FileId>>,
    changing: Mutex<()>,
    listing: Mutex<Option<confirm::Request>>,
    /// Known to take more than one request to list.
    large: AtomicBool,
    stats_since_listing: AtomicU32,
    /// When a subdirectory was last waited for.
    child_wanted: AtomicU64,
    /// When the kernel was last told to drop every file of this directory.
    revoked: AtomicU64,
    /// Batches of invalidations that the kernel has not taken yet.
    invalidating: AtomicU32,
    invalidated: tokio::sync::Notify,
    vouching: AtomicBool,
}

impl Catalog {
    /// Takes over whatever an earlier serving process left in `memory`.
    pub fn open(
        source: Source,
        memory: File,
        lifetime: Lifetime,
        ownership: Option<Ownership>,
    ) -> io::Result<Arc<Self>> {
        let since_boot = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC)?;
        let started = LONG_AGO + 1 + Duration::from(since_boot).as_micros() as Moment;
        let catalog = Self {
            nodes: Nodes::open(memory)?,
            identity: source.backend().identity(),
            source,
            lifetime,
            ownership,
            dir_owner: OnceLock::new(),
            dirs: RwLock::default(),
            absent: moka::sync::Cache::new(ABSENT_NAMES),
            stats_in_flight: Mutex::default(),
            invalidate: OnceLock::new(),
            pool: Pool::new("catalog", BACKGROUND_THREADS),
            runtime: Handle::current(),
            clock: (started, Instant::now()),
            changes: Counter::default(),
        };
        catalog.rebuild_dirs();
        Ok(Arc::new(catalog))
    }

    pub fn now(&self) -> Moment {
        self.clock.0 + self.clock.1.elapsed().as_micros() as Moment
    }

    /// What was confirmed at or after this moment may be shown now.
    pub fn horizon(&self) -> Moment {
        self.horizon_at(4)
    }

    /// What was confirmed before this moment is about to expire, and worth confirming early.
    pub fn early_horizon(&self) -> Moment {
        self.horizon_at(3)
    }

    fn horizon_at(&self, quarters: u32) -> Moment {
        match self.lifetime {
            Lifetime::For(ttl) => {
                let age = Moment::try_from((ttl / 4 * quarters).as_micros()).unwrap_or(Moment::MAX);
                self.now().saturating_sub(age).max(LONG_AGO + 1)
            }
            Lifetime::Indefinite => LONG_AGO + 1,
            Lifetime::Frozen => NEVER,
        }
    }

    pub fn is_frozen(&self) -> bool {
        matches!(self.lifetime, Lifetime::Frozen)
    }

    /// What tells this source from every other.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The attributes that users see.
    pub fn shown(&self, id: FileId) -> Option<Attrs> {
        let kind = self.nodes.kind(id);
        let mut attrs = match (self.nodes.attrs(id), self.ownership) {
            (None, Some(_)) if kind == Kind::Directory => Attrs::default(),
            (attrs, _) => attrs?,
        };
        attrs.kind = kind;
        if let Some(ownership) = self.ownership {
            (attrs.uid, attrs.gid) = (ownership.uid, ownership.gid);
            attrs.mode = match kind {
                Kind::Directory => ownership.dir_mode,
                _ => ownership.file_mode,
            };
        }
        if kind == Kind::Directory
            && let Some(&owner) = self.dir_owner.get()
        {
            (attrs.uid, attrs.mode) = (owner, attrs.mode | 0o700);
        }
        Some(attrs)
    }

    /// Shows every directory as this user's, so that the kernel lets them create in it.
    pub fn give_directories_to(&self, uid: u32) {
        let _ = self.dir_owner.set(uid);
    }

    /// What `name` led to when it was last confirmed, however long ago.
    pub fn child(&self, dir: FileId, name: &[u8]) -> Option<FileId> {
        self.with_children(dir, |children| {
            Some(children[self.search(children, name).ok()?])
        })
    }

    /// Shows `visit` the known children of `dir`, sorted by name.
    pub fn with_children<T>(&self, dir: FileId, visit: impl FnOnce(&[FileId]) -> T) -> T {
        let known = self.dirs.read().get(&dir).cloned();
        match known {
            Some(dir) => visit(&dir.children.read()),
            None => visit(&[]),
        }
    }

    /// The index of the first of `children` whose name sorts after that of `id`.
    pub fn index_after(&self, children: &[FileId], id: FileId) -> usize {
        match self.search(children, self.nodes.name(id)) {
            Ok(index) => index + 1,
            Err(index) => index,
        }
    }

    /// Grows whenever a name or its attributes change.
    pub fn changes(&self) -> u64 {
        self.changes.get()
    }

    pub fn stats(&self) -> CatalogStats {
        let names = u64::from(self.nodes.len());
        let bytes = self.nodes.bytes() + names * size_of::<FileId>() as u64;
        CatalogStats { names, bytes }
    }

    fn search(&self, children: &[FileId], name: &[u8]) -> Result<usize, usize> {
        children.binary_search_by(|&child| self.nodes.name(child).cmp(name))
    }

    fn dir(&self, id: FileId) -> Arc<Dir> {
        let known = self.dirs.read().get(&id).cloned();
        known.unwrap_or_else(|| self.dirs.write().entry(id).or_default().clone())
    }

    /// Whether a listing confirms the files in it.
    pub fn lists_attrs(&self) -> bool {
        self.source.backend().lists_attrs()
    }

    fn rebuild_dirs(&self) {
        let nodes = &self.nodes;
        let mut by_parent: HashMap<FileId, Vec<FileId>> = HashMap::default();
        for id in nodes.ids().skip(1).filter(|&id| !nodes.is_gone(id)) {
            by_parent.entry(nodes.parent(id)).or_default().push(id);
        }
        for (dir, mut children) in by_parent {
            children.sort_by_key(|&id| nodes.name(id));
            // A process that died while replacing a name leaves both of its rows.
            children.dedup_by(|new, old| {
                let replaced = nodes.name(*new) == nodes.name(*old);
                if replaced {
                    nodes.retire(std::mem::replace(old, *new));
                }
                replaced
            });
            children.shrink_to_fit();
            *self.dir(dir).children.write() = children;
        }
    }
}

fn out_of_room(error: io::Error) -> Error {
    Error::Failed(format!("no room for more names: {error}"))
}
