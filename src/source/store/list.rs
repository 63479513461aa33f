//! Asks for pages of a bucket's keys, in whichever form of listing the server knows.
//!
//! Nothing here relies on the order of the keys.

use super::{
    Store,
    client::{Action, Call, collect},
    dialect::Form,
    version,
    xml::{self, Object, Objects},
};
use crate::source::{Entry, Error, Kind, Page, Result, is_name, scan::Tokens};
use std::sync::atomic::Ordering::Relaxed;

const MAX_PAGE_BYTES: usize = 64 << 20;

/// Which page of a listing to ask for.
#[derive(Clone, Copy)]
pub enum Position<'a> {
    Start,
    /// The start, when the first keys are all that is likely to be needed.
    Peek,
    /// One key that follows this one.
    After(&'a [u8]),
    /// Where an earlier page ended.
    Token(&'a str),
}

impl Store {
    /// One page of the keys that begin with `prefix`, up to their next `/`.
    pub(super) async fn objects(&self, prefix: &[u8], position: Position<'_>) -> Result<Objects> {
        let forms = self.dialect().list;
        // A token begins with the index of the form that made it, since it suits no other.
        let (first, position) = match position {
            Position::Token(token) => {
                let (index, token) = token.split_once(':').unwrap_or_default();
                (index.parse().unwrap_or(0), Position::Token(token))
            }
            _ => (self.list_form.load(Relaxed), position),
        };
        let count = match position {
            Position::Start | Position::Peek => forms.len(),
            Position::After(_) | Position::Token(_) => 1,
        };
        let mut refusal = None;
        for (index, form) in forms.iter().enumerate().skip(first).take(count) {
            match self.page(Action::List, form, prefix, position).await {
                Ok(mut page) => {
                    self.list_form.fetch_max(index, Relaxed);
                    page.token = page.token.map(|token| format!("{index}:{token}"));
                    return Ok(page);
                }
                Err(error @ Error::Failed(_)) => refusal = refusal.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        Err(refusal.unwrap_or_else(|| Error::Failed("no such form of listing".into())))
    }

    pub(super) async fn page(
        &self,
        action: Action,
        form: &Form,
        prefix: &[u8],
        position: Position<'_>,
    ) -> Result<Objects> {
        let dialect = self.dialect();
        let fixed = form.query.iter().map(|(name, it)| (*name, it.as_bytes()));
        let mut query = Vec::from_iter(fixed);
        query.extend([("delimiter", &b"/"[..]), ("prefix", prefix)]);
        match position {
            Position::Start => {}
            // Two, so that a server which leaves out a directory's own marker still shows a key.
            Position::Peek => query.push((dialect.page_size, b"2")),
            Position::After(key) => {
                query.push((dialect.page_size, b"1"));
                query.extend(form.start_after.map(|parameter| (parameter, key)));
            }
            Position::Token(token) => query.push((form.paging.parameter(), token.as_bytes())),
        }
        let call = Call {
            query,
            ..Call::new(action, b"")
        };
        let response = self.client.send(&call).await.map_err(|error| match error {
            Error::NotFound | Error::Changed => {
                Error::Failed("the server knows no such bucket".into())
            }
            other => other,
        })?;
        let document = collect(response.into_body(), MAX_PAGE_BYTES).await?;
        let sent = match position {
            Position::Token(token) => Some(token),
            _ => None,
        };
        let page = xml::parse(&document, dialect, form.paging, sent)?;
        let is_file = |object: &&Object| object.attrs.kind == Kind::File;
        if let Some(file) = page.objects.iter().find(is_file)
            && version::is_in_headers(&file.attrs.version)
        {
            self.headers_suffice.store(true, Relaxed);
        }
        Ok(page)
    }

    /// The first object that is `wanted`, in `page` or in any page after it.
    pub(super) async fn search(
        &self,
        prefix: &[u8],
        mut page: Objects,
        wanted: impl Fn(&Object) -> bool,
    ) -> Result<Option<Object>> {
        let mut tokens = Tokens::default();
        loop {
            match (page.objects.into_iter().find(&wanted), page.token) {
                (None, Some(token)) => {
                    tokens.follow(&token)?;
                    page = self.objects(prefix, Position::Token(&token)).await?;
                }
                (found, _) => return Ok(found),
            }
        }
    }

    /// Whether any key begins with `prefix`. A page can be empty and yet not the last.
    pub(super) async fn has_keys(&self, prefix: &[u8]) -> Result<bool> {
        let page = self.objects(prefix, Position::Peek).await?;
        let within = |object: &Object| object.key.starts_with(prefix);
        Ok(self.search(prefix, page, within).await?.is_some())
    }
}

/// Shows keys that begin with `prefix` as the entries of that directory.
pub fn entries(prefix: &[u8], objects: Vec<Object>) -> Page {
    let mut page = Page::default();
    for Object { key, attrs, .. } in objects {
        let (name, attrs) = match key.strip_prefix(prefix) {
            // This directory's own marker.
            Some([]) => continue,
            // A server that ignores the delimiter lists the keys of subdirectories too.
            Some(rest) => match memchr::memchr(b'/', rest) {
                Some(slash) => (&rest[..slash], version::directory()),
                None => (rest, attrs),
            },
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
    page
}
