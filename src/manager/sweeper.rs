//! Frees claims and credentials whose holder has been gone for the quarantine.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{Resource, ResourceExt};

use super::{Context, caches::Caches};
use crate::{
    api::claim::{Claim, MEMBER_HOLDER, NETWORK_HOLDER},
    cluster::{
        cache::Cache,
        index::Key,
        objects::{ApiError, Kind, Only, Readable, Stored},
        secrets,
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
        let network_is_gone =
            |name: &str| secrets::network_of(name).is_some_and(|name| caches.networks.get(name).is_none());
        credentials.sweep(&context, &caches.secrets, |secret| network_is_gone(&secret.name_any())).await;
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
            caches.tunnels.count(&Key::Holder(holder.clone())) == 0
                || !holder.network.as_deref().is_some_and(may_use_id)
        }
        _ => false,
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
