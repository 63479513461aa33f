//! Puts a file's access rules in a form that the kernel can apply to other users.
//!
//! The result never allows what the source would refuse. A rule that cannot be mirrored leaves the
//! file to its owner.

use super::inode::Status;
use crate::source::{Attrs, Error, Result};
use rustix::{
    fs::{AtFlags, Mode, OFlags, getxattr},
    io::Errno,
};
use std::{
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

const GROUP: u16 = 0o070;
const OTHERS: u16 = 0o007;

pub fn mirror(file: &OwnedFd, attrs: &mut Attrs) -> Result<()> {
    let rules = attribute(file, "system.posix_acl_access")
        .and_then(|posix| Ok((posix, attribute(file, "system.nfs4_acl")?)));
    match rules {
        Ok((posix, nfs4)) if nfs4.is_empty() || mode_suffices(&nfs4, attrs.mode) == Some(true) => {
            attrs.extra = posix;
        }
        // Some FUSE filesystems answer every such question with `EIO`.
        Err(error) if error.is_transient() && attrs.inode.is_none_or(|it| it.is_stable) => {
            return Err(Error::Unavailable(format!("cannot read an ACL: {error}")));
        }
        _ => withhold(attrs, GROUP | OTHERS),
    }
    Ok(())
}

/// The mount leaves out the directories above the source, so its root carries their rules too.
pub fn mirror_ancestors(root: &Path, attrs: &mut Attrs, sync: AtFlags) -> Result<()> {
    let root = root
        .canonicalize()
        .map_err(|error| Error::Unavailable(error.to_string()))?;
    for path in root.ancestors().skip(1) {
        let directory = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let mut above = Status::of(&directory, sync)?.attrs;
        // It may lie on the same filesystem.
        above.inode = attrs.inode;
        mirror(&directory, &mut above)?;
        restrict_to(&above, attrs, nix::unistd::geteuid().as_raw());
    }
    Ok(())
}

/// Takes away from `attrs` the rights of everyone who may be unable to search `above`.
/// The `daemon` user has just passed it.
fn restrict_to(above: &Attrs, attrs: &mut Attrs, daemon: u32) {
    let owner_passes = above.mode & 0o100 != 0 || above.uid == 0;
    if owner_passes && grants_everyone(above, 0o1) {
        return;
    }
    let is_plain = above.extra.is_empty() && attrs.extra.is_empty();
    let group_passes = owner_passes && is_plain && above.mode & 0o010 != 0;
    withhold(
        attrs,
        if group_passes && above.gid == attrs.gid {
            OTHERS
        } else {
            GROUP | OTHERS
        },
    );
    let is_above_too = owner_passes && attrs.uid == above.uid;
    if !is_above_too && ![0, daemon].contains(&attrs.uid) {
        // Its owner now gets in as a member of the group, if at all, and with no more rights.
        attrs.mode &= !GROUP | attrs.mode >> 3;
        (attrs.uid, attrs.mode) = (daemon, attrs.mode | 0o500);
    }
}

/// Whether every user but the owner has `right`, one of the three bits of a mode.
pub fn grants_everyone(attrs: &Attrs, right: u16) -> bool {
    // After its header, a POSIX ACL has entries of a tag, rights and an id.
    let mut entries = attrs.extra.get(4..).unwrap_or_default().chunks_exact(8);
    let both = right << 3 | right;
    attrs.mode & both == both && entries.all(|entry| u16::from(entry[2]) & right != 0)
}

fn withhold(attrs: &mut Attrs, rights: u16) {
    attrs.mode &= !rights;
    attrs.extra.clear();
}

/// An extended attribute, or nothing if the file has none.
fn attribute(file: &OwnedFd, name: &str) -> Result<Vec<u8>> {
    // `fgetxattr` refuses an `O_PATH` descriptor.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    for capacity in [1 << 10, 1 << 16] {
        let mut value = vec![0; capacity];
        match getxattr(&path, name, &mut value[..]) {
            Ok(length) => return Ok(value[..length].into()),
            Err(Errno::NODATA | Errno::NOTSUP) => return Ok(Vec::new()),
            Err(Errno::RANGE) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Err(Error::Failed(format!("{name} is too long")))
}

/// Whether an NFSv4 ACL (RFC 7530, section 6.2.1) names nobody but the owner, the group and
/// everyone, and lets them read and search wherever `mode` does. Nothing if it is malformed.
pub fn mode_suffices(mut acl: &[u8], mode: u16) -> Option<bool> {
    const ALLOW: u32 = 0;
    const DENY: u32 = 1;
    const INHERIT_ONLY: u32 = 0x8;
    const READ_DATA: u32 = 0x1;
    const EXECUTE: u32 = 0x20;
    fn word(acl: &mut &[u8]) -> Option<u32> {
        Some(u32::from_be_bytes(acl.split_off(..4)?.try_into().ok()?))
    }
    let (mut allowed, mut denied) = (0, 0);
    for _ in 0..word(&mut acl)? {
        let (kind, flags, mask) = (word(&mut acl)?, word(&mut acl)?, word(&mut acl)?);
        let length = word(&mut acl)? as usize;
        let who = &acl.split_off(..length.next_multiple_of(4))?[..length];
        if flags & INHERIT_ONLY != 0 || !matches!(kind, ALLOW | DENY) {
            continue;
        }
        let classes = match who {
            b"OWNER@" => 0,
            b"GROUP@" => 0o010,
            b"EVERYONE@" => 0o011,
            _ => return Some(false),
        };
        let rights =
            classes * (4 * u16::from(mask & READ_DATA != 0) + u16::from(mask & EXECUTE != 0));
        // The first entry that mentions a right decides it.
        match kind {
            ALLOW => allowed |= rights & !denied,
            _ => denied |= rights,
        }
    }
    Some(mode & 0o055 & !allowed == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nfs4(entries: &[(u32, u32, u32, &str)]) -> Vec<u8> {
        let mut acl = (entries.len() as u32).to_be_bytes().to_vec();
        for &(kind, flags, mask, who) in entries {
            acl.extend(
                [kind, flags, mask, who.len() as u32]
                    .map(u32::to_be_bytes)
                    .as_flattened(),
            );
            acl.extend(who.bytes());
            acl.resize(acl.len().next_multiple_of(4), 0);
        }
        acl
    }

    #[test]
    fn an_nfs4_acl_is_mirrored_only_where_the_mode_says_as_much() {
        let everyone = (0, 0, 0x1, "EVERYONE@");
        let suffices = |entries: &[_], mode| mode_suffices(&nfs4(entries), mode);
        assert_eq!(
            suffices(&[(0, 0, 0x3, "OWNER@"), everyone], 0o644),
            Some(true)
        );
        assert_eq!(
            suffices(&[(1, 0x8, 0x1, "eve@lab"), everyone], 0o644),
            Some(true)
        );
        assert_eq!(
            suffices(&[everyone, (1, 0, 0x1, "GROUP@")], 0o644),
            Some(true)
        );
        assert_eq!(
            suffices(&[(1, 0, 0x1, "GROUP@"), everyone], 0o644),
            Some(false)
        );
        assert_eq!(
            suffices(&[(1, 0, 0x1, "eve@lab"), everyone], 0o644),
            Some(false)
        );
        assert_eq!(suffices(&[everyone], 0o755), Some(false));
        let whole = nfs4(&[everyone]);
        assert!((0..whole.len()).all(|cut| mode_suffices(&whole[..cut], 0o644).is_none()));
    }
}
