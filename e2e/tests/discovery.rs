//! Tests the discovery Service. The `pods` module tests that kube-proxy routes by it.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::peer_proxy::{discover, greeting};
use crate::harness::{
    api::{Admin, Kind, LEASE, NAMESPACE, SLICE, items, text},
    host,
    process::try_run,
    wait,
    world::{Role, World, start_relay},
};

pub const ENDPOINTS: Kind = Kind::v1("", "Endpoints").within(NAMESPACE);
pub const NAME: &str = "vpc-relay";
pub const OF_THE_SERVICE: &str = "kubernetes.io/service-name=vpc-relay";
pub const SLICES: [&str; 2] = ["vpc-relay-ipv4", "vpc-relay-ipv6"];
const SERVICE: Kind = Kind::v1("", "Service").within(NAMESPACE);
const CREATE: &str = "--endpoint-service=vpc-relay";

/// Starts `relay-N` with the addresses 192.0.2.N and 2001:db8::N.
fn relay(world: &World, number: u8, port: u16, flags: &[&str]) -> Role {
    if number > 1 {
        host::ip(&format!("address replace 192.0.2.{number}/24 dev bridge0"));
    }
    let own = [
        format!("--listen=192.0.2.{number}:{port}"),
        format!("--advertise=192.0.2.{number}:{port}"),
        format!("--endpoint-ip=192.0.2.{number},2001:db8::{number}"),
    ];
    world.relay(&format!("relay-{number}"), &[&own.each_ref().map(String::as_str), flags].concat())
}

/// Returns the addresses in the Endpoints, and the ready addresses in the Service's EndpointSlices.
pub fn listed(api: &Admin) -> [Vec<String>; 2] {
    let endpoints = api.get(ENDPOINTS, NAME);
    let slices = api.list(SLICE, OF_THE_SERVICE);
    let ready = slices.iter().flat_map(|slice| items(&slice["endpoints"])).filter(|e| e["conditions"]["ready"] == true);
    [
        items(&endpoints["subsets"][0]["addresses"]).iter().map(|address| text(&address["ip"])).collect(),
        ready.map(|endpoint| text(&endpoint["addresses"][0])).collect(),
    ]
}

fn of_relays(numbers: &[u8]) -> [Vec<String>; 2] {
    let family = |prefix: &'static str| numbers.iter().map(move |number| format!("{prefix}{number}"));
    [(); 2].map(|()| family("192.0.2.").chain(family("2001:db8::")).collect())
}

#[track_caller]
fn wait_for(world: &World, numbers: &[u8]) {
    wait::until_eq(of_relays(numbers), || listed(world));
}

/// Waits for several reconcile rounds, and returns how often the Endpoints or a slice was written meanwhile.
fn writes_in_some_rounds(world: &World) -> usize {
    let from = world.cluster.calls().len();
    let calls = || world.cluster.calls().into_iter().skip(from).filter(|call| call.resource.starts_with("endpoint"));
    wait::until("some rounds", || calls().filter(|call| call.resource == "endpoints").count() >= 10);
    calls().filter(|call| call.is_write()).count()
}

pub fn by_lease_the_service_lists_the_live_relays_on_its_port_and_a_draining_one_leaves_first() {
    const LEASED: &[&str] = &["--endpoint-reconciler=lease", "--lease-renew-interval=2s"];
    let world = World::start();
    // Kubernetes leaves objects like these behind when a Service loses its selector.
    let old = json!([{"addresses": [{"ip": "10.9.9.9"}], "ports": [{"name": "control", "port": 6081}]}]);
    world
        .cluster
        .try_apply(&ENDPOINTS.manifest(NAME, json!({"metadata": {"namespace": NAMESPACE}, "subsets": old})))
        .unwrap();
    let by = "endpointslice-controller.k8s.io";
    let labels = json!({"kubernetes.io/service-name": NAME, "endpointslice.kubernetes.io/managed-by": by});
    let stale =
        json!({"metadata": {"labels": labels}, "addressType": "IPv4", "endpoints": [{"addresses": ["10.9.9.9"]}]});
    world.create(SLICE, "vpc-relay-x7k2p", stale);

    let _manager = world.manager(&[CREATE]);
    let [mut first, mut second, mut third] = [1, 2, 3].map(|number| relay(&world, number, 6081, LEASED));
    let mut odd = relay(&world, 4, 6084, LEASED);
    wait_for(&world, &[1, 2, 3]);
    first.process.wait_for_log("relay relay-4 is left out of Service vpc-relay, as it listens on port 6084");
    assert_eq!(first.metric("vpc_relay_endpoints_skipped"), 1);
    wait::until_eq(SLICES, || world.names(SLICE, ""));
    assert_eq!(world.get(ENDPOINTS, NAME)["metadata"]["labels"]["endpointslice.kubernetes.io/skip-mirror"], "true");
    for (slice, family) in world.list(SLICE, "").iter().zip(["IPv4", "IPv6"]) {
        assert_eq!(slice["addressType"], family);
        assert_eq!(slice["ports"], json!([{"name": "control", "port": 6081, "protocol": "TCP"}]));
        assert_eq!(slice["metadata"]["ownerReferences"][0]["uid"], world.get(SERVICE, NAME)["metadata"]["uid"]);
    }
    assert_eq!(
        first.metric(r#"vpc_watch_objects{kind="EndpointSlice",state="readable"}"#),
        0,
        "they are no membership"
    );
    assert_eq!(writes_in_some_rounds(&world), 0);
    a_relay_may_write_only_these_names(&world);

    world.delete(ENDPOINTS, NAME);
    world.delete(SLICE, SLICES[0]);
    world.patch(SLICE, SLICES[1], json!({"endpoints": []}));
    wait_for(&world, &[1, 2, 3]);
    third.process.kill();
    wait_for(&world, &[1, 2]);
    odd.process.terminate();
    wait::until_eq(0, || first.metric("vpc_relay_endpoints_skipped"));

    // The finalizer keeps the relay's Lease in place, as a long drain would.
    world.patch(LEASE, "relay-relay-2", json!({"metadata": {"finalizers": ["example.com/keep"]}}));
    let from = world.cluster.calls().len();
    second.process.terminate();
    assert_eq!(listed(&world), of_relays(&[1]));
    let mut writes = world.cluster.calls().into_iter().skip(from).filter(|call| call.is_write());
    assert!(writes.any(|call| call.resource == "endpoints") && writes.any(|call| call.verb == "delete"));
    assert_eq!(writes_in_some_rounds(&world), 0);

    // Without the API server, a relay cannot leave the Service. It passes joins to a peer until it gives up.
    let (red, mut last) = (world.network("red", json!({})), relay(&world, 5, 6081, LEASED));
    wait_for(&world, &[1, 5]);
    wait::until("its peer's document", || discover(&red, &red.token).to_string().contains("relay-5"));
    world.cluster.api_server.signal(Signal::SIGSTOP);
    first.process.signal(Signal::SIGTERM);
    wait::until("a join to go to the peer", || greeting(&red, "/v1/networks/red/connect").contains("relay-5"));
    first.process.wait_for_log("could not leave the discovery Service");
    world.cluster.api_server.signal(Signal::SIGCONT);
    assert!(first.process.exit_status().success());
    wait_for(&world, &[5]);
    last.process.terminate();
    assert_eq!(listed(&world), of_relays(&[]));

    world.patch(SERVICE, NAME, json!({"spec": {"selector": {"app": "relay"}}}));
    wait::until_eq(0, || world.names(SLICE, "").len());
}

fn a_relay_may_write_only_these_names(world: &World) {
    for (verb, object, is_allowed) in [
        ("update", "endpoints/vpc-relay", true),
        ("update", "endpoints/vpc-manager", false),
        ("update", "endpointslices/vpc-manager-abcde", false),
        ("update", "services/vpc-relay", false),
        ("create", "endpoints", false),
        ("create", "endpointslices", false),
    ] {
        let ask = ["auth", "can-i", verb, object, "-n", NAMESPACE, "--as=system:serviceaccount:vpc-system:vpc-relay"];
        assert_eq!(try_run(&mut world.cluster.kubectl_command(&ask)).is_ok(), is_allowed, "{verb} {object}");
    }
}

pub fn by_count_a_relay_displaces_the_dead_and_a_failed_read_overwrites_nothing() {
    const COUNTED: &[&str] =
        &["--endpoint-reconciler=master-count", "--endpoint-count=2", "--lease-renew-interval=400ms"];
    let world = World::start();
    for (flags, cure) in [
        ("--endpoint-reconciler=lease", "pass --endpoint-ip"),
        ("--endpoint-reconciler=master-count --endpoint-ip=10.0.0.1", "pass --endpoint-count"),
        ("--endpoint-ip=10.0.0.1,10.0.0.2", "one address of each family"),
        ("--endpoint-ip=127.0.0.1", "takes no loopback"),
    ] {
        let mut refused = start_relay(&world.cluster.kubeconfig, "bad", &flags.split(' ').collect::<Vec<_>>());
        assert!(!refused.process.exit_status().success() && refused.process.log().contains(cure), "{flags}");
    }

    let mut manager = world.manager(&[]);
    let [mut first, mut second] = [1, 2].map(|number| relay(&world, number, 6081, COUNTED));
    first.process.wait_for_log("run vpc-manager with --endpoint-service=vpc-relay");
    manager.process.terminate();
    let (_manager, _bystander) = (world.manager(&[CREATE]), relay(&world, 4, 6081, &[]));
    wait_for(&world, &[1, 2]);

    first.process.kill();
    assert_eq!((writes_in_some_rounds(&world), listed(&world)), (0, of_relays(&[1, 2])));
    let mut third = relay(&world, 3, 6081, COUNTED);
    wait_for(&world, &[2, 3]);

    let role = Kind::v1("rbac.authorization.k8s.io", "Role").within(NAMESPACE);
    let rules = world.get(role, NAME)["rules"].take();
    let mut blind: Vec<Value> = items(&rules).to_vec();
    blind
        .iter_mut()
        .filter(|rule| rule["resources"][0] == "endpoints")
        .for_each(|rule| rule["verbs"] = json!(["update"]));
    world.patch(role, NAME, json!({"rules": blind}));
    second.process.wait_for_log("no permission to get endpoints");
    assert_eq!((writes_in_some_rounds(&world), listed(&world)), (0, of_relays(&[2, 3])));
    assert!(second.metric("vpc_relay_endpoint_errors_total") > 0);
    world.patch(role, NAME, json!({"rules": rules}));
    world.patch(ENDPOINTS, NAME, json!({"subsets": null}));
    wait_for(&world, &[2, 3]);

    // Both relays remove themselves at the same time, and neither may add the other back.
    [&second, &third].into_iter().for_each(|relay| relay.process.signal(Signal::SIGTERM));
    assert!(second.process.exit_status().success() && third.process.exit_status().success());
    assert_eq!(listed(&world), of_relays(&[]));
}
