//! Connects Envoy to members, by CONNECT. Any other request is a health check of the member in its `Host`.
//!
//! Envoy takes a connection as made once it has reached us, and so cannot retry it. We try the service's other members instead.

use std::{convert::Infallible, net::IpAddr, sync::Arc};

use axum::body::Body;
use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, http::uri::Authority, server::conn::http1,
    service::service_fn, upgrade,
};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::OwnedSemaphorePermit};
use vpc_protocol::envoy::parse_upstream_name;

use crate::userspace::{
    destination::Candidate, dialer::Dialer, metrics::Direction, own_addresses::NextHop, stream::Stream,
};

const MAX_MEMBERS_TRIED: usize = 4;

pub async fn serve(envoy: TcpStream, permit: OwnedSemaphorePermit, dialer: Arc<Dialer>) -> Option<()> {
    let service = service_fn(|request| async {
        let mut response = Response::new(Body::empty());
        if connect(request, &dialer).await.is_none() {
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        }
        Ok::<_, Infallible>(response)
    });
    let envoy = TokioIo::new(Stream::host(envoy).holding(permit));
    http1::Builder::new().serve_connection(envoy, service).with_upgrades().await.ok()
}

async fn connect(request: Request<Incoming>, dialer: &Dialer) -> Option<()> {
    let is_check = request.method() != Method::CONNECT;
    let to: Authority = match is_check {
        true => request.headers().get(header::HOST)?.to_str().ok()?.parse().ok()?,
        false => request.uri().authority()?.clone(),
    };
    let (member, service) = parse_upstream_name(to.host())?;
    let services = |zone: &crate::dns::zone::Zone| Some(zone.services.as_ref()?.ready_members(service));
    let mut others = if is_check { Vec::new() } else { services(&dialer.resolver.zone()).unwrap_or_default() };
    fastrand::shuffle(&mut others);
    let raced = dialer.race(candidates(member, others, to.port_u16()?, dialer)).await;
    let (mut server, _) =
        raced.inspect_err(|failure| dialer.connection_metrics.failed(failure.direction, failure.cause)).ok()?;
    if is_check {
        server.shutdown().await.ok();
    } else {
        let server = server.holding(dialer.connection_metrics.opened(Direction::Outbound));
        tokio::spawn(async {
            if let Ok(envoy) = upgrade::on(request).await {
                server.serve(|| Some(TokioIo::new(envoy))).await;
            }
        });
    }
    Some(())
}

/// Returns both addresses of the member, and then of a few others. IPv4 comes first, since many servers listen only there.
fn candidates(member: IpAddr, others: Vec<IpAddr>, port: u16, dialer: &Dialer) -> Vec<Candidate> {
    let Some(own) = dialer.stacks.own_addresses() else { return Vec::new() };
    let mut indexes = Vec::new();
    for index in [member].into_iter().chain(others).filter_map(|address| own.ranges.owner_of(address)) {
        indexes.extend((indexes.len() < MAX_MEMBERS_TRIED && !indexes.contains(&index)).then_some(index));
    }
    let addresses =
        |index| own.ranges.ipv4_of(index).map(IpAddr::from).into_iter().chain([own.ranges.ipv6_of(index).into()]);
    let reachable =
        indexes.into_iter().flat_map(addresses).filter(|address| own.next_hop_to(*address) == Some(NextHop::Overlay));
    reachable
        .map(|address| Candidate { address: (address, port).into(), next_hop: NextHop::Overlay, vip: None })
        .collect()
}
