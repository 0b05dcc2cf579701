//! Says in one line what a policy allows.

use vpc_api::{
    policy::{Ports, Target, VPCPolicySpec},
    selector::Selector,
};

use crate::terms::terms;

pub fn summary_of(VPCPolicySpec { from, to, .. }: &VPCPolicySpec) -> String {
    let (from, to) = (from.iter().map(|source| members_of(&source.selector)), to.iter().map(destination_of));
    format!("{} → {}", Vec::from_iter(from).join(" or "), Vec::from_iter(to).join(", "))
}

fn members_of(selector: &Selector) -> String {
    let terms = Vec::from_iter(terms(selector).into_iter().map(|term| term.text));
    if terms.is_empty() { "every member".to_owned() } else { terms.join(",") }
}

fn destination_of(Target { selector, service, cidr, domain, ports }: &Target) -> String {
    let name = selector.as_ref().map(members_of).or(service.clone()).or(cidr.clone()).or(domain.clone());
    let ports = ports.iter().map(|Ports { port, end_port, protocol }| match (port, end_port) {
        (Some(first), Some(last)) => format!("{first}-{last}/{protocol}"),
        (Some(port), None) => format!("{port}/{protocol}"),
        (None, _) => protocol.clone(),
    });
    Vec::from_iter(name.into_iter().chain(ports)).join(" ")
}
