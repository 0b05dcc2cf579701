//! The reports of connections that an agent sends to its relay, for the flow log. It does no I/O.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use vpc_types::{address::Index, key::PublicKey};

use crate::control::MAX_MESSAGE_BYTES;

/// An agent sends no more until the relay has acknowledged one of them.
pub const MAX_UNACKNOWLEDGED_BATCHES: usize = 16;
pub const MAX_LOSSES_PER_BATCH: usize = 64;
/// This leaves room for the losses.
pub const MAX_BYTES_OF_REPORTS: usize = MAX_MESSAGE_BYTES - 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub number: u32,
    pub reports: Vec<Report>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<Loss>,
    /// The agent is leaving, and has nothing more to report.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub last: bool,
}

/// Counts the reports about one peer that have found no room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub peer: Index,
    pub reports: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub id: u64,
    pub phase: Phase,
    /// Whether the peer has opened the connection.
    pub inbound: bool,
    pub peer: Index,
    /// This is `None` if the relay has refused to introduce the peer.
    pub key: Option<PublicKey>,
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The payload that the source has sent so far.
    pub sent: u64,
    pub received: u64,
    /// The times since the first packet and since the last. They are not timestamps, because members' clocks differ.
    pub age_millis: u64,
    pub idle_millis: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub onward: Option<Box<Onward>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Start,
    Update,
    End,
    /// A firewall or a Proxy has refused the connection.
    Attempt,
    /// A relay has refused to introduce two members. No agent reports this.
    Lookup,
}

/// Where a gateway, a Proxy or a router of names has taken a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Onward {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
    /// A gateway's backend, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The name that a router has resolved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The service behind a Proxy's route, and its port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<(String, u16)>,
}

impl Report {
    /// Returns at least the length of its JSON.
    pub fn largest_size(&self) -> usize {
        const WITHOUT_ONWARD: usize = 416;
        WITHOUT_ONWARD
            + self.onward.as_ref().map_or(0, |onward| serde_json::json!({"onward": onward}).to_string().len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::ToRelay;

    #[test]
    fn the_largest_batch_fits_one_message() {
        let (address, peer) = (SocketAddr::from(([0xffff; 8], u16::MAX)), Index::from_bytes([0xff; 3]));
        let report = Report {
            id: u64::MAX,
            phase: Phase::Attempt,
            inbound: false,
            peer,
            key: Some(PublicKey([0xff; 32])),
            protocol: u8::MAX,
            source: address,
            destination: address,
            sent: u64::MAX,
            received: u64::MAX,
            age_millis: u64::MAX,
            idle_millis: u64::MAX,
            onward: None,
        };
        let onward = Some(Box::new(Onward { host: Some("\u{1}".repeat(253)), ..Onward::default() }));
        for report in [Report { onward, ..report.clone() }, report] {
            let reports = vec![report.clone(); MAX_BYTES_OF_REPORTS / report.largest_size()];
            let losses = vec![Loss { peer, reports: u32::MAX }; MAX_LOSSES_PER_BATCH];
            let message =
                serde_json::to_vec(&ToRelay::Flows(Batch { number: u32::MAX, reports, losses, last: true })).unwrap();
            assert!(message.len() <= MAX_MESSAGE_BYTES, "{}", message.len());
        }
    }
}
