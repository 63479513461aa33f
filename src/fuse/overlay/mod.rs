//! A mount with an overlay: each request goes to the overlay, or on to the read-only [`Adapter`].
//!
//! Whatever needs the overlay's disk moves to the overlay's threads with its reply, so that a slow
//! disk holds up no read of the source.

mod convert;
mod requests;

use super::{Adapter, adapter, attr::file_type};
use crate::{
    catalog::FileId,
    source::{Error, Kind},
    vfs::{
        DirEntry, Vfs,
        overlay::{FIRST_OFFSET, Listed, New, Node, Overlay, OwnId, Stat},
    },
};
use fuser::{Errno, INodeNo, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, Request};
use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, sync::Arc};

pub struct OverlayAdapter {
    source: Adapter,
    overlay: Arc<Overlay>,
}

/// The reply to either kind of listing. Each `add` says whether there was room.
trait Page: Send + 'static {
    fn add_source(&mut self, vfs: &Vfs, entry: &DirEntry<'_>) -> bool;
    fn add_own(&mut self, entry: &Listed) -> bool;
    fn send(self, outcome: Result<(), Errno>);
}

impl Page for ReplyDirectory {
    fn add_source(&mut self, _: &Vfs, entry: &DirEntry<'_>) -> bool {
        adapter::add_entry(self, entry)
    }

    fn add_own(&mut self, entry: &Listed) -> bool {
        let (ino, name) = (INodeNo(entry.number), OsStr::from_bytes(&entry.name));
        !self.add(ino, entry.next_offset, file_type(entry.kind), name)
    }

    fn send(self, outcome: Result<(), Errno>) {
        match outcome {
            Ok(()) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}

impl Page for ReplyDirectoryPlus {
    fn add_source(&mut self, vfs: &Vfs, entry: &DirEntry<'_>) -> bool {
        adapter::add_entry_plus(self, vfs, entry)
    }

    fn add_own(&mut self, entry: &Listed) -> bool {
        let (ino, name) = (INodeNo(entry.number), OsStr::from_bytes(&entry.name));
        !self.add_without_attr(ino, entry.next_offset, file_type(entry.kind), name)
    }

    fn send(self, outcome: Result<(), Errno>) {
        match outcome {
            Ok(()) => self.ok(),
            Err(errno) => self.error(errno),
        }
    }
}

impl OverlayAdapter {
    pub fn new(source: Adapter, overlay: Arc<Overlay>) -> Self {
        Self { source, overlay }
    }

    fn on_disk(&self, job: impl FnOnce(&Arc<Overlay>) + Send + 'static) {
        let overlay = self.overlay.clone();
        self.overlay.content_pool.spawn(move || job(&overlay));
    }

    fn in_turn(&self, job: impl FnOnce(&Arc<Overlay>) + Send + 'static) {
        let overlay = self.overlay.clone();
        self.overlay.change_pool.spawn(move || job(&overlay));
    }

    /// Looks up a directory of the overlay's, which is the source's if that has one there too.
    fn lookup_either(
        &self,
        request: &Request,
        (dir, name): (FileId, &[u8]),
        own: OwnId,
        reply: ReplyEntry,
    ) {
        let (vfs, overlay, name) = (self.source.vfs.clone(), self.overlay.clone(), name.to_vec());
        let at_source = async move {
            match vfs.catalog.lookup(dir, &name).await {
                Ok(id) if vfs.catalog.nodes.kind(id) == Kind::Directory => vfs.hold(id).map(Some),
                Ok(_) | Err(Error::NotFound) => Ok(None),
                Err(error) => Err(error),
            }
        };
        self.source
            .later(request, at_source, move |found| match found.transpose() {
                Some(entry) => adapter::send_entry(reply, entry),
                None => {
                    let pool = overlay.content_pool.clone();
                    pool.spawn(move || convert::send_entry(reply, overlay.hold(own)));
                }
            });
    }

    fn list(&self, request: &Request, dir: Node, offset: u64, mut page: impl Page) {
        let overlay = self.overlay.clone();
        let id = match dir {
            Node::Source(id) if offset < FIRST_OFFSET => id,
            _ => {
                overlay.list(dir, offset).all(|entry| page.add_own(&entry));
                return page.send(Ok(()));
            }
        };
        self.source.list(request, (id, offset), move |vfs| {
            let listed = vfs.map(|vfs| {
                let (own, mut has_room) = (overlay.counterpart(dir), true);
                vfs.list(id, offset, |entry| {
                    let is_hidden = own.is_some_and(|it| overlay.hides(it, entry.name, entry.kind));
                    has_room = is_hidden || page.add_source(vfs, &entry);
                    has_room
                });
                if has_room && !vfs.is_pending {
                    overlay.list(dir, 0).all(|entry| page.add_own(&entry));
                }
            });
            page.send(listed);
        });
    }

    fn make(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        new: New,
        answer: impl FnOnce(io::Result<Stat>) + Send + 'static,
    ) {
        let Some(dir) = self.overlay.node(parent.0) else {
            return answer(Err(io::Error::from_raw_os_error(libc::ESTALE)));
        };
        let (request, name) = (convert::request(request), name.as_bytes().to_vec());
        self.in_turn(move |overlay| {
            let made = overlay.make(request, (dir, &name), new);
            answer(made.and_then(|id| overlay.stat(id).inspect_err(|_| overlay.forget(id, 1))));
        });
    }

    fn remove(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let Some(dir) = self.overlay.node(parent.0) else {
            return reply.error(Errno::ESTALE);
        };
        let (request, name) = (convert::request(request), name.as_bytes().to_vec());
        self.in_turn(move |overlay| convert::send_done(reply, overlay.remove(request, dir, &name)));
    }
}
