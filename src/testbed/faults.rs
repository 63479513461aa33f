//! The ways in which the testbed can misbehave.

use serde::Deserialize;

/// The slow directory knows `down` and `hang` alone. Like a hard NFS mount, it answers once they end.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// Only keys, and listings, that start with this are affected.
    pub prefix: String,
    /// Listings and HEADs are spared.
    pub reads_only: bool,
    /// The share of requests that get `503 SlowDown`.
    pub throttle_share: f64,
    /// The share of bodies whose connection closes half way.
    pub cut_share: f64,
    /// The share of bodies that stop half way and never resume.
    pub stall_share: f64,
    /// Requests are never answered, even after the fault ends.
    pub hang: bool,
    /// Connections close with no answer.
    pub down: bool,
    pub ignore_if_match: bool,
    pub ignore_range: bool,
    pub no_etags: bool,
}

impl Faults {
    /// Those that apply to one request.
    pub(super) fn on(&self, key: &str, is_read: bool) -> Self {
        if key.starts_with(&self.prefix) && (is_read || !self.reads_only) {
            self.clone()
        } else {
            Self::default()
        }
    }
}
