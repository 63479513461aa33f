//! What each of a job's loaders has said of its plan, and how its reads went. It outlives the job.

use crate::{
    stats::{LoaderStats, Traffic},
    sys::process::exists,
};
use std::collections::VecDeque;

/// Beyond this many, a user's oldest loader is forgotten.
const MAX_LOADERS_OF_USER: usize = 64;
const MAX_LOADERS: usize = 1024;
const MAX_TEXT_CHARS: usize = 256;

struct Loader {
    stats: LoaderStats,
    /// None if the daemon cannot see it.
    process: Option<u32>,
}

/// The one that was described last comes last.
#[derive(Default)]
pub struct Loaders(VecDeque<Loader>);

impl Loaders {
    pub fn describe(&mut self, mut stats: LoaderStats, process: Option<u32>) {
        let cut = |text: String| text.chars().take(MAX_TEXT_CHARS).collect();
        (stats.method, stats.reason) = (cut(stats.method), stats.reason.map(cut));
        let mut own = (0..self.0.len()).filter(|&at| self.0[at].stats.uid == stats.uid);
        if let Some(known) = self.position(stats.uid, &stats.name) {
            stats.traffic = self.0[known].stats.traffic;
            self.0.remove(known);
        } else if let Some(oldest) = own
            .next()
            .filter(|_| own.count() + 1 >= MAX_LOADERS_OF_USER)
        {
            self.0.remove(oldest);
        } else if self.0.len() >= MAX_LOADERS {
            self.0.pop_front();
        }
        self.0.push_back(Loader { stats, process });
    }

    /// Adds the traffic of a plan that has been replaced or dropped.
    pub fn add(&mut self, uid: u32, name: &str, traffic: Traffic) {
        if let Some(at) = self.position(uid, name) {
            self.0[at].stats.traffic += traffic;
        }
    }

    /// Without the traffic of the plans that they have now.
    pub fn stats(&self) -> impl Iterator<Item = LoaderStats> {
        self.0.iter().map(|loader| LoaderStats {
            running: loader.process.is_some_and(exists),
            ..loader.stats.clone()
        })
    }

    fn position(&self, uid: u32, name: &str) -> Option<usize> {
        (self.0.iter()).position(|it| it.stats.uid == uid && it.stats.name == name)
    }
}
