//! Finds or issues the certificates of a Proxy's listeners.
//!
//! The network's CA issues one for each host, so that a new host changes no other's. Each Envoy gets keys of its own, which
//! are stored nowhere.

use std::collections::BTreeMap;

use time::OffsetDateTime;
use vpc_api::proxy::{Listener, Proxy, Tls};
use vpc_auth::{certificates::Pair, tls};
use vpc_k8s::{
    objects::{Readable, Result},
    secrets::{self, TLS_CERT, TLS_KEY},
};

use super::Server;
use crate::https;

#[derive(Default)]
pub struct Certificates {
    /// The key is the name of the xDS resource.
    pub pairs: BTreeMap<String, Pair>,
    /// A listener with TLS is left out unless its port has some.
    pub by_port: BTreeMap<u16, Vec<Offer>>,
    /// Whether the network's CA is needed, and has been unusable since the stream began.
    pub lacks_ca: bool,
}

/// A certificate, and the name for which a listener presents it. Without a name, it is for any.
#[derive(Clone, Hash)]
pub struct Offer {
    pub server_name: Option<String>,
    pub resource: String,
}

impl Certificates {
    /// Returns the current certificates, which keeps those of ours that need no renewal. It fails while a Secret's state is
    /// unknown.
    pub(super) async fn renewed(&self, server: &Server, proxy: &Proxy) -> Result<Self> {
        let (mut new, caches, name) = (Self::default(), &server.caches, proxy.network().unwrap_or_default());
        let network = caches.networks.get(name);
        let network = network.as_deref().and_then(Readable::readable);
        for listener in &proxy.spec.listeners {
            match (&listener.tls, network) {
                (Some(Tls { secret_ref: Some(secret), .. }), _) => {
                    let pair = server.tls_secrets.get(secret, name).await?.ok();
                    new.add(listener, None, format!("{}/{}", secret.namespace, secret.name), pair);
                }
                (Some(Tls { issuer_ref: Some(_), .. }), _) => {
                    let name = https::issued_name(proxy, listener);
                    let pair = caches.secrets.get(&name).map(|secret| secrets::pair(&secret, TLS_CERT, TLS_KEY));
                    // cert-manager may be just about to make the Secret again.
                    let pair =
                        pair.filter(|pair| tls::server_config(pair).is_ok()).or_else(|| self.pairs.get(&name).cloned());
                    new.add(listener, None, name, pair);
                }
                (Some(_), Some(network)) => {
                    let authorities = https::authorities(caches, network);
                    new.lacks_ca |= authorities.is_none() && (self.lacks_ca || self.pairs.is_empty());
                    for host in https::certified_hosts(proxy, listener, network) {
                        let resource = format!("host:{host}");
                        let current = new.pairs.get(&resource).or(self.pairs.get(&resource)).cloned();
                        let pair = match (&authorities, server.certificate_lifetime.try_into()) {
                            (Some(authorities), Ok(lifetime)) => (authorities.permits(&host))
                                .then(|| {
                                    authorities.certify(&host, 0, current, OffsetDateTime::now_utc(), lifetime).ok()
                                })
                                .flatten(),
                            // A CA that is being replaced or restored must not close the listener.
                            _ => current,
                        };
                        // A TCP listener has one name, and its clients often send none.
                        new.add(listener, listener.service.is_none().then_some(host), resource, pair);
                    }
                }
                _ => {}
            }
        }
        Ok(new)
    }

    fn add(&mut self, listener: &Listener, server_name: Option<String>, resource: String, pair: Option<Pair>) {
        let Some(pair) = pair else { return };
        self.pairs.insert(resource.clone(), pair);
        self.by_port.entry(listener.port).or_default().push(Offer { server_name, resource });
    }
}
