//! DNS names with an optional wildcard, as records, routes, grants and policies have them.

use std::{fmt, iter, str::FromStr};

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::{key::seed_of, names::is_dns_name};

/// One name, or with a leading `*.` every name below one, at any depth. It is in lower case, and has no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DomainPattern(String);

impl DomainPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the name without its wildcard.
    pub fn base(&self) -> &str {
        self.0.strip_prefix("*.").unwrap_or(&self.0)
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// Returns whether this covers a name, or all that another pattern's text does.
    pub fn covers(&self, name: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == name, |suffix| name.ends_with(suffix))
    }

    /// Returns the pattern for the names that both cover.
    pub fn intersection<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        self.covers(&other.0).then_some(other).or(other.covers(&self.0).then_some(self))
    }

    /// Returns what stands for the pattern in a firewall rule.
    pub fn digest(&self) -> u64 {
        seed_of(self.0.as_bytes())
    }
}

/// Returns the digests of all patterns that cover the name.
pub fn digests_of(name: &str) -> Vec<u64> {
    let wildcards = parents(name).map(|parent| format!("*.{parent}"));
    iter::once(name.to_owned()).chain(wildcards).map(|pattern| seed_of(pattern.as_bytes())).collect()
}

/// Returns whether the name is the domain, or below it.
pub fn is_within(name: &str, domain: &str) -> bool {
    name == domain || parents(name).any(|parent| parent == domain)
}

/// Returns the domains that a name is below, longest first.
pub fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

impl FromStr for DomainPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let pattern = Self(text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase());
        let is_name = is_dns_name(pattern.base()) && pattern.0.parse::<std::net::IpAddr>().is_err();
        ensure!(is_name, "{text:.300?} is not a name such as db.example.com or *.example.com");
        Ok(pattern)
    }
}

impl TryFrom<String> for DomainPattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        text.parse()
    }
}

impl From<DomainPattern> for String {
    fn from(pattern: DomainPattern) -> Self {
        pattern.0
    }
}

impl fmt::Display for DomainPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_whole_labels_at_any_depth_and_not_its_base() {
        let pattern = |text: &str| text.parse::<DomainPattern>().unwrap();
        for (text, name, expected) in [
            ("*.Example.com.", "a.b.example.com", true),
            ("*.example.com", "*.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "badexample.com", false),
            ("example.com", "a.example.com", false),
            ("example.com", "example.com", true),
        ] {
            assert_eq!(pattern(text).covers(name), expected, "{text} {name}");
            assert_eq!(digests_of(name).contains(&pattern(text).digest()), expected, "{text} {name}");
        }
        let [wide, narrow, other] = ["*.a.test", "*.b.a.test", "a.test"].map(pattern);
        assert_eq!(
            [wide.intersection(&narrow), narrow.intersection(&wide), wide.intersection(&other)],
            [Some(&narrow), Some(&narrow), None]
        );
        for text in ["", "*", "*.", "a.*.test", "*a.test", "a..test", "a b", "10.0.0.1", "https://a.test"] {
            assert!(text.parse::<DomainPattern>().is_err(), "{text}");
        }
    }
}
