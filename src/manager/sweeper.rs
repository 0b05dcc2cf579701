//! Frees claims and credentials whose holder has been gone for the quarantine.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{Resource, ResourceExt};

use super::{Context, caches::Caches};
use crate::{
    api::{
        claim::{AGENT_HOLDER, Claim, MEMBER_HOLDER, NETWORK_HOLDER},
        node::Node,
    },
    cluster::{
        cache::Cache,
        index::Key,
        objects::{ApiError, Kind, Only, Readable, Stored},
        secrets::Owner,
    },
    process::logging::Complaints,
};

pub async fn run(context: Arc<Context>) -> anyhow::Result<()> {
    let caches = &context.caches;
    let interval = (context.options.claim_quarantine / 4).min(Duration::from_secs(30));
    let (mut claims, mut credentials) = (Quarantine::default(), Quarantine::default());
    loop {
        claims
            .sweep(&context, &caches.claims, |claim| claim.readable().is_some_and(|claim| is_abandoned(caches, claim)))
            .await;
        credentials.sweep(&context, &caches.secrets, |secret| has_no_owner(caches, &secret.name_any())).await;
        tokio::time::sleep(interval).await;
    }
}

/// A kind of holder that this release does not know is never abandoned.
pub fn is_abandoned(caches: &Caches, claim: &Claim) -> bool {
    let holder = &claim.spec.holder;
    // A network with no ID in its status, as after a restore, is about to look for its claim.
    let may_use_id = |name: &str| {
        let network = caches.networks.get(name);
        network
            .is_some_and(|network| network.readable().and_then(|n| n.id()).is_none_or(|id| id == claim.spec.network_id))
    };
    match holder.kind.as_str() {
        NETWORK_HOLDER => !may_use_id(&holder.name),
        MEMBER_HOLDER => {
            let is_connected = caches.tunnels.count(&Key::Holder(holder.clone())) > 0
                && holder.network.as_deref().is_some_and(may_use_id);
            !is_connected && !is_enrolment(caches, claim)
        }
        // While the TunnelNode exists, its reconciler frees these.
        AGENT_HOLDER => holder.owner(AGENT_HOLDER).is_none_or(|node| caches.nodes.get(node).is_none()),
        _ => false,
    }
}

/// Goes by the TunnelNode's Secret, which outlasts a lost status.
fn is_enrolment(caches: &Caches, claim: &Claim) -> bool {
    let secrets = claim.spec.credential.iter().flat_map(|id| caches.secrets.by(&Key::Credential(id.clone())));
    let mut nodes = secrets.filter_map(|secret| caches.nodes.get(Owner::of(&secret.name_any())?.1));
    nodes.any(|node| {
        node.readable()
            .and_then(Node::network)
            .is_none_or(|network| Some(network) == claim.spec.holder.network.as_deref())
    })
}

fn has_no_owner(caches: &Caches, secret: &str) -> bool {
    match Owner::of(secret) {
        Some((Owner::Network, name)) => caches.networks.get(name).is_none(),
        Some((Owner::Node, name)) => caches.nodes.get(name).is_none(),
        None => false,
    }
}

/// Since when each abandoned object has been so, by version: any change to it starts the wait again.
#[derive(Default)]
struct Quarantine {
    since: HashMap<Option<String>, Duration>,
    complaints: Complaints,
}

impl Quarantine {
    async fn sweep<K: Kind>(&mut self, context: &Context, cache: &Cache<K>, abandoned: impl Fn(&Stored<K>) -> bool) {
        let now = context.clock.now();
        let earlier = std::mem::take(&mut self.since);
        for object in cache.all().into_iter().filter(|object| abandoned(object)).collect::<Vec<_>>() {
            let since = earlier.get(&object.resource_version()).copied().unwrap_or(now);
            self.since.insert(object.resource_version(), since);
            // Asked again, since the deletes before this one took time.
            if now.saturating_sub(since) >= context.options.claim_quarantine && abandoned(&object) {
                match cache.delete(object.meta(), Only::ThisVersion).await {
                    Ok(()) => tracing::debug!(kind = &*K::kind(&()), name = object.name_any(), "freed"),
                    Err(ApiError::Stale) => {}
                    Err(error) => self.complaints.raise(&error.to_string()),
                }
            }
        }
    }
}
