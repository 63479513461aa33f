//! `aicache warm`

use super::{
    place::{Place, report_missing},
    print,
};
use crate::{
    control::Request,
    prefetch::{WarmOptions, WarmProgress},
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

const LINE_INTERVAL: Duration = Duration::from_secs(2);

/// Bring files to the cache disk before a job needs them
///
/// It succeeds once all of them can be read with the source gone. Run again, it goes on where it stopped.
#[derive(clap::Args)]
pub struct Args {
    /// Files or directories of a mount. With --order, the one directory that its paths start from
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Warm the files in this list, in its order; - for standard input
    #[arg(long, value_name = "FILE")]
    order: Vec<PathBuf>,
    /// Warm as much of the order's beginning as fits, instead of failing if all of it does not
    #[arg(long, requires = "order")]
    what_fits: bool,
    /// Keep the files through other reads and through remounts, until they are evicted
    #[arg(long, conflicts_with = "check")]
    pin: bool,
    /// Fetch nothing: report what is cached, and fail if anything is not
    #[arg(long)]
    check: bool,
    /// Take only part I of N, counted from 0, so that N nodes share the work
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(u32, u32)>,
}

fn shard(text: &str) -> Result<(u32, u32), &'static str> {
    let numbers = text
        .split_once('/')
        .and_then(|(i, n)| i.trim().parse().ok().zip(n.trim().parse().ok()));
    numbers
        .filter(|(index, count)| index < count)
        .ok_or("expected I/N with I from 0 to N-1, such as 0/4")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args {
        pin,
        check,
        what_fits,
        shard,
        ..
    } = args;
    let request = Request::Warm(WarmOptions {
        pin,
        check,
        what_fits,
        shard,
    });
    let sets = if args.order.is_empty() {
        Place::group(&args.paths)?
    } else {
        ensure!(
            args.paths.len() == 1,
            "with --order, give the one directory that its paths start from"
        );
        let place = Place::of(&args.paths[0])?;
        let order = place.read_orders(&args.order)?;
        vec![(place.client, order)]
    };
    let mut is_whole = true;
    for (client, paths) in sets {
        let mut display = Display::new()?;
        let warmed = client.call(&request, &paths, |progress| {
            serde_json::from_slice(progress)
                .iter()
                .for_each(|progress| display.show(progress));
        });
        display.bar.finish_and_clear();
        let warmed: WarmProgress =
            warmed.context(if check { "cannot check" } else { "cannot warm" })?;
        report_missing(&warmed.paths);
        is_whole &= warmed.cached_files == warmed.files && warmed.paths.missing == 0;
        let state = if pin { "pinned" } else { "cached" };
        let left_out = match warmed.left_out {
            0 => String::new(),
            files => format!("; the last {files} files do not fit"),
        };
        print(format_args!("{} {state}{left_out}", counts(&warmed)))?;
    }
    Ok(if is_whole {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn counts(progress: &WarmProgress) -> String {
    let (cached, all) = (ByteSize(progress.cached_bytes), ByteSize(progress.bytes));
    format!(
        "{} of {} files, {cached} of {all}",
        progress.cached_files, progress.files
    )
}

/// A bar on a terminal, and elsewhere a line now and then.
struct Display {
    bar: ProgressBar,
    last_line: Instant,
}

impl Display {
    fn new() -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
        let bar = ProgressBar::new(1).with_style(style);
        Ok(Self {
            bar,
            last_line: Instant::now(),
        })
    }

    fn show(&mut self, progress: &WarmProgress) {
        let text = if progress.listed {
            self.bar.set_length(progress.bytes);
            self.bar.set_position(progress.cached_bytes);
            let (rate, left) = (
                ByteSize(self.bar.per_sec() as u64),
                HumanDuration(self.bar.eta()),
            );
            format!("{}, {rate}/s, {left} left", counts(progress))
        } else {
            format!("listing: {} files", progress.files)
        };
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            super::complain(&text);
        }
        self.bar.set_message(text);
    }
}
