//! Finds the source of a connection: a member, or an ordinary pod that connects through its node.

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vpc_api::{
    condition::{self, Conditioned, PUBLISHED, REACHABLE_FROM_PODS},
    service::VPCService,
};
use vpc_k8s::Cluster;
use vpc_types::{
    credential::SERVICE_ACCOUNT,
    labels,
    names::{POD_SUBDOMAIN, is_dns_label, is_dns_name},
};

use super::target::find_member;
use crate::{member::MemberSummary, problem::Problem, snapshot::Snapshot};

pub enum Source<'a> {
    Member(&'a MemberSummary),
    Pod(OrdinaryPod),
}

/// A pod that is not itself a member of the network.
pub struct OrdinaryPod {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub has_host_network: bool,
}

impl<'a> Source<'a> {
    pub async fn find(
        cluster: &Cluster,
        snapshot: &'a Snapshot,
        word: &str,
        network: Option<&str>,
    ) -> anyhow::Result<Self> {
        let as_member = find_member(snapshot, word, network);
        let Some((namespace, name)) = pod_named(word).filter(|_| as_member.is_err()) else {
            return as_member.map(Self::Member);
        };
        let is_it = |member: &&MemberSummary| {
            member.is_pod(namespace, name) && network.is_none_or(|network| member.network == network)
        };
        if let Some(member) = snapshot.members.iter().find(is_it) {
            return Ok(Self::Member(member));
        }
        let pod = cluster.within::<Pod>(namespace).get(name).await?.and_then(|pod| pod.0.ok());
        let pod =
            pod.with_context(|| format!("there is no pod {name} in namespace {namespace}: write NAMESPACE/POD"))?;
        if pod.labels().get(labels::NETWORK).is_some_and(|own| network.is_none_or(|network| network == own)) {
            bail!("the sidecar of pod {namespace}/{name} is not connected: see the log of its container vpc-agent");
        }
        let spec = pod.spec.unwrap_or_default();
        let (node, has_host_network) = (spec.node_name, spec.host_network == Some(true));
        Ok(Self::Pod(OrdinaryPod { namespace: namespace.to_owned(), name: name.to_owned(), node, has_host_network }))
    }
}

/// Parses `NAMESPACE/POD` or `POD.NAMESPACE.pod` into the namespace and the name.
fn pod_named(word: &str) -> Option<(&str, &str)> {
    let dotted = || word.strip_suffix(POD_SUBDOMAIN)?.strip_suffix('.')?.rsplit_once('.').map(|(name, of)| (of, name));
    word.split_once('/').or_else(dotted).filter(|(namespace, name)| is_dns_label(namespace) && is_dns_name(name))
}

impl OrdinaryPod {
    /// Finds a VPCService by the name of its published Service, as this pod would resolve it, or else by its own name.
    pub fn find_service<'a>(&self, snapshot: &'a Snapshot, word: &str) -> anyhow::Result<&'a VPCService> {
        let word = word.to_ascii_lowercase();
        let key = match word.split('.').collect::<Vec<_>>()[..] {
            [name] => format!("{}/{name}", self.namespace),
            [name, namespace] | [name, namespace, "svc", ..] => format!("{namespace}/{name}"),
            _ => String::new(),
        };
        let asks_for_it = |service: &&VPCService| service.spec.publish.as_ref().is_some_and(|it| it.key() == key);
        let published = snapshot.services.iter().filter(asks_for_it).max_by_key(|service| service.is_published());
        published.or_else(|| snapshot.services.iter().find(|service| service.name_any() == word)).with_context(|| {
            format!("no VPCService is named {word} or published as that, and a pod with no sidecar reaches no other")
        })
    }

    /// Returns the member that carries this pod's connections to the service, which is the pod's node.
    pub fn carrier<'a>(&self, snapshot: &'a Snapshot, service: &VPCService) -> Result<&'a MemberSummary, Problem> {
        if !service.is_published() {
            let refusal = condition::find(service.conditions(), PUBLISHED).map(|condition| condition.message.as_str());
            let why = refusal.unwrap_or("set its spec.publish, or give the pod a sidecar");
            return Err(Problem::new("NotPublished", format!("the service is not published: {why}")));
        }
        let bypass = condition::find(service.conditions(), REACHABLE_FROM_PODS).filter(|it| !it.holds());
        if let Some(bypass) = bypass.filter(|_| !self.has_host_network) {
            return Err(Problem::new(&bypass.reason, &bypass.message));
        }
        let Some(node) = &self.node else { return Err(Problem::new("NotScheduled", "the pod has no node yet")) };
        let network = service.network();
        let members = snapshot.members_of(network).filter(|member| member.tunnel_node() == Some(node));
        // Any member can declare a node's name, so a healthy member that joined with a ServiceAccount is preferred.
        members.max_by_key(|member| (member.problems.is_empty(), member.issuer(SERVICE_ACCOUNT).is_some())).ok_or_else(
            || {
                let cure =
                    "see the chart's node.networks, the network's spec.serviceAccounts, and the log of vpc-node there";
                Problem::new("NodeNotJoined", format!("its node {node} is not in network {network}: {cure}"))
            },
        )
    }
}
