//! Keeps a Tunnel and a claim for each connection, and no Tunnel without one. Joins do not wait for this.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{Resource, ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    addresses::claim_for,
    registration::Registration,
    roster::{Member, Roster},
};
use crate::{
    api::{
        common::NameRef,
        tunnel::{Identity, Tunnel, TunnelSpec, TunnelStatus},
    },
    cluster::{
        cache::{Cache, Subscription},
        claims::{Claims, is_held_by},
        controller::{Next, Queue, Reconciler},
        objects::{self, ApiError, Only, Readable},
    },
    overlay::labels,
    wire::control::{NETWORK_TOKEN, Reason},
};

const RECHECK_WITHOUT_NAME: Duration = Duration::from_secs(2);
const PARALLEL_DELETES: usize = 32;

pub struct TunnelKeeper {
    relay: String,
    roster: Arc<Mutex<Roster>>,
    tunnels: Arc<Cache<Tunnel>>,
    claims: Arc<Claims>,
    registration: Arc<Registration>,
    queue: OnceLock<Queue<Tunnel>>,
}

impl Reconciler for TunnelKeeper {
    type Primary = Tunnel;
    const NAME: &str = "tunnel";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Tunnel>) -> Vec<Subscription> {
        self.queue.set(queue.clone()).ok();
        self.roster.lock().everyone().for_each(|member| queue.push(&member.tunnel));
        vec![
            self.map(&self.tunnels, queue, |_, change, queue| queue.push(change.name())),
            self.map(&self.claims, queue, |this, change, queue| {
                if let Some(claim) = change.old.as_ref().and_then(|old| old.readable())
                    && let (Some(network), Some(index)) = (&claim.spec.holder.network, claim.spec.index)
                    && let Some(member) = this.roster.lock().at(network, index)
                {
                    queue.push(&member.tunnel);
                }
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let member = self.roster.lock().by_tunnel(name);
        let tunnel = self.tunnels.get(name);
        if !self.registration.owns_name() && (member.is_some() || tunnel.is_some()) {
            return Ok(Next::After(RECHECK_WITHOUT_NAME));
        }
        match (member, tunnel) {
            (Some(member), _) if self.ensure_claim(&member).await? => self.ensure_tunnel(&member).await?,
            (_, Some(tunnel)) => self.tunnels.delete(tunnel.meta(), Only::ThisObject).await?,
            (_, None) => {}
        }
        Ok(Next::AwaitChange)
    }
}

impl TunnelKeeper {
    pub fn new(
        relay: &str,
        roster: Arc<Mutex<Roster>>,
        tunnels: Arc<Cache<Tunnel>>,
        claims: Arc<Claims>,
        registration: Arc<Registration>,
    ) -> Arc<Self> {
        Arc::new(Self { relay: relay.to_owned(), roster, tunnels, claims, registration, queue: OnceLock::new() })
    }

    pub fn refresh(&self, tunnel: &str) {
        self.queue.get().inspect(|queue| queue.push(tunnel));
    }

    pub async fn delete_all(&self) -> objects::Result<()> {
        let tunnels = stream::iter(self.tunnels.all()).map(Ok);
        tunnels
            .try_for_each_concurrent(PARALLEL_DELETES, async |tunnel| {
                self.tunnels.api.delete(tunnel.meta(), Only::ThisObject).await
            })
            .await
    }

    /// A member whose address has gone to another is sent away, to come back for a new one.
    async fn ensure_claim(&self, member: &Member) -> objects::Result<bool> {
        let wanted = claim_for(&member.pass, member.index);
        let cached = self.claims.get(&wanted.name_any()).is_some_and(|claim| is_held_by(&claim, &wanted.spec.holder));
        let held = cached || self.claims.acquire(&wanted).await?;
        if !held {
            self.roster
                .lock()
                .expel(member, Reason::AddressChanged.because("its address has passed to another member"));
        }
        Ok(held)
    }

    async fn ensure_tunnel(&self, member: &Member) -> objects::Result<()> {
        let (wanted, status) = describe(member, &self.relay);
        let mut tunnel = match self.tunnels.get(&member.tunnel) {
            Some(tunnel) => tunnel,
            None => Arc::new(match self.tunnels.create(&wanted).await {
                // It has lost the label that our watch selects.
                Err(ApiError::Stale) => self.tunnels.api.get(&member.tunnel).await?.ok_or(ApiError::Stale)?,
                created => DeserializeGuard(Ok(created?)),
            }),
        };
        if !labels::contains(tunnel.labels(), wanted.labels())
            || tunnel.readable().is_none_or(|tunnel| tunnel.spec != wanted.spec)
        {
            let patch = json!({"metadata": {"labels": wanted.labels()}, "spec": wanted.spec});
            tunnel = Arc::new(self.tunnels.patch(tunnel.meta(), patch).await?);
        }
        if tunnel.readable().is_none_or(|tunnel| tunnel.status.clone().unwrap_or_default() != status) {
            self.tunnels.replace_status(tunnel.meta(), &status).await?;
        }
        Ok(())
    }
}

fn describe(member: &Member, relay: &str) -> (Tunnel, TunnelStatus) {
    let pass = &member.pass;
    let spec = TunnelSpec {
        network_ref: NameRef::to(&pass.network),
        relay_ref: Some(NameRef::to(relay)),
        public_key: Some(pass.key.to_string()),
        identity: Some(Identity {
            kind: NETWORK_TOKEN.to_owned(),
            issuer: pass.network.clone(),
            name: pass.name.clone(),
        }),
    };
    let mut tunnel = Tunnel::new(&member.tunnel, spec);
    tunnel.labels_mut().extend(pass.labels.clone());
    tunnel.labels_mut().extend(labels::from_pairs([
        (labels::NETWORK, &pass.network),
        (labels::RELAY, relay),
        (labels::AGENT_INSTANCE, &pass.key.instance()),
        (labels::AGENT_NAME, &pass.name),
    ]));
    let addresses: Vec<_> = member.prefixes().iter().map(ToString::to_string).collect();
    let advertised_routes = if addresses.is_empty() { Vec::new() } else { pass.routes.clone() };
    (tunnel, TunnelStatus { addresses, advertised_routes })
}
