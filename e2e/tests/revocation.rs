//! Tests revoking one member, and the effect of any revocation on the member's peers.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::accounts::{POD, token_of_new_pod};
use crate::harness::{
    api::{CLAIM, NETWORK, NODE, SECRET, TUNNEL, text},
    conversation::Conversation,
    host::Host,
    member::Member,
    rogue::index_of,
    sandbox,
    wait::{self, TIMEOUT},
    world::{Credential, World},
};

pub const LIMIT: Duration = Duration::from_secs(2);

/// Returns the server's end of a new connection, and the client's end, which has to stay open.
pub fn open_session(world: &World, client: &Host, server: &Host) -> [TcpStream; 2] {
    let address = world.addresses_of(&server.name)[1];
    let listener = server.enter(|| TcpListener::bind((address, 0)).unwrap());
    let connect = || TcpStream::connect_timeout(&listener.local_addr().unwrap(), TIMEOUT).ok();
    let client = wait::until_some("a connection", || client.enter(connect));
    [listener.accept().unwrap().0, client]
}

#[track_caller]
pub fn expect_reset([at_server, _]: &mut [TcpStream; 2]) {
    at_server.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(at_server.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

fn claim_of(world: &World, name: &str) -> Value {
    let has_name = |claim: &Value| claim["spec"]["names"][0] == name;
    wait::until_some(&format!("the claim of {name}"), || world.list(CLAIM, "").into_iter().find(has_name))
}

#[track_caller]
fn expect_refusal(credential: &Credential, key: u8, words: &str) {
    wait::until(&format!("a refusal with {words:?}"), || {
        Member::connect(credential, "m", key).join().expect_err(words).1.contains(words)
    });
}

/// Returns `None` while the member is present, and otherwise whether it is denied.
fn look_up(asker: &mut Member, index: u32) -> Option<bool> {
    asker.send(json!({"type": "lookup", "index": index}));
    let answer = std::iter::repeat_with(|| asker.next()).find(|message| message["index"] == index).unwrap();
    (answer["type"] == "peerGone").then(|| answer["denied"] == true)
}

pub fn one_key_is_barred_for_good_and_its_token_replaced_while_the_other_enrolments_carry_on() {
    let world = World::start();
    let flags = ["--claim-quarantine=1s"];
    let (mut manager, mut first, mut second) =
        (world.manager(&flags), world.relay("relay-1", &[]), world.numbered_relay(2));
    let red = world.network("red", json!({}));
    let (old, [db, lost, kept]) = (world.node("staff", "red", json!({})), ["db", "lost", "kept"].map(Host::new));
    // The member `db` learns of the revocation from a relay that the revoked member never joined.
    db.block("{ tcp, udp }", "6081");
    lost.block("{ tcp, udp }", "6082");
    let agents = [red.join(&db, &["--relay=192.0.2.1:6082"]), old.join(&lost, &[]), old.join(&kept, &[])];
    let mut session = open_session(&world, &lost, &db);
    let conversation = Conversation::start(&kept, &db, world.addresses_of("db")[1]);
    let offline = Member::up(&old, "offline", 1).0.index;

    world.cluster.plugin("revoke --member staff").expect(2, &["fits 3 members … kept.staff.node … offline.staff.node"]);
    world.cluster.plugin("revoke --member nobody").expect(2, &["no member is named nobody"]);
    world
        .cluster
        .plugin("revoke --member lost")
        .expect(0, &["lost.staff.node is revoked", "vpc-system/vpc-node-staff"]);
    world.assert_within(LIMIT, "the reset", || expect_reset(&mut session));
    agents[1].process.wait_for_log("revoked");
    expect_refusal(&old, 2, "this key is not enrolled");
    let new = world.files("red", "vpc-node-staff");
    let (mut asker, _) = Member::up(&new, "newcomer", 2);
    Member::up(&old, "offline", 1);

    wait::until_eq(Some(false), || look_up(&mut asker, offline));
    let hash = text(&claim_of(&world, "offline.staff.node")["spec"]["holder"]["name"]);
    world.cluster.plugin(&format!("revoke --member {hash}")).expect(0, &["offline.staff.node is revoked"]);
    wait::until_eq(Some(true), || look_up(&mut asker, offline));
    conversation.wait_for_rounds(2);
    assert!(agents[2].process.lines_with("lost relay").is_empty());

    [&mut first, &mut second, &mut manager].into_iter().for_each(|role| role.process.kill());
    world.patch(NODE, "staff", json!({"metadata": {"finalizers": null}}));
    [NETWORK, NODE, SECRET, CLAIM].into_iter().for_each(|kind| world.restore(kind));
    let _roles = (world.manager(&flags), world.relay("relay-1", &[]), world.numbered_relay(2));
    conversation.wait_for_rounds(2);
    let passer_by = format!("network-1-index-{}", Member::up(&red, "passer-by", 9).0.index);
    wait::until("a sweep", || !world.exists(CLAIM, &passer_by));
    let current = world.files("red", "vpc-node-staff");
    Member::up(&current, "another", 3);
    [&current, &red].into_iter().for_each(|credential| expect_refusal(credential, 1, "this key has been revoked"));
    assert!(world.list(TUNNEL, "tunnel.apoxy.dev/name=lost").is_empty());

    world.delete(CLAIM, &format!("network-1-index-{offline}"));
    Member::up(&current, "offline", 1);
}

pub fn deleting_an_enrolment_ends_its_access_and_its_token_cannot_enrol_it_again_even_with_no_manager() {
    let (world, manager, mut relay) = World::running();
    let red = world.network("red", json!({}));
    let (old, [db, lost]) = (world.node("staff", "red", json!({})), ["db", "lost"].map(Host::new));
    let agents = [red.join(&db, &[]), old.join(&lost, &[])];
    let mut session = open_session(&world, &lost, &db);
    Member::up(&old, "kept", 1);
    wait::until_eq(2, || world.get(NODE, "staff")["status"]["enrolments"]["count"].take());

    manager.process.signal(Signal::SIGSTOP);
    world.delete(CLAIM, &format!("network-1-index-{}", index_of(world.addresses_of("lost")[1])));
    world.assert_within(LIMIT, "the reset", || expect_reset(&mut session));
    agents[1].process.wait_for_log("the token is being replaced");
    relay.process.terminate();
    let _relay = world.relay("relay-1", &[]);
    Member::up(&old, "kept", 1);
    expect_refusal(&old, 2, "the token is being replaced");

    manager.process.signal(Signal::SIGCONT);
    agents[1].process.wait_for_log("this key is not enrolled");
    assert!(world.list(TUNNEL, "tunnel.apoxy.dev/name=lost").is_empty());
    Member::up(&old, "kept", 1);
    // This writes the new token to the file that the agent reads.
    world.files("red", "vpc-node-staff");
    open_session(&world, &lost, &db);
}

pub fn every_way_of_revoking_resets_connections_at_peers_and_a_disconnection_does_not() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&[]), world.relay("relay-1", &["--token-review-interval=200ms"]));
    world.cluster.kubectl(&["create", "serviceaccount", "web"]);
    let red = world.network("red", json!({"serviceAccounts": [{"namespace": "default"}]}));
    let (lasting, db) = (world.node("lasting", "red", json!({})), Host::new("db"));
    let at_db = lasting.join(&db, &[]);
    let pod = |name| Credential {
        token_file: sandbox::write(name, token_of_new_pod(&world, name, "vpc.apoxy.dev")),
        ..red.clone()
    };
    let vm = world.node("vm", "red", json!({}));

    let (mut asker, _) = Member::up(&lasting, "asker", 1);
    let offline = [(&vm, 2), (&red, 3)].map(|(credential, key)| {
        let (member, _) = Member::up(credential, "offline", key);
        let index = member.index;
        wait::until_eq(None, || look_up(&mut asker, index));
        drop(member);
        assert_eq!(asker.expect("peerGone"), json!({"type": "peerGone", "index": index}));
        assert_eq!(look_up(&mut asker, index), Some(false));
        index
    });

    let (narrowed, host) =
        (world.node("narrowed", "red", json!({"allowedLabels": {"app": ["a"]}})), Host::new("narrowed"));
    let _narrowed = narrowed.join(&host, &["--label=app=a"]);
    let mut session = open_session(&world, &host, &db);
    world.patch(NODE, "narrowed", json!({"spec": {"labels": {"team": "new"}}}));
    wait::until("the new label", || !world.names(TUNNEL, "team=new").is_empty());
    session[1].write_all(&[1]).unwrap();
    session[0].set_read_timeout(Some(TIMEOUT)).unwrap();
    session[0].read_exact(&mut [0]).unwrap();
    world.patch(NODE, "narrowed", json!({"spec": {"allowedLabels": null}}));
    expect_reset(&mut session);

    let plugin = |line, says: &str| _ = world.cluster.plugin(line).expect(0, &[says]);
    type Revoke<'a> = &'a dyn Fn();
    let ways: [(&str, Credential, Revoke); 7] = [
        ("by-node", vm, &|| plugin("revoke vm", "TunnelNode vm is revoked")),
        ("by-key", red.clone(), &|| plugin("revoke --member by-key", "run `kubectl vpc rotate red`")),
        ("by-token", red.clone(), &|| plugin("rotate red", "has a new token")),
        ("barred", pod("barred"), &|| plugin("revoke --member barred", "`kubectl -n default delete pod barred`")),
        ("deleted", pod("deleted"), &|| world.delete(POD, "deleted")),
        ("unlisted", pod("unlisted"), &|| world.patch(NETWORK, "red", json!({"spec": {"serviceAccounts": null}}))),
        ("by-network", lasting, &|| world.delete(NETWORK, "red")),
    ];
    let mut with_absent_peer = None;
    for (name, credential, revoke) in ways {
        if name == "by-network" {
            assert_eq!(offline.map(|index| look_up(&mut asker, index)), [Some(true); 2]);
            let absent = Host::new("absent");
            let mut agent = credential.join(&absent, &[]);
            with_absent_peer = Some(open_session(&world, &absent, &db));
            wait::until_eq(1, || at_db.metric("vpc_agent_peers"));
            agent.process.kill();
            wait::until_eq(0, || at_db.metric("vpc_agent_peers"));
        }
        let host = Host::new(name);
        let _agent = credential.join(&host, &[]);
        let mut session = open_session(&world, &host, &db);
        revoke();
        expect_reset(&mut session);
    }
    // The end of its own membership also resets a member's connections with peers that had only disconnected.
    expect_reset(&mut with_absent_peer.unwrap());
}
