//! How long the kernel may keep what it is told, and how it is told to stop.
//!
//! An epoch outlasts the metadata lifetime, so short leases on files would cost a lookup a sample.
//! Where a listing confirms files, they get endless leases, and their directory vouches for them:
//! its attributes expire instead, every path walk through it then asks for them, and the answer
//! waits until the kernel has dropped each name that changed.

use super::{
    Catalog, Dir, FileId, Lifetime, Moment,
    confirm::{CHEAP_PAGES, pages},
};
use crate::source::{Error, Kind, Result};
use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

const ENDLESS: Duration = Duration::from_secs(10 * 365 * 86_400);
/// How long what could not be confirmed is trusted before the source is tried again.
const OUTAGE_LEASE: Duration = Duration::from_secs(1);
/// An invalidation can wait for a stalled request in its directory, so no reader waits for it longer.
pub(super) const INVALIDATION_WAIT: Duration = Duration::from_secs(1);
const LOCK_POLL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub enum Invalidation {
    Name(FileId, Vec<u8>),
    Attrs(FileId),
    Pages(FileId),
}

pub(super) type Invalidate = Arc<dyn Fn(&Invalidation) + Send + Sync>;

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub name: Duration,
    pub attrs: Duration,
}

/// A request that holds the kernel's lock on a directory while it waits for the source. An
/// invalidation that queued for the lock would block every later lookup, so none is sent meanwhile.
pub struct DirLock(Arc<Dir>);

impl DirLock {
    /// Whether an invalidation got in before this was made, and now waits for the request.
    pub fn is_wanted(&self) -> bool {
        self.0.lock_waiters.load(SeqCst) != 0
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        self.0.lock_holders.fetch_sub(1, SeqCst);
    }
}

/// While this lives, every path walk through a directory asks for its attributes.
pub struct Unleased(Arc<Catalog>, Arc<Dir>);

impl Drop for Unleased {
    fn drop(&mut self) {
        self.1.unleased.fetch_sub(1, SeqCst);
        self.0.unleased.fetch_sub(1, SeqCst);
    }
}

impl Catalog {
    pub fn note_lock(&self, dir: FileId) -> DirLock {
        let state = self.dir(dir);
        state.lock_holders.fetch_add(1, SeqCst);
        DirLock(state)
    }

    pub fn end_lease(self: &Arc<Self>, dir: FileId) -> Unleased {
        let unleased = self.withhold_leases(dir);
        self.tell_kernel_now(&Invalidation::Attrs(dir));
        unleased
    }

    pub(super) fn withhold_leases(self: &Arc<Self>, dir: FileId) -> Unleased {
        let state = self.dir(dir);
        state.unleased.fetch_add(1, SeqCst);
        self.unleased.fetch_add(1, SeqCst);
        Unleased(self.clone(), state)
    }

    /// What is left of a `lease` on the attributes of `id` after [`Catalog::end_lease`].
    pub fn unless_ended(&self, id: FileId, lease: Duration) -> Duration {
        let has_ended = self.unleased.load(SeqCst) != 0
            && self.nodes.kind(id) == Kind::Directory
            && self.dir(id).unleased.load(SeqCst) != 0;
        if has_ended { Duration::ZERO } else { lease }
    }

    /// Sets how the kernel is told of changes, and tells it of any that an earlier process did not.
    pub fn connect(&self, invalidate: impl Fn(&Invalidation) + Send + Sync + 'static) {
        let _ = self.invalidate.set(Arc::new(invalidate));
        let nodes = &self.nodes;
        for id in nodes.ids() {
            // Dropping the name of a live directory would take the mounts beneath it too.
            let (dir, name) = (nodes.parent(id), || nodes.name(id));
            let is_dir = |id| nodes.kind(id) == Kind::Directory;
            if nodes.is_gone(id)
                && nodes.is_held(id)
                && !self.child(dir, name()).is_some_and(is_dir)
            {
                self.tell_kernel(&self.dir(dir), vec![Invalidation::Name(dir, name().into())]);
            }
        }
    }

    /// Has the kernel drop what it has cached of these files' content, in the background.
    pub fn drop_pages(&self, ids: impl Iterator<Item = FileId>) {
        let held = ids.filter(|&id| self.nodes.is_held(id) && self.nodes.kind(id) == Kind::File);
        self.tell_kernel(&Arc::default(), held.map(Invalidation::Pages).collect());
    }

    /// The lease for an entry that is about to be given to the kernel, and is already counted.
    pub fn lease(&self, id: FileId) -> Lease {
        let confirmed = self.nodes.confirmed(id);
        let own = self.time_left(confirmed);
        if self.nodes.kind(id) == Kind::Directory {
            let attrs = self
                .vouched(id)
                .map_or(Duration::ZERO, |at| self.time_left(at));
            let attrs = self.unless_ended(id, attrs);
            return Lease { name: own, attrs };
        }
        let dir = self.nodes.parent(id);
        let vouched_for = self.lists_attrs()
            && confirmed
                >= self
                    .nodes
                    .listed(dir)
                    .max(self.dir(dir).revoked.load(SeqCst));
        let name = if vouched_for { ENDLESS } else { own };
        let attrs = ENDLESS;
        Lease { name, attrs }
    }

    /// Confirms the name of `id` in the background if it is about to expire, so that a
    /// directory that readers keep walking through never makes them wait.
    pub fn renew_name(self: &Arc<Self>, id: FileId) {
        let since = self.early_horizon();
        if self.nodes.kind(id) == Kind::Directory && self.nodes.confirmed(id) < since {
            let catalog = self.clone();
            self.runtime
                .spawn(async move { catalog.confirm(id, since).await });
        }
    }

    /// The lease on the attributes of `id`, if they can be given without waiting.
    pub fn attrs_lease(self: &Arc<Self>, id: FileId) -> Option<Duration> {
        if self.nodes.kind(id) != Kind::Directory {
            return Some(ENDLESS);
        }
        let vouched = self.vouched(id).filter(|&at| at >= self.horizon())?;
        if vouched < self.early_horizon() && !self.dir(id).vouching.swap(true, SeqCst) {
            let catalog = self.clone();
            self.runtime.spawn(async move {
                let _ = catalog.vouch(id, catalog.early_horizon()).await;
                catalog.dir(id).vouching.store(false, SeqCst);
            });
        }
        Some(self.time_left(vouched))
    }

    /// Confirms what the attributes of `dir` stand for, and returns their lease.
    pub async fn confirm_attrs(self: &Arc<Self>, dir: FileId) -> Result<Duration> {
        let confirmed = async {
            self.vouch(dir, self.horizon()).await?;
            let vouched = self.vouched(dir);
            Ok(vouched.map_or(Duration::ZERO, |at| self.time_left(at)))
        };
        let cached = || self.shown(dir).map(|_| Ok(OUTAGE_LEASE));
        match self.or_cached(confirmed, cached).await {
            // A process may have its working directory here; only the name is gone.
            Err(Error::NotFound | Error::Changed) if dir != FileId::ROOT => Ok(Duration::ZERO),
            lease => lease,
        }
    }

    /// The moment that the attributes of `dir` vouch for, unless the kernel is behind on changes.
    fn vouched(&self, dir: FileId) -> Option<Moment> {
        if !self.lists_attrs() {
            return Some(self.nodes.confirmed(dir));
        }
        let state = self.dir(dir);
        let vouched = self.nodes.listed(dir).max(state.revoked.load(SeqCst));
        (state.invalidating.load(SeqCst) == 0).then_some(vouched)
    }

    async fn vouch(self: &Arc<Self>, dir: FileId, since: Moment) -> Result<()> {
        if !self.lists_attrs() {
            return self.confirm(dir, since).await.map(drop);
        }
        let state = self.dir(dir);
        if self.nodes.listed(dir).max(state.revoked.load(SeqCst)) < since {
            let pages = pages(&state);
            let worth_listing = if pages <= CHEAP_PAGES { 1 } else { pages };
            let is_listed = self.is_listed(dir, super::NEVER) && !self.nodes.is_detached(dir);
            if is_listed && self.held_files(&state, worth_listing).len() == worth_listing {
                self.list_beside_siblings(dir, since).await?;
            } else {
                self.revoke(dir, &state);
            }
        }
        self.kernel_told(&state).await;
        Ok(())
    }

    /// Takes every file of `dir` back from the kernel, so that each is confirmed when next opened.
    fn revoke(&self, dir: FileId, state: &Arc<Dir>) {
        state.invalidating.fetch_add(1, SeqCst);
        state.revoked.store(self.now(), SeqCst);
        let held = self.held_files(state, usize::MAX).into_iter();
        let names = held.map(|id| Invalidation::Name(dir, self.nodes.name(id).into()));
        self.tell_kernel(state, names.collect());
        finish_invalidation(state);
    }

    fn held_files(&self, dir: &Dir, most: usize) -> Vec<FileId> {
        let nodes = &self.nodes;
        let is_held_file = |&id: &FileId| nodes.is_held(id) && nodes.kind(id) != Kind::Directory;
        let children = dir.children.read();
        let held = children.iter().copied().filter(is_held_file);
        held.take(most).collect()
    }

    /// The lease ends once before the lifetime does, which prompts a confirmation in the background.
    fn time_left(&self, confirmed: Moment) -> Duration {
        let (horizon, early) = (self.horizon(), self.early_horizon());
        match self.lifetime {
            _ if confirmed < horizon => Duration::ZERO,
            Lifetime::For(ttl) => {
                let left = confirmed - if confirmed > early { early } else { horizon };
                Duration::from_micros(left).min(ttl)
            }
            Lifetime::Indefinite | Lifetime::Frozen => ENDLESS,
        }
    }

    /// For `Attrs` alone, which waits for no lock.
    pub(super) fn tell_kernel_now(&self, stale: &Invalidation) {
        self.invalidate
            .get()
            .inspect(|invalidate| invalidate(stale));
    }

    pub(super) fn tell_kernel(&self, dir: &Arc<Dir>, stale: Vec<Invalidation>) {
        let Some(invalidate) = self.invalidate.get().filter(|_| !stale.is_empty()) else {
            return;
        };
        let (invalidate, dir) = (invalidate.clone(), dir.clone());
        dir.invalidating.fetch_add(1, SeqCst);
        self.invalidations.spawn(move || {
            for stale in &stale {
                let needs_lock = matches!(stale, Invalidation::Name(..));
                while needs_lock && dir.lock_holders.load(SeqCst) != 0 {
                    std::thread::sleep(LOCK_POLL);
                }
                dir.lock_waiters.fetch_add(needs_lock.into(), SeqCst);
                invalidate(stale);
                dir.lock_waiters.fetch_sub(needs_lock.into(), SeqCst);
            }
            finish_invalidation(&dir);
        });
    }

    pub(super) async fn kernel_told(&self, dir: &Dir) {
        let _ = tokio::time::timeout(INVALIDATION_WAIT, dir.all_told()).await;
    }
}

impl Dir {
    /// Waits until the kernel has taken the invalidations that are under way.
    pub(super) async fn all_told(&self) {
        let told = self.invalidated.notified();
        if self.invalidating.load(SeqCst) != 0 {
            told.await;
        }
    }
}

fn finish_invalidation(dir: &Dir) {
    if dir.invalidating.fetch_sub(1, SeqCst) == 1 {
        dir.invalidated.notify_waiters();
    }
}
