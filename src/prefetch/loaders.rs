//! What each of a job's loaders has said of its plan, and how its reads went. It outlives the job.

use crate::stats::{LoaderStats, Traffic};
use std::collections::VecDeque;

/// Beyond this many, a user's oldest loader is forgotten.
const MAX_LOADERS_OF_USER: usize = 64;
const MAX_LOADERS: usize = 1024;
const MAX_TEXT_CHARS: usize = 256;

#[derive(Default)]
pub struct Loaders(VecDeque<LoaderStats>);

impl Loaders {
    pub fn describe(&mut self, uid: u32, name: &str, method: &str, reason: Option<&str>) {
        let cut = |text: &str| text.chars().take(MAX_TEXT_CHARS).collect::<String>();
        let loader = self.entry(uid, name);
        (loader.method, loader.reason) = (cut(method), reason.map(cut));
    }

    /// Adds the traffic of a plan that has been replaced or dropped.
    pub fn add(&mut self, uid: u32, name: &str, traffic: Traffic) {
        if let Some(loader) = self
            .0
            .iter_mut()
            .find(|it| it.uid == uid && it.name == name)
        {
            loader.traffic += traffic;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &LoaderStats> {
        self.0.iter()
    }

    fn entry(&mut self, uid: u32, name: &str) -> &mut LoaderStats {
        if let Some(at) = self
            .0
            .iter()
            .position(|it| it.uid == uid && it.name == name)
        {
            return &mut self.0[at];
        }
        let mut own = (0..self.0.len()).filter(|&at| self.0[at].uid == uid);
        if let Some(oldest) = own
            .next()
            .filter(|_| own.count() + 1 >= MAX_LOADERS_OF_USER)
        {
            self.0.remove(oldest);
        } else if self.0.len() >= MAX_LOADERS {
            self.0.pop_front();
        }
        self.0.push_back_mut(LoaderStats {
            name: name.into(),
            uid,
            ..LoaderStats::default()
        })
    }
}
