//! Nobody reads, through the mount or the control protocol, what the source would refuse them.

use crate::{harness::succeed, processes::isolated_shell};
use std::{fs, os::unix::fs::PermissionsExt, path::Path};

const USER: u32 = 54321;

/// Grants `USER` `bits` on a file whose group and others get nothing.
fn set_acl(path: &Path, bits: u16) {
    let entries = [
        (1u16, 6u16, u32::MAX),
        (2, bits, USER),
        (4, 0, u32::MAX),
        (0x10, 4, u32::MAX),
        (0x20, 4 - bits, u32::MAX),
    ];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, bits, id) in entries {
        acl.extend(
            [
                &tag.to_le_bytes()[..],
                &bits.to_le_bytes(),
                &id.to_le_bytes(),
            ]
            .concat(),
        );
    }
    rustix::fs::setxattr(
        path,
        "system.posix_acl_access",
        &acl,
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
}

/// Runs `script` with a source of differently protected files mounted for everyone, and cached.
fn with_mount(script: &str) {
    const SETUP: &str = r#"
        touch aicache && mount --bind "$AICACHE" aicache
        trap './aicache umount --lazy mount' EXIT
        denied() { if "$@"; then echo "allowed: $*" >&2; exit 1; fi; }
        as_member() { setpriv --reuid=54321 --regid=54321 --groups=777 "$@"; }
        mount_it() { ./aicache mount source mount --cache-dir cache --ram-size 8MiB --cache-size 8MiB --allow-other; }
        chgrp 777 source/group && mount_it && ./aicache warm mount && set -x
    "#;
    assert!(
        nix::unistd::geteuid().is_root(),
        "only root can act as other users"
    );
    let home = tempfile::tempdir().unwrap();
    let path = |name: &str| home.path().join("source").join(name);
    fs::create_dir_all(path("closed")).unwrap();
    for name in [
        "public",
        "private",
        "group",
        "granted",
        "barred",
        "closed/inner",
    ] {
        fs::write(path(name), name).unwrap();
    }
    let modes = [
        ("..", 0o755),
        ("", 0o755),
        ("public", 0o644),
        ("private", 0o600),
        ("group", 0o640),
        ("closed", 0o700),
        ("closed/inner", 0o644),
    ];
    for (name, mode) in modes {
        fs::set_permissions(path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    set_acl(&path("granted"), 4);
    set_acl(&path("barred"), 0);
    succeed(&mut isolated_shell(home.path(), &[SETUP, script].concat()));
}

#[test]
fn modes_groups_acls_and_parents_decide_also_for_cached_data() {
    with_mount(
        r#"
        for round in first remounted; do
            cat mount/* mount/closed/inner >/dev/null 2>&1 || true
            as_user cat mount/public mount/granted && as_member cat mount/group
            for name in private group barred closed/inner; do denied as_user cat mount/$name; done
            denied as_user ls mount/closed
            denied as_user ls cache
            ./aicache umount mount && touch source/new && mount_it
        done
        as_user cat mount/public
        chmod 600 source/public && ./aicache refresh mount && denied as_user cat mount/public
        chmod 700 source && ./aicache refresh mount && denied as_user cat mount/granted
        "#,
    );
}

#[test]
fn the_control_protocol_tells_and_does_nothing_beyond_the_callers_rights() {
    with_mount(
        r#"
        for name in private group barred closed/inner closed/absent; do
            echo $name >order
            as_user ./aicache plan mount --order order 2>&1 | grep 'none of the 1 paths'
        done
        echo group | as_member ./aicache plan mount --order - --name theirs
        echo granted | as_user ./aicache plan mount --order - --name shared-name
        echo private | ./aicache plan mount --order - --name shared-name
        [ "$(./aicache stats mount | grep -c shared-name)" = 2 ]
        [ "$(as_user ./aicache stats mount | grep -c shared-name)" = 1 ]
        as_user ./aicache warm --check mount | grep '^2 of 2 files'
        denied as_user ./aicache refresh mount/closed/inner
        denied as_user ./aicache warm --pin mount
        denied as_user ./aicache evict mount
        denied as_user ./aicache umount mount
        ./aicache warm --check mount | grep '^6 of 6 files'
        "#,
    );
}
