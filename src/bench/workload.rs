//! What a job asks of storage. The named workloads have MLPerf Storage's parameters.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    /// Each file is one sample, read as fast as possible
    Epoch,
    /// Files of 1,251 samples of 115 kB, for an H100
    Resnet50,
    /// Samples of 147 MB, for an H100
    Unet3d,
    /// Samples of 2.8 MB, for an H100
    Cosmoflow,
    /// Samples of 323 kB, for a B200
    Retinanet,
}

/// How long an accelerator works on what it has read.
#[derive(Clone, Copy, Debug)]
pub enum Compute {
    None,
    Batch(Duration),
    BytesPerSecond(f64),
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Of generated data. A run takes sizes from the files.
    pub sample_bytes: u64,
    pub samples_per_file: u64,
    pub batch: usize,
    pub compute: Compute,
    /// For each accelerator.
    pub readers: usize,
    /// The utilisation that MLPerf Storage asks for.
    pub passing: Option<f64>,
}

impl Workload {
    pub fn shape(self) -> Shape {
        let (sample_bytes, samples_per_file, batch, readers, mlperf) = match self {
            Self::Epoch => (114_660, 1, 32, 4, None),
            Self::Resnet50 => (114_660, 1251, 400, 8, Some((0.224, 0.90))),
            Self::Unet3d => (146_600_628, 1, 7, 4, Some((0.323, 0.90))),
            Self::Cosmoflow => (2_828_486, 1, 1, 4, Some((0.0035, 0.70))),
            Self::Retinanet => (322_957, 1, 24, 8, Some((0.04755, 0.85))),
        };
        let compute = mlperf.map_or(Compute::None, |(seconds, _)| {
            Compute::Batch(Duration::from_secs_f64(seconds))
        });
        let passing = mlperf.map(|(_, share)| share);
        Shape {
            sample_bytes,
            samples_per_file,
            batch,
            compute,
            readers,
            passing,
        }
    }
}

impl Shape {
    /// The time for a batch, of which a short one takes its share.
    pub fn step(&self, samples: usize, bytes: u64) -> Duration {
        match self.compute {
            Compute::None => Duration::ZERO,
            Compute::Batch(time) => time.mul_f64(samples as f64 / self.batch as f64),
            Compute::BytesPerSecond(rate) => Duration::from_secs_f64(bytes as f64 / rate),
        }
    }

    /// The bytes a second that keep one accelerator busy.
    pub fn demand(&self, mean_sample_bytes: f64) -> Option<f64> {
        match self.compute {
            Compute::None => None,
            Compute::Batch(time) => {
                Some(mean_sample_bytes * self.batch as f64 / time.as_secs_f64())
            }
            Compute::BytesPerSecond(rate) => Some(rate),
        }
    }
}
