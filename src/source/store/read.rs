//! Fetches a range of one version of an object.
//!
//! The request asks for that version and that range, but servers ignore either, and some recode the
//! object. No byte is handed on until the response has shown the right version, range and length.

use super::{
    Store,
    client::{Action, Call},
    http::Response,
    list::Position,
    response::{self, Flaw, Traits},
    tails::Tail,
    version::{self, Stamp},
};
use crate::source::{Attrs, Error, Result};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http::header;
use std::{ops::Range, sync::Arc};
use tokio::sync::Notify;

pub type Body = BoxStream<'static, Result<Bytes>>;

/// What one read asks for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub key: &'a [u8],
    pub attrs: &'a Attrs,
    pub range: &'a Range<u64>,
    /// The version's id, once it is no longer the current one.
    pub old_id: Option<&'a str>,
}

impl Wanted<'_> {
    /// Where the wanted bytes, or the first of them, lie in a body that holds `extent`.
    pub fn part_of(&self, extent: &Range<u64>) -> Result<Range<u64>> {
        if !extent.contains(&self.range.start) {
            return Err(Error::Unavailable(
                "the server sent another range than was asked for".into(),
            ));
        }
        Ok(self.range.start - extent.start..self.range.end.min(extent.end) - extent.start)
    }
}

impl Store {
    pub(super) async fn read_version(
        &self,
        key: Vec<u8>,
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<Body> {
        if let Some(tail) = self.tails.take(&key, attrs, range.start) {
            return Ok(self.tails.read(tail, range));
        }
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

    async fn get(&self, wanted: Wanted<'_>) -> Result<Body> {
        let encoding = self.first_encoding(wanted);
        match self.answer(wanted, encoding).await? {
            Ok(response) => match response::extent(&response, wanted.attrs.size) {
                Ok(extent) if Traits::of(&response).is_conclusive() => {
                    self.flaws.succeeded(Action::Read, wanted.key);
                    self.stream(response, wanted, &extent)
                }
                _ => Ok(self.once_proven(wanted, (encoding, Ok(response)))),
            },
            flawed => Ok(self.once_proven(wanted, (encoding, flawed))),
        }
    }

    /// The body that [`Store::prove`] finds. Until then, empty chunks show that bytes are coming.
    fn once_proven(&self, wanted: Wanted<'_>, first: (usize, Result<Response, Flaw>)) -> Body {
        let (store, alive) = (self.clone(), Arc::new(Notify::new()));
        let (key, attrs, range) = (
            wanted.key.to_vec(),
            wanted.attrs.clone(),
            wanted.range.clone(),
        );
        let (old_id, signal) = (wanted.old_id.map(String::from), alive.clone());
        let proof = Box::pin(async move {
            let wanted = Wanted {
                key: &key,
                attrs: &attrs,
                range: &range,
                old_id: old_id.as_deref(),
            };
            store.prove(wanted, first, &signal).await
        });
        let steps = stream::unfold(Some((proof, alive)), |state| async move {
            let (mut proof, alive) = state?;
            tokio::select! {
                biased;
                body = &mut proof => return Some((body, None)),
                () = alive.notified() => {}
            }
            let sign_of_life = stream::iter([Ok(Bytes::new())]).boxed();
            Some((Ok(sign_of_life), Some((proof, alive))))
        });
        steps.try_flatten().boxed()
    }

    /// Asks with the dialect's encoding of that index. A response is of the wanted version.
    pub(super) async fn answer(
        &self,
        wanted: Wanted<'_>,
        encoding: usize,
    ) -> Result<Result<Response, Flaw>> {
        let response = self
            .request(wanted, self.dialect().encodings[encoding])
            .await?;
        let version = &wanted.attrs.version;
        let sent = response::version_in(response.headers(), self.dialect());
        match sent.filter(|_| version::is_in_headers(version)) {
            Some(sent) if sent == *version => {}
            Some(sent) if version::is_recoding_of(&sent, version) => return Ok(Err(Flaw::Recoded)),
            Some(_) => return Err(Error::Changed),
            None if response::is_older(&response, wanted.attrs) => return Ok(Err(Flaw::Stale)),
            // What is current after the response began was current when it began.
            None => self.check_listed(wanted).await?,
        }
        Ok(Ok(response))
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

    pub(super) async fn check_listed(&self, wanted: Wanted<'_>) -> Result<()> {
        let current = self.listed(wanted.key).await.map_err(gone_is_changed)?;
        is_same(&current, wanted.attrs)
            .then_some(())
            .ok_or(Error::Changed)
    }

    /// Hands on the wanted bytes of a body that is known to hold `extent` of the stored object.
    pub(super) fn stream(
        &self,
        response: Response,
        wanted: Wanted<'_>,
        extent: &Range<u64>,
    ) -> Result<Body> {
        let part = wanted.part_of(extent)?;
        if extent != wanted.range && *extent == (0..wanted.attrs.size) {
            let tail = Tail::new(wanted.key, wanted.attrs, response.into_body());
            return Ok(self.tails.read(tail, part));
        }
        let chunks = response::slice(response.into_body(), part);
        Ok(chunks.map_ok(|(bytes, _)| bytes).boxed())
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
