//! Starts, runs and ends one membership. An agent has one, and a gateway or a node has one for each network.

use std::{sync::Arc, time::Instant};

use futures::future::OptionFuture;
use tokio::sync::watch;
use vpc_platform::dns::resolver;
use vpc_protocol::control::MemberState;
use vpc_runtime::{
    admin::Readiness,
    metrics::Metrics,
    tasks::{Tasks, unless},
};
use vpc_service_proxy::{Balancer, Locality};

use super::{
    Config, TokenFile,
    config::ModeConfig,
    control::{Control, Identity, Meters, Settings},
    control_loop,
    dns::{self, zone::Zone},
    domains::DomainRouter,
    drain::Drain,
    environment::Environment,
    host::Reconciler,
    inspect,
    listening::Checker,
    login::{renewal, session::Session},
    mode::Mode,
    probe::Prober,
    routes::map::RouteMap,
    services::feed::Feed,
    state::State,
    underlay::Underlay,
    userspace::Connector,
    userspace::Pools,
};

/// Whose traffic the member carries.
#[derive(Clone)]
pub enum Purpose {
    /// The member serves this host's programs, as its settings say.
    Host,
    /// The member carries only the connections of a node's pods to published services.
    Node { locality: watch::Receiver<Locality>, service_proxy: Balancer },
    /// The member carries only other members' connections to these backends.
    Gateway(watch::Receiver<Pools>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Leave {
    AtOnce,
    AfterDraining,
    /// The member drains, and leaves the network's destinations blocked until the next agent starts.
    ForRestart,
}

pub struct Membership {
    /// Why one of the network's ranges is not routed on this host, if something else already uses it.
    pub overlap: watch::Receiver<Option<String>>,
    drain: Drain,
    balancer: Option<Balancer>,
    reconciler: Option<Reconciler>,
    tasks: Tasks,
}

impl Membership {
    /// Starts the member's tasks, and returns before it has joined. Each update of `member_state` is sent to the relays.
    pub async fn start(
        config: Config,
        purpose: Purpose,
        member_state: watch::Sender<MemberState>,
        metrics: &Metrics,
        readiness: Readiness,
    ) -> anyhow::Result<Self> {
        let (declared, mut tasks) = (&config.declared, Tasks::default());
        let mode = Mode::open(&config, &purpose, &readiness)?;
        let state = State::open(&config.state_dir()?)?;
        let key = state.key()?;
        let balancer = mode.balancer(&purpose, metrics, &mut tasks)?;
        let (resolver, questions) = dns::Resolver::new(balancer.as_ref().map(Balancer::status), metrics);
        let (zone, node) = (declared.zone.clone().unwrap_or_default(), declared.node_name.clone().unwrap_or_default());
        let here = Locality { zone, node, ..Locality::default() };
        balancer.as_ref().inspect(|balancer| balancer.update(|catalog| catalog.set_locality(here.clone())));
        prepare_zone(&mut resolver.zone(), &config, &state, here);
        let underlay = Underlay::start(&config, &resolver, &state).await;
        if let Some(router) = resolver.zone().domain_router.clone() {
            tasks.spawn("the routed names", resolver.clone().refresh_routed(router));
        }
        let (host, packets) = mode.start(&config, &purpose, &key, &resolver, metrics, &mut tasks).await?;
        if let Some((check, interval)) = config.health_check.clone() {
            member_state.send_modify(|state| state.ready = false);
            tasks.spawn("the health check", check.run(interval, member_state.clone()));
        }
        if matches!(&config.mode, ModeConfig::Userspace(settings) if settings.envoy_identity_key.is_some()) {
            tasks.spawn("Envoy's readiness", follow_envoy(member_state.subscribe(), readiness.clone()));
        }
        let (reconciler, overlap) = (host.reconciler(), watch::Sender::new(None));
        let drain = Drain {
            state: member_state.clone(),
            resolver: resolver.clone(),
            unfinished: host.unfinished(),
            packets: packets.commands.clone(),
            received_packets: packets.received.clone(),
            flow_reports: packets.flow_reports.clone(),
            limit: config.drain_timeout,
            is_router: config.routing.is_router(),
            is_proxy: config.is_userspace() && matches!(purpose, Purpose::Host),
        };
        let node_proxy =
            if let Purpose::Node { service_proxy, .. } = &purpose { Some(service_proxy.clone()) } else { None };
        let (closed, closed_ports) = watch::channel(Vec::new());
        if let Some(servers) = host.servers().filter(|_| !matches!(purpose, Purpose::Node { .. })) {
            let (resolver, member_state) = (resolver.clone(), member_state.clone());
            tasks.spawn("the check of target ports", Checker { servers, resolver, closed, member_state }.run());
        }
        let is_node = matches!(purpose, Purpose::Node { .. });
        let settings = Settings {
            identity: Identity {
                network: config.network.clone(),
                key,
                declared: config.declared.clone(),
                routing: config.routing.clone(),
            },
            direct_port: config.allows_direct_paths.then_some(packets.port),
            is_node,
            keeps_standby: true,
            flow_reports: packets.flow_reports.clone(),
            resolver: resolver.clone(),
            services: Feed::new(resolver.clone(), balancer.clone(), node_proxy),
            readiness: readiness.clone(),
        };
        let control = Control::new(
            settings,
            config.relays.clone(),
            state.learned_relays(),
            Meters::new(metrics),
            control_loop::now(),
        );
        let session = Session::default();
        if let TokenFile::Login(state_dir) = &config.credential_files.token {
            tasks.spawn("the login's renewal", renewal::run(state_dir.clone(), session.clone(), underlay.clone()));
        }
        let environment = Environment {
            session,
            prober: Prober::new(resolver.clone(), host.connector().map(Connector::for_probes)),
            closed_ports,
            member_state: member_state.subscribe(),
            overlap: overlap.clone(),
            is_node,
            config,
            state,
            host,
            packets,
            resolver,
            underlay,
            questions,
        };
        let inquiries = inspect::serve(&environment, readiness, &mut tasks)?;
        tasks.spawn("the connections", control_loop::run(control, environment, inquiries));
        Ok(Self { overlap: overlap.subscribe(), drain, balancer, reconciler, tasks })
    }

    /// Serves until `leave` says how to end, or its sender is dropped. It then undoes its changes to the host, but
    /// after a failure it leaves the network's destinations blocked.
    pub async fn run(mut self, mut leave: watch::Receiver<Option<Leave>>) -> anyhow::Result<()> {
        let how = leave.clone();
        let leave = async {
            leave.wait_for(Option::is_some).await.ok();
            unless(async { drop(leave.wait_for(|how| *how == Some(Leave::AtOnce)).await) }, self.drain.run()).await;
            self.drain.end_flow_log().await;
        };
        let failure = unless(leave, self.tasks.failure()).await;
        self.tasks.stop().await;
        if let Some(Err(error)) = self.balancer.as_ref().map(Balancer::remove) {
            tracing::warn!("cannot remove the services' rules: {error:#}");
        }
        let is_final = failure.is_none() && *how.borrow() != Some(Leave::ForRestart);
        let removed = OptionFuture::from(self.reconciler.as_ref().map(|host| host.remove(is_final))).await;
        failure.map(Err).or(removed).unwrap_or(Ok(()))
    }
}

/// Makes the sidecar's readiness include its health check, since the kubelet cannot reach Envoy's admin port.
async fn follow_envoy(mut state: watch::Receiver<MemberState>, readiness: Readiness) -> anyhow::Result<()> {
    const TOPIC: &str = "Envoy";
    loop {
        match state.borrow_and_update().ready {
            true => readiness.done(TOPIC),
            false => readiness.wait(TOPIC, "it has no configuration yet, or does not run"),
        }
        state.changed().await?;
    }
}

/// Fills the zone with what is known before the first join.
fn prepare_zone(zone: &mut Zone, config: &Config, state: &State, here: Locality) {
    (zone.here, zone.routes) = (here, RouteMap::new(config.routing.clone()));
    let router = || Arc::new(DomainRouter::new(config.routing.domains.clone(), state.routed_names(), Instant::now()));
    zone.domain_router = (!config.routing.domains.is_empty()).then(router);
    // Until their routers are known again, these names must not resolve to their real addresses.
    let accepted = state.accepted_names().into_iter().filter(|_| config.routing.subnets);
    zone.overrides.set_routes(accepted.map(|pattern| (pattern, Vec::new())).collect());
    if config.is_sole_dns_server() || zone.routes.options.cluster.is_some() {
        zone.host_domains = resolver::search_domains();
    }
    if let Some(last) = state.last_network().filter(|_| config.is_sole_dns_server()) {
        zone.ranges = Some(last.ranges);
        zone.configure(&last.dns);
    }
}
