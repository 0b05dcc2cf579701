//! Tests excessive input, and input from unauthenticated senders.

use std::{
    io::ErrorKind,
    net::UdpSocket,
    process::Command,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
};

use nix::sys::signal::Signal;
use serde_json::json;
use tokio_tungstenite::tungstenite::{
    Message,
    protocol::frame::{
        Frame,
        coding::{Data, OpCode},
    },
};

use crate::harness::{
    api::{PROXY, SECRET},
    conversation::Conversation,
    host::Host,
    member::{self, DATA, Member, header},
    process::run,
    rogue::{agent_socket, index_of},
    sandbox, wait,
    world::{Credential, RELAY_ADDRESS, Role, World, secret_text},
};

/// The most memory that one member may cost its relay, in queued answers and connection buffers.
const MEMBER_BYTES: u64 = 24 << 20;

/// Runs all cases on one cluster, since each would spend most of its time starting its own.
pub fn strangers_get_no_reply_excess_is_refused_and_no_member_starves_the_others() {
    let world = World::start();
    let _manager = world.manager(&["--sidecar-image=unused", "--webhook-addr=:9443", "--xds-addr=:18000"]);
    let relay = world.relay("relay-1", &[]);
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let mut direct = red.agent_command(&b);
    direct.env("VPC_NO_DIRECT", "false");
    let agents = [red.join(&a, &[]), Role::with_admin_address("agent-b", &mut direct, b.address.into()).ready()];
    let [peer, victim] = ["a", "b"].map(|name| world.addresses_of(name)[1]);
    let conversation = Conversation::start(&a, &b, victim);

    strangers_get_no_reply(&red, &relay, (&b, &agents[1]), [peer, victim].map(index_of));
    excess_is_refused_at_once(&red, &relay);
    the_manager_refuses_excess_at_once(&world);
    let heap = relay.process.heap_bytes();
    let others_are_served = || {
        conversation.wait_for_rounds(10);
        let mut newcomer = join(&red, "newcomer", 9).unwrap();
        newcomer.send(json!({"type": "resolve", "id": 1, "name": "b.member"}));
        assert_eq!(newcomer.expect("resolved")["addresses"][1], victim.to_string());
        assert!(relay.process.heap_bytes() < heap + MEMBER_BYTES);
    };
    a_flood_over_udp_is_set_apart(&red, [&relay, &agents[1]], index_of(victim), others_are_served);
    // When the member uses the WebSocket, its relay sees that it cannot keep up, and chooses what to drop.
    b.block("udp", "6081");
    agents[1].wait_for_metric(r#"vpc_agent_paths{path="websocket"}"#, 1);
    no_member_starves_the_others(&red, &relay, index_of(victim), others_are_served);
}

/// Joins without binding a UDP socket.
fn join(credential: &Credential, name: &str, key: u8) -> Option<Member> {
    let mut member = Member::connect(credential, name, key);
    member.join().ok().map(|_| member)
}

fn sum(role: &Role, metric: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(metric)?.rsplit(' ').next()?.parse::<u64>().ok();
    role.scrape().lines().filter_map(value).sum()
}

/// Sends every type of datagram with every type of WireGuard message inside, using all that an eavesdropper could copy.
fn strangers_get_no_reply(red: &Credential, relay: &Role, (host, agent): (&Host, &Role), [peer, own]: [u32; 2]) {
    let (member, _udp) = Member::up(red, "overheard", 1);
    let stranger = UdpSocket::bind("0.0.0.0:0").unwrap();
    stranger.set_nonblocking(true).unwrap();
    let targets = [
        (RELAY_ADDRESS.parse().unwrap(), relay, "vpc_relay_dropped_packets_total"),
        (agent_socket(host), agent, "vpc_agent_dropped_packets_total"),
    ];
    for (address, role, drops) in targets {
        for kind in 0..=6 {
            let before = sum(role, drops);
            let bodies = [(0, 0), (0, 40), (1, 148), (2, 92), (3, 64), (4, 32), (4, 1312)];
            for (wireguard_type, length) in bodies {
                let mut datagram = header(kind, peer, own, member.session);
                datagram.extend([wireguard_type].into_iter().chain([0; 3]).chain([7; 1312]).take(length));
                stranger.send_to(&datagram, address).unwrap();
            }
            wait::until("all to be dropped", || sum(role, drops) >= before + bodies.len() as u64);
        }
    }
    assert_eq!(stranger.recv(&mut [0; 2048]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// Sends oversized messages but never completes them, so the refusal cannot have waited for their end.
fn excess_is_refused_at_once(red: &Credential, relay: &Role) {
    let heap = relay.process.heap_bytes();
    let assert_refused = |mut member: Member| {
        assert_eq!(member.expect("refused")["message"], "a control message is over the limit of 65536 bytes");
    };
    for length in [65_537, 1 << 30, u64::MAX >> 1] {
        let mut member = join(red, "verbose", 2).unwrap();
        member.announce(length);
        assert_refused(member);
    }
    let mut member = join(red, "piecemeal", 2).unwrap();
    let piece = |data| Message::Frame(Frame::message(vec![b' '; 30_000], OpCode::Data(data), false));
    assert!(member.try_send([Data::Text, Data::Continue, Data::Continue].map(piece)));
    assert_refused(member);

    let answer = |length| member::open(red, &format!("/{}", "x".repeat(length))).unwrap_err();
    assert!(answer(8_000).contains("404"));
    assert!(!answer(40_000).contains("404"), "a request's head of 40 kB was read to its end");
    assert!(relay.process.heap_bytes() < heap + (4 << 20));
}

/// Sends requests that each declare a greater length than they deliver.
fn the_manager_refuses_excess_at_once(world: &World) {
    let post = |url: &str, body: &[u8], flags: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--include", "--insecure", "--max-time", "60", "--data-binary"]);
        run(curl.arg(format!("@{}", sandbox::write("body", body))).args(flags).arg(url))
    };
    let answer = post("https://localhost:9443/inject", b"{", &["--header", "content-length: 4194305"]);
    assert!(answer.contains("413") && answer.contains("at most 4194304 bytes"), "{answer}");

    world.create(PROXY, "door", json!({"spec": {"networkRef": {"name": "red"}, "provider": "unmanaged"}}));
    wait::until("its credential", || world.exists(SECRET, "vpc-proxy-door"));
    let bootstrap = secret_text(&world.get(SECRET, "vpc-proxy-door"), "envoy.json");
    let token = bootstrap.split("Bearer ").nth(1).unwrap().split('"').next().unwrap();
    let headers = ["--header", "content-type: application/grpc", "--header", &format!("authorization: Bearer {token}")];
    let url = "https://localhost:18000/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources";
    wait::until("the refusal", || post(url, &[0, 0, 0x10, 0, 1], &headers).contains("limit%20is:%201048576"));
}

fn data(to: u32, session: u32) -> Vec<u8> {
    [header(DATA, 0, to, session), vec![4; 1312]].concat()
}

/// Pauses each of `readers` until it has fallen behind, to imitate a slower machine.
fn a_flood_over_udp_is_set_apart(red: &Credential, readers: [&Role; 2], victim: u32, others_are_served: impl Fn()) {
    let (flooder, udp) = Member::up(red, "flooder", 3);
    let datagram = data(victim, flooder.session);
    let burst = || (0..100).for_each(|_| drop(udp.send(&datagram)));
    for reader in readers {
        wait::until("the flood to be set apart", || {
            reader.process.signal(Signal::SIGSTOP);
            (0..10).for_each(|_| burst());
            reader.process.signal(Signal::SIGCONT);
            reader.metric("vpc_udp_heavy_senders_total") > 0
        });
    }
    while_repeating(burst, others_are_served);
}

fn no_member_starves_the_others(red: &Credential, relay: &Role, victim: u32, others_are_served: impl Fn()) {
    let frame = |to, session| Message::binary([&1328_u16.to_be_bytes()[..], &data(to, session)].concat().repeat(24));

    let (flooder, udp) = Member::up(red, "flooder", 3);
    let datagram = data(victim, flooder.session);
    while_repeating(|| (0..100).for_each(|_| drop(udp.send(&datagram))), &others_are_served);

    // The flooder reads nothing, so the relay may disconnect it. It then rejoins.
    let flood = |messages: &(dyn Fn(&Member) -> Vec<Message> + Sync)| {
        let mut flooder = join(red, "flooder", 3).unwrap();
        let burst = || {
            if !flooder.try_send(messages(&flooder)) {
                flooder = join(red, "flooder", 3).unwrap();
            }
        };
        while_repeating(burst, &others_are_served);
    };
    flood(&|flooder| vec![frame(victim, flooder.session); 4]);
    let control = [
        json!({"type": "lookup", "index": victim}),
        json!({"type": "standby"}),
        json!({"type": "use", "generation": 1}),
    ];
    flood(&|_| control.iter().cycle().take(99).map(|message| Message::text(message.to_string())).collect());

    // This member fills its connection with packets to itself, and then sends requests that need answers.
    let mut deaf = join(red, "deaf", 4).unwrap();
    deaf.send(json!({"type": "use", "generation": 1, "webSocket": true}));
    let (full, own) = (r#"vpc_relay_dropped_packets_total{reason="queue_full"}"#, frame(deaf.index, deaf.session));
    let before = relay.metric(full);
    wait::until("its queue to fill", || deaf.try_send(vec![own.clone(); 64]) && relay.metric(full) > before + 10_000);
    others_are_served();
    let mut questions = (0..).map(|id| Message::text(json!({"type": "resolve", "id": id, "name": "a"}).to_string()));
    wait::until("the relay to hang up", || !deaf.try_send(questions.by_ref().take(5000)));
    others_are_served();
}

/// Calls `burst` repeatedly, and runs `check` once the bursts are well under way.
fn while_repeating(mut burst: impl FnMut() + Send, check: impl Fn()) {
    let (stop, bursts) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                burst();
                bursts.fetch_add(1, Ordering::Relaxed);
            }
        });
        wait::until("the flood", || bursts.load(Ordering::Relaxed) >= 100);
        check();
        stop.store(true, Ordering::Relaxed);
    });
}
