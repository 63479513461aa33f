//! What an operator uses: the doctor, the fstab helper, and the reports to systemd.

use crate::harness::{Mount, aicache, fail, is_mounted, succeed, testbed_with, wait_until};
use crate::lifecycle::small_dataset;
use crate::processes::{isolated_shell, refused};
use aicache::testbed::{BUCKET, Faults, REGION, Series};
use std::os::unix::{net::UnixDatagram, process::CommandExt};
use std::process::{Command, Stdio};
use std::time::Duration;

/// The doctor's failures. It must exit with one if, and only if, it shows any.
fn failures(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("kernel"), "{text}");
    let failed: Vec<_> = text
        .lines()
        .filter(|line| line.starts_with("FAIL"))
        .map(String::from)
        .collect();
    assert_eq!(failed.is_empty(), output.status.success());
    failed
}

#[test]
fn the_doctor_tries_the_credentials_and_the_cache_disk_before_a_mount() {
    let testbed = testbed_with(&Series::new(1, 1));
    let cache = tempfile::tempdir().unwrap();
    let doctor = |cache: &std::path::Path| {
        let mut command = aicache();
        command.args([
            "doctor",
            "--source",
            &format!("s3://{BUCKET}"),
            "--region",
            REGION,
        ]);
        failures(
            command
                .args(["--endpoint-url", &testbed.endpoint(), "--cache-dir"])
                .arg(cache),
        )
    };
    assert_eq!(doctor(cache.path()), [""; 0]);
    assert!(doctor("/dev/null/cache".as_ref())[0].contains("--cache-dir"));
    testbed.require_access_key("another");
    assert!(doctor(cache.path())[0].contains("credentials"));
}

#[test]
fn the_doctor_checks_a_config_file_and_mounts_nothing() {
    let (source, mount) = small_dataset();
    let doctor = |cache: &str| {
        let text = format!(
            "source = {:?}\nmountpoint = 'mount'\ncache-dir = '{cache}'",
            source.path()
        );
        failures(
            aicache()
                .args(["doctor", "--config"])
                .arg(mount.scratch_file("a.toml", text)),
        )
    };
    assert_eq!(doctor("cache"), [""; 0]);
    assert!(doctor("mount/cache")[0].contains("inside the mount"));
    assert!(!is_mounted(&mount.root) && !mount.cache_dir.exists());
}

#[test]
fn the_doctor_sees_a_running_mount_lose_its_source() {
    let series = Series::new(4, 1000);
    let testbed = testbed_with(&series);
    let mount = Mount::prepare_s3(&testbed, "", &[]);
    assert!(failures(&mut mount.subcommand("doctor"))[0].contains("not in an aicache mount"));
    mount.mount();
    assert_eq!(failures(&mut mount.subcommand("doctor")), [""; 0]);
    testbed.set_faults(Faults {
        down: true,
        ..Faults::default()
    });
    let mut reader = Command::new("cat")
        .arg(mount.path(series.key(0)))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the doctor says so", || {
        failures(&mut mount.subcommand("doctor"))
            .concat()
            .contains("only cached files")
    });
    testbed.set_faults(Faults::default());
    assert!(reader.wait().unwrap().success());
}

#[test]
fn the_doctor_fails_an_idle_mount_whose_source_has_gone() {
    let testbed = testbed_with(&Series::new(1, 1));
    let mount = Mount::s3(&testbed, &[]);
    testbed.set_faults(Faults {
        down: true,
        ..Faults::default()
    });
    assert!(failures(&mut mount.subcommand("doctor"))[0].contains("only cached files"));
}

#[test]
fn the_doctor_fails_a_source_that_is_empty_though_its_cache_knows_files() {
    let (source, mount) = small_dataset();
    let before_a_mount = |cache: &std::path::Path| {
        let mut command = aicache();
        command.args(["doctor", "--source"]).arg(source.path());
        failures(command.arg("--cache-dir").arg(cache)).concat()
    };
    mount.mount();
    assert_eq!(mount.read("a"), b"sample");
    std::fs::remove_file(source.path().join("a")).unwrap();
    assert!(failures(&mut mount.subcommand("doctor"))[0].contains("is empty"));
    mount.umount();
    assert!(before_a_mount(&mount.cache_dir).contains("the cache knows files"));
    assert_eq!(before_a_mount(&mount.cache_dir.with_extension("new")), "");
}

#[test]
fn the_doctor_fails_a_source_in_fstab_that_is_not_mounted() {
    const SCRIPT: &str = r#"
        mkdir etc 'n fs' && mount --bind etc /etc
        printf '%s\n' "server:/export $PWD/n\\040fs/ nfs noauto 0 0" >/etc/fstab
        "$AICACHE" doctor --source 'n fs' --cache-dir cache && exit 1
        mount -t tmpfs none 'n fs'
        "$AICACHE" doctor --source 'n fs' --cache-dir cache
    "#;
    let home = tempfile::tempdir().unwrap();
    let report = succeed(&mut isolated_shell(home.path(), SCRIPT));
    assert!(
        report.contains("is in /etc/fstab but is not mounted"),
        "{report}"
    );
}

#[test]
fn the_umount_helper_takes_every_mix_of_the_switches_of_umount() {
    let (_source, mount) = small_dataset();
    for (switches, still_reads) in [
        ("-l", true),
        ("-f", false),
        ("-l -f", false),
        ("-nlfvr", false),
    ] {
        mount.mount();
        let inside = std::fs::File::open(mount.path("a")).unwrap();
        succeed(
            aicache()
                .arg0("umount.fuse.aicache")
                .arg(&mount.root)
                .args(switches.split(' ')),
        );
        assert!(!is_mounted(&mount.root));
        assert_eq!(
            std::io::read_to_string(inside).is_ok(),
            still_reads,
            "{switches}"
        );
    }
}

#[test]
fn the_options_of_an_fstab_line_are_the_flags() {
    let (source, mount) = small_dataset();
    let helper = |options: &str| {
        let mut command = aicache();
        command
            .arg0("/sbin/mount.fuse.aicache")
            .arg(source.path())
            .arg(&mount.root);
        command
            .args(["-n", "-v", "-o", options])
            .current_dir(mount.scratch.path());
        command
    };
    refused(
        &mut helper("rw,cache_sise=1GB"),
        &mount.root,
        "unknown key `cache_sise`",
    );
    mount.scratch_file("a.toml", "cache-dir = 'cache'\nram-size = '16MiB'");
    succeed(&mut helper(
        "rw,_netdev,x-systemd.after=a,config=a.toml,ram_size=24MiB",
    ));
    assert_eq!(mount.stat("/ram/limit_bytes"), 24 << 20);
    succeed(aicache().arg0("umount.fuse.aicache").arg(&mount.root));
    assert!(fail(&mut mount.subcommand("umount")).contains("not the mount point"));
}

#[test]
fn systemd_hears_that_a_mount_is_ready_healthy_and_stopping() {
    let (_source, mount) = small_dataset();
    let path = mount.scratch.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(90)))
        .unwrap();
    let hear = |state: &str| {
        let mut message = [0; 64];
        while systemd
            .recv(&mut message)
            .map(|length| &message[..length])
            .unwrap()
            != state.as_bytes()
        {}
    };
    let mut command = mount.command();
    command
        .arg("--foreground")
        .env("NOTIFY_SOCKET", path)
        .stderr(Stdio::null());
    let mut service = command.spawn().unwrap();
    hear("READY=1");
    assert_eq!(mount.read("a"), b"sample");
    hear("WATCHDOG=1");
    mount.umount();
    hear("STOPPING=1");
    assert!(service.wait().unwrap().success());
}

#[test]
fn every_command_and_helper_has_a_man_page_and_no_hidden_one_is_offered() {
    let share = tempfile::tempdir().unwrap();
    succeed(aicache().arg("manual").arg(share.path()));
    let read = |path| std::fs::read_to_string(share.path().join(path)).unwrap();
    assert!(read("man/man1/aicache-mount.1").contains(r"\-\-cache\-size"));
    assert!(read("man/man8/mount.aicache.8").contains("fstab"));
    let completions = read("bash-completion/completions/aicache.bash");
    assert!(completions.contains("--ram-size") && !completions.contains("supervise"));
}

/// As under Kubernetes: the daemon's pod propagates both ways, and the trainer's only from the node.
#[test]
fn a_mount_made_in_one_pod_reaches_another_and_comes_back_after_the_first_is_killed() {
    const SCRIPT: &str = r#"
        mkdir node pod trainer && mount -t tmpfs none node && mount --make-shared node
        mkfifo ask answer && exec 3<>ask 4<>answer
        unshare --mount --propagation slave sh -c 'mount --rbind node trainer; echo ready
            while read -r _; do echo "$({ stat -fc "" trainer/data && cat trainer/data/a; } 2>&1 | tr -d "\n")"; done' <&3 >&4 2>&4 &
        trainer=$! daemon=
        trap 'kill -KILL $trainer $daemon' EXIT
        read -r _ <&4
        trainer_sees() {
            for _ in $(seq 900); do
                echo >&3 && read -r line <&4
                case $line in *"$1"*) echo "$1" && return ;; esac
                sleep 0.1
            done
            exit 1
        }
        for _ in 1 2; do
            unshare --mount --propagation unchanged --pid --kill-child --mount-proc sh -c '
                mount --rbind node pod
                exec "$AICACHE" mount "$0" pod/data --foreground --allow-other --cache-dir cache \
                    --ram-size 8MiB --cache-size 0' "$0" &
            daemon=$!
            trainer_sees sample
            kill -KILL $daemon && daemon=
            trainer_sees 'not connected'
        done
        grep -c "$PWD/node/data" /proc/self/mounts
    "#;
    let (source, mount) = small_dataset();
    let mut shell = isolated_shell(mount.scratch.path(), SCRIPT);
    let seen = succeed(shell.arg(source.path()).env("LC_ALL", "C"));
    assert_eq!(seen, "sample\nnot connected\nsample\nnot connected\n1\n");
}
