//! The Proxy controller, which maintains a Proxy's credential, its pods, its replicas' addresses and its conditions.

mod bootstrap;
mod cert_manager;
mod manifests;
mod objects;
mod plan;
mod pods;

use std::sync::Arc;

use kube::{Resource, ResourceExt};
use vpc_api::{
    claim::{Holder, REPLICA_HOLDER},
    condition::{self, Conditioned},
    network::VPCNetwork,
    proxy::{FINALIZER, INTERNAL_ULA, Proxy, ProxyStatus, Replica},
};
use vpc_auth::{jwt::IdentityKey, token::Token};
use vpc_k8s::{
    Cluster,
    cache::{Cache, Subscription},
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{ApiError, Kind, Objects, Readable, Result, Stored},
    secrets::{self, IDENTITY_KEY, JWKS, Owner},
};

pub use self::manifests::PodTemplate;
use self::{
    bootstrap::{BOOTSTRAP, SCRIPT, XDS_TRUST},
    plan::{Facts, Pods},
};
use super::{
    Context,
    credential::{self, Credential, token_in},
    https::{self, Managed, Names},
    presence, system,
    tls_secrets::{POLL_INTERVAL, Unusable},
};

pub struct ProxyReconciler {
    context: Arc<Context>,
    certificates: Objects<cert_manager::Certificate>,
}

impl Reconciler for ProxyReconciler {
    type Primary = Proxy;
    const NAME: &str = "proxy";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Proxy>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        let mut subscriptions = vec![
            self.follow_own(&caches.services, queue),
            self.follow_own(&caches.secrets, queue),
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
        ];
        if let Some(workloads) = &caches.workloads {
            subscriptions.push(self.follow_own(&workloads.deployments, queue));
            subscriptions
                .extend([self.follow_own(&workloads.accounts, queue), self.follow_own(&workloads.budgets, queue)]);
        }
        subscriptions
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, events, options, .. } = &*self.context;
        let credential = Credential::of(&self.context, Owner::Proxy, &caches.proxies, name);
        // These go before the finalizer does, so that a new Proxy of this name gets none of them.
        if caches.proxies.get(name).is_none_or(|proxy| proxy.meta().deletion_timestamp.is_some()) {
            pods::remove(&self.context, name).await?;
            cert_manager::remove(&self.certificates, caches, name).await?;
        }
        let Some(stored) = credential.live_owner(FINALIZER, REPLICA_HOLDER).await? else {
            return Ok(Next::AwaitChange);
        };
        let Some(proxy) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };

        let cached = || credential.cached(&stored).as_deref().and_then(token_in);
        let (token, refusal) =
            credential::or_else(self.ensure_token(&credential, &stored, proxy).await.map(Some), cached)?;
        let credentials = token.as_ref().map(|token| credential.status(token.id(), Some(token)));
        // The xDS servers learn of a revocation from this write, so nothing may delay it. The write triggers another
        // reconcile, which does the rest.
        if let Some(status) =
            proxy.status.as_ref().filter(|status| status.credentials.is_some() && status.credentials != credentials)
        {
            caches.proxies.replace_status(proxy.meta(), &ProxyStatus { credentials, ..status.clone() }).await?;
            return Ok(Next::AwaitChange);
        }
        let network = proxy.network().and_then(|network| caches.networks.get(network));
        let readable = network.as_deref().and_then(Readable::readable);
        let mut managed = readable.map(|network| Managed::of(network, caches, options)).unwrap_or_default();
        let pods = match (readable.zip(managed.proxies.iter().find(|it| it.name == name)), &token) {
            (Some((network, wanted)), Some(token)) => {
                Pods::Managed(pods::ensure(&self.context, proxy, token, network, wanted).await?)
            }
            (Some(_), None) => Pods::Managed(None),
            // A network that cannot be read says nothing about the pods.
            (None, _) if network.is_some() && readable.is_none() => Pods::Unmanaged,
            (None, _) => {
                pods::remove(&self.context, name).await?;
                managed.refused.remove(name).map_or(Pods::Unmanaged, |refusal| Pods::Managed(Some(refusal)))
            }
        };
        let (uncertified, pending) = match readable {
            Some(network) => (self.first_uncertified(proxy, network), self.first_pending(proxy, network).await?),
            None => (None, None),
        };
        let facts = Facts {
            credentials,
            pods,
            refused_host: uncertified.or(managed.unnamed.remove(name)),
            network_exists: network.is_some(),
            unresolved: self.first_unresolved(proxy).await?.or(pending),
            replicas: self.live_replicas(name, proxy).await?,
        };
        let status = plan::status(proxy, facts, &condition::timestamp());
        if proxy.status.as_ref() != Some(&status) {
            caches.proxies.replace_status(proxy.meta(), &status).await?;
            events.readiness(&stored, proxy.conditions(), &status.conditions).await;
        }
        refusal?;
        let is_polled =
            proxy.spec.listeners.iter().any(|listener| listener.tls.is_some() && !listener.uses_network_ca());
        let has_failed = status.conditions.iter().any(|condition| condition.reason == "NotDeployed");
        Ok(if is_polled || has_failed { Next::After(POLL_INTERVAL) } else { Next::AwaitChange })
    }
}

impl ProxyReconciler {
    pub fn new(context: Arc<Context>, cluster: &Cluster) -> Arc<Self> {
        Arc::new(Self { certificates: cluster.within(&context.options.namespace), context })
    }

    /// Follows the objects that the manager has made for Proxies.
    fn follow_own<K: Kind>(self: &Arc<Self>, cache: &Cache<K>, queue: &Queue<Proxy>) -> Subscription {
        self.map(cache, queue, |_, change, queue| {
            change.sides().filter_map(objects::proxy_of).for_each(|name| queue.push(name))
        })
    }

    fn first_uncertified(&self, proxy: &Proxy, network: &VPCNetwork) -> Option<Unusable> {
        let names = Names::of(network, &self.context.options);
        let issued =
            proxy.spec.listeners.iter().filter(|it| it.tls.as_ref().is_some_and(|tls| tls.secret_ref.is_none()));
        issued.into_iter().find_map(|listener| {
            let hosts = https::certified_hosts(proxy, listener, network);
            let outside = hosts.iter().find(|host| listener.uses_network_ca() && !names.covers(host));
            let cure = format!("add its domain to spec.tls.domains of network {}", network.name_any());
            match outside {
                Some(host) => Some(("OutsideDomains", format!("the network's CA may not issue for {host}: {cure}"))),
                None => hosts
                    .is_empty()
                    .then(|| ("NoHost", format!("port {} has no host to get a certificate for", listener.port))),
            }
        })
    }

    async fn first_pending(&self, proxy: &Proxy, network: &VPCNetwork) -> Result<Option<Unusable>> {
        let caches = &self.context.caches;
        let lacks_ca =
            proxy.spec.listeners.iter().any(|it| it.uses_network_ca()) && https::authorities(caches, network).is_none();
        let no_ca = || ("NoCA", "the network has no usable CA yet: if that lasts, see the manager's log".to_owned());
        Ok(cert_manager::ensure(&self.certificates, caches, proxy, network).await?.or(lacks_ca.then(no_ca)))
    }

    async fn ensure_token(
        &self,
        credential: &Credential<'_, Proxy>,
        stored: &Stored<Proxy>,
        proxy: &Proxy,
    ) -> Result<Token> {
        let current = credential.current(stored).await?;
        let token = current.as_deref().and_then(token_in).unwrap_or_else(Token::generate);
        let (bundle, managers) = (credential.ca_bundle()?, self.context.options.xds_addresses());
        let mut files = vec![
            (BOOTSTRAP, bootstrap::file(proxy, &token, &bundle, &managers)),
            (SCRIPT, bootstrap::script(&proxy.spec.shutdown)),
            (XDS_TRUST, bootstrap::trust_file(&bundle)),
        ];
        if proxy.wants_pods() {
            let kept = current.as_deref().and_then(|current| secrets::json(current, IDENTITY_KEY));
            files.extend(
                identity_files(kept, &credential.secret_name)
                    .map_err(|error| ApiError::Refused(format!("{error:#}")))?,
            );
        }
        let files = Vec::from_iter(files.iter().map(|(name, contents)| (*name, contents.as_str())));
        credential.store(stored, current, &token, &files).await?;
        Ok(token)
    }

    async fn first_unresolved(&self, proxy: &Proxy) -> Result<Option<Unusable>> {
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

fn identity_files(kept: Option<IdentityKey>, issuer: &str) -> anyhow::Result<[(&'static str, String); 2]> {
    let kept = kept.filter(|key| key.keyring.jwks().is_ok());
    let key = kept.map_or_else(|| IdentityKey::generate(issuer.to_owned()), Ok)?;
    Ok([(IDENTITY_KEY, serde_json::to_string(&key)?), (JWKS, serde_json::to_string(&key.keyring.jwks()?)?)])
}
