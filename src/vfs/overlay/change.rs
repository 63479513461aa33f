//! Making, moving and removing names, each exactly once however often the process is killed.
//!
//! A change is noted in the table's header, then made on the disk, then made in the table. The next
//! process compares the three, and finishes or undoes it. A request that has been carried out is
//! remembered, so when the kernel sends it again it is only answered.

use super::{
    MARKER_STEM, Node, Overlay, disk,
    table::{Change, OwnId, Place},
};
use crate::source::Kind;
use nix::{
    fcntl::AtFlags,
    unistd::{Gid, Uid, fchownat, geteuid, gettid},
};
use rustix::{
    fs::{Mode, OFlags, mkdirat, openat, renameat, symlinkat},
    io::Errno,
};
use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

/// As many as fit in the table's header. A crash leaves one of them unanswered at most.
const REMEMBERED_REQUESTS: usize = 128;
/// A killed thread finishes the system call that it is in, which a slow disk can prolong.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(30);
const SETGID: u32 = libc::S_ISGID;

/// The kernel's number for a request, which is the same when it is sent again.
#[derive(Clone, Copy)]
pub struct Request(pub u64);

pub struct New {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// A symlink's.
    pub target: Vec<u8>,
}

impl Overlay {
    /// The kernel is counted as holding what this returns.
    pub fn make(
        self: &Arc<Self>,
        request: Request,
        (dir, name): (Node, &[u8]),
        mut new: New,
    ) -> io::Result<OwnId> {
        if let Some(id) = self.done(request) {
            return Ok(id);
        }
        // Only root can give a file away, and its maker could not use one that was someone else's.
        let user = geteuid();
        if !user.is_root() && new.uid != user.as_raw() && new.uid != 0 {
            return Err(Errno::ACCESS.into());
        }
        let (mode, gid) = match dir {
            Node::Own(id) => self.stat(id).map(|it| (it.found.mode(), it.found.gid()))?,
            Node::Source(id) => {
                let attrs = self.catalog.shown(id).unwrap_or_default();
                (attrs.mode.into(), attrs.gid)
            }
        };
        if mode & SETGID != 0 {
            new.gid = gid;
            new.mode |= SETGID * u32::from(new.kind == Kind::Directory);
        }
        let made = (self.place(dir, name)).and_then(|place| self.add(Some(request), place, &new));
        self.prune(dir);
        made
    }

    pub fn remove(self: &Arc<Self>, request: Request, dir: Node, name: &[u8]) -> io::Result<()> {
        if self.done(request).is_none() {
            self.relocate(Some(request), self.changeable(dir, name)?, None)?;
        }
        self.prune(dir);
        Ok(())
    }

    pub fn rename(
        self: &Arc<Self>,
        request: Request,
        from: (Node, &[u8]),
        to: (Node, &[u8]),
        may_replace: bool,
    ) -> io::Result<()> {
        let renamed = || {
            let id = self.changeable(from.0, from.1)?;
            match self.changeable(to.0, to.1) {
                Ok(_) if !may_replace => return Err(Errno::EXIST.into()),
                Ok(other) if other == id => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            self.relocate(Some(request), id, Some(self.place(to.0, to.1)?))
        };
        let renamed = self.done(request).map_or_else(renamed, |_| Ok(()));
        self.prune(from.0);
        self.prune(to.0);
        renamed
    }

    fn done(&self, request: Request) -> Option<OwnId> {
        let done = &self.table.read().header.done;
        done.iter().find(|it| it.0 == request.0).map(|it| it.1)
    }

    fn changeable(&self, dir: Node, name: &[u8]) -> io::Result<OwnId> {
        if self.is_sources(dir, name) {
            return Err(Errno::ROFS.into());
        }
        let child = self.counterpart(dir).and_then(|dir| self.child(dir, name));
        Ok(child.ok_or(Errno::NOENT)?.0)
    }

    /// Where `name` goes, once the overlay has a directory for each of the source's above it.
    fn place(self: &Arc<Self>, dir: Node, name: &[u8]) -> io::Result<Place> {
        let (nearest, missing) = self.nearest(dir);
        let private = New {
            kind: Kind::Directory,
            mode: 0o700,
            uid: geteuid().as_raw(),
            gid: nix::unistd::getegid().as_raw(),
            target: Vec::new(),
        };
        let add = |dir, name: &&[u8]| self.add(None, self.checked(dir, name)?, &private);
        self.checked(missing.iter().rev().try_fold(nearest, add)?, name)
    }

    fn checked(&self, dir: OwnId, name: &[u8]) -> io::Result<Place> {
        let table = self.table.read();
        let refusal = if name.len() > 255 {
            Errno::NAMETOOLONG
        } else if dir == OwnId::ROOT && name.starts_with(MARKER_STEM.as_bytes()) {
            Errno::PERM
        } else if dir != OwnId::ROOT && table.place(dir).is_none() {
            Errno::NOENT
        } else if table.occupant(dir, name).is_some() && table.child(dir, name).is_none() {
            Errno::NOSPC
        } else {
            let name = name.into();
            return Ok(Place { dir, name });
        };
        Err(refusal.into())
    }

    /// Drops directories that only stood for the source's and hold nothing, so that none is left to
    /// show when the source's has gone.
    fn prune(self: &Arc<Self>, dir: Node) {
        let Node::Source(_) = dir else { return };
        loop {
            let (id, _) = self.nearest(dir);
            let is_needed = id == OwnId::ROOT || self.table.read().next_child(id, 0).is_some();
            if is_needed || self.relocate(None, id, None).is_err() {
                return;
            }
        }
    }

    fn add(self: &Arc<Self>, request: Option<Request>, to: Place, new: &New) -> io::Result<OwnId> {
        let _paths = self.paths.write();
        let (dir, name) = (self.handle(to.dir)?, to.name.clone());
        // Checked first, so that undoing this change can only remove what it made.
        if self.child(to.dir, &name).is_some() || disk::handle(&dir, &name).is_ok() {
            return Err(Errno::EXIST.into());
        }
        let id = self.table.write().new_id()?;
        let change = Change {
            request: request.map(|it| it.0),
            thread: gettid().as_raw(),
            id,
            kind: new.kind,
            from: None,
            to: Some(to),
        };
        self.commit(change, || {
            create(&dir, &name, new)?;
            let given = disk::handle(&dir, &name).and_then(|made| give(&made, new));
            given.inspect_err(|_| drop(disk::unlink(&dir, &name, new.kind)))
        })?;
        Ok(id)
    }

    /// Moves `id`, over whatever is at `to`, or removes it.
    fn relocate(
        self: &Arc<Self>,
        request: Option<Request>,
        id: OwnId,
        to: Option<Place>,
    ) -> io::Result<()> {
        let _paths = self.paths.write();
        let (kind, from) = {
            let table = self.table.read();
            (table.row(id)?.kind, table.place(id).cloned())
        };
        let from = from.ok_or(Errno::NOENT)?;
        let old_dir = self.handle(from.dir)?;
        let change = Change {
            request: request.map(|it| it.0),
            thread: gettid().as_raw(),
            id,
            kind,
            from: Some(from.clone()),
            to: to.clone(),
        };
        self.commit(change, || match &to {
            None => self.keeping(&old_dir, &from, || disk::unlink(&old_dir, &from.name, kind)),
            Some(to) => {
                let new_dir = self.handle(to.dir)?;
                let rename = || Ok(renameat(&*old_dir, &from.name, &*new_dir, &to.name)?);
                self.keeping(&new_dir, to, rename)
            }
        })
    }

    /// Runs `displace`, and keeps what was at `place` for those who have it open.
    fn keeping(
        &self,
        dir: &File,
        place: &Place,
        displace: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let is_held = |&(id, _): &_| self.table.read().row(id).is_ok_and(|row| row.lookups > 0);
        let Some((id, kind)) = self.child(place.dir, &place.name).filter(is_held) else {
            return displace();
        };
        // Removing must work on a disk that is full.
        if self.disk.park(dir, &place.name, id, kind).is_err() {
            let anchor = disk::handle(dir, &place.name).ok().map(Arc::new);
            if let Some(row) = self.table.write().row_mut(id) {
                row.anchor = anchor;
            }
        }
        displace().inspect_err(|_| drop(self.disk.discard(id, kind)))
    }

    fn commit(
        self: &Arc<Self>,
        change: Change,
        on_disk: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.note(Some(change.clone()))?;
        let made = on_disk().and_then(|()| self.apply(&change));
        self.note(None).and(made)
    }

    fn note(&self, begun: Option<Change>) -> io::Result<()> {
        let mut table = self.table.write();
        table.header.begun = begun;
        table.save_header()
    }

    /// Makes the table agree with a change that the disk has. Any part of it may be done already.
    fn apply(self: &Arc<Self>, change: &Change) -> io::Result<()> {
        let (mut table, mut ended) = (self.table.write(), Vec::new());
        let Change { id, kind, to, .. } = change.clone();
        let replaced = to.as_ref().and_then(|to| table.child(to.dir, &to.name));
        if let Some(replaced) = replaced.map(|row| row.id).filter(|&other| other != id) {
            ended.extend(table.set_place(replaced, None)?);
        }
        match to {
            _ if table.place(id) == to.as_ref() => {}
            Some(to) if change.from.is_none() => {
                table.insert(id, kind, to, change.request.is_some().into())?;
            }
            to => ended.extend(table.set_place(id, to)?),
        }
        let done = &mut table.header.done;
        done.truncate(REMEMBERED_REQUESTS - 1);
        if let Some(request) = change.request {
            done.push_front((request, id));
        }
        drop(table);
        ended.into_iter().for_each(|row| self.discard(row));
        Ok(())
    }

    /// Settles the change that the last process was in the middle of.
    pub(super) fn recover(self: &Arc<Self>) -> io::Result<()> {
        let Some(change) = self.table.read().header.begun.clone() else {
            return Ok(());
        };
        let (thread, start) = (format!("/proc/{}", change.thread), Instant::now());
        while Path::new(&thread).exists() && start.elapsed() < PREDECESSOR_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_applied = self.table.read().place(change.id) == change.to.as_ref();
        let has_gone = |from: &Place| {
            let found = (self.handle(from.dir)).and_then(|dir| disk::handle(&dir, &from.name));
            found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        if is_applied || change.from.as_ref().is_some_and(has_gone) {
            self.apply(&change)?;
        } else if let (None, Some(to)) = (&change.from, &change.to)
            && let Ok(dir) = self.handle(to.dir)
        {
            // A failing overlay disk must not keep the source's files from being served.
            let _ = disk::unlink(&dir, &to.name, change.kind);
        }
        self.note(None)
    }
}

fn create(dir: &File, name: &[u8], new: &New) -> io::Result<()> {
    let exclusive = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(match new.kind {
        Kind::File => openat(dir, name, exclusive, Mode::RUSR | Mode::WUSR).map(drop),
        Kind::Directory => mkdirat(dir, name, Mode::RWXU),
        Kind::Symlink => symlinkat(&new.target, dir, name),
    }?)
}

fn give(made: &File, new: &New) -> io::Result<()> {
    let is_root = geteuid().is_root();
    let (uid, gid) = (Uid::from_raw(new.uid), Gid::from_raw(new.gid));
    let (uid, itself) = (is_root.then_some(uid), AtFlags::AT_EMPTY_PATH);
    match fchownat(made, "", uid, Some(gid), itself) {
        // Anyone else keeps their own group, unless they are in the other.
        Err(errno) if is_root => Err(errno.into()),
        _ if new.kind == Kind::Symlink => Ok(()),
        _ => disk::set_mode(made, new.mode),
    }
}
