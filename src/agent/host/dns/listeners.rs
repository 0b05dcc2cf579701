//! Runs the DNS listeners on the network's DNS addresses, or on `--dns-addr`.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
};

use anyhow::Context;
use vpc_command_line::flags::ListenAddr;

use crate::{
    Config,
    dns::{AGENTS_PORT, Audience, Resolver, server::Server},
    host::{Attachment, presence::Presence},
};

pub struct Listeners {
    addresses: Vec<IpAddr>,
    given: Option<ListenAddr>,
    server: Option<Server>,
    /// The listener for queries that nftables redirects: the host's if it uses an exit node, or the clients' if it is
    /// one.
    redirected: Option<Server>,
    for_domains: Option<Server>,
    /// The listener for the other agents on this host.
    for_agents: Option<Server>,
    presence: Presence,
}

impl Listeners {
    /// Serves `--dns-addr` at once, before the join, since programs may still be querying it after a crash of the
    /// agent.
    pub fn start(config: &Config, resolver: &Resolver) -> anyhow::Result<Self> {
        // An address that the host lacks is bound later, since the network may be about to assign it.
        let is_absent =
            |address: &ListenAddr| address.udp().is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable);
        let early = config.dns_addr.filter(|address| !is_absent(address));
        Ok(Self {
            addresses: Vec::new(),
            given: config.dns_addr,
            server: early.map(|address| Server::start_at(address, resolver)).transpose()?,
            redirected: None,
            for_domains: None,
            for_agents: None,
            presence: Presence::new(&config.network, resolver.clone()),
        })
    }

    pub async fn follow(&mut self, attached: &[Attachment], resolver: &Resolver) -> anyhow::Result<()> {
        let addresses: Vec<IpAddr> = attached.iter().filter_map(|attachment| attachment.dns).collect();
        if addresses == self.addresses {
            return Ok(());
        }
        let on_port = |port, audience| {
            let sockets: Vec<_> = addresses.iter().map(|address| ListenAddr::At((*address, port).into())).collect();
            Server::start(&sockets, audience, resolver)
        };
        let given = self.server.take_if(|_| self.given.is_some());
        self.stop().await;
        self.server = Some(match (given, self.given) {
            (Some(server), _) => server,
            (None, Some(address)) => Server::start_at(address, resolver)?,
            (None, None) => on_port(53, Audience::Host).or_else(|error| {
                tracing::warn!("cannot serve DNS on port 53 ({error}), so another is used: grant NET_BIND_SERVICE, or pass --dns-addr");
                on_port(0, Audience::Host).context("cannot serve DNS; pass --dns-addr")
            })?,
        });
        let options = resolver.zone().routes.options.clone();
        let audience = options.is_exit_node().then_some(Audience::ExitClients);
        let audience = audience.or(options.exit_node.map(|_| Audience::Redirected));
        self.redirected = audience.map(|audience| on_port(0, audience)).transpose().context("cannot serve DNS")?;
        let for_domains = (!options.domains.is_empty()).then(|| on_port(0, Audience::DomainClients(None)));
        self.for_domains = for_domains.transpose().context("cannot serve DNS")?;
        // Without NET_BIND_SERVICE this fails, and other networks' agents cannot resolve this network's names.
        self.for_agents = on_port(AGENTS_PORT, Audience::Agents).ok();
        self.presence.listen(addresses.clone()).await;
        self.addresses = addresses;
        Ok(())
    }

    pub async fn stop(&mut self) {
        for server in [&mut self.server, &mut self.redirected, &mut self.for_domains, &mut self.for_agents]
            .into_iter()
            .filter_map(Option::take)
        {
            server.stop().await;
        }
    }

    pub fn server(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(Server::address)
    }

    pub fn redirected(&self) -> Vec<SocketAddr> {
        self.redirected.iter().flat_map(|server| server.addresses.clone()).collect()
    }

    pub fn for_domains(&self) -> Vec<SocketAddr> {
        self.for_domains.iter().flat_map(|server| server.addresses.clone()).collect()
    }

    /// Returns the DNS address by which the other agents know this one.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.addresses.first().copied()
    }
}
