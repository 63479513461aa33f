//! Sends one signed request to a bucket, follows where the server points, and turns a refusal into
//! an [`Error`].

use super::{
    azure::Azure,
    denials::Denials,
    dialect::Dialect,
    gcs::Gcs,
    http::{Http, Response, describe, unavailable},
    redirect::Redirect,
    refusal::Refusal,
    s3::S3,
};
use crate::source::{Access, Bucket, Cloud, Error, Result};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use object_store::client::HttpRequest;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use std::{ops::Range, path::Path, time::Duration};

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
const MAX_REFUSAL_BYTES: usize = 64 << 10;
/// How often one call may be redirected or corrected by the server.
const MAX_DETOURS: usize = 8;
/// How long a denial or a flawed response must last before it is believed.
const DENIAL_GRACE: Duration = Duration::from_secs(5);
const USER_AGENT: &str = concat!("aicache/", env!("CARGO_PKG_VERSION"));

/// Where one cloud keeps a bucket, and how requests to it are signed.
#[async_trait::async_trait]
pub trait Service: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    /// The endpoint, unless the bucket's name alone says which bucket is meant.
    fn endpoint(&self) -> Option<&str>;

    /// The bucket's URL, with no `/` at the end.
    fn url(&self) -> String;

    /// The certificates to trust in place of the system's.
    fn ca_bundle(&self) -> Option<&Path> {
        None
    }

    /// Whether there is a key for objects that are encrypted with their owner's.
    fn has_customer_key(&self) -> bool {
        false
    }

    /// Adds everything that only the bucket's own server may see.
    async fn sign(&self, request: &mut HttpRequest, call: &Call<'_>) -> Result<()>;

    /// Returns whether there are credentials to try again with.
    async fn reload_credentials(&self) -> bool;

    /// Learns from a refusal how to address or sign later requests. Returns whether that changed.
    fn adapt(&self, _refusal: &Refusal) -> bool {
        false
    }
}

/// The kinds of call, each of which can need a right of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    List,
    ListVersions,
    Stat,
    Read,
    ReadVersion,
    Write,
}

pub struct Call<'a> {
    pub action: Action,
    /// Empty for a call on the bucket itself.
    pub key: &'a [u8],
    pub query: Vec<(&'a str, &'a [u8])>,
    pub headers: Vec<(HeaderName, String)>,
    /// The value of `Accept-Encoding`. Without one, a server may choose any encoding.
    pub encoding: &'static str,
    pub with_customer_key: bool,
    pub body: Bytes,
}

impl<'a> Call<'a> {
    pub fn new(action: Action, key: &'a [u8]) -> Self {
        Self {
            action,
            key,
            query: Vec::new(),
            headers: Vec::new(),
            encoding: "identity",
            with_customer_key: false,
            body: Bytes::new(),
        }
    }

    pub fn set_range(&mut self, range: &Range<u64>) {
        let value = format!("bytes={}-{}", range.start, range.end.saturating_sub(1));
        self.headers.push((header::RANGE, value));
    }

    /// The object's key, or the listing's prefix.
    fn subject(&self) -> &[u8] {
        let prefix = self.query.iter().find(|(name, _)| *name == "prefix");
        prefix.map_or(self.key, |(_, prefix)| prefix)
    }

    fn url(&self, bucket: &str) -> String {
        let mut url = String::from(bucket);
        if !self.key.is_empty() {
            url.push('/');
            url.extend(percent_encode(self.key, IN_PATH));
        } else if url.matches('/').count() == 2 {
            url.push('/');
        }
        for (index, (name, value)) in self.query.iter().enumerate() {
            url.extend([if index == 0 { "?" } else { "&" }, name, "="]);
            url.extend(percent_encode(value, IN_QUERY));
        }
        url
    }

    fn request(&self, url: &str) -> Result<HttpRequest> {
        let method = match self.action {
            Action::Stat => Method::HEAD,
            Action::Write => Method::PUT,
            _ => Method::GET,
        };
        let mut request = http::Request::builder()
            .method(method)
            .uri(url)
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT_ENCODING, self.encoding);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let request = request.body(self.body.clone().into());
        request.map_err(|error| Error::Failed(describe(&error)))
    }
}

pub struct Client {
    pub service: Box<dyn Service>,
    http: Http,
    /// How often the service has adapted, so that a call can tell that it was sent before that.
    adaptations: Mutex<u64>,
    denials: Denials,
    /// What to tell a user who is denied for no stated reason.
    advice: &'static str,
    timeout: Duration,
}

impl Client {
    pub async fn open(bucket: &Bucket, access: &Access) -> Result<Self> {
        let name = &bucket.name;
        let service: Box<dyn Service> = match bucket.cloud {
            Cloud::S3 => Box::new(S3::new(name, access).await?),
            Cloud::Gcs => Box::new(Gcs::new(name, access)?),
            Cloud::Azure => Box::new(Azure::new(name, access)?),
        };
        let advice = if access.no_sign_request {
            "no credentials were sent, because of --no-sign-request"
        } else if bucket.cloud == Cloud::S3 && !access.requester_pays {
            // S3 does not say which, and asking again with consent could cost the user money.
            "either the bucket charges its readers and needs --requester-pays, \
             or the credentials lack a right"
        } else {
            "the credentials lack a right"
        };
        Ok(Self {
            http: Http::new(&service.url(), service.ca_bundle())?,
            service,
            adaptations: Mutex::default(),
            denials: Denials::default(),
            advice,
            timeout: access.timeout,
        })
    }

    /// Returns the response if it is a success.
    pub async fn send(&self, call: &Call<'_>) -> Result<Response> {
        let (mut redirect, mut reloaded) = (None, false);
        for _ in 0..=MAX_DETOURS {
            let adaptations = *self.adaptations.lock();
            let bucket = self.service.url();
            let (url, is_signed, origin) = match redirect.take() {
                Some(Redirect {
                    url,
                    takes_credentials,
                    origin,
                }) => (url, takes_credentials, Some(origin)),
                None => (call.url(&bucket), true, None),
            };
            let mut request = call.request(&url)?;
            if is_signed {
                self.service.sign(&mut request, call).await?;
            }
            let response =
                self.http
                    .send(request)
                    .await
                    .map_err(|error| match (error, &origin) {
                        (Error::Unavailable(cause), Some(origin)) => Error::Unavailable(format!(
                            "the server redirects to {origin}, which cannot be reached: {cause}"
                        )),
                        (error, _) => error,
                    })?;
            if response.status().is_success() {
                self.denials.succeeded(call.action, call.subject());
                return Ok(response);
            }
            let elsewhere = Redirect::of(&response, &url, &bucket);
            let (head, body) = response.into_parts();
            let body = match collect(body, MAX_REFUSAL_BYTES).await {
                // The code that was lost may have been one that asks for another attempt.
                Err(error) if error.is_transient() => return Err(error),
                body => body.unwrap_or_default(),
            };
            let refusal = Refusal::new(head.status, &head.headers, &body);
            if is_signed && self.has_adapted(&refusal, adaptations) {
                continue;
            }
            if let Some(elsewhere) = elsewhere.filter(|_| call.action != Action::Write) {
                redirect = Some(elsewhere?);
            } else if is_signed
                && !reloaded
                && refusal.doubts_credentials()
                && self.service.reload_credentials().await
            {
                reloaded = true;
            } else if is_signed {
                return Err(self.judge(call, &refusal, refusal.error(self.advice)));
            } else {
                let error = refusal.error_elsewhere(&origin.unwrap_or_default());
                return Err(self.judge(call, &refusal, error));
            }
        }
        Err(Error::Failed(format!(
            "the server redirects more than {MAX_DETOURS} times"
        )))
    }

    /// Whether the service has adapted since the count was `before`, to this refusal or another.
    fn has_adapted(&self, refusal: &Refusal, before: u64) -> bool {
        let mut adaptations = self.adaptations.lock();
        if *adaptations == before && self.service.adapt(refusal) {
            *adaptations += 1;
        }
        *adaptations != before
    }

    /// How long a fault that may pass is tried again before it is final.
    pub fn grace(&self) -> Duration {
        DENIAL_GRACE.min(self.timeout / 2)
    }

    /// Makes a denial transient until it has lasted. Each grace ends before the caller's timeout
    /// does, so that the reader is told of the denial and not of the timeout.
    fn judge(&self, call: &Call<'_>, refusal: &Refusal, error: Error) -> Error {
        let may_pass = |grace| self.denials.may_pass(call.action, call.subject(), grace);
        // A store gives a code with each refusal. Where listings have worked, one without it comes
        // from a gateway that has lost the store.
        let is_gateways = call.action == Action::List
            && refusal.is_bare()
            && self.denials.has_succeeded(Action::List);
        match error {
            Error::Denied(cause) if may_pass(self.grace()) => Error::Unavailable(cause),
            Error::NotFound if is_gateways => {
                Error::Unavailable("the server no longer finds the bucket (HTTP 404)".into())
            }
            Error::Failed(cause) if is_gateways && may_pass(self.grace()) => {
                Error::Unavailable(cause)
            }
            // Listings stay merely unavailable, so that what is cached is still served.
            Error::Unavailable(cause)
                if call.action == Action::Read
                    && refusal.rejects_credentials()
                    && !may_pass(self.timeout.mul_f32(0.9)) =>
            {
                Error::Denied(cause)
            }
            error => error,
        }
    }
}

/// A whole body, of at most `limit` bytes.
pub async fn collect(mut body: hyper::body::Incoming, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit.min(body.size_hint().lower() as usize));
    while let Some(frame) = body.frame().await {
        let data = frame
            .map_err(|error| unavailable(&error))?
            .into_data()
            .unwrap_or_default();
        if bytes.len() + data.len() > limit {
            return Err(Error::Failed(format!(
                "the server's answer is over {limit} bytes"
            )));
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
