//! Reads a provider's discovery document.

use anyhow::{Context, ensure};
use serde::Deserialize;
use vpc_transport::reach::Connector;

use super::http::Http;

/// An issuer of jobs' tokens has only the first two fields.
#[derive(Deserialize)]
pub struct Discovery {
    pub issuer: String,
    pub jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    pub device_authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
    pub revocation_endpoint: Option<String>,
    pub scopes_supported: Option<Vec<String>>,
    #[serde(default)]
    pub claims_parameter_supported: bool,
}

impl Discovery {
    pub async fn fetch(http: &Http<'_, impl Connector>, issuer: &str) -> anyhow::Result<Self> {
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let document = serde_json::from_value::<Self>(http.get_json(&url).await?);
        let document = document.with_context(|| format!("{url} is no OpenID Connect discovery document"))?;
        let (own, is_multi_tenant) = (&document.issuer, document.issuer.contains("{tenantid}"));
        let cure = if is_multi_tenant { "put your tenant's ID into the issuer" } else { "write the issuer exactly so" };
        ensure!(own == issuer, "the provider at {issuer} calls itself {own:.200}: {cure}");
        Ok(document)
    }

    pub fn offers_login(&self) -> bool {
        self.token_endpoint.is_some()
            && (self.authorization_endpoint.is_some() || self.device_authorization_endpoint.is_some())
    }
}
