//! Finds the address that devices dial. It does no I/O.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use vpc_api::{
    condition::Problem,
    relay::{Relay, RelaySpec},
};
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

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RelayAddresses {
    name: String,
    own: Vec<String>,
    /// The addresses of its node, each with the shared TCP port. A relay outside the cluster has none.
    nodes: Vec<String>,
}

impl RelayAddresses {
    pub fn of(relay: &Relay) -> Self {
        let RelaySpec { addresses, shared_addresses, internal_addresses, .. } = relay.spec.clone();
        let nodes = if internal_addresses.is_empty() { Vec::new() } else { shared_addresses };
        Self { name: relay.name_any(), own: addresses, nodes }
    }
}

impl Endpoints {
    /// Earlier relays are preferred.
    pub fn find(given: Option<&HostPort>, service: Option<&Service>, relays: &[RelayAddresses]) -> Self {
        let spec = service.and_then(|service| service.spec.as_ref());
        let port = spec.and_then(|spec| spec.ports.iter().flatten().find(|it| it.protocol.as_deref() == Some("UDP")));
        let is_balanced = spec.is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
        let ingress = service.and_then(|service| service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref());
        let hosts = ingress.into_iter().flatten().filter_map(|it| it.ip.as_ref().or(it.hostname.as_ref()));
        let balanced = hosts.filter_map(|host| HostPort::join(host, port?.port.try_into().ok()?));

        let listed = |addresses: fn(&RelayAddresses) -> &Vec<String>| -> Vec<HostPort> {
            let mut all = Vec::from_iter(relays.iter().flat_map(addresses).filter_map(|it| it.parse().ok()));
            // Many of the networks that a phone passes through have no IPv6.
            all.sort_by_key(|address: &HostPort| address.as_str().starts_with('['));
            all
        };
        let node_port = port.and_then(|port| port.node_port?.try_into().ok());
        let nodes = listed(|relay| &relay.nodes);
        let of_nodes = nodes.iter().filter_map(|node| HostPort::join(node.parts().0, node_port?)).collect();
        Self {
            stable: given.map_or_else(|| balanced.collect(), |given| vec![given.clone()]),
            of_nodes,
            of_relays: listed(|relay| &relay.own),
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

    /// Returns whether the address has the node port, and none is better. Any node passes that port on, whether or not it has
    /// a relay, and which nodes exist is not known here.
    pub fn is_on_node_port(&self, address: &HostPort) -> bool {
        self.stable.is_empty() && self.of_nodes.iter().any(|shared| shared.parts().1 == address.parts().1)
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn outcome(given: Option<&str>, service: Value, former: Option<&str>) -> String {
        let relay = |host: u8| {
            let spec = json!({"addresses": [format!("[fd00::{host}]:1"), format!("10.0.0.{host}:1")], "internalAddresses": ["10.1.0.1:1"], "sharedAddresses": [format!("10.0.0.{host}:2")]});
            from_value::<Relay>(json!({"metadata": {"name": host.to_string()}, "spec": spec})).unwrap()
        };
        let (given, service) =
            (given.map(|given| given.parse().unwrap()), from_value::<Option<Service>>(service).unwrap());
        let endpoints =
            Endpoints::find(given.as_ref(), service.as_ref(), &[1, 2].map(|host| RelayAddresses::of(&relay(host))));
        match endpoints.choose(former) {
            Ok(address) => format!("{address} {}", endpoints.weakness(address).map_or("Stable", |problem| problem.0)),
            Err((reason, _)) => reason.to_owned(),
        }
    }

    #[test]
    fn the_address_that_lasts_longest_is_chosen_and_a_file_keeps_one_that_is_as_good() {
        let service = |kind: &str, ingress: Value| {
            let ports = json!([{"port": 4, "nodePort": 2}, {"port": 5, "nodePort": 3, "protocol": "UDP"}]);
            json!({"metadata": {"name": "s"}, "spec": {"type": kind, "ports": ports}, "status": {"loadBalancer": {"ingress": ingress}}})
        };
        for (given, service, former, expected) in [
            (None, Value::Null, None, "10.0.0.1:1 OneRelay"),
            (None, service("NodePort", json!([])), Some("10.0.0.2:1"), "10.0.0.1:3 NodeAddress"),
            (None, service("NodePort", json!([])), Some("10.0.0.2:3"), "10.0.0.2:3 NodeAddress"),
            (None, service("LoadBalancer", json!([])), None, "NoEndpoint"),
            (None, service("LoadBalancer", json!([{"ip": "fd00::9"}])), Some("10.0.0.2:3"), "[fd00::9]:5 Stable"),
            (Some("vpn.test:3"), service("LoadBalancer", json!([])), None, "vpn.test:3 Stable"),
            (Some("10.0.0.2:3"), service("NodePort", json!([])), None, "10.0.0.2:3 NodeAddress"),
        ] {
            assert_eq!(outcome(given, service, former), expected);
        }
    }
}
