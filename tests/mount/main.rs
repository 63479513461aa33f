//! Tests through real mounts, made by the real binary. They need FUSE and fail without it.

mod bench;
mod config;
mod crash;
mod disk_faults;
mod freshness;
pub mod harness;
mod host;
mod lifecycle;
mod loaders;
pub mod mapping;
mod monitoring;
mod names;
mod orders;
pub mod processes;
mod source_faults;
mod sources;
mod testbed;
mod tiers;
