//! Lookups and listings of the source, during which the kernel has their directory locked.

use super::{
    Adapter,
    attr::errno,
    page::Page,
    parking::{HOLD, POLL},
    process,
};
use crate::{
    catalog::FileId,
    source::{Error, Kind, Result},
    vfs::{DirEntry, Entry, Lookup, Vfs},
};
use fuser::{Errno, Request};

impl Adapter {
    /// Gives `answer` what `name` leads to at the source, held for the kernel if it passes `is_shown`.
    pub(super) fn look_up(
        &self,
        request: &Request,
        (dir, name): (FileId, &[u8]),
        is_shown: fn(Kind) -> bool,
        answer: impl FnOnce(std::result::Result<Entry, Errno>) + Send + 'static,
    ) {
        let (arrived, requester) = (self.vfs.catalog.now(), process::requester(request));
        let hold = move |vfs: &Vfs, found: Result<FileId>| {
            vfs.catalog.recheck_rights(dir, arrived, false, requester)?;
            match found? {
                id if is_shown(vfs.catalog.nodes.kind(id)) => vfs.hold(id, arrived),
                _ => Err(Error::NotFound),
            }
        };
        let lookup = match self.vfs.lookup(dir, name, request.pid()) {
            Lookup::Now(found) => return answer(hold(&self.vfs, found).map_err(|it| errno(&it))),
            Lookup::Later(lookup) => lookup,
        };
        let catalog = &self.vfs.catalog;
        let is_dir =
            (catalog.child(dir, name)).is_some_and(|id| catalog.nodes.kind(id) == Kind::Directory);
        let (vfs, parking, name) = (self.vfs.clone(), self.parking.clone(), name.to_vec());
        let thread = request.pid();
        let entry = async move {
            let found = parking.look_up(thread, (dir, &name), lookup).await;
            hold(&vfs, found)
        };
        // The kernel walks a path again after one `ESTALE`. It would also drop a directory that it
        // knows, and the mounts beneath it.
        let retry = (!is_dir).then_some(Err(Errno::ESTALE));
        self.later_or_retry(request, retry, entry, answer);
    }

    /// Calls `answer` once `dir` can be listed from `offset`, or the kernel's lock on it is needed.
    pub(super) fn list(
        &self,
        request: &Request,
        (dir, offset): (FileId, u64),
        answer: impl FnOnce(std::result::Result<Listing<'_>, Errno>) + Send + 'static,
    ) {
        if self.vfs.catalog.nodes.kind(dir) != Kind::Directory {
            return answer(Err(Errno::ENOTDIR));
        }
        let (arrived, requester) = (self.vfs.catalog.now(), process::requester(request));
        let check = move |vfs: &Vfs| vfs.catalog.recheck_rights(dir, arrived, true, requester);
        if self.vfs.can_list(dir, offset) {
            let checked = check(&self.vfs).map_err(|error| errno(&error));
            return answer(checked.map(|()| Listing::Ready(&self.vfs)));
        }
        let (vfs, parking, has_creates) =
            (self.vfs.clone(), self.parking.clone(), self.has_creates);
        let listed = async move {
            let must_let_go = async {
                parking.is_slow(POLL).await;
                parking
                    .until_lock_is_wanted(dir, has_creates.then_some(HOLD))
                    .await;
            };
            tokio::select! {
                biased;
                listed = vfs.catalog.list_for_reader(dir) => listed.and_then(|()| check(&vfs))?,
                () = must_let_go => return Ok(None),
            }
            Ok(Some(vfs))
        };
        self.later_or_retry(
            request,
            Some(Ok(None)),
            listed,
            move |listed| match listed {
                Ok(Some(vfs)) => answer(Ok(Listing::Ready(&vfs))),
                Ok(None) => answer(Ok(Listing::Waiting(DirEntry::dot(dir)))),
                Err(errno) => answer(Err(errno)),
            },
        );
    }

    pub(super) fn send_listing(
        &self,
        request: &Request,
        dir: FileId,
        offset: u64,
        mut page: impl Page,
    ) {
        self.list(request, (dir, offset), move |listing| {
            let added = listing.map(|listing| match listing {
                Listing::Ready(vfs) => vfs.list(dir, offset, |entry| page.add_held(vfs, &entry)),
                Listing::Waiting(dot) => {
                    page.add_entry(&dot);
                }
            });
            page.send(added);
        });
    }
}

pub(super) enum Listing<'a> {
    Ready(&'a Vfs),
    /// The source has not answered yet. The kernel does not repeat a listing that fails, so it is
    /// sent this entry for `.` alone, lets go of the directory, and asks for the rest.
    Waiting(DirEntry<'static>),
}
