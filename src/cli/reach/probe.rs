//! Asks a member to make test connections. The request travels through the member's Tunnel object and its relay, so the
//! plugin needs no route to the member, and the API server authorizes the request.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Context, ensure};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep};
use vpc_api::tunnel::Tunnel;
use vpc_k8s::{Cluster, random_suffix};
use vpc_types::probe::{self, ANNOTATION_PREFIX, BUSY, CONNECTED, NOT_ROUTED, ProbeResult, REFUSED, TIMED_OUT};

use crate::{member::MemberSummary, snapshot::Snapshot};

/// This must exceed the agent's own timeout, which is 4 s for each of two addresses.
const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Probes the targets from the member. Each target lists the addresses of one server, to be tried in order.
pub async fn run(
    cluster: &Cluster,
    snapshot: &Snapshot,
    from: &MemberSummary,
    targets: &[Vec<SocketAddr>],
) -> anyhow::Result<Vec<ProbeResult>> {
    let is_served = |tunnel: &&Tunnel| {
        snapshot.relays.iter().any(|relay| relay.is_ready() && Some(relay.name_any().as_str()) == tunnel.relay())
    };
    let (tunnel, tunnels) = (from.tunnels.iter().find(is_served).unwrap_or(&from.tunnels[0]), cluster.all::<Tunnel>());
    let batch = format!("{}-{}", Timestamp::now().as_second(), random_suffix());
    let annotate = async |value: &dyn Fn(&[SocketAddr]) -> Option<String>| {
        let entry = |(place, to): (usize, &Vec<_>)| (format!("{ANNOTATION_PREFIX}{batch}-{place}"), value(to));
        let annotations: BTreeMap<_, _> = targets.iter().enumerate().map(entry).collect();
        tunnels.patch_any_version(&tunnel.metadata, json!({"metadata": {"annotations": annotations}})).await
    };
    annotate(&|to| Some(probe::encode(to))).await.context("cannot ask for a probe")?;
    let answered = async {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let current = tunnels.get(&tunnel.name_any()).await?.and_then(|tunnel| tunnel.0.ok());
            let current = current.with_context(|| format!("{} has left its relay meanwhile: try again", from.name))?;
            let mut results = current.status.unwrap_or_default().probes;
            results.retain(|result| result.id.starts_with(&batch));
            if results.len() == targets.len() {
                return Ok(results);
            }
            ensure!(
                Instant::now() < deadline,
                "{} has not answered within {TIMEOUT:?}: see that it and relay {} run, and that they and the CRDs are of this release",
                from.name,
                tunnel.relay().unwrap_or_default()
            );
            sleep(POLL_INTERVAL).await;
        }
    };
    let results = answered.await;
    // A failed cleanup is harmless: a leftover annotation is not probed again, and is deleted with the Tunnel.
    annotate(&|_| None).await.ok();
    results
}

pub fn explain(ProbeResult { outcome, address, micros, .. }: &ProbeResult) -> String {
    let what = match outcome.as_str() {
        CONNECTED => return format!("connected to {address} in {:.2} ms", f64::from(*micros) / 1000.0),
        REFUSED => "refused, so nothing listens there, or a policy or a firewall rejects it",
        TIMED_OUT => "no answer, so a firewall drops it, or the other end is cut off",
        NOT_ROUTED => "the member does not send that address into the network: see `vpc-dataplane status` there",
        BUSY => "the member is busy with other probes: try again",
        _ => "the member has no way there: see `vpc-dataplane status` there",
    };
    format!("no connection to {address}: {what}")
}
