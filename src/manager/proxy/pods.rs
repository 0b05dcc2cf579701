//! Starts and removes the pods of a managed Proxy, and finds out whether members can connect to them.

use kube::{Resource, ResourceExt};
use serde_json::json;
use vpc_api::{
    condition::{self, Conditioned, READY},
    network::VPCNetwork,
    proxy::{self, ManagedProxy, Proxy},
};
use vpc_auth::token::Token;
use vpc_k8s::{
    objects::{ApiError, Readable, Result},
    secrets::Owner,
};
use vpc_types::key::seed_of;

use super::{bootstrap, manifests::Manifests, objects};
use crate::{Context, NAME, caches::Workloads, tls_secrets::Unusable};

/// Makes the objects, and returns why no member can connect, if none can.
pub async fn ensure(
    context: &Context,
    proxy: &Proxy,
    token: &Token,
    network: &VPCNetwork,
    wanted: &ManagedProxy,
) -> Result<Option<Unusable>> {
    let Context { caches, options, .. } = context;
    let Some((workloads, template)) = caches.workloads.as_ref().zip(options.proxy_template.as_ref()) else {
        return Ok(None);
    };
    let start = format!("{} {} {:?}", token.id(), bootstrap::script(&proxy.spec.shutdown), options.xds_addresses());
    let manifests = Manifests {
        proxy,
        template,
        relays: options.sidecar_relays(),
        start_digest: seed_of(start.as_bytes()),
        owner: workloads.accounts.get(NAME).and_then(|own| own.readable()?.owner_ref(&())).map(|owner| json!(owner)),
    };
    let service = proxy::service_name(&wanted.name);
    let written = async {
        // A service cannot move to another network.
        if caches
            .services
            .get(&service)
            .is_some_and(|it| it.readable().is_some_and(|it| it.network() != network.name_any()))
        {
            objects::remove(&caches.services, &service, &wanted.name).await?;
        }
        objects::ensure(&caches.services, manifests.service()).await?;
        objects::ensure(&workloads.accounts, manifests.account()).await?;
        objects::ensure(&workloads.deployments, manifests.deployment()).await?;
        objects::ensure(&workloads.budgets, manifests.budget()).await
    };
    match written.await {
        Err(ApiError::Refused(why)) => Ok(Some(("NotDeployed", why))),
        Ok(())
            if !network
                .proxies()
                .iter()
                .any(|known| ManagedProxy { draining: Vec::new(), ..known.clone() } == *wanted) =>
        {
            Ok(Some(("Pending", "the network's status does not have it yet".to_owned())))
        }
        written => written.map(|()| obstacle(context, workloads, &wanted.name)),
    }
}

fn obstacle(Context { caches, options, .. }: &Context, workloads: &Workloads, proxy: &str) -> Option<Unusable> {
    let (service, name) = (caches.services.get(&proxy::service_name(proxy)), Owner::Proxy.secret_name(proxy));
    let service = service.as_deref().and_then(Readable::readable);
    let ready = service.and_then(|service| {
        condition::find(service.conditions(), READY)
            .filter(|ready| ready.observed_generation >= service.meta().generation)
    });
    let status = workloads.deployments.get(&name).and_then(|deployment| deployment.readable()?.status.clone());
    let failure =
        status.iter().flat_map(|status| status.conditions.iter().flatten()).find(|it| it.type_ == "ReplicaFailure");
    match (ready, failure.and_then(|failure| failure.message.as_ref())) {
        (Some(ready), _) if ready.holds() => None,
        (_, Some(why)) => Some(("NotDeployed", format!("Deployment {name} cannot start a pod: {why:.500}"))),
        (Some(ready), _) if ready.reason != "NoEndpoints" => {
            Some(("NotDeployed", format!("its VPCService is not ready: {}", ready.message)))
        }
        _ => Some((
            "NoReplicas",
            format!(
                "no pod is ready: see `kubectl -n {} describe pods -l vpc.apoxy.dev/proxy={proxy}`",
                options.namespace
            ),
        )),
    }
}

pub async fn remove(Context { caches, .. }: &Context, proxy: &str) -> Result<()> {
    let (Some(workloads), name) = (&caches.workloads, Owner::Proxy.secret_name(proxy)) else { return Ok(()) };
    objects::remove(&caches.services, &proxy::service_name(proxy), proxy).await?;
    objects::remove(&workloads.deployments, &name, proxy).await?;
    objects::remove(&workloads.budgets, &name, proxy).await?;
    objects::remove(&workloads.accounts, &name, proxy).await
}
