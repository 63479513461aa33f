//! An object's [`Version`], and the attributes that a listing and a response agree on.

use crate::source::{Attrs, Kind, Version};

/// What a server says of an object that changes with its content.
#[derive(Debug, PartialEq)]
pub enum Stamp {
    ETag(String),
    Generation(u64),
    /// All that some servers list, in nanoseconds.
    Modified(i64),
}

const MD5: u8 = 0;
const TEXT: u8 = 1;
const MODIFIED: u8 = 2;
const GENERATION: u8 = 3;

/// Takes the tag as a header or a listing has it: perhaps weak, perhaps quoted.
pub fn from_etag(etag: &str) -> Option<Version> {
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    let is_hex = |digits: &&str| {
        digits
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let md5 = etag
        .get(..32)
        .filter(is_hex)
        .and_then(|digits| u128::from_str_radix(digits, 16).ok());
    match md5 {
        _ if etag.is_empty() => None,
        Some(md5) => Some(Version(
            [&[MD5], &md5.to_be_bytes()[..], &etag.as_bytes()[32..]].concat(),
        )),
        None => Some(Version([&[TEXT], etag.as_bytes()].concat())),
    }
}

pub fn from_generation(generation: &str) -> Option<Version> {
    let generation: u64 = generation.parse().ok()?;
    Some(Version(
        [&[GENERATION], &generation.to_be_bytes()[..]].concat(),
    ))
}

pub fn from_time(modified_ns: i64) -> Version {
    Version([&[MODIFIED], &modified_ns.to_be_bytes()[..]].concat())
}

pub fn stamp(version: &Version) -> Option<Stamp> {
    let text = |bytes| str::from_utf8(bytes).ok();
    Some(match version.0.split_first()? {
        (&MD5, rest) => {
            let (md5, suffix) = rest.split_first_chunk()?;
            Stamp::ETag(format!(
                "\"{:032x}{}\"",
                u128::from_be_bytes(*md5),
                text(suffix)?
            ))
        }
        (&TEXT, rest) => Stamp::ETag(format!("\"{}\"", text(rest)?)),
        (&GENERATION, rest) => Stamp::Generation(u64::from_be_bytes(rest.try_into().ok()?)),
        (&MODIFIED, rest) => Stamp::Modified(i64::from_be_bytes(rest.try_into().ok()?)),
        _ => return None,
    })
}

/// Whether `sent` is the ETag of `stored` with a word added, as Apache adds `-gzip` or `-gunzip`.
pub fn is_recoding_of(sent: &Version, stored: &Version) -> bool {
    match sent.0.strip_prefix(&stored.0[..]) {
        Some([b'-' | b';', word @ ..]) => word.last().is_some_and(u8::is_ascii_alphabetic),
        _ => false,
    }
}

/// Whether a response's headers can show this version.
pub fn is_in_headers(version: &Version) -> bool {
    version.0.first() != Some(&MODIFIED)
}

/// Times are cut to whole seconds, which is all that a header has.
pub fn file(size: u64, modified_ns: i64, version: Version) -> Attrs {
    let mtime_ns = modified_ns - modified_ns % 1_000_000_000;
    Attrs {
        size,
        mtime_ns,
        ctime_ns: mtime_ns,
        version,
        ..Attrs::default()
    }
}

pub fn directory() -> Attrs {
    Attrs {
        kind: Kind::Directory,
        ..Attrs::default()
    }
}

/// A time as listings or as headers write it; zero if it is neither.
pub fn parse_time(text: &str) -> i64 {
    let time = chrono::DateTime::parse_from_rfc3339(text)
        .or_else(|_| chrono::DateTime::parse_from_rfc2822(text));
    time.ok()
        .and_then(|time| time.timestamp_nanos_opt())
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_etag_comes_back_as_it_was_and_an_md5_is_short() {
        let md5 = "00ff5d41402abc4b2a76b9719d911017";
        for etag in [md5, &format!("{md5}-12"), &md5.to_uppercase(), "0x8DC", "é"] {
            let version = from_etag(etag).unwrap();
            assert_eq!(from_etag(&format!("W/\"{etag}\"")).unwrap(), version);
            assert_eq!(stamp(&version), Some(Stamp::ETag(format!("\"{etag}\""))));
        }
        assert_eq!(from_etag(md5).unwrap().0.len(), 17);
        assert_eq!(from_etag("\"\""), None);
    }
}
