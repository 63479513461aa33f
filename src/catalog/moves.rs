//! Moves an inode to the version that its file has now, where no reader could tell or gain by it.

use super::{
    Binding, Bound, Catalog, FileId, Invalidation, Lifetime, Notes, Requester,
    confirm::absent_as_none,
    guard::{has_same_rights, is_replaced, narrows},
    out_of_room,
    rights::{READ, SEARCH},
};
use crate::source::{Attrs, Result};
use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// For the kernel's rounding of a lease, and for two hosts' clocks.
const LEASE_MARGIN: Duration = Duration::from_secs(2);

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
        if self.was_unsettled(id, &old.attrs) {
            self.note_changes(id, super::KEEPS_CHANGING);
        }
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
            } else if !self.nodes.is_served(id) && self.may_move(id, &old.attrs, new, None).await? {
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

    /// Whether whoever may have `id` open, as `old`, may be given the content of `new` now that
    /// `reader` wants it.
    pub async fn may_move(
        self: &Arc<Self>,
        id: FileId,
        old: &Attrs,
        new: &Attrs,
        reader: Option<Requester>,
    ) -> Result<bool> {
        let (dir, looks_unchanged) = (self.nodes.parent(id), new.differs_in_ctime_alone(old));
        let has_narrowed = if self.is_frozen() {
            // With nothing to compare, something must explain the ctime other than a rewrite.
            let is_explained = self.nodes.is_served(id)
                || !has_same_rights(old, new)
                || new
                    .inode
                    .is_some_and(|inode| inode.may_be_linked_or_migrated);
            let closed = |old: &Attrs, new: &Attrs| self.mirrors_rights() && narrows(old, new);
            if !looks_unchanged || !is_explained || self.any_above(dir, closed).await? {
                return Ok(false);
            }
            closed(old, new)
        } else if self.guards() {
            absent_as_none(self.revalidate_above(dir, Some(new)).await)?;
            narrows(old, new) || self.has_narrowed(id) || self.nodes.is_detached(dir)
        } else {
            false
        };
        if !has_narrowed || !looks_unchanged {
            return Ok(!has_narrowed);
        }
        // A descriptor from before the change could read the file at the source as well.
        if !self.may_have_been_opened_since(id, new.ctime_ns) {
            return Ok(true);
        }
        let Some(caller) = reader.map(Requester::caller) else {
            return Ok(false);
        };
        let may = |attrs: &Attrs, right| caller.is_operator || caller.may(attrs, right);
        Ok(may(new, READ) && !self.any_above(dir, |_, new| !may(new, SEARCH)).await?)
    }

    /// Whether `id` may have been opened, with no question to the source, after a time of the source's.
    pub fn may_have_been_opened_since(&self, id: FileId, time_ns: i64) -> bool {
        let Lifetime::For(lifetime) = self.lifetime else {
            return self.nodes.is_leased(id);
        };
        let time = UNIX_EPOCH + Duration::from_nanos(time_ns.max(0) as u64);
        let since_change = SystemTime::now().duration_since(time).unwrap_or_default();
        let since_lease =
            Duration::from_micros(self.now().saturating_sub(self.nodes.confirmed(id)));
        self.nodes.is_leased(id)
            && since_lease < lifetime.saturating_add(since_change + LEASE_MARGIN)
    }

    /// Whether `test` holds for the known and the present attributes of `dir` or a directory above it.
    async fn any_above(&self, dir: FileId, test: impl Fn(&Attrs, &Attrs) -> bool) -> Result<bool> {
        let above = self.stat_above(dir, self.mirrors_rights()).await?;
        Ok(above
            .iter()
            .any(|(id, new)| self.nodes.attrs(*id).is_some_and(|old| test(&old, new))))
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
        if !self.is_frozen() {
            self.nodes.clear_leased(id);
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
            return Ok(!self.any_above(dir, is_replaced).await?);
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
