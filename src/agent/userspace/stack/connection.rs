//! One TCP connection, around smoltcp's socket.

use std::io;

use smoltcp::{
    iface::{SocketHandle, SocketSet},
    socket::tcp::{CongestionControl, Socket, SocketBuffer, State},
    time::{Duration, Instant},
};

use super::{link::Link, packet::Ends};

const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// Long enough to outlast the loss of a relay.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);
/// What one UDP send can carry.
pub const PACKETS_PER_TURN: usize = 48;

pub struct Connection {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// Its stream has been dropped.
    is_orphan: bool,
    /// Both sides have closed, and all is acknowledged.
    is_finished: bool,
}

pub enum Next {
    Now,
    At(Instant),
    WhenStirred,
    Remove,
}

impl Connection {
    pub fn new(buffer_bytes: usize) -> Self {
        let buffer = || SocketBuffer::new(vec![0; buffer_bytes]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_congestion_control(CongestionControl::Cubic);
        socket.set_nagle_enabled(false);
        // Packets arrive in batches, and one acknowledgement follows each as it is.
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE));
        socket.set_timeout(Some(SILENCE_LIMIT));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        Self { handle: sockets.add(socket), sockets, is_orphan: false, is_finished: false }
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn connect(&mut self, Ends { local, remote }: Ends, link: &mut Link) -> io::Result<()> {
        self.socket().connect(link.context(), remote, local).map_err(io::Error::other)
    }

    pub fn accept(&mut self, ends: Ends, syn: &[u8], link: &mut Link) {
        self.socket().listen(ends.local).ok();
        self.receive(syn, link);
    }

    pub fn receive(&mut self, packet: &[u8], link: &mut Link) {
        link.deliver(packet, &mut self.sockets, link.now);
        // A handshake that fails leaves smoltcp listening for the next.
        if self.socket().is_listening() {
            self.socket().abort();
        }
    }

    /// What was written before a shutdown is still delivered. Without one, the peer gets a reset.
    pub fn abandon(&mut self) {
        self.is_orphan = true;
        let socket = self.socket();
        // So that a peer that never closes its side runs into the silence limit.
        socket.set_keep_alive(None);
        if matches!(socket.state(), State::SynSent | State::SynReceived | State::Established | State::CloseWait) {
            socket.abort();
        }
    }

    pub fn take_turn(&mut self, link: &mut Link) -> Next {
        if self.is_orphan && self.socket().can_recv() && self.socket().is_open() {
            self.socket().abort();
        }
        let now = link.now;
        // At the end of TIME-WAIT, smoltcp would throw away what a slow reader has yet to read.
        if !self.is_finished && (0..PACKETS_PER_TURN).all(|_| link.send_one(&mut self.sockets, now)) {
            return Next::Now;
        }
        self.is_finished |= self.socket().state() == State::TimeWait;
        match self.socket().is_open() {
            false if self.is_orphan => Next::Remove,
            false => Next::WhenStirred,
            true => link.next_due(&self.sockets, now).map_or(Next::WhenStirred, Next::At),
        }
    }
}
