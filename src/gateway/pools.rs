//! Builds the backend pool for each gateway port from one network's backend slices. It does no I/O.

use std::{collections::HashMap, net::SocketAddr};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use vpc_agent::Pools;
use vpc_command_line::ports::Protocol;
use vpc_k8s::{backends, slices};
use vpc_types::labels;

pub fn from_slices(all: &[&EndpointSlice]) -> Pools {
    let (mut pools, mut owners, mut disputed) = (Pools::new(), HashMap::new(), Vec::new());
    for (slice, front) in all.iter().filter_map(|slice| Some((slice, backends::front_of(slice)?))) {
        let inbound_port = match front.protocol.as_str() {
            "TCP" => (Protocol::Tcp, front.port),
            "UDP" => (Protocol::Udp, front.port),
            _ => continue,
        };
        let service = slice.labels().get(labels::SERVICE);
        disputed.extend((*owners.entry(inbound_port).or_insert(service) != service).then_some(inbound_port));
        let pool = pools.entry(inbound_port).or_default();
        pool.has_affinity = front.has_affinity;
        let Some(port) = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok()) else { continue };
        for endpoint in &slice.endpoints {
            let backend = slices::address_of(endpoint).map(|address| SocketAddr::new(address, port));
            let pod = endpoint.target_ref.as_ref().filter(|target| target.kind.as_deref() == Some("Pod"));
            let pod = pod.and_then(|pod| Some(format!("{}/{}", pod.namespace.as_ref()?, pod.name.as_ref()?)));
            pool.pods.extend(backend.map(|backend| backend.ip()).zip(pod));
            match slices::conditions_of(endpoint) {
                (true, false) => pool.ready.extend(backend),
                (true, true) => pool.draining.extend(backend),
                (false, _) => {}
            }
        }
    }
    // A port that two services claim stays closed until the manager moves one, or clients could reach the wrong
    // service.
    pools.retain(|inbound_port, _| !disputed.contains(inbound_port));
    pools
}
