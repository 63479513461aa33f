//! The bodies and values of the requests that record and recall what samples read.

use crate::{
    catalog::{Caller, Catalog, FileId},
    prefetch::{Item, Start},
};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

const MAX_SAMPLES: usize = 65_536;
/// With this many places in a reply, the remaining samples count as unknown.
const MAX_PLACES: usize = 4 * MAX_SAMPLES;

fn numbers(body: &[u8], per_sample: usize) -> Result<Vec<u64>> {
    let sample_bytes = per_sample * size_of::<u64>();
    ensure!(
        body.len().is_multiple_of(sample_bytes) && body.len() <= MAX_SAMPLES * sample_bytes,
        "the body must have {sample_bytes} bytes for each of at most {MAX_SAMPLES} samples"
    );
    let (numbers, _) = body.as_chunks();
    Ok(numbers.iter().copied().map(u64::from_le_bytes).collect())
}

pub fn indices(body: &[u8]) -> Result<Vec<u64>> {
    numbers(body, 1)
}

pub fn starts(body: &[u8]) -> Result<Vec<Start>> {
    let numbers = numbers(body, 2)?;
    let (pairs, _) = numbers.as_chunks();
    Ok(pairs
        .iter()
        .map(|&[nanos, index]| Start { nanos, index })
        .collect())
}

/// Each sample's places beneath `dir`, or null. A name that is not UTF-8 is left out.
pub fn describe(catalog: &Catalog, caller: &Caller, dir: FileId, samples: &[Vec<Item>]) -> Value {
    let nodes = &catalog.nodes;
    let prefix = nodes.path_in(dir, b"");
    let place = |item: &Item| {
        let id = Some(nodes.latest(item.file)).filter(|&id| catalog.may_read(caller, id))?;
        let (path, size) = (nodes.path(id), nodes.attrs(id)?.size);
        let path = std::str::from_utf8(path.strip_prefix(&prefix[..])?).ok()?;
        match item.bytes(size) {
            bytes if bytes == (0..size) => Some(json!(path)),
            bytes if bytes.is_empty() => None,
            bytes => Some(json!([path, bytes.start, bytes.end - bytes.start])),
        }
    };
    let mut left = MAX_PLACES;
    let sample = |items: &Vec<Item>| {
        let places: Vec<_> = items.iter().take(left).filter_map(place).collect();
        left -= places.len();
        json!(Some(places).filter(|places| !places.is_empty()))
    };
    samples.iter().map(sample).collect()
}
