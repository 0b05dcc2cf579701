//! Handles what a joined agent sends, and notices when it falls silent. It takes the time, and does no I/O.

use std::{
    net::IpAddr,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use vpc_auth::token::Token;
use vpc_protocol::control::{PING_INTERVAL, Refusal, ToRelay};
use vpc_protocol::flows::Batch;
use vpc_transport::channel::Incoming;
use vpc_types::address::Index;
use vpc_types::{
    closed_port::{ClosedPort, MAX_CLOSED_PORTS},
    names::is_dns_name,
};

use super::{mailbox::Topic, member::MemberConnection, roster::Roster};
use crate::forward::switch::SharedSwitch;

/// Together, these two timeouts remove a dead member from its services within 8 s. An idle member probes every 2 s.
const PING_OVERDUE: Duration = PING_INTERVAL.saturating_add(Duration::from_millis(250));
const PROBE_OVERDUE: Duration = Duration::from_millis(2500);

pub struct Session<'a> {
    member: &'a MemberConnection,
    roster: &'a Mutex<Roster>,
    switch: &'a SharedSwitch,
    deadline: Instant,
    /// The counter of the member's last UDP probe when its ping was last found overdue.
    last_probe: Option<u64>,
}

/// What the caller must do after an event.
#[derive(Default)]
pub struct Effects {
    pub refreshes_tunnel: bool,
    pub datagrams: Option<Vec<u8>>,
    pub for_flow_log: Option<FlowInput>,
    /// A new token, and whether the member has a refresh token with it.
    pub renewed_token: Option<(Token, bool)>,
}

pub enum FlowInput {
    Reports(Batch),
    /// The member has looked this peer up, because the peer `calls` it or else to call the peer.
    Lookup {
        index: Index,
        calls: bool,
    },
    /// The member reports to another relay from now on.
    Standby,
}

impl<'a> Session<'a> {
    pub fn new(
        member: &'a MemberConnection,
        roster: &'a Mutex<Roster>,
        switch: &'a SharedSwitch,
        now: Instant,
    ) -> Self {
        Self { member, roster, switch, deadline: now + PING_OVERDUE, last_probe: None }
    }

    /// Returns when `on_timeout` is due, unless a frame arrives first.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Marks the member as silent while both its ping and its UDP probe are overdue. That takes two timeouts in a row,
    /// so a relay that was itself frozen does not blame its members.
    pub fn on_timeout(&mut self, now: Instant) -> Effects {
        let before = self.last_probe.replace(self.switch.read().last_probe_of(self.member.session));
        self.deadline = now + PROBE_OVERDUE;
        Effects { refreshes_tunnel: self.member.set_silent(before == self.last_probe), ..Effects::default() }
    }

    pub fn on_frame(&mut self, incoming: Incoming<ToRelay>, now: Instant) -> Result<Effects, Refusal> {
        (self.deadline, self.last_probe) = (now + PING_OVERDUE, None);
        let mut effects = Effects { refreshes_tunnel: self.member.set_silent(false), ..Effects::default() };
        match incoming {
            Incoming::Message(message) => self.on_message(message, &mut effects)?,
            Incoming::Datagrams(frame) => effects.datagrams = Some(frame),
            Incoming::Pong => self.roster.lock().take_answer(self.member),
            Incoming::Nothing => {}
        }
        Ok(effects)
    }

    fn on_message(&self, message: ToRelay, effects: &mut Effects) -> Result<(), Refusal> {
        let Self { member, roster, .. } = *self;
        match message {
            ToRelay::Use { generation, web_socket } => roster.lock().choose(member, generation, web_socket),
            ToRelay::Carry { web_socket } => roster.lock().carry(member, web_socket),
            ToRelay::Follow => {
                member.is_detour.store(true, Relaxed);
                member.mailbox.subscribe();
            }
            ToRelay::Standby => {
                roster.lock().stand_by(member);
                effects.for_flow_log = Some(FlowInput::Standby);
            }
            ToRelay::Observe => {
                let address = self.switch.read().address_of(member.session);
                address.inspect(|address| member.mailbox.post(Topic::Observed(*address)));
            }
            ToRelay::Up(families) => effects.refreshes_tunnel |= roster.lock().mark_up(member, families),
            ToRelay::State { state, generation, mut diagnosis } => {
                diagnosis.closed_ports.retain(ClosedPort::is_valid);
                diagnosis.closed_ports.truncate(MAX_CLOSED_PORTS);
                *member.diagnosis.lock() = diagnosis;
                let latest = (state, Some(generation));
                if std::mem::replace(&mut *member.state.lock(), latest) != latest {
                    roster.lock().take_state(member, state);
                    effects.refreshes_tunnel = true;
                }
            }
            ToRelay::Probed(result) => effects.refreshes_tunnel |= member.probes.lock().answer(result),
            ToRelay::Renew { token, renews, pod_labels } => {
                (effects.renewed_token, *member.pod_labels.lock()) = (Some((token, renews)), Some(pod_labels));
                member.review(roster.lock().config(&member.admission.network)?)?;
            }
            ToRelay::Lookup { index, calls } => {
                member.mailbox.post(Topic::Peer(index));
                effects.for_flow_log = Some(FlowInput::Lookup { index, calls });
            }
            ToRelay::Flows(batch) => effects.for_flow_log = Some(FlowInput::Reports(batch)),
            ToRelay::Forget { index } => roster.lock().unfollow(member, index),
            ToRelay::Resolve { id, name } => {
                let is_valid = is_dns_name(&name) || name.parse::<IpAddr>().is_ok();
                member.mailbox.post(Topic::Resolve { id, name: if is_valid { name } else { String::new() } });
            }
            ToRelay::Join(_) | ToRelay::Unknown => {}
        }
        Ok(())
    }
}
