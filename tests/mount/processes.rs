//! The processes behind a mount, and ways to run commands as someone or somewhere else.

use crate::harness::{Mount, fail, is_mounted, wait_until};
use aicache::{daemon::kernel::open_abort_file, mount_table::Table, testbed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub fn server(mount: &Mount) -> Pid {
    Pid::from_raw(mount.stat("/pid") as i32)
}

pub fn supervisor(mount: &Mount) -> Pid {
    Pid::from_raw(status(server(mount), "PPid:").unwrap().parse().unwrap())
}

pub fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}

pub fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    let names = fs::read_dir("/proc").unwrap().flatten();
    let pids = names.filter_map(|it| Some(Pid::from_raw(it.file_name().to_str()?.parse().ok()?)));
    pids.filter(move |&pid| status(pid, "PPid:") == Some(parent.to_string()))
}

/// Whether every thread of the process has gone.
pub fn has_exited(pid: Pid) -> bool {
    status(pid, "Threads:").is_none_or(|threads| threads == "1")
        && status(pid, "State:").is_none_or(|state| state.starts_with('Z'))
}

pub fn wait_for_exit(pid: Pid) {
    wait_until("the process has exited", || has_exited(pid));
}

/// As `wait_until`, for a condition that is promised within `limit`.
#[track_caller]
pub fn within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    wait_until(what, || start.elapsed() > limit || condition());
    assert!(condition(), "not within {limit:?}: {what}");
}

/// A child that may hang. It is killed when dropped, and never waited for.
pub struct Task {
    child: Child,
    output: File,
    pub command: String,
}

impl Task {
    /// Its output and errors are kept in a file, so that it never waits for a reader.
    pub fn spawn(command: &mut Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        command.stdout(output.try_clone().unwrap());
        let child = command.stderr(output.try_clone().unwrap()).spawn().unwrap();
        let command = format!("{:?}", (command.get_program(), command.get_args()));
        Self {
            child,
            output,
            command,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// It must not have been seen to end, or its number could be another process's.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn has_succeeded(&mut self) -> bool {
        self.status().is_some_and(|status| status.success())
    }

    pub fn output(&mut self) -> String {
        self.output.rewind().unwrap();
        std::io::read_to_string(&self.output).unwrap_or_default()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}

/// Aborts the connection of one mount if its test fails, so that no task is left unkillable. The
/// control file is opened at once, and so cannot come to mean a later mount with the same number.
pub struct Rescue(Option<File>);

impl Rescue {
    pub fn of(point: &Path) -> Self {
        let table = Table::read().unwrap();
        Self(open_abort_file(&table.at(point).unwrap().device).ok())
    }
}

impl Drop for Rescue {
    fn drop(&mut self) {
        if let Some(control) = self.0.as_mut().filter(|_| std::thread::panicking()) {
            let _ = control.write_all(b"1");
        }
    }
}

/// Signals `target`, and returns once another process serves the mount.
pub fn replace_server(mount: &Mount, target: Pid, signal: Signal) {
    let old = server(mount);
    kill(target, signal).unwrap();
    wait_until("another process serves", || server(mount) != old);
}

pub fn log(mount: &Mount) -> String {
    fs::read_to_string(mount.cache_dir.join("aicache.log")).unwrap()
}

/// Runs `program` with `leading` and then the arguments of `command`.
pub fn through(program: impl AsRef<Path>, leading: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(program.as_ref());
    testbed::isolate(&mut outer).stdin(Stdio::null());
    outer.args(leading).args(command.get_args());
    outer
}

/// The command must fail with one line that has `cause` in it, and mount nothing on `point`.
#[track_caller]
pub fn refused(command: &mut Command, point: &Path, cause: &str) {
    let message = fail(command);
    assert!(
        message.starts_with("aicache: ") && message.contains(cause),
        "{message}"
    );
    assert_eq!(message.lines().count(), 1, "{message}");
    assert!(!is_mounted(point));
}

/// A shell in a mount namespace of its own, which holds no other test's mount busy. `$AICACHE` is
/// the binary, and `as_user` runs a command without root. It starts in `directory`.
pub fn isolated_shell(directory: &Path, script: &str) -> Command {
    const PRELUDE: &str = r#"
        grep -E '^[^ ]+ [^ ]+ fuse(\.| )' /proc/self/mounts | grep -E "aicache| ${TMPDIR:-/tmp}/" |
            cut -d' ' -f2 | grep -v "^$PWD/" | while read -r point; do
                umount -lic "$(env printf "$point")" 2>/dev/null || true
            done
        as_user() { setpriv --reuid=54321 --regid=54321 --clear-groups "$@"; }
    "#;
    let mut shell = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        shell.arg("--map-root-user");
    }
    shell
        .args(["--mount", "sh", "-euc"])
        .arg(format!("{PRELUDE}\n{script}"));
    testbed::isolate(&mut shell).stdin(Stdio::null());
    shell
        .env("AICACHE", env!("CARGO_BIN_EXE_aicache"))
        .current_dir(directory);
    shell
}
