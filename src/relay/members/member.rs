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
use vpc_protocol::control::{Diagnosis, Families, MemberState, Refusal};
use vpc_transport::spool::Spool;
use vpc_types::{address::Index, labels::Labels};

use super::{directory::MemberId, mailbox::Mailbox, probes::Probes};
use crate::join::{
    addresses::Claimed,
    admission::{self, Admission, Issuer, NetworkConfig},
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

    /// Checks that the member may stay under this network config, using its pod's latest labels.
    pub fn review(&self, config: &NetworkConfig) -> Result<(), Refusal> {
        match (&self.admission.issuer, self.pod_labels.lock().clone()) {
            (Issuer::Account(pod, _), Some(now)) => admission::review(
                &Admission { issuer: Issuer::Account(pod.clone(), now), ..self.admission.clone() },
                config,
            ),
            _ => admission::review(&self.admission, config),
        }
    }

    pub fn member_id(&self) -> MemberId {
        (self.admission.network_tag, self.index)
    }

    pub fn prefixes(&self) -> Vec<IpNet> {
        let in_use = |prefix: &IpNet| self.families.get().is_some_and(|families| families.has(prefix.addr()));
        self.admission.ranges.prefixes_of(self.index).filter(in_use).collect()
    }
}
