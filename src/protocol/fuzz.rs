//! Fuzz checks for the messages that agents and relays exchange.

use std::net::Ipv6Addr;

use serde::{Serialize, de::DeserializeOwned};
use vpc_auth::proof::MacKey;
use vpc_types::{
    address::Index,
    fuzz::{Target, index, texts},
};

use crate::{
    control::{ToAgent, ToRelay},
    datagram::{Binding, HEADER_BYTES, Header, MAX_DATAGRAM_BYTES, OVERHEAD_BYTES, Type},
    devices::{FromGateway, ToGateway},
    envelope::Envelope,
    link::Announcement,
    peers::{self, MAX_CANDIDATES, Message},
};

pub const TARGETS: &[Target] = &[
    Target { name: "header", check: header, examples: bindings },
    Target { name: "binding", check: binding, examples: bindings },
    Target { name: "peer_message", check: peer_message, examples: peer_messages },
    Target { name: "control", check: control, examples: || texts(CONTROL) },
    Target { name: "link", check: |input| settles::<Announcement>(input).is_some(), examples: || texts(LINK) },
    Target { name: "envelope", check: envelope, examples: envelopes },
    Target { name: "gateway_link", check: gateway_link, examples: || texts(GATEWAY_LINK) },
];

const GATEWAY_LINK: &[&str] = &[
    r#"{"type":"report","name":"a","lastHandshake":1,"sentBytes":2,"receivedBytes":3,"path":{"address":"[::1]:9","local":1}}"#,
    r#"{"type":"device","name":"a","network":"b","key":"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=","exitNode":"c"}"#,
];

fn gateway_link(input: &[u8]) -> bool {
    settles::<FromGateway>(input).is_some() | settles::<ToGateway>(input).is_some()
}

fn envelopes() -> Vec<Vec<u8>> {
    [8, 9].map(|kind| [&[0x81, kind, 1, 0, 0, 0][..], &[7; 40]].concat()).to_vec()
}

fn envelope(input: &[u8]) -> bool {
    let Some((envelope, message)) = Envelope::parse(input) else { return false };
    let mut written = vec![0; envelope.bytes()];
    envelope.write(&mut written);
    assert_eq!([&written[6..], message].concat(), input[6..]);
    true
}

fn header(input: &[u8]) -> bool {
    let Some(header) = Header::parse(input) else { return false };
    let mut written = [0; HEADER_BYTES];
    header.write(&mut written);
    assert_eq!(written, input[..HEADER_BYTES]);
    true
}

fn key() -> MacKey {
    MacKey::new(&[1; 32])
}

fn bindings() -> Vec<Vec<u8>> {
    let seal = |kind| Binding { kind, session: 7, counter: 9, cookie: [3; 16] }.seal(&key()).to_vec();
    [Type::Bind, Type::Challenge, Type::Bound].map(seal).to_vec()
}

/// Checks that a binding cannot be forged, and that even a correctly signed one opens only at the exact size.
fn binding(input: &[u8]) -> bool {
    let opened = Binding::open(input, &key());
    assert_eq!(opened.is_some(), bindings().iter().any(|genuine| genuine == input));
    let signed = [input, &key().tag(input)].concat();
    if let Some(message) = Binding::open(&signed, &key()) {
        assert_eq!(message.seal(&key())[12..40], signed[12..signed.len() - 16]);
    }
    opened.is_some()
}

fn packet_of(message: &Message) -> Vec<u8> {
    message.to_packet(Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST)
}

fn peer_messages() -> Vec<Vec<u8>> {
    let candidates = ["192.0.2.1:7", "[2001:db8::1]:9"].map(|text| text.parse().unwrap()).repeat(4);
    let offer = Message::Offer { candidates, wants_reply: true };
    [
        offer,
        Message::Ping { stamp: 1 },
        Message::Size { round: 1, bytes: 456 },
        Message::SizeSeen { round: 1, bytes: 1472 },
    ]
    .iter()
    .map(packet_of)
    .collect()
}

fn peer_message(input: &[u8]) -> bool {
    let Some(message) = Message::parse(input) else { return false };
    assert!(!matches!(&message, Message::Offer { candidates, .. } if candidates.len() > MAX_CANDIDATES));
    let packet = packet_of(&message);
    assert!(OVERHEAD_BYTES + packet.len() <= MAX_DATAGRAM_BYTES && peers::is_message(&packet));
    assert_eq!(Message::parse(&packet), Some(message));
    true
}

/// Parses a message, and checks that it is stable when it is serialised and parsed again.
fn settles<T: Serialize + DeserializeOwned>(input: &[u8]) -> Option<T> {
    let message: T = serde_json::from_slice(input).ok()?;
    let written = serde_json::to_string(&message).unwrap();
    assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(&written).unwrap()).unwrap(), written);
    Some(message)
}

fn control(input: &[u8]) -> bool {
    let (to_relay, to_agent) = (settles::<ToRelay>(input), settles::<ToAgent>(input));
    if let Some(ToAgent::Welcome(welcome)) = &to_agent {
        for own in [welcome.index, index(2)].into_iter().filter(|own| *own > Index::DNS) {
            assert!(welcome.ranges.prefixes_of(own).all(|prefix| welcome.ranges.owner_of(prefix.addr()) == Some(own)));
        }
    }
    to_relay.is_some_and(|message| !matches!(message, ToRelay::Unknown))
        || to_agent.is_some_and(|message| message != ToAgent::Unknown)
}

const CONTROL: &[&str] = &[
    r#"{"type":"join","credential":{"kind":"NetworkToken","token":"t"},"proof":"p","name":"a","labels":{"a":"b"},
        "publicKey":"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=","routes":["10.0.0.0/8"]}"#,
    r#"{"type":"state","ready":true,"terminating":false,"generation":7,"backendsVersion":1}"#,
    r#"{"type":"lookup","index":16777215}"#,
    r#"{"type":"welcome","ranges":{"ipv6":"fd61:706f:7879:0:100::/72","ipv4":"198.19.0.0/30"},"index":2,"session":1,
        "udpAddresses":["192.0.2.1:6081"]}"#,
    r#"{"type":"refused","reason":"Revoked","message":"m"}"#,
    r#"{"type":"observed","address":"[2001:db8::1]:7"}"#,
    r#"{"type":"service","name":"a","hostname":"a","vips":["::1"],"ports":[{"name":"","protocol":"TCP","port":80}]}"#,
    r#"{"type":"slice","name":"a","service":"a","endpoints":[{"address":"::1","serving":true,"terminating":false}]}"#,
    r#"{"type":"rules","inbound":[{"to":"10.0.0.0/8","ports":{"protocol":6,"first":1,"last":2}}]}"#,
];

const LINK: &[&str] = &[
    r#"{"type":"welcome","relay":"r","session":1,"bindingKey":"k","udpAddresses":["192.0.2.1:6081"]}"#,
    r#"{"type":"member","segment":1,"index":2,"session":3,"key":"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=",
        "names":["a.member"],"addresses":["::1"],"ageMillis":4,"generation":5,
        "card":{"labels":{"a":"b"},"routes":["::/0"],"ready":true}}"#,
    r#"{"type":"memberGone","segment":18446744073709551615,"index":2}"#,
];

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
