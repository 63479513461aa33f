//! What a caller of the control protocol may see, by the rules that the kernel applies to reads.

use super::{Catalog, FileId};
use crate::source::{Attrs, Kind};

pub(super) const READ: u16 = 4;
pub(super) const SEARCH: u16 = 1;

// The tags of POSIX ACL entries, from <linux/posix_acl.h>.
const ACL_USER: u16 = 0x02;
const ACL_GROUP_OBJ: u16 = 0x04;
const ACL_GROUP: u16 = 0x08;

#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    /// The primary group and the supplementary ones.
    pub groups: Vec<u32>,
    /// Root or the mounting user, who can ask the source whatever the daemon can.
    pub is_operator: bool,
}

/// What a request says about who made it.
#[derive(Clone, Copy, Debug)]
pub struct Requester {
    pub uid: u32,
    pub gid: u32,
    pub thread: u32,
}

impl Requester {
    pub const fn root(thread: u32) -> Self {
        let (uid, gid) = (0, 0);
        Self { uid, gid, thread }
    }

    /// A thread that cannot be seen from here has only its primary group.
    pub fn caller(self) -> Caller {
        if self.uid == 0 || self.uid == nix::unistd::geteuid().as_raw() {
            return Caller::operator(self.uid);
        }
        let groups = crate::sys::process::status_field(self.thread, "Groups").unwrap_or_default();
        let groups = groups
            .split_whitespace()
            .filter_map(|group| group.parse().ok());
        Caller {
            uid: self.uid,
            groups: groups.chain([self.gid]).collect(),
            is_operator: false,
        }
    }
}

impl Caller {
    pub fn operator(uid: u32) -> Self {
        Self {
            uid,
            groups: Vec::new(),
            is_operator: true,
        }
    }

    pub(super) fn may(&self, attrs: &Attrs, wanted: u16) -> bool {
        let grants = |bits: u16| bits & wanted == wanted;
        if self.uid == attrs.uid {
            return grants(attrs.mode >> 6);
        }
        // With an ACL, the mode's group bits are the mask over every named user and group.
        let mask = attrs.mode >> 3;
        // Linux does not look at an ACL whose mask is empty.
        let acl = attrs.extra.get(4..).filter(|_| mask & 0o7 != 0);
        let (entries, _) = acl.unwrap_or_default().as_chunks::<8>();
        let mut by_group = (entries.is_empty() && self.groups.contains(&attrs.gid)).then_some(mask);
        for &[t0, t1, p0, p1, id @ ..] in entries {
            let (bits, id) = (u16::from_le_bytes([p0, p1]) & mask, u32::from_le_bytes(id));
            let group = match u16::from_le_bytes([t0, t1]) {
                ACL_USER if id == self.uid => return grants(bits),
                ACL_GROUP_OBJ => attrs.gid,
                ACL_GROUP => id,
                _ => continue,
            };
            if self.groups.contains(&group) && !by_group.is_some_and(grants) {
                by_group = Some(bits);
            }
        }
        grants(by_group.unwrap_or(attrs.mode))
    }
}

impl Catalog {
    pub(super) fn permits(&self, caller: &Caller, id: FileId, wanted: u16) -> bool {
        caller.is_operator
            || self
                .shown(id)
                .is_some_and(|attrs| caller.may(&attrs, wanted))
    }

    /// Whether `caller` may read a file, or list and enter a directory.
    pub fn may_read(&self, caller: &Caller, id: FileId) -> bool {
        match self.nodes.kind(id) {
            Kind::Directory => self.permits(caller, id, READ | SEARCH),
            _ => self.permits(caller, id, READ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(mode: u16, acl: &[(u16, u16, u32)]) -> Attrs {
        let entry = |&(tag, bits, id): &(u16, u16, u32)| {
            [
                &tag.to_le_bytes()[..],
                &bits.to_le_bytes(),
                &id.to_le_bytes(),
            ]
            .concat()
        };
        let header = 2u32.to_le_bytes().into_iter().filter(|_| !acl.is_empty());
        Attrs {
            mode,
            uid: 1,
            gid: 10,
            extra: header.chain(acl.iter().flat_map(entry)).collect(),
            ..Attrs::default()
        }
    }

    #[test]
    fn modes_groups_and_acls_decide_as_in_the_kernel() {
        let may = |uid, group, attrs: &Attrs| {
            let (groups, is_operator) = (vec![group], false);
            Caller {
                uid,
                groups,
                is_operator,
            }
            .may(attrs, READ)
        };
        assert!(may(1, 0, &file(0o400, &[])) && !may(1, 10, &file(0o044, &[])));
        assert!(may(2, 10, &file(0o040, &[])) && !may(2, 10, &file(0o604, &[])));
        assert!(may(2, 11, &file(0o004, &[])) && !may(2, 11, &file(0o660, &[])));
        let acl = [
            (ACL_USER, 4, 2),
            (ACL_USER, 0, 3),
            (ACL_GROUP_OBJ, 0, 0),
            (ACL_GROUP, 4, 12),
        ];
        assert!(may(2, 0, &file(0o640, &acl)) && !may(2, 0, &file(0o610, &acl)));
        assert!(!may(3, 12, &file(0o644, &acl)) && !may(4, 10, &file(0o644, &acl)));
        assert!(may(3, 12, &file(0o604, &acl)) && !may(3, 10, &file(0o604, &acl)));
        assert!(may(4, 12, &file(0o640, &acl)) && !may(4, 13, &file(0o640, &acl)));
    }
}
