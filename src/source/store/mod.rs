//! A prefix of a bucket as a source: its keys as directories and files.
//!
//! Requests are made here and only signed by `object_store`, whose own listings and paths cannot
//! carry every key.

mod azure;
mod client;
mod credentials;
mod dialect;
mod gcs;
mod http;
mod raw;
mod read;
mod s3;
mod version;
mod xml;

use super::{
    Access, Attrs, Backend, Bucket, Cursor, Entry, Error, Kind, Page, Result, Version, check_path,
    is_name,
};
use bytes::Bytes;
use client::{Call, Client};
use futures_util::stream::BoxStream;
use moka::sync::Cache;
use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

const MAX_KEY_BYTES: usize = 1024;
const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_OLD_VERSIONS: u64 = 1024;

pub struct Store {
    name: String,
    /// Empty, or ends with `/`.
    prefix: Vec<u8>,
    client: Client,
    /// Whether a listing has shown versions that headers show too. Some servers list no ETags.
    headers_suffice: AtomicBool,
    /// The ids of versions that were replaced while they were being read.
    old_versions: Cache<(Vec<u8>, Version), String>,
}

impl Store {
    pub async fn open(bucket: &Bucket, access: &Access) -> Result<Self> {
        let client = Client::open(bucket, access).await?;
        Ok(Self {
            name: bucket.to_string(),
            prefix: as_prefix(bucket.prefix.clone().into()),
            headers_suffice: AtomicBool::new(!client.service.dialect().may_omit_etags),
            old_versions: Cache::new(MAX_OLD_VERSIONS),
            client,
        })
    }

    fn key(&self, path: &[u8]) -> Result<Vec<u8>> {
        check_path(path)?;
        let key = [&self.prefix, path].concat();
        (key.len() <= MAX_KEY_BYTES)
            .then_some(key)
            .ok_or(Error::NotFound)
    }

    /// One page of the keys that begin with `prefix`, up to their next `/`.
    async fn objects(
        &self,
        kind: &[(&str, &str)],
        prefix: &[u8],
        more: Option<(&str, &[u8])>,
    ) -> Result<xml::Objects> {
        let kind = kind.iter().map(|(name, value)| (*name, value.as_bytes()));
        let query = kind
            .chain([("delimiter", &b"/"[..]), ("prefix", prefix)])
            .chain(more);
        let call = Call {
            query: query.collect(),
            ..Call::default()
        };
        let response = self.client.send(&call).await.map_err(|error| match error {
            Error::NotFound | Error::Changed => {
                Error::Failed("the server knows no such bucket".into())
            }
            other => other,
        })?;
        let document = client::collect(response.into_body(), MAX_PAGE_BYTES).await?;
        let page = xml::parse(&document, self.client.service.dialect())?;
        let is_file = |object: &&xml::Object| object.attrs.kind == Kind::File;
        if let Some(file) = page.objects.iter().find(is_file)
            && version::is_in_headers(&file.attrs.version)
        {
            self.headers_suffice.store(true, Relaxed);
        }
        Ok(page)
    }

    /// The first keys that begin with `prefix`. A page can be empty and yet not the last.
    async fn first_objects(&self, prefix: &[u8]) -> Result<Vec<xml::Object>> {
        let dialect = self.client.service.dialect();
        // Two, so that a server which leaves out a directory's own marker still shows a key.
        let few = [dialect.list, &[(dialect.page_size, "2")]].concat();
        let mut page = self.objects(&few, prefix, None).await?;
        while page.objects.is_empty()
            && let Some(token) = page.token
        {
            page = self
                .objects(
                    dialect.list,
                    prefix,
                    Some((dialect.token, token.as_bytes())),
                )
                .await?;
        }
        Ok(page.objects)
    }

    async fn is_directory(&self, key: &[u8]) -> Result<bool> {
        Ok(key.len() < MAX_KEY_BYTES
            && !self.first_objects(&as_prefix(key.into())).await?.is_empty())
    }

    /// An object's attributes as its directory's listing has them.
    async fn listed(&self, key: &[u8]) -> Result<Attrs> {
        let object = self
            .first_objects(key)
            .await?
            .into_iter()
            .find(|object| object.key == key);
        object.map(|object| object.attrs).ok_or(Error::NotFound)
    }

    async fn object(&self, key: &[u8]) -> Result<Attrs> {
        if self.headers_suffice.load(Relaxed) {
            let call = Call {
                method: ::http::Method::HEAD,
                key,
                ..Call::default()
            };
            let response = self.client.send(&call).await;
            match response.map(|response| self.described(response.headers())) {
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
        self.client.service.dialect().start_after.is_some()
    }

    async fn check(&self) -> Result<()> {
        if self.first_objects(&self.prefix).await?.is_empty() && !self.prefix.is_empty() {
            return Err(Error::Failed(
                "the bucket has no objects under that prefix".into(),
            ));
        }
        Ok(())
    }

    async fn list(&self, dir: &[u8], from: Cursor) -> Result<Page> {
        let dialect = self.client.service.dialect();
        let prefix = as_prefix(self.key(dir)?);
        let after;
        let position = match &from {
            Cursor::Start => None,
            Cursor::Token(token) => Some((dialect.token, token.as_bytes())),
            Cursor::After(name) => {
                after = [&prefix, name.as_bytes()].concat();
                dialect.start_after.map(|parameter| (parameter, &after[..]))
            }
        };
        let listed = self.objects(dialect.list, &prefix, position).await?;
        if matches!(&from, Cursor::Token(token) if listed.token.as_ref() == Some(token)) {
            return Err(Error::Failed(
                "the server repeats one page of a listing".into(),
            ));
        }
        let mut page = Page {
            next: listed.token.map(Cursor::Token),
            ..Page::default()
        };
        for xml::Object { key, attrs, .. } in listed.objects {
            let (name, attrs) = match key.strip_prefix(&prefix[..]) {
                // This directory's own marker.
                Some([]) => continue,
                Some([name @ .., b'/']) => (name, version::directory()),
                Some(name) => (name, attrs),
                None => (&[][..], attrs),
            };
            if is_name(name) {
                page.entries.push(&Entry {
                    name,
                    kind: attrs.kind,
                    attrs: Some(attrs),
                });
            } else {
                page.skipped.push(String::from_utf8_lossy(&key).into());
            }
        }
        Ok(page)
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
