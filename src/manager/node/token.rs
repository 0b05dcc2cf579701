//! A TunnelNode's token.

use std::time::Duration;

use kube::ResourceExt;

use crate::{
    api::{
        network::Credentials,
        node::{Node, credential_prefix},
    },
    auth::{jwt::Claims, token::Token},
    cluster::{
        objects::{ApiError, Result, Stored},
        secrets::{self, CREDENTIAL_ID, SIGNING_KEYS},
    },
    manager::{
        Context, authority,
        credential::{Credential, token_in},
    },
};

pub struct Issued {
    pub credentials: Option<Credentials>,
    pub reissue_in: Option<Duration>,
}

pub async fn ensure(
    context: &Context,
    credential: &Credential<'_, Node>,
    node: &Stored<Node>,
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
    let kept = current.as_deref().and_then(token_in).and_then(|token| {
        let claims = jwks.verify(&token, now + lifetime / 2).ok()?;
        (claims.sub == subject && claims.cid == id).then_some((token, claims.exp))
    });
    let (token, expiry) = match kept {
        Some(kept) => kept,
        None => {
            let claims = Claims { sub: subject, cid: id.clone(), iat: now, exp: now + lifetime };
            (keyring.sign(&claims).map_err(|_| unusable())?, claims.exp)
        }
    };
    credential.store(node, current, &token, &[(CREDENTIAL_ID, &id)]).await?;
    let reissue_in = Duration::from_secs((expiry - lifetime / 2 - now).max(0) as u64);
    Ok(Issued { credentials: Some(credential.status(id, Some(&token))), reissue_in: Some(reissue_in) })
}

/// Enrolled agents stay admitted while no token can be issued.
pub fn cached(credential: &Credential<'_, Node>, node: &Stored<Node>) -> Issued {
    let status =
        |secret: &Stored<_>| Some(credential.status(secrets::text(secret, CREDENTIAL_ID)?, token_in(secret).as_ref()));
    Issued { credentials: credential.cached(node).as_deref().and_then(status), reissue_in: None }
}
