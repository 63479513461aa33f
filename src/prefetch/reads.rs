//! What the predictors see of readers.
//!
//! The kernel's page cache hides some reads, and workers overtake each other, so all that can be
//! relied on is that each thread goes through its own part of an order from first to last.

use crate::{
    cache::{BLOCK_PAGES, pages_of},
    catalog::FileId,
};
use foldhash::HashMap;
use std::{collections::VecDeque, ops::Range, time::Duration};
use tokio::time::Instant;

/// A reader that has been silent for this long is taken to have stopped.
pub const SILENCE: Duration = Duration::from_secs(2);
/// How long a plan or a pass is kept with no read of it.
pub const LAPSE: Duration = Duration::from_secs(600);
/// Threads that are told apart.
pub const MAX_THREADS: usize = 4096;
const RECENT_READS: usize = 32;
/// How much of the end of a run of reads is remembered, which is more than the kernel reads ahead.
const RUN_PAGES: u32 = 4 * BLOCK_PAGES;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

/// A read, or with no bytes an open.
#[derive(Clone, Debug)]
pub struct Read {
    pub id: FileId,
    /// The first version of the file, which stands for its name.
    pub file: FileId,
    pub bytes: Range<u64>,
    pub file_bytes: u64,
    pub thread: u32,
    /// What had to be fetched for it that no prefetch had asked for.
    pub fetched_bytes: u64,
    pub waits_for_source: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spot {
    pub file: FileId,
    pub pages: Range<u32>,
}

impl Read {
    pub fn spot(&self) -> Spot {
        let (file, pages) = (self.file, pages_of(self.bytes.clone()));
        Spot { file, pages }
    }
}

/// The last reads of each thread, and of all together. Reads that continue each other count as one.
#[derive(Default)]
pub struct History {
    by_thread: HashMap<u32, (Spot, Instant)>,
    pub recent: VecDeque<Spot>,
}

impl History {
    pub fn last_of(&self, thread: u32) -> Option<&Spot> {
        self.by_thread.get(&thread).map(|(spot, _)| spot)
    }

    /// Whether `read` continues its thread's last read. The kernel's reads may overtake each other.
    pub fn is_continued_by(&self, read: &Read) -> bool {
        let spot = read.spot();
        self.last_of(read.thread).is_some_and(|last| {
            let near = last.pages.start..=last.pages.end.saturating_add(BLOCK_PAGES);
            last.file == spot.file && (spot.pages.is_empty() || near.contains(&spot.pages.start))
        })
    }

    pub fn record(&mut self, read: &Read, now: Instant) {
        let mut spot = read.spot();
        match self
            .last_of(read.thread)
            .filter(|_| self.is_continued_by(read))
        {
            Some(last) => {
                let end = last.pages.end.max(spot.pages.end);
                spot.pages = last.pages.start.max(end.saturating_sub(RUN_PAGES))..end;
            }
            None => {
                self.recent.truncate(RECENT_READS - 1);
                self.recent.push_front(spot.clone());
            }
        }
        if self.by_thread.len() >= MAX_THREADS {
            self.by_thread.clear();
        }
        self.by_thread.insert(read.thread, (spot, now));
    }

    pub fn forget_silent(&mut self, now: Instant) {
        self.by_thread.retain(|_, (_, at)| now - *at < SILENCE * 30);
    }
}

/// Tells a job's pause from its end, by the pauses that it has come back from.
#[derive(Clone, Copy)]
pub struct Pace {
    pub last: Instant,
    longest_pause: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            last: now,
            longest_pause: SHORTEST_PAUSE,
        }
    }

    pub fn note(&mut self, now: Instant) {
        self.longest_pause = self.longest_pause.max(now - self.last);
        self.last = now;
    }

    pub fn is_expected_back(&self, now: Instant) -> bool {
        now - self.last < self.longest_pause * 2
    }
}
