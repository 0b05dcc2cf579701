//! Resolves a port of a Kubernetes Service to the pods or nodes behind it. It does no I/O.

#[cfg(test)]
mod tests;

use std::{collections::HashSet, net::SocketAddr};

use k8s_openapi::{
    api::{
        core::v1::{EndpointAddress, EndpointSubset, Endpoints, Service, ServicePort},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;
use vpc_api::{
    bridge::{ServiceRef, TargetRef},
    condition::Problem,
};
use vpc_k8s::slices::conditions_of;
use vpc_types::{address::base_address, transport::Family};

use super::objects::{Node, Pod, Readiness};

const EXCLUDING_LABELS: [&str; 3] = [
    "node-role.kubernetes.io/master",
    "node.kubernetes.io/exclude-from-external-load-balancers",
    "alpha.service-controller.kubernetes.io/exclude-balancer",
];

#[derive(Debug)]
pub struct Resolution {
    /// The Service's port, as opposed to its target port.
    pub port: u16,
    pub protocol: String,
    pub backends: Vec<Backend>,
    /// Pods that are terminating and still serve. Gateways use them only when no backend answers.
    pub draining: Vec<Backend>,
    pub may_become_ready: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backend {
    pub target: TargetRef,
    pub at: SocketAddr,
    pub uid: Option<String>,
    pub instance_id: Option<String>,
}

enum Verdict {
    Skip { may_become_ready: bool },
    Ready,
    Unknown,
    Draining,
}

pub fn not_found(message: String) -> Problem {
    ("BackendNotFound", message)
}

fn unusable(message: String) -> Problem {
    ("BackendUnusable", message)
}

/// Finds the Service port that `wanted` names. If two ports share a number, it takes the one with `protocol`, or else
/// the first.
pub fn find_port<'a>(
    service: &'a Service,
    wanted: &ServiceRef,
    protocol: Option<&str>,
) -> Result<&'a ServicePort, Problem> {
    let (ports, key) = (service.spec.as_ref().and_then(|spec| spec.ports.as_deref()).unwrap_or_default(), wanted.key());
    let is_wanted = |port: &&ServicePort| match &wanted.port {
        Some(IntOrString::Int(number)) => port.port == *number,
        Some(IntOrString::String(name)) => port.name.as_ref() == Some(name),
        None => ports.len() == 1,
    };
    let Some(port) = ports.iter().filter(is_wanted).min_by_key(|port| protocol.is_some_and(|p| p != protocol_of(port)))
    else {
        let describe = |port: &ServicePort| match port.name.as_deref() {
            None | Some("") => port.port.to_string(),
            Some(name) => format!("{} ({name})", port.port),
        };
        let has = if ports.is_empty() {
            "none".to_owned()
        } else {
            ports.iter().map(describe).collect::<Vec<_>>().join(", ")
        };
        return Err(not_found(match &wanted.port {
            Some(IntOrString::Int(number)) => format!("Service {key} has no port {number}; it has {has}"),
            Some(IntOrString::String(name)) => format!("Service {key} has no port named {name:?}; it has {has}"),
            None => format!("set spec.serviceRef.port to one of the ports of Service {key}; it has {has}"),
        }));
    };
    match protocol_of(port) {
        "SCTP" => Err(unusable(format!("port {} of Service {key} is SCTP, and gateways carry TCP and UDP", port.port))),
        own if protocol.is_some_and(|given| given != own) => Err(unusable(format!(
            "port {} of Service {key} is {own}: say so in spec.ports, or leave that out",
            port.port
        ))),
        _ => Ok(port),
    }
}

/// Resolves a Service port to pods. `pod` looks up a pod by `namespace/name`, and `readiness` returns a node's
/// readiness if the node can be read.
pub fn pods(
    service: &Service,
    port: &ServicePort,
    wanted: &ServiceRef,
    slices: &[&EndpointSlice],
    pod: impl Fn(&str) -> Option<Pod>,
    readiness: impl Fn(&str) -> Option<Readiness>,
) -> Resolution {
    let (mut ready, mut unknown, mut draining, mut may_become_ready) = (Vec::new(), Vec::new(), Vec::new(), false);
    let mut slices = slices.to_vec();
    slices.retain(|slice| !is_of_another_service(slice, service));
    slices.sort_by_key(|slice| slice.address_type != primary_family(service).name());
    for slice in slices {
        for (number, endpoint) in
            target_ports(slice, port).flat_map(|number| slice.endpoints.iter().map(move |e| (number, e)))
        {
            let Some(key) = pod_named_by(endpoint, &wanted.namespace) else { continue };
            let Some(address) = endpoint.addresses.first().and_then(|text| base_address(text)) else { continue };
            let Some(pod) = pod(&key) else {
                may_become_ready = true;
                continue;
            };
            // Without this check, anyone who may write a slice could send the gateways anywhere (CVE-2021-25740).
            if !pod.owns((address, number).into(), protocol_of(port)) {
                continue;
            }
            let target = TargetRef { kind: "Pod".into(), namespace: pod.namespace(), name: pod.name_any() };
            let backend = Backend { target, at: (address, number).into(), uid: pod.uid(), instance_id: None };
            match judge(endpoint, &pod, &readiness) {
                Verdict::Skip { may_become_ready: may } => may_become_ready |= may,
                Verdict::Ready => ready.push(backend),
                Verdict::Unknown => unknown.push(backend),
                Verdict::Draining => draining.push(backend),
            }
        }
    }
    Resolution { draining: distinct(draining), may_become_ready, ..choose(port, ready, unknown, wanted) }
}

/// Returns whether another Service owns the slice, such as a deleted one of the same name, whose opt-in no longer
/// applies.
fn is_of_another_service(slice: &EndpointSlice, service: &Service) -> bool {
    slice
        .owner_references()
        .iter()
        .any(|owner| owner.kind == "Service" && Some(&owner.uid) != service.metadata.uid.as_ref())
}

fn judge(endpoint: &Endpoint, pod: &Pod, readiness: impl Fn(&str) -> Option<Readiness>) -> Verdict {
    if endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false) {
        return Verdict::Ready;
    }
    // A pod that waits for another controller's readiness gate should get no traffic yet.
    if !pod.containers_are_ready() || pod.waits_for_another_gate() {
        return Verdict::Skip { may_become_ready: pod.has_our_gate() };
    }
    let (serving, terminating) = conditions_of(endpoint);
    match readiness(&pod.spec.node_name) {
        Some(Readiness::Ready) if !terminating => Verdict::Ready,
        Some(Readiness::Ready) if serving => Verdict::Draining,
        Some(Readiness::Unknown) => Verdict::Unknown,
        _ => Verdict::Skip { may_become_ready: false },
    }
}

/// Returns the slice's port numbers for a port of its Service. An unnamed Service port matches all of them.
pub fn target_ports(slice: &EndpointSlice, port: &ServicePort) -> impl Iterator<Item = u16> {
    let name = port.name.as_deref().filter(|name| !name.is_empty());
    let matching = slice.ports.iter().flatten().filter(move |target| name.is_none() || target.name.as_deref() == name);
    matching.filter_map(|target| port_number(target.port))
}

/// Returns the endpoint's pod as `namespace/name`. A pod in another namespace gives `None`, because a Service's opt-in
/// does not cover it.
pub fn pod_named_by(endpoint: &Endpoint, service_namespace: &str) -> Option<String> {
    let target = endpoint.target_ref.as_ref().filter(|target| target.kind.as_deref() == Some("Pod"))?;
    let namespace = target.namespace.as_deref().filter(|namespace| !namespace.is_empty()).unwrap_or(service_namespace);
    let name = target.name.as_ref()?;
    (namespace == service_namespace).then(|| format!("{namespace}/{name}"))
}

pub fn nodes<'a>(
    service: &Service,
    port: &ServicePort,
    wanted: &ServiceRef,
    nodes: impl Iterator<Item = &'a Node>,
) -> Result<Resolution, Problem> {
    let key = wanted.key();
    let kind = service.spec.as_ref().and_then(|spec| spec.type_.as_deref()).unwrap_or("ClusterIP");
    if !["NodePort", "LoadBalancer"].contains(&kind) {
        return Err(unusable(format!(
            "Service {key} is of type {kind}: make it NodePort or LoadBalancer, or use targetType: Pod"
        )));
    }
    let no_port = || {
        unusable(format!("port {} of Service {key} has no nodePort: allocate one, or use targetType: Pod", port.port))
    };
    let node_port = port_number(port.node_port).ok_or_else(no_port)?;
    let (mut ready, mut unknown) = (Vec::new(), Vec::new());
    let is_selected =
        |node: &&Node| wanted.node_selector.as_ref().is_none_or(|selector| selector.matches(node.labels()));
    for node in nodes.filter(is_selected).filter(|node| is_suitable(node)) {
        let usable = node.addresses().filter(|address| base_address(&address.to_string()).is_some());
        let Some(address) = usable.min_by_key(|address| !primary_family(service).has(*address)) else { continue };
        let target = TargetRef { kind: "Node".into(), namespace: None, name: node.name_any() };
        let instance_id = instance_id(&node.spec.provider_id);
        let backend = Backend { target, at: (address, node_port).into(), uid: node.uid(), instance_id };
        match node.readiness() {
            Readiness::Ready => ready.push(backend),
            Readiness::Unknown => unknown.push(backend),
            Readiness::NotReady => {}
        }
    }
    Ok(choose(port, ready, unknown, wanted))
}

fn is_suitable(node: &Node) -> bool {
    let is_leaving = node.spec.taints.iter().any(|taint| {
        taint.key == "ToBeDeletedByClusterAutoscaler"
            || taint.key == "karpenter.sh/disrupted" && taint.effect == "NoSchedule"
    });
    !is_leaving
        && !EXCLUDING_LABELS.iter().any(|label| node.labels().contains_key(*label))
        && node.labels().get("eks.amazonaws.com/compute-type").is_none_or(|kind| kind != "fargate")
}

fn instance_id(provider_id: &str) -> Option<String> {
    let last = provider_id.rsplit('/').next()?;
    if provider_id.starts_with("eks-hybrid://") {
        last.starts_with("mi-").then(|| format!("hybrid-{last}"))
    } else {
        last.starts_with("i-").then(|| last.to_owned())
    }
}

/// Uses the ready backends. Those on nodes of unknown readiness are used only if none is ready and `wanted` fails open.
fn choose(port: &ServicePort, ready: Vec<Backend>, unknown: Vec<Backend>, wanted: &ServiceRef) -> Resolution {
    Resolution {
        port: port_number(Some(port.port)).unwrap_or_default(),
        protocol: protocol_of(port).to_owned(),
        backends: distinct(if ready.is_empty() && wanted.fails_open() { unknown } else { ready }),
        draining: Vec::new(),
        may_become_ready: false,
    }
}

/// Removes duplicate backends, keeping the first. A pod appears in one slice for each address family, and can be in two
/// while it moves between slices.
fn distinct(mut backends: Vec<Backend>) -> Vec<Backend> {
    let (mut targets, mut addresses) = (HashSet::new(), HashSet::new());
    backends.retain(|Backend { target, at, .. }| {
        targets.insert((target.namespace.clone(), target.name.clone(), at.port())) && addresses.insert(*at)
    });
    backends.sort();
    backends
}

/// Converts each subset of an Endpoints object to an EndpointSlice.
pub fn as_slices(endpoints: &Endpoints) -> Vec<EndpointSlice> {
    let slice = |subset: &EndpointSubset| {
        let endpoint = |(address, ready): (&EndpointAddress, bool)| Endpoint {
            addresses: vec![address.ip.clone()],
            conditions: Some(EndpointConditions { ready: Some(ready), serving: Some(ready), terminating: Some(false) }),
            target_ref: address.target_ref.clone(),
            ..Endpoint::default()
        };
        let lists = [(&subset.addresses, true), (&subset.not_ready_addresses, false)];
        let addresses = lists.into_iter().flat_map(|(list, ready)| list.iter().flatten().map(move |one| (one, ready)));
        let ports = subset.ports.iter().flatten();
        let ports = ports.map(|port| EndpointPort {
            name: port.name.clone(),
            port: Some(port.port),
            ..EndpointPort::default()
        });
        EndpointSlice {
            endpoints: addresses.map(endpoint).collect(),
            ports: Some(ports.collect()),
            ..EndpointSlice::default()
        }
    };
    endpoints.subsets.iter().flatten().map(slice).collect()
}

fn primary_family(service: &Service) -> Family {
    let first = service.spec.as_ref().and_then(|spec| spec.ip_families.as_ref()?.first());
    if first.is_some_and(|family| family == Family::V6.name()) { Family::V6 } else { Family::V4 }
}

fn protocol_of(port: &ServicePort) -> &str {
    port.protocol.as_deref().unwrap_or("TCP")
}

fn port_number(number: Option<i32>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|number| *number != 0)
}
