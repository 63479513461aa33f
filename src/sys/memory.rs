//! Mapped memory: the RAM tier's arena, and the catalog's tables, which outlive the process.

use crate::{
    extents::{Extents, padded},
    pool::Pool,
};
use parking_lot::Mutex;
use std::{
    fs::File,
    io,
    ops::{Deref, DerefMut},
    os::fd::AsRawFd,
    slice,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

const HUGE_PAGE_BYTES: u64 = 2 << 20;
const POPULATE_BYTES: u64 = 8 << 20;

struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping is plain memory; the types below decide who may touch which part of it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize, file: Option<(&File, u64)>) -> io::Result<Self> {
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (flags, fd, offset) = file.map_or((private, -1, 0), |(file, offset)| {
            (libc::MAP_SHARED, file.as_raw_fd(), offset as libc::off_t)
        });
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused address, so nothing that exists is touched.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, fd, offset) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let start = start.cast();
        let mapping = Self { start, len };
        mapping.advise(libc::MADV_DONTDUMP);
        Ok(mapping)
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the range is this mapping, and no advice given here changes its content.
        unsafe { libc::madvise(self.start.cast(), self.len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every borrow of this memory is tied to an owner of the mapping.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// A fixed amount of memory, lent out in page-aligned buffers. It cannot grow, which is what makes
/// the RAM limit hard.
pub struct Arena {
    mapping: Mapping,
    extents: Mutex<Extents>,
    /// The pages before this offset are, or are about to be, resident.
    populated: AtomicU64,
    populator: Pool,
}

/// Part of an [`Arena`], which gets it back on drop. Its first content is arbitrary.
pub struct Buffer {
    place: Place,
    len: usize,
}

enum Place {
    /// At this offset.
    Arena(Arc<Arena>, usize),
    /// See [`Buffer::packed`].
    Heap(Box<[u8]>),
}

impl Arena {
    pub fn new(bytes: u64) -> io::Result<Arc<Self>> {
        let mapping = Mapping::new(padded(bytes) as usize, None)?;
        mapping.advise(libc::MADV_HUGEPAGE);
        let extents = Mutex::new(Extents::new(padded(bytes), u64::MAX));
        Ok(Arc::new(Self {
            mapping,
            extents,
            populated: AtomicU64::new(0),
            populator: Pool::new("populate", 1),
        }))
    }

    pub fn allocate(self: &Arc<Self>, len: u32) -> Option<Buffer> {
        let offset = self.extents.lock().allocate(len.into())?;
        self.populate_beyond(offset);
        Some(Buffer {
            place: Place::Arena(self.clone(), offset as usize),
            len: len as usize,
        })
    }

    /// The first touch of a huge page can take many milliseconds, which must not fall to a
    /// thread that serves the network.
    fn populate_beyond(self: &Arc<Self>, offset: u64) {
        let step = POPULATE_BYTES.min(self.size() / 16) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let is_due =
            |end| (step > 0 && end < self.size().min(offset + 2 * step)).then_some(end + step);
        if let Ok(start) = self
            .populated
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, is_due)
        {
            let (arena, len) = (self.clone(), step.min(self.size() - start) as usize);
            // SAFETY: the range is within the mapping, and this advice changes no content.
            self.populator.spawn(move || unsafe {
                let start = arena.mapping.start.add(start as usize);
                libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE);
            });
        }
    }

    pub fn free_bytes(&self) -> u64 {
        self.extents.lock().free_bytes()
    }

    pub fn size(&self) -> u64 {
        self.mapping.len as u64
    }
}

impl Buffer {
    /// A copy of `bytes` on the heap, which takes no whole page. It cannot be used for direct I/O,
    /// and its owner must count it against the RAM limit.
    pub fn packed(bytes: &[u8]) -> Self {
        Self {
            place: Place::Heap(bytes.into()),
            len: bytes.len(),
        }
    }

    pub fn is_packed(&self) -> bool {
        matches!(self.place, Place::Heap(_))
    }

    /// The buffer and its padding, for direct I/O.
    pub fn pages(&self) -> &[u8] {
        let len = padded(self.len as u64) as usize;
        match &self.place {
            // SAFETY: the allocator gave this range of the mapping to this buffer alone.
            Place::Arena(arena, offset) => unsafe {
                slice::from_raw_parts(arena.mapping.start.add(*offset), len)
            },
            Place::Heap(bytes) => bytes,
        }
    }

    pub fn pages_mut(&mut self) -> &mut [u8] {
        let len = padded(self.len as u64) as usize;
        match &mut self.place {
            // SAFETY: as in `pages`, and `self` is borrowed exclusively.
            Place::Arena(arena, offset) => unsafe {
                slice::from_raw_parts_mut(arena.mapping.start.add(*offset), len)
            },
            Place::Heap(bytes) => bytes,
        }
    }

    /// Gives the buffer's pages back to the system until they are next written.
    pub fn release_pages(&mut self) {
        let Place::Arena(arena, _) = &self.place else {
            return;
        };
        // Otherwise the kernel would fill the hole again to make a huge page.
        arena.mapping.advise(libc::MADV_NOHUGEPAGE);
        let pages = self.pages_mut();
        // SAFETY: this only zeroes memory that is borrowed exclusively. Where the system's pages
        // are larger than the allocator's unit the range would be rounded up, so it is left alone.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let whole = pages.len() / page * page;
            libc::madvise(pages.as_mut_ptr().cast(), whole, libc::MADV_DONTNEED)
        };
    }
}

impl Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.pages()[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.pages_mut()[..len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Place::Arena(arena, offset) = &self.place {
            arena.extents.lock().free(*offset as u64, self.len as u64);
        }
    }
}

const CHUNK_BYTES: usize = 48 << 20;
const MAX_CHUNKS: usize = 2048;
const WORD_BYTES: usize = size_of::<u64>();

/// Two tables that only grow, in one file that another process can take over: words, and a log of
/// byte strings that never change once appended, with some groups of words among them.
/// The tables take the file's chunks in turn.
pub struct SharedTables {
    file: File,
    chunks: Box<[OnceLock<Mapping>]>,
    growing: Mutex<()>,
}

impl SharedTables {
    /// The file must be empty or made by this type, and in use by no other process.
    pub fn open(file: File) -> io::Result<Self> {
        let chunks = file.metadata()?.len() as usize / CHUNK_BYTES;
        let tables = Self {
            file,
            chunks: (0..MAX_CHUNKS).map(|_| OnceLock::new()).collect(),
            growing: Mutex::new(()),
        };
        for index in 0..chunks.max(2) {
            tables.map(index)?;
        }
        Ok(tables)
    }

    /// Makes `words` valid up to this index.
    pub fn grow_words(&self, index: usize) -> io::Result<()> {
        let _growing = self.growing.lock();
        self.map(index * WORD_BYTES / CHUNK_BYTES * 2).map(drop)
    }

    /// The `row`th group of `N` words. `N` must divide a chunk.
    pub fn words<const N: usize>(&self, row: usize) -> &[AtomicU64; N] {
        const { assert!(CHUNK_BYTES.is_multiple_of(N * WORD_BYTES)) };
        let at = row * N * WORD_BYTES;
        let chunk = self.chunk(at / CHUNK_BYTES * 2);
        // SAFETY: aligned, inside the chunk, and word chunks are only ever seen as atomics.
        unsafe { &*chunk.start.add(at % CHUNK_BYTES).cast() }
    }

    /// Adds `bytes` to the log, and returns where they are, which is never 0.
    pub fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        // SAFETY: `extend_log` lends room for `bytes`, which nobody else can reach yet.
        self.extend_log(bytes.len(), 1, |to| unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len());
        })
    }

    /// Adds `count` words of zeros to the log, and returns where they are, counted in words.
    pub fn append_words(&self, count: usize) -> io::Result<u64> {
        let len = count * WORD_BYTES;
        // SAFETY: as in `append`.
        let at = self.extend_log(len, WORD_BYTES, |to| unsafe { to.write_bytes(0, len) })?;
        Ok(at / WORD_BYTES as u64)
    }

    /// At most as many words as [`SharedTables::append_words`] put at `at`.
    pub fn log_words(&self, at: u64, count: usize) -> &[AtomicU64] {
        let start = self.in_log(at * WORD_BYTES as u64, count * WORD_BYTES);
        // SAFETY: aligned, inside the chunk, and only ever seen as atomics.
        unsafe { slice::from_raw_parts(start.cast(), count) }
    }

    fn extend_log(&self, len: usize, align: usize, fill: impl FnOnce(*mut u8)) -> io::Result<u64> {
        if len > CHUNK_BYTES {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let _growing = self.growing.lock();
        let mut at = (self.log_len() as usize)
            .max(WORD_BYTES)
            .next_multiple_of(align);
        if at % CHUNK_BYTES + len > CHUNK_BYTES {
            at = at.next_multiple_of(CHUNK_BYTES);
        }
        let chunk = self.map(at / CHUNK_BYTES * 2 + 1)?;
        fill(chunk.start.wrapping_add(at % CHUNK_BYTES));
        self.log_end().store((at + len) as u64, Ordering::Release);
        Ok(at as u64)
    }

    pub fn bytes(&self, at: u64, len: usize) -> &[u8] {
        // SAFETY: inside the chunk and before the log's end, so never written again.
        unsafe { slice::from_raw_parts(self.in_log(at, len), len) }
    }

    fn in_log(&self, at: u64, len: usize) -> *const u8 {
        let (at, end) = (at as usize, self.log_len() as usize);
        assert!(at >= WORD_BYTES && at + len <= end && at % CHUNK_BYTES + len <= CHUNK_BYTES);
        let chunk = self.chunk(at / CHUNK_BYTES * 2 + 1);
        chunk.start.wrapping_add(at % CHUNK_BYTES)
    }

    pub fn log_len(&self) -> u64 {
        self.log_end().load(Ordering::Acquire)
    }

    fn log_end(&self) -> &AtomicU64 {
        // SAFETY: the log's first word is aligned, and only ever seen as this atomic.
        unsafe { &*self.chunk(1).start.cast() }
    }

    fn chunk(&self, index: usize) -> &Mapping {
        self.chunks[index].get().expect("a chunk is mapped first")
    }

    fn map(&self, index: usize) -> io::Result<&Mapping> {
        let chunk = self.chunks.get(index).ok_or(io::ErrorKind::OutOfMemory)?;
        if let Some(mapping) = chunk.get() {
            return Ok(mapping);
        }
        let offset = (index * CHUNK_BYTES) as u64;
        if self.file.metadata()?.len() <= offset {
            self.file.set_len(offset + CHUNK_BYTES as u64)?;
        }
        let mapping = Mapping::new(CHUNK_BYTES, Some((&self.file, offset)))?;
        Ok(chunk.get_or_init(|| mapping))
    }
}
