//! Finds the policies that would allow a connection except for one mismatch. It does no I/O.

use std::net::IpAddr;

use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    policy::{Source, VPCPolicy},
    selector::Selector,
};
use vpc_command_line::output::list;
use vpc_policy::PolicySet;
use vpc_protocol::access::{ICMP, PortRange, Rule, protocol_name};
use vpc_types::labels::AGENT_NAME;

use crate::{member::MemberSummary, problem::Problem, snapshot::Snapshot, terms::terms};

/// These limits are needed because a network may have thousands of policies, and a service thousands of endpoints.
const MAX_MISSES: usize = 8;
const MAX_MEMBERS: usize = 32;

#[derive(Serialize)]
pub struct NearMiss {
    pub policy: String,
    #[serde(flatten)]
    pub problem: Problem,
}

/// The properties of a connection that policies match on.
pub struct Attempt<'a> {
    pub from: &'a MemberSummary,
    pub to: &'a [&'a MemberSummary],
    pub routed: Option<IpAddr>,
    /// For a routed name, the digests of the patterns that cover it.
    pub digests: &'a [u64],
    pub protocol: u8,
    pub port: u16,
}

/// Returns the policies that almost allow the connection, closest match first.
pub fn near_misses(snapshot: &Snapshot, attempt: &Attempt) -> Vec<NearMiss> {
    let miss = |policy: &VPCPolicy| {
        let (distance, problem) = attempt.miss(snapshot, policy)?;
        Some((distance, NearMiss { policy: policy.name_any(), problem }))
    };
    let mut misses: Vec<_> = snapshot.policies_of(&attempt.from.network).filter_map(miss).collect();
    misses.sort_by_key(|(distance, _)| *distance);
    misses.into_iter().take(MAX_MISSES).map(|(_, miss)| miss).collect()
}

impl Attempt<'_> {
    fn miss(&self, snapshot: &Snapshot, policy: &VPCPolicy) -> Option<(usize, Problem)> {
        let is_source = |member: &MemberSummary| {
            let labels = member.tunnels[0].policy_labels();
            policy.spec.from.iter().any(|source| vpc_policy::selects(&source.selector, &labels))
        };
        // This copy of the policy allows every source, so only the target and the port are left to match.
        let mut opened = policy.clone();
        opened.spec.from = vec![Source { selector: Selector::default() }];
        let service = |name: &str| snapshot.services_of(&self.from.network).find(|service| service.name_any() == name);
        let policy_set = PolicySet::new([&opened], service);
        let profile = |member: &MemberSummary| member.profile(&policy_set);
        let (opener, to) = (profile(self.from), &self.to[..self.to.len().min(MAX_MEMBERS)]);
        let mut rules: Vec<_> = to.iter().flat_map(|member| opener.rules_at(&profile(member))).collect();
        rules.retain(|rule| Rule { ports: None, ..*rule }.allows(self.routed, self.protocol, self.port));
        rules.retain(|rule| rule.is_for_name(self.digests));
        rules.sort();
        rules.dedup();
        let has_port = rules.iter().any(|rule| rule.allows(self.routed, self.protocol, self.port));
        match (is_source(self.from), has_port) {
            (true, false) if !rules.is_empty() => {
                let ports = list(rules.iter().filter_map(|rule| rule.ports).map(describe));
                Some((0, Problem::new("WrongPort", format!("it allows only the target ports {ports} there"))))
            }
            (true, false) => {
                let targets = list(policy.spec.to.iter().map(|target| match (&target.service, &target.cidr) {
                    (Some(service), _) => format!("service {service}"),
                    (_, Some(cidr)) => cidr.clone(),
                    _ if let Some(domain) = &target.domain => domain.clone(),
                    _ => format!("members with {}", selector_text(target.selector.as_ref())),
                }));
                Some((100, Problem::new("WrongTarget", format!("it lets this member reach only {targets}"))))
            }
            (false, true) => Some(self.wrong_source(policy)),
            (false, false) if to.iter().any(|member| is_source(member)) && !opener.rules_at(&opener).is_empty() => {
                Some((50, Problem::new("Reversed", "it allows connections only in the other direction")))
            }
            _ => None,
        }
    }

    fn wrong_source(&self, policy: &VPCPolicy) -> (usize, Problem) {
        let labels = self.from.tunnels[0].policy_labels();
        let failing = |source: &Source| {
            terms(&source.selector).iter().filter_map(|term| term.mismatch(&labels)).collect::<Vec<_>>()
        };
        let failing = policy.spec.from.iter().map(failing).min_by_key(Vec::len).unwrap_or_default();
        let causes = match &failing[..] {
            [] => format!("a holder of the network's token has no {AGENT_NAME} that a policy could go by"),
            failing => failing.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("; "),
        };
        let message = format!("it allows this, but not from {}: {causes}", self.from.name);
        (failing.len(), Problem::new("WrongSource", message))
    }
}

fn selector_text(selector: Option<&Selector>) -> String {
    let terms = selector.map(terms).unwrap_or_default();
    if terms.is_empty() { "any labels".to_owned() } else { list(terms.iter().map(|term| &term.text)) }
}

fn describe(PortRange { protocol, first, last }: PortRange) -> String {
    let name = protocol_name(protocol).unwrap_or_default();
    match (first, last) {
        _ if protocol == ICMP => name.to_owned(),
        (0, u16::MAX) => format!("all of {name}"),
        _ if first == last => format!("{first}/{name}"),
        _ => format!("{first}-{last}/{name}"),
    }
}
