//! Tests `serviceRef` and `publish` against an API server. The `pods` module tests them with real pods.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv6Addr, TcpStream},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, LEADER_LEASE, NAMESPACE, NAMESPACES, NETWORK, SERVICE, SLICE, TUNNEL, text},
    bridge::{ALLOW_NETWORKS, GATE},
    host::{GATEWAY, Host},
    lan,
    pods::POD,
    site::{KUBE_NODE, KUBE_SERVICE, KUBE_SLICE},
    strays, traffic,
    wait::{self, TIMEOUT},
    world::World,
};

fn db(changes: Value) -> Value {
    let mut reference = json!({"namespace": "default", "name": "db", "port": "sql"});
    json_patch::merge(&mut reference, &changes);
    reference
}

fn opt_in(world: &World, kind: Kind, name: &str, networks: Value) {
    world.patch(kind, name, json!({"metadata": {"annotations": {ALLOW_NETWORKS: networks}}}));
}

pub fn a_service_ref_says_why_it_fails_and_its_gate_waits_for_every_gateway() {
    let world = World::start_at(GATEWAY);
    let (mut manager, _relay) = (world.manager(&["--bridge=auto"]), world.relay("relay-1", &[]));
    let networks = ["red", "blue"].map(|name| world.network(name, json!({})));
    let expect = |name: &str, expected| world.wait_for_condition(SERVICE, name, "Ready", expected);
    world.service_ref("red", "red", db(json!({})));
    expect("red", "False/BridgingOff");
    let gate = |pod: &str| world.gate_of(pod);
    world.stand_in_pod("default", "early", "192.0.2.200", json!({"readinessGates": [{"conditionType": GATE}]}));
    wait::until("the gate to open", || gate("early").starts_with("True: bridging is switched off"));
    manager.process.terminate();
    world.grant_bridging("endpointslices");
    manager = world.manager(&["--bridge=auto"]);
    expect("red", "False/BackendNotFound");
    let backend = Host::new("backend");
    lan::tell_source(&backend, 80);
    world.stand_in_service("reddish,blue", &backend);
    expect("red", "False/NotAllowed");
    opt_in(&world, KUBE_SERVICE, "db", json!("blue, red"));
    let status = expect("red", "False/NoGateway")["status"].take();
    let pod = json!({"kind": "Pod", "namespace": "default", "name": "db-0"});
    assert_eq!(status["endpoints"], json!([{"addresses": [backend.address], "port": 80, "targetRef": pod}]));
    world.service_ref("by-target-port", "red", db(json!({"port": 80})));
    expect("by-target-port", "False/BackendNotFound");
    world.service_ref("on-nodes", "red", db(json!({"targetType": "NodePort"})));
    expect("on-nodes", "False/BackendUnusable");

    // Both networks have the same IPv4 range, and each gateway is in both.
    world.service_ref("blue", "blue", db(json!({"port": 8125})));
    let hosts = ["gateway-1", "gateway-2"].map(Host::new);
    let mut gateways = hosts.each_ref().map(|host| world.gateway(host));
    let clients = ["red-client", "blue-client"].map(Host::new);
    let _agents = [0, 1].map(|number| networks[number].join(&clients[number], &[]));
    let vips = |name| -> [IpAddr; 2] {
        serde_json::from_value(expect(name, "True/EndpointsAvailable")["status"]["vips"].take()).unwrap()
    };
    for (vip, host) in vips("red").into_iter().flat_map(|vip| hosts.iter().map(move |host| (vip, host))) {
        wait::until_eq(Ok(host.address.into()), || lan::source_seen(&clients[0], (vip, 5432), TIMEOUT));
    }
    let (socket, stats) = (traffic::udp_socket(&clients[1], (Ipv6Addr::UNSPECIFIED, 0)), vips("blue")[0]);
    wait::until("the name", || traffic::resolve(&clients[1], "blue.blue.vpc.internal").is_ok());
    socket.send_to(b"?", (stats, 8125)).unwrap();
    assert!(traffic::receive(&socket).0.starts_with("192.0.2."));

    world.create(KUBE_NODE, "node-a", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    let add_pod = |name: &str, address: &str| {
        world.add_gated_pod(name, address);
        wait::until("the pod to wait for a gateway", || {
            gate(name).starts_with("False: a gateway has yet to acknowledge")
        });
    };
    // A gateway that is cut off from the API server learns of no new backend, but stays a member.
    hosts[1].block("tcp", "6443");
    add_pod("db-1", "192.0.2.201");
    hosts[1].nft("flush ruleset");
    wait::until_eq("True: the gateways have this pod as a backend", || gate("db-1"));
    gateways[0].process.terminate();
    (0..20).for_each(|_| _ = lan::source_seen(&clients[0], (vips("red")[1], 5432), TIMEOUT).unwrap());

    let mut open = clients[0].enter(|| TcpStream::connect((vips("red")[1], 5432)).unwrap());
    lan::ask(&mut open, TIMEOUT).unwrap();
    opt_in(&world, KUBE_SERVICE, "db", json!("blue"));
    let ending = wait::until_some("the connection to end with the consent", || lan::ask(&mut open, TIMEOUT).err());
    assert_ne!(ending.kind(), std::io::ErrorKind::WouldBlock, "the connection hangs, and was not reset");
    opt_in(&world, KUBE_SERVICE, "db", json!("red,blue"));
    expect("red", "True/EndpointsAvailable");

    hosts[1].block("tcp", "6443");
    add_pod("db-2", "192.0.2.202");
    manager.process.signal(Signal::SIGKILL);
    world.names(SERVICE, "").iter().for_each(|name| world.delete(SERVICE, name));
    world.delete(LEADER_LEASE, "vpc-manager");
    world.grant_bridging("endpoints");
    manager = world.manager(&["--bridge=on", "--backend-source=endpoints"]);
    wait::until_eq("True: no VPCService leads to this pod", || gate("db-2"));
    wait::until_eq((0, 0), || {
        (
            world.names(SLICE.within(NAMESPACE), "vpc.apoxy.dev/service").len(),
            world.names(TUNNEL, "vpc.apoxy.dev/role").len(),
        )
    });

    world.service_ref("old", "red", db(json!({})));
    assert!(
        text(&expect("old", "False/BackendNotFound")["status"]["conditions"][0]["message"])
            .starts_with("Endpoints default/db")
    );
    let address = |ip: &str, namespace, name| json!({"ip": ip, "targetRef": {"kind": "Pod", "namespace": namespace, "name": name}});
    world.stand_in_pod("kube-public", "foreign", "192.0.2.204", json!({}));
    let addresses = [
        address("192.0.2.203", "default", "db-1"),
        address("192.0.2.204", "kube-public", "foreign"),
        address(&backend.address.to_string(), "default", "db-0"),
    ];
    let subsets = json!([{"addresses": addresses, "ports": [{"name": "sql", "port": 81}]}]);
    world.create(Kind::v1("", "Endpoints").within("default"), "db", json!({"subsets": subsets}));
    let only = json!([{"addresses": [backend.address], "port": 81, "targetRef": pod}]);
    wait::until_eq(only, || world.get(SERVICE, "old")["status"]["endpoints"].take());

    world.add_gated_pod("db-3", "192.0.2.205");
    manager.process.terminate();
    world.cluster.helm(&["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, "--reset-values"]).unwrap();
    let _manager = world.manager(&["--bridge=off"]);
    wait::until("the held pod's gate to open", || gate("db-3").starts_with("True: bridging is switched off"));
    wait::until_eq(0, || world.names(SLICE.within(NAMESPACE), "vpc.apoxy.dev/service").len());
}

pub fn a_gateway_goes_only_to_an_address_of_a_pod_in_the_services_namespace() {
    let (world, _manager, _relay) = World::bridging();
    let red = world.network("red", json!({}));
    let [backend, other, gateway, client] = ["backend", "other", "gateway", "client"].map(Host::new);
    [&backend, &other].into_iter().for_each(traffic::serve_pages);
    world.stand_in_service("red", &backend);
    world.service_ref("db", "red", db(json!({})));
    let _roles = (world.gateway(&gateway), red.join(&client, &[]));
    let page = || client.fetch("http://db.red.vpc.internal:5432/").ok();
    let point_at = |host: &Host, namespace: &str, pod: &str| {
        let target = json!({"kind": "Pod", "namespace": namespace, "name": pod});
        world.patch(KUBE_SLICE, "db", json!({"endpoints": [{"addresses": [host.address], "targetRef": target}]}));
    };
    let expect = |host: Option<&Host>| {
        let expected = host.map_or("False/NoEndpoints", |_| "True/EndpointsAvailable");
        world.wait_for_condition(SERVICE, "db", "Ready", expected);
        wait::until_eq(host.map(|host| format!("hello from {}\n", host.name)), page);
    };
    let (address, declared) =
        (other.address.to_string(), json!([{"name": "a", "image": "a", "ports": [{"containerPort": 80}]}]));
    world.stand_in_pod("kube-public", "foreign", &address, json!({}));
    world.stand_in_pod("default", "on-node", &address, json!({"hostNetwork": true}));
    world.stand_in_pod("default", "declared", &address, json!({"hostNetwork": true, "containers": declared}));

    for (namespace, pod) in [("default", "db-0"), ("kube-public", "foreign"), ("default", "on-node")] {
        expect(Some(&backend));
        point_at(&other, namespace, pod);
        expect(None);
        point_at(&backend, "default", "db-0");
    }
    point_at(&other, "default", "declared");
    expect(Some(&other));
    world.merge_status(POD.within("default"), "declared", json!({"status": {"phase": "Succeeded"}}));
    expect(None);
}

pub fn a_node_opens_only_the_ports_that_a_published_service_lists() {
    let (world, _manager, _relay) = World::bridging();
    let red = world.network("red", json!({}));
    let [node, listed, bare] = ["node-a", "listed", "bare"].map(Host::new);
    opt_in(&world, NAMESPACES, "default", json!("red"));
    // The node joins after both services exist, so it learns of both at once.
    let _agents = [(&bare, Value::Null), (&listed, json!([{"port": 8000, "targetPort": 80}]))].map(|(host, ports)| {
        [22, 80].into_iter().for_each(|port| lan::tell_source(host, port));
        let agent = red.join(host, &[&format!("--label=app={}", host.name)]);
        let spec = json!({
            "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": host.name}},
            "ports": ports, "publish": {"namespace": "default", "name": host.name},
        });
        world.create(SERVICE, &host.name, json!({"spec": spec}));
        wait::until_eq(1, || world.get(SERVICE, &host.name)["status"]["endpointCount"].take());
        agent
    });
    let _node = world.node_member(&node, &red);
    let call =
        |host: &Host, port, patience| lan::source_seen(&node, (world.addresses_of(&host.name)[1], port), patience);
    wait::until("the listed port", || call(&listed, 80, Duration::from_secs(1)).is_ok());
    let (pod, member) = (Host::container(&node, "pod"), (world.addresses_of("listed")[1], 80));
    let mut masqueraded = pod.enter(|| TcpStream::connect(member).unwrap());
    strays::disturb(&[&pod, &listed], &[80], [|| _ = lan::ask(&mut masqueraded, TIMEOUT).unwrap()]);
    for (host, port) in [(&listed, 22), (&bare, 22), (&bare, 80)] {
        assert_eq!(call(host, port, Duration::from_secs(1)), Err(ErrorKind::TimedOut), "{}:{port}", host.name);
    }
    for (name, expected, message) in
        [("listed", "True/ServiceCreated", "only at 80/TCP"), ("bare", "False/NoPorts", "open no port")]
    {
        let conditions =
            world.wait_for_condition(SERVICE, name, "Published", expected)["status"]["conditions"].to_string();
        assert!(conditions.contains(message), "{conditions}");
    }
    world.patch(SERVICE, "bare", json!({"spec": {"ports": [{"port": 22}]}}));
    wait::until("the port that is listed now", || call(&bare, 22, Duration::from_secs(1)).is_ok());

    let [mut ended, mut kept] = [("listed", 80), ("bare", 22)]
        .map(|(name, port)| (world.addresses_of(name)[1], port))
        .map(|to| node.enter(|| TcpStream::connect(to).unwrap()));
    lan::ask(&mut ended, TIMEOUT).unwrap();
    world.patch(SERVICE, "listed", json!({"spec": {"publish": null}}));
    let answer = wait::until_some("the end of the connection", || lan::ask(&mut ended, TIMEOUT).err());
    assert_eq!(answer.kind(), ErrorKind::ConnectionReset);
    lan::ask(&mut kept, TIMEOUT).unwrap();
}

pub fn publish_needs_consent_takes_over_nothing_and_leaves_nothing_behind() {
    let (world, _manager, _relay) = World::bridging();
    let (red, host) = (world.network("red", json!({})), Host::new("vm"));
    let _agent = red.join(&host, &["--label=app=web", "--node-name=node-a"]);
    let publish = |name: &str, network: &str, target: &str| {
        let spec = json!({
            "networkRef": {"name": network}, "selector": {"matchLabels": {"app": "web"}},
            "ports": [{"port": 80, "targetPort": 8080}], "publish": {"namespace": "default", "name": target},
        });
        world.create(SERVICE, name, json!({"spec": spec}));
    };
    let expect = |name, expected| _ = world.wait_for_condition(SERVICE, name, "Published", expected);
    let theirs = json!({"spec": {"selector": {"app": "theirs"}, "ports": [{"port": 1}]}});
    world.create(KUBE_SERVICE, "theirs", theirs);
    let untouched = world.get(KUBE_SERVICE, "theirs");
    publish("web", "red", "web");
    expect("web", "False/NotAllowed");
    opt_in(&world, NAMESPACES, "default", json!("red,blue"));
    expect("web", "True/ServiceCreated");
    let slices = || world.list(KUBE_SLICE, "kubernetes.io/service-name=web");
    let ready = json!({"ready": true, "serving": true, "terminating": false});
    let endpoints = json!([{"addresses": [world.addresses_of("vm")[1]], "conditions": ready}]);
    wait::until_eq(vec![(endpoints, json!(8080))], || {
        slices().iter().map(|s| (s["endpoints"].clone(), s["ports"][0]["port"].clone())).collect::<Vec<_>>()
    });

    for (name, target) in [("greedy", "theirs"), ("second", "web")] {
        publish(name, "red", target);
        expect(name, "False/NameTaken");
        world.delete(SERVICE, name);
    }
    world.create(NETWORK, "blue", json!({}));
    publish("overlapping", "blue", "other");
    expect("overlapping", "False/RangeOverlap");

    let spec = || world.get(KUBE_SERVICE, "web")["spec"].take();
    let before = spec();
    world.patch(KUBE_SERVICE, "web", json!({"spec": {"type": "NodePort", "selector": {"app": "hijack"}}}));
    wait::until_eq(before, spec);
    let calls = world.cluster.calls().len();
    world.patch(SERVICE, "web", json!({"spec": {"hostname": "shop"}}));
    expect("web", "True/ServiceCreated");
    assert!(["services", "endpointslices"].iter().all(|kind| world.cluster.writes(calls, kind).is_empty()));
    world.patch(SERVICE, "web", json!({"spec": {"ports": null}}));
    wait::until_eq("None", || spec()["clusterIP"].take());

    opt_in(&world, NAMESPACES, "default", json!("blue"));
    expect("web", "False/NotAllowed");
    assert!(!world.exists(KUBE_SERVICE, "web") && slices().is_empty());
    expect("overlapping", "True/ServiceCreated");
    world.delete(SERVICE, "overlapping");
    wait::until("its Service to go", || !world.exists(KUBE_SERVICE, "other"));
    assert_eq!(world.get(KUBE_SERVICE, "theirs"), untouched);
}
