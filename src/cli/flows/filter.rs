//! Picks flow events by the words that people know their ends by. It does no I/O.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use kube::ResourceExt;
use vpc_api::service::VPCService;
use vpc_protocol::{
    access::{ICMP, protocol_name},
    audit::{End, Flow, Verdict},
};
use vpc_types::credential::NETWORK_TOKEN;

use super::event::{Body, Event};
use crate::reach::Destination;

#[derive(Default)]
pub struct Filter {
    pub network: Option<String>,
    pub only_denied: bool,
    from: Option<String>,
    to: Option<String>,
    /// The networks and names of the services that `to` is a virtual IP or a DNS name of.
    services: Vec<(String, String)>,
    port: Option<u16>,
    protocol: Option<&'static str>,
}

impl Filter {
    pub fn new(from: Option<&str>, to: Option<&str>, services: &[VPCService]) -> anyhow::Result<Self> {
        let (from, mut this) = (from.map(str::trim), Self::default());
        let to = to.map(|to| this.take_port(to.trim())).transpose()?.flatten();
        for word in from.iter().chain(&to) {
            ensure!(!word.is_empty() && !word.starts_with('='), "{word:?} is no name, address or KEY=VALUE");
        }
        let is_named = |service: &&VPCService| {
            let name = service.status.as_ref().and_then(|status| status.dns_name.as_deref()).unwrap_or_default();
            to.is_some_and(|to| extends(name, to) || service.vips().any(|vip| to.parse() == Ok(vip)))
        };
        this.services = services.iter().filter(is_named).map(|it| (it.network().to_owned(), it.name_any())).collect();
        Ok(Self { from: from.map(str::to_owned), to: to.map(str::to_owned), ..this })
    }

    /// Returns what is left of `word`. A port without a protocol stands for every protocol.
    fn take_port<'a>(&mut self, word: &'a str) -> anyhow::Result<Option<&'a str>> {
        let is_number = word.starts_with(|first: char| first.is_ascii_digit()) && !word.contains(['.', ':']);
        let is_port = is_number && word.split('/').next().is_some_and(|port| port.parse::<u64>().is_ok());
        let (host, port) = match word.rsplit_once(':') {
            _ if is_port => ("", word),
            Some(parts) if range_of(word).is_none() && !word.ends_with(']') => parts,
            _ => return Ok(Some(word.trim_matches(['[', ']']))),
        };
        let parsed = format!("host:{port}").parse::<Destination>().ok();
        let parsed = parsed.with_context(|| format!("{port:?} is no port, such as 443, 53/udp or icmp"))?;
        self.port = (parsed.protocol != ICMP).then_some(parsed.port);
        self.protocol = protocol_name(parsed.protocol).filter(|_| port.parse::<u16>().is_err());
        Ok(Some(host.trim_matches(['[', ']'])).filter(|host| !host.is_empty()))
    }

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
                || self.services.iter().any(|(network, name)| *network == flow.network && flow.services.contains(name))
                || flow.via.iter().chain([&flow.to]).any(|end| goes_by(end, word))
        };
        self.network.as_ref().is_none_or(|network| *network == flow.network)
            && (!self.only_denied || flow.verdict == Verdict::Denied)
            && self.port.is_none_or(|port| flow.to.port == Some(port))
            && self.protocol.is_none_or(|protocol| flow.protocol.as_deref() == Some(protocol))
            && self.from.as_deref().is_none_or(|word| goes_by(&flow.from, word))
            && self.to.as_deref().is_none_or(leads_to)
    }
}

fn goes_by(end: &End, word: &str) -> bool {
    let identity = end.identity.clone().unwrap_or_default();
    // The network's token is named after the network, which is no name of its holder.
    let credential = identity.credential.filter(|it| it.kind != NETWORK_TOKEN).map(|credential| credential.name);
    let key = identity.key.map(|key| key.instance());
    let mut exact = [&identity.user, &identity.pod, &credential, &key, &end.pod, &end.host].into_iter().flatten();
    // A member's name may be given by its start, or with the network's domain.
    let is_name = |name: &String| extends(name, word) || extends(word, name);
    exact.any(|name| name.eq_ignore_ascii_case(word))
        || end.unverified.iter().flat_map(|claimed| &claimed.name).any(is_name)
        || range_of(word).zip(end.address).is_some_and(|(range, address)| range.contains(&address))
        || word.split_once('=').is_some_and(|(key, value)| end.labels.get(key).is_some_and(|own| own == value))
}

/// Returns whether `name` is `start`, or `start` with further labels.
fn extends(name: &str, start: &str) -> bool {
    let [name, start] = [name, start].map(|it| format!("{}.", it.trim_end_matches('.').to_ascii_lowercase()));
    name.starts_with(&start)
}

fn range_of(word: &str) -> Option<IpNet> {
    word.parse().ok().or_else(|| word.parse::<IpAddr>().ok().map(IpNet::from))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::flows::event::tests::flow;

    #[test]
    fn an_end_is_found_by_any_of_its_names_and_a_malformed_word_is_refused() {
        let person = flow(json!({"from": {"identity": {"user": "Ann@example.com"}}}));
        let spec = json!({"networkRef": {"name": "red"}, "selector": {}});
        let service = json!({"metadata": {"name": "db"}, "spec": spec, "status": {"dnsName": "db.red.vpc.internal", "vips": ["198.19.9.9"]}});
        let services = [from_value(service).unwrap()];
        let admits = |from, to| Filter::new(from, to, &services).ok().map(|filter| filter.admits_flow(&person));
        let from: [(_, &[_]); 3] = [
            (Some(true), &["ann@example.com", " admin", "admin.member.red.vpc.internal.", "198.19.0.0/24", "team=a"]),
            (Some(false), &["ann", "adm", "red", "db", "198.19.0.20", "team=b"]),
            (None, &["", "="]),
        ];
        let to: [(_, &[_]); 4] = [
            (Some(true), &["db", "DB:5432", ":5432", "5432", "5432/tcp", "fd00::3", "fd00::/64", "[fd00::3]:5432"]),
            (Some(true), &["db.red.vpc.internal", "db.red.vpc.internal:5432", "198.19.9.9"]),
            (Some(false), &["db:80", "admin", "d", ":icmp", "db:5432/udp", "db.blue.vpc.internal", "1st"]),
            (None, &["", "db:99999", "db:abc", "db:", "99999"]),
        ];
        for (outcome, word) in from.iter().flat_map(|(outcome, words)| words.iter().map(move |word| (outcome, *word))) {
            assert_eq!(admits(Some(word), None), *outcome, "from {word}");
        }
        for (outcome, word) in to.iter().flat_map(|(outcome, words)| words.iter().map(move |word| (outcome, *word))) {
            assert_eq!(admits(None, Some(word)), *outcome, "to {word}");
        }
    }
}
