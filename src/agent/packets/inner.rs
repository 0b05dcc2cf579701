//! Finds the flow that a packet inside the tunnel belongs to. It does no I/O.

use std::net::SocketAddr;

use vpc_protocol::{
    access::{ICMP, SCTP, TCP, UDP},
    ip::{ICMPV6, IpFragment, IpPacket, TcpHeader},
};

/// A flow's 5-tuple. An ICMP echo uses its identifier for both ports, and a protocol without ports uses 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub protocol: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Tcp(TcpHeader),
    /// A packet of any protocol other than TCP and ICMP.
    Datagram,
    EchoRequest,
    EchoReply,
    /// An ICMP error. The tuple is that of an answer to the packet that it quotes.
    Error,
    /// A fragment other than the first. Its tuple has only the addresses.
    LaterFragment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fragment {
    pub id: u32,
    /// This is the offset at which a first fragment ends, or at which a later fragment starts.
    pub boundary: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Inner {
    pub tuple: Tuple,
    pub body: Body,
    pub fragment: Option<Fragment>,
    pub bytes: usize,
    /// The bytes after the transport header. Unlike `bytes`, their sum does not depend on how a stream is cut.
    pub payload: usize,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source, ..self }
    }
}

pub fn parse(packet: &[u8]) -> Option<Inner> {
    let ip = IpPacket::parse(packet)?;
    let fragment = ip.fragment.map(|IpFragment { id, offset, length, .. }| Fragment {
        id,
        boundary: if offset > 0 { offset } else { length },
    });
    let Some(transport) = ip.transport() else {
        return Some(Inner {
            tuple: with_ports(&ip, 0, 0),
            body: Body::LaterFragment,
            fragment,
            bytes: packet.len(),
            payload: ip.payload.len(),
        });
    };
    let (tuple, body) = match (ip.protocol, is_icmp(&ip).then(|| transport.first()).flatten()) {
        (TCP, _) => (tuple_of(&ip)?, Body::Tcp(TcpHeader::parse(transport)?)),
        (ICMP, Some(8)) | (ICMPV6, Some(128)) => (tuple_of(&ip)?, Body::EchoRequest),
        (ICMP, Some(0)) | (ICMPV6, Some(129)) => (tuple_of(&ip)?, Body::EchoReply),
        (ICMP, Some(3 | 11 | 12)) | (ICMPV6, Some(1..=4)) => {
            let quoted = IpPacket::parse(transport.get(8..)?).filter(|quoted| quoted.source == ip.destination)?;
            (tuple_of(&quoted)?.reversed(), Body::Error)
        }
        // Members never need other ICMP messages, such as redirects and neighbour discovery.
        (ICMP | ICMPV6, _) => return None,
        _ => (tuple_of(&ip)?, Body::Datagram),
    };
    let payload = match body {
        Body::Tcp(segment) => segment.payload as usize,
        _ if [UDP, ICMP, ICMPV6].contains(&ip.protocol) => transport.len().saturating_sub(8),
        _ => transport.len(),
    };
    Some(Inner { tuple, body, fragment, bytes: packet.len(), payload })
}

fn is_icmp(ip: &IpPacket) -> bool {
    ip.protocol == if ip.source.is_ipv4() { ICMP } else { ICMPV6 }
}

fn tuple_of(ip: &IpPacket) -> Option<Tuple> {
    match ip.protocol {
        TCP | UDP | SCTP => Some(with_ports(ip, ip.transport_field(0)?, ip.transport_field(2)?)),
        _ if is_icmp(ip) => ip.transport_field(4).map(|id| Tuple { protocol: ICMP, ..with_ports(ip, id, id) }),
        _ => ip.transport().map(|_| with_ports(ip, 0, 0)),
    }
}

fn with_ports(ip: &IpPacket, source: u16, destination: u16) -> Tuple {
    Tuple {
        source: (ip.source, source).into(),
        destination: (ip.destination, destination).into(),
        protocol: ip.protocol,
    }
}
