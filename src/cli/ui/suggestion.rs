//! Writes the VPCPolicy that would allow a denied flow. It does no I/O.

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    common::NameRef,
    policy::{Ports, Source, Target, VPCPolicySpec},
    selector::Selector,
};
use vpc_command_line::output::count;
use vpc_protocol::{
    access::protocol_number,
    audit::{End, Flow},
};
use vpc_types::{
    key::seed_of,
    labels::{self, Labels},
};

use crate::snapshot::Snapshot;

/// The fields are in the order in which people write them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    api_version: &'static str,
    kind: &'static str,
    metadata: NameRef,
    spec: VPCPolicySpec,
}

/// Returns the policy, and a sentence on whom it admits.
pub fn allowing(snapshot: &Snapshot, flow: &Flow) -> anyhow::Result<(Manifest, String)> {
    let (network, is_special) = (snapshot.network(&flow.network)?, |end: &End| end.labels.contains_key(labels::ROLE));
    ensure!(
        network.is_closed(),
        "network {} allows everything by default, so no policy would change this",
        flow.network
    );
    ensure!(!is_special(&flow.from), "gateways and Proxies reach only their backends, whatever a policy says");
    let source = selector_of(&flow.from).context("the source is not a member, and policies admit only members")?;
    let protocol = flow.protocol.as_deref().filter(|name| protocol_number(name).is_some());
    ensure!(protocol.is_some() || flow.protocol.is_none(), "a policy can name only TCP, UDP, SCTP and ICMP");
    let ports = |port| Vec::from_iter(protocol.map(|name| Ports { port, end_port: None, protocol: name.to_owned() }));
    let service = snapshot.services_of(&flow.network).find(|service| flow.services.contains(&service.name_any()));
    // A service with ports admits only those, so a ping needs a rule for its members.
    let service = service.filter(|_| protocol != Some("ICMP") || flow.to.identity.is_none());
    let routed = flow.to.address.filter(|address| network.ranges().is_some_and(|ranges| !ranges.contains(*address)));
    let (name, target) = if let Some(service) = service {
        // Only a member sees the target port. A virtual IP and a Proxy's route have the service's own.
        let is_it = |port: &_| flow.to.identity.is_some() && Some(*port) == flow.to.port;
        let mapped =
            service.ports().into_iter().find(|port| is_it(&port.target_port) && Some(&*port.protocol) == protocol);
        let ports = ports(mapped.map(|port| port.port).or(flow.to.port));
        (service.name_any(), Target { service: Some(service.name_any()), ports, ..Target::default() })
    } else if let Some(host) = &flow.to.host {
        (host.clone(), Target { domain: Some(host.clone()), ports: ports(flow.to.port), ..Target::default() })
    } else if let Some(address) = routed {
        let cidr = Some(IpNet::from(address).to_string());
        (address.to_string(), Target { cidr, ports: ports(flow.to.port), ..Target::default() })
    } else if let Some(selector) = selector_of(&flow.to).filter(|_| !is_special(&flow.to)) {
        (title_of(&flow.to), Target { selector: Some(selector), ports: ports(flow.to.port), ..Target::default() })
    } else {
        bail!("nothing that a policy could name is at that address and port");
    };
    let admitted =
        snapshot.members_of(&flow.network).filter(|it| vpc_policy::selects(&source, &it.tunnels[0].policy_labels()));
    let whom = match flow.from.labels.is_empty() {
        true => "This member has no labels, so the policy admits it by its key.".to_owned(),
        false => {
            format!("It admits every member with these labels, which is {} now.", count(admitted.count(), "member"))
        }
    };
    let breadth = if target.ports.is_empty() {
        " The port is not known, so it allows all: add `ports` to narrow it."
    } else {
        ""
    };
    let network_ref = NameRef { name: flow.network.clone() };
    let spec = VPCPolicySpec { network_ref, from: vec![Source { selector: source }], to: vec![target] };
    // The hash keeps `kubectl apply` from replacing another policy, such as the suggestion for another port.
    let name = format!(
        "{}-to-{}-{:06x}",
        as_name(&title_of(&flow.from)),
        as_name(&name),
        seed_of(&serde_json::to_vec(&spec)?) >> 40
    );
    let manifest =
        Manifest { api_version: "vpc.apoxy.dev/v1alpha1", kind: "VPCPolicy", metadata: NameRef { name }, spec };
    Ok((manifest, whom + breadth))
}

fn selector_of(end: &End) -> Option<Selector> {
    let by_key = Labels::from([(labels::AGENT_INSTANCE.to_owned(), end.identity.as_ref()?.key?.instance())]);
    Some(Selector {
        match_labels: if end.labels.is_empty() { by_key } else { end.labels.clone() },
        ..Selector::default()
    })
}

fn title_of(end: &End) -> String {
    let name = || end.unverified.as_ref()?.name.as_deref()?.split('.').next().map(str::to_owned);
    end.labels.values().next().cloned().or_else(name).unwrap_or_default()
}

fn as_name(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = format!("{:.24}", Vec::from_iter(words).join("-").to_ascii_lowercase());
    if name.is_empty() { "member".to_owned() } else { name.trim_end_matches('-').to_owned() }
}
