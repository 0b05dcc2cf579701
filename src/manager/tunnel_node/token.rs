//! Issues and renews a TunnelNode's token.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use vpc_api::{
    claim::AddressClaim,
    network::Credentials,
    tunnel_node::{Enrolments, TunnelNode, credential_prefix},
};
use vpc_auth::{jwt::Claims, token::Token};
use vpc_k8s::{
    claims::Claims as AddressClaims,
    index::Key,
    objects::{ApiError, Readable, Result, Stored},
    secrets::{self, CREDENTIAL_ID, SIGNING_KEYS},
};

use crate::{
    Context, authority,
    credential::{Credential, token_in},
};

/// The key in the Secret that holds the lowest `iat` with which a token can still enrol agents. It is stored there to
/// survive a lost status.
const VALID_FROM: &str = "valid-from";

pub struct Issued {
    pub valid_from: Option<i64>,
    pub enrolments: Option<Enrolments>,
    /// The claims of revoked keys that still name the credential, although their token has been replaced.
    pub revoked: Vec<Arc<Stored<AddressClaim>>>,
    pub credentials: Option<Credentials>,
    pub reissue_in: Option<Duration>,
}

pub async fn ensure(
    context: &Context,
    credential: &Credential<'_, TunnelNode>,
    node: &Stored<TunnelNode>,
    now: i64,
) -> Result<Issued> {
    let unusable = || ApiError::Refused(format!("there is no usable key in Secret {SIGNING_KEYS} yet"));
    let current = credential.current(node).await?;
    let keyring = authority::keyring(&context.caches.secrets).ok_or_else(unusable)?;
    let jwks = keyring.jwks().map_err(|_| unusable())?;

    let prefix = credential_prefix(&node.name_any());
    let kept_id =
        current.as_ref().and_then(|secret| secrets::text(secret, CREDENTIAL_ID)).filter(|id| id.starts_with(&prefix));
    let id = kept_id.unwrap_or_else(|| format!("{prefix}{}", &Token::generate().reveal()[..22]));
    let (subject, lifetime) = (node.uid().unwrap_or_default(), context.options.token_lifetime());
    // Enrolments are counted first, so that the next reconcile notices one that ends during this one.
    let claims = &context.caches.claims;
    let (enrolments, revoked) = (claims.enrolments(&id, None), revoked_under(claims, &id));
    let has_lost_one = counted(node, &id).is_some_and(|counted| claims.has_lost_enrolment(&id, counted));
    let (held, mut valid_from) = (current.as_deref().and_then(token_in), current.as_deref().and_then(valid_from_in));
    let issued_at = held.as_ref().and_then(|token| jwks.verify(token, i64::MIN).ok()).map(|claims| claims.iat);
    if has_lost_one || !revoked.is_empty() {
        // The cutoff must exceed the old token's `iat`, which may be this second or come from a clock that is ahead.
        valid_from = Some(issued_at.max(valid_from).map_or(now, |last| last.max(now)) + 1);
    }
    let kept = held.filter(|_| issued_at >= valid_from).and_then(|token| {
        let claims = jwks.verify(&token, now + lifetime / 2).ok()?;
        (claims.sub == subject && claims.cid == id).then_some((token, claims.exp))
    });
    let (token, expiry) = match kept {
        Some(kept) => kept,
        None => {
            let iat = valid_from.map_or(now, |from| from.max(now));
            let claims = Claims { sub: subject, cid: id.clone(), iat, exp: now + lifetime };
            (keyring.sign(&claims).map_err(|_| unusable())?, claims.exp)
        }
    };
    let from = valid_from.map(|from| from.to_string());
    let entries: Vec<_> =
        [(CREDENTIAL_ID, &*id)].into_iter().chain(from.as_deref().map(|from| (VALID_FROM, from))).collect();
    credential.store(node, current, &token, &entries).await?;
    let reissue_in = Duration::from_secs((expiry - lifetime / 2 - now).max(0) as u64);
    let credentials = Some(credential.status(id, Some(&token)));
    Ok(Issued { valid_from, enrolments, revoked, credentials, reissue_in: Some(reissue_in) })
}

/// Returns the cached credential, so that enrolled agents stay admitted while no token can be issued.
pub fn cached(credential: &Credential<'_, TunnelNode>, node: &Stored<TunnelNode>) -> Issued {
    let status =
        |secret: &Stored<_>| Some(credential.status(secrets::text(secret, CREDENTIAL_ID)?, token_in(secret).as_ref()));
    let secret = credential.cached(node);
    let credentials = secret.as_deref().and_then(status);
    let enrolments = credentials.as_ref().and_then(|credentials| counted(node, credentials.id.as_ref()?)).cloned();
    let valid_from = secret.as_deref().and_then(valid_from_in);
    Issued { valid_from, enrolments, revoked: Vec::new(), credentials, reissue_in: None }
}

/// Returns the enrolments in the status, if the status refers to the credential `id`.
fn counted<'a>(node: &'a Stored<TunnelNode>, id: &str) -> Option<&'a Enrolments> {
    let status = node.readable()?.status.as_ref()?;
    status.enrolments.as_ref().filter(|_| status.credentials.as_ref().and_then(|old| old.id.as_deref()) == Some(id))
}

fn revoked_under(claims: &AddressClaims, id: &str) -> Vec<Arc<Stored<AddressClaim>>> {
    let mut claims = claims.by(&Key::Credential(id.to_owned()));
    claims.retain(|claim| claim.readable().is_some_and(|claim| claim.spec.revoked));
    claims
}

fn valid_from_in(secret: &Stored<Secret>) -> Option<i64> {
    secrets::text(secret, VALID_FROM)?.parse().ok()
}
