//! Reads a snapshot of the operator's resources, either once or after every change.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt, api::ListParams};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use vpc_api::{
    condition::{Condition, Conditioned, READY},
    device::VPCDevice,
    network::VPCNetwork,
    policy::VPCPolicy,
    proxy::Proxy,
    relay::Relay,
    service::VPCService,
    tunnel::Tunnel,
    tunnel_node::TunnelNode,
};
use vpc_k8s::{
    Cluster,
    cache::{Cache, Subscription},
    objects::{Kind, Objects, Stored},
};
use vpc_runtime::tasks::Tasks;
use vpc_types::{credential::DEVICE, labels};

use super::{
    activity::{self, Activities, Traffic},
    liveness::{self, Liveness, Proof},
    member::{MemberSummary, PodState, RELAY_DOWN, members},
    problem::{Health, Problem},
    session::{Session, not_found},
};

/// Batches redraws, because one change causes several writes and a large cluster is costly to redraw.
const SETTLE: Duration = Duration::from_millis(250);
/// Liveness is polled, because a manager that dies produces no watch event.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(2);
const ACTIVITY_INTERVAL: Duration = Duration::from_secs(5);

/// The operator's resources at one moment. Each list is sorted by name.
#[derive(Default)]
pub struct Snapshot {
    pub networks: Vec<VPCNetwork>,
    pub services: Vec<VPCService>,
    pub policies: Vec<VPCPolicy>,
    pub tunnel_nodes: Vec<TunnelNode>,
    pub relays: Vec<Relay>,
    pub members: Vec<MemberSummary>,
    /// This is `None` if the user may not list Proxies.
    pub proxies: Option<Vec<Proxy>>,
    /// This is `None` if the user may not list VPCDevices.
    pub devices: Option<Vec<VPCDevice>>,
    /// The devices that are not connected, as the members that they would be.
    pub absent: Vec<MemberSummary>,
    pub activities: Activities,
    pub liveness: Liveness,
    /// The kind and name of each object that this release cannot read.
    pub unreadable: Vec<String>,
}

/// The raw lists from the API server.
struct Lists {
    networks: List<VPCNetwork>,
    services: List<VPCService>,
    policies: List<VPCPolicy>,
    tunnel_nodes: List<TunnelNode>,
    relays: List<Relay>,
    tunnels: List<Tunnel>,
    proxies: Option<List<Proxy>>,
    devices: Option<List<VPCDevice>>,
    /// The pods that have a sidecar, or `None` if the user may not list pods.
    pods: Option<List<Pod>>,
}

type List<K> = Vec<Arc<Stored<K>>>;

impl Snapshot {
    pub async fn read(cluster: &Cluster) -> anyhow::Result<Self> {
        async fn list<K: Kind>(cluster: &Cluster, wanted: ListParams) -> anyhow::Result<List<K>> {
            Ok(cluster.everywhere().list_those(&wanted).await?.into_iter().map(Arc::new).collect())
        }
        let all = ListParams::default;
        let (networks, services, policies, tunnel_nodes, relays, tunnels, proxies, devices, pods) = tokio::try_join!(
            list(cluster, all()),
            list(cluster, all()),
            list(cluster, all()),
            list(cluster, all()),
            list(cluster, all()),
            list(cluster, all()),
            async { Ok(list(cluster, all()).await.ok()) },
            async { Ok(list(cluster, all()).await.ok()) },
            async { Ok(list(cluster, all().labels(labels::NETWORK)).await.ok()) },
        )?;
        Ok(Lists { networks, services, policies, tunnel_nodes, relays, tunnels, proxies, devices, pods }.into())
    }

    /// Reads a snapshot, and checks the Leases to learn whether its conditions are up to date.
    pub async fn read_checked(session: &Session) -> anyhow::Result<Self> {
        let liveness = async {
            let namespace = session.namespace().await;
            Ok((liveness::observe(&session.cluster, &namespace, Proof::Timestamp).await.0, namespace))
        };
        let (snapshot, (liveness, namespace)) = tokio::try_join!(Self::read(&session.cluster), liveness)?;
        Ok(snapshot.with(liveness).with_activities(&session.cluster, &namespace).await)
    }

    async fn with_activities(self, cluster: &Cluster, namespace: &str) -> Self {
        if !self.has_devices() {
            return self;
        }
        Self { activities: activity::read(cluster, namespace, &self.relays).await, ..self }
    }

    pub fn has_devices(&self) -> bool {
        !self.absent.is_empty() || self.members.iter().any(|member| member.issuer(DEVICE).is_some())
    }

    pub fn device_of(&self, member: &MemberSummary) -> Option<&VPCDevice> {
        find(self.devices.as_ref()?, member.issuer(DEVICE)?).ok()
    }

    pub fn traffic_of(&self, member: &MemberSummary) -> Option<&Traffic> {
        self.activities.by_name.get(member.issuer(DEVICE)?)
    }

    /// Marks dead relays, and the members that they cut off, according to `liveness`. A dead relay's Tunnels remain for
    /// a while. Without a manager they remain indefinitely, and the Relay still says that it is ready.
    pub fn with(mut self, liveness: Liveness) -> Self {
        if let Liveness::Unled { running_relays: Some(running), .. } = &liveness {
            for relay in self.relays.iter_mut().filter(|relay| !running.contains(&relay.name_any())) {
                let message = "it has stopped renewing its Lease: see its pod or its machine, and its log";
                let condition = Condition::new(READY, false, "NotRunning", message);
                let observed_generation = relay.metadata.generation;
                let status = relay.status.get_or_insert_default();
                (status.ready, status.conditions) = (Some(false), vec![Condition { observed_generation, ..condition }]);
            }
        }
        // A draining relay is also not ready, but it still serves its members.
        let is_down = |name: &&str| {
            let relay = self.relays.iter().find(|relay| relay.name_any() == *name);
            let is_unready = |relay: &Relay| relay.status.as_ref().is_some_and(|status| status.ready == Some(false));
            match &liveness {
                Liveness::Unled { running_relays: Some(running), .. } => !running.contains(*name),
                _ => relay.is_some_and(|relay| is_unready(relay) && !relay.spec.draining),
            }
        };
        for member in &mut self.members {
            let is_cut_off = !member.relays().is_empty() && member.relays().iter().all(is_down);
            member.problems.extend(is_cut_off.then(|| Problem::new(RELAY_DOWN, "none of its relays runs")));
        }
        Self { liveness, ..self }
    }

    pub fn health_of(&self, object: &(impl Conditioned + Resource)) -> Health {
        let mut health = Health::of(object);
        if health.ready && matches!(self.liveness, Liveness::Unled { .. }) {
            health.problems.push(Problem::new("Stale", "no manager confirms this"));
        }
        health
    }

    pub fn health_of_service(&self, service: &VPCService) -> Health {
        let health = self.health_of(service);
        let is_stale = health.ready && matches!(self.liveness, Liveness::Unled { .. });
        if is_stale && self.carriers_of(service).all(|member| !member.problems.is_empty()) {
            return Health::unless(vec![Problem::new(
                "NoEndpoints",
                "no member that it leads to is connected and ready",
            )]);
        }
        health
    }

    /// Calls `show` now and after each change, until `show` or a watch fails.
    pub async fn follow(session: &Session, mut show: impl FnMut(Self) -> anyhow::Result<()>) -> anyhow::Error {
        let (cluster, namespace) = (&session.cluster, session.namespace().await);
        let mut watches =
            Watches { cluster, tasks: Tasks::default(), changed: Arc::default(), subscriptions: Vec::new() };
        let (networks, services, policies) = (watches.all().await, watches.all().await, watches.all().await);
        let (tunnel_nodes, relays, tunnels) = (watches.all().await, watches.all().await, watches.all().await);
        let pods = match cluster.everywhere::<Pod>().try_listing().await {
            Ok(()) => Some(watches.start(cluster.across(), Some(labels::NETWORK)).await),
            Err(_) => None,
        };
        let proxies = match cluster.everywhere::<Proxy>().try_listing().await {
            Ok(()) => Some(watches.all().await),
            Err(_) => None,
        };
        let devices = match cluster.everywhere::<VPCDevice>().try_listing().await {
            Ok(()) => Some(watches.all().await),
            Err(_) => None,
        };
        let (observed, mut liveness) = watch::channel(liveness::observe(cluster, &namespace, Proof::Timestamp).await.0);
        let (own, own_namespace) = (cluster.clone(), namespace.clone());
        watches.tasks.spawn("the Leases", async move {
            loop {
                sleep(LIVENESS_INTERVAL).await;
                let (now, _) = liveness::observe(&own, &own_namespace, Proof::Timestamp).await;
                observed.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
            }
        });
        loop {
            let lists = Lists {
                networks: networks.all(),
                services: services.all(),
                policies: policies.all(),
                tunnel_nodes: tunnel_nodes.all(),
                relays: relays.all(),
                tunnels: tunnels.all(),
                proxies: proxies.as_ref().map(|proxies| proxies.all()),
                devices: devices.as_ref().map(|devices| devices.all()),
                pods: pods.as_ref().map(|pods| pods.all()),
            };
            let snapshot = Self::from(lists).with(liveness.borrow_and_update().clone());
            let snapshot = snapshot.with_activities(cluster, &namespace).await;
            let has_devices = snapshot.has_devices();
            if let Err(error) = show(snapshot) {
                return error;
            }
            tokio::select! {
                () = watches.changed.notified() => sleep(SETTLE).await,
                Ok(()) = liveness.changed() => {}
                () = sleep(ACTIVITY_INTERVAL), if has_devices => {}
                error = watches.tasks.failure() => return error,
            }
        }
    }

    pub fn network(&self, name: &str) -> anyhow::Result<&VPCNetwork> {
        find(&self.networks, name)
    }

    pub fn members_of(&self, network: &str) -> impl Iterator<Item = &MemberSummary> {
        self.members.iter().filter(move |member| member.network == network)
    }

    pub fn services_of(&self, network: &str) -> impl Iterator<Item = &VPCService> {
        self.services.iter().filter(move |service| service.network() == network)
    }

    pub fn policies_of(&self, network: &str) -> impl Iterator<Item = &VPCPolicy> {
        self.policies.iter().filter(move |policy| policy.network() == network)
    }

    /// Returns the members that receive a service's connections while ready: its gateways, or the members it selects.
    pub fn carriers_of<'a>(&'a self, service: &'a VPCService) -> impl Iterator<Item = &'a MemberSummary> {
        self.members_of(service.network()).filter(|member| match service.spec.service_ref {
            Some(_) => member.is_gateway(),
            None => !member.is_node() && member.tunnels.iter().any(|tunnel| service.selects(tunnel.labels())),
        })
    }
}

pub fn find<'a, K: Kind>(objects: &'a [K], name: &str) -> anyhow::Result<&'a K> {
    objects.iter().find(|object| object.name_any() == name).with_context(|| not_found::<K>(name))
}

impl From<Lists> for Snapshot {
    fn from(lists: Lists) -> Self {
        fn readable<K: Kind>(list: &List<K>, unreadable: &mut Vec<String>) -> Vec<K> {
            let broken = list.iter().filter(|stored| stored.0.is_err());
            unreadable.extend(broken.map(|stored| format!("{} {}", K::kind(&()), stored.name_any())));
            let mut objects: Vec<K> = list.iter().filter_map(|stored| stored.0.as_ref().ok().cloned()).collect();
            objects.sort_by_cached_key(ResourceExt::name_any);
            objects
        }
        let state = |pod: &Arc<Stored<Pod>>| Some((pod.uid()?, PodState::of(pod.0.as_ref().ok()?)));
        let pods: Option<HashMap<_, _>> = lists.pods.map(|pods| pods.iter().filter_map(state).collect());
        let mut unreadable = Vec::new();
        let members = members(readable(&lists.tunnels, &mut unreadable), pods.as_ref());
        let devices = lists.devices.map(|devices| readable(&devices, &mut unreadable));
        let connected: HashSet<_> = members.iter().filter_map(|member| member.issuer(DEVICE)).collect();
        let absent = devices.iter().flatten().filter(|device| !connected.contains(device.name_any().as_str()));
        Self {
            absent: absent.map(MemberSummary::of_absent).collect(),
            devices,
            activities: Activities::default(),
            networks: readable(&lists.networks, &mut unreadable),
            services: readable(&lists.services, &mut unreadable),
            policies: readable(&lists.policies, &mut unreadable),
            tunnel_nodes: readable(&lists.tunnel_nodes, &mut unreadable),
            relays: readable(&lists.relays, &mut unreadable),
            members,
            proxies: lists.proxies.map(|proxies| readable(&proxies, &mut unreadable)),
            liveness: Liveness::default(),
            unreadable,
        }
    }
}

struct Watches<'a> {
    cluster: &'a Cluster,
    tasks: Tasks,
    changed: Arc<Notify>,
    subscriptions: Vec<Subscription>,
}

impl Watches<'_> {
    async fn all<K: Kind>(&mut self) -> Arc<Cache<K>> {
        self.start(self.cluster.everywhere(), None).await
    }

    async fn start<K: Kind>(&mut self, objects: Objects<K>, label: Option<&str>) -> Arc<Cache<K>> {
        let watch = label.into_iter().fold(objects.watch(), |watch, label| watch.selected(label));
        let cache = watch.start(self.cluster, &mut self.tasks).await;
        self.subscriptions.push(cache.notify(&self.changed));
        cache
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    pub fn object<K: Kind>(name: &str, spec: Value) -> K {
        from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    /// Builds the Tunnel of a member of the network `red`, with `changes` merged in.
    pub fn tunnel(name: &str, app: &str, changes: Value) -> Tunnel {
        let mut tunnel = json!({
            "metadata": {"name": name, "labels": {"app": app, labels::NETWORK: "red", labels::AGENT_INSTANCE: name}},
            "spec": {"networkRef": {"name": "red"}, "relayRef": {"name": "r"}, "identity": {"kind": "NetworkToken", "name": name}},
            "status": {"addresses": ["198.19.0.2/32"]},
        });
        json_patch::merge(&mut tunnel, &changes);
        from_value(tunnel).unwrap()
    }
}
