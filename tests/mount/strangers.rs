//! Another local user can neither block a mount nor make it smaller.

use crate::harness::{Mount, aicache, fail, is_mounted, names, succeed, wait_until};
use crate::lifecycle::small_dataset;
use crate::processes::{Task, status, within};
use crate::shutdown::STOP_LIMIT;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::geteuid;
use std::fs::{self, File, Permissions};
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::path::Path;
use std::process::Command;

const STRANGER: u32 = 54322;

/// A shell that runs `serve` with these arguments for ever. Only root can start it as someone else,
/// and it then has the name of our own processes too.
fn impostor(home: &Path, arguments: &[&str], input: File) -> Task {
    let name = if geteuid().is_root() {
        "aicache"
    } else {
        "other"
    };
    fs::set_permissions(home, Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("/bin/sh", home.join(name)).unwrap();
    fs::write(home.join("serve"), "kill -STOP $$").unwrap();
    let mut command = Command::new(home.join(name));
    command.arg("serve").args(arguments).current_dir(home);
    if geteuid().is_root() {
        command.uid(STRANGER).gid(STRANGER);
    }
    let task = Task::spawn(command.stdin(input));
    wait_until("the impostor runs", || {
        status(task.pid(), "State:").unwrap().starts_with('T')
    });
    task
}

#[track_caller]
fn succeeds_in_time(command: &mut Command) {
    let mut task = Task::spawn(command);
    within(STOP_LIMIT, &task.command.clone(), || {
        task.status().is_some()
    });
    assert!(task.has_succeeded(), "{}", task.command);
}

#[test]
fn a_lock_on_the_parent_directory_blocks_no_mount_job_or_umount() {
    let (_source, mount) = small_dataset();
    let parent = File::open(mount.scratch.path()).unwrap();
    let everything = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(&parent, FcntlArg::F_OFD_SETLK(&everything)).unwrap();
    let home = tempfile::tempdir().unwrap();
    let _stranger = impostor(home.path(), &[], parent);

    succeeds_in_time(&mut mount.command());
    assert_eq!(mount.read("a"), b"sample");
    let mut other_dataset = aicache();
    other_dataset.args(["mount", "/usr/share"]).arg(&mount.root);
    assert!(fail(other_dataset.args(["--", "true"])).contains("another dataset"));
    succeeds_in_time(&mut mount.subcommand("umount"));
    succeeds_in_time(mount.command().args(["--", "cat"]).arg(mount.path("a")));
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_process_named_like_ours_shrinks_no_default_size() {
    let (source, mount) = small_dataset();
    let home = tempfile::tempdir().unwrap();
    let cache = format!("--cache-dir={}", home.path().display());
    let claim = ["--ram-size=900TiB", "--cache-size=900TiB", &cache];
    let _stranger = impostor(home.path(), &claim, File::open("/dev/null").unwrap());
    let mut command = aicache();
    command.arg("mount").arg(source.path()).arg(&mount.root);
    succeed(command.arg("--cache-dir").arg(&mount.cache_dir));
    assert!(mount.stat("/ram/limit_bytes") > 8 << 20 && mount.stat("/disk/limit_bytes") > 0);
}

/// Reads through two mounts in turn. The second must find the first's cache.
fn keeps_its_cache(mount: &Mount) {
    for fetched in [6, 0] {
        mount.mount();
        assert_eq!(mount.read("a"), b"sample");
        assert_eq!(mount.stat("/source/fetched_bytes"), fetched);
        mount.umount();
    }
}

#[test]
fn a_lock_on_a_new_cache_directory_blocks_no_mount() {
    let (_source, mount) = small_dataset();
    fs::create_dir(&mount.cache_dir).unwrap();
    fs::set_permissions(&mount.cache_dir, Permissions::from_mode(0o755)).unwrap();
    let lock = File::open(&mount.cache_dir).unwrap();
    lock.lock().unwrap();
    keeps_its_cache(&mount);
}

#[test]
fn taking_a_users_name_in_a_shared_cache_directory_blocks_no_mount() {
    let (_source, mount) = small_dataset();
    let taken = mount.cache_dir.join(format!("aicache-{}", geteuid()));
    fs::create_dir_all(&taken).unwrap();
    fs::set_permissions(&mount.cache_dir, Permissions::from_mode(0o1777)).unwrap();
    // Only root can give it away.
    let is_taken = std::os::unix::fs::chown(&taken, Some(STRANGER), None).is_ok();
    keeps_its_cache(&mount);
    assert_eq!(names(&taken).is_empty(), is_taken);
}
