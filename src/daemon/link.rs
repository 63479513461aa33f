//! Messages between a process and the one that it started, over the latter's standard input.
//!
//! After an upgrade the two ends are different versions, so a message never changes, except by
//! gaining a field with a default. A supervisor may be older than any report that is added, and
//! would wait for ever on one that it does not know.

use crate::sys::process;
use anyhow::{Context, Result};
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sendmsg, socketpair,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    fs::File,
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    process::Stdio,
};

const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// A serving process gets the first three once each, in this order.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Set up the source and, with `check`, prove that it can be listed.
    Reach {
        check: bool,
    },
    /// Open the cache. Comes with the catalog, the plans, locks to hold, and any metrics socket.
    Open,
    /// Answer the kernel. Comes with the device and the journal.
    Serve {
        init: Vec<u8>,
        first: bool,
        /// The mount's `major:minor`.
        #[serde(default)]
        device_number: Option<String>,
    },
    Ping,
    /// Save the cache and exit.
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The first message of a serving process.
    Started {
        version: String,
    },
    /// The order has been carried out.
    Done,
    /// The answer to a ping.
    Alive,
    /// The sender is saving the cache, and will exit. It is repeated while saving makes progress.
    Closing,
    /// From a supervisor: reads work, and this is what to tell the user.
    Mounted(String),
    Failed(String),
    /// A line for the user who is mounting. Of the serving processes only the first sends it,
    /// since that is always of the supervisor's own version.
    Warning(String),
}

pub struct Link(OwnedFd);

pub fn socket_pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )
}

impl Link {
    /// This end, and the standard input of the process at the other.
    pub fn new() -> io::Result<(Self, Stdio)> {
        let (ours, theirs) = socket_pair()?;
        Ok((Self(ours), theirs.into()))
    }

    /// The link to the parent, moved to where no child inherits it.
    pub fn to_parent() -> Result<Self> {
        let link = io::stdin().as_fd().try_clone_to_owned()?;
        nix::sys::socket::getsockopt(&link, nix::sys::socket::sockopt::SockType)
            .ok()
            .context("only `aicache mount` runs this command")?;
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        Ok(Self(link))
    }

    pub fn send(&self, message: &impl Serialize, with: &[BorrowedFd]) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        let raw: Vec<_> = with.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(&text)],
            &rights,
            flags,
            None,
        )?;
        Ok(())
    }

    /// `None` once the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<(T, Vec<OwnedFd>)> {
        let mut text = vec![0; MAX_MESSAGE_BYTES];
        loop {
            let (length, descriptors) = match process::receive(self.0.as_fd(), &mut text) {
                // It left a message of ours unread. Its own last words are still to be had.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                other => other.ok().filter(|(length, _)| *length > 0)?,
            };
            if let Ok(message) = serde_json::from_slice(&text[..length]) {
                return Some((message, descriptors));
            }
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten<T: Serialize + DeserializeOwned>(text: &str) -> String {
        serde_json::to_string(&serde_json::from_str::<T>(text).unwrap()).unwrap()
    }

    #[test]
    fn messages_keep_the_bytes_that_running_supervisors_send_and_expect() {
        for order in [
            r#"{"Reach":{"check":true}}"#,
            r#""Open""#,
            r#"{"Serve":{"init":[1,2],"first":false,"device_number":"0:50"}}"#,
            r#""Ping""#,
            r#""Close""#,
        ] {
            assert_eq!(rewritten::<Order>(order), order);
        }
        assert_eq!(
            rewritten::<Order>(r#"{"Serve":{"init":[1],"first":true}}"#),
            r#"{"Serve":{"init":[1],"first":true,"device_number":null}}"#
        );
        for report in [
            r#"{"Started":{"version":"0.1.0"}}"#,
            r#""Done""#,
            r#""Alive""#,
            r#""Closing""#,
            r#"{"Mounted":"a"}"#,
            r#"{"Failed":"b"}"#,
            r#"{"Warning":"c"}"#,
        ] {
            assert_eq!(rewritten::<Report>(report), report);
        }
    }
}
