//! Holds back the wanted part of a body of undeclared length until the whole has been counted.
//!
//! A body takes its share of the memory only once its bytes come, and gives it up if it pauses while
//! others wait, so that stalled bodies never hold up healthy ones.

use super::{http::Response, response::slice};
use crate::source::{Result, buffers::Buffers, cut_short};
use bytes::Bytes;
use futures_util::StreamExt;
use std::{ops::Range, time::Duration};
use tokio::{sync::Notify, time::timeout};

/// The most that all bodies hold back together.
pub const ALL_HELD_BYTES: usize = 16 << 20;
/// The most that one holds back. The caller asks again for the rest.
const MAX_HELD_BYTES: u64 = 8 << 20;
/// What each may hold without a share, which is as much as its connection's buffer.
const FREE_BYTES: usize = 32 << 10;
/// How long a body may pause and keep a share that others are waiting for.
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Reads a body to its end, and returns the bytes at `part`, or the first of them, if it is exactly
/// `expected` bytes long. `alive` is notified of each chunk. The caller gives up on a silent body.
pub async fn measure(
    response: Response,
    part: Range<u64>,
    expected: u64,
    held: &Buffers,
    alive: &Notify,
) -> Result<Option<Bytes>> {
    let marks_its_end = response.headers().contains_key("transfer-encoding");
    let mut limit = (part.end - part.start).min(MAX_HELD_BYTES) as usize;
    let mut chunks = slice(response.into_body(), part);
    let (mut kept, mut share, mut length) = (Vec::new(), None, 0);
    while length <= expected {
        let bytes;
        match timeout(MAX_PAUSE, chunks.next()).await {
            Ok(Some(chunk)) => (bytes, length) = chunk?,
            Ok(None) => break,
            Err(_) => {
                if held.is_exhausted() && share.take().is_some() {
                    limit = FREE_BYTES;
                    kept.truncate(limit);
                    kept.shrink_to_fit();
                }
                continue;
            }
        }
        alive.notify_one();
        let bytes = &bytes[..bytes.len().min(limit - kept.len())];
        if share.is_none() && kept.len() + bytes.len() > FREE_BYTES {
            share = Some(held.share(limit as u64).await);
            kept.reserve_exact(limit - kept.len());
        }
        kept.extend_from_slice(bytes);
    }
    if length < expected && !marks_its_end {
        return Err(cut_short());
    }
    Ok((length == expected).then(|| match share {
        Some(share) => share.hold(kept),
        None => kept.into(),
    }))
}
