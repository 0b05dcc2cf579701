//! Tests of the switch's address binding and forwarding.

use vpc_protocol::{
    datagram::{Binding, Cookie},
    path_monitor::Pace,
};
use vpc_types::address::testing::index;

use super::*;

fn key() -> MacKey {
    MacKey::new(&[7; 32])
}

fn path(port: u16) -> Path {
    Path { remote: ([192, 0, 2, 1], port).into(), local: None }
}

fn send(switch: &mut Switch, port: u16, datagram: &mut [u8]) -> Result<Next, DropReason> {
    let mut verdicts = Vec::new();
    switch.route(Source::Udp(path(port)), datagram, datagram.len(), &mut verdicts);
    match verdicts[0].1 {
        Ok(Next::Settle(from)) => switch.settle(from, datagram, Instant::now()),
        verdict => verdict,
    }
}

fn to(port: u16) -> Result<Next, DropReason> {
    Ok(Next::Member(path(port)))
}

fn bind(switch: &mut Switch, port: u16, session: u32, counter: u64, cookie: Cookie) -> Result<Binding, DropReason> {
    let mut datagram = Binding { kind: Type::Bind, session, counter, cookie }.seal(&key());
    assert_eq!(send(switch, port, &mut datagram)?, Next::Member(path(port)));
    Ok(Binding::open(&datagram, &key()).unwrap())
}

fn member(switch: &mut Switch, network: &str, at: u32, port: u16) -> u32 {
    let session = switch.open(NetworkTag::of(network), index(at), key());
    let challenge = bind(switch, port, session, 1, Cookie::default()).unwrap();
    assert_eq!(challenge.kind, Type::Challenge);
    assert_eq!(bind(switch, port, session, 2, challenge.cookie).unwrap().kind, Type::Bound);
    session
}

fn data(session: u32, to: u32) -> [u8; 20] {
    let mut datagram = [9; 20];
    Header { source: index(999), ..Header::new(Type::Data, index(to), session) }.write(&mut datagram);
    datagram
}

#[test]
fn the_sender_comes_from_the_binding_and_the_receiver_from_the_senders_network() {
    let mut switch = Switch::default();
    let (sender, receiver) = (member(&mut switch, "red", 2, 100), member(&mut switch, "red", 3, 101));
    member(&mut switch, "blue", 3, 102);
    member(&mut switch, "blue", 4, 103);
    let mut datagram = data(sender, 3);
    assert_eq!(send(&mut switch, 100, &mut datagram), to(101));
    assert_eq!(
        Header::parse(&datagram),
        Some(Header { source: index(2), ..Header::new(Type::Data, index(3), receiver) })
    );
    assert_eq!(send(&mut switch, 100, &mut data(sender, 4)), Err(DropReason::UnknownDestination));
    assert_eq!(send(&mut switch, 102, &mut data(sender, 3)), Err(DropReason::UnboundSender));
    switch.close(NetworkTag::of("red"), index(2));
    assert_eq!(send(&mut switch, 100, &mut data(sender, 3)), Err(DropReason::UnknownSession));
}

#[test]
fn a_binding_moves_only_by_a_fresh_round_trip_from_the_new_address() {
    let mut switch = Switch::default();
    let session = member(&mut switch, "red", 2, 100);
    let old_cookie = switch.cookie_key.tag(format!("{session} {}", path(100).remote).as_bytes());
    assert_eq!(bind(&mut switch, 200, session, 2, old_cookie), Err(DropReason::ReplayedBinding));
    let challenge = bind(&mut switch, 200, session, 3, old_cookie).unwrap();
    assert_eq!(send(&mut switch, 200, &mut data(session, 2)), Err(DropReason::UnboundSender));
    assert_eq!(bind(&mut switch, 200, session, 4, challenge.cookie).unwrap().kind, Type::Bound);
    assert_eq!(send(&mut switch, 200, &mut data(session, 2)), to(200));
    assert_eq!(bind(&mut switch, 100, session, 2, old_cookie), Err(DropReason::ReplayedBinding));
}

#[test]
fn a_datagram_crosses_one_proved_link_and_no_second() {
    let (mut near, mut far, red) = (Switch::default(), Switch::default(), NetworkTag::of("red"));
    let (sender, receiver) = (member(&mut near, "red", 2, 100), member(&mut far, "red", 3, 101));
    let link = near
        .add_link(Binder::new(far.open_for_relay(key(), None), key(), vec![path(2).remote], Instant::now()), LAST_HOP);
    near.redirect(red, index(3), vec![(link, receiver)]);
    assert_eq!(send(&mut near, 100, &mut data(sender, 3)), Err(DropReason::NoLink));

    let (_, mut probe) = near.link(link).unwrap().probes(Instant::now(), Pace::Busy)[0];
    for expected in [Next::Relay(path(2)), Next::Nobody] {
        assert_eq!(send(&mut far, 1, &mut probe), Ok(Next::Relay(path(1))));
        assert_eq!(send(&mut near, 2, &mut probe), Ok(expected));
    }
    let mut datagram = data(sender, 3);
    assert_eq!(send(&mut near, 100, &mut datagram), Ok(Next::Relay(path(2))));
    assert_eq!(send(&mut far, 101, &mut datagram), Err(DropReason::UnboundSender), "a member cannot pass for a relay");
    far.redirect(red, index(3), vec![(7, 7)]);
    assert_eq!(send(&mut far, 1, &mut datagram), to(101));
    assert_eq!(Header::parse(&datagram).unwrap().source, index(2));

    let silent = near.add_link(Binder::new(9, key(), vec![path(3).remote], Instant::now()), LAST_HOP);
    near.redirect(red, index(3), vec![(silent, 9), (link, receiver)]);
    assert_eq!(send(&mut near, 100, &mut data(sender, 3)), Ok(Next::Relay(path(2))), "the receiver's spare");
}

#[test]
fn a_mixed_run_is_split_by_destination_without_allocating() {
    let mut switch = Switch::default();
    let [sender, ..] = [2, 3, 4].map(|at| member(&mut switch, "red", at, 100 + at as u16));
    let mut run = [3, 3, 9, 4].map(|to| data(sender, to)).concat();
    let mut verdicts = Vec::with_capacity(4);
    assert_eq!(
        allocation_counter::measure(|| switch.route(Source::Udp(path(102)), &mut run, 20, &mut verdicts)).count_total,
        0
    );
    assert_eq!(verdicts, [(0..40, to(103)), (40..60, Err(DropReason::UnknownDestination)), (60..80, to(104))]);
}

#[test]
fn an_echo_of_the_one_size_is_answered_in_place_and_its_answer_is_not() {
    let (mut switch, mut datagram) = (Switch::default(), [9; ECHO_BYTES + 1]);
    Header::new(Type::Echo, Index::NONE, 0).write(&mut datagram);
    for length in [HEADER_BYTES, ECHO_BYTES + 1] {
        assert_eq!(send(&mut switch, 100, &mut datagram[..length]), Err(DropReason::Malformed));
    }
    assert_eq!(send(&mut switch, 100, &mut datagram[..ECHO_BYTES]), to(100));
    assert_eq!((Header::parse(&datagram).unwrap().kind, datagram[HEADER_BYTES]), (Type::Echoed, 9));
    assert_eq!(send(&mut switch, 100, &mut datagram[..ECHO_BYTES]), Err(DropReason::Malformed));
}
