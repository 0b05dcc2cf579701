//! The manager's watch caches and their indexes.

use std::sync::Arc;

use futures::future::OptionFuture;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    coordination::v1::Lease,
    core::v1::{LimitRange, Secret, ServiceAccount},
    discovery::v1::EndpointSlice,
    policy::v1::PodDisruptionBudget,
};
use kube::ResourceExt;
use vpc_api::{
    claim::Holder, device::VPCDevice, lease::RelayLease, network::VPCNetwork, policy::VPCPolicy, proxy::Proxy,
    relay::Relay, selector::Selector, service::VPCService, session::VPCSession, tunnel::Tunnel,
    tunnel_node::TunnelNode, user::VPCUser,
};
use vpc_k8s::{
    Cluster,
    cache::Cache,
    claims::{self, Claims},
    index::Key,
    objects::{Readable, Stored},
    secrets, sessions, slices,
};
use vpc_runtime::tasks::Tasks;
use vpc_types::{credential::TUNNEL_NODE, labels, names::is_dns_name};

use super::{Options, bridge::Bridge, cilium::Cilium, pods::Pods};

/// The index key for a Tunnel that names no relay. No Relay can have this name.
const NO_RELAY: &str = "none.invalid";

#[derive(Clone)]
pub struct Caches {
    pub networks: Arc<Cache<VPCNetwork>>,
    pub services: Arc<Cache<VPCService>>,
    pub policies: Arc<Cache<VPCPolicy>>,
    pub relays: Arc<Cache<Relay>>,
    pub tunnels: Arc<Cache<Tunnel>>,
    pub tunnel_nodes: Arc<Cache<TunnelNode>>,
    pub devices: Arc<Cache<VPCDevice>>,
    pub proxies: Arc<Cache<Proxy>>,
    pub users: Arc<Cache<VPCUser>>,
    pub sessions: Arc<Cache<VPCSession>>,
    /// The Leases in the manager's namespace, including those of the managers that have Envoys connected.
    pub managers: Arc<Cache<Lease>>,
    /// The relays' heartbeats.
    pub leases: Arc<Cache<RelayLease>>,
    /// The reservations of network IDs and addresses.
    pub claims: Arc<Claims>,
    pub slices: Arc<Cache<EndpointSlice>>,
    pub secrets: Arc<Cache<Secret>>,
    /// The pods with a sidecar. Only a manager that injects sidecars has the right to watch them.
    pub pods: Option<Arc<Pods>>,
    /// LimitRanges are also watched only if sidecar injection is on.
    pub limit_ranges: Option<Arc<Cache<LimitRange>>>,
    /// The cluster's Services, pods and nodes, which are watched only if VPCServices may refer to them.
    pub bridge: Option<Arc<Bridge>>,
    /// The DaemonSet that `--node-daemon-set` names.
    pub daemon_set: Option<Arc<Cache<DaemonSet>>>,
    /// What runs the managed Proxies, which is watched only with `--proxy-template`.
    pub workloads: Option<Workloads>,
    /// Cilium's configuration, which is watched only if `bridge` or `daemon_set` is set.
    pub cilium: Option<Cilium>,
}

#[derive(Clone)]
pub struct Workloads {
    pub deployments: Arc<Cache<Deployment>>,
    pub accounts: Arc<Cache<ServiceAccount>>,
    pub budgets: Arc<Cache<PodDisruptionBudget>>,
}

impl Workloads {
    async fn start(cluster: &Cluster, namespace: &str, tasks: &mut Tasks) -> Self {
        Self {
            deployments: cluster.within(namespace).watch().start(cluster, tasks).await,
            accounts: cluster.within(namespace).watch().start(cluster, tasks).await,
            budgets: cluster.within(namespace).watch().start(cluster, tasks).await,
        }
    }
}

impl Caches {
    pub async fn start(cluster: &Cluster, options: &Options, tasks: &mut Tasks) -> Self {
        let namespace = &options.namespace;
        // This watch starts alone, so that a cluster without the CRDs causes one error and not one for each kind.
        let networks = cluster.all().watch().indexed(network_keys).start(cluster, tasks).await;
        // Tunnels are the longest list, so they load while the other kinds do: `start` spawns the watch at once.
        // Their keys are dropped to save memory.
        let tunnels = cluster
            .all()
            .watch()
            .indexed(tunnel_keys)
            .trimmed(|tunnel| tunnel.spec.public_key = None)
            .packed()
            .start(cluster, tasks);
        let bridge = Bridge::start(cluster, options, tasks).await;
        let mut caches = Self {
            networks,
            services: cluster.all().watch().indexed(service_keys).start(cluster, tasks).await,
            policies: cluster.all().watch().indexed(policy_keys).start(cluster, tasks).await,
            relays: cluster.all().watch().start(cluster, tasks).await,
            tunnel_nodes: cluster.all().watch().indexed(tunnel_node_keys).start(cluster, tasks).await,
            devices: cluster.all().watch().indexed(device_keys).packed().start(cluster, tasks).await,
            proxies: cluster.all().watch().indexed(proxy_keys).start(cluster, tasks).await,
            users: cluster.all().watch().packed().start(cluster, tasks).await,
            sessions: sessions::watch(cluster).start(cluster, tasks).await,
            managers: cluster.within(namespace).watch().start(cluster, tasks).await,
            leases: cluster.within(options.lease_namespace()).watch().start(cluster, tasks).await,
            claims: claims::watch(cluster).packed().start(cluster, tasks).await,
            // Some watch must see a slice that has lost its labels. With bridging on, the bridge's watch does.
            slices: match bridge {
                Some(_) => slices::watch(cluster, namespace),
                None => slices::watch_namespace(cluster, namespace),
            }
            .packed()
            .start(cluster, tasks)
            .await,
            secrets: cluster
                .within(namespace)
                .watch()
                .trimmed(drop_foreign_data)
                .indexed(secret_keys)
                .start(cluster, tasks)
                .await,
            tunnels: tunnels.await,
            pods: OptionFuture::from(options.sidecar().map(|_| Pods::start(cluster, tasks))).await,
            limit_ranges: OptionFuture::from(
                options.sidecar().map(|_| cluster.across().watch().indexed(limit_range_keys).start(cluster, tasks)),
            )
            .await,
            bridge,
            daemon_set: OptionFuture::from(
                options
                    .node_daemon_set
                    .as_ref()
                    .map(|name| cluster.within(namespace).watch().named(name).start(cluster, tasks)),
            )
            .await,
            workloads: OptionFuture::from(
                options.proxy_template.as_ref().map(|_| Workloads::start(cluster, namespace, tasks)),
            )
            .await,
            cilium: None,
        };
        if caches.bridge.is_some() || caches.daemon_set.is_some() {
            caches.cilium = Some(Cilium::start(cluster, tasks).await);
        }
        caches
    }

    /// Returns a key that finds all of the network's Tunnels that the selector matches, and as few others as possible.
    pub fn key_for(&self, network: &str, selector: &Selector) -> Key {
        let single = selector.match_expressions.iter().filter(|term| term.operator == "In" && term.values.len() == 1);
        let required = selector.match_labels.iter().chain(single.map(|term| (&term.key, &term.values[0])));
        let keys = required.filter_map(|(key, value)| match key.as_str() {
            labels::AGENT_INSTANCE => Some(Key::Holder(Holder::member(network, value))),
            key => label_key(network, key, value),
        });
        keys.min_by_key(|key| self.tunnels.count(key)).unwrap_or_else(|| Key::Network(network.to_owned()))
    }
}

/// Returns `None` for the labels that nearly all Tunnels share, and for the one that `Key::Holder` covers.
fn label_key(network: &str, key: &str, value: &str) -> Option<Key> {
    let is_indexed = ![labels::NETWORK, labels::RELAY, labels::AGENT_INSTANCE].contains(&key);
    is_indexed.then(|| Key::Label { network: network.to_owned(), key: key.to_owned(), value: value.to_owned() })
}

fn network_keys(network: &Stored<VPCNetwork>) -> Vec<Key> {
    network.readable().and_then(VPCNetwork::id).map(Key::NetworkId).into_iter().collect()
}

fn service_keys(service: &Stored<VPCService>) -> Vec<Key> {
    let Some(service) = service.readable().filter(|service| !service.is_terminating()) else { return Vec::new() };
    let network = service.network().to_owned();
    let mut keys = vec![Key::Network(network.clone()), hostname_key(service)];
    if service.wants_vips() && !service.vips().any(|vip| vip.is_ipv4()) {
        keys.push(Key::AwaitsIpv4(network.clone()));
    }
    if let Some(wanted) = &service.spec.service_ref {
        keys.extend([Key::Bridged(network), Key::KubeService(wanted.key()), Key::Namespace(wanted.namespace.clone())]);
    }
    if let Some(target) = &service.spec.publish {
        keys.extend([Key::Publishing, Key::KubeService(target.key()), Key::Namespace(target.namespace.clone())]);
    }
    keys
}

fn policy_keys(policy: &Stored<VPCPolicy>) -> Vec<Key> {
    policy.readable().map(|policy| Key::Network(policy.network().to_owned())).into_iter().collect()
}

fn tunnel_node_keys(node: &Stored<TunnelNode>) -> Vec<Key> {
    node.readable().and_then(TunnelNode::network).map(|network| Key::Network(network.to_owned())).into_iter().collect()
}

fn device_keys(device: &Stored<VPCDevice>) -> Vec<Key> {
    let Some(device) = device.readable() else { return Vec::new() };
    vec![Key::Network(device.network().to_owned()), Key::PublicKey(device.spec.public_key.clone())]
}

fn proxy_keys(proxy: &Stored<Proxy>) -> Vec<Key> {
    let Some(proxy) = proxy.readable() else { return Vec::new() };
    let own = proxy.wants_pods().then(|| vpc_api::proxy::service_name(&proxy.name_any()));
    let services = proxy.backends().map(|backend| backend.name.clone()).chain(own).map(Key::Service);
    services.chain(proxy.network().map(|network| Key::Network(network.to_owned()))).collect()
}

fn limit_range_keys(range: &Stored<LimitRange>) -> Vec<Key> {
    range.namespace().map(Key::Namespace).into_iter().collect()
}

/// Drops the contents of Secrets that are not ours. The watch has no label selector, because it would then lose a
/// Secret whose label is removed.
fn drop_foreign_data(secret: &mut Secret) {
    if !secret.name_any().starts_with(secrets::PREFIX) {
        (secret.data, secret.metadata.annotations) = (None, None);
    }
}

fn secret_keys(secret: &Stored<Secret>) -> Vec<Key> {
    secrets::text(secret, secrets::CREDENTIAL_ID).map(Key::Credential).into_iter().collect()
}

/// Returns the name of the TunnelNode whose credential admitted the Tunnel's member.
pub fn tunnel_node_of(tunnel: &Stored<Tunnel>) -> Option<&str> {
    let identity = tunnel.readable()?.spec.identity.as_ref()?;
    (identity.kind == TUNNEL_NODE).then_some(&identity.issuer)
}

pub fn hostname_key(service: &VPCService) -> Key {
    Key::Hostname { network: service.network().to_owned(), hostname: service.hostname().to_owned() }
}

/// Indexes a Tunnel mainly by its labels, so that an unreadable Tunnel still holds its address and is still
/// garbage-collected.
fn tunnel_keys(tunnel: &Stored<Tunnel>) -> Vec<Key> {
    let mut keys: Vec<_> = relays_of(tunnel).map(|relay| Key::Relay(relay.to_owned())).collect();
    keys.extend(tunnel_node_of(tunnel).map(|node| Key::TunnelNode(node.to_owned())));
    keys.extend(tunnel.readable().and_then(|tunnel| tunnel.spec.pod_ref.as_ref()).map(|pod| Key::Pod(pod.key())));
    if let Some(network) = tunnel.labels().get(labels::NETWORK) {
        keys.push(Key::Network(network.clone()));
        keys.extend(labels::is_gateway(tunnel.labels()).then(|| Key::Gateways(network.clone())));
        let status = tunnel.readable().and_then(|tunnel| tunnel.status.as_ref());
        let router = status.filter(|it| !it.advertised_routes.is_empty() || !it.advertised_domains.is_empty());
        keys.extend(router.map(|_| Key::Routers(network.clone())));
        keys.extend(tunnel.labels().iter().filter_map(|(key, value)| label_key(network, key, value)));
    }
    keys.extend(holder_of(tunnel).map(Key::Holder));
    keys
}

pub fn holder_of(tunnel: &Stored<Tunnel>) -> Option<Holder> {
    Some(Holder::member(tunnel.labels().get(labels::NETWORK)?, tunnel.labels().get(labels::AGENT_INSTANCE)?))
}

/// Returns the relay names to index a Tunnel under. A relay cannot see a Tunnel that has lost its relay label, so such
/// a Tunnel is also indexed under `NO_RELAY`.
pub fn relays_of(tunnel: &Stored<Tunnel>) -> impl Iterator<Item = &str> {
    [relay_of(tunnel)].into_iter().chain((!tunnel.labels().contains_key(labels::RELAY)).then_some(NO_RELAY))
}

fn relay_of(tunnel: &Stored<Tunnel>) -> &str {
    let labelled = tunnel.labels().get(labels::RELAY).map(String::as_str);
    let named = labelled.or_else(|| tunnel.readable()?.relay());
    // The name is validated because it is used in API request paths.
    named.filter(|name| is_dns_name(name)).unwrap_or(NO_RELAY)
}
