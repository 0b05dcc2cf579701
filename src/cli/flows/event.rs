//! Names and filters the events that relays give. It does no I/O.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use vpc_command_line::output::list;
use vpc_protocol::audit::{End, Flow, Gap, Verdict};
use vpc_types::{
    credential::{DEVICE, NETWORK_TOKEN, TUNNEL_NODE},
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

#[derive(Default)]
pub struct Filter {
    pub network: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub only_denied: bool,
}

impl Filter {
    /// A gap passes whatever is asked for, since it may hide a match.
    pub fn admits(&self, event: &Event) -> bool {
        match &event.body {
            Body::Flow(flow) => self.admits_flow(flow),
            Body::Gap(gap) => self.network.as_ref().zip(gap.network.as_ref()).is_none_or(|(one, other)| one == other),
        }
    }

    pub fn admits_flow(&self, flow: &Flow) -> bool {
        let leads_to = |word: &str| {
            flow.services.iter().any(|service| service.eq_ignore_ascii_case(word))
                || flow.via.iter().chain([&flow.to]).any(|end| goes_by(end, word))
        };
        let leads_to_port = |word: &str| {
            let (host, port) = word.rsplit_once(':')?;
            Some(
                flow.to.port == Some(port.parse().ok()?)
                    && (host.is_empty() || leads_to(host.trim_matches(['[', ']']))),
            )
        };
        self.network.as_ref().is_none_or(|network| *network == flow.network)
            && (!self.only_denied || flow.verdict == Verdict::Denied)
            && self.from.as_deref().map(str::trim).is_none_or(|word| goes_by(&flow.from, word))
            && self.to.as_deref().map(str::trim).is_none_or(|word| leads_to(word) || leads_to_port(word) == Some(true))
    }
}

fn goes_by(end: &End, word: &str) -> bool {
    let identity = end.identity.clone().unwrap_or_default();
    // The network's token is named after the network, which is no name of its holder.
    let credential = identity.credential.filter(|it| it.kind != NETWORK_TOKEN).map(|credential| credential.name);
    let key = identity.key.map(|key| key.instance());
    let mut exact = [&identity.user, &identity.pod, &credential, &key, &end.pod, &end.host].into_iter().flatten();
    let word_with_dot = format!("{}.", word.trim_end_matches('.').to_ascii_lowercase());
    // A member's name may be given by its start, or with the network's domain.
    let is_name = |name: &String| {
        format!("{name}.").starts_with(&word_with_dot) || word_with_dot.starts_with(&format!("{name}."))
    };
    exact.any(|name| name.eq_ignore_ascii_case(word))
        || end.unverified.iter().flat_map(|claimed| &claimed.name).any(is_name)
        || word.parse().is_ok_and(|address| end.address == Some(address))
        || word.split_once('=').is_some_and(|(key, value)| end.labels.get(key).is_some_and(|own| own == value))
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
            "identity": {"key": vpc_types::key::PublicKey([2; 32]), "credential": {"kind": NETWORK_TOKEN, "name": "red"}},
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
    fn an_end_is_found_by_any_of_its_names_and_shown_by_the_verified_one() {
        let (token, person) = (flow(json!({})), flow(json!({"from": {"identity": {"user": "Ann@example.com"}}})));
        assert_eq!([name_of(&token.from), name_of(&person.from)], ["\"admin\" at 198.19.0.2", "Ann@example.com"]);
        let from = |word: &str| Filter { from: Some(word.to_owned()), ..Filter::default() }.admits_flow(&person);
        assert!(
            ["ann@example.com", " admin", "admin.member.red.vpc.internal.", "198.19.0.2", "team=a"]
                .into_iter()
                .all(from)
        );
        assert!(!["ann", "adm", "red", "db", "198.19.0.20", "team=b", ""].into_iter().any(from));
        let to = |word: &str| Filter { to: Some(word.to_owned()), ..Filter::default() }.admits_flow(&person);
        assert!(["db", "DB:5432", ":5432", "fd00::3", "[fd00::3]:5432"].into_iter().all(to));
        assert!(!["db:80", "admin", "d"].into_iter().any(to));
    }
}
