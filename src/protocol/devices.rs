//! The control messages between a device gateway and a relay, and the relay's report on devices. Unknown fields and types
//! are ignored. It does no I/O.

use serde::{Deserialize, Serialize};
use vpc_types::key::PublicKey;

use crate::{
    control::Refusal,
    envelope::{DevicePath, GatewayTag},
};

pub const GATEWAY_PATH: &str = "/v1/device-gateways/connect";
/// A relay lists its devices' `Activity` here, by name. `?after=NAME` gives the next page.
pub const ACTIVITY_PATH: &str = "/v1/devices";
pub const ACTIVITY_PAGE: usize = 4096;
/// This header holds the observers' token. The API server's proxy would remove `Authorization`.
pub const OBSERVER_HEADER: &str = "x-vpc-observer";
/// A gateway's proof has this in place of a network. No network can have the name.
pub const PROOF_NETWORK: &str = "*device-gateway";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum FromGateway {
    /// `instance` tells a gateway that returns from another that has picked the same tag.
    Join { public_key: PublicKey, proof: String, tag: GatewayTag, instance: u32 },
    /// Only the relay through which the device's packets come gets a `path`.
    Report {
        #[serde(flatten)]
        activity: Activity,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        path: Option<DevicePath>,
        /// Whether a handshake has just been completed, so that this gateway has the device, whatever its clock says.
        #[serde(default)]
        has_handshake: bool,
    },
    /// The gateway is shutting down, and others should adopt its devices.
    Drain,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ToGateway {
    Challenge {
        relay: String,
        key: PublicKey,
    },
    Welcome {
        session: u32,
        udp_addresses: Vec<String>,
    },
    Refused(Refusal),
    Trust {
        bundle: String,
        generation: u64,
    },
    /// An empty list of addresses means that the relay is gone.
    Relay {
        name: String,
        addresses: Vec<String>,
    },
    Device(Device),
    /// The device is removed or has expired.
    DeviceGone {
        name: String,
    },
    /// All relays and devices have been listed.
    Synced,
    /// The device's gateway is gone or draining, so this one should start a handshake with it.
    Adopt {
        name: String,
        path: DevicePath,
    },
    #[serde(other)]
    Unknown,
}

/// A device that may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub network: String,
    pub key: PublicKey,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_node: Option<String>,
}

/// What a gateway has seen of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    pub name: String,
    /// In seconds since the Unix epoch.
    pub last_handshake: i64,
    /// The bytes of the packets that the device has sent since it connected to that gateway.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}
