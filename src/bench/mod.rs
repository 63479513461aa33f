//! Reads a directory as a training job would, and says how busy its accelerators would have been.
//!
//! It uses only `open` and `read`, so it measures any filesystem alike.

mod dataset;
mod loader;
mod report;
mod sizing;
mod workload;

pub use dataset::{Dataset, generate};
pub use loader::Job;
pub use report::{Epoch, Report};
pub use sizing::Sizing;
pub use workload::{Compute, Shape, Workload};
