//! Checks the status conditions of networks, services and Proxies. It does no I/O.

use kube::ResourceExt;
use vpc_api::condition::{
    self, Conditioned, FIELDS_IGNORED, NO_GATEWAY, NOT_LISTENING, NOT_ON_NETWORK, PARTLY_LISTENING,
};
use vpc_command_line::output::count;
use vpc_k8s::objects::Kind;

use super::{Check, Outcome, Topic};
use crate::{liveness::Liveness, problem::Health, snapshot::Snapshot};

const TOPIC: Topic = Topic("resources");
/// These reasons are only warnings, because they may be temporary or intended (as for a workload scaled to zero).
const WARNINGS: [&str; 5] = ["Pending", "NoEndpoints", "NoReplicas", "NotChecked", "Exhausted"];
/// Conditions with these reasons end their message with the fix.
const WITH_CURE: [&str; 5] = ["NetfilterBypassed", NOT_LISTENING, PARTLY_LISTENING, NO_GATEWAY, NOT_ON_NETWORK];

pub fn check(snapshot: &Snapshot) -> Vec<Check> {
    if matches!(snapshot.liveness, Liveness::Unled { .. }) {
        let message = "networks, services and Proxies are not checked, since their conditions are out of date";
        return vec![TOPIC.warning(message, "run this again once a manager leads")];
    }
    let mut checks = of_kind(&snapshot.networks, "network");
    checks.extend(of_kind(&snapshot.services, "service"));
    checks.extend(match &snapshot.proxies {
        Some(proxies) => of_kind(proxies, "Proxy object"),
        None => vec![TOPIC.warning("cannot check Proxies", "run this as a cluster administrator")],
    });
    checks
}

fn of_kind<K: Kind + Conditioned>(objects: &[K], noun: &str) -> Vec<Check> {
    let (kind, mut checks, mut fine) = (K::kind(&()), Vec::new(), 0);
    for object in objects {
        let (name, Health { problems, .. }) = (object.name_any(), Health::of(object));
        let describe = format!("see `kubectl describe {}.{} {name}`", K::plural(&()), K::group(&()));
        fine += usize::from(problems.is_empty());
        for problem in problems {
            let (subject, reason) = (format!("{kind} {name}"), problem.reason.as_str());
            let is_ignored =
                condition::find(object.conditions(), FIELDS_IGNORED).is_some_and(|it| it.message == problem.message);
            let is_mild = WARNINGS.contains(&reason) || is_ignored;
            let check = match WITH_CURE.contains(&reason) {
                true => TOPIC.failed_by(&subject, &problem.message),
                false => TOPIC.failed(format!("{subject}: {}", problem.text()), &describe),
            };
            checks.push(if is_mild { Check { outcome: Outcome::Warning, ..check } } else { check });
        }
    }
    checks.extend((fine > 0).then(|| TOPIC.passed(format!("no condition is amiss in {}", count(fine, noun)))));
    checks
}
