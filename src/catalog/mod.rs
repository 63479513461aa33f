//! Names, attributes and versions, and how recently the source confirmed each.
//!
//! Nothing here asks the source anything unless a caller wants a name or a listing that is too old.

pub mod archive;
mod confirm;
mod guard;
mod kernel;
mod merge;
mod moves;
mod nodes;
mod resolve;
mod rights;
mod served;

pub use kernel::{DirLock, Invalidation, Lease, Unleased};
pub use nodes::{Binding, Bound, FileId, LONG_AGO, Moment, NEVER, Nodes, Notes};
pub use resolve::MAX_PATH_BYTES;
pub use rights::{Caller, Requester};
pub use served::{MAX_PAGED_BLOCKS, Served, digest};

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
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{runtime::Handle, time::Instant};

/// How many names that do not exist are remembered.
const ABSENT_NAMES: u64 = 16_384;
const MERGE_THREADS: usize = 16;
/// An invalidation can wait for a request, so there are enough that some never do.
const INVALIDATION_THREADS: usize = 256;
/// How many files are remembered to be changing, and for how long.
const CHANGING_FILES: u64 = 4096;
const CHANGING_FOR: Duration = Duration::from_secs(60);
/// A file that has changed this often is likely to change again before it settles.
pub const KEEPS_CHANGING: u32 = 2;
/// 2000-01-01, for what a store gives no date. A zip archive cannot hold one before 1980.
const UNDATED_NS: i64 = 946_684_800_000_000_000;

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
    merges: Pool,
    invalidations: Pool,
    runtime: Handle,
    clock: (Moment, Instant),
    changes: Counter,
    ended_versions: Counter,
    /// [`Catalog::recent_changes`] of each file, by its first row, and whether there ever were any.
    changing: moka::sync::Cache<FileId, u32>,
    has_changing: AtomicBool,
    resized_files: Counter,
    /// When any directory last lost rights.
    last_narrowed: AtomicU64,
    /// The sum of every directory's `unleased`.
    unleased: AtomicU32,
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
    /// The attributes that it had before each gain of rights that is not shown yet.
    widening: Mutex<Vec<Attrs>>,
    /// When it last lost rights.
    narrowed: AtomicU64,
    /// Requests that hold the kernel's lock on it while they wait, and cannot be made to let go.
    lock_holders: AtomicU32,
    /// Invalidations of names that have been sent to the kernel, and need that lock.
    lock_waiters: AtomicU32,
    /// While this is not 0, the kernel asks for its attributes at every path walk.
    unleased: AtomicU32,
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
            merges: Pool::new("catalog", MERGE_THREADS),
            invalidations: Pool::new("invalidate", INVALIDATION_THREADS),
            runtime: Handle::current(),
            clock: (started, Instant::now()),
            changes: Counter::default(),
            ended_versions: Counter::default(),
            has_changing: AtomicBool::new(false),
            changing: (moka::sync::Cache::builder().max_capacity(CHANGING_FILES))
                .time_to_live(CHANGING_FOR)
                .build(),
            resized_files: Counter::default(),
            last_narrowed: AtomicU64::new(NEVER),
            unleased: AtomicU32::new(0),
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
        let mut attrs = match (self.nodes.bound(id), self.ownership) {
            (None, Some(_)) if kind == Kind::Directory => Attrs::default(),
            (bound, _) => bound.map(|bound| Attrs {
                size: bound.visible_bytes(),
                ..bound.attrs
            })?,
        };
        attrs.kind = kind;
        self.restrict(id, &mut attrs);
        if let Some(ownership) = self.ownership {
            if attrs.mtime_ns == 0 {
                (attrs.mtime_ns, attrs.ctime_ns) = (UNDATED_NS, UNDATED_NS);
            }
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

    /// Grows whenever a version stops being the one that its name leads to.
    pub fn ended_versions(&self) -> u64 {
        self.ended_versions.get()
    }

    /// Grows whenever a file is found with another size, unless it is known to keep changing.
    pub fn resized_files(&self) -> u64 {
        self.resized_files.get()
    }

    /// How often the file has lately grown in place, or changed before it had settled. None unless
    /// it has lately done that or changed its size.
    pub fn recent_changes(&self, id: FileId) -> Option<u32> {
        let any = self.has_changing.load(Relaxed);
        any.then(|| self.changing.get(&self.nodes.origin(id)))?
    }

    fn note_changes(&self, id: FileId, count: u32) {
        let total = self.recent_changes(id).unwrap_or(0).saturating_add(count);
        self.changing.insert(self.nodes.origin(id), total);
        self.has_changing.store(true, Relaxed);
    }

    /// Whether the file can still change without its times showing it.
    pub fn is_unsettled(&self, attrs: &Attrs) -> bool {
        let directory = self.source.backend().directory();
        directory.is_some_and(|it| !it.settles_in(attrs, Duration::ZERO).is_zero())
    }

    /// Whether, when it was last revalidated, the file could change without its times showing it.
    pub fn was_unsettled(&self, id: FileId, attrs: &Attrs) -> bool {
        let ago = Duration::from_micros(self.now().saturating_sub(self.nodes.confirmed(id)));
        let directory = self.source.backend().directory();
        !self.is_frozen() && directory.is_some_and(|it| !it.settles_in(attrs, ago).is_zero())
    }

    /// Tells a directory source that its root is known to have entries, if it is.
    pub fn expect_root(&self) {
        if let Some(directory) = self.source.backend().directory()
            && let Some(root) = self.nodes.attrs(FileId::ROOT)
            && !self.with_children(FileId::ROOT, <[_]>::is_empty)
        {
            directory.expect_root(root);
        }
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
