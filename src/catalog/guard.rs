//! Keeps other users from what a directory source would refuse them.
//!
//! The kernel checks each step of a path against attributes that it was given at different times.
//! The rule is that a user may read only what they could have read at one moment of the lifetime:
//!
//! - Nothing new is shown before the directories above it have been looked at again, and the
//!   kernel has been told of any that lost rights.
//! - A directory gains rights only after the kernel has dropped what it knew beneath it.
//! - What has rights that are in doubt is shown as the daemon's alone, until it is revalidated.
//! - An inode takes other content only if nobody has lost the right to it since it was made.

use super::{
    Catalog, FileId, Invalidation, Moment, NEVER, Requester, kernel::INVALIDATION_WAIT,
    merge::has_same_owners, rights::SEARCH,
};
use crate::source::{Attrs, Error, Kind, Result, grants_everyone};
use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// An NFS client keeps a directory's attributes for up to a minute. What changed within twice
/// that may be newer than they are.
const CLIENT_CACHE: Duration = Duration::from_secs(120);
/// A request may have passed the kernel's check this many microseconds before it arrives.
const IN_TRANSIT: Moment = 1_000_000;

/// Whether anyone may have a right under `old` that they lack under `new`.
pub(super) fn narrows(old: &Attrs, new: &Attrs) -> bool {
    let rights: &[u16] = match new.kind {
        Kind::Directory => &[0o4, 0o1],
        Kind::File => &[0o4],
        Kind::Symlink => &[],
    };
    rights.iter().any(|&right| {
        let is_public = new.mode & right << 6 != 0 && grants_everyone(new, right);
        !is_public && (!has_same_owners(old, new) || old.mode & !new.mode & (right * 0o111) != 0)
    })
}

pub(super) fn has_same_rights(a: &Attrs, b: &Attrs) -> bool {
    a.mode == b.mode && has_same_owners(a, b)
}

/// Whether another directory has taken the name.
pub(super) fn is_replaced(old: &Attrs, new: &Attrs) -> bool {
    new.inode.is_some() && !new.is_same_inode(old) && !new.is_renumbered(old)
}

impl Catalog {
    /// Whether the source has rights of its own, and other users read through the mount.
    pub fn mirrors_rights(&self) -> bool {
        let directory = self.source.backend().directory();
        directory.is_some_and(|directory| directory.mirrors_rights())
    }

    /// Whether the rule above is in force. A snapshot keeps the rights that it was made with.
    pub(super) fn guards(&self) -> bool {
        self.mirrors_rights() && !self.is_frozen() && self.invalidate.get().is_some()
    }

    pub(super) fn has_doubtful_rights(&self, id: FileId) -> bool {
        self.nodes.confirmed(id) == NEVER && self.guards()
    }

    /// Whether anyone has lost a right to `id`, or to a directory above it, since its row was made.
    pub(super) fn has_narrowed(&self, id: FileId) -> bool {
        self.nodes
            .notes_above(id)
            .any(|notes| notes.narrowed_at >= id.0)
    }

    /// Whether a directory above `id` has been replaced since its row was made.
    pub(super) fn is_in_replaced_directory(&self, id: FileId) -> bool {
        self.nodes
            .notes_above(id)
            .any(|notes| notes.replaced_at >= id.0)
    }

    /// Revalidates whichever of `dir` and the directories above it has other rights by now, or has
    /// been replaced. `found` is what the source has just shown in `dir`, unless that is a listing.
    pub(super) async fn revalidate_above(
        self: &Arc<Self>,
        dir: FileId,
        found: Option<&Attrs>,
    ) -> Result<()> {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let recently = now.saturating_sub(CLIENT_CACHE).as_nanos() as i64;
        let from_server = self.guards() && found.is_none_or(|found| found.ctime_ns > recently);
        for (id, new) in self.stat_above(dir, from_server).await? {
            let is_same = |old: Attrs| has_same_rights(&old, &new) && !is_replaced(&old, &new);
            if !self.nodes.attrs(id).is_some_and(is_same) || self.has_doubtful_rights(id) {
                self.stat_row(id, self.now()).await?;
            }
        }
        Ok(())
    }

    /// The rows from the root down to `dir`, each with what is at its path now.
    pub(super) async fn stat_above(
        &self,
        dir: FileId,
        from_server: bool,
    ) -> Result<Vec<(FileId, Attrs)>> {
        let mut rows: Vec<_> = self.nodes.ancestry_with_root(dir).collect();
        rows.reverse();
        let within = self.nodes.path_in(dir, b"-");
        let attrs = self.source.stat_above(&within, from_server).await?;
        Ok(rows.into_iter().zip(attrs).collect())
    }

    /// Called before `dir` gets `new` attributes. What was known beneath it was known under the old
    /// ones, and may have been closed since.
    pub(super) async fn before_widening(self: &Arc<Self>, dir: FileId, new: &Attrs) {
        let widens =
            |old: &Attrs| old.kind == Kind::Directory && old.kind == new.kind && narrows(new, old);
        let Some(old) = self.nodes.attrs(dir).filter(widens) else {
            return;
        };
        let (state, unleased) = (self.dir(dir), self.withhold_leases(dir));
        state.widening.lock().push(old.clone());
        let catalog = self.clone();
        let doubt = move || {
            let (nodes, mut waiting, mut told) = (&catalog.nodes, vec![dir], Vec::new());
            while let Some(dir) = waiting.pop() {
                let mut stale = Vec::new();
                for id in catalog.with_children(dir, <[_]>::to_vec) {
                    let was_leased = nodes.doubt(id) >= catalog.horizon() && nodes.is_held(id);
                    let is_dir = nodes.kind(id) == Kind::Directory;
                    waiting.extend(is_dir.then_some(id));
                    stale.extend(was_leased.then(|| match is_dir {
                        true => Invalidation::Attrs(id),
                        false => Invalidation::Name(dir, nodes.name(id).into()),
                    }));
                }
                if !stale.is_empty() {
                    let state = catalog.dir(dir);
                    catalog.tell_kernel(&state, stale);
                    told.push(state);
                }
            }
            told
        };
        let told = self.merges.run(doubt).await;
        let widened = self.runtime.spawn(async move {
            for state in told {
                state.all_told().await;
            }
            let mut widening = state.widening.lock();
            let own = widening.iter().position(|it| *it == old);
            own.map(|at| widening.remove(at));
            drop(unleased);
        });
        // The kernel may be waiting for the very request that found the change.
        let _ = tokio::time::timeout(INVALIDATION_WAIT, widened).await;
    }

    /// Takes from the attributes of `id` the rights that cannot be given yet.
    pub(super) fn restrict(&self, id: FileId, attrs: &mut Attrs) {
        if attrs.kind == Kind::Symlink || !self.guards() {
            return;
        }
        let may_be_widening = attrs.kind == Kind::Directory && self.unleased.load(SeqCst) != 0;
        let before = may_be_widening.then(|| self.dir(id).widening.lock().first().cloned());
        match before.flatten() {
            None if !self.has_doubtful_rights(id) => {}
            Some(old) if !narrows(&old, attrs) && !self.has_doubtful_rights(id) => {
                (attrs.uid, attrs.gid) = (old.uid, old.gid);
                (attrs.mode, attrs.extra) = (old.mode, old.extra);
            }
            _ => {
                attrs.uid = nix::unistd::geteuid().as_raw();
                (attrs.mode, attrs.extra) = (attrs.mode & 0o700, Vec::new());
            }
        }
    }

    /// Called once `dir` has lost rights.
    pub(super) fn after_narrowing(&self, dir: FileId, was_confirmed: Moment) {
        self.dir(dir).narrowed.store(self.now(), SeqCst);
        self.last_narrowed.store(self.now(), SeqCst);
        // With no lease running, this would only make the kernel discard the answer to the GETATTR
        // that found the change, and go on with the old rights.
        if was_confirmed >= self.horizon() {
            self.tell_kernel_now(&Invalidation::Attrs(dir));
        }
    }

    /// Checks again a request in `dir` that the kernel let through shortly before `arrived`, if
    /// rights have been lost since then. A listing needs to `read` the directory as well.
    pub fn recheck_rights(
        &self,
        dir: FileId,
        arrived: Moment,
        read: bool,
        requester: Requester,
    ) -> Result<()> {
        let since = arrived.saturating_sub(IN_TRANSIT).max(NEVER + 1);
        if self.last_narrowed.load(SeqCst) < since {
            return Ok(());
        }
        let caller = requester.caller();
        let path = self.nodes.ancestry_with_root(dir);
        let mut narrowed = path.filter(|&id| self.dir(id).narrowed.load(SeqCst) >= since);
        let is_allowed = narrowed.all(|id| match read && id == dir {
            true => self.may_read(&caller, id),
            false => self.permits(&caller, id, SEARCH),
        });
        (is_allowed.then_some(())).ok_or_else(|| Error::Denied("its directory was closed".into()))
    }
}
