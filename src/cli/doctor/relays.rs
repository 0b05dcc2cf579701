//! Checks that the relays are ready, reach each other, and answer this machine over TCP and UDP.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use rustls::ClientConfig;
use tokio::{
    net::UdpSocket,
    time::{Instant, timeout},
};
use vpc_api::{
    condition::{self, Conditioned, LINKED},
    relay::Relay,
};
use vpc_auth::{random_bytes, tls};
use vpc_command_line::output::{list, millis};
use vpc_k8s::{
    Cluster,
    secrets::{self, CA_CERT, TRUST},
};
use vpc_protocol::datagram::{ECHO_BYTES, HEADER_BYTES, Header, Type};
use vpc_transport::connect::{self, Failure};
use vpc_types::address::Index;

use super::{Check, Topic};
use crate::{
    problem::{Health, Problem},
    snapshot::Snapshot,
};

pub const TOPIC: Topic = Topic("relays");

const TCP_TIMEOUT: Duration = Duration::from_secs(5);
const ECHOES: u32 = 4;
const ECHO_TIMEOUT: Duration = Duration::from_millis(700);
const PARALLEL_RELAYS: usize = 32;

pub async fn check(cluster: &Cluster, namespace: &str, snapshot: &Snapshot) -> Vec<Check> {
    let see_pods = format!("see `kubectl -n {namespace} logs statefulset/vpc-relay`");
    if snapshot.relays.is_empty() {
        return vec![TOPIC.failed("there is no relay, so nobody can join", see_pods)];
    }
    let trust = trust(cluster, namespace).await;
    let mut checks = Vec::from_iter(trust.as_ref().err().map(|error| {
        TOPIC.warning(
            format!("their certificates are not checked: {error:#}"),
            "run this as a cluster administrator, once the manager runs",
        )
    }));
    let each = stream::iter(&snapshot.relays).map(|relay| of_relay(relay, trust.as_ref().ok(), &see_pods));
    checks.extend(each.buffered(PARALLEL_RELAYS).collect::<Vec<_>>().await.into_iter().flatten());
    let unserved = snapshot
        .networks
        .iter()
        .filter(|network| !snapshot.relays.iter().any(|relay| relay.is_open_to(network.labels())));
    checks.extend(unserved.map(|network| {
        TOPIC.failed(
            format!("no ready relay serves network {}", network.name_any()),
            "start one, or label the network to match a relay's --network-selector",
        )
    }));
    checks
}

async fn trust(cluster: &Cluster, namespace: &str) -> anyhow::Result<Arc<ClientConfig>> {
    let secret = cluster.within::<Secret>(namespace).get(TRUST).await?;
    tls::client_config(
        &secret
            .and_then(|secret| secrets::text(&secret, CA_CERT))
            .with_context(|| format!("there is no CA in Secret {TRUST}"))?,
    )
}

async fn of_relay(relay: &Relay, trust: Option<&Arc<ClientConfig>>, see_pods: &str) -> Vec<Check> {
    let name = relay.name_any();
    if relay.spec.draining {
        return vec![TOPIC.warning(format!("{name} is shutting down"), "run this again once it is back")];
    }
    let mut checks = Vec::new();
    if !relay.is_ready() {
        let reasons = list(Health::of(relay).problems.iter().map(Problem::text));
        checks.push(TOPIC.failed(format!("{name} is not ready ({reasons})"), see_pods));
    }
    let unlinked = condition::find(relay.conditions(), LINKED).filter(|linked| !linked.holds());
    checks.extend(unlinked.map(|linked| TOPIC.failed_by(&name, &linked.message)));
    if relay.spec.addresses.is_empty() {
        let cure = "for VMs and laptops, set the chart's relay.expose.type";
        checks.push(TOPIC.warning(format!("{name} is not probed, since only pods can reach it"), cure));
    }
    let probes = relay.spec.addresses.iter().map(|address| probe(&name, address, trust));
    checks.extend(futures::future::join_all(probes).await.into_iter().flatten());
    let probes = relay.spec.shared_addresses.iter().map(|address| probe_shared(&name, address, trust));
    checks.extend(futures::future::join_all(probes).await);
    checks
}

async fn probe_shared(relay: &str, address: &str, trust: Option<&Arc<ClientConfig>>) -> Check {
    let answer = async {
        let resolved = connect::resolve(&[address]).await;
        anyhow::ensure!(!resolved.is_empty(), "the name does not resolve");
        Ok(timeout(TCP_TIMEOUT, handshake(resolved, relay, trust)).await.ok().context("no answer")??)
    };
    match answer.await {
        Ok(()) => TOPIC.passed(format!("{relay}'s shared address {address} answers over TCP")),
        Err(error) => TOPIC.warning(
            format!("{relay}'s shared address {address}: {error}, so machines may lose the relays when those move"),
            "let firewalls pass this TCP port to every node",
        ),
    }
}

async fn probe(relay: &str, address: &str, trust: Option<&Arc<ClientConfig>>) -> Vec<Check> {
    let (subject, resolved) = (format!("{relay} at {address}"), connect::resolve(&[address]).await);
    if resolved.is_empty() {
        return vec![TOPIC.failed(
            format!("{subject}: the name does not resolve"),
            "add its DNS record, or correct the relay's --advertise",
        )];
    }
    let over_udp = connect::race(resolved.iter().map(|address| echo(*address)));
    let (tcp, udp) = tokio::join!(timeout(TCP_TIMEOUT, handshake(resolved.clone(), relay, trust)), over_udp);
    let open_tcp = "see that it runs, that --advertise is right, and that firewalls pass this TCP port";
    let has_tcp = matches!(tcp, Ok(Ok(())));
    let tcp = match tcp {
        Ok(Ok(())) => TOPIC.passed(format!("{subject} answers over TCP")),
        Ok(Err(error @ Failure::Tls(_))) => {
            let cure = "pass TLS through any load balancer, and see that the relay is this cluster's and its certificate current";
            TOPIC.failed(format!("{subject} over TCP: {error}"), cure)
        }
        Ok(Err(error)) => TOPIC.failed(format!("{subject} over TCP: {error}"), open_tcp),
        Err(_) => TOPIC.failed(format!("{subject} over TCP: no answer within {TCP_TIMEOUT:?}"), open_tcp),
    };
    let open_udp = match has_tcp {
        true => {
            "let firewalls and load balancers pass this UDP port, or upgrade the relay; until then members here use TCP, which is slower"
        }
        false => "mend TCP first, and let firewalls pass this UDP port too",
    };
    let udp = match udp {
        Ok(round_trip) => TOPIC.passed(format!("{subject} answers over UDP in {:.2} ms", millis(round_trip))),
        Err(error) => TOPIC.failed(format!("{subject} over UDP: {error}"), open_udp),
    };
    vec![tcp, udp]
}

/// Connects to a relay without naming a network. Any HTTP status counts as success, because it shows that the TLS
/// handshake verified the relays' certificate. Without `trust`, only the TCP connection is tested.
async fn handshake(addresses: Vec<SocketAddr>, relay: &str, trust: Option<&Arc<ClientConfig>>) -> Result<(), Failure> {
    let stream = connect::tcp(addresses, None).await.map_err(Failure::Tcp)?;
    let Some(trust) = trust else { return Ok(()) };
    match connect::upgrade(stream, trust.clone(), "/", Some(relay), None).await {
        Ok(_) | Err(Failure::Status(_)) => Ok(()),
        Err(failure) => Err(failure),
    }
}

async fn echo(relay: SocketAddr) -> anyhow::Result<Duration> {
    let local: SocketAddr =
        if relay.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    let socket = UdpSocket::bind(local).await?;
    socket.connect(relay).await?;
    let mut sent = Vec::new();
    for _ in 0..ECHOES {
        let (mut request, mut reply) = (random_bytes::<ECHO_BYTES>(), [0; ECHO_BYTES]);
        Header::new(Type::Echo, Index::NONE, 0).write(&mut request);
        sent.push((request, Instant::now()));
        socket.send(&request).await?;
        let Ok(received) = timeout(ECHO_TIMEOUT, socket.recv(&mut reply)).await else { continue };
        let is_echoed =
            received? == ECHO_BYTES && Header::parse(&reply).is_some_and(|header| header.kind == Type::Echoed);
        if let Some((_, when)) =
            sent.iter().find(|(request, _)| is_echoed && request[HEADER_BYTES..] == reply[HEADER_BYTES..])
        {
            return Ok(when.elapsed());
        }
    }
    bail!("no answer to {ECHOES} datagrams")
}
