//! The Secrets that the manager keeps.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Resource, ResourceExt, api::ObjectMeta, core::DeserializeGuard};
use serde_json::json;

use super::{
    cache::Cache,
    objects::{Readable, Result, Stored, named},
};
use crate::{
    overlay::labels::{self, Labels},
    process::text_file,
};

/// The label that the manager's watch selects.
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "vpc-manager");

pub const AUTHORITY: &str = "vpc-ca";
/// The only Secret that relays may read.
pub const RELAY_CERTIFICATE: &str = "vpc-relay-tls";
const CREDENTIAL_PREFIX: &str = "vpc-network-";

pub const TOKEN: &str = "token";
pub const CA_CERT: &str = "ca.crt";
pub const CA_KEY: &str = "ca.key";
pub const TLS_CERT: &str = "tls.crt";
pub const TLS_KEY: &str = "tls.key";

pub fn credential_name(network: &str) -> String {
    format!("{CREDENTIAL_PREFIX}{network}")
}

pub fn network_of(secret_name: &str) -> Option<&str> {
    secret_name.strip_prefix(CREDENTIAL_PREFIX)
}

/// One key's text, read as leniently as a file: it may have come from one.
pub fn text(secret: &Stored<Secret>, key: &str) -> Option<String> {
    text_file::tidy(&secret.readable()?.data.as_ref()?.get(key)?.0)
}

impl Cache<Secret> {
    /// Makes the Secret hold `entries` and carry our labels. It writes only on a difference, and leaves the rest alone.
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
