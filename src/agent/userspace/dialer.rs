//! Opens TCP connections and UDP flows for local programs.

use std::{io, net::SocketAddr, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, sleep_until},
};
use vpc_runtime::tasks::unless;

use super::{
    datagrams::End,
    destination::{Candidate, Destination, not_joined},
    flags::Protocol,
    in_transit::InTransit,
    inbound_ports::InboundPorts,
    local_server::{self, LocalFlow, Reach},
    metrics::{Cause, ConnectionMetrics, Direction, Failure, Open},
    own_addresses::NextHop,
    stack::Stack,
    stacks::Stacks,
    stream::Stream,
};
use crate::{dns::Resolver, listening::Suspects};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection to a VIP picks another member at most this many times, if its member goes away before answering.
const MAX_REPICKS: usize = 4;
/// The next candidate is started after this delay, as RFC 8305 suggests.
const STAGGER: Duration = Duration::from_millis(250);

pub struct Dialer {
    pub stacks: Stacks,
    pub resolver: Resolver,
    pub connection_metrics: ConnectionMetrics,
    pub inbound_ports: InboundPorts,
    pub in_transit: InTransit,
    pub suspects: Suspects,
    pub flow_reports: std::sync::Arc<crate::flow_reports::FlowReports>,
}

impl Dialer {
    pub async fn connect(&self, to: &Destination) -> Result<Stream, Failure> {
        let _dial = self.in_transit.dial();
        let candidates = || to.candidates(Protocol::Tcp, self.stacks.own_addresses(), &self.resolver);
        let connected = async {
            for _ in 0..MAX_REPICKS {
                let candidates = candidates().await?;
                if let Some(outcome) = unless(self.backend_gone(candidates[0]), self.race(candidates)).await {
                    return outcome;
                }
            }
            self.race(candidates().await?).await
        };
        let (stream, open) = self.count(to, connected.await.map(|(stream, winner)| (stream, winner.direction())))?;
        let direct = stream.host_ends().map(|ends| self.in_transit.direct(ends));
        Ok(stream.holding((open, direct)))
    }

    /// Opens a UDP flow to the first candidate that can be sent to, since UDP does not confirm delivery.
    pub async fn open_flow(&self, to: &Destination) -> Result<((End, Candidate), Open), Failure> {
        let _dial = self.in_transit.dial();
        let opened = async {
            let mut failure = not_joined();
            for candidate in to.candidates(Protocol::Udp, self.stacks.own_addresses(), &self.resolver).await? {
                match self.flow_to(candidate).await {
                    Ok(end) => return Ok(((end, candidate), candidate.direction())),
                    Err(error) => failure = explain(candidate, &error),
                }
            }
            Err(failure)
        };
        self.count(to, opened.await)
    }

    /// Resolves when the member that was picked for a VIP is gone, so that the flow or connection attempt starts over.
    pub async fn backend_gone(&self, Candidate { address, vip, .. }: Candidate) {
        let Some(vip) = vip else { return std::future::pending().await };
        self.resolver.until(|zone| zone.services.as_ref().is_none_or(|services| !services.serves(vip, address))).await;
    }

    fn count<T>(&self, to: &Destination, result: Result<(T, Direction), Failure>) -> Result<(T, Open), Failure> {
        result.map(|(opened, direction)| (opened, self.connection_metrics.opened(direction))).map_err(|failure| {
            self.connection_metrics.failed(failure.direction, failure.cause);
            let detail = format!("cannot reach {to}: {failure}");
            tracing::debug!("{detail}");
            Failure { detail, ..failure }
        })
    }

    /// Starts the next candidate when one fails or is slow, and takes the first that connects.
    pub async fn race(&self, candidates: Vec<Candidate>) -> Result<(Stream, Candidate), Failure> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let direction = candidates.first().map_or(Direction::Outbound, |first| first.direction());
        let (mut waiting, mut attempts) = (candidates.into_iter(), FuturesUnordered::new());
        let mut failure: Option<Failure> = None;
        loop {
            attempts.extend(waiting.next().map(|next| async move { (next, self.connect_to(next).await) }));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some((candidate, Ok(stream))) => return Ok((stream, candidate)),
                    // An earlier refusal is kept, since a later error may only mean that the host lacks that family.
                    Some((candidate, Err(error))) => {
                        let refusal = failure.filter(|earlier| earlier.cause == Cause::Refused);
                        failure = refusal.or_else(|| Some(explain(candidate, &error)));
                    }
                    None => return Err(failure.unwrap_or_else(not_joined)),
                },
                () = sleep(STAGGER), if waiting.len() > 0 => {}
                () = sleep_until(deadline) => {
                    let is_cut_off = direction == Direction::Outbound && !self.resolver.zone().connected;
                    return Err(if is_cut_off { not_joined() } else { direction.failed(Cause::Timeout, "no answer") });
                }
            }
        }
    }

    async fn connect_to(&self, Candidate { address, next_hop, .. }: Candidate) -> io::Result<Stream> {
        match next_hop {
            NextHop::Overlay => self.stack_with(address).connect(address).await.map(Stream::overlay),
            NextHop::Hairpin => self.connect_to_exposed(address.port()).await,
            NextHop::Direct => TcpStream::connect(address).await.map(Stream::host),
        }
    }

    async fn flow_to(&self, Candidate { address, next_hop, .. }: Candidate) -> io::Result<End> {
        match next_hop {
            NextHop::Overlay => self.stack_with(address).open_flow(address).map(End::Overlay),
            NextHop::Hairpin => self.flow_to_exposed(address.port()).await,
            NextHop::Direct => End::direct(address).await,
        }
    }

    pub async fn connect_to_exposed(&self, port: u16) -> io::Result<Stream> {
        local_server::connect(port, self.reach(Protocol::Tcp, port)?).await.map(Stream::host)
    }

    pub async fn flow_to_exposed(&self, port: u16) -> io::Result<End> {
        LocalFlow::open(port, self.reach(Protocol::Udp, port)?).await.map(End::Exposed)
    }

    fn stack_with(&self, remote: SocketAddr) -> &Stack {
        self.stacks.with(remote.ip(), self.stacks.own_addresses())
    }

    fn reach(&self, protocol: Protocol, port: u16) -> io::Result<Reach> {
        let refusal = || io::Error::new(io::ErrorKind::ConnectionRefused, "this member does not --expose that port");
        let InboundPorts::Exposed(exposed) = &self.inbound_ports else { return Err(refusal()) };
        exposed.get(&(protocol, port)).copied().ok_or_else(refusal)
    }
}

fn explain(candidate: Candidate, error: &io::Error) -> Failure {
    candidate.direction().failed(Cause::of(error), format!("{error} at {}", candidate.address))
}
