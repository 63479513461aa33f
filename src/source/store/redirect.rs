//! Where a redirect leads, and whether credentials may go there.

use super::{client::header, http::Response};
use crate::source::{Error, Result};
use url::Url;

pub struct Redirect {
    pub url: String,
    /// The scheme, host and port, which are all of the URL that a message may show.
    pub origin: String,
    /// Credentials go only to the scheme, host and port that they were meant for, and only if the
    /// URL carries no signature of its own.
    pub takes_credentials: bool,
}

impl Redirect {
    /// Reads the response to a request for `asked`, which began as one to the URL `bucket`.
    pub fn of(response: &Response, asked: &str, bucket: &str) -> Option<Result<Self>> {
        let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
        let location = header(response.headers(), "location").filter(|_| is_redirect)?;
        Some(Self::to(location, asked, bucket))
    }

    /// No error repeats `location`, because it may hold a signature.
    fn to(location: &str, asked: &str, bucket: &str) -> Result<Self> {
        let refuse = |why: &str| Error::Failed(format!("the server redirects {why}"));
        let malformed = |_| refuse("to a malformed URL");
        let asked = Url::parse(asked).map_err(malformed)?;
        let mut url = asked.join(location).map_err(malformed)?;
        match (asked.scheme(), url.scheme()) {
            (_, "https") | ("http", "http") => {}
            (_, "http") => return Err(refuse("from HTTPS to plain HTTP")),
            _ => return Err(refuse("to a URL that is not HTTP")),
        }
        url.set_fragment(None);
        let is_presigned = url
            .query_pairs()
            .any(|(name, _)| name == "sig" || name.to_ascii_lowercase().ends_with("signature"));
        let is_same_origin = Url::parse(bucket).is_ok_and(|bucket| bucket.origin() == url.origin());
        Ok(Self {
            origin: url.origin().ascii_serialization(),
            url: url.into(),
            takes_credentials: is_same_origin && !is_presigned,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_stay_with_their_origin_and_https_is_never_left() {
        let follow = |location| Redirect::to(location, "https://store/b/key", "https://store/b");
        for (location, takes_credentials) in [
            ("other", true),
            ("https://STORE:443/elsewhere", true),
            ("/b/key?X-Amz-Signature=1", false),
            ("https://store:444/b/key", false),
            ("//cdn.store/b/key", false),
            ("https://store@cdn/b/key", false),
        ] {
            let redirect = follow(location).unwrap();
            assert_eq!(redirect.takes_credentials, takes_credentials, "{location}");
        }
        for location in [
            "http://store/b/key?secret",
            "file:///secret",
            "https://[secret",
        ] {
            assert!(
                !follow(location)
                    .err()
                    .unwrap()
                    .to_string()
                    .contains("secret")
            );
        }
    }
}
