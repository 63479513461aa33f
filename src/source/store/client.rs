//! Sends one signed request to a bucket, and turns a refusal into an [`Error`].
//!
//! Of a refusal only the status and the code are repeated: the rest may quote a key or a token.

use super::{
    azure::Azure,
    dialect::Dialect,
    gcs::Gcs,
    http::{Http, Response, describe, unavailable},
    s3, xml,
};
use crate::source::{Access, Bucket, Cloud, Error, Result};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use object_store::client::HttpRequest;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
const MAX_REFUSAL_BYTES: usize = 64 << 10;
const USER_AGENT: &str = concat!("aicache/", env!("CARGO_PKG_VERSION"));

/// Where one cloud keeps a bucket, and how requests to it are signed.
#[async_trait::async_trait]
pub trait Service: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    /// The endpoint, unless the bucket's name alone says which bucket is meant.
    fn endpoint(&self) -> Option<&str>;

    /// The bucket's URL, with no `/` at the end.
    fn url(&self) -> String;

    async fn sign(&self, request: &mut HttpRequest) -> Result<()>;

    /// Returns whether there are credentials to try again with.
    async fn reload_credentials(&self) -> bool;

    /// Takes note of a refusal that says where the bucket is. Returns whether to try again.
    fn relocate(&self, _refusal: &Refusal) -> bool {
        false
    }
}

#[derive(Default)]
pub struct Call<'a> {
    pub method: Method,
    /// Empty for a call on the bucket itself.
    pub key: &'a [u8],
    pub query: Vec<(&'a str, &'a [u8])>,
    pub headers: Vec<(HeaderName, String)>,
    pub body: Bytes,
}

pub struct Client {
    pub service: Box<dyn Service>,
    http: Http,
}

impl Client {
    pub async fn open(bucket: &Bucket, access: &Access) -> Result<Self> {
        let name = &bucket.name;
        let (service, ca_bundle): (Box<dyn Service>, _) = match bucket.cloud {
            Cloud::S3 => (Box::new(s3::S3::new(name, access).await?), s3::ca_bundle()),
            Cloud::Gcs => (Box::new(Gcs::new(name, access)?), None),
            Cloud::Azure => (Box::new(Azure::new(name, access)?), None),
        };
        let http = Http::new(&service.url(), ca_bundle.as_deref())?;
        Ok(Self { service, http })
    }

    /// Returns the response if it is a success.
    pub async fn send(&self, call: &Call<'_>) -> Result<Response> {
        let (mut relocated, mut reloaded) = (false, false);
        loop {
            let mut request = self.request(call)?;
            self.service.sign(&mut request).await?;
            let response = self.http.send(request).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            let refusal = Refusal::read(response).await;
            if !relocated && self.service.relocate(&refusal) {
                relocated = true;
            } else if !reloaded
                && refusal.doubts_credentials()
                && self.service.reload_credentials().await
            {
                reloaded = true;
            } else {
                return Err(refusal.into());
            }
        }
    }

    fn request(&self, call: &Call<'_>) -> Result<HttpRequest> {
        let mut url = self.service.url();
        if !call.key.is_empty() {
            url.push('/');
            url.extend(percent_encode(call.key, IN_PATH));
        } else if url.matches('/').count() == 2 {
            url.push('/');
        }
        for (index, (name, value)) in call.query.iter().enumerate() {
            url.extend([if index == 0 { "?" } else { "&" }, name, "="]);
            url.extend(percent_encode(value, IN_QUERY));
        }
        let mut request = http::Request::builder()
            .method(&call.method)
            .uri(url)
            .header(header::USER_AGENT, USER_AGENT);
        for (name, value) in &call.headers {
            request = request.header(name, value);
        }
        let request = request.body(call.body.clone().into());
        request.map_err(|error| Error::Failed(describe(&error)))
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

pub struct Refusal {
    status: StatusCode,
    code: String,
    /// Where the bucket is, if the server said.
    pub region: Option<String>,
}

impl Refusal {
    async fn read(response: Response) -> Self {
        let (head, body) = response.into_parts();
        let body = collect(body, MAX_REFUSAL_BYTES).await.unwrap_or_default();
        let body = String::from_utf8_lossy(&body);
        let word = |in_header, element| {
            let text = header(&head.headers, in_header).or_else(|| xml::first(&body, element));
            text.filter(|text| is_word(text)).map(String::from)
        };
        Self {
            status: head.status,
            code: word("x-ms-error-code", "Code").unwrap_or_default(),
            region: word("x-amz-bucket-region", "Region"),
        }
    }

    /// Whether the request may have gone to, or been signed for, the wrong region.
    pub fn may_be_misdirected(&self) -> bool {
        matches!(self.status.as_u16(), 301 | 307 | 400)
    }

    fn doubts_credentials(&self) -> bool {
        self.status == StatusCode::FORBIDDEN || self.rejects_credentials()
    }

    /// As against credentials that are accepted but lack a right.
    fn rejects_credentials(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
            || matches!(
                &*self.code,
                "AuthenticationFailed"
                    | "AuthenticationRequired"
                    | "ExpiredToken"
                    | "InvalidAccessKeyId"
                    | "InvalidToken"
                    | "InvalidTokenId"
                    | "SignatureDoesNotMatch"
                    | "TokenRefreshRequired"
            )
    }
}

/// Whether `text` is fit for a message or a host name.
pub fn is_word(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    (1..=64).contains(&text.len()) && text.bytes().all(allowed)
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let status = refusal.status.as_u16();
        let say = |what: &str| match &*refusal.code {
            "" => format!("{what} (HTTP {status})"),
            code => format!("{what} (HTTP {status} {code})"),
        };
        match (status, &*refusal.code) {
            // Whoever rotates credentials may not have written the new ones yet.
            _ if refusal.rejects_credentials() => {
                Self::Unavailable(say("the credentials are wrong or have expired"))
            }
            (_, "RequestTimeTooSkewed") => Self::Unavailable(say("this host's clock is wrong")),
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                Self::Failed(say("the bucket does not exist"))
            }
            (_, "InvalidObjectState" | "BlobArchived") => {
                Self::Failed(say("the object is archived"))
            }
            (403, _) => Self::Denied(say(
                "access is denied; check the credentials and their rights",
            )),
            (404, _) => Self::NotFound,
            (412 | 416, _) => Self::Changed,
            (429 | 503, _) => Self::Throttled(say("the server is too busy")),
            (408 | 500 | 502 | 504.., _) | (_, "RequestTimeout") => {
                Self::Unavailable(say("the server failed"))
            }
            (300..400, _) => Self::Failed(say(
                "the server redirects; check the endpoint and the region",
            )),
            _ => Self::Failed(say("the server refused the request")),
        }
    }
}
