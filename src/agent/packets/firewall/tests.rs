//! Tests of the firewall's rules and flow tracking, in IPv4 and IPv6.

mod flow_log;

use std::{net::SocketAddr, time::Duration};

use vpc_protocol::{
    access::{ICMP, PortRange, Rule, TCP, UDP},
    ip::{self, ACK, ICMPV6, RST, SYN},
};
use vpc_types::address::testing::{index, ranges};

use super::*;
use crate::packets::flows::Direction::{In, Out};

/// A firewall under test. Its member has index 2, and the peer has index 3.
struct Bench {
    firewall: Firewall,
    ranges: Ranges,
    is_ipv4: bool,
    now: Instant,
}

fn on_port(protocol: u8, port: u16) -> Rule {
    Rule { domain: None, to: None, ports: Some(PortRange { protocol, first: port, last: port }) }
}

impl Bench {
    fn both(test: impl Fn(Self)) {
        for is_ipv4 in [true, false] {
            let firewall = Firewall::new(LocalPolicy { name: "own".into(), ..LocalPolicy::default() });
            test(Self { firewall, ranges: ranges("198.19.0.0/16"), is_ipv4, now: Instant::now() });
        }
    }

    /// Sets the peer's inbound and outbound rules, and returns the resets that go to the host.
    fn allow(&mut self, access: Option<(Vec<Rule>, Vec<Rule>)>) -> Vec<Inner> {
        let (mut resets, access) = (Vec::new(), access.map(|(inbound, outbound)| Access { inbound, outbound }));
        let to_host = |packet: &[u8]| resets.extend(inner::parse(packet));
        self.firewall.admit_peer(self.ranges, index(3), PublicKey([3; 32]), "peer".into(), access, to_host);
        resets
    }

    fn tuple(&self, direction: Direction, protocol: u8, from: u16, to: u16) -> Tuple {
        let address = |at| {
            if self.is_ipv4 {
                IpAddr::V4(self.ranges.ipv4_of(index(at)).unwrap())
            } else {
                self.ranges.ipv6_of(index(at)).into()
            }
        };
        let [source, destination] = if direction == Direction::Out { [2, 3] } else { [3, 2] }.map(address);
        Tuple { source: SocketAddr::new(source, from), destination: SocketAddr::new(destination, to), protocol }
    }

    fn tcp(&self, direction: Direction, from: u16, to: u16, flags: u8) -> Vec<u8> {
        refusal::tcp(self.tuple(direction, TCP, from, to), 1000, 2000, flags)
    }

    fn packet(&self, direction: Direction, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let Tuple { source, destination, .. } = self.tuple(direction, protocol, 0, 0);
        refusal::assemble(source.ip(), destination.ip(), protocol, payload, if protocol == UDP { 6 } else { 2 })
    }

    fn udp(&self, direction: Direction, from: u16, to: u16) -> Vec<u8> {
        self.packet(direction, UDP, &[&from.to_be_bytes()[..], &to.to_be_bytes(), &[0, 32], &[0; 26]].concat())
    }

    fn echo(&self, direction: Direction, is_request: bool) -> Vec<u8> {
        let (protocol, kinds) = if self.is_ipv4 { (ICMP, [0, 8]) } else { (ICMPV6, [129, 128]) };
        self.packet(direction, protocol, &[kinds[usize::from(is_request)], 0, 0, 0, 0, 9, 0, 1])
    }

    /// Returns the fragment of `packet` that starts at `offset` in its payload.
    fn fragment(&self, packet: &[u8], id: u8, offset: usize, length: usize) -> Vec<u8> {
        let (header, payload) = packet.split_at(if self.is_ipv4 { 20 } else { 40 });
        let mut header = header.to_vec();
        if self.is_ipv4 {
            header[4..8].copy_from_slice(&[0, id, 0x20, (offset / 8) as u8]);
        } else {
            let next = std::mem::replace(&mut header[6], 44);
            header.extend([next, 0, 0, offset as u8 | 1, 0, 0, 0, id]);
        }
        [&header, &payload[offset..][..length]].concat()
    }

    fn check(&mut self, packet: &[u8]) -> Result<(), Refused> {
        let is_ours = ip::addresses(packet).is_some_and(|(source, _)| self.ranges.owner_of(source) == Some(index(2)));
        self.firewall
            .check(self.ranges, index(3), if is_ours { Direction::Out } else { Direction::In }, packet, self.now)
            .map(drop)
    }

    fn passes(&mut self, packet: Vec<u8>) -> bool {
        self.check(&packet).is_ok()
    }
}

macro_rules! expect {
    ($bench:ident: $($packet:expr => $passes:expr),* $(,)?) => {$(
        let packet = $packet;
        assert_eq!($bench.passes(packet), $passes, "{}, in IPv4: {}", stringify!($packet), $bench.is_ipv4);
    )*};
}

#[test]
fn nothing_passes_before_a_peers_access_is_known_and_everything_in_an_open_network() {
    Bench::both(|mut b| {
        expect!(b: b.tcp(In, 5000, 80, SYN) => false);
        b.allow(None);
        expect!(b: b.tcp(In, 5000, 80, SYN) => true, b.echo(In, false) => true, b.packet(In, TCP, &[0; 4]) => true);
    });
}

#[test]
fn only_allowed_openings_and_their_replies_and_errors_pass() {
    Bench::both(|mut b| {
        b.allow(Some((
            vec![on_port(TCP, 80)],
            vec![
                on_port(UDP, 53),
                on_port(TCP, 443),
                Rule { domain: None, to: None, ports: Some(PortRange { protocol: ICMP, first: 0, last: u16::MAX }) },
            ],
        )));
        let error_about = |packet: Vec<u8>| refusal::of(&packet, inner::parse(&packet).unwrap()).unwrap();
        expect!(b:
            b.tcp(In, 5000, 80, SYN) => true, b.tcp(Out, 80, 5000, SYN | ACK) => true,
            b.tcp(In, 5000, 81, SYN) => false, b.udp(In, 5000, 80) => false, b.tcp(Out, 80, 5000, SYN) => false,
            b.udp(In, 53, 6000) => false, error_about(b.udp(Out, 6000, 53)) => false,
            b.udp(Out, 6000, 53) => true, b.udp(In, 53, 6000) => true, error_about(b.udp(Out, 6000, 53)) => true,
            b.udp(In, 53, 6001) => false,
            b.tcp(In, 444, 22, ACK) => false, b.tcp(In, 443, 22, SYN | ACK) => false,
            b.tcp(Out, 22, 443, SYN) => true, b.tcp(In, 443, 22, SYN) => false,
            b.echo(In, false) => false, b.echo(Out, true) => true, b.echo(In, false) => true, b.echo(In, true) => false,
        );
    });
}

#[test]
fn a_denied_opening_gets_the_answer_of_a_closed_port() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(TCP, 80)], Vec::new())));
        let answer = |b: &mut Bench, make: fn(&Bench) -> Vec<u8>| {
            b.check(&make(b)).unwrap_err().1.and_then(|answer| inner::parse(&answer))
        };
        let Some(Inner { tuple, body: Body::Tcp(reset), .. }) = answer(&mut b, |b| b.tcp(In, 5000, 22, SYN)) else {
            panic!("no reset")
        };
        assert_eq!((tuple, reset.flags, reset.ack), (b.tuple(Out, TCP, 22, 5000), RST | ACK, 1001));
        assert_eq!(answer(&mut b, |b| b.udp(In, 5000, 53)).unwrap().body, Body::Error);
        assert_eq!(answer(&mut b, |b| b.tcp(In, 5000, 22, RST)), None);
    });
}

#[test]
fn closing_a_network_ends_exactly_the_flows_that_are_no_longer_allowed() {
    Bench::both(|mut b| {
        b.allow(None);
        for port in [22, 80] {
            expect!(b: b.tcp(In, 5000, port, SYN) => true, b.tcp(Out, port, 5000, SYN | ACK) => true, b.udp(In, 5000, port) => true);
        }
        let resets = b.allow(Some((vec![on_port(TCP, 80), on_port(UDP, 80)], vec![on_port(TCP, 5000)])));
        let [Inner { tuple, body: Body::Tcp(reset), .. }] = resets[..] else { panic!("{resets:?}") };
        assert_eq!((tuple, reset.flags, reset.sequence), (b.tuple(In, TCP, 5000, 22), RST, 2000));
        expect!(b:
            b.tcp(In, 5000, 22, ACK) => false, b.tcp(Out, 22, 5000, ACK) => false, b.udp(Out, 22, 5000) => false,
            b.tcp(Out, 80, 5000, ACK) => true, b.udp(Out, 80, 5000) => true,
        );
    });
}

#[test]
fn a_connection_older_than_the_process_goes_on_whichever_end_speaks_first() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(TCP, 80)], vec![on_port(TCP, 443)])));
        expect!(b: b.tcp(In, 443, 6000, ACK) => true);
        assert_eq!(b.firewall.flows, 0);
        expect!(b: b.tcp(Out, 6000, 443, ACK) => true, b.tcp(In, 443, 6000, ACK) => true, b.tcp(Out, 80, 5000, ACK) => true);
    });
}

#[test]
fn a_fragment_passes_only_behind_an_allowed_first_one_that_it_cannot_rewrite() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(UDP, 53), on_port(TCP, 80)], Vec::new())));
        let (allowed, denied) = (b.udp(In, 5000, 53), b.udp(In, 5000, 54));
        expect!(b:
            b.fragment(&allowed, 1, 16, 16) => false,
            b.fragment(&allowed, 1, 0, 16) => true, b.fragment(&allowed, 1, 16, 16) => true,
            b.fragment(&allowed, 1, 8, 16) => false,
            b.fragment(&denied, 2, 0, 16) => false, b.fragment(&denied, 2, 16, 16) => false,
            b.fragment(&b.tcp(In, 5000, 80, SYN), 3, 0, 8) => false,
        );
    });
}

#[test]
fn options_and_extension_headers_hide_no_port_and_name_no_other_destination() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(TCP, 80)], Vec::new())));
        let with = |b: &Bench, port, kind: u8, third: u8, count: usize| {
            let mut packet = b.tcp(In, 5000, port, SYN);
            if b.is_ipv4 {
                packet[0] += 2;
                packet.splice(20..20, [1, kind, 7, 4, 0, 0, 0, 0]);
            }
            for _ in 0..if b.is_ipv4 { 0 } else { count } {
                let next = std::mem::replace(&mut packet[6], kind);
                packet.splice(40..40, [next, 0, 0, third, 0, 0, 0, 0]);
            }
            packet
        };
        if b.is_ipv4 {
            expect!(b: with(&b, 80, 7, 0, 1) => true, with(&b, 22, 7, 0, 1) => false, with(&b, 80, 131, 0, 1) => false);
            return;
        }
        for kind in [0, 43, 44, 51, 60] {
            expect!(b: with(&b, 80, kind, 0, 1) => true, with(&b, 22, kind, 0, 1) => false);
        }
        expect!(b: with(&b, 80, 43, 1, 1) => false, with(&b, 80, 44, 0, 2) => false, with(&b, 80, 60, 0, 9) => false);
    });
}

#[test]
fn a_node_opens_only_what_is_published_and_takes_nothing() {
    Bench::both(|mut b| {
        b.allow(None);
        let published: Published = [(b.tuple(Out, TCP, 0, 0).destination.ip(), (TCP, 80))].into();
        b.firewall.publish(b.ranges, published.clone(), &Published::new(), |_| {});
        expect!(b:
            b.tcp(Out, 5000, 80, SYN) => true, b.tcp(In, 80, 5000, SYN | ACK) => true,
            b.tcp(Out, 5000, 22, SYN) => false, b.udp(Out, 5000, 80) => false, b.tcp(In, 80, 10250, SYN) => false,
        );
        b.firewall.publish(b.ranges, Published::new(), &Published::new(), |_| {});
        expect!(b: b.tcp(Out, 5000, 80, ACK) => true, b.tcp(Out, 5001, 80, SYN) => false);
        let mut resets = 0;
        b.firewall.publish(b.ranges, Published::new(), &published, |_| resets += 1);
        assert_eq!(resets, 1);
        let reset = refusal::reset(b.tuple(In, TCP, 80, 5000), 2000);
        assert_eq!(b.check(&b.tcp(Out, 5000, 80, ACK)), Err(Refused(DropReason::Denied, Some(reset))));
        assert_eq!(b.check(&b.tcp(Out, 5002, 80, ACK)), Err(Refused(DropReason::NotPublished, None)));
    });
}

/// Returns a packet check for a router of 0.0.0.0/0 and 10.1.0.0/16 that has 198.51.100.0/24 on-link.
fn router(inbound: Option<Vec<Rule>>, subnets_may_call: bool) -> impl FnMut(Direction, &str, u8) -> bool {
    let [routes, on_link] = [&["0.0.0.0/0", "10.1.0.0/16"][..], &["198.51.100.0/24"]]
        .map(|all| all.iter().map(|one| one.parse().unwrap()).collect());
    let firewall = Firewall::new(LocalPolicy { routes, on_link, subnets_may_call, ..LocalPolicy::default() });
    let mut b = Bench { firewall, ranges: ranges("198.19.0.0/16"), is_ipv4: true, now: Instant::now() };
    b.allow(inbound.map(|inbound| (inbound, Vec::new())));
    move |direction, host, flags| {
        let tuple =
            Tuple { source: host.parse().unwrap(), destination: "198.19.0.3:5000".parse().unwrap(), protocol: TCP };
        let packet = refusal::tcp(if direction == Out { tuple } else { tuple.reversed() }, 0, 0, flags);
        b.firewall.check(b.ranges, index(3), direction, &packet, b.now).is_ok()
    }
}

#[test]
fn hosts_behind_a_router_only_answer_unless_it_does_not_masquerade() {
    for subnets_may_call in [false, true] {
        let mut passes = router(None, subnets_may_call);
        assert_eq!([passes(Out, "10.1.0.1:80", SYN), passes(Out, "192.0.2.1:80", SYN)], [subnets_may_call, false]);
        for host in ["10.1.0.1:81", "192.0.2.1:81"] {
            assert!(passes(In, host, SYN) && passes(Out, host, SYN | ACK), "{host}");
        }
    }
}

#[test]
fn a_default_route_leads_to_no_lan_and_any_rule_for_it_allows_dns() {
    let https = Rule { domain: None, to: "0.0.0.0/0".parse().ok(), ..on_port(TCP, 443) };
    for inbound in [None, Some(vec![https])] {
        let (is_open, mut passes) = (inbound.is_none(), router(inbound, false));
        let hosts = ["192.0.2.1:443", "192.0.0.53:53", "198.51.100.1:443", "10.2.0.1:443", "10.1.0.1:443"];
        assert_eq!(hosts.map(|host| passes(In, host, SYN)), [true, true, false, false, is_open]);
    }
}

#[test]
fn the_table_is_bounded_and_empties() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(UDP, 1), on_port(UDP, 2)], Vec::new())));
        let opened = (0..=u16::MAX).filter(|port| b.passes(b.udp(In, *port, 1))).count();
        assert_eq!(
            (opened, b.check(&b.udp(In, 1, 2))),
            (MAX_FLOWS_PER_PEER, Err(Refused(DropReason::TooManyFlows, None)))
        );
        b.firewall.expire(b.now + Duration::from_secs(600), |_| false);
        assert_eq!((b.firewall.flows, b.firewall.peer_states.len()), (0, 0));
    });
}

#[test]
fn the_limit_on_flows_is_for_all_threads_together() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(UDP, 1)], Vec::new())));
        let others = MAX_FLOWS - 100;
        b.firewall.local_policy.clone().all_flows.fetch_add(others, Relaxed);
        assert_eq!((0..1000).filter(|port| b.passes(b.udp(In, *port, 1))).count(), 100);
        b.firewall.expire(b.now + Duration::from_secs(600), |_| false);
        assert_eq!(b.firewall.local_policy.all_flows.load(Relaxed), others);
    });
}

#[test]
fn no_bytes_make_it_panic() {
    Bench::both(|mut b| {
        b.allow(Some((vec![on_port(TCP, 80)], Vec::new())));
        let mut random = fastrand::Rng::with_seed(1);
        let udp = b.udp(Out, 1, 2);
        let samples = [
            b.tcp(In, 1, 80, SYN),
            b.fragment(&udp, 1, 0, 16),
            refusal::of(&udp, inner::parse(&udp).unwrap()).unwrap(),
        ];
        for _ in 0..50_000 {
            let mut packet = samples[random.usize(..samples.len())].clone();
            for _ in 0..3 {
                let at = random.usize(..packet.len());
                packet[at] = [0, 1, 43, 44, 51, 60, 0x4f, random.u8(..)][random.usize(..8)];
            }
            packet.truncate(random.usize(..2 * packet.len()));
            if let Err(Refused(_, Some(answer))) = b.check(&packet) {
                assert!(ip::addresses(&answer) == ip::addresses(&packet).map(|(from, to)| (to, from)));
            }
        }
    });
}
