//! Makes the open of an uncached file ask the source for its size, where that costs little.
//!
//! The mount has no opens, so a reader is told a size that may be a lifetime old. If the file has
//! another by then and is not cached, the read must fail: the reader may trust that size, and would
//! get a cut file. A lookup can stand in for the open, if the kernel is given no lease on the name.
//! That takes a request for each open, so it is done for files that are known to change and for
//! the first few after a pause, but not for a job that goes through a dataset.

use super::{
    Vfs,
    read::{LARGE_BYTES, has_served_end},
};
use crate::{catalog::FileId, fetch::Sample, source::Kind};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::Instant;

const PAUSE: Duration = Duration::from_secs(1);
/// Names that are asked about again after a pause, for one thread and for all together, and after a
/// file was found with another size.
const REQUESTS_A_THREAD: usize = 4;
const REQUESTS: usize = 32;
const REQUESTS_AFTER_CHANGE: usize = 256;
/// Names that get no lease after a pause. Each costs one more lookup, and no request.
const UNLEASED: usize = 1024;

/// A number of uses, which is restored by a pause in the attempts.
struct Allowance {
    full: usize,
    most_a_thread: usize,
    /// The thread of each use since the pause.
    used_by: Vec<u32>,
    /// Uses that come on top of the rest, until the next pause.
    extra: usize,
    last_attempt: Instant,
}

impl Allowance {
    fn new(full: usize, most_a_thread: usize) -> Self {
        Self {
            full,
            most_a_thread,
            used_by: Vec::new(),
            extra: 0,
            last_attempt: Instant::now(),
        }
    }

    fn take(&mut self, thread: u32) -> bool {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_attempt, now) >= PAUSE {
            self.used_by.clear();
            self.extra = 0;
        }
        if self.extra > 0 {
            self.extra -= 1;
            return true;
        }
        let own = || self.used_by.iter().filter(|&&it| it == thread).count();
        let is_allowed = self.used_by.len() < self.full
            && (self.used_by.len() < self.most_a_thread || own() < self.most_a_thread);
        self.used_by.extend(is_allowed.then_some(thread));
        is_allowed
    }
}

pub(super) struct Opening(Mutex<State>);

struct State {
    requests: Allowance,
    unleased: Allowance,
    resized_files: u64,
}

impl Default for Opening {
    fn default() -> Self {
        Self(Mutex::new(State {
            requests: Allowance::new(REQUESTS, REQUESTS_A_THREAD),
            unleased: Allowance::new(UNLEASED, UNLEASED),
            resized_files: 0,
        }))
    }
}

/// How much an open of a file depends on what the source holds now.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exposure {
    /// It is cached, or is not a file that can change.
    None,
    Uncached,
    Changing,
}

impl Vfs {
    pub(super) fn exposure(&self, id: FileId) -> Exposure {
        let catalog = &self.catalog;
        let is_file = !catalog.is_frozen() && catalog.nodes.kind(id) == Kind::File;
        let Some(bound) = is_file.then(|| catalog.nodes.bound(id)).flatten() else {
            return Exposure::None;
        };
        if bound.binding.is_following() || catalog.recent_changes(id).is_some() {
            return Exposure::Changing;
        }
        // A `chmod` may not show in its times yet, and a descriptor would outlast it.
        let is_exposed = catalog.mirrors_rights() || catalog.is_unsettled(&bound.attrs);
        if is_exposed && catalog.was_unsettled(id, &bound.attrs) {
            return Exposure::Changing;
        }
        let is_cached = |sample: Sample| {
            let blocks = sample.blocks();
            let mut ends = blocks.clone().take(1).chain(blocks.skip(1).next_back());
            ends.all(|index| self.fetcher.is_here_or_coming(&sample, index))
        };
        // One open that did not ask would make an append fail the reader who is part way through.
        let is_being_read = bound.attrs.size < LARGE_BYTES
            && catalog.source.backend().directory().is_some()
            && catalog.nodes.is_served(id)
            && !catalog.nodes.is_leased(id)
            && !has_served_end(&catalog.nodes, id, bound.visible_bytes());
        match Sample::bound(catalog, id, bound).is_none_or(is_cached) {
            true => Exposure::None,
            false if is_being_read => Exposure::Changing,
            false => Exposure::Uncached,
        }
    }

    /// Whether a lookup is to ask the source about a name that has not expired.
    pub(super) fn asks_again(&self, exposure: Exposure, thread: u32) -> bool {
        if exposure != Exposure::Uncached {
            return exposure == Exposure::Changing;
        }
        let (state, resized) = (&mut *self.opening.0.lock(), self.catalog.resized_files());
        let is_allowed = state.requests.take(thread);
        if std::mem::replace(&mut state.resized_files, resized) != resized {
            state.requests.extra = REQUESTS_AFTER_CHANGE;
            state.unleased.used_by.clear();
            return true;
        }
        is_allowed && !self.fetcher.is_busy()
    }

    /// Whether the kernel is to look a name up again at its next open.
    pub(super) fn withholds_lease(&self, exposure: Exposure) -> bool {
        match exposure {
            Exposure::None => false,
            Exposure::Uncached => self.opening.0.lock().unleased.take(0),
            Exposure::Changing => true,
        }
    }
}
