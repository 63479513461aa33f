//! The bytes and attributes of the overlay's files. Every call waits for the disk.
//!
//! Each can be repeated without harm, and needs only an inode number: descriptors are a cache.

use super::{
    Node, Overlay, OwnId,
    disk::{self, Disk, Lifted},
};
use crate::source::Kind;
use nix::{
    fcntl::AtFlags,
    unistd::{Gid, Uid, fchownat},
};
use rustix::fs::{CWD, FallocateFlags, StatVfs, Timestamps};
use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::FileExt,
    sync::Arc,
};

/// The rest of the process's descriptors are for the source.
const MAX_DESCRIPTORS: usize = 256;

pub struct Stat {
    pub id: OwnId,
    pub kind: Kind,
    pub is_removed: bool,
    pub found: Metadata,
}

/// Attributes to set.
pub struct Edit {
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
    pub times: Option<Timestamps>,
}

impl Overlay {
    /// The caller holds `paths`.
    pub(super) fn handle(&self, id: OwnId) -> io::Result<Arc<File>> {
        let table = self.table.read();
        let path = match id == OwnId::ROOT || table.place(id).is_some() {
            true => table.path(id),
            false => match &table.row(id)?.anchor {
                Some(anchor) => return Ok(anchor.clone()),
                None => Disk::parked(id).into(),
            },
        };
        drop(table);
        self.disk.open(&path).map(Arc::new)
    }

    /// The caller holds `paths`. An open file stays in reach whatever becomes of its directories.
    fn reach(&self, id: OwnId) -> io::Result<Arc<File>> {
        let open = self.descriptors.lock().get(&id).cloned();
        open.map_or_else(|| self.handle(id), Ok)
    }

    fn reopen(&self, id: OwnId) -> io::Result<File> {
        let paths = self.paths.read();
        let handle = self.handle(id)?;
        match disk::reopen(&handle) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                drop(paths);
                // Nobody may see or set the mode meanwhile.
                let _paths = self.paths.write();
                let _lifted = Lifted::new(handle.try_clone()?)?;
                disk::reopen(&handle)
            }
            opened => opened,
        }
    }

    fn file(&self, id: OwnId) -> io::Result<Arc<File>> {
        if let Some(file) = self.descriptors.lock().get(&id) {
            return Ok(file.clone());
        }
        let file = Arc::new(self.reopen(id)?);
        let mut open = self.descriptors.lock();
        let surplus = open.keys().next().copied();
        let surplus = surplus.filter(|_| open.len() >= MAX_DESCRIPTORS);
        let displaced = (
            surplus.and_then(|other| open.remove(&other)),
            open.insert(id, file.clone()),
        );
        // Closing may wait for the disk.
        drop(open);
        drop(displaced);
        Ok(file)
    }

    pub fn close(&self, id: OwnId) {
        let file = self.descriptors.lock().remove(&id);
        drop(file);
    }

    /// As [`Overlay::stat`], and the kernel is counted as holding it.
    pub fn hold(&self, id: OwnId) -> io::Result<Stat> {
        let stat = self.stat(id)?;
        // Last, since a crash between this and the reply counts the lookup twice.
        self.table.write().count(id, 1).map(|_| stat)
    }

    pub fn stat(&self, id: OwnId) -> io::Result<Stat> {
        let _paths = self.paths.read();
        let found = self.reach(id)?.metadata()?;
        let table = self.table.read();
        let row = table.row(id)?;
        Ok(Stat {
            id,
            kind: row.kind,
            is_removed: row.place.is_none(),
            found,
        })
    }

    pub fn edit(&self, id: OwnId, edit: &Edit) -> io::Result<Stat> {
        if let Some(size) = edit.size {
            self.file(id)?.set_len(size)?;
        }
        let paths = self.paths.read();
        let handle = self.reach(id)?;
        if edit.uid.or(edit.gid).is_some() {
            let (uid, gid) = (edit.uid.map(Uid::from_raw), edit.gid.map(Gid::from_raw));
            fchownat(&*handle, "", uid, gid, AtFlags::AT_EMPTY_PATH)?;
        }
        if let Some(mode) = edit.mode {
            disk::set_mode(&handle, mode)?;
        }
        if let Some(times) = &edit.times {
            let flags = rustix::fs::AtFlags::empty();
            rustix::fs::utimensat(CWD, disk::path_of(&handle), times, flags)?;
        }
        drop(paths);
        self.stat(id)
    }

    pub fn target(&self, id: OwnId) -> io::Result<Vec<u8>> {
        let _paths = self.paths.read();
        Ok(rustix::fs::readlinkat(&*self.handle(id)?, "", [])?.into_bytes())
    }

    /// Short only at the end of the file.
    pub fn read(&self, id: OwnId, offset: u64, len: u32) -> io::Result<Vec<u8>> {
        let (file, mut bytes, mut filled) = (self.file(id)?, vec![0; len as usize], 0);
        while filled < bytes.len() {
            match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                0 => bytes.truncate(filled),
                more => filled += more,
            }
        }
        Ok(bytes)
    }

    pub fn write(&self, id: OwnId, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(id)?.write_all_at(bytes, offset)
    }

    pub fn allocate(&self, id: OwnId, offset: u64, len: u64, mode: u32) -> io::Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        Ok(rustix::fs::fallocate(&*self.file(id)?, mode, offset, len)?)
    }

    pub fn sync_file(&self, id: OwnId) -> io::Result<()> {
        self.file(id)?.sync_all()?;
        self.sync_path(id)
    }

    pub fn sync_dir(&self, dir: Node) -> io::Result<()> {
        let (id, _) = self.nearest(dir);
        self.sync_existing(id)?;
        self.sync_path(id)
    }

    /// A program cannot know that the directories above its file are new too, so all are synced.
    fn sync_path(&self, id: OwnId) -> io::Result<()> {
        let table = self.table.read();
        let now = Some(table.changes);
        if table.row(id).is_ok_and(|row| row.synced_at == now) {
            return Ok(());
        }
        let dirs: Vec<_> = table.ancestry(id).map(|place| place.dir).collect();
        drop(table);
        dirs.into_iter().try_for_each(|it| self.sync_existing(it))?;
        if let Some(row) = self.table.write().row_mut(id) {
            row.synced_at = now;
        }
        Ok(())
    }

    fn sync_existing(&self, dir: OwnId) -> io::Result<()> {
        match self.reopen(dir) {
            Err(_) if dir != OwnId::ROOT && self.table.read().place(dir).is_none() => Ok(()),
            opened => opened?.sync_all(),
        }
    }

    pub fn space(&self) -> io::Result<StatVfs> {
        Ok(rustix::fs::fstatvfs(&self.disk.root)?)
    }
}
