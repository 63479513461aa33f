//! A listing is complete or an error, however the server orders, pages and encodes it.

use super::front::{Front, Reply, Request};
use super::*;
use crate::harness::{self, testbed_with};
use aicache::source::Error;
use aicache::testbed::{Series, Testbed};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The text without one element.
fn cut(text: &str, element: &str) -> String {
    let (open, close) = (format!("<{element}>"), format!("</{element}>"));
    match text.split_once(&open).zip(text.split_once(&close)) {
        Some(((before, _), (_, after))) => [before, after].concat(),
        None => text.into(),
    }
}

fn without_parameter(mut request: Request, name: &str) -> Request {
    request.target = request.target.replace(&format!("{name}="), "ignored=");
    request
}

#[test]
fn a_store_that_compares_names_its_own_way_shows_every_one() {
    let testbed = Testbed::start().unwrap();
    let keys = Vec::from_iter((0..30_000).map(|n| format!("{:04}_{:05}.jpg", n / 200, n % 200)));
    keys.iter().for_each(|key| testbed.put(key, ""));
    // Among keys of one length, comparing as if each ended in `:` moves only where a seek lands.
    let front = Front::before(&testbed.endpoint(), |mut request, server| {
        if request.target.contains("start-after=") {
            request.target += "%3A";
        }
        request.send_to(server)
    });
    let mount = front.prepare(&["--no-sign-request"]).mounted();
    assert!(harness::names(&mount.root) == keys);
}

#[tokio::test]
async fn a_server_that_knows_only_part_of_the_listing_interface_shows_every_name() {
    let testbed = Testbed::start().unwrap();
    let name = |n| format!("a+b {n:05}{}", if n % 7 == 0 { "/" } else { "" });
    let expected = Vec::from_iter((0..4500).map(name));
    expected
        .iter()
        .for_each(|name| testbed.put(&name.replace('/', "/file"), ""));
    fn refusing(word: &str, request: Request, server: &str) -> Reply {
        match request.target.contains(word) {
            true => Reply::refusal(501, "NotImplemented"),
            false => request.send_to(server),
        }
    }
    let servers: [fn(Request, &str) -> Reply; 7] = [
        |request, server| without_parameter(request, "list-type").send_to(server),
        |request, server| {
            let reply = without_parameter(request, "list-type").send_to(server);
            reply.with_text(|text| cut(text, "NextMarker"))
        },
        |request, server| {
            request
                .send_to(server)
                .with_text(|text| cut(text, "IsTruncated"))
        },
        |request, server| without_parameter(request, "delimiter").send_to(server),
        |request, server| refusing("list-type", request, server),
        |request, server| refusing("encoding-type", request, server),
        |request, server| refusing("start-after", request, server),
    ];
    for (case, server) in servers.into_iter().enumerate() {
        let source = open_s3(&Front::before(&testbed.endpoint(), server).endpoint).await;
        source.check().await.unwrap();
        assert!(names(&source, "").await == expected, "case {case}");
    }
}

#[tokio::test]
async fn a_listing_that_cannot_be_finished_is_an_error_and_never_a_short_directory() {
    let testbed = testbed_with(&Series {
        directories: 0,
        ..Series::new(2500, 1)
    });
    let servers: [fn(Request, &str) -> Reply; 3] = [
        |request, server| without_parameter(request, "continuation-token").send_to(server),
        |request, server| {
            let reply = without_parameter(request, "marker").send_to(server);
            reply.with_text(|text| cut(text, "NextContinuationToken"))
        },
        // Its pages are empty, and its two tokens lead to each other.
        |request, _| {
            let token = if request.target.ends_with("token=a") {
                "b"
            } else {
                "a"
            };
            let token = format!("<NextContinuationToken>{token}</NextContinuationToken>");
            Reply::new(200, format!("<ListBucketResult>{token}</ListBucketResult>"))
        },
    ];
    for (case, server) in servers.into_iter().enumerate() {
        let source = open_s3(&Front::before(&testbed.endpoint(), server).endpoint).await;
        let listing = source.list(b"").await.map(|listing| listing.len());
        assert!(
            matches!(listing, Err(Error::Failed(_))),
            "case {case}: {listing:?}"
        );
        assert_eq!(source.check().await.is_err(), case == 2);
    }
}

#[tokio::test]
async fn a_file_is_found_wherever_the_server_sorts_it_among_longer_names() {
    let testbed = Testbed::start().unwrap();
    testbed.put("img", "bytes");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        let is_first_page = request.target.contains("prefix=img&max-keys");
        let longer = "<Contents><Key>img0</Key><Size>1</Size></Contents>";
        let token = "<NextContinuationToken>next</NextContinuationToken>";
        match is_first_page {
            true => Reply::new(
                200,
                format!("<ListBucketResult>{longer}{token}</ListBucketResult>"),
            ),
            false => request.send_to(server),
        }
    });
    assert_eq!(
        read_whole(&open_s3(&front.endpoint).await, "img").await,
        b"bytes"
    );
}

#[tokio::test]
async fn a_listing_in_an_unusual_shape_shows_every_name() {
    let testbed = Testbed::start().unwrap();
    // Exactly two full pages.
    let name = |n| format!("a%41{n:05}{}", if n % 7 == 0 { "/" } else { "" });
    let expected = Vec::from_iter((0..2000).map(name));
    expected
        .iter()
        .for_each(|name| testbed.put(&name.replace('/', "/file"), ""));
    const METADATA: &str =
        "<UserMetadata><Items><Key>color</Key><Size>red</Size></Items></UserMetadata></Contents>";
    type Edit = fn(&str) -> String;
    let edits: [(&str, Edit); 6] = [
        ("", |text| text.replace(">url<", ">URL<")),
        ("", |text| {
            text.replace("<IsTruncated>true", "<IsTruncated>false")
        }),
        ("", |text| {
            cut(text, "IsTruncated").replace("<Name>", "<MaxKeys>1000</MaxKeys><Name>")
        }),
        ("", |text| text.replace("</Contents>", METADATA)),
        ("", |text| {
            text.replace("</CommonPrefixes><CommonPrefixes>", "")
        }),
        ("list-type", |text| {
            text.replace("<NextMarker>a%25", "<NextMarker>a%")
        }),
    ];
    for (case, (unknown, edit)) in edits.into_iter().enumerate() {
        let front = Front::before(&testbed.endpoint(), move |request, server| {
            let request = match unknown {
                "" => request,
                _ => without_parameter(request, unknown),
            };
            request.send_to(server).with_text(edit)
        });
        assert!(
            names(&open_s3(&front.endpoint).await, "").await == expected,
            "case {case}"
        );
    }
}

#[tokio::test]
async fn a_gateways_bare_refusal_of_a_listing_is_an_outage_once_the_source_has_worked() {
    for status in [400, 404] {
        let (testbed, requests) = (Testbed::start().unwrap(), AtomicUsize::new(0));
        testbed.put("file", "");
        let front = Front::before(&testbed.endpoint(), move |request, server| {
            match requests.fetch_add(1, Relaxed) {
                1..=5 => Reply::new(status, "page not found"),
                _ => request.send_to(server),
            }
        });
        let source = open_s3(&front.endpoint).await;
        source.check().await.unwrap();
        assert_eq!(names(&source, "").await, ["file"]);
    }
}

#[test]
fn a_listing_that_fails_for_good_is_logged_once() {
    let testbed = Testbed::start().unwrap();
    testbed.put("dir/file", "");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match request.target.ends_with("prefix=dir%2F") {
            true => Reply::refusal(400, "InvalidArgument"),
            false => request.send_to(server),
        }
    });
    let mount = front.prepare(&[]).mounted();
    for _ in 0..3 {
        let entries = std::fs::read_dir(mount.path("dir"));
        assert!(entries.and_then(|mut it| it.next().transpose()).is_err());
    }
    mount.umount();
    let log = std::fs::read_to_string(mount.cache_dir.join("aicache.log")).unwrap();
    assert_eq!(log.matches("InvalidArgument").count(), 1, "{log}");
}
