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
}
