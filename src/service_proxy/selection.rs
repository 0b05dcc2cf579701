//! Selects which of a port's endpoints get new connections.

use std::net::SocketAddr;

use super::{Endpoint, Locality, endpoints::Backend};

#[derive(Debug, Default, PartialEq)]
pub struct Selection {
    pub cluster: Vec<SocketAddr>,
    pub local: Vec<SocketAddr>,
    /// Whether any endpoint could serve, even on another node. If none can, connections are refused. If one can but
    /// the list for a connection is empty, its packets are dropped.
    pub has_any: bool,
}

/// The traffic policies that determine whether a port needs the cluster list, the local list or both.
#[derive(Clone, Copy, Default)]
pub struct Policies {
    pub internal_local: bool,
    pub external_local: bool,
    /// Whether the port is reachable from outside the cluster, as by a node port. Otherwise `external_local` is moot.
    pub is_external: bool,
}

/// A `Backend` is an endpoint with the address and port at which it serves this port.
pub fn select(backends: &[Backend], policies: Policies, here: &Locality) -> Selection {
    let Policies { internal_local, external_local, is_external } = policies;
    let mut selection = Selection {
        has_any: backends.iter().any(|backend| backend.endpoint.ready || is_draining(backend.endpoint)),
        ..Selection::default()
    };
    if !internal_local || is_external {
        selection.cluster = hinted(backends, &here.node, |endpoint| &endpoint.node_hints)
            .or_else(|| hinted(backends, &here.zone, |endpoint| &endpoint.zone_hints))
            .unwrap_or_else(|| ready_or_draining(backends, |_| true));
    }
    if internal_local || external_local && is_external {
        selection.local = ready_or_draining(backends, |endpoint| endpoint.is_on(&here.node));
    }
    selection
}

/// Returns the ready endpoints that are hinted for `place`, if any. Incomplete hints are ignored, because they are in
/// the middle of an update and following them could overload an endpoint.
fn hinted(backends: &[Backend], place: &str, hints: fn(&Endpoint) -> &[String]) -> Option<Vec<SocketAddr>> {
    if place.is_empty() || backends.iter().any(|backend| backend.endpoint.ready && hints(backend.endpoint).is_empty()) {
        return None;
    }
    let ours = matching(backends, |endpoint| endpoint.ready && hints(endpoint).iter().any(|hint| hint == place));
    (!ours.is_empty()).then_some(ours)
}

fn ready_or_draining(backends: &[Backend], is_eligible: impl Fn(&Endpoint) -> bool) -> Vec<SocketAddr> {
    let ready = matching(backends, |endpoint| endpoint.ready && is_eligible(endpoint));
    if ready.is_empty() { matching(backends, |endpoint| is_draining(endpoint) && is_eligible(endpoint)) } else { ready }
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}

pub fn matching(backends: &[Backend], is_match: impl Fn(&Endpoint) -> bool) -> Vec<SocketAddr> {
    backends.iter().filter(|backend| is_match(backend.endpoint)).map(|backend| backend.at).collect()
}
