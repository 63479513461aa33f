//! Stops the threads that take FUSE requests for a moment, so that new requests stay in the kernel.
//!
//! The kernel lets a killed thread go only while its request has not been taken. A thread that
//! already waits in `read` would take one at once, so it is called back with a signal.

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use parking_lot::Mutex;
use std::{
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

/// It is ignored by default, and nothing else here uses it.
const RECALL: Signal = Signal::SIGURG;
const RECALL_TIMEOUT: Duration = Duration::from_millis(100);

struct Reader {
    thread: libc::pid_t,
    is_reading: AtomicBool,
}

/// Locked for as long as the gate is closed.
static READERS: Mutex<Vec<&'static Reader>> = Mutex::new(Vec::new());
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Runs `read` once the gate is open. It fails with `EINTR` if the gate closes meanwhile.
pub(super) fn pass(read: impl FnOnce() -> isize) -> isize {
    thread_local!(static READER: &'static Reader = {
        let reader = Box::leak(Box::new(Reader {
            thread: nix::unistd::gettid().as_raw(),
            is_reading: AtomicBool::new(false),
        }));
        READERS.lock().push(reader);
        reader
    });
    let is_reading = &READER.with(|reader| *reader).is_reading;
    is_reading.store(true, SeqCst);
    while IS_CLOSED.load(SeqCst) {
        is_reading.store(false, SeqCst);
        drop(READERS.lock());
        is_reading.store(true, SeqCst);
    }
    let length = read();
    is_reading.store(false, SeqCst);
    length
}

/// Runs `work` while no request is taken.
pub fn while_closed(work: impl FnOnce()) {
    extern "C" fn do_nothing(_: c_int) {}
    let handler = SigHandler::Handler(do_nothing);
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    let _ = unsafe { sigaction(RECALL, &action) };

    let (readers, start) = (READERS.lock(), Instant::now());
    IS_CLOSED.store(true, SeqCst);
    let reading = || readers.iter().filter(|it| it.is_reading.load(SeqCst));
    // A signal that comes just before the `read` is lost, so it is sent until the thread is back.
    while reading().next().is_some() && start.elapsed() < RECALL_TIMEOUT {
        for reader in reading() {
            // SAFETY: this only sends the signal above to a thread of this process.
            unsafe {
                libc::syscall(
                    libc::SYS_tgkill,
                    libc::getpid(),
                    reader.thread,
                    RECALL as c_int,
                )
            };
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    work();
    IS_CLOSED.store(false, SeqCst);
}
