//! Asks the source about a name or a directory, in the cheaper way, once for all who want it.
//!
//! Each function takes `since`: an answer will do if its request was sent at or after that moment.

use super::{Catalog, Dir, FileId, Moment, NEVER, guard::has_same_rights, out_of_room};
use crate::source::{Attrs, Error, Kind, Listing, Result};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// Names in one page of a store's listing.
const PAGE_NAMES: usize = 1000;
/// A directory of up to this many pages is listed again without weighing the cost.
pub(super) const CHEAP_PAGES: usize = 8;
/// Names looked up singly in a large directory of unknown size before it is listed.
const STATS_BEFORE_LISTING: usize = 32;
/// Past this many unanswered requests, an outage is not asked about names that are cached.
const STATS_IN_OUTAGE: usize = 256;
/// Predictors leave no more than this many requests unanswered: if no others are answered, and if some are.
const STATS_GIVEN_UP: [usize; 2] = [64, 640];
/// In an outage, a name whose request is this many microseconds old is not asked about again.
const UNANSWERED_AFTER: Moment = 2_000_000;
/// How long a request is waited for that the lifetime does not call for.
const EXTRA_STAT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);
/// Subdirectories listed ahead of a walker, and beside one that a reader had to wait for.
const SIBLINGS_AHEAD_OF_WALK: usize = 32;
const SIBLINGS_BESIDE_WAIT: usize = 8;
const SIBLINGS_SCANNED: usize = 256;
/// Two subdirectories wanted within this many microseconds suggest that more will be.
const SIBLING_INTERVAL: Moment = 2_000_000;

/// A request to the source that runs to its end whether or not anyone waits for it.
#[derive(Clone)]
pub(super) struct Request {
    asked: Moment,
    outcome: Shared<BoxFuture<'static, Result<()>>>,
}

impl Catalog {
    /// What `name` leads to, if that is known without asking.
    pub fn known(&self, dir: FileId, name: &[u8], since: Moment) -> Option<Result<FileId>> {
        // Its path may lead to another directory by now, with other rights.
        if self.nodes.is_detached(dir) {
            return Some(Err(Error::NotFound));
        }
        if let Some(id) = self.child(dir, name) {
            let fresh = self.nodes.is_bound(id) && self.nodes.confirmed(id) >= since;
            return fresh.then_some(Ok(id));
        }
        let absent = self.is_listed(dir, since)
            || (self.absent.get(&(dir, name.into()))).is_some_and(|asked| asked >= since);
        absent.then_some(Err(Error::NotFound))
    }

    pub fn is_listed(&self, dir: FileId, since: Moment) -> bool {
        self.is_frozen()
            || self.nodes.listed(dir) >= since.max(NEVER + 1)
            || self.nodes.is_detached(dir)
    }

    /// What `name` leads to, or what it last led to while the source is unreachable.
    pub async fn lookup(self: &Arc<Self>, dir: FileId, name: &[u8]) -> Result<FileId> {
        let cached = || self.known(dir, name, NEVER);
        if self.is_not_worth_asking(dir, name)
            && let Some(cached) = cached()
        {
            return cached;
        }
        let confirmed = self.confirm_name(dir, name, self.horizon(), true);
        self.or_cached(confirmed, cached).await
    }

    /// As [`Catalog::lookup`], but asks the source however recently the name was revalidated.
    pub async fn lookup_now(self: &Arc<Self>, dir: FileId, name: &[u8]) -> Result<FileId> {
        if !self.is_not_worth_asking(dir, name) {
            let answer = self.or_cached(self.stat(dir, name, self.now()), || Some(Ok(())));
            let _ = tokio::time::timeout(EXTRA_STAT_TIMEOUT, answer).await;
        }
        self.known(dir, name, NEVER).unwrap_or(Err(Error::NotFound))
    }

    /// As [`Catalog::confirm`], for a predictor. It gives up on a name in a part of the source that
    /// does not answer, but not in a whole outage, where the next name would fare no better.
    pub async fn confirm_unless_hung(self: &Arc<Self>, id: FileId, since: Moment) {
        let (source, started) = (&self.source, tokio::time::Instant::now());
        let may_give_up = || {
            let others_answer = source.has_answered_since(started);
            self.stats_in_flight.lock().len() <= STATS_GIVEN_UP[usize::from(others_answer)]
        };
        let hung = async {
            source.stalled().await;
            while !may_give_up() {
                tokio::time::sleep(EXTRA_STAT_TIMEOUT).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.confirm(id, since) => {}
            () = hung => {}
        }
    }

    /// Whether another request about a name would only hang as well, or add to too many that do.
    fn is_not_worth_asking(&self, dir: FileId, name: &[u8]) -> bool {
        let (hung, is_down) = (
            self.source.hung_requests(),
            self.source.outage().now_or_never(),
        );
        if hung == 0 && is_down.is_none() {
            return false;
        }
        let in_flight = self.stats_in_flight.lock();
        let is_old = |stat: &Request| stat.asked + UNANSWERED_AFTER < self.now();
        in_flight.len() > STATS_IN_OUTAGE && (is_down.is_some() || hung > STATS_IN_OUTAGE)
            || in_flight.get(&(dir, name.into())).is_some_and(is_old)
    }

    /// Makes the children of `dir` fit to show in a listing.
    pub async fn list_for_reader(self: &Arc<Self>, dir: FileId) -> Result<()> {
        let cached = || self.is_listed(dir, NEVER).then_some(Ok(()));
        self.or_cached(self.list(dir, self.horizon()), cached).await
    }

    /// Starts to list a directory that has never been listed, for a caller who will soon need many of its names.
    pub fn list_ahead(self: &Arc<Self>, dir: FileId) {
        if !self.is_listed(dir, NEVER) {
            self.start_listing(dir, false);
        }
    }

    /// Notes that `dir` is being listed by a reader, who may be walking its siblings.
    pub fn walk_ahead(self: &Arc<Self>, dir: FileId) {
        self.list_siblings(dir, SIBLINGS_AHEAD_OF_WALK, SIBLINGS_AHEAD_OF_WALK);
    }

    /// Prefers an answer from the source, but gives the cached one while none comes.
    pub(super) async fn or_cached<T>(
        &self,
        answer: impl Future<Output = Result<T>>,
        cached: impl Fn() -> Option<Result<T>>,
    ) -> Result<T> {
        let mut answer = std::pin::pin!(answer);
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = self.source.stalled() => match cached() {
                Some(cached) => return cached,
                None => answer.await,
            },
        };
        match answer {
            Err(Error::Unavailable(_) | Error::Throttled(_)) => cached().unwrap_or(answer),
            answer => answer,
        }
    }

    /// Confirms the name that `id` had, and returns what that leads to now.
    pub async fn confirm(self: &Arc<Self>, id: FileId, since: Moment) -> Result<FileId> {
        if id != FileId::ROOT {
            let (dir, name) = (self.nodes.parent(id), self.nodes.name(id));
            return self.confirm_name(dir, name, since, false).await;
        }
        if !self.nodes.is_bound(id) || self.nodes.confirmed(id) < since {
            self.stat(id, b"", since).await?;
        }
        Ok(id)
    }

    pub(super) async fn confirm_name(
        self: &Arc<Self>,
        dir: FileId,
        name: &[u8],
        since: Moment,
        reader_waits: bool,
    ) -> Result<FileId> {
        if let Some(known) = self.known(dir, name, since) {
            return known;
        }
        if self.lists_attrs() {
            let state = self.dir(dir);
            let was_listed = self.is_listed(dir, NEVER);
            let pages = pages(&state);
            let listing = match was_listed {
                true if pages <= CHEAP_PAGES => Some(self.start_listing(dir, false)),
                false if !state.large.load(Relaxed) => Some(self.start_listing(dir, true)),
                _ => None,
            };
            if let Some(listing) = listing {
                if reader_waits {
                    self.list_siblings(dir, SIBLINGS_BESIDE_WAIT, SIBLINGS_SCANNED);
                }
                listing.outcome.await?;
                if let Some(known) = self.known(dir, name, since) {
                    return known;
                }
            }
            // Single names cost a request each. Once they have cost a good part of what the
            // listing would, more are likely to follow.
            let stats = state.stats_since_listing.fetch_add(1, Relaxed) as usize;
            if stats >= (pages / 4).max(if was_listed { 0 } else { STATS_BEFORE_LISTING }) {
                self.start_listing(dir, false);
            }
        }
        self.stat(dir, name, since).await?;
        // The answer showed that another directory has taken this one's path.
        if self.nodes.is_detached(dir) {
            return Err(Error::Changed);
        }
        self.child(dir, name).ok_or(Error::NotFound)
    }

    pub async fn list(self: &Arc<Self>, dir: FileId, since: Moment) -> Result<()> {
        while !self.is_listed(dir, since) {
            self.start_listing(dir, false).outcome.await?;
        }
        Ok(())
    }

    /// Lists a directory that readers are using, and a few of its siblings with it.
    pub(super) async fn list_beside_siblings(
        self: &Arc<Self>,
        dir: FileId,
        since: Moment,
    ) -> Result<()> {
        if !self.is_listed(dir, self.horizon()) {
            self.list_siblings(dir, SIBLINGS_BESIDE_WAIT, SIBLINGS_SCANNED);
        }
        self.list(dir, since).await
    }

    /// Asks the source about the name that `id` had.
    pub(super) fn stat_row(
        self: &Arc<Self>,
        id: FileId,
        since: Moment,
    ) -> BoxFuture<'_, Result<()>> {
        self.stat(self.nodes.parent(id), self.nodes.name(id), since)
            .boxed()
    }

    /// An empty name stands for the root.
    async fn stat(self: &Arc<Self>, dir: FileId, name: &[u8], since: Moment) -> Result<()> {
        let key = (dir, name.to_vec());
        let request = {
            let mut in_flight = self.stats_in_flight.lock();
            match in_flight.get(&key).filter(|stat| stat.asked >= since) {
                Some(request) => request.clone(),
                None => {
                    let (catalog, asked, own_key) = (self.clone(), self.now(), key.clone());
                    let request = self.spawn(asked, async move {
                        let outcome = catalog.run_stat(dir, &own_key.1, asked).await;
                        let mut in_flight = catalog.stats_in_flight.lock();
                        if in_flight.get(&own_key).is_some_and(|r| r.asked == asked) {
                            in_flight.remove(&own_key);
                        }
                        outcome
                    });
                    in_flight.insert(key, request.clone());
                    request
                }
            }
        };
        request.outcome.await
    }

    async fn run_stat(self: &Arc<Self>, dir: FileId, name: &[u8], asked: Moment) -> Result<()> {
        let answer = self.source.stat(&self.nodes.path_in(dir, name)).await;
        if !name.is_empty() {
            return self
                .apply_stat(dir, name, absent_as_none(answer)?, asked)
                .await;
        }
        let root = answer?;
        if self.guards() {
            self.before_widening(dir, &root).await;
        }
        self.merge_root(root, asked).map_err(out_of_room)
    }

    /// Merges what the source said of a name, once the directories above it bear it out.
    pub(super) async fn apply_stat(
        self: &Arc<Self>,
        dir: FileId,
        name: &[u8],
        attrs: Option<Attrs>,
        asked: Moment,
    ) -> Result<()> {
        if let Some(new) = attrs.as_ref().filter(|new| new.inode.is_some()) {
            let id = self.child(dir, name);
            let old = id.and_then(|id| self.nodes.attrs(id));
            let is_news = |old: &Attrs| old.version != new.version || !has_same_rights(old, new);
            let is_renumbered = |old: &Attrs| new.is_renumbered(old) && !new.is_same_inode(old);
            if (self.guards() && old.as_ref().is_none_or(is_news))
                || (new.kind == Kind::File && old.as_ref().is_some_and(is_renumbered))
            {
                self.revalidate_above(dir, Some(new)).await?;
            }
            if let Some(id) = id.filter(|_| self.guards()) {
                self.before_widening(id, new).await;
            }
        }
        (self.merge_stat(dir, name, attrs, asked)).map_err(out_of_room)
    }

    /// A directory has one listing under way at most, which may be older than the caller needs.
    fn start_listing(self: &Arc<Self>, dir: FileId, if_small: bool) -> Request {
        let state = self.dir(dir);
        let mut running = state.listing.lock();
        if let Some(request) = &*running {
            return request.clone();
        }
        let catalog = self.clone();
        let request = self.spawn(self.now(), async move {
            let outcome = catalog.run_listing(dir, if_small).await;
            catalog.dir(dir).listing.lock().take();
            outcome
        });
        running.insert(request).clone()
    }

    async fn run_listing(self: &Arc<Self>, dir: FileId, if_small: bool) -> Result<()> {
        let (path, asked) = (self.nodes.path(dir), self.now());
        let answer = match if_small {
            true => self.source.list_if_small(&path).await,
            false => self.source.list(&path).await.map(Some),
        };
        let listing = match answer {
            Err(Error::NotFound) if dir != FileId::ROOT => Listing::default(),
            Ok(None) => {
                self.dir(dir).large.store(true, Relaxed);
                return Ok(());
            }
            answer => answer?.unwrap_or_default(),
        };
        if self.guards() {
            absent_as_none(self.revalidate_above(dir, None).await)?;
        }
        let (catalog, large) = (self.clone(), listing.len() > CHEAP_PAGES * PAGE_NAMES);
        let merge = move || catalog.merge_listing(dir, &listing, asked);
        let merged = match large {
            true => self.merges.run(merge).await,
            false => merge(),
        };
        merged.map_err(out_of_room)
    }

    /// Lists up to `count` of the `scanned` names after `dir`, if its siblings are in demand.
    fn list_siblings(self: &Arc<Self>, dir: FileId, count: usize, scanned: usize) {
        let (parent, now, since) = (self.nodes.parent(dir), self.now(), self.horizon());
        let last_wanted = self.dir(parent).child_wanted.swap(now, Relaxed);
        if dir == FileId::ROOT || last_wanted == NEVER || last_wanted + SIBLING_INTERVAL < now {
            return;
        }
        let siblings: Vec<FileId> = self.with_children(parent, |children| {
            let (before, after) = children.split_at(self.index_after(children, dir));
            let following = after.iter().chain(before).take(scanned).copied();
            let is_dir = |&id: &FileId| id != dir && self.nodes.kind(id) == Kind::Directory;
            following.filter(is_dir).collect()
        });
        let wanted = siblings
            .into_iter()
            .filter(|&id| !self.is_listed(id, since) && self.dir(id).listing.lock().is_none());
        // Only a walker is sure to want a directory whatever its size.
        let is_walk = count == scanned;
        for id in wanted.take(count) {
            let state = self.dir(id);
            if is_walk || (pages(&state) <= CHEAP_PAGES && !state.large.load(Relaxed)) {
                self.start_listing(id, !is_walk && !self.is_listed(id, NEVER));
            }
        }
    }

    fn spawn(
        &self,
        asked: Moment,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Request {
        let stopped = |_| Err(Error::Unavailable("the daemon is stopping".into()));
        let task = self.runtime.spawn(work);
        let outcome = task.map(move |joined| joined.unwrap_or_else(stopped));
        let outcome = outcome.boxed().shared();
        Request { asked, outcome }
    }
}

/// The requests that listing a directory took last time.
pub(super) fn pages(dir: &Dir) -> usize {
    dir.children.read().len() / PAGE_NAMES + 1
}

pub(super) fn absent_as_none<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Error::NotFound) => Ok(None),
        answer => answer.map(Some),
    }
}
