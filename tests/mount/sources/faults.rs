//! S3 servers that fail, or that bend the protocol.

use super::*;
use aicache::source::Error;
use aicache::testbed::{Faults, Series, Testbed};
use futures_util::{StreamExt, stream};
use std::time::SystemTime;

async fn read_all(source: &Source, series: &Series) {
    let reads = stream::iter(0..series.count).for_each_concurrent(16, |index| async move {
        assert!(
            series
                .content(index)
                .matches(&read_whole(source, &series.key(index)).await)
        );
    });
    reads.await
}

#[tokio::test]
async fn throttling_and_cut_bodies_cost_no_error_and_no_byte_twice() {
    let series = Series::new(300, 114_660);
    let testbed = crate::harness::testbed_with(&series);
    testbed.set_faults(Faults {
        throttle_share: 0.1,
        cut_share: 0.2,
        ..Faults::default()
    });
    let source = open_s3(&testbed.endpoint()).await;
    read_all(&source, &series).await;
    assert!(testbed.counters().broken > 0 && source.throttled() > 0);
    assert_eq!(source.stats().fetched_bytes, series.total_bytes());
}

#[tokio::test]
async fn connections_are_used_again() {
    let series = Series::new(500, 114_660);
    let testbed = crate::harness::testbed_with(&series);
    read_all(&open_s3(&testbed.endpoint()).await, &series).await;
    assert!(testbed.counters().connections < 100);
}

#[tokio::test]
async fn a_server_that_ignores_conditions_and_ranges_causes_no_wrong_byte() {
    for no_etags in [false, true] {
        let testbed = Testbed::start().unwrap();
        testbed.set_faults(Faults {
            ignore_if_match: true,
            ignore_range: true,
            no_etags,
            ..Faults::default()
        });
        let bytes = noise(1, 1 << 20);
        testbed.put("file", bytes.clone());
        let written = SystemTime::now();
        let source = open_s3(&testbed.endpoint()).await;
        let old = stat(&source, "file").await;
        assert_eq!(
            source
                .list(b"")
                .await
                .unwrap()
                .iter()
                .next()
                .unwrap()
                .attrs
                .unwrap(),
            old
        );
        assert!(
            read(&source, "file", &old, 700_001..900_000).await.unwrap() == bytes[700_001..900_000]
        );

        // Without ETags, a listing's whole seconds are all that tells versions of one size apart.
        crate::harness::wait_until("the clock has moved", || {
            !no_etags || written.elapsed().unwrap().as_secs() > 0
        });
        testbed.put("file", noise(2, 1 << 20));
        assert!(matches!(
            read(&source, "file", &old, 5..9).await,
            Err(Error::Changed)
        ));
    }
}

#[tokio::test]
async fn a_source_that_cannot_be_listed_says_why() {
    let testbed = Testbed::start().unwrap();
    let why = async |endpoint: &str| {
        open_s3(endpoint)
            .await
            .check()
            .await
            .unwrap_err()
            .to_string()
    };
    testbed.require_access_key("someone");
    assert!(why(&testbed.endpoint()).await.contains("access is denied"));

    // A port that is bound and not listening refuses connections, and cannot be taken by another test.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = format!("http://{}", closed.local_addr().unwrap());
    let error = why(&endpoint).await;
    assert!(
        error.contains(&endpoint) && error.contains("refused"),
        "{error}"
    );

    testbed.set_faults(Faults {
        hang: true,
        ..Faults::default()
    });
    assert!(why(&testbed.endpoint()).await.contains("no answer"));
}
