//! Default sizes of the tiers, from what the host has and what other mounts have claimed.
//!
//! A serving process's claim is its own command line, so no record outlives its mount. Only the
//! claims of this user and of root count, since anyone else could claim the whole host for nothing.
//! A default is never so small that the cache would lose what it holds.

use super::peers;
use crate::{
    cache::{Footprint, disk::Directory},
    config::{MIN_RAM_BYTES, Settings, units},
    mount_table::Table,
};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use nix::{
    sys::{statvfs::statvfs, sysinfo::sysinfo},
    unistd::geteuid,
};
use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

const MIB: u64 = 1 << 20;
/// Less disk than this is not worth a tier.
const MIN_DISK_BYTES: u64 = 16 * MIB;

pub struct Sizes {
    pub ram_bytes: u64,
    pub disk_bytes: u64,
}

struct Claim {
    sizes: Sizes,
    cache_dir: PathBuf,
    in_our_cgroup: bool,
}

/// The sizes that were given, and defaults for the rest.
pub fn choose(settings: &Settings, cache_dir: &Path) -> Result<Sizes> {
    if let (Some(ram_bytes), Some(disk_bytes)) = (settings.ram_size, settings.cache_size) {
        return Ok(Sizes {
            ram_bytes,
            disk_bytes,
        });
    }
    let table = Table::read()?;
    let claims = claims();
    let (memory_bytes, ram_bytes) = memory()?;

    // A disk that was named is meant for this. The default one also holds the system.
    let percent = if settings.cache_dir.is_some() { 80 } else { 50 };
    let mut disk_bytes = unclaimed_disk(cache_dir, &claims)? / MIB * percent / 100 * MIB;
    if table
        .holding(cache_dir)
        .is_some_and(|mount| mount.is_memory())
    {
        disk_bytes = disk_bytes.min(ram_bytes);
    }
    if disk_bytes < MIN_DISK_BYTES {
        disk_bytes = 0;
    }
    let defaults = Sizes {
        ram_bytes,
        disk_bytes,
    };
    let ram_at_hand = settings.ram_size.map_or(ram_bytes, |_| u64::MAX);
    let held = match settings.cache_size {
        Some(0) => Footprint::default(),
        _ => Footprint::of(&Directory::new(cache_dir.into()), ram_at_hand),
    };
    keep_cache(settings, &defaults, held, memory_bytes)
}

/// The sizes that were given, and otherwise the defaults, raised to what the cache needs.
fn keep_cache(
    settings: &Settings,
    defaults: &Sizes,
    held: Footprint,
    memory_bytes: u64,
) -> Result<Sizes> {
    let needed_ram = held.ram_bytes.next_multiple_of(MIB);
    ensure!(
        settings.ram_size.is_some() || needed_ram <= defaults.ram_bytes.max(memory_bytes / 2),
        "the cache needs --ram-size {}MiB to index all that it holds, which is over half of the {} \
         that may be used here; give that size, or a smaller one to drop part of the cache",
        needed_ram / MIB,
        ByteSize(memory_bytes)
    );
    let needed_disk = held.disk_bytes.div_ceil(MIB).saturating_mul(MIB);
    Ok(Sizes {
        ram_bytes: settings
            .ram_size
            .unwrap_or(defaults.ram_bytes.max(needed_ram)),
        disk_bytes: settings
            .cache_size
            .unwrap_or(defaults.disk_bytes.max(needed_disk)),
    })
}

/// The memory that this process may use, and a new mount's share of it.
pub fn memory() -> Result<(u64, u64)> {
    let claims = claims();
    let claimed = |only_ours: bool| {
        let counted = claims
            .iter()
            .filter(|claim| claim.in_our_cgroup || !only_ours);
        counted.fold(0u64, |sum, claim| sum.saturating_add(claim.sizes.ram_bytes))
    };
    let host = sysinfo()?.ram_total();
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let ours = cgroup_limit(&cgroups, &Table::read()?).map_or(host, |limit| limit.min(host));
    let share = ram_share(host, claimed(false)).min(ram_share(ours, claimed(true)));
    // Other users' mounts count by the memory that they have really taken.
    let spare = available_memory().map_or(share, |bytes| bytes / 2 / MIB * MIB);
    Ok((ours, share.min(spare).max(MIN_RAM_BYTES)))
}

fn available_memory() -> Option<u64> {
    let report = fs::read_to_string("/proc/meminfo").ok()?;
    let line = report
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}

/// Mounts share a quarter of memory, and each takes half of what is left of that. Where explicit
/// sizes have used the quarter up, a mount takes a little of the rest.
fn ram_share(total: u64, claimed: u64) -> u64 {
    let share = ((total / 4).saturating_sub(claimed) / 2).max(total.saturating_sub(claimed) / 64);
    (share / MIB * MIB).max(MIN_RAM_BYTES)
}

/// What is free on the disk, or is already this cache's.
pub fn room(cache_dir: &Path) -> Result<u64> {
    let disk = statvfs(existing(cache_dir))?;
    Ok(disk.blocks_available() * disk.fragment_size() + held_bytes(cache_dir))
}

/// The room, less what other caches on the same disk will still grow by.
fn unclaimed_disk(cache_dir: &Path, claims: &[Claim]) -> Result<u64> {
    let device = |path: &Path| existing(path).metadata().ok().map(|found| found.dev());
    let neighbours = claims
        .iter()
        .filter(|claim| device(&claim.cache_dir) == device(cache_dir));
    let growth = |claim: &Claim| {
        claim
            .sizes
            .disk_bytes
            .saturating_sub(held_bytes(&claim.cache_dir))
    };
    Ok(neighbours
        .map(growth)
        .fold(room(cache_dir)?, u64::saturating_sub))
}

/// `path`, or the nearest directory above it that this user can see.
pub fn existing(path: &Path) -> &Path {
    path.ancestors()
        .find(|above| above.exists())
        .unwrap_or(path)
}

fn held_bytes(cache_dir: &Path) -> u64 {
    let files = cache_dir.read_dir().into_iter().flatten().flatten();
    files
        .filter_map(|file| Some(file.metadata().ok()?.blocks() * 512))
        .sum()
}

/// The cache directory of this user's serving process.
pub fn cache_dir_of(pid: u32) -> Option<PathBuf> {
    let process = peers::of(&[geteuid().as_raw()]).find(|it| it.ends_with(pid.to_string()))?;
    Some(claim_of(&process)?.cache_dir)
}

fn claims() -> Vec<Claim> {
    let trusted = [0, geteuid().as_raw()];
    peers::of(&trusted)
        .filter_map(|process| claim_of(&process))
        .collect()
}

fn claim_of(process: &Path) -> Option<Claim> {
    let line = fs::read(process.join("cmdline")).ok()?;
    let words = || line.split(|&byte| byte == 0);
    (words().nth(1)? == b"serve").then_some(())?;
    let value = |flag: &str| words().find_map(|word| word.strip_prefix(flag.as_bytes()));
    let size = |flag| units::size(str::from_utf8(value(flag)?).ok()?).ok();
    Some(Claim {
        sizes: Sizes {
            ram_bytes: size("--ram-size=")?,
            disk_bytes: size("--cache-size=")?,
        },
        cache_dir: OsStr::from_bytes(value("--cache-dir=")?).into(),
        in_our_cgroup: fs::read(process.join("cgroup")).ok() == fs::read("/proc/self/cgroup").ok(),
    })
}

/// The lowest memory limit on the cgroups in `membership`, or on any above them.
fn cgroup_limit(membership: &str, table: &Table) -> Option<u64> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        for mount in &table.0 {
            let files: &[&str] = match &*mount.fstype {
                "cgroup2" if controllers.is_empty() => &["memory.max", "memory.high"],
                "cgroup" if has_memory(controllers) && has_memory(&mount.options) => {
                    &["memory.limit_in_bytes"]
                }
                _ => continue,
            };
            // A container may be shown only its own group, under another name.
            let group = Path::new(group)
                .strip_prefix(&mount.root)
                .unwrap_or(Path::new(""));
            for above in group.ancestors() {
                let read = |file| fs::read_to_string(mount.point.join(above).join(file)).ok();
                limits.extend(
                    files
                        .iter()
                        .filter_map(|file| read(file)?.trim().parse::<u64>().ok()),
                );
            }
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mount_table::Entry;

    #[test]
    fn mounts_with_no_flags_leave_most_of_the_memory_to_the_trainer() {
        let total = 512 << 30;
        assert_eq!(ram_share(total, 0), total / 8);
        let claimed = |mounts| (0..mounts).fold(0, |sum, _| sum + ram_share(total, sum));
        assert!(claimed(4) <= total / 4);
        assert!(claimed(20) <= total / 2);
    }

    #[test]
    fn a_default_ram_size_indexes_the_whole_cache_or_the_mount_is_refused() {
        let settings = crate::config::Flags::default().settings().unwrap();
        let defaults = Sizes {
            ram_bytes: 64 * MIB,
            disk_bytes: 0,
        };
        let held = Footprint {
            ram_bytes: 200 * MIB,
            disk_bytes: 5000 * MIB,
        };
        let sizes = keep_cache(&settings, &defaults, held, 512 * MIB).unwrap();
        assert_eq!((sizes.ram_bytes, sizes.disk_bytes), (200 * MIB, 5000 * MIB));
        let refusal = keep_cache(&settings, &defaults, held, 256 * MIB)
            .err()
            .unwrap();
        assert!(refusal.to_string().contains("--ram-size 200MiB"));
    }

    #[test]
    fn the_lowest_limit_above_a_cgroup_counts_in_both_versions() {
        for (fstype, controllers, file, unlimited) in [
            ("cgroup2", "", "memory.max", "max"),
            (
                "cgroup",
                "memory",
                "memory.limit_in_bytes",
                "9223372036854771712",
            ),
        ] {
            let point = tempfile::tempdir().unwrap();
            fs::create_dir_all(point.path().join("job/task")).unwrap();
            fs::write(point.path().join("job").join(file), "4096\n").unwrap();
            fs::write(point.path().join("job/task").join(file), unlimited).unwrap();
            let table = Table(vec![Entry {
                device: "0:30".into(),
                root: "/slurm".into(),
                point: point.path().into(),
                fstype: fstype.into(),
                source: fstype.into(),
                options: format!("rw,{controllers}"),
            }]);
            let membership = format!("7:cpu:/other\n4:{controllers}:/slurm/job/task\n");
            assert_eq!(cgroup_limit(&membership, &table), Some(4096));
        }
    }

    #[test]
    fn what_another_cache_will_grow_by_is_not_free() {
        let disk = tempfile::tempdir().unwrap();
        let greedy = Claim {
            sizes: Sizes {
                ram_bytes: 0,
                disk_bytes: 1 << 60,
            },
            cache_dir: disk.path().join("theirs"),
            in_our_cgroup: false,
        };
        let ours = disk.path().join("ours");
        assert!(unclaimed_disk(&ours, &[]).unwrap() > 0);
        assert_eq!(unclaimed_disk(&ours, &[greedy]).unwrap(), 0);
    }
}
