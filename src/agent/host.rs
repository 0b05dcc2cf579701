//! Configures the host in TUN mode. The control loop only states what it wants, and one reconciler task maintains that.

mod cleanup;
mod device;
mod dns;
mod faults;
mod filter;
mod firewall;
mod kernel;
mod node_device;
mod overlap;
mod pods;
mod presence;
mod reconciler;
mod stale_flows;
mod table;
mod tun_mode;

use std::net::IpAddr;

use anyhow::Context;
use ipnet::IpNet;
use tokio::sync::{mpsc, oneshot, watch};
use vpc_platform::linux::{sockets, tun::TunInterface};
use vpc_runtime::{admin::Readiness, tasks::Tasks};
use vpc_service_proxy::Locality;
use vpc_types::address::{Index, Ranges};

pub use self::{
    cleanup::{clean_up, unblock_ranges},
    node_device::remove_node_devices,
    reconciler::Reconciler,
    tun_mode::TunMode,
};
use self::{
    device::{Assignment, Attachment},
    faults::Faults,
    reconciler::{AttachRequest, DesiredState},
};
use super::{Config, dns::Resolver, drain::CountUnfinished};

const NO_ROUTING: &str = "cannot set up routing: it takes NET_ADMIN, and a kernel with policy routing";
const NO_FILTER: &str =
    "cannot set up the packet filter: it takes NET_ADMIN, and nf_tables with its ct, fib, nat and reject modules";

/// The control loop's handle to the reconciler task.
pub struct Host {
    reconciler: Reconciler,
    /// The ranges that the host reaches without a gateway.
    on_link: watch::Receiver<Vec<IpNet>>,
    attach: mpsc::Sender<AttachRequest>,
    /// The member's address, once the device has it in every address family.
    complete: Option<(Ranges, Index)>,
    /// This and `routes_applied` count route changes. They are equal when the reconciler has caught up.
    routes_wanted: watch::Sender<u64>,
    routes_applied: watch::Receiver<u64>,
    dns_wanted: watch::Sender<()>,
    /// This is taken when the first DNS settings arrive. A node, which serves no DNS, has none.
    readiness: Option<Readiness>,
}

impl Host {
    async fn start(
        link: TunInterface,
        config: &Config,
        node: Option<watch::Receiver<Locality>>,
        resolver: Resolver,
        readiness: Readiness,
        tasks: &mut Tasks,
    ) -> anyhow::Result<Self> {
        let ((attach, attach_requests), (routes_wanted, routes)) = (mpsc::channel(1), watch::channel(0));
        let ((applied, routes_applied), (dns_wanted, dns)) = (watch::channel(0), watch::channel(()));
        let serves_dns = node.is_none();
        let (reconciler, on_link) =
            Reconciler::start(link, config, node, resolver, Faults::new(readiness.clone())).await?;
        tasks.spawn(
            "the host's settings",
            reconciler.clone().run(DesiredState { attach_requests, routes, applied, dns })?,
        );
        let readiness = serves_dns.then_some(readiness);
        Ok(Self { reconciler, on_link, attach, complete: None, routes_wanted, routes_applied, dns_wanted, readiness })
    }

    /// Gives the device the member's addresses. Returns a message if one of the network's ranges overlaps something on
    /// the host. It waits for the kernel only if something may change.
    pub async fn attach(&mut self, ranges: Ranges, index: Index, relays: &[IpAddr]) -> anyhow::Result<Option<String>> {
        if self.complete == Some((ranges, index)) {
            return Ok(None);
        }
        let (asker, answer) = oneshot::channel();
        self.attach.send((Assignment { ranges, index, relays: relays.to_vec() }, asker)).await.ok();
        let outcome = answer.await.context("the agent is shutting down")??;
        self.complete = outcome.shortfall.is_none().then_some((ranges, index));
        Ok(outcome.shortfall.filter(|_| outcome.overlaps))
    }

    pub fn reconciler(&self) -> Reconciler {
        self.reconciler.clone()
    }

    pub fn unfinished(&self) -> CountUnfinished {
        Box::new(sockets::unfinished_connections)
    }

    /// Tells the reconciler that the routes in the resolver's zone have changed.
    pub fn apply_routes(&self) {
        self.routes_wanted.send_modify(|count| *count += 1);
    }

    pub fn has_applied_routes(&self) -> bool {
        *self.routes_applied.borrow() == *self.routes_wanted.borrow()
    }

    /// Waits until the reconciler has applied a route change. It is cancel-safe.
    pub async fn routes_applied(&mut self) {
        if self.routes_applied.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Tells the reconciler that the DNS settings in the resolver's zone may have changed.
    pub fn apply_dns(&mut self) {
        self.readiness.take().inspect(|readiness| readiness.wait(faults::DNS, "starting"));
        self.dns_wanted.send_replace(());
    }
}
