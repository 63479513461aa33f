//! What a response to a GET or a HEAD of an object says about itself.
//!
//! A server, or a proxy before it, may expand or compress an object on the way. The body then has
//! the object's ETag but not its bytes, and little but its length gives it away.

use super::{
    client::header,
    dialect::Dialect,
    http::{Response, unavailable},
    version,
};
use crate::source::{Attrs, Result, Version};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_RANGE, ETAG},
};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use std::ops::Range;

/// Why a response is not the object as it is stored.
#[derive(Clone, Copy)]
pub enum Flaw {
    Length,
    Recoded,
    NoRange,
    Stale,
}

impl Flaw {
    pub fn describe(self, size: u64) -> String {
        match self {
            Self::Length => format!(
                "the server lists the object with {size} bytes, but sends another length; \
                 something on the way may be expanding or compressing it"
            ),
            Self::Recoded => "something on the way expands or compresses the object".into(),
            Self::NoRange => {
                "the server sends part of the object with no valid Content-Range".into()
            }
            Self::Stale => "the server sends an older copy of the object than it lists; \
                            a cache on the way may be stale"
                .into(),
        }
    }
}

/// What a response's headers show, and leave open, about whether its body is as stored.
#[derive(Clone, PartialEq)]
pub struct Traits {
    pub coding: Option<String>,
    pub has_length: bool,
    pub is_whole: bool,
    /// It is a range of something whose size is not given.
    pub lacks_total: bool,
    has_etag: bool,
    is_weak: bool,
}

impl Traits {
    pub fn of(response: &Response) -> Self {
        let headers = response.headers();
        let (range, etag) = (headers.get(CONTENT_RANGE), headers.get(ETAG));
        Self {
            coding: coding(headers).map(str::to_ascii_lowercase),
            has_length: declared_length(response).is_some(),
            is_whole: range.is_none(),
            lacks_total: range.is_some_and(|it| it.as_bytes().ends_with(b"*")),
            has_etag: etag.is_some(),
            is_weak: has_weak_etag(headers),
        }
    }

    /// Whether the right length in the headers is all the proof that is needed.
    pub fn is_conclusive(&self) -> bool {
        self.has_length && !self.needs_proof()
    }

    /// Whether even the right length could be chance. A server that recodes as it sends cannot
    /// declare a length, and usually weakens or drops the ETag.
    pub fn may_be_recoded(&self) -> bool {
        self.is_weak || (!self.has_length && (self.coding.is_some() || !self.has_etag))
    }

    /// Whether it takes more to believe this response than the bytes that were asked for.
    pub fn needs_proof(&self) -> bool {
        self.may_be_recoded() || self.lacks_total || (self.is_whole && !self.has_length)
    }

    /// Whether every response like it has the same bytes, so that only one has to be counted.
    pub fn is_repeatable(&self) -> bool {
        self.is_whole && !self.may_be_recoded()
    }
}

/// Which bytes of an object of `size` the body holds, unless the headers show that it does not hold
/// the object as stored. A body whose length is not declared has yet to be measured.
pub fn extent(response: &Response, size: u64) -> Result<Range<u64>, Flaw> {
    let headers = response.headers();
    let (extent, total) = match header(headers, "content-range") {
        Some(text) => content_range(text).ok_or(Flaw::NoRange)?,
        None if response.status() == StatusCode::OK => (0..size, None),
        None => return Err(Flaw::NoRange),
    };
    let fits = declared_length(response).is_none_or(|length| length == extent.end - extent.start);
    if !fits || extent.end > size || total.is_some_and(|total| total != size) {
        return Err(Flaw::Length);
    }
    match (
        header(headers, "x-goog-stored-content-encoding"),
        coding(headers),
    ) {
        (Some("gzip"), sent) if sent != Some("gzip") => Err(Flaw::Recoded),
        (Some("identity"), Some(_)) if has_weak_etag(headers) => Err(Flaw::Recoded),
        _ => Ok(extent),
    }
}

fn coding(headers: &HeaderMap) -> Option<&str> {
    let coding = headers.get(CONTENT_ENCODING)?.to_str().ok()?;
    Some(coding).filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case("identity"))
}

/// Whether the response is of an object that was written before the one in `attrs`.
pub fn is_older(response: &Response, attrs: &Attrs) -> bool {
    let modified = header(response.headers(), "last-modified").map(version::parse_time);
    modified.is_some_and(|modified| modified != 0 && modified < attrs.mtime_ns)
}

/// The length that the connection enforces, which a chunked body does not have.
fn declared_length(response: &Response) -> Option<u64> {
    response.body().size_hint().exact()
}

/// The range and, if it is known, the total in `bytes FIRST-LAST/TOTAL`.
pub fn content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (unit, rest) = text.split_once([' ', '='])?;
    let (first, rest) = rest
        .split_once('-')
        .filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    let (last, total) = rest.split_once('/')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let total = match total {
        "*" => None,
        _ => Some(total.parse().ok()?),
    };
    (!range.is_empty()).then_some((range, total))
}

/// The part of a body that lies at `part`. Every chunk of the body gives one, because even an empty
/// chunk shows that the transfer is alive. With each comes the length of the body so far.
pub fn slice(body: Incoming, part: Range<u64>) -> impl Stream<Item = Result<(Bytes, u64)>> {
    let mut length = 0;
    body.into_data_stream().map(move |chunk| {
        let chunk = chunk.map_err(|error| unavailable(&error))?;
        let within = |at: u64| at.saturating_sub(length).min(chunk.len() as u64) as usize;
        let kept = chunk.slice(within(part.start)..within(part.end));
        length += chunk.len() as u64;
        Ok((kept, length))
    })
}

pub fn version_in(headers: &HeaderMap, dialect: &Dialect) -> Option<Version> {
    let generation = header(headers, "x-goog-generation").filter(|_| dialect.generations);
    generation
        .and_then(version::from_generation)
        .or_else(|| version::from_etag(header(headers, "etag")?))
}

/// The attributes in the answer to a HEAD, if it has them all as a listing would.
pub fn attrs_in(headers: &HeaderMap, dialect: &Dialect) -> Option<Attrs> {
    if header(headers, "x-ms-resource-type") == Some("directory") {
        return Some(version::directory());
    }
    let length = header(headers, "content-length").filter(|_| !has_weak_etag(headers));
    let size = header(headers, "x-goog-stored-content-length").or(length)?;
    Some(version::file(
        size.parse::<i64>().ok()?.try_into().ok()?,
        version::parse_time(header(headers, "last-modified")?),
        version_in(headers, dialect)?,
    ))
}

/// A server weakens an ETag when what it sends is not byte for byte what it stores.
fn has_weak_etag(headers: &HeaderMap) -> bool {
    header(headers, "etag").is_some_and(|etag| etag.starts_with("W/"))
}
