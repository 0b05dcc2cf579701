//! Runs one round of reconciliation: it reads the objects, computes the addresses by the chosen mode, and writes any
//! difference.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Resource;
use prometheus::IntGauge;
use serde_json::json;
use vpc_api::lease::lease_name;
use vpc_k8s::{
    Cluster,
    objects::{ApiError, Readable, Result},
};
use vpc_runtime::logging::LogOnce;

use super::{
    adapter::{Adapter, Found},
    leases::{ANNOTATION, Ages, Entry, LiveRelays},
    master_count,
    options::Mode,
};
use crate::Shared;

/// Whether this relay wants to be listed in the Service.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    In,
    Out,
}

pub struct Reconciler {
    shared: Arc<Shared>,
    adapter: Adapter,
    ages: Ages,
    skipped: IntGauge,
    log_once: LogOnce,
}

impl Reconciler {
    pub fn new(shared: &Arc<Shared>, cluster: &Cluster, interval: Duration, skipped: IntGauge) -> Self {
        let adapter = Adapter::new(cluster, &shared.options.namespace, &shared.options.endpoints.service);
        Self { shared: shared.clone(), adapter, ages: Ages::new(interval), skipped, log_once: LogOnce::default() }
    }

    pub async fn round(&mut self, presence: Presence) -> Result<()> {
        // A newer process with our name may have our address too, so we must not remove it.
        if !self.shared.registration.owns_name() {
            return Ok(());
        }
        let result = self.reconcile(presence).await;
        if matches!(result, Err(ApiError::Unreachable(_))) {
            self.ages.interrupt();
        }
        result
    }

    async fn reconcile(&mut self, presence: Presence) -> Result<()> {
        // A missing object is not an error when leaving, because there is then nothing to be listed in.
        let lacking = |problem| if presence == Presence::In { Err(ApiError::Refused(problem)) } else { Ok(()) };
        let is_by_lease = self.shared.options.endpoints.mode == Mode::Lease;
        if is_by_lease {
            self.annotate(presence).await?;
        }
        let found = match self.adapter.read().await? {
            Ok(found) => found,
            Err(problem) => return lacking(problem),
        };
        let live_relays =
            if is_by_lease { self.by_lease(&found, presence).await? } else { self.by_count(&found, presence) };
        self.skipped.set(live_relays.skipped.len() as i64);
        for (relay, port) in &live_relays.skipped {
            let (service, wanted) = (&self.shared.options.endpoints.service, found.port);
            self.log_once.raise(&format!(
                "relay {relay} is left out of Service {service}, as it listens on port {port}: make that {wanted}"
            ));
        }
        let is_whole = self.adapter.write(found, &live_relays.addresses).await?;
        if is_whole { Ok(()) } else { lacking(self.adapter.missing("EndpointSlices")) }
    }

    /// Updates this relay's entry on its Lease. This happens before the Endpoints are written, so a relay that finds
    /// our address gone from them also finds the entry gone.
    async fn annotate(&self, presence: Presence) -> Result<()> {
        let (options, registration) = (&self.shared.options, &self.shared.registration);
        let stored = registration.leases.api.get(&lease_name(&options.name)).await?;
        let Some(lease) = stored.as_ref().and_then(Readable::readable).filter(|lease| registration.is_ours(lease))
        else {
            // The registration task is about to write the Lease.
            return if presence == Presence::In { Err(ApiError::Stale) } else { Ok(()) };
        };
        let entry = (presence == Presence::In).then(|| Entry {
            service: options.endpoints.service.clone(),
            ips: options.endpoints.ips.clone(),
            port: options.listen.port(),
            holder: lease.spec.holder_identity.clone().unwrap_or_default(),
        });
        if Entry::of(lease) != entry {
            let text = entry.map(|entry| json!(entry).to_string());
            registration
                .leases
                .api
                .patch(lease.meta(), json!({"metadata": {"annotations": {ANNOTATION: text}}}))
                .await?;
        }
        Ok(())
    }

    /// Lists the Leases from the API server, because the cache may still show the entry of a relay that has just left.
    async fn by_lease(&mut self, found: &Found, presence: Presence) -> Result<LiveRelays> {
        let leases = self.shared.registration.leases.api.list().await?;
        let leases: Vec<_> = leases.into_iter().filter_map(|lease| lease.0.ok()).collect();
        self.ages.observe(&leases, Instant::now());
        let service = &self.shared.options.endpoints.service;
        let mut live_relays = self.ages.live_relays(&leases, service, found.port, &found.addresses());
        live_relays.addresses.extend(self.own_addresses(found, presence));
        Ok(live_relays)
    }

    fn by_count(&self, found: &Found, presence: Presence) -> LiveRelays {
        let options = &self.shared.options;
        let count = options.endpoints.count.map_or(1, |count| count.get().into());
        let others = found.addresses().into_iter().filter(|ip| !options.endpoints.ips.contains(ip)).collect();
        let own = self.own_addresses(found, presence).iter();
        let port = Some(options.listen.port()).filter(|port| *port != found.port);
        LiveRelays {
            addresses: own.fold(others, |listed, own| master_count::with(listed, *own, count)),
            skipped: port.map(|port| (options.name.clone(), port)).into_iter().collect(),
        }
    }

    fn own_addresses(&self, found: &Found, presence: Presence) -> &[IpAddr] {
        let options = &self.shared.options;
        if presence == Presence::In && options.listen.port() == found.port { &options.endpoints.ips } else { &[] }
    }
}
