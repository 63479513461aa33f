//! Tests through real mounts, made by the real binary. They need FUSE and fail without it.

mod config;
mod crash;
pub mod harness;
mod host;
mod lifecycle;
pub mod mapping;
mod monitoring;
pub mod processes;
mod sources;
mod testbed;
