//! A bound on the bytes that a backend holds between reading them and handing them on.

use bytes::Bytes;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Buffers(Arc<Semaphore>);

/// The right to hold some bytes, given back when dropped.
pub struct Share(OwnedSemaphorePermit);

impl Buffers {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes)))
    }

    /// `bytes` is at most the whole bound.
    pub async fn share(&self, bytes: u64) -> Share {
        let permit = self.0.clone().acquire_many_owned(bytes as u32).await;
        Share(permit.expect("the semaphore is never closed"))
    }

    /// Whether nothing is left, as is so whenever somebody waits for a share.
    pub fn is_exhausted(&self) -> bool {
        self.0.available_permits() == 0
    }

    pub fn try_share(&self, bytes: u64) -> Option<Share> {
        self.0
            .clone()
            .try_acquire_many_owned(bytes as u32)
            .ok()
            .map(Share)
    }
}

impl Share {
    /// Moves `bytes` of this share, or all that is left of it, into another.
    pub fn split(&mut self, bytes: u64) -> Self {
        let permit = self.0.split(self.0.num_permits().min(bytes as usize));
        Self(permit.expect("no more is taken than there is"))
    }

    /// Keeps the share for as long as any part of `bytes` lives.
    pub fn hold(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Held {
            bytes,
            _share: self,
        })
    }
}

struct Held {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
