//! Defines the reports for `status` and `ping`, and formats them as text. It does no I/O.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vpc_command_line::output::{Line, Mark, Report, list};
use vpc_protocol::datagram::BASE_DATAGRAM_BYTES;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub network: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub connected: bool,
    /// Whether the agent is connected, and its host has no fault that it cannot repair.
    pub ready: bool,
    pub problems: Vec<String>,
    /// The session of a member that has joined through an identity provider.
    pub session: Option<Session>,
    /// How the host resolves the network's names.
    pub dns: Option<String>,
    pub relays: Vec<Relay>,
    pub peers: Vec<Peer>,
    /// The number of peers, including any that `peers` leaves out because there are too many.
    pub peer_count: usize,
    pub routes: Vec<Route>,
    pub advertised_routes: Vec<IpNet>,
    /// The names that other members route for this one, and those that it routes itself.
    #[serde(default)]
    pub domains: Vec<String>,
    #[serde(default)]
    pub advertised_domains: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub user: String,
    /// The session ends after this long, unless it is renewed.
    pub seconds_left: i64,
    /// Whether the agent renews it with a refresh token.
    pub renews: bool,
    pub way_to_log_in: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Relay {
    pub name: String,
    pub address: SocketAddr,
    pub in_use: bool,
    pub draining: bool,
    /// Whether UDP gets through. It is `None` until the first probes have a result.
    pub udp: Option<bool>,
    pub round_trip_millis: Option<f64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub path: Path,
    /// The peer's address on a direct path.
    pub endpoint: Option<SocketAddr>,
    /// This is `None` if the peer did not answer the ping.
    pub round_trip_millis: Option<f64>,
    pub mtu: usize,
    /// The largest UDP payload that the path carries. A larger one is fragmented.
    pub datagram_bytes: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    Direct,
    Relayed,
    /// The path is relayed over this member's WebSocket.
    Tcp,
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub range: IpNet,
    /// The router's name, or its address until this member has contacted it.
    pub via: String,
}

/// The outcome of one ping.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Pong {
    Reply(Peer),
    /// No reply came. The text gives the likely cause.
    NoReply(String),
}

impl Report for Status {
    fn lines(&self) -> Vec<Line> {
        let title = format!("{} in network {}", self.name, self.network);
        let unlisted = self.peer_count.saturating_sub(self.peers.len());
        let peers = self.peers.iter().map(Peer::line);
        let routes = self.routes.iter().map(|Route { range, via }| Line::new(format!("{range} via {via}")));
        let sections = [
            self.session.as_ref().map(Session::line),
            Line::section("names", self.dns.iter().map(Line::new)),
            Line::section("relays", self.relays.iter().map(Relay::line)),
            Line::section("peers", peers.chain((unlisted > 0).then(|| Line::new(format!("and {unlisted} more"))))),
            Line::section("routes in use", routes),
            Line::section("names through routers", self.domains.iter().map(Line::new)),
            Line::section("names offered", self.advertised_domains.iter().map(Line::new)),
            Line::section("routes offered", self.advertised_routes.iter().map(|range| Line::new(range.to_string()))),
        ];
        let root = Line::columns(Mark::of(self.ready), &[&title, &list(&self.addresses)]);
        let problems = self.problems.iter().map(|problem| Line::marked(Mark::Doubtful, problem));
        vec![root.with(problems).with(sections.into_iter().flatten())]
    }
}

impl Report for Pong {
    fn lines(&self) -> Vec<Line> {
        vec![match self {
            Self::Reply(peer) => peer.line(),
            Self::NoReply(cause) => Line::marked(Mark::Bad, cause),
        }]
    }
}

impl Session {
    fn line(&self) -> Line {
        let left = match self.seconds_left {
            ..=0 => "the session has ended".to_owned(),
            seconds @ 1..120 => format!("{seconds}s left"),
            seconds @ 120..3600 => format!("{}m left", seconds / 60),
            seconds => format!("{}h{:02}m left", seconds / 3600, seconds % 3600 / 60),
        };
        let (lasts, user) = (self.seconds_left > 0, format!("user {}", self.user));
        Line::columns(Mark::of(lasts), &[&user, &left, if self.renews && lasts { "renews by itself" } else { "" }])
            .with([Line::new(format!("to log in again, {}", self.way_to_log_in))])
    }
}

impl Relay {
    fn line(&self) -> Line {
        let (mark, transport) = match self.udp {
            Some(true) => (Mark::Good, "UDP"),
            Some(false) => (Mark::Doubtful, "TCP, as UDP gets no answer"),
            None => (Mark::Doubtful, "probing UDP"),
        };
        let (role, draining) =
            (if self.in_use { "in use" } else { "spare" }, if self.draining { "draining" } else { "" });
        let round_trip = self.round_trip_millis.map(in_millis).unwrap_or_default();
        Line::columns(mark, &[&self.name, &self.address.to_string(), role, transport, &round_trip, draining])
    }
}

impl Peer {
    fn line(&self) -> Line {
        let path = match self.path {
            Path::Direct => format!("direct to {}", list(self.endpoint)),
            Path::Relayed => "relayed".to_owned(),
            Path::Tcp => "relayed over TCP".to_owned(),
        };
        let mut mtu = format!("MTU {}", self.mtu);
        if self.datagram_bytes < BASE_DATAGRAM_BYTES {
            mtu += &format!(", in pieces of {} bytes", self.datagram_bytes);
        } else if self.datagram_bytes > BASE_DATAGRAM_BYTES {
            mtu += &format!(", TCP in datagrams of {} bytes", self.datagram_bytes);
        }
        let round_trip = self.round_trip_millis.map_or_else(|| "no answer".to_owned(), in_millis);
        let mark = Mark::of(self.round_trip_millis.is_some());
        Line::columns(mark, &[&self.name, &list(&self.addresses), &path, &round_trip, &mtu])
    }
}

fn in_millis(millis: f64) -> String {
    format!("{millis:.2} ms")
}
