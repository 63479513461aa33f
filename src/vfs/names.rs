//! Lookups and listings as the kernel wants them: with attributes, leases, and a count of what it holds.

use super::Vfs;
use crate::{
    catalog::{FileId, Lease},
    source::{Attrs, Error, Kind, Result},
};
use std::sync::atomic::Ordering::Relaxed;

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

impl Vfs {
    /// None if the source must be asked, which [`Vfs::lookup`] does.
    pub fn lookup_known(&self, dir: FileId, name: &[u8]) -> Option<Result<Entry>> {
        let found = self.catalog.known(dir, name, self.catalog.horizon())?;
        found.iter().for_each(|&id| self.catalog.renew_name(id));
        Some(found.and_then(|id| self.hold(id)))
    }

    pub async fn lookup(&self, dir: FileId, name: &[u8]) -> Result<Entry> {
        self.hold(self.catalog.lookup(dir, name).await?)
    }

    pub fn hold(&self, id: FileId) -> Result<Entry> {
        let attrs = self.catalog.shown(id).ok_or(Error::NotFound)?;
        self.held
            .fetch_add(self.catalog.nodes.hold(id).into(), Relaxed);
        let lease = self.catalog.lease(id);
        Ok(Entry { id, attrs, lease })
    }

    /// Gives a listed name to the kernel too, if that saves a lookup at little cost.
    pub fn hold_listed(&self, entry: &DirEntry<'_>) -> Option<Entry> {
        let is_fresh = self.catalog.nodes.confirmed(entry.id) >= self.catalog.horizon();
        let is_child = entry.next_offset > FIRST_OFFSET;
        let affordable = self.held.load(Relaxed) < HELD_FROM_LISTINGS;
        (is_child && is_fresh && affordable).then(|| self.hold(entry.id).ok())?
    }

    pub fn forget(&self, id: FileId, lookups: u64) {
        if self.catalog.nodes.forget(id, lookups) {
            let _ = self
                .held
                .fetch_update(Relaxed, Relaxed, |held| held.checked_sub(1));
        }
    }

    /// Whether a listing of `dir` from `offset` can be given without asking the source.
    pub fn can_list(&self, dir: FileId, offset: u64) -> bool {
        if offset == 0 {
            self.catalog.walk_ahead(dir);
        }
        let since = if offset == 0 {
            self.catalog.horizon()
        } else {
            crate::catalog::NEVER
        };
        self.catalog.is_listed(dir, since)
    }

    /// Gives `add` the entries of `dir` from `offset` on, until it returns false.
    pub fn list(&self, dir: FileId, offset: u64, mut add: impl FnMut(DirEntry<'_>) -> bool) {
        let nodes = &self.catalog.nodes;
        let dots = [(dir, &b"."[..], 1), (nodes.parent(dir), b"..", 2)];
        for (id, name, next_offset) in dots.into_iter().filter(|dot| dot.2 > offset) {
            let kind = Kind::Directory;
            if !add(DirEntry {
                id,
                name,
                kind,
                next_offset,
            }) {
                return;
            }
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
