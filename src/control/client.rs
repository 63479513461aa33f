//! The commands' side of the protocol.

use super::{
    Info, MAX_MESSAGE_BYTES, Reply, Request,
    frame::{Frame, Kind},
};
use crate::{stats::Stats, sys::ioctl};
use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use std::{
    fs::{File, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

/// Restarts of the serving process that one request outlasts.
const MAX_RESTARTS: usize = 100;

pub struct Client {
    dir: File,
    path: PathBuf,
}

impl Client {
    /// Paths in requests will start from the directory at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let dir = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_DIRECTORY)
            .open(path);
        let dir = dir.with_context(|| format!("cannot open {}", path.display()))?;
        let client = Self {
            dir,
            path: path.into(),
        };
        // The request number means something else, or nothing, to other filesystems.
        let filesystem = nix::sys::statfs::fstatfs(&client.dir)?.filesystem_type();
        ensure!(
            filesystem == nix::sys::statfs::FUSE_SUPER_MAGIC,
            client.not_ours()
        );
        Ok(client)
    }

    fn not_ours(&self) -> String {
        format!("{} is not on an aicache mount", self.path.display())
    }

    pub fn info(&self) -> Result<Info> {
        self.call(&Request::Info, &[], |_| {})
    }

    pub fn stats(&self) -> Result<Stats> {
        self.call(&Request::Stats, &[], |_| {})
    }

    /// Whether `process` or a descendant has read since this was first asked, if the daemon can tell.
    pub fn has_job_read(&self, process: u32) -> Result<Option<bool>> {
        let thread = nix::unistd::gettid().as_raw() as u32;
        self.call(&Request::Job { process, thread }, &[], |_| {})
    }

    /// What keeps the daemon from using its source, if anything does.
    pub fn probe(&self) -> Result<Option<String>> {
        self.call(&Request::Probe, &[], |_| {})
    }

    /// Sends a request and waits for its reply, showing `progress` whatever comes meanwhile.
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
        body: &[u8],
        mut progress: impl FnMut(&[u8]),
    ) -> Result<T> {
        let message = [&serde_json::to_vec(request)?[..], b"\n", body].concat();
        ensure!(
            message.len() <= MAX_MESSAGE_BYTES as usize,
            "an order may take {} GiB",
            MAX_MESSAGE_BYTES >> 30
        );
        for _ in 0..MAX_RESTARTS {
            if let Some(reply) = self.exchange(&message, &mut progress)? {
                return match serde_json::from_slice(&reply)
                    .context("cannot understand the daemon")?
                {
                    Reply::Ok(value) => Ok(value),
                    Reply::Error(reason) => bail!(reason),
                };
            }
        }
        bail!("the serving process keeps restarting")
    }

    /// None if the serving process restarted meanwhile.
    fn exchange(
        &self,
        message: &[u8],
        progress: &mut impl FnMut(&[u8]),
    ) -> Result<Option<Vec<u8>>> {
        let (exchange, mut reply) = (fastrand::u64(..), Vec::new());
        let mut buffer = [0; ioctl::BUFFER_BYTES];
        let mut frame = Frame::of(Kind::Send, exchange, message, 0);
        loop {
            let encoded = frame.encode();
            buffer[..encoded.len()].copy_from_slice(&encoded);
            match ioctl::exchange(&self.dir, &mut buffer) {
                Err(e)
                    if matches!(
                        e.raw_os_error(),
                        Some(libc::ENOTTY | libc::ENOSYS | libc::EINVAL)
                    ) =>
                {
                    bail!(self.not_ours())
                }
                Err(e) if e.kind() == std::io::ErrorKind::Interrupted => continue,
                // The kernel fails a frame that the serving process was taking when it was killed.
                Err(e) if e.raw_os_error() == Some(libc::EIO) => return Ok(None),
                sent => sent.with_context(|| {
                    format!("cannot reach the daemon of {}", self.path.display())
                })?,
            }
            let answer = Frame::decode(&buffer).map_err(anyhow::Error::msg)?;
            match answer.kind {
                Kind::More => {
                    frame = Frame::of(
                        Kind::Send,
                        exchange,
                        message,
                        frame.offset + frame.payload.len() as u32,
                    );
                    continue;
                }
                Kind::Pending if answer.payload.is_empty() => {}
                Kind::Pending => progress(answer.payload),
                Kind::Reply => {
                    reply.extend(answer.payload);
                    if reply.len() >= answer.total as usize {
                        return Ok(Some(reply));
                    }
                }
                Kind::Unknown => return Ok(None),
                Kind::Refused => bail!(String::from_utf8_lossy(answer.payload).into_owned()),
                Kind::Send | Kind::Poll => bail!(self.not_ours()),
            }
            frame = Frame::of(Kind::Poll, exchange, &[], reply.len() as u32);
        }
    }
}
