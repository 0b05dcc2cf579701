//! The control messages between agents and relays. Unknown fields and types are ignored, so that versions can be mixed.
//! It does no I/O.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vpc_auth::token::Token;
use vpc_types::{
    address::{Index, Ranges},
    closed_port::ClosedPort,
    domain::DomainPattern,
    key::PublicKey,
    labels::Labels,
    probe::ProbeResult,
};

use super::{
    access::Access,
    login::Session,
    services::{Router, Service, Slice},
};

pub const MAX_MESSAGE_BYTES: usize = 64 * 1024;
pub const MAX_ROUTES: usize = 64;
pub const MAX_RECORDS: usize = 4096;
pub const RECORDS_PER_MESSAGE: usize = 64;
/// One member may follow (subscribe to changes of) at most this many peers at a time.
pub const MAX_PEERS: usize = 16_384;

pub const PING_INTERVAL: Duration = Duration::from_secs(5);
/// Either end gives up a connection on which it has heard nothing for this long.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(20);

/// The audience of pods' ServiceAccount tokens. It keeps a relay from using those tokens anywhere else.
pub const AUDIENCE: &str = "vpc.apoxy.dev";
/// With this capability, the agent stops talking to a peer on `peerGone`. Revocation depends on it, so every network
/// requires it.
pub const PEER_REMOVAL: &str = "peer-removal";

/// With this capability, the agent enforces `rules`. A network whose default action is Deny requires it.
pub const POLICY: &str = "policy";

/// This header names the relay that a request is meant for. A request that has it is never proxied.
pub const RELAY_HEADER: &str = "x-vpc-relay";

/// This header holds the caller's public key, so that an enrolled agent's request is proxied even without a valid
/// token.
pub const KEY_HEADER: &str = "x-vpc-key";

pub fn connect_path(network: &str) -> String {
    format!("/v1/networks/{network}/connect")
}

pub fn network_in(path: &str) -> Option<&str> {
    path.strip_prefix("/v1/networks/")?.strip_suffix("/connect")
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToRelay {
    Join(Box<Join>),
    /// A pod's token or labels have changed, or an identity provider has issued a new token.
    #[serde(rename_all = "camelCase")]
    Renew {
        token: Token,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        renews: bool,
        #[serde(default)]
        pod_labels: Labels,
    },
    /// Makes this the active connection, which gets the member's packets and network updates. All relays treat the
    /// connection with the highest generation as the active one.
    #[serde(rename_all = "camelCase")]
    Use {
        generation: u64,
        #[serde(default)]
        web_socket: bool,
    },
    /// Says how the member's datagrams reach it on a connection that is not the active one.
    #[serde(rename_all = "camelCase")]
    Carry {
        web_socket: bool,
    },
    /// Starts the network updates on a connection that is not the active one.
    Follow,
    /// Stops the network updates on this connection, and unfollows all peers.
    Standby,
    /// Asks for the member's UDP address as the relay sees it.
    Observe,
    /// Reports the member's state. The agent sends it before `Up`, and at each change.
    State {
        #[serde(flatten)]
        state: MemberState,
        /// It grows with each change, so that the manager can tell which of a member's relays has the latest state.
        generation: i64,
        #[serde(flatten)]
        diagnosis: Diagnosis,
    },
    /// Answers `Probe`.
    Probed(ProbeResult),
    /// Reports that the member can send and receive packets in these address families.
    Up(Families),
    /// Asks for a peer's details, and subscribes to later changes to them.
    Lookup {
        index: Index,
        /// Whether the peer has sent first, so that a refusal is of its attempt.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        calls: bool,
    },
    Forget {
        index: Index,
    },
    /// Reports connections, while the network has flow logs.
    Flows(crate::flows::Batch),
    /// Asks the relay to resolve a name below the network's domain, or to find the name of an address.
    Resolve {
        id: u32,
        name: String,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Join {
    pub credential: Credential,
    pub public_key: PublicKey,
    pub proof: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub labels: Labels,
    /// The pod's labels. Those that the grant does not allow are ignored, whereas in `labels` they cause a refusal.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub pod_labels: Labels,
    #[serde(default)]
    pub routes: Vec<String>,
    /// The names that the member routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// Whether the agent wants updates about routers.
    #[serde(default)]
    pub uses_routers: bool,
    /// Whether the agent reports connections, if the network has flow logs.
    #[serde(default)]
    pub reports_flows: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Instance>,
}

/// Identifies one agent process. Several processes share a key if a state directory has been copied.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub id: u32,
    /// The time since which the process has held the key, in Unix milliseconds by a relay's clock. If a join omits it,
    /// the relay uses the current time.
    #[serde(default)]
    pub held_since: Option<i64>,
    /// Whether the process has been refused as a duplicate before, and so gives the key's holder longer to answer.
    #[serde(default)]
    pub is_patient: bool,
}

impl Instance {
    /// Returns whether `self` is a different process that has priority for the key, as long as it is alive.
    pub fn precedes(self, other: Self) -> bool {
        self.id != other.id && (self.held_since, self.id) < (other.held_since, other.id)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Credential {
    pub kind: String,
    #[serde(default)]
    pub token: Option<Token>,
    /// Whether the agent has a refresh token, with which it renews an identity provider's token.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub renews: bool,
    /// The last token from the provider's previous signing key, for a relay that does not have the new key yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Token>,
    /// The fingerprint of the CA by which the agent has verified the relay. The proof covers it, so the relay behind a
    /// forged link cannot pass a user's join on to a real one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberState {
    /// Whether the member can serve traffic, regardless of whether it is terminating.
    pub ready: bool,
    pub terminating: bool,
    /// A gateway has programmed its network's backends up to this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends_version: Option<i64>,
    /// A hash of the backend slice that has `backends_version`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends_digest: Option<i64>,
}

/// Diagnostics that a member reports for people to read. No traffic depends on them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Diagnosis {
    pub cluster_node: bool,
    pub closed_ports: Vec<ClosedPort>,
}

impl Default for MemberState {
    fn default() -> Self {
        Self { ready: true, terminating: false, backends_version: None, backends_digest: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Families {
    pub ipv4: bool,
    pub ipv6: bool,
}

impl Families {
    pub fn has(self, address: IpAddr) -> bool {
        if address.is_ipv4() { self.ipv4 } else { self.ipv6 }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToAgent {
    Challenge {
        relay: String,
        key: PublicKey,
        #[serde(default)]
        capabilities: Vec<String>,
    },
    Welcome(Welcome),
    /// Ends the connection, during the join or at any time after it.
    Refused(Refusal),
    /// A message that the agent logs for its user.
    Notice {
        message: String,
    },
    /// Carries a batch of records for the `Network` message that follows.
    Records {
        records: Vec<Record>,
    },
    Network(Settings),
    Session(Session),
    /// Lists the ready relays that serve the network.
    Relays {
        relays: Vec<RelayInfo>,
    },
    /// Lists the relays that no chain of links joins to this one. A standby connection gets it too.
    Unreachable {
        relays: Vec<String>,
    },
    /// The relay is shutting down, and waits for its members to leave.
    Drain,
    Observed {
        address: SocketAddr,
    },
    /// Replaces the certificate authorities that the agent trusts with this PEM bundle.
    Trust {
        bundle: String,
        /// Relay certificates of earlier generations are revoked.
        #[serde(default)]
        generation: u64,
    },
    /// Starts a snapshot of services, slices and routers, which replaces the old ones at `synced`.
    Reset,
    Synced,
    Service {
        name: String,
        #[serde(flatten)]
        service: Service,
    },
    ServiceGone {
        name: String,
    },
    Slice {
        name: String,
        #[serde(flatten)]
        slice: Slice,
    },
    SliceGone {
        name: String,
    },
    Router {
        index: Index,
        #[serde(flatten)]
        router: Router,
    },
    RouterGone {
        index: Index,
    },
    /// Carries a batch of rules for the `Peer` message that follows.
    Rules(Access),
    Peer {
        index: Index,
        key: PublicKey,
        /// The peer's name, relative to the network's domain.
        #[serde(default)]
        name: String,
        /// The number of rules that were sent before this message. `None` means that the network is open.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rules: Option<usize>,
    },
    PeerGone {
        index: Index,
        /// Whether the peer has been revoked, or no policy connects it to this member. If so, the agent resets its
        /// connections with the peer.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        denied: bool,
    },
    /// Asks the agent to open a test TCP connection to the first of these addresses that accepts one.
    Probe {
        id: String,
        to: Vec<SocketAddr>,
    },
    /// The relay has written this batch of `Flows`, or has counted it as a gap.
    FlowsWritten {
        number: u32,
    },
    /// Answers `Resolve`. An empty `addresses` means that the name does not exist.
    Resolved {
        id: u32,
        addresses: Vec<IpAddr>,
        /// The member's name, which is set only if the query was for an address.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        /// This is set only for the pod of a managed Proxy, if the query was for an address.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        caller: Option<Box<crate::envoy::Caller>>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Welcome {
    pub ranges: Ranges,
    pub index: Index,
    /// The session ID, which goes into the header of every datagram of this connection.
    pub session: u32,
    /// The serving relay's own addresses. They are sent because the dialled address may be a load balancer's.
    pub udp_addresses: Vec<String>,
    /// The agent sends this back in the `instance` of its later joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_since: Option<i64>,
    /// For a member that routes names, the private and on-link ranges that they may lead to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allowed_routes: Option<Vec<IpNet>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RelayInfo {
    pub name: String,
    pub addresses: Vec<String>,
    /// These addresses lead to any relay, over TCP only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_addresses: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub domain: String,
    #[serde(default)]
    pub servers: Vec<String>,
    #[serde(default)]
    pub search_domains: Vec<String>,
    pub ndots: u8,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<DnsZone>,
    /// A relay sends these as `Records`, since they may not fit in one message.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<Record>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flow_logs: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnsZone {
    pub domain: String,
    pub servers: Vec<String>,
}

/// A record with neither a service nor addresses does not exist for this member, and is not to be asked for elsewhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub name: DomainPattern,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// The message says what went wrong and how to fix it.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    UnknownNetwork,
    NetworkNotServed,
    NetworkNotReady,
    BadCredential,
    BadProof,
    MissingCapability,
    BadRequest,
    NotAllowed,
    LimitReached,
    Unavailable,
    Revoked,
    SessionEnded,
    Replaced,
    Duplicate,
    AddressChanged,
    LabelsChanged,
    #[serde(other)]
    Other,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into() }
    }

    /// Returns whether the refusal ends membership of the network, rather than being temporary or specific to this
    /// relay.
    pub fn ends_membership(self) -> bool {
        matches!(
            self,
            Self::UnknownNetwork | Self::BadCredential | Self::Revoked | Self::SessionEnded | Self::Duplicate
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_later_version_adds_is_ignored() {
        let read = |text| serde_json::from_str::<ToAgent>(text).unwrap();
        assert_eq!(read(r#"{"type":"policy","rules":[1]}"#), ToAgent::Unknown);
        assert_eq!(read(r#"{"type":"synced","revision":7}"#), ToAgent::Synced);
        assert_eq!(
            read(r#"{"type":"refused","reason":"New","message":"m","x":1}"#),
            ToAgent::Refused(Reason::Other.because("m"))
        );
    }

    #[test]
    fn an_index_beyond_24_bits_is_an_error() {
        assert!(serde_json::from_str::<ToRelay>(r#"{"type":"lookup","index":16777216}"#).is_err());
    }
}
