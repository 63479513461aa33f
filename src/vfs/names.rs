//! Lookups and listings as the kernel wants them: with attributes, leases, and a count of what it holds.

use super::{Vfs, opening::Exposure};
use crate::{
    cache::blocks_of,
    catalog::{FileId, Lease, Moment},
    source::{Attrs, Error, Kind, Result},
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{sync::atomic::Ordering::Relaxed, time::Duration};

/// Each inode costs the kernel about a kilobyte, so listings stop handing them out past this many.
const HELD_FROM_LISTINGS: u64 = 256 << 10;
/// Offsets 1 and 2 are those of `.` and `..`.
const FIRST_OFFSET: u64 = 2;

/// A name that the kernel is about to hold.
pub struct Entry {
    pub id: FileId,
    pub attrs: Attrs,
    pub lease: Lease,
}

pub struct DirEntry<'a> {
    pub id: FileId,
    pub name: &'a [u8],
    pub kind: Kind,
    /// Where the listing goes on after this entry. It names the entry, not its position, so it
    /// stays right when the directory changes or the serving process restarts.
    pub next_offset: u64,
}

impl DirEntry<'static> {
    pub fn dot(dir: FileId) -> Self {
        Self {
            id: dir,
            name: b".",
            kind: Kind::Directory,
            next_offset: 1,
        }
    }
}

/// What a name leads to. The caller passes that to [`Vfs::hold`].
pub enum Lookup {
    Now(Result<FileId>),
    Later(BoxFuture<'static, Result<FileId>>),
}

impl Lookup {
    pub async fn finish(self) -> Result<FileId> {
        match self {
            Self::Now(found) => found,
            Self::Later(found) => found.await,
        }
    }
}

impl Vfs {
    pub fn lookup(&self, dir: FileId, name: &[u8], thread: u32) -> Lookup {
        let known = self.catalog.known(dir, name, self.catalog.horizon());
        let is_known = match known {
            Some(Ok(id)) if self.asks_again(self.exposure(id), thread) => true,
            Some(found) => {
                found.iter().for_each(|&id| self.catalog.renew_name(id));
                return Lookup::Now(found);
            }
            None => false,
        };
        let (catalog, name) = (self.catalog.clone(), name.to_vec());
        let found = async move {
            match is_known {
                true => catalog.lookup_now(dir, &name).await,
                false => catalog.lookup(dir, &name).await,
            }
        };
        Lookup::Later(found.boxed())
    }

    /// Gives `id` to the kernel, in answer to a lookup that `arrived` at that moment.
    pub fn hold(&self, id: FileId, arrived: Moment) -> Result<Entry> {
        let is_unleased = self.withholds_lease(self.exposure(id));
        let is_exact = is_unleased && self.catalog.nodes.confirmed(id) >= arrived;
        let mut entry = self.count_held(id, is_exact)?;
        if is_unleased {
            entry.lease.name = Duration::ZERO;
        }
        Ok(entry)
    }

    /// Gives a listed name to the kernel too, if that saves a lookup at little cost.
    pub fn hold_listed(&self, entry: &DirEntry<'_>) -> Option<Entry> {
        let (id, catalog) = (entry.id, &self.catalog);
        let is_fresh = catalog.nodes.confirmed(id) >= catalog.horizon();
        let is_child = entry.next_offset > FIRST_OFFSET;
        let affordable = self.held.load(Relaxed) < HELD_FROM_LISTINGS;
        // Whether it is cached would take too long to find out for each name of a walk.
        let exposure = || match entry.kind {
            Kind::File if catalog.mirrors_rights() || catalog.recent_changes(id).is_some() => {
                self.exposure(id)
            }
            Kind::File if !catalog.nodes.is_served(id) && !catalog.is_frozen() => {
                Exposure::Uncached
            }
            Kind::File if !catalog.nodes.is_leased(id) => self.exposure(id),
            _ => Exposure::None,
        };
        let is_given = is_child && is_fresh && affordable && !self.withholds_lease(exposure());
        is_given.then(|| self.count_held(id, false).ok())?
    }

    /// With `is_exact`, the source has been asked for the size since the open began.
    fn count_held(&self, id: FileId, is_exact: bool) -> Result<Entry> {
        let nodes = &self.catalog.nodes;
        let attrs = self.catalog.shown(id).ok_or(Error::NotFound)?;
        self.held.fetch_add(nodes.hold(id).into(), Relaxed);
        if !is_exact {
            nodes.mark_leased(id);
        }
        let lease = self.catalog.lease(id);
        Ok(Entry { id, attrs, lease })
    }

    pub fn forget(&self, id: FileId, lookups: u64) {
        let nodes = &self.catalog.nodes;
        if !nodes.forget(id, lookups) {
            return;
        }
        let _ = (self.held).fetch_update(Relaxed, Relaxed, |held| held.checked_sub(1));
        if let Some(bound) = nodes.bound(id).filter(|it| it.attrs.kind == Kind::File) {
            nodes.clear_served(id, blocks_of(0..bound.visible_bytes()).end);
            self.followed.lock().remove(&id);
        }
    }

    /// Whether a listing of `dir` from `offset` can be given without asking the source.
    pub fn can_list(&self, dir: FileId, offset: u64) -> bool {
        if offset == 0 {
            self.catalog.walk_ahead(dir);
        }
        let since = if offset < FIRST_OFFSET {
            self.catalog.horizon()
        } else {
            crate::catalog::NEVER
        };
        self.catalog.is_listed(dir, since)
    }

    /// Gives `add` the entries of `dir` from `offset` on, until it returns false.
    pub fn list(&self, dir: FileId, offset: u64, mut add: impl FnMut(DirEntry<'_>) -> bool) {
        let nodes = &self.catalog.nodes;
        let parent = DirEntry {
            name: b"..",
            next_offset: FIRST_OFFSET,
            ..DirEntry::dot(nodes.parent(dir))
        };
        let dots = [DirEntry::dot(dir), parent].into_iter();
        if !dots.filter(|dot| dot.next_offset > offset).all(&mut add) {
            return;
        }
        if nodes.is_detached(dir) {
            return;
        }
        self.catalog.with_children(dir, |children| {
            let first = match offset.saturating_sub(FIRST_OFFSET) {
                0 => 0,
                last => match nodes
                    .checked(last)
                    .filter(|&last| nodes.parent(last) == dir)
                {
                    Some(last) => self.catalog.index_after(children, last),
                    None => children.len(),
                },
            };
            children[first..].iter().all(|&id| {
                add(DirEntry {
                    id,
                    name: nodes.name(id),
                    kind: nodes.kind(id),
                    next_offset: u64::from(id.0) + FIRST_OFFSET,
                })
            })
        });
    }
}
