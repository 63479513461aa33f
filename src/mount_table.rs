//! What is mounted where, learned without touching any mount, since it may be dead or hung.

use anyhow::{Context, Result};
use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

pub const FSTYPE: &str = "fuse.aicache";

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// `major:minor`, which a mount shares only with its bind mounts.
    pub device: String,
    /// The directory of the filesystem that shows at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub fstype: String,
    pub source: String,
    pub options: String,
}

impl Entry {
    pub fn is_fuse(&self) -> bool {
        self.fstype == "fuse" || self.fstype.starts_with("fuse.")
    }

    /// The user who made a FUSE mount.
    pub fn owner(&self) -> Option<u32> {
        let mut options = self.options.split(',');
        options.find_map(|option| option.strip_prefix("user_id=")?.parse().ok())
    }

    /// FUSE counts, but for the root filesystem of a rootless container.
    pub fn is_remote(&self) -> bool {
        const REMOTE: &str = "9p afs beegfs ceph cifs gfs2 gpfs lustre nfs nfs4 ocfs2 panfs pvfs2 \
                              smb3 virtiofs wekafs";
        REMOTE.split(' ').any(|name| name == self.fstype)
            || self.is_fuse() && !self.fstype.contains("overlay")
    }

    /// Whether it may make inode numbers up, so that an unchanged file gets another.
    pub fn may_renumber(&self) -> bool {
        self.is_fuse() || matches!(&*self.fstype, "9p" | "cifs" | "smb3" | "vfat" | "exfat")
    }

    pub fn is_memory(&self) -> bool {
        matches!(&*self.fstype, "tmpfs" | "ramfs")
    }
}

pub struct Table(pub Vec<Entry>);

impl Table {
    pub fn read() -> Result<Self> {
        let text = std::fs::read("/proc/self/mountinfo").context("cannot read the mount table")?;
        let lines = text.split(|&byte| byte == b'\n');
        Ok(Self(lines.filter_map(parse_line).collect()))
    }

    /// The topmost mount whose mount point is `path`, which must be resolved.
    pub fn at(&self, path: &Path) -> Option<&Entry> {
        self.0.iter().rev().find(|entry| entry.point == path)
    }

    /// The mount that `path` lies in.
    pub fn holding(&self, path: &Path) -> Option<&Entry> {
        path.ancestors().find_map(|ancestor| self.at(ancestor))
    }
}

/// The mount points that /etc/fstab names.
pub fn fstab_points() -> Vec<PathBuf> {
    let text = std::fs::read("/etc/fstab").unwrap_or_default();
    let point = |line: &[u8]| {
        let mut fields = line
            .split(u8::is_ascii_whitespace)
            .filter(|it| !it.is_empty());
        fields.next().filter(|source| !source.starts_with(b"#"))?;
        let point = PathBuf::from(unescape(fields.next()?));
        // No link is followed, since any of these filesystems may be hung.
        point.is_absolute().then_some(point)
    };
    text.split(|&byte| byte == b'\n')
        .filter_map(point)
        .collect()
}

fn parse_line(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let separator = fields.iter().position(|&field| field == b"-")?;
    let field = |index: usize| fields.get(index).map(|field| unescape(field));
    let text = |index| Some(field(index)?.to_string_lossy().into_owned());
    Some(Entry {
        device: text(2)?,
        root: field(3)?.into(),
        point: field(4)?.into(),
        fstype: text(separator + 1)?,
        source: text(separator + 2)?,
        options: text(separator + 3)?,
    })
}

/// The kernel writes white space and the backslash itself as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> OsString {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = rest.get(..3).filter(|_| *first == b'\\');
        let escaped =
            digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_lies_in_the_topmost_mount_above_it() {
        let lines = [
            r"20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw",
            r"21 20 0:40 / /my\040home rw - autofs auto rw",
            r"22 21 0:41 /u /my\040home rw shared:2 master:1 - nfs4 server:/u rw,vers=4.2",
        ];
        let table = Table(
            lines
                .iter()
                .filter_map(|line| parse_line(line.as_bytes()))
                .collect(),
        );
        let remote = |path: &str| table.holding(Path::new(path)).unwrap().is_remote();
        assert!(remote("/my home/.cache"));
        assert!(!remote("/my homework"));
    }
}
