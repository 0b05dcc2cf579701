//! The member's view of its network, which outlives any connection. It does no I/O except logging.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use anyhow::ensure;
use ipnet::IpNet;
use vpc_protocol::{
    control::{Families, ToAgent, ToRelay},
    control::{MAX_RECORDS, Record},
    peers::MAX_CANDIDATES,
    services::Router,
};
use vpc_runtime::{admin::Readiness, logging::LogOnce};
use vpc_service_proxy::Name;
use vpc_types::address::{Index, Ranges};
use vpc_types::synthetic;

use super::{
    detours::Detours,
    events::{Action, Actions},
    handshake::Identity,
    lookups::Lookups,
    reporter::Reporter,
};
use crate::{
    dns::{Answer, Resolver},
    domains::NameTable,
    flow_reports::FlowReports,
    packets::{self, Command, LinkId, Published, Request},
    routes::{ExitChoice, Routers},
    services::{self, Services, feed::Feed},
};

pub const TOPIC: &str = "a relay";

const MAX_NAMED_SUBNETS: usize = 16;

pub struct Settings {
    pub identity: Identity,
    /// The port at which peers may reach us, or `None` if direct paths are off.
    pub direct_port: Option<u16>,
    pub is_node: bool,
    /// Without a standby, the member dials a second relay only once its own is in trouble.
    pub keeps_standby: bool,
    pub resolver: Resolver,
    pub services: Feed,
    pub readiness: Readiness,
    /// The packet threads must have the same.
    pub flow_reports: Arc<FlowReports>,
}

pub struct Member {
    pub settings: Settings,
    pub lookups: Lookups,
    pub reporter: Reporter,
    pub actions: Actions,
    routers: Routers,
    detours: Detours,
    exit: ExitChoice,
    /// The records of the DNS settings that are still arriving.
    next_records: Vec<Record>,
    /// The published endpoints of each service. Only a node has any.
    published: HashMap<Name, Published>,
    /// The routers of a snapshot that is still arriving.
    next_routers: Option<Routers>,
    /// Whether the services have arrived since the agent was last without a relay.
    pub is_synced: bool,
    is_ready: bool,
    log_once: LogOnce,
    local_addresses: Vec<IpAddr>,
    candidates: Option<Vec<SocketAddr>>,
}

impl Member {
    pub fn new(settings: Settings) -> Self {
        let (lookups, actions, routers, exit, published, log_once) = Default::default();
        Self {
            reporter: Reporter::new(settings.flow_reports.clone()),
            settings,
            lookups,
            actions,
            routers,
            detours: Detours::default(),
            exit,
            published,
            next_routers: None,
            next_records: Vec::new(),
            is_synced: false,
            is_ready: false,
            log_once,
            local_addresses: Vec::new(),
            candidates: None,
        }
    }

    pub fn command(&mut self, command: Command) {
        self.actions.push_back(Action::Packets(command));
    }

    /// Takes the addresses that the relay has assigned, once the host has them.
    pub fn attached(&mut self, (ranges, index): (Ranges, Index)) {
        self.settings.resolver.zone().ranges = Some(ranges);
        self.settings.resolver.zone().own = ranges.prefixes_of(index).map(|own| own.network()).collect();
        self.command(Command::Address { ranges, index });
        self.edit_routed_names(|table| table.set_member((ranges, index)));
        self.follow_routers(true);
        self.wait_for_relay("the first probes and the list of services");
    }

    /// Takes what a relay says of the ranges that this member's names may lead to.
    pub fn set_allowed_routes(&mut self, relay: &str, allowed_routes: Option<Vec<IpNet>>) {
        match allowed_routes {
            Some(ranges) => self.edit_routed_names(|table| table.set_allowed_routes(ranges)),
            None if self.settings.identity.routing.domains.is_empty() => {}
            None => self.log_once.raise(&format!("relay {relay} ignores --route-domain: upgrade it")),
        }
    }

    fn edit_routed_names(&self, edit: impl FnOnce(&mut NameTable)) {
        if let Some(router) = &self.settings.resolver.zone().domain_router {
            edit(&mut router.table());
            router.note_changes();
        }
    }

    pub fn families(&self) -> Families {
        self.settings.resolver.zone().families
    }

    /// Drops a snapshot that is still arriving from the relay that was in use.
    pub fn abandon_snapshot(&mut self) {
        self.settings.services.abandon_snapshot();
        self.next_routers = None;
        self.next_records.clear();
    }

    /// Forgets all peers and services. The addresses and routes stay, so that traffic for the network cannot leak to
    /// the default route.
    pub fn drop_network(&mut self) {
        self.lookups.forget_all();
        self.command(Command::DenyAll);
        self.settings.services.clear();
        self.follow_published();
    }

    /// Handles a message from any relay. Only the relay in use may change the network's settings.
    pub fn on_message(&mut self, from: LinkId, is_in_use: bool, message: ToAgent) -> anyhow::Result<()> {
        let services = &mut self.settings.services;
        match message {
            ToAgent::Rules(rules) => self.lookups.take_rules(from, rules)?,
            ToAgent::Peer { index, key, name, rules } => {
                self.lookups.take_peer(from, (index, key, name), rules, &mut self.actions);
            }
            ToAgent::PeerGone { index, denied } => self.on_absence(from, index, denied),
            ToAgent::Resolved { id, addresses, name, caller } => {
                self.lookups.take_answer(from, id, Answer { addresses, name, caller }, &mut self.actions);
            }
            ToAgent::FlowsWritten { number } => self.reporter.acknowledge(number),
            message if !is_in_use => self.on_detour_update(from, message)?,
            ToAgent::Notice { message } => tracing::warn!("{}", message.escape_debug()),
            ToAgent::Records { records } => {
                ensure!(self.next_records.len() + records.len() <= MAX_RECORDS, "the network has too many records");
                self.next_records.extend(records);
            }
            ToAgent::Network(mut settings) => {
                self.reporter.set_enabled(settings.flow_logs);
                settings.records = std::mem::take(&mut self.next_records);
                self.settings.resolver.zone().configure(&settings);
                self.actions.push_back(Action::ApplyDns(settings));
            }
            ToAgent::Reset => {
                self.detours.begin_snapshot(services)?;
                self.next_routers = Some(Routers::default());
            }
            ToAgent::Synced => self.end_snapshot(),
            ToAgent::Service { name, service } => self.detours.set_listed(name, Some(service), services)?,
            ToAgent::ServiceGone { name } => self.detours.set_listed(name, None, services)?,
            ToAgent::Slice { name, slice } => {
                services.set_slice(&name, Some(slice)).and_then(|()| self.detours.apply_slice(&name, services))?
            }
            ToAgent::SliceGone { name } => {
                services.set_slice(&name, None).and_then(|()| self.detours.apply_slice(&name, services))?
            }
            ToAgent::Router { index, router } => self.set_router(index, Some(router))?,
            ToAgent::RouterGone { index } => self.set_router(index, None)?,
            _ => {}
        }
        self.follow_services();
        Ok(())
    }

    fn on_absence(&mut self, from: LinkId, index: Index, is_denied: bool) {
        if self.lookups.take_absence(from, index, is_denied, &mut self.actions) {
            // Services drop this endpoint only once a manager knows that it is gone, and the leading manager may be lost
            // too. So we stop using it now.
            self.set_silent(index, true);
            self.command(if is_denied { Command::PeerDenied(index) } else { Command::PeerGone(index) });
        }
    }

    fn on_detour_update(&mut self, from: LinkId, message: ToAgent) -> anyhow::Result<()> {
        if self.detours.take_update(from, message, &mut self.settings.services)? {
            self.follow_routers(false);
        }
        Ok(())
    }

    /// Starts or stops taking updates from a relay that is not in use.
    pub fn set_detour(&mut self, id: LinkId, is_detour: bool) {
        self.actions.push_back(Action::Send(id, if is_detour { ToRelay::Follow } else { ToRelay::Standby }));
        if is_detour {
            return self.detours.add(id);
        }
        match self.detours.remove(id, &mut self.settings.services) {
            Ok(false) => return,
            Ok(true) => {}
            Err(problem) => self.log_once.raise(&problem.to_string()),
        }
        self.follow_routers(false);
        self.follow_services();
    }

    fn follow_services(&mut self) {
        if self.settings.services.take_change() {
            self.settings.services.forget_unlisted();
            self.follow_published();
        }
    }

    fn end_snapshot(&mut self) {
        self.settings.services.end_snapshot();
        if let Some(routers) = self.next_routers.take() {
            self.routers = routers;
            self.follow_routers(false);
        }
        if !std::mem::replace(&mut self.is_synced, true) {
            self.actions.push_back(Action::AwaitRules);
        }
    }

    fn set_router(&mut self, index: Index, router: Option<Router>) -> anyhow::Result<()> {
        if let Some(snapshot) = &mut self.next_routers {
            return snapshot.set(index, router);
        }
        self.routers.set(index, router)?;
        self.follow_routers(false);
        Ok(())
    }

    fn follow_routers(&mut self, has_just_attached: bool) {
        let Self { settings, routers, detours, exit, log_once, actions, .. } = self;
        let (options, mut zone) = (&settings.identity.routing, settings.resolver.zone());
        let Some(ranges) = zone.ranges.filter(|_| options.uses_routers()) else { return };
        let routers = &routers.with(detours.routers());
        let (mut offers, mut problems) = (routers.subnets(options, ranges), Vec::new());
        match options.exit_node.as_ref().map(|wanted| exit.offers(routers, wanted, &zone.domain)) {
            Some(Ok(defaults)) => offers.extend(defaults),
            Some(Err(problem)) => problems.push(problem.to_string()),
            None => {}
        }
        for range in routers.too_wide().filter(|_| options.subnets) {
            log_once.raise(&format!("the route {range} is not used: so wide a public range needs an exit node"));
        }
        let offered: BTreeSet<_> = offers.iter().map(|offer| offer.range).collect();
        for range in offered.iter().filter(|range| !zone.families.has(range.addr()) && !synthetic::contains(**range)) {
            log_once.raise(&format!("the route {range} is not used: this member has no address of its family"));
        }
        zone.overrides.set_routes(routers.domains(options, settings.identity.key.public().seed()));
        let before = zone.routes.offered().clone();
        actions.push_back(Action::Packets(Command::Routers(offers)));
        if offered != before {
            zone.routes.set_offered(offered.clone());
            actions.push_back(Action::ApplyRoutes { before, now: offered });
        }
        let refused = zone.routes.lost().take(MAX_NAMED_SUBNETS);
        problems.extend(refused.map(|subnet| format!("the subnet {subnet} is refused until a router offers it again")));
        // Right after attaching, the list of routers has not arrived yet, so these problems are not logged.
        problems.iter().filter(|_| !has_just_attached).for_each(|problem| log_once.raise(problem));
        zone.route_problems = problems;
    }

    fn follow_published(&mut self) {
        if self.settings.is_node {
            let published =
                self.settings.resolver.zone().services.as_ref().map(Services::published).unwrap_or_default();
            let (open, withdrawn) =
                (published.values().flatten().copied().collect(), services::withdrawn(&self.published, &published));
            self.published = published;
            self.command(Command::Published { open: Box::new(open), withdrawn: Box::new(withdrawn) });
        }
    }

    pub fn on_request(&mut self, request: Request) {
        match request {
            Request::Lookup(index) => self.lookups.follow(index, false, &mut self.actions),
            Request::LookupCaller(index) => self.lookups.follow(index, true, &mut self.actions),
            // The poll that follows each event sends them.
            Request::ReportFlows => {}
            Request::Forget(index) => self.lookups.forget(index, &mut self.actions),
            Request::Silent(index) => {
                if let Some(address) = self.set_silent(index, true) {
                    tracing::warn!("the endpoint {address} does not answer, so its services use their others");
                }
            }
            Request::Answers(index) => {
                if let Some(address) = self.set_silent(index, false) {
                    tracing::info!("the endpoint {address} answers again");
                }
            }
        }
    }

    /// Records whether a peer has stopped answering. Returns its address if that changes anything.
    fn set_silent(&mut self, index: Index, is_silent: bool) -> Option<IpAddr> {
        let ranges = self.settings.resolver.zone().ranges?;
        let addresses: Vec<_> = ranges.prefixes_of(index).map(|prefix| prefix.network()).collect();
        addresses.last().copied().filter(|_| self.settings.services.set_silent(&addresses, is_silent))
    }

    pub fn run_periodic_work(&mut self, now: Instant) {
        self.settings.resolver.zone().overrides.expire(now);
        self.lookups.drop_abandoned_questions();
        self.lookups.recheck_detoured(&mut self.actions);
        let ranges = self.settings.resolver.zone().ranges;
        let silent: BTreeSet<_> =
            self.settings.services.silent().filter_map(|address| ranges?.owner_of(address)).collect();
        silent.into_iter().for_each(|index| self.command(Command::Recheck(index)));
    }

    /// Replaces the host's addresses, and returns whether it has lost one.
    pub fn set_local_addresses(&mut self, addresses: Vec<IpAddr>) -> bool {
        let before = std::mem::replace(&mut self.local_addresses, addresses);
        before.iter().any(|old| !self.local_addresses.contains(old))
    }

    /// Gives the packet loop the candidates for direct paths: our addresses as the relays see them, and the host's own.
    pub fn offer_addresses(&mut self, observed: impl Iterator<Item = SocketAddr>) {
        let Some(port) = self.settings.direct_port else { return };
        let (local, mut seen) =
            (self.local_addresses.iter().map(|address| SocketAddr::new(*address, port)), HashSet::new());
        let usable = observed.chain(local).filter(|address| packets::is_worth_trying(address) && seen.insert(*address));
        let candidates: Vec<_> = usable.take(MAX_CANDIDATES).collect();
        if self.candidates.replace(candidates.clone()).as_ref() != Some(&candidates) {
            self.command(Command::Candidates(candidates));
        }
    }

    pub fn wait_for_relay(&mut self, why: &str) {
        (self.is_synced, self.is_ready) = (false, false);
        self.settings.readiness.wait(TOPIC, why);
    }

    /// Reports the member as ready, unless it already is.
    pub fn become_ready(&mut self, relay: &str) {
        if !std::mem::replace(&mut self.is_ready, true) {
            self.settings.readiness.done(TOPIC);
            let (zone, network) = (self.settings.resolver.zone(), &self.settings.identity.network);
            let addresses: Vec<_> =
                zone.own.iter().filter(|own| zone.families.has(**own)).map(IpAddr::to_string).collect();
            tracing::info!("joined network {network} through relay {relay} as {}", addresses.join(" and "));
        }
    }
}
