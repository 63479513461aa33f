//! Tests through real mounts, made by the real binary. They need FUSE and fail without it.

pub mod harness;
mod sources;
mod testbed;
