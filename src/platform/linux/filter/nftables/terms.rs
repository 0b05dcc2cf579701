//! Describes nftables chains, sets, rules and changes as plain values.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use vpc_types::transport::Protocol;

/// One operation in a transaction.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Creates the table. An existing table is kept, and activated if it is dormant.
    AddTable,
    /// Creates a table that no other program can change or flush, and that is deleted when our socket closes. It needs
    /// Linux 5.12.
    AddOwnedTable,
    DeleteTable,
    /// Empties every chain.
    DeleteAllRules,
    /// Creates a chain. An existing chain is kept.
    AddChain(String, Option<Hook>),
    EmptyChain(String),
    DeleteChain(String),
    AddRule(String, Rule),
    /// Creates a set. An existing set is kept, with its elements.
    AddSet(String, Shape),
    DeleteSet(String),
    AddElement(Element),
    DeleteElement(Element),
}

/// The netfilter hook and the priority of a chain. The first three variants make chains of type `nat`, which see only a
/// connection's first packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Prerouting(i32),
    Output(i32),
    Postrouting(i32),
    Forward(i32),
    Input(i32),
    FilterPrerouting(i32),
    FilterOutput(i32),
    FilterPostrouting(i32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Set(&'static [Type]),
    /// A map from a key to an address and port.
    Targets(&'static [Type]),
    /// A map from an address to another.
    Addresses,
    Verdicts(&'static [Type]),
    /// A set of addresses that rules add and that expire.
    Timed,
    /// A set of address ranges. Each range is stored as an element for its first address, plus an `IntervalEnd`.
    Intervals,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Address,
    Protocol,
    Port,
    Number,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Address(IpAddr),
    Protocol(Protocol),
    Port(u16),
    Number(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub set: &'static str,
    pub key: Vec<Value>,
    pub data: Option<Data>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Data {
    Target(SocketAddr),
    Address(IpAddr),
    Verdict(Verdict),
    /// The key is the first address after an interval.
    IntervalEnd,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// A packet or connection field that is part of a lookup key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    SourcePort,
    Port,
    /// The destination address before NAT.
    OriginalDestination,
    OriginalPort,
    Random {
        first: u32,
        count: u32,
    },
}

/// A sequence of matches and actions. Evaluation stops at the first step that does not match.
pub type Rule = Vec<Step>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    In(Vec<Field>, String),
    From(IpNet),
    To(IpNet),
    /// Matches if the connection's original destination, before NAT, is in this range.
    OriginallyTo(IpNet),
    Is(Protocol),
    ToPort(u16),
    /// Matches a TCP segment with the ACK flag, which every segment has except a connection's first.
    Acknowledges,
    /// Matches a reset without the ACK flag, which is how TCP answers a segment of an unknown connection.
    BareReset,
    /// Matches a packet that conntrack considers invalid, and whose addresses are therefore not translated.
    Invalid,
    /// Matches a packet whose connection has had no reply yet.
    IsNew,
    NeighbourDiscovery,
    /// Matches a packet in its connection's reply direction.
    IsReply,
    HasMark(u32),
    OneIn(u32),
    /// Matches a source that is one of this host's addresses if `true`, and any other source if `false`.
    FromHost(bool),
    /// Matches the input interface's name. A final `*` matches any suffix.
    FromInterface(String),
    ToInterface(String),
    FromNoInterface,
    /// Matches the input interface's kind, as `ip link add` names it.
    FromKind(&'static str),
    /// Matches a connection whose destination was rewritten by DNAT.
    Translated,
    /// Adds the source address to a timed set, or renews its timeout. The step does not match if the set is full.
    Remember(String, Duration),
    SetMark(u32),
    Count,
    Dnat(SocketAddr),
    DnatByMap(Vec<Field>, String),
    /// Replaces the destination address by a map of `Shape::Addresses`, and keeps any port.
    DnatAddressByMap(String),
    VerdictByMap(Vec<Field>, String),
    Masquerade,
    Reset,
    Reject,
    Then(Verdict),
}

/// Returns a rule that drops invalid resets without ACK. Every table that does NAT needs it. A segment far outside the
/// TCP window is invalid to conntrack, so it is delivered untranslated. Its receiver answers with a reset, which is
/// invalid too, but which would end the sender's real connection.
///
/// Dropping every invalid packet would also break connections of which this host sees only one direction.
pub fn drop_stray_resets() -> Rule {
    vec![Step::Invalid, Step::BareReset, Step::Then(Verdict::Drop)]
}
