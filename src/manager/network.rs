//! The VPCNetwork controller, which is the only writer of a network's ID, token and CA.

mod authority;
mod draining;
mod plan;

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use vpc_api::{
    claim::{AddressClaim, Holder, NETWORK_HOLDER},
    condition::{self, Conditioned},
    network::VPCNetwork,
};
use vpc_auth::token::Token;
use vpc_k8s::{
    cache::Subscription,
    claims::is_held_by,
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{self, ApiError, Readable, Stored},
    secrets::{self, Owner},
};
use vpc_types::address::{ID_LIMIT, NetworkPrefix, Ranges};

use self::plan::{Facts, Problem};
use super::{
    Context,
    credential::{self, Credential, token_in},
    https::Managed,
    identity_providers::Monitor,
    sweeper,
};

pub struct NetworkReconciler {
    context: Arc<Context>,
    monitor: Arc<Monitor>,
    /// Serializes ID allocation. Every new network wants the lowest free ID, so racing would only waste API calls.
    allocating: tokio::sync::Mutex<()>,
}

impl Reconciler for NetworkReconciler {
    type Primary = VPCNetwork;
    const NAME: &str = "vpcnetwork";

    fn subscribe(self: &Arc<Self>, queue: &Queue<VPCNetwork>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        self.monitor.report_to(queue.clone());
        vec![
            self.map(&caches.networks, queue, |this, change, queue| {
                queue.push(change.name());
                // Another network may have been waiting for the ID.
                if let Some(id) = change.old.as_ref().and_then(|old| old.readable()?.id()) {
                    queue.push_all(this.context.caches.networks.by(&Key::NetworkId(id)));
                }
            }),
            self.map(&caches.proxies, queue, |_, change, queue| {
                if change.alters(|proxy| Some((proxy.spec.clone(), proxy.metadata.deletion_timestamp.is_some()))) {
                    change
                        .sides()
                        .filter_map(|proxy| proxy.readable()?.network())
                        .for_each(|network| queue.push(network));
                }
            }),
            self.map(&caches.services, queue, |this, change, queue| {
                if change.alters(|service| Some(service.is_terminating())) {
                    let has_records = |name: &&str| {
                        this.context
                            .caches
                            .networks
                            .get(name)
                            .is_some_and(|it| it.readable().is_some_and(|it| !it.records().is_empty()))
                    };
                    change
                        .sides()
                        .filter_map(|service| Some(service.readable()?.network()))
                        .filter(has_records)
                        .for_each(|network| queue.push(network));
                }
                // A service's name may be one that a Proxy wants.
                if change.alters(|service| Some((service.hostname().to_owned(), service.labels().clone()))) {
                    let (proxies, services) =
                        (&this.context.caches.proxies, change.sides().filter_map(Readable::readable));
                    let keys = services
                        .map(|service| Key::Network(service.network().to_owned()))
                        .chain([Key::Service(change.name().to_owned())]);
                    for proxy in keys.flat_map(|key| proxies.by(&key)) {
                        proxy
                            .readable()
                            .filter(|proxy| proxy.wants_pods())
                            .and_then(|proxy| proxy.network())
                            .inspect(|network| queue.push(network));
                    }
                }
                if change.alters(|service| {
                    service.spec.service_ref.as_ref().map(|_| (service.network().to_owned(), service.is_terminating()))
                }) {
                    change.sides().filter_map(Readable::readable).for_each(|service| queue.push(service.network()));
                }
            }),
            self.map(&caches.secrets, queue, |this, change, queue| match Owner::of(change.name()) {
                Some((Owner::Network | Owner::NetworkAuthority, network)) => queue.push(network),
                _ if change.name() == secrets::AUTHORITY => queue.push_all(this.context.caches.networks.all()),
                _ => {}
            }),
            self.map(&caches.claims, queue, |this, change, queue| {
                for claim in change.sides().filter_map(Readable::readable) {
                    if change.adds_or_removes() || claim.spec.index.is_none() {
                        queue.push_all(this.context.caches.networks.by(&Key::NetworkId(claim.spec.network_id)));
                    }
                }
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, options, events, .. } = &*self.context;
        let credential = Credential::of(&self.context, Owner::Network, &caches.networks, name);
        let Some(stored) = caches.networks.get(name) else {
            credential.revoke_if_orphaned().await?;
            authority::secret_of(&self.context, name).revoke_if_orphaned().await?;
            return Ok(Next::AwaitChange);
        };
        let Some(network) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };

        let prefix = self.ensure_prefix(network).await?;
        let cached =
            || credential.cached(&stored).as_deref().and_then(token_in).filter(|_| network.spec.network_token.enabled);
        let (token, refusal) = credential::or_else(self.ensure_token(&credential, &stored, network).await, cached)?;
        let ranges = prefix.as_ref().ok().zip(network.ipv4_range().ok()).map(|(&prefix, ipv4)| Ranges { prefix, ipv4 });
        // Trouble with the CA must not hold up the rest of the status, which may revoke a token.
        let authority = authority::ensure(&self.context, &stored, network).await;
        let mut proxies = Managed::of(network, caches, options).proxies;
        let drain_end = draining::carry_over(&mut proxies, network.proxies(), Timestamp::now());
        let facts = Facts {
            ca_bundle: authority.as_ref().map_or_else(|_| network.status.as_ref()?.ca_bundle.clone(), Clone::clone),
            services: caches.services.names_by(&Key::Network(name.to_owned())),
            proxies,
            providers: self.monitor.findings(network),
            prefix,
            gateway_account: caches
                .bridge
                .as_ref()
                .filter(|_| caches.services.count(&Key::Bridged(name.to_owned())) > 0)
                .map(|bridge| bridge.gateway_account.clone()),
            ipv4_exhausted: ranges.is_some_and(|ranges| caches.claims.is_ipv4_exhausted(ranges)),
            credentials: token.map(|token| credential.status(token.id(), Some(&token))),
        };
        let status = plan::status(network, facts, &options.dns_zone, &condition::timestamp());
        if network.status.as_ref() != Some(&status) {
            caches.networks.replace_status(network.meta(), &status).await?;
            events.readiness(&stored, network.conditions(), &status.conditions).await;
        }
        refusal?;
        let ca_check = authority?.map(|_| (options.ca_lifetime / 32).min(Duration::from_secs(3600)));
        Ok(ca_check.into_iter().chain(drain_end).min().map_or(Next::AwaitChange, Next::After))
    }
}

impl NetworkReconciler {
    pub fn new(context: Arc<Context>, monitor: Arc<Monitor>) -> Arc<Self> {
        Arc::new(Self { context, monitor, allocating: tokio::sync::Mutex::default() })
    }

    /// Creates the network's token if needed, and returns it. A disabled token is revoked, and gives `None`.
    async fn ensure_token(
        &self,
        credential: &Credential<'_, VPCNetwork>,
        stored: &Stored<VPCNetwork>,
        network: &VPCNetwork,
    ) -> objects::Result<Option<Token>> {
        let (events, secret) = (&self.context.events, &credential.secret_name);
        if !network.spec.network_token.enabled {
            if credential.revoke().await? {
                events.normal(stored, "TokenRevoked", "spec.networkToken.enabled is false").await;
            }
            return Ok(None);
        }
        let current = credential.current(stored).await?;
        let (existed, kept) = (current.is_some(), current.as_deref().and_then(token_in));
        let token = kept.clone().unwrap_or_else(Token::generate);
        credential.store(stored, current, &token, &[]).await?;
        if kept.is_none() && existed {
            let note = format!("Secret {secret} held no token of at least 32 characters, so it has a new one");
            events.warning(stored, "TokenReplaced", &note).await;
        } else if kept.is_none() && network.status.as_ref().is_some_and(|status| status.credentials.is_some()) {
            events.normal(stored, "TokenRotated", &format!("Secret {secret} holds a new token")).await;
        }
        Ok(Some(token))
    }

    async fn ensure_prefix(&self, network: &VPCNetwork) -> anyhow::Result<Result<NetworkPrefix, Problem>> {
        let holder = Holder::network(&network.name_any());
        Ok(match network.prefix() {
            None => self.allocate(&holder).await?.ok_or(Problem::Exhausted),
            Some(Ok(prefix)) if prefix.id() == 0 => Err(Problem::Invalid("ID 0 is the system network's".to_owned())),
            Some(Ok(prefix)) => self.adopt(prefix.id(), holder).await?.map(|()| prefix),
            Some(Err(error)) => Err(Problem::Invalid(error.to_string())),
        })
    }

    async fn allocate(&self, holder: &Holder) -> anyhow::Result<Option<NetworkPrefix>> {
        let caches = &self.context.caches;
        let _turn = self.allocating.lock().await;
        let held = caches.claims.held_by(holder).into_iter().map(|claim| claim.spec.network_id);
        // An ID in a network's status belongs to that network, even before it has an AddressClaim.
        let unused = (1..ID_LIMIT).filter(|id| caches.networks.count(&Key::NetworkId(*id)) == 0);
        let candidates = held.chain(unused).map(|id| AddressClaim::on(id, None, holder.clone(), None));
        let won = caches.claims.allocate(candidates).await?;
        Ok(won.map(|claim| self.context.options.overlay_prefix.network(claim.spec.network_id)))
    }

    /// Makes sure that the ID in a network's status is claimed for it.
    async fn adopt(&self, id: u32, holder: Holder) -> anyhow::Result<Result<(), Problem>> {
        let caches = &self.context.caches;
        let wanted = AddressClaim::on(id, None, holder, None);
        let Some(existing) = caches.claims.get(&wanted.name_any()) else {
            return if caches.claims.acquire(&wanted).await? { Ok(Ok(())) } else { Err(ApiError::Stale.into()) };
        };
        match existing.readable() {
            // An unreadable claim still stops other networks from taking the ID.
            None => {}
            Some(_) if is_held_by(&existing, &wanted.spec.holder) => {}
            Some(claim) if claim.spec.holder.kind == NETWORK_HOLDER && sweeper::is_abandoned(caches, claim) => {
                caches.claims.assign(&existing, &wanted).await?;
            }
            Some(claim) => return Ok(Err(Problem::HeldBy(claim.spec.holder.name.clone()))),
        }
        Ok(Ok(()))
    }
}
