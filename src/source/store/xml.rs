//! Reads a page of a bucket's listing, in any of the clouds' forms.
//!
//! Keys come back byte for byte. A document that is cut short, or is no listing, is an error and
//! never a short directory.

use super::{
    dialect::{Dialect, Paging},
    version,
};
use crate::source::{Attrs, Error, Kind, Result};
use percent_encoding::percent_decode;
use quick_xml::{Reader, escape::unescape, events::Event};
use std::borrow::Cow;

/// The elements that hold an object, and those that hold a common prefix.
const OBJECTS: [&str; 3] = ["Contents", "Version", "Blob"];
const PREFIXES: [&str; 2] = ["CommonPrefixes", "BlobPrefix"];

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

impl<'a> Fields<'a> {
    fn set(&mut self, element: &str, text: &'a str, dialect: &Dialect) {
        match element {
            "Size" | "Content-Length" => self.size = text,
            "LastModified" | "Last-Modified" => self.modified = text,
            "ETag" | "Etag" => self.etag = text,
            "Generation" if dialect.generations => self.generation = text,
            "ResourceType" => self.is_directory = text == "directory",
            "VersionId" => self.version_id = Some(text),
            _ => {}
        }
    }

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

/// What a document says beside its entries.
#[derive(Default)]
struct Envelope {
    is_truncated: Option<bool>,
    max_keys: Option<usize>,
    is_url_encoded: bool,
    /// Only the first page of an object's versions is ever read.
    is_of_versions: bool,
}

/// `sent` is the token that the page was asked for with.
pub fn parse(
    document: &[u8],
    dialect: &Dialect,
    paging: Paging,
    sent: Option<&str>,
) -> Result<Objects> {
    let parsed = str::from_utf8(document)
        .ok()
        .and_then(|text| read(text, dialect, paging));
    let (mut page, envelope) = parsed.ok_or_else(|| {
        Error::Unavailable("the server's answer is not a bucket's listing".into())
    })?;
    // A server may ignore the request to encode, and may say which it did after the keys.
    if envelope.is_url_encoded {
        page.objects
            .iter_mut()
            .for_each(|it| url_decode(&mut it.key));
        if let Some(marker) = page.token.as_mut().filter(|_| paging == Paging::KeyMarker) {
            let mut key = marker.clone().into_bytes();
            url_decode(&mut key);
            // Some servers encode the keys and not the marker.
            let is_listed = |key: &[u8]| page.objects.iter().any(|it| it.key == key);
            if is_listed(&key) || !is_listed(marker.as_bytes()) {
                *marker = String::from_utf8_lossy(&key).into();
            }
        }
    }
    // A full page that does not say whether it is the last may not be.
    let is_full = envelope
        .max_keys
        .is_some_and(|most| page.objects.len() >= most.max(1));
    let has_more = match (envelope.is_truncated, page.token.as_deref()) {
        (Some(true), _) | (None, Some(_)) => true,
        // A token that leads on outweighs the denial. Some servers end every page with a marker.
        (Some(false), Some(token)) => {
            let is_credible = is_full || paging == Paging::ContinuationToken;
            is_credible && !page.objects.is_empty() && sent != Some(token)
        }
        (Some(false), None) => false,
        // A server that gave a token for this page would have given one for another.
        (None, None) => is_full && (sent.is_none() || paging == Paging::KeyMarker),
    };
    if !has_more || envelope.is_of_versions {
        page.token = None;
    } else if page.token.is_none() {
        let marker = last_key(&page.objects).filter(|_| paging == Paging::KeyMarker);
        page.token = Some(marker.ok_or_else(|| {
            Error::Failed("the server cuts a listing short, and gives no way to go on".into())
        })?);
    }
    Ok(page)
}

/// A key to go on from that skips nothing. Files and common prefixes are listed apart, so the
/// document does not show which of the two came last.
fn last_key(objects: &[Object]) -> Option<String> {
    let last = |kind| objects.iter().rfind(|object| object.attrs.kind == kind);
    let candidates = [Kind::File, Kind::Directory].into_iter().filter_map(last);
    let key = candidates.map(|object| &object.key).min()?;
    String::from_utf8(key.clone()).ok()
}

fn url_decode(key: &mut Vec<u8>) {
    key.iter_mut()
        .filter(|byte| **byte == b'+')
        .for_each(|byte| *byte = b' ');
    if let Cow::Owned(decoded) = percent_decode(key).into() {
        *key = decoded;
    }
}

fn read(document: &str, dialect: &Dialect, paging: Paging) -> Option<(Objects, Envelope)> {
    // Azure sends a byte order mark, which the reader's positions would leave out.
    let document = document.trim_start_matches('\u{feff}');
    let mut reader = Reader::from_str(document);
    let (mut page, mut envelope, mut fields) = <(Objects, Envelope, Fields)>::default();
    let token_element = match paging {
        Paging::ContinuationToken => "NextContinuationToken",
        Paging::OpaqueMarker | Paging::KeyMarker => "NextMarker",
    };
    // Where the text of the innermost open element starts.
    let mut start = 0;
    // The entry that is open: whether it holds prefixes, and how many elements are open inside it.
    let mut entry: Option<(bool, usize)> = None;
    let mut in_properties = false;
    loop {
        let end = reader.buffer_position() as usize;
        let element = match reader.read_event().ok()? {
            Event::End(element) => element,
            Event::Start(element) => {
                let name = element.local_name();
                let name = name.as_ref();
                if let Some((_, depth)) = &mut entry {
                    *depth += 1;
                    if *depth == 1 {
                        in_properties = name == "Properties";
                        fields.key_is_encoded |=
                            element.attributes_raw().contains("Encoded=\"true\"");
                    }
                } else if OBJECTS.contains(&name) || PREFIXES.contains(&name) {
                    (entry, fields) = (Some((PREFIXES.contains(&name), 0)), Fields::default());
                }
                start = reader.buffer_position() as usize;
                continue;
            }
            Event::Empty(element)
                if entry.is_none() && element.name().as_ref() == "ListBucketResult" =>
            {
                break;
            }
            Event::Eof => return None,
            _ => continue,
        };
        let (name, inner) = (element.local_name(), document.get(start..end)?);
        if let Some((is_prefix, depth)) = entry {
            entry = depth.checked_sub(1).map(|depth| (is_prefix, depth));
            match (is_prefix, depth, name.as_ref()) {
                // One element may hold several prefixes.
                (true, 1, "Key" | "Prefix" | "Name") => {
                    fields.key = Some(inner);
                    page.objects.push(std::mem::take(&mut fields).object(true)?);
                }
                (false, 0, _) => page
                    .objects
                    .push(std::mem::take(&mut fields).object(false)?),
                // With two keys, it is not known which one the other fields describe.
                (false, 1, "Key") if fields.key.is_some() => return None,
                (false, 1, "Key" | "Name") => fields.key = fields.key.or(Some(inner)),
                (false, 1, name) => fields.set(name, inner, dialect),
                (false, 2, name) if in_properties => fields.set(name, inner, dialect),
                _ => {}
            }
            continue;
        }
        match name.as_ref() {
            name if name == token_element && !inner.is_empty() => {
                page.token = Some(text(inner)?.into())
            }
            "IsTruncated" => {
                envelope.is_truncated = match &*inner.trim().to_ascii_lowercase() {
                    "true" | "1" => Some(true),
                    "false" | "0" => Some(false),
                    _ => None,
                }
            }
            "MaxKeys" => envelope.max_keys = inner.trim().parse().ok(),
            "EncodingType" => envelope.is_url_encoded = inner.trim().eq_ignore_ascii_case("url"),
            "ListVersionsResult" => {
                envelope.is_of_versions = true;
                break;
            }
            "ListBucketResult" | "EnumerationResults" => break,
            _ => {}
        }
    }
    Some((page, envelope))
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
        super::parse(
            document,
            &crate::source::store::dialect::S3,
            Paging::ContinuationToken,
            None,
        )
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
        assert!(parse(listing("a", "<IsTruncated>True</IsTruncated>").as_bytes()).is_err());
        assert!(parse(listing("a", "<MaxKeys>1</MaxKeys>").as_bytes()).is_err());
        assert!(parse(whole.replace("<Key>a</Key>", "").as_bytes()).is_err());
    }
}
