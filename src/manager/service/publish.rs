//! Maintains the Kubernetes Service, and its EndpointSlices, that a VPCService's `spec.publish` asks for.

use k8s_openapi::{
    api::core::v1::{Endpoints, Service as KubeService, ServicePort, ServiceSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde_json::json;
use vpc_api::{
    bridge::{Publish, check_opt_in},
    condition::{Condition, PUBLISHED, Problem},
    network::VPCNetwork,
    service::{ResolvedPort, VPCService},
};
use vpc_k8s::{
    discovery::{KUBERNETES_CONTROLLERS, MANAGED_BY, PROXY_NAME, SERVICE_NAME},
    index::Key,
    objects::{ApiError, Only, Readable, Result, key_of, named},
    secrets::MANAGED,
    slices,
};
use vpc_types::{address::overlaps, labels, names::shorten};

use super::{
    members::{self, ServiceMember},
    slicing::Wanted,
    write_slices,
};
use crate::{
    bridge::{self, Bridge, PUBLISHER},
    caches::Caches,
};

pub const REFUSED: &str = "Refused";
const NAME_TAKEN: &str = "NameTaken";
const NO_PORTS: &str = "spec.ports is empty, so the nodes open no port of its members: list those that pods may reach";
const HEADLESS: &str = "None";

/// Creates, updates or deletes the Service. Returns the `Published` condition if `spec.publish` is set. `members` is
/// `None` if the network does not exist.
pub async fn ensure(
    caches: &Caches,
    service: &VPCService,
    ports: &[ResolvedPort],
    members: Option<&[ServiceMember]>,
) -> Result<Option<Condition>> {
    let name = service.name_any();
    let problem = match (&caches.bridge, &service.spec.publish) {
        (None, None) => return Ok(None),
        (None, Some(_)) => Some(bridge::switched_off()),
        (Some(bridge), None) => return withdraw(bridge, &name).await.map(|()| None),
        (Some(bridge), Some(target)) => {
            let obstacle = check(caches, bridge, service, target).err();
            withdraw_slices(bridge, &name, obstacle.is_none().then(|| target.key())).await?;
            // A Service that seemed to be someone else's is kept: it may be ours, with its labels just repaired.
            let is_kept = obstacle.as_ref().is_none_or(|(reason, _)| *reason == NAME_TAKEN);
            withdraw_services(bridge, &name, is_kept.then(|| target.key())).await?;
            match (obstacle, members) {
                (Some(obstacle), _) => Some(obstacle),
                (_, None) => Some(("NetworkNotFound", format!("VPCNetwork {} does not exist", service.network()))),
                _ if ports.is_empty() && service.wants_vips() => {
                    Some(("NoPorts", "spec.serviceRef leads to no port yet".to_owned()))
                }
                (_, Some(members)) => match keep(bridge, service, target, ports, members).await {
                    Err(ApiError::Refused(why)) => Some((REFUSED, why)),
                    kept => kept.map(|()| ports.is_empty().then(|| ("NoPorts", NO_PORTS.to_owned())))?,
                },
            }
        }
    };
    let opened: Vec<_> = ports.iter().map(|port| format!("{}/{}", port.target_port, port.protocol)).collect();
    let fine =
        format!("pods reach its members only at {}, on the nodes that have joined the network", opened.join(", "));
    Ok(Some(Condition::unless(problem, PUBLISHED, ("ServiceCreated", &fine))))
}

/// Deletes the Services and EndpointSlices that were published for the VPCService `name`.
pub async fn withdraw(bridge: &Bridge, name: &str) -> Result<()> {
    withdraw_slices(bridge, name, None).await?;
    withdraw_services(bridge, name, None).await
}

async fn withdraw_slices(bridge: &Bridge, name: &str, kept: Option<String>) -> Result<()> {
    let ours = Key::Service(name.to_owned());
    for slice in
        bridge.slices.by(&ours).into_iter().filter(|slice| kept.is_none() || bridge::kube_service_of(slice) != kept)
    {
        bridge.slices.delete(slice.meta(), Only::ThisObject).await?;
    }
    Ok(())
}

async fn withdraw_services(bridge: &Bridge, name: &str, kept: Option<String>) -> Result<()> {
    let ours = Key::Service(name.to_owned());
    for service in bridge.services.by(&ours).into_iter().filter(|service| Some(key_of(service.meta())) != kept) {
        bridge.services.delete(service.meta(), Only::ThisVersion).await?;
    }
    Ok(())
}

fn check(caches: &Caches, bridge: &Bridge, service: &VPCService, target: &Publish) -> std::result::Result<(), Problem> {
    let what = format!("Namespace {}", target.namespace);
    let namespace =
        bridge.namespaces.get(&target.namespace).filter(|namespace| namespace.meta().deletion_timestamp.is_none());
    let namespace = namespace.ok_or_else(|| ("NamespaceNotFound", format!("{what} does not exist")))?;
    check_opt_in(&what, namespace.meta(), service.network()).map_err(|why| ("NotAllowed", why))?;
    if bridge.services.get(&target.key()).is_some_and(|found| !bridge::was_made_for(&found, service)) {
        let cure = "delete it, or choose another spec.publish.name";
        return Err((NAME_TAKEN, format!("Service {} was not made for this VPCService: {cure}", target.key())));
    }
    rival(caches, service.network()).map_or(Ok(()), |rival| {
        let why = "and a node can route an address to only one of them: use networks with disjoint ipv4CIDRs";
        Err(("RangeOverlap", format!("VPCNetwork {rival} publishes from an overlapping range, {why}")))
    })
}

/// Returns a network with an overlapping IPv4 range that takes precedence over `network`. A network that already
/// publishes comes first, and then the oldest.
fn rival(caches: &Caches, network: &str) -> Option<String> {
    let stored = caches.services.by(&Key::Publishing);
    let published = stored.iter().filter_map(|service| service.readable()).filter(|service| service.is_published());
    let incumbents: std::collections::BTreeSet<_> = published.map(VPCService::network).collect();
    let find = |name: &str| caches.networks.get(name)?.readable().cloned();
    let rank = |network: &VPCNetwork| {
        (!incumbents.contains(network.name_any().as_str()), network.creation_timestamp(), network.name_any())
    };
    let own = find(network)?;
    let range = own.ipv4_range().ok()?;
    let mut others = incumbents.iter().filter_map(|name| find(name)).filter(|other| rank(other) < rank(&own));
    others
        .find(|other| other.ipv4_range().is_ok_and(|other| overlaps(other.into(), range.into())))
        .map(|other| other.name_any())
}

async fn keep(
    bridge: &Bridge,
    service: &VPCService,
    target: &Publish,
    ports: &[ResolvedPort],
    members: &[ServiceMember],
) -> Result<()> {
    let (wanted, name) = (render(service, target, ports), service.name_any());
    let is_headless =
        |service: &KubeService| service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some(HEADLESS));
    let found = bridge.services.get(&target.key()).and_then(|found| found.readable().cloned());
    let current = match found {
        Some(found) if is_headless(&found) == is_headless(&wanted) => {
            let kept = |service: &KubeService| {
                let spec = service.spec.clone().unwrap_or_default();
                let mut labels = service.labels().clone();
                labels.retain(|key, _| wanted.labels().contains_key(key));
                json!({
                    "metadata": {"labels": labels, "ownerReferences": service.metadata.owner_references},
                    "spec": {
                        "type": spec.type_, "ports": spec.ports, "selector": spec.selector,
                        "sessionAffinity": spec.session_affinity, "internalTrafficPolicy": spec.internal_traffic_policy,
                        "externalIPs": spec.external_ips, "externalName": spec.external_name,
                    },
                })
            };
            if kept(&found) != kept(&wanted) {
                bridge.services.patch(&found.metadata, kept(&wanted)).await?;
            }
            found
        }
        // A cluster IP can be neither added nor removed, so the Service is re-created.
        Some(found) => {
            return bridge.services.delete(&found.metadata, Only::ThisVersion).await.and(Err(ApiError::Stale));
        }
        None => bridge.services.create(&wanted).await?,
    };
    remove_selected_endpoints(bridge, target).await?;
    let families = current.spec.as_ref().and_then(|spec| spec.ip_families.clone()).unwrap_or_default();
    let mut groups = members::groups(service, ports, members);
    groups.retain(|group| families.iter().any(|family| family == group.family.name()));
    // A member declares its own node name, which a service proxy would mistake for a node of this cluster.
    groups.iter_mut().flat_map(|group| group.endpoints.values_mut()).for_each(|endpoint| endpoint.node_name = None);
    let mut labels =
        labels::from_pairs([(MANAGED_BY, PUBLISHER), (SERVICE_NAME, &target.name), (labels::SERVICE, &shorten(&name))]);
    labels.extend(current.labels().get_key_value(PROXY_NAME).map(|(key, value)| (key.clone(), value.clone())));
    let existing = bridge.slices.by(&Key::Service(name.clone()));
    let wanted =
        Wanted { namespace: Some(target.namespace.clone()), labels, owner: service.controller_owner_ref(&()), groups };
    write_slices(&bridge.slices, &target.name, wanted, &existing).await
}

/// Deletes the endpoints that Kubernetes creates if someone gives the Service a selector. Kubernetes leaves them behind
/// after the manager removes the selector.
async fn remove_selected_endpoints(bridge: &Bridge, target: &Publish) -> Result<()> {
    let mut left = bridge.slices.by(&Key::KubeService(target.key()));
    left.retain(|slice| KUBERNETES_CONTROLLERS.contains(&slices::manager_of(slice)));
    if !left.is_empty() {
        // The Endpoints object is deleted first, or Kubernetes would mirror it into a new slice.
        bridge.cluster.within::<Endpoints>(&target.namespace).delete(&named(&target.name), Only::ThisObject).await?;
    }
    for slice in left {
        bridge.slices.delete(slice.meta(), Only::ThisObject).await?;
    }
    Ok(())
}

/// Builds the desired Service. Without ports it is headless, and its name resolves to the members' addresses.
fn render(service: &VPCService, target: &Publish, ports: &[ResolvedPort]) -> KubeService {
    let port = |port: &ResolvedPort| ServicePort {
        name: Some(port.name.clone()),
        port: port.port.into(),
        protocol: Some(port.protocol.clone()),
        target_port: Some(IntOrString::Int(port.target_port.into())),
        app_protocol: service.spec.app_protocol.clone().filter(|name| !name.is_empty() && port.protocol == "TCP"),
        node_port: None,
    };
    let metadata = ObjectMeta {
        namespace: Some(target.namespace.clone()),
        labels: Some(labels::from_pairs([MANAGED, (labels::SERVICE, &shorten(&service.name_any()))])),
        owner_references: service.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..named(&target.name)
    };
    let spec = ServiceSpec {
        type_: Some("ClusterIP".to_owned()),
        cluster_ip: ports.is_empty().then(|| HEADLESS.to_owned()),
        internal_traffic_policy: Some("Cluster".to_owned()),
        ip_family_policy: Some("PreferDualStack".to_owned()),
        ports: Some(ports.iter().map(port).collect::<Vec<_>>()).filter(|ports| !ports.is_empty()),
        session_affinity: Some(if service.has_affinity() { "ClientIP" } else { "None" }.to_owned()),
        ..ServiceSpec::default()
    };
    KubeService { metadata, spec: Some(spec), status: None }
}
