//! What the control side tells the packet path.

use std::{net::SocketAddr, sync::Arc};

use ipnet::IpNet;
use tokio::sync::oneshot;
use vpc_protocol::binder::Binder;
use vpc_transport::spool::Spool;
use vpc_types::address::{Index, Ranges};

use super::{
    engine::{
        Introduction,
        status::{EngineStatus, StatusQuery},
    },
    firewall::Published,
    routers::Offer,
    uplinks::LinkId,
};

/// Large parts are boxed, since each queue has room for 32 commands from its start.
pub enum Command {
    Address {
        ranges: Ranges,
        index: Index,
    },
    Connect {
        id: LinkId,
        binder: Box<Binder>,
    },
    Disconnect {
        id: LinkId,
    },
    /// Sends data through this relay.
    Use {
        id: LinkId,
    },
    /// Sets how data gets to this relay. With a spool, it goes over the relay's WebSocket instead of UDP.
    Carry {
        id: LinkId,
        spool: Option<Arc<Spool>>,
    },
    /// Delivers datagrams that have arrived over a WebSocket.
    Frame(Vec<u8>),
    /// Sets the addresses at which peers might reach us. No direct path is tried before the first such command.
    Candidates(Vec<SocketAddr>),
    Peer {
        index: Index,
        introduction: Box<Introduction>,
        /// Our session ID at the relay that reaches the peer, unless that is the relay in use.
        detour: Option<u32>,
    },
    /// The peer has left, or never existed.
    PeerGone(Index),
    /// No policy allows traffic between the peer and this member.
    PeerDenied(Index),
    /// This member is no longer admitted to its network.
    DenyAll,
    /// The agent is leaving, so every flow gets its last report.
    EndFlowLog,
    /// Pings a peer that was silent or gone.
    Recheck(Index),
    Routers(Vec<Offer>),
    Published {
        open: Box<Published>,
        withdrawn: Box<Published>,
    },
    /// Sets the ranges that the host reaches without a gateway.
    OnLink(Vec<IpNet>),
    QueryStatus(StatusQuery, oneshot::Sender<EngineStatus>),
}
