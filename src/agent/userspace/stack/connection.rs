//! One TCP connection, around smoltcp's socket.

use std::io;

use smoltcp::{
    iface::{SocketHandle, SocketSet},
    socket::tcp::{CongestionControl, Socket, SocketBuffer, State},
    time::{Duration, Instant},
};
use vpc_protocol::datagram::MTU;

use super::{
    link::StackInterface,
    packet::{Ends, Segment},
    recovery::Recovery,
};

const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// This is long enough for a connection to survive the loss of a relay.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);
/// A connection's turn ends once it has sent this much, which is about half of what one UDP send can carry.
pub const BYTES_PER_TURN: usize = 32 * 1024;
/// Within a batch, an ACK is sent after this many bytes. Losing a whole window's only ACK would stall the sender.
const BYTES_PER_ACK: usize = 16 * MTU;
/// A sender resends a segment after this many duplicate ACKs.
const DUPLICATES_TO_RESEND: usize = 3;

pub struct Connection {
    ends: Ends,
    recovery: Recovery,
    /// This counts the bytes received since we last sent a segment.
    unanswered: usize,
    /// This is set once nothing more will be written.
    is_shut_down: bool,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// This is set once the connection's stream has been dropped.
    pub is_orphan: bool,
    /// This is set once both sides have closed and everything is acknowledged.
    is_finished: bool,
}

pub enum Next {
    Now,
    At(Instant),
    WhenStirred,
    Remove,
}

impl Connection {
    pub fn new(ends: Ends, buffer_bytes: usize) -> Self {
        let buffer = || SocketBuffer::new(vec![0; buffer_bytes]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_congestion_control(CongestionControl::Cubic);
        socket.set_nagle_enabled(false);
        // Delayed ACKs are not needed: packets arrive in batches, and each batch is acknowledged together.
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE));
        socket.set_timeout(Some(SILENCE_LIMIT));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        Self {
            ends,
            recovery: Recovery::default(),
            unanswered: 0,
            is_shut_down: false,
            handle: sockets.add(socket),
            sockets,
            is_orphan: false,
            is_finished: false,
        }
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn connect(&mut self, link: &mut StackInterface) -> io::Result<()> {
        let Ends { local, remote } = self.ends;
        self.socket().connect(link.context(), remote, local).map_err(io::Error::other)
    }

    pub fn accept(&mut self, syn: &[u8], link: &mut StackInterface) {
        let local = self.ends.local;
        self.socket().listen(local).ok();
        self.receive(syn, link);
    }

    pub fn receive(&mut self, packet: &[u8], link: &mut StackInterface) {
        let segment = Segment::parse(packet);
        if let Some(segment) = segment {
            for ack in self.recovery.on_received(segment, link.now) {
                self.deliver(&ack.packet(self.ends), link);
            }
            self.unanswered += segment.length;
        }
        let reply = self.deliver(packet, link);
        // Segments that arrive joined beyond a gap must draw as many duplicate ACKs as they would one by one.
        if let Some((segment, expected)) = segment.zip(reply.and_then(|reply| reply.ack))
            && segment.sequence.0.wrapping_sub(expected.0) > 0
        {
            (1..segment.length.div_ceil(MTU).min(DUPLICATES_TO_RESEND)).for_each(|_| link.outbox.repeat_last());
        }
        // After a failed handshake, smoltcp would listen for another one.
        if self.socket().is_listening() {
            self.socket().abort();
        }
        if self.unanswered >= BYTES_PER_ACK {
            self.send_one(link);
        }
    }

    pub fn shut_down(&mut self) {
        self.is_shut_down = true;
    }

    /// Returns whether the peer has yet to acknowledge some written data.
    pub fn is_sending(&mut self) -> bool {
        self.socket().is_open() && self.socket().send_queue() > 0
    }

    /// Returns whether the peer has yet to acknowledge the end of the stream.
    pub fn is_closing(&mut self) -> bool {
        self.is_shut_down && self.socket().is_open() && self.socket().state() != State::FinWait2
    }

    /// Marks the stream as dropped. After a shutdown, written data is still delivered. Otherwise the peer gets a reset.
    pub fn abandon(&mut self) {
        self.is_orphan = true;
        // Without keepalives, a peer that never closes its side reaches `SILENCE_LIMIT`.
        self.socket().set_keep_alive(None);
        if !self.is_shut_down {
            self.socket().abort();
        }
    }

    pub fn take_turn(&mut self, link: &mut StackInterface) -> Next {
        self.close_if_due();
        let end = link.outbox.used() + BYTES_PER_TURN;
        while link.outbox.used() < end && !link.outbox.is_full() {
            if !self.send_one(link) {
                return self.after_sending(link);
            }
        }
        Next::Now
    }

    fn close_if_due(&mut self) {
        let socket: &mut Socket = self.sockets.get_mut(self.handle);
        if self.is_orphan && socket.can_recv() && socket.is_open() {
            socket.abort();
        }
        // In CLOSE-WAIT the FIN waits until all data is acknowledged, as smoltcp ignores duplicate ACKs in LAST-ACK.
        if self.is_shut_down && (socket.state() != State::CloseWait || socket.send_queue() == 0) {
            socket.close();
        }
    }

    fn after_sending(&mut self, link: &mut StackInterface) -> Next {
        self.is_finished |= self.socket().state() == State::TimeWait;
        if !self.socket().is_open() {
            return if self.is_orphan { Next::Remove } else { Next::WhenStirred };
        }
        // Duplicate ACKs make smoltcp resend only data. For a SYN or a FIN they would make it forget its timer.
        let resend = self.recovery.due().filter(|_| self.socket().send_queue() > 0);
        if resend.is_some_and(|due| due <= link.now) {
            for ack in self.recovery.resend(link.now) {
                self.deliver(&ack.packet(self.ends), link);
            }
            return Next::Now;
        }
        link.next_due(&self.sockets).into_iter().chain(resend).min().map_or(Next::WhenStirred, Next::At)
    }

    /// Returns the segment that smoltcp sends in reply, if any.
    fn deliver(&mut self, packet: &[u8], link: &mut StackInterface) -> Option<Segment> {
        let now = link.now;
        let reply = link.deliver(packet, &mut self.sockets)?;
        self.note_sent(reply, now)
    }

    fn send_one(&mut self, link: &mut StackInterface) -> bool {
        let now = link.now;
        // A finished socket is not polled, since smoltcp would discard unread data at the end of TIME-WAIT.
        !self.is_finished && link.send_one(&mut self.sockets).map(|packet| self.note_sent(packet, now)).is_some()
    }

    fn note_sent(&mut self, packet: &[u8], now: Instant) -> Option<Segment> {
        self.unanswered = 0;
        Segment::parse(packet).inspect(|segment| self.recovery.on_sent(*segment, now))
    }
}
