//! Defines a VPCNetwork's identity providers, whose OpenID Connect tokens admit people and jobs.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::SignedDuration};
use kube::{KubeSchema, core::Rule as Validation};
use serde::{Deserialize, Serialize};

use super::{
    common::{DNS_LABEL_ADVICE, is_dns_label, is_duration, rule},
    grant::Grant,
};

/// The default `usernameClaim`, and the only one that needs `email_verified`.
pub const EMAIL_CLAIM: &str = "email";

/// An OpenID Connect provider, and what its users may join as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct IdentityProvider {
    /// Names the provider in links, Tunnels and messages.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub name: String,
    /// The iss claim of its tokens, exactly. Its discovery document is below this URL.
    #[schemars(length(max = 512))]
    #[x_kube(validation = rule(
        "self.matches('^https://[^/?#@[:space:]]+(/[^?#[:space:]]*)?$')",
        "must be an https:// URL with no query, such as https://login.example.com"
    ))]
    pub issuer: String,
    /// The client that is registered for this network, which is also the audience that tokens must have.
    #[serde(rename = "clientID")]
    #[schemars(length(min = 1, max = 512))]
    pub client_id: String,
    /// Only for a provider that gives public clients a secret, as Google does. Relays tell it to anybody who asks.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512))]
    pub public_client_secret: String,
    /// The client for the device flow, at a provider that needs a separate one, as Google does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_client: Option<DeviceClient>,
    /// The CAs that verify the provider, in PEM. Without any, the public ones and the host's do.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 32768))]
    pub ca_bundle: String,
    /// Where the manager fetches the keys, for an issuer of jobs' tokens whose discovery document is out of reach.
    #[serde(rename = "keysURL", default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    #[x_kube(validation = rule("self.matches('^https://[^[:space:]]+$')", "must be an https:// URL"))]
    pub keys_url: Option<String>,
    /// What a login asks for beside openid. Absent means those of email, profile, groups and offline_access that the provider lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), inner(length(max = 128)))]
    pub scopes: Option<Vec<String>>,
    /// The local port to which the browser returns, for a provider that needs it registered, as Okta does. Absent means any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1024, max = 65535))]
    pub redirect_port: Option<u16>,
    /// The claim that names a user. A token without it is named by its sub, and matches only rules with claims.
    #[serde(default = "default_username_claim")]
    #[schemars(length(min = 1, max = 256))]
    pub username_claim: String,
    /// Whether an email claim names a user only if email_verified is true. Turn it off only if users cannot choose their address.
    #[serde(default = "enabled_by_default")]
    pub require_verified_email: bool,
    /// Whether a machine's first token must be bound to its key by the nonce, as a browser login's is. It shuts out jobs and most device flows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_nonce: bool,
    /// The claim that lists a user's groups. Dots lead into a nested claim.
    #[serde(default = "default_groups_claim")]
    #[schemars(length(min = 1, max = 256))]
    pub groups_claim: String,
    /// How long after its last token a session ends, if it has no refresh token or while the provider is down.
    #[serde(default = "default_session_duration")]
    #[schemars(length(max = 32))]
    #[x_kube(validation = is_duration())]
    #[x_kube(validation = lies_within("10s", "87600h"))]
    pub session_duration: String,
    /// How long after its last token a session with a refresh token ends. Members renew about three times as often.
    #[serde(default = "default_renew_within")]
    #[schemars(length(max = 32))]
    #[x_kube(validation = is_duration())]
    #[x_kube(validation = lies_within("10s", "1h"))]
    pub renew_within: String,
    /// Who may join, and as what. The grants of all matching rules add up, and the first wins where they give a label different values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub rules: Vec<UserRule>,
}

fn lies_within(shortest: &str, longest: &str) -> Validation {
    rule(
        format!("duration(self) >= duration('{shortest}') && duration(self) <= duration('{longest}')"),
        format!("must be from {shortest} to {longest}"),
    )
}

fn default_username_claim() -> String {
    EMAIL_CLAIM.to_owned()
}

fn default_groups_claim() -> String {
    "groups".to_owned()
}

fn default_session_duration() -> String {
    "12h".to_owned()
}

fn default_renew_within() -> String {
    "1h".to_owned()
}

fn enabled_by_default() -> bool {
    true
}

/// A second client at the same provider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeviceClient {
    /// The client's ID, which is a second audience that tokens may have.
    #[serde(rename = "clientID")]
    #[schemars(length(min = 1, max = 512))]
    pub client_id: String,
    /// The secret that the provider has given this public client. Relays tell it to anybody who asks.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512))]
    pub public_client_secret: String,
}

/// Gives a grant to the tokens that match. It has one of group, user and claims.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule(
    "(has(self.group) ? 1 : 0) + (has(self.user) ? 1 : 0) + (has(self.claims) ? 1 : 0) == 1",
    "must have exactly one of group, user and claims"
))]
pub struct UserRule {
    /// Matches the members of this group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub group: Option<String>,
    /// Matches this user. The case of an email address does not matter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub user: Option<String>,
    /// Matches a token in which each of these claims has this value, or is a list with it. Dots lead into a nested claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1, "maxProperties" = 16))]
    pub claims: Option<BTreeMap<String, String>>,
    /// The labels and routes that its members may have.
    #[serde(flatten)]
    pub grant: Grant,
}

/// What the manager has found at an identity provider.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProviderStatus {
    /// The provider's name in the spec.
    pub name: String,
    /// The keysURL, or else the issuer, that this is about.
    pub source: String,
    /// Its public signing keys, as a JSON Web Key Set. They stay while the provider is down.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub keys: String,
    /// Whether people can log in with it. Otherwise it only issues jobs' tokens.
    #[serde(default)]
    pub offers_login: bool,
    /// Whether it answers the manager. One failed check does not count.
    #[serde(default)]
    pub reachable: bool,
    /// When it had last been answering for long enough that every member could renew. It advances every twelfth of renewWithin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reachable_until: Option<Time>,
}

impl IdentityProvider {
    /// Returns the audiences that its tokens may have.
    pub fn audiences(&self) -> Vec<&str> {
        let of_device = self.device_client.as_ref().map(|client| client.client_id.as_str());
        [self.client_id.as_str()].into_iter().chain(of_device).collect()
    }

    /// Returns the URL that its keys depend on.
    pub fn source(&self) -> &str {
        self.keys_url.as_ref().unwrap_or(&self.issuer)
    }

    /// Returns its entry among `statuses`, unless that is about another source.
    pub fn status_in<'a>(&self, statuses: &'a [ProviderStatus]) -> Option<&'a ProviderStatus> {
        statuses.iter().find(|status| status.name == self.name && status.source == self.source())
    }

    /// Returns `sessionDuration` in seconds, or 0 if it is not a duration.
    pub fn session_seconds(&self) -> i64 {
        seconds(&self.session_duration)
    }

    /// Returns `renewWithin` in seconds, but no more than `sessionDuration`.
    pub fn renewal_seconds(&self) -> i64 {
        seconds(&self.renew_within).min(self.session_seconds())
    }

    /// Returns the seconds by which `reachableUntil` advances.
    pub fn confirmation_seconds(&self) -> i64 {
        (self.renewal_seconds() / 12).max(1)
    }
}

fn seconds(duration: &str) -> i64 {
    duration.parse::<SignedDuration>().map_or(0, |duration| duration.as_secs().clamp(0, i32::MAX.into()))
}
