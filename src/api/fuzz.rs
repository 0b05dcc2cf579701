//! The fuzz check of label selectors.

use vpc_types::{
    fuzz::{Target, texts},
    labels::Labels,
};

use crate::selector::Selector;

pub const TARGETS: &[Target] = &[Target {
    name: "selector",
    check: selector,
    examples: || texts(&["a=b,c!=d,!e,f", "x.io/t in (a, b),u notin (c),a==b,a=c"]),
}];

/// Checks that a selector parses to the same value after it is written out.
fn selector(input: &[u8]) -> bool {
    let Ok(selector) = String::from_utf8_lossy(input).parse::<Selector>() else { return false };
    let pairs = selector.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
    let terms = selector.match_expressions.iter().map(|term| match term.operator.as_str() {
        "Exists" => term.key.clone(),
        "DoesNotExist" => format!("!{}", term.key),
        operator => format!("{} {} ({})", term.key, operator.to_lowercase(), term.values.join(",")),
    });
    assert_eq!(pairs.chain(terms).collect::<Vec<_>>().join(",").parse::<Selector>().unwrap(), selector);
    assert!(selector.match_labels.is_empty() || !selector.matches(&Labels::new()));
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
