//! A serving process, as its supervisor sees it.
//!
//! Once [`Worker::end`] returns, the process will never again touch the connection or the cache.

use super::{
    link::{Link, Order, Report},
    peers::{self, Thread},
};
use crate::{config::Flags, sys::process::has_own_proc};
use anyhow::{Context, Result};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{
            fs::OpenOptionsExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::{Duration, Instant},
};

/// How long a killed thread may go on running in the kernel before recovery goes ahead anyway.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

/// Serving processes that have ended, but for threads that are stuck in the kernel.
static UNREAPED: AtomicUsize = AtomicUsize::new(0);

/// Whether a serving process that has ended may still hold the kernel connection open.
pub fn any_lingers() -> bool {
    UNREAPED.load(SeqCst) > 0
}

/// Variables that name a file, which the daemon must still find after it has left its directory.
const PATH_VARIABLES: [&str; 8] = [
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];

/// One version of the binary, held open so that a crash restarts it even after it is replaced.
pub struct Program {
    file: File,
    path: PathBuf,
    started_in: PathBuf,
}

impl Program {
    pub fn current() -> Result<Self> {
        Ok(Self {
            file: hold(Path::new("/proc/self/exe"))?,
            path: std::env::current_exe()?,
            started_in: std::env::current_dir().unwrap_or_default(),
        })
    }

    /// Whatever is installed now where this one came from.
    pub fn installed(&self) -> Result<Self> {
        Ok(Self {
            file: hold(&self.path)?,
            path: self.path.clone(),
            started_in: self.started_in.clone(),
        })
    }
}

fn hold(path: &Path) -> Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// A process has ended, with this status if that is known.
#[derive(Debug, thiserror::Error)]
#[error("serving process {pid} ended{}", status.map_or(String::new(), |status| format!(" ({status})")))]
pub struct Ended {
    pid: u32,
    status: Option<ExitStatus>,
}

impl Ended {
    /// Whether it was killed or told to go, and did not fail by itself.
    pub fn was_killed(&self) -> bool {
        let is_outside =
            |status: ExitStatus| status.success() || status.signal() == Some(libc::SIGKILL);
        self.status.is_none_or(is_outside)
    }
}

pub enum Event {
    Report(Report),
    Gone,
    Nothing,
}

pub struct Worker {
    pub pid: u32,
    child: Option<Child>,
    link: Link,
}

impl Worker {
    /// The child inherits the blocked signals, and unblocks the one that it handles.
    pub fn spawn(program: &Program, flags: &Flags) -> Result<Self> {
        let (link, input) = Link::new()?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.file.as_raw_fd()));
        command
            .arg0(&program.path)
            .arg("serve")
            .args(flags.arguments());
        for name in PATH_VARIABLES {
            if let Some(path) = std::env::var_os(name).filter(|path| !path.is_empty()) {
                command.env(name, program.started_in.join(path));
            }
        }
        command.env_remove("NOTIFY_SOCKET");
        let child = command.stdin(input).stdout(Stdio::null()).spawn();
        let child = child.with_context(|| format!("cannot run {}", program.path.display()))?;
        Ok(Self {
            pid: child.id(),
            child: Some(child),
            link,
        })
    }

    /// An order that cannot be sent shows later, as a process that is gone or does not answer.
    pub fn tell(&self, order: &Order, with: &[BorrowedFd]) {
        let _ = self.link.send(order, with);
    }

    /// Tells the process to save the cache and exit, and wakes it if it has been stopped.
    pub fn close(&self) {
        self.tell(&Order::Close, &[]);
        if self.child.is_some() {
            let _ = kill(Pid::from_raw(self.pid as i32), Signal::SIGCONT);
        }
    }

    /// The bytes that the process has written so far, if the kernel counts them.
    pub fn written_bytes(&self) -> Option<u64> {
        let counters = fs::read_to_string(format!("/proc/{}/io", self.pid)).ok()?;
        let mut lines = counters.lines();
        lines.find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
    }

    /// Waits for the process to speak or go, for `timeout`, or until `interrupt` can be read.
    pub fn next_event(&self, interrupt: BorrowedFd, timeout: Duration) -> Event {
        // This is read before the link, so that a report sent just before an exit is not lost.
        let is_exiting = has_own_proc()
            && Thread::read(format!("/proc/{}", self.pid)).is_some_and(|main| main.is_exiting);
        let timeout = if is_exiting { Duration::ZERO } else { timeout };
        let mut ready = [self.link.as_fd(), interrupt].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(
            &mut ready,
            PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX),
        );
        if ready[0].any() == Some(true) {
            self.link
                .receive()
                .map_or(Event::Gone, |(report, _)| Event::Report(report))
        } else if is_exiting {
            Event::Gone
        } else {
            Event::Nothing
        }
    }

    /// Kills the process if it still runs.
    ///
    /// It does not wait for the process to be reaped. Freeing a large cache takes seconds, and a
    /// thread may be stuck on the source, or behind a request that only its successor can answer.
    pub fn end(&mut self) -> Ended {
        Ended {
            pid: self.pid,
            status: self.kill(),
        }
    }

    fn kill(&mut self) -> Option<ExitStatus> {
        let mut child = self.child.take()?;
        let _ = child.kill();
        let start = Instant::now();
        let status = loop {
            if let Ok(Some(status)) = child.try_wait() {
                return Some(status);
            }
            let tasks = peers::entries(format!("/proc/{}/task", self.pid)).unwrap_or_default();
            let threads: Vec<_> = tasks.iter().filter_map(Thread::read).collect();
            let is_quiet = has_own_proc() && !threads.iter().any(Thread::may_act_after_kill);
            if is_quiet || start.elapsed() > KILL_TIMEOUT {
                break threads.iter().find_map(|thread| thread.status);
            }
            std::thread::sleep(Duration::from_millis(1));
        };
        UNREAPED.fetch_add(1, SeqCst);
        let _ = std::thread::Builder::new().spawn(move || {
            let _ = child.wait();
            UNREAPED.fetch_sub(1, SeqCst);
        });
        status
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
    }
}
