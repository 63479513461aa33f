//! Finds pins, and ends those of versions that no name leads to any more.

use super::{
    Cache, FileKey,
    disk::{Disk, DiskFile},
    ledger::Home,
};
use crate::catalog::FileId;
use foldhash::{HashMap, HashSet};

impl Cache {
    /// The versions that have pinned blocks, each with a row of its file or else `FileId::NONE`.
    pub fn pinned_versions(&self) -> HashMap<FileKey, FileId> {
        let mut versions = HashMap::default();
        if self.ledger.read().pinned_bytes > 0 {
            self.for_each_entry(|entry| {
                if entry.pinned {
                    let file = versions.entry(entry.key.file).or_insert(FileId::NONE);
                    *file = entry.file().max(*file);
                }
            });
        }
        versions
    }

    /// Notes for good that the cache may have pins of another source.
    pub fn mark_mixed(&self) {
        let _ = self.tier.disk.truncate(DiskFile::Mixed, 0);
    }

    /// In doubt, it is.
    pub fn is_mixed(&self) -> bool {
        let files = self.tier.disk.files();
        files.map_or(true, |files| files.iter().any(|it| it.0 == DiskFile::Mixed))
    }

    /// The blocks stay until their space is needed, since a reader may still have them open.
    pub fn unpin(&self, versions: &HashSet<FileKey>) {
        let mut keys = Vec::new();
        self.for_each_entry(|entry| {
            keys.extend((entry.pinned && versions.contains(&entry.key.file)).then_some(entry.key));
        });
        for key in keys {
            let mut ledger = self.ledger.write();
            match ledger.find(&key) {
                Some(at) if ledger.entries[at as usize].home == Home::Lost => {
                    ledger.unpin_and_evict(at)
                }
                Some(at) => ledger.set_pinned(at, false),
                None => {}
            }
        }
    }
}
