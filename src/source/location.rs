//! How a user names a source, and what else it takes to reach it.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Directory(PathBuf),
    Store(Bucket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Gcs,
    Azure,
}

impl Cloud {
    const ALL: [Self; 3] = [Self::S3, Self::Gcs, Self::Azure];

    fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Gcs => "gs",
            Self::Azure => "az",
        }
    }
}

/// The objects under one prefix of one bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub cloud: Cloud,
    /// On S3, this may be the ARN of an access point.
    pub name: String,
    /// Taken literally, with no `/` at either end.
    pub prefix: String,
}

impl Bucket {
    /// Whether one lies within the other, if both are on one server.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|bucket| format!("{bucket}/"));
        a.starts_with(&b) || b.starts_with(&a)
    }
}

#[derive(Clone, Debug)]
pub struct Access {
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    /// Whether the user's AWS configuration has a say in how a bucket is addressed.
    pub reads_aws_config: bool,
    pub no_sign_request: bool,
    /// Whether the user agrees to pay for requests to a bucket that charges its readers.
    pub requester_pays: bool,
    /// How long a request may go without progress.
    pub timeout: Duration,
    /// Whether other users read through the mount, so that a directory's ACLs matter.
    pub allow_other: bool,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            endpoint_url: None,
            region: None,
            profile: None,
            reads_aws_config: true,
            no_sign_request: false,
            requester_pays: false,
            timeout: Duration::from_secs(600),
            allow_other: false,
        }
    }
}

impl FromStr for Location {
    type Err = super::Error;

    fn from_str(text: &str) -> super::Result<Self> {
        let refuse = |why: String| Err(super::Error::Failed(why));
        let url = text.split_once("://");
        let Some((scheme, rest)) = url.filter(|(scheme, _)| !scheme.contains('/')) else {
            if text.is_empty() {
                return refuse(
                    "the source is empty; give a directory or s3://bucket/prefix".into(),
                );
            }
            return Ok(Self::Directory(text.into()));
        };
        let known = |cloud: &Cloud| cloud.scheme().eq_ignore_ascii_case(scheme);
        let Some(cloud) = Cloud::ALL.into_iter().find(known) else {
            let schemes = Cloud::ALL.map(Cloud::scheme).join("://, ");
            return refuse(format!(
                "unknown kind of source {scheme:?}; give a directory or one of {schemes}://"
            ));
        };
        let is_arn = cloud == Cloud::S3 && is_arn(rest);
        let (name, prefix) = split_name(rest, is_arn);
        let punctuation = if is_arn { "-._:/" } else { "-._" };
        let allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(allowed) {
            // The name is not repeated: what is wrong with it may be a password.
            return refuse(format!(
                "{scheme}:// must be followed by a bucket's name, of letters, digits, `-`, `.` and `_`"
            ));
        }
        let prefix = prefix.trim_end_matches('/');
        if super::check_path(prefix.as_bytes()).is_err() {
            return refuse(format!(
                "the prefix {prefix:?} has a step that is empty, `.`, `..` or over 255 bytes"
            ));
        }
        Ok(Self::Store(Bucket {
            cloud,
            name: name.into(),
            prefix: prefix.into(),
        }))
    }
}

pub(super) fn is_arn(name: &str) -> bool {
    name.starts_with("arn:")
}

/// Separates a bucket's name from the prefix. An ARN ends with `accesspoint/NAME` or
/// `accesspoint:NAME`, so it can hold a `/` of its own.
fn split_name(text: &str, is_arn: bool) -> (&str, &str) {
    let marker = "accesspoint";
    let last_step = text.find(marker).filter(|_| is_arn);
    let from = last_step.map_or(0, |at| at + marker.len() + 1);
    match text.match_indices('/').find(|(at, _)| *at >= from) {
        Some((at, _)) => (&text[..at], &text[at + 1..]),
        None => (text, ""),
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(f),
            Self::Store(bucket) => bucket.fmt(f),
        }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.prefix.is_empty() { "" } else { "/" };
        let scheme = self.cloud.scheme();
        write!(f, "{scheme}://{}{slash}{}", self.name, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_source_give_one_name() {
        for (text, name) in [
            ("s3://b", "s3://b"),
            ("S3://b/", "s3://b"),
            ("s3://b/a b/%2F+//", "s3://b/a b/%2F+"),
            ("./s3://b", "./s3://b"),
        ] {
            assert_eq!(text.parse::<Location>().unwrap().to_string(), name);
        }
    }

    #[test]
    fn an_access_points_arn_is_a_buckets_name() {
        for resource in [
            "accesspoint/lab",
            "accesspoint:lab",
            "outpost/op-1/accesspoint/lab",
        ] {
            let arn = format!("arn:aws:s3:eu-west-1:123456789012:{resource}");
            let Ok(Location::Store(bucket)) = format!("s3://{arn}/a/accesspoint/b").parse() else {
                panic!("{arn} is refused");
            };
            assert_eq!((&*bucket.name, &*bucket.prefix), (&*arn, "a/accesspoint/b"));
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_repeating_a_password() {
        for text in [
            "",
            "s3://",
            "s3://..",
            "ftp://b",
            "s3://b//a",
            "s3://b/../c",
            "s3://me:hunter2@b",
        ] {
            let error = text.parse::<Location>().unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
