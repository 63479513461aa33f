//! The one `ioctl` that carries the control protocol.

use std::{fs::File, io, os::fd::AsRawFd};

/// The most that an `ioctl` number can describe.
pub const BUFFER_BYTES: usize = 16_383;
/// `_IOWR(0xAC, 1, char[16383])`
pub const REQUEST: u32 = 0xFFFF_AC01;

pub fn exchange(directory: &File, buffer: &mut [u8; BUFFER_BYTES]) -> io::Result<()> {
    // SAFETY: the request number tells the kernel to read and write exactly this many bytes.
    let result = unsafe { libc::ioctl(directory.as_raw_fd(), REQUEST as _, buffer.as_mut_ptr()) };
    nix::errno::Errno::result(result)?;
    Ok(())
}
