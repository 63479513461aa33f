//! `aicache bench`: reads any directory as a training job would.

use super::print;
use crate::bench::{self, Compute, Dataset, Epoch, Job, Report, Sizing, Workload};
use crate::config::units;
use crate::control::{Client, Request};
use crate::testbed::Series;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::IgnoredAny;
use std::os::unix::ffi::OsStrExt;
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

const MAX_READERS: u64 = 4096;
const FILES_PER_DIRECTORY: u64 = 1000;

/// Read any directory as a training job would, and report its speed
///
/// The named workloads imitate those of MLPerf Storage. Their figures are no official result.
#[derive(clap::Args)]
pub struct Args {
    /// Where the dataset is: an aicache mount, an NFS mount or any other directory
    dir: PathBuf,
    #[arg(long, value_enum, default_value = "epoch", ignore_case = true)]
    workload: Workload,
    /// Write this many of the workload's files into DIR, which must be empty, and read nothing
    #[arg(long, value_name = "FILES", value_parser = within::<u64>(10_000_000))]
    generate: Option<u64>,
    /// Generate samples of this size, to scale a workload down
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "generate")]
    sample_size: Option<u64>,
    /// With 0, only answer --link
    #[arg(long, value_name = "N", default_value_t = 2)]
    epochs: u16,
    /// Simulated accelerators, each with readers of its own
    #[arg(long, value_name = "N", default_value = "1", value_parser = within::<usize>(MAX_READERS))]
    accelerators: usize,
    /// Readers for each accelerator [default: the workload's]
    #[arg(long, value_name = "N", value_parser = within::<usize>(MAX_READERS))]
    readers: Option<usize>,
    /// Samples in a batch [default: the workload's]
    #[arg(long, value_name = "N", value_parser = within::<usize>(1 << 20))]
    batch: Option<usize>,
    /// An accelerator's time for one batch [default: the workload's]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    compute: Option<Duration>,
    /// What all the accelerators together can take in, in place of --compute
    #[arg(long, value_name = "RATE", value_parser = units::rate, conflicts_with = "compute")]
    demand: Option<u64>,
    /// Say how much cache keeps the accelerators busy behind a link of this speed
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    link: Option<u64>,
    /// Answer --link for a dataset of this size, of which DIR is a part
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "link")]
    dataset_size: Option<u64>,
    /// Do not give an aicache mount the order
    #[arg(long)]
    no_plan: bool,
    /// Take each file out of the page cache once it is read, as if the dataset exceeded RAM
    #[arg(long)]
    drop_page_cache: bool,
    /// Check every byte of generated data
    #[arg(long)]
    verify: bool,
    /// Decides the orders
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
}

fn within<T: TryFrom<u64>>(most: u64) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..=most)
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.generate {
        Some(files) => generate(&args, files)?,
        None => measure(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn generate(args: &Args, files: u64) -> Result<()> {
    let shape = args.workload.shape();
    let size = args
        .sample_size
        .unwrap_or(shape.sample_bytes)
        .saturating_mul(shape.samples_per_file);
    let series = Series {
        directories: files.div_ceil(FILES_PER_DIRECTORY),
        ..Series::new(files, size)
    };
    bench::generate(&args.dir, &series, &progress("writing", Some(files)))?;
    let total = ByteSize(series.total_bytes()).display().si();
    print(format_args!("wrote {files} files, {total} in all"))
}

fn measure(args: &Args) -> Result<()> {
    let job = job(args)?;
    let say = |line: &str| if args.json { Ok(()) } else { print(line) };
    let dataset = Dataset::scan(&args.dir, &progress("listing", None))?;
    let mount = Client::open(&args.dir)
        .ok()
        .filter(|client| client.info().is_ok());
    let mut report = Report {
        workload: args.workload,
        official_result: false,
        files: dataset.file_count(),
        accelerators: job.accelerators,
        readers_per_accelerator: job.shape.readers,
        batch: job.shape.batch,
        planned: mount.is_some() && !args.no_plan,
        passing_utilisation: job.shape.passing,
        epochs: Vec::new(),
        sizing: None,
    };
    let samples = report.files * job.shape.samples_per_file;
    if args.epochs > 0 {
        say(&report.summary())?;
        say(Epoch::HEADING)?;
    }
    let order = |epoch: u16| dataset.shuffled(u64::from(args.seed) << 16 | u64::from(epoch));
    let planner = mount.as_ref().filter(|_| report.planned).map(Planner::new);
    let fetched = || {
        mount
            .as_ref()
            .and_then(|it| it.stats().ok())
            .map(|it| it.source.fetched_bytes)
    };
    for number in 0..args.epochs {
        let (current, before) = (order(number), fetched());
        if let Some(planner) = &planner {
            planner.send(&[&current, &order(number + 1)])?;
        }
        let mut epoch = job.epoch(&dataset.root, &current, &progress("reading", Some(samples)))?;
        epoch.fetched_bytes = fetched()
            .zip(before)
            .and_then(|(after, before)| after.checked_sub(before));
        say(&epoch.row(usize::from(number) + 1))?;
        report.epochs.push(epoch);
    }
    if let Some(verdict) = report.verdict() {
        say(&verdict)?;
    }
    if let Some(link) = args.link {
        let bytes = report
            .epochs
            .first()
            .map_or_else(|| dataset.total_bytes(), |it| Ok(it.bytes))?;
        let demand = job
            .shape
            .demand(bytes as f64 / samples as f64)
            .unwrap_or_default();
        let size = args.dataset_size.unwrap_or(bytes);
        say(&report
            .sizing
            .insert(Sizing::new(size, demand * job.accelerators as f64, link))
            .to_string())?;
    }
    if args.json {
        print(serde_json::to_string_pretty(&report)?)
    } else {
        Ok(())
    }
}

fn job(args: &Args) -> Result<Job> {
    let mut shape = args.workload.shape();
    shape.readers = args.readers.unwrap_or(shape.readers);
    shape.batch = args.batch.unwrap_or(shape.batch);
    shape.compute = match (args.compute, args.demand) {
        (Some(Duration::ZERO), _) => Compute::None,
        (Some(time), _) => Compute::Batch(time),
        (_, Some(rate)) => Compute::BytesPerSecond(rate as f64 / args.accelerators as f64),
        _ => shape.compute,
    };
    let readers = shape.readers * args.accelerators;
    ensure!(
        readers as u64 <= MAX_READERS,
        "that makes {readers} readers, and the most is {MAX_READERS}"
    );
    ensure!(
        args.link.is_none() || !matches!(shape.compute, Compute::None),
        "--link needs the accelerators' speed: give --demand, --compute or an MLPerf --workload"
    );
    ensure!(
        args.epochs > 0 || args.link.is_some(),
        "--epochs 0 does nothing without --link"
    );
    Ok(Job {
        shape,
        accelerators: args.accelerators,
        drop_pages: args.drop_page_cache,
        verify: args.verify,
    })
}

/// Tells a mount this epoch's order and the next, as the Python client does. Takes them back when dropped.
struct Planner<'a> {
    client: &'a Client,
    name: String,
}

impl<'a> Planner<'a> {
    fn new(client: &'a Client) -> Self {
        Self {
            client,
            name: format!("bench-{}", std::process::id()),
        }
    }

    fn send(&self, epochs: &[&[&Path]]) -> Result<()> {
        let mut records = Vec::new();
        for order in epochs {
            for path in *order {
                records.extend(path.as_os_str().as_bytes());
                records.push(0);
            }
            records.push(0);
        }
        let request = Request::Plan {
            name: Some(self.name.clone()),
        };
        let reply = self.client.call::<IgnoredAny>(&request, &records, |_| {});
        reply
            .map(drop)
            .context("cannot give the mount the order; --no-plan does without")
    }
}

impl Drop for Planner<'_> {
    fn drop(&mut self) {
        // A plan that stays lapses by itself.
        let request = Request::Forget {
            name: std::mem::take(&mut self.name),
        };
        let _ = self.client.call::<IgnoredAny>(&request, &[], |_| {});
    }
}

/// Draws only on a terminal, and leaves nothing behind.
fn progress(action: &'static str, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left",
        None => "{msg} {human_pos}",
    };
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(action)
        .with_finish(ProgressFinish::AndClear)
}
