//! The bounds of a credential.

use std::collections::BTreeMap;

use anyhow::ensure;
use ipnet::IpNet;

use crate::overlay::labels::{self, Labels};

/// Nothing listed means nothing allowed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub labels: Labels,
    pub allowed_labels: BTreeMap<String, Vec<String>>,
    pub allowed_routes: Vec<String>,
}

impl Grant {
    /// The labels that a member gets, if what it declares is within the grant.
    pub fn apply(&self, declared: &Labels, routes: &[String]) -> anyhow::Result<Labels> {
        labels::check_declared(&self.labels)?;
        for (key, value) in declared {
            let allowed = match self.labels.get(key) {
                Some(given) => given == value,
                None => {
                    self.allowed_labels.get(key).is_some_and(|values| values.iter().any(|v| v == value || v == "*"))
                }
            };
            ensure!(allowed, "the label {key}={value} is not allowed: leave it out, or add it to spec.allowedLabels");
        }
        for route in routes {
            let covers =
                |allowed: &String| Some(allowed.parse::<IpNet>().ok()?.contains(&route.parse::<IpNet>().ok()?));
            let allowed = self.allowed_routes.iter().filter_map(covers).any(|covered| covered);
            ensure!(allowed, "the route {route} is not allowed: leave it out, or add it to spec.allowedRoutes");
        }
        Ok(declared.clone().into_iter().chain(self.labels.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overlay::labels::from_pairs;

    #[test]
    fn a_member_gets_the_given_labels_and_may_declare_only_what_is_listed() {
        let allowed = [("tier", "a"), ("note", "*"), ("app", "*")].map(|(key, value)| (key.into(), vec![value.into()]));
        let grant = Grant {
            labels: from_pairs([("app", "web")]),
            allowed_labels: allowed.into(),
            allowed_routes: vec!["10.0.0.0/8".into()],
        };
        let given = grant.apply(&from_pairs([("tier", "a"), ("note", "x")]), &["10.1.0.0/16".into()]).unwrap();
        assert_eq!(given, from_pairs([("app", "web"), ("note", "x"), ("tier", "a")]));
        for pair in [("tier", "b"), ("app", "db"), ("other", "")] {
            assert!(grant.apply(&from_pairs([pair]), &[]).is_err(), "{pair:?}");
        }
        assert!(grant.apply(&Labels::new(), &["10.0.0.0/7".into()]).is_err());
        assert!(Grant::default().apply(&Labels::new(), &["10.0.0.0/8".into()]).is_err());
    }
}
