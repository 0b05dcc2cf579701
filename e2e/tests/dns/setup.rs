//! Tests that names resolve without any configuration on hosts that lack systemd-resolved.

use std::net::{IpAddr, SocketAddrV6};

use nix::sys::stat::{Mode, umask};
use serde_json::json;

use crate::harness::{
    api::SERVICE,
    host::{self, GATEWAY, Host},
    name_server::NameServer,
    process::{Process, run, try_run},
    sandbox::scratch,
    software::musl_lookup,
    wait,
    world::{Credential, DATAPLANE, Role, World},
};

const WWW: &str = "www.example.test";
const WWW_ADDRESS: [u8; 4] = [203, 0, 113, 1];

fn name_in(network: &Credential, host: &Host) -> String {
    format!("{}.member.{}.vpc.internal", host.name, network.network)
}

fn join_second(network: &Credential, host: &Host) -> Role {
    network.join(host, &["--state-dir", scratch().join(format!("second-{}", host.name)).to_str().unwrap()])
}

fn clean_up(host: &Host) {
    run(host.command(DATAPLANE).args(["cleanup", "--network=red"]));
}

pub fn a_file_without_an_owner_is_managed_for_musl_several_networks_containers_and_a_crash() {
    let (world, _manager, _relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({"ipv4CIDR": "198.18.0.0/16"})));
    let ([laptop, web, db], musl) = (["laptop", "web", "db"].map(Host::new), musl_lookup());
    let _servers = [red.join(&web, &[]), blue.join(&db, &[])];
    let members = [(&red, &web), (&blue, &db)].map(|(of, host)| (name_in(of, host), world.addresses_of(&host.name)[1]));
    host::ip("address add fe80::1/64 dev bridge0 nodad");
    laptop.ip("address add fe80::2/64 dev eth0 nodad");
    let scoped =
        SocketAddrV6::new("fe80::1".parse().unwrap(), 53, 0, nix::net::if_::if_nametoindex("bridge0").unwrap());
    let lan = [NameServer::start((GATEWAY, 53), WWW, WWW_ADDRESS), NameServer::start(scoped, WWW, WWW_ADDRESS)];
    let original = format!("# Caf\u{e9}\nsearch lan\nnameserver {GATEWAY}\nnameserver fe80::1%eth0");
    laptop.set_resolv_conf(&original);
    let resolves = |host: &Host, name: &str, address: IpAddr| {
        let by_musl = try_run(host.command(&musl).arg(name)).ok().and_then(|text| text.parse().ok());
        assert_eq!([host.look_up(name), by_musl], [Some(address); 2], "{name} on {}", host.name);
    };
    let all_resolve = |members: &[(String, IpAddr)]| {
        for _ in 0..4 {
            members.iter().for_each(|(name, address)| resolves(&laptop, name, *address));
            resolves(&laptop, WWW, WWW_ADDRESS.into());
        }
    };

    let (mut first, mut second) = (red.join(&laptop, &[]), join_second(&blue, &laptop));
    wait::until("both networks", || (0..8).all(|_| laptop.look_up(&format!("{}.", members[1].0)).is_some()));
    all_resolve(&members);
    assert_eq!(["nobody.red.vpc.internal", "db.green.vpc.internal."].map(|name| laptop.look_up(name)), [None; 2]);
    assert!(laptop.agent_status().0.contains("/etc/resolv.conf lists 127.0.0.154"));
    let container = Host::container(&laptop, "container");
    container.set_resolv_conf(&laptop.resolv_conf());
    resolves(&container, WWW, WWW_ADDRESS.into());

    // A DHCP client rewrites the file, on a LAN that has only a link-local server.
    let renewed = "nameserver fe80::1%eth0\n";
    laptop.shell(&format!("printf '# Latin-1: Caf\\351\\n%s' '{renewed}' >/etc/resolv.conf"));
    wait::until_eq("1\n", || laptop.shell("grep -ac 127.0.0.154 /etc/resolv.conf || true"));
    all_resolve(&members);
    second.process.terminate();
    all_resolve(&members[..1]);
    assert_eq!(lan.each_ref().map(NameServer::asked), [[WWW]; 2]);

    let refusal = try_run(laptop.command(DATAPLANE).args(["cleanup", "--network=red"])).unwrap_err();
    assert!(refusal.contains("an agent of network red is running"), "{refusal}");
    let spec =
        json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": spec}));
    wait::until("the table for virtual IPs", || laptop.shell("nft list tables").contains("table ip vpc0\n"));
    first.process.kill();
    all_resolve(&[]);
    resolves(&container, WWW, WWW_ADDRESS.into());
    clean_up(&laptop);
    assert_eq!(laptop.shell("tr '\\351' e </etc/resolv.conf"), format!("# Latin-1: Cafe\n{renewed}"));
    assert_eq!(laptop.shell("nft list tables"), "table ip docker\n");
    laptop.set_resolv_conf(&original);
    red.join(&laptop, &["--edit-resolv-conf"]).process.kill();
    clean_up(&laptop);
    assert_eq!(laptop.resolv_conf(), original);
    red.join(&laptop, &[]).process.kill();
    red.join(&laptop, &[]).process.terminate();
    assert_eq!(laptop.resolv_conf(), original);
}

pub fn the_file_is_left_alone_beside_a_kubelet_or_a_local_server_or_if_it_is_read_only() {
    let (world, _manager, _relay) = World::running();
    let (red, [node, cached, locked]) = (world.network("red", json!({})), ["node", "cached", "locked"].map(Host::new));
    let lan = NameServer::start((GATEWAY, 53), WWW, WWW_ADDRESS);
    let local = cached.enter(|| NameServer::start(([127, 0, 0, 1], 53), WWW, WWW_ADDRESS));
    node.shell("mount -t tmpfs tmpfs /var/lib");
    for (host, server, change, cause) in [
        (&node, GATEWAY, "mkdir -p /var/lib/kubelet/pods", "a kubelet copies it into pods"),
        (&cached, [127, 0, 0, 1].into(), "true", "it leads to a server on this host"),
        (&locked, GATEWAY, "true", "it cannot be written"),
    ] {
        let original = format!("nameserver {server}\n");
        host.set_resolv_conf(&original);
        locked.shell("mount -o remount,bind,ro /etc/resolv.conf");
        let agent = red.join(host, &[]);
        host.shell(change);
        wait::until(cause, || host.agent_status().0.contains(&format!("is left alone, because {cause}")));
        assert_eq!((host.resolv_conf(), agent.probe("/readyz")), (original, "200 ok\n".to_owned()));
        let found = [&name_in(&red, host), WWW].map(|name| host.look_up(name));
        assert_eq!(found, [Some(world.addresses_of(&host.name)[1]), Some(WWW_ADDRESS.into())]);
    }
    let crowded = Host::new("crowded");
    let original = format!("nameserver {GATEWAY}\nnameserver 192.0.2.1\nnameserver 192.0.2.2\n");
    crowded.set_resolv_conf(&original);
    let _agent = red.join(&crowded, &[]);
    wait::until("the name", || crowded.look_up(&name_in(&red, &crowded)).is_some());
    assert_eq!(crowded.resolv_conf(), original);
    assert_eq!([lan.asked(), local.asked()], [[WWW]; 2]);
}

pub fn the_hosts_own_names_depend_neither_on_the_networks_servers_nor_on_where_the_agent_is_listed() {
    const INTRANET: &str = "wiki.corp.test";
    let (world, _manager, _relay) = World::running();
    let [laptop, forwarder] = ["laptop", "forwarder"].map(Host::new);
    let dns = json!({"servers": [forwarder.address], "searchDomains": ["corp.test"], "ndots": 5});
    let (red, lan) = (world.network("red", json!({"dns": dns})), NameServer::start((GATEWAY, 53), WWW, WWW_ADDRESS));
    let corporate = forwarder.enter(|| NameServer::start((forwarder.address, 53), INTRANET, [10, 9, 0, 1]));
    let _agents = [&laptop, &forwarder].map(|host| {
        host.set_resolv_conf(&format!("nameserver {GATEWAY}\n"));
        red.join(host, &[])
    });
    assert_eq!([WWW, "wiki"].map(|name| laptop.look_up(name)), [WWW_ADDRESS, [10, 9, 0, 1]].map(|it| Some(it.into())));
    // The network's DNS server runs on this host, so its own queries would loop back to it.
    assert_eq!(forwarder.look_up("upstream.corp.test."), None);

    laptop.shell(&format!("printf 'nameserver {GATEWAY}\\nnameserver 198.19.0.1\\n' >/etc/resolv.conf"));
    wait::until("the agent to see it", || laptop.agent_status().0.contains("lists 198.19.0.1"));
    assert!(laptop.look_up(WWW).is_some() && laptop.look_up(&name_in(&red, &laptop)).is_some());
    assert_eq!([corporate.asked(), lan.asked()], [vec![INTRANET], vec!["upstream.corp.test", WWW]]);
}

pub fn resolvconf_and_network_manager_list_the_agent_and_keep_the_hosts_servers() {
    let (world, _manager, _relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({"ipv4CIDR": "198.18.0.0/16"})));
    let lan = NameServer::start((GATEWAY, 53), WWW, WWW_ADDRESS);
    let renew_lease = format!("echo nameserver {GATEWAY} | resolvconf -a eth0.dhclient; resolvconf -u");
    for owner in ["resolvconf", "openresolv", "network-manager"] {
        let (host, mut programs) = (Host::new(owner), Vec::<Process>::new());
        host.own_file_system();
        let (rewrite, through) = if owner == "network-manager" {
            programs.extend(host.start_network_manager(&GATEWAY.to_string()));
            ("nmcli connection up wifi", "NetworkManager")
        } else {
            host.install(owner);
            if owner == "resolvconf" {
                host.shell("resolvconf --enable-updates && ln -sf /run/resolvconf/resolv.conf /etc/resolv.conf");
            }
            (renew_lease.as_str(), "resolvconf")
        };
        host.shell(rewrite);
        let original = host.resolv_conf();
        let (mut first, mut second) = (red.join(&host, &[]), join_second(&blue, &host));
        first.process.wait_for_log(&format!("lists 127.0.0.154, through {through}"));
        host.shell(rewrite);
        let servers = || {
            Vec::from_iter(
                host.resolv_conf().lines().filter_map(|it| it.strip_prefix("nameserver ")).map(str::to_owned),
            )
        };
        let (stub, own) = ("127.0.0.154".to_owned(), GATEWAY.to_string());
        wait::until_eq(
            if programs.is_empty() { vec![own, format!("::ffff:{stub}")] } else { vec![stub, own] },
            servers,
        );
        for network in [&red, &blue] {
            wait::until("the name", || host.look_up(&format!("{}.", name_in(network, &host))).is_some());
        }
        second.process.terminate();
        assert!(servers().len() == 2 && host.look_up(&name_in(&red, &host)).is_some(), "{owner}");
        assert_eq!(host.look_up(WWW), Some(WWW_ADDRESS.into()));

        first.process.kill();
        host.shell(rewrite);
        wait::until_eq(Some(WWW_ADDRESS.into()), || host.look_up(WWW));
        clean_up(&host);
        wait::until_eq(original.clone(), || host.resolv_conf());
        let usual = umask(Mode::from_bits_truncate(0o077));
        let mut strict = red.join(&host, &[]);
        umask(usual);
        strict.process.wait_for_log("lists 127.0.0.154");
        strict.process.terminate();
        wait::until_eq(original, || host.resolv_conf());
        assert_eq!(host.shell("stat -Lc %a /etc/resolv.conf"), "644\n", "{owner}");
    }
    assert!(lan.asked().iter().all(|name| !name.contains(".red.")), "{:?}", lan.asked());
}
