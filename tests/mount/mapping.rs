//! A file read through memory, as loaders do.

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use std::{ffi::c_void, fs::File, ops::Deref, ptr::NonNull};

pub struct Mapping {
    start: NonNull<c_void>,
    length: usize,
}

impl Mapping {
    /// A shared map of the whole file, which must not be empty.
    pub fn of(file: &File) -> Self {
        Self::new(file, ProtFlags::PROT_READ, MapFlags::MAP_SHARED)
    }

    /// A copy-on-write map, as torchvision and safetensors make.
    pub fn private(file: &File) -> Self {
        Self::new(
            file,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
            MapFlags::MAP_PRIVATE,
        )
    }

    /// Stores `bytes` at the start of the file through a shared map, as `np.memmap` does.
    pub fn store(file: &File, bytes: &[u8]) {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let map = Self::new(file, access, MapFlags::MAP_SHARED);
        assert!(bytes.len() <= map.length);
        // SAFETY: the map is writable, long enough, and borrowed by nobody.
        unsafe { (map.start.cast::<u8>().as_ptr()).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    fn new(file: &File, access: ProtFlags, flags: MapFlags) -> Self {
        let length = file.metadata().unwrap().len() as usize;
        // SAFETY: the kernel picks the address, and a file of a mount never changes under a map.
        let start =
            unsafe { mmap(None, length.try_into().unwrap(), access, flags, file, 0) }.unwrap();
        Self { start, length }
    }

    /// Lets the page cache give the pages up, so that the next access can reach the mount.
    pub fn drop_pages(&mut self) {
        // SAFETY: the range is this map's, and its pages come back with the same bytes.
        unsafe { madvise(self.start, self.length, MmapAdvise::MADV_DONTNEED) }.unwrap();
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the map is readable for `length` bytes until it is dropped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no slice of the map outlives it.
        unsafe { munmap(self.start, self.length) }.unwrap();
    }
}
