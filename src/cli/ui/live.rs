//! Keeps the console's picture of the cluster current.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use vpc_api::network::VPCNetwork;
use vpc_k8s::Cluster;

use super::traffic::Traffic;
use crate::{
    doctor::{self, Diagnosis},
    flows::collector::Collector,
    session::Session,
    snapshot::Snapshot,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const API_INTERVAL: Duration = Duration::from_secs(2);
const API_TIMEOUT: Duration = Duration::from_secs(5);
/// The checks list every object again, and dial every relay.
const DOCTOR_INTERVAL: Duration = Duration::from_secs(60);
/// The doctor rests once no page has asked for this long.
const UNWATCHED_AFTER: Duration = Duration::from_secs(30);

pub struct Live {
    pub cluster: Cluster,
    snapshot: Mutex<Arc<Snapshot>>,
    pub outage: Mutex<Option<Outage>>,
    pub traffic: Mutex<Traffic>,
    pub checkup: Mutex<Option<Arc<Checkup>>>,
    pub checkup_wanted: Notify,
    last_asked: Mutex<Instant>,
}

#[derive(Clone, Serialize)]
pub struct Outage {
    since: Timestamp,
    message: String,
}

#[derive(Serialize)]
pub struct Checkup {
    time: Timestamp,
    #[serde(flatten)]
    diagnosis: Diagnosis,
}

impl Live {
    pub fn new(cluster: Cluster, snapshot: Snapshot) -> Self {
        let (outage, traffic, checkup, checkup_wanted) = Default::default();
        let (snapshot, last_asked) = (Mutex::new(snapshot.into()), Mutex::new(Instant::now()));
        Self { cluster, snapshot, outage, traffic, checkup, checkup_wanted, last_asked }
    }

    /// Returns the snapshot for a page's request.
    pub fn view(&self) -> Arc<Snapshot> {
        *self.last_asked.lock() = Instant::now();
        self.snapshot.lock().clone()
    }

    pub async fn follow(&self, session: &Session) -> anyhow::Error {
        let store = |snapshot: Snapshot| {
            *self.snapshot.lock() = snapshot.into();
            Ok(())
        };
        tokio::select! {
            error = Snapshot::follow(session, store) => error,
            never = self.probe_api() => match never {},
            never = self.collect_flows(session) => match never {},
            never = self.run_doctor(session) => match never {},
        }
    }

    /// Watches retry in silence, so only a request shows that the picture is out of date.
    async fn probe_api(&self) -> Infallible {
        loop {
            let problem = match timeout(API_TIMEOUT, self.cluster.all::<VPCNetwork>().try_listing()).await {
                Ok(listed) => listed.err().map(|error| error.to_string()),
                Err(_) => Some(format!("the API server has not answered within {API_TIMEOUT:?}")),
            };
            let before = self.outage.lock().take();
            if before.is_some() && problem.is_none() {
                self.checkup_wanted.notify_one();
            }
            let since = before.map_or(Timestamp::now(), |outage| outage.since);
            *self.outage.lock() = problem.map(|message| Outage { since, message });
            sleep(API_INTERVAL).await;
        }
    }

    async fn collect_flows(&self, session: &Session) -> Infallible {
        let mut collector = Collector::new(session.namespace().await);
        loop {
            let snapshot = self.snapshot.lock().clone();
            if snapshot.networks.iter().any(VPCNetwork::has_flow_logs) {
                let fetched = collector.fetch(&self.cluster, &snapshot.relays).await;
                let (events, problems) = fetched.unwrap_or_else(|error| (Vec::new(), vec![format!("{error:#}")]));
                self.traffic.lock().add(events, problems, collector.complete_since);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn run_doctor(&self, session: &Session) -> Infallible {
        loop {
            self.until_watched().await;
            let diagnosis = doctor::diagnose(session).await;
            *self.checkup.lock() = Some(Arc::new(Checkup { time: Timestamp::now(), diagnosis }));
            timeout(DOCTOR_INTERVAL, self.checkup_wanted.notified()).await.ok();
        }
    }

    async fn until_watched(&self) {
        while self.last_asked.lock().elapsed() > UNWATCHED_AFTER {
            sleep(POLL_INTERVAL).await;
        }
    }
}
