//! Finds the UDP backends whose machine no longer answers. Kubernetes lists them for another 40 s or more.
//!
//! A TCP connection detects that by itself, and tries the next backend. Even a healthy UDP server may never reply, so
//! the probe is a TCP handshake to the same port, and a refusal shows that the machine is alive.

use std::{
    collections::{HashMap, HashSet},
    io::ErrorKind,
    net::SocketAddr,
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use vpc_agent::Pools;
use vpc_command_line::ports::Protocol;
use vpc_platform::ports::port_check;

const INTERVAL: Duration = Duration::from_secs(1);
/// This timeout allows for one lost SYN.
const TIMEOUT: Duration = Duration::from_millis(1300);
const PARALLEL_PROBES: usize = 512;

/// The backends to probe, by network name.
pub type Targets = HashMap<String, Vec<SocketAddr>>;

/// Returns the UDP backends that are worth probing, which are those in pools of more than one.
pub fn targets_in(pools: &Pools) -> Vec<SocketAddr> {
    let udp = pools.iter().filter(|((protocol, _), _)| *protocol == Protocol::Udp);
    let backends = udp.map(|(_, pool)| [&pool.ready[..], &pool.draining].concat());
    backends.filter(|backends| backends.len() > 1).flatten().collect()
}

/// Removes silent backends from the UDP pools. If a whole pool is silent, it stays: a firewall may be dropping probes.
pub fn leave_out(silent: &HashSet<SocketAddr>, pools: &mut Pools) {
    for (_, pool) in pools.iter_mut().filter(|((protocol, _), _)| *protocol == Protocol::Udp) {
        if pool.ready.iter().chain(&pool.draining).any(|backend| !silent.contains(backend)) {
            [&mut pool.ready, &mut pool.draining].into_iter().for_each(|all| all.retain(|one| !silent.contains(one)));
        }
    }
}

pub async fn run(targets: watch::Receiver<Targets>, silent: watch::Sender<HashSet<SocketAddr>>) -> anyhow::Result<()> {
    loop {
        let backends: HashSet<_> = targets.borrow().values().flatten().copied().collect();
        let probes = stream::iter(backends).map(async |backend| is_silent(backend).await.then_some(backend));
        let round = probes.buffer_unordered(PARALLEL_PROBES).filter_map(std::future::ready).collect::<HashSet<_>>();
        let publish = async {
            let found = round.await;
            silent.send_if_modified(|known| std::mem::replace(known, found.clone()) != found);
        };
        tokio::join!(publish, sleep(INTERVAL));
    }
}

async fn is_silent(backend: SocketAddr) -> bool {
    timeout(TIMEOUT, port_check::tcp(backend)).await.map_or(true, |outcome| {
        outcome.is_err_and(|error| matches!(error.kind(), ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable))
    })
}
