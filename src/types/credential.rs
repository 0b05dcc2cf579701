//! Names the kinds of credential that a member can join with.

use crate::key::PublicKey;

pub const NETWORK_TOKEN: &str = "NetworkToken";
pub const TUNNEL_NODE: &str = "TunnelNode";
pub const SERVICE_ACCOUNT: &str = "ServiceAccount";
pub const IDENTITY_PROVIDER: &str = "IdentityProvider";
pub const DEVICE: &str = "VPCDevice";

/// Returns the ID of a device's credential, which changes with its key.
pub fn credential_of_device(device: &str, key: PublicKey) -> String {
    format!("device:{device}:{}", key.instance())
}

/// Returns the name of the VPCDevice that a credential ID belongs to.
pub fn device_of_credential(id: &str) -> Option<&str> {
    Some(id.strip_prefix("device:")?.split_once(':')?.0)
}
