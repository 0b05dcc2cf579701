//! The messages that a relay sends to another relay that has linked to it. Unknown fields and types are ignored. It
//! does no I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use vpc_types::{
    address::Index,
    key::{PublicKey, seed_of},
    labels::Labels,
};

use super::control::Instance;

pub const PATH: &str = "/v1/relays/connect";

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
    pub ready: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Announcement {
    /// The first message on a link. The receiving relay uses it to bind its UDP address, as an agent does.
    Welcome { relay: String, session: u32, binding_key: String, udp_addresses: Vec<String> },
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
