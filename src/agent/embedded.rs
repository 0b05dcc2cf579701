//! Runs a membership inside a process that has other work, so that the membership's failures do not end the process.

use std::time::Duration;

use tokio::sync::watch;
use tracing::Instrument;
use vpc_protocol::control::MemberState;
use vpc_runtime::{admin::Readiness, logging::LogOnce, metrics::Metrics, retry::Backoff, tasks::unless};

use super::{
    Config,
    membership::{Leave, Membership, Purpose},
};

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));

pub struct Embedded {
    pub config: Config,
    pub purpose: Purpose,
    pub member_state: watch::Sender<MemberState>,
    pub metrics: Metrics,
    pub readiness: Readiness,
    /// The problem that keeps the member from working fully, if there is one.
    pub failure: watch::Sender<Option<MemberFailure>>,
}

#[derive(Clone)]
pub struct MemberFailure {
    /// Whether the network's range is already in use on this host. If not, the member has failed completely.
    pub is_overlap: bool,
    pub message: String,
}

impl Embedded {
    pub fn new(config: Config, purpose: Purpose, metrics: &Metrics) -> Self {
        let (member_state, failure) = Default::default();
        Self {
            config,
            purpose,
            member_state,
            metrics: metrics.clone(),
            readiness: Readiness::waiting_for(super::control::TOPIC),
            failure,
        }
    }

    /// Runs the membership and restarts it after each failure, until `leave` says how to end.
    pub async fn keep(self, leave: watch::Receiver<Option<Leave>>) {
        let span = tracing::info_span!("member", network = self.config.network);
        let (mut backoff, mut log_once) = (RETRY, LogOnce::default());
        let attempts = async {
            while let Err(error) = self.attempt(leave.clone()).await {
                log_once.raise(&format!("{error:#}"));
                self.failure.send_replace(Some(MemberFailure { is_overlap: false, message: format!("{error:#}") }));
                let mut leave = leave.clone();
                if unless(async { drop(leave.wait_for(Option::is_some).await) }, backoff.wait()).await.is_none() {
                    return;
                }
            }
        };
        attempts.instrument(span).await;
    }

    async fn attempt(&self, leave: watch::Receiver<Option<Leave>>) -> anyhow::Result<()> {
        let (metrics, config) = (self.metrics.labelled("network", &self.config.network), self.config.clone());
        let membership = Membership::start(
            config,
            self.purpose.clone(),
            self.member_state.clone(),
            &metrics,
            self.readiness.clone(),
        )
        .await?;
        let mut overlap = membership.overlap.clone();
        let report = async {
            while overlap.changed().await.is_ok() {
                self.failure.send_replace(
                    overlap.borrow_and_update().clone().map(|message| MemberFailure { is_overlap: true, message }),
                );
            }
            std::future::pending().await
        };
        tokio::select! {
            ended = membership.run(leave) => ended,
            never = report => never,
        }
    }
}
