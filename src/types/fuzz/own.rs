//! The fuzz check of the addresses, names and keys that users type.

use std::net::IpAddr;

use super::{Target, reads_back, texts};
use crate::{
    address::{NetworkPrefix, Overlay, parse_route},
    key::PublicKey,
    labels,
    names::{self, HostPort},
};

pub const TARGETS: &[Target] = &[Target { name: "address", check: address, examples: || texts(ADDRESSES) }];

const ADDRESSES: &[&str] = &[
    "Relay.example.com.:6081",
    "[2001:db8::1]:6081",
    "fd61:706f:7879::/48",
    "fd61:706f:7879:0:100::/72",
    "10.1.0.0/16",
    "vpc.internal.",
    "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=",
];

fn address(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    if let Ok(address) = text.parse::<HostPort>() {
        let (host, port) = address.parts();
        assert!(port > 0 && (host.parse::<IpAddr>().is_ok() || names::is_dns_name(host.trim_end_matches('.'))));
        // The address goes into URLs and HTTP headers unchanged, so its port must be in canonical form.
        assert!(address.as_str().ends_with(&format!(":{port}")));
    }
    assert!(names::label_from_hostname(text).is_none_or(|label| names::is_dns_label(&label)));
    assert!(!names::is_dns_name(text) || labels::check_value(&names::shorten(text)).is_ok());
    let longest = |zone: &String| format!("{0}.{0}.node.{0}.{zone}", "a".repeat(63));
    [
        reads_back(text, HostPort::to_string),
        reads_back(text, NetworkPrefix::to_string),
        text.parse::<Overlay>().inspect(|overlay| assert_eq!(overlay.network(77).id(), 77)).is_ok(),
        parse_route(text).inspect(|route| assert_eq!(parse_route(&route.to_string()).unwrap(), route.trunc())).is_ok(),
        names::parse_zone(text).inspect(|zone| assert!(names::is_dns_name(&longest(zone)))).is_ok(),
        PublicKey::try_from(text.to_owned()).inspect(|key| assert_eq!(key.to_string(), text)).is_ok(),
    ]
    .contains(&true)
}

#[test]
fn every_parser_keeps_its_properties() {
    crate::fuzz::run_seeded(TARGETS);
}
