//! `vpc-dataplane status` and `ping` query a running agent over a local socket in its state directory.
//!
//! A connection carries one line of JSON each way.

mod client;
mod report;
mod server;

use serde::{Deserialize, Serialize};

pub(crate) use self::client::verdict;
pub use self::{
    client::{PingOptions, StatusOptions, is_running, ping, status},
    server::{Inquiries, describe, serve},
};

const SOCKET: &str = "agent.sock";

/// The agent answers each request with a report or an error message.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
enum Request {
    /// Asks for the network's name.
    Network,
    Status,
    /// Asks for a relay's last word on the member's token.
    Verdict,
    Ping {
        name: String,
    },
}
