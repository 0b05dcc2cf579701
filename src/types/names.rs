//! Parses and validates DNS names and `host:port` addresses.

use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
};

use anyhow::{Context, ensure};

use super::key::sha256_hex;

/// Members that join with the network's token are named `<name>.member.<domain>`.
pub const MEMBER_SUBDOMAIN: &str = "member";

/// The members of a TunnelNode are named `[<name>.]<tunnelnode>.node.<domain>`.
pub const NODE_SUBDOMAIN: &str = "node";

/// Pods are named `<pod>.<namespace>.pod.<domain>`.
pub const POD_SUBDOMAIN: &str = "pod";

/// The members of a person or a job are named `<name>.<user>.user.<domain>`.
pub const USER_SUBDOMAIN: &str = "user";

/// Devices are named `<device>.device.<domain>`.
pub const DEVICE_SUBDOMAIN: &str = "device";
pub const MEMBER_SUBDOMAINS: [&str; 5] =
    [MEMBER_SUBDOMAIN, NODE_SUBDOMAIN, POD_SUBDOMAIN, USER_SUBDOMAIN, DEVICE_SUBDOMAIN];

const MAX_LABEL: usize = 63;

pub fn is_dns_label(text: &str) -> bool {
    (1..=MAX_LABEL).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

pub fn is_dns_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

pub fn parse_dns_label(text: &str) -> anyhow::Result<String> {
    ensure!(
        is_dns_label(text),
        "{text:?} is not a DNS label: use at most 63 lower-case letters, digits and inner hyphens"
    );
    Ok(text.to_owned())
}

pub fn parse_dns_name(text: &str) -> anyhow::Result<String> {
    ensure!(is_dns_name(text), "{text:?} is not a DNS name: use lower-case letters, digits, inner hyphens and dots");
    Ok(text.to_owned())
}

/// Parses a zone that leaves room for the longest member name under it.
pub fn parse_zone(text: &str) -> anyhow::Result<String> {
    let zone = text.trim_end_matches('.').to_ascii_lowercase();
    ensure!(is_dns_name(&zone) && zone.len() <= 57, "{text:?} is not a DNS name of at most 57 characters");
    Ok(zone)
}

/// Converts the first part of a machine's host name into a valid DNS label, if possible.
pub fn label_from_hostname(hostname: &str) -> Option<String> {
    let first = hostname.split('.').next()?.chars().take(MAX_LABEL);
    let label: String = first.map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect();
    Some(label.trim_matches('-').to_owned()).filter(|label| is_dns_label(label))
}

/// Returns the name of a user's member, relative to the network's domain.
pub fn name_of_users_member(member: &str, user: &str) -> String {
    let words = user.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let label = Vec::from_iter(words).join("-").to_ascii_lowercase();
    let label = if label.is_empty() { sha256_hex(user.as_bytes())[..16].to_owned() } else { shorten(&label) };
    format!("{member}.{label}.{USER_SUBDOMAIN}")
}

/// Returns whether `word` stands for a member's `name`, which is relative to `domain`: whole, or by its first label.
pub fn is_short_for(word: &str, name: &str, domain: &str) -> bool {
    name == word || name.split('.').next() == Some(word) || format!("{name}.{domain}") == word
}

/// Returns an object's name as a Kubernetes label's value. A name that is too long is truncated, and a hash keeps it
/// unique.
pub fn shorten(name: &str) -> String {
    if name.len() <= MAX_LABEL {
        return name.to_owned();
    }
    let head: String = name.chars().take(46).collect();
    format!("{}-{}", head.trim_end_matches(['-', '.']), &sha256_hex(name.as_bytes())[..16])
}

/// A `host:port` pair, where the host is a DNS name or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort(String);

impl HostPort {
    /// Returns `None` unless `host` is a DNS name or an IP address, without brackets.
    pub fn join(host: &str, port: u16) -> Option<Self> {
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }.parse().ok()
    }

    /// Returns the host, without any IPv6 brackets, and the port.
    pub fn parts(&self) -> (&str, u16) {
        let (host, port) = self.0.rsplit_once(':').unwrap_or_default();
        (host.trim_matches(['[', ']']), port.parse().unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for HostPort {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        let valid_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok_and(|address| !address.is_unspecified()),
            None => host != "0.0.0.0" && is_dns_name(host.strip_suffix('.').unwrap_or(host)),
        };
        let (host, port) = text
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)))
            .filter(|(host, port)| valid_host(host) && *port != 0)
            .context("expected HOST:PORT, such as relay.example.com:6081 or [2001:db8::1]:6081")?;
        // The port is formatted again, because `+80` parses as a number but is not valid in a URL.
        Ok(Self(format!("{host}:{port}")))
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_become_labels() {
        assert_eq!(label_from_hostname("My_Laptop.local").as_deref(), Some("my-laptop"));
        assert_eq!(label_from_hostname("(none)").as_deref(), Some("none"));
        assert_eq!(label_from_hostname("__"), None);
    }

    #[test]
    fn long_names_shorten_to_distinct_valid_names() {
        let stem = format!("{}.{}", "a".repeat(45), "b".repeat(40));
        let (one, two) = (shorten(&format!("{stem}1")), shorten(&format!("{stem}2")));
        assert_ne!(one, two);
        assert!(one.len() <= 63 && is_dns_name(&one), "{one}");
    }

    #[test]
    fn relay_addresses_need_a_host_and_a_port() {
        for text in ["Relay.example.com:6081", "10.0.0.1:1", "[2001:db8::1]:6081"] {
            assert!(text.parse::<HostPort>().is_ok(), "{text}");
        }
        for text in ["relay", ":6081", "relay:0", "0.0.0.0:6081", "2001:db8::1:6081", "https://relay:6081"] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
