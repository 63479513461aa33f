//! Where the dataset lives. Nothing here ever writes to it.
//!
//! A path is bytes relative to the source's root, with `/` between names and none at either end.
//! The root is the empty path.

mod attrs;
mod listing;

pub use attrs::{Attrs, Kind, Version};
pub use listing::{Entry, Listing};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use std::{ops::Range, sync::Arc, time::Duration};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("no such file or directory")]
    NotFound,
    /// The version that was asked for is no longer to be had.
    #[error("changed or removed at the source")]
    Changed,
    #[error("{0}")]
    Denied(String),
    /// The source asks for fewer requests.
    #[error("{0}")]
    Throttled(String),
    /// Another attempt may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// Another attempt would fail too.
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Where a page of a listing starts.
#[derive(Clone, Debug)]
pub enum Cursor {
    Start,
    /// Where the backend's last page ended.
    Token(String),
    /// After this name, on backends that can seek.
    After(String),
}

#[derive(Debug, Default)]
pub struct Page {
    pub entries: Listing,
    pub next: Option<Cursor>,
    /// Names that cannot be shown as a path.
    pub skipped: Vec<String>,
}

/// One attempt at each operation on one kind of storage. [`Source`] adds the retries.
#[async_trait::async_trait]
pub trait Backend: Send + Sync + 'static {
    /// The source as a URL or an absolute path, with no credential in it.
    fn name(&self) -> &str;

    /// What tells this source from any other: its name and, for a store, its endpoint.
    fn identity(&self) -> String {
        self.name().into()
    }

    /// Whether listings carry attributes, so that one confirms every file in it.
    fn lists_attrs(&self) -> bool;

    async fn list(&self, dir: &[u8], from: Cursor) -> Result<Page>;

    async fn stat(&self, path: &[u8]) -> Result<Attrs>;

    /// Every byte that the stream yields belongs to the version in `attrs`.
    async fn read(
        &self,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>>;
}

/// What has been asked of the source since the serving process started.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct SourceStats {
    pub name: String,
    pub reachable: bool,
    pub fetched_bytes: u64,
    pub read_requests: u64,
    pub list_requests: u64,
    pub stat_requests: u64,
    pub retries: u64,
    pub throttled: u64,
    pub hedged: u64,
    pub skipped_names: u64,
}

/// A backend that is retried until it answers or `timeout` has passed without progress.
pub struct Source {
    backend: Arc<dyn Backend>,
}

impl Source {
    pub fn new(backend: Arc<dyn Backend>, _timeout: Duration) -> Self {
        Self { backend }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The whole directory, sorted.
    pub async fn list(&self, _dir: &[u8]) -> Result<Listing> {
        Err(Error::NotFound)
    }

    /// The whole directory, sorted, if one request lists it.
    pub async fn list_if_small(&self, _dir: &[u8]) -> Result<Option<Listing>> {
        Err(Error::NotFound)
    }

    pub async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        self.backend.stat(path).await
    }

    /// Gives `sink` each byte of `range` once, in order.
    pub async fn read(
        &self,
        _path: &[u8],
        _attrs: &Attrs,
        _range: Range<u64>,
        _sink: &mut (dyn FnMut(&[u8]) + Send),
    ) -> Result<()> {
        Err(Error::NotFound)
    }

    /// Returns once requests for metadata go unanswered, and at once while they do.
    pub async fn outage(&self) {
        std::future::pending().await
    }

    /// How many requests the source has throttled.
    pub fn throttled(&self) -> u64 {
        0
    }

    pub fn stats(&self) -> SourceStats {
        SourceStats::default()
    }
}
