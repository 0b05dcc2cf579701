//! Ensures that only the holder of a credential for a network can learn that the network exists.
//!
//! The refusal for any other caller depends only on its credential, and so is the same for every network name.

use chrono::Utc;
use subtle::ConstantTimeEq;
use vpc_api::network::{Account, VPCNetwork};
use vpc_auth::{jwt, token::Token};
use vpc_k8s::objects::Readable;
use vpc_protocol::control::{Credential, Reason, Refusal};
use vpc_types::{
    credential::{DEVICE, IDENTITY_PROVIDER, NETWORK_TOKEN, TUNNEL_NODE},
    key::PublicKey,
};

use super::{admission::Pod, logins, tunnel_nodes::TunnelNodeConfig};
use crate::Shared;

/// Returns the refusal for a caller that has no credential for `network`, or `None` if it has one. The result does not
/// depend on whether this relay serves the network. `pod` is the result of the TokenReview, if there was one.
pub fn refusal_of_stranger(
    shared: &Shared,
    network: &str,
    credential: &Credential,
    key: Option<PublicKey>,
    pod: Option<&Pod>,
) -> Option<Refusal> {
    let refusal = check_credential(shared, network, credential, key, pod)?;
    // Just after a restore, valid credentials cannot be recognised yet. `BadCredential` would make members drop their
    // peers, so they are told to retry instead.
    let is_undecided = refusal.reason == Reason::BadCredential && awaits_manager(shared);
    let later = || format!("vpc-manager has yet to set some networks or TunnelNodes up, or else {}", refusal.message);
    Some(if is_undecided { Reason::Unavailable.because(later()) } else { refusal })
}

/// Returns whether any network or TunnelNode still lacks its status. The answer does not depend on the requested
/// network, and so reveals nothing about it.
fn awaits_manager(shared: &Shared) -> bool {
    let (networks, tunnel_nodes) = (shared.feed.networks.all(), shared.feed.tunnel_nodes.all());
    let mut networks = networks.iter().filter_map(|stored| stored.readable());
    let mut tunnel_nodes = tunnel_nodes.iter().filter_map(|stored| stored.readable());
    networks.any(|network| network.status.as_ref().is_none_or(|status| status.conditions.is_empty()))
        || tunnel_nodes.any(|node| node.status.as_ref().is_none_or(|status| status.conditions.is_empty()))
}

fn check_credential(
    shared: &Shared,
    network: &str,
    credential: &Credential,
    key: Option<PublicKey>,
    pod: Option<&Pod>,
) -> Option<Refusal> {
    let (stored, token) = (shared.feed.networks.get(network), credential.token.as_ref());
    let object = stored.as_ref().and_then(|stored| stored.readable());
    if let Some(pod) = pod {
        let cure = "add it to the VPCNetwork's spec.serviceAccounts, and check that the network exists";
        let message =
            format!("ServiceAccount {}/{} may not join network {network}: {cure}", pod.namespace, pod.account);
        return (!object.is_some_and(|object| lists(object, pod))).then(|| Reason::BadCredential.because(message));
    }
    match credential.kind.as_str() {
        _ if token.is_some_and(|token| logins::is_from_provider(shared, network, token)) => None,
        // Like an enrolled key, one with a session needs no token that can be checked. Its provider's key may be new.
        _ if token.is_some_and(jwt::has_issuer) && key.is_some_and(|key| logins::has_session(shared, network, key)) => {
            None
        }
        IDENTITY_PROVIDER => Some(logins::unrecognized(network, token)),
        NETWORK_TOKEN => {
            let id = token.map(Token::id).unwrap_or_default();
            // The roster's config keeps the token's ID even if the network has lost its status.
            let is_in_roster =
                shared.roster.lock().config(network).is_ok_and(|config| is(config.token_id.as_ref(), &id));
            let cure = "check --network and that the network exists, and copy the key token, decoded, from its Secret";
            let message = format!("the token is not the current one of network {network}: {cure}");
            let is_current = is_in_roster || object.is_some_and(|object| has_token(object, &id));
            (!is_current).then(|| Reason::BadCredential.because(message))
        }
        DEVICE => shared.roster.lock().devices.identify(network, token.map_or("", Token::reveal), key).err(),
        TUNNEL_NODE => {
            let enrolled = key.map(|key| shared.addresses.credentials_of(network, key)).unwrap_or_default();
            let (roster, now) = (shared.roster.lock(), Utc::now().timestamp());
            roster.tunnel_nodes.identify(token, &enrolled, now).and_then(|node| check_node(node, network, now)).err()
        }
        _ => Some(Reason::MissingCapability.because("this relay does not know that kind of credential: upgrade it")),
    }
}

pub fn has_token(network: &VPCNetwork, id: &str) -> bool {
    let current = network.status.as_ref().and_then(|status| status.credentials.as_ref()?.id.as_ref());
    network.spec.network_token.enabled && is(current, id)
}

fn is(current: Option<&String>, id: &str) -> bool {
    current.is_some_and(|current| current.as_bytes().ct_eq(id.as_bytes()).into())
}

fn lists(network: &VPCNetwork, pod: &Pod) -> bool {
    let gateway = network.status.as_ref().and_then(|status| status.gateway_account.as_ref());
    let mut own = gateway.into_iter().chain(network.proxies().iter().map(|proxy| &proxy.account));
    Account::find(&network.spec.service_accounts, &pod.namespace, &pod.account).is_some()
        || own.any(|account| *account == format!("{}/{}", pod.namespace, pod.account))
}

fn check_node(node: &TunnelNodeConfig, network: &str, now: i64) -> Result<(), Refusal> {
    let why = match (node.network_at(now), node.network_at(i64::MIN)) {
        (Some(own), _) if own == network => return Ok(()),
        (Some(own), _) => format!("is for network {own}: check --network"),
        (None, Some(_)) => "has expired: extend its spec.expiresAt".to_owned(),
        (None, None) => "is for no network: set its spec.networkRef".to_owned(),
    };
    Err(Reason::Revoked.because(format!("TunnelNode {} {why}", node.name)))
}
