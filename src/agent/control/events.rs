//! What the control core is told, and what it asks its caller to do.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;
use vpc_protocol::control::{self, Diagnosis, MemberState, RelayInfo, ToAgent, ToRelay};
use vpc_transport::spool::Spool;
use vpc_types::{
    address::{Index, Ranges},
    names::HostPort,
};

use super::{
    Answer,
    handshake::{Admitted, Handshake},
    learned::Learned,
};
use crate::{
    dns::Question,
    packets::{Command, LinkId, Request, Udp},
};

#[derive(Clone, Copy)]
pub struct Now {
    /// This clock stops while the host sleeps.
    pub monotonic: Instant,
    pub wall: SystemTime,
}

pub enum Event {
    /// An `Action::Dial` has ended.
    Dialled(LinkId, anyhow::Result<Box<Joined>>),
    /// An `Action::Survey` has ended, with the latency of each relay that answered.
    Surveyed(HashMap<String, Duration>),
    /// An `Action::Attach` has ended.
    Attached,
    Message(LinkId, ToAgent),
    /// The relay's answer on its WebSocket has become later, or has come.
    Checked(LinkId, Answer),
    Lost(LinkId, anyhow::Error),
    CertificateRevoked(LinkId),
    /// The results of the UDP probes have changed.
    Probed(Vec<(LinkId, Udp)>),
    Request(Request),
    Question(Question),
    State(MemberState, Diagnosis),
    /// The host's addresses, whether or not they have changed.
    LocalAddresses(Vec<IpAddr>),
}

/// The caller must carry out the actions in order, and finish each before it passes in an unrelated event.
pub enum Action {
    /// Starts to connect and join. The outcome is an `Event::Dialled`.
    Dial(Box<Dial>),
    /// Starts to measure the latency to each relay. The outcome is an `Event::Surveyed`.
    Survey(Vec<RelayInfo>),
    /// Ends a connection or a dial. No event follows.
    Close(LinkId),
    Send(LinkId, ToRelay),
    /// Asks for `Liveness::doubt`.
    Doubt(LinkId),
    /// Asks for `Liveness::set_carrier`.
    SetCarrier(LinkId, bool),
    Packets(Command),
    /// Gives the host its addresses, and keeps traffic for `relays` out of the tunnel. `Event::Attached` must follow.
    Attach {
        ranges: Ranges,
        index: Index,
        relays: Vec<IpAddr>,
    },
    ApplyRoutes {
        before: BTreeSet<IpNet>,
        now: BTreeSet<IpNet>,
    },
    ApplyDns(control::Settings),
    /// Waits until the first services' rules are in the kernel.
    AwaitRules,
    StoreRelays(Learned),
}

pub type Actions = VecDeque<Action>;

pub struct Dial {
    pub id: LinkId,
    /// The relay that the addresses should lead to, if that is known.
    pub relay: Option<String>,
    pub addresses: Vec<HostPort>,
    pub handshake: Handshake,
}

/// A connection on which the relay has accepted the join.
pub struct Joined {
    pub admitted: Admitted,
    pub dialled: HostPort,
    pub tcp_address: SocketAddr,
    /// The welcome's addresses, resolved. If there is none, data goes over the WebSocket.
    pub udp_addresses: Vec<SocketAddr>,
    /// The caller sends what is put here over the WebSocket.
    pub spool: Arc<Spool>,
}
