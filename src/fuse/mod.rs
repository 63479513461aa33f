//! The kernel's side of the mount.

mod adapter;
mod attr;
mod names;
mod overlay;
mod page;
mod parking;
mod process;
pub mod session;
mod waiters;

pub use adapter::Adapter;
pub use overlay::OverlayAdapter;

use crate::{catalog::Invalidation, vfs::Vfs};
use fuser::{INodeNo, Notifier};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, sync::Arc};

/// Lets the filesystem tell the kernel of changes.
pub fn connect(vfs: &Arc<Vfs>, notifier: Notifier) {
    vfs.catalog.connect(move |stale| {
        let told = match stale {
            Invalidation::Name(dir, name) => {
                notifier.inval_entry(INodeNo(dir.0.into()), OsStr::from_bytes(name))
            }
            Invalidation::Attrs(id) => notifier.inval_inode(INodeNo(id.0.into()), -1, 0),
            Invalidation::Pages(id) => notifier.inval_inode(INodeNo(id.0.into()), 0, 0),
        };
        if let Err(error) = told {
            tracing::debug!("the kernel refused {stale:?}: {error}");
        }
    });
}

/// Threads that take requests. Each waits for its own reads of the cache disk, so there are more
/// of them than cores.
pub fn threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores * 2).clamp(4, 64)
}
