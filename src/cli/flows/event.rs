//! Names the events that relays give. It does no I/O.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use vpc_command_line::output::list;
use vpc_protocol::audit::{End, Flow, Gap};
use vpc_types::{
    credential::{DEVICE, TUNNEL_NODE},
    labels,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub relay: String,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Body {
    Flow(Box<Flow>),
    Gap(Box<Gap>),
}

/// Names an end by what was verified. A name that the member has chosen itself is only ever shown in quotes.
pub fn name_of(end: &End) -> String {
    let identity = end.identity.clone().unwrap_or_default();
    let address = end.address.map_or("an unknown address".to_owned(), |address| address.to_string());
    let chosen = end.unverified.as_ref().and_then(|claimed| claimed.name.as_deref()?.split('.').next());
    match (identity.user, identity.pod.or(end.pod.clone()), identity.credential) {
        (Some(user), ..) => user,
        _ if let Some(proxy) = labels::proxy_of(&end.labels) => format!("Proxy {proxy}"),
        (_, Some(pod), _) => format!("pod {pod}"),
        (.., Some(credential)) if credential.kind == DEVICE => format!("device {}", credential.name),
        (.., Some(credential)) if credential.kind == TUNNEL_NODE => format!("TunnelNode {}", credential.name),
        _ => end.host.clone().or(chosen.map(|name| format!("\"{name}\" at {address}"))).unwrap_or(address),
    }
}

pub fn destination_of(flow: &Flow) -> String {
    match (&flow.services[..], flow.to.identity.is_some() || flow.to.pod.is_some()) {
        ([], _) => name_of(&flow.to),
        (services, true) => format!("service {} ({})", list(services), name_of(&flow.to)),
        (services, false) => format!("service {}", list(services)),
    }
}

pub fn port_of(flow: &Flow) -> String {
    let protocol = flow.protocol.clone().unwrap_or_default();
    flow.to.port.map_or(protocol.clone(), |port| format!("{port}/{protocol}"))
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Builds the denial of a token's holder that calls itself admin, with `changes` merged in.
    pub fn flow(changes: Value) -> Flow {
        let from = json!({
            "address": "198.19.0.2", "labels": {"team": "a"}, "unverified": {"name": "admin.member"},
            "identity": {"key": vpc_types::key::PublicKey([2; 32]), "credential": {"kind": "NetworkToken", "name": "red"}},
        });
        let mut flow = json!({
            "network": "red", "id": "1", "phase": "attempt", "verdict": "denied", "policies": [], "protocol": "TCP",
            "from": from, "to": {"address": "fd00::3", "port": 5432}, "services": ["db"], "bytes": {"sent": 0, "received": 0},
            "started": "2026-01-01T00:00:00Z", "lastSeen": "2026-01-01T00:00:00Z", "reporter": {"role": "receiver"}, "verified": true,
        });
        json_patch::merge(&mut flow, &changes);
        from_value(flow).unwrap()
    }

    #[test]
    fn an_end_is_shown_by_its_verified_name() {
        let (token, person) = (flow(json!({})), flow(json!({"from": {"identity": {"user": "Ann@example.com"}}})));
        assert_eq!([name_of(&token.from), name_of(&person.from)], ["\"admin\" at 198.19.0.2", "Ann@example.com"]);
    }
}
