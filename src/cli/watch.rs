//! `aicache stats --watch`: a live view of whether readers wait for data, and why.
//!
//! It changes no terminal setting, so any signal may end it, and between two looks it holds
//! nothing open on the mount.

use super::{advice, print, stats::percent};
use crate::{
    control::Client,
    stats::{PlanStats, Stats},
    text::one_line,
};
use bytesize::ByteSize;
use std::{
    collections::VecDeque,
    io::{IsTerminal, stdout},
    path::Path,
    process::ExitCode,
    time::{Duration, Instant},
};

const REFRESH: Duration = Duration::from_secs(1);
/// Rates are taken over this many refreshes.
const WINDOW: usize = 5;
/// With fewer reads than this waiting on average, a loader's own queue hides the waits.
const NOTICEABLE_WAITERS: f64 = 0.1;
const MAX_PLAN_ROWS: usize = 7;
const NAME_COLUMNS: usize = 26;
const BAR_COLUMNS: usize = 20;

const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

pub fn run(mount_point: &Path, json: bool) -> anyhow::Result<ExitCode> {
    let mut seen: VecDeque<(Instant, Stats)> = VecDeque::new();
    loop {
        let now = Client::open(mount_point)?.stats()?;
        // A new serving process counts from zero.
        seen.retain(|(_, earlier)| earlier.pid == now.pid);
        if json {
            print(serde_json::to_string(&now)?)?;
        } else if let Some((then, before)) = seen.front() {
            let seconds = then.elapsed().as_secs_f64();
            let change = Change {
                before,
                now: &now,
                seconds,
            };
            show(&change.view(mount_point))?;
        }
        if seen.len() == WINDOW {
            seen.pop_front();
        }
        seen.push_back((Instant::now(), now));
        std::thread::sleep(REFRESH);
    }
}

fn show(lines: &[String]) -> anyhow::Result<()> {
    if stdout().is_terminal() {
        let text = lines.join(&format!("{CLEAR_LINE}\n"));
        print(format_args!("{HOME}{text}{CLEAR_BELOW}"))
    } else {
        print(lines.join("\n") + "\n")
    }
}

struct Change<'a> {
    before: &'a Stats,
    now: &'a Stats,
    seconds: f64,
}

impl Change<'_> {
    fn rate(&self, counter: impl Fn(&Stats) -> u64) -> f64 {
        counter(self.now).saturating_sub(counter(self.before)) as f64 / self.seconds
    }

    fn speed(&self, counter: impl Fn(&Stats) -> u64) -> String {
        format!("{}/s", ByteSize(self.rate(counter) as u64).display().si())
    }

    /// A wait is counted when it ends, so reads that are stuck show only in how many wait now.
    fn waiters(&self) -> f64 {
        let (before, now) = (&self.before.reads, &self.now.reads);
        let ended = (now.waited_seconds - before.waited_seconds) / self.seconds;
        if before.misses == now.misses {
            ended.max(before.waiting.min(now.waiting) as f64)
        } else {
            ended
        }
    }

    fn verdict(&self) -> [String; 2] {
        let waiters = self.waiters();
        if waiters >= NOTICEABLE_WAITERS {
            let (why, cure) = advice::cause(self.before, self.now);
            return [
                format!("WAITING: {waiters:.1} reads on average, because {why}."),
                cure.into(),
            ];
        }
        if self.rate(|it| it.reads.count()) == 0.0 {
            let cause = "Nothing is reading, or the kernel's page cache answers every read.";
            return ["IDLE: no read reaches aicache.".into(), cause.into()];
        }
        let advice = "If the GPUs still wait, look at decoding and the number of workers.";
        ["KEEPING UP: reads do not wait for the source.", advice].map(String::from)
    }

    fn view(&self, mount_point: &Path) -> Vec<String> {
        let Stats {
            source, ram, disk, ..
        } = self.now;
        let title = format_args!("{} on {}", source.name, mount_point.display());
        let mut lines = vec![one_line(title), String::new()];
        lines.extend(self.verdict());
        lines.extend([
            String::new(),
            format!(
                "read      {:>11} from RAM  {:>11} from disk {:>11} waited for",
                self.speed(|it| it.reads.ram_bytes),
                self.speed(|it| it.reads.disk_bytes),
                self.speed(|it| it.reads.miss_bytes),
            ),
            format!(
                "prefetch  {:>11} in time   {:>11} late      {:>11} wasted",
                self.speed(|it| it.prefetch.used_bytes),
                self.speed(|it| it.prefetch.late_bytes),
                self.speed(|it| it.prefetch.wasted_bytes),
            ),
            format!(
                "source    {:>11} fetched   {:>9.0}/s requests  {:>9.0}/s retries{}",
                self.speed(|it| it.source.fetched_bytes),
                self.rate(|Stats { source, .. }| {
                    source.read_requests + source.list_requests + source.stat_requests
                }),
                self.rate(|it| it.source.retries),
                if source.reachable { "" } else { ", DOWN" },
            ),
            format!("RAM       {}", fullness(ram.used_bytes, ram.limit_bytes)),
            match disk.state.as_str() {
                "ok" => format!("disk      {}", fullness(disk.used_bytes, disk.limit_bytes)),
                state => format!("disk      {state}"),
            },
        ]);
        if let Some(shared) = &source.shared {
            let read = self.speed(|it| it.source.shared.as_ref().map_or(0, |it| it.hit_bytes));
            let state = if shared.usable { "" } else { ", set aside" };
            lines.push(format!("shared    {read:>11} fetched{state}"));
        }
        if self.now.reads.errors > 0 {
            let errors = self.now.reads.errors;
            lines.push(format!("errors    {errors} reads have failed; see the log"));
        }
        lines.extend(self.orders());
        lines
    }

    fn orders(&self) -> Vec<String> {
        let plans = self.now.plans.iter().map(plan_row);
        let passes = self.now.passes.iter().map(|pass| {
            let name = format!("(guessed) /{}", pass.path.trim_start_matches('/'));
            let done = percent(pass.files_read, pass.files);
            row([&name, &pass.epoch.to_string(), &done, "", "", &pass.state])
        });
        let mut rows: Vec<_> = plans.chain(passes).collect();
        if rows.len() > MAX_PLAN_ROWS {
            let more = rows.drain(MAX_PLAN_ROWS..).count();
            rows.push(format!("and {more} more, which `aicache stats` lists"));
        }
        if !rows.is_empty() {
            let heading = row(["plan", "epoch", "done", "ahead", "match", "state"]);
            rows.splice(..0, [String::new(), heading]);
        }
        rows
    }
}

fn plan_row(plan: &PlanStats) -> String {
    let state = match plan.missing {
        0 => plan.state.clone(),
        missing => format!("{}, {missing} missing", plan.state),
    };
    row([
        &plan.name,
        &format!("{}/{}", plan.epoch, plan.epochs),
        &percent(plan.position, plan.length),
        &plan.ahead.to_string(),
        &format!("{:.0}%", 100.0 * plan.match_share),
        &state,
    ])
}

fn row([name, epoch, done, ahead, matched, state]: [&str; 6]) -> String {
    let name = one_line(name);
    format!(
        "{name:NAME_COLUMNS$.NAME_COLUMNS$} {epoch:>6} {done:>5} {ahead:>8} {matched:>6}  {state}"
    )
}

fn fullness(used: u64, limit: u64) -> String {
    let filled = (BAR_COLUMNS as f64 * used as f64 / limit.max(1) as f64).round() as usize;
    let bar = "#".repeat(filled.min(BAR_COLUMNS));
    format!(
        "[{bar:.<BAR_COLUMNS$}] {} of {}",
        ByteSize(used),
        ByteSize(limit)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view_after(happen: impl FnOnce(&mut Stats)) -> String {
        let mut before = Stats::default();
        (before.source.reachable, before.reads.waiting) = (true, 3);
        let mut now = before.clone();
        now.reads.waiting = 0;
        happen(&mut now);
        let change = Change {
            before: &before,
            now: &now,
            seconds: 2.0,
        };
        change.view(Path::new("/mnt")).join("\n")
    }

    fn loader(method: &str) -> crate::stats::LoaderStats {
        let (method, running) = (method.into(), true);
        crate::stats::LoaderStats {
            method,
            running,
            ..Default::default()
        }
    }

    fn plan(state: &str) -> PlanStats {
        PlanStats {
            name: "a\n\x1b[2J".into(),
            state: state.into(),
            ..PlanStats::default()
        }
    }

    #[test]
    fn a_wait_is_put_down_to_its_most_pressing_cause() {
        type Trouble = fn(&mut Stats);
        let troubles: [(&str, Trouble); 11] = [
            ("no order is known", |_| ()),
            ("leaves some reads out", |it| it.reads.planned = 900),
            ("do not follow", |it| it.plans.push(plan("not followed"))),
            ("has no plan", |it| it.loaders.push(loader("none"))),
            ("to be recorded", |it| it.loaders.push(loader("recording"))),
            ("keep ahead", |it| it.reads.planned_misses = 90),
            ("shared cache has", |it| {
                it.source.shared = Some(Default::default())
            }),
            ("disk tier has", |it| it.disk.state = "not writing".into()),
            ("are failing", |it| it.source.retries = 9),
            ("throttling", |it| it.source.throttled = 9),
            ("does not answer", |it| it.source.reachable = false),
        ];
        for (last, (cause, _)) in troubles.iter().enumerate() {
            let view = view_after(|now| {
                (now.reads.misses, now.reads.waited_seconds) = (100, 7.0);
                troubles[..=last].iter().for_each(|(_, make)| make(now));
            });
            assert!(view.contains("WAITING: 3.5 reads"), "{view}");
            assert!(view.contains(cause), "{view}");
        }
    }

    #[test]
    fn stuck_reads_are_not_taken_for_an_idle_mount() {
        assert!(view_after(|now| now.reads.waiting = 3).contains("WAITING: 3.0"));
        assert!(view_after(|_| ()).contains("IDLE"));
        assert!(view_after(|now| now.reads.ram_hits = 1).contains("KEEPING UP"));
    }

    #[test]
    fn many_plans_with_odd_names_fit_a_small_terminal() {
        let view = view_after(|now| now.plans = vec![plan("followed"); 100]);
        assert!(view.contains("and 93 more") && !view.contains('\x1b'));
        assert!(view.lines().count() < 24 && view.lines().all(|line| line.len() <= 80));
    }
}
