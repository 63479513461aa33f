//! Fetches a range of one version of an object.
//!
//! The request asks for that version and that range, but servers ignore either. So only what the
//! response says about itself is believed.

use super::{
    Store,
    client::{Call, header},
    http::unavailable,
    version::{self, Stamp},
};
use crate::source::{Attrs, Error, Result, Version};
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http::{HeaderMap, StatusCode, header as name};
use http_body_util::BodyExt;
use std::ops::Range;

type Body = BoxStream<'static, Result<Bytes>>;

impl Store {
    pub(super) async fn read_version(
        &self,
        key: Vec<u8>,
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<Body> {
        match self.get(&key, attrs, None, &range).await {
            Err(Error::Changed) if !self.client.service.dialect().list_versions.is_empty() => {}
            current => return current,
        }
        let wanted = (key, attrs.version.clone());
        let id = match self.old_versions.get(&wanted) {
            Some(id) => id,
            None => self.find_old_version(&wanted.0, attrs).await?,
        };
        self.old_versions.insert(wanted.clone(), id.clone());
        match self.get(&wanted.0, attrs, Some(&id), &range).await {
            Err(error) if !error.is_transient() => Err(Error::Changed),
            old => old,
        }
    }

    async fn find_old_version(&self, key: &[u8], attrs: &Attrs) -> Result<String> {
        let versions = match self
            .objects(self.client.service.dialect().list_versions, key, None)
            .await
        {
            Ok(page) => page.objects,
            Err(error) if error.is_transient() => return Err(error),
            // The store keeps no versions, or will not show them.
            Err(_) => Vec::new(),
        };
        let old = versions
            .into_iter()
            .find(|old| old.key == key && is_same(&old.attrs, attrs));
        old.and_then(|old| old.version_id).ok_or(Error::Changed)
    }

    async fn get(
        &self,
        key: &[u8],
        attrs: &Attrs,
        id: Option<&str>,
        range: &Range<u64>,
    ) -> Result<Body> {
        let mut call = Call {
            key,
            ..Call::default()
        };
        if *range != (0..attrs.size) {
            call.headers.push((
                name::RANGE,
                format!("bytes={}-{}", range.start, range.end.saturating_sub(1)),
            ));
        }
        let mut id = id.map(String::from);
        match version::stamp(&attrs.version).ok_or(Error::Changed)? {
            Stamp::ETag(etag) => call.headers.push((name::IF_MATCH, etag)),
            Stamp::Generation(generation) => id = Some(generation.to_string()),
            Stamp::Modified(_) => {}
        }
        call.query.extend(
            id.as_ref()
                .map(|id| (self.client.service.dialect().version_id, id.as_bytes())),
        );
        let response = self.client.send(&call).await.map_err(gone_is_changed)?;

        let headers = response.headers();
        let (start, size) = extent(response.status(), headers)
            .filter(|(start, _)| *start <= range.start)
            .ok_or_else(|| {
                Error::Unavailable("the server sent another range than was asked for".into())
            })?;
        let same = match self
            .version_in(headers)
            .filter(|_| version::is_in_headers(&attrs.version))
        {
            Some(sent) => sent == attrs.version,
            // What is current after the response began was current when it began.
            None => is_same(&self.listed(key).await.map_err(gone_is_changed)?, attrs),
        };
        if !same || size.is_some_and(|size| size != attrs.size) {
            return Err(Error::Changed);
        }

        let (mut unwanted, mut wanted) = (range.start - start, range.end - range.start);
        let chunks = response.into_body().into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| unavailable(&error))?;
            let skip = unwanted.min(chunk.len() as u64);
            let take = wanted.min(chunk.len() as u64 - skip);
            (unwanted, wanted) = (unwanted - skip, wanted - take);
            // An empty chunk still shows that the transfer is alive.
            Ok(chunk.slice(skip as usize..(skip + take) as usize))
        });
        Ok(chunks.boxed())
    }

    fn version_in(&self, headers: &HeaderMap) -> Option<Version> {
        let generation = header(headers, "x-goog-generation")
            .filter(|_| self.client.service.dialect().generations);
        generation
            .and_then(version::from_generation)
            .or_else(|| version::from_etag(header(headers, "etag")?))
    }

    /// The attributes in the answer to a HEAD, if it has them all.
    pub(super) fn described(&self, headers: &HeaderMap) -> Option<Attrs> {
        if header(headers, "x-ms-resource-type") == Some("directory") {
            return Some(version::directory());
        }
        let modified = version::parse_time(header(headers, "last-modified")?);
        Some(version::file(
            length(headers)?,
            modified,
            self.version_in(headers)?,
        ))
    }
}

fn is_same(a: &Attrs, b: &Attrs) -> bool {
    a.version == b.version && a.size == b.size
}

fn gone_is_changed(error: Error) -> Error {
    match error {
        Error::NotFound => Error::Changed,
        other => other,
    }
}

/// Where in the object the body starts, and the object's size if the response gives it.
pub(super) fn extent(status: StatusCode, headers: &HeaderMap) -> Option<(u64, Option<u64>)> {
    match header(headers, "content-range") {
        Some(range) => {
            let (start, rest) = range.strip_prefix("bytes ")?.split_once('-')?;
            Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()))
        }
        None => (status == StatusCode::OK).then(|| (0, length(headers))),
    }
}

fn length(headers: &HeaderMap) -> Option<u64> {
    let stored = header(headers, "x-goog-stored-content-length");
    stored
        .or_else(|| header(headers, "content-length"))?
        .parse::<i64>()
        .ok()?
        .try_into()
        .ok()
}
