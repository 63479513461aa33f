//! What a benchmark found, as JSON and as the rows of a table.

use super::{Sizing, Workload};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub workload: Workload,
    /// Always false: the workloads imitate MLPerf Storage's, and this is not its benchmark.
    pub official_result: bool,
    pub files: u64,
    pub accelerators: usize,
    pub readers_per_accelerator: usize,
    pub batch: usize,
    /// Whether an aicache mount was given the order.
    pub planned: bool,
    pub passing_utilisation: Option<f64>,
    pub epochs: Vec<Epoch>,
    pub sizing: Option<Sizing>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Epoch {
    pub seconds: f64,
    pub samples: u64,
    pub bytes: u64,
    pub samples_per_second: f64,
    pub megabytes_per_second: f64,
    /// Compute time over total time, without the first step. None with no compute, or one step.
    pub utilisation: Option<f64>,
    /// To open and read one sample.
    pub latency_ms: Percentiles,
    /// What an aicache mount took from its source meanwhile.
    pub fetched_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Epoch {
    pub const HEADING: &str = "epoch  seconds  samples/s      MB/s    busy    p50 ms    p90 ms    p99 ms    max ms  fetched";

    pub(super) fn new(
        seconds: f64,
        bytes: u64,
        mut latencies: Vec<Duration>,
        utilisation: Option<f64>,
    ) -> Self {
        latencies.sort_unstable();
        let at = |percent: usize| {
            let rank = (latencies.len() * percent).div_ceil(100).saturating_sub(1);
            latencies
                .get(rank)
                .map_or(0.0, |time| time.as_secs_f64() * 1e3)
        };
        Self {
            seconds,
            samples: latencies.len() as u64,
            bytes,
            samples_per_second: latencies.len() as f64 / seconds,
            megabytes_per_second: bytes as f64 / seconds / 1e6,
            utilisation,
            latency_ms: Percentiles {
                p50: at(50),
                p90: at(90),
                p99: at(99),
                max: at(100),
            },
            fetched_bytes: None,
        }
    }

    /// What was fetched, as a share of what was read.
    pub fn fetched_share(&self) -> Option<f64> {
        self.fetched_bytes
            .map(|fetched| fetched as f64 / self.bytes.max(1) as f64)
    }

    pub fn row(&self, number: usize) -> String {
        let percent =
            |share: Option<f64>| share.map_or("-".into(), |it| format!("{:.1}%", it * 100.0));
        let Percentiles { p50, p90, p99, max } = self.latency_ms;
        format!(
            "{number:5} {:8.2} {:10.1} {:9.1} {:>7} {p50:9.3} {p90:9.3} {p99:9.3} {max:9.3} {:>8}",
            self.seconds,
            self.samples_per_second,
            self.megabytes_per_second,
            percent(self.utilisation),
            percent(self.fetched_share()),
        )
    }
}

impl Report {
    /// What is about to be run.
    pub fn summary(&self) -> String {
        let Self {
            files,
            accelerators,
            readers_per_accelerator: readers,
            batch,
            ..
        } = self;
        let mut text = format!(
            "files: {files}; accelerators: {accelerators}; readers for each: {readers}; batch: {batch}"
        );
        if self.planned {
            text += "; aicache is given the order";
        }
        if self.workload != Workload::Epoch {
            text += "\nThis imitates an MLPerf Storage workload, and is no official result.";
        }
        text
    }

    /// How the last epoch compares with MLPerf Storage's threshold, where the workload has one.
    pub fn verdict(&self) -> Option<String> {
        let passing = self.passing_utilisation?;
        let word = if self.epochs.last()?.utilisation? >= passing {
            "reaches"
        } else {
            "is below"
        };
        Some(format!(
            "The last epoch {word} the {:.0}% that this workload asks for.",
            passing * 100.0
        ))
    }
}
