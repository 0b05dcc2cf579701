//! Maps each change of a watched object to the VPCServices that must be reconciled.

use std::sync::Arc;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Resource, ResourceExt};
use vpc_api::{
    claim::{AddressClaim, SERVICE_HOLDER},
    network::VPCNetwork,
    service::VPCService,
    tunnel::Tunnel,
};
use vpc_k8s::{
    cache::Subscription,
    controller::{Queue, Reconciler},
    index::{Change, Key},
    objects::{Kind, Readable, Stored, key_of},
    slices,
};
use vpc_types::labels;

use super::ServiceReconciler;
use crate::{
    bridge::{self, Bridge},
    caches::hostname_key,
};

impl ServiceReconciler {
    pub(super) fn follow_members(self: &Arc<Self>, queue: &Queue<VPCService>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        let mut subscriptions = vec![
            self.map(&caches.services, queue, |this, change, queue| {
                queue.push(change.name());
                for service in change.sides().filter_map(Readable::readable) {
                    this.queue_by(hostname_key(service), queue);
                }
                if change.alters(|service| service.is_published().then(|| service.network().to_owned())) {
                    this.queue_by(Key::Publishing, queue);
                }
            }),
            self.map(&caches.networks, queue, |this, change, queue| {
                if change.adds_or_removes() || change.alters(VPCNetwork::ranges) {
                    this.queue_by(Key::Network(change.name().to_owned()), queue);
                    this.queue_by(Key::Publishing, queue);
                }
            }),
            self.map(&caches.tunnels, queue, Self::on_tunnel),
            self.map(&caches.claims, queue, |this, change, queue| {
                let Some(AddressClaim { spec, .. }) = change.old.as_ref().and_then(|old| old.readable()) else {
                    return;
                };
                if spec.holder.kind == SERVICE_HOLDER {
                    queue.push(&spec.holder.name);
                }
                if change.new.is_none() {
                    let networks = this.context.caches.networks.by(&Key::NetworkId(spec.network_id));
                    networks.iter().for_each(|network| this.queue_by(Key::AwaitsIpv4(network.name_any()), queue));
                }
            }),
            self.map(&caches.slices, queue, Self::queue_owners),
        ];
        subscriptions.extend(
            caches
                .cilium
                .as_ref()
                .map(|cilium| self.map(&cilium.0, queue, |this, _, queue| this.queue_by(Key::Publishing, queue))),
        );
        let (this, queue) = (self.clone(), queue.clone());
        subscriptions.extend(caches.pods.as_ref().map(|pods| {
            pods.subscribe(move |pod| {
                let tunnels = this.context.caches.tunnels.by(&Key::Pod(pod.to_owned()));
                tunnels.iter().for_each(|tunnel| this.queue_services_of(tunnel, &queue));
            })
        }));
        subscriptions
    }

    pub(super) fn follow_cluster(self: &Arc<Self>, bridge: &Bridge, queue: &Queue<VPCService>) -> Vec<Subscription> {
        let mut subscriptions = vec![
            self.map(&bridge.backends, queue, |this, change, queue| {
                this.queue_owners(change, queue);
                // A gateway's acknowledgement may have arrived before this change did.
                this.await_gateways.lock().iter().for_each(|service| queue.push(service));
            }),
            self.map(&bridge.services, queue, |this, change, queue| {
                this.queue_referrers(change, queue);
                change.sides().filter_map(bridge::publisher_of).for_each(|service| queue.push(&service));
            }),
            self.map(&bridge.slices, queue, |this, change, queue| {
                change
                    .sides()
                    .filter_map(bridge::kube_service_of)
                    .for_each(|key| this.queue_by(Key::KubeService(key), queue));
                if change.sides().any(bridge::is_published_slice) {
                    this.queue_owners(change, queue);
                }
            }),
            self.map(&bridge.namespaces, queue, |this, change, queue| {
                this.queue_by(Key::Namespace(change.name().to_owned()), queue)
            }),
            self.map(&bridge.pods, queue, |this, change, queue| {
                if change.alters(|pod| {
                    Some((pod.uid(), pod.addresses(), pod.containers_are_ready(), pod.waits_for_another_gate()))
                }) {
                    let namespaces = change.sides().take(1).filter_map(ResourceExt::namespace);
                    namespaces.for_each(|namespace| this.queue_by(Key::Namespace(namespace), queue));
                }
            }),
            self.map(&bridge.nodes, queue, |this, change, queue| {
                let sides: Vec<_> = change.sides().filter_map(Readable::readable).collect();
                if !matches!(sides[..], [old, new] if old.resembles(new)) {
                    let networks = this.context.caches.networks.all();
                    networks.iter().for_each(|network| this.queue_by(Key::Bridged(network.name_any()), queue));
                }
            }),
        ];
        subscriptions
            .extend(bridge.endpoints.as_ref().map(|endpoints| self.map(endpoints, queue, Self::queue_referrers)));
        subscriptions
    }

    fn on_tunnel(&self, change: &Change<Tunnel>, queue: &Queue<VPCService>) {
        change.sides().for_each(|tunnel| self.queue_services_of(tunnel, queue));
        for gateway in
            change.sides().filter(|tunnel| labels::is_gateway(tunnel.labels())).filter_map(Readable::readable)
        {
            // Gateways acknowledge every backend change, so a mere acknowledgement queues only the waiting services.
            let summary = |tunnel: &Tunnel| {
                tunnel
                    .status
                    .clone()
                    .map(|status| (status.addresses, status.ready, status.terminating, status.closed_ports))
            };
            if change.alters(summary) {
                self.queue_by(Key::Bridged(gateway.network().unwrap_or_default().to_owned()), queue);
            } else {
                self.await_gateways.lock().iter().for_each(|service| queue.push(service));
            }
        }
    }

    fn queue_services_of(&self, tunnel: &Stored<Tunnel>, queue: &Queue<VPCService>) {
        let Some(network) = tunnel.readable().and_then(Tunnel::network) else { return };
        let mut services = self.context.caches.services.by(&Key::Network(network.to_owned()));
        services.retain(|service| service.readable().is_some_and(|service| service.selects(tunnel.labels())));
        queue.push_all(services);
    }

    fn queue_owners(&self, change: &Change<EndpointSlice>, queue: &Queue<VPCService>) {
        change.sides().filter_map(slices::service_of).for_each(|service| queue.push(&service));
    }

    fn queue_referrers<K: Kind>(&self, change: &Change<K>, queue: &Queue<VPCService>) {
        change.sides().take(1).for_each(|object| self.queue_by(Key::KubeService(key_of(object.meta())), queue));
    }

    fn queue_by(&self, key: Key, queue: &Queue<VPCService>) {
        queue.push_all(self.context.caches.services.by(&key));
    }
}
