//! Tests how members resolve names.

mod leaks;
mod setup;

use std::{fs, net::UdpSocket};

use hickory_proto::rr::RecordType::{A, AAAA, MX};
use serde_json::json;

pub use self::{leaks::*, setup::*};
use crate::harness::{
    api::{NETWORK, SERVICE, TUNNEL},
    host::{GATEWAY, Host},
    name_server::NameServer,
    process::{Process, run, try_run},
    sandbox::{self, tool},
    traffic::{self, Over, dns_query, outcome, resolve},
    wait,
    world::World,
};

const AGENT: &str = "198.19.0.1:53";

pub fn services_and_members_resolve_over_udp_and_tcp_and_follow_changes() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let (client, server) = (Host::new("client"), Host::new("server"));
    let (_client, mut backend) = (red.join(&client, &[]), red.join(&server, &["--label=app=web"]));
    assert_eq!(resolve(&client, "web.red.vpc.internal"), Err("NXDomain".into()));
    world.service("web", "red", "web");
    let [ipv6, ipv4] = world.addresses_of("server").try_into().unwrap();
    wait::until_eq(Ok(vec![ipv4]), || resolve(&client, "web.red.vpc.internal"));
    // Each family has its own EndpointSlice, and they arrive one after the other.
    wait::until_eq(Ok(vec![ipv6]), || outcome(&dns_query(&client, AGENT, Over::Udp, "web.red.vpc.internal", AAAA)));
    for over in [Over::Udp, Over::Tcp] {
        for name in ["WEB.Red.vpc.internal", "server.member.red.vpc.internal"] {
            let answers = [A, AAAA, MX].map(|kind| outcome(&dns_query(&client, AGENT, over, name, kind)).unwrap());
            assert_eq!(answers, [vec![ipv4], vec![ipv6], vec![]], "{name}");
        }
    }

    world.patch(SERVICE, "web", json!({"spec": {"hostname": "shop"}}));
    wait::until_eq(Ok(vec![ipv4]), || resolve(&client, "shop.red.vpc.internal"));
    assert_eq!(resolve(&client, "web.red.vpc.internal"), Err("NXDomain".into()));

    let usurper = Host::new("usurper");
    let second = red.join(&usurper, &["--name=server"]);
    second.process.wait_for_log("another member holds the name server");
    assert_eq!(resolve(&client, "server.member.red.vpc.internal"), Ok(vec![ipv4]));
    backend.process.terminate();
    wait::until_eq(Ok(vec![]), || resolve(&client, "shop.red.vpc.internal"));
    assert_eq!(resolve(&client, "server.member.red.vpc.internal"), Ok(vec![world.addresses_of("server")[1]]));

    let member = |n| {
        let spec = json!({"networkRef": {"name": "red"}, "relayRef": {"name": "absent"}});
        let labels = json!({"vpc.apoxy.dev/network": "red", "app": "web"});
        (
            format!("t-{n}"),
            json!({"metadata": {"labels": labels}, "spec": spec, "status": {"addresses": [format!("198.19.9.{n}")]}}),
        )
    };
    world.create_all(TUNNEL, (0..150).map(member));
    wait::until_eq(150, || dns_query(&client, AGENT, Over::Tcp, "shop.red.vpc.internal", A).answers.len());
    assert!(dns_query(&client, AGENT, Over::Udp, "shop.red.vpc.internal", A).metadata.truncation);
}

pub fn spec_dns_is_applied_and_other_names_resolve_as_before() {
    let (world, _manager, _relay) = World::running();
    NameServer::start((GATEWAY, 53), "www.example.test", [203, 0, 113, 1]);
    NameServer::start((GATEWAY, 5353), "wiki.corp.test", [203, 0, 113, 2]);
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    host.set_resolv_conf(&format!("nameserver {GATEWAY}\n"));
    let _agent = red.join(&host, &[]);
    let own = world.addresses_of("a")[1];
    for over in [Over::Udp, Over::Tcp] {
        assert_eq!(outcome(&dns_query(&host, AGENT, over, "www.example.test", A)), Ok(vec![[203, 0, 113, 1].into()]));
    }
    assert_eq!(resolve(&host, "wiki"), Err("NXDomain".into()));

    let dns = json!({"servers": ["192.0.2.1:9", "192.0.2.1:5353"], "searchDomains": ["red.vpc.internal", "corp.test"]});
    world.patch(NETWORK, "red", json!({"spec": {"dns": dns}}));
    wait::until_eq(Ok(vec![[203, 0, 113, 2].into()]), || resolve(&host, "wiki"));
    assert_eq!(resolve(&host, "www.example.test"), Err("NXDomain".into()));
    assert_eq!(resolve(&host, "a.member"), Err("NXDomain".into()));
    world.patch(NETWORK, "red", json!({"spec": {"dns": {"ndots": 2}}}));
    wait::until_eq(Ok(vec![own]), || resolve(&host, "a.member"));
    traffic::serve_pages(&host);
    assert_eq!(host.fetch("http://a.member/").unwrap(), "hello from a\n");
    // As with systemd-resolved, the network's servers get only the names in the network's search domains.
    let found = ["wiki", "www.example.test"].map(|name| host.look_up(name));
    assert_eq!(found, [Some([203, 0, 113, 2].into()), Some([203, 0, 113, 1].into())]);

    // The name also exists in the second search domain, which must not answer while the first one's servers fail.
    let dns = json!({"servers": ["192.0.2.1:9"], "searchDomains": ["corp.test", "member.red.vpc.internal"]});
    world.patch(NETWORK, "red", json!({"spec": {"dns": dns}}));
    wait::until_eq(Err("ServFail".into()), || resolve(&host, "wiki"));
    for server in [AGENT, "127.0.0.154:53", "192.0.2.1:53"] {
        assert_eq!(outcome(&dns_query(&host, server, Over::Udp, "a", A)), Err("ServFail".into()), "{server}");
    }
}

pub fn an_exposed_server_answers_a_stranger_with_no_more_than_it_has_sent() {
    let (world, _manager, _relay) = World::running();
    let (red, [host, stranger]) = (world.network("red", json!({})), ["a", "stranger"].map(Host::new));
    let _agent = red.join(&host, &["--dns-addr=:5300"]);
    let (own, name) = (world.addresses_of("a")[1], "a.member.red.vpc.internal");
    let at = format!("{}:5300", host.address);
    let reply = dns_query(&stranger, &at, Over::Udp, name, A);
    assert!(reply.metadata.truncation && reply.answers.is_empty() && reply.authorities.is_empty());
    assert_eq!(outcome(&dns_query(&stranger, &at, Over::Tcp, name, A)), Ok(vec![own]));
    host.ip("address add 10.1.0.1/24 dev eth0");
    stranger.ip("address add 10.1.0.2/24 dev eth0");
    for (asker, server) in [(&stranger, "10.1.0.1:5300"), (&host, "127.0.0.1:5300")] {
        assert_eq!(outcome(&dns_query(asker, server, Over::Udp, name, A)), Ok(vec![own]), "{server}");
    }
}

pub fn an_agent_whose_own_server_comes_first_can_still_resolve_its_relay() {
    let (world, _manager, mut relay) = World::running();
    NameServer::start((GATEWAY, 53), "relay.example.test", GATEWAY.octets());
    // The network's DNS server is unreachable, as when it is itself a member or is down.
    let (red, host) = (world.network("red", json!({"dns": {"servers": ["198.19.9.9"]}})), Host::new("a"));
    // Until the agent has joined, queries to its resolver take the default route and get no answer.
    host.ip(&format!("route add default via {GATEWAY}"));
    host.set_resolv_conf(&format!("nameserver 198.19.0.1\nnameserver {GATEWAY}\n"));
    let _agent = red.start_agent(&host, &["--relay=relay.example.test:6081"]).ready();

    host.set_resolv_conf("nameserver 198.19.0.1\n");
    relay.process.terminate();
    let _relay = world.relay("relay-1", &[]);
    world.tunnel_of("a");
}

pub fn it_serves_where_it_is_told_or_beside_another_server() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let (told, crowded) = (Host::new("told"), Host::new("crowded"));
    let _other_server = crowded.enter(|| UdpSocket::bind("0.0.0.0:53").unwrap());
    for (host, flags) in [(&told, &["--dns-addr=127.0.0.1:5300"][..]), (&crowded, &[])] {
        let agent = red.start_agent(host, &[flags, &["--no-host-dns"]].concat()).ready();
        let advice = agent.process.wait_for_log("have your resolver forward that domain to");
        let server = advice.rsplit(' ').next().unwrap();
        assert!(flags.iter().all(|flag| flag.ends_with(server)));
        let (expected, name) = (world.addresses_of(&host.name)[1], format!("{}.member.red.vpc.internal", host.name));
        assert_eq!(outcome(&dns_query(host, server, Over::Udp, &name, A)), Ok(vec![expected]));
        assert_eq!(outcome(&dns_query(host, server, Over::Udp, "example.test", A)), Err("Refused".into()));
        assert_eq!(host.resolv_conf(), "");
    }
}

/// Points the host's resolver at systemd-resolved. On a machine that runs systemd-resolved itself, /etc/resolv.conf is
/// already a link to the file that it writes.
fn point_at_resolved(host: &Host, contents: &str) {
    if !fs::read_link("/etc/resolv.conf").is_ok_and(|target| target.ends_with("stub-resolv.conf")) {
        host.set_resolv_conf(contents);
    }
}

/// Starts the real systemd-resolved on a D-Bus that only this host uses.
pub fn start_resolved(host: &Host, server: &str) -> [Process; 2] {
    host.empty_run();
    // systemd-resolved switches to this user, and the user namespace maps only root.
    host.replace_file("/etc/passwd", "root:x:0:0::/:/bin/sh\nsystemd-resolve:x:0:0::/:/bin/false\n");
    point_at_resolved(host, "nameserver 127.0.0.53\n");
    let settings =
        format!("[Resolve]\nDNS={server}\nFallbackDNS=\nLLMNR=no\nMulticastDNS=no\nDNSSEC=no\nDNSOverTLS=no\n");
    let script = r#"mkdir -p /run/systemd/resolved.conf.d && cp "$0" /run/systemd/resolved.conf.d/zz.conf"#;
    run(host.command("sh").args(["-c", script, &sandbox::write("resolved.conf", settings)]));
    let dbus = host.start_bus();
    let resolved = Process::start("resolved", &mut host.command(tool("systemd-resolved")));
    wait::until("systemd-resolved", || try_run(host.command(tool("resolvectl")).arg("dns")).is_ok());
    [dbus, resolved]
}

pub fn systemd_resolved_gets_the_zone_of_each_network_and_forgets_it() {
    let (world, _manager, _relay) = World::running();
    NameServer::start((GATEWAY, 53), "www.example.test", [203, 0, 113, 1]);
    let (red, blue) = (
        world.network("red", json!({"dns": {"searchDomains": ["red.vpc.internal"]}})),
        world.network("blue", json!({})),
    );
    world.service("web", "red", "web");
    let [laptop, web, db] = ["laptop", "web", "db"].map(Host::new);
    let _servers = [red.join(&web, &["--label=app=web"]), blue.join(&db, &[])];
    [&web, &db].into_iter().for_each(traffic::serve_pages);
    wait::until_eq(Ok(1), || resolve(&web, "web.red.vpc.internal").map(|addresses| addresses.len()));
    let _resolved = start_resolved(&laptop, &GATEWAY.to_string());
    let settings = || ["dns", "domain"].map(|verb| run(laptop.command(tool("resolvectl")).arg(verb)));
    let before = settings();

    let second_state = format!("--state-dir={}", sandbox::scratch().join("second").display());
    let mut agents = [(&red, &[][..]), (&blue, &[second_state.as_str()][..])].map(|(network, flags)| {
        let agent = network.start_agent(&laptop, flags).ready();
        agent.process.wait_for_log("systemd-resolved now resolves");
        agent
    });
    // On a host with systemd-resolved, /etc/resolv.conf is a link to this file.
    let stub_file = || run(laptop.command("cat").arg("/run/systemd/resolve/stub-resolv.conf"));
    wait::until("the search domain", || stub_file().contains("search red.vpc.internal"));
    point_at_resolved(&laptop, &stub_file());
    for (url, page) in [("web.red.vpc.internal", "web"), ("web", "web"), ("db.member.blue.vpc.internal", "db")] {
        assert_eq!(laptop.fetch(&format!("http://{url}/")).unwrap(), format!("hello from {page}\n"));
    }
    let queries = || {
        agents
            .each_ref()
            .map(|agent| agent.scrape().lines().filter(|l| l.starts_with("vpc_agent_dns")).collect::<String>())
    };
    let asked = queries();
    assert_eq!(
        outcome(&dns_query(&laptop, "127.0.0.53:53", Over::Udp, "www.example.test", A)),
        Ok(vec![[203, 0, 113, 1].into()])
    );
    assert_eq!(queries(), asked, "another name was sent to an agent");

    // A network manager may revert the DNS settings of a link that it has seen appear.
    let configured = settings();
    laptop.shell("resolvectl revert vpc0");
    wait::until_eq(configured, settings);

    agents[0].process.terminate();
    agents[1].process.kill();
    wait::until_eq(before, settings);
}
