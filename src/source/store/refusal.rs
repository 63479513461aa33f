//! Reads a server's refusal, and says what caused it and whether another attempt may succeed.
//!
//! Of a refusal only the status and the code are repeated: the rest may quote a key or a token.

use super::{client::header, xml};
use crate::source::Error;
use aws_runtime::retries::classifiers::{THROTTLING_ERRORS, TRANSIENT_ERRORS};
use http::{HeaderMap, StatusCode};
use std::time::SystemTime;

/// The codes of Azure, Google and S3's kin, which the AWS SDK's lists lack.
const OTHER_THROTTLING_ERRORS: &[&str] = &[
    "QpsLimitExceeded",
    "ServerBusy",
    "SlowDownRead",
    "SlowDownWrite",
    "TooManyRequests",
];
const OTHER_TRANSIENT_ERRORS: &[&str] = &[
    "InternalError",
    "OperationAborted",
    "OperationTimedOut",
    "ServiceUnavailable",
];
const CREDENTIAL_ERRORS: &[&str] = &[
    "AuthenticationFailed",
    "AuthenticationRequired",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
];
/// The codes of CoreWeave, Tencent, Alibaba and Huawei.
const PATH_STYLE_ERRORS: &[&str] = &[
    "PathStyleRequestNotAllowed",
    "PathStyleDomainForbidden",
    "SecondLevelDomainForbidden",
    "VirtualHostDomainRequired",
];

pub struct Refusal {
    status: StatusCode,
    code: String,
    /// In lower case. It is searched, and never shown.
    message: String,
    has_retry_after: bool,
    /// Where the bucket is, if the request may have gone to or been signed for another region.
    pub region: Option<String>,
    /// The server's time, if it refused because this host's differs.
    pub server_time: Option<SystemTime>,
}

impl Refusal {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let json = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
        let body = String::from_utf8_lossy(body);
        let in_header = ["x-ms-error-code", "x-amzn-errortype", "x-amz-error-code"]
            .into_iter()
            .find_map(|name| header(headers, name));
        let code = in_header
            .or_else(|| xml::first(&body, "Code"))
            .or_else(|| json["__type"].as_str().or(json["code"].as_str()));
        // A code may come with a namespace before it and a URL after it.
        let code = code.and_then(|code| code.split(':').next()?.trim().rsplit(['#', '.']).next());
        let code = code.filter(|code| is_word(code)).unwrap_or_default();
        let region = header(headers, "x-amz-bucket-region").or_else(|| xml::first(&body, "Region"));
        let is_misdirected = matches!(status.as_u16(), 301 | 307 | 400);
        let date = header(headers, "date")
            .filter(|_| matches!(code, "RequestTimeTooSkewed" | "RequestExpired"));
        Self {
            status,
            code: code.into(),
            has_retry_after: headers.contains_key("retry-after"),
            message: xml::first(&body, "Message")
                .unwrap_or_default()
                .to_lowercase(),
            region: region
                .filter(|it| is_misdirected && is_word(it))
                .map(Into::into),
            server_time: date.and_then(|date| httpdate::parse_http_date(date).ok()),
        }
    }

    pub fn doubts_credentials(&self) -> bool {
        self.status == StatusCode::FORBIDDEN || self.rejects_credentials()
    }

    /// As against credentials that are accepted but lack a right.
    pub fn rejects_credentials(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED || self.is_among(CREDENTIAL_ERRORS)
    }

    pub fn wants_bucket_in_host(&self) -> bool {
        self.is_among(PATH_STYLE_ERRORS)
    }

    pub fn is_bare(&self) -> bool {
        self.code.is_empty()
    }

    fn say(&self, what: &str) -> String {
        let status = self.status.as_u16();
        match &*self.code {
            "" => format!("{what} (HTTP {status})"),
            code => format!("{what} (HTTP {status} {code})"),
        }
    }

    /// As [`Refusal::error`], when it comes from `origin`, which a redirect led to without credentials.
    pub fn error_elsewhere(&self, origin: &str) -> Error {
        let advice = format!("the server redirects to {origin}, which gets no credentials");
        match self.rejects_credentials() {
            true => Error::Denied(format!("{}; {advice}", self.say("access is denied"))),
            false => self.error(&advice),
        }
    }

    fn is_among(&self, codes: &[&str]) -> bool {
        codes.contains(&&*self.code)
    }

    /// `advice` is what to tell a user who is denied when the server does not say why. A code decides
    /// before a status does, since servers send the same code with different ones.
    pub fn error(&self, advice: &str) -> Error {
        let status = self.status.as_u16();
        let say = |what: &str| self.say(what);
        let mentions = |words| self.message.contains(words);
        let busy = || Error::Throttled(say("the server is too busy"));
        let failing = || Error::Unavailable(say("the server failed"));
        match (status, &*self.code) {
            _ if self.is_among(THROTTLING_ERRORS) || self.is_among(OTHER_THROTTLING_ERRORS) => {
                busy()
            }
            (429 | 503 | 509, _) => busy(),
            _ if self.is_among(TRANSIENT_ERRORS) || self.is_among(OTHER_TRANSIENT_ERRORS) => {
                failing()
            }
            // Whoever rotates credentials may not have written the new ones yet.
            _ if self.rejects_credentials() => {
                Error::Unavailable(say("the credentials are wrong or have expired"))
            }
            _ if self.wants_bucket_in_host() => Error::Failed(say(
                "the server wants the bucket in the host name; give the endpoint by name, \
                 and set addressing_style = virtual under s3 in the AWS profile",
            )),
            (_, "RequestTimeTooSkewed") => Error::Unavailable(say("this host's clock is wrong")),
            (_, "RequestExpired") => Error::Unavailable(say(
                "the server takes the request for expired; check this host's clock",
            )),
            (400 | 403 | 409 | 423, _) if self.has_retry_after => busy(),
            (_, "AllAccessDisabled" | "AccountProblem" | "AccountIsDisabled" | "UserSuspended") => {
                Error::Denied(say("the provider has disabled the bucket or its account"))
            }
            (403, code)
                if code.contains("Quota")
                    || mentions("cap exceeded")
                    || mentions("quota exceeded") =>
            {
                Error::Denied(say("the account has used up a quota or a cap on downloads"))
            }
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                Error::Failed(say("the bucket does not exist"))
            }
            (_, "InvalidObjectState" | "BlobArchived") => {
                Error::Failed(say("the object is archived"))
            }
            (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
                Error::Failed(say(
                    "the request is signed for the wrong region; set --region",
                ))
            }
            (400 | 403, code) if code == "UserProjectMissing" || mentions("requester pays") => {
                Error::Denied(say(
                    "the bucket charges its readers; --requester-pays agrees to that",
                ))
            }
            (400, code)
                if code == "BlobUsesCustomerSpecifiedEncryption"
                    || code == "ResourceIsEncryptedWithCustomerEncryptionKey"
                    || mentions("server side encryption") =>
            {
                Error::Failed(say(
                    "the object is encrypted with a key that its owner holds",
                ))
            }
            (403, _) if mentions("kms") => Error::Denied(say(
                "access is denied; the credentials may not use the object's KMS key",
            )),
            (403, _) => Error::Denied(format!("{}; {advice}", say("access is denied"))),
            (404, _) => Error::NotFound,
            (412 | 416, _) => Error::Changed,
            (408 | 421 | 425 | 499 | 500 | 502 | 504.., _) => failing(),
            (300..400, _) => Error::Failed(say(
                "the server redirects; check the endpoint and the region",
            )),
            _ => Error::Failed(say("the server refused the request")),
        }
    }
}

/// Whether `text` is fit for a message or a host name.
pub fn is_word(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    (1..=64).contains(&text.len()) && text.bytes().all(allowed)
}
