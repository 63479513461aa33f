//! Mounting, unmounting, and mounts that last as long as a command.

use crate::harness::{Mount, aicache, fail, is_mounted, names, succeed, testbed_with, wait_until};
use crate::processes::{isolated_shell, log, server, status, supervisor, through, wait_for_exit};
use aicache::testbed::{Faults, Series};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

/// A directory with one file, `a`, and a mount of it that is yet to be made.
pub fn small_dataset() -> (TempDir, Mount) {
    let source = tempfile::tempdir().unwrap();
    fs::write(source.path().join("a"), "sample").unwrap();
    let mount = Mount::prepare(source.path().to_str().unwrap(), &[]);
    (source, mount)
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

#[test]
fn a_mount_is_read_only_private_and_named_for_its_source() {
    let (source, mount) = small_dataset();
    mount.mount();
    assert_eq!(mount.read("a"), b"sample");
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let start = format!(
        "{} {} fuse.aicache ro,nosuid,nodev",
        source.path().display(),
        mount.root.display()
    );
    let line = table
        .lines()
        .find(|line| line.starts_with(&start))
        .expect(&table);
    assert!(
        line.contains("default_permissions") && !line.contains("allow_other"),
        "{line}"
    );
    assert_eq!(
        mount.cache_dir.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
    assert!(log(&mount).contains("mounted"));
}

#[test]
fn umount_returns_with_the_cache_saved_and_free() {
    let series = Series::new(100, 100_000);
    let testbed = testbed_with(&series);
    let mount = Mount::s3(&testbed, &[]);
    let order: Vec<u64> = (0..100).collect();
    mount.read_samples(&series, &order, 2);
    mount.umount();
    assert!(!is_mounted(&mount.root));
    File::open(&mount.cache_dir).unwrap().try_lock().unwrap();
    mount.mount();
    mount.read_samples(&series, &order, 2);
    assert_eq!(mount.stat("/source/fetched_bytes"), 0);
}

#[test]
fn umount_does_not_wait_for_a_hung_source() {
    let series = Series::new(50, 100_000);
    let testbed = testbed_with(&series);
    let source = tempfile::tempdir().unwrap();
    let _directory = testbed.mount_directory(source.path()).unwrap();
    let mount = Mount::directory(source.path(), &[]);
    testbed.set_faults(Faults {
        hang: true,
        prefix: series.key(49),
        ..Faults::default()
    });
    mount.plan(&series, &(0..50).collect::<Vec<_>>());
    wait_until("a call hangs", || testbed.counters().hung > 0);
    mount.umount();
    File::open(&mount.cache_dir).unwrap().try_lock().unwrap();
    testbed.set_faults(Faults::default());
}

#[test]
fn a_busy_mount_says_so_and_stays_unless_the_unmount_is_lazy() {
    let (_source, mount) = small_dataset();
    mount.mount();
    let parent = supervisor(&mount);
    let mut file = File::open(mount.path("a")).unwrap();
    assert!(fail(&mut mount.subcommand("umount")).contains("busy"));
    assert!(fail(&mut mount.command()).contains("already mounted"));
    succeed(mount.subcommand("umount").arg("--lazy"));
    assert!(!is_mounted(&mount.root));
    let mut text = String::new();
    file.read_to_string(&mut text).unwrap();
    assert_eq!(text, "sample");
    drop(file);
    wait_for_exit(parent);
    assert!(fail(&mut mount.subcommand("umount")).contains("not the mount point"));
}

#[test]
fn a_foreground_mount_logs_to_standard_error_and_unmounts_on_sigterm() {
    let (_source, mount) = small_dataset();
    let mut child = mount
        .command()
        .arg("--foreground")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("mounted")));
    let _busy = File::open(mount.path("a")).unwrap();
    kill(pid(&child), Signal::SIGTERM).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_dead_mount_is_cleared_and_not_stacked_on() {
    let (_source, mount) = small_dataset();
    mount.mount();
    for process in [supervisor(&mount), server(&mount)] {
        kill(process, Signal::SIGKILL).unwrap();
        wait_for_exit(process);
    }
    assert!(is_mounted(&mount.root) && mount.root.read_dir().is_err());
    mount.mount();
    assert_eq!(mount.read("a"), b"sample");
    mount.umount();
    assert!(!is_mounted(&mount.root));
}

#[test]
fn of_mounts_that_race_for_one_mount_point_one_wins() {
    let (_source, mount) = small_dataset();
    let racers: Vec<_> = (0..4)
        .map(|_| {
            mount
                .command()
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        })
        .collect();
    let won = racers
        .into_iter()
        .map(|mut racer| racer.wait().unwrap().success());
    assert_eq!(won.filter(|&won| won).count(), 1);
    mount.umount();
    assert!(!is_mounted(&mount.root));
}

#[test]
fn an_ordinary_user_mounts_and_nobody_else_reads() {
    const SCRIPT: &str = r#"
        as_user ./aicache mount 'so,ur\ce' mount --cache-dir cache --ram-size 8MiB >/dev/null
        as_user cat mount/a
        cat mount/a 2>/dev/null && exit 1
        as_user sh -c 'cd mount && "$OLDPWD/aicache" umount "$PWD" 2>&1' | grep -q busy
        as_user ./aicache umount mount
        ls mount
    "#;
    // Only root can become someone else, and for anyone else every other test is this one.
    if !geteuid().is_root() {
        let (_source, mount) = small_dataset();
        return assert_eq!(mount.mounted().read("a"), b"sample");
    }
    let home = tempfile::tempdir().unwrap();
    let setup = r#"
        mkdir device 'so,ur\ce' && printf sample >'so,ur\ce/a' && touch aicache && chown 54321 .
        mount -t tmpfs none device && mknod -m 666 device/fuse c 10 229
        mount --bind device/fuse /dev/fuse && mount --bind "$AICACHE" aicache
        { cat /etc/passwd; echo 'trainer:x:54321:54321::/:/bin/sh'; } >passwd
        mount --bind passwd /etc/passwd
        trap 'umount -l mount 2>/dev/null || true' EXIT
    "#;
    assert_eq!(
        succeed(&mut isolated_shell(home.path(), &[setup, SCRIPT].concat())),
        "sample"
    );
}

#[test]
fn a_command_gets_the_mount_and_gives_its_exit_status() {
    let (_source, mount) = small_dataset();
    let job = |script: &str| {
        let output = mount
            .command()
            .args(["--", "sh", "-c", script])
            .arg(&mount.root)
            .output();
        assert!(!is_mounted(&mount.root));
        File::open(&mount.cache_dir).unwrap().try_lock().unwrap();
        output.unwrap()
    };
    let output = job("cat $0/a; exit 7");
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(7), &b"sample"[..])
    );
    assert_eq!(job("kill -KILL $$").status.code(), Some(137));
    let missing = mount
        .command()
        .args(["--", "/no/such/program"])
        .output()
        .unwrap();
    assert_eq!(missing.status.code(), Some(127));
    assert!(!is_mounted(&mount.root));
}

/// A task that reads the mount when its input is closed or SIGTERM comes, and then ends.
fn start_task(mount: &Mount) -> Child {
    let script = "trap 'cat $0/a; exit 3' TERM; echo; read line; cat $0/a";
    let mut command = mount.command();
    command.args(["--", "bash", "-c", script]).arg(&mount.root);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

fn wait_until_running(task: &mut Child) {
    task.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
}

#[test]
fn tasks_share_one_mount_which_goes_with_the_last() {
    let (_source, mount) = small_dataset();
    let mut tasks: Vec<_> = (0..4).map(|_| start_task(&mount)).collect();
    tasks.iter_mut().for_each(wait_until_running);
    let mut other = aicache();
    other
        .args(["mount", "/usr/share"])
        .arg(&mount.root)
        .args(["--", "true"]);
    assert!(fail(&mut other).contains("another dataset"));
    for task in tasks {
        assert_eq!(task.wait_with_output().unwrap().stdout, b"sample");
    }
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_signal_to_every_process_of_a_job_leaves_the_command_its_data() {
    let (_source, mount) = small_dataset();
    let mut task = start_task(&mount);
    wait_until_running(&mut task);
    let _input = task.stdin.take();
    let daemons = [supervisor(&mount), server(&mount)];
    for signal in [Signal::SIGUSR1, Signal::SIGTERM] {
        daemons
            .iter()
            .for_each(|&daemon| kill(daemon, signal).unwrap());
    }
    kill(pid(&task), Signal::SIGTERM).unwrap();
    let output = task.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(3), &b"sample"[..])
    );
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_job_that_is_killed_leaves_nothing_mounted() {
    let (_source, mount) = small_dataset();
    let mut task = start_task(&mount);
    wait_until_running(&mut task);
    let parent = supervisor(&mount);
    task.kill().unwrap();
    task.wait().unwrap();
    wait_for_exit(parent);
    assert!(!is_mounted(&mount.root));
}

#[test]
fn a_command_leaves_a_mount_that_it_did_not_make() {
    let (_source, mount) = small_dataset();
    mount.mount();
    succeed(mount.command().args(["--", "true"]));
    assert_eq!(names(&mount.root), ["a"]);
}

#[test]
fn a_background_mount_keeps_nothing_of_its_callers_open() {
    let (_source, mount) = small_dataset();
    let lock = mount.scratch_file("lock", "");
    let leading = [lock.to_str().unwrap(), env!("CARGO_BIN_EXE_aicache")];
    succeed(&mut through("flock", &leading, &mount.command()));
    succeed(
        Command::new("flock")
            .arg("--nonblock")
            .arg(&lock)
            .arg("true"),
    );
}

#[test]
fn a_command_keeps_its_launchers_descriptors_and_cores_and_the_mount_gets_every_core() {
    let (_source, mount) = small_dataset();
    let cores = |pid| status(pid, "Cpus_allowed_list:").unwrap();
    let all = cores(Pid::this());
    let one = all.split([',', '-']).next().unwrap();
    let launcher = format!("exec taskset -c {one} \"$@\" 3>&1");
    let leading = ["-c", &launcher, "sh", env!("CARGO_BIN_EXE_aicache")];
    let mut command = through("sh", &leading, &mount.command());
    command.args(["--", "sh", "-c", "echo >&3; read line"]);
    let mut task = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until_running(&mut task);
    assert_eq!(cores(pid(&task)), one);
    assert!(all == one || cores(server(&mount)) != one);
    task.wait().unwrap();
}

#[test]
fn a_task_ends_even_if_the_supervisor_was_killed() {
    let (_source, mount) = small_dataset();
    let mut task = start_task(&mount);
    wait_until_running(&mut task);
    kill(supervisor(&mount), Signal::SIGKILL).unwrap();
    assert_eq!(task.wait_with_output().unwrap().stdout, b"sample");
}

#[test]
fn a_command_gets_rare_signals_and_is_waited_for_even_with_sigchld_ignored() {
    let (_source, mount) = small_dataset();
    let script =
        r#"trap 'cat "$0/a"; exit 0' XCPU; kill -XCPU $PPID; while sleep 0.05; do :; done"#;
    let mut command = mount.command();
    command
        .args(["--", "env", "--default-signal=CHLD", "sh", "-c", script])
        .arg(&mount.root);
    assert_eq!(
        succeed(&mut through(
            "env",
            &["--ignore-signal=CHLD", env!("CARGO_BIN_EXE_aicache")],
            &command
        )),
        "sample"
    );
}
