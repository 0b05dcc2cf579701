//! Fuzz checks for the input that userspace mode reads from peers and local programs.

use futures::FutureExt;
use hyper::{Request, header};
use vpc_types::fuzz::{Target, texts};

use super::{
    destination::Destination,
    http, socks,
    stack::{
        fragments::{self, Reassembly},
        packet::{Ack, Datagram, Ends, Packet, Segment},
    },
};

pub const TARGETS: &[Target] = &[
    Target { name: "userspace_packet", check: packet, examples: packets },
    Target { name: "socks", check: socks_request, examples: socks_requests },
    Target { name: "http_proxy", check: http_request, examples: || texts(HTTP_REQUESTS) },
];

fn udp(ends: Ends, payload: &[u8]) -> Vec<u8> {
    Datagram::new(ends, payload).to_vec()
}

fn packets() -> Vec<Vec<u8>> {
    let [ipv4, ipv6] = [["10.0.0.1:1", "10.0.0.2:2"], ["[fd00::1]:1", "[fd00::2]:2"]]
        .map(|[local, remote]| Ends { local: local.parse().unwrap(), remote: remote.parse().unwrap() });
    let ack = Ack { sequence: Default::default(), number: Default::default(), window: 9 };
    let icmp = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, 1, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1, 3, 3, 0, 0, 0, 0, 0, 0];
    let unreachable = [&icmp[..], &udp(ipv4, b"")].concat();
    let mut packets =
        vec![udp(ipv4, b"abc"), udp(ipv6, b"abc"), ack.packet(ipv4).into(), ack.packet(ipv6).into(), unreachable];
    packets.extend([ipv4, ipv6].map(|ends| fragments::split(&udp(ends, &[0; 1260]), 1).remove(1)));
    packets
}

/// Checks that every packet that parses as part of a flow can be answered, and that the answer parses too.
fn packet(input: &[u8]) -> bool {
    let segment = Segment::parse(input);
    match Packet::parse(input) {
        Packet::Udp { ends, payload } => {
            let (reversed, payload) =
                (Ends { local: ends.remote, remote: ends.local }, &payload[..payload.len().min(1232)]);
            assert_eq!(Packet::parse(&udp(reversed, payload)), Packet::Udp { ends, payload });
        }
        Packet::Tcp { ends, opens } => {
            assert!(!opens || segment.is_some_and(|segment| segment.is_syn && segment.ack.is_none()));
            let ack = Ack { sequence: Default::default(), number: Default::default(), window: 0 };
            assert_eq!(Packet::parse(&ack.packet(ends)), Packet::Tcp { ends, opens: false });
        }
        Packet::PortUnreachable(ends) => assert!(ends.local.port() > 0 && ends.remote.port() > 0),
        Packet::Fragment => {
            let mut reassembly = Reassembly::default();
            let joined = [(); 2].map(|()| reassembly.add(input, smoltcp::time::Instant::ZERO, drop));
            assert!(joined.iter().flatten().all(|(_, datagram)| datagram.len() < input.len()));
        }
        Packet::Ping | Packet::Other => return false,
    }
    true
}

/// Asserts that the destination is safe to write into a query or a log, and parses back to the same value.
fn assert_is_plain(destination: &Destination) {
    let text = destination.to_string();
    let (host, port) = text.rsplit_once(':').unwrap();
    assert!(text.len() <= 260 && text.bytes().all(|byte| byte.is_ascii_graphic()));
    assert_eq!(Destination::new(host, port.parse().unwrap()).as_ref(), Some(destination));
}

fn socks_requests() -> Vec<Vec<u8>> {
    let hosts: [&[u8]; 3] = [&[1, 10, 0, 0, 1], b"\x03\x08Web.red.", &[4; 17]];
    hosts.map(|host| [&[5, 1, 0], host, &[0, 80], b"data"].concat()).to_vec()
}

/// Checks that the parser consumes the whole request and none of the data after it.
fn socks_request(input: &[u8]) -> bool {
    let mut rest = input;
    let Ok(Ok(destination)) = socks::read_request(&mut rest).now_or_never().unwrap() else { return false };
    assert_is_plain(&destination);
    let host = match input[3] {
        1 => 4,
        4 => 16,
        _ => 1 + usize::from(input[4]),
    };
    assert_eq!(input.len() - rest.len(), 4 + host + 2);
    true
}

/// Each example has a method, a target and headers, one on each line. In production, hyper parses the request.
const HTTP_REQUESTS: &[&str] = &[
    "GET\nhttp://user:secret@Web:81/a?b\nconnection:x, upgrade\nx:1\nupgrade:websocket\nproxy-authorization:s",
    "POST\nhttp://[fd00::1]\ntransfer-encoding:chunked\ncontent-length:1\nhost:other",
    "CONNECT\nweb:443",
];

/// Checks that the server gets no proxy credential, no ambiguous body length, and the `Host` that was dialled.
fn http_request(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let mut lines = text.lines().take(100);
    let start = Request::builder().method(lines.next().unwrap_or("")).uri(lines.next().unwrap_or(""));
    let head =
        lines.filter_map(|line| line.split_once(':')).fold(start, |head, (name, value)| head.header(name, value));
    let Ok(mut request) = head.body(()) else { return false };
    let Ok(destination) = http::destination_of(request.method(), request.uri()) else { return false };
    assert_is_plain(&destination);
    if request.method() != "CONNECT" {
        http::address_to_origin(&mut request);
        let has = |name| request.headers().contains_key(name);
        assert!(request.uri().authority().is_none() && !has(header::PROXY_AUTHORIZATION));
        assert!(!(has(header::TRANSFER_ENCODING) && has(header::CONTENT_LENGTH)));
        let named = format!("http://{}/", request.headers()[header::HOST].to_str().unwrap());
        assert_eq!(http::destination_of(request.method(), &named.parse().unwrap()), Ok(destination));
    }
    true
}
