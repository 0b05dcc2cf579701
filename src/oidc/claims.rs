//! Reads a token's claims, in the forms that providers give them. It does no I/O.

use std::sync::Arc;

use serde_json::Value;
use vpc_auth::{jwt, token::Token};

/// Times are kept below the year 9999, so that they fit the API and no sum of them overflows.
const LATEST: i64 = 250_000_000_000;

#[derive(Clone, Debug)]
pub struct Claims(Arc<Value>);

impl Claims {
    pub fn new(claims: Value) -> Self {
        Self(Arc::new(claims))
    }

    /// Returns whatever the token says. The caller must have another reason to believe it.
    pub fn unverified(token: &Token) -> Option<Self> {
        jwt::unverified_claims(token).map(Self::new)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        find(&self.0, name)?.as_str().filter(|text| !text.is_empty())
    }

    /// Returns a time in seconds since the Unix epoch.
    pub fn time(&self, name: &str) -> Option<i64> {
        Some((self.0[name].as_f64()? as i64).clamp(0, LATEST))
    }

    /// Returns the items of a list, or a single value, as text.
    pub fn values(&self, name: &str) -> Vec<String> {
        let as_text = |value: &Value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
            _ => None,
        };
        match find(&self.0, name) {
            Some(Value::Array(items)) => items.iter().filter_map(as_text).collect(),
            single => single.and_then(as_text).into_iter().collect(),
        }
    }

    pub fn has(&self, name: &str, value: &str) -> bool {
        self.values(name).iter().any(|own| own == value)
    }

    /// Entra has `xms_edov` in place of `email_verified`, and some providers write either as a string.
    pub fn has_verified_email(&self) -> bool {
        let flag = ["email_verified", "xms_edov"].into_iter().find(|name| self.0.get(name).is_some());
        flag.is_some_and(|name| self.has(name, "true") || self.has(name, "1"))
    }

    /// Returns whether the provider has left this claim out because it is too long, as Entra does with groups.
    pub fn has_overflowed(&self, name: &str) -> bool {
        self.0["_claim_names"].get(name).is_some() || name == "groups" && self.has("hasgroups", "true")
    }
}

/// A name may have dots of its own, as in `kubernetes.io.namespace`, so each dot is tried as a step into an object.
fn find<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    let nested = |(dot, _)| find(claims.get(&name[..dot])?, &name[dot + 1..]);
    claims.get(name).or_else(|| name.match_indices('.').find_map(nested))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_is_found_in_a_list_in_an_object_and_under_a_name_with_dots() {
        let claims = Claims::new(json!({
            "groups": "one", "realm_access": {"roles": ["a", "b"]}, "kubernetes.io": {"namespace": "ci"},
            "https://example.com/admin": true, "id": 7,
        }));
        let found = [("groups", "one"), ("realm_access.roles", "b"), ("kubernetes.io.namespace", "ci"), ("id", "7")];
        assert!(
            found.iter().all(|(name, value)| claims.has(name, value))
                && claims.has("https://example.com/admin", "true")
        );
        for (name, value) in [("groups", "on"), ("realm_access", "b"), ("namespace", "ci"), ("missing", ""), (".", "")]
        {
            assert!(!claims.has(name, value), "{name}");
        }
    }

    #[test]
    fn an_email_is_verified_only_if_the_provider_says_so() {
        let is_verified = |claims| Claims::new(claims).has_verified_email();
        assert!(
            [json!({"email_verified": true}), json!({"email_verified": "true"}), json!({"xms_edov": "1"})]
                .into_iter()
                .all(is_verified)
        );
        assert!(
            ![json!({}), json!({"email_verified": "false"}), json!({"email_verified": false, "xms_edov": true})]
                .into_iter()
                .any(is_verified)
        );
    }
}
