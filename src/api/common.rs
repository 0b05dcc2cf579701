//! Defines the object references and CEL rules that several kinds share.

use kube::{KubeSchema, core::Rule};
use serde::{Deserialize, Serialize};

/// Names a cluster-scoped object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct NameRef {
    /// The object's name.
    #[schemars(length(max = 253))]
    pub name: String,
}

impl NameRef {
    /// Returns a reference to the object `name`.
    pub fn to(name: &str) -> Self {
        Self { name: name.to_owned() }
    }
}

/// Names a Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct SecretRef {
    /// The Secret's namespace.
    pub namespace: String,
    /// The Secret's name.
    pub name: String,
}

pub(crate) const DNS_LABEL_ADVICE: &str = "a DNS label: at most 63 lower-case letters, digits and inner hyphens";

pub(crate) fn is_dns_label(expression: &str) -> String {
    format!("{expression}.matches('^[a-z0-9]([-a-z0-9]{{0,61}}[a-z0-9])?$')")
}

pub(crate) fn rule(expression: impl Into<String>, message: impl AsRef<str>) -> Rule {
    Rule::new(expression).message(message.as_ref())
}

pub(crate) fn name_is_dns_label() -> Rule {
    rule(is_dns_label("self.metadata.name"), format!("metadata.name must be {DNS_LABEL_ADVICE}"))
}

pub(crate) fn names_a_network() -> Rule {
    rule(is_dns_label("self.name"), format!("must be {DNS_LABEL_ADVICE}")).field_path(".name")
}

pub(crate) fn is_duration() -> Rule {
    rule(
        "self.matches('^(0|([0-9]{1,5}([.][0-9]+)?(ms|s|m|h))+)$') && duration(self) <= duration('87600h')",
        "must be a duration such as 30s or 1h30m, of at most ten years",
    )
}

pub(crate) fn is_expiry() -> Rule {
    rule("self < timestamp('9999-01-01T00:00:00Z')", "must be before the year 9999; leave it out for never")
}
