//! Tests version 1 of the wire protocol on a real relay, using a second implementation as the client.

use serde_json::{Value, json};

use crate::harness::{
    api::{NETWORK, SERVICE},
    member::{self, BOUND, CHALLENGE, DATA, Member, header},
    world::World,
};

pub fn a_join_is_refused_with_its_reason() {
    let (world, _manager, _relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    let (earlier, _) = Member::up(&blue, "earlier", 1);
    let many_labels: serde_json::Map<_, _> = (0..33).map(|n| (format!("k{n}"), json!(""))).collect();
    let cases = [
        ("credential", json!({"kind": "NetworkToken", "token": blue.token}), "BadCredential", "not the current one"),
        ("credential", json!({"kind": "Passport"}), "MissingCapability", "kind of credential"),
        ("proof", earlier.request["proof"].clone(), "BadProof", "holds its key"),
        ("publicKey", Member::connect(&red, "victim", 9).request["publicKey"].take(), "BadProof", "holds its key"),
        ("publicKey", json!(red.token), "BadRequest", "malformed"),
        ("capabilities", json!([]), "MissingCapability", "peer-removal"),
        ("name", json!(""), "BadRequest", "no name"),
        ("labels", json!({"vpc.apoxy.dev/network": "blue"}), "BadRequest", "only relays may set"),
        ("labels", json!(many_labels), "BadRequest", "the limit is 32"),
        ("routes", json!(["nonsense"]), "BadRequest", "not a CIDR"),
        ("routes", json!(["fd61:706f:7879:5::/64"]), "BadRequest", "overlaps"),
        ("routes", json!(vec!["10.0.0.0/8"; 65]), "BadRequest", "the limit is 64"),
    ];
    for (field, value, expected_reason, expected_words) in cases {
        let mut member = Member::connect(&red, "m", 1);
        member.request[field] = value;
        let (reason, message) = member.join().expect_err(field);
        assert!(reason == expected_reason && message.contains(expected_words), "{field}: {reason}: {message}");
        assert!(!message.contains(&red.token) && !message.contains(&blue.token));
    }
    let mut verbose = Member::connect(&red, "m", 1);
    verbose.announce(65_537);
    assert_eq!(verbose.expect("refused")["message"], "a control message is over the limit of 65536 bytes");
    assert!(member::open(&red, "/v2/networks/red/connect").unwrap_err().contains("404"));

    let mut from_the_future = Member::connect(&red, "m", 1);
    from_the_future.send(json!({"type": "hello", "version": 9}));
    from_the_future.request["colour"] = json!("green");
    let welcome = from_the_future.join().unwrap();
    assert_eq!(welcome["ranges"], json!({"ipv6": "fd61:706f:7879:0:100::/72", "ipv4": "198.19.0.0/16"}));
    assert_eq!(welcome["udpAddresses"], json!(["192.0.2.1:6081"]));

    // A manager of a later release could write this status.
    world.patch_status(NETWORK, "red", json!({"requiredCapabilities": ["peer-removal", "teleport"]}));
    assert_eq!(
        from_the_future.expect("refused")["message"],
        "network red needs the capability teleport: upgrade the relay"
    );
}

/// Returns the next message other than the list of relays, which arrives whenever a relay becomes ready.
fn next(member: &mut Member) -> Value {
    std::iter::repeat_with(|| member.next()).find(|message| message["type"] != "relays").unwrap()
}

pub fn a_member_gets_a_snapshot_then_changes_and_peers_only_on_request() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({"dns": {"ndots": 3}}));
    world.service("foreign", "blue", "web");
    let (mut watcher, _udp) = Member::up(&red, "watcher", 1);
    let settings =
        json!({"type": "network", "domain": "red.vpc.internal", "servers": [], "searchDomains": [], "ndots": 3});
    // A standby connection also gets `trust`, so it may arrive before or after the snapshot that `use` starts.
    let snapshot = std::iter::repeat_with(|| next(&mut watcher)).take_while(|message| message["type"] != "synced");
    let (trust, updates): (Vec<_>, Vec<_>) = snapshot.partition(|message| message["type"] == "trust");
    assert_eq!(trust.last(), Some(&json!({"type": "trust", "bundle": red.ca.trim(), "generation": 0})));
    assert_eq!(updates, [settings, json!({"type": "reset"})]);

    let (peer, _udp) = Member::up(&red, "peer", 2);
    let (index, addresses) = (peer.index, world.addresses_of("peer"));
    let selector = json!({"matchLabels": {"tunnel.apoxy.dev/name": "peer"}});
    world.create(SERVICE, "web", json!({"spec": {"networkRef": {"name": "red"}, "selector": selector}}));
    let changes: Vec<Value> = (0..3).map(|_| next(&mut watcher)).collect();
    assert!(changes.contains(&json!({"type": "service", "name": "web", "hostname": "web"})), "{changes:?}");
    for address in &addresses {
        assert!(changes.iter().any(|c| c["type"] == "slice"
            && c["service"] == "web"
            && c["endpoints"] == json!([{"address": address, "serving": true, "terminating": false}])));
    }
    world.delete(SERVICE, "web");
    let mut removals: Vec<_> = (0..3).map(|_| next(&mut watcher)["type"].to_string()).collect();
    removals.sort();
    assert_eq!(removals, [r#""serviceGone""#, r#""sliceGone""#, r#""sliceGone""#]);

    watcher.send(json!({"type": "resolve", "id": 7, "name": "peer.member"}));
    assert_eq!(next(&mut watcher), json!({"type": "resolved", "id": 7, "addresses": addresses}));
    watcher.send(json!({"type": "lookup", "index": index}));
    let key = &peer.request["publicKey"];
    assert_eq!(next(&mut watcher), json!({"type": "peer", "index": index, "key": key, "name": "peer.member"}));
    drop(peer);
    assert_eq!(next(&mut watcher), json!({"type": "peerGone", "index": index}));

    let (mut returned, _udp) = Member::up(&red, "watcher", 1);
    assert_eq!(watcher.expect("refused")["reason"], "Replaced");
    returned.send(json!({"type": "lookup", "index": index}));
    assert_eq!(returned.expect("peerGone")["index"], index);
}

pub fn a_datagram_counts_only_from_a_bound_address_and_stays_in_its_network() {
    let (world, _manager, relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    let ((mut sender, udp), (receiver, inbox)) = (Member::up(&red, "sender", 1), Member::up(&red, "receiver", 2));
    let (outsider, outside) = Member::up(&blue, "outsider", 3);
    let data = |session, text: &str| [header(DATA, 999, receiver.index, session).as_slice(), text.as_bytes()].concat();
    let dropped =
        |reason| relay.wait_for_metric(&format!(r#"vpc_relay_dropped_packets_total{{reason="{reason}"}}"#), 1);

    outside.send(&data(outsider.session, "from another network")).unwrap();
    dropped("unknown_destination");
    let elsewhere = member::udp_to_relay();
    elsewhere.send(&data(sender.session, "from another address")).unwrap();
    dropped("unbound_sender");
    let keepalive = sender.bind_request([0; 16]);
    udp.send(&keepalive).unwrap();
    udp.recv(&mut [0; 56]).unwrap();
    elsewhere.send(&keepalive).unwrap();
    dropped("replayed_binding");
    let mut forged = sender.bind_request([0; 16]);
    forged[55] ^= 1;
    elsewhere.send(&forged).unwrap();
    dropped("bad_binding");

    // None of those datagrams got a reply, so this reply is the first that `elsewhere` receives.
    let challenge = sender.exchange(&elsewhere, [0; 16], CHALLENGE);
    sender.exchange(&elsewhere, challenge[24..40].try_into().unwrap(), BOUND);
    elsewhere.send(&data(sender.session, "moved")).unwrap();
    let mut buffer = [0; 100];
    let length = inbox.recv(&mut buffer).unwrap();
    assert_eq!(
        buffer[..length],
        [header(DATA, sender.index, receiver.index, receiver.session).as_slice(), b"moved"].concat()
    );
}
