//! Reads a file in chunks, and yields each only after the server has confirmed the version.
//!
//! A chunk is one job: open, read, confirm. Nothing is asked before the read, because a settled
//! file that still has its version afterwards had it throughout.

use super::{
    beneath::Root,
    inode::{FROM_SERVER, Status},
};
use crate::{
    pool::Pool,
    source::{
        Attrs, Error, Kind, Result, Version,
        buffers::{Buffers, Share},
        lateness::Lateness,
    },
};
use bytes::Bytes;
use futures_util::{Stream, stream};
use moka::{policy::EvictionPolicy, sync::Cache};
use rustix::{
    buffer::spare_capacity,
    fs::{Advice, OFlags, SeekFrom, fadvise, seek},
    io::{Errno, pread},
};
use std::{num::NonZeroU64, ops::Range, os::fd::OwnedFd, sync::Arc, time::Duration};
use tokio::sync::oneshot;

/// More than the reads that are let hang, so that there is a thread for the next.
const THREADS: usize = 2048;
pub const CHUNK_BYTES: u64 = 2 << 20;
/// Part of the buffers is for small chunks alone, so that they never queue behind large ones.
const SMALL_CHUNK_BYTES: u64 = 256 << 10;
const SMALL_BUFFER_BYTES: usize = 4 << 20;
const MAX_HELD: u64 = 1024;
const HELD_IDLE: Duration = Duration::from_secs(600);

pub struct Reader {
    root: Arc<Root>,
    with_acls: bool,
    pool: Pool,
    buffers: Buffers,
    small_buffers: Buffers,
    lateness: Lateness,
    /// Files that are read in parts stay open, so that they outlive their names.
    held: Cache<HeldKey, Arc<OwnedFd>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct HeldKey {
    path: Vec<u8>,
    version: Version,
    remounts: u64,
}

/// A descriptor that is closed after the answer has been sent, since closing can be a round trip.
type ToClose = Option<Arc<OwnedFd>>;

impl Reader {
    pub fn new(root: Arc<Root>, with_acls: bool) -> Self {
        let held = Cache::builder()
            .max_capacity(MAX_HELD.min(super::descriptor_limit() / 4))
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(HELD_IDLE);
        Self {
            root,
            with_acls,
            pool: Pool::new("source-reads", THREADS),
            buffers: Buffers::new(crate::source::BUFFER_BYTES - SMALL_BUFFER_BYTES),
            small_buffers: Buffers::new(SMALL_BUFFER_BYTES),
            lateness: Lateness::default(),
            held: held.build(),
        }
    }

    pub fn stream(
        self: Arc<Self>,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> impl Stream<Item = Result<Bytes>> + use<> {
        let wanted = Arc::new((path.to_vec(), attrs.clone()));
        let chunks = range.clone().step_by(CHUNK_BYTES as usize);
        futures_util::StreamExt::then(stream::iter(chunks), move |start| {
            let (reader, wanted) = (self.clone(), wanted.clone());
            let chunk = start..range.end.min(start + CHUNK_BYTES);
            async move {
                let len = chunk.end - chunk.start;
                let read = move |reader: &Self, to_close: &mut ToClose| {
                    let bytes = reader.read_version(&wanted.0, &wanted.1, chunk, to_close)?;
                    Ok((bytes, ()))
                };
                Ok(reader.run(len, read).await?.0)
            }
        })
    }

    /// Reads up to [`CHUNK_BYTES`] of whatever the file holds now, and then its attributes. The
    /// file is the one that is open as the version in `attrs`, or else the one at `path`.
    pub async fn read_current(
        self: Arc<Self>,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<(Bytes, Attrs)> {
        let key = self.key(path.into(), attrs.version.clone());
        let len = range.end - range.start;
        let read = move |reader: &Self, _: &mut ToClose| {
            let file = match reader.held.get(&key) {
                Some(held) => held,
                None => reader.open(&key.path)?,
            };
            reader.await_write(&file);
            let bytes = read_uncached(&file, range.clone());
            let status = Status::of(&file, FROM_SERVER);
            let attrs = status.and_then(|it| it.complete(&reader.root, &file, reader.with_acls));
            match &attrs {
                Ok(attrs) if attrs.kind != Kind::File || attrs.size < range.end => {
                    return Err(Error::Changed);
                }
                Ok(_) => reader.held.insert(key, file),
                Err(_) => reader.held.invalidate(&key),
            }
            Ok((bytes?, attrs?))
        };
        self.run(len, read).await
    }

    pub fn carry_over(&self, path: Vec<u8>, old: Version, version: Version) {
        let key = self.key(path, old);
        if let Some(file) = self.held.get(&key) {
            self.held.insert(HeldKey { version, ..key }, file);
        }
    }

    fn key(&self, path: Vec<u8>, version: Version) -> HeldKey {
        let remounts = self.root.remounts();
        HeldKey {
            path,
            version,
            remounts,
        }
    }

    /// Runs a job that reads `len` bytes, once there is a buffer for them.
    async fn run<T: Send + 'static>(
        self: Arc<Self>,
        len: u64,
        read: impl FnOnce(&Self, &mut ToClose) -> Result<(Vec<u8>, T)> + Send + 'static,
    ) -> Result<(Bytes, T)> {
        let mut share = Some(self.share(len).await);
        let (sender, result) = oneshot::channel();
        let reader = self.clone();
        self.pool.spawn(move || {
            if !sender.is_closed() {
                let mut to_close = None;
                let _ = sender.send(read(&reader, &mut to_close));
            }
        });
        // A read that hangs has not touched its buffer, so its share can go to one that will.
        let result = async {
            result
                .await
                .map_err(|lost| Error::Failed(lost.to_string()))?
        };
        let result = std::pin::pin!(result);
        let result = self.lateness.watch(result, || share = None);
        let (bytes, rest) = match self.root.unless_remounted(result).await {
            Err(Error::NotFound) => return Err(Error::Changed),
            result => result?,
        };
        match share {
            Some(share) => Ok((share.hold(bytes), rest)),
            None => Ok((bytes.into(), rest)),
        }
    }

    async fn share(&self, len: u64) -> Share {
        tokio::select! {
            biased;
            share = self.buffers.share(len) => share,
            share = self.small_buffers.share(len), if len <= SMALL_CHUNK_BYTES => share,
        }
    }

    fn read_version(
        &self,
        path: &[u8],
        wanted: &Attrs,
        range: Range<u64>,
        to_close: &mut ToClose,
    ) -> Result<Vec<u8>> {
        let read = |file: &OwnedFd| {
            self.await_write(file);
            let bytes = read_uncached(file, range.clone());
            let now = Status::of(file, FROM_SERVER)?.attrs;
            let is_wanted = now.is_same_inode(wanted) && now.has_same_size_and_times(wanted);
            if is_wanted {
                bytes
            } else {
                Err(Error::Changed)
            }
        };
        let key = self.key(path.into(), wanted.version.clone());
        let in_parts = range != (0..wanted.size);
        if let Some(held) = self.held.get(&key) {
            match read(&held) {
                Ok(bytes) if !in_parts => {
                    *to_close = self.held.remove(&key);
                    return Ok(bytes);
                }
                Ok(bytes) => return Ok(bytes),
                // It stays open for `read_current`, unless the path still leads to the version.
                Err(Error::Changed) => {}
                // The descriptor may be stale while the path is good.
                Err(_) => self.held.invalidate(&key),
            }
        }
        let file = self.open(path)?;
        let bytes = read(&file)?;
        match in_parts {
            true => self.held.insert(key, file),
            false => *to_close = Some(file),
        }
        Ok(bytes)
    }

    fn open(&self, path: &[u8]) -> Result<Arc<OwnedFd>> {
        // Should the name now be a FIFO's, opening does not block and `pread` refuses it.
        let file = self.root.open(path, OFlags::NONBLOCK | OFlags::NOCTTY);
        // The cause may be a lack of descriptors, and the cache closes its surplus only lazily.
        let file = file.inspect_err(|_| self.held.run_pending_tasks())?;
        // Without read-ahead, the pages that are read are the only ones to drop.
        let _ = fadvise(&file, 0, None, Advice::Random);
        Ok(file.into())
    }

    /// Waits for a `write` of this host that is under way, however slow it is. On ext4, Btrfs and
    /// tmpfs this call takes the lock that a write holds. XFS takes it for a read in any case.
    fn await_write(&self, file: &OwnedFd) {
        if self.root.is_local() {
            let _ = seek(file, SeekFrom::Data(i64::MAX as u64));
        }
    }
}

/// Reads all of `range`, and takes it out of the page cache again.
fn read_uncached(file: &OwnedFd, range: Range<u64>) -> Result<Vec<u8>> {
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    while bytes.len() < length as usize {
        let offset = range.start + bytes.len() as u64;
        match pread(file, spare_capacity(&mut bytes), offset) {
            Ok(0) => return Err(Error::Failed("the file is shorter than its size".into())),
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let _ = fadvise(file, range.start, NonZeroU64::new(length), Advice::DontNeed);
    Ok(bytes)
}
