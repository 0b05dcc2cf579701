//! What can go wrong or change in a simulated world.

use std::time::Duration;

use crate::{
    model::Policy,
    network::{HostId, Impairment, nat::NatKind},
};

/// A fault that lasts until it is ended.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Loss(HostId, f64),
    Duplication(HostId, f64),
    Delay(HostId, Duration),
    /// Jitter, which reorders datagrams.
    Jitter(HostId, Duration),
    SmallMtu(HostId, usize),
    BlockedUdp(HostId),
    /// Nothing passes from the first host to the second.
    OneWayPartition(HostId, HostId),
    Partition(HostId, HostId),
    /// Only TCP passes between the two.
    UdpPartition(HostId, HostId),
    /// A member's machine sleeps, or a relay's or manager's process is frozen.
    Suspend(HostId),
    /// The process is killed, and its host closes its connections.
    Crash(HostId),
    PowerCut(HostId),
    /// A relay or manager gets SIGTERM.
    Shutdown(HostId),
    ApiOutage,
    /// The API is down, and comes back with the objects of the last backup.
    Restore,
    ApiPartition(HostId),
    WatchLag(HostId, Duration),
}

/// A fault that takes no time.
#[derive(Clone, Copy, Debug)]
pub enum Incident {
    Roam(HostId),
    /// The member gets a new NAT of this kind, with this timeout.
    ReplaceNat(HostId, NatKind, Duration),
    /// The host's clock becomes wrong by this many seconds.
    ClockJump(HostId, i64),
}

/// Something that an administrator does. The first field is the network, or the member's machine.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Closed(usize, bool),
    Policy(usize, u8, Option<Policy>),
    /// A service selects this role, or is deleted.
    Service(usize, u8, Option<u8>),
    /// A credential is issued or ended.
    Credential(usize, usize, bool),
    RevokeKey(HostId),
    /// The machine gets a new key, with this role, subnet and credential.
    Reinstall(HostId, Setup),
    Backup,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub role: u8,
    pub subnet: Option<u8>,
    pub credential: usize,
}

impl Fault {
    /// Adds this fault to the link of the host that it concerns, if it is one of a link.
    pub fn impair(self, host: HostId, link: &mut Impairment) {
        match self {
            Self::Loss(at, loss) if at == host => link.loss = link.loss.max(loss),
            Self::Duplication(at, share) if at == host => link.duplication = share,
            Self::Delay(at, delay) if at == host => link.delay = delay,
            Self::Jitter(at, jitter) if at == host => link.jitter = jitter,
            Self::SmallMtu(at, mtu) if at == host => link.mtu = Some(mtu),
            Self::BlockedUdp(at) if at == host => link.blocks_udp = true,
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// A fault that ends after this long, or else stays while the world settles.
    Fault(Fault, Option<Duration>),
    Incident(Incident),
    Change(Change),
}

impl Step {
    /// Returns the hosts that the step names. One that names none may concern any host.
    pub fn hosts(self) -> Vec<HostId> {
        use Fault::*;
        match self {
            Self::Fault(OneWayPartition(one, other) | Partition(one, other) | UdpPartition(one, other), _) => {
                vec![one, other]
            }
            Self::Fault(
                Loss(host, _)
                | Duplication(host, _)
                | Delay(host, _)
                | Jitter(host, _)
                | SmallMtu(host, _)
                | WatchLag(host, _),
                _,
            )
            | Self::Fault(
                BlockedUdp(host) | Suspend(host) | Crash(host) | PowerCut(host) | Shutdown(host) | ApiPartition(host),
                _,
            )
            | Self::Incident(Incident::Roam(host) | Incident::ReplaceNat(host, ..) | Incident::ClockJump(host, _))
            | Self::Change(Change::RevokeKey(host) | Change::Reinstall(host, _)) => vec![host],
            _ => Vec::new(),
        }
    }
}
