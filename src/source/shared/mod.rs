//! A tier that many nodes share, on an S3-compatible store, in front of any backend.
//!
//! Only file contents are shared; names and versions always come from the source. What the store
//! lacks, damages or is slow to give is read from the source instead, so it can cost time only.

mod entry;
mod gate;
mod tier;
mod writer;

use super::{
    Access, Attrs, Backend, Bucket, Cloud, Cursor, Error, Location, Page, Result, Version,
    buffers::Buffers, cut_short, store::Store,
};
use bytes::Bytes;
use entry::{File, SEGMENT_BYTES};
use futures_util::{
    StreamExt, TryStreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use std::{ops::Range, sync::Arc};
use tier::Tier;
use tokio::time::Instant;
use writer::{Recorder, Writer};

/// The part of a read whose segments are looked up at once.
const WINDOW_BYTES: u64 = 8 * SEGMENT_BYTES;

/// Where the shared cache is. What is not given is as for the source.
#[derive(Clone, Debug)]
pub struct SharedCache {
    pub location: Location,
    pub endpoint_url: Option<String>,
    pub profile: Option<String>,
}

/// Hits and misses count segments.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct SharedStats {
    /// False while it stands aside.
    pub usable: bool,
    pub hits: u64,
    pub hit_bytes: u64,
    pub misses: u64,
    pub damaged: u64,
    pub errors: u64,
    pub written_bytes: u64,
    /// From the source, and not written because the store was behind or failing.
    pub dropped_bytes: u64,
}

#[derive(Clone)]
pub struct Shared {
    source: Arc<dyn Backend>,
    identity: Arc<str>,
    tier: Arc<Tier>,
    writer: Arc<Writer>,
    buffers: Arc<Buffers>,
}

/// One version of one path.
struct Wanted {
    path: Vec<u8>,
    attrs: Attrs,
    file: File,
}

enum Step {
    Hit(Bytes),
    Miss(Range<u64>),
}

type Body = BoxStream<'static, Result<Bytes>>;

impl Shared {
    pub async fn open(
        source: Arc<dyn Backend>,
        location: &Location,
        access: &Access,
        cache: &SharedCache,
    ) -> Result<Self> {
        let Location::Store(
            bucket @ Bucket {
                cloud: Cloud::S3, ..
            },
        ) = &cache.location
        else {
            return Err(Error::Failed(
                "--shared-cache must be s3://bucket/prefix".into(),
            ));
        };
        let inherits = !matches!(location, Location::Store(other) if other.cloud != Cloud::S3);
        let inherited = if inherits {
            access.clone()
        } else {
            Access::default()
        };
        let access = Access {
            endpoint_url: cache.endpoint_url.clone().or(inherited.endpoint_url),
            no_sign_request: inherited.no_sign_request && cache.profile.is_none(),
            profile: cache.profile.clone().or(inherited.profile),
            ..inherited
        };
        let store = Store::open(bucket, &access).await;
        let store = store.map_err(|error| Error::Failed(format!("--shared-cache: {error}")))?;
        let identity = source.identity();
        // Equal endpoints leave equal ends of the two identities.
        let same_server =
            identity.strip_prefix(source.name()) == store.identity().strip_prefix(store.name());
        if same_server && matches!(location, Location::Store(other) if other.overlaps(bucket)) {
            return Err(Error::Failed(format!(
                "--shared-cache {bucket} overlaps the source, which is never written to; use another bucket or prefix"
            )));
        }
        let name = store.identity();
        let tier = Arc::new(Tier::new(store, name));
        Ok(Self {
            identity: identity.into(),
            writer: Arc::new(Writer::new(source.clone(), tier.clone())),
            buffers: Arc::new(Buffers::new(crate::source::BUFFER_BYTES)),
            source,
            tier,
        })
    }

    pub fn stats(&self) -> SharedStats {
        self.tier.stats()
    }

    /// Looks up every segment of `range` at once. Misses that touch become one read of the source.
    async fn steps(&self, file: File, range: Range<u64>) -> Vec<Step> {
        if !self.tier.is_worth_asking(file.segment_at(range.start)) {
            return vec![Step::Miss(range)];
        }
        // Taken in one go, or reads that each had half of theirs could wait for each other.
        let blocks = file.segment_at(range.start).blocks(&range);
        let mut share = self.buffers.share(blocks.end - blocks.start).await;
        let lookups = file.parts(range).map(|(segment, part)| {
            let blocks = segment.blocks(&part);
            let share = share.split(blocks.end - blocks.start);
            async move {
                match self.tier.get(&segment, &part).await {
                    Some(bytes) => Step::Hit(share.hold(bytes)),
                    None => Step::Miss(part),
                }
            }
        });
        let mut steps = join_all(lookups).await;
        steps.dedup_by(|next, last| match (last, next) {
            (Step::Miss(last), Step::Miss(next)) => {
                last.end = next.end;
                true
            }
            _ => false,
        });
        steps
    }

    async fn take(self, wanted: Arc<Wanted>, step: Step) -> Result<Body> {
        let range = match step {
            Step::Hit(bytes) => {
                self.tier
                    .count(|stats| stats.hit_bytes += bytes.len() as u64);
                return Ok(stream::iter([Ok(bytes)]).boxed());
            }
            Step::Miss(range) => range,
        };
        let (asked, length) = (Instant::now(), range.end - range.start);
        let body = self
            .source
            .read(&wanted.path, &wanted.attrs, range.clone())
            .await?;
        let recorder = Recorder::new(self.writer, wanted, range);
        // Hits may follow, so the body must be exactly as long as the miss, or end in an error.
        let chunks = stream::try_unfold(
            (body, recorder, length),
            move |(mut body, mut recorder, left)| {
                let tier = self.tier.clone();
                async move {
                    if left == 0 {
                        return Ok(None);
                    }
                    let mut chunk = body.next().await.unwrap_or_else(|| Err(cut_short()))?;
                    if left == length {
                        tier.source_answered(asked.elapsed());
                    }
                    chunk.truncate(left as usize);
                    recorder.record(&chunk);
                    let left = left - chunk.len() as u64;
                    Ok(Some((chunk, (body, recorder, left))))
                }
            },
        );
        Ok(chunks.boxed())
    }
}

#[async_trait::async_trait]
impl Backend for Shared {
    fn name(&self) -> &str {
        self.source.name()
    }

    fn identity(&self) -> String {
        self.source.identity()
    }

    fn lists_attrs(&self) -> bool {
        self.source.lists_attrs()
    }

    fn directory(&self) -> Option<&super::Directory> {
        self.source.directory()
    }

    fn seeks(&self) -> bool {
        self.source.seeks()
    }

    fn worth_repeating(&self) -> bool {
        self.source.worth_repeating()
    }

    async fn check(&self) -> Result<()> {
        self.source.check().await
    }

    async fn is_public(&self, path: &[u8], version: &Version) -> bool {
        self.source.is_public(path, version).await
    }

    async fn list(&self, dir: &[u8], from: Cursor) -> Result<Page> {
        self.source.list(dir, from).await
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        self.source.stat(path).await
    }

    async fn read(&self, path: &[u8], attrs: &Attrs, range: Range<u64>) -> Result<Body> {
        // Objects have no mode. A file whose mode keeps anyone out is never in the store.
        if attrs.mode != 0 && attrs.mode & 0o044 != 0o044 {
            return self.source.read(path, attrs, range).await;
        }
        let file = File::new(&self.identity, path, attrs);
        let wanted = Arc::new(Wanted {
            path: path.into(),
            attrs: attrs.clone(),
            file,
        });
        // Windows end where segments do, so that none is looked up twice.
        let starts =
            (file.segment_at(range.start).range().start..range.end).step_by(WINDOW_BYTES as usize);
        let windows =
            starts.map(move |start| range.start.max(start)..range.end.min(start + WINDOW_BYTES));
        let (looker, taker) = (self.clone(), self.clone());
        let steps = stream::iter(windows).then(move |window| {
            let looker = looker.clone();
            async move { stream::iter(looker.steps(file, window).await) }
        });
        let bodies = steps
            .flatten()
            .then(move |step| taker.clone().take(wanted.clone(), step));
        Ok(bodies.try_flatten().boxed())
    }
}
