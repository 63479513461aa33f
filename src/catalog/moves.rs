//! Moves an inode to the version that its file has now, where no reader could tell or gain by it.

use super::{
    Binding, Bound, Catalog, FileId, Invalidation, Notes,
    confirm::absent_as_none,
    guard::{is_replaced, narrows},
    out_of_room,
};
use crate::source::{Attrs, Result};
use std::sync::Arc;

impl Catalog {
    /// Deals with a read of `id` that the source refused because the file has changed.
    ///
    /// If none of it has been served and its size is the same, it becomes the new version.
    /// Otherwise its name moves on without it.
    pub async fn recover(self: &Arc<Self>, id: FileId, read: Binding) -> Result<()> {
        let is_fixed = self.is_frozen() && self.source.backend().directory().is_none();
        let Some(old) = self
            .nodes
            .bound(id)
            .filter(|it| it.binding == read && !is_fixed)
        else {
            return Ok(());
        };
        let asked = self.now();
        let new = absent_as_none(self.source.stat(&self.nodes.path(id)).await)?;
        if let Some(new) = &new
            && (new.kind, new.size) == (old.attrs.kind, old.attrs.size)
            && new.version != old.attrs.version
        {
            if self.is_only_renumbered(id, &old.attrs, new).await? {
                let (inode, attrs) = (new.inode, old.attrs.clone());
                let set = self
                    .nodes
                    .set_attrs(id, &Attrs { inode, ..attrs }, old.notes);
                set.map_err(out_of_room)?;
            } else if !self.nodes.is_served(id) && self.may_move(id, &old.attrs, new).await? {
                let notes = notes_after(id, &old, new);
                if self
                    .nodes
                    .rebind(id, read, new, notes)
                    .map_err(out_of_room)?
                {
                    self.after_move(id);
                }
            }
        }
        if self.is_frozen() {
            return Ok(());
        }
        let dir = self.nodes.parent(id);
        let merged = self.apply_stat(dir, self.nodes.name(id), new, asked).await;
        self.kernel_told(&self.dir(dir)).await;
        merged
    }

    /// Whether whoever may have `id` open, as `old`, may be given the content of `new`.
    pub async fn may_move(self: &Arc<Self>, id: FileId, old: &Attrs, new: &Attrs) -> Result<bool> {
        let looks_unchanged = new.differs_in_ctime_alone(old);
        if self.is_frozen() {
            return Ok(looks_unchanged && !(self.mirrors_rights() && narrows(old, new)));
        }
        if looks_unchanged || !self.guards() {
            return Ok(true);
        }
        let revalidated = self
            .revalidate_above(self.nodes.parent(id), Some(new))
            .await;
        absent_as_none(revalidated)?;
        let is_elsewhere = self.nodes.is_detached(self.nodes.parent(id));
        Ok(!narrows(old, new) && !self.has_narrowed(id) && !is_elsewhere)
    }

    /// Moves a file that is being followed to `new`, which has all the bytes that were served. Its
    /// readers see `visible_bytes` of it. Unless it is `settled`, it is still followed afterwards.
    pub async fn move_on(
        self: &Arc<Self>,
        id: FileId,
        old: &Bound,
        new: &Attrs,
        visible_bytes: u64,
        settled: bool,
    ) -> Result<()> {
        let notes = Notes {
            visible_bytes: (visible_bytes != new.size).then_some(visible_bytes),
            ..notes_after(id, old, new)
        };
        if let Some(directory) = self.source.backend().directory() {
            let path = self.nodes.path(id);
            directory
                .carry_over(&path, &old.attrs.version, &new.version)
                .await;
        }
        let binding = self.nodes.move_on(id, new, notes).map_err(out_of_room)?;
        self.after_move(id);
        // The name gets a row of its own, which the cache can serve.
        if !self.is_frozen() && !self.nodes.is_gone(id) {
            absent_as_none(self.stat_row(id, self.now()).await)?;
        }
        if settled {
            self.nodes.set_following(id, binding, false);
        }
        Ok(())
    }

    /// Whether `new` is the content of `old` under another inode number. Two files can have the same
    /// size and times, so it is not if a directory above it was replaced.
    pub(super) async fn is_only_renumbered(
        self: &Arc<Self>,
        id: FileId,
        old: &Attrs,
        new: &Attrs,
    ) -> Result<bool> {
        let dir = self.nodes.parent(id);
        if !new.is_renumbered(old) {
            return Ok(false);
        }
        if self.is_frozen() {
            let was_replaced = |(id, new): &(FileId, Attrs)| {
                self.nodes
                    .attrs(*id)
                    .is_some_and(|old| is_replaced(&old, new))
            };
            return Ok(!self.stat_above(dir, false).await?.iter().any(was_replaced));
        }
        self.revalidate_above(dir, Some(new)).await?;
        Ok(!self.is_in_replaced_directory(id))
    }

    fn after_move(&self, id: FileId) {
        self.changes.add(1);
        self.ended_versions.add(1);
        self.tell_kernel_now(&Invalidation::Attrs(id));
    }
}

fn notes_after(id: FileId, old: &Bound, new: &Attrs) -> Notes {
    match narrows(&old.attrs, new) {
        true => Notes {
            narrowed_at: id.0,
            ..old.notes
        },
        false => old.notes,
    }
}
