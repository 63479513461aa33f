//! Unanswered FUSE requests, kept across a crash on kernels that cannot resend them (before 6.9).
//!
//! The kernel copies each request straight into a slot of memory that the supervisor holds, and
//! the slot is cleared only after the answer is written. So at whatever moment the process dies,
//! every request that it took is in the journal, and the next process reads those first.
//!
//! fuser has no hook around its device I/O, and a relay process would add two wake-ups to every
//! request. So this module stands in for libc's `read` and `writev`, which fuser calls. Until
//! [`Journal::record`] is called, and for every other descriptor, they are the plain system calls.

use super::gate;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use parking_lot::{Condvar, Mutex};
use std::{
    cell::Cell,
    collections::HashMap,
    ffi::{c_int, c_void},
    fs::File,
    io,
    num::NonZeroUsize,
    os::fd::RawFd,
    ptr::NonNull,
    sync::{
        OnceLock,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
};

/// Holds any request but a large write. Only pages that were used take memory.
const SLOT_BYTES: usize = 20 << 10;
/// The largest write that fits in a slot.
pub const WRITE_BYTES: u32 = 16 << 10;
/// The most requests that can be unanswered. Slot 0 holds the number of the last slot ever used.
const SLOTS: u32 = 1 << 17;
/// The most read-ahead requests that the kernel may send. Stalled ones leave half the slots free.
pub const MAX_BACKGROUND: u16 = (SLOTS / 2 - 1) as u16;
const BYTES: NonZeroUsize = NonZeroUsize::new(SLOT_BYTES * SLOTS as usize).unwrap();

/// FORGET, INTERRUPT, NOTIFY_REPLY and BATCH_FORGET, which the kernel expects no answer to.
const ONE_WAY: [u32; 4] = [2, 36, 41, 42];

/// How both a request and its answer begin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Head {
    length: u32,
    opcode: u32,
    unique: u64,
}

/// The descriptor that requests are read from, where the kernel resends them.
pub static DEVICE: OnceLock<RawFd> = OnceLock::new();
static RECORDING: OnceLock<(RawFd, Journal)> = OnceLock::new();

/// How much of each request's buffer must be mapped before the kernel copies into it.
static MAPPED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// No page is smaller.
const PAGE_BYTES: usize = 4096;

/// Has room for a write of this size mapped ahead. The kernel maps no page for a process that is
/// being killed: it fails the request that it was copying, which is then never resent.
pub fn expect_writes(bytes: u32) {
    MAPPED_BYTES.store(bytes as usize + PAGE_BYTES, SeqCst);
}

/// # Safety
/// `buffer` must be writable for `capacity` bytes, whose content is of no use to anyone.
unsafe fn map_for_writes(buffer: *mut u8, capacity: usize) {
    let bytes = MAPPED_BYTES.load(SeqCst).min(capacity);
    for at in (0..bytes).step_by(PAGE_BYTES).chain(bytes.checked_sub(1)) {
        // SAFETY: within `capacity`.
        unsafe { buffer.add(at).write_volatile(0) };
    }
}

/// Only one process at a time may have the journal open.
pub struct Journal {
    address: usize,
    slots: Mutex<Slots>,
    freed: Condvar,
}

#[derive(Default)]
struct Slots {
    free: Vec<u32>,
    /// Left by an earlier process, and not yet read again.
    inherited: Vec<u32>,
    by_unique: HashMap<u64, u32>,
}

impl Journal {
    pub fn open(file: &File) -> io::Result<Self> {
        file.set_len(BYTES.get() as u64)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, and the file is never made shorter.
        let start = unsafe { mmap(None, BYTES, access, MapFlags::MAP_SHARED, file, 0) }?;
        let journal = Self {
            address: start.as_ptr().expose_provenance(),
            slots: Mutex::default(),
            freed: Condvar::new(),
        };
        let mut slots = journal.slots.lock();
        for slot in (1..=journal.length(0).load(SeqCst).min(SLOTS - 1)).rev() {
            let head = journal.head(slot);
            if head.length == 0 || ONE_WAY.contains(&head.opcode) {
                slots.free.push(slot);
            } else {
                slots.inherited.push(slot);
            }
        }
        drop(slots);
        Ok(journal)
    }

    /// Takes out the inherited requests that cannot be read again, or all of them, and returns
    /// their ids, which the caller must answer.
    pub fn abandon(&self, all: bool) -> Vec<u64> {
        let slots = &mut *self.slots.lock();
        let lost = |slot: &mut u32| all || self.head(*slot).length as usize > SLOT_BYTES;
        let mut uniques = Vec::new();
        for slot in slots.inherited.extract_if(.., lost) {
            uniques.push(self.head(slot).unique);
            self.length(slot).store(0, SeqCst);
            slots.free.push(slot);
        }
        uniques
    }

    /// From now on, reads of `device` give the inherited requests first and record all others.
    pub fn record(self, device: RawFd) {
        RECORDING.get_or_init(|| (device, self));
    }

    fn start(&self, slot: u32) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + slot as usize * SLOT_BYTES)
    }

    /// A slot's first word: the length of its request, or 0.
    fn length(&self, slot: u32) -> &AtomicU32 {
        // SAFETY: a slot starts on a page of a mapping that lasts as long as `self`.
        unsafe { AtomicU32::from_ptr(self.start(slot).cast()) }
    }

    fn head(&self, slot: u32) -> Head {
        // SAFETY: as above, and a slot is written only by the one thread that has taken it.
        unsafe { self.start(slot).cast::<Head>().read() }
    }

    /// A slot for this thread alone, and whether it already holds a request.
    fn take(&self) -> (u32, bool) {
        let mut slots = self.slots.lock();
        loop {
            if let Some(slot) = slots.inherited.pop() {
                return (slot, true);
            } else if let Some(slot) = slots.free.pop() {
                return (slot, false);
            } else if self.length(0).load(SeqCst) < SLOTS - 1 {
                return (self.length(0).fetch_add(1, SeqCst) + 1, false);
            }
            self.freed.wait(&mut slots);
        }
    }

    fn release(&self, slot: u32) {
        self.length(slot).store(0, SeqCst);
        self.slots.lock().free.push(slot);
        self.freed.notify_one();
    }

    /// # Safety
    /// `buffer` must be writable for `capacity` bytes, which is more than `SLOT_BYTES`.
    unsafe fn next_request(&self, device: c_int, buffer: *mut u8, capacity: usize) -> isize {
        let (slot, inherited) = self.take();
        if !inherited {
            // This also maps the page, which the kernel would not do for a process being killed.
            self.length(slot).store(0, SeqCst);
            // SAFETY: the slot is this thread's, and holds no request.
            unsafe { map_for_writes(self.start(slot), SLOT_BYTES) };
            let part = |start: *mut u8, iov_len| libc::iovec {
                iov_base: start.cast(),
                iov_len,
            };
            let rest = part(buffer.wrapping_add(SLOT_BYTES), capacity - SLOT_BYTES);
            let parts = [part(self.start(slot), SLOT_BYTES), rest];
            // SAFETY: the slot is this thread's, and the rest lies within the caller's buffer.
            if unsafe { libc::readv(device, parts.as_ptr(), 2) } < 0 {
                keeping_errno(|| self.release(slot));
                return -1;
            }
        }
        let head = self.head(slot);
        let in_slot = SLOT_BYTES.min(head.length as usize);
        // SAFETY: both are at least `SLOT_BYTES` long, and they are separate allocations.
        unsafe { buffer.copy_from_nonoverlapping(self.start(slot), in_slot) };
        if ONE_WAY.contains(&head.opcode) {
            self.release(slot);
        } else {
            self.slots.lock().by_unique.insert(head.unique, slot);
        }
        head.length as isize
    }

    fn answered(&self, unique: u64) {
        let slot = self.slots.lock().by_unique.remove(&unique);
        if let Some(slot) = slot {
            self.release(slot);
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.start(0)) {
            // SAFETY: whatever points into the mapping borrows `self`.
            let _ = unsafe { munmap(start.cast(), BYTES.get()) };
        }
    }
}

fn keeping_errno(work: impl FnOnce()) {
    let errno = nix::errno::Errno::last_raw();
    work();
    nix::errno::Errno::set_raw(errno);
}

fn journal_of(fd: c_int) -> Option<&'static Journal> {
    let (device, journal) = RECORDING.get()?;
    (*device == fd).then_some(journal)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, capacity: usize) -> isize {
    thread_local!(static IS_MAPPED: Cell<bool> = const { Cell::new(false) });
    // SAFETY: this is the call that was asked for.
    let plain = || unsafe { libc::syscall(libc::SYS_read, fd, buffer, capacity) as isize };
    match journal_of(fd) {
        Some(journal) if capacity > SLOT_BYTES => {
            // SAFETY: the caller of `read` vouches for the buffer.
            gate::pass(|| unsafe { journal.next_request(fd, buffer.cast(), capacity) })
        }
        _ if DEVICE.get() == Some(&fd) => {
            if !IS_MAPPED.replace(true) {
                // SAFETY: as above, and the buffer is this thread's for requests.
                unsafe { map_for_writes(buffer.cast(), capacity) };
            }
            gate::pass(plain)
        }
        _ => plain(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn writev(fd: c_int, parts: *const libc::iovec, count: c_int) -> isize {
    // SAFETY: this is the call that was asked for.
    let written = unsafe { libc::syscall(libc::SYS_writev, fd, parts, count) };
    if let Some(journal) = journal_of(fd)
        && count > 0
        // SAFETY: the caller of `writev` vouches for `count` parts, and for the bytes of each.
        && let first = unsafe { parts.read() }
        && first.iov_len >= size_of::<Head>()
    {
        // SAFETY: as above.
        let head = unsafe { first.iov_base.cast::<Head>().read_unaligned() };
        keeping_errno(|| journal.answered(head.unique));
    }
    written as isize
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::FileExt;

    /// Slot 0 starts with the last slot used. Each other slot holds a request as the kernel sent it.
    #[test]
    fn the_journal_keeps_the_layout_that_running_mounts_have() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&4u32.to_ne_bytes(), 0).unwrap();
        // A READ, an answered request, a FORGET, a LOOKUP, and a slot that was never used.
        let requests = [(80u32, 15u32), (0, 15), (48, 2), (42, 1), (80, 15)];
        for (slot, (length, opcode)) in (1u64..).zip(requests) {
            let (length, opcode) = (length.to_ne_bytes(), opcode.to_ne_bytes());
            let head = [&length[..], &opcode, &(slot * 10).to_ne_bytes()].concat();
            file.write_all_at(&head, slot * 20_480).unwrap();
        }
        let mut unanswered = Journal::open(&file).unwrap().abandon(true);
        unanswered.sort();
        assert_eq!(unanswered, [10, 40]);
        assert!(Journal::open(&file).unwrap().abandon(true).is_empty());
    }

    #[test]
    fn stalled_read_ahead_cannot_take_every_slot() {
        let journal = Journal::open(&tempfile::tempfile().unwrap()).unwrap();
        let last = (0..MAX_BACKGROUND).map(|_| journal.take().0).max().unwrap();
        assert!(SLOTS - last > 32_768);
    }
}
