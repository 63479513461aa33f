//! Telling systemd how the mount is, when it runs as a `Type=notify` service.

use std::os::{
    linux::net::SocketAddrExt,
    unix::{
        ffi::OsStrExt,
        net::{SocketAddr, UnixDatagram},
    },
};
use std::time::{Duration, Instant};

/// A listener that has stopped reading must not stop the supervisor.
const PATIENCE: Duration = Duration::from_secs(1);
const FEED_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Watchdog {
    fed: Option<Instant>,
}

impl Watchdog {
    /// Says that all is well, unless that was said a moment ago.
    pub fn feed(&mut self) {
        if self.fed.is_none_or(|fed| fed.elapsed() >= FEED_INTERVAL) {
            notify("WATCHDOG=1");
            self.fed = Some(Instant::now());
        }
    }
}

/// Sends lines of `sd_notify(3)`. Outside such a service it does nothing.
pub fn notify(state: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let address = match socket.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&socket),
    };
    let send = |address| {
        let sender = UnixDatagram::unbound()?;
        sender.set_write_timeout(Some(PATIENCE))?;
        sender.send_to_addr(state.as_bytes(), &address)
    };
    if let Err(error) = address.and_then(send) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}
