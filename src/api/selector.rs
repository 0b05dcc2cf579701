//! Defines label selectors. Kubernetes' own type is not used because it lacks the size limits that CEL rules need.

use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use vpc_types::labels::{Labels, check_key, check_value, contains};

use super::common::rule;

/// Selects objects by their labels. Every term must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must be present with exactly these values.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("maxProperties" = 64, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    #[x_kube(validation = rule(format!("self.all(key, {})", is_key("key")), format!("each key must be {KEY_ADVICE}")))]
    #[x_kube(validation = rule(format!("self.all(key, {})", is_value("self[key]")), VALUE_MESSAGE))]
    pub match_labels: Labels,
    /// Further requirements on labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule(
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "values is required with the operators In and NotIn, and forbidden with any other"
))]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(max = 317))]
    #[x_kube(validation = rule(is_key("self"), format!("must be {KEY_ADVICE}")))]
    pub key: String,
    /// In, NotIn, Exists or DoesNotExist.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(
        "self in ['In', 'NotIn', 'Exists', 'DoesNotExist']",
        "must be In, NotIn, Exists or DoesNotExist"
    ))]
    pub operator: String,
    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 63)))]
    #[x_kube(validation = rule(format!("self.all(value, {})", is_value("value")), VALUE_MESSAGE))]
    pub values: Vec<String>,
}

const KEY_ADVICE: &str = "a label key, such as app or example.com/tier";
const VALUE_MESSAGE: &str = "each value must be a label value: at most 63 letters, digits and inner -_.";

pub(crate) fn is_key(expression: &str) -> String {
    format!("!format.qualifiedName().validate({expression}).hasValue()")
}

fn is_value(expression: &str) -> String {
    format!("!format.labelValue().validate({expression}).hasValue()")
}

impl Selector {
    /// Returns whether the selector has no terms, and so matches everything.
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// Checks that every key, value and operator is valid, and that `In` and `NotIn` have values and the others none.
    pub fn check(&self) -> anyhow::Result<()> {
        for (key, value) in &self.match_labels {
            check_key(key)?;
            check_value(value)?;
        }
        for Requirement { key, operator, values } in &self.match_expressions {
            check_key(key)?;
            values.iter().try_for_each(|value| check_value(value))?;
            match operator.as_str() {
                "In" | "NotIn" => ensure!(!values.is_empty(), "operator {operator} on {key:?} needs values"),
                "Exists" | "DoesNotExist" => {
                    ensure!(values.is_empty(), "operator {operator} on {key:?} takes no values")
                }
                _ => bail!("operator {operator:?} is not In, NotIn, Exists or DoesNotExist"),
            }
        }
        Ok(())
    }

    /// Returns whether `labels` satisfy every term. A term with an unknown operator matches nothing.
    pub fn matches(&self, labels: &Labels) -> bool {
        contains(labels, &self.match_labels)
            && self.match_expressions.iter().all(|requirement| {
                let value = labels.get(&requirement.key);
                let listed = value.is_some_and(|value| requirement.values.contains(value));
                match requirement.operator.as_str() {
                    "In" => listed,
                    "NotIn" => !listed,
                    "Exists" => value.is_some(),
                    "DoesNotExist" => value.is_none(),
                    _ => false,
                }
            })
    }
}

/// Parses the syntax of `kubectl get --selector`.
impl FromStr for Selector {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut selector = Self::default();
        let mut in_list = false;
        let terms = text.split(|c| {
            in_list = c == '(' || in_list && c != ')';
            c == ',' && !in_list
        });
        for term in terms.map(str::trim).filter(|term| !term.is_empty()) {
            match parse_term(term).with_context(|| format!("cannot read {term:?}; write it like tier in (a,b)"))? {
                ("=", key, values) if !selector.match_labels.contains_key(key) => {
                    selector.match_labels.insert(key.to_owned(), values.concat());
                }
                (operator, key, values) => selector.match_expressions.push(Requirement {
                    key: key.to_owned(),
                    operator: if operator == "=" { "In" } else { operator }.to_owned(),
                    values: values.into_iter().map(str::to_owned).collect(),
                }),
            }
        }
        selector.check()?;
        Ok(selector)
    }
}

fn parse_term(term: &str) -> Option<(&'static str, &str, Vec<&str>)> {
    if let Some((head, list)) = term.split_once('(') {
        let (key, word) = head.trim().split_once(' ')?;
        let operator = [("in", "In"), ("notin", "NotIn")].into_iter().find(|(name, _)| *name == word.trim())?.1;
        return Some((operator, key, list.strip_suffix(')')?.split(',').map(str::trim).collect()));
    }
    for (sign, operator) in [("!=", "NotIn"), ("==", "="), ("=", "=")] {
        if let Some((key, value)) = term.split_once(sign) {
            return Some((operator, key.trim(), vec![value.trim()]));
        }
    }
    Some(term.strip_prefix('!').map_or(("Exists", term, vec![]), |key| ("DoesNotExist", key.trim(), vec![])))
}

#[cfg(test)]
mod tests {
    use vpc_types::labels::from_pairs;

    use super::*;

    #[test]
    fn every_form_of_term_selects_as_in_kubectl() {
        let labels = from_pairs([("app", "web"), ("tier", "a")]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in ["", "app=web", "app == web, tier in (a, b)", "app!=db", "zone!=x", "app,!zone", "tier notin (b)"] {
            assert!(matches(text), "{text}");
        }
        for text in ["app=db", "app=db,app=web", "tier in (b,c)", "tier notin (a)", "zone", "!app", "app!=web"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["a in (b", "a among (b)", "a b", "=b", "a=b c", "a>1"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
