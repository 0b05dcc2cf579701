//! Maintains the agent's kernel state: the device, the packet filter, the routing table, forwarding and tracked flows.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use tokio::sync::watch;
use vpc_platform::{
    dns::resolver,
    linux::{
        filter::{
            conntrack, netfilter,
            nftables::{
                self,
                managed::{Definition, Lifetime, ManagedTable},
            },
        },
        interfaces,
        network::{
            forwarding::{self, Forwarding, Others},
            netlink::Netlink,
            routing::{self, Table, Target},
            topology::Topology,
        },
        sockets::{self, Ports},
        tun::TunInterface,
    },
};
use vpc_runtime::logging::LogOnce;
use vpc_service_proxy::Locality;
use vpc_types::{address::is_default, transport::Family};

use super::{
    Attachment, NO_FILTER, NO_ROUTING,
    cleanup::{FORWARDING_TABLE, live_table, release_forwarding, remove_routes, routes_table},
    device::{Assignment, Device, Outcome},
    dns::Redirects,
    filter::Filter,
    node_device, pods,
    stale_flows::Translations,
    table::{self, is_in_use},
};
use crate::{
    Config,
    dns::Resolver,
    domains::{DomainRouter, Reach},
    routes::{self, map::RouteMap},
};

/// After a sweep of the tracked flows, the next one waits this many times as long as the sweep took.
const SWEEP_PAUSE: u32 = 10;

pub struct Kernel {
    pub device: Device,
    /// The device's attachments, and those that it is about to get.
    guarded: Vec<Attachment>,
    redirects: Redirects,
    network: String,
    resolver: Resolver,
    masquerades: bool,
    node: Option<watch::Receiver<Locality>>,
    families: Vec<Tables>,
    topology: Topology,
    pub on_link: watch::Sender<Vec<IpNet>>,
    ports: Ports,
    /// The inputs from which the tables were last built, besides the fields above.
    inputs: Inputs,
    /// The ranges whose routes have been logged.
    offered: BTreeSet<IpNet>,
    sweep: Sweep,
    log_once: LogOnce,
}

/// The state that decides when to sweep for stale flows.
struct Sweep {
    /// Whether our own filter has been rewritten since the last sweep.
    is_rewritten: bool,
    /// The generation of the host's whole ruleset at the last sweep.
    generation: Option<u32>,
    not_before: Instant,
    any_table: nftables::Table,
    socket: netfilter::Socket,
}

#[derive(Default, PartialEq)]
struct Inputs {
    resolvers: Vec<IpAddr>,
    node: Option<Locality>,
    others: Vec<Option<Others>>,
    /// Whether the kernel already tracks connections here. If not, a rule that uses conntrack would make it start.
    tracks_connections: bool,
}

/// One family's nftables tables. Rules that must survive a crash are also in `live`, since only that table survives a
/// flush of the ruleset.
struct Tables {
    family: Family,
    live: ManagedTable,
    routes: ManagedTable,
    /// Only a node has this table, since its device outlives the process.
    node: Option<ManagedTable>,
    /// The translations of a router for names change often, so they have a table of their own.
    names: ManagedTable,
    /// This is set only if this member routes the family.
    forwarding: Option<(Forwarding, ManagedTable)>,
}

impl Kernel {
    /// With an exit node, the host's default route is blocked from this call until `remove`, even if this process dies.
    pub async fn start(
        link: TunInterface,
        config: &Config,
        node: Option<watch::Receiver<Locality>>,
        resolver: Resolver,
    ) -> anyhow::Result<Self> {
        let (netlink, network) = (Netlink::open()?, &config.network);
        let attached = if node.is_some() { node_device::attachments(&link, &netlink).await? } else { Vec::new() };
        let (options, left) = (&config.routing, Table::of(network, netlink.clone()).entries().await?);
        if options.uses_routers() {
            ensure!(!is_in_use(&left), "another agent of network {network} routes for this host: stop it first");
            let subnets = left.iter().filter(|(_, target)| options.subnets && *target == Target::Subnet);
            resolver.zone().routes.remember(subnets.map(|(range, _)| *range));
        } else if !is_in_use(&left) {
            remove_routes(network, &netlink).await?;
        }
        routing::separate_local_table(&netlink).await.context(NO_ROUTING)?;
        for family in interfaces::families() {
            // An earlier agent may have been a router, and left forwarding on.
            let mut forwarding = Forwarding::new(family);
            if forwarding.is_on_for_agents() && !options.own.iter().any(|route| family.has(route.addr())) {
                release_forwarding(family, &mut forwarding, &Topology::read(&netlink).await?, &link.name).ok();
            }
        }
        let tables = |family: Family| Tables {
            family,
            live: ManagedTable::new(family, &live_table(&link.name), Lifetime::Process),
            routes: ManagedTable::new(family, &routes_table(network), Lifetime::Persistent),
            names: ManagedTable::new(family, &format!("{}-names", link.name), Lifetime::Process),
            node: node
                .is_some()
                .then(|| ManagedTable::new(family, &node_device::table_of(&link.name), Lifetime::Persistent)),
            forwarding: options.own.iter().any(|route| family.has(route.addr())).then(|| Tables::forwarding(family)),
        };
        let mut kernel = Self {
            families: interfaces::families().into_iter().map(tables).collect(),
            guarded: attached.clone(),
            redirects: Redirects::default(),
            device: Device { link, netlink, metric: routing::table_id(network), serves_dns: node.is_none(), attached },
            network: network.clone(),
            masquerades: config.masquerades,
            topology: Topology::default(),
            on_link: watch::Sender::default(),
            ports: Ports::default(),
            inputs: Inputs::default(),
            offered: BTreeSet::new(),
            sweep: Sweep {
                is_rewritten: false,
                generation: None,
                not_before: Instant::now(),
                any_table: nftables::Table::new(Family::V4, FORWARDING_TABLE),
                socket: netfilter::Socket::default(),
            },
            log_once: LogOnce::default(),
            resolver,
            node,
        };
        // The second pass finds the connections that were opened while the first rules were being written.
        for _ in 0..1 + usize::from(options.uses_routers()) {
            kernel.ports = if options.uses_routers() { sockets::ports() } else { Ports::default() };
            kernel.reconcile().await?;
        }
        Ok(kernel)
    }

    pub async fn attach(&mut self, assignment: &Assignment) -> anyhow::Result<Outcome> {
        let plan = self.device.plan(assignment).await?;
        self.device.detach_all_but(&plan.wanted).await;
        // The filter must guard an address before the host gets it.
        self.guarded.clone_from(&plan.wanted);
        self.rewrite_filter()?;
        let outcome = self.device.attach(plan).await?;
        self.guarded.clone_from(&self.device.attached);
        outcome.shortfall.as_ref().inspect(|shortfall| self.log_once.raise(shortfall));
        self.resolver.zone().families = outcome.families;
        self.sweep.is_rewritten = true;
        Ok(outcome)
    }

    /// Sets the DNS redirects. It returns once they are in the filter and the flows that bypass them are deleted.
    pub fn redirect(&mut self, redirects: &Redirects) -> anyhow::Result<()> {
        if self.redirects != *redirects {
            self.redirects.clone_from(redirects);
            self.rewrite_filter()?;
            (self.sweep.is_rewritten, self.sweep.not_before) = (true, Instant::now());
            self.delete_stale_flows();
        }
        Ok(())
    }

    /// Undoes the agent's changes. A node's blocks stay for its next process, since its Services' rules also stay and
    /// lead to the blocked ranges.
    pub async fn remove(&mut self) -> anyhow::Result<()> {
        let Device { link, netlink, metric, .. } = &self.device;
        for mut tables in self.families.drain(..) {
            if let Some((forwarding, _)) = &mut tables.forwarding {
                release_forwarding(tables.family, forwarding, &self.topology, &link.name)?;
            }
        }
        if self.resolver.zone().routes.options.uses_routers() {
            remove_routes(&self.network, netlink).await?;
        }
        netlink.remove_unreachable(|_, owner| owner == *metric && self.node.is_none()).await.map(drop)
    }

    /// Returns whether the state whose changes the kernel does not announce is still as we left it.
    pub fn is_current(&mut self) -> bool {
        self.domain_router().is_none_or(|router| router.is_applied())
            && self.inputs == self.read_inputs()
            && self.families.iter_mut().all(Tables::is_intact)
    }

    /// Deletes stale flows if our filter has been rewritten. A masquerading router does so after any change of the
    /// ruleset, since flows may miss our NAT rules while a firewall reloads.
    pub fn delete_stale_flows(&mut self) {
        let (options, started) = (self.resolver.zone().routes.options.clone(), Instant::now());
        let (masqueraded, sweep) = (if self.masquerades { &options.own[..] } else { &[] }, &mut self.sweep);
        let generation = masqueraded.first().and_then(|_| sweep.any_table.generation().ok());
        if !sweep.is_rewritten && generation == sweep.generation
            || started < sweep.not_before
            || !conntrack::has_flows()
        {
            return;
        }
        let (redirects, has_exit) = (sweep.is_rewritten.then_some(&self.redirects), options.exit_node.is_some());
        let is_closed = &|address| UdpSocket::bind(address).is_ok();
        for own in self.device.attached.iter().copied() {
            let all = Translations { own, masqueraded, is_node: self.node.is_some(), redirects, has_exit, is_closed };
            if let Err(error) =
                conntrack::delete_flows(&mut sweep.socket, Family::of(own.address), None, |it| all.is_stale(it))
            {
                self.log_once
                    .raise(&format!("cannot clean up stale flows ({error}): the kernel needs nf_conntrack_netlink"));
            }
        }
        (sweep.is_rewritten, sweep.generation) = (false, generation);
        sweep.not_before = Instant::now() + SWEEP_PAUSE * started.elapsed();
    }

    fn domain_router(&self) -> Option<Arc<DomainRouter>> {
        self.resolver.zone().domain_router.clone()
    }

    /// Tells a router for names of the host, and has it forward each family in which the host has an address.
    fn follow_host(&mut self, router: &DomainRouter) {
        let (host, mut table) = (&self.topology, router.table());
        let reach = Reach {
            allowed_routes: table.reach().allowed_routes.clone(),
            on_link: host.on_link(),
            host_addresses: host.addresses().map(|own| own.addr()).collect(),
            overlays: host.overlays.iter().map(|(range, _)| *range).collect(),
        };
        for tables in self.families.iter_mut().filter(|tables| reach.has(tables.family)) {
            tables.forwarding.get_or_insert_with(|| Tables::forwarding(tables.family));
        }
        table.set_reach(reach);
    }

    fn write_names(&mut self) -> std::io::Result<()> {
        let Some(router) = self.domain_router() else { return Ok(()) };
        let (names, device) = (router.table(), &self.device.link.name);
        let define = |family: Family| {
            let server = self.redirects.for_domains.iter().copied().find(|server| family.has(server.ip()));
            let mut definition = Definition::default();
            Filter { family, device, attachment: None, topology: &self.topology }.route_names(
                &names,
                server,
                &mut definition,
            );
            definition
        };
        let (definitions, version) =
            (Vec::from_iter(self.families.iter().map(|it| define(it.family))), names.version());
        drop(names);
        self.families
            .iter_mut()
            .zip(definitions)
            .try_for_each(|(tables, wanted)| tables.names.ensure(wanted).map(drop))?;
        router.applied.send_replace(version);
        Ok(())
    }

    fn follows_topology(&self) -> bool {
        let options = &self.resolver.zone().routes.options;
        options.uses_routers() || options.is_router() || self.node.is_some()
    }

    /// Rewrites the filter. A failure invalidates the stored inputs, so that the write is retried.
    fn rewrite_filter(&mut self) -> anyhow::Result<()> {
        self.inputs = self.read_inputs();
        self.write_filter(&self.route_map()).inspect_err(|_| self.inputs.others.clear()).context(NO_FILTER)
    }

    fn route_map(&self) -> RouteMap {
        let mut zone = self.resolver.zone();
        zone.routes.set_host_routes(self.topology.routes.iter().filter(|route| route.is_in_main_table));
        zone.routes.clone()
    }

    fn read_inputs(&self) -> Inputs {
        let resolvers = if self.resolver.zone().routes.has_exit() { resolver::upstreams() } else { Vec::new() };
        let others = |tables: &Tables| tables.forwarding.as_ref().map(|(forwarding, _)| forwarding.others());
        Inputs {
            resolvers: resolvers.iter().map(SocketAddr::ip).collect(),
            node: self.node.as_ref().map(|node| node.borrow().clone()),
            others: self.families.iter().map(others).collect(),
            tracks_connections: self.inputs.tracks_connections || self.follows_topology() || conntrack::has_flows(),
        }
    }

    /// Repairs all kernel state. The filter comes first, so that no route or sysctl is ever in force without it.
    pub async fn reconcile(&mut self) -> anyhow::Result<()> {
        if self.follows_topology() {
            self.topology = Topology::read(&self.device.netlink).await?;
            let on_link = self.topology.on_link();
            self.on_link.send_if_modified(|known| std::mem::replace(known, on_link.clone()) != on_link);
        }
        self.domain_router().inspect(|router| self.follow_host(router));
        self.inputs = self.read_inputs();
        let map = self.route_map();
        let filtered = self.write_filter(&map);
        let (usable, mut outcome) = self.device.repair().await;
        if map.options.uses_routers() {
            forwarding::validate_sources_by_mark();
            outcome = outcome.and(self.write_routes(&map, &usable).await.context(NO_ROUTING));
            routes::log_changes(&std::mem::replace(&mut self.offered, map.offered().clone()), map.offered());
        }
        filtered.context(NO_FILTER)?;
        let mut switches = self.families.iter_mut().filter_map(|tables| tables.forwarding.as_mut());
        outcome.and(switches.try_for_each(|(forwarding, _)| forwarding.turn_on()))
    }

    fn write_filter(&mut self, map: &RouteMap) -> std::io::Result<()> {
        let (resolvers, options) =
            (table::outside_resolvers(&self.inputs.resolvers, map, &self.topology), &map.options);
        // Other programs' routing rules come before ours, so the filter must also respect the routes in their tables.
        let mut with_all_tables = map.clone();
        with_all_tables.set_host_routes(&self.topology.routes);
        for (tables, others) in self.families.iter_mut().zip(&self.inputs.others) {
            let family = tables.family;
            let attachment = self.guarded.iter().copied().find(|own| family.has(own.address));
            let dns_server = self.redirects.servers.iter().copied().find(|server| family.has(server.ip()));
            let filter = Filter { family, device: &self.device.link.name, attachment, topology: &self.topology };
            let mut live = Definition::default();
            if options.uses_routers() {
                filter.guard_routes(&with_all_tables, &self.ports, &mut live);
                tables.routes.ensure(live.clone())?;
            }
            if let (Some((_, table)), Some(others)) = (&mut tables.forwarding, others) {
                let mut lasting = Definition::default();
                filter.confine_forwarding(others, &mut lasting);
                live.chains.extend(lasting.chains.clone());
                table.ensure(lasting)?;
                filter.forward_to_subnets(self.masquerades, &mut live);
            }
            if let Some(node) = &self.inputs.node {
                filter.forward_to_members(pods::admit(family, node, &self.topology), &mut live);
            }
            if map.has_exit() {
                filter.redirect_dns(dns_server, &resolvers, &mut live);
            } else if options.is_exit_node() {
                filter.serve_dns(dns_server, &mut live);
            }
            filter.intercept_dns(&self.redirects.intercepted, &mut live);
            if tables.forwarding.is_some() || map.has_exit() {
                filter.guard_translations(&mut live);
            }
            filter.guard_overlay(self.inputs.tracks_connections, &mut live);
            tables.node.iter_mut().try_for_each(|table| table.ensure(live.clone()).map(drop))?;
            self.sweep.is_rewritten |= tables.live.ensure(live)?;
        }
        self.write_names()
    }

    async fn write_routes(&mut self, map: &RouteMap, usable: &[Attachment]) -> anyhow::Result<()> {
        for subnet in map.offered().iter().filter(|range| !is_default(**range)) {
            if let Some(route) = map.overlap(*subnet) {
                self.log_once.raise(&format!(
                    "the route {subnet} overlaps this host's route {route}, which keeps what they share"
                ));
            }
        }
        let resolvers = table::outside_resolvers(&self.inputs.resolvers, map, &self.topology);
        let entries = table::entries(map, &interfaces::families(), self.device.link.index, usable, &resolvers);
        let kernel = Table::of(&self.network, self.device.netlink.clone());
        let written = kernel.set_entries(&entries).await;
        kernel.enable(map.has_exit(), &table::host_addresses(&self.topology)).await.and(written)
    }
}

impl Tables {
    fn forwarding(family: Family) -> (Forwarding, ManagedTable) {
        (Forwarding::new(family), ManagedTable::new(family, FORWARDING_TABLE, Lifetime::Shared))
    }

    fn is_intact(&mut self) -> bool {
        let is_forwarding = self.forwarding.as_mut().is_none_or(|(switch, table)| switch.is_on() && table.is_intact());
        is_forwarding
            && [&mut self.live, &mut self.routes, &mut self.names]
                .into_iter()
                .chain(&mut self.node)
                .all(ManagedTable::is_intact)
    }
}
