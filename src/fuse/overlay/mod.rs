//! A mount with an overlay: each request goes to the overlay, or on to the read-only [`Adapter`].
//!
//! Whatever needs the overlay's disk moves to the overlay's threads with its reply, so that a slow
//! disk holds up no read of the source.

mod convert;
mod pending;
mod requests;

use super::{Adapter, adapter, names::Listing, page::Page};
use crate::{
    catalog::FileId,
    source::Kind,
    vfs::overlay::{FIRST_OFFSET, Listed, New, Node, Overlay, OwnId, Stat},
};
use fuser::{Errno, INodeNo, ReplyEmpty, ReplyEntry, Request};
use pending::Pending;
use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, sync::Arc};

pub struct OverlayAdapter {
    source: Adapter,
    overlay: Arc<Overlay>,
}

/// A reply, and the way to send an error with it.
type Reply<R> = (R, fn(R, Errno));

impl OverlayAdapter {
    pub fn new(mut source: Adapter, overlay: Arc<Overlay>) -> Self {
        source.has_creates = true;
        Self { source, overlay }
    }

    /// Does `work` on the overlay's disk, and gives its outcome to `send`.
    fn on_disk<R: Send + 'static, T: 'static>(
        &self,
        request: &Request,
        (reply, fail): Reply<R>,
        send: impl FnOnce(R, T) + Send + 'static,
        work: impl FnOnce(&Arc<Overlay>) -> io::Result<T> + Send + 'static,
    ) {
        let (overlay, pending) = (
            self.overlay.clone(),
            self.pending(request, None, reply, fail),
        );
        self.overlay.content_pool.spawn(move || {
            let outcome = work(&overlay);
            pending.send(|reply| match outcome {
                Ok(result) => send(reply, result),
                Err(error) => fail(reply, convert::errno(error)),
            });
        });
    }

    /// As `on_disk`, for work that has no result.
    fn run(
        &self,
        request: &Request,
        reply: ReplyEmpty,
        work: impl FnOnce(&Arc<Overlay>) -> io::Result<()> + Send + 'static,
    ) {
        self.on_disk(
            request,
            (reply, ReplyEmpty::error),
            |reply, ()| reply.ok(),
            work,
        );
    }

    /// Changes names in `dirs`, after every earlier change, and only once the disk is seen to answer.
    fn in_turn<R: Send + 'static>(
        &self,
        request: &Request,
        dirs: &[Node],
        (reply, fail): Reply<R>,
        change: impl FnOnce(&Arc<Overlay>, Pending<R>) + Send + 'static,
    ) {
        let locked = dirs.iter().find_map(|dir| dir.at_source());
        let (overlay, pending) = (
            self.overlay.clone(),
            self.pending(request, locked, reply, fail),
        );
        self.overlay.change_pool.spawn(move || {
            overlay.await_disk();
            if pending.begin() {
                change(&overlay, pending);
            }
        });
    }

    fn lookup_own(&self, request: &Request, dir: Node, id: OwnId, reply: ReplyEntry) {
        let pending = self.pending(request, dir.at_source(), reply, ReplyEntry::error);
        send_held(self.overlay.clone(), id, pending);
    }

    /// Looks up a directory of the overlay's, which is the source's if that has one there too.
    fn lookup_either(
        &self,
        request: &Request,
        (dir, name): (FileId, &[u8]),
        own: OwnId,
        reply: ReplyEntry,
    ) {
        let overlay = self.overlay.clone();
        let pending = self.pending(request, Some(dir), reply, ReplyEntry::error);
        let vfs = self.source.vfs.clone();
        pending.set_repeatable(false);
        let is_dir = |kind| kind == Kind::Directory;
        self.source
            .look_up(request, (dir, name), is_dir, move |found| match found {
                Err(errno) if errno == Errno::ENOENT => {
                    pending.set_repeatable(true);
                    send_held(overlay, own, pending);
                }
                found => {
                    let held = found.as_ref().ok().map(|entry| entry.id);
                    if !pending.send(|reply| adapter::send_entry(reply, found)) {
                        held.inspect(|&id| vfs.forget(id, 1));
                    }
                }
            });
    }

    fn list(&self, request: &Request, dir: Node, offset: u64, mut page: impl Page) {
        let overlay = self.overlay.clone();
        let id = match dir {
            Node::Source(id) if offset < FIRST_OFFSET => id,
            _ => {
                overlay
                    .list(dir, offset)
                    .all(|entry| add_own(&mut page, &entry));
                return page.send(Ok(()));
            }
        };
        self.source.list(request, (id, offset), move |listing| {
            let listed = listing.map(|listing| {
                let vfs = match listing {
                    Listing::Ready(vfs) => vfs,
                    Listing::Waiting(dot) => {
                        page.add_entry(&dot);
                        return;
                    }
                };
                let (own, mut has_room) = (overlay.counterpart(dir), true);
                vfs.list(id, offset, |entry| {
                    let is_hidden = own.is_some_and(|it| overlay.hides(it, entry.name, entry.kind));
                    has_room = is_hidden || page.add_held(vfs, &entry);
                    has_room
                });
                if has_room {
                    overlay.list(dir, 0).all(|entry| add_own(&mut page, &entry));
                }
            });
            page.send(listed);
        });
    }

    fn make<R: Send + 'static>(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        new: New,
        (reply, fail): Reply<R>,
        send: fn(R, Stat),
    ) {
        let Some(dir) = self.overlay.node(parent.0) else {
            return fail(reply, Errno::ESTALE);
        };
        let (number, name) = (convert::request(request), name.as_bytes().to_vec());
        self.in_turn(request, &[dir], (reply, fail), move |overlay, pending| {
            let made = overlay.make(number, (dir, &name), new);
            let made = made.and_then(|id| overlay.stat(id).inspect_err(|_| overlay.forget(id, 1)));
            send_counted(overlay, made, pending, fail, send);
        });
    }

    fn remove(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let Some(dir) = self.overlay.node(parent.0) else {
            return reply.error(Errno::ESTALE);
        };
        let (number, name) = (convert::request(request), name.as_bytes().to_vec());
        self.in_turn(
            request,
            &[dir],
            (reply, ReplyEmpty::error),
            move |overlay, pending| {
                let removed = overlay.remove(number, dir, &name);
                pending.send(|reply| convert::send_done(reply, removed));
            },
        );
    }
}

fn add_own(page: &mut impl Page, entry: &Listed) -> bool {
    page.add_name(entry.number, entry.next_offset, entry.kind, &entry.name)
}

fn send_held(overlay: Arc<Overlay>, id: OwnId, pending: Pending<ReplyEntry>) {
    overlay.content_pool.clone().spawn(move || {
        send_counted(
            &overlay,
            overlay.hold(id),
            pending,
            ReplyEntry::error,
            convert::send_entry,
        );
    });
}

/// Sends an entry that the kernel is counted as holding, or takes that back if it is too late.
fn send_counted<R>(
    overlay: &Arc<Overlay>,
    stat: io::Result<Stat>,
    pending: Pending<R>,
    fail: fn(R, Errno),
    send: fn(R, Stat),
) {
    match stat {
        Ok(stat) => {
            let id = stat.id;
            if !pending.send(|reply| send(reply, stat)) {
                overlay.forget(id, 1);
            }
        }
        Err(error) => {
            pending.send(|reply| fail(reply, convert::errno(error)));
        }
    }
}
