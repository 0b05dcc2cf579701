//! Splits a label selector into terms, and explains which of them a member fails. It does no I/O.

use vpc_api::selector::{Requirement, Selector};
use vpc_types::labels::Labels;

use super::problem::Problem;

/// One `matchLabels` entry or one expression of a selector.
pub struct Term {
    pub key: String,
    pub text: String,
    alone: Selector,
}

pub fn terms(selector: &Selector) -> Vec<Term> {
    let exact = selector.match_labels.iter().map(|(key, value)| Term {
        key: key.clone(),
        text: format!("{key}={value}"),
        alone: Selector { match_labels: [(key.clone(), value.clone())].into(), ..Selector::default() },
    });
    let expressions =
        selector.match_expressions.iter().map(|requirement @ Requirement { key, operator, values }| Term {
            key: key.clone(),
            text: match operator.as_str() {
                "Exists" => key.clone(),
                "DoesNotExist" => format!("!{key}"),
                _ => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
            },
            alone: Selector { match_expressions: vec![requirement.clone()], ..Selector::default() },
        });
    exact.chain(expressions).collect()
}

impl Term {
    pub fn mismatch(&self, labels: &Labels) -> Option<Problem> {
        let Self { key, text, alone } = self;
        (!alone.matches(labels)).then(|| match labels.get(key) {
            Some(value) => Problem::new("WrongLabel", format!("it has {key}={value}, and the selector wants {text}")),
            None => Problem::new("MissingLabel", format!("it has no label {key}, and the selector wants {text}")),
        })
    }
}
