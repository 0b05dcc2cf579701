//! The Proxy controller, which maintains a Proxy's credential, its replicas' addresses and its conditions.

mod bootstrap;
mod plan;

use std::sync::Arc;

use kube::Resource;
use vpc_api::{
    claim::{Holder, REPLICA_HOLDER},
    condition::{self, Conditioned},
    proxy::{FINALIZER, INTERNAL_ULA, Proxy, ProxyStatus, Replica},
};
use vpc_auth::token::Token;
use vpc_k8s::{
    cache::Subscription,
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{self, Readable, Stored},
    secrets::{self, Owner},
};

use self::plan::Facts;
use super::{
    Context,
    credential::{self, Credential, token_in},
    presence, system,
    tls_secrets::{POLL_INTERVAL, Unusable},
};

pub struct ProxyReconciler {
    context: Arc<Context>,
}

impl Reconciler for ProxyReconciler {
    type Primary = Proxy;
    const NAME: &str = "proxy";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Proxy>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        vec![
            self.map(&caches.proxies, queue, |_, change, queue| queue.push(change.name())),
            self.map(&caches.secrets, queue, |this, change, queue| match Owner::of(change.name()) {
                Some((Owner::Proxy, name)) => queue.push(name),
                _ if change.name() == secrets::XDS_CERTIFICATE => queue.push_all(this.context.caches.proxies.all()),
                _ => {}
            }),
            self.map(&caches.networks, queue, |this, change, queue| {
                queue.push_all(this.context.caches.proxies.by(&Key::Network(change.name().to_owned())));
            }),
            self.map(&caches.services, queue, |this, change, queue| {
                queue.push_all(this.context.caches.proxies.by(&Key::Service(change.name().to_owned())));
            }),
            self.map(&caches.managers, queue, |this, change, queue| {
                if change.new.is_none() {
                    queue.push_all(this.context.caches.proxies.all());
                }
            }),
            self.map(&caches.claims, queue, |_, change, queue| {
                change
                    .old
                    .iter()
                    .filter_map(|claim| claim.readable()?.spec.holder.owner(REPLICA_HOLDER))
                    .for_each(|name| queue.push(name));
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, events, .. } = &*self.context;
        let credential = Credential::of(&self.context, Owner::Proxy, &caches.proxies, name);
        let Some(stored) = credential.live_owner(FINALIZER, REPLICA_HOLDER).await? else {
            return Ok(Next::AwaitChange);
        };
        let Some(proxy) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };

        let cached = || credential.cached(&stored).as_deref().and_then(token_in);
        let (token, refusal) =
            credential::or_else(self.ensure_token(&credential, &stored, proxy).await.map(Some), cached)?;
        let credentials = token.map(|token| credential.status(token.id(), Some(&token)));
        // The xDS servers learn of a revocation from this write, so nothing may delay it. The write triggers another
        // reconcile, which does the rest.
        if let Some(status) =
            proxy.status.as_ref().filter(|status| status.credentials.is_some() && status.credentials != credentials)
        {
            caches.proxies.replace_status(proxy.meta(), &ProxyStatus { credentials, ..status.clone() }).await?;
            return Ok(Next::AwaitChange);
        }
        let facts = Facts {
            credentials,
            network_exists: proxy.network().is_some_and(|network| caches.networks.get(network).is_some()),
            unresolved: self.first_unresolved(proxy).await?,
            replicas: self.live_replicas(name, proxy).await?,
        };
        let status = plan::status(proxy, facts, &condition::timestamp());
        if proxy.status.as_ref() != Some(&status) {
            caches.proxies.replace_status(proxy.meta(), &status).await?;
            events.readiness(&stored, proxy.conditions(), &status.conditions).await;
        }
        refusal?;
        Ok(proxy.tls_secrets().next().map_or(Next::AwaitChange, |_| Next::After(POLL_INTERVAL)))
    }
}

impl ProxyReconciler {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context })
    }

    async fn ensure_token(
        &self,
        credential: &Credential<'_, Proxy>,
        stored: &Stored<Proxy>,
        proxy: &Proxy,
    ) -> objects::Result<Token> {
        let current = credential.current(stored).await?;
        let token = current.as_deref().and_then(token_in).unwrap_or_else(Token::generate);
        let file = bootstrap::file(proxy, &token, &credential.ca_bundle()?, &self.context.options.xds_addresses());
        let files = [("envoy.json", file.as_str()), ("run.sh", &bootstrap::script(&proxy.spec.shutdown))];
        credential.store(stored, current, &token, &files).await?;
        Ok(token)
    }

    async fn first_unresolved(&self, proxy: &Proxy) -> objects::Result<Option<Unusable>> {
        let network = proxy.network().unwrap_or_default();
        let services = &self.context.caches.services;
        let is_in_network =
            |name| services.get(name).is_some_and(|service| service.readable().is_some_and(|s| s.network() == network));
        if let Some(missing) = proxy.backends().find(|backend| !is_in_network(&backend.name)) {
            return Ok(Some(("ServiceNotFound", format!("network {network} has no VPCService {}", missing.name))));
        }
        for secret in proxy.tls_secrets() {
            if let Err(unusable) = self.context.tls_secrets.get(secret, network).await? {
                return Ok(Some(unusable));
            }
        }
        Ok(None)
    }

    /// Returns the replicas whose manager is alive, each with its address. The claim of a replica that has left is kept
    /// for the quarantine period, so the replica keeps its address if it reconnects to another manager.
    async fn live_replicas(&self, name: &str, proxy: &Proxy) -> anyhow::Result<Vec<Replica>> {
        let Context { caches, options, .. } = &*self.context;
        let mut replicas = Vec::new();
        for mut replica in proxy.replicas().iter().cloned() {
            if caches.managers.get_or_fetch(&presence::lease_name(&replica.manager)).await?.is_none() {
                continue;
            }
            let listed = replica
                .address(INTERNAL_ULA)
                .and_then(|address| system::replica_index(options.overlay_prefix, address));
            let holder = Holder::entry(REPLICA_HOLDER, name, &replica.name);
            let index = system::claim(&caches.claims, holder, listed, system::REPLICA_INDEXES).await?;
            replica.set_address(INTERNAL_ULA, &system::replica_address(options.overlay_prefix, index).to_string());
            replicas.push(replica);
        }
        Ok(replicas)
    }
}
