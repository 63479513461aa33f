//! The scripts that the package ships for systemd and Slurm, with stand-ins for those two.

use crate::harness::succeed;
use crate::processes::isolated_shell;
use std::time::{Duration, Instant};

/// Runs `script` with an /etc/aicache and a /run of its own, and the package's files in `$SHIPPED`.
fn on_a_node(script: &str) -> String {
    const NODE: &str = r#"
        mkdir -p etc/aicache bin && ln -s "$AICACHE" bin/aicache && PATH=$PWD/bin:$PATH
        mount -t tmpfs none /run && mount --bind etc /etc
        printf 'source = "/nfs/a b"\nmountpoint = "/mnt/data"\n' | tee /etc/aicache/a.toml >/etc/aicache/b.toml
    "#;
    let home = tempfile::tempdir().unwrap();
    let mut shell = isolated_shell(home.path(), &[NODE, script].concat());
    succeed(shell.env("SHIPPED", concat!(env!("CARGO_MANIFEST_DIR"), "/packaging")))
}

#[test]
fn a_unit_and_its_warm_up_can_be_given_a_user() {
    let units = on_a_node(
        r#"
        echo 'AICACHE_USER="trainer"' >/etc/aicache/a.env
        "$SHIPPED/systemd/aicache-generator" units
        cd units && grep -r . .
    "#,
    );
    for line in [
        r#"./aicache@a.service.d/mounts.conf:RequiresMountsFor="/nfs/a b""#,
        "./aicache@a.service.d/user.conf:User=trainer",
        "./aicache-warm@a.service.d/user.conf:User=trainer",
        r#"./aicache@b.service.d/mounts.conf:RequiresMountsFor="/mnt""#,
    ] {
        assert!(units.lines().any(|it| it == line), "{units}");
    }
    assert!(units.contains(r#"' "/mnt/data" trainer"#), "{units}");
    assert!(!units.contains("b.service.d/user.conf"), "{units}");
}

#[test]
fn the_prolog_starts_every_mount_and_ends_in_time_though_none_comes_up() {
    let start = Instant::now();
    let calls = on_a_node(
        r#"
        printf '%s\n' '#!/bin/sh' 'echo "$*" >>/run/calls' \
            'case $* in "start aicache@"*) exec sleep 60 ;; esac' >bin/systemctl
        chmod +x bin/systemctl && ln -s /bin/true bin/logger
        mount --bind bin /usr/sbin
        echo AICACHE_PROLOG_SECONDS=2 >/etc/aicache/slurm.conf
        SLURM_JOB_ID=7 SLURM_JOB_COMMENT=aicache=a,b "$SHIPPED/slurm/prolog"
        grep -e --no-block /run/calls | sort
        stat -c %a /run/aicache-slurm && ls /run/aicache-slurm/b
    "#,
    );
    assert!(start.elapsed() < Duration::from_secs(10));
    assert_eq!(
        calls,
        "start --no-block aicache@a\nstart --no-block aicache@b\n700\njob-7\nstarted\n"
    );
}
