//! Checks that the chart's pods run, are spread over nodes, and have joined the networks that need them.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::{Node, Pod},
};
use kube::{Resource, ResourceExt, api::ListParams, core::NamespaceResourceScope};
use vpc_api::{
    condition::{self, Condition, Conditioned, REACHABLE_FROM_PODS, RECONCILED},
    service::VPCService,
};
use vpc_command_line::output::{count, list};
use vpc_k8s::{
    Cluster,
    objects::{Kind, Result},
};

use super::{Check, Topic, placement};
use crate::{member::MemberSummary, snapshot::Snapshot};

const TOPIC: Topic = Topic("pods");
const OURS: &str = "app.kubernetes.io/name=vpc-operator";
const ROLE: &str = "app.kubernetes.io/component";
/// Limits how many pods a message names, since one fault may affect many nodes of a large cluster.
const MAX_NAMED: usize = 5;

struct Installation {
    /// The desired pod count of each role whose workload Kubernetes' controllers have already observed.
    wanted: Vec<(String, i32)>,
    /// The chart's pods, excluding those that are terminating or have finished.
    pods: Vec<Pod>,
    /// Explains why pod traffic bypasses `vpc-node`'s rules, and how to fix that.
    bypass: Option<String>,
}

pub async fn check(cluster: &Cluster, namespace: &str, snapshot: &Snapshot) -> Vec<Check> {
    let all_nodes = cluster.all::<Node>();
    let (installation, nodes) = tokio::join!(Installation::read(cluster, namespace), all_nodes.list());
    let installation = match installation {
        Ok(installation) => installation,
        Err(error) => return vec![TOPIC.unchecked("the chart's pods", &error)],
    };
    let mut checks: Vec<_> =
        installation.wanted.iter().map(|(role, wanted)| installation.of_replicas(namespace, role, *wanted)).collect();
    match nodes {
        Ok(nodes) => {
            let nodes: Vec<_> = nodes.into_iter().filter_map(|node| node.0.ok()).collect();
            let of_role = |role| placement::check(TOPIC, role, &installation.pods_of(role), &nodes);
            checks.extend(["manager", "relay", "gateway"].into_iter().filter_map(of_role));
        }
        Err(error) => checks.push(TOPIC.unchecked("where they run", &error)),
    }
    checks.extend(installation.bypass.as_ref().map(|message| TOPIC.failed_by("vpc-node", message)));
    checks.extend(installation.of_gateways(namespace, snapshot));
    checks.extend(installation.of_nodes(namespace, snapshot));
    checks
}

impl Installation {
    async fn read(cluster: &Cluster, namespace: &str) -> Result<Self> {
        async fn ours<K: Kind + Resource<Scope = NamespaceResourceScope>>(
            cluster: &Cluster,
            namespace: &str,
        ) -> Result<Vec<K>> {
            let stored = cluster.within::<K>(namespace).list_those(&ListParams::default().labels(OURS)).await?;
            let objects = stored.into_iter().filter_map(|object| object.0.ok());
            Ok(objects.filter(|object| object.meta().deletion_timestamp.is_none()).collect())
        }
        let (deployments, sets, daemons, mut pods) = tokio::try_join!(
            ours::<Deployment>(cluster, namespace),
            ours::<StatefulSet>(cluster, namespace),
            ours::<DaemonSet>(cluster, namespace),
            ours::<Pod>(cluster, namespace),
        )?;
        pods.retain(|pod| {
            !matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Failed" | "Succeeded"))
        });
        let deployments = deployments.into_iter().map(|it| {
            (
                it.metadata,
                it.status.and_then(|status| status.observed_generation).and(it.spec.and_then(|it| it.replicas)),
            )
        });
        let sets = sets.into_iter().map(|it| {
            (
                it.metadata,
                it.status.and_then(|status| status.observed_generation).and(it.spec.and_then(|it| it.replicas)),
            )
        });
        let mut conditions = daemons.iter().flat_map(|it| &it.status).flat_map(|it| &it.conditions).flatten();
        let bypass = conditions
            .find(|it| it.type_ == REACHABLE_FROM_PODS && it.status == "False")
            .and_then(|it| it.message.clone());
        let daemons = daemons.into_iter().map(|it| {
            (it.metadata, it.status.and_then(|it| it.observed_generation.and(Some(it.desired_number_scheduled))))
        });
        let all = deployments.chain(sets).chain(daemons);
        let wanted = all.filter_map(|(metadata, wanted)| Some((metadata.labels?.remove(ROLE)?, wanted?))).collect();
        Ok(Self { wanted, pods, bypass })
    }

    fn pods_of(&self, role: &str) -> Vec<&Pod> {
        self.pods.iter().filter(|pod| pod.labels().get(ROLE).is_some_and(|own| own == role)).collect()
    }

    fn of_replicas(&self, namespace: &str, role: &str, wanted: i32) -> Check {
        let (ready, others): (Vec<_>, Vec<_>) = self.pods_of(role).into_iter().partition(|pod| is_ready(pod));
        let summary = format!("ready {role} pods: {} of {wanted}", ready.len());
        if ready.len() as i32 >= wanted {
            return TOPIC.passed(summary);
        }
        let causes = others.iter().take(MAX_NAMED).map(|pod| format!("{} {}", place(pod), why_unready(pod)));
        match others.first().map(|pod| pod.name_any()) {
            Some(name) => TOPIC.failed(
                format!("{summary}; {}", list(causes)),
                format!("see `kubectl -n {namespace} describe pod {name}`, its log and its node"),
            ),
            None => TOPIC.failed(
                format!("{summary}, and no other exists"),
                format!("see `kubectl -n {namespace} get events` for a quota or an admission policy that refuses them"),
            ),
        }
    }

    /// Checks gateways by their Tunnels, because Kubernetes reports a pod as ready for most of a minute after its node
    /// is lost.
    fn of_gateways(&self, namespace: &str, snapshot: &Snapshot) -> Vec<Check> {
        let is_bridged = |service: &VPCService| {
            service.spec.service_ref.is_some()
                && condition::find(service.conditions(), RECONCILED).is_some_and(Condition::holds)
        };
        let of_network = |network| {
            let members: Vec<_> = snapshot.members_of(network).filter(|member| member.is_gateway()).collect();
            of_members("gateway", namespace, network, self.pods_of("gateway"), &members)
        };
        networks_with(snapshot, is_bridged).into_iter().filter_map(of_network).collect()
    }

    fn of_nodes(&self, namespace: &str, snapshot: &Snapshot) -> Vec<Check> {
        let of_network = |network| {
            let members: Vec<_> = snapshot.members_of(network).filter(|member| member.is_node()).collect();
            if members.is_empty() {
                return Some(TOPIC.failed(
                    format!("no node is in network {network}, so no pod reaches its published services"),
                    "list it in the chart's node.networks and vpc-node in its spec.serviceAccounts, and see vpc-node's log",
                ));
            }
            let mut pods = self.pods_of("node");
            pods.retain(|pod| is_told_to_join(pod, network));
            of_members("node", namespace, network, pods, &members)
        };
        networks_with(snapshot, VPCService::is_published).into_iter().filter_map(of_network).collect()
    }
}

fn networks_with(snapshot: &Snapshot, holds: impl Fn(&VPCService) -> bool) -> BTreeSet<&str> {
    snapshot.services.iter().filter(|service| holds(service)).map(VPCService::network).collect()
}

/// Checks that each ready pod is a working member of the network. `of_replicas` reports the pods that are not ready.
fn of_members(
    role: &str,
    namespace: &str,
    network: &str,
    mut pods: Vec<&Pod>,
    members: &[&MemberSummary],
) -> Option<Check> {
    let working: Vec<_> = members.iter().filter(|member| member.problems.is_empty()).collect();
    pods.retain(|pod| {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        let is_it = |member: &MemberSummary| {
            member.is_pod(namespace, &pod.name_any()) || node.is_some() && member.tunnel_node() == node
        };
        is_ready(pod) && !working.iter().any(|member| is_it(member))
    });
    let Some(first) = pods.first() else {
        let joined = format!("network {network} has {}", count(working.len(), role));
        return (!working.is_empty()).then(|| TOPIC.passed(joined));
    };
    let named = list(pods.iter().take(MAX_NAMED).map(|pod| place(pod)));
    Some(TOPIC.failed(
        format!("network {network} lacks {}, dead or cut off from the relays: {named}", count(pods.len(), role)),
        format!("see `kubectl -n {namespace} logs {}`; if its node is lost, delete the pod", first.name_any()),
    ))
}

fn is_told_to_join(pod: &Pod, network: &str) -> bool {
    let flags = pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|container| &container.args).flatten();
    flags.filter_map(|flag| flag.strip_prefix("--network=")).flat_map(|names| names.split(',')).any(|it| it == network)
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn place(pod: &Pod) -> String {
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
    node.map_or_else(|| pod.name_any(), |node| format!("{} on {node}", pod.name_any()))
}

fn why_unready(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let waiting = status.container_statuses.into_iter().flatten().find_map(|it| it.state?.waiting?.reason);
    let unscheduled =
        status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    match (waiting, unscheduled.and_then(|condition| condition.message)) {
        (_, Some(why)) => format!("has no node ({why})"),
        (Some(reason), None) => format!("waits in {reason}"),
        (None, None) => "is not ready".to_owned(),
    }
}
