//! Says which items a policy admits, and which it leads to. It does no I/O.

use vpc_api::policy::{Target, VPCPolicy};
use vpc_policy::{applies_to, selects};
use vpc_types::{domain::DomainPattern, labels::Labels};

use crate::{
    member::MemberSummary,
    ui::items::{Item, Kind},
};

/// `labels` are those that policies match on.
pub fn is_source(policy: &VPCPolicy, labels: &Labels) -> bool {
    policy.spec.from.iter().any(|source| selects(&source.selector, labels))
}

pub fn is_target(policy: &VPCPolicy, item: &Item) -> bool {
    policy.spec.to.iter().any(|target| match &target.service {
        Some(service) => item.link.kind == Kind::Service && item.name == *service,
        None => item.members.iter().any(|member| covers(target, member)),
    })
}

fn covers(target: &Target, member: &MemberSummary) -> bool {
    let routes_range =
        |cidr: &String| cidr.parse().is_ok_and(|cidr| member.routes.iter().any(|route| applies_to(cidr, *route)));
    let routes_name = |domain: &String| {
        domain
            .parse::<DomainPattern>()
            .is_ok_and(|wanted| member.domains.iter().any(|it| wanted.intersection(it).is_some()))
    };
    target.selector.iter().any(|selector| selects(selector, &member.tunnels[0].policy_labels()))
        || target.cidr.iter().any(routes_range)
        || target.domain.iter().any(routes_name)
}
