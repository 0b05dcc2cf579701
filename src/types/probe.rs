//! Defines probes, which are test connections from a member. An annotation on the member's Tunnel requests one, and the
//! result appears in the Tunnel's status. Only a user who may patch that Tunnel can therefore start a probe.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The annotation's key is this prefix followed by the probe's ID. IDs sort by age.
pub const ANNOTATION_PREFIX: &str = "probe.vpc.apoxy.dev/";
/// The maximum number of probes that one member may have at a time.
pub const MAX_PROBES: usize = 16;
/// A probe tries at most two addresses, which allows one per IP family.
const MAX_ADDRESSES: usize = 2;

pub const CONNECTED: &str = "Connected";
pub const REFUSED: &str = "Refused";
pub const TIMED_OUT: &str = "TimedOut";
pub const UNREACHABLE: &str = "Unreachable";
pub const NOT_ROUTED: &str = "NotRouted";
pub const BUSY: &str = "Busy";
const OUTCOMES: [&str; 6] = [CONNECTED, REFUSED, TIMED_OUT, UNREACHABLE, NOT_ROUTED, BUSY];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProbeResult {
    /// What follows probe.vpc.apoxy.dev/ in the key of the annotation that has asked for it.
    pub id: String,
    /// Connected, Refused, TimedOut, Unreachable, NotRouted or Busy.
    pub outcome: String,
    /// The address and port that had this outcome.
    #[schemars(with = "String")]
    pub address: SocketAddr,
    /// How long the attempt took, in microseconds.
    #[schemars(with = "i64")]
    pub micros: u32,
}

impl ProbeResult {
    pub fn is_valid(&self) -> bool {
        OUTCOMES.contains(&self.outcome.as_str())
    }
}

/// Encodes the addresses to try, in order, as an annotation's value.
pub fn encode(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

pub fn decode(value: &str) -> Option<Vec<SocketAddr>> {
    value.split(',').take(MAX_ADDRESSES).map(|address| address.parse().ok()).collect()
}
