//! Runs the agent's DNS servers in TUN mode, and directs the host's queries to them.
//!
//! Without systemd-resolved, /etc/resolv.conf lists a stub resolver that all agents share. The host's own servers stay
//! in the file, for containers and for the time after a crash. But musl asks all servers at once and takes the first
//! answer, and some programs read the file only once. So the host's queries for those servers are intercepted too.

mod interception;
mod listeners;
mod registration;

use std::{net::SocketAddr, time::Duration};

use anyhow::Context;
use tokio::sync::Mutex;
use vpc_platform::{
    dns::{
        resolv_conf::{STUB, Takeover},
        resolver,
    },
    linux::{interfaces, resolved::Settings, tun::TunInterface},
};

pub use self::registration::remove_leftovers;
use self::{
    interception::Interception,
    listeners::Listeners,
    registration::{Registration, Resolved},
};
use super::kernel::Kernel;
use crate::{Config, config::HostDnsMode, dns::Resolver};

/// The DNS redirects that the packet filter must have.
#[derive(Clone, Default, PartialEq)]
pub struct Redirects {
    /// The listeners for redirected queries: the host's if it uses an exit node, or the clients' if it is one.
    pub servers: Vec<SocketAddr>,
    /// The listeners for the clients of a router for names.
    pub for_domains: Vec<SocketAddr>,
    /// Each of the host's intercepted servers, paired with our listener for it.
    pub intercepted: Vec<(SocketAddr, SocketAddr)>,
}

enum Setup {
    /// The host's settings are left alone, for `--no-host-dns`.
    None,
    /// The agent is the only server in /etc/resolv.conf, for `--edit-resolv-conf`.
    Container(Takeover),
    Host,
}

pub struct HostDns {
    resolver: Resolver,
    setup: Setup,
    listeners: Listeners,
    resolved: Resolved,
    registration: Registration,
    interception: Interception,
}

impl HostDns {
    pub fn start(link: &TunInterface, config: &Config, resolver: Resolver) -> anyhow::Result<Self> {
        let setup = match config.host_dns {
            HostDnsMode::SoleServer => {
                Setup::Container(Takeover::prepare().context("cannot write /etc/resolv.conf for --edit-resolv-conf")?)
            }
            HostDnsMode::Untouched => Setup::None,
            HostDnsMode::Register => Setup::Host,
        };
        resolver.zone().sole_server_for = config.is_sole_dns_server().then(|| config.network.clone());
        Ok(Self {
            listeners: Listeners::start(config, &resolver)?,
            resolved: Resolved::new(link.clone()),
            registration: Registration::new(&config.network),
            interception: Interception::default(),
            resolver,
            setup,
        })
    }

    pub fn until_due(&self, usual: Duration) -> Duration {
        if self.registration.is_waiting { usual / 4 } else { usual }
    }

    /// Brings the listeners and the host's DNS settings up to date. Returns `None` while it is too early to report
    /// success or failure.
    pub async fn reconcile(&mut self, kernel: &Mutex<Kernel>, has_kernel_changed: bool) -> anyhow::Result<Option<()>> {
        let attached = kernel.lock().await.device.attached.clone();
        self.listeners.follow(&attached, &self.resolver).await?;
        if has_kernel_changed {
            self.resolver.set_agents(self.listeners.own_address(), interfaces::dns_addresses());
        }
        kernel.lock().await.redirect(&self.redirects())?;
        let domain = self.resolver.zone().domain.clone();
        let Some(server) = self.listeners.server().filter(|_| !domain.is_empty()) else { return Ok(None) };
        let summary = match &self.setup {
            Setup::None => format!("to resolve *.{domain}, have your resolver forward that domain to {server}"),
            Setup::Container(file) => {
                anyhow::ensure!(server.port() == 53, "/etc/resolv.conf takes only port 53: grant NET_BIND_SERVICE");
                file.point_at(server.ip()).context("cannot write /etc/resolv.conf")?;
                format!("this host now resolves *.{domain} through {server}")
            }
            Setup::Host => match self.point_host(server, kernel).await? {
                Some(DnsMethod::Resolved) => format!("systemd-resolved now resolves *.{domain} through {server}"),
                Some(DnsMethod::Other(how)) => format!("this host now resolves *.{domain}: {how}"),
                None => return Ok(None),
            },
        };
        if self.resolver.zone().host_dns.replace(summary.clone()).as_ref() != Some(&summary) {
            tracing::info!("{summary}");
        }
        Ok(Some(()))
    }

    pub async fn remove(&mut self, kernel: &mut Kernel) {
        if matches!(std::mem::replace(&mut self.setup, Setup::None), Setup::Host) {
            self.registration.withdraw().await;
        }
        // The listeners stop first. A flow stays redirected while its client keeps sending, and is deleted only once
        // its listener is gone.
        self.listeners.stop().await;
        self.interception.follow(&[], false, &self.resolver).await.ok();
        kernel.redirect(&Redirects::default()).ok();
    }

    fn redirects(&self) -> Redirects {
        Redirects {
            servers: self.listeners.redirected(),
            for_domains: self.listeners.for_domains(),
            intercepted: self.interception.redirects(),
        }
    }

    /// Points the host's resolver at us, and returns how. Returns `None` while a change of /etc/resolv.conf is pending.
    async fn point_host(&mut self, server: SocketAddr, kernel: &Mutex<Kernel>) -> anyhow::Result<Option<DnsMethod>> {
        let host_search = resolver::search_domains();
        let (settings, has_exit) = {
            let mut zone = self.resolver.zone();
            zone.host_search.clone_from(&host_search);
            (
                Settings { server, search: zone.search.clone(), routed: zone.routing_domains(&host_search) },
                zone.routes.has_exit(),
            )
        };
        let routed = settings.routed.clone();
        let is_resolved = self.resolved.ensure(settings).await && resolver::asks_resolved();
        self.resolver.zone().resolved_domains = if is_resolved { routed } else { Vec::new() };
        let listed = resolver::nameservers();
        let is_by_hand = listed.iter().any(|listed| self.resolver.listens_at(listed));
        let mut others: Vec<_> =
            listed.iter().copied().filter(|it| *it != STUB && !self.resolver.listens_at(it)).collect();
        let has_no_server = others.is_empty() && !is_by_hand;
        // With an exit node, its redirect already catches every query that would leave the host.
        others.retain(|other| !is_resolved && (!has_exit || other.ip().is_loopback()));
        if !has_no_server {
            let is_first = listed.first().is_some_and(|first| self.resolver.listens_at(first));
            self.intercept(&others, is_first, kernel).await?;
        }
        if is_resolved || is_by_hand {
            self.registration.withdraw().await;
            return Ok(Some(if is_resolved {
                DnsMethod::Resolved
            } else {
                DnsMethod::Other(format!("/etc/resolv.conf lists {server}"))
            }));
        }
        let left_alone = self.registration.ensure(&listed, &self.resolver).await;
        if has_no_server {
            // With no server listed, the C library asks 127.0.0.1.
            let default = left_alone.as_ref().map(|_| SocketAddr::from(([127, 0, 0, 1], 53)));
            self.intercept(default.as_slice(), false, kernel).await?;
        }
        let how = match left_alone {
            Some(why) => format!(
                "/etc/resolv.conf is left alone, because {why}, and the queries for its servers are intercepted"
            ),
            None => format!("/etc/resolv.conf lists {}{}", STUB.ip(), self.registration.through()),
        };
        Ok((!self.registration.is_waiting).then_some(DnsMethod::Other(how)))
    }

    async fn intercept(
        &mut self,
        servers: &[SocketAddr],
        takes_all: bool,
        kernel: &Mutex<Kernel>,
    ) -> anyhow::Result<()> {
        let listening = self.interception.follow(servers, takes_all, &self.resolver).await;
        kernel.lock().await.redirect(&self.redirects()).and(listening)
    }
}

enum DnsMethod {
    Resolved,
    Other(String),
}
