//! The protocol that commands and the Python client speak to the daemon. `docs/protocol.md` defines it.

mod client;
pub mod frame;
mod handle;
pub mod order_file;
pub mod probe;
mod samples;
mod server;

pub use client::Client;
pub use server::Server;

use crate::prefetch::WarmOptions;
use serde::{Deserialize, Serialize};

/// The longest request. An order of 32 million short paths fits.
pub const MAX_MESSAGE_BYTES: u32 = 2 << 30;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    Info,
    Stats,
    Probe,
    Plan {
        name: Option<String>,
    },
    Position {
        name: String,
        position: u64,
    },
    Forget {
        name: String,
    },
    Loader {
        name: String,
        method: String,
        reason: Option<String>,
    },
    Record {
        dataset: String,
    },
    Recall {
        dataset: String,
    },
    Job {
        process: u32,
        thread: u32,
    },
    Refresh,
    Warm(WarmOptions),
    Evict,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T> {
    Ok(T),
    Error(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub pid: u32,
    pub supervisor_pid: u32,
    pub version: String,
    pub source: String,
    /// Of the directory that was asked, within the mount.
    pub path: String,
}
