//! Names the kinds of credential that a member can join with.

pub const NETWORK_TOKEN: &str = "NetworkToken";
pub const TUNNEL_NODE: &str = "TunnelNode";
pub const SERVICE_ACCOUNT: &str = "ServiceAccount";
pub const IDENTITY_PROVIDER: &str = "IdentityProvider";
