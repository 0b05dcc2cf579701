//! Builds the console's map: who, by which policy, may reach what, and which of those paths carry traffic. It does no I/O.

pub mod grants;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::network::VPCNetwork;
use vpc_protocol::audit::{End, Flow, Verdict};

use super::{
    items::{self, Group, Groups, Item, Kind, Link},
    traffic::Traffic,
};
use crate::snapshot::Snapshot;

/// The map shows the connections that have had a packet within this time.
const WINDOW: SignedDuration = SignedDuration::from_mins(15);
/// These stand in for a policy's box, and for that of an end which is not a member now.
const OPEN: &str = "open";
const DENIED: &str = "denied";
const FORMER: &str = "former";
const OUTSIDE: &str = "outside";

#[derive(Serialize)]
pub struct Map {
    closed: bool,
    groups: Vec<Group>,
    labels: Vec<String>,
    grants: Vec<Grant>,
    traffic: Vec<Path>,
    /// The traffic is complete only from this time on, if that is within `WINDOW`.
    since: Option<Timestamp>,
    /// Why the traffic of some relays or all cannot be read.
    problem: Option<String>,
}

/// What one policy allows, by the IDs of groups.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Grant {
    from: BTreeSet<String>,
    by: String,
    to: BTreeSet<String>,
}

#[derive(Serialize)]
struct Path {
    from: String,
    by: String,
    to: String,
    connections: u64,
    bytes: u64,
}

pub fn draw(snapshot: &Snapshot, network: &VPCNetwork, group_by: Option<&str>, known: &Traffic) -> Map {
    let name = network.name_any();
    let (_, items) = items::all(snapshot, &name);
    let groups = Groups::of(&items, group_by);
    let grouped = Vec::from_iter(items.iter().filter_map(|item| Some((item, groups.of_item(&item.link)?.id.as_str()))));
    let grants = if network.is_closed() { grants_of(snapshot, &name, &groups, &grouped) } else { open_grant(&groups) };
    let members =
        grouped.iter().flat_map(|(item, group)| item.members.iter().map(|member| (Link::to_member(member).id, *group)));
    let (members, now, mut paths) =
        (HashMap::<_, _>::from_iter(members), Timestamp::now(), BTreeMap::<_, (u64, u64)>::new());
    let named = |kind, id: &String| Some(groups.of_item(&Link { kind, id: id.clone() })?.id.as_str());
    let member = |end: &End| {
        let person = || named(Kind::Person, end.identity.as_ref()?.user.as_ref()?);
        Some(members.get(&Link::to_end(end)?.id).copied().or_else(person).unwrap_or(FORMER))
    };
    let is_recent = |flow: &&Flow| now.duration_since(flow.last_seen) < WINDOW;
    for flow in known.flows().filter(|flow| flow.network == name).filter(is_recent) {
        let from = member(&flow.from).or_else(|| member(flow.via.first()?)).unwrap_or(OUTSIDE);
        let to = flow.services.iter().find_map(|service| named(Kind::Service, service));
        let to = to.or_else(|| member(&flow.to)).or_else(|| member(flow.via.last()?)).unwrap_or(OUTSIDE);
        let by = match flow.verdict {
            Verdict::Denied => DENIED,
            Verdict::Allowed => flow.policies.iter().find_map(|policy| named(Kind::Policy, policy)).unwrap_or(OPEN),
        };
        let (connections, bytes) = paths.entry([from, by, to].map(str::to_owned)).or_default();
        (*connections, *bytes) =
            (*connections + 1, bytes.saturating_add(flow.bytes.sent).saturating_add(flow.bytes.received));
    }
    let traffic =
        paths.into_iter().map(|([from, by, to], (connections, bytes))| Path { from, by, to, connections, bytes });
    Map {
        closed: network.is_closed(),
        grants,
        traffic: traffic.collect(),
        groups: groups.all,
        labels: groups.labels,
        since: known.complete_since.filter(|since| now.duration_since(*since) < WINDOW),
        problem: known.problems.first().cloned(),
    }
}

fn grants_of(snapshot: &Snapshot, network: &str, groups: &Groups, grouped: &[(&Item, &str)]) -> Vec<Grant> {
    let members =
        grouped.iter().flat_map(|(item, group)| item.members.iter().map(|it| (it.tunnels[0].policy_labels(), *group)));
    let members = Vec::from_iter(members);
    let grant = |policy: &vpc_api::policy::VPCPolicy| {
        let from =
            members.iter().filter(|(labels, _)| grants::is_source(policy, labels)).map(|(_, group)| group.to_string());
        let to = grouped.iter().filter(|(item, _)| grants::is_target(policy, item)).map(|(_, group)| group.to_string());
        let by = groups.of_item(&Link { kind: Kind::Policy, id: policy.name_any() })?.id.clone();
        Some(Grant { from: from.collect(), by, to: to.collect() })
    };
    BTreeSet::from_iter(snapshot.policies_of(network).filter_map(grant)).into_iter().collect()
}

fn open_grant(groups: &Groups) -> Vec<Grant> {
    let ids = |kinds: &[Kind]| {
        groups.all.iter().filter(|group| kinds.contains(&group.kind)).map(|group| group.id.clone()).collect()
    };
    vec![Grant {
        from: ids(&[Kind::Person, Kind::Machine, Kind::Device]),
        by: OPEN.to_owned(),
        to: ids(&[Kind::Service, Kind::Router]),
    }]
}
