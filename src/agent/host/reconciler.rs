//! The task that maintains the host's settings, and repairs them when other programs change them.
//!
//! It has three loops, so that a program that hangs, such as `resolvectl` or `iptables`, blocks no other repair.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use futures::future::OptionFuture;
use ipnet::IpNet;
use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until},
};
use vpc_platform::linux::{network::topology::Monitor, tun::TunInterface};
use vpc_service_proxy::Locality;

use super::{
    device::{Assignment, Outcome},
    dns::HostDns,
    faults::{self, Faults},
    firewall::Firewall,
    kernel::Kernel,
};
use crate::domains::DomainRouter;
use crate::{Config, dns::Resolver};

/// The reconciler polls at this interval for changes that the kernel does not announce: nftables, sysctls and
/// /etc/resolv.conf.
const CHECK_INTERVAL: Duration = Duration::from_millis(400);

pub type AttachRequest = (Assignment, oneshot::Sender<anyhow::Result<Outcome>>);

/// The channels to the control loop. The routes and the DNS settings themselves are in the resolver's zone.
pub struct DesiredState {
    pub attach_requests: mpsc::Receiver<AttachRequest>,
    pub routes: watch::Receiver<u64>,
    /// The last value of `routes` that has been acted on.
    pub applied: watch::Sender<u64>,
    pub dns: watch::Receiver<()>,
}

/// A handle to the reconciler. Outside its task, it is used only at startup and shutdown.
#[derive(Clone)]
pub struct Reconciler(Arc<Parts>);

struct Parts {
    kernel: Mutex<Kernel>,
    /// A node has none, since it only forwards.
    dns: Option<Mutex<HostDns>>,
    firewall: Mutex<Firewall>,
    resolver: Resolver,
    faults: Faults,
}

impl Reconciler {
    /// Sets up the host. It also returns a watch of the ranges that the host reaches without a gateway.
    pub async fn start(
        link: TunInterface,
        config: &Config,
        node: Option<watch::Receiver<Locality>>,
        resolver: Resolver,
        faults: Faults,
    ) -> anyhow::Result<(Self, watch::Receiver<Vec<IpNet>>)> {
        let dns =
            node.is_none().then(|| HostDns::start(&link, config, resolver.clone()).map(Mutex::new)).transpose()?;
        let firewall = Mutex::new(Firewall::new(&link.name, config));
        let kernel = Kernel::start(link, config, node, resolver.clone()).await?;
        let on_link = kernel.on_link.subscribe();
        Ok((Self(Arc::new(Parts { kernel: Mutex::new(kernel), dns, firewall, resolver, faults })), on_link))
    }

    pub fn run(self, desired: DesiredState) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
        let DesiredState { attach_requests, routes, applied, dns } = desired;
        let monitor = Monitor::open().context("cannot watch the host's routes")?;
        Ok(async move {
            let (announce, kernel_changes) = watch::channel(());
            let Err(error) = tokio::select! {
                ended = self.0.keep_kernel(monitor, attach_requests, routes, applied, announce) => ended,
                ended = self.0.keep_dns(dns, kernel_changes) => ended,
                ended = self.0.keep_firewall() => ended,
            };
            Err(error)
        })
    }

    /// Undoes the host's settings, and must be called after the task has ended. Unless `is_final`, the network's
    /// destinations stay blocked for the next agent.
    pub async fn remove(&self, is_final: bool) -> anyhow::Result<()> {
        let mut kernel = self.0.kernel.lock().await;
        if let Some(dns) = &self.0.dns {
            dns.lock().await.remove(&mut kernel).await;
        }
        self.0.firewall.lock().await.remove().await;
        if is_final { kernel.remove().await } else { Ok(()) }
    }
}

impl Parts {
    async fn keep_kernel(
        &self,
        monitor: Monitor,
        mut attach_requests: mpsc::Receiver<AttachRequest>,
        mut routes: watch::Receiver<u64>,
        applied: watch::Sender<u64>,
        announce: watch::Sender<()>,
    ) -> anyhow::Result<Infallible> {
        let (mut has_failed, names) = (false, self.resolver.zone().domain_router.clone());
        loop {
            let has_changed = tokio::select! {
                Some((assignment, asker)) = attach_requests.recv() => {
                    asker.send(self.kernel.lock().await.attach(&assignment).await).ok();
                    true
                }
                Ok(()) = routes.changed() => true,
                Some(()) = OptionFuture::from(names.as_deref().map(DomainRouter::until_changed)) => false,
                has_changed = monitor.changed_within(CHECK_INTERVAL) => has_changed,
            };
            let kernel = &mut *self.kernel.lock().await;
            let wanted = *routes.borrow_and_update();
            if has_changed || has_failed || wanted != *applied.borrow() || !kernel.is_current() {
                let outcome = kernel.reconcile().await;
                has_failed = outcome.is_err();
                self.faults.report(faults::KERNEL, &outcome);
            }
            kernel.delete_stale_flows();
            applied.send_if_modified(|count| std::mem::replace(count, wanted) != wanted);
            announce.send_if_modified(|()| has_changed);
            self.faults.report(faults::SERVICES, &self.resolver.rules_problem().map_or(Ok(()), |it| Err(anyhow!(it))));
        }
    }

    async fn keep_dns(
        &self,
        mut wanted: watch::Receiver<()>,
        mut kernel_changes: watch::Receiver<()>,
    ) -> anyhow::Result<Infallible> {
        let Some(dns) = &self.dns else { return std::future::pending().await };
        let (dns, mut has_kernel_changed) = (&mut *dns.lock().await, true);
        loop {
            if let Some(outcome) = dns.reconcile(&self.kernel, has_kernel_changed).await.transpose() {
                self.faults.report(faults::DNS, &outcome);
            }
            has_kernel_changed = tokio::select! {
                Ok(()) = wanted.changed() => true,
                Ok(()) = kernel_changes.changed() => true,
                () = sleep(dns.until_due(CHECK_INTERVAL)) => false,
            };
        }
    }

    async fn keep_firewall(&self) -> anyhow::Result<Infallible> {
        let firewall = &mut *self.firewall.lock().await;
        loop {
            let next = Instant::now() + CHECK_INTERVAL;
            self.faults.report(faults::FIREWALL, &firewall.reconcile().await);
            if firewall.is_idle() {
                return std::future::pending().await;
            }
            sleep_until(next).await;
        }
    }
}
