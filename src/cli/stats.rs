//! `aicache stats`

use super::advice;
use crate::{
    control::Client,
    stats::{LoaderStats, Stats},
    text::one_line,
};
use bytesize::ByteSize;
use std::{path::PathBuf, process::ExitCode};

/// Advice is given once more than one read in this many has waited.
const NOTICEABLE_MISSES: u64 = 100;
const MAX_ENDED_LOADERS: usize = 8;

/// Show where reads are served from, how full the cache is, and how each plan is doing
#[derive(clap::Args)]
pub struct Args {
    /// A mount point, or any directory beneath one
    mountpoint: PathBuf,
    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,
    /// Show every second whether readers wait for data, and why
    #[arg(long)]
    watch: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.watch {
        return super::watch::run(&args.mountpoint, args.json);
    }
    let stats = Client::open(&args.mountpoint)?.stats()?;
    match args.json {
        true => super::print(serde_json::to_string_pretty(&stats)?)?,
        false => super::print(lines(&stats).join("\n"))?,
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", part as f64 * 100.0 / whole.max(1) as f64)
}

/// The report for people, a labelled line for each matter.
pub(super) fn lines(stats: &Stats) -> Vec<String> {
    let Stats {
        source,
        reads,
        prefetch,
        ram,
        disk,
        ..
    } = stats;
    let mut lines = Vec::new();
    let mut add =
        |label: &str, text: String| lines.push(one_line(format_args!("{label:<9} {text}")));
    let unless_zero = |count: u64, what: &str| match count {
        0 => String::new(),
        count => format!(", {count} {what}"),
    };
    let fullness = |used, limit| {
        format!(
            "{} of {} ({})",
            ByteSize(used),
            ByteSize(limit),
            percent(used, limit)
        )
    };

    let outage = if source.reachable {
        ""
    } else {
        " is unreachable: serving what is cached"
    };
    add("source", format!("{}{outage}", source.name));
    add(
        "fetched",
        format!(
            "{} in {} requests, and {} for metadata{}{}",
            ByteSize(source.fetched_bytes),
            source.read_requests,
            source.list_requests + source.stat_requests,
            unless_zero(source.retries, "retried"),
            unless_zero(source.throttled, "throttled"),
        ),
    );
    let floor = ByteSize(stats.floor_bytes.min(source.fetched_bytes));
    add(
        "floor",
        format!("about {floor}: the least that a cache of this size could fetch"),
    );
    if let Some(shared) = &source.shared {
        add(
            "shared",
            format!(
                "{} hits of {}, {} misses, {} written{}{}",
                shared.hits,
                ByteSize(shared.hit_bytes),
                shared.misses,
                ByteSize(shared.written_bytes),
                unless_zero(shared.errors + shared.damaged, "failed"),
                if shared.usable { "" } else { ": set aside" }
            ),
        );
    }
    let all = reads.count();
    add(
        "reads",
        format!(
            "{all}: {} from RAM, {} from disk, {} from the source; {} were planned{}",
            percent(reads.ram_hits, all),
            percent(reads.disk_hits, all),
            percent(reads.misses, all),
            percent(reads.planned, all),
            unless_zero(reads.errors, "failed"),
        ),
    );
    add(
        "waited",
        format!(
            "{:.1} s in all{}",
            reads.waited_seconds,
            unless_zero(reads.waiting, "waiting now")
        ),
    );
    if reads.misses * NOTICEABLE_MISSES > all && reads.waited_seconds >= 1.0 {
        let (why, cure) = advice::cause(&Stats::default(), stats);
        add("", format!("mostly because {why}. {cure}"));
    }
    add(
        "prefetch",
        format!(
            "{}: {} used, {} late, {} wasted",
            ByteSize(prefetch.bytes),
            ByteSize(prefetch.used_bytes),
            ByteSize(prefetch.late_bytes),
            ByteSize(prefetch.wasted_bytes),
        ),
    );
    add("RAM", fullness(ram.used_bytes, ram.limit_bytes));
    add(
        "disk",
        match disk.state.as_str() {
            "off" => "off".into(),
            state => format!(
                "{}, {} pinned, {} written{}{}{}",
                fullness(disk.used_bytes, disk.limit_bytes),
                ByteSize(disk.pinned_bytes),
                ByteSize(disk.written_bytes),
                unless_zero(disk.damaged_blocks, "damaged blocks"),
                unless_zero(disk.errors, "errors"),
                if state == "ok" {
                    String::new()
                } else {
                    format!(": {state}")
                },
            ),
        },
    );
    add(
        "names",
        format!(
            "{} in {}{}",
            stats.catalog.names,
            ByteSize(stats.catalog.bytes),
            unless_zero(source.skipped_names, "skipped as they cannot be paths"),
        ),
    );
    for plan in &stats.plans {
        add(
            "plan",
            format!(
                "{}: {}, epoch {} of {}, at {} of {}, {} ahead",
                plan.name,
                plan.state,
                plan.epoch,
                plan.epochs,
                plan.position,
                plan.length,
                plan.ahead,
            ),
        );
        add(
            "",
            format!(
                "{:.0}% of reads match; fetched {} this epoch, against a floor of {}",
                plan.match_share * 100.0,
                ByteSize(plan.fetched_bytes),
                ByteSize(plan.floor_bytes),
            ),
        );
        if plan.missing > 0 {
            add(
                "",
                format!(
                    "{} paths are missing, such as {}",
                    plan.missing,
                    plan.examples.join(", ")
                ),
            );
        }
        if !plan.resolved {
            add("", "its paths are still being looked up".into());
        }
    }
    let ended = stats.loaders.iter().filter(|loader| !loader.running);
    let running = stats.loaders.iter().filter(|loader| loader.running);
    for loader in ended.rev().take(MAX_ENDED_LOADERS).chain(running) {
        add("loader", describe(loader));
    }
    for pass in &stats.passes {
        add(
            "pass",
            format!(
                "{}: {}, epoch {}, {} of {} files read, {} guessed",
                pass.path,
                pass.state,
                pass.epoch,
                pass.files_read,
                pass.files,
                ByteSize(pass.guessed_bytes),
            ),
        );
    }
    lines
}

fn describe(loader: &LoaderStats) -> String {
    let (name, traffic) = (&loader.name, &loader.traffic);
    let state = if loader.running { "" } else { " (ended)" };
    match (&*loader.method, &loader.reason) {
        (_, Some(reason)) if traffic.reads == 0 => format!("{name}{state}: no plan: {reason}"),
        ("recording", _) => format!("{name}{state}: no plan until its first epoch is recorded"),
        (method, _) => format!(
            "{name}{state}: planned ({method}); {} of {} reads waited, {} fetched",
            percent(traffic.waited_reads, traffic.reads),
            traffic.reads,
            ByteSize(traffic.fetched_bytes),
        ),
    }
}
