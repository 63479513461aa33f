//! One kernel connection, served by one process after another.
//!
//! The kernel says INIT only once, so the supervisor keeps that request and each process is shown
//! it again. Requests that a dead process had taken are resent by the kernel or, where it cannot,
//! read again from the journal.

use crate::sys::journal::{self, Journal};
use fuser::{Config, Filesystem, InitFlags, KernelConfig, MountOption, Session, SessionACL};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{AddressFamily, SockFlag, SockType, socketpair},
};
use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsFd, AsRawFd, RawFd},
    time::Duration,
};

/// The kernel refuses a buffer that is too small for the largest write.
const REQUEST_BYTES: usize = (16 << 20) + 4096;
const INIT_BYTES: usize = 64 << 10;
const RESENT_WRITE_BYTES: u32 = 256 << 10;
const NOTIFY_RESEND: i32 = 7;

/// Set to use the journal on a kernel that could resend, which is how it is tested.
const FORCE_JOURNAL: &str = "AICACHE_FORCE_JOURNAL";

/// An open `/dev/fuse` that is mounted, and what must outlive a serving process with it.
pub struct Connection {
    pub device: File,
    pub journal: File,
    pub init: Vec<u8>,
}

impl Connection {
    /// Takes the INIT request from a device that has just been mounted.
    pub fn accept(device: File, journal: File) -> io::Result<Self> {
        let init = read_message(&device, INIT_BYTES)?;
        Ok(Self {
            device,
            journal,
            init,
        })
    }

    /// Whether the last mount of this connection has gone.
    pub fn has_ended(&self) -> bool {
        self.events(PollTimeout::ZERO).contains(PollFlags::POLLERR)
    }

    /// Whether a request is waiting for a thread to take it.
    pub fn has_backlog(&self) -> bool {
        self.events(PollTimeout::ZERO).contains(PollFlags::POLLIN)
    }

    /// No process may be serving, since whoever waits on the device is woken by every request.
    pub fn wait_for_request(&self, timeout: Duration) {
        self.events(timeout.try_into().unwrap_or(PollTimeout::MAX));
    }

    fn events(&self, timeout: PollTimeout) -> PollFlags {
        let mut device = [PollFd::new(self.device.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut device, timeout);
        device[0].revents().unwrap_or(PollFlags::empty())
    }

    /// Puts `filesystem` on the connection. Only the `first` process's INIT reply goes to the kernel.
    pub fn resume<F: Filesystem>(&self, filesystem: F, first: bool) -> io::Result<Session<F>> {
        let (ours, theirs) = socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        let kernel = File::from(ours);
        (&kernel).write_all(&self.init)?;
        let mut config = Config::default();
        config.n_threads = Some(super::threads());
        config.mount_options = vec![MountOption::DefaultPermissions];
        // The kernel already keeps out whoever the mount does not allow.
        let session = Session::from_fd(filesystem, theirs, SessionACL::All, config)?;
        if first {
            (&self.device).write_all(&read_message(&kernel, INIT_BYTES)?)?;
        }
        crate::sys::process::replace_descriptor(session.as_fd(), self.device.as_fd())?;
        self.recover_requests(session.as_fd().as_raw_fd())?;
        Ok(session)
    }

    fn recover_requests(&self, descriptor: RawFd) -> io::Result<()> {
        if self.resend() {
            let _ = journal::DEVICE.set(descriptor);
        } else {
            let journal = Journal::open(&self.journal)?;
            self.fail(journal.abandon(false), libc::EIO);
            journal.record(descriptor);
        }
        Ok(())
    }

    /// Has the kernel queue every unanswered request again, if it can.
    fn resend(&self) -> bool {
        std::env::var_os(FORCE_JOURNAL).is_none() && self.send(NOTIFY_RESEND, 0).is_ok()
    }

    /// Answers every waiting request with `errno`. No process may be serving.
    pub fn fail_waiting(&self, errno: i32) -> io::Result<()> {
        if !self.resend() {
            self.fail(Journal::open(&self.journal)?.abandon(true), errno);
        }
        fcntl(&self.device, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // Readers that try again at once are left for the next process.
        let waiting = std::iter::from_fn(|| read_message(&self.device, REQUEST_BYTES).ok());
        let uniques = waiting.filter_map(|request| request.get(8..16)?.try_into().ok());
        self.fail(uniques.map(u64::from_ne_bytes).collect(), errno);
        fcntl(&self.device, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(())
    }

    fn fail(&self, uniques: Vec<u64>, errno: i32) {
        for unique in uniques {
            // The kernel refuses the answer if nobody waits for it.
            let _ = self.send(-errno, unique);
        }
    }

    /// A message that is only a header: an error for a request, or a notification for none.
    fn send(&self, code: i32, unique: u64) -> io::Result<()> {
        let length = 16u32.to_ne_bytes();
        let fields: [&[u8]; 3] = [&length, &code.to_ne_bytes(), &unique.to_ne_bytes()];
        (&self.device).write_all(&fields.concat())
    }
}

/// Has writes sent in parts that the journal can hold, or that cost each thread little memory.
pub fn keep_writes_recoverable(config: &mut KernelConfig) {
    let can_resend = config.capabilities().contains(InitFlags::FUSE_HAS_RESEND);
    let bytes = match can_resend && std::env::var_os(FORCE_JOURNAL).is_none() {
        true => RESENT_WRITE_BYTES,
        false => journal::WRITE_BYTES,
    };
    let _ = config.set_max_write(bytes);
    journal::expect_writes(bytes);
}

fn read_message(mut from: &File, capacity: usize) -> io::Result<Vec<u8>> {
    let mut message = vec![0; capacity];
    let length = from.read(&mut message)?;
    Ok(message[..length].to_vec())
}
