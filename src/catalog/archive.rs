//! The catalog as a file: a snapshot, or the names that a cache keeps across mounts.
//!
//! `docs/formats.md` describes the bytes. No record is used before its chunk has been checked.

use super::{Catalog, FileId, LONG_AGO, MAX_PATH_BYTES, NEVER, Notes};
use crate::source::{Attrs, Kind, Version};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    io::{self, Read, Write},
};

const MAGIC: &[u8; 14] = b"aicache names\n";
/// Format 2 adds [`HAS_RIGHTS`], and is written only where that is needed.
const VERSIONS: [u16; 2] = [1, 2];
/// Set in a mode if the entry's ACL was looked for, so that it is fit to show to other users.
const HAS_RIGHTS: u16 = 1 << 15;
const CHUNK_BYTES: usize = 1 << 20;
/// A chunk's length and hash.
const CHUNK_HEAD_BYTES: usize = 36;
const DAMAGED: &str = "it is damaged or cut short";

#[derive(Serialize, Deserialize)]
enum Record<'a> {
    Source(&'a str),
    /// The first is the root. Then come the children of each directory, in the order of the
    /// directories' own records.
    Entry(Tail<'a>, Kind, #[serde(borrow)] Option<Delta<'a>>),
    /// Ends one directory's children, and says whether they are all of them.
    EndOfDirectory(bool),
}

/// How many bytes are the same as in the entry before, and the rest.
#[derive(Serialize, Deserialize)]
struct Tail<'a>(usize, &'a [u8]);

/// Attributes as their difference from those of the entry before.
#[derive(Serialize, Deserialize)]
struct Delta<'a> {
    size: u64,
    mtime_ns: i64,
    ctime_ns: i64,
    mode: u16,
    uid: u32,
    gid: u32,
    #[serde(borrow)]
    version: Tail<'a>,
    extra: &'a [u8],
}

impl<'a> Tail<'a> {
    fn new(before: &[u8], now: &'a [u8]) -> Self {
        let same = before.iter().zip(now).take_while(|(a, b)| a == b).count();
        Self(same, &now[same..])
    }

    fn apply(&self, bytes: &mut Vec<u8>) {
        bytes.truncate(self.0);
        bytes.extend(self.1);
    }
}

impl<'a> Delta<'a> {
    fn new(before: &Attrs, now: &'a Attrs) -> Self {
        Self {
            size: now.size,
            mtime_ns: now.mtime_ns.wrapping_sub(before.mtime_ns),
            ctime_ns: now.ctime_ns.wrapping_sub(now.mtime_ns),
            mode: now.mode ^ before.mode,
            uid: now.uid ^ before.uid,
            gid: now.gid ^ before.gid,
            version: Tail::new(&before.version.0, &now.version.0),
            extra: &now.extra,
        }
    }

    fn apply(&self, attrs: &mut Attrs) {
        attrs.size = self.size;
        attrs.mtime_ns = attrs.mtime_ns.wrapping_add(self.mtime_ns);
        attrs.ctime_ns = attrs.mtime_ns.wrapping_add(self.ctime_ns);
        attrs.mode ^= self.mode;
        attrs.uid ^= self.uid;
        attrs.gid ^= self.gid;
        let Version(version) = &mut attrs.version;
        self.version.apply(version);
        attrs.extra = self.extra.into();
    }
}

/// Each chunk's hash covers the hash before it, so that chunks cannot be dropped or reordered.
fn chain(before: &[u8; 32], chunk: &[u8]) -> [u8; 32] {
    blake3::keyed_hash(before, chunk).into()
}

struct Writer<W> {
    out: W,
    chunk: Vec<u8>,
    hash: [u8; 32],
}

impl<W: Write> Writer<W> {
    fn push(&mut self, record: &Record<'_>) -> io::Result<()> {
        postcard::to_io(record, &mut self.chunk).map_err(io::Error::other)?;
        match self.chunk.len() >= CHUNK_BYTES {
            true => self.flush(),
            false => Ok(()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.hash = chain(&self.hash, &self.chunk);
        self.out
            .write_all(&(self.chunk.len() as u32).to_le_bytes())?;
        self.out.write_all(&self.hash)?;
        self.out.write_all(&self.chunk)?;
        self.chunk.clear();
        Ok(())
    }
}

impl Catalog {
    pub fn save(&self, mut out: impl Write) -> io::Result<()> {
        let version = VERSIONS[usize::from(self.guards())];
        out.write_all(&[&MAGIC[..], &version.to_le_bytes()].concat())?;
        let (chunk, hash) = (Vec::new(), [0; 32]);
        let mut writer = Writer { out, chunk, hash };
        writer.push(&Record::Source(self.identity()))?;
        let (mut last_name, mut last_attrs) = (&b""[..], Attrs::default());
        let mut dirs = VecDeque::new();
        let (mut children, mut listed, mut replaced_at) = (vec![FileId::ROOT], true, 0);
        loop {
            for id in children {
                let (name, kind) = (self.nodes.name(id), self.nodes.kind(id));
                let attrs = self.attrs_to_save(id, replaced_at);
                let delta = attrs.as_ref().map(|attrs| Delta::new(&last_attrs, attrs));
                writer.push(&Record::Entry(Tail::new(last_name, name), kind, delta))?;
                (last_name, last_attrs) = (name, attrs.unwrap_or(last_attrs));
                dirs.extend((kind == Kind::Directory).then_some(id));
            }
            writer.push(&Record::EndOfDirectory(listed))?;
            let Some(dir) = dirs.pop_front() else {
                return writer.flush();
            };
            listed = self.nodes.listed(dir) != NEVER;
            children = self.with_children(dir, <[_]>::to_vec);
            replaced_at = self
                .nodes
                .notes_above(dir)
                .map(|it| it.replaced_at)
                .max()
                .unwrap_or(0);
        }
    }

    /// Notes are not saved, so neither are the attributes of a file that its notes put in doubt.
    fn attrs_to_save(&self, id: FileId, replaced_at: u32) -> Option<Attrs> {
        let bound = self.nodes.bound(id)?;
        let is_doubtful = bound.binding.is_following() || id.0 <= replaced_at;
        let mut attrs =
            Some(bound.attrs).filter(|it| it.kind == Kind::Directory || !is_doubtful)?;
        if self.guards() && !self.has_doubtful_rights(id) {
            attrs.mode |= HAS_RIGHTS;
        }
        Some(attrs)
    }

    /// Whether `input` begins as the names of some other source do.
    pub fn is_of_another_source(&self, input: impl Read) -> bool {
        let mut start = Vec::new();
        let _ = input
            .take(2 * MAX_PATH_BYTES as u64)
            .read_to_end(&mut start);
        let records = start
            .get(MAGIC.len() + 2 + CHUNK_HEAD_BYTES..)
            .unwrap_or_default();
        matches!(postcard::from_bytes(records), Ok(Record::Source(source)) if !is_same_source(source, self.identity()))
    }

    /// Fills a new catalog with names, all of them expired. After an error it holds the ones so far.
    pub fn load(&self, mut input: impl Read) -> Result<()> {
        let mut header = [0; MAGIC.len() + 2];
        let is_ours = input.read_exact(&mut header).is_ok() && header.starts_with(MAGIC);
        ensure!(is_ours, "it is not an aicache snapshot");
        let [.., low, high] = header;
        let version = u16::from_le_bytes([low, high]);
        ensure!(
            VERSIONS.contains(&version),
            "it has format {version}, and this aicache reads formats {VERSIONS:?}"
        );
        let mut loader = Loader {
            catalog: self,
            dirs: VecDeque::from([FileId::NONE]),
            last: None,
            name: Vec::new(),
            attrs: Attrs::default(),
        };
        let (mut hash, mut chunk) = ([0; 32], Vec::new());
        while !loader.dirs.is_empty() {
            let mut head = [0; CHUNK_HEAD_BYTES];
            input.read_exact(&mut head).context(DAMAGED)?;
            let [a, b, c, d, expected @ ..] = head;
            let len = u32::from_le_bytes([a, b, c, d]) as usize;
            ensure!(len <= 2 * CHUNK_BYTES, DAMAGED);
            chunk.resize(len, 0);
            input.read_exact(&mut chunk).context(DAMAGED)?;
            hash = chain(&hash, &chunk);
            ensure!(hash == expected, DAMAGED);
            let mut rest = &chunk[..];
            while !rest.is_empty() {
                let record;
                (record, rest) = postcard::take_from_bytes(rest).context(DAMAGED)?;
                loader.apply(record)?;
            }
        }
        Ok(())
    }
}

/// A snapshot may spell a directory with a symlink or `..` in it, which a mount never does.
fn is_same_source(recorded: &str, ours: &str) -> bool {
    let is_ours = |path: std::path::PathBuf| path.as_os_str() == ours;
    recorded == ours
        || recorded.starts_with('/') && std::fs::canonicalize(recorded).is_ok_and(is_ours)
}

struct Loader<'a> {
    catalog: &'a Catalog,
    /// Directories whose children are still to come. `NONE` stands for the root's parent.
    dirs: VecDeque<FileId>,
    /// The entry before, if it is of the same directory.
    last: Option<FileId>,
    name: Vec<u8>,
    attrs: Attrs,
}

impl Loader<'_> {
    fn apply(&mut self, record: Record<'_>) -> Result<()> {
        let (catalog, nodes) = (self.catalog, &self.catalog.nodes);
        let dir = *self.dirs.front().context(DAMAGED)?;
        match record {
            Record::Source(source) if is_same_source(source, catalog.identity()) => {}
            Record::Source(source) => bail!("it is of {source}, not of {}", catalog.identity()),
            Record::Entry(name, kind, delta) => {
                name.apply(&mut self.name);
                let name = &self.name[..];
                let id = if dir == FileId::NONE {
                    ensure!(self.last.is_none() && kind == Kind::Directory, DAMAGED);
                    FileId::ROOT
                } else {
                    let in_order = self.last.is_none_or(|id| nodes.name(id) < name);
                    let is_name = !matches!(name, b"" | b"." | b"..")
                        && name.len() <= 255
                        && memchr::memchr2(b'/', 0, name).is_none();
                    ensure!(in_order && is_name, DAMAGED);
                    nodes.add(dir, name, kind)?
                };
                if let Some(delta) = delta {
                    delta.apply(&mut self.attrs);
                    self.attrs.kind = kind;
                    ensure!(i64::try_from(self.attrs.size).is_ok(), DAMAGED);
                    let saved_mode = self.attrs.mode;
                    self.attrs.mode &= 0o7777;
                    nodes.set_attrs(id, &self.attrs, Notes::default())?;
                    self.attrs.mode = saved_mode;
                    let needs_rights = catalog.mirrors_rights() && !catalog.is_frozen();
                    if saved_mode & HAS_RIGHTS != 0 || !needs_rights {
                        nodes.set_confirmed(id, LONG_AGO);
                    }
                }
                self.last = Some(id);
                self.dirs.extend((kind == Kind::Directory).then_some(id));
                if dir != FileId::NONE {
                    catalog.dir(dir).children.write().push(id);
                }
            }
            Record::EndOfDirectory(listed) => {
                self.last = None;
                self.dirs.pop_front();
                if dir != FileId::NONE && listed {
                    catalog.dir(dir).children.write().shrink_to_fit();
                    nodes.set_listed(dir, LONG_AGO);
                }
            }
        }
        Ok(())
    }
}
