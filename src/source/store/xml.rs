//! Reads a page of a bucket's listing, in any of the clouds' forms.
//!
//! Keys come back byte for byte. A document that is cut short, or is no listing, is an error and
//! never a short directory.

use super::{dialect::Dialect, version};
use crate::source::{Attrs, Error, Result};
use percent_encoding::percent_decode;
use quick_xml::{Reader, escape::unescape, events::Event};
use std::borrow::Cow;

#[derive(Debug, Default)]
pub struct Objects {
    pub objects: Vec<Object>,
    pub token: Option<String>,
}

#[derive(Debug)]
pub struct Object {
    pub key: Vec<u8>,
    /// A common prefix has a directory's.
    pub attrs: Attrs,
    pub version_id: Option<String>,
}

/// The text of each field of one entry, still escaped.
#[derive(Default)]
struct Fields<'a> {
    key: Option<&'a str>,
    size: &'a str,
    modified: &'a str,
    etag: &'a str,
    generation: &'a str,
    /// Azure encodes only the names that XML cannot carry.
    key_is_encoded: bool,
    is_directory: bool,
    version_id: Option<&'a str>,
}

impl Fields<'_> {
    fn object(self, is_prefix: bool) -> Option<Object> {
        let attrs = if is_prefix || self.is_directory {
            version::directory()
        } else {
            let modified = version::parse_time(self.modified);
            let etag = self
                .etag
                .trim_start_matches("&quot;")
                .trim_end_matches("&quot;");
            let version = version::from_generation(self.generation)
                .or_else(|| version::from_etag(&text(etag)?))
                .unwrap_or_else(|| version::from_time(modified));
            let size = self.size.trim().parse::<i64>().ok()?.try_into().ok()?;
            version::file(size, modified, version)
        };
        let key = text(self.key?)?;
        Some(Object {
            key: match self.key_is_encoded {
                true => percent_decode(key.as_bytes()).collect(),
                false => key.into_owned().into(),
            },
            attrs,
            version_id: self.version_id.and_then(text).map(Into::into),
        })
    }
}

pub fn parse(document: &[u8], dialect: &Dialect) -> Result<Objects> {
    let parsed = str::from_utf8(document)
        .ok()
        .and_then(|text| read(text, dialect));
    parsed.ok_or_else(|| Error::Unavailable("the server's answer is not a bucket's listing".into()))
}

fn read(document: &str, dialect: &Dialect) -> Option<Objects> {
    // Azure sends a byte order mark, which the reader's positions would leave out.
    let document = document.trim_start_matches('\u{feff}');
    let mut reader = Reader::from_str(document);
    let (mut page, mut fields) = (Objects::default(), Fields::default());
    let (mut truncated, mut encoded) = (None, false);
    // Where the text of the innermost open element starts.
    let mut start = 0;
    loop {
        let end = reader.buffer_position() as usize;
        let element = match reader.read_event().ok()? {
            Event::End(element) => element,
            Event::Start(element) => {
                fields.key_is_encoded |= element.attributes_raw().contains("Encoded=\"true\"");
                start = reader.buffer_position() as usize;
                continue;
            }
            Event::Empty(element) if element.name().as_ref() == "ListBucketResult" => break,
            Event::Eof => return None,
            _ => continue,
        };
        let inner = document.get(start..end)?;
        match element.local_name().as_ref() {
            "Key" | "Prefix" | "Name" => fields.key = Some(inner),
            "Size" | "Content-Length" => fields.size = inner,
            "LastModified" | "Last-Modified" => fields.modified = inner,
            "ETag" | "Etag" => fields.etag = inner,
            "Generation" if dialect.generations => fields.generation = inner,
            "ResourceType" => fields.is_directory = inner == "directory",
            "VersionId" => fields.version_id = Some(inner),
            "Contents" | "Version" | "Blob" => page
                .objects
                .push(std::mem::take(&mut fields).object(false)?),
            "CommonPrefixes" | "BlobPrefix" => {
                page.objects.push(std::mem::take(&mut fields).object(true)?)
            }
            "NextContinuationToken" if !inner.is_empty() => page.token = Some(text(inner)?.into()),
            "NextMarker" if dialect.token == "marker" && !inner.is_empty() => {
                page.token = Some(text(inner)?.into())
            }
            "IsTruncated" => truncated = Some(inner.trim() == "true"),
            "EncodingType" => encoded = inner == "url",
            "ListBucketResult" if truncated == Some(true) && page.token.is_none() => return None,
            "ListBucketResult" | "ListVersionsResult" | "EnumerationResults" => break,
            _ => {}
        }
    }
    page.token.take_if(|_| truncated == Some(false));
    // A server may ignore the request to encode, and may say which it did after the keys.
    for Object { key, .. } in page.objects.iter_mut().filter(|_| encoded) {
        key.iter_mut()
            .filter(|byte| **byte == b'+')
            .for_each(|byte| *byte = b' ');
        if let Cow::Owned(decoded) = percent_decode(key).into() {
            *key = decoded;
        }
    }
    Some(page)
}

fn text(raw: &str) -> Option<Cow<'_, str>> {
    match raw.strip_prefix("<![CDATA[") {
        Some(literal) => literal.strip_suffix("]]>").map(Into::into),
        None => unescape(raw).ok(),
    }
}

/// The text of the first `element` in an error document.
pub fn first<'a>(document: &'a str, element: &str) -> Option<&'a str> {
    let (_, rest) = document.split_once(&format!("<{element}>"))?;
    Some(rest.split_once('<')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(document: &[u8]) -> Result<Objects> {
        super::parse(document, &crate::source::store::dialect::S3)
    }

    fn listing(key: &str, rest: &str) -> String {
        format!(
            "<?xml version=\"1.0\"?>\n<ListBucketResult xmlns=\"x\"><Name>b</Name><Prefix>p</Prefix>\
             <Contents><Key>{key}</Key><Size>3</Size><ETag>&#34;e&#34;</ETag></Contents>{rest}</ListBucketResult>"
        )
    }

    #[test]
    fn keys_are_decoded_only_if_the_server_encoded_them() {
        let key = |key, rest| {
            parse(listing(key, rest).as_bytes())
                .unwrap()
                .objects
                .remove(0)
                .key
        };
        assert_eq!(
            key("+a%2B%01%25+", "<EncodingType>url</EncodingType>"),
            b" a+\x01% "
        );
        assert_eq!(key(" +a%2B&amp;&#x1;\r\n ", ""), b" +a%2B&\x01\r\n ");
        assert_eq!(key("<![CDATA[a&b]]>", ""), b"a&b");
    }

    #[test]
    fn what_is_not_a_whole_listing_is_an_error() {
        let whole = listing("a", "");
        assert!((0..whole.len()).all(|cut| parse(&whole.as_bytes()[..cut]).is_err()));
        assert!(parse(b"<html><body>Sign in</body></html>").is_err());
        assert!(parse(listing("a", "<IsTruncated>true</IsTruncated>").as_bytes()).is_err());
    }
}
