//! Descriptors, signal masks and the allocator of a whole process.

use nix::{
    errno::Errno,
    sys::{
        signal::{SigHandler, SigSet, Signal, kill, signal},
        socket::{ControlMessageOwned, MsgFlags, recvmsg},
    },
    unistd::Pid,
};
use std::{
    io::{self, IoSliceMut},
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
    sync::LazyLock,
};

/// Receives one message and the descriptors that came with it. Length 0 is the end.
pub fn receive(socket: BorrowedFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = nix::cmsg_space!([RawFd; 8]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    loop {
        let mut parts = [IoSliceMut::new(buffer)];
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut space), flags) {
            Err(Errno::EINTR) => continue,
            other => other?,
        };
        let mut descriptors = Vec::new();
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(raw) = control {
                // SAFETY: the kernel has just opened these for us, and nothing else knows them.
                descriptors.extend(raw.iter().map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        return Ok((message.bytes, descriptors));
    }
}

/// A descriptor that becomes readable when this process ends, whatever it executes first.
pub fn own_pidfd() -> io::Result<OwnedFd> {
    use rustix::process::{PidfdFlags, getpid, pidfd_open};
    Ok(pidfd_open(getpid(), PidfdFlags::empty())?)
}

/// Has the child start with no signal blocked, whatever its parent blocks.
pub fn unblock_signals(command: &mut Command) -> &mut Command {
    // SAFETY: setting the signal mask is async-signal-safe and allocates nothing.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) }
}

/// Closes what this process inherited above standard error. A daemon that kept its caller's pipe
/// or lock would hold it for as long as the mount lasts.
pub fn close_inherited() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Ok(fd @ 3..) = entry?.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: all that this program opens is closed on exec, so the rest has no owner.
            unsafe {
                if libc::fcntl(fd, libc::F_GETFD) == 0 {
                    libc::close(fd);
                }
            }
        }
    }
    Ok(())
}

/// Bounds what glibc keeps beyond what is in use. Left alone it makes eight arenas a core, and
/// raises its thresholds to the size of the largest buffer ever freed, which fuser makes 16 MiB.
pub fn bound_allocator() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in [
        (libc::M_ARENA_MAX, 4),
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        // SAFETY: `mallopt` takes the allocator's own lock, and only sets a number.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Whether /proc numbers processes as this one does. It does not in a new pid namespace that has
/// kept the outer /proc.
pub fn has_own_proc() -> bool {
    static IS_OWN: LazyLock<bool> = LazyLock::new(|| {
        let shown = std::fs::read_link("/proc/self").unwrap_or_default();
        shown.as_os_str() == std::process::id().to_string().as_str()
    });
    *IS_OWN
}

/// Ends the process without running a destructor or an exit handler under its other threads.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` touches no memory of the process.
    unsafe { libc::_exit(code) }
}

/// Makes `descriptor`, whoever owns it, refer to the same open file as `with`.
pub fn replace_descriptor(descriptor: BorrowedFd, with: BorrowedFd) -> io::Result<()> {
    // SAFETY: the swap is atomic, so the owner's number is open throughout and stays its own.
    Errno::result(unsafe {
        libc::dup3(with.as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC)
    })?;
    Ok(())
}

/// Sets `HOME` from the user database if it is missing, as it is under systemd and at boot. The
/// clouds' libraries and credential helpers find their files by it alone. It does nothing once the
/// process has a second thread.
pub fn restore_home() {
    let is_missing = std::env::var_os("HOME").is_none_or(|home| home.is_empty());
    let is_alone = || std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1);
    if is_missing
        && let Ok(Some(user)) = nix::unistd::User::from_uid(nix::unistd::geteuid())
        && is_alone()
    {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var("HOME", user.dir) };
    }
}

/// The kernel gives 0 for a thread in a pid namespace that cannot be seen from here.
pub fn is_visible(thread: u32) -> bool {
    thread != 0 && has_own_proc()
}

pub fn exists(process: u32) -> bool {
    let pid = i32::try_from(process).ok().filter(|&pid| pid > 0);
    pid.is_some_and(|pid| kill(Pid::from_raw(pid), None) != Err(Errno::ESRCH))
}

/// Sends any signal, the real-time ones included.
pub fn send_signal(process: u32, signal: u32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(process as i32, signal as i32) };
}

/// Lets this process hear of its children's ends even if it was started with `SIGCHLD` ignored.
/// `command` still inherits that.
pub fn watch_children(command: &mut Command) -> io::Result<()> {
    // SAFETY: neither call installs a handler, and the second is async-signal-safe.
    unsafe {
        if matches!(
            signal(Signal::SIGCHLD, SigHandler::SigDfl)?,
            SigHandler::SigIgn
        ) {
            command.pre_exec(|| Ok(signal(Signal::SIGCHLD, SigHandler::SigIgn).map(drop)?));
        }
    }
    Ok(())
}

pub fn status_field(thread: u32, field: &str) -> Option<String> {
    is_visible(thread).then_some(())?;
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    values.next().map(|value| value.trim().into())
}
