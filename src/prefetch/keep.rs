//! Keeps the plans in memory that outlives the serving process.
//!
//! Positions need not be current, since a plan finds its readers again by their next few reads.

use super::{Item, Prefetcher, order::Order, plan::Label};
use crate::catalog::FileId;
use serde::{Deserialize, Serialize};
use std::{os::unix::fs::FileExt, sync::Arc};
use tokio::time::Instant;

const RESTORE_BATCH: usize = 4096;
const HEADER_BYTES: usize = 8 + blake3::OUT_LEN;

#[derive(Serialize, Deserialize)]
struct Kept {
    label: Label,
    epoch_ends: Vec<u32>,
    items: Vec<Item>,
    position: u32,
}

/// The key changes with the layout, so that an upgraded process ignores plans that it would misread.
fn hash(body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(b"aicache plans, layout 2: pages  ", body)
}

/// Fills in the header at the start of `bytes`: the length of the rest, and its hash.
fn seal(bytes: &mut [u8]) {
    let (header, body) = bytes.split_at_mut(HEADER_BYTES);
    header[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    header[8..].copy_from_slice(hash(body).as_bytes());
}

fn unseal(bytes: &[u8]) -> Option<Vec<Kept>> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let mut body = rest.get(..u64::from_le_bytes(*len) as usize)?;
    (hash(body) == *sum).then_some(())?;
    let next = || {
        postcard::take_from_bytes(body)
            .ok()
            .map(|(kept, rest)| (body = rest, kept).1)
    };
    Some(std::iter::from_fn(next).collect())
}

impl Prefetcher {
    pub fn keep_plans(&self) {
        let memory = self.memory.lock();
        let ids: Vec<u64> = self
            .predictors
            .lock()
            .plans
            .all
            .iter()
            .map(|plan| plan.id)
            .collect();
        let mut bytes = vec![0; HEADER_BYTES];
        for id in ids {
            let kept = self
                .predictors
                .lock()
                .plans
                .by_id(id)
                .filter(|p| p.is_resolved())
                .map(|plan| Kept {
                    label: plan.label.clone(),
                    epoch_ends: plan.order.epoch_ends.clone(),
                    items: plan.order.items.clone(),
                    position: plan.low,
                });
            kept.map(|kept| postcard::to_io(&kept, &mut bytes).is_ok());
        }
        seal(&mut bytes);
        let kept = memory
            .write_all_at(&bytes, 0)
            .and_then(|()| memory.set_len(bytes.len() as u64));
        if let Err(error) = kept {
            tracing::warn!("the plans would not outlast a restart: {error}");
        }
    }

    fn kept_plans(&self) -> Option<Vec<Kept>> {
        let memory = self.memory.lock();
        let mut bytes = vec![0; memory.metadata().ok()?.len() as usize];
        memory.read_exact_at(&mut bytes, 0).ok()?;
        unseal(&bytes)
    }

    pub(super) async fn restore_plans(self: Arc<Self>) {
        let nodes = &self.fetcher.catalog.nodes;
        let exists =
            |item: &Item| item.file == FileId::NONE || nodes.checked(item.file.0.into()).is_some();
        let mut restored = Vec::new();
        for kept in self.kept_plans().unwrap_or_default() {
            let mut order = Order::new(kept.epoch_ends);
            for batch in kept
                .items
                .chunks(RESTORE_BATCH)
                .take_while(|batch| batch.iter().all(exists))
            {
                order.extend(batch, nodes);
                tokio::task::yield_now().await;
            }
            restored.push((kept.label, order, kept.position));
        }
        let plans = &mut self.predictors.lock().plans;
        for (label, order, position) in restored {
            let is_replaced = label
                .name
                .as_ref()
                .is_some_and(|name| plans.by_name(label.uid, name).is_some());
            if !is_replaced
                && order.len() == order.full_len()
                && let Ok(id) = plans.add(label, order, Instant::now())
                && let Some(plan) = plans.by_id(id)
            {
                plan.skip_to(position);
            }
        }
        self.fetcher.wake.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_plans_keep_the_layout_that_running_mounts_have() {
        // The label, the ends of the epochs, the items, and the position.
        let body = b"\xe8\x07\x01\x03job\x04\x01\x01x\x01\x01\x02\x02\x07\x00\xff\xff\xff\xff\x0f\x08\x02\x05\x01";
        let golden = [
            &[26, 0, 0, 0, 0, 0, 0, 0][..],
            blake3::keyed_hash(b"aicache plans, layout 2: pages  ", body).as_bytes(),
            body,
        ]
        .concat();
        let plans = unseal(&golden).unwrap();
        let [plan] = &plans[..] else {
            panic!("{} plans", plans.len())
        };
        let label = &plan.label;
        assert_eq!(
            (label.uid, label.name.as_deref(), label.missing),
            (1000, Some("job"), 4)
        );
        assert!(label.examples == ["x"] && label.rotates);
        let range = Item {
            file: FileId(8),
            first: 2,
            end: 5,
        };
        assert_eq!(plan.items, [Item::whole(FileId(7)), range]);
        assert_eq!((&plan.epoch_ends[..], plan.position), (&[2][..], 1));

        let mut written = postcard::to_io(plan, vec![0; HEADER_BYTES]).unwrap();
        seal(&mut written);
        assert_eq!(written, golden);
    }
}
