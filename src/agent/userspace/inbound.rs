//! Carries members' connections and flows to the exposed ports, to a gateway's backends, or to a Proxy's Envoy.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::time::timeout;
use vpc_protocol::{
    access::{TCP, UDP},
    flows::Onward,
};
use vpc_runtime::tasks::unless;

use super::{
    datagrams::{self, End},
    destination::Candidate,
    dialer::{CONNECT_TIMEOUT, Dialer},
    envoy,
    flags::Protocol,
    inbound_ports::{InboundPorts, Pools},
    metrics::{Cause, Direction},
    own_addresses::NextHop,
    stack::{Arrival, Arrivals, Flow, PendingSyn},
    stream::{Stream, splice},
};
use crate::flow_reports::Leg;

pub async fn serve(mut arrivals: Arrivals, dialer: Arc<Dialer>) {
    while let Some(arrival) = arrivals.next().await {
        let dialer = dialer.clone();
        tokio::spawn(async move {
            let carried = match arrival {
                Arrival::Tcp(syn) => carry_stream(syn, &dialer).await,
                Arrival::Udp(flow) => carry_flow(flow, &dialer).await,
            };
            carried.unwrap_or_else(|cause| dialer.connection_metrics.failed(Direction::Inbound, cause));
        });
    }
}

async fn carry_stream(syn: PendingSyn, dialer: &Dialer) -> Result<(), Cause> {
    // The server is dialled before the SYN is accepted, so that the member sees a closed port as a refusal.
    let server = match &dialer.inbound_ports {
        InboundPorts::Envoy(callers) => return envoy::carry(syn, callers, dialer).await,
        InboundPorts::Exposed(_) => in_time(dialer.connect_to_exposed(syn.port())).await?,
        InboundPorts::Gateway(pools) => {
            let backends = backends(&pools.borrow(), Protocol::Tcp, syn.port(), syn.client());
            let candidates =
                backends.into_iter().map(|address| Candidate { address, next_hop: NextHop::Direct, vip: None });
            let (server, backend) = dialer.race(candidates.collect()).await.map_err(|failure| failure.cause)?;
            report_backend(dialer, &pools.borrow(), Protocol::Tcp, syn.ends(), backend.address);
            server
        }
    };
    // A connection survives its backend becoming unready. It ends if the service is deleted, or if the Kubernetes
    // Service behind it withdraws its consent.
    let (inbound_port, inbound_ports) = ((Protocol::Tcp, syn.port()), &dialer.inbound_ports);
    let withdrawn = async {
        let InboundPorts::Gateway(pools) = inbound_ports else { return std::future::pending().await };
        pools.clone().wait_for(|pools| !pools.contains_key(&inbound_port)).await.ok();
    };
    let member = Stream::overlay(in_time(syn.accept()).await?);
    unless(withdrawn, splice(member.holding(dialer.connection_metrics.opened(Direction::Inbound)), server)).await;
    Ok(())
}

async fn carry_flow(flow: Flow, dialer: &Dialer) -> Result<(), Cause> {
    let (port, connection_metrics) = (flow.port(), &dialer.connection_metrics);
    match dialer.inbound_ports.clone() {
        InboundPorts::Envoy(_) => return Err(Cause::Refused),
        InboundPorts::Exposed(_) => {
            let (server, _open) =
                (in_time(dialer.flow_to_exposed(port)).await?, connection_metrics.opened(Direction::Inbound));
            datagrams::relay(End::Overlay(flow), server, connection_metrics).await;
        }
        InboundPorts::Gateway(mut pools) => {
            let backend =
                *backends(&pools.borrow(), Protocol::Udp, port, flow.client()).first().ok_or(Cause::Unreachable)?;
            report_backend(dialer, &pools.borrow(), Protocol::Udp, flow.ends(), backend);
            let (server, _open) = (in_time(End::direct(backend)).await?, connection_metrics.opened(Direction::Inbound));
            let is_gone = |pools: &Pools| pools.get(&(Protocol::Udp, port)).is_none_or(|pool| !pool.serves(backend));
            let relay = datagrams::relay(End::Overlay(flow), server, connection_metrics);
            if unless(async { drop(pools.wait_for(is_gone).await) }, relay).await == Some(true) {
                dialer.suspects.lock().insert(backend);
            }
        }
    }
    Ok(())
}

fn report_backend(dialer: &Dialer, pools: &Pools, protocol: Protocol, [client, own]: [SocketAddr; 2], to: SocketAddr) {
    let leg = || {
        let pod = pools.get(&(protocol, own.port())).and_then(|pool| pool.pods.get(&to.ip()).cloned());
        Leg { onward: Onward { address: Some(to), pod, ..Onward::default() }, is_allowed: true }
    };
    let number = if protocol == Protocol::Tcp { TCP } else { UDP };
    dialer.flow_reports.add_leg((number, client, own), leg, std::time::Instant::now());
}

fn backends(pools: &Pools, protocol: Protocol, port: u16, client: IpAddr) -> Vec<SocketAddr> {
    pools.get(&(protocol, port)).map(|pool| pool.order(client)).unwrap_or_default()
}

pub(super) async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> Result<T, Cause> {
    timeout(CONNECT_TIMEOUT, work).await.map_err(|_| Cause::Timeout)?.map_err(|error| Cause::of(&error))
}
