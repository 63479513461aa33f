//! The testbed does what other tests and the benchmarks take it to do.

use crate::harness::{names, testbed_with, wait_until};
use aicache::testbed::{Faults, Series, Testbed};
use std::io::{Read, Write};
use std::{fs, net::TcpStream};

/// The head and the body of the answer to one GET.
fn get(testbed: &Testbed, target: &str, headers: &str) -> (String, Vec<u8>) {
    let mut socket = TcpStream::connect(testbed.endpoint().trim_start_matches("http://")).unwrap();
    write!(
        socket,
        "GET /data/{target} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n"
    )
    .unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).unwrap();
    let body = memchr::memmem::find(&answer, b"\r\n\r\n").map_or(0, |at| at + 4);
    (
        String::from_utf8_lossy(&answer[..body]).into(),
        answer[body..].into(),
    )
}

#[test]
fn the_endpoint_honours_ranges_and_conditions_until_told_not_to() {
    let testbed = Testbed::start().unwrap();
    testbed.put("a b+c", "0123456789");
    let (head, body) = get(&testbed, "a%20b+c", "range: bytes=2-4\r\n");
    assert!(
        head.contains("206") && head.contains("bytes 2-4/10"),
        "{head}"
    );
    assert_eq!(body, b"234");
    let stale = "range: bytes=2-4\r\nif-match: \"other\"\r\n";
    assert!(
        get(&testbed, "a%20b+c", stale)
            .0
            .starts_with("HTTP/1.1 412")
    );
    testbed.set_faults(Faults {
        ignore_if_match: true,
        ignore_range: true,
        ..Faults::default()
    });
    assert_eq!(get(&testbed, "a%20b+c", stale).1, b"0123456789");
    assert_eq!(testbed.counters().bytes_of("a b+c"), 13);
    let (_, xml) = get(&testbed, "?list-type=2&encoding-type=url", "");
    assert!(
        String::from_utf8(xml)
            .unwrap()
            .contains("<Key>a+b%2Bc</Key>")
    );
}

#[test]
fn a_cut_body_brings_its_first_half_and_spares_other_prefixes() {
    let series = Series::new(10, 100_000);
    let testbed = testbed_with(&series);
    testbed.set_faults(Faults {
        cut_share: 1.0,
        prefix: "class0001".into(),
        ..Faults::default()
    });
    assert_eq!(
        get(&testbed, &series.key(1), "").1,
        series.content(1).to_vec()[..50_000]
    );
    assert!(
        series
            .content(2)
            .matches(&get(&testbed, &series.key(2), "").1)
    );
}

#[test]
fn the_slow_directory_serves_others_while_one_read_hangs() {
    let series = Series {
        directories: 2,
        ..Series::new(10_000, 300_000)
    };
    let testbed = testbed_with(&series);
    let root = tempfile::tempdir().unwrap();
    let _directory = testbed.mount_directory(root.path()).unwrap();
    assert_eq!(names(root.path()), ["class0000", "class0001"]);
    assert_eq!(names(&root.path().join("class0001")).len(), 5000);
    let is_exact = |index| {
        series
            .content(index)
            .matches(&fs::read(root.path().join(series.key(index))).unwrap())
    };
    testbed.set_faults(Faults {
        hang: true,
        prefix: series.key(0),
        ..Faults::default()
    });
    std::thread::scope(|scope| {
        let hung = scope.spawn(|| is_exact(0));
        wait_until("a call hangs", || testbed.counters().hung > 0);
        let other = is_exact(1);
        testbed.set_faults(Faults::default());
        assert!(other && hung.join().unwrap());
    });
}
