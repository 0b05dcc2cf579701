//! Tests that any relay can answer for all relays.

mod stand_in;

use std::process::Command;

use serde_json::{Value, json};

use self::stand_in::{LEASE_NAME, NAME, StandIn};
use super::accounts::token_of_new_pod;
use crate::harness::{
    api::{LEASE, NETWORK, NODE, RELAY, text},
    host::Host,
    member::{self, Member},
    process::run,
    traffic, wait,
    world::{Credential, RELAY_ADDRESS, World},
};

/// Sends a GET request to `relay-1`, and returns the status code and the body.
pub fn get(trusting: &Credential, path: &str, headers: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*", "--write-out", "%{http_code}"]);
    curl.args(["--cacert", &trusting.ca_file, "--connect-to", &format!("::{RELAY_ADDRESS}")]);
    curl.args(headers.iter().flat_map(|header| ["--header", header]));
    let output = run(curl.arg(format!("https://relay.vpc.internal{path}")));
    let (body, code) = output.split_at(output.len() - 3);
    (code.parse().unwrap(), body.to_owned())
}

/// Returns the versions in the merged discovery document, or the status code if the request fails.
pub fn discover(trusting: &Credential, token: &str) -> Value {
    match get(trusting, "/discovery", &[&format!("Authorization: Bearer {token}")]) {
        (200, body) => serde_json::from_str::<Value>(&body).unwrap()["versions"].take(),
        (code, _) => json!(code),
    }
}

fn in_version(version: &str, networks: Value) -> Value {
    json!({"version": version, "networks": networks})
}

/// Opens a WebSocket to `relay-1`, and returns the first message.
pub fn greeting(trusting: &Credential, path: &str) -> String {
    member::open(trusting, path).unwrap().read().unwrap().to_text().unwrap().to_owned()
}

fn refusal(credential: &Credential) -> String {
    Member::connect(credential, "m", 1).join().err().unwrap_or_default().0
}

pub fn a_join_reaches_the_relay_that_serves_its_network_and_discovery_shows_what_a_credential_covers() {
    let world = World::start();
    let (_manager, first) = (world.manager(&[]), world.relay("relay-1", &["--network-selector=!far"]));
    let elsewhere = ["--listen=:6082", "--advertise=192.0.2.1:6082", "--lease-renew-interval=500ms"];
    let mut second = world.relay("relay-2", &elsewhere);
    let pods = json!({"serviceAccounts": [{"namespace": "default", "name": "web"}]});
    let red = world.network("red", pods.clone());
    world.create(NETWORK, "blue", json!({"metadata": {"labels": {"far": "yes"}}, "spec": pods}));
    let (blue, _green) = (world.credential("blue"), world.network("green", json!({})));

    world.cluster.kubectl(&["create", "serviceaccount", "web"]);
    let (node, pod) = (world.node("vm", "blue", json!({})), token_of_new_pod(&world, "web", "vpc.apoxy.dev"));
    for (token, networks) in [
        (&red.token, json!({"red": ["relay-1", "relay-2"]})),
        (&blue.token, json!({"blue": ["relay-2"]})),
        (&node.token, json!({"blue": ["relay-2"]})),
        (&pod, json!({"red": ["relay-1", "relay-2"], "blue": ["relay-2"]})),
    ] {
        wait::until_eq(json!([in_version("v1", networks)]), || discover(&red, token));
    }
    world.delete(NODE, "vm");
    for token in ["", "wrong", &node.token, &token_of_new_pod(&world, "other", "example.com")] {
        wait::until_eq(401, || discover(&red, token));
    }
    assert_eq!(get(&red, "/discovery/local", &[&format!("Authorization: Bearer {}", red.token)]).0, 403);

    let [client, web] = ["client", "web"].map(Host::new);
    traffic::serve_pages(&web);
    let agents = [blue.join(&client, &[]), blue.join(&web, &[])];
    assert_eq!(text(&world.tunnel_of("web")["spec"]["relayRef"]["name"]), "relay-2");
    wait::until_eq(Ok("hello from web\n".to_owned()), || client.fetch("http://web.member.blue.vpc.internal/"));
    assert!(first.metric(r#"vpc_rerouted_request_total{code="101",network="blue",version="v1"}"#) >= 2);
    second.process.wait_for_log(&format!("remote={}:", web.address));
    assert!(greeting(&red, "/v1/networks/red/connect").contains("relay-1"));
    assert_eq!(refusal(&Credential { token: red.token.clone(), ..blue.clone() }), "BadCredential");
    assert_eq!(refusal(&Credential { network: "absent".into(), ..red.clone() }), "BadCredential");
    assert_eq!(get(&red, "/v7/networks/blue/connect", &[]).0, 404);
    assert!(!["absent", "v7"].iter().any(|label| first.scrape().contains(&format!("\"{label}\""))));
    drop(agents);

    // The peer relay closes a proxied connection that never joins.
    let _idle = member::open(&blue, "/v1/networks/blue/connect").unwrap();
    web.enter(|| Member::connect(&blue, "beside", 2).join().unwrap());
    wait::until_eq(0, || first.metric("vpc_peer_proxy_connections"));

    // The killed relay's Lease remains, because the manager collects it much later.
    second.process.kill();
    wait::until_eq(json!([]), || discover(&red, &blue.token));
    assert_eq!(refusal(&blue), "NetworkNotServed");
}

pub fn another_version_is_proxied_by_the_decision_table_and_a_deleted_network_is_excluded() {
    const PATH: &str = "/v2/networks/red/anything?a=b";
    let world = World::start();
    let (_manager, mut relay) = (world.manager(&[]), world.relay("relay-1", &[]));
    let (red, next) = (world.network("red", json!({})), StandIn::start(&world));
    let uid = |network| world.get(NETWORK, network)["metadata"]["uid"].take();
    let bearer = |credential: &Credential| format!("Authorization: Bearer {}", credential.token);
    let code = |path: &str| get(&red, path, &[&bearer(&red)]).0;
    assert_eq!(code(PATH), 404);
    next.advertise(json!([in_version("v2", json!({"red": uid("red")}))]));
    let both = json!([in_version("v1", json!({"red": ["relay-1"]})), in_version("v2", json!({"red": [NAME]}))]);
    wait::until_eq(both.clone(), || discover(&red, &red.token));

    assert!(greeting(&red, "/v2/networks/red/connect").starts_with("GET /v2/networks/red/connect "));
    let sent = ["x-kubernetes-peer-proxied: false", "x-vpc-caller: 198.51.100.1:1", &bearer(&red)];
    let (status, head) = get(&red, PATH, &sent);
    let values = |name: &str| head.lines().filter_map(|line| line.strip_prefix(name)).collect::<Vec<_>>().join(",");
    assert!(status == 200 && head.starts_with(&format!("GET {PATH} ")), "{head}");
    assert_eq!(
        [values("x-kubernetes-peer-proxied: "), values("authorization: ")],
        ["true", &format!("Bearer {}", red.token)]
    );
    assert!(values("x-vpc-caller: ").starts_with("192.0.2.1:") && !head.contains("198.51"), "{head}");
    for header in ["x-kubernetes-peer-proxied: true", "x-vpc-relay: relay-1"] {
        assert_eq!(get(&red, PATH, &[header, &bearer(&red)]).0, 404, "{header}");
    }
    assert_eq!(get(&red, PATH, &[]).0, 404, "a stranger is not passed on");
    assert_eq!(["/v3/networks/red/connect", "/v2/networks/blue/connect", "/v2/relays/connect"].map(code), [404; 3]);

    // A peer keeps advertising two networks after they are deleted.
    relay.process.terminate();
    let relay = world.relay("relay-1", &["--exclusion-grace-period=4s"]);
    let doomed =
        ["a", "b"].map(|name| (name, world.node(name, world.network(name, json!({})).network.as_str(), json!({}))));
    next.advertise(json!([in_version("v2", json!({"red": uid("red"), "a": uid("a"), "b": uid("b")}))]));
    let connect = |node: &Credential| get(&red, &format!("/v2/networks/{}/connect", node.network), &[&bearer(node)]).0;
    for (name, node) in &doomed {
        wait::until_eq(200, || connect(node));
        world.delete(NETWORK, name);
        wait::until_eq((404, json!([])), || (connect(node), discover(&red, &node.token)));
    }
    doomed.iter().for_each(|(_, node)| wait::until_eq(200, || connect(node)));

    let sync_errors = |kind| format!(r#"vpc_peer_discovery_sync_errors_total{{type="{kind}"}}"#);
    let errors =
        |kind| relay.metric(&format!(r#"vpc_peer_proxy_errors_total{{network="red",type="{kind}",version="v2"}}"#));
    next.advertise(Value::Null);
    relay.wait_for_metric(&sync_errors("fetch_discovery"), 2);
    assert_eq!((code(PATH), discover(&red, &red.token)), (200, both), "a failed fetch keeps what was known");

    world.patch(RELAY, NAME, json!({"spec": {"addresses": ["192.0.2.1:6098"]}}));
    wait::until_eq(503, || code(PATH));
    assert_eq!(errors("proxy_transport"), 1);
    world.delete(RELAY, NAME);
    wait::until("a Status", || get(&red, PATH, &[&bearer(&red)]).1.contains(r#""reason":"ServiceUnavailable""#));
    assert_eq!(errors("endpoint_resolution"), 1);
    relay.wait_for_metric(&sync_errors("hostport_resolution"), 1);

    world.delete(LEASE, LEASE_NAME);
    wait::until_eq(404, || code(PATH));
    assert_eq!(discover(&red, &red.token), json!([in_version("v1", json!({"red": ["relay-1"]}))]));
}
