//! The discovery document, which lists what a relay serves, and the target that a request asks for. It does no I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vpc_types::names::is_dns_label;

/// The protocol version that this relay speaks.
pub const VERSION: &str = "v1";

/// Maps each network's name to its UID, which distinguishes a deleted network from a later one of the same name.
pub type Networks = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Document {
    pub relay: String,
    pub versions: Vec<Version>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub version: String,
    #[serde(default)]
    pub networks: Networks,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub version: String,
    pub network: String,
}

impl Document {
    pub fn ours(relay: &str, networks: Networks) -> Self {
        Self { relay: relay.to_owned(), versions: vec![Version { version: VERSION.to_owned(), networks }] }
    }

    pub fn uid_of(&self, target: &Target) -> Option<&str> {
        let version = self.versions.iter().find(|listed| listed.version == target.version)?;
        version.networks.get(&target.network).map(String::as_str)
    }
}

impl Target {
    /// Parses a path that starts with `/<version>/networks/<network>`, and ignores the rest of it.
    pub fn of(path: &str) -> Option<Self> {
        let mut segments = path.strip_prefix('/')?.split('/');
        let (version, kind, network) = (segments.next()?, segments.next()?, segments.next()?);
        (kind == "networks" && is_dns_label(version) && is_dns_label(network))
            .then(|| Self { version: version.to_owned(), network: network.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_below_a_network_has_a_target() {
        for path in ["/v2/networks/red", "/v2/networks/red/connect", "/v2/networks/red/a/b"] {
            assert_eq!(Target::of(path), Some(Target { version: "v2".into(), network: "red".into() }));
        }
        for path in ["", "*", "/discovery/local", "/v1/relays/connect", "/v1/networks/", "/v1/networks/../x"] {
            assert_eq!(Target::of(path), None, "{path}");
        }
    }
}
