//! Buckets that have to be addressed, signed for or followed in a way of their own.

use super::front::{Front, Reply};
use super::*;
use crate::harness::{self, Mount, succeed};
use aicache::testbed::{DIRECTORY_BUCKET, Testbed};
use parking_lot::Mutex;
use std::{sync::Arc, time::SystemTime};

const ODD_KEY: &str = "split=train/a b+c%20é~*.bin";

fn testbed() -> Testbed {
    let testbed = Testbed::start().unwrap();
    testbed.put(ODD_KEY, "bytes");
    testbed.require_access_key(aicache::testbed::ACCESS_KEY);
    testbed
}

fn by_name(endpoint: &str, name: &str) -> String {
    endpoint.replace("127.0.0.1", name)
}

#[test]
fn a_directory_bucket_reads_any_key_and_is_asked_only_what_it_can_answer() {
    let testbed = testbed();
    // Without a HEAD, a file has to be found in a listing.
    let front = Front::before(&testbed.endpoint(), |request, server| {
        match &*request.method {
            "HEAD" => Reply::new(403, ""),
            _ => request.send_to(server),
        }
    });
    (0..4100).for_each(|n| testbed.put(&format!("split=train/{n:05}"), ""));
    for endpoint in [testbed.endpoint(), by_name(&front.endpoint, "localhost")] {
        let source = format!("s3://{DIRECTORY_BUCKET}");
        let mount = Mount::prepare(&source, &["--endpoint-url", &endpoint]).mounted();
        assert_eq!(mount.read(ODD_KEY), b"bytes");
        assert_eq!(harness::names(&mount.path("split=train")).len(), 4101);
    }
}

#[test]
fn the_bucket_goes_in_the_host_name_if_the_profile_or_the_server_says_so() {
    for (config, refusal) in [
        (
            "[default]\ns3 =\n  addressing_style = virtual\n",
            Reply::new(404, ""),
        ),
        ("", Reply::refusal(400, "PathStyleRequestNotAllowed")),
        ("", Reply::refusal(403, "SecondLevelDomainForbidden")),
    ] {
        let testbed = testbed();
        let front = Front::before(&testbed.endpoint(), move |request, server| {
            match request
                .header("host")
                .unwrap()
                .starts_with("data.localhost:")
            {
                true => request.send_to(server),
                false => refusal.clone(),
            }
        });
        let mut mount = front.prepare(&[]);
        mount.set_flag("--endpoint-url", &by_name(&front.endpoint, "localhost"));
        let config = mount.scratch_file("config", config);
        succeed(mount.command().env("AWS_CONFIG_FILE", config));
        assert_eq!(mount.read(ODD_KEY), b"bytes");
    }
}

#[test]
fn a_redirect_is_followed_and_credentials_never_go_to_another_host() {
    for status in [301, 302, 303, 307, 308] {
        let (testbed, seen) = (Testbed::start().unwrap(), Arc::new(Mutex::new(Vec::new())));
        testbed.put("file", noise(1, 3 << 20));
        let log = seen.clone();
        let other = Front::before(&testbed.endpoint(), move |request, server| {
            log.lock().push(format!("{request:?}"));
            request.send_to(server)
        });
        // The first hop stays on this host, where the request has to be signed again.
        let front = Front::before(&testbed.endpoint(), move |request, server| {
            let reply = request.send_to(server);
            let location = match request.target.strip_suffix("?hop=1") {
                _ if request.header("authorization").is_none() => return Reply::new(400, ""),
                _ if !request.is_read() || reply.status >= 400 => return reply,
                Some(path) => format!("{}{path}", other.endpoint),
                None => "file?hop=1".into(),
            };
            Reply::new(status, "")
                .with("location", location)
                .with("x-amz-bucket-region", REGION)
        });
        let mount = front.prepare(&[]);
        succeed(mount.command().env("AWS_SESSION_TOKEN", "hunter2"));
        assert!(mount.read("file") == noise(1, 3 << 20));
        let seen = seen.lock().concat();
        assert!(seen.contains("if-match"), "{seen}");
        assert!(
            !seen.contains("authorization") && !seen.contains("hunter2"),
            "{seen}"
        );
    }
}

#[tokio::test]
async fn a_circle_of_redirects_is_an_error() {
    let front = Front::start(|request| Reply::new(302, "").with("location", request.target));
    let error = open_s3(&front.endpoint).await.check().await.unwrap_err();
    assert!(error.to_string().contains("redirects more than"), "{error}");
}

#[test]
fn with_no_region_set_amazon_is_asked_in_the_instances_region() {
    let testbed = testbed();
    let metadata = Front::start(|request| match &*request.target {
        "/latest/api/token" => {
            Reply::new(200, "token").with("x-aws-ec2-metadata-token-ttl-seconds", 21600)
        }
        "/latest/meta-data/placement/region" => Reply::new(200, "eu-north-1"),
        _ => Reply::new(404, ""),
    });
    // The first name is on loopback too, and stands for one of Amazon's.
    for (host, region) in [
        ("s3.amazonaws.com.localhost", "eu-north-1"),
        ("localhost", "us-east-1"),
    ] {
        let front = Front::before(&testbed.endpoint(), move |request, server| {
            match request.header("authorization").unwrap().contains(region) {
                true => request.send_to(server),
                false => Reply::new(400, ""),
            }
        });
        let mount = Mount::prepare(
            "s3://data",
            &["--endpoint-url", &by_name(&front.endpoint, host)],
        );
        succeed(
            mount
                .command()
                .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.endpoint)
                .env_remove("AWS_EC2_METADATA_DISABLED")
                .env_remove("AWS_REGION"),
        );
        assert_eq!(mount.read(ODD_KEY), b"bytes");
    }
}

#[test]
fn a_host_whose_clock_is_wrong_signs_by_the_servers() {
    let testbed = testbed();
    let front = Front::before(&testbed.endpoint(), |request, server| {
        let now = SystemTime::now() + Duration::from_secs(3600);
        let signed = request.header("x-amz-date").unwrap();
        let signed = chrono::NaiveDateTime::parse_from_str(signed, "%Y%m%dT%H%M%SZ").unwrap();
        match now
            .duration_since(signed.and_utc().into())
            .unwrap_or_default()
            .as_secs()
        {
            ..900 => request.send_to(server),
            _ => Reply::refusal(403, "RequestTimeTooSkewed")
                .with("date", httpdate::fmt_http_date(now)),
        }
    });
    assert_eq!(front.prepare(&[]).mounted().read(ODD_KEY), b"bytes");
}

#[test]
fn the_customers_key_goes_only_with_objects_that_need_it() {
    // These are 32 bytes of zeros and their MD5 sum, in base64.
    const KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    const DIGEST: &str = "cLyPS3KoaSFGi/joRB3OUQ==";
    let testbed = testbed();
    testbed.put("sealed", "opened");
    let front = Front::before(&testbed.endpoint(), |request, server| {
        let field = |name| request.header(&format!("x-amz-server-side-encryption-customer-{name}"));
        let needed = match request.target.starts_with("/data/sealed") {
            true => [Some("AES256"), Some(KEY), Some(DIGEST)],
            false => [None; 3],
        };
        match ["algorithm", "key", "key-md5"].map(field) == needed {
            true => request.send_to(server),
            false => Reply::refusal(400, "InvalidRequest"),
        }
    });
    let mount = front.prepare(&[]);
    succeed(mount.command().env("AICACHE_SSE_CUSTOMER_KEY", KEY));
    assert_eq!(mount.read("sealed"), b"opened");
    assert_eq!(mount.read(ODD_KEY), b"bytes");
}

/// Caches and snapshots are stored under these, so a change would lose every user's.
#[tokio::test]
async fn a_sources_identity_and_an_objects_version_never_change() {
    let front = Front::start(|_| {
        let object =
            "<Key>file</Key><Size>1</Size><ETag>\"000102030405060708090a0b0c0d0e0f-2\"</ETag>";
        Reply::new(
            200,
            format!("<ListBucketResult><Contents>{object}</Contents></ListBucketResult>"),
        )
    });
    let source = open_s3(&format!("{}/", front.endpoint)).await;
    assert_eq!(
        source.backend().identity(),
        format!("s3://data at {}", front.endpoint)
    );
    let version = [&[0][..], &Vec::from_iter(0..16), b"-2"].concat();
    assert_eq!(stat(&source, "file").await.version.0, version);
}
