//! The member's state and message handling, which outlive any connection and do not depend on the relay in use.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use prometheus::IntGauge;
use tokio::sync::{mpsc, oneshot, watch};
use vpc_platform::interfaces;
use vpc_protocol::{
    access::{Access, MAX_RULES},
    control::{Diagnosis, Families, MemberState, Settings, ToAgent, ToRelay},
    peers::MAX_CANDIDATES,
    services::Router,
};
use vpc_runtime::{admin::Readiness, logging::LogOnce};
use vpc_service_proxy::Name;
use vpc_types::{address::Index, closed_port::ClosedPort};

use super::{
    Config,
    dial::JoinResult,
    dns::{Answer, Question, Resolver},
    mode::Host,
    packets::{self, Command, Introduction, Packets, Published, Request},
    probe::Prober,
    relay_connection::RelayConnection,
    routes::{ExitChoice, Routers},
    services::{self, Services, feed::Feed},
    state::{LastNetwork, State},
    underlay::Underlay,
};

pub const TOPIC: &str = "a relay";

const MAX_OPEN_QUESTIONS: usize = 1024;
const MAX_NAMED_SUBNETS: usize = 16;

pub struct LocalMember {
    pub config: Config,
    pub state: State,
    pub host: Host,
    pub packets: Packets,
    pub resolver: Resolver,
    pub underlay: Underlay,
    pub services: Feed,
    pub member_state: watch::Receiver<MemberState>,
    pub questions: mpsc::Receiver<Question>,
    pub readiness: Readiness,
    pub connected: IntGauge,
    pub overlap: watch::Sender<Option<String>>,
    pub is_node: bool,
    pub closed_ports: watch::Receiver<Vec<ClosedPort>>,
    pub prober: Prober,
    pub control: ControlState,
}

#[derive(Default)]
pub struct ControlState {
    /// The peers whose changes we have subscribed to at the relay in use.
    peers: HashSet<Index>,
    /// The rules received so far for the peer that the relay announces next.
    rules: Access,
    routers: Routers,
    exit: ExitChoice,
    /// The published endpoints of each service. Only a node has any.
    published: HashMap<Name, Published>,
    /// The routers of a snapshot that is still arriving.
    next_routers: Option<Routers>,
    open_questions: HashMap<u32, oneshot::Sender<Answer>>,
    next_question: u32,
    /// Whether the services have arrived since the agent was last without a relay.
    is_synced: bool,
    is_ready: bool,
    log_once: LogOnce,
    local_addresses: Vec<IpAddr>,
    candidates: Option<Vec<SocketAddr>>,
}

impl LocalMember {
    /// Takes the addresses that the relay has assigned. An error is a problem on this host, which reconnecting cannot
    /// fix.
    pub async fn attach(&mut self, join_result: &JoinResult) -> anyhow::Result<()> {
        let (ranges, index) = join_result.address();
        let relays: Vec<_> =
            join_result.udp_addresses.iter().chain([&join_result.tcp_address]).map(SocketAddr::ip).collect();
        self.overlap.send_replace(self.host.attach(ranges, index, &relays).await?);
        self.resolver.zone().ranges = Some(ranges);
        self.resolver.zone().own = ranges.prefixes_of(index).map(|own| own.network()).collect();
        self.packets.commands.send(Command::Address { ranges, index }).await;
        self.follow_routers(true).await;
        self.wait_for_relay("the first probes and the list of services");
        Ok(())
    }

    pub fn diagnosis(&self) -> Diagnosis {
        Diagnosis { cluster_node: self.is_node, closed_ports: self.closed_ports.borrow().clone() }
    }

    pub fn families(&self) -> Families {
        self.resolver.zone().families
    }

    /// Subscribes to all known peers at this relay. The new lookups also reveal any peer that was removed meanwhile.
    pub fn follow_at(&mut self, link: &RelayConnection) {
        self.services.abandon_snapshot();
        (self.control.rules, self.control.next_routers) = Default::default();
        self.control.peers.iter().for_each(|&index| link.send(ToRelay::Lookup { index }));
    }

    /// Forgets all peers and services. The addresses and routes stay, so that traffic for the network cannot leak to
    /// the default route.
    pub async fn drop_network(&mut self) {
        for index in std::mem::take(&mut self.control.peers) {
            self.packets.commands.send(Command::PeerDenied(index)).await;
        }
        self.packets.commands.send(Command::DenyAll).await;
        self.services.clear();
        self.follow_published().await;
    }

    pub async fn on_message(&mut self, message: ToAgent) -> anyhow::Result<()> {
        match message {
            ToAgent::Notice { message } => tracing::warn!("{}", message.escape_debug()),
            ToAgent::Network(settings) => {
                self.resolver.zone().configure(&settings);
                self.remember_network(settings);
                self.host.apply_dns();
            }
            ToAgent::Reset => {
                self.services.begin_snapshot();
                self.control.next_routers = Some(Routers::default());
            }
            ToAgent::Synced => self.end_snapshot().await,
            ToAgent::Service { name, service } => self.services.set_service(&name, Some(service))?,
            ToAgent::ServiceGone { name } => self.services.set_service(&name, None)?,
            ToAgent::Slice { name, slice } => self.services.set_slice(&name, Some(slice))?,
            ToAgent::SliceGone { name } => self.services.set_slice(&name, None)?,
            ToAgent::Router { index, router } => self.set_router(index, Some(router)).await?,
            ToAgent::RouterGone { index } => self.set_router(index, None).await?,
            ToAgent::Rules(Access { inbound, outbound }) => {
                self.control.rules.inbound.extend(inbound);
                self.control.rules.outbound.extend(outbound);
                anyhow::ensure!(
                    self.control.rules.len() <= MAX_RULES,
                    "it sends more than {MAX_RULES} rules for one peer"
                );
            }
            ToAgent::Peer { index, key, name, rules } => {
                let access = std::mem::take(&mut self.control.rules);
                // A peer that we have unsubscribed from is ignored, since we would not hear of its removal. So is one
                // whose rules were cut short by a switch of relays: it has been looked up again.
                if self.control.peers.contains(&index) && rules.is_none_or(|count| count == access.len()) {
                    let introduction = Introduction { key, name, access: rules.map(|_| access) };
                    self.packets.commands.send(Command::Peer { index, introduction }).await;
                }
            }
            ToAgent::PeerGone { index, denied } => {
                self.control.peers.remove(&index);
                // Services drop this endpoint only once a manager knows that it is gone, and the leading manager may be
                // lost too. So we stop using it now.
                self.set_silent(index, true);
                self.packets
                    .commands
                    .send(if denied { Command::PeerDenied(index) } else { Command::PeerGone(index) })
                    .await;
            }
            ToAgent::Resolved { id, addresses, name } => {
                _ = self.control.open_questions.remove(&id).map(|asker| asker.send(Answer { addresses, name }));
            }
            _ => {}
        }
        if self.services.take_change() {
            self.services.forget_unlisted();
            self.follow_published().await;
        }
        Ok(())
    }

    fn remember_network(&mut self, dns: Settings) {
        let Some(ranges) = self.resolver.zone().ranges.filter(|_| self.config.is_sole_dns_server()) else { return };
        if let Err(error) = self.state.set_last_network(&LastNetwork { ranges, dns }) {
            self.control.log_once.raise(&format!("cannot store the DNS settings ({error}): make --state-dir writable"));
        }
    }

    async fn end_snapshot(&mut self) {
        self.services.end_snapshot();
        if let Some(routers) = self.control.next_routers.take() {
            self.control.routers = routers;
            self.follow_routers(false).await;
        }
        if !std::mem::replace(&mut self.control.is_synced, true) {
            self.resolver.rules_programmed().await;
        }
    }

    async fn set_router(&mut self, index: Index, router: Option<Router>) -> anyhow::Result<()> {
        if let Some(snapshot) = &mut self.control.next_routers {
            return snapshot.set(index, router);
        }
        self.control.routers.set(index, router)?;
        self.follow_routers(false).await;
        Ok(())
    }

    async fn follow_routers(&mut self, has_just_attached: bool) {
        let (options, ControlState { routers, exit, log_once, .. }) = (self.config.routing.clone(), &mut self.control);
        let (ranges, domain, families) = {
            let zone = self.resolver.zone();
            (zone.ranges, zone.domain.clone(), zone.families)
        };
        let Some(ranges) = ranges.filter(|_| options.uses_routers()) else { return };
        let (mut offers, mut problems) = (routers.subnets(&options, ranges), Vec::new());
        match options.exit_node.map(|wanted| exit.offers(routers, &wanted, &domain)) {
            Some(Ok(defaults)) => offers.extend(defaults),
            Some(Err(problem)) => problems.push(problem.to_string()),
            None => {}
        }
        for range in routers.too_wide().filter(|_| options.subnets) {
            log_once.raise(&format!("the route {range} is not used: so wide a public range needs an exit node"));
        }
        let offered: BTreeSet<_> = offers.iter().map(|offer| offer.range).collect();
        for range in offered.iter().filter(|range| !families.has(range.addr())) {
            log_once.raise(&format!("the route {range} is not used: this member has no address of its family"));
        }
        let before = self.resolver.zone().routes.offered().clone();
        self.packets.commands.send(Command::Routers(offers)).await;
        if offered != before {
            self.resolver.zone().routes.set_offered(offered.clone());
            self.host.apply_routes(&before, &offered);
        }
        let mut zone = self.resolver.zone();
        let refused = zone.routes.lost().take(MAX_NAMED_SUBNETS);
        problems.extend(refused.map(|subnet| format!("the subnet {subnet} is refused until a router offers it again")));
        // Right after attaching, the list of routers has not arrived yet, so these problems are not logged.
        problems.iter().filter(|_| !has_just_attached).for_each(|problem| self.control.log_once.raise(problem));
        zone.route_problems = problems;
    }

    async fn follow_published(&mut self) {
        if self.is_node {
            let published = self.resolver.zone().services.as_ref().map(Services::published).unwrap_or_default();
            let (open, withdrawn) = (
                published.values().flatten().copied().collect(),
                services::withdrawn(&self.control.published, &published),
            );
            self.control.published = published;
            self.packets.commands.send(Command::Published { open, withdrawn }).await;
        }
    }

    pub async fn on_request(&mut self, request: Request) -> Option<ToRelay> {
        match request {
            Request::Lookup(index) => {
                self.control.peers.insert(index);
                Some(ToRelay::Lookup { index })
            }
            Request::Forget(index) => {
                // The packet loop may have been given this peer again since it asked to forget it. It must not keep a
                // peer whose removal we would no longer hear of.
                self.packets.commands.send(Command::PeerGone(index)).await;
                self.control.peers.remove(&index);
                Some(ToRelay::Forget { index })
            }
            Request::Silent(index) | Request::Answers(index) => {
                let is_silent = request == Request::Silent(index);
                match (self.set_silent(index, is_silent), is_silent) {
                    (Some(address), true) => {
                        tracing::warn!("the endpoint {address} does not answer, so its services use their others");
                    }
                    (Some(address), false) => tracing::info!("the endpoint {address} answers again"),
                    (None, _) => {}
                }
                None
            }
        }
    }

    /// Records whether a peer has stopped answering. Returns its address if that changes anything.
    fn set_silent(&mut self, index: Index, is_silent: bool) -> Option<IpAddr> {
        let ranges = self.resolver.zone().ranges?;
        let addresses: Vec<_> = ranges.prefixes_of(index).map(|prefix| prefix.network()).collect();
        addresses.last().copied().filter(|_| self.services.set_silent(&addresses, is_silent))
    }

    pub fn on_question(&mut self, question: Question) -> Option<ToRelay> {
        let ControlState { open_questions, next_question, .. } = &mut self.control;
        if question.answer.is_closed() || open_questions.len() >= MAX_OPEN_QUESTIONS {
            return None;
        }
        *next_question = next_question.wrapping_add(1);
        open_questions.insert(*next_question, question.answer);
        Some(ToRelay::Resolve { id: *next_question, name: question.name })
    }

    pub async fn run_periodic_work(&mut self, links: &mut [RelayConnection]) {
        self.control.open_questions.retain(|_, asker| !asker.is_closed());
        let ranges = self.resolver.zone().ranges;
        let silent: HashSet<_> = self.services.silent().filter_map(|address| ranges?.owner_of(address)).collect();
        for index in silent {
            self.packets.commands.send(Command::Recheck(index)).await;
        }
        if let Some(Err(error)) = self.underlay.known().map(|known| self.state.set_relay_addresses(&known)) {
            self.control
                .log_once
                .raise(&format!("cannot store relays' addresses ({error}): make --state-dir writable"));
        }
        let addresses = interfaces::addresses();
        let has_lost_one = self.control.local_addresses.iter().any(|old| !addresses.contains(old));
        self.control.local_addresses = addresses;
        for link in &mut *links {
            link.join_result
                .presented
                .renewal(&self.config.credential_files)
                .into_iter()
                .for_each(|renewal| link.send(renewal));
            if has_lost_one {
                link.doubt();
            }
        }
        self.offer_addresses(links).await;
    }

    /// Gives the packet loop the candidates for direct paths: our addresses as the relays see them, and the host's own.
    pub async fn offer_addresses(&mut self, links: &[RelayConnection]) {
        let observed = links.iter().filter_map(|link| link.join_result.observed);
        let local = self.control.local_addresses.iter().map(|address| SocketAddr::new(*address, self.packets.port));
        let mut seen = HashSet::new();
        let usable = observed.chain(local).filter(|address| packets::is_worth_trying(address) && seen.insert(*address));
        let candidates: Vec<_> = usable.take(MAX_CANDIDATES).collect();
        if self.config.allows_direct_paths
            && self.control.candidates.replace(candidates.clone()).as_ref() != Some(&candidates)
        {
            self.packets.commands.send(Command::Candidates(candidates)).await;
        }
    }

    pub fn wait_for_relay(&mut self, why: &str) {
        (self.control.is_synced, self.control.is_ready) = (false, false);
        self.readiness.wait(TOPIC, why);
    }

    pub fn report(&mut self, in_use: Option<&RelayConnection>) {
        self.resolver.zone().connected = in_use.is_some();
        let ready = in_use.filter(|link| link.is_up && self.control.is_synced);
        self.connected.set(ready.is_some().into());
        if let Some(link) = ready.filter(|_| self.host.has_applied_routes())
            && !std::mem::replace(&mut self.control.is_ready, true)
        {
            self.readiness.done(TOPIC);
            let zone = self.resolver.zone();
            let addresses: Vec<_> =
                zone.own.iter().filter(|own| zone.families.has(**own)).map(IpAddr::to_string).collect();
            let (network, relay) = (&self.config.network, &link.join_result.relay);
            tracing::info!("joined network {network} through relay {relay} as {}", addresses.join(" and "));
        }
    }
}
