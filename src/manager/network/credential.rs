//! A network's token and the Secret that holds it.
//!
//! Deleting a network must revoke its token even if one of the same name appears before the manager looks, while a
//! restored network must keep it. Both have a new UID. What tells them apart is that a restore gives the Secret a new
//! UID too, so the Secret records both.

use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::{
    api::network::Network,
    auth::token::Token,
    cluster::{
        objects::{ApiError, Only, Result, Stored},
        secrets::{self, CA_CERT, TOKEN},
    },
    manager::{Context, authority},
};

/// `<the Secret's UID>/<the network's UID>`.
const BOUND_TO: &str = "vpc.apoxy.dev/bound-to";

/// Returns the token, unless the network has turned it off.
pub async fn ensure(context: &Context, stored: &Stored<Network>, network: &Network) -> Result<Option<Token>> {
    let (secrets, name) = (&context.caches.secrets, network.name_any());
    let secret_name = secrets::credential_name(&name);
    revoke_if_orphaned(context, &name).await?;
    if !network.spec.network_token.enabled {
        if let Some(secret) = secrets.get(&secret_name) {
            secrets.delete(secret.meta(), Only::ThisObject).await?;
            context.events.normal(stored, "TokenRevoked", "spec.networkToken.enabled is false").await;
        }
        return Ok(None);
    }

    let no_authority = || ApiError::Refused(format!("there is no usable CA in Secret {} yet", secrets::AUTHORITY));
    let ca_bundle = authority::bundle(secrets).ok_or_else(no_authority)?;
    let current = secrets.get_or_fetch(&secret_name).await?;
    if current.as_ref().is_some_and(|secret| is_revoked(secret, network.uid())) {
        return Err(ApiError::Refused(format!(
            "Secret {secret_name} is revoked but still there: remove its finalizers, or delete it"
        )));
    }
    let kept = current.as_deref().and_then(token_in);
    let token = kept.clone().unwrap_or_else(Token::generate);
    let existed = current.is_some();
    let secret = secrets.ensure(&secret_name, current, &[(TOKEN, token.reveal()), (CA_CERT, &ca_bundle)]).await?;
    if kept.is_none() && existed {
        let note = format!("Secret {secret_name} held no token of at least 32 characters, so it has a new one");
        context.events.warning(stored, "TokenReplaced", &note).await;
    } else if kept.is_none() && network.status.as_ref().is_some_and(|status| status.credentials.is_some()) {
        context.events.normal(stored, "TokenRotated", &format!("Secret {secret_name} holds a new token")).await;
    }
    if bound_network(&secret).is_none() {
        let binding = format!("{}/{}", secret.uid().unwrap_or_default(), network.uid().unwrap_or_default());
        secrets.patch(secret.meta(), json!({"metadata": {"annotations": {BOUND_TO: binding}}})).await?;
    }
    Ok(Some(token))
}

/// The token that stays in force while the Secret cannot be written.
pub fn cached(context: &Context, network: &Network) -> Option<Token> {
    let secret = context.caches.secrets.get(&secrets::credential_name(&network.name_any()))?;
    token_in(&secret).filter(|_| network.spec.network_token.enabled && !is_revoked(&secret, network.uid()))
}

/// Deletes the Secret of a network that was deleted. One that was never bound here is left to the sweeper.
pub async fn revoke_if_orphaned(context: &Context, name: &str) -> Result<()> {
    let caches = &context.caches;
    let Some(secret) = caches.secrets.get(&secrets::credential_name(name)) else { return Ok(()) };
    let Some(bound) = bound_network(&secret) else { return Ok(()) };
    let is_bound = |network: Option<&Stored<Network>>| network.and_then(ResourceExt::uid).as_deref() == Some(bound);
    if is_bound(caches.networks.get(name).as_deref()) {
        return Ok(());
    }
    // The cache may be behind, and a token cannot be brought back.
    if is_bound(caches.networks.api.get(name).await?.as_ref()) {
        return Err(ApiError::Stale);
    }
    caches.secrets.delete(secret.meta(), Only::ThisObject).await
}

fn is_revoked(secret: &Stored<Secret>, network_uid: Option<String>) -> bool {
    secret.meta().deletion_timestamp.is_some()
        || bound_network(secret).is_some_and(|uid| Some(uid) != network_uid.as_deref())
}

fn bound_network(secret: &Stored<Secret>) -> Option<&str> {
    let (secret_uid, network_uid) = secret.annotations().get(BOUND_TO)?.split_once('/')?;
    (secret.meta().uid.as_deref() == Some(secret_uid)).then_some(network_uid)
}

fn token_in(secret: &Stored<Secret>) -> Option<Token> {
    Token::parse(secrets::text(secret, TOKEN)?).filter(Token::is_strong)
}
