//! Defines the labels that the operator sets, and validates those that a member declares.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};

use super::names::is_dns_name;

pub type Labels = BTreeMap<String, String>;

pub const NETWORK: &str = "vpc.apoxy.dev/network";
pub const RELAY: &str = "vpc.apoxy.dev/relay";
pub const AGENT_INSTANCE: &str = "vpc.apoxy.dev/agent-instance";
pub const AGENT_NAME: &str = "tunnel.apoxy.dev/name";
/// Only gateways and the pods of managed Proxies have this label.
pub const ROLE: &str = "vpc.apoxy.dev/role";
pub const GATEWAY_ROLE: &str = "gateway";
pub const PROXY_ROLE: &str = "proxy";
/// This label names the Proxy that a member, or an object that the manager has made, belongs to.
pub const PROXY: &str = "vpc.apoxy.dev/proxy";
pub const SERVICE: &str = "vpc.apoxy.dev/service";
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// This label marks the objects that a backup must include besides the users' own resources.
pub const BACKUP: &str = "vpc.apoxy.dev/backup";

pub const MAX_DECLARED: usize = 32;

const RESERVED_DOMAINS: [&str; 2] = ["vpc.apoxy.dev", "tunnel.apoxy.dev"];

pub fn from_pairs<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

pub fn contains(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

pub fn is_gateway(labels: &Labels) -> bool {
    labels.get(ROLE).is_some_and(|role| role == GATEWAY_ROLE)
}

/// Returns the managed Proxy whose pod has these labels.
pub fn proxy_of(labels: &Labels) -> Option<&str> {
    labels.get(ROLE).filter(|role| *role == PROXY_ROLE).and(labels.get(PROXY)).map(String::as_str)
}

pub fn check_key(key: &str) -> anyhow::Result<()> {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    ensure!(
        prefix.is_none_or(is_dns_name) && is_segment(name),
        "label key {key:?} is not valid: use an optional DNS prefix and at most 63 letters, digits and inner -_."
    );
    Ok(())
}

pub fn check_value(value: &str) -> anyhow::Result<()> {
    ensure!(
        value.is_empty() || is_segment(value),
        "label value {value:?} is not valid: use at most 63 letters, digits and inner -_."
    );
    Ok(())
}

pub fn parse_zone(text: &str) -> anyhow::Result<String> {
    ensure!(is_segment(text), "zone {text:?} is not valid: use at most 63 letters, digits and inner -_.");
    Ok(text.to_owned())
}

/// Checks the labels that an agent asks for.
pub fn check_declared(labels: &Labels) -> anyhow::Result<()> {
    ensure!(labels.len() <= MAX_DECLARED, "{} labels are too many: the limit is {MAX_DECLARED}", labels.len());
    for (key, value) in labels {
        check_key(key)?;
        check_value(value)?;
        if let Some(domain) = reserved_domain(key) {
            bail!("label {key:?} is under {domain}, which only relays may set: choose another key");
        }
    }
    Ok(())
}

pub fn reserved_domain(key: &str) -> Option<&'static str> {
    let (prefix, _) = key.split_once('/')?;
    RESERVED_DOMAINS
        .into_iter()
        .find(|domain| prefix.strip_suffix(domain).is_some_and(|head| head.is_empty() || head.ends_with('.')))
}

pub fn parse_pair(text: &str) -> anyhow::Result<(String, String)> {
    let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

fn is_segment(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_labels_may_be_declared() {
        let labels = from_pairs([("app", "Web_1.0"), ("example.com/tier", ""), ("notvpc.apoxy.dev/a", "b")]);
        check_declared(&labels).unwrap();
    }

    #[test]
    fn reserved_malformed_and_too_many_labels_are_refused() {
        for pair in [(NETWORK, "a"), ("x.tunnel.apoxy.dev/a", "b"), ("a b", "c"), ("a", "b\n"), ("/a", ""), ("", "")] {
            assert!(check_declared(&from_pairs([pair])).is_err(), "{pair:?}");
        }
        let many = (0..=MAX_DECLARED).map(|n| (format!("k{n}"), String::new())).collect();
        assert!(check_declared(&many).unwrap_err().to_string().contains("limit is 32"));
    }
}
