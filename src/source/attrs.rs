//! What a source says about one name.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    File,
    Directory,
    Symlink,
}

/// Bytes that change whenever a file's content does. Only the backend that made them reads them.
/// They are stored for every file, so they are short: an MD5 ETag takes 17 bytes, not 34.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version(pub Vec<u8>);

/// The attributes of one version of one path. Object stores leave the owner and mode at zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attrs {
    pub kind: Kind,
    pub size: u64,
    pub mtime_ns: i64,
    pub ctime_ns: i64,
    /// Permission bits alone.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub version: Version,
    /// A symlink's target. For other kinds, the `system.posix_acl_access` attribute, if any.
    pub extra: Vec<u8>,
    /// None for an object, and for attributes that come from saved names or a snapshot.
    #[serde(skip)]
    pub inode: Option<Inode>,
}

/// Which file of a directory source this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub number: u64,
    /// False on a filesystem that may give an unchanged file another number.
    pub is_stable: bool,
    /// Whether it is a file with other links, or one on Lustre. Either can move its ctime unseen.
    #[serde(skip)]
    pub may_be_linked_or_migrated: bool,
}

impl Inode {
    /// The version of this file when it has these times. The device number is left out, since it
    /// changes when a network filesystem is mounted again.
    pub fn version(self, mtime_ns: i64, ctime_ns: i64) -> Version {
        let identity = [self.number as i64, mtime_ns, ctime_ns].map(i64::to_le_bytes);
        Version(blake3::hash(identity.as_flattened()).as_bytes()[..8].into())
    }
}

/// How the attributes of a name at a directory source compare with `earlier` ones.
impl Attrs {
    pub fn is_same_inode(&self, earlier: &Self) -> bool {
        self.inode.is_some_and(|inode| match earlier.inode {
            Some(before) => before.number == inode.number,
            None => inode.version(earlier.mtime_ns, earlier.ctime_ns) == earlier.version,
        })
    }

    pub fn has_same_size_and_times(&self, earlier: &Self) -> bool {
        (self.size, self.mtime_ns, self.ctime_ns)
            == (earlier.size, earlier.mtime_ns, earlier.ctime_ns)
    }

    /// Whether nothing but a meaningless inode number can differ.
    pub fn is_renumbered(&self, earlier: &Self) -> bool {
        self.inode.is_some_and(|inode| !inode.is_stable) && self.has_same_size_and_times(earlier)
    }

    /// Whether only the ctime says that the content may differ. That is what `chmod`, `chown`, a
    /// link and a rename leave, but also a rewrite that puts the mtime back.
    pub fn differs_in_ctime_alone(&self, earlier: &Self) -> bool {
        self.is_same_inode(earlier)
            && (self.size, self.mtime_ns) == (earlier.size, earlier.mtime_ns)
    }
}
