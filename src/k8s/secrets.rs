//! Names, reads and writes the Secrets that the manager maintains.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Resource, ResourceExt, api::ObjectMeta, core::DeserializeGuard};
use serde_json::json;
use vpc_auth::certificates::Pair;
use vpc_platform::text_file;
use vpc_types::labels::{self, Labels};

use super::{
    cache::Cache,
    objects::{Readable, Result, Stored, named},
};

/// The name of every managed Secret starts with this prefix.
pub const PREFIX: &str = "vpc-";
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "vpc-manager");

pub const AUTHORITY: &str = "vpc-ca";
/// The only Secret that relays may read.
pub const RELAY_CERTIFICATE: &str = "vpc-relay-tls";
pub const XDS_CERTIFICATE: &str = "vpc-xds-tls";
pub const WEBHOOK_CERTIFICATE: &str = "vpc-webhook-tls";
/// This Secret holds only `ca.crt`, so that gateway and `vpc-node` pods can mount it.
pub const TRUST: &str = "vpc-trust";
pub const SIGNING_KEYS: &str = "vpc-signing-keys";
/// This Secret holds the key that all device gateways share, and `ca.crt`.
pub const DEVICE_GATEWAY: &str = "vpc-device-gateway";
/// Whoever may read this Secret may ask the relays what they observe.
pub const OBSERVER: &str = "vpc-observer";

pub const TOKEN: &str = "token";
pub const CREDENTIAL_ID: &str = "id";
pub const KEYRING: &str = "keys.json";
pub const JWKS: &str = "jwks.json";
/// In a Proxy's Secret, the key that signs callers' identities.
pub const IDENTITY_KEY: &str = "identity.json";
pub const PRIVATE_KEY: &str = "private.key";
/// In the relays' Secret, the device gateways' public key.
pub const GATEWAY_PUBLIC_KEY: &str = "device-gateway.pub";
/// In the relays' Secret, the hash of the token in `OBSERVER`.
pub const OBSERVER_ID: &str = "observer.id";
pub const CA_CERT: &str = "ca.crt";
pub const CA_KEY: &str = "ca.key";
pub const TLS_CERT: &str = "tls.crt";
pub const TLS_KEY: &str = "tls.key";

/// The kinds that own a credential Secret. `Node` stands for TunnelNode.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Network,
    TunnelNode,
    Proxy,
    /// A network owns the Secret of its CA as well.
    NetworkAuthority,
}

impl Owner {
    pub fn secret_name(self, owner: &str) -> String {
        format!("{}{owner}", self.prefix())
    }

    pub fn of(secret_name: &str) -> Option<(Self, &str)> {
        [Self::Network, Self::TunnelNode, Self::Proxy, Self::NetworkAuthority]
            .into_iter()
            .find_map(|kind| Some((kind, secret_name.strip_prefix(kind.prefix())?)))
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Network => "vpc-network-",
            Self::TunnelNode => "vpc-node-",
            Self::Proxy => "vpc-proxy-",
            Self::NetworkAuthority => "vpc-https-",
        }
    }
}

/// Returns one key's text. It is decoded as leniently as a text file, since it may have been created from one.
pub fn text(secret: &Stored<Secret>, key: &str) -> Option<String> {
    text_file::tidy(&secret.readable()?.data.as_ref()?.get(key)?.0)
}

pub fn json<T: serde::de::DeserializeOwned>(secret: &Stored<Secret>, key: &str) -> Option<T> {
    serde_json::from_str(&text(secret, key)?).ok()
}

/// Returns a certificate and its private key from the Secret. A missing entry reads as empty.
pub fn pair(secret: &Stored<Secret>, certificate: &str, key: &str) -> Pair {
    let [certificate, key] = [certificate, key].map(|key| text(secret, key).unwrap_or_default() + "\n");
    Pair { certificate, key }
}

impl Cache<Secret> {
    /// Ensures that the Secret has `entries` and our labels. It writes only if they differ, and keeps other entries.
    pub async fn ensure(
        &self,
        name: &str,
        current: Option<Arc<Stored<Secret>>>,
        entries: &[(&str, &str)],
    ) -> Result<Arc<Stored<Secret>>> {
        let labels: Labels = labels::from_pairs([MANAGED, (labels::BACKUP, "true")]);
        let differing = entries.iter().filter(|(key, value)| {
            current.as_ref().and_then(|current| text(current, key)) != text_file::tidy(value.as_bytes())
        });
        let data: BTreeMap<_, _> =
            differing.map(|(key, value)| ((*key).to_owned(), ByteString(value.as_bytes().to_vec()))).collect();
        let Some(current) = current else {
            let metadata = ObjectMeta { labels: Some(labels), ..named(name) };
            let created = self.create(&Secret { metadata, data: Some(data), ..Secret::default() }).await?;
            return Ok(Arc::new(DeserializeGuard(Ok(created))));
        };
        if data.is_empty() && labels::contains(current.labels(), &labels) {
            return Ok(current);
        }
        self.patch(current.meta(), json!({"metadata": {"labels": labels}, "data": data})).await.map(Arc::new)
    }
}
