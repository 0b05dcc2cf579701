//! One simulated installation: relays, managers, members and the API on one network, and the loop that runs them.

mod administration;
mod checks;
mod expectations;
mod injection;
mod traffic;

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio_tungstenite::tungstenite::Message;

use self::checks::Knowledge;
pub use self::{
    checks::Violation,
    traffic::{Conversation, Destination},
};
use crate::{
    agent::{Agent, Installation},
    api::{Api, store::Store},
    faults::Fault,
    manifests,
    model::{Declared, Member, Model},
    network::{Event, HostId, Network, streams::Item},
    server::Server,
    trace,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub type Outcome<T = ()> = Result<T, Violation>;

/// The hosts are numbered in this order: relays, managers, members.
pub struct Layout {
    pub relays: usize,
    pub managers: usize,
    pub networks: usize,
    pub ipv4_prefix: u8,
    /// The delay of each host's link.
    pub distances: Vec<Duration>,
    /// The network of each member's machine, and whether it tries direct paths.
    pub machines: Vec<(usize, bool)>,
}

pub struct World {
    pub network: Network,
    pub conversations: Vec<Conversation>,
    layout: Layout,
    api: Arc<Mutex<Api>>,
    model: Model,
    backup: Option<(Store, Vec<Declared>)>,
    hosts: Vec<Host>,
    /// Every member that has ever been installed, by its ID.
    members: Vec<Member>,
    issues: u32,
    faults: BTreeMap<usize, Fault>,
    next_check: Duration,
}

#[derive(Default)]
struct Host {
    server: Option<Server>,
    agent: Option<Agent>,
    installed: Option<(Member, Installation)>,
    suspended_since: Option<Duration>,
    /// The time of the `Event::Wake` that counts.
    wake: Option<Duration>,
    knowledge: Knowledge,
}

impl Layout {
    pub fn servers(&self) -> Range<HostId> {
        0..self.relays + self.managers
    }

    pub fn members(&self) -> Range<HostId> {
        self.servers().end..self.servers().end + self.machines.len()
    }

    pub fn network_of(&self, host: HostId) -> usize {
        self.machines[host - self.members().start].0
    }
}

impl World {
    /// Starts the relays and managers, and creates the networks. No member is installed yet.
    pub fn new(layout: Layout, random: Rng) -> Self {
        let mut network = Network::new(random);
        for (id, distance) in layout.distances.iter().enumerate() {
            let role = if id < layout.relays {
                "relay"
            } else if layout.servers().contains(&id) {
                "manager"
            } else {
                "member"
            };
            network.add_host(format!("{role}-{id}"), *distance);
        }
        network.enter(0);
        let mut api = Api::default();
        api.now = network.time_of_day();
        (0..layout.networks).for_each(|id| manifests::create_network(&mut api, id, layout.ipv4_prefix));
        let mut world = Self {
            hosts: network.hosts.iter().map(|_| Host::default()).collect(),
            network,
            conversations: Vec::new(),
            api: Arc::new(Mutex::new(api)),
            model: Model::new(layout.networks),
            backup: None,
            members: Vec::new(),
            issues: 0,
            faults: BTreeMap::new(),
            next_check: Duration::ZERO,
            layout,
        };
        world.renew_credentials();
        world.reconcile();
        world
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn agent(&self, host: HostId) -> Option<&Agent> {
        self.hosts[host].agent.as_ref()
    }

    pub fn run_for(&mut self, duration: Duration) -> Outcome {
        let end = self.network.now + duration;
        while self.network.now < end {
            match self.network.next_event(end.min(self.next_check)) {
                Some(event) => self.handle(event)?,
                None if self.network.now >= self.next_check => {
                    self.next_check = self.network.now + CHECK_INTERVAL;
                    self.check()?;
                }
                None => {}
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Outcome {
        match event {
            Event::Datagram { from, to, mut bytes } => {
                let Some(id) =
                    self.network.receiver_of(from, to).filter(|id| self.hosts[*id].suspended_since.is_none())
                else {
                    return Ok(());
                };
                self.network.enter(id);
                trace::record(&bytes);
                match &mut self.hosts[id] {
                    Host { server: Some(server), .. } => server.take_datagram(from, &mut bytes, &mut self.network),
                    Host { agent: Some(agent), .. } => agent.take_datagram(from, &bytes),
                    _ => {}
                }
                self.run_agent(id)
            }
            Event::Transmit(sender) => {
                let Some((id, end, items)) = self.network.transmit(sender) else { return Ok(()) };
                self.network.enter(id);
                for item in items {
                    if let Item::Message(message @ (Message::Text(_) | Message::Binary(_))) = &item {
                        trace::record(&message.clone().into_data());
                    }
                    match &mut self.hosts[id] {
                        Host { server: Some(server), .. } => server.take_item(end, item, &mut self.network),
                        Host { agent: Some(agent), .. } => agent.take_item(end, item, &mut self.network),
                        _ => self.network.close(end),
                    }
                    self.run_agent(id)?;
                }
                self.limit_knowledge(id);
                Ok(())
            }
            Event::Wake(id) if self.hosts[id].wake.take_if(|at| *at <= self.network.now).is_none() => Ok(()),
            Event::Wake(id) => {
                self.network.enter(id);
                self.run_server(id)?;
                self.run_agent(id)
            }
            Event::Traffic(conversation) => self.converse(conversation),
        }
    }

    fn wake_at(&mut self, id: HostId, at: Duration) {
        if self.hosts[id].wake.is_none_or(|planned| at < planned) {
            self.hosts[id].wake = Some(at);
            self.network.schedule(at, Event::Wake(id));
        }
    }

    fn run_server(&mut self, id: HostId) -> Outcome {
        let Host { server: Some(server), suspended_since: None, .. } = &mut self.hosts[id] else { return Ok(()) };
        let mut api = self.api.lock();
        api.now = self.network.time_of_day();
        api.deliver(id);
        drop(api);
        let (ended, next_turn) = (server.take_turn(&mut self.network), server.next_turn);
        match ended {
            None => self.wake_at(id, next_turn),
            Some(Ok(())) => {
                self.kill(id, false);
                self.reconcile();
            }
            Some(Err(error)) => return Err(Violation::of(&[id], format!("the process has failed: {error:#}"))),
        }
        Ok(())
    }

    fn run_agent(&mut self, id: HostId) -> Outcome {
        loop {
            let Host { agent: Some(agent), installed: Some((_, installation)), suspended_since: None, .. } =
                &mut self.hosts[id]
            else {
                return Ok(());
            };
            let (packets, pause) = agent.run(installation, &mut self.network);
            self.wake_at(id, self.network.now + pause);
            if packets.is_empty() {
                return Ok(());
            }
            packets.iter().try_for_each(|packet| self.deliver(id, packet))?;
        }
    }

    /// Logs what the simulator itself does.
    fn announce(&self, text: &str) {
        trace::enter("simulator", self.network.now);
        trace::log(text);
    }
}
