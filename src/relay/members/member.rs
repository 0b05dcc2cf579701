//! The relay's state for one agent connection.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use vpc_k8s::random_suffix;
use vpc_protocol::{
    control::{Diagnosis, Families, MemberState, Refusal},
    login::Session,
};
use vpc_transport::spool::Spool;
use vpc_types::{address::Index, labels::Labels};

use super::{directory::MemberId, mailbox::Mailbox, probes::Probes};
use crate::join::{
    addresses::Claimed,
    admission::{self, Admission, Issuer, NetworkConfig},
    logins::{Login, Provider},
};

/// One connection of an agent.
pub struct MemberConnection {
    pub tunnel: String,
    pub admission: Admission,
    pub index: Index,
    pub named_since: Timestamp,
    pub session: u32,
    pub mailbox: Mailbox,
    /// The state that the member last reported, with that report's generation.
    pub state: Mutex<(MemberState, Option<i64>)>,
    pub diagnosis: Mutex<Diagnosis>,
    pub probes: Mutex<Probes>,
    /// The pod's labels from its latest `Renew` message, if it has sent one.
    pub pod_labels: Mutex<Option<Labels>>,
    /// The latest token that an identity provider has given the member, if it has joined with one.
    pub login: Mutex<Option<Box<Login>>>,
    /// Why the token that it has offered since has not been taken.
    pub renewal_problem: Mutex<Option<String>>,
    /// The queue for datagrams that are sent over the member's WebSocket.
    pub spool: Arc<Spool>,
    /// The address families in use. This is unset until the member reports that it is up, and until then no other
    /// member learns of it.
    pub families: OnceLock<Families>,
    /// This is notified when the agent must be pinged, because another process wants its key.
    pub challenged: Notify,
    /// The agent follows the network here only because its active relay cannot reach this one.
    pub is_detour: AtomicBool,
    is_silent: AtomicBool,
}

impl MemberConnection {
    pub fn new(admission: Admission, Claimed { index, named_since }: Claimed, session: u32) -> Self {
        let (tunnel, families) = (format!("{}-{}", admission.name, random_suffix()), OnceLock::new());
        let (mailbox, state, diagnosis, probes, pod_labels, spool, is_silent) = Default::default();
        Self {
            tunnel,
            login: Mutex::new(admission.login().cloned().map(Box::new)),
            renewal_problem: Mutex::default(),
            admission,
            index,
            named_since,
            session,
            mailbox,
            state,
            diagnosis,
            probes,
            pod_labels,
            spool,
            families,
            challenged: Notify::new(),
            is_detour: AtomicBool::new(false),
            is_silent,
        }
    }

    /// Returns whether the member has stopped responding. A silent member is probably dead and so is not an endpoint,
    /// but its connection is kept for a while in case it recovers.
    pub fn is_silent(&self) -> bool {
        self.is_silent.load(Ordering::Relaxed)
    }

    /// Returns whether the value has changed.
    pub fn set_silent(&self, is_silent: bool) -> bool {
        self.is_silent.swap(is_silent, Ordering::Relaxed) != is_silent
    }

    /// Checks that the member may stay under this network config, using its pod's latest labels or its latest login.
    pub fn review(&self, config: &NetworkConfig) -> Result<(), Refusal> {
        let issuer = match (&self.admission.issuer, self.pod_labels.lock().clone(), self.login.lock().clone()) {
            (Issuer::Account(pod, _), Some(now), _) => Issuer::Account(pod.clone(), now),
            (.., Some(login)) => Issuer::Provider(login),
            _ => return admission::review(&self.admission, config),
        };
        admission::review(&Admission { issuer, ..self.admission.clone() }, config)
    }

    /// Returns what the member is told about its session, if it has joined through an identity provider.
    pub fn login_state(&self, providers: &[Provider], now: i64) -> Option<Session> {
        let login = self.login.lock().clone()?;
        let provider = login.provider_among(providers).ok()?;
        Some(Session {
            seconds_left: (provider.expected_end_of(&login, now) - now).max(0) as u32,
            renewal_seconds: provider.spec.renewal_seconds() as u32,
            problem: self.renewal_problem.lock().clone(),
            token_hash: login.token_hash().to_owned(),
            user: login.user.name,
        })
    }

    pub fn member_id(&self) -> MemberId {
        (self.admission.network_tag, self.index)
    }

    pub fn prefixes(&self) -> Vec<IpNet> {
        let in_use = |prefix: &IpNet| self.families.get().is_some_and(|families| families.has(prefix.addr()));
        self.admission.ranges.prefixes_of(self.index).filter(in_use).collect()
    }
}
