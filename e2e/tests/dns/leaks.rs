//! Tests that certain names never reach the host's own DNS servers.

use std::{
    fs,
    net::{IpAddr, UdpSocket},
    process::Command,
    thread,
    time::Duration,
};

use hickory_proto::{
    op::ResponseCode,
    rr::{
        Name, RData,
        RecordType::{A, PTR},
    },
};
use serde_json::json;

use super::{AGENT, start_resolved};
use crate::harness::{
    api::{NETWORK, SERVICE},
    host::{GATEWAY, Host},
    internet::{HOME, Internet, PUBLIC},
    name_server::NameServer,
    process::{Process, try_run},
    sandbox::scratch,
    traffic::{Over, dns_query, outcome, resolve, serve_pages_on},
    wait,
    world::World,
};

/// Looks up `name` with the C library's resolver.
fn look_up(host: &Host, name: &str) -> Option<String> {
    let found = try_run(host.command("getent").args(["hosts", name])).ok()?;
    found.lines().next().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn proxied(mut curl: Command, name: &str) -> Result<String, String> {
    let proxy = ["--disable", "--silent", "--show-error", "--max-time", "20", "--proxy", "socks5h://127.0.0.1:1080"];
    try_run(curl.args(proxy).arg(format!("http://{name}:8080/")))
}

/// Forwards DNS queries from one address to another, as dnsmasq does.
fn forward_queries(host: &Host, from: &str, to: &'static str) {
    let clients = host.enter(|| UdpSocket::bind(from).unwrap());
    let forward = move || {
        let mut message = [0; 1500];
        while let Ok((length, client)) = clients.recv_from(&mut message) {
            let server = UdpSocket::bind("0.0.0.0:0").unwrap();
            server.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            match server.send_to(&message[..length], to).and_then(|_| server.recv(&mut message)) {
                Ok(length) => clients.send_to(&message[..length], client).ok(),
                Err(_) => {
                    (message[2], message[3]) = (message[2] | 0x80, ResponseCode::ServFail.low());
                    clients.send_to(&message[..length], client).ok()
                }
            };
        }
    };
    host.enter(|| thread::spawn(forward));
}

pub fn with_an_exit_node_every_query_goes_through_it_in_both_modes() {
    let (world, _manager, _relay) = World::running();
    let (net, phone) = (Internet::new(), Host::new("phone"));
    let Internet { exit, home, laptop, server } = &net;
    net.connect(&phone);
    serve_pages_on(server, 8080);
    // The clients' local DNS servers know only the relay's name.
    let near = [
        home.enter(|| NameServer::start(([10, 0, 0, 1], 53), "relay.test", GATEWAY)),
        NameServer::start((GATEWAY, 53), "relay.test", GATEWAY),
    ];
    let far = exit.enter(|| NameServer::start(([127, 0, 0, 1], 53), "www.example.test", PUBLIC[1]));
    exit.set_resolv_conf("nameserver 127.0.0.1\n");
    phone.set_resolv_conf(&format!("nameserver {GATEWAY}\n"));
    let (red, mut exit_agent) = net.with_exit_node(&world);
    let flags = ["--exit-node=edge", "--relay=relay.test:6081"];
    let start = || {
        let agent = Process::start("agent-laptop", red.agent_command(laptop).args(flags));
        agent.wait_for_log("0.0.0.0/0 is reached through the network");
        agent
    };
    let page = Ok("hello from server\n".to_owned());

    // The host's resolver is in turn on its link, beyond its gateway, at a public address and at an IPv6 address.
    laptop.set_resolv_conf(&format!("nameserver {}\n", HOME[1]));
    let mut agent = start();
    let container = Host::container(laptop, "container");
    container.set_resolv_conf(&format!("nameserver {}\noptions timeout:1 attempts:1\n", HOME[1]));
    wait::until_eq(page.clone(), || container.fetch("http://www.example.test:8080/"));
    for resolver in [HOME[1], "10.9.0.53", "203.0.113.53", HOME[0]] {
        laptop.set_resolv_conf(&format!("nameserver {resolver}\n"));
        wait::until_eq(page.clone(), || laptop.fetch("http://www.example.test:8080/"));
    }
    for over in [Over::Udp, Over::Tcp] {
        assert_eq!(outcome(&dns_query(laptop, "10.0.0.1:53", over, "www.example.test", A)), Ok(vec![PUBLIC[1]]));
    }
    let _phone = red.start_agent(&phone, &[&flags[..], &["--userspace", "--dns-addr=127.0.0.1:5300"]].concat()).ready();
    wait::until_eq(page.clone(), || proxied(phone.command("curl"), "www.example.test"));
    assert!(proxied(phone.command("curl"), "missing.test").is_err());
    for over in [Over::Udp, Over::Tcp] {
        assert_eq!(outcome(&dns_query(&phone, "127.0.0.1:5300", over, "www.example.test", A)), Ok(vec![PUBLIC[1]]));
    }

    // After a crash, the next agent still finds its relay by name.
    laptop.set_resolv_conf(&format!("nameserver {}\n", HOME[1]));
    agent.kill();
    assert_eq!(look_up(laptop, "after-a-crash.test"), None);
    assert_eq!(look_up(&container, "after-a-crash.test"), None);
    start().terminate();

    // A forwarder on the host itself is blocked like all other traffic until the tunnel is up.
    forward_queries(laptop, "127.0.0.2:53", "10.0.0.1:53");
    laptop.set_resolv_conf("nameserver 127.0.0.2\n");
    let known = scratch().join("state-laptop/addresses.json");
    fs::remove_file(&known).ok();
    let mut agent = start();
    wait::until_eq(page.clone(), || laptop.fetch("http://www.example.test:8080/"));
    wait::until("the relay's address to be stored", || known.exists());
    agent.kill();
    start().terminate();

    let _resolved = start_resolved(laptop, HOME[1]);
    let agent = start();
    agent.wait_for_log("systemd-resolved now resolves");
    wait::until_eq(page, || laptop.fetch("http://www.example.test:8080/"));

    exit_agent.process.terminate();
    agent.wait_for_log("no router is left for 0.0.0.0/0");
    assert_eq!(look_up(laptop, "no-exit.test"), None);
    assert!(proxied(phone.command("curl"), "no-exit.test").is_err());
    assert_eq!(near.map(|server| server.asked()), [["relay.test"]; 2]);
    assert!(far.asked().contains(&"missing.test".to_owned()));
}

pub fn the_networks_names_and_addresses_never_reach_the_hosts_servers() {
    let (world, _manager, mut relay) = World::running();
    let outside = NameServer::start((GATEWAY, 53), "www.example.test", [203, 0, 113, 1]);
    let red = world.network("red", json!({}));
    let [host, sidecar, phone, dns, laptop] = ["a", "sidecar", "phone", "dns", "laptop"].map(Host::new);
    let own_servers = format!("nameserver {GATEWAY}\nsearch lan\n");
    [&host, &sidecar, &phone].into_iter().for_each(|host| host.set_resolv_conf(&own_servers));
    let (_agent, mut dns_agent) = (red.join(&host, &[]), red.join(&dns, &["--label=app=web"]));
    // This configuration sends all of the host's queries to the network's servers.
    host.set_resolv_conf(&format!("nameserver 198.19.0.1\n{own_servers}"));
    let service =
        json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": service}));
    let vip = wait::until_some("the service", || resolve(&host, "web.red.vpc.internal").ok()?.pop());
    let _resolved = start_resolved(&laptop, &format!("{GATEWAY}\nDomains=lan"));
    let laptop_agent = red.start_agent(&laptop, &[]).ready();
    laptop_agent.process.wait_for_log("systemd-resolved now resolves");

    let addresses = world.addresses_of("dns");
    for (asker, server) in [(&host, AGENT), (&laptop, "127.0.0.53:53")] {
        let name_of = |address: IpAddr| {
            let reply = dns_query(asker, server, Over::Udp, Name::from(address).to_ascii().trim_end_matches('.'), PTR);
            let name = reply
                .answers
                .iter()
                .find_map(|record| if let RData::PTR(name) = &record.data { Some(name.to_ascii()) } else { None });
            name.unwrap_or_else(|| format!("{:?}", reply.metadata.response_code))
        };
        let names = [addresses[0], addresses[1], vip, [198, 19, 200, 200].into()].map(name_of);
        assert_eq!(
            names,
            ["dns.member.red.vpc.internal.", "dns.member.red.vpc.internal.", "web.red.vpc.internal.", "NXDomain"]
        );
        assert_eq!(
            outcome(&dns_query(asker, server, Over::Udp, "gone.red.vpc.internal.lan", A)),
            Err("NXDomain".into())
        );
    }
    assert_eq!(look_up(&host, "gone.red.vpc.internal"), None);
    assert_eq!(resolve(&host, "www.example.test"), Ok(vec![[203, 0, 113, 1].into()]));

    serve_pages_on(&dns, 8080);
    dns.enter(|| NameServer::start((addresses[1], 5353), "wiki.corp.test", addresses[1]));
    world.patch(NETWORK, "red", json!({"spec": {"dns": {"servers": [format!("{}:5353", addresses[1])]}}}));
    wait::until_eq(Ok(vec![addresses[1]]), || {
        // Until the change has arrived, the test queries only a name that the host's server is allowed to see.
        resolve(&host, "www.example.test").err().ok_or(String::new())?;
        resolve(&host, "wiki.corp.test")
    });
    let _phone = red.start_agent(&phone, &["--userspace"]).ready();
    assert_eq!(proxied(phone.command("curl"), "wiki.corp.test").unwrap(), "hello from dns\n");
    sidecar.set_resolv_conf(&format!("nameserver {GATEWAY}\nsearch cluster.local\n"));
    let start_sidecar = || red.start_agent(&sidecar, &["--edit-resolv-conf", "--dns-addr=127.0.0.153:53"]);
    let mut sidecar_agent = start_sidecar().ready();
    sidecar_agent.process.wait_for_log("this host now resolves");

    dns_agent.process.terminate();
    relay.process.terminate();
    sidecar_agent.process.kill();
    sidecar_agent = start_sidecar();
    sidecar_agent.process.wait_for_log("cannot join");
    for name in ["wiki.corp.test.", "dns.member.red.vpc.internal."] {
        assert_eq!([&host, &sidecar].map(|asker| look_up(asker, name)), [None, None], "{name}");
    }
    assert!(proxied(phone.command("curl"), "wiki.corp.test").is_err());
    assert_eq!(look_up(&sidecar, "db.cluster.local."), None);
    assert_eq!(outside.asked(), ["db.cluster.local", "www.example.test"]);
}
