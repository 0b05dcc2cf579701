//! Tests members that are lost without notice, or are stopped while they carry other members' connections.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{NAMESPACES, PROXY, SERVICE, text},
    bridge::ALLOW_NETWORKS,
    envoy::Mount,
    host::{GATEWAY, Host},
    internet::GLANCE,
    lan::{self, Lan},
    load::{Load, Request},
    sandbox,
    site::{KUBE_SERVICE, KUBE_SLICE},
    traffic,
    wait::{self, TIMEOUT},
    world::{Role, World},
};

const GRACE: Duration = Duration::from_secs(3);

pub fn a_lost_endpoint_fails_only_the_requests_of_its_first_three_seconds_whoever_chooses() {
    sandbox::tool("envoy");
    let world = World::start_at(GATEWAY);
    world.grant_bridging("endpointslices");
    let manager = world.manager(&["--bridge=on", "--xds-addr=:18000", "--xds-advertise=192.0.2.1:18000"]);
    let (_relay, red) = (world.relay("relay-1", &[]), world.network("red", json!({})));
    let [kept, lost, client, idle, laptop, edge, node, gateway] =
        ["kept", "lost", "client", "idle", "laptop", "edge", "node", "gateway"].map(Host::new);
    create_services(&world, [&kept, &lost]);
    let _backends = [&kept, &lost].map(|host| {
        traffic::serve_pages(host);
        let socket = traffic::udp_socket(host, ([0; 4], 80));
        thread::spawn(move || {
            loop {
                socket.recv_from(&mut [0; 64]).and_then(|(_, client)| socket.send_to(b"!", client)).ok();
            }
        });
        red.join(host, &["--label=app=web"])
    });
    let agents = [&client, &idle, &edge].map(|host| red.join(host, &[]));
    node.ip(&format!("route add default via {GATEWAY}"));
    let _others = [red.start_agent(&laptop, &["--userspace"]), world.node_member(&node, &red), world.gateway(&gateway)];
    let _envoy = Mount::of(&world, "door", "mount").run_envoy(&edge);

    let vip = |name: &str, port| {
        let status = world.wait_for_condition(SERVICE, name, "Ready", "True/EndpointsAvailable")["status"].take();
        SocketAddr::new(text(&status["vips"][1]).parse().unwrap(), port)
    };
    world.wait_for_condition(SERVICE, "web", "Published", "True/ServiceCreated");
    let ours = json!({"service.kubernetes.io/service-proxy-name": "vpc-operator"});
    world.patch(KUBE_SERVICE, "web", json!({"metadata": {"labels": ours}}));
    let published: IpAddr = text(&world.get(KUBE_SERVICE, "web")["spec"]["clusterIP"]).parse().unwrap();
    let web = vip("web", 80);
    let loads = [
        Load::start("a VIP", client.network(), Request::Page(web)),
        Load::start("a VIP over UDP", client.network(), Request::Datagram(web)),
        Load::start("a VIP in userspace", laptop.network(), Request::ProxiedPage(web)),
        Load::start("a gateway", client.network(), Request::Page(vip("sql", 5432))),
        Load::start("a gateway over UDP", client.network(), Request::Datagram(vip("stats", 8125))),
        Load::start("the service proxy", node.network(), Request::Page((published, 80).into())),
        Load::start("Envoy's routes", client.network(), Request::Page((edge.address, 8080).into())),
        Load::start("Envoy's TCP proxy", client.network(), Request::Page((edge.address, 7000).into())),
    ];
    Load::wait_until_steady(&loads);
    let members = || traffic::resolve(&client, "headless.red.vpc.internal").map(|members| members.len());
    let from_lost = |host: &Host, at: SocketAddr| {
        wait::until_eq(Ok("hello from lost\n".to_owned()), || host.fetch(&format!("http://{at}/")));
    };
    let callers = [(&client, web), (&node, (published, 80).into()), (&client, (edge.address, 8080).into())];
    callers.iter().for_each(|(host, at)| from_lost(host, *at));
    assert_eq!(members(), Ok(2));

    // The lost node may also have run the leading manager, in which case no list of endpoints changes.
    manager.process.signal(Signal::SIGSTOP);
    lost.ip("link set eth0 down");
    let since = Instant::now() + GRACE;
    // Half of these connections are first sent to the lost member.
    let connect = || idle.enter(|| TcpStream::connect_timeout(&web, TIMEOUT).unwrap());
    thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(connect))));
    Load::assert_none_failed(&loads, since, "a member's loss");
    assert_eq!(members(), Ok(1));
    agents[0].process.wait_for_log("does not answer, so its services use their others");

    lost.ip("link set eth0 up");
    callers.iter().for_each(|(host, at)| from_lost(host, *at));
    assert_eq!(members(), Ok(2));
}

/// Creates services with the hosts as the members behind `web`, `headless` and the Proxy, and as stand-ins for the pods
/// behind `sql` and `stats`.
fn create_services(world: &World, hosts: [&Host; 2]) {
    world.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    let spec = json!({
        "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}},
        "ports": [{"name": "http", "port": 80}, {"name": "echo", "port": 80, "protocol": "UDP"}],
        "publish": {"namespace": "default", "name": "web"},
    });
    world.create(SERVICE, "web", json!({"spec": spec}));
    world.service("headless", "red", "web");
    let web = json!({"name": "web", "port": 80});
    let listeners = json!([{"port": 8080, "routes": [{"service": web}]}, {"port": 7000, "service": web}]);
    let spec = json!({"networkRef": {"name": "red"}, "provider": "unmanaged", "listeners": listeners});
    world.create(PROXY, "door", json!({"spec": spec}));

    world.stand_in_service("red", hosts[0]);
    world.stand_in_pod("default", "db-1", &hosts[1].address.to_string(), json!({}));
    let endpoint = |number: usize| json!({"addresses": [hosts[number].address], "targetRef": {"kind": "Pod", "name": format!("db-{number}")}});
    world.patch(KUBE_SLICE, "db", json!({"endpoints": [endpoint(0), endpoint(1)]}));
    for port in ["sql", "stats"] {
        world.service_ref(port, "red", json!({"namespace": "default", "name": "db", "port": port}));
    }
}

pub fn a_stop_waits_for_connections_that_are_forwarded_routed_or_proxied() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let [first, second, docker, client, laptop] = ["first", "second", "docker", "client", "laptop"].map(Host::new);
    let (office, container) = (Lan::new(1, &[&first, &second]), Host::container(&docker, "container"));
    lan::tell_source(&container, 80);
    docker.nft("add rule ip docker in tcp dport 50051 dnat to 172.17.0.2:80");
    let start = |host, flags: &[&str]| red.start_agent(host, &[flags, &["--drain-timeout=10m"]].concat()).ready();
    let stop = |agent: &Role| {
        agent.process.signal(Signal::SIGTERM);
        agent.process.wait_for_log("for 1 connections to end");
    };
    let (mut router, mut publisher) = (start(&first, &["--route", &office.ranges()]), start(&docker, &[]));
    let _client = start(&client, &["--accept-routes"]);
    let dial =
        |to: SocketAddr| wait::until_some("a route", || client.enter(|| TcpStream::connect_timeout(&to, TIMEOUT)).ok());

    let mut forwarded = dial((world.addresses_of("docker")[1], 50051).into());
    lan::ask(&mut forwarded, TIMEOUT).unwrap();
    stop(&publisher);
    lan::ask(&mut forwarded, TIMEOUT).unwrap();
    drop(forwarded);

    let server = (office.addresses(100)[1], 80);
    let mut routed = dial(server.into());
    let _second = start(&second, &["--route", &office.ranges()]);
    stop(&router);
    wait::until_eq(Ok(office.addresses(2)[1]), || lan::source_seen(&client, server, GLANCE));
    assert_eq!(lan::ask(&mut routed, TIMEOUT).unwrap(), office.addresses(1)[1]);
    drop(routed);

    let (address, slow) = (world.addresses_of("client")[1], client.enter(|| TcpListener::bind("0.0.0.0:7").unwrap()));
    let mut proxy = start(&laptop, &["--userspace", &format!("--forward=2000={address}:7")]);
    let (mut asker, mut text) = (laptop.enter(|| TcpStream::connect("127.0.0.1:2000").unwrap()), [0; 6]);
    asker.write_all(b"ready?").unwrap();
    let mut answerer = slow.accept().unwrap().0;
    answerer.read_exact(&mut text).unwrap();
    stop(&proxy);
    answerer.write_all(b"ready!").and_then(|()| asker.read_exact(&mut text)).unwrap();
    assert_eq!(&text, b"ready!");
    drop((asker, answerer));
    assert!([&mut publisher, &mut router, &mut proxy].map(|agent| agent.process.exit_status().success()) == [true; 3]);
}
