//! A directory as a source, which is how NFS, Lustre and the like are reached.
//!
//! Any call may hang, so every one runs in a pool, closing a descriptor included. Metadata has its
//! own pool, which hung reads cannot fill.

mod acl;
mod beneath;
mod inode;
mod names;
mod public;
mod reader;
mod settle;

pub use acl::grants_everyone;
pub use reader::CHUNK_BYTES;

pub use acl::mode_suffices;

use super::{Access, Attrs, Backend, Cursor, Error, Page, Result, Version};
use crate::pool::Pool;
use beneath::Root;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use rustix::{fs::AtFlags, io::Errno};
use std::{ops::Range, path::Path, sync::Arc, time::Duration};

/// More than the requests that [`super::Source`] lets hang, so that there is a thread for the next.
const METADATA_THREADS: usize = 2048;
const BACKGROUND_THREADS: usize = 128;

pub struct Directory {
    name: String,
    root: Arc<Root>,
    allow_other: bool,
    clock: settle::Clock,
    metadata: Pool,
    /// For calls that no reader waits for.
    background: Pool,
    lister: Arc<names::Lister>,
    reader: Arc<reader::Reader>,
    public: Arc<public::Public>,
}

impl Directory {
    pub fn new(path: &Path, access: &Access) -> Result<Self> {
        let path = std::path::absolute(path).map_err(|error| Error::Failed(error.to_string()))?;
        let path: std::path::PathBuf = path.components().collect();
        let root = Arc::new(Root::new(path.clone()));
        Ok(Self {
            name: path.to_string_lossy().into(),
            allow_other: access.allow_other,
            clock: settle::Clock::default(),
            metadata: Pool::new("source-names", METADATA_THREADS),
            background: Pool::new("source-rights", BACKGROUND_THREADS),
            lister: Arc::new(names::Lister::new(root.clone())),
            reader: Arc::new(reader::Reader::new(root.clone(), access.allow_other)),
            public: Arc::new(public::Public::new(root.clone())),
            root,
        })
    }

    /// Whether other users read through the mount, so that attributes carry ACLs.
    pub fn mirrors_rights(&self) -> bool {
        self.allow_other
    }

    /// Says what the root was when it last had entries. An empty directory in its place is then
    /// taken for a bare mount point.
    pub fn expect_root(&self, earlier: Attrs) {
        self.root.expect(earlier);
    }

    /// How much longer the file had to stay unchanged, `ago` before now, for its times to be sure
    /// to show the next change.
    pub fn settles_in(&self, attrs: &Attrs, ago: Duration) -> Duration {
        self.clock.settles_in(attrs, ago)
    }

    /// The attributes of the root and of each directory down to the one that holds `path`. Unless
    /// `from_server`, the kernel may answer from its cache, as it would for a user of this host.
    pub(super) async fn stat_above(&self, path: &[u8], from_server: bool) -> Result<Vec<Attrs>> {
        let (root, path, with_acls) = (self.root.clone(), path.to_vec(), self.allow_other);
        let sync = if from_server {
            inode::FROM_SERVER
        } else {
            AtFlags::empty()
        };
        let stat = move || {
            let directories = inode::directories_above(&path);
            directories
                .map(|dir| inode::attrs(&root, dir, with_acls, sync))
                .collect()
        };
        self.root.unless_remounted(self.metadata.run(stat)).await
    }

    pub(super) async fn read_current(
        &self,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<(Bytes, Attrs)> {
        self.reader.clone().read_current(path, attrs, range).await
    }

    /// Keeps a file that is open as version `old` open as version `new`.
    pub async fn carry_over(&self, path: &[u8], old: &Version, new: &Version) {
        let (reader, path) = (self.reader.clone(), path.to_vec());
        let (old, new) = (old.clone(), new.clone());
        (self.metadata)
            .run(move || reader.carry_over(path, old, new))
            .await;
    }
}

#[async_trait::async_trait]
impl Backend for Directory {
    fn name(&self) -> &str {
        &self.name
    }

    fn lists_attrs(&self) -> bool {
        false
    }

    fn directory(&self) -> Option<&Directory> {
        Some(self)
    }

    fn worth_repeating(&self) -> bool {
        false
    }

    async fn check(&self) -> Result<()> {
        let root = self.root.clone();
        self.metadata.run(move || root.check()).await
    }

    async fn is_public(&self, path: &[u8], version: &Version) -> bool {
        let (public, path, version) = (self.public.clone(), path.to_vec(), version.clone());
        self.background
            .run(move || public.is_public(&path, &version))
            .await
    }

    async fn list(&self, dir: &[u8], from: Cursor) -> Result<Page> {
        let (lister, dir) = (self.lister.clone(), dir.to_vec());
        self.root
            .unless_remounted(self.metadata.run(move || lister.page(&dir, &from)))
            .await
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        let (root, path, with_acls) = (self.root.clone(), path.to_vec(), self.allow_other);
        let stat = move || inode::attrs(&root, &path, with_acls, inode::FROM_SERVER);
        self.root.unless_remounted(self.metadata.run(stat)).await
    }

    async fn read(
        &self,
        path: &[u8],
        attrs: &Attrs,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        Ok(self.reader.clone().stream(path, attrs, range).boxed())
    }
}

/// How many descriptors this process may have open.
fn descriptor_limit() -> u64 {
    use nix::sys::resource::{Resource, getrlimit};
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            // `ELOOP` is a symlink where a directory or a file was.
            Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG => Self::NotFound,
            Errno::ACCESS | Errno::PERM => Self::Denied(errno.to_string()),
            Errno::INVAL | Errno::ISDIR | Errno::NXIO | Errno::NOTSUP | Errno::OVERFLOW => {
                Self::Failed(errno.to_string())
            }
            // Network filesystems report an outage in many ways, `EIO` and `ESTALE` among them.
            _ => Self::Unavailable(errno.to_string()),
        }
    }
}
