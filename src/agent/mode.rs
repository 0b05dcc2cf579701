//! The two ways in which programs reach the network: a TUN device, or a TCP/IP stack in this process.

use std::net::IpAddr;

use super::{
    Options,
    dns::Resolver,
    drain::Inbound,
    host,
    packets::{self, Counters, Packets, TunDevice},
    userspace::{self, Listeners},
};
use crate::{
    auth::proof::PrivateKey,
    balancer::{Balancer, Config, Family, Profile},
    io::{sockets, tun::Tun},
    overlay::address::{Index, Ranges},
    process::{metrics::Metrics, tasks::Tasks},
    wire::{control::Settings, datagram::MTU},
};

/// What a mode needs of the host. It is taken first, so that a lack shows before anything is written.
pub enum Mode {
    Tun(Tun),
    Userspace(Listeners),
}

/// The control side's end of a mode.
pub enum Host {
    Tun(host::Host),
    Userspace(userspace::Host),
}

impl Mode {
    pub fn open(options: &Options) -> anyhow::Result<Self> {
        if options.userspace.enabled {
            Listeners::bind(&options.userspace).map(Self::Userspace)
        } else {
            Tun::open(MTU, !options.no_tun_offload).map(Self::Tun)
        }
    }

    /// In userspace mode each connection is balanced as it is dialled.
    pub fn balancer(&self, metrics: &Metrics, tasks: &mut Tasks) -> anyhow::Result<Option<Balancer>> {
        let Self::Tun(tun) = self else { return Ok(None) };
        let config =
            Config { table: tun.link.name.clone(), families: vec![Family::V4, Family::V6], profile: Profile::Member };
        Balancer::start(&config, metrics, tasks).map(Some)
    }

    pub fn start(
        self,
        options: &Options,
        key: PrivateKey,
        resolver: &Resolver,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> anyhow::Result<(Host, Packets)> {
        let (counters, offload) = (Counters::new(metrics), !options.no_udp_offload);
        Ok(match self {
            Self::Tun(tun) => (
                Host::Tun(host::Host::new(tun.link.clone(), options, resolver.clone(), tasks)?),
                packets::start(|_| Ok(TunDevice::new(tun)), counters, key, offload, metrics, tasks)?,
            ),
            Self::Userspace(listeners) => {
                let (host, parts) = userspace::prepare(listeners, options, resolver, &counters.drops, metrics)?;
                let packets = packets::start(|others| parts.open(others), counters, key, offload, metrics, tasks)?;
                (Host::Userspace(host), packets)
            }
        })
    }
}

impl Host {
    /// Takes the member's addresses, and tells the resolver which families work.
    pub async fn attach(&mut self, ranges: Ranges, index: Index, relays: &[IpAddr]) -> anyhow::Result<()> {
        match self {
            Self::Tun(host) => host.attach(ranges, index, relays).await?,
            Self::Userspace(host) => host.attach(ranges, index),
        }
        Ok(())
    }

    pub fn inbound(&self) -> Inbound {
        match self {
            Self::Tun(_) => Box::new(sockets::inbound_connections),
            Self::Userspace(host) => host.inbound(),
        }
    }

    pub async fn apply_dns(&mut self, settings: &Settings) {
        match self {
            Self::Tun(host) => host.apply_dns(settings).await,
            Self::Userspace(host) => host.apply_dns(settings),
        }
    }
}
