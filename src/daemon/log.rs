//! The log: one line an event on standard error, which a background mount points at a bounded file.

use crate::text::one_line;
use anyhow::{Context, Result};
use std::{
    fs::File,
    io::{Seek, copy, stderr},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};
use tracing_subscriber::{EnvFilter, field::MakeExt, fmt::format::debug_fn};

/// The file and the one before it are each cut at about this size.
const MAX_BYTES: u64 = 512 << 10;
/// Libraries stay quiet: at their lower levels they print requests, and so credentials.
const DEFAULT_FILTER: &str = "off,aicache=info";

pub fn start() {
    let level = std::env::var("AICACHE_LOG").ok();
    let level = level.and_then(|level| level.parse::<tracing::Level>().ok());
    let filter = level.map_or(DEFAULT_FILTER.into(), |level| {
        format!("off,aicache={level}")
    });
    let fields =
        debug_fn(
            |line, field, value| match (field.name(), one_line(format_args!("{value:?}"))) {
                ("message", text) => write!(line, "{text}"),
                (name, text) => write!(line, "{name}={text}"),
            },
        );
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_writer(stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .fmt_fields(fields.delimited(" "))
        .init();
}

pub struct LogFile {
    file: File,
    previous: PathBuf,
}

impl LogFile {
    /// Sends standard error, of this process and of its children, to `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = private().read(true).append(true).open(path);
        let file = file.with_context(|| format!("cannot write the log {}", path.display()))?;
        nix::unistd::dup2_stderr(&file)?;
        let previous = path.with_added_extension("1");
        Ok(Self { file, previous })
    }

    /// Empties a full file in place, because the serving process has it open too.
    pub fn trim(&self) {
        if self
            .file
            .metadata()
            .is_ok_and(|found| found.len() > MAX_BYTES)
        {
            let _ = self.keep_tail();
            let _ = self.file.set_len(0);
        }
    }

    fn keep_tail(&self) -> std::io::Result<u64> {
        let mut file = &self.file;
        file.seek(std::io::SeekFrom::End(-(MAX_BYTES as i64)))?;
        copy(
            &mut file,
            &mut private().write(true).truncate(true).open(&self.previous)?,
        )
    }
}

fn private() -> std::fs::OpenOptions {
    let mut options = File::options();
    options
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW);
    options
}
