//! Checks the status conditions of networks, services, Proxies and devices. It does no I/O.

use std::collections::BTreeMap;

use kube::ResourceExt;
use vpc_api::condition::{
    self, Conditioned, FIELDS_IGNORED, NO_GATEWAY, NOT_LISTENING, NOT_ON_NETWORK, PARTLY_LISTENING,
};
use vpc_api::device::VPCDevice;
use vpc_command_line::output::count;
use vpc_k8s::objects::Kind;

use super::{Check, Outcome, Topic};
use crate::{
    liveness::Liveness,
    problem::{Health, Problem},
    snapshot::Snapshot,
};

const TOPIC: Topic = Topic("resources");
/// These reasons mean only that a device is switched off, or not yet set up.
pub const OF_IDLE_DEVICES: [&str; 3] = ["NotConnected", "Silent", "NotPrinted"];
/// These reasons are only warnings, because they may be temporary or intended (as for a workload scaled to zero).
pub const WARNINGS: [&str; 5] = ["Pending", "NoEndpoints", "NoReplicas", "NotChecked", "Exhausted"];
/// Conditions with these reasons end their message with the fix.
const WITH_CURE: [&str; 7] =
    ["NetfilterBypassed", "OutsideDomains", "NameTaken", NOT_LISTENING, PARTLY_LISTENING, NO_GATEWAY, NOT_ON_NETWORK];

pub(super) fn check(snapshot: &Snapshot) -> Vec<Check> {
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
    checks.extend(of_devices(snapshot.devices.as_deref().unwrap_or_default()));
    checks
}

/// Gives one check for each cause, since a thousand devices may share it. It is no fault that a device is switched off.
fn of_devices(devices: &[VPCDevice]) -> Vec<Check> {
    let mut by_reason = BTreeMap::<_, (Problem, Vec<_>)>::new();
    for device in devices {
        let problems = Health::of(device).problems.into_iter();
        for problem in problems.filter(|it| !OF_IDLE_DEVICES.contains(&it.reason.as_str())) {
            by_reason.entry(problem.reason.clone()).or_insert((problem, Vec::new())).1.push(device.name_any());
        }
    }
    let check = |(problem, names): (Problem, Vec<String>)| {
        let others = if names.len() > 1 { format!(" and {}", count(names.len() - 1, "other")) } else { String::new() };
        let check = TOPIC.failed_by(&format!("VPCDevice {}{others}", names[0]), &problem.message);
        if problem.reason == NO_GATEWAY { check } else { Check { outcome: Outcome::Warning, ..check } }
    };
    let is_fine = by_reason.is_empty() && !devices.is_empty();
    let fine = is_fine.then(|| TOPIC.passed(format!("no condition is amiss in {}", count(devices.len(), "device"))));
    by_reason.into_values().map(check).chain(fine).collect()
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
