//! Read-ahead within large files, for any number of readers in each.
//!
//! A stream's window grows with what it has read, so a scattered read fetches only its own blocks
//! and a stream that stops has fetched a bounded multiple of what it used.

use super::{
    reads::{Read, SILENCE},
    sweep::Request,
};
use crate::{
    cache::{BLOCK_BYTES, Claim, blocks_of},
    catalog::FileId,
    fetch::{Progress, Want},
};
use foldhash::{HashMap, fast::FixedState};
use std::{ops::Range, time::Duration};
use tokio::time::Instant;

const MIB: u64 = 1 << 20;
const MAX_FILES: usize = 2048;
const STREAMS_IN_FILE: usize = 256;
const STREAMS_OF_THREAD: usize = 8;
/// The kernel's reads overtake each other, and skip pages that it has. For long reads, two of them
/// take the place of this.
const JITTER_BYTES: u64 = 2 * BLOCK_BYTES;
const MAX_WINDOW_BYTES: u64 = 1 << 30;
const MAX_REQUEST_BYTES: u64 = 4 * MIB;
/// How far ahead blocks are brought from disk into RAM.
const PROMOTE_BYTES: u64 = 4 * MIB;
/// Fetched with a first read of a file's end, where Parquet and zip keep their index.
const TAIL_BYTES: u64 = MIB;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);

struct Stream {
    /// Where its next read is expected.
    offset: u64,
    read_bytes: u64,
    /// Likely to go on: it began at the start of the file, or with a large read after its index.
    eager: bool,
    /// How far it will read, going by a plan or by earlier streams in its file. 0 if unknown.
    expected_bytes: u64,
    thread: u32,
    /// Whether it has needed any room in RAM.
    fetches: bool,
    /// Blocks before these have been fetched, and brought into RAM.
    fetched_to: u32,
    promoted_to: u32,
    at: Instant,
    stalled: bool,
}

impl Stream {
    fn new(offset: u64, eager: bool, thread: u32, at: Instant) -> Self {
        Self {
            offset,
            read_bytes: 0,
            eager,
            expected_bytes: 0,
            thread,
            fetches: false,
            fetched_to: 0,
            promoted_to: 0,
            at,
            stalled: false,
        }
    }

    fn window_bytes(&self, share: u64) -> u64 {
        let read = self.read_bytes.saturating_sub(self.expected_bytes);
        let window = match self.eager {
            _ if read == 0 && self.expected_bytes > 0 => self.expected_bytes - self.read_bytes,
            true => (read * 32).clamp(MIB, 4 * MIB).max(read * 8),
            // The kernel reads a whole block around one page fault.
            false => read.saturating_sub(BLOCK_BYTES * 3 / 2) * 4,
        };
        window.min(share).min(MAX_WINDOW_BYTES)
    }

    /// What is worth asking for now. Waiting for a good part of the window keeps requests large.
    fn wanted(&self, size: u64, share: u64) -> Option<(Range<u32>, bool)> {
        let window = self.window_bytes(share);
        let due = |from: u32, bytes: u64| {
            let end = (self.offset + bytes).min(size);
            let blocks = from.max(blocks_of(self.offset..end).start)..blocks_of(0..end).end;
            let enough = (bytes / 4).min(MAX_REQUEST_BYTES) / BLOCK_BYTES;
            let is_due =
                bytes > 0 && !blocks.is_empty() && (blocks.len() as u64 >= enough || end == size);
            is_due.then_some(blocks)
        };
        let promote = due(self.promoted_to, window.min(PROMOTE_BYTES));
        let promote = promote.map(|blocks| (blocks, true));
        promote.or_else(|| due(self.fetched_to, window).map(|blocks| (blocks, false)))
    }
}

struct File {
    size: u64,
    streams: Vec<Stream>,
    tail_was_read: bool,
    /// How far the last two streams that ended had read.
    runs: [u64; 2],
}

impl File {
    /// Returns the index of a new stream for `read`.
    fn start_stream(&mut self, read: &Read, range_end: Option<u64>, now: Instant) -> usize {
        let (bytes, thread) = (&read.bytes, read.thread);
        let is_crowded = self.streams.len() >= STREAMS_IN_FILE;
        let rivals = || {
            (0..self.streams.len()).filter(|&at| is_crowded || self.streams[at].thread == thread)
        };
        let worth = |&at: &usize| {
            (
                self.streams[at].read_bytes >= BLOCK_BYTES,
                self.streams[at].at,
            )
        };
        if let Some(ended) = rivals()
            .min_by_key(worth)
            .filter(|_| rivals().count() >= STREAMS_OF_THREAD)
        {
            let run = self.streams.swap_remove(ended).read_bytes;
            if run >= BLOCK_BYTES {
                self.runs = [run, self.runs[0]];
            }
        }
        let is_tail = bytes.start > 0 && bytes.end + BLOCK_BYTES > self.size;
        if is_tail && range_end.is_none() && !std::mem::replace(&mut self.tail_was_read, true) {
            self.streams.push(Stream::new(
                self.size.saturating_sub(TAIL_BYTES),
                true,
                thread,
                now,
            ));
        }
        let is_large = bytes.end - bytes.start >= BLOCK_BYTES;
        let expected_bytes = match range_end {
            Some(end) => end.saturating_sub(bytes.start),
            None if is_large => self.runs[0].min(self.runs[1]),
            None => 0,
        };
        let eager = expected_bytes == 0 && (bytes.start == 0 || (self.tail_was_read && is_large));
        self.streams.push(Stream {
            expected_bytes,
            ..Stream::new(bytes.start, eager, thread, now)
        });
        self.streams.len() - 1
    }
}

/// Names a stream, and what was asked for it, until the fetcher has answered.
pub struct Turn {
    pub id: FileId,
    stream: usize,
    first: u32,
    promote: bool,
}

#[derive(Default)]
pub struct Streams {
    /// Its order decides ties, so its hash is fixed and a simulation follows from its seed.
    files: std::collections::HashMap<FileId, File, FixedState>,
    /// Each stream's part of the window.
    share: u64,
    /// The files with streams that were reading ahead when this round began.
    active: Vec<FileId>,
    /// The file in which each thread's record is being read ahead.
    records: HashMap<u32, FileId>,
}

impl Streams {
    /// Returns whether there is something to fetch for it. A plan may know where its range ends.
    pub fn observe(&mut self, read: &Read, range_end: Option<u64>, now: Instant) -> bool {
        let (bytes, size) = (&read.bytes, read.file_bytes);
        let is_full = self.files.len() >= MAX_FILES && !self.files.contains_key(&read.id);
        if size <= BLOCK_BYTES || is_full {
            return false;
        }
        let file = self.files.entry(read.id).or_insert(File {
            size,
            streams: Vec::new(),
            tail_was_read: false,
            runs: [0; 2],
        });
        let distance = |stream: &Stream| stream.offset.abs_diff(bytes.start);
        let nearest = (0..file.streams.len()).min_by_key(|&index| distance(&file.streams[index]));
        let jitter = JITTER_BYTES.max(2 * (bytes.end - bytes.start));
        let index = nearest.filter(|&index| distance(&file.streams[index]) <= jitter);
        let index = index.unwrap_or_else(|| file.start_stream(read, range_end, now));
        let stream = &mut file.streams[index];
        stream.read_bytes += bytes.end - bytes.start;
        (stream.offset, stream.at) = (stream.offset.max(bytes.end), now);
        if stream.offset >= size {
            file.streams.swap_remove(index);
        }
        let share = self.share.max(2 * BLOCK_BYTES);
        let wants = file
            .streams
            .iter()
            .any(|s| s.at == now && s.wanted(size, share).is_some());
        if file.streams.is_empty() {
            self.files.remove(&read.id);
        }
        wants
    }

    /// As `observe`, for a read at a random place whose record is expected to end at `end`. It
    /// ends its thread's last record, and continues no stream that happens to lie near it.
    pub fn observe_record(&mut self, read: &Read, end: u64, now: Instant) -> bool {
        let (bytes, thread) = (&read.bytes, read.thread);
        let goes_on = end > bytes.end;
        let left = self.records.remove(&thread).filter(|&id| id != read.id);
        if let Some(file) = left.and_then(|id| self.files.get_mut(&id)) {
            file.streams.retain(|stream| stream.thread != thread);
        }
        if let Some(file) = self.files.get_mut(&read.id) {
            file.streams.retain_mut(|stream| {
                let is_near = stream.offset.abs_diff(bytes.start) <= JITTER_BYTES;
                if stream.thread != thread {
                    return !is_near;
                }
                stream.expected_bytes = stream.read_bytes + end.saturating_sub(bytes.start);
                is_near && goes_on
            });
        }
        if goes_on {
            self.records.insert(thread, read.id);
        }
        goes_on && self.observe(read, Some(end), now)
    }

    /// Finds the streams that read ahead, and returns how much of the window they could use.
    pub fn find_active(&mut self, now: Instant) -> u64 {
        self.active.clear();
        let mut window_bytes = 0;
        for (&id, file) in &mut self.files {
            for stream in &mut file.streams {
                stream.stalled = now - stream.at >= SILENCE || stream.window_bytes(u64::MAX) == 0;
                if stream.fetches && !stream.stalled {
                    let rest = file.size.saturating_sub(stream.offset);
                    window_bytes += stream.window_bytes(rest) + BLOCK_BYTES;
                }
            }
            self.active
                .extend(file.streams.iter().filter(|s| !s.stalled).map(|_| id));
        }
        window_bytes
    }

    pub fn share_out(&mut self, window_bytes: u64) {
        self.share = (window_bytes / self.active.len().max(1) as u64).max(BLOCK_BYTES);
        self.active.dedup();
    }

    /// The stream with the least ahead of it goes first.
    pub fn next(&mut self) -> Option<(Turn, Request)> {
        let share = self.share;
        let files = self
            .active
            .iter()
            .filter_map(|id| Some((*id, self.files.get(id)?)));
        let streams = files.flat_map(|(id, file)| {
            let ready = file
                .streams
                .iter()
                .enumerate()
                .filter(|(_, stream)| !stream.stalled);
            ready.filter_map(move |(index, s)| Some((id, index, s, s.wanted(file.size, share)?)))
        });
        let lead = |stream: &Stream, first: u32| {
            (u64::from(first) * BLOCK_BYTES).saturating_sub(stream.offset)
        };
        let (id, stream, state, (blocks, promote)) =
            streams.min_by_key(|(_, _, stream, (blocks, _))| lead(stream, blocks.start))?;
        let turn = Turn {
            id,
            stream,
            first: blocks.start,
            promote,
        };
        let want = Want {
            blocks,
            claim: Claim::Ahead,
            window_bytes: u64::MAX,
            request_bytes: (state.window_bytes(share) / 8)
                .clamp(2 * BLOCK_BYTES, MAX_REQUEST_BYTES),
            promote,
            exact: None,
        };
        Some((turn, Request { id, want }))
    }

    pub fn advance(&mut self, turn: &Turn, progress: Progress) {
        let file = self.files.get_mut(&turn.id);
        if let Some(stream) = file.and_then(|file| file.streams.get_mut(turn.stream)) {
            let reached = turn.first.saturating_add(progress.blocks);
            stream.stalled = progress.blocks == 0;
            stream.fetches |= progress.blocks == 0 || progress.fetched_bytes > 0;
            stream.fetched_to = stream.fetched_to.max(reached);
            if turn.promote {
                stream.promoted_to = reached;
            }
        }
        // No other stream would find a buffer either, and there may be too many for one round to try.
        if progress.blocks == 0 {
            self.active.clear();
        }
    }

    pub fn will_read(&self, id: FileId, block: u32, now: Instant) -> bool {
        let streams = self.files.get(&id).map_or(&[][..], |file| &file.streams);
        streams.iter().any(|stream| {
            let first = blocks_of(stream.offset.saturating_sub(BLOCK_BYTES)..stream.offset).start;
            (first..stream.fetched_to).contains(&block) && now - stream.at < SILENCE
        })
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        let patience = if self.files.len() * 2 > MAX_FILES {
            SILENCE
        } else {
            FORGOTTEN_AFTER
        };
        self.files.retain(|_, file| {
            file.streams.retain(|stream| now - stream.at < patience);
            !file.streams.is_empty()
        });
        self.records.retain(|thread, id| {
            let streams = self.files.get(id).map_or(&[][..], |file| &file.streams);
            streams.iter().any(|stream| stream.thread == *thread)
        });
    }
}
