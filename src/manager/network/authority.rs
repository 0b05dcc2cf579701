//! Creates and rotates a network's CA.

use anyhow::Context as _;
use kube::ResourceExt;
use time::OffsetDateTime;
use vpc_api::network::VPCNetwork;
use vpc_auth::certificates::Authorities;
use vpc_k8s::{
    index::Key,
    objects::{Readable, Stored},
    secrets::{self, CA_CERT, CA_KEY, Owner},
};

use crate::{Context, authority::damaged, credential::Credential, https::Names};

pub fn secret_of<'a>(context: &'a Context, network: &'a str) -> Credential<'a, VPCNetwork> {
    Credential::of(context, Owner::NetworkAuthority, &context.caches.networks, network)
}

/// Returns the CA's certificates, if the network has or needs a CA. Once made it stays, since people have installed it.
pub async fn ensure(
    context: &Context,
    stored: &Stored<VPCNetwork>,
    network: &VPCNetwork,
) -> anyhow::Result<Option<String>> {
    let (Context { caches, options, .. }, name) = (context, network.name_any());
    let (secret, proxies) = (secret_of(context, &name), caches.proxies.by(&Key::Network(name.clone())));
    let mut listeners = proxies.iter().filter_map(|proxy| proxy.readable()).flat_map(|proxy| &proxy.spec.listeners);
    if network.spec.tls.is_none()
        && secret.cached(stored).is_none()
        && !listeners.any(|listener| listener.uses_network_ca())
    {
        secret.revoke_if_orphaned().await?;
        return Ok(None);
    }
    let current = secret.current(stored).await?;
    let parsed = current.as_deref().map(|current| Authorities::parse(&secrets::pair(current, CA_CERT, CA_KEY)));
    let mut authorities = parsed.transpose().with_context(|| damaged(&secret.secret_name))?.unwrap_or_default();
    let (domains, now) = (Names::of(network, options).domains, OffsetDateTime::now_utc());
    authorities.rotate_within(&name, &domains, now, options.ca_lifetime.try_into()?)?;
    let pair = authorities.stored();
    secret.store_entries(stored, current, &[(CA_CERT, &pair.certificate), (CA_KEY, &pair.key)]).await?;
    Ok(Some(pair.certificate))
}
