//! Tests through real mounts, made by the real binary. They need FUSE and fail without it.

mod bench;
mod chaos;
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
mod model;
mod monitoring;
mod names;
mod orders;
mod other_users;
mod overlay;
mod processes;
mod shutdown;
mod snapshots;
mod source_faults;
mod sources;
mod testbed;
mod tiers;
mod warming;
