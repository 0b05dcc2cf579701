//! Defines status conditions, and the types and reasons that the operator publishes.

use chrono::{SecondsFormat, Utc};
use kube::KubeSchema;
use serde::{Deserialize, Serialize};

/// The condition type that says whether an object is ready for use.
pub const READY: &str = "Ready";
/// The condition type that says whether the manager could apply a VPCService's spec.
pub const RECONCILED: &str = "Reconciled";
/// The condition type that says whether a VPCNetwork has an IPv4 address left for a new member.
pub const IPV4_AVAILABLE: &str = "IPv4Available";
/// The condition type that is false while one of a VPCNetwork's identity providers cannot be used.
pub const PROVIDERS_READY: &str = "ProvidersReady";
/// The condition type that says whether a VPCDevice, or at least one agent of a TunnelNode, is connected.
pub const CONNECTED: &str = "Connected";
/// The condition type that says whether the objects that a VPCPolicy, a VPCDevice or a Proxy names exist and can be used.
pub const RESOLVED_REFS: &str = "ResolvedRefs";
/// The condition type that is false when one of a Proxy's Envoys has rejected its configuration.
pub const CONFIG_ACCEPTED: &str = "ConfigAccepted";
/// Whether each host of a Proxy's routes gets the certificate and the name that it needs.
pub const HOSTS_ACCEPTED: &str = "HostsAccepted";
/// The condition type that says whether the Kubernetes Service in a VPCService's `publish` has been created.
pub const PUBLISHED: &str = "Published";
/// The condition type that is false when pods cannot reach a published VPCService because Cilium bypasses netfilter.
pub const REACHABLE_FROM_PODS: &str = "ReachableFromPods";
/// The condition type that says whether each entry of a VPCPolicy matches a connected member.
pub const MATCHED: &str = "Matched";
/// The condition type that is false when a credential lets members freely choose a label that a VPCPolicy selects by.
pub const LABELS_TRUSTED: &str = "LabelsTrusted";
/// The condition type that is true when the spec sets a field that has no effect.
pub const FIELDS_IGNORED: &str = "FieldsIgnored";
/// The condition type that is false when a Relay has lost its link to another ready relay.
pub const LINKED: &str = "Linked";
/// The condition type that is false when a VPCService's target port has been found closed at an endpoint.
pub const LISTENING: &str = "Listening";
/// The condition type that says whether each of a Proxy's Envoys finds a connected agent of its network on its host.
pub const ON_NETWORK: &str = "OnNetwork";
/// The condition type that says whether the address that a VPCDevice dials outlives any node and any relay.
pub const STABLE_ENDPOINT: &str = "StableEndpoint";
/// The condition type that is false when the file that was last printed for a VPCDevice is out of date.
pub const CONFIG_CURRENT: &str = "ConfigCurrent";

/// The reason for a false [`READY`] when the manager cannot write the token's Secret.
pub const CREDENTIAL_UNAVAILABLE: &str = "CredentialUnavailable";
/// The reason for a false [`READY`] when no gateway serves a VPCDevice, or a VPCService that has backends.
pub const NO_GATEWAY: &str = "NoGateway";
/// The reason for a false [`LISTENING`] when a target port is closed at all endpoints.
pub const NOT_LISTENING: &str = "NotListening";
/// The reason for a false [`LISTENING`] when a target port is closed at only some endpoints.
pub const PARTLY_LISTENING: &str = "PartlyListening";
/// The reason for a false [`ON_NETWORK`].
pub const NOT_ON_NETWORK: &str = "NotOnNetwork";
/// The reason for a false [`PROVIDERS_READY`] if a provider does not answer.
pub const PROVIDER_UNREACHABLE: &str = "ProviderUnreachable";
/// The reason for a false [`PROVIDERS_READY`] if a provider's answer, or its settings, are of no use.
pub const PROVIDER_UNUSABLE: &str = "ProviderUnusable";
/// The reason for a false [`LINKED`].
pub const RELAY_UNREACHABLE: &str = "RelayUnreachable";

/// The condition types that the operator owns. `merge` keeps conditions of any other type.
const OWNED: [&str; 18] = [
    READY,
    PROVIDERS_READY,
    PUBLISHED,
    REACHABLE_FROM_PODS,
    MATCHED,
    LABELS_TRUSTED,
    RESOLVED_REFS,
    HOSTS_ACCEPTED,
    CONFIG_ACCEPTED,
    CONNECTED,
    RECONCILED,
    IPV4_AVAILABLE,
    FIELDS_IGNORED,
    LINKED,
    LISTENING,
    ON_NETWORK,
    STABLE_ENDPOINT,
    CONFIG_CURRENT,
];

/// A condition's reason and message.
pub type Problem = (&'static str, String);

/// One aspect of an object's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, such as Ready.
    #[serde(rename = "type")]
    pub kind: String,
    /// True, False or Unknown.
    pub status: String,
    /// The cause, as one word for programs.
    #[serde(default)]
    pub reason: String,
    /// The cause, and what to do about it, for people.
    #[serde(default)]
    pub message: String,
    /// The metadata.generation that this was computed from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: Option<String>,
}

impl Condition {
    /// Returns a condition of the type `kind`, whose status is `True` if `holds` and otherwise `False`.
    pub fn new(kind: &str, holds: bool, reason: &str, message: impl Into<String>) -> Self {
        let status = if holds { "True" } else { "False" }.to_owned();
        Self { kind: kind.to_owned(), status, reason: reason.to_owned(), message: message.into(), ..Self::default() }
    }

    /// Returns a false condition for `problem`, or else a true one with `fine` as its reason and message.
    pub fn unless(problem: Option<Problem>, kind: &str, fine: (&str, &str)) -> Self {
        match problem {
            Some((reason, message)) => Self::new(kind, false, reason, message),
            None => Self::new(kind, true, fine.0, fine.1),
        }
    }

    /// Returns a condition of the type `kind`, whose status is `Unknown`.
    pub fn unknown(kind: &str, reason: &str, message: impl Into<String>) -> Self {
        Self { status: "Unknown".to_owned(), ..Self::new(kind, false, reason, message) }
    }

    /// Reports a field that is accepted but not acted on.
    pub fn ignored(field: &str) -> Self {
        Self::new(FIELDS_IGNORED, true, "NotSupported", format!("this version does not act on {field}"))
    }

    /// Returns a false [`READY`] for a token whose Secret cannot be written. Only the manager needs this.
    pub fn credential_unavailable() -> Self {
        Self::new(READY, false, CREDENTIAL_UNAVAILABLE, "the token's Secret cannot be written: see the manager's log")
    }

    /// Returns a false condition of the type `kind`, which says that the VPCNetwork `network` does not exist.
    pub fn network_not_found(kind: &str, network: &str) -> Self {
        Self::new(kind, false, "NetworkNotFound", format!("VPCNetwork {network} does not exist"))
    }

    /// Returns whether the status is `True`.
    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

/// A kind whose status has conditions.
pub trait Conditioned {
    /// Returns the conditions in the status, or an empty slice if there is no status.
    fn conditions(&self) -> &[Condition];
}

macro_rules! conditioned {
    ($($kind:ty),*) => {$(
        impl Conditioned for $kind {
            fn conditions(&self) -> &[Condition] {
                self.status.as_ref().map_or(&[], |status| &status.conditions)
            }
        }
    )*};
}

conditioned!(
    super::network::VPCNetwork,
    super::service::VPCService,
    super::relay::Relay,
    super::tunnel_node::TunnelNode,
    super::proxy::Proxy,
    super::device::VPCDevice,
    super::policy::VPCPolicy
);

/// Returns the condition of the type `kind`, if there is one.
pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind)
}

/// Replaces our conditions with `wanted`. The result equals `current` when nothing has changed.
///
/// Only the manager needs this: "our" conditions are those of the types that this module defines.
pub fn merge(current: &[Condition], wanted: Vec<Condition>, generation: Option<i64>, now: &str) -> Vec<Condition> {
    let ours = wanted.into_iter().map(|condition| {
        debug_assert!(OWNED.contains(&condition.kind.as_str()), "{} would be listed twice", condition.kind);
        let unchanged = find(current, &condition.kind).filter(|old| old.status == condition.status);
        let since = unchanged.and_then(|old| old.last_transition_time.clone()).unwrap_or_else(|| now.to_owned());
        Condition { observed_generation: generation, last_transition_time: Some(since), ..condition }
    });
    let foreign = current.iter().filter(|condition| !OWNED.contains(&condition.kind.as_str()));
    ours.chain(foreign.cloned()).collect()
}

/// Returns the current time in the form of `lastTransitionTime`: RFC 3339, in UTC, to the second.
pub fn timestamp() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let first = merge(&[], vec![Condition::new(READY, false, "A", "")], Some(1), "t1");
        let reworded = merge(&first, vec![Condition::new(READY, false, "B", "")], Some(2), "t2");
        let flipped = merge(&reworded, vec![Condition::new(READY, true, "C", "")], Some(2), "t3");
        assert_eq!(reworded[0].last_transition_time.as_deref(), Some("t1"));
        assert_eq!(reworded[0].observed_generation, Some(2));
        assert_eq!(flipped[0].last_transition_time.as_deref(), Some("t3"));
    }

    #[test]
    fn foreign_conditions_stay_and_our_outdated_ones_go() {
        let current = [Condition::ignored("x"), Condition::new("Audited", true, "Yes", "")];
        assert_eq!(merge(&current, vec![], None, "t"), current[1..]);
    }
}
