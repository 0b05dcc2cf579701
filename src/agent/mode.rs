//! The two ways in which programs reach the network: a TUN device, or a TCP/IP stack in this process.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use vpc_auth::proof::PrivateKey;
use vpc_runtime::{admin::Readiness, metrics::Metrics, tasks::Tasks};
use vpc_service_proxy::Balancer;
use vpc_types::address::{Index, Ranges};

use super::{
    Config, ModeConfig, Purpose,
    dns::Resolver,
    drain::CountUnfinished,
    host::{self, Reconciler, TunMode},
    listening::Servers,
    packets::{self, Counters, LocalPolicy, Packets},
    routes,
    userspace::{self, Connector, UserspaceMode},
};

/// The host resources that a mode needs. They are acquired first, so that a missing one is reported before anything is
/// written.
pub enum Mode {
    Tun(Box<TunMode>),
    Userspace(Box<UserspaceMode>),
}

/// The control loop's handle to the running mode.
pub enum Host {
    Tun(Box<host::Host>),
    Userspace(userspace::Host),
}

impl Mode {
    pub fn open(config: &Config, purpose: &Purpose, readiness: &Readiness) -> anyhow::Result<Self> {
        Ok(match &config.mode {
            &ModeConfig::Tun { offload } => {
                Self::Tun(Box::new(TunMode::open(&config.network, purpose, config.threads(), offload, readiness)?))
            }
            ModeConfig::Userspace(settings) => Self::Userspace(Box::new(UserspaceMode::open(settings)?)),
        })
    }

    /// Starts the service proxy for VIPs, if one is needed. Userspace mode balances each connection as it dials it, and
    /// a node's pods use no VIP.
    pub fn balancer(
        &self,
        purpose: &Purpose,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> anyhow::Result<Option<Balancer>> {
        let (Self::Tun(tun), Purpose::Host) = (self, purpose) else { return Ok(None) };
        tun.start_balancer(metrics, tasks).map(Some)
    }

    pub async fn start(
        self,
        config: &Config,
        purpose: &Purpose,
        key: &PrivateKey,
        resolver: &Resolver,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> anyhow::Result<(Host, Packets)> {
        let local_policy = LocalPolicy {
            name: config.declared.name.clone(),
            routes: config.routing.own.clone(),
            domain_router: resolver.zone().domain_router.clone(),
            on_link: Vec::new(),
            subnets_may_call: !config.masquerades,
            published: matches!(purpose, Purpose::Node { .. }).then(Default::default),
            ..LocalPolicy::default()
        };
        let settings = packets::Settings {
            key: key.clone(),
            local_policy,
            counters: Counters::new(metrics),
            routers: Default::default(),
        };
        match self {
            Self::Tun(mode) => {
                let (host, packets) = mode.start(config, purpose, settings, resolver, metrics, tasks).await?;
                Ok((Host::Tun(Box::new(host)), packets))
            }
            Self::Userspace(mode) => {
                let (host, packets) = mode.start(config, purpose, settings, resolver, metrics, tasks).await?;
                Ok((Host::Userspace(host), packets))
            }
        }
    }
}

impl Host {
    /// Takes the member's addresses, and tells the resolver which families work. Returns a message if one of the
    /// network's ranges overlaps something on the host.
    pub async fn attach(&mut self, ranges: Ranges, index: Index, relays: &[IpAddr]) -> anyhow::Result<Option<String>> {
        match self {
            Self::Tun(host) => return host.attach(ranges, index, relays).await,
            Self::Userspace(host) => host.attach(ranges, index),
        }
        Ok(None)
    }

    /// Applies a change of the zone's routes. Userspace mode only logs it, since it reads the routes for each
    /// connection.
    pub fn apply_routes(&self, before: &BTreeSet<IpNet>, now: &BTreeSet<IpNet>) {
        match self {
            Self::Tun(host) => host.apply_routes(),
            Self::Userspace(_) => routes::log_changes(before, now),
        }
    }

    pub fn has_applied_routes(&self) -> bool {
        !matches!(self, Self::Tun(host) if !host.has_applied_routes())
    }

    /// Waits until a route change has been applied to the host. It is cancel-safe.
    pub async fn routes_applied(&mut self) {
        match self {
            Self::Tun(host) => host.routes_applied().await,
            Self::Userspace(_) => std::future::pending().await,
        }
    }

    pub fn reconciler(&self) -> Option<Reconciler> {
        if let Self::Tun(host) = self { Some(host.reconciler()) } else { None }
    }

    pub fn unfinished(&self) -> CountUnfinished {
        match self {
            Self::Tun(host) => host.unfinished(),
            Self::Userspace(host) => host.unfinished(),
        }
    }

    pub fn connector(&self) -> Option<Connector> {
        if let Self::Userspace(host) = self { Some(host.connector.clone()) } else { None }
    }

    pub fn servers(&self) -> Option<Servers> {
        self.connector().map_or(Some(Servers::OnHost), |connector| connector.servers())
    }

    /// Applies the zone's DNS settings, which may have changed.
    pub fn apply_dns(&mut self) {
        if let Self::Tun(host) = self {
            host.apply_dns();
        }
    }
}
