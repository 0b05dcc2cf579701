//! Fuzz targets for the input that only the node role parses.

use vpc_types::{
    fuzz::{Target, texts},
    names::is_dns_name,
};

use super::{conntrack, networks, options};

const EXAMPLES: &[&str] = &["Node-A.example", "https://[::1]:6443", "10.244.1.1/16", "cali*", "vpc-system/vpc-relay"];

pub const TARGETS: &[Target] = &[
    Target { name: "node_flags", check: flag, examples: || texts(EXAMPLES) },
    Target { name: "proc_stat", check: stat, examples: || texts(&["cpu  2 0\ncpu0 1 0\nintr 5\n"]) },
];

/// Checks that each per-core row is counted and the total row is not.
fn stat(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let cores = conntrack::cores_in(&text);
    assert_eq!(conntrack::cores_in(&format!("cpu  1\ncpu7 1\n{text}")), cores + 1);
    cores > 0
}

fn flag(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    [
        options::parse_node_name(text).inspect(|name| assert!(is_dns_name(name))).is_ok(),
        options::parse_server(text).inspect(|url| assert!(url.host().is_some_and(|host| !host.is_empty()))).is_ok(),
        options::parse_range(text).inspect(|range| assert_eq!(range.addr(), range.network())).is_ok(),
        // The kernel limits interface names to 16 bytes, including the final NUL.
        options::parse_interface(text).inspect(|name| assert!(name.trim_end_matches('*').len() < 16)).is_ok(),
        networks::parse_service(text).inspect(|(space, name)| assert_eq!(format!("{space}/{name}"), text)).is_ok(),
    ]
    .contains(&true)
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
