//! An agent's process: its real control core and packet path, on the simulated network.

mod connection;

use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use vpc_agent::cores::{
    self, Action, CHORE_INTERVAL, Control, Counters, Datapath, DatapathSettings, Event, Feed, Found, Identity, Learned,
    LocalPolicy, Presented, Resolver, RouteMap, Thread, now,
};
use vpc_auth::token::Token;
use vpc_protocol::{
    control::{Families, RelayInfo},
    path_monitor::Health,
};
use vpc_runtime::{admin::Readiness, metrics::Metrics};
use vpc_types::{
    address::{Index, Ranges},
    names::HostPort,
    occupancy::Occupancy,
};

use self::connection::{Connection, Input};
use crate::network::{
    HostId, Network, PORT,
    streams::{End, Item},
};

/// A survey waits this long for a relay that does not answer.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);

/// What a machine keeps on its disk.
pub struct Installation {
    pub identity: Identity,
    pub token: Option<Token>,
    pub relays: Vec<HostPort>,
    pub learned: Learned,
    pub allows_direct_paths: bool,
}

pub struct Agent {
    host: HostId,
    control: Control,
    datapath: Datapath,
    resolver: Resolver,
    connections: Vec<Connection>,
    events: VecDeque<Event>,
    survey: Option<(Instant, HashMap<String, Duration>)>,
    control_due: Instant,
    next_addresses: Instant,
    pub address: Option<(Ranges, Index)>,
    /// The number of times that the member has moved to another relay, or between UDP and the WebSocket.
    pub switches: u32,
    path: Option<(u64, bool)>,
}

impl Agent {
    pub fn start(host: HostId, installation: &Installation) -> Self {
        let (identity, metrics, now) = (installation.identity.clone(), Metrics::default(), now());
        let (resolver, _) = Resolver::new(None, &metrics);
        resolver.zone().routes = RouteMap::new(identity.routing.clone());
        let local_policy = LocalPolicy {
            name: identity.declared.name.clone(),
            routes: identity.routing.own.clone(),
            ..LocalPolicy::default()
        };
        let packets = DatapathSettings {
            key: identity.key.clone(),
            local_policy,
            counters: Counters::new(&metrics),
            routers: Default::default(),
        };
        let settings = cores::Settings {
            identity,
            direct_port: installation.allows_direct_paths.then_some(PORT),
            is_node: false,
            keeps_standby: true,
            flow_reports: packets.local_policy.flow_reports.clone(),
            services: Feed::new(resolver.clone(), None, None),
            resolver: resolver.clone(),
            readiness: Readiness::waiting_for("start"),
        };
        Self {
            host,
            control: Control::new(
                settings,
                installation.relays.clone(),
                installation.learned.clone(),
                cores::Meters::new(&metrics),
                now,
            ),
            datapath: Datapath::new(packets, false, Thread::ONLY, now.monotonic),
            resolver,
            connections: Vec::new(),
            events: VecDeque::new(),
            survey: None,
            control_due: now.monotonic,
            next_addresses: now.monotonic,
            address: None,
            switches: 0,
            path: None,
        }
    }

    pub fn take_datagram(&mut self, from: SocketAddr, datagram: &[u8]) {
        self.datapath.receive(Some(from), datagram, Instant::now());
    }

    pub fn take_packet(&mut self, packet: &[u8]) {
        self.datapath.seal(&mut packet.to_vec(), 0, Instant::now());
    }

    pub fn take_item(&mut self, end: End, item: Item, network: &mut Network) {
        let Some(place) = self.connections.iter().position(|connection| connection.end == end) else { return };
        match self.connections[place].receive(item, network) {
            Ok(Some(Input::Control(event))) => self.events.push_back(event),
            Ok(Some(Input::Packets(command))) => self.datapath.handle_command(command, Instant::now()),
            Ok(None) => {}
            Err(problem) => self.fail(place, problem, network),
        }
    }

    /// Runs the cores until they have nothing left to do. Returns the packets for the host, and how soon to run again.
    pub fn run(&mut self, installation: &mut Installation, network: &mut Network) -> (Vec<Vec<u8>>, Duration) {
        let now = now();
        if now.monotonic >= self.next_addresses {
            self.next_addresses = now.monotonic + CHORE_INTERVAL;
            self.events.push_back(Event::LocalAddresses(vec![network.hosts[self.host].local_address()]));
        }
        self.events.extend(
            self.survey.take_if(|(end, _)| now.monotonic >= *end).map(|(_, distances)| Event::Surveyed(distances)),
        );
        self.datapath.poll(now.monotonic);
        loop {
            self.flush(now.monotonic, network);
            if self.events.is_empty() && now.monotonic < self.control_due {
                break;
            }
            self.events.pop_front().into_iter().for_each(|event| self.control.handle(event, now));
            self.carry_out_actions(installation, network);
            self.control_due = self.control.poll(now);
            self.carry_out_actions(installation, network);
            self.control.report(true);
            let path = self.control.in_use().map(|used| (used.id, used.udp.health == Health::Fails));
            self.switches += u32::from(std::mem::replace(&mut self.path, path) != path);
        }
        let mut packets = Vec::new();
        self.datapath.write_packets(|batch| {
            batch.drain(|packet| packets.push(packet.to_vec()));
            0
        });
        let deadlines =
            self.connections.iter().map(Connection::deadline).chain(self.survey.as_ref().map(|(end, _)| *end));
        let due = deadlines.chain([self.control_due, self.next_addresses]).fold(self.datapath.deadline(), Instant::min);
        (packets, due.saturating_duration_since(now.monotonic))
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.address.iter().flat_map(|(ranges, index)| ranges.prefixes_of(*index)).map(|own| own.network()).collect()
    }

    pub fn relay_in_use(&self) -> Option<HostId> {
        let id = self.control.in_use()?.id;
        self.connections.iter().find(|connection| connection.id == id).map(|connection| connection.relay)
    }

    /// Returns each relay that has admitted this member, with our end of the connection.
    pub fn relays(&self) -> impl Iterator<Item = (HostId, End)> {
        let is_joined =
            |connection: &&Connection| self.control.connections().iter().any(|joined| joined.id == connection.id);
        self.connections.iter().filter(is_joined).map(|connection| (connection.relay, connection.end))
    }

    /// Returns the addresses that the member's resolver gives for a service.
    pub fn resolve(&self, service: &str) -> Vec<IpAddr> {
        let zone = self.resolver.zone();
        if let Found::Addresses(addresses) = zone.find(&format!("{service}.{}", zone.domain)) {
            addresses
        } else {
            Vec::new()
        }
    }

    pub fn occupancy(&self) -> impl Iterator<Item = Occupancy> {
        self.control.occupancy().chain(self.datapath.occupancy())
    }

    /// Sends what the packet path and the connections have queued, and collects their events.
    fn flush(&mut self, now: Instant, network: &mut Network) {
        self.datapath.send_datagrams(|to, run, size| {
            run.chunks(size).for_each(|datagram| network.send_datagram(self.host, to, datagram));
            0
        });
        self.events.extend(self.datapath.take_requests().map(Event::Request));
        self.events.extend(self.datapath.take_report().map(Event::Probed));
        for place in (0..self.connections.len()).rev() {
            match self.connections[place].poll(now, network) {
                Ok(event) => self.events.extend(event),
                Err(problem) => self.fail(place, problem, network),
            }
        }
    }

    fn fail(&mut self, place: usize, problem: anyhow::Error, network: &mut Network) {
        let connection = self.connections.remove(place);
        network.close(connection.end);
        self.events.push_back(connection.failure(problem));
    }

    fn carry_out_actions(&mut self, installation: &mut Installation, network: &mut Network) {
        while let Some(action) = self.control.next_action() {
            let connection = |id| self.connections.iter().position(|connection| connection.id == id);
            match action {
                Action::Dial(dial) => match installation.token.clone() {
                    Some(token) => {
                        let presented = Presented::from(token);
                        self.connections.push(Connection::dial(self.host, dial, presented, network));
                    }
                    None => {
                        self.events.push_back(Event::Dialled(dial.id, Err(anyhow::anyhow!("there is no token yet"))))
                    }
                },
                Action::Survey(relays) => self.start_survey(&relays, network),
                Action::Close(id) => {
                    connection(id).into_iter().for_each(|place| network.close(self.connections.remove(place).end))
                }
                Action::Send(id, message) => {
                    connection(id).into_iter().for_each(|place| self.connections[place].send(&message, network))
                }
                Action::Doubt(id) => {
                    _ = connection(id).and_then(|place| self.connections[place].liveness()).map(|it| it.doubt())
                }
                Action::SetCarrier(id, is_carrier) => {
                    connection(id)
                        .and_then(|place| self.connections[place].liveness())
                        .into_iter()
                        .for_each(|it| it.set_carrier(is_carrier));
                }
                Action::Packets(command) => self.datapath.handle_command(command, Instant::now()),
                Action::Attach { ranges, index, .. } => {
                    self.address = Some((ranges, index));
                    self.resolver.zone().families = Families { ipv4: ranges.ipv4_of(index).is_some(), ipv6: true };
                    self.control.handle(Event::Attached, now());
                }
                Action::StoreRelays(learned) => installation.learned = learned,
                // The simulated host has no kernel to program.
                Action::ApplyRoutes { .. } | Action::ApplyDns(_) | Action::AwaitRules => {}
            }
        }
    }

    fn start_survey(&mut self, relays: &[RelayInfo], network: &mut Network) {
        let (mut distances, mut longest) = (HashMap::new(), Duration::ZERO);
        for relay in relays {
            let host = network.host_at(relay.addresses[0].parse().unwrap());
            let host = host.filter(|host| network.passes(self.host, *host) && network.passes(*host, self.host));
            let distance = host.map(|host| 2 * network.delay(self.host, host));
            longest = longest.max(distance.unwrap_or(SURVEY_TIMEOUT));
            distances.extend(distance.map(|distance| (relay.name.clone(), distance)));
        }
        self.survey = Some((Instant::now() + longest, distances));
    }
}
