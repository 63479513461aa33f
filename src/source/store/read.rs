//! Fetches a range of one version of an object.
//!
//! The request asks for that version and that range, but servers ignore either, and some recode the
//! object. No byte is handed on until the response has shown the right version, range and length.

use super::{
    Store,
    client::{Action, Call},
    http::Response,
    list::Position,
    response,
    version::{self, Stamp},
};
use crate::source::{Attrs, Error, Result};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http::header;
use std::ops::Range;

/// The most that one read holds back from a body of undeclared length. The caller asks again for
/// the rest.
const MAX_HELD_BYTES: u64 = 8 << 20;
/// The most that all such reads hold back together.
pub const ALL_HELD_BYTES: usize = 16 << 20;

type Body = BoxStream<'static, Result<Bytes>>;

/// What one read asks for.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    key: &'a [u8],
    attrs: &'a Attrs,
    range: &'a Range<u64>,
    /// The version's id, once it is no longer the current one.
    old_id: Option<&'a str>,
}

impl Store {
    pub(super) async fn read_version(
        &self,
        key: Vec<u8>,
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<Body> {
        let wanted = Wanted {
            key: &key,
            attrs,
            range: &range,
            old_id: None,
        };
        match self.get(wanted).await {
            Err(Error::Changed) => {}
            current => return current,
        }
        let replaced = (key.clone(), attrs.version.clone());
        let id = match self.old_versions.get(&replaced) {
            Some(id) => id,
            None => self.find_old_version(&key, attrs).await?,
        };
        self.old_versions.insert(replaced, id.clone());
        let old_id = Some(&*id);
        match self.get(Wanted { old_id, ..wanted }).await {
            Err(error) if !error.is_transient() => Err(Error::Changed),
            old => old,
        }
    }

    async fn find_old_version(&self, key: &[u8], attrs: &Attrs) -> Result<String> {
        let form = self.dialect().list_versions.as_ref();
        let form = form.ok_or(Error::Changed)?;
        let versions = match self
            .page(Action::ListVersions, form, key, Position::Start)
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

    /// Accepts one encoding after another until the object comes as it is stored. No single one
    /// does for all: a server may expand what is stored as gzip, and compress what is not.
    async fn get(&self, wanted: Wanted<'_>) -> Result<Body> {
        let encodings = self.dialect().encodings;
        let first = self.encodings.get(wanted.key).unwrap_or(0);
        for index in (first..encodings.len()).chain(0..first) {
            let response = self.request(wanted, encodings[index]).await?;
            self.check_version(&response, wanted).await?;
            if let Some(body) = self.checked_body(response, wanted).await? {
                if index != first {
                    self.encodings.insert(wanted.key.into(), index);
                }
                return Ok(body);
            }
        }
        // On some servers an object can change its size and keep its ETag.
        self.check_listed(wanted).await?;
        Err(Error::Failed(format!(
            "the server lists the object with {} bytes, but sends another length; \
             something on the way may be expanding or compressing it",
            wanted.attrs.size
        )))
    }

    async fn request(&self, wanted: Wanted<'_>, encoding: &'static str) -> Result<Response> {
        let Wanted {
            key,
            attrs,
            range,
            old_id,
        } = wanted;
        let mut call = Call {
            encoding,
            ..Call::new(old_id.map_or(Action::Read, |_| Action::ReadVersion), key)
        };
        if *range != (0..attrs.size) {
            call.set_range(range);
        }
        let mut id = old_id.map(String::from);
        match version::stamp(&attrs.version).ok_or(Error::Changed)? {
            Stamp::ETag(etag) => call.headers.push((header::IF_MATCH, etag)),
            Stamp::Generation(generation) => id = Some(generation.to_string()),
            Stamp::Modified(_) => {}
        }
        let parameter = self.dialect().version_id;
        call.query
            .extend(id.as_ref().map(|id| (parameter, id.as_bytes())));
        let mut response = self.client.send(&call).await;
        // S3 refuses an object that needs the customer's key without it, and any other with it.
        if matches!(response, Err(Error::Failed(_))) && self.client.service.has_customer_key() {
            call.with_customer_key = true;
            response = self.client.send(&call).await;
        }
        response.map_err(gone_is_changed)
    }

    async fn check_version(&self, response: &Response, wanted: Wanted<'_>) -> Result<()> {
        let version = &wanted.attrs.version;
        let sent = response::version_in(response.headers(), self.dialect());
        match sent.filter(|_| version::is_in_headers(version)) {
            Some(sent) if sent == *version => Ok(()),
            Some(_) => Err(Error::Changed),
            // What is current after the response began was current when it began.
            None => self.check_listed(wanted).await,
        }
    }

    async fn check_listed(&self, wanted: Wanted<'_>) -> Result<()> {
        let current = self.listed(wanted.key).await.map_err(gone_is_changed)?;
        is_same(&current, wanted.attrs)
            .then_some(())
            .ok_or(Error::Changed)
    }

    /// The wanted bytes, or the first of them. Nothing if the body is not of the object as stored.
    async fn checked_body(&self, response: Response, wanted: Wanted<'_>) -> Result<Option<Body>> {
        let Some(extent) = response::extent(&response, wanted.attrs.size) else {
            return Ok(None);
        };
        let range = wanted.range;
        if !extent.contains(&range.start) {
            return Err(Error::Unavailable(
                "the server sent another range than was asked for".into(),
            ));
        }
        let part = range.start - extent.start..range.end.min(extent.end) - extent.start;
        if response::declared_length(&response).is_some() {
            let chunks = response::slice(response.into_body(), part);
            return Ok(Some(chunks.map_ok(|(bytes, _)| bytes).boxed()));
        }
        let part = part.start..part.end.min(part.start + MAX_HELD_BYTES);
        let share = self.held.share(part.end - part.start).await;
        let bytes = response::measure(response, part, extent.end - extent.start).await?;
        Ok(bytes.map(|bytes| stream::iter([Ok(share.hold(bytes))]).boxed()))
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
