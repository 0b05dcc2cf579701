//! Tests that a client without a credential can neither keep members out nor learn which networks exist.

use std::{
    io::{ErrorKind, Read},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tokio_tungstenite::tungstenite;

use super::{
    accounts::token_of_new_pod,
    peer_proxy::{discover, get, greeting},
};
use crate::harness::{
    api::NETWORK,
    host::Host,
    member::Member,
    sandbox, traffic, wait,
    world::{Credential, RELAY_ADDRESS, World},
};

const PLACES_PER_STAGE: usize = 1024;
/// Half of the time for which an idle connection may occupy a slot.
const NO_STALL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    BeforeTls,
    InsideTls,
    /// Half of these connections stop after the TLS handshake, and half after the WebSocket upgrade.
    BeforeTheJoin,
}

/// Opens a connection that stalls at `stop`. Each `number` connects from a different loopback address.
fn idle_connection(number: usize, stop: Stop, config: &Arc<ClientConfig>) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, number as u8, (number >> 8) as u8, 2], 0)).into()).unwrap();
    socket.connect(&RELAY_ADDRESS.parse::<SocketAddr>().unwrap().into()).unwrap();
    let mut tcp = TcpStream::from(socket);
    tcp.set_nodelay(true).unwrap();
    let tls = || ClientConnection::new(config.clone(), "relay.vpc.internal".try_into().unwrap()).unwrap();
    match stop {
        Stop::BeforeTls => {}
        Stop::InsideTls => drop(tls().write_tls(&mut tcp).unwrap()),
        Stop::BeforeTheJoin if number.is_multiple_of(2) => drop(tls().complete_io(&mut tcp).unwrap()),
        Stop::BeforeTheJoin => {
            let stream = StreamOwned::new(tls(), tcp.try_clone().unwrap());
            tungstenite::client("wss://relay.vpc.internal/v1/networks/red/connect", stream).unwrap();
        }
    }
    tcp
}

fn is_open(mut connection: &TcpStream) -> bool {
    connection.set_nonblocking(true).unwrap();
    connection.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

pub fn idle_connections_at_any_stage_and_from_any_number_of_addresses_keep_nobody_out() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (world, _manager, relay) = World::running();
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let _server = red.join(&b, &[]);
    traffic::serve_pages(&b);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(red.ca.as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "the provider that the product uses")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
    let builder = ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
    let config = Arc::new(builder.unwrap().with_root_certificates(roots).with_no_client_auth());

    let evicted = || relay.metric(r#"vpc_relay_joins_total{result="Overloaded"}"#);
    let (descriptors, mut idle) = (relay.process.descriptors(), Vec::new());
    for stop in [Stop::BeforeTls, Stop::BeforeTheJoin, Stop::InsideTls] {
        let (before, slow) = (evicted(), (stop == Stop::BeforeTls).then(|| Member::connect(&red, "slow", 2)));
        idle = (0..PLACES_PER_STAGE + 100).map(|number| idle_connection(number, stop, &config)).collect();
        let started = Instant::now();
        a.enter(|| Member::connect(&red, "newcomer", 1).join().unwrap());
        assert!(started.elapsed() < NO_STALL, "{stop:?}: a join took {:?}", started.elapsed());
        if let Some(mut slow) = slow {
            slow.join().expect("a handshake that is under way outlasts cheaper ones");
        }
        // On a slow machine the first connections have timed out by now, so more are needed to fill the stage.
        wait::until("the oldest to give way", || {
            idle.extend((0..50).map(|number| idle_connection(number, stop, &config)));
            evicted() > before
        });
        assert!(is_open(idle.last().unwrap()));
    }

    let second = world.numbered_relay(2);
    let _client = red.join(&a, &["--relay=192.0.2.1:6082"]);
    second.wait_for_metric(r#"vpc_relay_peers{state="connected"}"#, 1);
    wait::until_eq(Ok("hello from b\n".to_owned()), || a.fetch("http://b.member.red.vpc.internal/"));
    assert!(relay.process.descriptors() < descriptors + PLACES_PER_STAGE as u64 + 50);
    wait::until("the rest to time out", || !idle.iter().any(is_open));
}

/// Returns everything that a caller with this credential can see of `network`, with the network's name removed.
fn answers(trusting: &Credential, network: &str, kind: &str, token: &str) -> String {
    let caller = Credential { network: network.into(), token: token.into(), ..trusting.clone() };
    let mut challenge: Value =
        serde_json::from_str(&greeting(&caller, &format!("/v1/networks/{network}/connect"))).unwrap();
    challenge["key"].take();
    let refusals = [json!({}), json!({"capabilities": [], "routes": ["198.19.0.0/24"]})].map(|changes| {
        let mut member = Member::connect(&caller, "m", 1);
        member.request["credential"]["kind"] = json!(kind);
        json_patch::merge(&mut member.request, &changes);
        member.join().unwrap_err()
    });
    let bearer = format!("Authorization: Bearer {token}");
    let status = get(trusting, &format!("/v1/networks/{network}/connect"), &[&bearer]);
    json!([challenge, refusals, status]).to_string().replace(network, "NAME")
}

pub fn the_answers_for_a_network_that_exists_and_for_one_that_does_not_are_alike() {
    let world = World::start();
    let (mut manager, relay) = (world.manager(&[]), world.relay("relay-1", &["--network-selector=!at"]));
    let mut far = world.relay("relay-2", &["--network-selector=at=2", "--listen=:6082", "--advertise=192.0.2.1:6082"]);
    let at = |relay: &str| json!({"metadata": {"labels": {"at": relay}}});
    let pods = json!({"serviceAccounts": [{"namespace": "default", "name": "web"}]});
    let networks = [
        ("net-open", json!({})),
        ("net-closed", json!({"spec": {"defaultAction": "Deny"}})),
        ("net-tokenless", json!({"spec": {"networkToken": {"enabled": false}}})),
        ("net-far", at("2")),
        ("net-unserved", at("3")),
    ];
    networks.iter().for_each(|(name, body)| world.create(NETWORK, name, body.clone()));
    world.create(NETWORK, "own", json!({"metadata": at("2")["metadata"], "spec": pods}));
    let [own, distant, unserved] = ["own", "net-far", "net-unserved"].map(|name| world.credential(name));
    let node = world.node("vm", "own", json!({}));
    world.cluster.kubectl(&["create", "serviceaccount", "web"]);
    let pod = token_of_new_pod(&world, "web", "vpc.apoxy.dev");
    manager.process.terminate();
    world.create(NETWORK, "net-unready", json!({}));

    // A caller with a valid credential is proxied to another relay, or is told the real reason for the refusal.
    let join = |credential: &Credential, kind: &str| {
        let mut member = Member::connect(credential, "m", 1);
        member.request["credential"]["kind"] = json!(kind);
        member.join().err().unwrap_or_default().0
    };
    wait::until_eq("", || join(&distant, "NetworkToken"));
    wait::until_eq("", || join(&Credential { token: pod.clone(), ..own.clone() }, "ServiceAccount"));
    assert_eq!(join(&unserved, "NetworkToken"), "NetworkNotServed");
    wait::until("the relay to count the true cause", || {
        join(&Credential { network: "net-unready".into(), ..own.clone() }, "NetworkToken");
        relay.metric(r#"vpc_relay_joins_total{result="NetworkNotReady"}"#) > 0
    });
    let (machine, forged) = (Host::new("machine"), format!("{}AA", node.token));
    node.join(&machine, &[]).process.terminate();
    Credential { token_file: sandbox::write("outdated", &forged), ..node.clone() }.join(&machine, &[]);

    let strangers = [
        ("NetworkToken", "wrong"),
        ("NetworkToken", &own.token),
        ("TunnelNode", &node.token),
        ("TunnelNode", &forged),
        ("ServiceAccount", &pod),
        ("ServiceAccount", "wrong"),
        ("Passport", "wrong"),
    ];
    for (kind, token) in strangers {
        let expected = answers(&own, "net-absent", kind, token);
        for network in networks.iter().map(|(name, _)| *name).chain(["net-unready"]) {
            assert_eq!(answers(&own, network, kind, token), expected, "{kind} for {network}");
        }
        assert!(!discover(&own, token).to_string().contains("net-"));
    }
    far.process.kill();
    assert_eq!(answers(&own, "net-far", "NetworkToken", "wrong"), answers(&own, "net-absent", "NetworkToken", "wrong"));
}
