//! Collects what an item's own page shows besides its entry. It does no I/O.

use anyhow::Context;
use kube::ResourceExt;
use serde_json::{Value, json};
use vpc_api::{network::VPCNetwork, policy::VPCPolicy};
use vpc_command_line::output;
use vpc_types::labels;

use super::{Item, Kind, all};
use crate::{
    member::MemberSummary,
    snapshot::{Snapshot, find},
    ui::map::grants::{is_source, is_target},
};

const MAX_RELATED: usize = 24;

pub fn page(snapshot: &Snapshot, network: &VPCNetwork, kind: &str, id: &str) -> anyhow::Result<Value> {
    let name = network.name_any();
    let (_, items) = all(snapshot, &name);
    let is_of_kind = |own: Kind| {
        own.is_named(kind) || ["machine", "router"].contains(&kind) && [Kind::Machine, Kind::Router].contains(&own)
    };
    let item = items.iter().find(|item| item.link.id == id && is_of_kind(item.link.kind));
    let item =
        item.with_context(|| format!("network {name} has no such {kind} now: it may have left, or been deleted"))?;
    let policy_of = |item: &Item| find(&snapshot.policies, &item.name).ok().filter(|_| item.link.kind == Kind::Policy);
    let service_of =
        |item: &Item| find(&snapshot.services, &item.name).ok().filter(|_| item.link.kind == Kind::Service);
    let has = |item: &Item, member: &MemberSummary| item.members.iter().any(|own| std::ptr::eq(*own, member));
    let admits = |policy: &VPCPolicy, item: &Item| {
        item.members.iter().any(|member| is_source(policy, &member.tunnels[0].policy_labels()))
    };
    let any_member = |other: &Item, holds: &dyn Fn(&MemberSummary) -> bool| {
        other.link.kind != Kind::Person && other.members.iter().any(|member| holds(member))
    };
    let related = |title: &str, holds: &dyn Fn(&Item) -> bool| {
        let found = Vec::from_iter(items.iter().filter(|other| other.link != item.link && holds(other)));
        (!found.is_empty())
            .then(|| json!({"title": title, "total": found.len(), "items": found[..found.len().min(MAX_RELATED)]}))
    };
    let (policy, service) = (policy_of(item), service_of(item));
    let carriers = Vec::from_iter(service.iter().flat_map(|service| snapshot.carriers_of(service)));
    let sections = [
        related("Machines", &|other| item.link.kind == Kind::Person && any_member(other, &|member| has(item, member))),
        related("Belongs to", &|other| other.link.kind == Kind::Person && other.members.iter().any(|it| has(item, it))),
        related("Served by", &|other| any_member(other, &|member| carriers.iter().any(|it| std::ptr::eq(*it, member)))),
        related("Serves", &|other| {
            !item.members.is_empty()
                && service_of(other).is_some_and(|it| snapshot.carriers_of(it).any(|it| has(item, it)))
        }),
        related("Policies for its connections", &|other| policy_of(other).is_some_and(|policy| admits(policy, item))),
        related("Policies that lead to it", &|other| policy_of(other).is_some_and(|policy| is_target(policy, item))),
        related("Admits", &|other| {
            other.link.kind != Kind::Person && policy.is_some_and(|policy| admits(policy, other))
        }),
        related("Leads to", &|other| {
            other.link.kind != Kind::Person && policy.is_some_and(|policy| is_target(policy, other))
        }),
        related("Members", &|other| match item.link.kind {
            Kind::Relay => any_member(other, &|member| member.relays().contains(id)),
            Kind::Proxy => any_member(other, &|member| labels::proxy_of(member.labels()) == Some(id)),
            _ => false,
        }),
    ];
    let member = item.members.first().filter(|_| item.link.kind != Kind::Person);
    Ok(json!({
        "item": item,
        "identity": member.and_then(|member| member.tunnels[0].spec.identity.as_ref()),
        "related": Vec::from_iter(sections.into_iter().flatten()),
        "spec": policy.map(|policy| output::yaml(&policy.spec)).transpose()?,
    }))
}
