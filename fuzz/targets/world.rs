//! A whole filesystem in memory, on a clock that skips every wait.

use aicache::{
    cache::disk::{Disk, DiskFile},
    catalog::FileId,
    source::{Attrs, Backend, Cursor, Entry, Error, Kind, Page, Result, Source, Version},
    vfs::{Memory, Options, Vfs},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    sync::{Arc, LazyLock},
    time::Duration,
};

pub const DISK_BYTES: u64 = 1 << 20;
/// Of the skipping clock.
const HUNG_AFTER: Duration = Duration::from_secs(300);
/// With their sizes. One with none is a directory.
const PATHS: [(&str, Option<u64>); 5] = [
    ("a", Some(100)),
    ("b", Some(5000)),
    ("d", None),
    ("d/big", Some(135_000)),
    ("d/empty", Some(0)),
];

/// Each file is another stretch of this.
static TAPE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut tape = vec![0; 1 << 19];
    blake3::Hasher::new().finalize_xof().fill(&mut tape);
    tape
});

fn content(size: u64) -> &'static [u8] {
    &TAPE[size as usize..][..size as usize]
}

fn attrs(size: Option<u64>) -> Attrs {
    Attrs {
        kind: size.map_or(Kind::Directory, |_| Kind::File),
        size: size.unwrap_or(0),
        mode: 0o755,
        version: Version(vec![1]),
        ..Attrs::default()
    }
}

struct Dataset;

#[async_trait::async_trait]
impl Backend for Dataset {
    fn name(&self) -> &str {
        "m"
    }

    fn lists_attrs(&self) -> bool {
        true
    }

    async fn list(&self, dir: &[u8], _: Cursor) -> Result<Page> {
        let mut page = Page::default();
        for (path, size) in PATHS {
            let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
            if parent.as_bytes() == dir {
                let attrs = attrs(size);
                page.entries.push(&Entry {
                    name: name.as_bytes(),
                    kind: attrs.kind,
                    attrs: Some(attrs),
                });
            }
        }
        Ok(page)
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        let mut all = PATHS.into_iter().chain([("", None)]);
        let found = all.find(|(known, _)| known.as_bytes() == path);
        Ok(attrs(found.ok_or(Error::NotFound)?.1))
    }

    async fn read(
        &self,
        path: &[u8],
        wanted: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let found = self.stat(path).await.map_err(|_| Error::Changed)?;
        if (found.size, &found.version) != (wanted.size, &wanted.version) {
            return Err(Error::Changed);
        }
        let bytes = &content(found.size)[range.start as usize..range.end as usize];
        Ok(futures_util::stream::iter([Ok(Bytes::from_static(bytes))]).boxed())
    }
}

#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<BTreeMap<DiskFile, Vec<u8>>>>);

impl MemoryDisk {
    /// As a mount leaves it that has read every file.
    pub fn filled() -> Self {
        static FILLED: LazyLock<MemoryDisk> = LazyLock::new(|| {
            let disk = MemoryDisk::default();
            with_vfs(disk.clone(), DISK_BYTES, async |_| {});
            disk
        });
        Self(Arc::new(Mutex::new(FILLED.0.lock().clone())))
    }

    pub fn change<T>(&self, file: DiskFile, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        change(self.0.lock().entry(file).or_default())
    }
}

impl Disk for MemoryDisk {
    fn files(&self) -> io::Result<Vec<(DiskFile, u64)>> {
        let files = self.0.lock();
        Ok(files.iter().map(|(&f, b)| (f, b.len() as u64)).collect())
    }

    fn read(&self, file: DiskFile, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.change(file, |bytes| {
            io::Read::read_exact(&mut bytes.get(offset as usize..).unwrap_or(&[]), into)
        })
    }

    fn write(&self, file: DiskFile, offset: u64, data: &[u8]) -> io::Result<()> {
        self.change(file, |bytes| {
            let mut cursor = io::Cursor::new(bytes);
            cursor.set_position(offset);
            io::Write::write_all(&mut cursor, data)
        })
    }

    fn truncate(&self, file: DiskFile, len: u64) -> io::Result<()> {
        self.change(file, |bytes| bytes.resize(len as usize, 0));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn threads(&self) -> usize {
        0
    }
}

/// Opens a filesystem on `disk`, lets `act` loose on it, checks every file, and closes it.
pub fn with_vfs(disk: MemoryDisk, disk_bytes: u64, act: impl AsyncFnOnce(&Arc<Vfs>)) {
    let options = Options {
        ram_bytes: aicache::config::MIN_RAM_BYTES,
        cache_dir: "unused".into(),
        disk_bytes,
        metadata_ttl: Some(Duration::from_secs(60)),
        source_bandwidth: None,
        snapshot: None,
        ownership: None,
        allow_other: true,
    };
    let file = || memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap().into();
    let (catalog, plans) = (file(), file());
    let life = async {
        let source = Source::new(Arc::new(Dataset), HUNG_AFTER);
        let vfs = Vfs::open_on(Arc::new(disk), source, options, Memory { catalog, plans }).unwrap();
        act(&vfs).await;
        read_everything(&vfs).await;
        vfs.stats();
        vfs.close().await;
    };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let ended = runtime.block_on(async { tokio::time::timeout(HUNG_AFTER, life).await });
    ended.expect("nothing hangs");
}

pub async fn read_everything(vfs: &Arc<Vfs>) {
    for (path, size) in PATHS {
        let mut id = FileId::ROOT;
        for name in path.split('/') {
            id = vfs.lookup(id, name.as_bytes(), 1).finish().await.unwrap();
        }
        if let Some(size) = size {
            let data = vfs
                .read(id, 0, 1 << 20, aicache::catalog::Requester::root(1))
                .finish()
                .await
                .unwrap();
            let bytes = data.slices().collect::<Vec<_>>().concat();
            assert!(bytes == content(size), "wrong bytes in {path}");
        }
    }
}
