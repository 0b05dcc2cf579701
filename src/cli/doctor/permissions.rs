//! Checks that the user and each role's ServiceAccount have the RBAC permissions that they need.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    authorization::v1::{
        ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
        SubjectAccessReviewSpec,
    },
    core::v1::ServiceAccount,
};
use vpc_command_line::output::list;
use vpc_k8s::{Cluster, objects::Result, secrets::RELAY_CERTIFICATE};

use super::{Check, Topic};
use crate::session::MANAGER;

const TOPIC: Topic = Topic("permissions");
const RELAY: &str = "vpc-relay";
const GATEWAY: &str = "vpc-gateway";
const NODE: &str = "vpc-node";
const PARALLEL_REVIEWS: usize = 16;

/// Permission to use every verb on every resource. Both lists are separated by spaces.
#[derive(Clone, Copy)]
struct Rights {
    verbs: &'static str,
    group: &'static str,
    resources: &'static str,
    scope: Scope,
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Cluster,
    Namespace,
    Object(&'static str),
    /// The permission covers objects of this name in any namespace.
    Named(&'static str),
}

const fn ours(verbs: &'static str, resources: &'static str) -> Rights {
    Rights { verbs, group: "vpc.apoxy.dev", resources, scope: Scope::Cluster }
}

const fn core(verbs: &'static str, resources: &'static str) -> Rights {
    Rights { group: "core.apoxy.dev", ..ours(verbs, resources) }
}

const fn local(verbs: &'static str, group: &'static str, resources: &'static str) -> Rights {
    Rights { verbs, group, resources, scope: Scope::Namespace }
}

const fn everywhere(verbs: &'static str, group: &'static str, resources: &'static str) -> Rights {
    Rights { verbs, group, resources, scope: Scope::Cluster }
}

const OF_USER: &[Rights] = &[
    ours("get patch", "tunnels"),
    core("list watch", "proxies"),
    everywhere("get", "", "pods"),
    ours("list watch", "vpcnetworks vpcservices vpcpolicies relays tunnels"),
    ours("get", "vpcnetworks"),
    ours("get list patch", "addressclaims"),
    ours("list create patch", "vpcusers"),
    ours("list", "vpcsessions"),
    ours("get list watch create patch delete", "vpcdevices"),
    core("get list watch create delete", "tunnelnodes"),
    local("get delete", "", "secrets"),
];

const OF_MANAGER: &[Rights] = &[
    ours("list watch", "vpcnetworks vpcservices vpcpolicies relays tunnels addressclaims vpcusers vpcsessions"),
    ours("list watch", "vpcdevices"),
    ours("update", "vpcdevices/status"),
    ours("update", "vpcnetworks/status vpcservices/status vpcpolicies/status relays/status vpcusers/status"),
    ours("create patch", "addressclaims vpcusers"),
    ours("delete", "relays tunnels addressclaims vpcusers vpcsessions"),
    core("list watch patch", "tunnelnodes proxies"),
    core("update", "tunnelnodes/status proxies/status"),
    core("delete", "tunnelnodes"),
    local("get list watch create patch delete", "", "secrets"),
    local("list watch create update delete", "discovery.k8s.io", "endpointslices"),
    local("get create update", "coordination.k8s.io", "leases"),
    local("list watch delete", "coordination.apoxy.dev", "leases"),
];

const OF_RELAY: &[Rights] = &[
    ours("list watch", "vpcnetworks vpcservices vpcpolicies relays tunnels addressclaims vpcusers vpcsessions"),
    ours("get create", "vpcsessions"),
    ours("list watch", "vpcdevices"),
    ours("create update delete", "relays"),
    ours("create patch delete", "tunnels"),
    ours("update", "tunnels/status"),
    ours("create patch", "addressclaims"),
    core("list watch", "tunnelnodes"),
    Rights { group: "authentication.k8s.io", ..ours("create", "tokenreviews") },
    Rights { scope: Scope::Object(RELAY_CERTIFICATE), ..local("list watch", "", "secrets") },
    local("list watch", "discovery.k8s.io", "endpointslices"),
    local("list watch create patch delete", "coordination.apoxy.dev", "leases"),
];

const FOR_BRIDGING: &[Rights] = &[
    everywhere("list watch", "", "namespaces nodes pods services"),
    everywhere("patch", "", "pods/status"),
    Rights { scope: Scope::Named("cilium-config"), ..everywhere("list watch", "", "configmaps") },
    everywhere("create patch delete", "", "services"),
    everywhere("delete", "", "endpoints"),
    everywhere("list watch create update delete", "discovery.k8s.io", "endpointslices"),
];
const FOR_ENDPOINTS: Rights = everywhere("list watch", "", "endpoints");

const OF_GATEWAY: &[Rights] = &[local("list watch", "discovery.k8s.io", "endpointslices")];

const OF_NODE: &[Rights] = &[
    everywhere("list watch", "", "nodes services"),
    everywhere("list watch", "discovery.k8s.io", "endpointslices"),
    everywhere("list watch", "networking.k8s.io", "servicecidrs"),
];

pub async fn check(cluster: &Cluster, namespace: &str) -> Vec<Check> {
    let (user, manager, relay, optional) = tokio::join!(
        of_user(cluster, namespace),
        of_account(cluster, namespace, MANAGER, OF_MANAGER, ""),
        of_account(cluster, namespace, RELAY, OF_RELAY, ""),
        of_optional_roles(cluster, namespace)
    );
    let outcomes = [("your rights", user), ("the manager's rights", manager), ("the relays' rights", relay)];
    let checks = outcomes.into_iter().map(|(what, check)| check.unwrap_or_else(|error| TOPIC.unchecked(what, &error)));
    checks.chain(optional.unwrap_or_else(|error| vec![TOPIC.unchecked("the rights for bridging", &error)])).collect()
}

/// Checks the permissions for bridging and for `vpc-node`, if they are in use. Bridging is in use if the manager's
/// Deployment enables it or the gateways' ServiceAccount exists.
async fn of_optional_roles(cluster: &Cluster, namespace: &str) -> Result<Vec<Check>> {
    let (accounts, deployments) =
        (cluster.within::<ServiceAccount>(namespace), cluster.within::<Deployment>(namespace));
    let (gateway, node, manager) =
        tokio::try_join!(accounts.get(GATEWAY), accounts.get(NODE), deployments.get(MANAGER))?;
    let pod = manager.and_then(|manager| manager.0.ok()?.spec?.template.spec);
    let flags: Vec<_> = pod.into_iter().flat_map(|pod| pod.containers).flat_map(|it| it.args).flatten().collect();
    let has = |wanted: &str| flags.iter().any(|flag| flag == wanted);
    let mut checks = Vec::new();
    if gateway.is_some() || has("--bridge=on") {
        let mut rights = FOR_BRIDGING.to_vec();
        rights.extend(has("--backend-source=endpoints").then_some(FOR_ENDPOINTS));
        checks.push(of_account(cluster, namespace, MANAGER, &rights, " for bridging").await?);
        checks.push(of_account(cluster, namespace, GATEWAY, OF_GATEWAY, " for bridging").await?);
    }
    if node.is_some() {
        checks.push(of_account(cluster, namespace, NODE, OF_NODE, "").await?);
    }
    Ok(checks)
}

async fn of_user(cluster: &Cluster, namespace: &str) -> Result<Check> {
    let is_allowed = async |wanted| {
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(wanted), ..Default::default() };
        let review = cluster.all().create(&SelfSubjectAccessReview { spec, ..Default::default() }).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    };
    Ok(match missing(OF_USER, namespace, is_allowed).await? {
        None => TOPIC.passed("you may use every command"),
        Some(missing) => TOPIC
            .warning(format!("some commands will fail, since you may not {missing}"), "ask a cluster administrator"),
    })
}

async fn of_account(
    cluster: &Cluster,
    namespace: &str,
    account: &str,
    rights: &[Rights],
    purpose: &str,
) -> Result<Check> {
    let name = format!("ServiceAccount {namespace}/{account}");
    if cluster.within::<ServiceAccount>(namespace).get(account).await?.is_none() {
        return Ok(TOPIC.warning(
            format!("there is no {name}"),
            "install the chart, unless this role runs under another identity",
        ));
    }
    let is_allowed = async |wanted| {
        let groups = [
            "system:authenticated".to_owned(),
            "system:serviceaccounts".to_owned(),
            format!("system:serviceaccounts:{namespace}"),
        ];
        let spec = SubjectAccessReviewSpec {
            user: Some(format!("system:serviceaccount:{namespace}:{account}")),
            groups: Some(groups.into()),
            resource_attributes: Some(wanted),
            ..Default::default()
        };
        let review = cluster.all().create(&SubjectAccessReview { spec, ..Default::default() }).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    };
    Ok(match missing(rights, namespace, is_allowed).await? {
        None => TOPIC.passed(format!("{name} has the rights that it needs{purpose}")),
        Some(missing) => TOPIC.failed(
            format!("{name} may not {missing}, which it needs{purpose}"),
            "run `helm upgrade`, which restores the chart's roles and bindings",
        ),
    })
}

/// Returns a description of the denied permissions, or `None` if all are granted.
async fn missing(
    rights: &[Rights],
    namespace: &str,
    is_allowed: impl AsyncFn(ResourceAttributes) -> Result<bool>,
) -> Result<Option<String>> {
    let each = rights.iter().flat_map(|rights| {
        rights
            .resources
            .split(' ')
            .flat_map(move |resource| rights.verbs.split(' ').map(move |verb| (rights, resource, verb)))
    });
    let ask = async |(Rights { group, scope, .. }, path, verb): (&Rights, &str, &'static str)| {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let wanted = ResourceAttributes {
            verb: Some(verb.to_owned()),
            group: Some((*group).to_owned()),
            resource: Some(resource.to_owned()),
            subresource: Some(subresource.to_owned()),
            namespace: matches!(scope, Scope::Namespace | Scope::Object(_)).then(|| namespace.to_owned()),
            name: if let Scope::Object(name) | Scope::Named(name) = scope { Some((*name).to_owned()) } else { None },
            ..Default::default()
        };
        // Two API groups have Leases, so the message names the group.
        let shown = if resource == "leases" { format!("{path}.{group}") } else { path.to_owned() };
        Ok((!is_allowed(wanted).await?).then_some((shown, verb)))
    };
    let answers: Result<Vec<_>> = stream::iter(each).map(ask).buffered(PARALLEL_REVIEWS).try_collect().await;
    let mut denied = BTreeMap::<_, Vec<_>>::new();
    answers?.into_iter().flatten().for_each(|(resource, verb)| denied.entry(resource).or_default().push(verb));
    Ok((!denied.is_empty())
        .then(|| list(denied.iter().map(|(resource, verbs)| format!("{} {resource}", verbs.join("/"))))))
}
