//! Manages the Secret that holds the credential of a VPCNetwork, a TunnelNode or a Proxy (its owner).
//!
//! Deleting the owner must revoke its credential, even if it is re-created before the manager notices. An owner that is
//! restored from a backup must keep its credential. The owner has a new UID in both cases, but only a restore also
//! gives the Secret a new UID, so the Secret records both UIDs.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt};
use serde_json::json;
use vpc_api::{common::SecretRef, network::Credentials};
use vpc_auth::token::Token;
use vpc_k8s::{
    cache::Cache,
    objects::{ApiError, Kind, Only, Result, Stored},
    secrets::{self, CA_CERT, Owner, TOKEN},
};

use super::{Context, authority, system};

/// The annotation that binds a Secret to its owner. Its value is `<the Secret's UID>/<the owner's UID>`.
const BOUND_TO: &str = "vpc.apoxy.dev/bound-to";

pub struct Credential<'a, K> {
    context: &'a Context,
    owners: &'a Cache<K>,
    owner: &'a str,
    pub secret_name: String,
}

impl<'a, K: Kind> Credential<'a, K> {
    pub fn of(context: &'a Context, kind: Owner, owners: &'a Cache<K>, owner: &'a str) -> Self {
        Self { context, owners, owner, secret_name: kind.secret_name(owner) }
    }

    /// Returns the owner's Secret, if it exists. It fails if a revoked Secret could not be removed.
    pub async fn current(&self, owner: &Stored<K>) -> Result<Option<Arc<Stored<Secret>>>> {
        self.revoke_if_orphaned().await?;
        let secret = self.context.caches.secrets.get_or_fetch(&self.secret_name).await?;
        if secret.as_ref().is_some_and(|secret| is_revoked(secret, owner.uid())) {
            let name = &self.secret_name;
            return Err(ApiError::Refused(format!(
                "Secret {name} is revoked but still there: remove its finalizers, or delete it"
            )));
        }
        Ok(secret)
    }

    /// Returns the cached Secret unless it is revoked. This credential stays valid while the Secret cannot be written.
    pub fn cached(&self, owner: &Stored<K>) -> Option<Arc<Stored<Secret>>> {
        self.context.caches.secrets.get(&self.secret_name).filter(|secret| !is_revoked(secret, owner.uid()))
    }

    /// Writes the token, the CA bundle and the entries in `more` if they have changed, and binds the Secret to `owner`.
    pub async fn store(
        &self,
        owner: &Stored<K>,
        current: Option<Arc<Stored<Secret>>>,
        token: &Token,
        more: &[(&str, &str)],
    ) -> Result<()> {
        let bundle = self.ca_bundle()?;
        self.store_entries(owner, current, &[&[(TOKEN, token.reveal()), (CA_CERT, &bundle)], more].concat()).await
    }

    /// Writes the entries if they have changed, and binds the Secret to `owner`.
    pub async fn store_entries(
        &self,
        owner: &Stored<K>,
        current: Option<Arc<Stored<Secret>>>,
        entries: &[(&str, &str)],
    ) -> Result<()> {
        let secrets = &self.context.caches.secrets;
        let secret = secrets.ensure(&self.secret_name, current, entries).await?;
        if bound_owner(&secret).is_none() {
            let binding = format!("{}/{}", secret.uid().unwrap_or_default(), owner.uid().unwrap_or_default());
            secrets.patch(secret.meta(), json!({"metadata": {"annotations": {BOUND_TO: binding}}})).await?;
        }
        Ok(())
    }

    pub fn ca_bundle(&self) -> Result<String> {
        let missing = || ApiError::Refused(format!("there is no usable CA in Secret {} yet", secrets::AUTHORITY));
        authority::bundle_for(&self.context.caches.secrets, &self.secret_name).ok_or_else(missing)
    }

    /// Returns the owner if it has `finalizer` and is not being deleted, and adds a missing finalizer. For an owner
    /// that is being deleted, it removes the Secret, the AddressClaims of its status entries, and then the finalizer.
    pub async fn live_owner(&self, finalizer: &str, entry_kind: &str) -> Result<Option<Arc<Stored<K>>>> {
        let Some(owner) = self.owners.get(self.owner) else { return self.revoke_if_orphaned().await.map(|()| None) };
        let is_live = owner.meta().deletion_timestamp.is_none();
        if !is_live {
            self.revoke().await?;
            system::release(&self.context.caches.claims, entry_kind, self.owner, |_| true).await?;
        }
        // Writing the finalizer queues the owner again, so this reconcile can stop.
        let written = self.owners.set_finalizer(&owner, finalizer, is_live).await?;
        Ok(Some(owner).filter(|_| is_live && !written))
    }

    /// Deletes the Secret, and returns whether there was one.
    pub async fn revoke(&self) -> Result<bool> {
        let secrets = &self.context.caches.secrets;
        let Some(secret) = secrets.get(&self.secret_name) else { return Ok(false) };
        secrets.delete(secret.meta(), Only::ThisObject).await.map(|()| true)
    }

    /// Deletes the Secret if its owner has been deleted. A Secret that is not bound to an owner is left to the sweeper.
    pub async fn revoke_if_orphaned(&self) -> Result<()> {
        let secrets = &self.context.caches.secrets;
        let Some(secret) = secrets.get(&self.secret_name) else { return Ok(()) };
        let Some(bound) = bound_owner(&secret) else { return Ok(()) };
        let is_bound = |owner: Option<&Stored<K>>| owner.and_then(ResourceExt::uid).as_deref() == Some(bound);
        if is_bound(self.owners.get(self.owner).as_deref()) {
            return Ok(());
        }
        // The API server is asked too, because the cache may be stale and a deleted token cannot be recovered.
        if is_bound(self.owners.api.get(self.owner).await?.as_ref()) {
            return Err(ApiError::Stale);
        }
        secrets.delete(secret.meta(), Only::ThisObject).await
    }

    pub fn status(&self, id: String, token: Option<&Token>) -> Credentials {
        let options = &self.context.options;
        Credentials {
            secret_ref: Some(SecretRef { namespace: options.namespace.clone(), name: self.secret_name.clone() }),
            id: Some(id),
            token: token.filter(|_| options.credentials_in_status).map(|token| token.reveal().to_owned()),
        }
    }
}

/// Substitutes `fallback` if the API server refused a write. The refusal is returned too, for the caller to raise
/// later.
pub fn or_else<T>(result: Result<T>, fallback: impl FnOnce() -> T) -> Result<(T, Result<()>)> {
    match result {
        Ok(value) => Ok((value, Ok(()))),
        Err(refusal @ ApiError::Refused(_)) => Ok((fallback(), Err(refusal))),
        Err(error) => Err(error),
    }
}

pub fn token_in(secret: &Stored<Secret>) -> Option<Token> {
    Token::parse(secrets::text(secret, TOKEN)?).filter(Token::is_strong)
}

/// Returns whether the manager created the Secret. The name is not enough, since a user's Secret may have a similar
/// one.
pub fn is_ours(secret: &Stored<Secret>) -> bool {
    let (managed_by, manager) = secrets::MANAGED;
    secret.labels().get(managed_by).is_some_and(|by| by == manager) || bound_owner(secret).is_some()
}

fn is_revoked(secret: &Stored<Secret>, owner_uid: Option<String>) -> bool {
    secret.meta().deletion_timestamp.is_some()
        || bound_owner(secret).is_some_and(|uid| Some(uid) != owner_uid.as_deref())
}

fn bound_owner(secret: &Stored<Secret>) -> Option<&str> {
    let (secret_uid, owner_uid) = secret.annotations().get(BOUND_TO)?.split_once('/')?;
    (secret.meta().uid.as_deref() == Some(secret_uid)).then_some(owner_uid)
}
