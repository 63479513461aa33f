//! Which files every user may read, and so may leave the source for a shared cache.

use super::{acl::grants_everyone, beneath::Root, inode};
use crate::source::Version;
use moka::sync::Cache;
use std::{sync::Arc, time::Duration};

const READ: u16 = 0o4;
const SEARCH: u16 = 0o1;
const MAX_DIRECTORIES: u64 = 16_384;
const DIRECTORY_LIFETIME: Duration = Duration::from_secs(10);

pub struct Public {
    root: Arc<Root>,
    directories: Cache<Vec<u8>, bool>,
}

impl Public {
    pub fn new(root: Arc<Root>) -> Self {
        let directories = Cache::builder()
            .max_capacity(MAX_DIRECTORIES)
            .time_to_live(DIRECTORY_LIFETIME);
        Self {
            root,
            directories: directories.build(),
        }
    }

    /// In doubt, no. A directory that cannot be listed may be hiding its names, so it is private.
    pub fn is_public(&self, path: &[u8], version: &Version) -> bool {
        let attrs = |path| inode::attrs(&self.root, path, true, inode::FROM_SERVER);
        let is_open = |dir| {
            attrs(dir).is_ok_and(|dir| grants_everyone(&dir, READ) && grants_everyone(&dir, SEARCH))
        };
        let mut directories = inode::directories_above(path);
        directories.all(|dir| self.directories.get_with_by_ref(dir, || is_open(dir)))
            && attrs(path)
                .is_ok_and(|file| file.version == *version && grants_everyone(&file, READ))
    }
}
