//! Implements `kubectl vpc why`, which explains why members are or are not endpoints of a service.

use std::collections::{BTreeMap, HashSet};

use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    condition::{self, Condition, Conditioned, RECONCILED},
    service::VPCService,
};
use vpc_command_line::output::{Line, Mark, Report, count, list};

use super::{
    activity::Traffic,
    member::{MemberSummary, with_user},
    problem::{Health, Problem},
    session::Session,
    snapshot::{Snapshot, find},
    terms::{Term, terms},
};

/// Limits each list in the text output. JSON and YAML output is complete.
const MAX_SHOWN: usize = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Why {
    service: String,
    network: String,
    #[serde(flatten)]
    health: Health,
    selector: Option<String>,
    service_ref: Option<String>,
    /// The service's members or, with a `serviceRef`, its pods or nodes.
    endpoints: Vec<String>,
    /// The explanations for each endpoint that has closed target ports.
    closed_ports: BTreeMap<String, Vec<String>>,
    /// The user of each endpoint that has one.
    users: BTreeMap<String, String>,
    /// The last handshake and the bytes of each endpoint and near miss that is a device.
    devices: BTreeMap<String, Traffic>,
    gateways: Vec<Candidate>,
    /// Whether a gateway is expected. Gateways join a network only once it has a reconciled `serviceRef` service.
    #[serde(skip)]
    needs_gateway: bool,
    /// The members that almost qualify as endpoints, closest match first.
    near_misses: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    member: String,
    user: Option<String>,
    tunnels: Vec<String>,
    #[serde(flatten)]
    health: Health,
}

pub async fn run(session: &Session, name: &str) -> anyhow::Result<bool> {
    let snapshot = Snapshot::read_checked(session).await?;
    let why = why(&snapshot, find(&snapshot.services, name)?);
    session.print(&why).map(|()| why.health.ready)
}

pub fn why(snapshot: &Snapshot, service: &VPCService) -> Why {
    let terms = service.spec.selector.as_ref().map(terms).unwrap_or_default();
    let mut why = Why {
        service: service.name_any(),
        network: service.network().to_owned(),
        health: snapshot.health_of_service(service),
        selector: (!terms.is_empty()).then(|| list(terms.iter().map(|term| &term.text))),
        service_ref: service.spec.service_ref.as_ref().map(|wanted| wanted.key()),
        endpoints: Vec::new(),
        closed_ports: BTreeMap::new(),
        users: BTreeMap::new(),
        devices: BTreeMap::new(),
        gateways: Vec::new(),
        needs_gateway: service.spec.service_ref.is_some()
            && condition::find(service.conditions(), RECONCILED).is_some_and(Condition::holds),
        near_misses: Vec::new(),
    };
    if why.service_ref.is_some() {
        let backends = service
            .status
            .iter()
            .flat_map(|status| &status.endpoints)
            .filter_map(|endpoint| endpoint.target_ref.as_ref());
        why.endpoints = backends.map(|target| format!("{} {}", target.kind, target.name)).collect();
        why.gateways =
            snapshot.carriers_of(service).map(|gateway| Candidate::new(gateway, gateway.problems.clone())).collect();
        return why;
    }
    let listed = service.status.iter().flat_map(|status| &status.endpoints);
    let listed: HashSet<_> = listed.filter_map(|endpoint| Some(endpoint.tunnel_ref.as_ref()?.name.clone())).collect();
    // The manager's list overrides our own checks. For example, without its webhook the manager ignores pod state.
    let is_taken = |member: &MemberSummary| {
        member.problems.is_empty() || member.tunnels.iter().any(|tunnel| listed.contains(&tunnel.name_any()))
    };
    let mut misses = Vec::new();
    for member in snapshot.members.iter().chain(&snapshot.absent).filter(|_| !terms.is_empty()) {
        let found = mismatches(service, &terms, member);
        let traffic = snapshot.traffic_of(member).filter(|_| found.is_some());
        why.devices.extend(traffic.map(|traffic| (member.name.clone(), traffic.clone())));
        match found {
            Some(found) if found.is_empty() && is_taken(member) => {
                why.endpoints.push(member.name.clone());
                why.users.extend(member.user().map(|user| (member.name.clone(), user.to_owned())));
                let ports = service.ports();
                let closed = ports.iter().filter_map(|port| member.closed_port(&port.protocol, port.target_port));
                let closed: Vec<_> = closed.map(|port| port.explain()).collect();
                why.closed_ports.extend((!closed.is_empty()).then(|| (member.name.clone(), closed)));
            }
            Some(found) => {
                misses.push((found.len(), Candidate::new(member, [found, member.problems.clone()].concat())))
            }
            None => {}
        }
    }
    // `WrongLabel` loses ties, because most members of a network have a different label value on purpose.
    misses.sort_by_key(|(mismatches, miss)| (*mismatches, miss.health.problems[0].reason == "WrongLabel"));
    why.near_misses = misses.into_iter().map(|(_, miss)| miss).collect();
    why
}

/// Returns the reasons that the service does not select a member, or `None` if the member is not a near miss.
fn mismatches(service: &VPCService, terms: &[Term], member: &MemberSummary) -> Option<Vec<Problem>> {
    let failing = |labels| terms.iter().filter_map(|term| term.mismatch(labels)).collect::<Vec<_>>();
    // The best-matching Tunnel counts, since a member's Tunnels differ in the label that names their relay.
    let failing = member.tunnels.iter().map(|tunnel| failing(tunnel.labels())).min_by_key(Vec::len)?;
    let (is_in_network, is_match) = (member.network == service.network(), failing.is_empty());
    if !is_in_network {
        let message = format!("it is in network {}, and the service in {}", member.network, service.network());
        is_match.then(|| vec![Problem::new("WrongNetwork", message)])
    } else if member.is_gateway() {
        is_match.then(|| vec![Problem::new("Gateway", "a selector never selects a gateway")])
    } else if member.is_node() {
        is_match.then(|| vec![Problem::new("Node", "a node only carries its pods' connections, and takes none")])
    } else {
        let is_near =
            failing.len() < terms.len().max(2) || terms.iter().any(|term| member.labels().contains_key(&term.key));
        is_near.then_some(failing)
    }
}

impl Candidate {
    fn new(member: &MemberSummary, problems: Vec<Problem>) -> Self {
        let tunnels = member.tunnels.iter().filter_map(|tunnel| tunnel.metadata.name.clone()).collect();
        Self {
            member: member.name.clone(),
            user: member.user().map(str::to_owned),
            tunnels,
            health: Health::unless(problems),
        }
    }

    fn line(&self) -> Line {
        self.health.line(&[&with_user(&self.member, self.user.as_ref())])
    }
}

impl Report for Why {
    fn lines(&self) -> Vec<Line> {
        let title = format!("service {} in network {}", self.service, self.network);
        let source = (self.selector.as_ref().map(|selector| format!("selects {selector}")))
            .or_else(|| self.service_ref.as_ref().map(|service| format!("leads to the Service {service}")));
        let is_deserted = self.endpoints.is_empty() && self.near_misses.is_empty() && self.selector.is_some();
        let traffic = |name: &String| self.devices.get(name).map(|traffic| Line::new(traffic.to_string()));
        let endpoint = |name: &String| {
            let closed = self.closed_ports.get(name);
            Line::marked(Mark::of(closed.is_none()), with_user(name, self.users.get(name)))
                .with(closed.into_iter().flatten().map(Line::new).chain(traffic(name)))
        };
        let parts = [
            source.map(Line::new),
            section("endpoint", self.endpoints.iter().map(endpoint)),
            section("gateway", self.gateways.iter().map(Candidate::line)),
            section("near-miss member", self.near_misses.iter().map(|miss| miss.line().with(traffic(&miss.member)))),
            (self.needs_gateway && self.gateways.is_empty()).then(|| {
                Line::marked(Mark::Bad, "no gateway has joined the network: see the pods of the Deployment vpc-gateway")
            }),
            is_deserted
                .then(|| Line::new("no member comes near: one that is refused has no Tunnel, and its log says why")),
        ];
        vec![self.health.line(&[&title]).with(parts.into_iter().flatten())]
    }
}

fn section(noun: &str, lines: impl ExactSizeIterator<Item = Line>) -> Option<Line> {
    let rest = (lines.len() > MAX_SHOWN)
        .then(|| Line::new(format!("and {} more, which -o yaml lists", lines.len() - MAX_SHOWN)));
    Line::section(&count(lines.len(), noun), lines.take(MAX_SHOWN).chain(rest))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vpc_types::labels::{NETWORK, ROLE};

    use super::*;
    use crate::{
        member::members,
        snapshot::tests::{object, tunnel},
    };

    #[test]
    fn only_members_that_come_near_are_explained_and_the_nearest_first() {
        let labelled = |name, app, labels| tunnel(name, app, json!({"metadata": {"labels": labels}}));
        let tunnels = vec![
            labelled("a-both", "db", json!({"tier": "c"})),
            labelled("b-tier", "web", json!({})),
            labelled("endpoint", "web", json!({"tier": "a"})),
            labelled("far", "web", json!({"app": null})),
            labelled("far-elsewhere", "db", json!({"tier": "a", NETWORK: "blue"})),
            tunnel("node", "node", json!({"status": {"ready": false, "clusterNode": true}})),
            labelled("gateway", "web", json!({"tier": "a", ROLE: "gateway"})),
            tunnel("sick", "web", json!({"metadata": {"labels": {"tier": "b"}}, "status": {"ready": false}})),
        ];
        let selector = json!({"matchLabels": {"app": "web"}, "matchExpressions": [{"key": "tier", "operator": "In", "values": ["a", "b"]}]});
        let service = object("web", json!({"networkRef": {"name": "red"}, "selector": selector}));
        let why = why(&Snapshot { members: members(tunnels, None), ..Snapshot::default() }, &service);
        let reasons =
            |miss: &Candidate| format!("{}: {}", miss.member, list(miss.health.problems.iter().map(|p| &p.reason)));
        assert_eq!(why.endpoints, ["endpoint.member"]);
        assert_eq!(why.selector.as_deref(), Some("app=web, tier in (a,b)"));
        assert_eq!(
            why.near_misses.iter().map(reasons).collect::<Vec<_>>(),
            [
                "sick.member: NotReady",
                "b-tier.member: MissingLabel",
                "gateway.member: Gateway",
                "a-both.member: WrongLabel, WrongLabel"
            ]
        );
    }
}
