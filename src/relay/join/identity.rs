//! Provides the relays' certificate for a connection, and signals when a revocation must end that connection.

use std::time::Duration;

use anyhow::Context;
use chrono::Utc;
use futures::{FutureExt, future::BoxFuture};
use vpc_auth::tls::RelayConfig;

use crate::Shared;

/// A revoked connection stays open this long, because a proxied agent can learn of the new authority only through it.
const TIME_TO_TELL_AGENTS: Duration = Duration::from_secs(2);

/// A future that resolves once certificates that were valid at the start of a connection have been revoked.
pub type Revocation = BoxFuture<'static, ()>;

pub fn current(shared: &Shared) -> anyhow::Result<(RelayConfig, Revocation)> {
    let mut identity = shared.feed.identity.clone();
    let config = identity.borrow_and_update().as_ref().context("there is no certificate")?.tls.clone();
    let mut known = config.anchors.clone();
    let revocation = async move {
        while identity.changed().await.is_ok() {
            let Some(anchors) = identity.borrow_and_update().as_ref().map(|it| it.tls.anchors.clone()) else {
                continue;
            };
            if anchors.revokes(&known, Utc::now().timestamp()) {
                return;
            }
            known = anchors;
        }
        std::future::pending().await
    };
    Ok((config, revocation.boxed()))
}

/// Delays a revocation by `TIME_TO_TELL_AGENTS`, for a connection between relays that carries an agent's connection.
pub fn once_agents_are_told(revocation: Revocation) -> Revocation {
    revocation.then(|()| tokio::time::sleep(TIME_TO_TELL_AGENTS)).boxed()
}
