//! The fuzz check of the frames that carry datagrams over a WebSocket.

use futures::FutureExt;
use vpc_protocol::frame;
use vpc_types::fuzz::{Target, from_parts};

use crate::spool::Spool;

pub const TARGETS: &[Target] =
    &[Target { name: "spool", check: frame, examples: || vec![from_parts([&[1; 40][..], &[2], &[3; 300]])] }];

/// Checks that packing the parsed datagrams again gives a prefix of the frame.
fn frame(input: &[u8]) -> bool {
    let (mut frame, spool) = (input.to_vec(), Spool::default());
    let count = frame::datagrams_in(&mut frame).take_while(|datagram| spool.push(datagram)).count();
    assert!(input.starts_with(&spool.take().now_or_never().unwrap_or_default().concat()));
    count > 0
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
