//! A response is believed only when its length, range and version are what was asked for.

use super::clouds::{Api, Mock};
use super::front::{Front, Reply, Request};
use super::*;
use crate::harness::{Mount, succeed, wait_until};
use aicache::source::Error;
use aicache::testbed::Testbed;
use futures_util::future::join_all;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{fs, time::Instant};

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
    let cases = changes.into_iter().enumerate();
    join_all(cases.map(|(case, change)| match case {
        7 => is_refused(change, "no valid Content-Range"),
        _ => is_refused(change, "another length"),
    }))
    .await;
}

async fn is_refused(change: Change, expected: &str) {
    let (sources, _servers) = sources_with(change).await;
    join_all(sources.iter().map(|source| async move {
        let attrs = stat(source, "file").await;
        let mut sink = |_: &[u8]| panic!("it was believed in spite of {expected:?}");
        match source.read(b"file", &attrs, 5..15, &mut sink).await {
            Err(Error::Failed(cause)) => assert!(cause.contains(expected), "{cause}"),
            other => panic!("{expected}: {other:?}"),
        }
    }))
    .await;
}

/// Reads of `file` on S3 are answered by `change`.
async fn s3_with(
    change: impl Fn(Request, &str) -> Reply + Send + Sync + 'static,
) -> (Source, Testbed) {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", noise(1, SIZE));
    let front = Front::before(&testbed.endpoint(), move |request, server| {
        match request.is_read() {
            true => change(request, server),
            false => request.send_to(server),
        }
    });
    (open_s3(&front.endpoint).await, testbed)
}

fn weakened(reply: Reply) -> Reply {
    let etag = format!("W/{}", reply.header("etag").unwrap());
    reply.with("etag", etag)
}

fn without_total(reply: Reply) -> Reply {
    match reply
        .header("content-range")
        .map(|it| it.replace(&format!("/{SIZE}"), "/*"))
    {
        Some(range) => reply.with("content-range", range),
        None => reply,
    }
}

#[tokio::test]
async fn a_recoded_body_is_told_from_the_stored_one_even_when_its_length_fits() {
    fn unless_gzip(request: Request, server: &str, expanded: impl Fn(Request) -> Reply) -> Reply {
        match accepts_gzip(&request) {
            true => request.send_to(server).with("content-encoding", "gzip"),
            false => expanded(request),
        }
    }
    let changes: [Change; 7] = [
        |request, server| unless_gzip(request, server, |it| recoded(&it, server, SIZE).chunked()),
        |request, server| match request.header("accept-encoding") {
            Some("br, zstd") => request.send_to(server),
            _ => recoded(&request, server, SIZE).with("content-encoding", "gzip"),
        },
        // It takes ranges of the expanded object, and does not say how long that is.
        |request, server| {
            unless_gzip(request, server, |request| {
                let range = request.header("range").unwrap_or("bytes=0-9999999")[6..].to_owned();
                let (first, last) = range.split_once('-').unwrap();
                let length = last.parse::<usize>().unwrap() + 1 - first.parse::<usize>().unwrap();
                let reply = request.send_to(server).with_body(noise(9, length));
                reply.with("content-range", format!("bytes {range}/*"))
            })
        },
        |request, server| {
            unless_gzip(request, server, |request| {
                let reply = recoded(&request, server, SIZE);
                let etag = format!(
                    "{}-gunzip\"",
                    reply.header("etag").unwrap()[2..].trim_end_matches('"')
                );
                reply.with("etag", etag)
            })
        },
        // These send the stored bytes.
        |request, server| without_total(weakened(request.send_to(server))),
        |request, server| weakened(request.send_to(server)).with("content-encoding", "gzip"),
        |request, server| {
            let reply = request.send_to(server);
            let range = reply
                .header("content-range")
                .map(|it| it.replace("bytes ", "Bytes="));
            range
                .into_iter()
                .fold(reply, |reply, range| reply.with("content-range", range))
        },
    ];
    for (case, change) in changes.into_iter().enumerate() {
        for range in [0..SIZE, 5..15] {
            let (source, _server) = s3_with(change).await;
            let attrs = stat(&source, "file").await;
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

#[tokio::test]
async fn a_copy_with_no_version_and_an_older_time_is_refused() {
    let stale: Change = |request, server| {
        let reply = request
            .send_to(server)
            .without("etag")
            .without("x-goog-generation");
        reply.with("last-modified", "Mon, 01 Jan 2001 00:00:00 GMT")
    };
    is_refused(stale, "older copy").await;
}

#[tokio::test]
async fn a_second_of_wrong_bodies_fails_no_read() {
    let faults: [Change; 3] = [
        |request, server| request.send_to(server).with_body("cut").chunked(),
        |_, _| Reply::new(200, ""),
        |_, _| Reply::refusal(200, "SlowDown"),
    ];
    join_all(faults.map(|fault| async move {
        let since = OnceLock::new();
        let (source, _server) = s3_with(move |request, server| {
            match since.get_or_init(Instant::now).elapsed().as_secs() {
                0 => fault(request, server),
                _ => request.send_to(server),
            }
        })
        .await;
        assert!(read_whole(&source, "file").await == noise(1, SIZE));
    }))
    .await;
}

#[tokio::test]
async fn a_chunked_body_that_flows_for_longer_than_the_timeout_is_read() {
    let slow: Change = |request, server| {
        let reply = request.send_to(server).chunked();
        reply.paced(SIZE / 30, Duration::from_millis(100))
    };
    let (sources, _servers) = sources_with(slow).await;
    assert!(read_whole(&sources[0], "file").await == noise(1, SIZE));
    assert_eq!(sources[0].stats().retries, 0);
}

#[tokio::test]
async fn stalled_chunked_bodies_do_not_hold_up_a_healthy_one() {
    let stalled = Arc::new(AtomicUsize::new(0));
    let count = stalled.clone();
    let (source, _server) = s3_with(move |request, server| {
        let reply = request.send_to(server).chunked();
        if request.header("range").is_none() {
            return reply;
        }
        count.fetch_add(1, Relaxed);
        reply.paced(SIZE / 2, Duration::from_secs(30))
    })
    .await;
    let attrs = stat(&source, "file").await;
    let stalling = join_all((0..60).map(|_| read(&source, "file", &attrs, 1..attrs.size)));
    let healthy = async {
        while stalled.load(Relaxed) < 60 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        tokio::time::timeout(Duration::from_secs(6), read_whole(&source, "file")).await
    };
    tokio::select! {
        _ = stalling => panic!("the stalled reads ended"),
        bytes = healthy => assert!(bytes.unwrap() == noise(1, SIZE)),
    }
}

#[tokio::test]
async fn a_server_that_ignores_ranges_does_not_send_the_object_again_for_each() {
    for (is_chunked, most) in [(false, 1), (true, 2)] {
        let requests = Arc::new(AtomicUsize::new(0));
        let count = requests.clone();
        let (source, _server) = s3_with(move |request, server| {
            count.fetch_add(1, Relaxed);
            let reply = request.without("range").send_to(server);
            if is_chunked { reply.chunked() } else { reply }
        })
        .await;
        let (attrs, stored) = (stat(&source, "file").await, noise(1, SIZE));
        for start in (0..SIZE).step_by(70_000) {
            let bytes = read(&source, "file", &attrs, start as u64..start as u64 + 60_001).await;
            assert!(bytes.unwrap() == stored[start..start + 60_001]);
        }
        assert_eq!(requests.load(Relaxed), most);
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
