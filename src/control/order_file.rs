//! Order files as people write them, turned into paths from the top of a mount.

use crate::{catalog::MAX_PATH_BYTES, prefetch::wire};
use anyhow::{Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::{
    borrow::Cow,
    io::{BufRead, BufReader, Read},
    ops::Range,
};

/// A path, a byte range and whatever spells the dataset's root.
const MAX_LINE_BYTES: usize = 3 * MAX_PATH_BYTES;

/// The ways in which a line may name a file.
#[derive(Debug, Default)]
pub struct Roots {
    /// The directory that relative paths start from, as a path from the top.
    pub relative: Vec<u8>,
    /// Absolute paths and URLs that stand for a directory of the mount, and its path from the top.
    pub absolute: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Roots {
    /// A path that leads out of the mount is made to lead above the top, where nothing is found.
    fn translate(&self, path: &[u8], into: &mut Vec<u8>) {
        into.clear();
        let beneath = |(root, dir): &(Vec<u8>, Vec<u8>)| {
            let rest = path.strip_prefix(root.strip_suffix(b"/").unwrap_or(root))?;
            let rest = rest
                .strip_prefix(b"/")
                .or(rest.is_empty().then_some(rest))?;
            Some((dir.clone(), rest))
        };
        let (dir, rest): (Cow<'_, [u8]>, _) = match self.absolute.iter().find_map(beneath) {
            Some((dir, rest)) => (dir.into(), rest),
            None if path.starts_with(b"/") => (b"..".into(), &path[1..]),
            None => (self.relative.as_slice().into(), path),
        };
        into.extend(&*dir);
        if dir.is_empty() && rest.first().is_none_or(|&byte| byte == b'/') {
            into.push(b'.');
        }
        if !into.is_empty() {
            into.push(b'/');
        }
        into.extend(rest);
    }
}

/// Adds the lines of one file to `body` as one epoch, and returns how many entries it had.
pub fn read(file: impl Read, roots: &Roots, body: &mut Vec<u8>) -> Result<u64> {
    // PowerShell writes UTF-16. Without its mark, bytes pass as they are, since paths need not be text.
    let file = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(file);
    let mut file = BufReader::with_capacity(1 << 18, file);
    let (mut line, mut path, mut entries) = (Vec::new(), Vec::new(), 0);
    for number in 1u64.. {
        line.clear();
        if file
            .by_ref()
            .take(MAX_LINE_BYTES as u64)
            .read_until(b'\n', &mut line)?
            == 0
        {
            break;
        }
        ensure!(
            line.len() < MAX_LINE_BYTES,
            "line {number} is too long to be a path"
        );
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        ensure!(
            !text.contains(&0),
            "line {number} holds a zero byte: save the file as UTF-8, one path a line"
        );
        // Old editors end lines with a carriage return alone.
        for text in text.split(|&byte| byte == b'\n' || byte == b'\r') {
            if text.trim_ascii().is_empty() {
                continue;
            }
            let (text, bytes) = split_range(text, number)?;
            roots.translate(text, &mut path);
            wire::Entry { path: &path, bytes }.encode(body);
            entries += 1;
        }
        ensure!(
            body.len() <= super::MAX_MESSAGE_BYTES as usize,
            "an order may take 2 GiB"
        );
    }
    wire::end_epoch(body);
    Ok(entries)
}

/// `PATH<TAB>OFFSET<TAB>LENGTH`. Any other tab is part of the path.
fn split_range(line: &[u8], number: u64) -> Result<(&[u8], Option<Range<u64>>)> {
    let mut fields = line.trim_ascii_end().rsplitn(3, |&byte| byte == b'\t');
    let mut integer = || {
        let text = std::str::from_utf8(fields.next()?).ok()?.trim();
        // pandas writes a column of whole numbers like this once it has held a gap.
        text.strip_suffix(".0").unwrap_or(text).parse::<i128>().ok()
    };
    let (len, offset) = (integer(), integer());
    let (Some(len), Some(offset), Some(path)) = (len, offset, fields.next()) else {
        return Ok((line, None));
    };
    match (
        u64::try_from(offset),
        u64::try_from(offset.saturating_add(len)),
    ) {
        (Ok(start), Ok(end)) if start <= end => Ok((path, Some(start..end))),
        _ => {
            bail!("line {number} has offset {offset} and length {len}, which is no range of bytes")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<(String, Option<Range<u64>>)>> {
        let roots = Roots {
            relative: "train".into(),
            absolute: vec![
                ("/mnt/data".into(), "".into()),
                ("s3://bucket/v1/".into(), "".into()),
            ],
        };
        let mut body = Vec::new();
        read(text.as_bytes(), &roots, &mut body)?;
        let entries = wire::entries(&body);
        Ok(entries
            .map(|e| (String::from_utf8_lossy(e.path).into(), e.bytes))
            .collect())
    }

    #[test]
    fn every_spelling_of_a_path_leads_to_it() {
        let text = "\u{feff}a\r\n\r\n./a\n/mnt/data/train/a\rs3://bucket/v1/train/a\n  \n a \n/mnt/data2/a";
        let paths: Vec<_> = parse(text)
            .unwrap()
            .into_iter()
            .map(|entry| entry.0)
            .collect();
        assert_eq!(
            paths,
            [
                "train/a",
                "train/./a",
                "train/a",
                "train/a",
                "train/ a ",
                "../mnt/data2/a"
            ]
        );
    }

    #[test]
    fn utf_16_with_its_mark_reads_as_utf_8_does() {
        let text = "\u{feff}é\r\nb\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes);
        let mut body = Vec::new();
        read(&text.collect::<Vec<_>>()[..], &Roots::default(), &mut body).unwrap();
        assert_eq!(body, "é\0b\0\0".as_bytes());
    }

    #[test]
    fn two_numbers_after_tabs_are_a_byte_range() {
        let entries = parse("a\t5\t10\nb\t3\n").unwrap();
        assert_eq!(
            entries,
            [("train/a".into(), Some(5..15)), ("train/b\t3".into(), None)]
        );
        assert!(
            parse("a\t-1\t10")
                .unwrap_err()
                .to_string()
                .contains("line 1")
        );
    }
}
