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

pub use acl::mode_suffices;

use super::{Access, Attrs, Backend, Cursor, Error, Page, Result, Version};
use crate::pool::Pool;
use beneath::Root;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use rustix::io::Errno;
use std::{ops::Range, path::Path, sync::Arc};

const METADATA_THREADS: usize = 176;
const BACKGROUND_THREADS: usize = 128;

pub struct Directory {
    name: String,
    root: Arc<Root>,
    allow_other: bool,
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
            metadata: Pool::new("source-names", METADATA_THREADS),
            background: Pool::new("source-rights", BACKGROUND_THREADS),
            lister: Arc::new(names::Lister::new(root.clone())),
            reader: Arc::new(reader::Reader::new(root.clone())),
            public: Arc::new(public::Public::new(root.clone())),
            root,
        })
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
        self.metadata.run(move || lister.page(&dir, &from)).await
    }

    async fn stat(&self, path: &[u8]) -> Result<Attrs> {
        let (root, path, with_acls) = (self.root.clone(), path.to_vec(), self.allow_other);
        self.metadata
            .run(move || inode::attrs(&root, &path, with_acls))
            .await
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
