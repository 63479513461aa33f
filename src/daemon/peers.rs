//! Other aicache processes on this host, as /proc shows them.
//!
//! Anyone can give a process our name, so a process counts only if it belongs to a user whom the
//! caller trusts. Nothing that could wait on a stranger's process is read before that is known.

use std::{
    fs, io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
};

/// The directories under /proc of the aicache processes of `users`.
pub fn of(users: &[u32]) -> impl Iterator<Item = PathBuf> {
    let own_name = fs::read("/proc/self/comm").unwrap_or_default();
    let is_peer = move |process: &Path| {
        process.file_name()?.to_str()?.parse::<u32>().ok()?;
        let name = fs::read(process.join("comm")).ok()?;
        (name == b"aicache\n" || name == own_name).then_some(())?;
        // The real user counts too, since a setuid program can be run under any name.
        let status = fs::read_to_string(process.join("status")).ok()?;
        let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
        let is_trusted = |id: &str| id.parse().is_ok_and(|id| users.contains(&id));
        Some(ids.split_whitespace().all(is_trusted))
    };
    let processes = entries("/proc").unwrap_or_default().into_iter();
    processes.filter(move |process| is_peer(process) == Some(true))
}

/// The paths in a directory of /proc.
pub fn entries(directory: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.map(|entry| entry.path()).collect())
}

pub struct Thread {
    pub is_exiting: bool,
    /// Whether it is on a CPU or waits for one. Every other state is some kind of sleep.
    pub is_runnable: bool,
    pub status: Option<ExitStatus>,
}

impl Thread {
    /// Reads the thread that has this directory under /proc.
    pub fn read(directory: impl AsRef<Path>) -> Option<Self> {
        let stat = fs::read(directory.as_ref().join("stat")).ok()?;
        Self::parse(&String::from_utf8_lossy(&stat))
    }

    /// proc_pid_stat(5) numbers the fields.
    fn parse(stat: &str) -> Option<Self> {
        const PF_EXITING: u64 = 4;
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        let code = field(52).and_then(|code| code.parse().ok());
        Some(Self {
            is_exiting: field(9)?.parse::<u64>().ok()? & PF_EXITING != 0,
            is_runnable: field(3)? == "R",
            status: code.filter(|&code| code != 0).map(ExitStatus::from_raw),
        })
    }

    /// Whether a thread that has been killed might still take a request. The kill wakes every
    /// thread that can be woken, so one that sleeps on will leave its sleep only to exit.
    pub fn may_act_after_kill(&self) -> bool {
        self.is_runnable && !self.is_exiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lustre waits in state I, NFS in D, and a traced thread in t.
    #[test]
    fn a_killed_thread_that_sleeps_in_any_state_does_not_hold_up_recovery() {
        let may_act = |state: char| {
            let stat = format!("7 (a) R b) {state} 1 7 7 0 -1 4194368 0 0");
            Thread::parse(&stat).unwrap().may_act_after_kill()
        };
        assert!(may_act('R'));
        assert!(!"DISTtWPZX".chars().any(may_act));
    }
}
