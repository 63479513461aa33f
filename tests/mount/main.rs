//! Tests through real mounts, made by the real binary. They need FUSE and fail without it.

mod bench;
mod config;
mod crash;
mod disk_faults;
mod freshness;
mod fuzzed;
mod harness;
mod host;
mod lifecycle;
mod loaders;
mod mapping;
mod monitoring;
mod names;
mod orders;
mod overlay;
mod processes;
mod source_faults;
mod sources;
mod testbed;
mod tiers;
