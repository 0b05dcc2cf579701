//! Decides when one packet thread reports a flow or a refusal. It does no I/O.

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use vpc_protocol::flows::{Onward, Phase, Report};
use vpc_types::{address::Index, key::PublicKey};

use super::{
    flows::Direction,
    inner::{Body, Inner, Tuple},
};
use crate::{
    domains::DomainRouter,
    flow_reports::{Entry, FlowReports, Leg},
};

/// A flow's first report waits this long, so that a short one needs only its last. So does the last, for the final ACKs.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const UPDATE_INTERVAL: Duration = Duration::from_secs(30);
const IDLE_UPDATE_INTERVAL: Duration = Duration::from_secs(300);
/// A Proxy's listener has at most 128 routes, each of which it may allow and refuse.
const MAX_LEGS: usize = 256;
const MAX_REMEMBERED_ATTEMPTS: usize = 1024;

/// What is kept of a flow for its reports.
pub struct Usage {
    id: Option<u64>,
    started: Instant,
    /// The payload so far, by `Direction`.
    pub bytes: [u64; 2],
    last_report: Option<(Instant, Phase, [u64; 2])>,
    legs: Vec<Leg>,
    /// Whether it has had a report that names no leg, which then needs an end too.
    is_reported_alone: bool,
}

/// A flow as its table has it now.
pub struct Sighting<'a> {
    /// The tuple is as the opener sends it.
    pub tuple: Tuple,
    pub opener: Direction,
    pub last_seen: Instant,
    pub is_closed: bool,
    /// Whether the table no longer tracks it, or the agent is leaving.
    pub is_gone: bool,
    pub usage: &'a mut Usage,
}

#[derive(Clone, Copy)]
pub struct OtherEnd {
    pub index: Index,
    pub key: Option<PublicKey>,
}

pub struct FlowLog {
    pub reports: Arc<FlowReports>,
    domain_router: Option<Arc<DomainRouter>>,
    /// A tuple is reported once between two sweeps, however many of its packets are refused.
    attempts: HashSet<Tuple>,
    has_legs: bool,
}

impl Usage {
    pub fn new(now: Instant) -> Box<Self> {
        Box::new(Self {
            id: None,
            started: now,
            bytes: [0; 2],
            last_report: None,
            legs: Vec::new(),
            is_reported_alone: false,
        })
    }
}

impl Sighting<'_> {
    /// Bytes that follow an end are reported too, since a client can forge a reset that the server ignores.
    fn due_phase(&self, now: Instant) -> Option<Phase> {
        let is_over = self.is_gone || self.is_closed && now.saturating_duration_since(self.last_seen) >= SETTLING_TIME;
        let has_lasted = |since, time| now.saturating_duration_since(since) >= time;
        match self.usage.last_report {
            Some((_, Phase::End, bytes)) if bytes == self.usage.bytes => None,
            _ if is_over => Some(Phase::End),
            None => has_lasted(self.usage.started, SETTLING_TIME).then_some(Phase::Start),
            Some((time, _, bytes)) => {
                let interval = if bytes == self.usage.bytes { IDLE_UPDATE_INTERVAL } else { UPDATE_INTERVAL };
                has_lasted(time, interval).then_some(Phase::Update)
            }
        }
    }
}

impl FlowLog {
    pub fn new(reports: Arc<FlowReports>, domain_router: Option<Arc<DomainRouter>>) -> Self {
        Self { reports, domain_router, attempts: HashSet::new(), has_legs: false }
    }

    pub fn begin_sweep(&mut self, now: Instant) {
        (self.attempts, self.has_legs) = (HashSet::new(), self.reports.expire_legs(now));
    }

    /// Reports the flow if that is due, once for each place that it leads to.
    pub fn review(&self, peer: OtherEnd, mut flow: Sighting, now: Instant) {
        let (due, known) = (flow.due_phase(now), flow.usage.legs.len());
        if self.has_legs || due.is_some() {
            self.fetch_legs(peer, &mut flow);
        }
        let Sighting { tuple, opener, last_seen, usage, .. } = flow;
        if due.is_none() && usage.legs.len() == known {
            return;
        }
        let id = *usage.id.get_or_insert_with(|| self.reports.next_id());
        let push = |phase, onward: Option<Onward>| {
            let [sent, received] = [opener, opener.opposite()].map(|direction| usage.bytes[direction as usize]);
            let report =
                Report { sent, received, onward: onward.map(Box::new), ..report(id, phase, peer, opener, tuple) };
            self.reports.push(Entry { report, started: usage.started, last_seen });
        };
        let alone = due.filter(|phase| usage.legs.is_empty() || usage.is_reported_alone && *phase == Phase::End);
        alone.inspect(|phase| push(*phase, None));
        for (place, Leg { onward, is_allowed }) in usage.legs.iter().enumerate() {
            let phase = match (place >= known, is_allowed) {
                (true, true) => due.filter(|phase| *phase == Phase::End).or(Some(Phase::Start)),
                (true, false) => Some(Phase::Attempt),
                (false, is_allowed) => due.filter(|_| *is_allowed),
            };
            phase.inspect(|phase| push(*phase, Some(onward.clone())));
        }
        usage.is_reported_alone |= alone.is_some();
        if let Some(phase) = due.or(usage.last_report.is_none().then_some(Phase::Start)) {
            usage.last_report = Some((now, phase, usage.bytes));
        }
    }

    fn fetch_legs(&self, peer: OtherEnd, Sighting { tuple, usage, .. }: &mut Sighting) {
        let routed = usage.id.is_none().then(|| self.routed_name(*tuple)).flatten();
        let carried = self.reports.take_legs((tuple.protocol, tuple.source, tuple.destination));
        for leg in routed.map(|onward| Leg { onward, is_allowed: true }).into_iter().chain(carried) {
            match usage.legs.contains(&leg) {
                true => {}
                false if usage.legs.len() < MAX_LEGS => usage.legs.push(leg),
                false => self.reports.note_loss(peer.index),
            }
        }
    }

    /// Reports a packet that would open a flow, but has none: it is refused, or the table of an open network is full.
    pub fn note_attempt(&mut self, peer: OtherEnd, opener: Direction, inner: Inner, phase: Phase, now: Instant) {
        let opens = match inner.body {
            Body::Tcp(segment) => segment.opens(),
            body => matches!(body, Body::Datagram | Body::EchoRequest),
        };
        if !opens || !self.reports.is_enabled() || self.attempts.contains(&inner.tuple) {
            return;
        }
        self.attempts.extend((self.attempts.len() < MAX_REMEMBERED_ATTEMPTS).then_some(inner.tuple));
        let onward = self.routed_name(inner.tuple).map(Box::new);
        let report = Report { onward, ..report(self.reports.next_id(), phase, peer, opener, inner.tuple) };
        self.reports.push(Entry { report, started: now, last_seen: now });
        // Without a place in the table, a flow has no further report.
        if phase == Phase::Start {
            self.reports.note_loss(peer.index);
        }
    }

    fn routed_name(&self, Tuple { destination, .. }: Tuple) -> Option<Onward> {
        let router = self.domain_router.as_ref().filter(|router| router.owns(destination.ip()))?;
        let (host, address) = router.table().meaning_of(destination.ip())?;
        let address = address.map(|address| SocketAddr::new(address, destination.port()));
        Some(Onward { host: Some(host), address, ..Onward::default() })
    }
}

fn report(id: u64, phase: Phase, peer: OtherEnd, opener: Direction, tuple: Tuple) -> Report {
    let (Tuple { source, destination, protocol }, OtherEnd { index: peer, key }) = (tuple, peer);
    let (inbound, (sent, received, age_millis, idle_millis, onward)) = (opener == Direction::In, Default::default());
    Report {
        id,
        phase,
        inbound,
        peer,
        key,
        protocol,
        source,
        destination,
        sent,
        received,
        age_millis,
        idle_millis,
        onward,
    }
}
