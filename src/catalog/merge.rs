//! Applies what the source said to what is known. The later request wins, whichever is answered first.
//!
//! A file whose content may differ gets a new row. A directory keeps its row.

use super::{
    Bound, Catalog, FileId, Invalidation, Moment, Notes,
    guard::{has_same_rights, is_replaced, narrows},
};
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
                self.note_resize(old, new);
            }
            self.ended_versions.add(1);
            self.nodes.retire(old);
            // A lookup may have found the old row and not counted it yet, so always tell.
            stale.push(Invalidation::Name(dir, self.nodes.name(old).into()));
        }
        Ok(new)
    }

    fn is_same(&self, id: FileId, entry: &Entry<'_>) -> bool {
        if self.nodes.kind(id) != entry.kind {
            return false;
        }
        let Some((bound, new)) = self.nodes.bound(id).zip(entry.attrs.as_ref()) else {
            return true;
        };
        let old = &bound.attrs;
        if entry.kind == Kind::Directory {
            // A process that is inside the old directory never passed the rights of the new one.
            let may_be_closed = || narrows(old, new) || self.has_narrowed(id);
            return !(self.guards() && is_replaced(old, new) && may_be_closed());
        }
        let has_same_content = (old.size, &old.version) == (new.size, &new.version)
            || (new.is_same_inode(old) && new.has_same_size_and_times(old))
            || (new.is_renumbered(old) && !self.is_in_replaced_directory(id));
        // Whole-second times may not show a `chmod`.
        let keeps_rights =
            || !self.guards() || has_same_rights(old, new) || !self.nodes.is_held(id);
        has_same_content && !bound.binding.is_following() && keeps_rights()
    }

    /// The kernel is not told, unless rights are lost: its lease ends in time.
    fn update(&self, id: FileId, new: &Attrs, asked: Moment) -> io::Result<()> {
        match self.nodes.bound(id) {
            None => self.set_attrs(id, new, Notes::default())?,
            Some(old) if new.kind == Kind::Directory => self.update_directory(id, &old, new)?,
            // A store gives a file's time more exactly in a listing than in a HEAD, which is no change.
            Some(Bound { attrs, notes, .. }) => {
                let is_renumbered = new.inode.is_some() && !new.is_same_inode(&attrs);
                if is_renumbered || !has_same_rights(&attrs, new) {
                    // The cache knows the content by its first version.
                    let version = attrs.version;
                    self.set_attrs(
                        id,
                        &Attrs {
                            version,
                            ..new.clone()
                        },
                        notes,
                    )?;
                }
            }
        }
        self.nodes.set_confirmed(id, asked);
        Ok(())
    }

    fn update_directory(&self, id: FileId, old: &Bound, new: &Attrs) -> io::Result<()> {
        if old.attrs == *new {
            return Ok(());
        }
        let (mut notes, last_row) = (old.notes, self.nodes.len());
        let has_narrowed = self.guards() && narrows(&old.attrs, new);
        if has_narrowed {
            notes.narrowed_at = last_row;
        }
        if is_replaced(&old.attrs, new) && new.inode.is_some_and(|inode| !inode.is_stable) {
            notes.replaced_at = last_row;
        }
        self.set_attrs(id, new, notes)?;
        if has_narrowed {
            self.after_narrowing(id, self.nodes.confirmed(id));
        }
        Ok(())
    }

    fn set_attrs(&self, id: FileId, attrs: &Attrs, notes: Notes) -> io::Result<()> {
        self.changes.add(1);
        self.nodes.set_attrs(id, attrs, notes)
    }

    fn note_resize(&self, old: FileId, new: FileId) {
        let Some((before, now)) = self.nodes.bound(old).zip(self.nodes.attrs(new)) else {
            return;
        };
        // A row that was followed has its successor's size already.
        let was_followed = before.binding.is_following();
        if before.attrs.size != now.size || was_followed {
            let is_news = self.recent_changes(new).is_none() && !was_followed;
            self.resized_files.add(is_news.into());
            let grew_in_place = now.size > before.attrs.size && now.is_same_inode(&before.attrs);
            self.note_changes(new, grew_in_place.into());
        }
    }
}

pub(super) fn has_same_owners(a: &Attrs, b: &Attrs) -> bool {
    (a.uid, a.gid, &a.extra) == (b.uid, b.gid, &b.extra)
}
