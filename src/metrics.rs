//! The mount's stats as Prometheus text, and the small HTTP server that `--metrics` turns on.
//!
//! Whoever can connect may read them, so they hold no file's name and no plan's.

use crate::{
    source::SharedStats,
    stats::{PlanStats, Stats},
};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{
    fmt::{Display, Write},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};
use tokio::{net::TcpListener, sync::Semaphore, time};

const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 16 << 10;
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Answers `GET /metrics` with what `stats` returns, for as long as the current runtime lasts.
pub fn serve(
    listener: std::net::TcpListener,
    mount_point: PathBuf,
    stats: impl Fn() -> Stats + Send + Sync + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let started = UNIX_EPOCH.elapsed().unwrap_or_default();
    let page = move || render(&stats(), &mount_point, started);
    let (page, room) = (Arc::new(page), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    tokio::spawn(async move {
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                // Out of descriptors, perhaps, which trying again at once would not mend.
                time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let page = page.clone();
            let service = service_fn(move |request| std::future::ready(answer(&request, &*page)));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(socket), service);
            tokio::spawn(async move {
                let _ = time::timeout(CONNECTION_LIFETIME, connection).await;
                drop(place);
            });
        }
    });
    Ok(())
}

fn answer<B>(
    request: &Request<B>,
    page: &impl Fn() -> String,
) -> http::Result<Response<Full<Bytes>>> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, page()),
        _ => (StatusCode::NOT_FOUND, "try GET /metrics\n".into()),
    };
    let response = Response::builder().status(status);
    response.header(CONTENT_TYPE, TEXT_FORMAT).body(text.into())
}

/// Text in the exposition format. A name that ends in `_total` is a counter, any other a gauge.
#[derive(Default)]
struct Page(String);

impl Page {
    fn declare(&mut self, name: &str, help: &str) {
        let is_counter = name.ends_with("_total");
        let kind = if is_counter { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP aicache_{name} {help}");
        let _ = writeln!(self.0, "# TYPE aicache_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &[(&str, &str)], value: impl Display) {
        let label = |(key, text): &(&str, &str)| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"");
            format!("{key}=\"{}\"", text.replace('\n', r"\n"))
        };
        let _ = match labels.iter().map(label).collect::<Vec<_>>().join(",") {
            labels if labels.is_empty() => writeln!(self.0, "aicache_{name} {value}"),
            labels => writeln!(self.0, "aicache_{name}{{{labels}}} {value}"),
        };
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.declare(name, help);
        self.sample(name, &[], value);
    }

    fn by(&mut self, label: &str, name: &str, help: &str, values: &[(&str, u64)]) {
        self.declare(name, help);
        for (text, value) in values {
            self.sample(name, &[(label, text)], value);
        }
    }
}

fn render(stats: &Stats, mount_point: &Path, started: Duration) -> String {
    let mut page = Page::default();
    page.declare("info", "What is mounted where. Always 1.");
    let labels = [
        ("version", env!("CARGO_PKG_VERSION")),
        ("source", &stats.source.name),
        ("mountpoint", &mount_point.to_string_lossy()),
    ];
    page.sample("info", &labels, 1);
    let help = "When the serving process started, in Unix time. Counters run from then.";
    page.one("start_time_seconds", help, started.as_secs_f64());
    reads(&mut page, stats);
    source(&mut page, stats);
    tiers(&mut page, stats);
    if let Some(stats) = &stats.source.shared {
        shared(&mut page, stats);
    }
    plans(&mut page, stats);
    page.0
}

#[rustfmt::skip]
fn reads(page: &mut Page, Stats { reads, prefetch, .. }: &Stats) {
    page.by("from", "reads_total", "Reads that the page cache passed on, by what served them.",
        &[("ram", reads.ram_hits), ("disk", reads.disk_hits), ("source", reads.misses)]);
    page.by("from", "read_bytes_total", "Bytes of those reads.",
        &[("ram", reads.ram_bytes), ("disk", reads.disk_bytes), ("source", reads.miss_bytes)]);
    page.one("read_wait_seconds_total", "Time that reads waited for the source.",
        reads.waited_seconds);
    page.one("reads_waiting", "Reads that are waiting for the source now.", reads.waiting);
    page.one("read_errors_total", "Reads that failed.", reads.errors);
    page.one("prefetched_bytes_total", "Bytes fetched before a reader asked.", prefetch.bytes);
    page.by("outcome", "prefetch_outcome_bytes_total", "What became of prefetched bytes.",
        &[("used", prefetch.used_bytes), ("late", prefetch.late_bytes),
          ("wasted", prefetch.wasted_bytes)]);
}

#[rustfmt::skip]
fn source(page: &mut Page, Stats { source, .. }: &Stats) {
    page.one("source_reachable", "Whether the source answers.", u8::from(source.reachable));
    page.one("source_fetched_bytes_total", "Bytes taken from the source.", source.fetched_bytes);
    page.by("kind", "source_requests_total", "Requests to the source.",
        &[("read", source.read_requests), ("list", source.list_requests),
          ("stat", source.stat_requests)]);
    page.one("source_retries_total", "Requests that were made again.", source.retries);
    page.one("source_throttled_total", "Answers that said to slow down.", source.throttled);
    page.one("source_hedged_total", "Slow requests that were duplicated.", source.hedged);
    page.one("source_skipped_names_total", "Keys that cannot be paths.", source.skipped_names);
}

#[rustfmt::skip]
fn tiers(page: &mut Page, Stats { ram, disk, catalog, .. }: &Stats) {
    page.by("tier", "tier_used_bytes", "Bytes that a tier holds.",
        &[("ram", ram.used_bytes), ("disk", disk.used_bytes)]);
    page.by("tier", "tier_limit_bytes", "Bytes that a tier may hold.",
        &[("ram", ram.limit_bytes), ("disk", disk.limit_bytes)]);
    let states = ["ok", "off", "not writing", "not reading"];
    page.by("state", "disk_state", "1 for the state that the disk tier is in.",
        &states.map(|state| (state, u64::from(disk.state == state))));
    page.one("disk_pinned_bytes", "Bytes that are pinned on disk.", disk.pinned_bytes);
    page.one("disk_written_bytes_total", "Bytes written to the cache disk.", disk.written_bytes);
    page.one("disk_damaged_blocks_total", "Blocks that failed their check.", disk.damaged_blocks);
    page.one("disk_errors_total", "Failed reads and writes of the cache disk.", disk.errors);
    page.one("catalog_names", "Files and directories that are known.", catalog.names);
    page.one("catalog_bytes", "Memory that the catalog takes.", catalog.bytes);
}

#[rustfmt::skip]
fn shared(page: &mut Page, shared: &SharedStats) {
    page.one("shared_usable", "Whether the shared cache is in use.", u8::from(shared.usable));
    page.by("outcome", "shared_requests_total", "Requests to the shared cache.",
        &[("hit", shared.hits), ("miss", shared.misses), ("damaged", shared.damaged),
          ("error", shared.errors)]);
    page.by("outcome", "shared_bytes_total", "Bytes from and for the shared cache.",
        &[("read", shared.hit_bytes), ("written", shared.written_bytes),
          ("dropped", shared.dropped_bytes)]);
}

#[rustfmt::skip]
fn plans(page: &mut Page, Stats { plans, passes, .. }: &Stats) {
    let sum = |field: &dyn Fn(&PlanStats) -> u64| plans.iter().map(field).sum::<u64>();
    let states = ["waiting", "followed", "not followed", "finished"];
    page.by("state", "plans", "Plans that the mount holds.",
        &states.map(|state| (state, sum(&|plan| u64::from(plan.state == state)))));
    page.one("plan_ahead_entries", "Entries past the plans' readers that are cached or coming.",
        sum(&|plan| plan.ahead));
    page.one("plan_missing_paths", "Planned paths that do not exist.", sum(&|plan| plan.missing));
    page.one("plan_epoch_fetched_bytes", "Bytes fetched for the plans' current epochs.",
        sum(&|plan| plan.fetched_bytes));
    page.one("plan_epoch_floor_bytes", "The least that those epochs can fetch in all.",
        sum(&|plan| plan.floor_bytes));
    page.one("passes", "Shuffled passes that were recognised without a plan.", passes.len());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_label_and_no_plan_is_named() {
        let mut stats = Stats::default();
        stats.source.name = "/a\"} 1\nup{b=\"\\".into();
        stats.plans.push(PlanStats {
            name: "secret".into(),
            examples: vec!["secret".into()],
            state: "followed".into(),
            ..PlanStats::default()
        });
        let page = render(&stats, Path::new("/mnt"), Duration::ZERO);
        assert!(page.contains(r#"source="/a\"} 1\nup{b=\"\\",mountpoint="/mnt"} 1"#));
        assert!(page.contains("\naicache_plans{state=\"followed\"} 1\n"));
        assert!(!page.contains("secret"));
    }

    #[test]
    fn the_dashboard_the_alerts_and_the_manual_name_real_metrics() {
        let mut stats = Stats::default();
        stats.source.shared = Some(SharedStats::default());
        let page = render(&stats, Path::new("/mnt"), Duration::ZERO);
        let names = |text: &str| -> std::collections::BTreeSet<String> {
            let words = text.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
            let metrics = words.filter(|word| word.starts_with("aicache_"));
            metrics.map(String::from).collect()
        };
        assert_eq!(names(include_str!("../docs/monitoring.md")), names(&page));
        for text in [
            include_str!("../packaging/monitoring/dashboard.json"),
            include_str!("../packaging/monitoring/alerts.yml"),
        ] {
            assert_eq!(names(text).difference(&names(&page)).next(), None);
        }
    }
}
