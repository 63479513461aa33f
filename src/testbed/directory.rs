//! The bucket as a FUSE directory that costs what an NFS mount does.
//!
//! A lookup, a `getattr`, the open of a file, a read and a page of a listing each take one round
//! trip, and none waits for another. The kernel keeps names, attributes and pages as it does for
//! NFS. A replaced object is a new inode, and the old one is stale.

use super::counters::Call;
use super::store::{Object, Query, Row, series_time};
use super::{Content, State};
use fuser::{
    BackgroundSession, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEntry, ReplyOpen, Request,
};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::time::{Duration, Instant};
use std::{path::Path, sync::Arc};
use tokio::runtime::Handle;

/// NFS's `acregmin`.
const ATTR_LIFETIME: Duration = Duration::from_secs(3);
/// NFS's `acdirmin`.
const NAME_LIFETIME: Duration = Duration::from_secs(30);
/// More than the kernel takes in one reply.
const PAGE_ENTRIES: usize = 4096;

/// Unmounts when dropped.
pub struct SlowDirectory {
    _session: BackgroundSession,
}

impl SlowDirectory {
    pub(super) fn mount(state: Arc<State>, runtime: Handle, mountpoint: &Path) -> io::Result<Self> {
        let tree = Arc::new(Tree {
            state,
            inodes: Mutex::default(),
            owner: (nix::unistd::geteuid().into(), nix::unistd::getegid().into()),
        });
        tree.number(Node {
            path: String::new(),
            version: None,
        });
        let mut config = fuser::Config::default();
        config.mount_options = vec![
            MountOption::RO,
            MountOption::NoAtime,
            MountOption::FSName("testbed".into()),
        ];
        Ok(Self {
            _session: fuser::spawn_mount(Server { tree, runtime }, mountpoint, &config)?,
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Node {
    /// A key, or for a directory the prefix of its keys.
    path: String,
    /// None for a directory.
    version: Option<u64>,
}

#[derive(Default)]
struct Inodes {
    /// Inode `n` is at `n - 1`.
    nodes: Vec<Node>,
    numbers: HashMap<Node, INodeNo>,
}

struct Tree {
    state: Arc<State>,
    inodes: Mutex<Inodes>,
    owner: (u32, u32),
}

impl Tree {
    fn number(&self, node: Node) -> INodeNo {
        let Inodes { nodes, numbers } = &mut *self.inodes.lock();
        *numbers.entry(node).or_insert_with_key(|node| {
            nodes.push(node.clone());
            INodeNo(nodes.len() as u64)
        })
    }

    /// The kernel gives back only numbers that it was given.
    fn node(&self, ino: INodeNo) -> Node {
        self.inodes.lock().nodes[ino.0 as usize - 1].clone()
    }

    /// None for a directory.
    fn object(&self, node: &Node) -> Result<Option<Object>, Errno> {
        let current = |id| {
            self.state
                .store
                .read()
                .get(&node.path, None)
                .filter(|it| it.id == id)
        };
        node.version
            .map(|id| current(id).ok_or(Errno::ESTALE))
            .transpose()
    }

    fn find(&self, path: String) -> Option<Node> {
        let store = self.state.store.read();
        if let Some(object) = store.get(&path, None) {
            return Some(Node {
                path,
                version: Some(object.id),
            });
        }
        let path = path + "/";
        let (rows, _) = store.list(&Query {
            prefix: &path,
            limit: 1,
            ..Query::default()
        });
        (!rows.is_empty()).then_some(Node {
            path,
            version: None,
        })
    }

    fn attrs(&self, node: Node) -> Result<FileAttr, Errno> {
        let (kind, perm, size, time) = match self.object(&node)? {
            Some(object) => (FileType::RegularFile, 0o644, object.size(), object.modified),
            None => (FileType::Directory, 0o755, 4096, series_time()),
        };
        Ok(FileAttr {
            ino: self.number(node),
            size,
            blocks: size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm,
            nlink: 1,
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: 1 << 20,
            flags: 0,
        })
    }

    /// An entry's offset is its inode number, which names the place to go on from.
    fn list(&self, directory: &str, offset: u64, reply: &mut ReplyDirectory) {
        let last = self
            .inodes
            .lock()
            .nodes
            .get((offset as usize).wrapping_sub(1))
            .cloned();
        let after = last.as_ref().map_or(directory, |node| &node.path);
        let query = Query {
            prefix: directory,
            delimiter: "/",
            after,
            limit: PAGE_ENTRIES,
            ..Query::default()
        };
        let (rows, _) = self.state.store.read().list(&query);
        for row in rows {
            let (kind, version) = match &row {
                Row::Object { object, .. } => (FileType::RegularFile, Some(object.id)),
                Row::Prefix(_) => (FileType::Directory, None),
            };
            let ino = self.number(Node {
                path: row.name().into(),
                version,
            });
            let name = row.name()[directory.len()..].trim_end_matches('/');
            if !name.is_empty() && reply.add(ino, ino.0, kind, name) {
                break;
            }
        }
    }

    async fn send(
        &self,
        key: &str,
        content: &Content,
        offset: u64,
        size: u32,
        mut ready: Instant,
        reply: ReplyData,
    ) {
        let pieces: Vec<_> = content.pieces(offset..offset + u64::from(size)).collect();
        let mut left: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
        while left > 0 {
            let slice = left.min(self.state.link().slice_bytes());
            ready = self.state.carry(slice, ready).await;
            self.state.counters.lock().sent(key, slice);
            left -= slice;
        }
        reply.data_vectored(
            &pieces
                .iter()
                .map(|piece| IoSlice::new(piece))
                .collect::<Vec<_>>(),
        );
    }
}

struct Server {
    tree: Arc<Tree>,
    runtime: Handle,
}

impl Server {
    /// Runs `work` after one round trip about `path`, and tells it when that ended.
    fn remotely<F: Future<Output = ()> + Send>(
        &self,
        call: Call,
        path: String,
        work: impl FnOnce(Arc<Tree>, Instant) -> F + Send + 'static,
    ) {
        let (tree, arrived) = (self.tree.clone(), Instant::now());
        self.runtime.spawn(async move {
            let state = &tree.state;
            state.counters.lock().count(call);
            let answers = |faults: &super::Faults| {
                let faults = faults.on(&path, call == Call::Read);
                !(faults.hang || faults.down)
            };
            if !answers(&state.faults.borrow()) {
                state.counters.lock().hung += 1;
                let _ = state.faults.subscribe().wait_for(answers).await;
            }
            let ready = state.round_trip(arrived).await;
            work(tree, ready).await;
        });
    }
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // A kernel that grants less is only slower.
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        let _ = config.set_max_background(4096);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let path = self.tree.node(parent).path + &name.to_string_lossy();
        self.remotely(Call::Stat, path.clone(), async move |tree, _| {
            match tree
                .find(path)
                .ok_or(Errno::ENOENT)
                .and_then(|node| tree.attrs(node))
            {
                Ok(attrs) => {
                    reply.entry_with_ttls(&ATTR_LIFETIME, &NAME_LIFETIME, &attrs, Generation(0))
                }
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let node = self.tree.node(ino);
        self.remotely(
            Call::Stat,
            node.path.clone(),
            async move |tree, _| match tree.attrs(node) {
                Ok(attrs) => reply.attr(&ATTR_LIFETIME, &attrs),
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let node = self.tree.node(ino);
        self.remotely(
            Call::Open,
            node.path.clone(),
            async move |tree, _| match tree.object(&node) {
                Ok(_) => reply.opened(
                    FileHandle(0),
                    FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH,
                ),
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let node = self.tree.node(ino);
        self.remotely(
            Call::Read,
            node.path.clone(),
            async move |tree, ready| match tree
                .object(&node)
                .and_then(|it| it.and_then(|it| it.content).ok_or(Errno::EISDIR))
            {
                Ok(content) => {
                    tree.send(&node.path, &content, offset, size, ready, reply)
                        .await
                }
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let path = self.tree.node(ino).path;
        self.remotely(Call::List, path.clone(), async move |tree, _| {
            tree.list(&path, offset, &mut reply);
            reply.ok();
        });
    }
}
