//! Turns a member's reports, and the lookups that it is refused, into the audit log's flow events.

mod stamp;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use prometheus::IntCounter;
use vpc_api::{
    claim::{Holder, claim_name},
    relay::Relay,
};
use vpc_k8s::{index::Key, objects::Readable};
use vpc_protocol::{
    audit::{End, Flow, Gap},
    flows::{Batch, Loss, MAX_LOSSES_PER_BATCH, MAX_UNACKNOWLEDGED_BATCHES},
};
use vpc_runtime::metrics::Metrics;
use vpc_types::{address::Index, key::PublicKey};

use self::stamp::{Network, Peer, Stamper};
use crate::{
    Shared,
    members::{
        feed::Feed,
        mailbox::Topic,
        member::MemberConnection,
        roster::Known,
        session::FlowInput,
        view::{Hidden, View},
    },
};

/// A member's refused lookups beyond this many a second are only counted.
const LOOKUPS_PER_SECOND: u32 = 100;

pub struct Meters {
    events: IntCounter,
    discarded: IntCounter,
}

/// Limits what one connection can add to the log.
#[derive(Default)]
pub struct Intake {
    /// Most connections never report, and so allocate nothing.
    unwritten_batches: Option<Arc<AtomicUsize>>,
    lookups: Option<(Instant, u32)>,
    /// Whether the member has had callers, and has not yet said that its reports are complete.
    owes_reports: bool,
}

impl Meters {
    pub fn new(metrics: &Metrics) -> Self {
        let discarded = "Reports of connections in which their reporter has no part.";
        Self {
            events: metrics.counter("relay_flow_events_total", "Flow events that have been recorded."),
            discarded: metrics.counter("relay_flow_reports_discarded_total", discarded),
        }
    }
}

impl Intake {
    pub fn take(&mut self, shared: &Shared, member: &Arc<MemberConnection>, input: FlowInput, now: Instant) {
        match input {
            FlowInput::Reports(batch) => self.take_batch(shared, member, batch, now),
            FlowInput::Lookup { index, calls } => self.take_lookup(shared, member, index, calls, now),
            FlowInput::Standby => self.owes_reports = false,
        }
    }

    /// Records a gap if the connection has ended before the member's last reports.
    pub fn end(self, shared: &Shared, member: &MemberConnection) {
        let MemberConnection { admission, index, .. } = member;
        let is_logged = || shared.roster.lock().config(&admission.network).is_ok_and(|it| it.settings.flow_logs);
        // The members of a draining relay go on at another.
        if self.owes_reports && !*shared.draining.borrow() && is_logged() {
            let address = admission.ranges.prefixes_of(*index).last().map(|prefix| prefix.network());
            let gap = Gap {
                network: Some(admission.network.clone()),
                member: Some(End {
                    address,
                    identity: Some(admission.identity()),
                    labels: admission.labels.clone(),
                    ..End::default()
                }),
                message:
                    "the member has left before it had reported its last seconds, which are lost if it has stopped"
                        .to_owned(),
                ..Gap::default()
            };
            shared.audit.record_gap(&gap);
        }
    }

    fn take_batch(&mut self, shared: &Shared, member: &Arc<MemberConnection>, batch: Batch, now: Instant) {
        let (Batch { number, reports, losses, last }, unwritten) =
            (batch, self.unwritten_batches.get_or_insert_default());
        self.owes_reports = !last && (self.owes_reports || reports.iter().any(|report| report.inbound));
        let (own, is_too_early) = (own_record(shared, member), unwritten.load(Relaxed) >= MAX_UNACKNOWLEDGED_BATCHES);
        let Some(own) = own.as_ref().filter(|_| !is_too_early) else {
            shared.audit.drop_flows(if own.is_some() { reports.len() as u64 } else { 0 });
            return member.mailbox.post(Topic::FlowsWritten(number));
        };
        let mut peers = HashMap::new();
        for (index, key) in reports.iter().map(|report| (report.peer, report.key)) {
            peers.entry((index, key)).or_insert_with(|| find_peer(shared, member, index, key, now));
        }
        let lines = with_network(shared, member, |network| {
            let (mut stamper, now) = (Stamper::new(network, member.index, own), Timestamp::now());
            let mut lines = Vec::new();
            for report in &reports {
                match stamper.stamp(report, &peers[&(report.peer, report.key)], now) {
                    Some(flow) => lines.push(shared.audit.flow_line(flow)),
                    None => shared.flow_meters.discarded.inc(),
                }
            }
            shared.flow_meters.events.inc_by(lines.len() as u64);
            for &Loss { peer, reports } in losses.iter().take(MAX_LOSSES_PER_BATCH) {
                let known = shared.roster.lock().known((member.admission.network_tag, peer));
                lines.push(shared.audit.gap_line(&Gap {
                    dropped: Some(reports.into()),
                    peer: (peer != Index::NONE).then(|| network.member_at(peer, known.as_ref())),
                    ..gap_of(network, member, own, "the member has had no room for them")
                }));
            }
            lines
        });
        let (member, unwritten) = (member.clone(), unwritten.clone());
        unwritten.fetch_add(1, Relaxed);
        shared.audit.record_flows(lines, move || {
            unwritten.fetch_sub(1, Relaxed);
            member.mailbox.post(Topic::FlowsWritten(number));
        });
    }

    fn take_lookup(&mut self, shared: &Shared, member: &MemberConnection, index: Index, calls: bool, now: Instant) {
        let Some(own) = own_record(shared, member) else { return };
        self.owes_reports |= calls;
        let roster = shared.roster.lock();
        let Some(hidden) = View::new(&shared.feed, member).hidden_at(index, &roster) else { return };
        let peer = roster.known((member.admission.network_tag, index));
        drop(roster);
        self.lookups.take_if(|(start, _)| now - *start >= Duration::from_secs(1));
        let (_, count) = self.lookups.get_or_insert((now, 0));
        *count = count.saturating_add(1);
        if *count > LOOKUPS_PER_SECOND {
            return shared.audit.drop_flows(1);
        }
        let service = if let Hidden::Service(name) = hidden { Some(name) } else { None };
        let flow = with_network(shared, member, |network| {
            Stamper::new(network, member.index, &own).refused_lookup(
                (index, peer.as_ref()),
                service,
                calls,
                Timestamp::now(),
            )
        });
        // An agent that does not report flows does not say who has called either.
        let flow = Flow { verified: flow.verified && member.admission.reports_flows, ..flow };
        shared.flow_meters.events.inc();
        shared.audit.record_flows(vec![shared.audit.flow_line(&flow)], || {});
    }
}

/// Records that connections to this member are missing from the log, if its agent is too old to report them.
pub fn note_settings_sent(shared: &Shared, member: &MemberConnection) {
    if let Some(own) = (!member.admission.reports_flows).then(|| own_record(shared, member)).flatten() {
        let message = "the member's agent does not report the connections that reach it: upgrade it";
        let gap = with_network(shared, member, |network| gap_of(network, member, &own, message));
        shared.audit.record_gap(&gap);
    }
}

/// Returns the gap for the time before this relay's start, unless others have served throughout and it has stopped cleanly.
pub fn outage_before_start(feed: &Feed, name: &str) -> Option<Gap> {
    feed.networks.all().iter().filter_map(|network| network.readable()).find(|network| network.has_flow_logs())?;
    let serves = |relay: &Relay| relay.is_ready() && !relay.spec.draining;
    let cause = match feed.relays.get(name) {
        Some(_) => "this relay has not stopped cleanly, so its last events are lost, and",
        None if feed.relays.all().iter().filter_map(|relay| relay.readable()).any(serves) => return None,
        None => "no relay was running, so",
    };
    Some(Gap {
        message: format!("{cause} members that have stopped without a relay have not reported"),
        ..Gap::default()
    })
}

/// Returns `None` unless the member is still admitted, to a network that has flow logs.
fn own_record(shared: &Shared, member: &MemberConnection) -> Option<Known> {
    let roster = shared.roster.lock();
    roster.config(&member.admission.network).ok().filter(|config| config.settings.flow_logs)?;
    roster.directory().local(member.member_id()).filter(|location| location.session == member.session).map(Known::at)
}

fn find_peer(shared: &Shared, member: &MemberConnection, index: Index, key: Option<PublicKey>, now: Instant) -> Peer {
    let admission = &member.admission;
    if let Some(history) = shared.roster.lock().history((admission.network_tag, index), key, now) {
        return Peer::Known(history);
    }
    let claim = shared.feed.claims.get(&claim_name(admission.ranges.prefix.id(), Some(index)));
    let holder = claim.as_deref().and_then(Readable::readable).map(|claim| &claim.spec.holder);
    match key {
        Some(key) if holder == Some(&Holder::member(&admission.network, &key.instance())) => Peer::Claimant(key),
        key => Peer::Unknown(key),
    }
}

fn with_network<T>(shared: &Shared, member: &MemberConnection, work: impl FnOnce(&Network) -> T) -> T {
    let (feed, name) = (&shared.feed, &member.admission.network);
    let (network, services) = (feed.networks.get(name), feed.services.by(&Key::Network(name.clone())));
    let is_closed = shared.roster.lock().config(name).is_ok_and(|config| config.is_closed);
    work(&Network {
        name,
        ranges: member.admission.ranges,
        policy_set: is_closed.then(|| feed.access.policy_set(name)),
        services: services.iter().filter_map(|service| service.readable()).collect(),
        proxies: network.as_deref().and_then(Readable::readable).map_or(&[], |network| network.proxies()),
    })
}

fn gap_of(network: &Network, member: &MemberConnection, own: &Known, message: &str) -> Gap {
    let (name, member) = (network.name.to_owned(), network.member_at(member.index, Some(own)));
    Gap { network: Some(name), member: Some(member), message: message.to_owned(), ..Gap::default() }
}
