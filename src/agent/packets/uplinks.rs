//! The packet loop's side of the connections to relays.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use vpc_platform::packets::udp::{Path, Socket};
use vpc_protocol::{binder::Binder, datagram::Header, path_monitor::Health};
use vpc_transport::spool::Spool;

use super::DropReason;

/// Identifies one connection to a relay. It is unique for the life of the process.
pub type LinkId = u64;

/// The results of the UDP probes to one relay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Udp {
    pub health: Health,
    pub round_trip: Option<Duration>,
    /// This changes whenever our address does.
    pub moves: u32,
}

/// All that a packet thread needs in order to use the relays. Only the first thread probes them.
#[derive(Clone, Default)]
pub struct Relaying {
    /// Datagrams must carry this ID, which is that of our session at the relay in use.
    pub session: Option<u32>,
    remote: Option<SocketAddr>,
    spool: Option<Arc<Spool>>,
    /// Any connected relay may deliver datagrams, so that none is lost while the others learn of a switch.
    senders: Vec<(SocketAddr, u32)>,
}

impl Relaying {
    pub fn uses_websocket(&self) -> bool {
        self.spool.is_some()
    }

    pub fn is_relay(&self, from: SocketAddr, session: u32) -> bool {
        self.senders.contains(&(from, session))
    }

    /// Sends a run of datagrams to the relay in use. Returns how many were lost, and why.
    pub fn send(&self, socket: &Socket, run: &[u8], size: usize) -> (usize, DropReason) {
        match (&self.spool, self.remote) {
            (Some(spool), _) => {
                (run.chunks(size).filter(|datagram| !spool.push(datagram)).count(), DropReason::QueueFull)
            }
            (_, Some(remote)) => (socket.send(Path { remote, local: None }, run, size), DropReason::SendFailed),
            (_, None) => (run.len().div_ceil(size), DropReason::NoRelay),
        }
    }
}

#[derive(Default)]
pub struct Uplinks {
    binders: Vec<(LinkId, Binder)>,
    /// This names the relay in use. If it has a spool, datagrams go over its WebSocket.
    in_use: Option<(LinkId, Option<Arc<Spool>>)>,
}

impl Uplinks {
    pub fn add(&mut self, id: LinkId, binder: Binder) {
        self.binders.push((id, binder));
    }

    pub fn remove(&mut self, id: LinkId) {
        self.binders.retain(|(other, _)| *other != id);
        self.in_use.take_if(|(other, _)| *other == id);
    }

    pub fn switch_to(&mut self, id: LinkId, spool: Option<Arc<Spool>>) {
        self.in_use = Some((id, spool));
    }

    pub fn relaying(&self) -> Relaying {
        let senders =
            self.binders.iter().flat_map(|(_, binder)| binder.candidates().iter().map(|from| (*from, binder.session)));
        Relaying {
            session: self.binder_in_use().map(|binder| binder.session),
            remote: self.binder_in_use().and_then(Binder::relay),
            spool: self.in_use.as_ref().and_then(|(_, spool)| spool.clone()),
            senders: senders.collect(),
        }
    }

    /// Returns whether the UDP address of the relay in use has changed since `relaying` was made.
    pub fn has_moved_from(&self, relaying: &Relaying) -> bool {
        self.binder_in_use().and_then(Binder::relay) != relaying.remote
    }

    pub fn sender_of(&mut self, from: SocketAddr, header: Header) -> Result<&mut Binder, DropReason> {
        let mut binders = self.binders.iter_mut().map(|(_, binder)| binder);
        binders.find(|binder| binder.expects(from, header.session)).ok_or(DropReason::NotFromRelay)
    }

    pub fn probe(&mut self, socket: &Socket, now: Instant, is_busy: bool) {
        for (id, binder) in &mut self.binders {
            let is_busy = is_busy && self.in_use.as_ref().is_some_and(|(used, _)| used == id);
            for (remote, probe) in binder.probes(now, is_busy) {
                socket.send(Path { remote, local: None }, &probe, probe.len());
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.binders.iter().any(|(_, binder)| binder.is_waiting())
    }

    pub fn report(&self) -> impl Iterator<Item = (LinkId, Udp)> {
        let udp =
            |binder: &Binder| Udp { health: binder.health(), round_trip: binder.round_trip(), moves: binder.moves() };
        self.binders.iter().map(move |(id, binder)| (*id, udp(binder)))
    }

    fn binder_in_use(&self) -> Option<&Binder> {
        let (used, _) = self.in_use.as_ref()?;
        self.binders.iter().find(|(id, _)| id == used).map(|(_, binder)| binder)
    }
}
