//! All plans together: who shares the window, whose turn it is, and when a plan ends.
//!
//! Users share equally, and each user's plans share that user's part.

use super::{
    loaders::Loaders,
    order::Order,
    plan::{Label, Plan},
    reads::{History, LAPSE, Read},
};
use crate::{cache::BLOCK_BYTES, stats::LoaderStats};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use tokio::time::Instant;

const MAX_PLANS_OF_USER: usize = 128;
const MAX_PLANS: usize = 1024;
pub const MAX_ENTRIES_OF_USER: u64 = 128 << 20;

#[derive(Default)]
pub struct Plans {
    pub all: Vec<Plan>,
    pub loaders: Loaders,
    last_id: u64,
    /// Set when a plan comes, goes or has been looked up.
    pub changed: bool,
}

impl Plans {
    /// Adds a plan whose entries are still to come. It replaces the same user's plan of its name.
    pub fn add(&mut self, mut label: Label, order: Order, now: Instant) -> Result<u64> {
        let uid = label.uid;
        let is_replaced = |plan: &Plan| label.name.is_some() && plan.label.name == label.name;
        let own = self.all.iter().filter(|plan| plan.label.uid == uid);
        let (count, entries) = own
            .filter(|plan| !is_replaced(plan))
            .fold((0, 0), |(n, sum), plan| {
                (n + 1, sum + u64::from(plan.order.full_len()))
            });
        ensure!(
            count < MAX_PLANS_OF_USER && self.all.len() < MAX_PLANS,
            "a user may have {MAX_PLANS_OF_USER} plans and a mount {MAX_PLANS}: \
             give plans a --name, so that each replaces the last"
        );
        ensure!(
            entries + u64::from(order.full_len()) <= MAX_ENTRIES_OF_USER,
            "one user's plans may hold {MAX_ENTRIES_OF_USER} entries in all"
        );
        let replaced = label
            .name
            .as_deref()
            .and_then(|name| self.remove(uid, name));
        label.rotates |= replaced.as_ref().is_some_and(|old| old.label.rotates);
        self.last_id += 1;
        let mut plan = Plan::new(self.last_id, label, order, now);
        // A job sends the beginning of a long order first, under another name.
        if let Some(latest) = self.all.iter().rfind(|other| other.label.uid == uid) {
            plan.margins = latest.margins.clone();
        }
        if let Some(old) = replaced {
            plan.has_predecessor = old.has_predecessor || old.has_ended_an_epoch();
            (plan.pace, plan.margins) = (old.pace, old.margins);
            plan.pace.note(now);
        }
        self.all.push(plan);
        Ok(self.last_id)
    }

    pub fn by_id(&mut self, id: u64) -> Option<&mut Plan> {
        self.all.iter_mut().find(|plan| plan.id == id)
    }

    pub fn by_name(&mut self, uid: u32, name: &str) -> Option<&mut Plan> {
        self.all.iter_mut().find(|plan| plan.label.is(uid, name))
    }

    pub fn remove(&mut self, uid: u32, name: &str) -> Option<Plan> {
        let id = self.by_name(uid, name)?.id;
        self.changed = true;
        let plan = self.all.extract_if(.., |plan| plan.id == id).next()?;
        self.loaders.add(uid, name, plan.traffic());
        Some(plan)
    }

    pub fn loader_stats(&self) -> impl Iterator<Item = LoaderStats> {
        self.loaders.stats().map(|mut loader| {
            if let Some(plan) = self
                .all
                .iter()
                .find(|plan| plan.label.is(loader.uid, &loader.name))
            {
                (loader.has_plan, loader.running) = (true, true);
                loader.traffic += plan.traffic();
            }
            loader
        })
    }

    /// Whether some plan's reader made `read`.
    pub fn observe(&mut self, read: &Read, history: &History, now: Instant) -> bool {
        let mut claimed = false;
        for plan in &mut self.all {
            if plan.claim(read, history, now) {
                plan.count(read);
                claimed = true;
            }
        }
        if !claimed {
            let is_new = !history.is_continued_by(read);
            for plan in &mut self.all {
                plan.see_stray(read, is_new, now);
            }
        }
        claimed
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        let newest: HashMap<u32, u64> = self.all.iter().map(|p| (p.label.uid, p.id)).collect();
        let lapsed = self.all.extract_if(.., |plan| {
            let is_superseded = plan.label.name.is_none()
                && plan.is_finished()
                && newest.get(&plan.label.uid) != Some(&plan.id)
                && !plan.pace.is_expected_back(now);
            now - plan.pace.last >= LAPSE || is_superseded
        });
        for plan in lapsed {
            self.changed = true;
            if let Some(name) = &plan.label.name {
                self.loaders.add(plan.label.uid, name, plan.traffic());
            }
        }
    }

    /// Divides `window_bytes` for one round of prefetch.
    pub fn start_round(&mut self, window_bytes: u64, now: Instant) {
        let is_hungry = |plan: &Plan| plan.is_active(now) && plan.has_more_to_fetch();
        let hungry = self.all.iter().filter(|plan| is_hungry(plan)).count();
        let shares = |plan: &Plan| match hungry > 0 {
            true => plan.is_active(now) && (plan.has_more_to_fetch() || plan.holds_window()),
            false => !plan.is_doubted(now) && !plan.is_finished(),
        };
        let mut plans_of_user: HashMap<u32, u64> = HashMap::default();
        for plan in self.all.iter().filter(|plan| shares(plan)) {
            *plans_of_user.entry(plan.label.uid).or_default() += 1;
        }
        let served = self
            .all
            .iter()
            .filter(|plan| is_hungry(plan))
            .map(|plan| plan.served);
        let most_served = served.max().unwrap_or(0);
        for plan in &mut self.all {
            plan.settle(now);
            let sharers = plans_of_user.get(&plan.label.uid).filter(|_| shares(plan));
            let sharers = sharers.map(|plans| plans * plans_of_user.len() as u64);
            plan.share = sharers.map_or(0, |sharers| (window_bytes / sharers).max(BLOCK_BYTES));
            plan.weight = sharers.unwrap_or(MAX_PLANS as u64);
            plan.make_way(hungry > usize::from(is_hungry(plan)), now);
            // A plan that was new or stalled catches up a little, not for all that it missed.
            let catch_up = window_bytes * plans_of_user.values().sum::<u64>();
            plan.served = plan.served.max(most_served.saturating_sub(catch_up));
            plan.lanes.set_stalled(plan.is_doubted(now));
        }
    }

    pub fn cursors(&self) -> usize {
        self.all.iter().map(|plan| plan.lanes.count()).sum()
    }

    /// The plan whose turn it is.
    pub fn turn(&self, now: Instant) -> Option<usize> {
        let ready = self
            .all
            .iter()
            .enumerate()
            .filter(|(_, plan)| !plan.lanes.is_stalled());
        let first = ready.min_by_key(|(_, plan)| (!plan.is_active(now), plan.served));
        first.map(|(index, _)| index)
    }

    pub fn bytes(&self) -> u64 {
        self.all.iter().map(|plan| plan.order.bytes()).sum()
    }
}
