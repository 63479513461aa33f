//! Keeps the unread rest of a body that holds a whole object, for a read further on.
//!
//! A server that ignores ranges would otherwise send the object from its start for every read.

use super::{http::unavailable, read::Body};
use crate::source::{Attrs, Version};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

const MAX_TAILS: usize = 32;
const LIFETIME: Duration = Duration::from_secs(2);

/// A body that is known to be one version of an object as it is stored.
pub struct Tail {
    key: Vec<u8>,
    version: Version,
    size: u64,
    /// Where `unread` begins in the object. The body goes on where that ends.
    offset: u64,
    unread: Bytes,
    body: Incoming,
}

impl Tail {
    pub fn new(key: &[u8], attrs: &Attrs, body: Incoming) -> Self {
        Self {
            key: key.into(),
            version: attrs.version.clone(),
            size: attrs.size,
            offset: 0,
            unread: Bytes::new(),
            body,
        }
    }
}

#[derive(Clone, Default)]
pub struct Tails(Arc<Mutex<Vec<(Instant, Tail)>>>);

impl Tails {
    /// The tail that has the least to skip before `start`.
    pub fn take(&self, key: &[u8], attrs: &Attrs, start: u64) -> Option<Tail> {
        let mut tails = self.0.lock();
        let suits = |it: &Tail| {
            it.key == key
                && it.version == attrs.version
                && it.size == attrs.size
                && it.offset <= start
        };
        let suitable = tails.iter().enumerate().filter(|(_, (_, it))| suits(it));
        let (index, _) = suitable.max_by_key(|(_, (_, it))| it.offset)?;
        Some(tails.swap_remove(index).1)
    }

    /// The bytes at `range`. Each chunk that is skipped gives an empty one, as a sign of life.
    pub fn read(&self, tail: Tail, range: Range<u64>) -> Body {
        let next = move |state: Option<(Self, Tail)>| async move {
            let (tails, mut tail) = state?;
            if tail.unread.is_empty() {
                match tail.body.frame().await? {
                    Ok(frame) => tail.unread = frame.into_data().unwrap_or_default(),
                    Err(error) => return Some((Err(unavailable(&error)), None)),
                }
            }
            let within = |at: u64| at.saturating_sub(tail.offset).min(tail.unread.len() as u64);
            let (start, end) = (within(range.start), within(range.end));
            let bytes = tail.unread.split_to(end as usize).slice(start as usize..);
            tail.offset += end;
            if tail.offset < range.end {
                return Some((Ok(bytes), Some((tails, tail))));
            }
            tails.keep(tail);
            Some((Ok(bytes), None))
        };
        stream::unfold(Some((self.clone(), tail)), next).boxed()
    }

    fn keep(self, tail: Tail) {
        let mut tails = self.0.lock();
        if tail.offset >= tail.size || tails.len() >= MAX_TAILS {
            return;
        }
        tails.push((Instant::now(), tail));
        drop(tails);
        tokio::spawn(async move {
            sleep(LIFETIME).await;
            self.0.lock().retain(|(at, _)| at.elapsed() < LIFETIME);
        });
    }
}
