//! `aicache plan`, and order files as people save them.

use crate::harness::{Mount, aicache, fail, succeed, testbed_with, wait_until};
use aicache::testbed::{Faults, Series, Testbed};
use std::fs::{self, File};

const SAMPLE: u64 = 114_660;

#[test]
fn a_plan_is_fetched_before_any_read_and_no_read_then_waits() {
    let series = Series::new(200, SAMPLE);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let order = &series.shuffled(0)[..100];
    mount.plan(&series, order);
    wait_until("the plan is fetched", || {
        mount.stat("/prefetch/bytes") == 100 * SAMPLE
    });
    assert!(
        order
            .iter()
            .all(|&index| testbed.counters().bytes_of(&series.key(index)) == SAMPLE)
    );
    mount.read_samples(&series, order, 4);
    assert_eq!(mount.stat("/reads/misses"), 0);
    assert_eq!(mount.stat("/prefetch/used_bytes"), 100 * SAMPLE);
}

#[test]
fn a_plan_far_larger_than_the_cache_evicts_nothing_that_is_wanted_sooner() {
    let series = Series::new(1000, SAMPLE);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &["--ram-size", "16MiB", "--cache-size", "0"]);
    let order = series.shuffled(0);
    mount.plan(&series, &order);
    wait_until("prefetch has started", || {
        mount.stat("/prefetch/bytes") > 10 * SAMPLE
    });
    mount.read_samples(&series, &order, 1);
    assert_eq!(testbed.counters().body_bytes, series.total_bytes());
}

#[test]
fn planned_epochs_with_half_cached_fetch_little_more_than_the_floor() {
    let series = Series::new(1170, SAMPLE);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &["--ram-size", "32MiB", "--cache-size", "32MiB"]);
    let orders: Vec<_> = (0..4).map(|epoch| series.shuffled(epoch)).collect();
    let mut plan = mount.subcommand("plan");
    for (epoch, order) in orders.iter().enumerate() {
        let lines: String = order
            .iter()
            .map(|&index| series.key(index) + "\n")
            .collect();
        plan.arg("--order")
            .arg(mount.scratch_file(epoch.to_string(), lines));
    }
    succeed(&mut plan);
    orders
        .iter()
        .for_each(|order| mount.read_samples(&series, order, 1));
    let copies = testbed.counters().body_bytes as f64 / series.total_bytes() as f64;
    assert!(
        copies <= 1.0 + 3.0 * 0.6,
        "{copies} copies, where LRU fetches 3.55"
    );
}

#[test]
fn a_readers_miss_does_not_queue_behind_a_plan() {
    let series = Series {
        prefix: "planned/".into(),
        ..Series::new(5000, SAMPLE)
    };
    let testbed = testbed_with(&series);
    testbed.put("other", "mine");
    testbed.set_faults(Faults {
        prefix: "planned/".into(),
        reads_only: true,
        hang: true,
        ..Faults::default()
    });
    let mount = Mount::s3(&testbed, &[]);
    mount.plan(&series, &series.shuffled(0));
    wait_until("the plan's fetches hang", || testbed.counters().hung >= 8);
    assert_eq!(mount.read("other"), b"mine");
}

#[test]
fn an_order_means_the_same_however_it_is_spelled_or_saved() {
    let testbed = Testbed::start().unwrap();
    let styles = [
        "plain", "dot", "absolute", "url", "windows", "blanks", "unended", "mac", "stdin",
    ];
    for style in styles {
        for name in ["a b", "\u{e9}"] {
            testbed.put(&format!("{style}/{name}"), "1234");
        }
    }
    let mount = Mount::s3(&testbed, &[]);
    for style in styles {
        let lines = |lead: &str, end: &str| format!("{lead}a b{end}{lead}\u{e9}{end}");
        let text: Vec<u8> = match style {
            "dot" => lines("./", "\n").into(),
            "absolute" => lines(&format!("{}/absolute/", mount.root.display()), "\n").into(),
            "url" => lines("s3://data/url/", "\n").into(),
            "windows" => format!("\u{feff}{}", lines("", "\r\n")).into(),
            "blanks" => format!("\n{}", lines("", "\n\n \n")).into(),
            "unended" => lines("", "\n").trim_end().into(),
            "mac" => lines("", "\r").into(),
            _ => lines("", "\n").into(),
        };
        let file = mount.scratch_file(style, text);
        let mut plan = aicache();
        plan.arg("plan")
            .arg(mount.path(style))
            .args(["--name", "job", "--order"]);
        match style {
            "stdin" => plan.arg("-").stdin(File::open(file).unwrap()),
            _ => plan.arg(file),
        };
        succeed(&mut plan);
        wait_until(&format!("the {style} order is fetched"), || {
            let counters = testbed.counters();
            ["a b", "\u{e9}"]
                .iter()
                .all(|name| counters.bytes_of(&format!("{style}/{name}")) == 4)
        });
        let plan = &mount.stats()["plans"][0];
        assert_eq!([&plan["length"], &plan["missing"]], [2, 0], "{style}");
    }
}

#[test]
fn an_order_may_hold_a_directory_sources_own_paths() {
    let source = tempfile::tempdir().unwrap();
    let file = source.path().canonicalize().unwrap().join("file");
    fs::write(&file, "1234").unwrap();
    let mount = Mount::directory(source.path(), &[]);
    let order = mount.scratch_file("order", file.to_str().unwrap());
    succeed(mount.subcommand("plan").arg("--order").arg(order));
    wait_until("it is fetched", || mount.stat("/prefetch/bytes") == 4);
}

#[test]
fn missing_paths_are_counted_and_named_and_no_match_is_an_error() {
    let series = Series::new(10, 100);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let plan = |text: String| {
        let mut command = mount.subcommand("plan");
        command
            .arg("--order")
            .arg(mount.scratch_file("order", text));
        command
    };
    let output = plan(format!("{}\nlost.jpg\ngone/too.jpg\n", series.key(0)))
        .output()
        .unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.success() && said.contains('2') && said.contains("lost.jpg"),
        "{said}"
    );
    assert_eq!(mount.stat("/plans/0/missing"), 2);
    for text in [
        "lost.jpg\n",
        "/elsewhere/lost.jpg\n",
        "../lost.jpg\n",
        "",
        "\n\n",
    ] {
        let error = fail(&mut plan(text.into()));
        assert_eq!(error.lines().count(), 1, "{error}");
        assert!(
            error.contains("lost.jpg") || text.trim().is_empty(),
            "{error}"
        );
    }
}
