//! Turns an order's paths into a plan. Prefetch starts with the first few, while the rest are
//! still being looked up.

use super::{Item, Prefetcher, order::Order, plan::Label, wire};
use crate::{
    cache::pages_of,
    catalog::{Caller, FileId},
    source::Kind,
};
use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::{sync::Arc, time::Duration};
use tokio::{sync::watch, time::Instant};

/// How long the caller waits to hear of missing paths, once any path has been found.
const PATIENCE: Duration = Duration::from_millis(300);
/// A batch that takes longer than this has asked the source.
const WAITED: Duration = Duration::from_millis(5);
const EXAMPLES: usize = 5;
/// Entries in the first batch and in the largest.
const BATCH: (usize, usize) = (PARALLEL_LOOKUPS, 2048);
const PARALLEL_LOOKUPS: usize = 128;
/// A shorter order is looked up name by name, since its directories may be huge.
const LIST_FROM_ENTRIES: u32 = 256;
const STAT_FIRST_ENTRIES: u64 = 2048;

/// How far the paths of an order have been found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub paths: u64,
    pub missing: u64,
    pub examples: Vec<String>,
    pub resolved: bool,
    #[serde(skip)]
    found: u64,
}

impl Receipt {
    pub fn miss(&mut self, path: &[u8]) {
        self.missing += 1;
        if self.examples.len() < EXAMPLES {
            self.examples.push(String::from_utf8_lossy(path).into());
        }
    }

    pub fn nothing_found(&self) -> anyhow::Error {
        let example = self.examples.first().map_or("", String::as_str);
        anyhow::anyhow!(
            "none of the {} paths is in the dataset; the first is {example:?}",
            self.paths
        )
    }
}

impl Prefetcher {
    /// Adds the plan in `body`, whose paths start from `base`.
    pub async fn plan(
        self: &Arc<Self>,
        caller: Caller,
        base: FileId,
        name: Option<String>,
        body: bytes::Bytes,
    ) -> Result<Receipt> {
        let (report, mut reports) = watch::channel(Receipt::default());
        let prefetcher = self.clone();
        let mut intake = tokio::spawn(async move {
            prefetcher
                .take_in(&caller, base, name, &body, &report)
                .await
        });
        let found_some = async {
            tokio::time::sleep(PATIENCE).await;
            let found = reports
                .wait_for(|receipt| receipt.found > 0)
                .await
                .map(|r| r.clone());
            match found {
                Ok(receipt) => receipt,
                Err(_) => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            receipt = &mut intake => receipt?,
            receipt = found_some => Ok(receipt),
            () = self.fetcher.catalog.source.outage() => Ok(reports.borrow().clone()),
        }
    }

    async fn take_in(
        &self,
        caller: &Caller,
        base: FileId,
        name: Option<String>,
        body: &[u8],
        report: &watch::Sender<Receipt>,
    ) -> Result<Receipt> {
        let (nodes, uid) = (&self.fetcher.catalog.nodes, caller.uid);
        let epoch_ends = wire::epoch_ends(body)?;
        let len = epoch_ends.last().copied().unwrap_or(0);
        let mut receipt = Receipt {
            paths: len.into(),
            ..Receipt::default()
        };
        report.send_replace(receipt.clone());
        let (mut entries, mut batch_len) = (wire::entries(body), BATCH.0);
        let (mut id, mut items, mut earlier) = (None, Vec::new(), Vec::new());
        while !receipt.resolved {
            let batch: Vec<_> = entries.by_ref().take(batch_len).collect();
            // Where a listing gives no versions, the first files need a stat each in any case.
            let is_past_start = receipt.found + receipt.missing >= STAT_FIRST_ENTRIES;
            let among_many =
                len >= LIST_FROM_ENTRIES && (is_past_start || self.fetcher.catalog.lists_attrs());
            let started = Instant::now();
            let found = self.find_all(caller, base, &batch, among_many, true).await;
            for (entry, found) in batch.iter().zip(found) {
                if found == Some(FileId::NONE) {
                    receipt.found += 1;
                    items.push(Item::MISSING);
                    continue;
                }
                let file = found
                    .filter(|&id| nodes.kind(id) == Kind::File)
                    .map(|id| nodes.origin(id));
                match file {
                    Some(file) => {
                        receipt.found += 1;
                        if !among_many && u64::from(len) > STAT_FIRST_ENTRIES {
                            self.fetcher.catalog.list_ahead(nodes.parent(file));
                        }
                    }
                    None => receipt.miss(entry.path),
                }
                items.push(match (file, entry.bytes.clone().map(pages_of)) {
                    (None, _) => Item::MISSING,
                    (Some(file), None) => Item::whole(file),
                    (Some(file), Some(pages)) => Item::of_pages(file, pages),
                });
            }
            // Prefetch must not run dry behind a long batch of slow lookups.
            let waited = started.elapsed() > WAITED;
            batch_len = if waited {
                BATCH.0
            } else {
                (batch_len * 2).min(BATCH.1)
            };
            receipt.resolved = receipt.found + receipt.missing == receipt.paths;
            // An order of which nothing exists must not replace a plan that works.
            // Nothing is evicted for a plan that is only partly known, so a short one comes in whole
            // unless it has to wait for the source.
            let is_due = receipt.resolved || items.len() >= BATCH.1 * 4 || waited;
            if receipt.found > 0 && is_due {
                let plans = &mut self.predictors.lock().plans;
                let id = match id {
                    Some(id) => id,
                    None => {
                        if let Some(old) = name.as_deref().and_then(|name| plans.by_name(uid, name))
                        {
                            earlier.extend(old.order.sample(old.order.epoch(0)));
                        }
                        let label = Label {
                            uid,
                            name: name.clone(),
                            ..Label::default()
                        };
                        *id.insert(plans.add(
                            label,
                            Order::new(epoch_ends.clone()),
                            Instant::now(),
                        )?)
                    }
                };
                let Some(plan) = plans.by_id(id) else {
                    break;
                };
                plan.order.extend(&std::mem::take(&mut items), nodes);
                (plan.label.missing, plan.label.examples) =
                    (receipt.missing, receipt.examples.clone());
                plan.pace.note(Instant::now());
                if receipt.resolved {
                    let (order, last) = (&plan.order, epoch_ends.len() - 1);
                    if last > 0 {
                        earlier = order.sample(order.epoch(last - 1)).collect();
                    }
                    plan.label.rotates = order.drops_most_of(earlier.drain(..), order.epoch(last));
                    plans.changed = true;
                }
            }
            self.fetcher.wake.notify_one();
            report.send_replace(receipt.clone());
            tokio::task::yield_now().await;
        }
        match receipt.found {
            0 => bail!(
                "{} (a line is a bare PATH, or PATH<TAB>OFFSET<TAB>LENGTH)",
                receipt.nothing_found()
            ),
            _ => Ok(receipt),
        }
    }

    /// What each entry's path leads to, if it exists and `caller` may read it. With `skips_hung`,
    /// the few that lie in a part of the source that does not answer lead to `FileId::NONE`.
    pub(super) async fn find_all(
        &self,
        caller: &Caller,
        base: FileId,
        entries: &[wire::Entry<'_>],
        among_many: bool,
        skips_hung: bool,
    ) -> Vec<Option<FileId>> {
        let catalog = &self.fetcher.catalog;
        let known = entries
            .iter()
            .map(|entry| catalog.resolve_known(caller, base, entry.path));
        let mut found: Vec<_> = known.collect();
        for gives_up in [skips_hung, false] {
            let unknown: Vec<usize> = (0..found.len()).filter(|&at| found[at].is_none()).collect();
            let mut asked = stream::iter(unknown)
                .map(|at| async move {
                    tokio::select! {
                        biased;
                        id = catalog.resolve(caller, base, entries[at].path, among_many) => (at, Some(id)),
                        () = catalog.source.stalled(), if gives_up => (at, None),
                    }
                })
                .buffer_unordered(PARALLEL_LOOKUPS);
            while let Some((at, id)) = asked.next().await {
                found[at] = id;
            }
            // If most are unanswered, so would the next be, and the plan waits for the source.
            if found.iter().filter(|id| id.is_none()).count() * 2 <= found.len() {
                break;
            }
        }
        found
            .into_iter()
            .map(|id| id.unwrap_or(Ok(FileId::NONE)).ok())
            .collect()
    }
}
