//! Reads the users' TLS Secrets that Proxy listeners refer to. They are polled by name, because a watch would need the
//! right to list every Secret in their namespaces.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use parking_lot::Mutex;
use tokio::time::Instant;
use vpc_api::{bridge::check_opt_in, proxy::TlsSecret};
use vpc_auth::{certificates::Pair, tls};
use vpc_k8s::{
    Cluster,
    objects::{ApiError, Result, Stored},
    secrets::{self, TLS_CERT, TLS_KEY},
};
use vpc_types::names::is_dns_name;

pub const POLL_INTERVAL: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Why a Secret cannot be used: a condition's reason, and its message.
pub type Unusable = (&'static str, String);

type Fetched = std::result::Result<Arc<Stored<Secret>>, Unusable>;

pub struct TlsSecrets {
    cluster: Cluster,
    fetched: Mutex<HashMap<TlsSecret, (Instant, Fetched)>>,
}

impl TlsSecrets {
    pub fn new(cluster: Cluster) -> Arc<Self> {
        Arc::new(Self { cluster, fetched: Mutex::default() })
    }

    /// Returns the certificate and key, or why they are unusable. The outer error means that the Secret's state is not
    /// known yet.
    pub async fn get(&self, wanted: &TlsSecret, network: &str) -> Result<std::result::Result<Pair, Unusable>> {
        let name = format!("Secret {}/{}", wanted.namespace, wanted.name);
        Ok(self.fetch(wanted, &name).await?.and_then(|secret| {
            check_opt_in(&name, secret.meta(), network).map_err(|why| ("NotAllowed", why))?;
            let pair = secrets::pair(&secret, TLS_CERT, TLS_KEY);
            tls::server_config(&pair)
                .map(|_| pair)
                .map_err(|error| ("InvalidCertificate", format!("cannot use {name}: {error}")))
        }))
    }

    async fn fetch(&self, wanted: &TlsSecret, name: &str) -> Result<Fetched> {
        let last = self.fetched.lock().get(wanted).cloned();
        if let Some((_, fetched)) = last.clone().filter(|(time, _)| time.elapsed() < POLL_INTERVAL / 2) {
            return Ok(fetched);
        }
        let missing = || ("SecretNotFound", format!("{name} does not exist"));
        // The names are validated because they are used in an API request path.
        if !is_dns_name(&wanted.namespace) || !is_dns_name(&wanted.name) {
            return Ok(Err(missing()));
        }
        let fetched = match self.cluster.within(&wanted.namespace).get(&wanted.name).await {
            Ok(secret) => secret.map(Arc::new).ok_or_else(missing),
            // An API error keeps the last good Secret, so that it cannot remove a working listener.
            Err(error) => match (last, error) {
                (Some((_, Ok(secret))), _) => Ok(secret),
                (_, ApiError::Refused(why)) => Err(("NotAllowed", format!("cannot read {name}: {why}"))),
                (last, error) => last.ok_or(error)?.1,
            },
        };
        let mut all = self.fetched.lock();
        all.retain(|_, (time, _)| time.elapsed() < FORGET_AFTER);
        all.insert(wanted.clone(), (Instant::now(), fetched.clone()));
        Ok(fetched)
    }
}
