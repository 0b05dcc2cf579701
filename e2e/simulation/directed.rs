//! Scenarios that are written out, each for one promise.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    faults::{Change, Fault, Incident, Setup},
    manifests,
    model::{PORTS, Policy, Target},
    network::HostId,
    scenario::SHORTEST_RESTORE,
    world::{Conversation, Destination, Layout, Outcome, Violation, World},
};

/// A scenario returns what it has measured.
pub type Directed = (&'static str, fn() -> Outcome<String>);

pub const ALL: &[Directed] = &[
    ("a_stream_moves_off_a_silent_relay_before_tcp_retransmits", silent_relay),
    ("a_long_lossy_path_causes_no_switch", long_lossy_path),
    ("members_stay_with_their_only_relay_while_it_is_slow", slow_relay),
    ("members_talk_through_a_chain_of_relays", chain),
    ("members_meet_at_the_one_relay_that_both_reach", common_relay),
    ("members_meet_although_tcp_still_joins_their_relays", tcp_only_links),
    ("a_detour_through_a_relay_without_the_api_undoes_no_revocation", stale_detour),
    ("a_write_that_a_restore_undoes_unseen_is_made_again", unseen_restore),
    ("a_member_that_restarts_with_its_clock_set_back_is_heard", clock_set_back),
    ("a_revocation_holds_though_the_members_relay_has_lost_the_api", revocation_without_api),
];

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Starts two members that use no direct path, of which the first sends to the second at this interval. `faults` is given
/// the members' hosts.
fn pair(
    relays: usize,
    credential: usize,
    interval: Duration,
    faults: impl Fn([HostId; 2]) -> Vec<Fault>,
) -> Outcome<(World, [HostId; 2])> {
    let distances = vec![Duration::from_micros(100); relays + 3];
    let layout = Layout { relays, managers: 1, networks: 1, ipv4_prefix: 24, distances, machines: vec![(0, false); 2] };
    let (mut world, members) = (World::new(layout, Rng::with_seed(1)), [relays + 1, relays + 2]);
    faults(members).into_iter().enumerate().for_each(|(id, fault)| world.begin(id, fault));
    world.run_for(seconds(1))?;
    for (host, credential) in members.into_iter().zip([credential, 2]) {
        world.change(Change::Reinstall(host, Setup { role: 0, subnet: None, credential }));
    }
    let destination = Destination::Member { host: members[1], prefers_ipv4: true };
    world.start_conversation(Conversation::new(members[0], destination, PORTS[0], 1280, interval));
    world.expect_talk(&[0], seconds(20))?;
    Ok((world, members))
}

fn require(holds: bool, members: [HostId; 2], measured: String) -> Outcome<String> {
    if holds { Ok(measured) } else { Err(Violation::of(&members, measured)) }
}

/// Linux retransmits after 200 ms and again after 600 ms, so a stream stalls for under 250 ms only if its path is back
/// before the first.
fn silent_relay() -> Outcome<String> {
    let (mut world, members) = pair(2, 0, Duration::from_millis(10), |_| Vec::new())?;
    for turn in 0..8 {
        world.run_for(seconds(2) + Duration::from_millis(turn * 7))?;
        let relay =
            world.agent(members[turn as usize % 2]).and_then(|agent| agent.relay_in_use()).expect("the pair talks");
        world.begin(0, Fault::Suspend(relay));
        world.run_for(seconds(1))?;
        world.end(0);
    }
    let longest = world.conversations[0].longest_pause;
    require(longest < Duration::from_millis(200), members, format!("the longest pause was {longest:?}"))
}

fn long_lossy_path() -> Outcome<String> {
    let impair = |host| {
        [
            Fault::Delay(host, Duration::from_millis(60)),
            Fault::Jitter(host, Duration::from_millis(30)),
            Fault::Loss(host, 0.02),
        ]
    };
    let (mut world, members) = pair(2, 0, Duration::from_millis(200), |members| members.map(impair).concat())?;
    let switches =
        |world: &World| members.iter().filter_map(|host| world.agent(*host)).map(|agent| agent.switches).sum::<u32>();
    world.run_for(seconds(5))?;
    let before = switches(&world);
    world.run_for(seconds(180))?;
    let count = switches(&world) - before;
    require(count == 0, members, format!("there were {count} switches in 180 s"))
}

/// Joining again costs a relay far more than the probes that it is late with.
fn slow_relay() -> Outcome<String> {
    let (mut world, members) = pair(1, 0, Duration::from_millis(200), |_| Vec::new())?;
    let connections = |world: &World| members.map(|host| Vec::from_iter(world.agent(host).expect("it runs").relays()));
    let before = connections(&world);
    world.begin(0, Fault::Suspend(0));
    world.run_for(seconds(8))?;
    world.end(0);
    let took = world.expect_talk(&[0], seconds(2))?;
    let has_stayed = connections(&world) == before;
    require(has_stayed, members, format!("the pair talked again after {took:?}; on the same connections: {has_stayed}"))
}

/// Each of five relays reaches only its neighbours, and each member only the relay at its end.
fn chain() -> Outcome<String> {
    let (mut world, members) = pair(5, 0, Duration::from_millis(200), |[first, last]| {
        let apart = (0..5).flat_map(|one| (one + 2..5).map(move |other| (one, other)));
        let unreached = (1..5).map(|relay| (first, relay)).chain((0..4).map(|relay| (last, relay)));
        apart.chain(unreached).map(|(one, other)| Fault::Partition(one, other)).collect()
    })?;
    // Another chain takes over when the middle relay is lost. The first fault is the one between relays 0 and 2.
    world.begin(100, Fault::PowerCut(1));
    world.end(0);
    let took = world.expect_talk(&[0], seconds(20))?;
    world.check_clean_up(members[0]).map(|()| format!("another chain took over after {took:?}"))
}

/// No relay reaches another. Each member has two near relays of its own, and both reach a far one.
fn common_relay() -> Outcome<String> {
    let (mut world, members) = pair(5, 0, Duration::from_millis(200), |[first, second]| {
        let apart = (0..5).flat_map(|one| (one + 1..5).map(move |other| (one, other)));
        let partitions = apart
            .chain([(first, 2), (first, 3), (second, 0), (second, 1)])
            .map(|(one, other)| Fault::Partition(one, other));
        partitions.chain([Fault::Delay(4, Duration::from_millis(80)), Fault::BlockedUdp(second)]).collect()
    })?;
    // The check of every delivered packet fails unless a policy reaches the pair through that relay.
    world.settle()?;
    world.change(Change::Closed(0, true));
    world.run_for(seconds(4))?;
    world.change(Change::Service(0, 0, Some(0)));
    world.change(Change::Policy(0, 0, Some(Policy { from: 0, to: Target::Service(0), port: PORTS[0] })));
    let took = world.expect_talk(&[0], seconds(3))?;
    world.run_for(seconds(1))?;
    let [client, server] = members.map(|host| world.agent(host).expect("it runs"));
    let resolved = client.resolve(&manifests::service_name(0, 0));
    require(
        server.addresses().iter().all(|own| resolved.contains(own)) && resolved.len() == 4,
        members,
        format!("the service resolves to {resolved:?}"),
    )?;
    world.check_clean_up(members[0]).map(|()| format!("the pair talked {took:?} after a policy allowed it"))
}

/// The links keep opening and closing, at different times, and each lists its members.
fn tcp_only_links() -> Outcome<String> {
    let (mut world, _) = pair(3, 0, Duration::from_millis(200), |[first, second]| {
        [(first, 1), (second, 1), (first, 2), (second, 0)].map(|(one, other)| Fault::Partition(one, other)).into()
    })?;
    world.begin(4, Fault::UdpPartition(0, 2));
    world.run_for(seconds(3))?;
    [(5, 0), (6, 2)].into_iter().for_each(|(id, relay)| world.begin(id, Fault::UdpPartition(relay, 1)));
    world.end(0);
    world.end(1);
    world.run_for(seconds(1))?;
    world.expect_talk(&[0], seconds(20)).map(|took| format!("the pair talked again after {took:?}"))
}

/// The server uses a relay that has the API, and reaches the client only at another that has lost it.
fn stale_detour() -> Outcome<String> {
    let (mut world, members) = pair(2, 0, Duration::from_millis(200), |[client, server]| {
        vec![Fault::Partition(client, 1), Fault::Partition(server, 0), Fault::Delay(0, Duration::from_millis(50))]
    })?;
    world.begin(3, Fault::Partition(0, 1));
    world.end(1);
    world.run_for(seconds(25))?;
    world.expect_talk(&[0], seconds(2))?;
    world.begin(4, Fault::ApiPartition(0));
    world.change(Change::RevokeKey(members[0]));
    let revoked = world.network.now;
    world.run_for(seconds(10))?;
    let last = world.conversations[0].last_answer.unwrap_or_default().saturating_sub(revoked);
    require(last < seconds(2), members, format!("the last answer came {last:?} after the revocation"))
}

/// The relay deletes a Tunnel, and the restore brings it back before the relay's watch has shown either.
fn unseen_restore() -> Outcome<String> {
    let (mut world, [client, server]) = pair(1, 0, Duration::from_millis(200), |_| Vec::new())?;
    world.run_for(seconds(1))?;
    world.change(Change::Backup);
    world.begin(0, Fault::WatchLag(0, seconds(30)));
    world.uninstall(server);
    world.run_for(seconds(3))?;
    world.begin(1, Fault::Restore);
    world.run_for(SHORTEST_RESTORE)?;
    [0, 1].into_iter().for_each(|fault| world.end(fault));
    world.check_clean_up(client).map(|()| "no Tunnel is left".to_owned())
}

/// After a power cut the relay keeps the old connection, so the server keeps its peer, with the time of the last handshake.
fn clock_set_back() -> Outcome<String> {
    let (mut world, [client, _]) = pair(2, 0, Duration::from_millis(200), |_| Vec::new())?;
    world.run_for(seconds(3))?;
    world.begin(0, Fault::PowerCut(client));
    world.suffer(Incident::ClockJump(client, -3600));
    world.run_for(Duration::from_millis(500))?;
    world.end(0);
    world.expect_talk(&[0], seconds(5)).map(|took| format!("the pair talked again after {took:?}"))
}

/// The client's only relay cannot see that its credential has ended, but the server's can. The check of every delivered
/// packet fails unless that is enough, also once the link between the relays has been opened anew.
fn revocation_without_api() -> Outcome<String> {
    for (credential, revocation) in
        [(0, Change::Credential(0, 0, false)), (1, Change::Credential(0, 1, false)), (0, Change::RevokeKey(3))]
    {
        let (mut world, _) = pair(2, credential, Duration::from_millis(200), |[client, server]| {
            vec![Fault::Partition(client, 1), Fault::Partition(server, 0)]
        })?;
        world.settle()?;
        world.begin(2, Fault::ApiPartition(0));
        world.change(revocation);
        world.run_for(seconds(4))?;
        world.begin(3, Fault::Crash(1));
        world.end(3);
        world.run_for(seconds(20))?;
    }
    Ok("no packet was delivered".to_owned())
}
