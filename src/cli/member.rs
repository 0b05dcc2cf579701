//! Groups Tunnels into one summary per member. It does no I/O.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ObjectMeta};
use vpc_api::{
    device::VPCDevice,
    tunnel::{Identity, Tunnel, TunnelSpec, TunnelStatus},
    user::is_same_name,
};
use vpc_policy::{PolicySet, Profile};
use vpc_types::{
    address::base_address,
    closed_port::ClosedPort,
    credential::{DEVICE, SERVICE_ACCOUNT, TUNNEL_NODE},
    domain::DomainPattern,
    labels::{self, Labels},
    names::NODE_SUBDOMAIN,
};

use super::problem::{Health, Problem};

pub const RELAY_DOWN: &str = "RelayDown";
const NOT_CONNECTED: &str = "NotConnected";

pub struct MemberSummary {
    /// The member's DNS name without the network's domain, or else its Tunnel's name.
    pub name: String,
    pub network: String,
    pub addresses: Vec<IpAddr>,
    pub routes: Vec<IpNet>,
    pub domains: Vec<DomainPattern>,
    /// The problems that keep the member from being an endpoint of any service.
    pub problems: Vec<Problem>,
    /// The member's Tunnels (at least one). The first is the usable one with the most recent state.
    pub tunnels: Vec<Tunnel>,
}

/// A pod's state, determined in the same way as by the manager.
#[derive(Clone, Copy)]
pub struct PodState {
    ready: bool,
    terminating: bool,
}

impl PodState {
    pub fn of(pod: &Pod) -> Self {
        let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let ready = conditions.any(|condition| condition.type_ == "ContainersReady" && condition.status == "True");
        Self { ready, terminating: pod.metadata.deletion_timestamp.is_some() }
    }
}

/// Returns the members, sorted by name. `pods` is keyed by UID; if it is `None`, pod state is not checked.
pub fn members(tunnels: Vec<Tunnel>, pods: Option<&HashMap<String, PodState>>) -> Vec<MemberSummary> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for tunnel in tunnels {
        let instance = tunnel.labels().get(labels::AGENT_INSTANCE).cloned().ok_or_else(|| tunnel.name_any());
        let network = tunnel.network().unwrap_or(&tunnel.spec.network_ref.name).to_owned();
        grouped.entry((network, instance)).or_default().push(tunnel);
    }
    let mut members: Vec<_> =
        grouped.into_iter().map(|((network, _), tunnels)| MemberSummary::new(network, tunnels, pods)).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members
}

impl MemberSummary {
    fn new(network: String, mut tunnels: Vec<Tunnel>, pods: Option<&HashMap<String, PodState>>) -> Self {
        tunnels.sort_by_key(|tunnel| {
            let generation = tunnel.status.as_ref().and_then(|status| status.state_generation);
            Reverse((
                tunnel.relay().is_some() && !addresses_of(tunnel).is_empty(),
                generation,
                tunnel.creation_timestamp(),
            ))
        });
        let best = &tunnels[0];
        let routes = best.status.iter().flat_map(|status| &status.advertised_routes);
        Self {
            name: best.dns_names().into_iter().next().unwrap_or_else(|| best.name_any()),
            network,
            addresses: addresses_of(best),
            routes: routes.filter_map(|route| route.parse().ok()).collect(),
            domains: best.domains(),
            problems: problems_of(best, pods),
            tunnels,
        }
    }

    /// Describes a device that is not connected as the member that it would be. Its Tunnel is made up, and has no name.
    pub fn of_absent(device: &VPCDevice) -> Self {
        let name = device.name_any();
        let identity = Identity { kind: DEVICE.to_owned(), issuer: name.clone(), name, user: None, user_ref: None };
        let addresses = device.status.iter().flat_map(|status| status.addresses.clone()).collect();
        let tunnel = Tunnel {
            metadata: ObjectMeta { labels: Some(device.member_labels()), ..ObjectMeta::default() },
            spec: TunnelSpec { identity: Some(identity), ..TunnelSpec::default() },
            status: Some(TunnelStatus { addresses, ..TunnelStatus::default() }),
        };
        let Health { ready, problems } = Health::of(device);
        let cause = problems.first().filter(|_| !ready).map_or("turn its tunnel on".to_owned(), Problem::text);
        let problems = vec![Problem::new(NOT_CONNECTED, format!("the device is not connected: {cause}"))];
        Self { problems, ..Self::new(device.network().to_owned(), vec![tunnel], None) }
    }

    /// Returns the problem of a device that is not connected.
    pub fn absence(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.reason == NOT_CONNECTED)
    }

    pub fn labels(&self) -> &Labels {
        self.tunnels[0].labels()
    }

    pub fn profile(&self, policy_set: &PolicySet) -> Profile {
        policy_set.profile_with_domains(&self.tunnels[0].policy_labels(), &self.routes, &self.domains)
    }

    /// Returns the labels without those that relays add to every member.
    pub fn own_labels(&self) -> Labels {
        self.labels()
            .clone()
            .into_iter()
            .filter(|(key, _)| labels::reserved_domain(key).is_none() || key == labels::ROLE)
            .collect()
    }

    /// Returns the person or job that the member belongs to, if that is recorded.
    pub fn user(&self) -> Option<&str> {
        self.tunnels[0].spec.identity.as_ref()?.user.as_deref()
    }

    pub fn relays(&self) -> BTreeSet<&str> {
        self.tunnels.iter().filter_map(Tunnel::relay).collect()
    }

    pub fn has_no_running_relay(&self) -> bool {
        self.problems.iter().any(|problem| problem.reason == RELAY_DOWN)
    }

    pub fn is_gateway(&self) -> bool {
        labels::is_gateway(self.labels())
    }

    /// Returns whether the member is a Kubernetes node, which accepts no connections.
    pub fn is_node(&self) -> bool {
        self.tunnels[0].status.as_ref().is_some_and(|status| status.cluster_node)
    }

    /// Returns the node's name, if the member is a Kubernetes node.
    pub fn tunnel_node(&self) -> Option<&str> {
        self.tunnels[0].spec.node_name.as_deref().filter(|_| self.is_node())
    }

    /// Returns whether the member joined with this pod's identity.
    pub fn is_pod(&self, namespace: &str, name: &str) -> bool {
        let identity = self.tunnels[0].spec.identity.as_ref();
        let account = self.issuer(SERVICE_ACCOUNT).and_then(|account| account.split_once('/'));
        account.is_some_and(|(own, _)| own == namespace) && identity.is_some_and(|identity| identity.name == name)
    }

    pub fn closed_port(&self, protocol: &str, port: u16) -> Option<&ClosedPort> {
        let closed = &self.tunnels[0].status.as_ref()?.closed_ports;
        closed.iter().find(|closed| closed.protocol == protocol && closed.port == port)
    }

    /// Returns the issuer of the member's credential, if the credential is of this kind.
    pub fn issuer(&self, kind: &str) -> Option<&str> {
        self.tunnels[0]
            .spec
            .identity
            .as_ref()
            .filter(|identity| identity.kind == kind)
            .map(|identity| identity.issuer.as_str())
    }

    /// Returns whether `word` identifies this member. The caller must strip the network's domain first.
    pub fn goes_by(&self, word: &str) -> bool {
        let is_node = |node: &str| word.strip_suffix(&format!(".{NODE_SUBDOMAIN}")).unwrap_or(word) == node;
        self.name == word
            || self.user().is_some_and(|user| is_same_name(user, word))
            || self.name.strip_prefix(word).is_some_and(|rest| rest.starts_with('.'))
            || self.issuer(TUNNEL_NODE).is_some_and(is_node)
            || self.tunnels.iter().any(|tunnel| tunnel.name_any() == word)
            || word.parse().is_ok_and(|address: IpAddr| self.addresses.contains(&address))
    }
}

/// Returns a member's name as a report shows it, with its user.
pub fn with_user(name: &str, user: Option<&String>) -> String {
    user.map_or(name.to_owned(), |user| format!("{name} (user {user})"))
}

pub fn pairs(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn addresses_of(tunnel: &Tunnel) -> Vec<IpAddr> {
    tunnel.status.iter().flat_map(|status| &status.addresses).filter_map(|text| base_address(text)).collect()
}

fn problems_of(tunnel: &Tunnel, pods: Option<&HashMap<String, PodState>>) -> Vec<Problem> {
    let status = tunnel.status.clone().unwrap_or_default();
    let unready = match &tunnel.spec.identity {
        Some(identity) if identity.kind == DEVICE => "the device has stopped answering its gateway",
        _ => "its --health-check fails",
    };
    let of_tunnel = [
        (
            tunnel.network().is_none(),
            "NoNetworkLabel",
            "its Tunnel lacks the label vpc.apoxy.dev/network: restart its agent",
        ),
        (tunnel.relay().is_none(), "NoRelay", "its Tunnel has no spec.relayRef: restart its agent"),
        (
            addresses_of(tunnel).is_empty(),
            "NoAddresses",
            "its packets do not get through yet: run `vpc-dataplane status` there",
        ),
        (status.ready == Some(false) && !status.cluster_node, "NotReady", unready),
        (status.terminating == Some(true), "Terminating", "its agent is shutting down"),
    ];
    let of_pod = tunnel.spec.pod_ref.as_ref().zip(pods).and_then(|(pod, pods)| {
        let (reason, state) = match pods.get(&pod.uid) {
            None => ("PodGone", "is gone"),
            Some(PodState { terminating: true, .. }) => ("PodTerminating", "is being deleted"),
            Some(PodState { ready: false, .. }) => ("PodNotReady", "has a container that is not ready"),
            Some(_) => return None,
        };
        Some(Problem::new(reason, format!("its pod {} {state}", pod.key())))
    });
    let found =
        of_tunnel.into_iter().filter(|(holds, ..)| *holds).map(|(_, reason, message)| Problem::new(reason, message));
    found.chain(of_pod).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::snapshot::tests::tunnel;

    #[test]
    fn a_members_tunnels_count_once_and_the_latest_with_addresses_speaks_for_it() {
        let at = |relay, status| tunnel("a", "web", json!({"spec": {"relayRef": {"name": relay}}, "status": status}));
        let tunnels = vec![
            at("dead", json!({"stateGeneration": 1, "ready": false})),
            at("live", json!({"stateGeneration": 2})),
            at("new", json!({"stateGeneration": 3, "addresses": null})),
        ];
        let [member] = &members(tunnels, None)[..] else { panic!("not one member") };
        assert_eq!((member.relays().len(), member.problems.len()), (3, 0));
    }

    #[test]
    fn a_member_goes_by_its_names_and_its_address() {
        let identity = json!({"spec": {"identity": {"kind": TUNNEL_NODE, "issuer": "db", "name": "vm"}}});
        let member = &members(vec![tunnel("t", "web", identity)], None)[0];
        for word in ["vm.db.node", "vm.db", "vm", "db", "db.node", "t", "198.19.0.2"] {
            assert!(member.goes_by(word), "{word}");
        }
        for word in ["", "v", "node", "vm.member", "198.19.0.3"] {
            assert!(!member.goes_by(word), "{word}");
        }
    }
}
