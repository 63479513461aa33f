//! Verifies AWS Signature Version 4 in a request's headers, as S3 does.
//!
//! It shares no code with the client's signer, so that a mistake in one shows against the other.

use super::server::Request;
use aws_lc_rs::{digest, hmac};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The fields of an `Authorization` header.
pub(super) struct Signature<'a> {
    pub key_id: &'a str,
    /// The day, the region, the service and a fixed word, with `/` between them.
    scope: &'a str,
    signed_headers: &'a str,
    value: &'a str,
}

impl<'a> Signature<'a> {
    pub fn parse(authorization: &'a str) -> Option<Self> {
        let fields = authorization.strip_prefix(ALGORITHM)?;
        let field = |name| {
            fields
                .split(',')
                .find_map(|it| it.trim().strip_prefix(name))
        };
        let (key_id, scope) = field("Credential=")?.split_once('/')?;
        Some(Self {
            key_id,
            scope,
            signed_headers: field("SignedHeaders=")?,
            value: field("Signature=")?,
        })
    }

    /// Whether the holder of `secret` signed all of this request, for `service`.
    pub fn covers(&self, request: &Request, service: &str, secret: &str) -> bool {
        let is_signed = |name: &str| self.signed_headers.split(';').any(|it| it == name);
        let mut names = request.head.headers.keys().map(|name| name.as_str());
        let payload = request.header("x-amz-content-sha256").unwrap_or_default();
        let is_hash = payload.bytes().all(|byte| byte.is_ascii_hexdigit());
        self.scope.split('/').nth(2) == Some(service)
            && is_signed("host")
            && names.all(|name| !name.starts_with("x-amz-") || is_signed(name))
            && (!is_hash || payload == sha256(&request.body))
            && self.value == self.expected(&request.head, payload, secret)
    }

    fn expected(&self, head: &http::request::Parts, payload: &str, secret: &str) -> String {
        let values = |name: &str| {
            let values = head.headers.get_all(name).iter();
            let values = values.map(|value| value.to_str().unwrap_or_default());
            let squeezed = values.map(|value| Vec::from_iter(value.split_whitespace()).join(" "));
            Vec::from_iter(squeezed).join(",")
        };
        let headers = self.signed_headers.split(';');
        let headers: String = headers
            .map(|name| format!("{name}:{}\n", values(name)))
            .collect();
        let steps = head
            .uri
            .path()
            .split('/')
            .map(|step| encode(&Vec::from_iter(percent_decode_str(step))));
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let mut query = Vec::from_iter(
            query.map(|(name, value)| [name, value].map(|it| encode(it.as_bytes()))),
        );
        query.sort();
        let canonical = [
            head.method.as_str(),
            &Vec::from_iter(steps).join("/"),
            &Vec::from_iter(query.iter().map(|pair| pair.join("="))).join("&"),
            &headers,
            self.signed_headers,
            payload,
        ];
        let hash = sha256(canonical.join("\n").as_bytes());
        let text = [ALGORITHM, &values("x-amz-date"), self.scope, &hash].join("\n");
        // Each part of the scope narrows the key, and the last key signs the text.
        let messages = self.scope.split('/').chain([&*text]);
        hex(
            &messages.fold(format!("AWS4{secret}").into_bytes(), |key, message| {
                let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
                hmac::sign(&key, message.as_bytes()).as_ref().into()
            }),
        )
    }
}

fn encode(bytes: &[u8]) -> String {
    percent_encode(bytes, RESERVED).to_string()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The request and its signature are the example of a GET in Amazon's documentation.
    #[test]
    fn amazons_example_gets_amazons_signature() {
        let request = http::Request::get("/test.txt")
            .header("host", "examplebucket.s3.amazonaws.com")
            .header("range", "bytes=0-9")
            .header("x-amz-content-sha256", sha256(b""))
            .header("x-amz-date", "20130524T000000Z");
        let (head, ()) = request.body(()).unwrap().into_parts();
        let signature = Signature::parse(
            "AWS4-HMAC-SHA256 Credential=example/20130524/us-east-1/s3/aws4_request,\
             SignedHeaders=host;range;x-amz-content-sha256;x-amz-date,\
             Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
        )
        .unwrap();
        let secret = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY";
        assert_eq!(
            signature.expected(&head, &sha256(b""), secret),
            signature.value
        );
    }
}
