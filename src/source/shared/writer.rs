//! Fills the shared cache with what comes from the source, in the background.
//!
//! Nothing is fetched for the cache's sake. Reads seldom end where segments do, so the pieces of a
//! segment wait here for each other. No reader ever waits: without room, bytes are not kept.

use super::{Wanted, entry::Segment, tier::Tier};
use crate::source::{
    Backend,
    buffers::{Buffers, Share},
};
use parking_lot::Mutex;
use std::{collections::VecDeque, ops::Range, sync::Arc};
use tokio::sync::Semaphore;

const MAX_UPLOADS: usize = 32;
const MAX_INCOMPLETE: usize = 256;
/// What each piece is charged beyond its bytes, which bounds the queue when files are tiny.
const PIECE_OVERHEAD: u64 = 4 << 10;

pub struct Writer {
    source: Arc<dyn Backend>,
    tier: Arc<Tier>,
    buffers: Buffers,
    uploads: Semaphore,
    /// Segments that lack a piece, oldest first. Their pieces are sorted.
    incomplete: Mutex<VecDeque<(Segment, Vec<Piece>)>>,
}

struct Piece {
    start: u64,
    bytes: Vec<u8>,
    _share: Share,
}

impl Piece {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl Writer {
    pub fn new(source: Arc<dyn Backend>, tier: Arc<Tier>) -> Self {
        Self {
            source,
            tier,
            buffers: Buffers::new(crate::source::BUFFER_BYTES),
            uploads: Semaphore::new(MAX_UPLOADS),
            incomplete: Mutex::default(),
        }
    }

    fn begin(&self, range: Range<u64>) -> Option<Piece> {
        let length = range.end - range.start;
        let share = self
            .tier
            .takes_a_write()
            .then(|| self.make_room(length))
            .flatten();
        if share.is_none() {
            self.tier.count(|stats| stats.dropped_bytes += length);
        }
        share.map(|_share| Piece {
            start: range.start,
            bytes: Vec::with_capacity(length as usize),
            _share,
        })
    }

    /// Gives up incomplete segments, oldest first, if it has to.
    fn make_room(&self, length: u64) -> Option<Share> {
        loop {
            if let Some(share) = self.buffers.try_share(length + PIECE_OVERHEAD) {
                return Some(share);
            }
            self.incomplete.lock().pop_front()?;
        }
    }

    fn add(self: &Arc<Self>, wanted: &Arc<Wanted>, segment: Segment, piece: Piece) {
        let mut incomplete = self.incomplete.lock();
        let waiting = incomplete.iter().rposition(|(other, _)| *other == segment);
        let mut pieces = waiting
            .and_then(|at| incomplete.remove(at))
            .map_or(Vec::new(), |(_, pieces)| pieces);
        pieces.insert(
            pieces.partition_point(|other| other.start <= piece.start),
            piece,
        );
        let joins = |end: u64, piece: &Piece| {
            if piece.start <= end {
                end.max(piece.end())
            } else {
                end
            }
        };
        if pieces.iter().fold(segment.range().start, joins) == segment.range().end {
            tokio::spawn(self.clone().upload(wanted.clone(), segment, pieces));
        } else {
            incomplete.push_back((segment, pieces));
            if incomplete.len() > MAX_INCOMPLETE {
                incomplete.pop_front();
            }
        }
    }

    async fn upload(
        self: Arc<Self>,
        wanted: Arc<Wanted>,
        segment: Segment,
        mut pieces: Vec<Piece>,
    ) {
        if !self
            .source
            .is_public(&wanted.path, &wanted.attrs.version)
            .await
        {
            return;
        }
        let _place = self.uploads.acquire().await;
        // The pieces give up their bytes, and keep their shares until the object has gone.
        let mut bytes = Vec::new();
        for piece in &mut pieces {
            let overlap = bytes.len() - (piece.start - segment.range().start) as usize;
            let piece = std::mem::take(&mut piece.bytes);
            match bytes.is_empty() {
                true => bytes = piece,
                false => bytes.extend_from_slice(piece.get(overlap..).unwrap_or_default()),
            }
        }
        let object = segment.seal(&bytes);
        drop(bytes);
        self.tier.put(&segment, object).await;
    }
}

/// Copies one read from the source, as it passes, into a piece for each segment.
pub struct Recorder {
    writer: Arc<Writer>,
    wanted: Arc<Wanted>,
    rest: Range<u64>,
    /// Where the current piece ends, and the piece if there was room for it.
    piece_end: u64,
    piece: Option<Piece>,
}

impl Recorder {
    pub fn new(writer: Arc<Writer>, wanted: Arc<Wanted>, range: Range<u64>) -> Self {
        Self {
            writer,
            wanted,
            piece_end: range.start,
            rest: range,
            piece: None,
        }
    }

    pub fn record(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && !self.rest.is_empty() {
            if self.rest.start == self.piece_end {
                self.piece_end = self
                    .rest
                    .end
                    .min(self.wanted.file.segment_at(self.rest.start).range().end);
                self.piece = self.writer.begin(self.rest.start..self.piece_end);
            }
            let (now, later) =
                bytes.split_at(bytes.len().min((self.piece_end - self.rest.start) as usize));
            if let Some(piece) = &mut self.piece {
                piece.bytes.extend_from_slice(now);
            }
            (bytes, self.rest.start) = (later, self.rest.start + now.len() as u64);
            if self.rest.start == self.piece_end {
                self.hand_over();
            }
        }
    }

    fn hand_over(&mut self) {
        if let Some(piece) = self.piece.take() {
            self.writer.add(
                &self.wanted,
                self.wanted.file.segment_at(piece.start),
                piece,
            );
        }
    }
}

/// A transfer that is cut resumes where it stopped, so half a piece is worth keeping.
impl Drop for Recorder {
    fn drop(&mut self) {
        if tokio::runtime::Handle::try_current().is_ok() {
            self.hand_over();
        }
    }
}
