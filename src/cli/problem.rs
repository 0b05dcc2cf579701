//! Derives an object's health and problems from its conditions. It does no I/O.

use kube::Resource;
use serde::Serialize;
use vpc_api::condition::{self, Condition, Conditioned, FIELDS_IGNORED, NOT_LISTENING, READY};
use vpc_command_line::output::{Line, Mark};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    /// A one-word, machine-readable cause.
    pub reason: String,
    pub message: String,
}

/// A summary of an object's conditions.
#[derive(Serialize)]
pub struct Health {
    pub ready: bool,
    /// This includes problems that do not affect readiness.
    pub problems: Vec<Problem>,
}

impl Problem {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into() }
    }

    pub fn text(&self) -> String {
        format!("{}: {}", self.reason, self.message)
    }
}

impl Health {
    pub fn of(object: &(impl Conditioned + Resource)) -> Self {
        let ready = condition::find(object.conditions(), READY);
        let mut problems = Vec::new();
        if ready.is_none_or(|ready| ready.observed_generation < object.meta().generation) {
            problems.push(Problem::new(
                "Pending",
                "the manager has not seen its latest spec: if that lasts, run `kubectl vpc doctor`",
            ));
        }
        let is_bad = |condition: &&Condition| condition.holds() == (condition.kind == FIELDS_IGNORED);
        for condition in object.conditions().iter().filter(is_bad) {
            let problem = Problem::new(&condition.reason, &condition.message);
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        let is_closed = problems.iter().any(|problem| problem.reason == NOT_LISTENING);
        Self { ready: ready.is_some_and(Condition::holds) && !is_closed, problems }
    }

    pub fn unless(problems: Vec<Problem>) -> Self {
        Self { ready: problems.is_empty(), problems }
    }

    /// Formats `columns` and the first problem on one line, with any other problems below it.
    pub fn line(&self, columns: &[&str]) -> Line {
        let mark = if self.ready && !self.problems.is_empty() { Mark::Doubtful } else { Mark::of(self.ready) };
        let mut problems = self.problems.iter().map(Problem::text);
        let first = problems.next().unwrap_or_default();
        Line::columns(mark, &[columns, &[&first]].concat()).with(problems.map(Line::new))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use vpc_api::network::VPCNetwork;

    use super::*;

    #[test]
    fn each_bad_condition_shows_once_and_so_does_an_outdated_status() {
        let reasons = |conditions: Value| {
            let network = json!({"metadata": {"generation": 2}, "spec": {}, "status": {"conditions": conditions}});
            Health::of(&from_value::<VPCNetwork>(network).unwrap())
                .problems
                .into_iter()
                .map(|problem| problem.reason)
                .collect::<Vec<_>>()
        };
        let condition = |kind, status, reason, seen| json!({"type": kind, "status": status, "reason": reason, "observedGeneration": seen});
        assert_eq!(reasons(json!([])), ["Pending"]);
        assert_eq!(reasons(json!([condition(READY, "True", "Fine", 1)])), ["Pending"]);
        assert_eq!(
            reasons(json!([condition(READY, "True", "Fine", 2), condition(FIELDS_IGNORED, "True", "A", 2)])),
            ["A"]
        );
        assert_eq!(
            reasons(json!([condition(READY, "False", "B", 2), condition("Reconciled", "False", "B", 2)])),
            ["B"]
        );
    }
}
