//! Checks that a role's replicas run on different nodes where the cluster allows it. It does no I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, Taint, Toleration};
use kube::ResourceExt;
use vpc_api::selector::{Requirement, Selector};
use vpc_command_line::output::{count, list};
use vpc_types::labels::{self, Labels};

use super::{Check, Topic};

/// Returns `None` if fewer than two replicas are scheduled.
pub fn check(topic: Topic, role: &str, pods: &[&Pod], nodes: &[Node]) -> Option<Check> {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
        node.into_iter().for_each(|node| by_node.entry(node).or_default().push(*pod));
    }
    let (node, sharing) = by_node.iter().max_by_key(|(_, pods)| pods.len())?;
    let last = sharing.iter().max_by_key(|pod| (pod.creation_timestamp(), pod.name_any()))?;
    let is_free = |node: &&Node| !by_node.contains_key(&node.name_any()) && fits(last, node);
    let shared = format!("the {role}s {} share a node, {node},", list(sharing.iter().map(|pod| pod.name_any())));
    let replicas = by_node.values().map(Vec::len).sum();
    Some(match nodes.iter().find(is_free) {
        _ if replicas == 1 => return None,
        Some(free) if sharing.len() > 1 => topic.failed(
            format!("{shared} although {} has none", free.name_any()),
            format!(
                "see that it has room, and run `kubectl -n {} delete pod {}`",
                last.namespace().unwrap_or_default(),
                last.name_any()
            ),
        ),
        _ if by_node.len() == 1 => topic
            .warning(format!("{shared} and no other would take one"), "add a node, to survive the loss of that one"),
        _ => topic.passed(format!("{} are placed on {}", count(replicas, role), count(by_node.len(), "node"))),
    })
}

fn fits(pod: &Pod, node: &Node) -> bool {
    let PodSpec { node_selector, affinity, tolerations, .. } = pod.spec.clone().unwrap_or_default();
    let spec = node.spec.clone().unwrap_or_default();
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let required = affinity.and_then(|it| it.node_affinity?.required_during_scheduling_ignored_during_execution);
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        && spec.unschedulable != Some(true)
        && spec.taints.iter().flatten().all(is_tolerated)
        && labels::contains(node.labels(), &node_selector.unwrap_or_default())
        && required.is_none_or(|required| required.node_selector_terms.iter().any(|term| satisfies(node, term)))
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, other: &str| own.as_deref().is_none_or(|own| own.is_empty() || own == other);
    let has_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || has_value)
}

fn satisfies(node: &Node, term: &NodeSelectorTerm) -> bool {
    let fields = labels::from_pairs([("metadata.name", &node.name_any())]);
    term.match_expressions.iter().flatten().all(|requirement| holds(requirement, node.labels()))
        && term.match_fields.iter().flatten().all(|requirement| holds(requirement, &fields))
}

fn holds(NodeSelectorRequirement { key, operator, values }: &NodeSelectorRequirement, labels: &Labels) -> bool {
    let values = values.clone().unwrap_or_default();
    let numbers = [labels.get(key), values.first()].map(|text| text?.parse::<i64>().ok());
    match (operator.as_str(), numbers) {
        ("Gt", [Some(own), Some(limit)]) => own > limit,
        ("Lt", [Some(own), Some(limit)]) => own < limit,
        ("Gt" | "Lt", _) => false,
        _ => {
            let requirement = Requirement { key: key.clone(), operator: operator.clone(), values };
            Selector { match_expressions: vec![requirement], ..Selector::default() }.matches(labels)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::doctor::Outcome::{self, *};

    /// Returns the outcome for pods on the `placed` nodes, when there is also a node `b` with `changes` applied.
    fn outcome(placed: &[&str], pod_spec: Value, changes: Value) -> Option<Outcome> {
        let pod = |node: &&str| {
            let mut pod = json!({"metadata": {"name": "p"}, "spec": {"containers": [], "nodeName": node}});
            json_patch::merge(&mut pod["spec"], &pod_spec);
            from_value::<Pod>(pod).unwrap()
        };
        let mut node = json!({
            "metadata": {"name": "b", "labels": {"pool": "x", "cores": "4"}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        json_patch::merge(&mut node, &changes);
        let pods: Vec<_> = placed.iter().map(pod).collect();
        check(Topic("t"), "relay", &Vec::from_iter(&pods), &[from_value(node).unwrap()]).map(|check| check.outcome)
    }

    #[test]
    fn sharing_fails_only_if_a_node_without_a_replica_would_take_one() {
        let none = || json!({});
        let placements: [&[&str]; 4] = [&["a"], &["a", "c"], &["a", "a", "b"], &["a", "a", "c"]];
        assert_eq!(placements.map(|on| outcome(on, none(), none())), [None, Some(Passed), Some(Passed), Some(Failed)]);

        let taint = |effect| json!({"spec": {"taints": [{"key": "k", "value": "v", "effect": effect}]}});
        let affinity = |key, operator, value| {
            let terms = json!([{"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}]);
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            json!({"affinity": {"nodeAffinity": required}})
        };
        for (spec, node, expected) in [
            (none(), json!({"spec": {"unschedulable": true}}), Warning),
            (none(), json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}), Warning),
            (none(), taint("NoSchedule"), Warning),
            (none(), taint("PreferNoSchedule"), Failed),
            (json!({"tolerations": [{"operator": "Exists"}]}), taint("NoExecute"), Failed),
            (json!({"tolerations": [{"key": "k", "value": "other"}]}), taint("NoSchedule"), Warning),
            (json!({"nodeSelector": {"pool": "y"}}), none(), Warning),
            (affinity("pool", "In", "x"), none(), Failed),
            (affinity("pool", "NotIn", "x"), none(), Warning),
            (affinity("cores", "Gt", "4"), none(), Warning),
        ] {
            assert_eq!(outcome(&["a", "a"], spec.clone(), node.clone()), Some(expected), "{spec} {node}");
        }
    }
}
