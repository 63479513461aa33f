//! Checks of a host, and of a mount that is running or is yet to be made. None changes anything.

use super::{cache_dir, kernel, mount_point, sizes, within};
use crate::mount_table::{FSTYPE, Table};
use crate::{
    catalog::{Catalog, Lifetime},
    control::{Client, probe},
    source::{Access, Location, Source},
    stats::Stats,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use nix::{
    sys::resource::{Resource, getrlimit},
    unistd::{AccessFlags, access, geteuid},
};
use std::{
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

/// The sockets and files that a busy serving process holds, with room to spare.
const OPEN_FILES: u64 = 4096;
const LITTLE_DISK_BYTES: u64 = 1 << 30;
const LITTLE_MEMORY_BYTES: u64 = 1 << 30;
const MOUNT_PATIENCE: Duration = Duration::from_secs(10);
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// What a check found. A check that returns an error found something that stops reads.
pub enum Finding {
    Fine(String),
    /// Reads work, but could be better. The text says how.
    Warning(String),
}

use Finding::{Fine, Warning};

pub fn fuse() -> Result<Finding> {
    kernel::open_device()?;
    if geteuid().is_root() {
        let status = fs::read_to_string("/proc/self/status")?;
        let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let capabilities = u64::from_str_radix(mask.unwrap_or("").trim(), 16)?;
        ensure!(capabilities & CAP_SYS_ADMIN != 0, kernel::NEEDS_CAPABILITY);
        return Ok(Fine("/dev/fuse opens, and root may mount".into()));
    }
    let helper = kernel::helper()?;
    let found = helper.metadata()?;
    let helper = helper.display();
    if found.uid() != 0 || found.mode() & libc::S_ISUID == 0 {
        return Ok(Warning(format!(
            "{helper} is not setuid root, so it may be unable to mount; put the system's own \
             fusermount3 first in PATH"
        )));
    }
    Ok(Fine(format!("/dev/fuse opens, and {helper} mounts")))
}

pub fn other_users() -> Result<Finding> {
    let configuration = fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    let allowed = configuration
        .lines()
        .any(|line| line.trim() == "user_allow_other");
    ensure!(allowed || geteuid().is_root(), kernel::NEEDS_ALLOW_OTHER);
    Ok(Fine("--allow-other is permitted".into()))
}

pub fn kernel() -> Result<Finding> {
    let system = nix::sys::utsname::uname()?;
    Ok(judge_kernel(&system.release().to_string_lossy()))
}

fn judge_kernel(release: &str) -> Finding {
    let mut numbers = release
        .split(['.', '-'])
        .map(|part| part.parse().unwrap_or(0u32));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) {
        version if version >= (6, 9) => {
            Fine(format!("Linux {release} resends requests after a crash"))
        }
        version if version >= (4, 20) => Fine(format!(
            "Linux {release}; aicache's journal replays requests after a crash"
        )),
        _ => Warning(format!(
            "Linux {release} may cut reads at 128 KiB, which is slower; 4.20 and later do not"
        )),
    }
}

pub fn open_files() -> Result<Finding> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(match most {
        ..OPEN_FILES => Warning(format!(
            "at most {most} may be open, which limits prefetch; raise the hard limit to \
             {OPEN_FILES} in /etc/security/limits.conf or with LimitNOFILE"
        )),
        _ => Fine(format!("up to {most} may be open")),
    })
}

pub fn memory() -> Result<Finding> {
    let (limit, share) = sizes::memory()?;
    let text = format!(
        "{} may be used, and a new mount would take {}",
        ByteSize(limit),
        ByteSize(share)
    );
    Ok(match limit {
        ..LITTLE_MEMORY_BYTES => {
            Warning(format!("only {text}; give the job more, or set --ram-size"))
        }
        _ => Fine(text),
    })
}

/// Checks the directory that `--cache-dir` names, or the default one.
pub fn cache_disk(named: Option<&Path>) -> Result<Finding> {
    let place = named.map_or_else(cache_dir::default_root, mount_point::resolve)?;
    if named.is_none() {
        cache_dir::ensure_local(&place)?;
    }
    let shown = place.display();
    let existing = sizes::existing(&place);
    ensure!(
        existing.is_dir() && access(existing, AccessFlags::W_OK | AccessFlags::X_OK).is_ok(),
        "{shown} cannot be written; name another directory with --cache-dir"
    );
    let table = Table::read()?;
    let mount = table.holding(&place);
    let fstype = mount.map_or("?", |mount| &mount.fstype);
    let room = sizes::room(&place)?;
    let flaw = match mount {
        Some(mount) if mount.is_remote() => "which is a network filesystem",
        Some(mount) if mount.is_memory() => "which takes memory and is lost at reboot",
        _ if room < LITTLE_DISK_BYTES => "which is nearly full",
        _ => {
            return Ok(Fine(format!(
                "{shown} is on {fstype}, with {} of room",
                ByteSize(room)
            )));
        }
    };
    Ok(Warning(format!(
        "{shown} is on {fstype}, {flaw}; name a directory on local NVMe with --cache-dir"
    )))
}

/// Lists the source as a mount with this `--cache-dir` would, which also tries the credentials.
pub fn source(location: &Location, access: &Access, cache_dir: Option<&Path>) -> Result<Finding> {
    let runtime = tokio::runtime::Runtime::new()?;
    let checked = runtime.block_on(async {
        let source = Source::open(location, access).await?;
        source.check().await?;
        match location {
            Location::Directory(path) => probe::ensure_mounted(path, || {
                cache_knows_names(source, location, cache_dir).unwrap_or(false)
            }),
            Location::Store(_) => Ok(()),
        }
    });
    runtime.shutdown_background();
    checked?;
    Ok(Fine(match location {
        Location::Store(_) if !access.no_sign_request => {
            format!("{location} takes the credentials, and can be listed")
        }
        _ => format!("{location} can be listed"),
    }))
}

/// Whether an earlier mount of `source` has saved any name. Must be called within a runtime.
fn cache_knows_names(source: Source, location: &Location, named: Option<&Path>) -> Result<bool> {
    /// More than the first chunk of a file of names.
    const FIRST_BYTES: u64 = 3 << 20;
    let directory = match named {
        Some(named) => cache_dir::within_named(&mount_point::resolve(named)?),
        None => cache_dir::defaults(&cache_dir::default_root()?, &location.to_string(), "")
            .next()
            .unwrap_or_default(),
    };
    let names = fs::File::open(directory.join("names"))?;
    let memory = super::shared_memory("catalog")?;
    let catalog = Catalog::open(source, memory, Lifetime::Indefinite, None)?;
    let _ = catalog.load(names.take(FIRST_BYTES));
    Ok(catalog.nodes.len() > 1)
}

/// A mount that answers.
pub struct Running {
    stats: Stats,
    /// What the daemon found wrong when it tried its source.
    source_fault: Option<String>,
    is_writable: bool,
    pub cache_dir: Option<PathBuf>,
}

impl Running {
    pub fn at(path: &Path) -> Result<Self> {
        let (path, table) = (mount_point::resolve(path)?, Table::read()?);
        let entry = table.holding(&path).filter(|entry| entry.fstype == FSTYPE);
        let entry = entry.with_context(|| {
            format!(
                "{} is not in an aicache mount; to check a source, use --source",
                path.display()
            )
        })?;
        ensure!(
            !mount_point::is_dead(entry)?,
            "its processes have died; run `aicache mount` again, which clears it"
        );
        let asked = path.clone();
        let stats = within(MOUNT_PATIENCE, move || Client::open(&asked)?.stats());
        let stats =
            stats.ok_or_else(|| anyhow!("it does not answer; see its log for a crash loop"))??;
        // A daemon of an earlier release refuses the probe, and is judged by its stats alone.
        let probed = within(2 * MOUNT_PATIENCE, move || Client::open(&path)?.probe());
        let source_fault = probed.and_then(Result::ok).flatten();
        let cache_dir = sizes::cache_dir_of(stats.pid);
        let is_writable = entry.options.split(',').any(|option| option == "rw");
        Ok(Self {
            stats,
            source_fault,
            is_writable,
            cache_dir,
        })
    }

    pub fn reads(&self) -> Finding {
        match self.stats.reads.errors {
            0 => Fine(format!(
                "process {} serves it, and no read has failed",
                self.stats.pid
            )),
            errors => Warning(format!("{errors} reads have failed; its log says why")),
        }
    }

    pub fn writes(&self) -> Finding {
        Fine(String::from(match self.is_writable {
            true => "new files go to the overlay; the source's own stay read-only",
            false => {
                "it is read-only; if a program fails with EROFS (Read-only file system), mount with --overlay DIR"
            }
        }))
    }

    /// As the daemon sees it, whose credentials may not be this user's.
    pub fn source(&self) -> Result<Finding> {
        let source = &self.stats.source;
        let name = &source.name;
        Ok(if let Some(fault) = &self.source_fault {
            bail!("only cached files can be read: {fault}")
        } else if !source.reachable {
            bail!(
                "{name} does not answer, so only cached files can be read; the mount's log has the error"
            )
        } else if source.throttled > 0 {
            let throttled = source.throttled;
            Warning(format!(
                "{name} has throttled {throttled} requests; --source-bandwidth eases its load"
            ))
        } else if source.skipped_names > 0 {
            let skipped = source.skipped_names;
            Warning(format!(
                "{skipped} names in {name} cannot be paths; the log has them, to rename"
            ))
        } else {
            Fine(format!("{name} answers"))
        })
    }

    pub fn disk_tier(&self) -> Finding {
        let disk = &self.stats.disk;
        let (used, limit) = (ByteSize(disk.used_bytes), ByteSize(disk.limit_bytes));
        if disk.errors + disk.damaged_blocks > 0 {
            Warning(format!(
                "it is {}, after {} errors and {} damaged blocks; check the disk's free space and dmesg",
                disk.state, disk.errors, disk.damaged_blocks
            ))
        } else if disk.limit_bytes == 0 {
            Warning(
                "it is off, so nothing outlasts the mount; set --cache-size and --cache-dir".into(),
            )
        } else {
            Fine(format!("{used} of {limit} is used"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert!(matches!(judge_kernel("6.18.4-x"), Fine(text) if text.contains("resends")));
        assert!(matches!(judge_kernel("6.8.0-45-generic"), Fine(text) if text.contains("journal")));
        assert!(matches!(judge_kernel("4.9.0"), Warning(_)));
    }
}
