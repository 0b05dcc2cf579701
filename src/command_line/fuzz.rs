//! The fuzz check of flags' values.

use std::time::Duration;

use vpc_types::{
    fuzz::{Target, reads_back, texts},
    labels,
};

use crate::{
    flags::{self, ListenAddr},
    ports::{Exposure, Forward, Protocol},
};

pub const TARGETS: &[Target] = &[Target { name: "flags", check: flag, examples: || texts(FLAGS) }];

const FLAGS: &[&str] =
    &["1m30s", "87600h", "1.5ms", ":80", "localhost:1", "[::1]:53=db.demo:5432/udp", "5432=db:1", "53/UDP", "app=web"];

fn flag(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let duration = flags::parse_duration(text).inspect(|duration| {
        assert!(duration.as_secs() <= 10 * 365 * 24 * 3600);
        assert_eq!(flags::parse_interval(text).is_ok(), *duration >= Duration::from_millis(10));
        assert_eq!(flags::parse_lifetime(text).is_ok(), *duration >= Duration::from_secs(1));
    });
    let suffix = |protocol: Protocol| format!("/{protocol:?}");
    [
        duration.is_ok(),
        reads_back(text, ListenAddr::to_string),
        reads_back(text, |it: &Forward| format!("{}={}{}", it.local, it.to, suffix(it.protocol))),
        reads_back(text, |it: &Exposure| format!("{}{}", it.port, it.only.map(suffix).unwrap_or_default())),
        labels::parse_pair(text).is_ok_and(|pair| labels::check_declared(&[pair].into()).is_ok()),
    ]
    .contains(&true)
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
