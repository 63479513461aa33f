//! The log: one line an event on standard error, which a background mount points at a bounded file.
//!
//! That file is usually on the cache disk, which may hang. So only the log's own threads touch it.

use crate::text::one_line;
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    fs::File,
    io::{self, Seek, Write, copy, stderr},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};
use tracing_subscriber::{EnvFilter, field::MakeExt, fmt::format::debug_fn};

/// The file and the one before it are each cut at about this size.
const MAX_BYTES: u64 = 512 << 10;
/// Libraries stay quiet: at their lower levels they print requests, and so credentials.
const DEFAULT_FILTER: &str = "off,aicache=info";

/// How long a thread waits for its line to be written, so that a crash just after does not lose it.
const WRITE_TIMEOUT: Duration = Duration::from_millis(250);
/// Lines are dropped once this much waits for a log that hangs.
const MAX_QUEUED_BYTES: usize = 256 << 10;
const TRIM_INTERVAL: Duration = Duration::from_millis(200);

struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    /// A wait has timed out, and nobody waits again until the write has ended.
    is_stalled: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: Vec::new(),
    is_writing: false,
    is_stalled: false,
});
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();

/// Hands each line to the thread that runs [`write_queued`].
struct QueueWriter;

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.lines.len() < MAX_QUEUED_BYTES {
            queue.lines.extend(line);
            QUEUED.notify_one();
        }
        let must_wait = |it: &mut Queue| !it.is_stalled && (it.is_writing || !it.lines.is_empty());
        let waited = WRITTEN.wait_while_for(&mut queue, must_wait, WRITE_TIMEOUT);
        queue.is_stalled |= waited.timed_out();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_queued() {
    let mut queue = QUEUE.lock();
    loop {
        QUEUED.wait_while(&mut queue, |queue| queue.lines.is_empty());
        let lines = std::mem::take(&mut queue.lines);
        queue.is_writing = true;
        let _ = MutexGuard::unlocked(&mut queue, || stderr().write_all(&lines));
        (queue.is_writing, queue.is_stalled) = (false, false);
        WRITTEN.notify_all();
    }
}

/// Starts a thread that takes none of the signals that the process handles.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let mask: SigSet = super::handled_signals().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    thread.map(drop).context("cannot start the log")
}

pub fn start() -> Result<()> {
    spawn("log", write_queued)?;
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
        .with_writer(|| QueueWriter)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .fmt_fields(fields.delimited(" "))
        .init();
    Ok(())
}

/// Sends standard error, of this process and of its children, to `path`, and keeps that file small.
pub fn send_to(path: &Path) -> Result<()> {
    let file = private().read(true).append(true).open(path);
    let file = file.with_context(|| format!("cannot write the log {}", path.display()))?;
    nix::unistd::dup2_stderr(&file)?;
    let previous = path.with_added_extension("1");
    let log = LogFile { file, previous };
    spawn("trim-log", move || {
        loop {
            log.trim();
            std::thread::sleep(TRIM_INTERVAL);
        }
    })
}

struct LogFile {
    file: File,
    previous: PathBuf,
}

impl LogFile {
    /// Empties a full file in place, because the serving process has it open too.
    fn trim(&self) {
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
