//! aicache mounts a training dataset and serves it from a RAM and disk cache that knows the epoch.
//!
//! The library is the inside of the `aicache` command and has no stable interface.
//! `docs/architecture.md` gives the layers; each uses only those below it.
#![deny(unsafe_code)]

pub mod bench;
pub mod cache;
pub mod catalog;
pub mod cli;
pub mod config;
pub mod control;
pub mod daemon;
pub mod extents;
pub mod fetch;
pub mod fuse;
pub mod metrics;
pub mod mount_table;
pub mod pool;
pub mod prefetch;
pub mod source;
pub mod stats;
#[allow(unsafe_code)]
pub mod sys;
pub mod testbed;
pub mod text;
pub mod vfs;
