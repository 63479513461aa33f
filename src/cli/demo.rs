//! `aicache demo`: the same epochs from slow storage, directly and through a mount.
//!
//! This process is the storage. The readers are `aicache bench`, in a child, because a process
//! that waits on its own FUSE mount cannot be killed.

use super::print;
use crate::bench::{Epoch, Report};
use crate::testbed::{Link, Series, Testbed};
use anyhow::{Context, Result, bail, ensure};
use nix::{sys::signal, unistd::Pid};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

const SAMPLE_BYTES: u64 = 114_660;
const LATENCY_MS: f64 = 5.0;
const LINK_MB: u64 = 100;
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(20);
const RAM_BYTES: u64 = 32 << 20;

/// Show what aicache does, on a small made-up dataset behind a slow link
#[derive(clap::Args)]
pub struct Args {
    /// Samples in the dataset
    #[arg(long, value_name = "N", default_value_t = 3000, value_parser = clap::value_parser!(u64).range(200..=1_000_000))]
    samples: u64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut children = Children::new()?;
    let home = tempfile::Builder::new()
        .prefix("aicache-demo-")
        .tempdir()
        .context("cannot create a temporary directory")?;
    let home = Home(home.keep());
    let [source, mount, cache] = ["source", "mount", "cache"].map(|name| home.0.join(name));
    std::fs::create_dir(&source)?;
    std::fs::create_dir(&mount)?;
    let series = Series::new(args.samples, SAMPLE_BYTES);
    let testbed = Testbed::start().context("cannot start the slow storage")?;
    testbed.generate(&series);
    testbed.set_link(Link::new(LATENCY_MS, LINK_MB * 1_000_000));
    let _storage = testbed
        .mount_directory(&source)
        .context("cannot mount with FUSE; is fuse3 installed, and is /dev/fuse there?")?;
    print(format_args!(
        "{} samples ({} MB) lie on simulated network storage: {LATENCY_MS} ms a request, {LINK_MB} MB/s.\n\
         Four readers take them in shuffled epochs, and aicache has room for half of them.\n\n\
         {:20} {:>9} {:>7} {:>9}",
        series.count,
        series.total_bytes() / 1_000_000,
        "",
        "samples/s",
        "MB/s",
        "fetched",
    ))?;

    let mut bench = Command::new(&children.program);
    bench.args(bench_arguments(&source, 1));
    let direct = children.epochs(bench, &series)?;
    print(row("directly", &direct[0]))?;

    let half = series.total_bytes() / 2;
    let ram = if half < 3 * RAM_BYTES {
        half
    } else {
        RAM_BYTES
    };
    let mut mounted = Command::new(&children.program);
    mounted
        .arg("mount")
        .args([&source, &mount])
        .arg("--cache-dir")
        .arg(&cache);
    mounted.args([
        format!("--ram-size={ram}B"),
        format!("--cache-size={}B", half - ram),
    ]);
    mounted
        .arg("--")
        .arg(&children.program)
        .args(bench_arguments(&mount, 3));
    let cached = children.epochs(mounted, &series)?;
    for (number, epoch) in (1..).zip(&cached) {
        print(row(&format!("aicache, epoch {number}"), epoch))?;
    }
    let gain = |epoch: &Epoch| epoch.samples_per_second / direct[0].samples_per_second;
    print(format_args!(
        "\nThrough aicache, the first epoch ran {:.1} times as fast, and the last {:.1} times.\n\
         Every byte was checked.",
        gain(&cached[0]),
        gain(&cached[2]),
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// The page cache is kept out of it, as it is when a dataset exceeds RAM.
fn bench_arguments(directory: &Path, epochs: usize) -> [OsString; 6] {
    let epochs = format!("--epochs={epochs}");
    [
        "bench".into(),
        directory.into(),
        epochs.into(),
        "--drop-page-cache".into(),
        "--verify".into(),
        "--json".into(),
    ]
}

fn row(label: &str, epoch: &Epoch) -> String {
    let fetched = epoch.fetched_share().unwrap_or(1.0) * 100.0;
    format!(
        "{label:20} {:9.0} {:7.0} {fetched:8.0}%",
        epoch.samples_per_second, epoch.megabytes_per_second
    )
}

/// The demo's directory. A mount that was interrupted as it began may still be leaving it.
struct Home(PathBuf);

impl Drop for Home {
    fn drop(&mut self) {
        let start = Instant::now();
        while std::fs::remove_dir_all(&self.0).is_err() && start.elapsed() < CLEAN_UP_TIMEOUT {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Runs children so that a signal ends them first, and this process lives to clean up.
struct Children {
    program: PathBuf,
    runtime: Runtime,
    signals: [Signal; 3],
}

impl Children {
    fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        let signals = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ];
        let program = std::env::current_exe().context("cannot find this program")?;
        Ok(Self {
            program,
            runtime,
            signals,
        })
    }

    /// Runs a command that ends in `aicache bench --json`, and checks that it read all of `series`.
    fn epochs(&mut self, mut command: Command, series: &Series) -> Result<Vec<Epoch>> {
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        let [interrupt, terminate, hangup] = &mut self.signals;
        let output = self.runtime.block_on(async {
            let mut output = tokio::task::spawn_blocking(|| child.wait_with_output());
            tokio::select! {
                output = &mut output => return Ok(output??),
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
            let _ = signal::kill(pid, signal::SIGTERM);
            let _ = output.await;
            bail!("interrupted")
        })?;
        ensure!(
            output.status.success(),
            "the demo's readers failed ({})",
            output.status
        );
        let report: Report = serde_json::from_slice(&output.stdout)?;
        ensure!(
            report
                .epochs
                .iter()
                .all(|it| it.bytes == series.total_bytes()),
            "an epoch lacked some bytes"
        );
        Ok(report.epochs)
    }
}
