//! Tests Proxies with a real Envoy.

mod certificates;

use std::{
    io::{Read, Write},
    net::{Ipv6Addr, TcpListener, TcpStream},
    process::Command,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

pub use self::certificates::*;
use crate::harness::{
    api::{CLAIM, NAMESPACE, PROXY, SECRET, SERVICE, items, text},
    envoy::{self, GRPC_PATH, GRPC_PORT, Mount},
    host::Host,
    process::{Process, try_run},
    sandbox, traffic, wait,
    world::{Credential, Role, World},
};

const XDS: [&str; 2] = ["--xds-addr=:18000", "--xds-advertise=192.0.2.1:18000"];

/// The network `red` with the service `web`, and a member host `edge` that runs Envoy.
struct Site {
    world: World,
    red: Credential,
    edge: Host,
    roles: [Role; 3],
}

impl Site {
    fn new(spec: Value) -> Self {
        Self::with_flags(spec, &[])
    }

    fn with_flags(mut spec: Value, flags: &[&str]) -> Self {
        sandbox::tool("envoy");
        let world = World::start();
        let (manager, relay) = (world.manager(&[&XDS, flags].concat()), world.relay("relay-1", &[]));
        let (red, edge) = (world.network("red", json!({})), Host::new("edge"));
        world.service("web", "red", "web");
        (spec["networkRef"], spec["provider"]) = (json!({"name": "red"}), json!("unmanaged"));
        world.create(PROXY, "door", json!({"spec": spec}));
        let agent = red.join(&edge, &[]);
        Self { world, red, edge, roles: [manager, relay, agent] }
    }

    fn backend(&self, name: &str, app: &str) -> (Host, Role) {
        let host = Host::new(name);
        traffic::serve_pages(&host);
        let agent = self.red.join(&host, &["--label", &format!("app={app}")]);
        (host, agent)
    }

    /// Fetches `url` from outside the network.
    fn fetch(&self, url: &str, flags: &[&str]) -> Result<String, String> {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail", "--max-time", "10", "--connect-to"]);
        try_run(curl.arg(format!("::{}:", self.edge.address)).args(flags).arg(url)).map(|page| page.trim().to_owned())
    }

    #[track_caller]
    fn wait_for_page(&self, url: &str, from: &str) {
        wait::until_eq(Ok(format!("hello from {from}")), || self.fetch(url, &[]));
    }

    fn set_listeners(&self, listeners: Value) {
        self.world.patch(PROXY, "door", json!({"spec": {"listeners": listeners}}));
    }
}

fn to(service: &str) -> Value {
    json!({"name": service, "port": 80})
}

fn replicas(world: &World, proxy: &str) -> Vec<Value> {
    items(&world.get(PROXY, proxy)["status"]["replicas"]).to_vec()
}

fn address(replica: &Value, kind: &str) -> String {
    items(&replica["addresses"])
        .iter()
        .find(|address| address["type"] == kind)
        .map(|a| text(&a["address"]))
        .unwrap_or_default()
}

/// Returns the only replica once it has its InternalULA address.
#[track_caller]
fn only_replica(world: &World) -> Value {
    wait::until_some("one replica with an address", || {
        let [replica] = replicas(world, "door").try_into().ok()?;
        Some(replica).filter(|replica| !address(replica, "InternalULA").is_empty())
    })
}

pub fn envoy_serves_http_grpc_and_tcp_from_members_and_follows_them() {
    let routes = json!([
        {"service": to("web")},
        {"pathPrefix": "/api", "service": to("api")},
        {"host": "*.shop.test", "pathPrefix": "/cart/", "service": to("api")},
        {"pathPrefix": GRPC_PATH, "service": {"name": "rpc", "port": GRPC_PORT}},
    ]);
    let logs = json!({"accessLogs": {"json": {"asked": "%REQ(:PATH)%"}}});
    let site = Site::new(
        json!({"listeners": [{"port": 8080, "routes": routes}, {"port": 7000, "service": to("api")}], "telemetry": logs}),
    );
    site.world.wait_for_condition(PROXY, "door", "ResolvedRefs", "False/ServiceNotFound");
    site.world.service("api", "red", "api");
    let spec =
        json!({"networkRef": {"name": "red"}, "appProtocol": "grpc", "selector": {"matchLabels": {"app": "api"}}});
    site.world.create(SERVICE, "rpc", json!({"spec": spec}));
    let (mut first, api) = (site.backend("web-1", "web"), site.backend("api-1", "api"));
    envoy::serve_grpc(&api.0);
    let envoy = Mount::of(&site.world, "door", "mount").run_script(&site.edge);

    for (url, from) in [
        ("any.test:8080/", "web-1"),
        ("any.test:8080/api/v1", "api-1"),
        ("any.test:8080/apis", "web-1"),
        ("any.test:8080/cart", "web-1"),
        ("eu.shop.test:8080/cart", "api-1"),
        ("eu.shop.test:8080/", "web-1"),
        ("any.test:7000/", "api-1"),
    ] {
        site.wait_for_page(&format!("http://{url}"), from);
    }
    wait::until_eq(Ok("hello from api-1".to_owned()), || {
        envoy::call_grpc(&format!("http://{}:8080", site.edge.address))
    });
    envoy.wait_for_log(r#"{"asked":"/api/v1"}"#);
    let status = &site.world.wait_for_condition(PROXY, "door", "Ready", "True/ReplicasConnected")["status"];
    assert_eq!((&status["replicas"][0]["name"], &status["addresses"]), (&json!("edge"), &json!([site.edge.address])));

    let _second = site.backend("web-2", "web");
    site.wait_for_page("http://any.test:8080/", "web-2");
    first.1.process.terminate();
    wait::until("only the second to be left", || {
        let clusters = site.edge.fetch("http://127.0.0.1:9901/clusters").unwrap();
        clusters.lines().filter(|line| line.starts_with("vpcservice/web/") && line.contains("::cx_total")).count() == 1
    });

    // The old Envoy cluster is removed once no route needs it.
    site.set_listeners(json!([{"port": 8080, "routes": [{"service": to("api")}]}]));
    site.wait_for_page("http://any.test:8080/", "api-1");
    wait::until("the cluster to go", || {
        !site.edge.fetch("http://127.0.0.1:9901/clusters").unwrap().contains("vpcservice/web/")
    });
    assert!(site.edge.fetch("http://127.0.0.1:9901/config_dump").unwrap_err().contains("403"));
}

pub fn a_change_wakes_only_the_streams_of_the_proxies_that_use_it() {
    let site = Site::new(json!({"listeners": [{"port": 7000, "service": to("web")}]}));
    let (_first, wakeups) = (site.backend("web-1", "web"), || site.roles[0].metric("vpc_xds_wakeups_total"));
    let _envoy = Mount::of(&site.world, "door", "mount").run_script(&site.edge);
    site.wait_for_page("http://any.test:7000/", "web-1");
    let mut numbers = 0..;
    let mut wakeups_by_another_service = || {
        let (before, name) = (wakeups(), format!("other-{}", numbers.next().unwrap()));
        site.world.service(&name, "red", "web");
        site.world.wait_for_condition(SERVICE, &name, "Ready", "True/EndpointsAvailable");
        wakeups() - before
    };
    // The Proxy's own status changes a few times after its Envoy connects.
    wait::until("five changes in a row that wake nothing", || (0..5).all(|_| wakeups_by_another_service() == 0));
    let (before, _second) = (wakeups(), site.backend("web-2", "web"));
    site.wait_for_page("http://any.test:7000/", "web-2");
    assert!(wakeups() > before);
}

pub fn an_envoy_whose_lan_overlaps_the_network_is_given_no_ipv4_address() {
    let mut site = Site::new(json!({"listeners": [{"port": 8080, "service": to("web")}]}));
    let (backend, [office, stranger]) = (site.backend("web-1", "web"), ["office", "stranger"].map(Host::new));
    let member = site.world.addresses_of("web-1")[1];
    office.ip("address add 198.19.255.254/16 dev eth0");
    stranger.ip(&format!("address add {member}/16 dev eth0"));
    stranger.nft("table ip watch { chain in { type filter hook input priority 0; tcp dport 80 counter; }; }");
    let mut agent = site.red.join(&office, &[]);
    let mount = Mount::of(&site.world, "door", "mount");
    let _envoys = [&office, &site.edge].map(|host| mount.run_script(host));
    wait::until_eq(Ok("hello from web-1\n".to_owned()), || office.fetch("http://127.0.0.1:8080/"));
    site.wait_for_page("http://any.test:8080/", "web-1");

    // A new manager has no report of this Envoy's in which IPv6 works, and must not take that for a change.
    agent.process.kill();
    site.roles[0].process.terminate();
    let _manager = site.world.manager(&XDS);

    // The Envoy on the ordinary host still reaches a server that listens only on IPv4.
    let server = backend.0.enter(|| TcpListener::bind("0.0.0.0:81").unwrap());
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            client.read(&mut [0; 1024]).and_then(|_| client.write_all(b"HTTP/1.0 200 OK\r\n\r\nhello from IPv4")).ok();
        }
    });
    site.set_listeners(json!([{"port": 8081, "service": {"name": "web", "port": 81}}]));
    site.wait_for_page("http://any.test:8081/", "IPv4");
    let endpoints = wait::until_some("the other Envoy's new cluster", || {
        office.fetch("http://127.0.0.1:9901/clusters").ok().filter(|text| text.contains("vpcservice/web/81::[fd"))
    });
    assert!(!endpoints.contains("198.19.") && stranger.nft("list table ip watch").contains("packets 0 "));
}

pub fn tls_needs_the_secrets_consent_and_a_rejected_update_is_a_condition() {
    let tls = json!({"secretRef": {"namespace": NAMESPACE, "name": "shop"}});
    let secure = json!({"port": 8443, "tls": tls, "routes": [{"service": to("web")}]});
    let site = Site::new(json!({"listeners": [secure]}));
    // The edge host has no IPv6 route to the members, so Envoy has to fall back to their IPv4 addresses.
    site.edge.ip("-6 route flush dev vpc0");
    let _backend = site.backend("web-1", "web");
    let _envoy = Mount::of(&site.world, "door", "mount").run_envoy(&site.edge);
    site.world.wait_for_condition(PROXY, "door", "Ready", "False/SecretNotFound");
    let certificate = || {
        let pair = rcgen::generate_simple_self_signed(["shop.test".to_owned()]).unwrap();
        sandbox::write("shop.crt", pair.cert.pem());
        json!({"stringData": {"tls.crt": pair.cert.pem(), "tls.key": pair.signing_key.serialize_pem()}})
    };
    site.world.create(SECRET, "shop", certificate());
    site.world.wait_for_condition(PROXY, "door", "Ready", "False/NotAllowed");
    let trusted = sandbox::scratch().join("shop.crt");
    let fetch = || site.fetch("https://shop.test:8443/", &["--cacert", trusted.to_str().unwrap()]);
    assert!(fetch().is_err());
    site.world.patch(
        SECRET,
        "shop",
        json!({"metadata": {"annotations": {"vpc.apoxy.dev/allow-networks": "blue, red"}}}),
    );
    wait::until_eq(Ok("hello from web-1".to_owned()), fetch);
    site.world.patch(SECRET, "shop", certificate());
    wait::until_eq(Ok("hello from web-1".to_owned()), fetch);

    let _occupant = site.edge.enter(|| TcpListener::bind("0.0.0.0:7000").unwrap());
    site.set_listeners(json!([secure, {"port": 7000, "service": to("web")}]));
    let proxy = site.world.wait_for_condition(PROXY, "door", "ConfigAccepted", "False/Rejected");
    assert!(proxy["status"]["conditions"].to_string().contains("Address already in use"), "{proxy}");
    assert!(fetch().is_ok());
    site.set_listeners(json!([secure]));
    site.world.wait_for_condition(PROXY, "door", "Ready", "True/ReplicasConnected");
}

pub fn on_sigterm_it_serves_for_the_minimum_and_waits_for_connections_up_to_the_timeout() {
    let site = Site::new(json!({"listeners": [{"port": 8080, "routes": [{"service": to("web")}]}]}));
    let _backend = site.backend("web-1", "web");
    let start = |minimum: u64, timeout: u64| {
        let shutdown = json!({"minimumDrainTime": format!("{minimum}s"), "drainTimeout": format!("{timeout}s")});
        site.world.patch(PROXY, "door", json!({"spec": {"shutdown": shutdown}}));
        site.world.wait_for_condition(PROXY, "door", "Ready", "False/NoReplicas");
        let envoy = Mount::of(&site.world, "door", "mount").run_script(&site.edge);
        site.wait_for_page("http://any.test:8080/", "web-1");
        envoy
    };
    let stop = |mut envoy: Process, meanwhile: &dyn Fn()| {
        let started = Instant::now();
        envoy.signal(Signal::SIGTERM);
        meanwhile();
        assert!(envoy.exit_status().success());
        started.elapsed()
    };
    // A draining Envoy still serves and asks clients to close. With no open connection, it skips the 1 h timeout.
    let is_draining = || site.fetch("http://any.test:8080/", &["--include"]).unwrap().contains("connection: close");
    assert!(stop(start(5, 3600), &|| wait::until("it to drain", is_draining)) >= Duration::from_secs(5));

    let envoy = start(0, 3);
    let mut held = TcpStream::connect((site.edge.address, 8080)).unwrap();
    held.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    held.read_exact(&mut [0; 12]).unwrap();
    assert!(stop(envoy, &|| ()) >= Duration::from_secs(3));
}

pub fn a_credential_yields_only_its_own_proxys_configuration() {
    let site = Site::new(json!({"listeners": [{"port": 8080, "routes": [{"service": to("web")}]}]}));
    let (world, _backend) = (&site.world, site.backend("web-1", "web"));
    world.network("blue", json!({}));
    world.create(
        PROXY,
        "other",
        json!({"spec": {"networkRef": {"name": "blue"}, "listeners": [{"port": 9000, "service": to("web")}]}}),
    );
    let mount = |proxy| Mount::of(world, proxy, proxy);
    let admin = |path| site.edge.fetch(&format!("http://127.0.0.1:9901/{path}")).unwrap_or_default();
    for cluster in ["door", "absent"] {
        let impostor =
            mount("other").edit(|bootstrap| bootstrap["node"]["cluster"] = json!(cluster)).run_envoy(&site.edge);
        impostor.wait_for_log("closed: 16, the%20token%20is%20not");
        assert!(replicas(world, "door").is_empty() && !admin("clusters").contains("vpcservice"));
    }
    // Naming another network's service gives no endpoints.
    let honest = mount("other").run_envoy(&site.edge);
    wait::until("its own listener", || admin("listeners").contains("port-9000"));
    assert!(!admin("clusters").lines().any(|line| line.starts_with("vpcservice/") && line.contains("::cx_total")));
    drop(honest);

    let _envoy = mount("door").run_envoy(&site.edge);
    site.wait_for_page("http://any.test:8080/", "web-1");
    assert_eq!(only_replica(world)["name"], site.edge.address.to_string());
    world.delete(SECRET, "vpc-proxy-door");
    wait::until_eq(0, || replicas(world, "door").len());
}

pub fn a_replica_keeps_its_address_across_managers_and_leaves_no_ghost() {
    sandbox::tool("envoy");
    let world = World::start();
    let flags = |listen| [listen, "--xds-advertise=192.0.2.1:18000,192.0.2.1:18001", "--claim-quarantine=1h"];
    let mut first = world.manager(&flags("--xds-addr=:18000"));
    world.create(PROXY, "door", json!({}));
    let host = Host::new("edge");
    let describe = |external: &'static str| {
        move |bootstrap: &mut Value| {
            bootstrap["node"]["metadata"] = json!({"name": "one", "external_address": external});
            bootstrap["node"]["locality"] = json!({"region": "eu", "zone": "a"});
        }
    };
    let envoy = Mount::of(&world, "door", "one").edit(describe("203.0.113.1")).run_envoy(&host);
    let before = only_replica(&world);
    let ula = address(&before, "InternalULA");
    assert!("fd61:706f:7879::/96".parse::<ipnet::Ipv6Net>().unwrap().contains(&ula.parse::<Ipv6Addr>().unwrap()));
    assert_eq!(
        [address(&before, "ExternalIP"), address(&before, "InternalIP")],
        ["203.0.113.1".to_owned(), host.address.to_string()]
    );
    assert_eq!((&before["name"], &before["locality"]), (&json!("one"), &json!("eu/a")));
    let proxy = world.get(PROXY, "door");
    assert_eq!(proxy["metadata"]["finalizers"], json!(["proxy.core.apoxy.dev/finalizer"]));
    assert_eq!(proxy["spec"]["shutdown"], json!({"drainTimeout": "30s", "minimumDrainTime": "30s"}));

    let mut second = world.manager(&flags("--xds-addr=:18001"));
    first.process.terminate();
    wait::until("it to move", || only_replica(&world)["manager"] != before["manager"]);
    assert_eq!(address(&only_replica(&world), "InternalULA"), ula);

    // The replica's successor starts with another address before the replica ends.
    let elsewhere = Host::new("elsewhere");
    let successor = Mount::of(&world, "door", "two").edit(describe("203.0.113.2")).run_envoy(&elsewhere);
    wait::until_eq(json!(["203.0.113.2"]), || world.get(PROXY, "door")["status"]["addresses"].take());
    drop(envoy);
    wait::until_eq(1, || second.metric("vpc_xds_streams"));
    assert_eq!(["ExternalIP", "InternalULA"].map(|kind| address(&only_replica(&world), kind)), ["203.0.113.2", &ula]);

    // The replica's manager is dead, so no manager sees the replica disconnect.
    second.process.kill();
    drop(successor);
    let mut third = world.manager(&flags("--xds-addr=:18000"));
    wait::until_eq(0, || replicas(&world, "door").len());
    world.wait_for_condition(PROXY, "door", "Ready", "False/NoReplicas");
    assert_eq!(world.list(CLAIM, "").len(), 1);
    third.process.terminate();
    let _fourth = world.manager(&[XDS[0], XDS[1], "--claim-quarantine=1s"]);
    wait::until_eq(0, || world.list(CLAIM, "").len());

    let envoy = Mount::of(&world, "door", "three").run_envoy(&host);
    only_replica(&world);
    drop(envoy);
    wait::until_eq((0, 0), || (replicas(&world, "door").len(), world.list(CLAIM, "").len()));
    let _envoy = Mount::of(&world, "door", "three").run_envoy(&host);
    only_replica(&world);
    world.delete(PROXY, "door");
    wait::until("it to go", || !world.exists(PROXY, "door"));
    assert!(world.list(CLAIM, "").is_empty() && !world.exists(SECRET, "vpc-proxy-door"));
}
