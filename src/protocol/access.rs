//! The rules that say which connections one member may open to another in a closed network. It does no I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vpc_types::scope::covers;

/// In a rule, this number stands for echo requests in both ICMP and ICMPv6.
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;
/// Rules are sent in batches of this size, so that each batch fits in one control message.
pub const RULES_PER_MESSAGE: usize = 256;
/// Two members have at most this many rules, counting both directions. Further rules are dropped, and so allow nothing.
pub const MAX_RULES: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rule {
    /// The destination range behind the receiving member. A default route covers only public addresses. `None` means
    /// the member's own addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<IpNet>,
    /// The digest of a `DomainPattern`. The rule then covers only the synthetic addresses that stand for its names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<u64>,
    /// The allowed protocol and ports. `None` allows every protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports: Option<PortRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange {
    pub protocol: u8,
    pub first: u16,
    pub last: u16,
}

/// The rules between a member and one peer, from the member's point of view.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub inbound: Vec<Rule>,
    pub outbound: Vec<Rule>,
}

impl Rule {
    /// Returns whether the rule is for the routed name that has these digests or, without any, for no name.
    pub fn is_for_name(&self, digests: &[u64]) -> bool {
        self.domain.map_or(digests.is_empty(), |digest| digests.contains(&digest))
    }

    /// Returns whether the rule allows a connection. `routed` is its destination, or `None` if that is the member's own
    /// address.
    pub fn allows(&self, routed: Option<IpAddr>, protocol: u8, port: u16) -> bool {
        let is_covered = match (self.to, routed) {
            (Some(range), Some(address)) => covers(range, address),
            (range, address) => range.is_none() && address.is_none(),
        };
        is_covered && self.ports.is_none_or(|ports| ports.contains(protocol, port))
    }
}

impl PortRange {
    pub fn contains(self, protocol: u8, port: u16) -> bool {
        self.protocol == protocol && (self.first..=self.last).contains(&port)
    }
}

impl Access {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.inbound.len() + self.outbound.len()
    }
}

const NAMES: [(&str, u8); 4] = [("ICMP", ICMP), ("TCP", TCP), ("UDP", UDP), ("SCTP", SCTP)];

pub fn protocol_number(name: &str) -> Option<u8> {
    NAMES.into_iter().find(|(known, _)| *known == name).map(|(_, number)| number)
}

pub fn protocol_name(number: u8) -> Option<&'static str> {
    NAMES.into_iter().find(|(_, known)| *known == number).map(|(name, _)| name)
}
