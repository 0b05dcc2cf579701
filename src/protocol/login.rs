//! What a relay tells an agent that has only a link: the CAs, and where people log in. It does no I/O.

use serde::{Deserialize, Serialize};

/// A GET gives the CAs' certificates in PEM.
pub const TRUST_PATH: &str = "/v1/trust";

/// A GET gives a JSON list of `LoginOffer`s. It is empty for a network that does not exist.
pub fn offers_path(network: &str) -> String {
    format!("/v1/networks/{network}/login")
}

pub fn network_in(path: &str) -> Option<&str> {
    path.strip_prefix("/v1/networks/")?.strip_suffix("/login")
}

/// An identity provider with which people log in. The agent finds its endpoints itself, so a relay cannot redirect them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoginOffer {
    pub name: String,
    pub issuer: String,
    pub client: Client,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_client: Option<Client>,
    #[serde(default)]
    pub ca_bundle: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redirect_port: Option<u16>,
    /// The claims that name a user and list their groups.
    #[serde(default)]
    pub claims: Vec<String>,
    pub session_seconds: u32,
    pub renewal_seconds: u32,
}

/// A public OAuth client. Its secret, if it has one, protects nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub secret: String,
}

/// The state of a member's session with an identity provider's token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub user: String,
    /// The SHA-256 of the token in use without its signature, in hexadecimal.
    pub token_hash: String,
    /// The session ends after this long, unless it is renewed.
    pub seconds_left: u32,
    /// A member with a refresh token must renew within this long of each token.
    pub renewal_seconds: u32,
    /// Why the relay has not taken the member's latest token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}
