//! Answers `status` and `ping` requests on the agent's socket.

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use ipnet::IpNet;
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};
use vpc_command_line::output::millis;
use vpc_platform::local_socket::{Listener, Stream};
use vpc_protocol::{control::MemberState, datagram::MTU, path_monitor::Health};
use vpc_runtime::{admin::Readiness, tasks::Tasks};
use vpc_types::{
    address::{Index, Ranges},
    closed_port::ClosedPort,
    names::{MEMBER_SUBDOMAIN, NODE_SUBDOMAIN, name_of_users_member, parse_dns_name},
    synthetic,
};

use super::{
    Request, SOCKET,
    report::{Path, Peer, Pong, Relay, Route, Session, Status},
};
use crate::{
    control::{self, Connection, Control},
    dns::{Resolver, zone::Found},
    environment::Environment,
    login::session,
    packets::{Commands, EngineStatus, PeerStatus, StatusQuery},
};

const MAX_CLIENTS: usize = 8;
const MAX_REQUEST_BYTES: u64 = 1024;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(12);
/// This allows for a peer lookup and a WireGuard handshake with one retry.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
const SESSION_RETRY: Duration = Duration::from_millis(250);
const PONG_TIMEOUT: Duration = Duration::from_secs(1);
/// The packet loop times the pings, so polling does not add to the measured round trip.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Requests for the state of the relay connections. The task that owns the connections answers them.
pub type Inquiries = mpsc::Receiver<oneshot::Sender<Vec<Relay>>>;

struct Server {
    network: String,
    name: String,
    routes: Vec<IpNet>,
    commands: Commands,
    resolver: Resolver,
    readiness: Readiness,
    member_state: watch::Receiver<MemberState>,
    overlap: watch::Receiver<Option<String>>,
    closed_ports: watch::Receiver<Vec<ClosedPort>>,
    is_node: bool,
    session: session::Session,
    way_to_log_in: String,
    inquiries: mpsc::Sender<oneshot::Sender<Vec<Relay>>>,
}

/// Starts serving the socket. A failure to bind is only logged, since some file systems do not support sockets.
pub fn serve(member: &Environment, readiness: Readiness, tasks: &mut Tasks) -> anyhow::Result<Inquiries> {
    let (inquiries, asked) = mpsc::channel(MAX_CLIENTS);
    let server = Server {
        network: member.config.network.clone(),
        name: member.config.declared.name.clone(),
        routes: member.config.routing.own.clone(),
        commands: member.packets.commands.clone(),
        resolver: member.resolver.clone(),
        readiness,
        member_state: member.member_state.clone(),
        overlap: member.overlap.subscribe(),
        closed_ports: member.closed_ports.clone(),
        is_node: member.is_node,
        session: member.session.clone(),
        way_to_log_in: member.config.way_to_log_in(),
        inquiries,
    };
    // This agent holds the directory's lock, so an existing socket is a dead agent's and can be replaced.
    match Listener::bind(&member.config.state_dir()?, SOCKET) {
        Ok(socket) => tasks.spawn("the status socket", server.run(socket)),
        Err(error) => tracing::warn!("`vpc-dataplane status` will not work: --state-dir takes no socket ({error})"),
    }
    Ok(asked)
}

pub fn describe(control: &Control) -> Vec<Relay> {
    let relay = |link: &Connection| Relay {
        name: link.relay().to_owned(),
        address: link.joined.tcp_address,
        in_use: control.in_use().is_some_and(|used| used.id == link.id),
        draining: link.is_draining,
        udp: (link.udp.health != Health::Unknown).then_some(link.udp.health == Health::Works),
        round_trip_millis: link.udp.round_trip.filter(|_| link.udp.health == Health::Works).map(millis),
    };
    control.connections().iter().map(relay).collect()
}

impl Server {
    async fn run(self, socket: Listener) -> anyhow::Result<()> {
        let clients = stream::unfold(socket, |mut socket| async { Some((socket.accept().await, socket)) });
        clients.for_each_concurrent(MAX_CLIENTS, |client| self.attend(client)).await;
        Ok(())
    }

    async fn attend(&self, client: io::Result<Stream>) {
        match client {
            Ok(stream) => drop(timeout(CLIENT_TIMEOUT, self.answer(stream)).await),
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }

    async fn answer(&self, mut stream: Stream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await?;
        let reply = match serde_json::from_slice(&line) {
            Ok(Request::Network) => encode(Ok(&self.network)),
            Ok(Request::Status) => encode(self.status().await),
            Ok(Request::Verdict) => encode(Ok(self.session.facts.lock().verdict.clone())),
            Ok(Request::Ping { name }) => encode(self.ping(&name).await),
            Err(_) => {
                encode::<()>(Err(anyhow::anyhow!("the agent does not know this request: restart it after an upgrade")))
            }
        };
        stream.write_all(format!("{}\n", reply?).as_bytes()).await
    }

    async fn status(&self) -> anyhow::Result<Status> {
        let (engine_status, (asker, relays)) = (self.measure(None).await?, oneshot::channel());
        self.inquiries.send(asker).await.ok();
        let (mut peers, mut routes) = (Vec::new(), Vec::new());
        if let Some((ranges, _)) = engine_status.address {
            peers.extend(
                engine_status.peers.iter().map(|peer| describe_peer(peer, ranges, engine_status.uses_websocket)),
            );
            routes.extend(engine_status.routes.into_iter().map(|(range, router, name)| Route {
                range,
                via: if name.is_empty() { ranges.ipv6_of(router).to_string() } else { name },
            }));
        }
        peers.sort_by(|a, b| a.name.cmp(&b.name));
        routes.sort();
        let relays = relays.await.context("the agent is shutting down")?;
        let (zone, member_state, mut problems) =
            (self.resolver.zone(), *self.member_state.borrow(), self.readiness.waits());
        let (connected, ready) = (!self.readiness.is_waiting_for(control::TOPIC), problems.is_empty());
        problems.extend(self.overlap.borrow().clone());
        problems.extend(zone.route_problems.iter().cloned());
        let (lost, domains): (Vec<_>, Vec<_>) = zone.overrides.routes().partition(|(_, routers)| routers.is_empty());
        problems.extend(
            lost.iter().map(|(pattern, _)| format!("{pattern} does not resolve, since it has lost its router")),
        );
        let domains = domains.into_iter().map(|(pattern, _)| pattern.to_owned()).collect();
        let advertised_domains = zone.routes.options.domains.iter().map(ToString::to_string).collect();
        routes.retain(|route| !synthetic::contains(route.range));
        problems.extend(self.closed_ports.borrow().iter().map(ClosedPort::explain));
        problems.extend(
            (!member_state.ready && !self.is_node).then(|| "not ready, so it gets no service's connections".to_owned()),
        );
        problems.extend(member_state.terminating.then(|| "shutting down".to_owned()));
        let facts = self.session.facts.lock().clone();
        let not_taken = facts.told.as_ref().and_then(|(told, _)| told.problem.as_ref()).filter(|_| connected);
        problems.extend(not_taken.map(|problem| format!("the session is not renewed: {problem}")));
        problems.extend(facts.refresh_problem);
        let session = facts.told.map(|(told, at)| Session {
            user: told.user,
            seconds_left: match facts.refusal {
                Some(_) if !connected => 0,
                _ => (at + i64::from(told.seconds_left) - chrono::Utc::now().timestamp()).max(0),
            },
            renews: facts.renews,
            way_to_log_in: self.way_to_log_in.clone(),
        });
        Ok(Status {
            session,
            network: self.network.clone(),
            name: self.name.clone(),
            addresses: zone.own.iter().copied().filter(|own| zone.families.has(*own)).collect(),
            connected,
            ready,
            dns: zone.host_dns.clone(),
            problems,
            relays,
            peers,
            peer_count: engine_status.peer_count,
            routes,
            advertised_routes: self.routes.clone(),
            domains,
            advertised_domains,
        })
    }

    async fn ping(&self, name: &str) -> anyhow::Result<Pong> {
        let look = StatusQuery { peer: Some(Index::NONE), sends_pings: false, since: Instant::now() };
        let (ranges, own) =
            self.engine_status(look).await?.address.context("the agent has not joined: see `vpc-dataplane status`")?;
        let address = self.resolve(name).await?;
        let index =
            ranges.owner_of(address).with_context(|| format!("{address} is no member's address: use ping(8)"))?;
        ensure!(index != own, "{name} is this member: name another");

        let mut engine_status = self.engine_status(StatusQuery { peer: Some(index), ..look }).await?;
        while !engine_status.peers.iter().any(|peer| peer.has_session) {
            if look.since.elapsed() >= SESSION_TIMEOUT {
                return Ok(Pong::NoReply(match engine_status.peers.first() {
                    Some(_) => format!("{name} does not answer the handshake"),
                    None => format!(
                        "no relay introduces {name}: it is not connected, or no VPCPolicy joins it to this member"
                    ),
                }));
            }
            engine_status = self.engine_status(StatusQuery { peer: Some(index), sends_pings: true, ..look }).await?;
            sleep(SESSION_RETRY).await;
        }
        let engine_status = self.measure(Some(index)).await?;
        Ok(match engine_status.peers.iter().find(|peer| peer.round_trip.is_some()) {
            Some(peer) => Pong::Reply(describe_peer(peer, ranges, engine_status.uses_websocket)),
            None => Pong::NoReply(format!("no answer from {name} within {PONG_TIMEOUT:?}")),
        })
    }

    async fn resolve(&self, name: &str) -> anyhow::Result<IpAddr> {
        if let Ok(address) = name.parse() {
            return Ok(address);
        }
        let (name, domain) =
            (parse_dns_name(&name.trim_end_matches('.').to_ascii_lowercase())?, self.resolver.zone().domain.clone());
        let relative = name.strip_suffix(&format!(".{domain}")).unwrap_or(&name);
        let mut is_service = false;
        let of_same_user =
            self.session.facts.lock().told.as_ref().map(|(told, _)| name_of_users_member(relative, &told.user));
        let others = [format!("{relative}.{MEMBER_SUBDOMAIN}"), format!("{relative}.{NODE_SUBDOMAIN}")];
        for candidate in [relative.to_owned()].into_iter().chain(others).chain(of_same_user) {
            let found = self.resolver.zone().find(&format!("{candidate}.{domain}"));
            let addresses = match found {
                Found::AtRelay(candidate) => self.resolver.ask_relay(candidate).await.map(|answer| answer.addresses),
                Found::Unknown => None,
                found => {
                    is_service |= matches!(found, Found::Addresses(_));
                    continue;
                }
            };
            if let Some(address) = addresses.context("no relay answers for names just now: give an address")?.first() {
                return Ok(*address);
            }
        }
        ensure!(!is_service, "{name} is a service: name one of its members");
        bail!(
            "this member sees none named {name} in network {}: use its whole name, as NAME.member, NAME.TUNNELNODE.node, POD.NAMESPACE.pod or NAME.USER.user, or an address",
            self.network
        )
    }

    /// Pings the peer, or all peers, once. It returns when all have answered or the timeout has passed.
    async fn measure(&self, peer: Option<Index>) -> anyhow::Result<EngineStatus> {
        let query = StatusQuery { peer, sends_pings: true, since: Instant::now() };
        let mut engine_status = self.engine_status(query).await?;
        while engine_status.peers.iter().any(|peer| peer.has_session && peer.round_trip.is_none())
            && query.since.elapsed() < PONG_TIMEOUT
        {
            sleep(POLL_INTERVAL).await;
            engine_status = self.engine_status(StatusQuery { sends_pings: false, ..query }).await?;
        }
        Ok(engine_status)
    }

    async fn engine_status(&self, query: StatusQuery) -> anyhow::Result<EngineStatus> {
        self.commands.engine_status(query).await.context("the agent is shutting down")
    }
}

fn describe_peer(peer: &PeerStatus, ranges: Ranges, uses_websocket: bool) -> Peer {
    Peer {
        name: peer.name.clone(),
        addresses: ranges.prefixes_of(peer.index).map(|prefix| prefix.network()).collect(),
        path: match peer.send_path.direct {
            Some(_) => Path::Direct,
            None if uses_websocket => Path::Tcp,
            None => Path::Relayed,
        },
        endpoint: peer.send_path.direct,
        round_trip_millis: peer.round_trip.map(millis),
        mtu: MTU,
        datagram_bytes: peer.send_path.limit,
    }
}

fn encode<T: Serialize>(answer: anyhow::Result<T>) -> serde_json::Result<String> {
    serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))
}
