//! Finds the networks for which a bearer token is a credential, whether or not this relay serves them.

use std::collections::BTreeSet;

use chrono::Utc;
use hyper::{HeaderMap, header::AUTHORIZATION};
use kube::ResourceExt;
use vpc_api::network::{Account, VPCNetwork};
use vpc_auth::{jwt, token::Token};
use vpc_k8s::objects::Readable;
use vpc_protocol::control::{Credential, KEY_HEADER, Reason, Refusal};
use vpc_transport::pending::{Pending, Stage};
use vpc_types::{
    credential::{DEVICE, NETWORK_TOKEN, TUNNEL_NODE, device_of_credential},
    key::PublicKey,
};

use crate::{
    Shared,
    join::{admission::Pod, disclosure, logins},
};

pub async fn of(shared: &Shared, headers: &HeaderMap, pending: &Pending) -> Result<BTreeSet<String>, Refusal> {
    let refusal = || {
        let cure = "send `Authorization: Bearer` with the current token of a network, a TunnelNode, a pod or a user";
        Reason::BadCredential.because(format!("there is no valid credential: {cure}"))
    };
    let token = bearer(headers).ok_or_else(refusal)?;
    let id = token.id();
    let by_token = networks(shared, |network| disclosure::has_token(network, &id));
    if !by_token.is_empty() {
        return Ok(by_token);
    }
    let now = Utc::now().timestamp();
    if let Ok(node) = shared.roster.lock().tunnel_nodes.identify(Some(&token), &[], now) {
        return node.network_at(now).map(|network| [network.to_owned()].into()).ok_or_else(refusal);
    }
    let by_provider = networks(shared, |network| {
        !network.spec.identity_providers.is_empty() && logins::would_admit(shared, &network.name_any(), &token)
    });
    if !by_provider.is_empty() {
        return Ok(by_provider);
    }
    // A token that is not a JWT with an expiry cannot be a pod's, so it is not worth a TokenReview.
    jwt::expiry_of(&token).ok_or_else(refusal)?;
    match review(shared, &token, pending).await {
        Ok(pod) => Ok(networks(shared, |network| {
            Account::find(&network.spec.service_accounts, &pod.namespace, &pod.account).is_some()
        })),
        Err(unavailable) if unavailable.reason == Reason::Unavailable => Err(unavailable),
        Err(_) => Err(refusal()),
    }
}

/// Returns whether the request has a credential for `network`. A pod's token is reviewed only if `pending` is given.
pub async fn includes(shared: &Shared, network: &str, headers: &HeaderMap, pending: Option<&Pending>) -> bool {
    let token = bearer(headers);
    let key = key_in(headers);
    let pod = match (token.as_ref().filter(|token| jwt::is_from_kubernetes(token)), pending) {
        (Some(token), Some(pending)) => review(shared, token, pending).await.ok(),
        _ => None,
    };
    let kind = match &token {
        Some(token) if device_of_credential(token.reveal()).is_some() => DEVICE,
        Some(token) if !jwt::is_jwt(token) => NETWORK_TOKEN,
        _ => TUNNEL_NODE,
    };
    let credential = Credential { kind: kind.to_owned(), token, ..Credential::default() };
    disclosure::refusal_of_stranger(shared, network, &credential, key, pod.as_ref()).is_none()
}

async fn review(shared: &Shared, token: &Token, pending: &Pending) -> Result<Pod, Refusal> {
    pending.advance(Stage::Review);
    let pod = shared.pods.identify(token).await;
    pending.advance(Stage::Request);
    pod
}

pub(super) fn key_in(headers: &HeaderMap) -> Option<PublicKey> {
    headers.get(KEY_HEADER)?.to_str().ok()?.to_owned().try_into().ok()
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<Token> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Token::parse(token.trim().to_owned()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

fn networks(shared: &Shared, admits: impl Fn(&VPCNetwork) -> bool) -> BTreeSet<String> {
    let all = shared.feed.networks.all();
    let living = all.iter().filter_map(|stored| stored.readable()).filter(|n| n.metadata.deletion_timestamp.is_none());
    living.filter(|network| admits(network)).map(ResourceExt::name_any).collect()
}
