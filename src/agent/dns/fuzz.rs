//! The fuzz target for DNS queries.

use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType};
use vpc_types::fuzz::Target;

use super::message::{MAX_UDP_BYTES, Request, Transport};

pub const TARGETS: &[Target] = &[Target { name: "dns", check: query, examples: queries }];

fn queries() -> Vec<Vec<u8>> {
    let question = b"\x03Web\x03red\x03vpc\x08internal\0";
    let edns = [0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0];
    vec![
        [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], question, &[0, 1, 0, 1]].concat(),
        [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 1][..], question, &[0, 255, 0, 1], &edns].concat(),
    ]
}

/// Checks that every query gets a reply that its client can parse, that fits the client's size limit, and that no
/// server would take for a query.
fn query(input: &[u8]) -> bool {
    let Some(request) = Request::parse(input, Transport::Udp) else { return false };
    let reply = match request.name() {
        Ok(name) => {
            assert_eq!(name.split('.').count(), request.message.queries[0].name.iter().count().max(1));
            let addresses = (0..input[1] % 100).map(|host| IpAddr::from([198, 19, 0, host])).collect();
            request.authoritative(Some(addresses), "red.vpc.internal")
        }
        Err(code) => request.failure(code),
    };
    let bytes = request.encode(reply, usize::MAX).unwrap();
    assert!(bytes.len() <= if request.message.edns.is_some() { MAX_UDP_BYTES.into() } else { 512 });
    assert_eq!(bytes[..2], input[..2]);
    assert_eq!(Message::from_vec(&bytes).unwrap().metadata.message_type, MessageType::Response);
    assert!(Request::parse(&bytes, Transport::Udp).is_none());
    true
}
