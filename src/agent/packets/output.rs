//! Buffers the datagrams, packets and requests that the engine produces, until the packet loop drains them.

use std::{collections::BTreeMap, net::SocketAddr};

use boringtun::noise::TunnResult;
use vpc_platform::packets::{Class, coalesce::WriteBatch, udp::SendBatch};
use vpc_protocol::datagram::{BASE_DATAGRAM_BYTES, BULK, HEADER_BYTES, Header, Type, WHOLE};
use vpc_types::address::Index;

use super::{
    reassembly::{self, DatagramBuffer},
    route::SendPath,
};

#[derive(Debug, PartialEq)]
pub enum Request {
    Lookup(Index),
    /// This is a lookup of a peer that has sent first.
    LookupCaller(Index),
    /// Reports for the flow log are waiting.
    ReportFlows,
    Forget(Index),
    /// The peer does not answer what we send it.
    Silent(Index),
    /// The peer has answered for the first time, or for the first time since it was silent or rechecked.
    Answers(Index),
}

#[derive(Clone, Copy, PartialEq)]
pub enum NextHop {
    Peer(SocketAddr),
    /// The relay at which we have this session ID.
    Relay(u32),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Destination {
    pub next_hop: NextHop,
    /// A size probe has its size here, which keeps it out of any run. The kernel passes a run over a virtual link
    /// whatever that link's MTU.
    pub probe: Option<usize>,
    /// A run arrives in one socket, so it must hold one class only.
    pub is_bulk: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Packet(Class),
    /// The message probes this size.
    Probe(usize),
}

/// An output's large buffers. Members that share a thread take turns with one set, and hold the default one meanwhile.
#[derive(Default)]
pub struct Buffers(pub(super) SendBatch<Destination>, pub(super) WriteBatch);

pub struct Output {
    pub datagrams: SendBatch<Destination>,
    pub packets: WriteBatch,
    pub requests: Vec<Request>,
    /// These routers belong to other threads, which should ping them.
    pub pings: Vec<Index>,
    /// This is the session ID at the relay in use.
    pub session: u32,
    /// The session ID to use instead for each peer that only another of our relays reaches.
    pub detours: BTreeMap<Index, u32>,
    pub own: Index,
    last_cut: u16,
}

impl Output {
    pub fn new(tun_offload: bool) -> Self {
        let (datagrams, packets) = (SendBatch::default(), WriteBatch::new(tun_offload));
        Self {
            datagrams,
            packets,
            requests: Vec::new(),
            pings: Vec::new(),
            session: 0,
            detours: BTreeMap::new(),
            own: Index::NONE,
            last_cut: 0,
        }
    }

    /// Queues the WireGuard message that `write` puts right after our header. Returns its type, if one was written.
    #[inline]
    pub fn send(
        &mut self,
        to: Index,
        send_path: SendPath,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> TunnResult<'_>,
    ) -> Option<u8> {
        self.send_as(to, send_path, Content::Packet(Class::Small), room, write)
    }

    /// Works like `send`, for a message that may be a bulk flow's or a size probe.
    #[inline]
    pub fn send_as(
        &mut self,
        to: Index,
        send_path: SendPath,
        content: Content,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> TunnResult<'_>,
    ) -> Option<u8> {
        let next_hop = send_path
            .direct
            .map_or_else(|| NextHop::Relay(*self.detours.get(&to).unwrap_or(&self.session)), NextHop::Peer);
        let header = match next_hop {
            NextHop::Peer(_) => Header { source: self.own, ..Header::new(Type::Direct, to, 0) },
            NextHop::Relay(session) => Header::new(Type::Data, to, session),
        };
        let (front, body) = self.datagrams.reserve(HEADER_BYTES + room).split_at_mut(HEADER_BYTES);
        let TunnResult::WriteToNetwork(message) = write(body) else { return None };
        let (length, kind) = (message.len(), message[0]);
        if HEADER_BYTES + length <= send_path.limit {
            // On a path that needs pieces, a flow's whole datagrams must stay in line with its pieces.
            let is_bulk = content == Content::Packet(Class::Bulk) && send_path.limit >= BASE_DATAGRAM_BYTES;
            let probe = if let Content::Probe(bytes) = content { Some(bytes) } else { None };
            Header { fragment: if is_bulk { BULK } else { WHOLE }, ..header }.write(front);
            self.datagrams.commit(HEADER_BYTES + length, Destination { next_hop, probe, is_bulk });
        } else {
            let mut whole = [0; size_of::<DatagramBuffer>()];
            whole[..length].copy_from_slice(message);
            self.send_in_pieces(header, &whole[..length], next_hop, send_path.limit);
        }
        Some(kind)
    }

    fn send_in_pieces(&mut self, header: Header, message: &[u8], next_hop: NextHop, limit: usize) {
        self.last_cut = self.last_cut.wrapping_add(1);
        let pieces = message.chunks(limit - HEADER_BYTES);
        let last = pieces.len() - 1;
        for (number, piece) in pieces.enumerate() {
            let datagram = self.datagrams.reserve(HEADER_BYTES + piece.len());
            Header { fragment: reassembly::label(number, last, self.last_cut), ..header }.write(datagram);
            datagram[HEADER_BYTES..].copy_from_slice(piece);
            self.datagrams.commit(HEADER_BYTES + piece.len(), Destination { next_hop, probe: None, is_bulk: false });
        }
    }
}
