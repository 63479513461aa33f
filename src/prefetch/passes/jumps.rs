//! Divides each thread's reads of large files into runs, and picks out its jumps to their middle.

use super::subtrees::LONGEST_GAP;
use crate::{
    cache::BLOCK_BYTES,
    catalog::FileId,
    prefetch::reads::{MAX_THREADS, Read},
};
use foldhash::HashMap;
use std::{collections::VecDeque, ops::Range};
use tokio::time::Instant;

/// The kernel's reads overtake each other, and skip pages that it has.
const JITTER_BYTES: u64 = 2 * BLOCK_BYTES;
/// A thread's first jumps are ignored, since a plan may need that many to find its reader.
const IGNORED_JUMPS: u32 = 4;
const RECENT_RUNS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Jump {
    /// Further into the file that the thread was in, as a reader of one column goes.
    Forward,
    /// Back in that file, or into another.
    Elsewhere,
}

/// Where a read stands among those of its thread.
pub struct Step {
    /// The bytes of its run of forward reads, up to its own end.
    run: Range<u64>,
    read_bytes: u64,
    /// The length of the run before, if this read starts a new one.
    ended_run_bytes: Option<u64>,
    pub jump: Option<Jump>,
}

/// The lengths of the last runs in one pass.
#[derive(Default)]
pub struct Runs {
    lengths: VecDeque<u64>,
    /// The longest read, up to a block. A shorter one is taken to end its run.
    full_read_bytes: u64,
}

impl Runs {
    pub fn note(&mut self, step: &Step) {
        self.full_read_bytes = self.full_read_bytes.max(step.read_bytes.min(BLOCK_BYTES));
        if let Some(bytes) = step.ended_run_bytes {
            self.lengths.truncate(RECENT_RUNS - 1);
            self.lengths.push_front(bytes);
        }
    }

    /// How far to read ahead: to where seven in eight of the recent runs that got as far went on.
    /// None if this run is much longer than any of them, and so a stream.
    pub fn likely_end(&self, step: &Step) -> Option<u64> {
        let read = step.run.end.saturating_sub(step.run.start);
        let longest = *self.lengths.iter().max()?;
        let mut as_long: Vec<_> = self
            .lengths
            .iter()
            .copied()
            .filter(|&len| len >= read)
            .collect();
        as_long.sort_unstable();
        let likely = match as_long.get(as_long.len() / 8) {
            Some(&len) if step.read_bytes >= self.full_read_bytes => len,
            _ => read,
        };
        (read <= longest * 2 + JITTER_BYTES).then_some(step.run.start + likely)
    }
}

struct Thread {
    file: FileId,
    run_start: u64,
    offset: u64,
    /// Since a plan last claimed one of its reads.
    jumps: u32,
    at: Instant,
}

#[derive(Default)]
pub struct Jumps(HashMap<u32, Thread>);

impl Jumps {
    pub fn observe(&mut self, read: &Read, now: Instant) -> Step {
        if self.0.len() >= MAX_THREADS && !self.0.contains_key(&read.thread) {
            self.0.clear();
        }
        let thread = self.0.entry(read.thread).or_insert(Thread {
            file: FileId::NONE,
            run_start: 0,
            offset: 0,
            jumps: 0,
            at: now,
        });
        let bytes = &read.bytes;
        let last = (thread.file == read.file).then_some(thread.offset);
        let goes_on = last.is_some_and(|last| last.abs_diff(bytes.start) <= JITTER_BYTES);
        let run_bytes = thread.offset.saturating_sub(thread.run_start);
        // Headers and indexes are at the ends, and readers of every kind go there.
        let is_at_end = bytes.start < BLOCK_BYTES || bytes.end + BLOCK_BYTES > read.file_bytes;
        let jump = (!goes_on && !is_at_end).then_some(match last {
            Some(last) if last < bytes.start => Jump::Forward,
            _ => Jump::Elsewhere,
        });
        thread.jumps = thread.jumps.saturating_add(jump.is_some().into());
        (thread.file, thread.offset, thread.at) = (read.file, bytes.end, now);
        if !goes_on {
            thread.run_start = bytes.start;
        }
        Step {
            run: thread.run_start..bytes.end,
            read_bytes: bytes.end - bytes.start,
            ended_run_bytes: (!goes_on && run_bytes > 0).then_some(run_bytes),
            jump: jump.filter(|_| thread.jumps > IGNORED_JUMPS),
        }
    }

    pub fn excuse(&mut self, thread: u32) {
        self.0.remove(&thread);
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        self.0.retain(|_, thread| now - thread.at < LONGEST_GAP);
    }
}
