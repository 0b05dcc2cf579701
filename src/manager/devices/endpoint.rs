//! Finds the address that devices dial. It does no I/O.

use k8s_openapi::api::core::v1::Service;
use vpc_api::{condition::Problem, relay::Relay};
use vpc_types::names::HostPort;

const CURE: &str = "set the chart's devices.endpoint to a name or a load balancer in front of the relays";

pub struct Endpoints {
    /// The addresses that lead to any relay, and outlive every node.
    stable: Vec<HostPort>,
    /// The addresses that lead to any relay, through one node.
    of_nodes: Vec<HostPort>,
    of_relays: Vec<HostPort>,
    /// A load balancer is on its way, so no file should be made with a lesser address.
    awaited: Option<String>,
}

impl Endpoints {
    pub fn find(given: Option<&HostPort>, service: Option<&Service>, relays: &[&Relay]) -> Self {
        let spec = service.and_then(|service| service.spec.as_ref());
        let port = spec.and_then(|spec| spec.ports.iter().flatten().find(|it| it.protocol.as_deref() == Some("UDP")));
        let is_balanced = spec.is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
        let ingress = service.and_then(|service| service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref());
        let hosts = ingress.into_iter().flatten().filter_map(|it| it.ip.as_ref().or(it.hostname.as_ref()));
        let balanced = hosts.filter_map(|host| HostPort::join(host, port?.port.try_into().ok()?));

        let mut relays = relays.to_vec();
        relays.sort_by_key(|relay| (!relay.is_ready(), &relay.metadata.name));
        let listed = |addresses: fn(&Relay) -> &Vec<String>| -> Vec<HostPort> {
            let mut all =
                Vec::from_iter(relays.iter().flat_map(|relay| addresses(relay)).filter_map(|it| it.parse().ok()));
            // Many of the networks that a phone passes through have no IPv6.
            all.sort_by_key(|address: &HostPort| address.as_str().starts_with('['));
            all
        };
        let node_port = port.and_then(|port| port.node_port?.try_into().ok());
        let nodes = listed(|relay| &relay.spec.shared_addresses);
        let of_nodes = nodes.iter().filter_map(|node| HostPort::join(node.parts().0, node_port?)).collect();
        Self {
            stable: given.map_or_else(|| balanced.collect(), |given| vec![given.clone()]),
            of_nodes,
            of_relays: listed(|relay| &relay.spec.addresses),
            awaited: service.filter(|_| is_balanced).and_then(|service| service.metadata.name.clone()),
        }
    }

    /// Returns the address for a file. It stays the `former` one for as long as that is among the best that there are.
    pub fn choose(&self, former: Option<&str>) -> Result<&HostPort, Problem> {
        if let Some(service) = self.awaited.as_ref().filter(|_| self.stable.is_empty()) {
            let cure = format!("see `kubectl describe service {service}`, or pass --endpoint");
            return Err(("NoEndpoint", format!("the relays' load balancer for devices has no address yet: {cure}")));
        }
        let best = [&self.stable, &self.of_nodes, &self.of_relays].into_iter().find(|addresses| !addresses.is_empty());
        let cure = "set the chart's relay.expose.type, or pass --endpoint";
        let best =
            best.ok_or_else(|| ("NoEndpoint", format!("no relay has an address outside the cluster: {cure}")))?;
        Ok(best.iter().find(|address| Some(address.as_str()) == former).unwrap_or(&best[0]))
    }

    /// Returns whether the address is as good as the one that `choose` gives. Any node passes the node port on, whether
    /// or not it has a relay, and which nodes exist is not known here.
    pub fn is_on_node_port(&self, address: &str) -> bool {
        self.stable.is_empty()
            && self.of_nodes.iter().any(|shared| address.ends_with(&format!(":{}", shared.parts().1)))
    }

    /// Returns why the address may be lost with one machine, if that is known.
    pub fn weakness(&self, address: &HostPort) -> Option<Problem> {
        if self.of_relays.contains(address) && !self.stable.contains(address) {
            return Some(("OneRelay", format!("{address} leads to only one relay, and is lost with it: {CURE}")));
        }
        let is_of_node = self.of_nodes.iter().any(|shared| shared.parts().0 == address.parts().0);
        (is_of_node && address.parts().0.parse::<std::net::IpAddr>().is_ok())
            .then(|| ("NodeAddress", format!("{address} is one node's address, and is lost with that node: {CURE}")))
    }
}
