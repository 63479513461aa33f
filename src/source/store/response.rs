//! What a response to a GET or a HEAD of an object says about itself.
//!
//! A server, or a proxy before it, may expand or compress an object on the way. The body then has
//! the object's ETag but not its bytes, and only its length gives it away.

use super::{
    client::header,
    dialect::Dialect,
    http::{Response, unavailable},
    version,
};
use crate::source::{Attrs, Error, Result, Version, cut_short};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use std::{ops::Range, time::Duration};
use tokio::time::timeout;

/// How long a body may pause while it is being measured.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Which bytes of an object of `size` the body holds, unless the headers show that it does not hold
/// the object as stored. A body whose length is not declared has yet to be measured.
pub fn extent(response: &Response, size: u64) -> Option<Range<u64>> {
    let headers = response.headers();
    let extent = match header(headers, "content-range") {
        Some(text) => {
            let (extent, total) = content_range(text)?;
            // Without a total, only a strong ETag says that the range is of the stored bytes.
            let is_stored = total.map_or(!has_weak_etag(headers), |total| total == size);
            (is_stored && extent.end <= size).then_some(extent)?
        }
        None => (response.status() == StatusCode::OK).then_some(0..size)?,
    };
    let stored_encoding = header(headers, "x-goog-stored-content-encoding");
    let sent_encoding = header(headers, "content-encoding").unwrap_or("identity");
    let is_expanded = stored_encoding == Some("gzip") && sent_encoding != "gzip";
    let fits = declared_length(response).is_none_or(|length| length == extent.end - extent.start);
    (fits && !is_expanded).then_some(extent)
}

/// The length that the connection enforces, which a chunked body does not have.
pub fn declared_length(response: &Response) -> Option<u64> {
    response.body().size_hint().exact()
}

/// The range and, if it is known, the total in `bytes FIRST-LAST/TOTAL`.
pub fn content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (first, rest) = text.strip_prefix("bytes ")?.split_once('-')?;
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

/// Reads a body to its end, and returns the bytes at `part` if it is exactly `expected` bytes long.
pub async fn measure(
    response: Response,
    part: Range<u64>,
    expected: u64,
) -> Result<Option<Vec<u8>>> {
    let marks_its_end = response.headers().contains_key("transfer-encoding");
    let mut kept = Vec::with_capacity((part.end - part.start) as usize);
    let mut chunks = slice(response.into_body(), part);
    let stalled = |_| Error::Unavailable("the transfer stalled".into());
    let mut length = 0;
    while length <= expected
        && let Some(chunk) = timeout(STALL_TIMEOUT, chunks.next())
            .await
            .map_err(stalled)?
    {
        let bytes;
        (bytes, length) = chunk?;
        kept.extend_from_slice(&bytes);
    }
    if length < expected && !marks_its_end {
        return Err(cut_short());
    }
    Ok((length == expected).then_some(kept))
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
