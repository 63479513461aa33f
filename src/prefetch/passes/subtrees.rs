//! Finds the subtrees that passes go over, from the first few files that are read in each.

use super::files::GUESS_AFTER_FILES;
use crate::{
    catalog::{FileId, Nodes},
    prefetch::reads::{Read, SILENCE},
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// Files read further apart than this are no pass.
pub const LONGEST_GAP: Duration = SILENCE.saturating_mul(5);
const MAX_LOOSE_FILES: usize = 128;
/// One thread's files show its dataset, where all threads' may be of several jobs.
const FILES_OF_ONE_THREAD: usize = 5;
/// Files that fall into this few subdirectories, with this many in each, are of separate subtrees.
const MAX_BRANCHES: usize = 4;
const FILES_OF_BRANCH: usize = 3;
/// Passes in this many subdirectories of one directory are parts of one pass over it.
const MERGED_BRANCHES: usize = 8;
const MAX_EXTENSION_BYTES: usize = 12;

/// The type of a file, as its name gives it. Numbered and long suffixes count as no extension.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Extension([u8; MAX_EXTENSION_BYTES]);

impl Extension {
    pub fn of(file: FileId, nodes: &Nodes) -> Self {
        Self::of_name(nodes.name(file))
    }

    fn of_name(name: &[u8]) -> Self {
        let mut extension = Self::default();
        let dot = name.iter().rposition(|&byte| byte == b'.');
        let suffix = dot.map_or(&[][..], |dot| &name[dot + 1..]);
        // A last digit is common, as in mp3 and h5.
        if let [stem @ .., last] = suffix
            && !stem.is_empty()
            && stem.iter().all(u8::is_ascii_alphabetic)
            && last.is_ascii_alphanumeric()
            && let Some(bytes) = extension.0.get_mut(..suffix.len())
        {
            bytes.copy_from_slice(suffix);
            bytes.make_ascii_lowercase();
        }
        extension
    }
}

/// The files of one type in one subtree.
#[derive(Clone, Copy)]
pub struct Scope {
    pub root: FileId,
    pub extension: Extension,
}

impl Scope {
    pub fn holds(self, file: FileId, extension: Extension, nodes: &Nodes) -> bool {
        self.extension == extension && nodes.is_within(file, self.root)
    }

    pub fn contains(self, other: Self, nodes: &Nodes) -> bool {
        self.holds(other.root, other.extension, nodes)
    }

    /// The scope of the lowest directory above that has many passes beneath it, or else this one.
    /// A dataset with a directory for each sample or clip would otherwise never be seen whole.
    pub fn widened(self, others: impl Iterator<Item = Self>, nodes: &Nodes) -> Self {
        let alike = others.filter(|other| other.extension == self.extension);
        let roots: Vec<_> = alike.map(|other| other.root).chain([self.root]).collect();
        let mut above = nodes.ancestry(self.root).map(|dir| nodes.parent(dir));
        let root = above.find(|&dir| branches(dir, &roots, nodes).len() >= MERGED_BRANCHES);
        Self {
            root: root.unwrap_or(self.root),
            ..self
        }
    }

    /// As the stats show it, such as `/train/*.jpg`.
    pub fn pattern(self, nodes: &Nodes) -> String {
        let extension = String::from_utf8_lossy(&self.extension.0);
        let path = match extension.trim_end_matches('\0') {
            "" => nodes.path(self.root),
            extension => nodes.path_in(self.root, format!("*.{extension}").as_bytes()),
        };
        format!("/{}", String::from_utf8_lossy(&path))
    }
}

/// Groups those of `ids` that are beneath `dir` by the entry of `dir` that leads to them.
fn branches(dir: FileId, ids: &[FileId], nodes: &Nodes) -> Vec<Vec<FileId>> {
    let mut branches: BTreeMap<FileId, Vec<FileId>> = BTreeMap::new();
    for &id in ids {
        if let Some(branch) = nodes.ancestry(id).find(|&at| nodes.parent(at) == dir) {
            branches.entry(branch).or_default().push(id);
        }
    }
    branches.into_values().collect()
}

/// The few subtrees that hold nearly all of `files`. Many subdirectories with a file or two in each
/// are the classes of one dataset, and a few with many files in each are separate subtrees.
fn roots(files: &[FileId], nodes: &Nodes) -> Vec<FileId> {
    let Some(&first) = files.first() else {
        return Vec::new();
    };
    let common = |dir, &file| nodes.common_dir(dir, file);
    let dir = files.iter().fold(nodes.parent(first), common);
    let mut branches = branches(dir, files, nodes);
    branches.retain(|branch| (FILES_OF_BRANCH..files.len()).contains(&branch.len()));
    let strays = files.len() - branches.iter().map(Vec::len).sum::<usize>();
    if branches.len() > MAX_BRANCHES || strays > files.len() / 8 {
        return vec![dir];
    }
    let roots = branches.iter().flat_map(|branch| roots(branch, nodes));
    roots.collect()
}

struct LooseFile {
    /// Its first read, stretched to as many bytes as have been read of it.
    read: Read,
    extension: Extension,
    at: Instant,
}

/// The files that have been read lately outside any pass.
#[derive(Default)]
pub struct Loose(Vec<LooseFile>);

impl Loose {
    /// Returns the scopes of the passes that `read` reveals, and how many files bear them out.
    pub fn add(
        &mut self,
        read: &Read,
        nodes: &Nodes,
        cache_bytes: u64,
        now: Instant,
    ) -> Option<(Vec<Scope>, u64)> {
        if read.bytes.is_empty() {
            return None;
        }
        let extension = Extension::of(read.file, nodes);
        if let Some(loose) = self.0.iter_mut().find(|loose| loose.read.file == read.file) {
            loose.read.bytes.end += read.bytes.end - read.bytes.start;
            loose.read.fetched_bytes += read.fetched_bytes;
            loose.at = now;
        } else {
            if self.0.len() >= MAX_LOOSE_FILES {
                self.0.remove(0);
            }
            let (read, at) = (read.clone(), now);
            self.0.push(LooseFile {
                read,
                extension,
                at,
            });
        }
        let alike = self.0.iter().filter(|loose| loose.extension == extension);
        let alike = alike.map(|loose| &loose.read);
        let witnesses = alike.clone().count() as u64;
        // A few large files are no reason to guess, but once they would flush the cache, a fixed
        // share of them should stay in it.
        let bytes = |loose: &LooseFile| loose.read.bytes.end - loose.read.bytes.start;
        if witnesses < GUESS_AFTER_FILES && self.0.iter().map(bytes).sum::<u64>() < cache_bytes / 2
        {
            return None;
        }
        let own = alike.clone().filter(|loose| loose.thread == read.thread);
        let files: Vec<_> = match own.clone().count() >= FILES_OF_ONE_THREAD {
            true => own.map(|loose| loose.file).collect(),
            false => Vec::new(),
        };
        let all: Vec<_> = alike.map(|loose| loose.file).collect();
        let mut found = roots(&all, nodes);
        if found.len() == 1 && !files.is_empty() {
            let own_roots = roots(&files, nodes);
            if own_roots.iter().all(|&own| nodes.is_within(own, found[0])) {
                found = own_roots;
            }
        }
        let scopes = found.into_iter().map(|root| Scope { root, extension });
        Some((scopes.collect(), witnesses))
    }

    /// Removes and returns the reads of the files in `scope`.
    pub fn take(&mut self, scope: Scope, nodes: &Nodes) -> Vec<Read> {
        let is_held = |loose: &mut LooseFile| scope.holds(loose.read.file, loose.extension, nodes);
        let taken = self.0.extract_if(.., is_held);
        taken.map(|loose| loose.read).collect()
    }

    /// Forgets the files of `read`'s type that its thread has read. Others stay, since a plan may
    /// name a job's images and not its labels.
    pub fn excuse(&mut self, read: &Read, nodes: &Nodes) {
        self.0.retain(|loose| {
            loose.read.thread != read.thread || loose.extension != Extension::of(read.file, nodes)
        });
    }

    pub fn drop_lapsed(&mut self, now: Instant) {
        self.0.retain(|loose| now - loose.at < LONGEST_GAP);
    }
}

#[cfg(test)]
mod tests {
    use super::Extension;

    #[test]
    fn numbered_suffixes_do_not_divide_a_dataset() {
        let of = |name: &str| Extension::of_name(name.as_bytes());
        for name in [
            "a",
            "a.",
            "a.0001",
            "a.tfrecord-00001",
            "a.z01",
            "a.abcdefghijklm",
        ] {
            assert!(of(name) == Extension::default(), "{name}");
        }
        assert!(of("a.JPG") == of("b.c.jpg") && of("a.mp3") != of("a.mp4"));
    }
}
