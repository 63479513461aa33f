//! Paths and subtrees, for those who name many files at once: plans, passes, warm-up and refresh.
//!
//! A path never leads above the directory that it starts from, nor to what its caller may not read.

use super::{Caller, Catalog, FileId, Invalidation, LONG_AGO, Moment, rights::SEARCH};
use crate::source::{Error, Kind, Result};
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, FuturesOrdered},
};
use std::{collections::VecDeque, sync::Arc};

pub const MAX_PATH_BYTES: usize = 4095;
const MAX_SYMLINKS: usize = 40;
const PARALLEL_REQUESTS: usize = 64;

impl Catalog {
    /// Follows `path` from `base` through what is already known, however old. None if that is not enough.
    pub fn resolve_known(
        &self,
        caller: &Caller,
        base: FileId,
        path: &[u8],
    ) -> Option<Result<FileId>> {
        let step = |dir, name: Vec<u8>| match self.child(dir, &name) {
            Some(id) if self.is_usable(caller, id) => Some(Ok(id)),
            _ => self.known(dir, &name, self.horizon()),
        };
        let step = |dir, name| {
            let known = step(dir, name);
            std::future::poll_fn(move |_| {
                known.clone().map_or(std::task::Poll::Pending, Into::into)
            })
        };
        self.follow(caller, base, path, step).now_or_never()
    }

    /// Follows `path` from `base`. With `among_many`, unknown names are found by listing.
    pub async fn resolve(
        self: &Arc<Self>,
        caller: &Caller,
        base: FileId,
        path: &[u8],
        among_many: bool,
    ) -> Result<FileId> {
        let step = |dir, name: Vec<u8>| async move {
            if among_many && self.child(dir, &name).is_none() {
                // A directory that cannot be listed may still be searched.
                let _ = self.list_for_reader(dir).await;
            }
            match self.child(dir, &name) {
                Some(id) if self.is_usable(caller, id) => Ok(id),
                _ => self.lookup(dir, &name).await,
            }
        };
        self.follow(caller, base, path, step).await
    }

    /// Whether a path can go on through `id` without asking the source about it.
    fn is_usable(&self, caller: &Caller, id: FileId) -> bool {
        caller.is_operator && (self.nodes.kind(id) != Kind::Symlink || self.nodes.is_bound(id))
    }

    async fn follow<F: Future<Output = Result<FileId>>>(
        &self,
        caller: &Caller,
        base: FileId,
        path: &[u8],
        step: impl Fn(FileId, Vec<u8>) -> F,
    ) -> Result<FileId> {
        let (mut at, mut symlinks) = (base, 0);
        let (mut rest, mut start) = (std::borrow::Cow::Borrowed(path), 0);
        while start < rest.len() {
            let end = memchr::memchr(b'/', &rest[start..]).map_or(rest.len(), |len| start + len);
            let name = &rest[start..end];
            start = end + 1;
            if self.nodes.kind(at) != Kind::Directory || !self.permits(caller, at, SEARCH) {
                return Err(Error::NotFound);
            }
            at = match name {
                b"" | b"." => at,
                b".." if at != base => self.nodes.parent(at),
                _ if name == b".." || name.len() > 255 => return Err(Error::NotFound),
                _ => step(at, name.to_vec()).await?,
            };
            if self.nodes.kind(at) == Kind::Symlink {
                let target = self.nodes.attrs(at).unwrap_or_default().extra;
                symlinks += 1;
                if symlinks > MAX_SYMLINKS || target.first().is_none_or(|&byte| byte == b'/') {
                    return Err(Error::NotFound);
                }
                at = self.nodes.parent(at);
                (rest, start) = ([&target, &rest[end..]].concat().into(), 0);
            }
        }
        self.may_read(caller, at)
            .then_some(at)
            .ok_or(Error::NotFound)
    }

    /// Lists the subtree at `root` in parallel, and gives `visit` each directory's children in turn.
    /// It ends early if `visit` says so. A directory that the source will not list counts as empty.
    pub async fn walk<F: Future<Output = Result<bool>>>(
        self: &Arc<Self>,
        root: FileId,
        since: Moment,
        enters: impl Fn(FileId) -> bool,
        mut visit: impl FnMut(Vec<FileId>) -> F,
    ) -> Result<()> {
        let mut waiting = VecDeque::from([root]);
        let mut listing = FuturesOrdered::new();
        loop {
            while listing.len() < PARALLEL_REQUESTS
                && let Some(dir) = waiting.pop_front()
            {
                listing.push_back(self.list(dir, since).map(move |listed| (dir, listed)));
            }
            let children = match listing.next().await {
                None => return Ok(()),
                Some((dir, Err(Error::Denied(_)))) if dir != root => continue,
                Some((dir, listed)) => listed.map(|()| self.with_children(dir, <[_]>::to_vec))?,
            };
            let is_dir = |&id: &FileId| self.nodes.kind(id) == Kind::Directory;
            let dirs: Vec<FileId> = children.iter().copied().filter(is_dir).collect();
            if !visit(children).await? {
                return Ok(());
            }
            waiting.extend(dirs.into_iter().filter(|&dir| enters(dir)));
        }
    }

    /// Confirms each of `ids`, and returns those that still exist, as they are now.
    pub async fn confirm_all(
        self: &Arc<Self>,
        ids: Vec<FileId>,
        since: Moment,
    ) -> Result<Vec<FileId>> {
        let confirmed = stream::iter(ids).map(|id| async move {
            match self.confirm(id, since).await {
                Err(Error::NotFound | Error::Changed | Error::Denied(_)) => Ok(None),
                confirmed => confirmed.map(Some),
            }
        });
        let confirmed = confirmed.buffered(PARALLEL_REQUESTS * 2);
        let existing = confirmed.try_filter_map(|id| async move { Ok(id) });
        existing.try_collect().await
    }

    /// Learns every name and attribute beneath `root` that `caller` may read, and returns the files.
    pub async fn survey(
        self: &Arc<Self>,
        caller: &Caller,
        root: FileId,
        since: Moment,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Vec<FileId>> {
        let files = parking_lot::Mutex::new(Vec::new());
        let keep = |ids: Vec<FileId>| async {
            let mut ids = self.confirm_all(ids, since).await?;
            ids.retain(|&id| self.nodes.kind(id) == Kind::File && self.may_read(caller, id));
            let mut files = files.lock();
            files.extend(ids);
            progress(files.len());
            Ok(true)
        };
        keep(vec![root]).await?;
        if self.nodes.kind(root) == Kind::Directory {
            let enters = |dir| self.may_read(caller, dir);
            self.walk(root, since.max(LONG_AGO), enters, keep).await?;
        }
        Ok(files.into_inner())
    }

    /// Confirms now whatever is known at and beneath `path`, and waits for the kernel to hear of it.
    pub async fn refresh(
        self: &Arc<Self>,
        caller: &Caller,
        base: FileId,
        path: &[u8],
    ) -> Result<()> {
        let now = self.now();
        let step = |dir, name: Vec<u8>| async move {
            let existed = self.child(dir, &name).is_some();
            let found = self.confirm_name(dir, &name, now, false).await;
            self.kernel_told(&self.dir(dir)).await;
            match found {
                Err(Error::NotFound) if existed => Err(Error::Changed),
                found => found,
            }
        };
        let root = match self.follow(caller, base, path, step).await {
            // Finding that it has gone is a refresh that worked.
            Err(Error::Changed) => return Ok(()),
            root => self.confirm(root?, now).await?,
        };
        let mut dirs = vec![root];
        if self.nodes.kind(root) == Kind::Directory {
            let is_known = |dir| self.dirs.read().contains_key(&dir) && self.may_read(caller, dir);
            let known = parking_lot::Mutex::new(&mut dirs);
            let known = &known;
            self.walk(root, now, is_known, |mut ids| async move {
                ids.retain(|&id| self.nodes.is_bound(id));
                let ids = self.confirm_all(ids, now).await?;
                let is_dir = |&id: &FileId| self.nodes.kind(id) == Kind::Directory;
                known.lock().extend(ids.into_iter().filter(is_dir));
                Ok(true)
            })
            .await?;
        }
        let changed = dirs.iter().map(|&dir| Invalidation::Attrs(dir)).collect();
        self.tell_kernel(&self.dir(self.nodes.parent(root)), changed);
        dirs.push(self.nodes.parent(root));
        for dir in dirs {
            let state = self.dirs.read().get(&dir).cloned();
            if let Some(state) = state {
                self.kernel_told(&state).await;
            }
        }
        Ok(())
    }
}
