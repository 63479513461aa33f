//! A response is believed only when its length, range and version are what was asked for.

use super::clouds::{Api, Mock};
use super::front::{Front, Reply, Request};
use super::*;
use crate::harness::{Mount, succeed, wait_until};
use aicache::source::Error;
use aicache::testbed::Testbed;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const SIZE: usize = 700_000;

type Change = fn(Request, &str) -> Reply;

fn accepts_gzip(request: &Request) -> bool {
    request
        .header("accept-encoding")
        .is_some_and(|it| it.contains("gzip"))
}

/// The whole object as other bytes, of `length`, under a weak ETag.
fn recoded(request: &Request, server: &str, length: usize) -> Reply {
    let stored = request.send_to(server);
    let etag = format!("W/{}", stored.header("etag").unwrap());
    let mut reply = stored.without("content-range").with("etag", etag);
    reply.status = 200;
    reply.with_body(noise(9, length))
}

/// Answers reads of `file` with `change`, in front of a server of each cloud.
async fn sources_with(change: Change) -> (Vec<Source>, impl Sized) {
    let (testbed, mocks) = (
        Testbed::start().unwrap(),
        [Api::Gcs, Api::Azure].map(Mock::start),
    );
    testbed.put("file", noise(1, SIZE));
    mocks
        .iter()
        .for_each(|mock| mock.write("file", Some(&noise(1, SIZE))));
    let mut sources = Vec::new();
    for (scheme, server) in [
        ("s3", &testbed.endpoint()),
        ("gs", &mocks[0].endpoint),
        ("az", &mocks[1].endpoint),
    ] {
        let front = Front::before(server, move |request, server| match request.is_read() {
            true => change(request, server),
            false => request.send_to(server),
        });
        let access = Access {
            timeout: Duration::from_secs(2),
            ..anonymous(&front.endpoint)
        };
        sources.push(open(&format!("{scheme}://{BUCKET}"), &access).await);
    }
    (sources, (testbed, mocks))
}

#[tokio::test]
async fn the_stored_bytes_are_served_wherever_a_server_can_be_made_to_send_them() {
    let changes: [Change; 6] = [
        // It expands what is stored as gzip.
        |request, server| match accepts_gzip(&request) {
            true => request.send_to(server).with("content-encoding", "gzip"),
            false => recoded(&request, server, 5 * SIZE).chunked(),
        },
        // It compresses what is not.
        |request, server| match accepts_gzip(&request) {
            true => recoded(&request, server, SIZE / 2)
                .with("content-encoding", "gzip")
                .chunked(),
            false => request.send_to(server),
        },
        |request, server| request.send_to(server).chunked(),
        |request, server| request.without("range").send_to(server).chunked(),
        |request, server| request.send_to(server).without("content-length"),
        // It sends less than was asked for, and says so.
        |request, server| {
            let range = request.header("range").unwrap_or("bytes=0-");
            let first: usize = range[6..].split('-').next().unwrap().parse().unwrap();
            let range = format!("bytes={first}-{}", (first + 199_999).min(SIZE - 1));
            let mut request = request.without("range");
            request.headers.push(("range".into(), range));
            request.send_to(server)
        },
    ];
    for (case, change) in changes.into_iter().enumerate() {
        let (sources, _servers) = sources_with(change).await;
        for source in sources {
            let attrs = stat(&source, "file").await;
            for range in [0..SIZE, 0..10, 300_001..650_000] {
                let bytes = read(
                    &source,
                    "file",
                    &attrs,
                    range.start as u64..range.end as u64,
                )
                .await;
                let bytes = bytes.unwrap_or_else(|error| panic!("case {case}: {error}"));
                assert!(bytes == noise(1, SIZE)[range], "case {case}");
            }
        }
    }
}

#[tokio::test]
async fn a_body_of_another_length_or_range_gives_an_error_and_not_one_byte() {
    fn garbled(request: Request, server: &str, extra: usize) -> Reply {
        let reply = request.send_to(server);
        let length = reply.body.len() + extra;
        reply.with_body(noise(9, length))
    }
    let changes: [Change; 8] = [
        |request, server| recoded(&request, server, 5 * SIZE).chunked(),
        |request, server| recoded(&request, server, SIZE + 1).without("content-length"),
        |request, server| recoded(&request, server, SIZE - 1).chunked(),
        |request, server| {
            recoded(&request, server, 5 * SIZE).with("x-goog-stored-content-length", SIZE)
        },
        |request, server| garbled(request, server, 1),
        |request, server| garbled(request, server, 1).chunked(),
        |request, server| garbled(request, server, 0).with("content-range", "bytes 5-14/9999999"),
        |request, server| garbled(request, server, 0).without("content-range"),
    ];
    for (case, change) in changes.into_iter().enumerate() {
        let (sources, _servers) = sources_with(change).await;
        for source in sources {
            let attrs = stat(&source, "file").await;
            let mut sink = |_: &[u8]| panic!("case {case} was believed");
            match source.read(b"file", &attrs, 5..15, &mut sink).await {
                Err(Error::Failed(cause)) => assert!(cause.contains("another length"), "{cause}"),
                other => panic!("case {case}: {other:?}"),
            }
        }
    }
}

#[tokio::test]
async fn the_size_of_a_recoded_object_is_taken_from_the_listing() {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "stored");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match &*request.method {
            "HEAD" => recoded(&request, server, 0).with("content-length", 5000),
            _ => request.send_to(server),
        }
    });
    let source = open_s3(&front.endpoint).await;
    source.check().await.unwrap();
    assert_eq!(stat(&source, "file").await.size, 6);
}

#[test]
fn an_expanded_object_is_never_cached_here_or_in_the_shared_cache() {
    let (testbed, shared) = (Testbed::start().unwrap(), Testbed::start().unwrap());
    testbed.put("labels.jsonl", noise(1, SIZE));
    let always_expands = Arc::new(AtomicBool::new(true));
    let is_stubborn = always_expands.clone();
    let front = Front::before(&testbed.endpoint(), move |request, server| {
        match request.is_read() && (is_stubborn.load(Relaxed) || !accepts_gzip(&request)) {
            true => recoded(&request, server, 5 * SIZE).chunked(),
            false => request.send_to(server),
        }
    });
    let mut mount: Mount = front.prepare(&["--shared-cache", "s3://data/cache"]);
    mount.set_flag("--shared-cache-endpoint-url", &shared.endpoint());
    succeed(&mut mount.command());
    let error = fs::read(mount.path("labels.jsonl")).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    assert_eq!(shared.counters().writes, 0);

    always_expands.store(false, Relaxed);
    assert!(mount.read("labels.jsonl") == noise(1, SIZE));
    wait_until("the stored bytes are shared", || {
        shared.counters().writes > 0
    });
}
