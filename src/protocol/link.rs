//! The messages that a relay sends to another relay that has linked to it. Unknown fields and types are ignored. It
//! does no I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use vpc_types::{
    address::Index,
    domain::DomainPattern,
    key::{PublicKey, seed_of},
    labels::Labels,
};

use super::control::Instance;

pub const PATH: &str = "/v1/relays/connect";
/// The hop in the header of a datagram for one of the receiving relay's own members. Higher values are labels.
pub const LAST_HOP: u8 = 1;
/// A chain of links passes through at most this many relays between its ends.
pub const MAX_TRANSIT_RELAYS: usize = 8;

/// Returns the path at which a relay serves a transit link to `relay`.
pub fn transit_path(relay: &str) -> String {
    format!("/v1/relays/{relay}/transit")
}

pub fn transit_target(path: &str) -> Option<&str> {
    path.strip_prefix("/v1/relays/")?.strip_suffix("/transit")
}

/// A working link to a relay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub relay: String,
    /// The relays that the link passes through, nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub through: Vec<String>,
}

/// Identifies a network by a hash of its UID. The network's ID is not used, because a bad status could duplicate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NetworkTag(u64);

impl NetworkTag {
    pub fn of(network_uid: &str) -> Self {
        Self(seed_of(network_uid.as_bytes()))
    }
}

/// The properties of a member that policies and routing depend on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemberAttributes {
    /// The labels of the member's Tunnel that policies match on.
    pub labels: Labels,
    pub routes: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<DomainPattern>,
    /// The person or job that has logged in as the member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Box<str>>,
    /// The flow log names the member by these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<crate::audit::Credential>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<str>>,
    pub ready: bool,
}

impl MemberAttributes {
    pub fn is_router(&self) -> bool {
        !self.routes.is_empty() || !self.domains.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[expect(clippy::large_enum_variant, reason = "nearly every announcement is of the large kind")]
pub enum Announcement {
    /// The first message on a link. The receiving relay uses it to bind its UDP address, as an agent does.
    Welcome {
        relay: String,
        session: u32,
        binding_key: String,
        udp_addresses: Vec<String>,
        /// On a transit link, the hop to put into the header of datagrams, so that the relay passes them on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        label: Option<u8>,
    },
    /// Lists the relays to which the sender offers a transit link. It replaces the previous list.
    Reaches { relays: Vec<Reach> },
    Member {
        #[serde(rename = "segment")]
        network_tag: NetworkTag,
        index: Index,
        /// The session ID to put into the header of datagrams for this member.
        session: u32,
        key: PublicKey,
        names: Vec<String>,
        /// The member's overlay addresses. The list is empty until the member reports that it is up.
        addresses: Vec<IpAddr>,
        /// The connection's age. It is not sent as a timestamp, because the relays' clocks differ.
        age_millis: u64,
        /// The time since which the member has asked for its names, as its AddressClaim records it.
        #[serde(default)]
        named_since: Option<Timestamp>,
        generation: u64,
        #[serde(rename = "card")]
        attributes: MemberAttributes,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        instance: Option<Instance>,
        /// The ID of the credential that admitted the member, so that the receiver can tell when it has ended.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        credential: Option<String>,
    },
    /// Another process wants this member's key. A relay that has a connection to the member must ping it.
    Challenge {
        #[serde(rename = "segment")]
        network_tag: NetworkTag,
        index: Index,
    },
    /// This agent process has just answered a ping.
    Alive {
        #[serde(rename = "segment")]
        network_tag: NetworkTag,
        index: Index,
        instance: Instance,
    },
    MemberGone {
        #[serde(rename = "segment")]
        network_tag: NetworkTag,
        index: Index,
    },
    /// The member's credential is revoked, which also applies to its connections at other relays.
    Revoked {
        #[serde(rename = "segment")]
        network_tag: NetworkTag,
        index: Index,
        key: PublicKey,
    },
    #[serde(other)]
    Unknown,
}
