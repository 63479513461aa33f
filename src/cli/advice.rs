//! Why reads have waited for the source, and what would help.

use crate::stats::Stats;

/// The most pressing cause of the waits between `before` and `now`, and its cure.
pub fn cause(before: &Stats, now: &Stats) -> (&'static str, &'static str) {
    let change = |counter: fn(&Stats) -> u64| counter(now).saturating_sub(counter(before));
    let is_common = |count: u64| count > 0 && count >= change(|it| it.source.read_requests) / 100;
    let any_plan = |state: &str| now.plans.iter().any(|plan| plan.state == state);
    // Once every job has ended, the question is about the last.
    let is_any_running = now.loaders.iter().any(|loader| loader.running);
    let latest = now
        .loaders
        .last()
        .filter(|_| !is_any_running && before.pid == 0);
    let any_loader = |method: &str| {
        let loaders = now.loaders.iter().filter(|loader| loader.running);
        loaders
            .chain(latest)
            .any(|loader| loader.method.contains(method))
    };
    let was_recorded = latest.is_some_and(|loader| loader.method.contains("recorded"));
    if !now.source.reachable {
        let cure = "The mount's log says why. Cached files are still served.";
        ("the source does not answer", cure)
    } else if is_common(change(|it| it.source.throttled)) {
        let cure = "Raise its request limit, or add cache so that less is asked of it.";
        ("the source is throttling", cure)
    } else if is_common(change(|it| it.source.retries)) {
        let cure = "They are retried. Check the source and the network.";
        ("requests to the source are failing", cure)
    } else if now.disk.state.starts_with("not ") {
        let cure = "Free space on the cache disk, or replace it.";
        ("the disk tier has stepped aside", cure)
    } else if now.source.shared.as_ref().is_some_and(|it| !it.usable) {
        let cure = "Restore its store. Reads go to the source meanwhile.";
        ("the shared cache has stepped aside", cure)
    } else if change(|it| it.reads.planned_misses) * 2 > change(|it| it.reads.misses) {
        let cure = "Add cache, warm it before the job, or get a faster link.";
        ("the source cannot keep ahead of the plan", cure)
    } else if any_loader("recording") || was_recorded {
        let cure = "Later epochs get a plan. `aicache.attach` gives the first one a plan too.";
        ("a first epoch has to be recorded", cure)
    } else if any_loader("none") {
        let cure = "`aicache stats` says why. Use `aicache.attach` or `aicache.plan`.";
        ("a loader has no plan", cure)
    } else if any_plan("not followed") || any_plan("waiting") {
        let cure = "Plan the order that the job really reads.";
        ("reads do not follow the plan", cure)
    } else if change(|it| it.reads.planned) > 0 {
        let cure = "Name all that a sample reads with `aicache.attach`, or warm the rest.";
        ("the plan leaves some reads out", cure)
    } else {
        let cure = "Start the job with `aicache run`, or give its order to `aicache plan`.";
        ("no order is known", cure)
    }
}
