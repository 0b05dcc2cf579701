//! Computes a TunnelNode's status, and whether its TTL has expired. It does no I/O.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use kube::ResourceExt;
use vpc_api::{
    condition::{self, CONNECTED, Condition, Conditioned, FIELDS_IGNORED, READY},
    network::Credentials,
    tunnel::Tunnel,
    tunnel_node::{Agent, MAX_LISTED_AGENTS, TunnelNode, TunnelNodeStatus},
};
use vpc_command_line::flags::parse_duration;
use vpc_types::{address::base_address, labels};

const NEVER_CONNECTED: &str = "NeverConnected";

pub struct Facts<'a> {
    pub network_exists: bool,
    pub network_allows_egress: bool,
    pub relay_addresses: Vec<String>,
    pub credentials: Option<Credentials>,
    pub can_issue: bool,
    /// Whether any agent is enrolled. This comes from the AddressClaims, so it survives a lost status.
    pub has_enrolled: bool,
    pub tunnels: Vec<&'a Tunnel>,
    pub grace: Duration,
    pub observed: Duration,
    pub wall_clock: i64,
}

/// When each agent, and when the last of all agents, disconnected. Times are on the `ObservedClock`.
#[derive(Default)]
pub struct Timers {
    agents: HashMap<String, Duration>,
    everyone: Option<Duration>,
}

pub struct Plan {
    pub status: TunnelNodeStatus,
    pub collect: bool,
    pub recheck: Option<Duration>,
}

pub fn plan(node: &TunnelNode, facts: Facts, timers: &mut Timers, now: &str) -> Plan {
    let mut waits = Vec::new();
    let mut is_over = |since: Duration, limit: Duration| {
        let left = limit.saturating_sub(facts.observed.saturating_sub(since));
        waits.extend(Some(left).filter(|left| !left.is_zero()));
        left.is_zero()
    };

    let mut agents = live_agents(node, &facts.tunnels);
    let is_connected = !agents.is_empty();
    let mut listed: HashSet<_> = agents.iter().map(|agent| agent.name.clone()).collect();
    let earlier = std::mem::take(&mut timers.agents);
    for absent in node.agents().iter().filter(|agent| listed.insert(agent.name.clone())) {
        let since = earlier.get(&absent.name).copied().unwrap_or(facts.observed);
        timers.agents.insert(absent.name.clone(), since);
        if !is_over(since, facts.grace) {
            agents.push(absent.clone());
        }
    }
    agents.sort_by(|a, b| (&a.name, &a.agent_address).cmp(&(&b.name, &b.agent_address)));
    agents.truncate(MAX_LISTED_AGENTS);

    let was_connected = condition::find(node.conditions(), CONNECTED).is_some_and(|old| old.reason != NEVER_CONNECTED);
    let has_connected = is_connected
        || was_connected
        || facts.has_enrolled && node.conditions().is_empty()
        || !node.agents().is_empty();
    let is_deserted = has_connected && (facts.tunnels.is_empty() || !facts.network_exists);
    timers.everyone = is_deserted.then(|| timers.everyone.unwrap_or(facts.observed));
    let ttl = node.spec.ttl_after_disconnect.as_deref().and_then(|ttl| parse_duration(ttl).ok());
    let collect = timers.everyone.zip(ttl).is_some_and(|(since, ttl)| is_over(since, ttl));

    let expires_in = node.spec.expires_at.as_ref().map(|time| time.0.as_second() - facts.wall_clock);
    waits.extend(expires_in.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds as u64)));
    let mut conditions = vec![
        ready(node, &facts, expires_in.is_some_and(|seconds| seconds <= 0)),
        match (is_connected, has_connected) {
            (true, _) => Condition::new(CONNECTED, true, "AgentsConnected", "at least one agent is connected"),
            (false, true) => Condition::new(CONNECTED, false, "Disconnected", "all its agents have left"),
            (false, false) => Condition::new(CONNECTED, false, NEVER_CONNECTED, "no agent has joined yet"),
        },
    ];
    if node.spec.egress_gateway.as_ref().is_some_and(|gateway| gateway.enabled) && !facts.network_allows_egress {
        let message = "spec.egressGateway acts only in a VPCNetwork whose own egressGateway.enabled is true";
        conditions.push(Condition::new(FIELDS_IGNORED, true, "EgressOff", message));
    }
    let conditions = condition::merge(node.conditions(), conditions, node.metadata.generation, now);
    let status = TunnelNodeStatus {
        addresses: facts.relay_addresses,
        credentials: facts.credentials,
        agents,
        conditions,
        ..TunnelNodeStatus::default()
    };
    Plan { status, collect, recheck: waits.into_iter().min() }
}

fn ready(node: &TunnelNode, facts: &Facts, has_expired: bool) -> Condition {
    let (reason, message) = match node.network() {
        _ if !facts.can_issue => return Condition::credential_unavailable(),
        _ if has_expired => ("Expired", "spec.expiresAt has passed".to_owned()),
        None => ("NoNetwork", "joins are refused: set spec.networkRef".to_owned()),
        Some(network) if !facts.network_exists => return Condition::network_not_found(READY, network),
        Some(_) => return Condition::new(READY, true, "Provisioned", "its agents can join"),
    };
    Condition::new(READY, false, reason, message)
}

/// Returns one entry for each connected member, however many relays it is connected to.
fn live_agents(node: &TunnelNode, tunnels: &[&Tunnel]) -> Vec<Agent> {
    let mut tunnels = tunnels.to_vec();
    tunnels.sort_by_key(|tunnel| tunnel.creation_timestamp());
    let mut seen = HashSet::new();
    let agent = |tunnel: &Tunnel| {
        let mut addresses =
            tunnel.status.as_ref()?.addresses.iter().filter_map(|text| Some(base_address(text)?.to_string()));
        let (name, first) = (tunnel.spec.identity.as_ref()?.name.clone(), addresses.next()?);
        let declared = tunnel.labels().clone().into_iter().filter(|(key, _)| labels::reserved_domain(key).is_none());
        seen.insert(first.clone()).then(|| Agent {
            connected_at: tunnel.creation_timestamp(),
            private_address: node
                .agents()
                .iter()
                .find(|old| old.name == name)
                .and_then(|old| old.private_address.clone()),
            agent_address: Some(first),
            agent_addresses: addresses.collect(),
            labels: declared.collect(),
            name,
        })
    };
    tunnels.into_iter().filter_map(agent).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Each step is the observed second, whether an agent is connected, and whether the network exists. Each result
    /// is the number of entries, and whether the TunnelNode is collected.
    fn run<const N: usize>(steps: [(u64, bool, bool); N]) -> [(usize, bool); N] {
        let spec = json!({"networkRef": {"name": "red"}, "ttlAfterDisconnect": "100s"});
        let mut node: TunnelNode = from_value(json!({"metadata": {"name": "n"}, "spec": spec})).unwrap();
        let spec = json!({"networkRef": {"name": "red"}, "identity": {"kind": "TunnelNode", "name": "a"}});
        let tunnel: Tunnel =
            from_value(json!({"metadata": {}, "spec": spec, "status": {"addresses": ["fd00::/96"]}})).unwrap();
        let mut timers = Timers::default();
        steps.map(|(second, connected, network_exists)| {
            let facts = Facts {
                network_exists,
                network_allows_egress: false,
                relay_addresses: vec![],
                credentials: None,
                can_issue: true,
                has_enrolled: false,
                tunnels: if connected { vec![&tunnel, &tunnel] } else { vec![] },
                grace: Duration::from_secs(60),
                observed: Duration::from_secs(second),
                wall_clock: 0,
            };
            let Plan { status, collect, .. } = plan(&node, facts, &mut timers, "t");
            (node.status.insert(status).agents.len(), collect)
        })
    }

    #[test]
    fn an_entry_goes_after_the_grace_period_and_the_node_after_its_ttl_and_a_return_restarts_both() {
        let steps = [(0, true), (1, false), (50, true), (51, false), (110, false), (111, false), (151, false)];
        let expected = [(1, false), (1, false), (1, false), (1, false), (1, false), (0, false), (0, true)];
        assert_eq!(run(steps.map(|(second, connected)| (second, connected, true))), expected);
    }

    #[test]
    fn a_lost_network_counts_as_a_disconnection_but_not_for_one_that_never_connected() {
        assert_eq!(run([(0, true, false), (100, true, false)]), [(1, false), (1, true)]);
        assert_eq!(run([(0, false, false), (1000, false, false)]), [(0, false), (0, false)]);
    }
}
