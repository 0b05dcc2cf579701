//! A NAT in front of one host, which has one UDP port.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NatKind {
    None,
    FullCone,
    AddressRestricted,
    PortRestricted,
    Symmetric,
}

pub struct Nat {
    kind: NatKind,
    timeout: Duration,
    last_port: u16,
    /// The public port for each address that the host has sent to, and when it last did.
    mappings: BTreeMap<SocketAddr, (u16, Duration)>,
}

impl Nat {
    pub const KINDS: [NatKind; 5] =
        [NatKind::None, NatKind::FullCone, NatKind::AddressRestricted, NatKind::PortRestricted, NatKind::Symmetric];

    /// Its first mapping gets the port after `last_port`.
    pub fn new(kind: NatKind, timeout: Duration, last_port: u16) -> Self {
        Self { kind, timeout, last_port, mappings: BTreeMap::new() }
    }

    pub fn is_absent(&self) -> bool {
        self.kind == NatKind::None
    }

    /// Returns the public source port of a datagram to `to`.
    pub fn map(&mut self, own_port: u16, to: SocketAddr, now: Duration) -> u16 {
        if self.is_absent() {
            return own_port;
        }
        let is_alive = |mapping: &&(u16, Duration)| now - mapping.1 < self.timeout;
        let shared = || self.mappings.values().find(is_alive).filter(|_| self.kind != NatKind::Symmetric);
        let port =
            self.mappings.get(&to).filter(is_alive).or_else(shared).map(|(port, _)| *port).unwrap_or_else(|| {
                self.last_port = self.last_port.wrapping_add(1).max(1024);
                self.last_port
            });
        self.mappings.insert(to, (port, now));
        port
    }

    /// Returns whether a datagram from `from` to the public port `port` reaches the host.
    pub fn admits(&self, own_port: u16, from: SocketAddr, port: u16, now: Duration) -> bool {
        let mut alive =
            self.mappings.iter().filter(|(_, (mapped, used))| *mapped == port && now - *used < self.timeout);
        match self.kind {
            NatKind::None => port == own_port,
            NatKind::FullCone => alive.next().is_some(),
            NatKind::AddressRestricted => alive.any(|(to, _)| to.ip() == from.ip()),
            NatKind::PortRestricted | NatKind::Symmetric => alive.any(|(to, _)| *to == from),
        }
    }
}
