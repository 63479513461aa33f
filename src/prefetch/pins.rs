//! A pin ends with its version, so that replaced files do not fill the cache for good.
//!
//! A file of which only the ctime has changed, as after a `chmod`, is pinned again.

use super::{Prefetcher, WarmOptions, WarmProgress};
use crate::{
    catalog::{Caller, FileId},
    fetch::Sample,
};
use anyhow::Result;
use foldhash::HashSet;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_secs(2);
/// Going through a large cache takes at most this share of the time.
const REST_FACTOR: u32 = 20;

impl Prefetcher {
    pub(super) async fn end_pins_now_and_then(self: Arc<Self>) {
        let mut rest = INTERVAL;
        loop {
            tokio::time::sleep(rest).await;
            let started = Instant::now();
            self.end_old_pins().await;
            rest = INTERVAL.max(started.elapsed() * REST_FACTOR);
        }
    }

    /// Unpins the versions that are known to have been replaced or deleted.
    pub async fn end_old_pins(self: &Arc<Self>) {
        if self.pins_checked_at.load(Relaxed) != self.fetcher.catalog.ended_versions() {
            self.check_pins().await;
        }
    }

    async fn check_pins(self: &Arc<Self>) {
        let (this, ended) = (self.clone(), self.fetcher.catalog.ended_versions());
        let to_pin = self.keeper.run(move || this.unpin_old_versions()).await;
        self.pins_checked_at.fetch_max(ended, Relaxed);
        if !to_pin.is_empty() {
            self.pin_in_background(to_pin);
        }
    }

    /// Returns the files that are to be pinned again.
    fn unpin_old_versions(&self) -> Vec<FileId> {
        let (catalog, cache) = (&self.fetcher.catalog, &self.fetcher.cache);
        let (nodes, mut old, mut to_pin) = (&catalog.nodes, HashSet::default(), Vec::new());
        for (key, id) in cache.pinned_versions() {
            if id == FileId::NONE {
                continue;
            }
            let latest = nodes.latest(nodes.origin(id));
            let current = (!nodes.is_detached(latest)).then(|| Sample::of(catalog, latest));
            match current {
                // It is being followed, and has no version yet.
                Some(None) => continue,
                Some(Some(current)) if current.key == key => continue,
                Some(Some(current)) => {
                    let before = nodes.attrs(id).unwrap_or_default();
                    let looks_unchanged = current.attrs.differs_in_ctime_alone(&before);
                    to_pin.extend(looks_unchanged.then(|| nodes.origin(id)));
                }
                None => {}
            }
            old.insert(key);
        }
        if !old.is_empty() {
            cache.unpin(&old);
            let (changed, kept) = (old.len(), to_pin.len());
            tracing::info!(
                "{changed} pinned files have changed or gone at the source; {kept} of them have \
                 the same size and mtime, and are fetched and pinned again"
            );
        }
        to_pin
    }

    fn pin_in_background(self: &Arc<Self>, files: Vec<FileId>) {
        let this = self.clone();
        tokio::spawn(async move {
            let options = WarmOptions {
                pin: true,
                ..WarmOptions::default()
            };
            let pinned = this.bring_to_disk(files, options, WarmProgress::default(), &|_| {});
            if let Err(error) = pinned.await {
                tracing::warn!("cannot pin the changed files again: {error:#}");
            }
        });
    }

    /// Asks the source about every pin, and ends those whose versions it no longer has.
    pub(super) async fn revalidate_pins(self: &Arc<Self>) -> Result<()> {
        let (catalog, cache) = (&self.fetcher.catalog, &self.fetcher.cache);
        let pinned = async || {
            let fetcher = self.fetcher.clone();
            let find = move || {
                fetcher.recognise_blocks();
                fetcher.cache.pinned_versions()
            };
            self.keeper.run(find).await
        };
        let (files, nameless): (Vec<_>, Vec<_>) = pinned()
            .await
            .into_values()
            .partition(|&id| id != FileId::NONE);
        catalog.confirm_all(files, catalog.now()).await?;
        // A pin with no saved name can only be shown to be old by learning every current version.
        let fetcher = self.fetcher.clone();
        let is_mixed = self.keeper.run(move || fetcher.cache.is_mixed());
        if !nameless.is_empty() && !catalog.is_frozen() && !is_mixed.await {
            let operator = Caller::operator(0);
            catalog
                .survey(&operator, FileId::ROOT, catalog.horizon(), &|_| {})
                .await?;
            let nameless = pinned()
                .await
                .into_iter()
                .filter(|pin| pin.1 == FileId::NONE);
            let old: HashSet<_> = nameless.map(|(key, _)| key).collect();
            cache.unpin(&old);
            if !old.is_empty() {
                tracing::warn!("unpinned {} files that the source no longer has", old.len());
            }
        }
        self.check_pins().await;
        Ok(())
    }
}
