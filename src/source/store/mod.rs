//! A prefix of a bucket as a source: its keys as directories and files.
//!
//! The clouds' libraries supply endpoints, credentials and signatures. The requests are made here,
//! because `object_store` cannot carry every key and the AWS SDK takes much more CPU for each.

mod azure;
mod client;
mod credentials;
mod denials;
pub(super) mod dialect;
mod gcs;
mod http;
mod list;
mod measure;
mod proof;
mod raw;
mod read;
mod redirect;
pub(super) mod refusal;
mod response;
mod s3;
mod tails;
mod version;
pub(super) mod xml;

use super::{
    Access, Attrs, Backend, Bucket, Cursor, Error, Page, Result, Version, buffers::Buffers,
    check_path,
};
use bytes::Bytes;
use client::{Action, Call, Client};
use denials::Denials;
use dialect::Dialect;
use futures_util::stream::BoxStream;
use list::Position;
use moka::sync::Cache;
use std::{
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

const MAX_KEY_BYTES: usize = 1024;
const MAX_OLD_VERSIONS: u64 = 1024;
const MAX_PROVEN_OBJECTS: u64 = 1024;

/// A body that is still being checked holds a clone.
#[derive(Clone)]
pub struct Store(Arc<State>);

impl Deref for Store {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

pub struct State {
    name: String,
    /// Empty, or ends with `/`.
    prefix: Vec<u8>,
    client: Client,
    /// The index of the first of the dialect's forms of listing that the server knows.
    list_form: AtomicUsize,
    /// Whether a listing has shown versions that headers show too. Some servers list no ETags.
    headers_suffice: AtomicBool,
    /// The ids of versions that were replaced while they were being read.
    old_versions: Cache<(Vec<u8>, Version), String>,
    /// For each object that took more than one look, the kind of response that proved right.
    proven: Cache<Vec<u8>, proof::Proven>,
    /// Flawed responses, which like denials are final only once they have lasted.
    flaws: Denials,
    tails: tails::Tails,
    /// Bounds the bytes that are held back until their body has been measured.
    held: Buffers,
}

impl Store {
    pub async fn open(bucket: &Bucket, access: &Access) -> Result<Self> {
        let client = Client::open(bucket, access).await?;
        Ok(Self(Arc::new(State {
            name: bucket.to_string(),
            prefix: as_prefix(bucket.prefix.clone().into()),
            list_form: AtomicUsize::new(0),
            headers_suffice: AtomicBool::new(!client.service.dialect().may_omit_etags),
            old_versions: Cache::new(MAX_OLD_VERSIONS),
            proven: Cache::new(MAX_PROVEN_OBJECTS),
            flaws: Denials::default(),
            tails: tails::Tails::default(),
            held: Buffers::new(measure::ALL_HELD_BYTES),
            client,
        })))
    }

    fn dialect(&self) -> &'static Dialect {
        self.client.service.dialect()
    }

    fn key(&self, path: &[u8]) -> Result<Vec<u8>> {
        check_path(path)?;
        let key = [&self.prefix, path].concat();
        (key.len() <= MAX_KEY_BYTES)
            .then_some(key)
            .ok_or(Error::NotFound)
    }

    async fn is_directory(&self, key: &[u8]) -> Result<bool> {
        Ok(key.len() < MAX_KEY_BYTES && self.has_keys(&as_prefix(key.into())).await?)
    }

    /// An object's attributes as its directory's listing has them.
    async fn listed(&self, key: &[u8]) -> Result<Attrs> {
        let prefix = match self.dialect().lists_only_directories {
            true => &key[..memchr::memrchr(b'/', key).map_or(0, |slash| slash + 1)],
            false => key,
        };
        let is_it = |object: &xml::Object| object.key == key;
        let page = self.objects(prefix, Position::Peek).await?;
        // In byte order it would have come first. In another it can be anywhere, so a HEAD says
        // whether the other pages are worth reading.
        if page.token.is_some()
            && !page.objects.iter().any(is_it)
            && let Err(Error::NotFound) = self.head(key).await
        {
            return Err(Error::NotFound);
        }
        let object = self.search(prefix, page, is_it).await?;
        object.map(|object| object.attrs).ok_or(Error::NotFound)
    }

    async fn head(&self, key: &[u8]) -> Result<Option<Attrs>> {
        let response = self.client.send(&Call::new(Action::Stat, key)).await?;
        Ok(response::attrs_in(response.headers(), self.dialect()))
    }

    async fn object(&self, key: &[u8]) -> Result<Attrs> {
        if self.headers_suffice.load(Relaxed) {
            match self.head(key).await {
                Ok(Some(attrs)) => return Ok(attrs),
                // An object that may not be read is still there, and a listing says why not.
                Ok(None) | Err(Error::Denied(_) | Error::Failed(_)) => {}
                Err(error) => return Err(error),
            }
        }
        self.listed(key).await
    }
}

fn as_prefix(mut key: Vec<u8>) -> Vec<u8> {
    if key.last().is_some_and(|&last| last != b'/') {
        key.push(b'/');
    }
    key
}

#[async_trait::async_trait]
impl Backend for Store {
    fn name(&self) -> &str {
        &self.name
    }

    fn identity(&self) -> String {
        match self.client.service.endpoint() {
            Some(endpoint) => format!("{} at {endpoint}", self.name),
            None => self.name.clone(),
        }
    }

    fn lists_attrs(&self) -> bool {
        true
    }

    fn seeks(&self) -> bool {
        self.dialect()
            .list
            .iter()
            .all(|form| form.start_after.is_some())
    }

    async fn check(&self) -> Result<()> {
        if !self.has_keys(&self.prefix).await? && !self.prefix.is_empty() {
            return Err(Error::Failed(
                "the bucket has no objects under that prefix".into(),
            ));
        }
        Ok(())
    }

    /// A shared cache would hold in the clear what the bucket holds under its owner's key.
    async fn is_public(&self, _path: &[u8], _version: &Version) -> bool {
        !self.client.service.has_customer_key()
    }

    async fn list(&self, dir: &[u8], from: Cursor) -> Result<Page> {
        let prefix = as_prefix(self.key(dir)?);
        let after;
        let position = match &from {
            Cursor::Start => Position::Start,
            Cursor::Token(token) => Position::Token(token),
            Cursor::After(name) => {
                after = [&prefix, name.as_bytes()].concat();
                Position::After(&after)
            }
        };
        let listed = self.objects(&prefix, position).await?;
        Ok(Page {
            next: listed.token.map(Cursor::Token),
            ..list::entries(&prefix, listed.objects)
        })
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        if path.is_empty() {
            return Ok(version::directory());
        }
        let key = self.key(path)?;
        let (is_directory, object) = tokio::join!(self.is_directory(&key), self.object(&key));
        match (is_directory, object) {
            (Ok(true), _) => Ok(version::directory()),
            (Ok(false), object) => object,
            // With a hierarchical namespace, Azure refuses to list beneath a file.
            (Err(Error::Failed(_)), Ok(file)) => Ok(file),
            (Err(error), _) => Err(error),
        }
    }

    async fn read(
        &self,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.read_version(self.key(path)?, attrs, range).await
    }
}
