//! Describes a service's target port that takes no connections. The agent of a network's member reports it, and its
//! Tunnel's status shows it. A gateway, which passes connections on to a Kubernetes Service's pods, reports theirs.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// This limit lets a member's closed ports fit in one control message.
pub const MAX_CLOSED_PORTS: usize = 256;
pub const NO_LISTENER: &str = "NoListener";
pub const LOOPBACK_ONLY: &str = "LoopbackOnly";
pub const NOT_EXPOSED: &str = "NotExposed";
pub const NO_ANSWER: &str = "NoAnswer";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClosedPort {
    /// TCP or UDP.
    pub protocol: String,
    /// The member's port.
    #[schemars(with = "i32")]
    pub port: u16,
    /// NoListener, LoopbackOnly, NotExposed or NoAnswer.
    pub reason: String,
    /// At a gateway: the address and port of the first backend that is closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub backend: Option<SocketAddr>,
    /// At a gateway: how many backends are closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>")]
    pub backends: Option<u32>,
}

impl ClosedPort {
    /// Accepts only known values, because a member reports them and must not be able to inject text into conditions.
    pub fn is_valid(&self) -> bool {
        ["TCP", "UDP"].contains(&self.protocol.as_str())
            && [NO_LISTENER, LOOPBACK_ONLY, NOT_EXPOSED, NO_ANSWER].contains(&self.reason.as_str())
    }

    /// Returns a message that gives the cause and the fix. It is meant to follow the member's name.
    pub fn explain(&self) -> String {
        let Self { protocol, port, .. } = self;
        match (self.backend, self.reason.as_str()) {
            (Some(backend), NO_ANSWER) => format!(
                "the backend {backend} does not answer: let the gateways through its NetworkPolicy, and see that its node runs"
            ),
            (Some(backend), _) => format!(
                "nothing listens at the backend {backend}/{protocol}: correct the Service's targetPort, or have the server listen there"
            ),
            (None, LOOPBACK_ONLY) => {
                format!("the server on {port}/{protocol} listens only on loopback: have it listen on all addresses")
            }
            (None, NOT_EXPOSED) => format!(
                "its agent runs in userspace mode and does not expose {port}/{protocol}: pass --expose, or declare the container's port"
            ),
            (None, _) => {
                format!("nothing listens on {port}/{protocol}: start the server, or correct the service's targetPort")
            }
        }
    }
}
