//! Detects crashed relays within seconds, and writes nothing to the API while all links work.
//!
//! A relay that cannot reach another records a suspicion on that relay's Lease. The holder clears it by renewing, and
//! so does any relay that still reaches the holder. A suspicion that nobody clears is confirmed. So a relay counts as
//! dead only when it reaches neither its peers nor a working API server. The verdict is stored in the Lease, so a
//! manager that has just become leader can act on it.

mod plan;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Resource;
use serde_json::json;
use vpc_api::lease::{RelayLease, SUSPICION, Suspicion, lease_name};
use vpc_k8s::objects::{ApiError, Readable, Result};
use vpc_runtime::logging::LogOnce;

use self::plan::{Detector, Step};
use super::outbound::Reachability;
use crate::Shared;

const TICK: Duration = Duration::from_millis(250);
/// While a suspicion is unconfirmed, the detector checks this often that the API server works.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(shared: Arc<Shared>, links: Reachability) -> anyhow::Result<()> {
    let (mut detector, mut probed, mut log_once) = (Detector::default(), Instant::now(), LogOnce::default());
    loop {
        tokio::time::sleep(TICK).await;
        if let Err(error) = round(&shared, &links, &mut detector, &mut probed).await {
            detector.note_trouble(Instant::now());
            log_once.raise(&error.to_string());
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }
}

async fn round(shared: &Shared, links: &Reachability, detector: &mut Detector, probed: &mut Instant) -> Result<()> {
    let (name, leases) = (&shared.options.name, &shared.registration.leases);
    let mut peers = Vec::new();
    if shared.registration.owns_name() {
        let with_lease = |(peer, is_reached): (String, bool)| Some((leases.get(&lease_name(&peer))?, is_reached));
        peers.extend(links.borrow().iter().cloned().filter_map(with_lease));
    }
    let peers: Vec<_> = peers.iter().filter_map(|(lease, is_reached)| Some((lease.readable()?, *is_reached))).collect();
    let is_in_doubt = |(lease, _): &(&RelayLease, bool)| lease.suspicion().is_some_and(|it| !it.confirmed);
    if probed.elapsed() >= PROBE_INTERVAL && peers.iter().any(is_in_doubt) {
        leases.api.get(&lease_name(name)).await?;
        *probed = Instant::now();
    }
    for (lease, step) in detector.steps(&peers, Instant::now()) {
        let (by, renew_time) = (name.clone(), lease.spec.renew_time.clone());
        let suspicion = Suspicion { by, renew_time, confirmed: step == Step::Confirm };
        let text = (step != Step::Clear).then(|| json!(suspicion).to_string());
        // The patch applies only to the version that was judged, so it cannot override a renewal that the watch has yet
        // to deliver.
        match leases.api.patch(lease.meta(), json!({"metadata": {"annotations": {SUSPICION: text}}})).await {
            Ok(_) | Err(ApiError::Stale) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
