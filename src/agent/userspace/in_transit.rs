//! Counts the data that local programs have sent to the proxy or a forwarded port, and that is not in the stack yet.

use std::{collections::HashSet, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use vpc_platform::ports::{self, Backlog};

use super::flags::Protocol;

#[derive(Clone, Default)]
pub struct InTransit(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    listeners: Vec<(Protocol, SocketAddr)>,
    /// This holds the two ends of each connection that the proxy has made through the host's network.
    direct: HashSet<[SocketAddr; 2]>,
    dials: usize,
}

/// A guard that counts as a dial in progress until it is dropped.
pub struct Dial(InTransit);

/// A guard that keeps a direct connection's send queue watched until it is dropped.
pub struct Direct(InTransit, [SocketAddr; 2]);

impl InTransit {
    pub fn add_listener(&self, protocol: Protocol, address: SocketAddr) {
        self.0.lock().listeners.push((protocol, address));
    }

    /// Counts a dial, since a request or a datagram may wait in this process while its destination is dialled.
    pub fn dial(&self) -> Dial {
        self.0.lock().dials += 1;
        Dial(self.clone())
    }

    pub fn direct(&self, ends: [SocketAddr; 2]) -> Direct {
        self.0.lock().direct.insert(ends);
        Direct(self.clone(), ends)
    }

    /// Returns how many dials, connections and ports have data waiting.
    pub fn count(&self) -> usize {
        // This avoids listing sockets on a gateway, which has many of them but no listeners.
        if self.0.lock().listeners.is_empty() {
            return 0;
        }
        let (tcp, udp) = (ports::backlogs(Protocol::Tcp.into()), ports::backlogs(Protocol::Udp.into()));
        self.0.lock().count(&tcp, &udp)
    }
}

impl State {
    fn count(&self, tcp: &[Backlog], udp: &[Backlog]) -> usize {
        let is_unread = |protocol, socket: &Backlog| {
            let serves = |listener: &SocketAddr| {
                listener.port() == socket.local.port()
                    && (listener.ip().is_unspecified() || listener.ip().to_canonical() == socket.local.ip())
            };
            socket.has_unread && self.listeners.iter().any(|(kind, listener)| *kind == protocol && serves(listener))
        };
        let is_unsent = |socket: &Backlog| socket.has_unsent && self.direct.contains(&[socket.local, socket.remote]);
        let streams = tcp.iter().filter(|socket| is_unread(Protocol::Tcp, socket) || is_unsent(socket));
        self.dials + streams.count() + udp.iter().filter(|socket| is_unread(Protocol::Udp, socket)).count()
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.0.0.lock().dials -= 1;
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        self.0.0.lock().direct.remove(&self.1);
    }
}
