//! Kernel requests in, calls on the filesystem out.
//!
//! No handler waits for the source: it answers at once or hands its reply to the runtime. The mount
//! has no opens, so all state goes by inode. Changes never arrive, since the mount is read-only.

use super::{
    attr::{errno, file_attr},
    parking::Parking,
    process,
    waiters::{Release, Waiters},
};
use crate::{
    cache::BLOCK_BYTES,
    catalog::FileId,
    control::Server,
    source::{Kind, Result},
    sys::{ioctl, journal},
    vfs::{Data, Entry, Outcome, Vfs},
};
use fuser::{
    Errno, FileHandle, Filesystem, Generation, INodeNo, InitFlags, IoctlFlags, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyXattr, Request,
};
use std::{
    ffi::OsStr,
    io::{self, IoSlice},
    os::unix::ffi::OsStrExt,
    sync::Arc,
    time::Duration,
};
use tokio::runtime::Handle;

pub(super) const MAX_NAME_BYTES: usize = 255;
/// The largest READ. The kernel takes it from the largest write.
const MAX_READ_BYTES: u32 = 1 << 20;
const ACCESS_ACL: &str = "system.posix_acl_access";

pub struct Adapter {
    pub(super) vfs: Arc<Vfs>,
    pub(super) parking: Arc<Parking>,
    /// Whether programs can change names, for which the kernel locks a directory against all lookups.
    pub(super) has_creates: bool,
    control: Arc<Server>,
    runtime: Handle,
    waiters: Arc<Waiters>,
}

/// Resolves an inode number or answers `ESTALE`.
macro_rules! file_id {
    ($adapter:expr, $ino:expr, $reply:expr) => {
        match $adapter.vfs.catalog.nodes.checked($ino.0) {
            Some(id) => id,
            None => return $reply.error(Errno::ESTALE),
        }
    };
}

impl Adapter {
    pub fn new(vfs: Arc<Vfs>, runtime: Handle, supervisor_pid: u32) -> Self {
        let control = Server::new(vfs.clone(), runtime.clone(), supervisor_pid);
        Self {
            parking: Parking::new(vfs.catalog.clone()),
            has_creates: false,
            vfs,
            control,
            runtime,
            waiters: Arc::default(),
        }
    }

    /// Says that requests which an earlier serving process had taken are about to come again.
    pub fn expect_resent_requests(&self) {
        self.waiters.expect_retries();
    }

    /// Runs `work` off this thread and gives `answer` its outcome, or `EINTR` if the caller is killed.
    pub(super) fn later<T: Send + 'static>(
        &self,
        request: &Request,
        work: impl Future<Output = Result<T>> + Send + 'static,
        answer: impl FnOnce(std::result::Result<T, Errno>) + Send + 'static,
    ) {
        self.later_or_retry(request, None, work, answer);
    }

    /// As `later`. The `retry` outcome makes a caller repeat its request with no harm done, which
    /// lets go of a killed one that cannot be seen.
    pub(super) fn later_or_retry<T: Send + 'static>(
        &self,
        request: &Request,
        retry: Option<std::result::Result<T, Errno>>,
        work: impl Future<Output = Result<T>> + Send + 'static,
        answer: impl FnOnce(std::result::Result<T, Errno>) + Send + 'static,
    ) {
        let mut waiter = self.waiters.add(request.request_id().0, request.pid());
        self.runtime.spawn(async move {
            let release = tokio::select! {
                biased;
                outcome = work => {
                    let outcome = outcome.map_err(|error| errno(&error));
                    if outcome.as_ref().is_err_and(|errno| *errno == Errno::ESTALE) {
                        waiter.note_stale();
                    }
                    return answer(outcome);
                }
                release = waiter.released(retry.is_some()) => release,
            };
            match (release, retry) {
                (Release::Unseen, Some(retry)) => waiter.answer_for_retry(move || answer(retry)),
                _ => answer(Err(Errno::EINTR)),
            }
        });
    }
}

pub(super) fn send_entry(reply: ReplyEntry, entry: std::result::Result<Entry, Errno>) {
    match entry {
        Ok(Entry { id, attrs, lease }) => {
            reply.entry_with_ttls(
                &lease.attrs,
                &lease.name,
                &file_attr(id, &attrs),
                Generation(0),
            );
        }
        Err(errno) => reply.error(errno),
    }
}

fn send_attrs(
    reply: ReplyAttr,
    vfs: &Vfs,
    id: FileId,
    lease: std::result::Result<Duration, Errno>,
) {
    match lease.and_then(|lease| Ok((lease, vfs.catalog.shown(id).ok_or(Errno::ESTALE)?))) {
        Ok((lease, attrs)) => {
            reply.attr(&vfs.catalog.unless_ended(id, lease), &file_attr(id, &attrs))
        }
        Err(errno) => reply.error(errno),
    }
}

fn send_data(reply: ReplyData, data: &Data) {
    reply.data_vectored(&data.slices().map(IoSlice::new).collect::<Vec<_>>());
}

pub(super) fn send_xattr(reply: ReplyXattr, value: &[u8], room: u32) {
    match room as usize {
        0 => reply.size(value.len() as u32),
        room if room < value.len() => reply.error(Errno::ERANGE),
        _ => reply.data(value),
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let options = &self.vfs.options;
        // ACLs cost a request for each file, and only decide for other users.
        let acls = options.allow_other && options.ownership.is_none();
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HAS_IOCTL_DIR;
        let _ = config.add_capabilities(wanted & config.capabilities());
        if acls && config.add_capabilities(InitFlags::FUSE_POSIX_ACL).is_err() {
            return Err(io::Error::other(
                "this kernel cannot apply ACLs, which --allow-other needs",
            ));
        }
        // A direct read that is sent in the background could not be killed.
        config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        // Otherwise a few stalled reads would keep hits waiting in the kernel.
        let _ = config.set_max_background(journal::MAX_BACKGROUND);
        let _ = config.set_max_write(MAX_READ_BYTES);
        Ok(())
    }

    /// fuser calls this again if it came before the request was handed to `later`.
    fn interrupt(&self, _: &Request, id: fuser::RequestId) -> std::result::Result<(), Errno> {
        self.waiters.interrupt(id.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (dir, name) = (file_id!(self, parent, reply), name.as_bytes());
        if name.len() > MAX_NAME_BYTES {
            return reply.error(Errno::ENAMETOOLONG);
        }
        self.look_up(
            request,
            (dir, name),
            |_| true,
            |entry| send_entry(reply, entry),
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        if let Some(id) = self.vfs.catalog.nodes.checked(ino.0) {
            self.vfs.forget(id, lookups);
        }
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let id = file_id!(self, ino, reply);
        let parked = self.parking.arrive(request.pid(), id);
        if let Some(lease) = self
            .vfs
            .catalog
            .attrs_lease(id)
            .filter(|_| parked.is_none())
        {
            return send_attrs(reply, &self.vfs, id, Ok(lease));
        }
        let (vfs, catalog) = (self.vfs.clone(), self.vfs.catalog.clone());
        let lease = async move {
            if let Some(parked) = parked {
                parked.await?;
            }
            catalog.confirm_attrs(id).await
        };
        self.later(request, lease, move |lease| {
            send_attrs(reply, &vfs, id, lease)
        });
    }

    /// The kernel then uses GETATTR alone.
    fn statx(
        &self,
        _: &Request,
        _: INodeNo,
        _: Option<FileHandle>,
        _: fuser::StatxMask,
        reply: fuser::ReplyStatx,
    ) {
        reply.error(Errno::ENOSYS);
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        let attrs = self.vfs.catalog.shown(file_id!(self, ino, reply));
        match attrs.filter(|attrs| attrs.kind == Kind::Symlink) {
            Some(link) => reply.data(&link.extra),
            None => reply.error(Errno::EINVAL),
        }
    }

    /// The kernel then sends no OPEN or RELEASE for any file, and keeps its page cache.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.vfs.read(
            file_id!(self, ino, reply),
            offset,
            len,
            process::requester(request),
        ) {
            Outcome::Now(data) => send_data(reply, &data),
            Outcome::Later(data) => self.later(request, data, |data| match data {
                Ok(data) => send_data(reply, &data),
                Err(errno) => reply.error(errno),
            }),
        }
    }

    fn readdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        self.send_listing(request, file_id!(self, ino, reply), offset, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.send_listing(request, file_id!(self, ino, reply), offset, reply);
    }

    /// Shows the disk tier, so that `df` says how full the cache is.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const UNIT: u64 = 4096;
        let (ram, disk, _) = self.vfs.cache.stats();
        let (size, used) = match disk.limit_bytes {
            0 => (ram.limit_bytes, ram.used_bytes),
            limit => (limit, disk.used_bytes),
        };
        let (free, names) = ((size - used) / UNIT, self.vfs.catalog.nodes.len().into());
        reply.statfs(
            size / UNIT,
            free,
            free,
            names,
            0,
            BLOCK_BYTES as u32,
            MAX_NAME_BYTES as u32,
            UNIT as u32,
        );
    }

    /// `ENOSYS` would turn ACLs off for the whole mount.
    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let attrs = self.vfs.catalog.shown(file_id!(self, ino, reply));
        match attrs.filter(|attrs| {
            name == ACCESS_ACL && attrs.kind != Kind::Symlink && !attrs.extra.is_empty()
        }) {
            Some(attrs) => send_xattr(reply, &attrs.extra, room),
            None => reply.error(Errno::ENODATA),
        }
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        let attrs = self.vfs.catalog.shown(file_id!(self, ino, reply));
        match attrs.is_some_and(|attrs| attrs.kind != Kind::Symlink && !attrs.extra.is_empty()) {
            true => send_xattr(reply, format!("{ACCESS_ACL}\0").as_bytes(), room),
            false => send_xattr(reply, &[], room),
        }
    }

    fn ioctl(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        frame: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let id = file_id!(self, ino, reply);
        match self.vfs.catalog.nodes.kind(id) {
            Kind::Directory if command == ioctl::REQUEST && request.uid().is_some() => {
                let sender = process::requester(request);
                self.control
                    .receive(id, sender, frame, |answer| reply.ioctl(0, &answer));
            }
            kind => {
                // Python asks each file that it opens whether it is a terminal.
                if kind == Kind::File {
                    self.vfs.opened(id, process::requester(request));
                }
                reply.error(Errno::ENOTTY);
            }
        }
    }

    /// The kernel then answers `SEEK_DATA` and `SEEK_HOLE` itself.
    fn lseek(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: u64,
        _: fuser::Whence,
        reply: fuser::ReplyLseek,
    ) {
        reply.error(Errno::ENOSYS);
    }
}
