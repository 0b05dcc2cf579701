//! Implements `kubectl vpc doctor`, which checks an installation without changing it.

mod expiry;
mod install;
mod permissions;
mod placement;
mod pods;
mod relays;
pub mod resources;

use serde::Serialize;
use vpc_command_line::output::{Line, Mark, Report, count};
use vpc_k8s::objects::ApiError;

use super::{
    liveness::{self, Leader, Proof},
    session::Session,
    snapshot::Snapshot,
};

#[derive(Serialize)]
pub struct Diagnosis {
    namespace: String,
    healthy: bool,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    topic: &'static str,
    outcome: Outcome,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    /// Something needs attention or could not be checked. A warning does not affect the exit code.
    Warning,
    Failed,
}

/// Builds the check results that are shown under one heading.
#[derive(Clone, Copy)]
struct Topic(&'static str);

pub async fn run(session: &Session) -> anyhow::Result<bool> {
    let diagnosis = diagnose(session).await;
    session.print(&diagnosis).map(|()| diagnosis.healthy)
}

pub async fn diagnose(session: &Session) -> Diagnosis {
    let (cluster, namespace) = (&session.cluster, session.namespace().await);
    let mut checks = match install::check(cluster).await {
        Ok(checks) => checks,
        Err(error) => {
            let check = Topic("API").failed(error.to_string(), "see that `kubectl version` reaches the same cluster");
            return Diagnosis { namespace, healthy: false, checks: vec![check] };
        }
    };
    let of_objects = async {
        let (snapshot, (liveness, leader)) =
            tokio::join!(Snapshot::read(cluster), liveness::observe(cluster, &namespace, Proof::Renewal));
        let mut checks = vec![of_leader(leader, &namespace)];
        let snapshot = snapshot.map(|snapshot| snapshot.with(liveness));
        match &snapshot {
            Ok(snapshot) => {
                let (pods, relays) = tokio::join!(
                    pods::check(cluster, &namespace, snapshot),
                    relays::check(cluster, &namespace, snapshot)
                );
                checks.extend(pods.into_iter().chain(relays).chain(resources::check(snapshot)));
            }
            Err(error) => checks.push(
                relays::TOPIC.failed(format!("cannot be checked: {error}"), "mend the CRDs and permissions first"),
            ),
        }
        checks.extend(expiry::check(cluster, &namespace, &snapshot.unwrap_or_default().tunnel_nodes).await);
        checks
    };
    let (permissions, of_objects) = tokio::join!(permissions::check(cluster, &namespace), of_objects);
    checks.extend(permissions.into_iter().chain(of_objects));
    let healthy = checks.iter().all(|check| check.outcome != Outcome::Failed);
    Diagnosis { namespace, healthy, checks }
}

fn of_leader(leader: Result<Leader, ApiError>, namespace: &str) -> Check {
    let topic = Topic("leader");
    match leader {
        Ok(Leader::Leads(holder)) => topic.passed(format!("{holder} leads, and renews its Lease")),
        Ok(Leader::Absent(cause)) => topic.failed(cause, liveness::manager_cure(namespace)),
        Err(error) => topic.unchecked("the leader's Lease", &error),
    }
}

impl Topic {
    fn passed(self, message: impl Into<String>) -> Check {
        Check { topic: self.0, outcome: Outcome::Passed, message: message.into(), cure: None }
    }

    fn warning(self, message: impl Into<String>, cure: impl Into<String>) -> Check {
        Check { outcome: Outcome::Warning, cure: Some(cure.into()), ..self.passed(message) }
    }

    fn failed(self, message: impl Into<String>, cure: impl Into<String>) -> Check {
        Check { outcome: Outcome::Failed, ..self.warning(message, cure) }
    }

    /// Builds a failure from a condition's message, whose text after the last colon is the fix.
    fn failed_by(self, subject: &str, message: &str) -> Check {
        let (cause, cure) = message.rsplit_once(": ").unwrap_or((message, "see its conditions and Events"));
        self.failed(format!("{subject}: {cause}"), cure)
    }

    /// Reports a check that could not run. Missing permission is only a warning, since the installation may be fine.
    fn unchecked(self, what: &str, error: &ApiError) -> Check {
        let message = format!("cannot check {what}: {error}");
        match error {
            ApiError::Unreachable(_) => self.failed(message, "run this again once the API server answers"),
            _ => self.warning(message, "run this as a cluster administrator"),
        }
    }
}

impl Report for Diagnosis {
    fn lines(&self) -> Vec<Line> {
        let line = |check: &Check| {
            let mark = if check.outcome == Outcome::Warning {
                Mark::Doubtful
            } else {
                Mark::of(check.outcome == Outcome::Passed)
            };
            Line::marked(mark, &check.message).with(check.cure.iter().map(|cure| Line::new(format!("cure: {cure}"))))
        };
        let topics = self
            .checks
            .chunk_by(|a, b| a.topic == b.topic)
            .map(|checks| Line::new(checks[0].topic).with(checks.iter().map(line)));
        let total = |outcome| self.checks.iter().filter(|check| check.outcome == outcome).count();
        let (failures, warnings) =
            (count(total(Outcome::Failed), "failure"), count(total(Outcome::Warning), "warning"));
        topics
            .chain([Line::marked(
                Mark::of(self.healthy),
                format!("{failures} and {warnings} in namespace {}", self.namespace),
            )])
            .collect()
    }
}
