//! Userspace mode: a TCP/IP stack in this process, which programs reach through a proxy and through forwarded ports.
//!
//! Each packet thread has a stack, and runs its connections' tasks between the iterations of its loop.

mod clients;
mod connector;
mod datagrams;
mod destination;
mod device;
mod dialer;
mod envoy;
mod flags;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod http;
mod in_transit;
mod inbound;
pub mod inbound_ports;
mod listeners;
pub mod local_server;
pub mod metrics;
mod names;
pub mod own_addresses;
mod socks;
pub mod stack;
mod stacks;
pub mod stream;

use std::sync::Arc;

use vpc_platform::{
    packets::inputs::{self, Inputs},
    ports::Unfinished,
    routes,
};
use vpc_protocol::control::Families;
use vpc_runtime::{metrics::Metrics, tasks::Tasks};
use vpc_types::address::{Index, Ranges};

pub use self::{
    connector::Connector,
    flags::{Config, Flags},
    inbound_ports::Pools,
};
use self::{
    device::StackDevice, dialer::Dialer, in_transit::InTransit, inbound_ports::InboundPorts, listeners::Listeners,
    metrics::ConnectionMetrics, own_addresses::OwnAddresses, stack::Arrivals, stacks::Stacks,
};
use super::{
    Purpose,
    dns::{Resolver, server::Server},
    drain::CountUnfinished,
    packets::{self, Packets},
};

/// Bound listeners that serve nobody yet.
pub struct UserspaceMode {
    listeners: Listeners,
    config: Config,
}

/// The control loop's handle to userspace mode. It changes nothing on the host.
pub struct Host {
    stacks: Stacks,
    resolver: Resolver,
    pub connector: Connector,
    _dns: Option<Server>,
    in_transit: InTransit,
}

impl UserspaceMode {
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        Ok(Self { listeners: Listeners::bind(config)?, config: config.clone() })
    }

    pub async fn start(
        self,
        member: &super::Config,
        purpose: &Purpose,
        settings: packets::Settings,
        resolver: &Resolver,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> anyhow::Result<(Host, Packets)> {
        let Self { listeners, config } = self;
        if member.routing.uses_routers() {
            let resolver = resolver.clone();
            let task = routes::follow(move |routes| resolver.zone().routes.set_host_routes(routes)).await?;
            tasks.spawn("the host's routes", task);
        }
        let dns = member.dns_addr.map(|address| Server::start_at(address, resolver)).transpose()?;
        let connection_metrics = ConnectionMetrics::new(metrics, settings.counters.drops.clone());
        let inbound_ports = match (purpose, config.envoy_identity_key) {
            (Purpose::Gateway(pools), _) => InboundPorts::Gateway(pools.clone()),
            (_, Some(key_file)) => InboundPorts::Envoy(envoy::Callers::new(key_file)),
            _ => InboundPorts::Exposed(config.exposed),
        };
        let inputs = packets::open_port(None, |socket| match config.has_portable_io {
            true => inputs::portable(socket).map(|only| vec![only]),
            false => inputs::fastest(socket, member.threads(), member.udp_offload),
        })?;
        let ((stacks, arrivals), in_transit) =
            (Stacks::new(inputs.len(), &inbound_ports, &connection_metrics), InTransit::default());
        let dialer = Arc::new(Dialer {
            stacks: stacks.clone(),
            resolver: resolver.clone(),
            connection_metrics,
            inbound_ports,
            in_transit: in_transit.clone(),
            suspects: Default::default(),
            flow_reports: settings.local_policy.flow_reports.clone(),
        });
        resolver.send_through_stack(names::exchange_through(Arc::downgrade(&dialer)));
        listeners.announce();
        let connector = Connector(dialer.clone());
        let mut listeners = Some(listeners);
        let devices = arrivals.into_iter().enumerate().map(|(thread, arrivals)| {
            let (listeners, dialer) = (listeners.take(), dialer.clone());
            move |inputs| start_runtime(thread, listeners, arrivals, &dialer, inputs)
        });
        let threads = inputs.into_iter().zip(devices).collect();
        let packets = packets::start(threads, settings, metrics, tasks)?;
        Ok((Host { stacks, resolver: resolver.clone(), connector, _dns: dns, in_transit }, packets))
    }
}

/// Creates the runtime of a packet thread, and starts the tasks that accept connections in it.
fn start_runtime(
    thread: usize,
    listeners: Option<Listeners>,
    arrivals: Arrivals,
    dialer: &Arc<Dialer>,
    inputs: Box<dyn Inputs>,
) -> anyhow::Result<StackDevice> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _inside = runtime.enter();
    listeners.map(|listeners| listeners.serve(dialer)).transpose()?;
    tokio::spawn(inbound::serve(arrivals, dialer.clone()));
    Ok(StackDevice::new(runtime, dialer.stacks.clone(), thread, inputs))
}

impl Host {
    /// Gives the stack the member's addresses. Connections survive if the addresses are the same as before.
    pub fn attach(&self, ranges: Ranges, index: Index) {
        let own_addresses = OwnAddresses { ranges, index };
        self.stacks.set_addresses(own_addresses);
        self.resolver.zone().families = Families { ipv4: ranges.ipv4_of(index).is_some(), ipv6: true };
    }

    pub fn unfinished(&self) -> CountUnfinished {
        let (stacks, in_transit) = (self.stacks.clone(), self.in_transit.clone());
        Box::new(move |_| {
            let (waiting, Unfinished { open, closing }) = (in_transit.count(), stacks.unfinished());
            // The counts are not added, since a connection with bytes in the kernel usually has some in the stack too.
            Unfinished { open: open.max(waiting), closing }
        })
    }
}
