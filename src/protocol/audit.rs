//! The parts of the relays' audit log that the plugin reads back. `docs/how-to/audit.md` promises this format.

use std::{borrow::Cow, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use vpc_types::{key::PublicKey, labels::Labels};

use crate::flows::Phase;

/// A relay gives observers a `Page` of its recent flow events here. `?after=NEXT` gives the next page.
pub const FLOWS_PATH: &str = "/v1/flows";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<E> {
    pub events: Vec<E>,
    pub next: u64,
    pub has_more: bool,
    /// Whether the relay has restarted or forgotten events since those of the last page.
    pub has_missed: bool,
    /// The relay has every event after this time, which is in microseconds.
    pub since: i64,
}

/// What a relay has verified of a client.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<Credential>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub kind: Cow<'static, str>,
    pub name: String,
}

/// The fields of a `flow` event, besides those that every event has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub network: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub phase: Phase,
    pub verdict: Verdict,
    pub policies: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    pub from: End,
    pub to: End,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<End>,
    pub services: Vec<String>,
    pub bytes: Bytes,
    pub started: Timestamp,
    pub last_seen: Timestamp,
    pub reporter: Reporter,
    pub verified: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Denied,
}

/// An end of a connection, or a member that carries it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unverified: Option<Claimed>,
}

/// What only a member has said: its own name, or the key of a peer that the relay does not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claimed {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bytes {
    pub sent: u64,
    pub received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reporter {
    pub role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Receiver,
    Sender,
    Relay,
}

/// The fields of a `gap` event. One that a member has caused names that member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gap {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// This is `None` if nobody has counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<End>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<End>,
    pub message: String,
}
