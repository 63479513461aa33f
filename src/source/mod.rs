//! Where the dataset lives. Nothing here ever writes to it.
//!
//! A path is bytes relative to the source's root, with `/` between names and none at either end.
//! The root is the empty path.

mod attrs;
mod buffers;
mod directory;
mod health;
mod hedge;
mod keyspace;
mod lateness;
mod listing;
mod location;
mod retry;
mod scan;
mod shared;
mod store;

pub use attrs::{Attrs, Inode, Kind, Version};
pub use directory::{Directory, grants_everyone};
pub use lateness::Lateness;
pub use listing::{Entry, Listing};
pub use location::{Access, Bucket, Cloud, Location};
pub use shared::{SharedCache, SharedStats};

/// The parsers of what servers send, for the fuzz targets.
pub mod parsers {
    pub use super::directory::mode_suffices;
    pub use super::store::{
        dialect::{AZURE, GCS, S3},
        refusal::Refusal,
        xml::parse as parse_listing,
    };
}

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use retry::{Patience, Request, Retrier};
use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long [`Source::check`] waits for an answer, and for how long it retries a failure.
const CHECK_SILENCE: Duration = Duration::from_secs(8);
const CHECK_RETRIES: Duration = Duration::from_millis(1500);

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

impl Error {
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Throttled(_) | Self::Unavailable(_))
    }
}

/// The size of each pool of buffers: a directory source has one, and a shared cache two.
const BUFFER_BYTES: usize = 32 << 20;

pub const CURRENT_BYTES: u64 = directory::CHUNK_BYTES;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a page of a listing starts.
#[derive(Clone, Debug)]
pub enum Cursor {
    Start,
    /// Where the backend's last page ended.
    Token(String),
    /// After this name, on backends that can seek. One entry and a token are answer enough.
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

    /// The source as a directory, whose files can change in place and have rights of their own.
    fn directory(&self) -> Option<&Directory> {
        None
    }

    /// Whether a listing can start at [`Cursor::After`].
    fn seeks(&self) -> bool {
        false
    }

    /// Whether a second request may get through while the first hangs. On a kernel mount it would
    /// only pin another thread.
    fn worth_repeating(&self) -> bool {
        true
    }

    /// Fails unless the source exists and can be listed.
    async fn check(&self) -> Result<()> {
        self.list(b"", Cursor::Start).await.map(drop)
    }

    /// Whether a shared cache may hold this version: whoever reaches the source may read it.
    async fn is_public(&self, _path: &[u8], _version: &Version) -> bool {
        true
    }

    /// A store has no directories of its own, so there a missing one lists as empty.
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
    pub shared: Option<SharedStats>,
}

/// A backend that is retried until it answers or `timeout` has passed without progress.
pub struct Source {
    backend: Arc<dyn Backend>,
    retrier: Arc<Retrier>,
    shared: Option<shared::Shared>,
    failed_listings: scan::Failures,
}

impl Source {
    pub fn new(backend: Arc<dyn Backend>, timeout: Duration) -> Self {
        let retrier = Arc::new(Retrier::new(&*backend, timeout));
        Self {
            backend,
            retrier,
            shared: None,
            failed_listings: scan::Failures::default(),
        }
    }

    /// Asks the source nothing, so it succeeds while the source is down.
    pub async fn open(location: &Location, access: &Access) -> Result<Self> {
        let backend: Arc<dyn Backend> = match location {
            Location::Directory(path) => Arc::new(directory::Directory::new(path, access)?),
            Location::Store(bucket) => Arc::new(store::Store::open(bucket, access).await?),
        };
        Ok(Self::new(backend, access.timeout))
    }

    /// As [`Source::open`], reading through a shared cache. Asks that nothing either.
    pub async fn open_shared(
        location: &Location,
        access: &Access,
        cache: &SharedCache,
    ) -> Result<Self> {
        let source = Self::open(location, access).await?.backend;
        let shared = shared::Shared::open(source, location, access, cache).await?;
        Ok(Self {
            shared: Some(shared.clone()),
            ..Self::new(Arc::new(shared), access.timeout)
        })
    }

    /// Proves within seconds that the source can be listed, or says in one line why not.
    pub async fn check(&self) -> Result<()> {
        let start = Instant::now();
        let cause = loop {
            match timeout_at(start + CHECK_SILENCE, self.backend.check()).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) if error.is_transient() && start.elapsed() < CHECK_RETRIES => {
                    sleep(CHECK_RETRIES / 10).await;
                }
                Ok(Err(error)) => break error.to_string(),
                Err(_) => break format!("no answer in {CHECK_SILENCE:?}"),
            }
        };
        let source = self.backend.identity();
        Err(Error::Failed(format!("cannot list {source}: {cause}")))
    }

    /// The most that its own buffers for content can take.
    pub fn buffer_bytes(&self) -> u64 {
        let pools =
            usize::from(!self.backend.lists_attrs()) + 2 * usize::from(self.shared.is_some());
        (pools * BUFFER_BYTES) as u64
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The whole directory, sorted.
    pub async fn list(&self, dir: &[u8]) -> Result<Listing> {
        let listing = scan::whole(&self.backend, &self.retrier, dir).await;
        listing.inspect_err(|error| self.failed_listings.note(dir, error))
    }

    /// The whole directory, sorted, if one request lists it.
    pub async fn list_if_small(&self, dir: &[u8]) -> Result<Option<Listing>> {
        let listing = scan::one_page(&*self.backend, &self.retrier, dir).await;
        listing.inspect_err(|error| self.failed_listings.note(dir, error))
    }

    pub async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        let attempt = || self.backend.stat(path);
        self.retrier.ask(Request::Stat, attempt).await
    }

    /// As [`Directory::stat_above`]. A store's directories have no attributes.
    pub async fn stat_above(&self, path: &[u8], from_server: bool) -> Result<Vec<Attrs>> {
        let Some(directory) = self.backend.directory() else {
            return Ok(Vec::new());
        };
        let attempt = || directory.stat_above(path, from_server);
        self.retrier.ask(Request::StatAbove, attempt).await
    }

    /// Reads at most [`CURRENT_BYTES`] of whatever a file of a directory source holds now, and then
    /// its attributes. The bytes belong to no version until the caller has shown that they do.
    pub async fn read_current(
        &self,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<(Bytes, Attrs)> {
        let directory = self.backend.directory().ok_or(Error::Changed)?;
        let mut patience = Patience::new(&self.retrier, Request::Read);
        let attempt = || directory.read_current(path, attrs, range.clone());
        let (bytes, attrs) = patience.until_answered(attempt).await?;
        patience.progressed();
        let fetched_bytes = &self.retrier.counts.fetched_bytes;
        fetched_bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok((bytes, attrs))
    }

    /// Gives `sink` each byte of `range` once, in order. A file that has only just changed is
    /// first given time to settle.
    pub async fn read(
        &self,
        path: &[u8],
        attrs: &Attrs,
        mut range: Range<u64>,
        sink: &mut (dyn FnMut(&[u8]) + Send),
    ) -> Result<()> {
        if range.end > attrs.size {
            return Err(Error::Failed("read past the end of a file".into()));
        }
        let directory = self.backend.directory();
        let unsettled = directory.map(|it| it.settles_in(attrs, Duration::ZERO));
        if let Some(wait) = unsettled.filter(|wait| !wait.is_zero()) {
            // It is held open meanwhile, so that it outlives its name.
            let open = Box::pin(self.read_current(path, attrs, 0..0));
            let _ = tokio::join!(sleep(wait), timeout(wait, open));
        }
        let mut patience = Patience::new(&self.retrier, Request::Read);
        while !range.is_empty() {
            let rest = range.clone();
            let start = || async {
                let mut body = self.backend.read(path, attrs, rest.clone()).await?;
                let first = body.next().await.unwrap_or_else(|| Err(cut_short()))?;
                Ok((first, body))
            };
            let (mut chunk, mut body) = patience.until_answered(start).await?;
            let error = loop {
                let length = (range.end - range.start).min(chunk.len() as u64);
                if length > 0 {
                    sink(&chunk[..length as usize]);
                    range.start += length;
                    self.retrier.counts.fetched_bytes.fetch_add(length, Relaxed);
                    patience.progressed();
                }
                if range.is_empty() {
                    return Ok(());
                }
                drop(chunk);
                match timeout(self.retrier.stall(), body.next()).await {
                    Ok(Some(Ok(next))) => chunk = next,
                    Ok(Some(Err(error))) => break error,
                    Ok(None) => break cut_short(),
                    Err(_) => break Error::Unavailable("the transfer stalled".into()),
                }
            };
            drop(body);
            patience.back_off(error).await?;
        }
        Ok(())
    }

    /// Returns once requests for metadata go unanswered, and at once while they do.
    pub async fn outage(&self) {
        self.retrier.health.outage().await
    }

    /// Returns once an answer about metadata that is awaited from now on is unlikely to come
    /// soon: in an outage, or when it is late while some part of the source does not answer.
    pub async fn stalled(&self) {
        self.retrier.health.stalled().await
    }

    /// How many requests for metadata have gone unanswered for seconds.
    pub fn hung_requests(&self) -> usize {
        self.retrier.health.hung()
    }

    /// Whether any request for metadata has been answered since `moment`.
    pub fn has_answered_since(&self, moment: Instant) -> bool {
        self.retrier.health.has_answered_since(moment)
    }

    /// How many requests the source has throttled.
    pub fn throttled(&self) -> u64 {
        self.retrier.counts.throttled.load(Relaxed)
    }

    pub fn stats(&self) -> SourceStats {
        let counts = &self.retrier.counts;
        let shared = self.shared.as_ref().map(shared::Shared::stats);
        let shared_bytes = shared.as_ref().map_or(0, |shared| shared.hit_bytes);
        SourceStats {
            name: self.backend.name().into(),
            reachable: self.retrier.health.reachable(),
            fetched_bytes: counts
                .fetched_bytes
                .load(Relaxed)
                .saturating_sub(shared_bytes),
            read_requests: counts.requests(Request::Read).load(Relaxed),
            list_requests: counts.requests(Request::List).load(Relaxed),
            stat_requests: counts.requests(Request::Stat).load(Relaxed),
            retries: counts.retries.load(Relaxed),
            throttled: self.throttled(),
            hedged: counts.hedged.load(Relaxed),
            skipped_names: self.retrier.skipped.count(),
            shared,
        }
    }
}

fn cut_short() -> Error {
    Error::Unavailable("the transfer was cut short".into())
}

/// Whether `name` can be one step of a path.
fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && memchr::memchr2(b'/', 0, name).is_none()
}

/// Keeps every request inside the source: a path with `..` or an empty step names nothing.
fn check_path(path: &[u8]) -> Result<()> {
    let valid = path.is_empty() || path.split(|&byte| byte == b'/').all(is_name);
    valid.then_some(()).ok_or(Error::NotFound)
}

#[cfg(test)]
mod tests;
