//! Applies what the source said to what is known. The later request wins, whichever is answered first.
//!
//! A file whose content may differ gets a new row. A directory keeps its row.

use super::{Catalog, FileId, Invalidation, Moment};
use crate::source::{Attrs, Entry, Kind, Listing};
use std::{io, sync::atomic::Ordering::Relaxed};

impl Catalog {
    pub(super) fn merge_listing(
        &self,
        dir: FileId,
        listing: &Listing,
        asked: Moment,
    ) -> io::Result<()> {
        let state = self.dir(dir);
        let _changing = state.changing.lock();
        if self.nodes.listed(dir) > asked {
            return Ok(());
        }
        let before = state.children.read().clone();
        let mut before = before.into_iter().peekable();
        let mut children = Vec::with_capacity(listing.len());
        let mut stale = Vec::new();
        let mut entries = listing.iter().peekable();
        loop {
            let next_name = entries.peek().map(|entry| entry.name);
            let old = before.next_if(|&id| next_name.is_none_or(|n| self.nodes.name(id) <= n));
            let entry = entries.next_if(|e| old.is_none_or(|id| self.nodes.name(id) == e.name));
            if old.is_none() && entry.is_none() {
                break;
            }
            children.extend(self.merge(dir, old, entry, asked, &mut stale)?);
        }
        *state.children.write() = children;
        self.tell_kernel(&state, stale);
        self.nodes.set_listed(dir, asked);
        state.stats_since_listing.store(0, Relaxed);
        Ok(())
    }

    pub(super) fn merge_stat(
        &self,
        dir: FileId,
        name: &[u8],
        attrs: Option<Attrs>,
        asked: Moment,
    ) -> io::Result<()> {
        let state = self.dir(dir);
        let _changing = state.changing.lock();
        let place = self.search(&state.children.read(), name);
        let old = place.ok().map(|index| state.children.read()[index]);
        let entry = attrs.map(|attrs| Entry {
            name,
            kind: attrs.kind,
            attrs: Some(attrs),
        });
        let mut stale = Vec::new();
        let new = self.merge(dir, old, entry, asked, &mut stale)?;
        if new != old {
            let replaced = place.map_or_else(|index| index..index, |index| index..index + 1);
            state.children.write().splice(replaced, new);
        }
        if new.is_none() {
            self.absent.insert((dir, name.into()), asked);
        }
        self.tell_kernel(&state, stale);
        Ok(())
    }

    pub(super) fn merge_root(&self, attrs: Attrs, asked: Moment) -> io::Result<()> {
        let state = self.dir(FileId::ROOT);
        let _changing = state.changing.lock();
        self.update(FileId::ROOT, &attrs, asked)
    }

    /// Returns the row that the name leads to from now on.
    fn merge(
        &self,
        dir: FileId,
        old: Option<FileId>,
        entry: Option<Entry<'_>>,
        asked: Moment,
        stale: &mut Vec<Invalidation>,
    ) -> io::Result<Option<FileId>> {
        if old.is_some_and(|id| self.nodes.confirmed(id) > asked) {
            return Ok(old);
        }
        let mut new = None;
        if let Some(entry) = entry {
            let id = match old.filter(|&id| self.is_same(id, &entry)) {
                Some(id) => id,
                None => self.nodes.add(dir, entry.name, entry.kind)?,
            };
            if let Some(attrs) = &entry.attrs {
                self.update(id, attrs, asked)?;
            }
            new = Some(id);
        }
        if new != old {
            self.changes.add(1);
        }
        if let Some(old) = old.filter(|&old| new != Some(old)) {
            let is_file = |id| self.nodes.kind(id) == Kind::File;
            if let Some(new) = new.filter(|&new| is_file(new) && is_file(old)) {
                self.nodes.succeed(old, new);
            }
            self.nodes.retire(old);
            // A lookup may have found the old row and not counted it yet, so always tell.
            stale.push(Invalidation::Name(dir, self.nodes.name(old).into()));
        }
        Ok(new)
    }

    fn is_same(&self, id: FileId, entry: &Entry<'_>) -> bool {
        self.nodes.kind(id) == entry.kind
            && match (entry.kind, self.nodes.attrs(id), &entry.attrs) {
                (Kind::Directory, ..) | (_, None, _) | (_, _, None) => true,
                (_, Some(old), Some(new)) => old.size == new.size && old.version == new.version,
            }
    }

    /// The kernel is not told: its lease ends in time, and it would discard the answer to the very
    /// GETATTR that found the change.
    fn update(&self, id: FileId, new: &Attrs, asked: Moment) -> io::Result<()> {
        let old = self.nodes.attrs(id);
        // A store gives a file's time more exactly in a listing than in a HEAD, which is no change.
        let unchanged = old.as_ref().is_some_and(|old| match new.kind {
            Kind::Directory => old == new,
            _ => old.mode == new.mode && has_same_owners(old, new),
        });
        if !unchanged {
            self.nodes.set_attrs(id, new)?;
            self.changes.add(1);
        }
        self.nodes.set_confirmed(id, asked);
        Ok(())
    }
}

pub(super) fn has_same_owners(a: &Attrs, b: &Attrs) -> bool {
    (a.uid, a.gid, &a.extra) == (b.uid, b.gid, &b.extra)
}
