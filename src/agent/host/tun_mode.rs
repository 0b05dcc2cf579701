//! Starts TUN mode: the device, the service proxy for virtual IPs, the host's settings and the packet threads.

use std::{io, time::Duration};

use vpc_platform::{
    linux::{
        inputs::LinuxInputs,
        tun::{ReadBuffer, Tun},
    },
    packets::{
        Class, ReadError,
        coalesce::WriteBatch,
        inputs::{Inputs, Ready},
        udp::ReceiveBatch,
    },
};
use vpc_protocol::datagram::MTU;
use vpc_runtime::{admin::Readiness, metrics::Metrics, tasks::Tasks};
use vpc_service_proxy::{Balancer, Family, Profile};

use super::{Host, node_device::node_device};
use crate::{
    Config, Purpose,
    dns::Resolver,
    packets::{self, Command, Device, Packets},
    underlay,
};

/// An open device that carries no packets yet.
pub struct TunMode {
    tun: Tun,
    threads: usize,
    /// This reports faults on the host that cannot be repaired.
    readiness: Readiness,
}

/// One thread's queues of the device, by `Class`.
struct Queues {
    tuns: [Tun; 2],
    buffer: ReadBuffer,
    inputs: Box<LinuxInputs>,
}

impl TunMode {
    pub fn open(
        network: &str,
        purpose: &Purpose,
        threads: usize,
        offload: bool,
        readiness: &Readiness,
    ) -> anyhow::Result<Self> {
        let name = matches!(purpose, Purpose::Node { .. }).then(|| node_device(network));
        Ok(Self { tun: Tun::open(name.as_deref(), MTU, offload)?, threads, readiness: readiness.clone() })
    }

    pub fn start_balancer(&self, metrics: &Metrics, tasks: &mut Tasks) -> anyhow::Result<Balancer> {
        let (table, families) = (self.tun.link.name.clone(), vec![Family::V4, Family::V6]);
        Balancer::start(&vpc_service_proxy::Config { table, families, profile: Profile::Member }, metrics, tasks)
    }

    pub async fn start(
        self,
        config: &Config,
        purpose: &Purpose,
        mut settings: packets::Settings,
        resolver: &Resolver,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> anyhow::Result<(Host, Packets)> {
        let Self { tun, threads, readiness } = self;
        let node = if let Purpose::Node { locality, .. } = purpose { Some(locality.clone()) } else { None };
        let host = Host::start(tun.link.clone(), config, node, resolver.clone(), readiness, tasks).await?;
        let mut on_link = host.on_link.clone();
        settings.local_policy.on_link = on_link.borrow_and_update().clone();
        settings.counters.tun_offload.set(tun.has_offload().into());
        let pair = |small: Tun| small.another_queue().map(|bulk| [small, bulk]);
        let mut queues = (1..threads).map(|_| pair(tun.another_queue()?)).collect::<Result<Vec<_>, _>>()?;
        queues.insert(0, pair(tun)?);
        let inputs = packets::open_port(underlay::mark_for(config), |socket| {
            LinuxInputs::group(socket, threads, config.udp_offload)
        })?;
        let devices =
            queues.into_iter().map(|tuns| move |inputs| Ok(Queues { tuns, buffer: ReadBuffer::default(), inputs }));
        let packets = packets::start(inputs.into_iter().zip(devices).collect(), settings, metrics, tasks)?;
        if config.routing.is_exit_node() {
            let commands = packets.commands.clone();
            tasks.spawn("the host's links", async move {
                loop {
                    on_link.changed().await?;
                    let ranges = on_link.borrow_and_update().clone();
                    commands.send(Command::OnLink(ranges)).await;
                }
            });
        }
        Ok((host, packets))
    }
}

impl Device for Queues {
    fn has_offload(&self) -> bool {
        self.tuns[0].has_offload()
    }

    fn wait(&mut self, includes_device: bool, limit: Duration) -> io::Result<Ready> {
        self.inputs.wait(includes_device.then_some(&self.tuns), limit)
    }

    fn small_flows(&mut self) -> io::Result<Ready> {
        self.inputs.small_flows(&self.tuns[Class::Small as usize])
    }

    fn receive_datagrams(&mut self, only_small: bool, batch: &mut ReceiveBatch) -> io::Result<()> {
        if only_small { self.inputs.receive_common(batch) } else { self.inputs.receive(batch) }
    }

    fn read(&mut self, class: Class, each: impl FnMut(&mut [u8])) -> Result<(), ReadError> {
        self.tuns[class as usize].read(&mut self.buffer, each)
    }

    fn write(&mut self, batch: &mut WriteBatch) -> usize {
        Tun::write(&self.tuns, batch)
    }
}
