//! What a managed Proxy's Envoy and its sidecar agree on. They share a pod, and talk only over its loopback.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use vpc_types::key::seed_of;

/// The sidecar connects Envoy to members here, and answers its health checks.
pub const UPSTREAM: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6083);
/// The sidecar authorizes each request here.
pub const AUTHORIZATION: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6084);

/// Envoy names a request's connection and its route's backend in these.
pub const CONNECTION_HEADER: &str = "x-vpc-connection";
pub const BACKEND_HEADER: &str = "x-vpc-backend";
/// The signed token, which is the only one of the sidecar's headers that reaches the app.
pub const IDENTITY_HEADER: &str = "x-vpc-identity";
pub const MEMBER_HEADER: &str = "x-vpc-member";
pub const USER_HEADER: &str = "x-vpc-user";
/// The PROXY protocol's header names the caller in fields of these types.
pub const MEMBER_FIELD: u8 = 0xe0;
pub const USER_FIELD: u8 = 0xe1;

/// What a relay tells a Proxy's pod of a member that connects to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    /// The member's full name, or its address if it holds no name.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// In a closed network, the ID of each of the Proxy's backends, and whether the member may reach it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends: Option<Vec<(u64, bool)>>,
}

impl Caller {
    /// Returns `None` for a backend that the Proxy does not have, as far as the relay knew.
    pub fn may_reach(&self, backend: u64) -> Option<bool> {
        let Some(backends) = &self.backends else { return Some(true) };
        backends.iter().find(|(id, _)| *id == backend).map(|(_, is_allowed)| *is_allowed)
    }
}

pub fn backend_id(service: &str, port: u16) -> u64 {
    seed_of(format!("{service}:{port}").as_bytes())
}

/// Returns where Envoy listens for a port of the Proxy. No other pod can connect there, and a low port needs no privilege.
pub fn listener_address(port: u16) -> SocketAddr {
    let [high, low] = port.to_be_bytes();
    (Ipv4Addr::new(127, 1, high, low), 8443).into()
}

/// Returns the host name by which Envoy asks for a member of a service.
pub fn upstream_name(member: IpAddr, service: &str) -> String {
    format!("{}.{service}", member.to_string().replace(':', "-").replace('.', "_"))
}

/// Reverses `upstream_name`. It also takes a plain address, which names no service.
pub fn parse_upstream_name(name: &str) -> Option<(IpAddr, &str)> {
    if let Ok(member) = name.trim_matches(['[', ']']).parse() {
        return Some((member, ""));
    }
    let (member, service) = name.split_once('.')?;
    Some((member.replace('-', ":").replace('_', ".").parse().ok()?, service))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upstream_name_holds_a_member_of_either_family_and_any_services_name() {
        for member in ["198.19.0.5", "fd61:706f::5"].map(|text| text.parse().unwrap()) {
            assert_eq!(parse_upstream_name(&upstream_name(member, "shop-a.v2")), Some((member, "shop-a.v2")));
        }
    }
}
