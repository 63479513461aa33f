//! Recognises passes among the reads that no plan explains.

use super::{
    pass::{GUESS_AFTER_FILES, Pass},
    reads::{LAPSE, Read, SILENCE},
};
use crate::catalog::{FileId, Nodes};
use std::time::Duration;
use tokio::time::Instant;

const MAX_PASSES: usize = 8;
/// One thread's files show its dataset, where all threads' may be of several jobs.
const FILES_OF_ONE_THREAD: usize = 5;
/// Files read further apart than this are no pass.
const LONGEST_GAP: Duration = SILENCE.saturating_mul(5);

#[derive(Default)]
pub struct Passes {
    pub all: Vec<Pass>,
    /// One read for each file read outside any pass, stretched to as many bytes as were read of it.
    loose: Vec<(Read, Instant)>,
}

impl Passes {
    /// Returns the pass that `read` belongs to.
    pub fn observe(
        &mut self,
        read: &Read,
        starts_file: bool,
        nodes: &Nodes,
        (cache_bytes, wasted_bytes): (u64, u64),
        now: Instant,
    ) -> Option<&Pass> {
        if let Some(index) = self
            .all
            .iter()
            .position(|pass| nodes.is_within(read.file, pass.root))
        {
            self.all[index].observe(read, starts_file, wasted_bytes, now);
            return Some(&self.all[index]);
        }
        if read.bytes.is_empty() {
            return None;
        }
        match self
            .loose
            .iter_mut()
            .find(|(loose, _)| loose.file == read.file)
        {
            Some((loose, at)) => {
                loose.bytes.end += read.bytes.end - read.bytes.start;
                *at = now;
            }
            None => self.loose.push((read.clone(), now)),
        }
        // A few large files are no reason to guess, but once they would flush the cache, a fixed
        // share of them should stay in it.
        let loose = || self.loose.iter().map(|(loose, _)| loose);
        let bytes: u64 = loose()
            .map(|loose| loose.bytes.end - loose.bytes.start)
            .sum();
        if (self.loose.len() as u64) < GUESS_AFTER_FILES && bytes < cache_bytes / 2 {
            return None;
        }
        let own = |loose: &&Read| loose.thread == read.thread;
        let by_thread = loose().filter(own).count() >= FILES_OF_ONE_THREAD;
        let witnesses = loose().filter(|loose| !by_thread || own(loose));
        let root = witnesses.fold(nodes.parent(read.file), |root, loose| {
            nodes.common_dir(root, loose.file)
        });
        let mut pass = Pass::new(root, wasted_bytes, now);
        for (loose, _) in self
            .loose
            .extract_if(.., |(loose, _)| nodes.is_within(loose.file, root))
        {
            pass.observe(&loose, true, wasted_bytes, now);
        }
        self.all.retain(|other| !nodes.is_within(other.root, root));
        self.all
            .sort_by_key(|pass| std::cmp::Reverse(pass.pace.last));
        self.all.truncate(MAX_PASSES - 1);
        self.all.push(pass);
        self.all.last()
    }

    /// A thread's first reads were unexplained only because its plan was not sure of it yet.
    pub fn excuse(&mut self, thread: u32) {
        self.loose.retain(|(loose, _)| loose.thread != thread);
    }

    pub fn by_root(&mut self, root: FileId) -> Option<&mut Pass> {
        self.all.iter_mut().find(|pass| pass.root == root)
    }

    /// The estimated total size of what the live passes go over.
    pub fn working_set_bytes(&self, now: Instant) -> u64 {
        let live = self
            .all
            .iter()
            .filter(|pass| now - pass.pace.last < SILENCE);
        live.map(Pass::working_set_bytes)
            .fold(0, u64::saturating_add)
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        self.loose.retain(|(_, at)| now - *at < LONGEST_GAP);
        self.all.retain(|pass| now - pass.pace.last < LAPSE);
    }
}
