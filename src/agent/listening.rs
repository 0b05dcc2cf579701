//! Finds the target ports at which nothing listens: this member's own, or those of a gateway's backends.
//!
//! The result only feeds the service's status condition. Readiness alone decides which endpoints get connections.

mod findings;

use std::{
    collections::{HashMap, HashSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use vpc_command_line::ports::Protocol;
use vpc_platform::{
    interfaces,
    ports::{self, port_check},
};
use vpc_protocol::control::MemberState;
use vpc_types::closed_port::{ClosedPort, LOOPBACK_ONLY, NO_ANSWER, NO_LISTENER, NOT_EXPOSED};

use self::findings::{Findings, Target};
use super::{Pools, dns::Resolver};

const INTERVAL: Duration = Duration::from_secs(2);
/// Rounds get longer with many backends, so that a gateway makes at most 100 checks a second for each network.
const PAUSE_PER_TARGET: Duration = Duration::from_millis(10);
const PARALLEL_CHECKS: usize = 64;
/// A port that answers without a listening socket on this host, such as through NAT, is not checked again for this
/// long.
const TRANSLATED_RECHECK: Duration = Duration::from_secs(300);

/// The UDP backends that have refused a client's datagram.
pub type Suspects = Arc<Mutex<HashSet<SocketAddr>>>;

/// Where the servers that take members' connections listen.
pub enum Servers {
    /// They listen on the member's own addresses.
    OnHost,
    /// They listen on these ports of the host. The value says whether a server on loopback counts.
    Exposed(HashMap<(Protocol, u16), bool>),
    Backends(watch::Receiver<Pools>, Suspects),
}

pub struct Checker {
    pub servers: Servers,
    pub resolver: Resolver,
    pub closed: watch::Sender<Vec<ClosedPort>>,
    /// This is marked as modified whenever `closed` changes, which makes the member send its state again.
    pub member_state: watch::Sender<MemberState>,
}

/// One round's results: each target, with the reason if it is closed.
type Round = Vec<(Target, Option<&'static str>)>;

impl Checker {
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut findings, mut translated) = (Findings::default(), HashMap::new());
        loop {
            let round = match &self.servers {
                Servers::OnHost => self.check_own(None, &mut translated).await,
                Servers::Exposed(exposed) => self.check_own(Some(exposed), &mut translated).await,
                Servers::Backends(pools, suspects) => check_backends(pools, suspects).await,
            };
            let pause = INTERVAL.max(PAUSE_PER_TARGET * round.len() as u32);
            let closed = findings.update(round);
            let before = self.closed.send_replace(closed.clone());
            for port in closed.iter().filter(|port| !before.contains(port)) {
                tracing::warn!("{}", port.explain());
            }
            if closed != before {
                self.member_state.send_modify(|_| {});
            }
            sleep(pause).await;
        }
    }

    /// Checks this member's own ports. It connects only if the host's socket list shows no listener, so a working
    /// server is not disturbed.
    async fn check_own(
        &self,
        exposed: Option<&HashMap<(Protocol, u16), bool>>,
        translated: &mut HashMap<(Protocol, u16), Instant>,
    ) -> Round {
        let (ports, mut own) = {
            let zone = self.resolver.zone();
            let own: Vec<_> = zone.own.iter().copied().filter(|own| zone.families.has(*own)).collect();
            (zone.services.as_ref().map(|services| services.target_ports_at(&own)).unwrap_or_default(), own)
        };
        if exposed.is_some() && !ports.is_empty() {
            own = interfaces::addresses().into_iter().filter(|address| !address.is_loopback()).collect();
        }
        translated.retain(|_, since| since.elapsed() < TRANSLATED_RECHECK);
        let (mut round, mut listeners) = (Round::new(), HashMap::new());
        for (protocol, port) in ports {
            let listeners = listeners.entry(protocol).or_insert_with(|| ports::listeners(protocol.into()));
            let mut reason = match exposed.map_or(Some(&false), |exposed| exposed.get(&(protocol, port))) {
                None => Some(NOT_EXPOSED),
                Some(_) if translated.contains_key(&(protocol, port)) => None,
                Some(takes_loopback) => lack(listeners, port, &own, *takes_loopback),
            };
            let own = own.iter().min().filter(|_| reason.is_some_and(|reason| reason != NOT_EXPOSED));
            if let Some(own) = own
                && check(protocol, SocketAddr::new(*own, port)).await.is_ok()
            {
                translated.insert((protocol, port), Instant::now());
                reason = None;
            }
            round.push((Target { protocol, port, backend: None }, reason));
        }
        round
    }
}

/// Returns why none of these listeners receives traffic for this port, or `None` if one does.
fn lack(listeners: &[SocketAddr], port: u16, own: &[IpAddr], takes_loopback: bool) -> Option<&'static str> {
    let bound = || listeners.iter().filter(|listener| listener.port() == port).map(SocketAddr::ip);
    let is_reached = |at: IpAddr| at.is_unspecified() || own.contains(&at) || takes_loopback && at.is_loopback();
    let reason = if bound().any(|at| at.is_loopback()) { LOOPBACK_ONLY } else { NO_LISTENER };
    (!bound().any(is_reached)).then_some(reason)
}

async fn check_backends(pools: &watch::Receiver<Pools>, suspects: &Suspects) -> Round {
    let mut targets = Vec::new();
    for (&(protocol, port), pool) in pools.borrow().iter() {
        targets.extend(pool.ready.iter().map(|backend| (protocol, port, *backend)));
    }
    let suspected = std::mem::take(&mut *suspects.lock());
    targets.retain(|(protocol, _, backend)| *protocol == Protocol::Tcp || suspected.contains(backend));
    let check_one = |(protocol, port, backend)| async move {
        let reason = check(protocol, backend).await.err().map(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => NO_LISTENER,
            _ => NO_ANSWER,
        });
        suspects.lock().extend((protocol == Protocol::Udp && reason.is_some()).then_some(backend));
        (Target { protocol, port, backend: Some(backend) }, reason)
    };
    let checks: Vec<_> = targets.into_iter().map(check_one).collect();
    stream::iter(checks).buffer_unordered(PARALLEL_CHECKS).collect().await
}

async fn check(protocol: Protocol, server: SocketAddr) -> io::Result<()> {
    match protocol {
        Protocol::Tcp => port_check::tcp(server).await,
        Protocol::Udp => port_check::udp(server).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_counts_only_at_an_address_that_members_connections_reach() {
        let own = ["198.19.0.2".parse().unwrap()];
        for (listener, takes_loopback, expected) in [
            ("[::]:80", false, None),
            ("198.19.0.2:80", false, None),
            ("127.0.0.1:80", true, None),
            ("127.0.0.1:80", false, Some(LOOPBACK_ONLY)),
            ("192.0.2.7:80", false, Some(NO_LISTENER)),
            ("0.0.0.0:81", true, Some(NO_LISTENER)),
        ] {
            assert_eq!(lack(&[listener.parse().unwrap()], 80, &own, takes_loopback), expected, "{listener}");
        }
    }
}
