//! Builds the rules that tell which of a node's forwarded packets come from its own pods. It does no I/O.
//!
//! The rules match on the input interface, since any machine on the node's LAN can forge a source address.

use vpc_platform::linux::{
    filter::nftables::terms::{Rule, Step, Verdict},
    network::topology::{Interface, Topology},
};
use vpc_service_proxy::{Locality, PodSources};
use vpc_types::transport::Family;

/// The kinds of interface with which CNI plugins connect pods.
const POD_KINDS: [&str; 3] = ["veth", "bridge", "netkit"];

/// Returns rules that accept the pods' packets. They name no single pod's interface, so a new pod needs no new rule.
pub fn admit(family: Family, node: &Locality, host: &Topology) -> Vec<Rule> {
    let accept = Step::Then(Verdict::Accept);
    let ranges = match &node.pods {
        _ if node.node.is_empty() => return Vec::new(),
        PodSources::Interface(pattern) => return vec![vec![Step::FromInterface(pattern.clone()), accept]],
        PodSources::Ranges(ranges) => ranges.iter().filter(|range| family.has(range.addr())),
    };
    let mut sources: Vec<_> = ranges.map(|range| Some(Step::From(*range))).collect();
    if sources.is_empty() {
        sources.push(None);
    }
    let uplinks = host.interfaces.iter().filter(|interface| is_uplink(interface, node, host));
    let refusals = uplinks.map(|uplink| vec![Step::FromInterface(uplink.name.clone()), Step::Then(Verdict::Drop)]);
    let admissions = POD_KINDS.into_iter().flat_map(|kind| {
        let rule = move |source: &Option<Step>| [Step::FromKind(kind)].into_iter().chain(source.clone());
        sources.iter().map(rule).map(|tests| tests.chain([accept.clone()]).collect())
    });
    refusals.chain(admissions).collect()
}

/// Returns whether the interface leads to other machines, whatever its kind.
fn is_uplink(interface: &Interface, node: &Locality, host: &Topology) -> bool {
    let mut routes = host.routes.iter().filter(|route| route.interfaces.contains(&interface.index));
    interface.bridges_to_outside
        || interface.addresses.iter().any(|own| node.node_addresses.contains(&own.addr()))
        || routes.any(|route| route.has_gateway || route.is_catch_all())
}

#[cfg(test)]
mod tests {
    use vpc_platform::routes::{Origin, Route};

    use super::*;

    fn route(range: &str, origin: Origin) -> Route {
        Route::new(range.parse().unwrap(), origin, 2)
    }

    #[test]
    fn an_interface_with_a_gateway_the_nodes_address_or_a_physical_port_admits_nobody() {
        let named = |index, name: &str| Interface { index, name: name.into(), ..Interface::default() };
        let interfaces = vec![
            named(2, "routed"),
            Interface { addresses: vec!["10.0.0.5/24".parse().unwrap()], ..named(3, "addressed") },
            Interface { bridges_to_outside: true, ..named(4, "br0") },
            named(5, "cni0"),
        ];
        let host =
            Topology { interfaces, routes: vec![route("10.244.2.0/24", Origin::Configured)], ..Topology::default() };
        let node = Locality { node: "a".into(), node_addresses: vec![[10, 0, 0, 5].into()], ..Locality::default() };
        let rules = admit(Family::V4, &node, &host);
        let refused = ["routed", "addressed", "br0"].map(|name| Step::FromInterface(name.into()));
        let expected: Vec<_> = refused.into_iter().chain(POD_KINDS.map(Step::FromKind)).collect();
        assert_eq!(rules.iter().map(|rule| rule[0].clone()).collect::<Vec<_>>(), expected);
        assert!(admit(Family::V4, &Locality::default(), &host).is_empty(), "nothing is known of the Node yet");
    }
}
