//! The files of a cache directory, behind a trait so that tests can lose and tear writes.

use foldhash::HashMap;
use parking_lot::RwLock;
use std::{
    fs::{self, File, OpenOptions},
    io::{self, IoSliceMut},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::Arc,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DiskFile {
    Index,
    Names,
    /// Empty. It says that the cache has held more than one source.
    Mixed,
    Data(u32),
}

pub trait Disk: Send + Sync {
    /// The files that exist, and their lengths.
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>>;

    /// Fails with `UnexpectedEof` if the file is too short. Data files need page-aligned arguments.
    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// Fills each of `parts` in turn.
    fn read_parts(
        &self,
        file: DiskFile,
        mut offset: u64,
        parts: &mut [IoSliceMut<'_>],
    ) -> io::Result<()> {
        parts.iter_mut().try_for_each(|part| {
            offset += part.len() as u64;
            self.read(file, offset - part.len() as u64, part)
        })
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()>;

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()>;

    /// Makes every finished write survive a power cut.
    fn sync(&self) -> io::Result<()>;

    /// As `sync`. A disk that takes many steps for it calls `stepped` after each.
    fn sync_in_steps(&self, _stepped: &dyn Fn()) -> io::Result<()> {
        self.sync()
    }

    /// How many threads may wait for this disk at once. With none, callers do.
    fn threads(&self) -> usize;
}

pub struct Directory {
    path: PathBuf,
    open: RwLock<HashMap<DiskFile, Arc<File>>>,
}

impl Directory {
    pub fn new(path: PathBuf) -> Self {
        let open = RwLock::default();
        Self { path, open }
    }

    /// A file that fails is opened afresh next time, in case the disk has come back.
    fn with<T>(
        &self,
        file: DiskFile,
        action: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let known = self.open.read().get(&file).cloned();
        let handle = match known {
            Some(handle) => handle,
            None => {
                let handle = Arc::new(self.create(file)?);
                self.open.write().entry(file).or_insert(handle).clone()
            }
        };
        action(&handle).inspect_err(|error| {
            if error.raw_os_error() == Some(libc::EIO) {
                self.open.write().remove(&file);
            }
        })
    }

    fn create(&self, file: DiskFile) -> io::Result<File> {
        let open = |name: &str, flags| {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create(true).mode(0o600);
            (options.custom_flags(libc::O_NOFOLLOW | flags)).open(self.path.join(name))
        };
        match file {
            DiskFile::Index => open("index", 0),
            DiskFile::Names => open("names", 0),
            DiskFile::Mixed => open("mixed", 0),
            // Direct I/O keeps blocks out of the page cache, which has them once already as the
            // mount's own files. Some filesystems refuse it.
            DiskFile::Data(number) => {
                let name = format!("data.{number}");
                open(&name, libc::O_DIRECT).or_else(|_| open(&name, 0))
            }
        }
    }
}

impl Disk for Directory {
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let file = match entry.file_name().to_str().unwrap_or_default() {
                "index" => Some(DiskFile::Index),
                "names" => Some(DiskFile::Names),
                "mixed" => Some(DiskFile::Mixed),
                name => name
                    .strip_prefix("data.")
                    .and_then(|n| n.parse().ok())
                    .map(DiskFile::Data),
            };
            files.extend(file.zip(entry.metadata().ok().map(|meta| meta.len())));
        }
        Ok(files)
    }

    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.with(file, |file| file.read_exact_at(into, offset))
    }

    fn read_parts(
        &self,
        file: DiskFile,
        offset: u64,
        parts: &mut [IoSliceMut<'_>],
    ) -> io::Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.with(file, |file| {
            match nix::sys::uio::preadv(file, parts, offset as i64)? {
                read if read == len => Ok(()),
                _ => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        })
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()> {
        self.with(file, |file| file.write_all_at(data, offset))
    }

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()> {
        self.with(file, |file| file.set_len(len))
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_in_steps(&|| ())
    }

    fn sync_in_steps(&self, stepped: &dyn Fn()) -> io::Result<()> {
        let open: Vec<_> = self.open.read().values().cloned().collect();
        open.iter()
            .try_for_each(|file| file.sync_data().map(|()| stepped()))?;
        File::open(&self.path)?.sync_all()
    }

    fn threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (cores * 2).clamp(4, 32)
    }
}

/// One file of a [`Disk`] as a stream, which ends at `limit`.
pub struct Stream<'a> {
    pub disk: &'a dyn Disk,
    pub file: DiskFile,
    pub offset: u64,
    pub limit: u64,
}

impl io::Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min((self.limit - self.offset) as usize);
        self.disk.read(self.file, self.offset, &mut into[..len])?;
        self.offset += len as u64;
        Ok(len)
    }
}

impl io::Write for Stream<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.offset + data.len() as u64 > self.limit {
            let full = "--cache-size leaves no room for more";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, full));
        }
        self.disk.write(self.file, self.offset, data)?;
        self.offset += data.len() as u64;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
