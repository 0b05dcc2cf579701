//! Life as a member: one connection, from the welcome to its end.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Duration,
};

use anyhow::bail;
use prometheus::IntGauge;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    Options,
    dial::Connection,
    dns::{Question, Resolver},
    mode::Host,
    options::Declared,
    packets::{Command, Packets, Request},
    services::feed::Feed,
    state::State,
};
use crate::{
    overlay::address::Index,
    process::admin::Readiness,
    wire::control::{Families, MemberState, PING_INTERVAL, ToAgent, ToRelay},
};

pub const TOPIC: &str = "a relay";

const UDP_PATIENCE: Duration = Duration::from_secs(4);
const MAX_OPEN_QUESTIONS: usize = 1024;

/// What outlives a connection.
pub struct Agent {
    pub options: Options,
    pub declared: Declared,
    pub state: State,
    pub host: Host,
    pub packets: Packets,
    pub resolver: Resolver,
    pub services: Feed,
    pub standing: watch::Receiver<MemberState>,
    pub questions: mpsc::Receiver<Question>,
    pub readiness: Readiness,
    pub connected: IntGauge,
    /// The peers that we follow at the relay.
    pub peers: HashSet<Index>,
}

struct Session<'a> {
    agent: &'a mut Agent,
    connection: Connection,
    families: Families,
    synced: bool,
    /// Since when UDP has had no answer.
    unbound_since: Option<Instant>,
    announced: bool,
    open_questions: HashMap<u32, oneshot::Sender<Vec<IpAddr>>>,
    next_question: u32,
}

impl Agent {
    /// Returns why the connection ended. The outer error is a problem on this host, which no reconnection mends.
    pub async fn attend(&mut self, connection: Connection) -> anyhow::Result<anyhow::Error> {
        let welcome = &connection.welcome;
        let relays: Vec<_> =
            connection.udp_addresses.iter().chain([&connection.tcp_address]).map(|relay| relay.ip()).collect();
        let families = self.host.attach(welcome.ranges, welcome.index, &relays).await?;
        self.resolver.zone().own = welcome.ranges.prefixes_of(welcome.index).map(|own| own.network()).collect();
        let (relay, key) = (connection.udp_addresses.clone(), connection.binding_key.clone());
        self.packets
            .send(Command::Connect {
                ranges: welcome.ranges,
                index: welcome.index,
                session: welcome.session,
                key,
                relay,
            })
            .await;
        let mut session = Session {
            agent: self,
            connection,
            families,
            synced: false,
            unbound_since: Some(Instant::now()),
            announced: false,
            open_questions: HashMap::new(),
            next_question: 0,
        };
        session.agent.resolver.zone().connected = true;
        let Err(problem) = session.run().await;
        self.resolver.zone().connected = false;
        self.connected.set(0);
        self.packets.send(Command::Disconnect).await;
        Ok(problem)
    }

    /// The addresses and routes stay, so that traffic for the network cannot leak to the default route.
    pub async fn drop_network(&mut self) {
        for index in std::mem::take(&mut self.peers) {
            self.packets.send(Command::Peer { index, key: None }).await;
        }
        self.services.clear();
    }
}

impl Session<'_> {
    async fn run(&mut self) -> anyhow::Result<std::convert::Infallible> {
        // Asking again replays any removal that happened while we were away.
        for &index in &self.agent.peers {
            self.connection.sender.feed(&ToRelay::Lookup { index }).await?;
        }
        self.tell_standing().await?;
        let mut ping = interval(PING_INTERVAL);
        ping.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                message = self.connection.receiver.receive() => self.on_message(message?).await?,
                Some(request) = self.agent.packets.requests.recv() => self.on_request(request).await?,
                Ok(()) = self.agent.packets.bound.changed() => self.on_binding().await?,
                Some(question) = self.agent.questions.recv() => self.on_question(question).await?,
                Ok(()) = self.agent.standing.changed() => self.tell_standing().await?,
                _ = ping.tick() => {
                    self.connection.sender.ping().await?;
                    self.open_questions.retain(|_, asker| !asker.is_closed());
                    self.check_udp()?;
                    if let Some(token) = self.connection.presented.refresh(&self.agent.options)? {
                        self.connection.sender.send(&ToRelay::Renew { token }).await?;
                    }
                }
            }
        }
    }

    async fn on_message(&mut self, message: ToAgent) -> anyhow::Result<()> {
        let agent = &mut *self.agent;
        match message {
            ToAgent::Refused(refusal) => bail!(refusal),
            ToAgent::Notice { message } => tracing::warn!("{}", message.escape_debug()),
            ToAgent::Network(settings) => agent.host.apply_dns(&settings).await,
            ToAgent::Trust { bundle } => {
                if let Err(error) = agent.state.learn_trust(&self.connection.ca_file, bundle) {
                    tracing::warn!("cannot store the new CA ({error}): update --ca-file, or make --state-dir writable");
                }
            }
            ToAgent::Reset => agent.services.begin_snapshot(),
            ToAgent::Synced => {
                agent.services.end_snapshot();
                agent.resolver.rules_programmed().await;
                self.synced = true;
                self.report();
            }
            ToAgent::Service { name, service } => agent.services.set_service(&name, Some(service))?,
            ToAgent::ServiceGone { name } => agent.services.set_service(&name, None)?,
            ToAgent::Slice { name, slice } => agent.services.set_slice(&name, Some(slice))?,
            ToAgent::SliceGone { name } => agent.services.set_slice(&name, None)?,
            // We would not hear of the removal of a peer that we no longer follow.
            ToAgent::Peer { index, .. } if !agent.peers.contains(&index) => {}
            ToAgent::Peer { index, key } => {
                agent.packets.send(Command::Peer { index, key: Some(key) }).await;
            }
            ToAgent::PeerGone { index } => {
                agent.peers.remove(&index);
                agent.packets.send(Command::Peer { index, key: None }).await;
            }
            ToAgent::Resolved { id, addresses } => {
                _ = self.open_questions.remove(&id).map(|asker| asker.send(addresses))
            }
            ToAgent::Challenge { .. } | ToAgent::Welcome(_) | ToAgent::Unknown => {}
        }
        Ok(())
    }

    async fn tell_standing(&mut self) -> anyhow::Result<()> {
        let standing = *self.agent.standing.borrow_and_update();
        self.connection.sender.send(&ToRelay::State(standing)).await
    }

    async fn on_request(&mut self, request: Request) -> anyhow::Result<()> {
        let message = match request {
            Request::Lookup(index) => {
                self.agent.peers.insert(index);
                ToRelay::Lookup { index }
            }
            Request::Forget(index) => {
                // The packet loop may have been given this peer again since it asked. It must not keep one
                // whose removal we would no longer hear of.
                self.agent.packets.send(Command::Peer { index, key: None }).await;
                self.agent.peers.remove(&index);
                ToRelay::Forget { index }
            }
        };
        self.connection.sender.send(&message).await
    }

    async fn on_question(&mut self, question: Question) -> anyhow::Result<()> {
        if question.answer.is_closed() || self.open_questions.len() >= MAX_OPEN_QUESTIONS {
            return Ok(());
        }
        self.next_question = self.next_question.wrapping_add(1);
        self.open_questions.insert(self.next_question, question.answer);
        self.connection.sender.send(&ToRelay::Resolve { id: self.next_question, name: question.name }).await
    }

    async fn on_binding(&mut self) -> anyhow::Result<()> {
        if *self.agent.packets.bound.borrow() == Some(self.connection.welcome.session) {
            self.unbound_since = None;
            self.connection.sender.send(&ToRelay::Up(self.families)).await?;
        } else {
            self.unbound_since.get_or_insert_with(Instant::now);
        }
        self.report();
        Ok(())
    }

    /// A member that cannot be reached must not stay an endpoint, and the next relay may do better.
    fn check_udp(&self) -> anyhow::Result<()> {
        if self.unbound_since.is_some_and(|since| since.elapsed() >= UDP_PATIENCE) {
            let addresses = self.connection.welcome.udp_addresses.join(", ");
            bail!(NoUdp(addresses));
        }
        Ok(())
    }

    fn report(&mut self) {
        let ready = self.synced && self.unbound_since.is_none();
        self.agent.connected.set(ready.into());
        if !ready {
            return self.agent.readiness.wait(TOPIC, "UDP and the list of services");
        }
        self.agent.readiness.done(TOPIC);
        if !std::mem::replace(&mut self.announced, true) {
            let Connection { welcome, relay_name, .. } = &self.connection;
            let addresses = welcome.ranges.prefixes_of(welcome.index).map(|prefix| prefix.network());
            let addresses: Vec<_> =
                addresses.filter(|address| self.families.has(*address)).map(|address| address.to_string()).collect();
            tracing::info!(
                "joined network {} through relay {relay_name} as {}",
                self.agent.options.network,
                addresses.join(" and ")
            );
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no answer over UDP from {0}: allow UDP to it, and check the relay's --advertise")]
pub struct NoUdp(String);
