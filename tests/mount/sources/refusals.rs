//! A refusal that passes reaches no reader. One that lasts does so soon, and names its cause.

use super::front::{Front, Reply};
use super::*;
use crate::harness::{fail, succeed, testbed_with};
use aicache::source::Error;
use aicache::testbed::{Series, Testbed};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, sync::OnceLock, time::Instant};

#[test]
fn a_second_of_denials_in_mid_epoch_fails_no_read() {
    let series = Series::new(600, 1000);
    let testbed = testbed_with(&series);
    let (reads, denied_since) = (AtomicUsize::new(0), OnceLock::new());
    let front = Front::before(&testbed.endpoint(), move |request, server| {
        if request.is_read() && reads.fetch_add(1, Relaxed) == 100 {
            denied_since.get_or_init(Instant::now);
        }
        match denied_since
            .get()
            .is_some_and(|since| since.elapsed().as_secs() < 1)
        {
            true => Reply::refusal(403, "AccessDenied"),
            false => request.send_to(server),
        }
    });
    let mount = front.prepare(&[]).mounted();
    mount.read_samples(&series, &series.shuffled(0), 4);
    assert!(mount.stat("/source/retries") > 0);
    assert_eq!(mount.stat("/reads/errors"), 0);
}

#[test]
fn a_lasting_denial_becomes_eacces_within_seconds_and_spares_other_files() {
    let testbed = Testbed::start().unwrap();
    testbed.put("secret", "no");
    testbed.put("open", "yes");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match request.target.starts_with("/data/secret") {
            true => Reply::refusal(403, "AccessDenied"),
            false => request.send_to(server),
        }
    });
    let mount = front.prepare(&[]).mounted();
    // The second reader does not wait again.
    for most_seconds in [20, 3] {
        let start = Instant::now();
        let error = fs::read(mount.path("secret")).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EACCES));
        assert!(start.elapsed().as_secs() < most_seconds);
        assert_eq!(mount.read("open"), b"yes");
    }
}

/// Reads a file whose first `times` requests get `refusal`.
async fn read_after(refusal: Reply, times: usize) -> (Result<Vec<u8>>, Source) {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "bytes");
    let reads = AtomicUsize::new(0);
    let front = Front::before(&testbed.endpoint(), move |request, server| {
        match request.is_read() && reads.fetch_add(1, Relaxed) < times {
            true => refusal.clone(),
            false => request.send_to(server),
        }
    });
    let access = Access {
        timeout: Duration::from_secs(if times == usize::MAX { 1 } else { 20 }),
        ..anonymous(&front.endpoint)
    };
    let source = open(&format!("s3://{BUCKET}"), &access).await;
    let attrs = stat(&source, "file").await;
    (read(&source, "file", &attrs, 0..5).await, source)
}

#[tokio::test]
async fn throttling_and_passing_failures_are_retried_whatever_their_status() {
    let json = r#"{"__type":"com.amazon#ThrottlingException"}"#;
    for (refusal, throttled) in [
        (Reply::refusal(400, "ThrottlingException"), 2),
        (Reply::refusal(400, "KMS.ThrottlingException"), 2),
        (Reply::refusal(403, "RequestLimitExceeded"), 2),
        (Reply::refusal(400, "SlowDown"), 2),
        (Reply::new(400, json), 2),
        (Reply::new(500, "").with("x-ms-error-code", "ServerBusy"), 2),
        (Reply::new(509, ""), 2),
        (Reply::refusal(400, "Wait").with("retry-after", 1), 2),
        (Reply::new(421, ""), 0),
        (Reply::refusal(400, "RequestTimeout"), 0),
        (Reply::refusal(400, "InternalError"), 0),
        (Reply::refusal(409, "OperationAborted"), 0),
        (Reply::refusal(400, "ExpiredTokenException"), 0),
        (Reply::new(400, "<Error><Co").with("content-length", 99), 0),
    ] {
        let body = String::from_utf8(refusal.body.clone()).unwrap();
        let (bytes, source) = read_after(refusal, 2).await;
        assert_eq!(bytes.expect(&body), b"bytes");
        assert_eq!(source.throttled(), throttled, "{body}");
    }
}

#[tokio::test]
async fn a_lasting_refusal_names_its_cause_and_repeats_nothing_else() {
    let kms =
        "<Error><Code>AccessDenied</Code><Message>hunter2 may not kms:Decrypt</Message></Error>";
    let quota = "<Error><Code>AccessDenied</Code><Message>hunter2: cap exceeded</Message></Error>";
    let redirect = |to: &str| Reply::new(302, "").with("location", format!("{to}/?sig=hunter2"));
    let strict = Front::start(|_| Reply::new(401, ""));
    let broken = Front::start(|_| Reply::new(0, ""));
    for (refusal, is_denial, cause) in [
        (Reply::new(403, quota), true, "quota"),
        (
            Reply::refusal(403, "AllAccessDisabled"),
            true,
            "has disabled",
        ),
        (Reply::refusal(403, "RequestExpired"), false, "clock"),
        (
            redirect(&strict.endpoint),
            true,
            "which gets no credentials",
        ),
        (redirect(&broken.endpoint), false, "which cannot be reached"),
        (
            Reply::refusal(403, "AccessDenied"),
            true,
            "--no-sign-request",
        ),
        (Reply::new(403, kms), true, "KMS key"),
        (Reply::refusal(400, "ExpiredToken"), true, "have expired"),
        (Reply::refusal(403, "InvalidObjectState"), false, "archived"),
        (
            Reply::refusal(400, "AuthorizationHeaderMalformed"),
            false,
            "--region",
        ),
    ] {
        let error = read_after(refusal, usize::MAX).await.0.unwrap_err();
        assert_eq!(matches!(error, Error::Denied(_)), is_denial, "{error}");
        let error = error.to_string();
        assert!(
            error.contains(cause) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn a_requester_pays_bucket_is_named_as_a_cause_and_read_only_with_consent() {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "bytes");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match request.header("x-amz-request-payer") {
            Some("requester") => request.send_to(server),
            _ => Reply::refusal(403, "AccessDenied"),
        }
    });
    let mount = front.prepare(&[]);
    assert!(fail(&mut mount.command()).contains("--requester-pays"));
    assert_eq!(testbed.counters().requests(), 0);
    let config = mount.scratch_file("config", "requester-pays = true");
    succeed(mount.command().arg("--config").arg(config));
    assert_eq!(mount.read("file"), b"bytes");
}

#[test]
fn an_object_that_a_proxy_misses_for_a_moment_is_still_read() {
    let testbed = Testbed::start().unwrap();
    testbed.put("file", "bytes");
    let reads = AtomicUsize::new(0);
    let front = Front::before(&testbed.endpoint(), move |request, server| {
        match request.is_read() && reads.fetch_add(1, Relaxed) < 4 {
            true => Reply::refusal(404, "NoSuchKey"),
            false => request.send_to(server),
        }
    });
    let mount = front.prepare(&[]).mounted();
    assert_eq!(mount.read("file"), b"bytes");
    assert_eq!(mount.stat("/reads/errors"), 0);
}
