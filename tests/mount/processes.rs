//! The processes behind a mount, and ways to run commands as someone or somewhere else.

use crate::harness::{Mount, fail, is_mounted, wait_until};
use aicache::testbed;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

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

pub fn wait_for_exit(pid: Pid) {
    wait_until("the process has exited", || {
        status(pid, "Threads:").is_none_or(|threads| threads == "1")
            && status(pid, "State:").is_none_or(|state| state.starts_with('Z'))
    });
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
