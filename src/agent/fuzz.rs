//! Fuzz targets for the inputs that only an agent parses.

use vpc_types::fuzz::{Target, texts};

use super::{dns, health::Check, packets, pod, userspace};

pub const TARGETS: &[&[Target]] = &[OWN, dns::fuzz::TARGETS, packets::fuzz::TARGETS, userspace::fuzz::TARGETS];

const OWN: &[Target] = &[
    Target { name: "health_check", check: health_check, examples: || texts(&["http://[::1]/a?b", "tcp://db:5432"]) },
    Target { name: "pod_labels", check: pod_labels, examples: || texts(&["app=\"web\"\nx.io/tier=\"\""]) },
];

/// Checks that an accepted URL has no line break, which would end the HTTP request line.
fn health_check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    text.parse::<Check>().inspect(|_| assert!(!text.trim().contains(['\r', '\n']))).is_ok()
}

fn pod_labels(input: &[u8]) -> bool {
    let Ok(labels) = pod::parse(&String::from_utf8_lossy(input)) else { return false };
    assert!(input.len() <= 32 << 10);
    let written: String = labels.iter().map(|(key, value)| format!("{key}=\"{value}\"\n")).collect();
    assert!(written.len() > 32 << 10 || pod::parse(&written).unwrap() == labels);
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS.iter().copied().flatten());
}
