//! Drains a member before it leaves, so that no request fails and no data that programs have written is lost.

use std::{net::IpAddr, sync::Arc, time::Duration};

use prometheus::IntCounter;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use vpc_platform::ports::Unfinished;
use vpc_protocol::control::MemberState;

use super::{
    dns::Resolver,
    flow_reports::FlowReports,
    packets::{Command, Commands, EngineStatus, InFlight, StatusQuery},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LAST_REPORTS_TIMEOUT: Duration = Duration::from_secs(4);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// No packet must arrive for this long. Other members learn of the drain when we do, but may be slower to act on it.
const QUIET: Duration = Duration::from_millis(500);
/// This limits the wait for other members to stop sending: the manager may be down, and our own traffic may never
/// pause.
const LONGEST_NOTICE: Duration = Duration::from_secs(5);
/// This limits the wait for a handshake or for the ACK of a FIN. A peer that has not answered by then is likely gone.
const LONGEST_ANSWER: Duration = Duration::from_secs(5);
/// Several polls in a row must find nothing, since one poll can miss bytes that are moving between queues.
const IDLE_POLLS: usize = 3;

/// Counts the unfinished connections at the given addresses of this member.
pub type CountUnfinished = Box<dyn Fn(&[IpAddr]) -> Unfinished + Send + Sync>;

pub struct Drain {
    pub state: watch::Sender<MemberState>,
    pub resolver: Resolver,
    pub unfinished: CountUnfinished,
    pub packets: Commands,
    pub received_packets: IntCounter,
    pub flow_reports: Arc<FlowReports>,
    pub limit: Duration,
    /// A router's clients must have time to learn that it is leaving, even though no service lists it.
    pub is_router: bool,
    /// A proxy's outbound connections count too, since they belong to other programs that may be awaiting an answer.
    pub is_proxy: bool,
}

impl Drain {
    pub async fn run(&self) {
        let limit = self.limit;
        self.state.send_modify(|state| state.terminating = true);
        let started = Instant::now();
        let (mut heard, mut has_told) = ((self.received_packets.get(), started), false);
        let (mut idle_polls, mut last_open, mut has_awaited) = (0, started, false);
        loop {
            let (addresses, offered) = self.endpoint_state();
            if offered == Some(true) || heard.0 != self.received_packets.get() {
                heard = (self.received_packets.get(), Instant::now());
            }
            let is_known = offered.is_none() || heard.1.elapsed() >= QUIET || started.elapsed() >= LONGEST_NOTICE;
            let Unfinished { open, closing } = self.unfinished(&addresses).await;
            if open > 0 {
                last_open = Instant::now();
            }
            let awaits_peer = open == 0 && last_open.elapsed() < LONGEST_ANSWER && closing > 0;
            let is_idle = open == 0 && !awaits_peer;
            idle_polls = if is_idle { idle_polls + 1 } else { 0 };
            if is_known && idle_polls >= IDLE_POLLS || is_idle && started.elapsed() >= limit {
                return;
            }
            if started.elapsed() >= limit {
                return tracing::warn!("--drain-timeout is over, with {open} connections still open");
            }
            if is_known && open > 0 && !std::mem::replace(&mut has_told, true) {
                tracing::info!("waiting up to {limit:?} for {open} connections to end; a second signal ends it now");
            }
            if awaits_peer && !std::mem::replace(&mut has_awaited, true) {
                tracing::info!("waiting for a peer to take the last packets");
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Gives every flow its last report, and waits a short while for a relay to write them.
    pub async fn end_flow_log(&self) {
        let written = async {
            self.packets.send(Command::EndFlowLog).await;
            // The answer proves that each packet thread has carried the command out.
            let query = StatusQuery { peer: None, sends_pings: false, since: std::time::Instant::now() };
            self.packets.engine_status(query).await;
            self.flow_reports.end();
            // The control core sends the last batch once a packet thread calls it.
            self.packets.send(Command::EndFlowLog).await;
            while !self.flow_reports.is_settled() {
                sleep(POLL_INTERVAL).await;
            }
        };
        if self.flow_reports.is_enabled() && timeout(LAST_REPORTS_TIMEOUT, written).await.is_err() {
            tracing::warn!("no relay has taken the last reports, so the flow log lacks them");
        }
    }

    /// Counts unfinished connections from sockets, which show unsent data, and from tracked flows, which also show
    /// forwarded traffic. Most connections appear in both.
    async fn unfinished(&self, addresses: &[IpAddr]) -> Unfinished {
        let Unfinished { open, closing } = (self.unfinished)(addresses);
        // The answer also proves that each packet thread has run since the last poll.
        let query = StatusQuery { peer: None, sends_pings: false, since: std::time::Instant::now() };
        let engine_status = timeout(STATUS_TIMEOUT, self.packets.engine_status(query)).await;
        let EngineStatus { in_flight: InFlight { inbound, outbound, brief }, holds_packets, .. } = engine_status
            .map_or(EngineStatus { holds_packets: true, ..EngineStatus::default() }, Option::unwrap_or_default);
        Unfinished {
            open: open.max(inbound + if self.is_proxy { outbound } else { 0 }),
            closing: closing + brief + usize::from(holds_packets),
        }
    }

    /// Returns our addresses, and whether any service still lists us as ready. The latter is `None` if we are neither
    /// an endpoint nor a router, or have no relay.
    fn endpoint_state(&self) -> (Vec<IpAddr>, Option<bool>) {
        let zone = self.resolver.zone();
        let services = zone.services.iter().filter(|_| zone.connected);
        let offered =
            services.flat_map(|services| services.endpoints_at(&zone.own)).map(|endpoint| endpoint.ready).max();
        (zone.own.clone(), offered.or((self.is_router && zone.connected).then_some(false)))
    }
}
