//! The part of S3's API that a mount uses, with the link and the faults applied.

use super::counters::Call;
use super::server::{Answer, Body, Request, answer, whole};
use super::signature::Signature;
use super::store::Object;
use super::{BUCKET, Content, DIRECTORY_BUCKET, Faults, REGION, State, listing};
use futures_util::{StreamExt, stream};
use http::{Method, Response, StatusCode, response::Builder};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use std::{future::pending, io, ops::Range, sync::Arc, time::Instant};

pub(super) async fn serve(state: Arc<State>, request: Request) -> Answer {
    let arrived = Instant::now();
    let (bucket, key) = address(&request);
    let call = match request.head.method {
        Method::GET if key.is_empty() => Call::List,
        Method::GET => Call::Read,
        Method::HEAD => Call::Stat,
        Method::PUT | Method::DELETE if !key.is_empty() => Call::Write,
        _ => return error(StatusCode::NOT_IMPLEMENTED, "NotImplemented"),
    };
    state.counters.lock().count(call);
    let subject = request.parameter("prefix").unwrap_or(key);
    let faults = state.faults.borrow().on(subject, call == Call::Read);
    if faults.down {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    if faults.hang {
        state.counters.lock().hung += 1;
        return pending().await;
    }
    let ready = state.round_trip(arrived).await;
    if state.happens(faults.throttle_share) {
        state.counters.lock().throttled += 1;
        return error(StatusCode::SERVICE_UNAVAILABLE, "SlowDown");
    }
    if let Some(code) = refusal(&state, &request, bucket) {
        return error(StatusCode::FORBIDDEN, code);
    }
    if !matches!(bucket, BUCKET | DIRECTORY_BUCKET) {
        return error(StatusCode::NOT_FOUND, "NoSuchBucket");
    }
    if bucket == DIRECTORY_BUCKET && call == Call::List && !suits_directory_bucket(&request) {
        return error(StatusCode::BAD_REQUEST, "InvalidRequest");
    }
    let response = Response::builder().header("x-amz-bucket-region", REGION);
    match call {
        Call::List => {
            let xml = listing::render(&state.store.read(), &request, !faults.no_etags);
            state.carry(xml.len() as u64, ready).await;
            finish(
                response.header("content-type", "application/xml"),
                whole(xml),
            )
        }
        Call::Write if request.head.method == Method::DELETE => {
            state.store.write().write(key, None);
            answer(StatusCode::NO_CONTENT, "")
        }
        Call::Write => {
            state.carry(request.body.len() as u64, ready).await;
            let object = state
                .store
                .write()
                .write(key, Some(Content::Held(request.body.clone())));
            finish(describe(&state, &object, &faults), whole(""))
        }
        _ if key.is_empty() => finish(response, whole("")),
        _ => get(state, &request, key, &faults, ready).await,
    }
}

/// The bucket and the key. The bucket is in the host name, or else first in the path.
fn address(request: &Request) -> (&str, &str) {
    let first_label = request.header("host").and_then(|host| host.split_once('.'));
    match first_label {
        Some((bucket @ (BUCKET | DIRECTORY_BUCKET), _)) => (bucket, &request.path),
        _ => request.path.split_once('/').unwrap_or((&request.path, "")),
    }
}

fn refusal(state: &State, request: &Request, bucket: &str) -> Option<&'static str> {
    let required = state.access_key.lock();
    let Some(signature) = request.header("authorization").and_then(Signature::parse) else {
        return required.as_ref().map(|_| "AccessDenied");
    };
    if required.as_ref().is_some_and(|id| id != signature.key_id) {
        return Some("InvalidAccessKeyId");
    }
    let service = if bucket == DIRECTORY_BUCKET {
        "s3express"
    } else {
        "s3"
    };
    let secrets = state.secrets.lock();
    let is_valid = signature.covers(request, service, secrets.get(signature.key_id)?);
    (!is_valid).then_some("SignatureDoesNotMatch")
}

/// A directory bucket lists only whole directories, from their start, with `ListObjectsV2`.
fn suits_directory_bucket(listing: &Request) -> bool {
    let prefix = listing.parameter("prefix").unwrap_or_default();
    (prefix.is_empty() || prefix.ends_with('/'))
        && listing.parameter("list-type").is_some()
        && listing.parameter("start-after").is_none()
}

/// Answers a GET or a HEAD of an object.
async fn get(
    state: Arc<State>,
    request: &Request,
    key: &str,
    faults: &Faults,
    ready: Instant,
) -> Answer {
    let version = request.parameter("versionId").filter(|id| *id != "null");
    let found = state.store.read().get(key, version);
    let Some(
        object @ Object {
            content: Some(content),
            ..
        },
    ) = &found
    else {
        return error(
            StatusCode::NOT_FOUND,
            version.map_or("NoSuchKey", |_| "NoSuchVersion"),
        );
    };
    let expected = request
        .header("if-match")
        .filter(|tag| !faults.ignore_if_match && *tag != "*");
    if expected.is_some_and(|tag| tag.trim_matches('"') != object.etag()) {
        return error(StatusCode::PRECONDITION_FAILED, "PreconditionFailed");
    }
    let size = content.size();
    let mut response = describe(&state, object, faults);
    let asked = request.header("range").filter(|_| !faults.ignore_range);
    let range = match asked.and_then(|text| parse_range(text, size)) {
        None => 0..size,
        Some(range) if range.is_empty() => {
            return error(StatusCode::RANGE_NOT_SATISFIABLE, "InvalidRange");
        }
        Some(range) => {
            let text = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            response = response
                .status(StatusCode::PARTIAL_CONTENT)
                .header("content-range", text);
            range
        }
    };
    response = response.header("content-length", range.end - range.start);
    if request.head.method == Method::HEAD || range.is_empty() {
        return finish(response, whole(""));
    }
    let mut transfer = Transfer {
        state,
        key: key.into(),
        content: content.clone(),
        range,
        ready,
        end: End::Whole,
    };
    transfer.roll_for(faults);
    finish(response, transfer.start().await)
}

/// None for a header that S3 would ignore, and an empty range for one that it would refuse.
fn parse_range(text: &str, size: u64) -> Option<Range<u64>> {
    Some(match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => size.saturating_sub(suffix.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    })
}

fn describe(state: &State, object: &Object, faults: &Faults) -> Builder {
    let mut response = Response::builder()
        .header("last-modified", httpdate::fmt_http_date(object.modified))
        .header("content-type", "application/octet-stream")
        .header("accept-ranges", "bytes");
    if !faults.no_etags {
        response = response.header("etag", format!("\"{}\"", object.etag()));
    }
    if state.store.read().versioning {
        response = response.header("x-amz-version-id", object.version_id());
    }
    response
}

fn finish(response: Builder, body: Body) -> Answer {
    response.body(body).map_err(io::Error::other)
}

fn error(status: StatusCode, code: &str) -> Answer {
    let message = status.canonical_reason().unwrap_or_default();
    let xml = format!(
        "{}<Error><Code>{code}</Code><Message>{message}</Message></Error>",
        listing::PROLOG
    );
    answer(status, xml)
}

/// A body on its way over the link.
struct Transfer {
    state: Arc<State>,
    key: String,
    content: Content,
    /// What is left to send.
    range: Range<u64>,
    ready: Instant,
    end: End,
}

enum End {
    Whole,
    Cut,
    Stall,
}

impl Transfer {
    fn roll_for(&mut self, faults: &Faults) {
        self.end = if self.state.happens(faults.cut_share) {
            End::Cut
        } else if self.state.happens(faults.stall_share) {
            End::Stall
        } else {
            return;
        };
        self.state.counters.lock().broken += 1;
        self.range.end = self.range.start.midpoint(self.range.end);
    }

    /// Returns after the first slice's turn, so that the head and a small body leave in one write.
    async fn start(mut self) -> Body {
        let first = self.next().await;
        let rest = stream::unfold(self, |mut it| async move { Some((it.next().await?, it)) });
        StreamBody::new(stream::iter(first).chain(rest)).boxed_unsync()
    }

    async fn next(&mut self) -> Option<io::Result<Frame<bytes::Bytes>>> {
        let end = self
            .range
            .end
            .min(self.range.start + self.state.link().slice_bytes());
        let piece = self.content.pieces(self.range.start..end).next();
        let down = self.state.faults.borrow().on(&self.key, true).down;
        match (piece, &self.end) {
            (Some(piece), _) if !down => {
                let bytes = piece.len() as u64;
                self.range.start += bytes;
                self.ready = self.state.carry(bytes, self.ready).await;
                self.state.counters.lock().sent(&self.key, bytes);
                Some(Ok(Frame::data(piece)))
            }
            (None, End::Whole) => None,
            (None, End::Stall) => pending().await,
            _ => {
                // The connection writes what it holds only when the body pauses.
                tokio::task::yield_now().await;
                Some(Err(io::ErrorKind::ConnectionReset.into()))
            }
        }
    }
}
