//! Which side answers each request. Any that would change the source gets `EROFS`, whoever asks.

use super::{
    OverlayAdapter,
    convert::{self, LEASE, send_attrs, send_data, send_done, send_entry},
};
use crate::{
    fuse::{adapter, process, session},
    source::Kind,
    vfs::overlay::{New, Node, Overlay},
};
use fuser::*;
use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

/// Writes go straight through, so closing has nothing to flush.
const OPENED: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE.union(FopenFlags::FOPEN_NOFLUSH);

/// Resolves an inode number or answers `ESTALE`.
macro_rules! node {
    ($this:expr, $ino:expr, $reply:expr) => {
        match $this.overlay.node($ino.0) {
            Some(node) => node,
            None => return $reply.error(Errno::ESTALE),
        }
    };
}

/// Resolves the number of one of the overlay's inodes, or returns `$otherwise`.
macro_rules! own {
    ($this:expr, $ino:expr, $otherwise:expr) => {
        match $this.overlay.node($ino.0) {
            Some(Node::Own(id)) => id,
            _ => return $otherwise,
        }
    };
}

impl Filesystem for OverlayAdapter {
    fn init(&mut self, request: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.source.init(request, config)?;
        session::keep_writes_recoverable(config);
        Ok(())
    }

    fn interrupt(&self, request: &Request, id: RequestId) -> Result<(), Errno> {
        self.source.interrupt(request, id)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (dir, bytes) = (node!(self, parent, reply), name.as_bytes());
        let own = self.overlay.counterpart(dir);
        match (dir, own.and_then(|own| self.overlay.child(own, bytes))) {
            (Node::Source(_), None) => self.source.lookup(request, parent, name, reply),
            (Node::Source(dir), Some((id, Kind::Directory))) => {
                self.lookup_either(request, (dir, bytes), id, reply);
            }
            (_, Some((id, _))) => self.lookup_own(request, dir, id, reply),
            _ if bytes.len() > adapter::MAX_NAME_BYTES => reply.error(Errno::ENAMETOOLONG),
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn forget(&self, request: &Request, ino: INodeNo, lookups: u64) {
        let id = own!(self, ino, self.source.forget(request, ino, lookups));
        self.overlay.forget(id, lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, fh: Option<FileHandle>, reply: ReplyAttr) {
        let id = own!(self, ino, self.source.getattr(request, ino, fh, reply));
        self.on_disk(request, (reply, ReplyAttr::error), send_attrs, move |it| {
            it.stat(id)
        });
    }

    fn statx(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: Option<FileHandle>,
        mask: StatxMask,
        reply: ReplyStatx,
    ) {
        self.source.statx(request, ino, fh, mask, reply);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        changes: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let id = own!(self, ino, reply.error(Errno::EROFS));
        self.on_disk(request, (reply, ReplyAttr::error), send_attrs, move |it| {
            it.edit(id, &convert::edit(&changes))
        });
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        let id = own!(self, ino, self.source.readlink(request, ino, reply));
        self.on_disk(request, (reply, ReplyData::error), send_data, move |it| {
            it.target(id)
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        _: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let new = convert::new(Kind::File, mode, umask, &owner);
        self.make(
            request,
            (parent, name),
            new,
            (reply, ReplyCreate::error),
            |reply, stat| {
                let attr = convert::attr(&stat);
                reply.created(&LEASE, &attr, Generation(0), FileHandle(0), OPENED);
            },
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        umask: Mode,
        _: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        if kind != FileType::RegularFile {
            return reply.error(Errno::EPERM);
        }
        let new = convert::new(Kind::File, mode, umask, &owner);
        self.make(
            request,
            (parent, name),
            new,
            (reply, ReplyEntry::error),
            send_entry,
        );
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let new = convert::new(Kind::Directory, mode, umask, &owner);
        self.make(
            request,
            (parent, name),
            new,
            (reply, ReplyEntry::error),
            send_entry,
        );
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let new = New {
            target: target.as_os_str().as_bytes().into(),
            ..convert::new(Kind::Symlink, Mode::empty(), Mode::empty(), &owner)
        };
        self.make(
            request,
            (parent, name),
            new,
            (reply, ReplyEntry::error),
            send_entry,
        );
    }

    /// As on any filesystem that has no hard links.
    fn link(&self, _: &Request, ino: INodeNo, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        own!(self, ino, reply.error(Errno::EROFS));
        reply.error(Errno::EPERM);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (from, to) = (node!(self, parent, reply), node!(self, new_parent, reply));
        let (number, name, new_name) = (
            convert::request(request),
            name.to_owned(),
            new_name.to_owned(),
        );
        self.in_turn(
            request,
            &[from, to],
            (reply, ReplyEmpty::error),
            move |it, pending| {
                let (from, to) = ((from, name.as_bytes()), (to, new_name.as_bytes()));
                let renamed = it.rename(number, from, to, flags.is_empty());
                pending.send(|reply| send_done(reply, renamed));
            },
        );
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if let Node::Source(id) = node!(self, ino, reply) {
            if flags.0 & libc::O_ACCMODE != libc::O_RDONLY {
                return reply.error(Errno::EROFS);
            }
            self.source.vfs.opened(id, process::requester(request));
        }
        reply.opened(FileHandle(0), OPENED);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u32,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(Node::Own(id)) = self.overlay.node(ino.0) else {
            return (self.source).read(request, ino, fh, offset, len, flags, owner, reply);
        };
        self.on_disk(request, (reply, ReplyData::error), send_data, move |it| {
            it.read(id, offset, len)
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (id, bytes) = (own!(self, ino, reply.error(Errno::EROFS)), bytes.to_vec());
        let write =
            move |it: &Arc<Overlay>| it.write(id, offset, &bytes).map(|()| bytes.len() as u32);
        self.on_disk(
            request,
            (reply, ReplyWrite::error),
            ReplyWrite::written,
            write,
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let id = own!(self, ino, reply.error(Errno::EROFS));
        self.run(request, reply, move |it| {
            it.allocate(id, offset, len, mode.bits() as u32)
        });
    }

    fn flush(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        by: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.source.flush(request, ino, fh, by, reply);
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        reply.ok();
        if let Some(Node::Own(id)) = self.overlay.node(ino.0) {
            let overlay = self.overlay.clone();
            self.overlay.content_pool.spawn(move || overlay.close(id));
        }
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let id = own!(self, ino, reply.ok());
        self.run(request, reply, move |it| it.sync_file(id));
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let dir = node!(self, ino, reply);
        self.run(request, reply, move |it| it.sync_dir(dir));
    }

    fn readdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        self.list(request, node!(self, ino, reply), offset, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.list(request, node!(self, ino, reply), offset, reply);
    }

    /// Shows the overlay's disk, since programs ask in order to know whether a file will fit.
    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let send = |reply: ReplyStatfs, disk: rustix::fs::StatVfs| {
            reply.statfs(
                disk.f_blocks,
                disk.f_bfree,
                disk.f_bavail,
                disk.f_files,
                disk.f_ffree,
                disk.f_bsize as u32,
                adapter::MAX_NAME_BYTES as u32,
                disk.f_frsize as u32,
            );
        };
        self.on_disk(request, (reply, ReplyStatfs::error), send, |it| it.space());
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        own!(
            self,
            ino,
            self.source.getxattr(request, ino, name, room, reply)
        );
        reply.error(Errno::ENODATA);
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        own!(self, ino, self.source.listxattr(request, ino, room, reply));
        adapter::send_xattr(reply, &[], room);
    }

    fn setxattr(
        &self,
        _: &Request,
        ino: INodeNo,
        _: &OsStr,
        _: &[u8],
        _: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        own!(self, ino, reply.error(Errno::EROFS));
        reply.error(Errno::EOPNOTSUPP);
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        own!(self, ino, reply.error(Errno::EROFS));
        reply.error(Errno::EOPNOTSUPP);
    }

    /// A file's is not passed on, since its OPEN has been noted already.
    fn ioctl(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        flags: IoctlFlags,
        command: u32,
        frame: &[u8],
        room: u32,
        reply: ReplyIoctl,
    ) {
        match node!(self, ino, reply) {
            Node::Source(id) if self.source.vfs.catalog.nodes.kind(id) == Kind::Directory => {
                (self.source).ioctl(request, ino, fh, flags, command, frame, room, reply);
            }
            _ => reply.error(Errno::ENOTTY),
        }
    }

    fn lseek(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        self.source.lseek(request, ino, fh, offset, whence, reply);
    }
}
