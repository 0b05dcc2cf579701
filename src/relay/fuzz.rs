//! Fuzz targets for the input that anybody can send to a relay.

use vpc_auth::proof::MacKey;
use vpc_platform::packets::udp::Path;
use vpc_protocol::{
    datagram::{Binding, ECHO_BYTES, HEADER_BYTES, Header, Type},
    link::NetworkTag,
};
use vpc_types::fuzz::{Target, from_parts, index, parts, texts};

use super::{
    forward::switch::{Next, Source, Switch},
    join::pods,
    peer_proxy,
};

pub const TARGETS: &[Target] = &[
    Target { name: "datagram_at_relay", check: datagrams, examples },
    Target { name: "relay_request", check: peer_proxy::fuzz::request, examples: peer_proxy::fuzz::requests },
    Target { name: "user_name", check: user, examples: || texts(&["system:serviceaccount:default:web"]) },
];

/// Checks that no two user names parse to the same ServiceAccount.
fn user(input: &[u8]) -> bool {
    let user = String::from_utf8_lossy(input);
    let Some((namespace, account)) = pods::account_of(&user) else { return false };
    assert_eq!(format!("system:serviceaccount:{namespace}:{account}"), user);
    true
}

/// The network and index of each member. A member's position in this array is also its UDP port, and stands for its
/// session in a fuzz input.
const MEMBERS: [(&str, u8); 4] = [("red", 2), ("red", 3), ("blue", 3), ("blue", 4)];

fn path(port: usize) -> Path {
    Path { remote: ([192, 0, 2, 1], port as u16).into(), local: None }
}

/// Returns seed inputs. Each part holds the sender's port, the datagram size, and a run of datagrams.
fn examples() -> Vec<Vec<u8>> {
    let part = |port: u8, kind, to, session| {
        let mut datagram = [0; 56];
        Header::new(kind, index(to), session).write(&mut datagram);
        [&[port, 56][..], &datagram, &datagram].concat()
    };
    vec![from_parts([
        part(0, Type::Data, 3, 0),
        part(9, Type::Bind, 0, 1),
        part(0, Type::Data, 4, 0),
        part(9, Type::Data, 3, 3),
        [&[9, ECHO_BYTES as u8][..], &part(9, Type::Echo, 0, 0)[2..][..ECHO_BYTES]].concat(),
    ])]
}

fn join(switch: &mut Switch, place: usize) -> u32 {
    let (key, (network, at)) = (MacKey::new(&[place as u8; 32]), MEMBERS[place]);
    let session = switch.open(NetworkTag::of(network), index(at), key.clone());
    (1..=2).fold([0; 16], |cookie, counter| {
        let mut datagram = Binding { kind: Type::Bind, session, counter, cookie }.seal(&key);
        switch.settle(path(place), &mut datagram, std::time::Instant::now()).unwrap();
        Binding::open(&datagram, &key).unwrap().cookie
    });
    session
}

/// Checks that a datagram made without a key changes no state, and gets no reply except an echo. It may be forwarded
/// only from a member's own address, with that member as its source, and within that member's network.
fn datagrams(input: &[u8]) -> bool {
    let (mut switch, mut verdicts, mut has_forwarded) = (Switch::default(), Vec::new(), false);
    let sessions = [0, 1, 2, 3].map(|place| join(&mut switch, place));
    for (&[port, size], run) in parts(input).filter_map(<[u8]>::split_first_chunk) {
        let (sender, size, mut run) = (usize::from(port), usize::from(size).max(1), run.to_vec());
        for datagram in run.chunks_mut(size).filter(|datagram| datagram.len() >= HEADER_BYTES) {
            let session = sessions[usize::from(datagram[15]) % sessions.len()];
            datagram[12..HEADER_BYTES].copy_from_slice(&session.to_be_bytes());
        }
        switch.route(Source::Udp(path(sender)), &mut run, size, &mut verdicts);
        assert_eq!(verdicts.iter().map(|(range, _)| range.len()).sum::<usize>(), run.len());
        for (range, next) in verdicts.drain(..).filter_map(|(range, verdict)| Some((range, verdict.ok()?))) {
            let to = match next {
                Next::Member(to) => to,
                Next::Device(from) => {
                    let mut passed =
                        run[range].chunks(size).map(|it| switch.devices.pass(from, it, &mut Default::default()));
                    assert!(from == path(sender) && passed.all(|result| result.is_err()), "a member acts as a gateway");
                    continue;
                }
                _ => panic!("it goes to {next:?}"),
            };
            for datagram in run[range].chunks(size) {
                let header = Header::parse(datagram).unwrap();
                if header.kind == Type::Echoed {
                    assert_eq!((to, datagram.len()), (path(sender), ECHO_BYTES));
                    continue;
                }
                let (from, receiver) = (MEMBERS[sender], usize::from(to.remote.port()));
                assert_eq!(from.0, MEMBERS[receiver].0);
                has_forwarded = true;
                assert_eq!(
                    (header.kind, header.source, header.session),
                    (Type::Data, index(from.1), sessions[receiver])
                );
            }
        }
    }
    has_forwarded
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
