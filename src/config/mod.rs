//! What a mount is told. Each setting is one field here, and so is both a flag and a TOML key.
//!
//! Settings travel as [`Flags`], which are text, and become [`Settings`] through one parser,
//! whether they came from the command line, from a file or from the supervisor.

mod file;
mod flags;
pub mod units;

pub use flags::Flags;

use crate::source::{Access, Location, SharedCache};
use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

pub const MIN_RAM_BYTES: u64 = 8 << 20;

const SOURCE: &str = "Reaching the source";
const CACHE: &str = "Cache";
const SHARED: &str = "Shared cache";
const ACCESS: &str = "Who may read";

#[derive(Clone, Debug, clap::Parser)]
pub struct Settings {
    /// A directory, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix
    pub source: Option<String>,

    /// An empty directory; it is made if only its parent exists
    pub mountpoint: Option<PathBuf>,

    /// Let programs create files beside the data; they are kept in DIR and never reach the source
    #[arg(long, value_name = "DIR")]
    pub overlay: Option<PathBuf>,

    /// Stay attached, log to standard error, and unmount on SIGTERM
    #[arg(long)]
    pub foreground: bool,

    /// Where a background mount logs [default: aicache.log in the cache directory]
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,

    /// Serve Prometheus metrics at IP:PORT, or at PORT on loopback
    #[arg(long, value_name = "ADDRESS", value_parser = listen_address)]
    pub metrics: Option<SocketAddr>,

    /// Where the disk tier lives; use local NVMe [default: under /var/cache or ~/.cache]
    #[arg(long, value_name = "DIR", help_heading = CACHE)]
    pub cache_dir: Option<PathBuf>,

    /// Limit of the disk tier, such as 2TB; 0 turns it off [default: from free space]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = CACHE)]
    pub cache_size: Option<u64>,

    /// Limit of the RAM tier, such as 16GiB [default: an eighth of memory]
    #[arg(long, value_name = "SIZE", value_parser = ram_size, help_heading = CACHE)]
    pub ram_size: Option<u64>,

    /// How long a change at the source may go unseen, or `indefinite`
    #[arg(long, value_name = "DURATION", value_parser = lifetime, default_value = "60s", help_heading = CACHE)]
    pub metadata_ttl: Lifetime,

    /// Take names, sizes and versions from a file that `aicache snapshot` wrote
    #[arg(long, value_name = "FILE", help_heading = CACHE)]
    pub snapshot: Option<PathBuf>,

    #[command(flatten)]
    pub reach: SourceFlags,

    /// The most to take from the source, such as 200MB/s
    #[arg(long, value_name = "RATE", value_parser = units::rate, help_heading = SOURCE)]
    pub source_bandwidth: Option<u64>,

    /// A bucket that nodes share as a third tier: s3://bucket/prefix
    #[arg(long, value_name = "URL", help_heading = SHARED)]
    pub shared_cache: Option<Location>,

    /// The shared cache's address [default: the source's]
    #[arg(long, value_name = "URL", help_heading = SHARED)]
    pub shared_cache_endpoint_url: Option<String>,

    /// The AWS profile for the shared cache [default: the source's credentials]
    #[arg(long, value_name = "PROFILE", help_heading = SHARED)]
    pub shared_cache_profile: Option<String>,

    /// Let other users read what the permissions allow them
    #[arg(long, help_heading = ACCESS)]
    pub allow_other: bool,

    /// Owner of an object store's files [default: whoever mounts]
    #[arg(long, value_name = "USER", value_parser = units::user, help_heading = ACCESS)]
    pub uid: Option<u32>,

    /// Group of an object store's files [default: that of whoever mounts]
    #[arg(long, value_name = "GROUP", value_parser = units::group, help_heading = ACCESS)]
    pub gid: Option<u32>,

    /// Mode of an object store's files [default: 644]
    #[arg(long, value_name = "MODE", value_parser = units::mode, help_heading = ACCESS)]
    pub file_mode: Option<u16>,

    /// Mode of an object store's directories [default: 755]
    #[arg(long, value_name = "MODE", value_parser = units::mode, help_heading = ACCESS)]
    pub dir_mode: Option<u16>,
}

impl Settings {
    pub fn shared_cache(&self) -> anyhow::Result<Option<SharedCache>> {
        let (endpoint_url, profile) = (
            self.shared_cache_endpoint_url.clone(),
            self.shared_cache_profile.clone(),
        );
        anyhow::ensure!(
            self.shared_cache.is_some() || (endpoint_url.is_none() && profile.is_none()),
            "--shared-cache-endpoint-url and --shared-cache-profile need --shared-cache"
        );
        Ok(self.shared_cache.clone().map(|location| SharedCache {
            location,
            endpoint_url,
            profile,
        }))
    }
}

// The flags of every command that talks to a source. A doc comment would become their help text.
#[derive(Clone, Debug, clap::Args)]
pub struct SourceFlags {
    /// The object store's address, if it is not the cloud's own
    #[arg(long, value_name = "URL", help_heading = SOURCE)]
    pub endpoint_url: Option<String>,

    /// The bucket's region [default: discovered]
    #[arg(long, help_heading = SOURCE)]
    pub region: Option<String>,

    /// The AWS profile that holds the credentials
    #[arg(long, help_heading = SOURCE)]
    pub profile: Option<String>,

    /// Use no credentials, for a public bucket
    #[arg(long, help_heading = SOURCE)]
    pub no_sign_request: bool,

    /// Agree to pay for the requests and the transfer, as a requester-pays bucket demands
    #[arg(long, help_heading = SOURCE)]
    pub requester_pays: bool,

    /// How long a read waits for a failing source before it fails too
    #[arg(long, value_name = "DURATION", value_parser = timeout, default_value = "10m", help_heading = SOURCE)]
    pub source_timeout: Duration,
}

impl SourceFlags {
    /// For a process that reads on its own behalf.
    pub fn access(&self) -> Access {
        Access {
            endpoint_url: self.endpoint_url.clone(),
            region: self.region.clone(),
            profile: self.profile.clone(),
            no_sign_request: self.no_sign_request,
            requester_pays: self.requester_pays,
            timeout: self.source_timeout,
            ..Access::default()
        }
    }
}

/// A duration, or `None` for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lifetime(pub Option<Duration>);

fn lifetime(text: &str) -> Result<Lifetime, String> {
    if text.trim().eq_ignore_ascii_case("indefinite") {
        return Ok(Lifetime(None));
    }
    let duration = units::duration(text).map_err(|why| format!("{why}, or `indefinite`"))?;
    Ok(Lifetime(Some(duration)))
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().to_lowercase();
    let on_loopback = text
        .strip_prefix("localhost:")
        .unwrap_or(&text)
        .parse::<u16>();
    let on_loopback = on_loopback.map(|port| (Ipv4Addr::LOCALHOST, port).into());
    let address = on_loopback.or_else(|_| text.parse::<SocketAddr>()).ok();
    let forms = "expected a port for loopback only, as in 9477, or an address, as in 0.0.0.0:9477";
    address
        .filter(|address| address.port() > 0)
        .ok_or(forms.into())
}

fn ram_size(text: &str) -> Result<u64, String> {
    match units::size(text)? {
        ..MIN_RAM_BYTES => Err("the RAM tier needs at least 8MiB".into()),
        bytes => Ok(bytes),
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    match units::duration(text)? {
        Duration::ZERO => Err("no read could succeed with a timeout of zero".into()),
        duration => Ok(duration),
    }
}
