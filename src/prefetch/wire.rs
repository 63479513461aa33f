//! An order as the control protocol carries it: paths and byte ranges, in epochs.

use crate::catalog::MAX_PATH_BYTES;
use anyhow::{Context, Result, ensure};
use std::{io::Write, ops::Range};

pub const MAX_ENTRIES: u32 = 32 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub path: &'a [u8],
    /// None for the whole file.
    pub bytes: Option<Range<u64>>,
}

impl<'a> Entry<'a> {
    /// The path must be relative, not empty, and free of zero bytes.
    pub fn encode(&self, into: &mut Vec<u8>) {
        if let Some(bytes) = &self.bytes {
            let _ = write!(into, "/{}/{}/", bytes.start, bytes.end - bytes.start);
        }
        into.extend(self.path);
        into.push(0);
    }

    fn decode(record: &'a [u8]) -> Option<Self> {
        let Some(record) = record.strip_prefix(b"/") else {
            return Some(Self {
                path: record,
                bytes: None,
            });
        };
        let mut fields = record.splitn(3, |&byte| byte == b'/');
        let mut number = || {
            std::str::from_utf8(fields.next()?)
                .ok()?
                .parse::<u64>()
                .ok()
        };
        let (offset, len) = (number()?, number()?);
        let bytes = Some(offset..offset.checked_add(len)?);
        fields.next().map(|path| Self { path, bytes })
    }
}

pub fn end_epoch(into: &mut Vec<u8>) {
    into.push(0);
}

fn records(body: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(0, body).map(move |end| &body[std::mem::replace(&mut start, end + 1)..end])
}

/// Checks an order, and returns how many entries there are up to the end of each epoch.
pub fn epoch_ends(body: &[u8]) -> Result<Vec<u32>> {
    ensure!(
        body.last().is_none_or(|&byte| byte == 0),
        "the order's last record is not ended"
    );
    let (mut ends, mut count) = (Vec::new(), 0);
    for record in records(body).chain([&b""[..]]) {
        if record.is_empty() {
            ends.extend((count > ends.last().copied().unwrap_or(0)).then_some(count));
            continue;
        }
        count += 1;
        ensure!(
            count <= MAX_ENTRIES,
            "an order may have {MAX_ENTRIES} entries"
        );
        let entry =
            Entry::decode(record).with_context(|| format!("entry {count} has a bad byte range"))?;
        ensure!(
            entry.path.len() <= MAX_PATH_BYTES,
            "entry {count} is longer than {MAX_PATH_BYTES} bytes"
        );
    }
    ensure!(count > 0, "the order is empty");
    Ok(ends)
}

/// The entries of an order that `epoch_ends` has accepted.
pub fn entries(body: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    records(body)
        .filter(|record| !record.is_empty())
        .filter_map(Entry::decode)
}
