//! `aicache bench` and `aicache demo`.

use crate::harness::{Mount, aicache, fail, names, succeed, testbed_with, wait_until};
use aicache::testbed::Series;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::process::{Command, Stdio};
use std::{fs, path::Path};

fn bench(directory: &Path, flags: &str) -> Command {
    let mut command = aicache();
    command
        .arg("bench")
        .arg(directory)
        .args(flags.split_whitespace());
    command
}

fn report(directory: &Path, flags: &str) -> Value {
    serde_json::from_str(&succeed(bench(directory, flags).arg("--json"))).unwrap()
}

#[test]
fn each_workload_reads_every_sample_of_its_generated_data_once_an_epoch() {
    for (workload, samples) in [
        ("epoch", 9),
        ("resnet50", 9 * 1251),
        ("unet3d", 9),
        ("cosmoflow", 9),
        ("retinanet", 9),
    ] {
        let home = tempfile::tempdir().unwrap();
        succeed(&mut bench(
            home.path(),
            &format!("--workload {workload} --generate 9 --sample-size 100B"),
        ));
        let report = report(
            home.path(),
            &format!("--workload {workload} --accelerators 2 --compute 1ms --verify"),
        );
        assert_eq!(report["official_result"], false);
        for epoch in [&report["epochs"][0], &report["epochs"][1]] {
            assert_eq!(
                [&epoch["samples"], &epoch["bytes"]],
                [samples, samples * 100],
                "{workload}"
            );
        }
    }
}

#[test]
fn bench_gives_a_mount_its_order_and_takes_it_back() {
    let series = Series::new(100, 10_000);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let report = report(&mount.root, "--verify --batch 2 --demand 100MB/s");
    assert_eq!(report["planned"], true);
    assert_eq!(report["epochs"][0]["fetched_bytes"], series.total_bytes());
    assert_eq!(report["epochs"][1]["fetched_bytes"], 0);
    let utilisation = report["epochs"][1]["utilisation"].as_f64().unwrap();
    assert!(utilisation > 0.0 && utilisation <= 1.0);
    assert_eq!(mount.stats()["plans"], serde_json::json!([]));
}

#[test]
fn sizing_needs_no_run() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("sample"), "x").unwrap();
    let flags = "--epochs 0 --demand 1.8GB/s --link 500MB/s --dataset-size 100GB";
    assert_eq!(
        report(home.path(), flags)["sizing"]["cache_bytes"],
        75_000_000_000_u64
    );
    assert!(succeed(&mut bench(home.path(), flags)).contains("75.0 GB of cache"));
}

#[test]
fn bad_input_to_bench_gets_one_line_and_loses_nothing() {
    let home = tempfile::tempdir().unwrap();
    let refuses = |flags: &str, cause: &str| {
        let error = fail(&mut bench(home.path(), flags));
        assert!(
            error.contains(cause) && error.lines().count() == 1,
            "{error}"
        );
    };
    refuses("", "holds no files");
    refuses("--generate 1000000 --sample-size 1TB", "free");
    succeed(&mut bench(home.path(), "--generate 100 --sample-size 1kB"));
    let sample = home.path().join("class0000/sample_00000007.bin");
    fs::write(&sample, "mine").unwrap();
    refuses("--generate 1", "not empty");
    refuses("--verify --compute 1ms", "sample_00000007.bin");
    refuses("--link 1GB/s", "--demand");
    refuses("--readers 0", "--readers");
    refuses("--readers 100 --accelerators 100", "10000 readers");
    assert_eq!(fs::read(sample).unwrap(), b"mine");
}

fn demo(temporary: &Path) -> Command {
    let mut command = aicache();
    command
        .args(["demo", "--samples", "200"])
        .env("TMPDIR", temporary);
    command
}

#[test]
fn the_demo_prints_both_speeds_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let output = succeed(&mut demo(temporary.path()));
    assert!(
        output.contains("directly") && output.contains("aicache, epoch 3"),
        "{output}"
    );
    assert_eq!(names(temporary.path()), [""; 0]);
}

#[test]
fn an_interrupted_demo_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = demo(temporary.path())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mounts = || {
        fs::read_to_string("/proc/self/mounts")
            .unwrap()
            .matches(temporary.path().to_str().unwrap())
            .count()
    };
    wait_until("aicache is mounted", || mounts() >= 2);
    kill(Pid::from_raw(demo.id() as i32), Signal::SIGINT).unwrap();
    demo.wait().unwrap();
    assert_eq!(mounts(), 0);
    assert_eq!(names(temporary.path()), [""; 0]);
}
