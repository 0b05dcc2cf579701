//! Runs the agent's real control core and packet path as tasks, so that the members dial, probe and retry as agents do.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::{
    net::UdpSocket,
    runtime::Runtime,
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::timeout_at,
};
use vpc_agent::{
    Declared,
    cores::{
        Action, Control, Counters, Datapath, DatapathSettings, Event, Feed, Identity, LinkId, Meters, Presented,
        Resolver, Settings, Thread, now,
    },
};
use vpc_auth::{proof::PrivateKey, tls, token::Token};
use vpc_protocol::{control::Families, datagram::Header, path_monitor::Health};
use vpc_runtime::{admin::Readiness, metrics::Metrics};

use super::connection::{self, Credentials, Order};
use crate::harness::world::{Credential, RELAY_ADDRESS};

pub enum Input {
    Control(Event),
    Datagram(SocketAddr, Vec<u8>),
}

pub struct Crowd {
    runtime: Runtime,
    network: String,
    credentials: Credentials,
    members: Vec<Arc<Status>>,
}

#[derive(Default)]
struct Status {
    /// Whether the member has a relay, and its UDP gets through.
    is_connected: AtomicBool,
    joins: AtomicUsize,
    index: AtomicU32,
}

/// A UDP socket that several members share, since the process has too few descriptors for one each.
struct Port {
    socket: UdpSocket,
    sessions: Mutex<HashMap<u32, UnboundedSender<Input>>>,
}

struct Member {
    control: Control,
    datapath: Datapath,
    resolver: Resolver,
    connections: HashMap<LinkId, UnboundedSender<Order>>,
    credentials: Credentials,
    inbox: UnboundedSender<Input>,
    status: Arc<Status>,
}

impl Crowd {
    pub fn new(credential: &Credential) -> Self {
        vpc_platform::process::raise_file_limit();
        let presented = Presented::from(Token::parse(credential.token.clone()).unwrap());
        let credentials = Credentials { tls: tls::client_config(&credential.ca).unwrap(), presented };
        Self { runtime: Runtime::new().unwrap(), network: credential.network.clone(), credentials, members: Vec::new() }
    }

    pub fn grow(&mut self, count: usize) {
        let socket = self.runtime.block_on(UdpSocket::bind("0.0.0.0:0")).unwrap();
        let port = Arc::new(Port { socket, sessions: Mutex::default() });
        self.runtime.spawn(port.clone().deliver());
        for _ in 0..count {
            let declared = Declared::new(Some(&format!("m{}", self.len())), &[]).unwrap();
            let (network, key, status) = (self.network.clone(), PrivateKey::generate(), Arc::<Status>::default());
            let identity = Identity { network, key, declared, routing: Default::default() };
            self.runtime.spawn(run(identity, self.credentials.clone(), port.clone(), status.clone()));
            self.members.push(status);
        }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn connected(&self) -> usize {
        self.members.iter().filter(|member| member.is_connected.load(Relaxed)).count()
    }

    pub fn joins(&self) -> usize {
        self.members.iter().map(|member| member.joins.load(Relaxed)).sum()
    }

    pub fn addresses(&self) -> Vec<u32> {
        self.members.iter().map(|member| member.index.load(Relaxed)).collect()
    }
}

impl Port {
    async fn deliver(self: Arc<Self>) {
        let mut datagram = [0; 128];
        while let Ok((length, from)) = self.socket.recv_from(&mut datagram).await {
            let member = Header::parse(&datagram).and_then(|header| self.sessions.lock().get(&header.session).cloned());
            member.and_then(|member| member.send(Input::Datagram(from, datagram[..length].to_vec())).ok());
        }
    }
}

async fn run(identity: Identity, credentials: Credentials, port: Arc<Port>, status: Arc<Status>) {
    let (inbox, mut inputs) = unbounded_channel();
    let (mut member, mut control_due) = (Member::new(identity, credentials, inbox, status), Instant::now());
    loop {
        let mut events = Vec::new();
        match timeout_at(control_due.min(member.datapath.deadline()).into(), inputs.recv()).await {
            Ok(Some(Input::Control(event))) => events.push(event),
            Ok(Some(Input::Datagram(from, datagram))) => member.datapath.receive(Some(from), &datagram, Instant::now()),
            _ => member.datapath.poll(Instant::now()),
        }
        events.extend(member.datapath.take_report().map(Event::Probed));
        if !events.is_empty() || Instant::now() >= control_due {
            for event in events {
                if let Event::Dialled(_, Ok(joined)) = &event {
                    port.sessions.lock().insert(joined.admitted.welcome.session, member.inbox.clone());
                    member.status.joins.fetch_add(1, Relaxed);
                }
                member.control.handle(event, now());
                member.carry_out_actions();
            }
            control_due = member.control.poll(now());
            member.carry_out_actions();
            let is_connected = member.control.in_use().is_some_and(|used| used.udp.health == Health::Works);
            member.status.is_connected.store(is_connected, Relaxed);
        }
        member.datapath.send_datagrams(|to, probe, _| port.socket.try_send_to(probe, to).is_err().into());
    }
}

impl Member {
    fn new(identity: Identity, credentials: Credentials, inbox: UnboundedSender<Input>, status: Arc<Status>) -> Self {
        let metrics = Metrics::default();
        let (resolver, _) = Resolver::new(None, &metrics);
        let (key, counters) = (identity.key.clone(), Counters::new(&metrics));
        let settings = Settings {
            identity,
            direct_port: None,
            is_node: false,
            keeps_standby: true,
            flow_reports: Default::default(),
            services: Feed::new(resolver.clone(), None, None),
            resolver: resolver.clone(),
            readiness: Readiness::waiting_for("start"),
        };
        let packets = DatapathSettings { key, local_policy: Default::default(), counters, routers: Default::default() };
        Self {
            control: Control::new(
                settings,
                vec![RELAY_ADDRESS.parse().unwrap()],
                Default::default(),
                Meters::new(&metrics),
                now(),
            ),
            datapath: Datapath::new(packets, false, Thread::ONLY, Instant::now()),
            resolver,
            connections: HashMap::new(),
            credentials,
            inbox,
            status,
        }
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.control.next_action() {
            let order = |id, order| drop(self.connections.get(&id).map(|orders| orders.send(order)));
            match action {
                Action::Dial(dial) => {
                    let (orders, ordered) = unbounded_channel();
                    self.connections.insert(dial.id, orders);
                    tokio::spawn(connection::run(dial, self.credentials.clone(), ordered, self.inbox.clone()));
                }
                Action::Close(id) => drop(self.connections.remove(&id)),
                Action::Send(id, message) => order(id, Order::Send(message)),
                Action::Doubt(id) => order(id, Order::Doubt),
                Action::SetCarrier(id, is_carrier) => order(id, Order::SetCarrier(is_carrier)),
                Action::Packets(command) => self.datapath.handle_command(command, Instant::now()),
                Action::Attach { index, .. } => {
                    self.status.index.store(index.get(), Relaxed);
                    self.resolver.zone().families = Families { ipv4: true, ipv6: true };
                    self.control.handle(Event::Attached, now());
                }
                // These members have no host, and one relay to choose from.
                _ => {}
            }
        }
    }
}
