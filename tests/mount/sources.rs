//! Every kind of source keeps the same promises, whatever goes wrong on the way.

mod clouds;
mod conformance;
mod credentials;
mod directory;
mod faults;
mod front;
mod listings;
mod profiles;
mod reaching;
mod refusals;
mod responses;
mod shared;

use aicache::source::{Access, Attrs, Kind, Location, Result, Source};
use aicache::testbed::{BUCKET, REGION};
use std::{ops::Range, time::Duration};

/// With no credentials and no AWS configuration, a test in this process cannot pick up the user's.
fn anonymous(endpoint: &str) -> Access {
    Access {
        endpoint_url: Some(endpoint.into()),
        region: Some(REGION.into()),
        reads_aws_config: false,
        no_sign_request: true,
        timeout: Duration::from_secs(20),
        ..Access::default()
    }
}

async fn open(location: &str, access: &Access) -> Source {
    Source::open(&location.parse::<Location>().unwrap(), access)
        .await
        .unwrap()
}

async fn open_s3(endpoint: &str) -> Source {
    open(&format!("s3://{BUCKET}"), &anonymous(endpoint)).await
}

async fn read(source: &Source, path: &str, attrs: &Attrs, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut sink = |chunk: &[u8]| bytes.extend_from_slice(chunk);
    source
        .read(path.as_bytes(), attrs, range, &mut sink)
        .await?;
    Ok(bytes)
}

async fn stat(source: &Source, path: &str) -> Attrs {
    let attrs = source.stat(path.as_bytes()).await;
    attrs.unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

async fn read_whole(source: &Source, path: &str) -> Vec<u8> {
    let attrs = stat(source, path).await;
    read(source, path, &attrs, 0..attrs.size).await.unwrap()
}

/// The names in `dir`, with `/` after a directory's.
async fn names(source: &Source, dir: &str) -> Vec<String> {
    let listing = source.list(dir.as_bytes()).await.unwrap();
    let names = listing.iter().map(|entry| {
        let slash = if entry.kind == Kind::Directory {
            "/"
        } else {
            ""
        };
        format!("{}{slash}", str::from_utf8(entry.name).unwrap())
    });
    names.collect()
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
