//! Reads and deletes conntrack entries. The constants come from `linux/netfilter/nfnetlink_conntrack.h`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use vpc_types::transport::{Family, Protocol, address_from};

use super::netfilter::{ACK, Attributes, DUMP, Messages, Socket, if_present};

const GET: u16 = 0x0101;
const DELETE: u16 = 0x0102;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const SEEN_REPLY: u32 = 1 << 1;

const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE: u16 = 0;
const DESTINATION: u16 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub source: IpAddr,
    /// The source address after masquerading.
    pub seen_as: IpAddr,
    /// The original destination, before DNAT.
    pub destination: SocketAddr,
    /// The destination after DNAT.
    pub backend: SocketAddr,
    pub is_answered: bool,
}

/// Returns whether the kernel tracks any connection in this network namespace, of any protocol.
pub fn has_flows() -> bool {
    std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0")
}

/// Deletes the stale flows of `protocol`, or of all protocols, and returns their number. `is_stale` sees only UDP flows
/// and unanswered ones, because an established TCP connection cannot move to another backend.
pub fn delete_flows(
    socket: &mut Socket,
    family: Family,
    protocol: Option<Protocol>,
    is_stale: impl Fn(Flow) -> bool,
) -> io::Result<u64> {
    let (mut dump, protocol) = (Messages::one(GET, DUMP, family), protocol.map(|protocol| protocol as u8));
    if let Some(protocol) = protocol {
        dump.nest(ORIGINAL, |tuple| tuple.nest(TUPLE_TRANSPORT, |ports| ports.bytes(PROTOCOL, &[protocol])));
        dump.nest(FILTER, |filter| filter.bytes(1, &FILTER_BY_PROTOCOL.to_ne_bytes()).bytes(2, &[0; 4]));
    }
    let mut deletions = Vec::new();
    let dumped = socket.ask(&dump, |entry| {
        let Some((found, flow)) = flow_of(entry, family) else { return };
        let can_move = found == Protocol::Udp as u8 || !flow.is_answered;
        if can_move && protocol.is_none_or(|wanted| wanted == found) && is_stale(flow) {
            deletions.extend(deletion(entry, family));
        }
    });
    let mut deleted = 0;
    for request in &deletions {
        deleted += u64::from(if_present(socket.ask(request, |_| {}))?.is_some());
    }
    dumped.map(|()| deleted)
}

/// Parses an entry into its protocol number and its flow. The ports are 0 if the protocol has none.
pub(crate) fn flow_of(entry: Attributes, family: Family) -> Option<(u8, Flow)> {
    let end = |direction: u16, side: u16| {
        let tuple = entry.get(direction)?;
        let first_address = if family == Family::V4 { 1 } else { 3 };
        let address = address_from(tuple.get(TUPLE_ADDRESSES)?.get(first_address + side)?.0)?;
        let port = tuple.get(TUPLE_TRANSPORT)?.get(2 + side).and_then(|port| port.0.first_chunk().copied());
        Some(SocketAddr::new(address, port.map_or(0, u16::from_be_bytes)))
    };
    let flow = Flow {
        source: end(ORIGINAL, SOURCE)?.ip(),
        seen_as: end(REPLY, DESTINATION)?.ip(),
        destination: end(ORIGINAL, DESTINATION)?,
        backend: end(REPLY, SOURCE)?,
        is_answered: entry.number(STATUS).is_none_or(|status| status & SEEN_REPLY != 0),
    };
    Some((*entry.get(ORIGINAL)?.get(TUPLE_TRANSPORT)?.get(PROTOCOL)?.0.first()?, flow))
}

/// Builds the request that deletes `entry`. Returns `None` if the entry has no tuple, because such a request would
/// flush the whole table. The ID protects a new flow that has reused the same ports.
pub(crate) fn deletion(entry: Attributes, family: Family) -> Option<Messages> {
    let (mut request, tuple) = (Messages::one(DELETE, ACK, family), entry.get(ORIGINAL)?);
    request.nest(ORIGINAL, |copy| tuple.all().fold(copy, |copy, (kind, value)| copy.bytes(kind, value.0)));
    for (kind, value) in entry.all().filter(|(kind, _)| [ID, ZONE].contains(kind)) {
        request.bytes(kind, value.0);
    }
    Some(request)
}
