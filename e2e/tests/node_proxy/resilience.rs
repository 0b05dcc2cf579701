use std::{collections::BTreeSet, fs, net::IpAddr, thread, time::Duration};

use serde_json::json;

use super::{ready, wait_for_service};
use crate::harness::{
    api::Kind,
    probe::{Probe, Transport::Tcp},
    process::{run, try_run},
    sandbox,
    site::{
        CLUSTER_IPS, FAMILIES, Family, KUBE_SERVICE, LAN, LOAD_BALANCERS, POD_RANGES, Site, TARGET_PORT,
        Who::{Far, Near, Node, Outsider, Pod},
        add_address, nft, node_port,
    },
    strays, wait,
    world::DATAPLANE,
};

const ROLE: Kind = Kind::v1("rbac.authorization.k8s.io", "ClusterRole");
const RESTORES: &str = "vpc_sync_proxy_rules_nftables_restores_total{ip_family=\"IPv4\"}";

pub fn connections_and_affinity_outlast_a_restart_and_a_flush_is_undone() {
    let mut site = Site::start(&[]);
    site.service("web", 21, json!({}));
    site.endpoints("web", &[ready(Near)]);
    site.service("sticky", 22, json!({"spec": {"sessionAffinity": "ClientIP"}}));
    site.endpoints("sticky", &[ready(Near), ready(Far)]);
    let flags = ["--pod-cidr", POD_RANGES];
    let mut proxy = site.proxy(&flags);

    let clients: Vec<IpAddr> = (100..116).flat_map(|number| LAN.both(number)).collect();
    clients.iter().for_each(|client| add_address(site.host(Outsider), "eth0", *client));
    let choices = |site: &Site| {
        let choice = |client: &IpAddr| {
            let family = if client.is_ipv4() { Family::V4 } else { Family::V6 };
            let frontends = [
                (CLUSTER_IPS.at(family, 22), 80),
                (LOAD_BALANCERS.at(family, 22), 80),
                (LAN.at(family, 10), node_port(22)),
            ];
            let seen =
                BTreeSet::from(frontends.map(|to| Probe::new(site.host(Outsider), *client, Tcp, to.into()).who()));
            Vec::from_iter(seen).join(" and ")
        };
        clients.iter().map(choice).collect::<Vec<_>>()
    };
    let chosen = choices(&site);
    assert_eq!(BTreeSet::from_iter(chosen.iter().map(String::as_str)), ["far", "near"].into());
    let connections = FAMILIES.map(|family| site.probe(Outsider, Tcp, (LOAD_BALANCERS.at(family, 21), 80)));
    let all_is_well = |site: &Site| {
        connections.iter().for_each(|connection| assert_eq!(connection.who(), "near"));
        assert_eq!(site.probe(Pod, Tcp, (CLUSTER_IPS.at(Family::V4, 21), 80)).who(), "near");
    };
    all_is_well(&site);
    connections_outlast_segments_far_outside_the_window(&site);

    // New connections also succeed throughout a restart.
    proxy.process.kill();
    proxy = thread::scope(|scope| {
        let restart = scope.spawn(|| site.proxy(&flags));
        while !restart.is_finished() {
            all_is_well(&site);
            thread::sleep(Duration::from_millis(2));
        }
        restart.join().unwrap()
    });

    // If the proxy can list Services but not EndpointSlices, it must leave the previous run's rules alone.
    proxy.process.terminate();
    let rules = site.get(ROLE, "vpc-node")["rules"].take();
    site.patch(ROLE, "vpc-node", json!({"rules": [rules[0], rules[2]]}));
    let may_list = ["auth", "can-i", "list", "endpointslices", "--as=system:serviceaccount:vpc-system:vpc-node"];
    wait::until("the right to go", || try_run(&mut site.cluster.kubectl_command(&may_list)).is_err());
    // The kubeconfig now names a closed port, which imitates the Service `kubernetes` before the first sync.
    site.kubeconfig =
        sandbox::write("unserved.kubeconfig", fs::read_to_string(&site.kubeconfig).unwrap().replace(":6443", ":1"));
    let flags = [&flags[..], &["--services=all", "--api-server=https://192.0.2.1:6443"]].concat();
    proxy = site.start_proxy(&site.node, &flags);
    wait::until("all but the slices", || {
        let waits = proxy.probe("/readyz");
        waits.contains("no permission to list endpointslices") && waits.matches("waiting for").count() == 2
    });
    all_is_well(&site);
    site.patch(ROLE, "vpc-node", json!({"rules": rules}));
    proxy = proxy.ready();
    all_is_well(&site);
    assert_eq!(choices(&site), chosen);

    let timeout = |seconds| json!({"spec": {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}}});
    site.patch(KUBE_SERVICE, "sticky", timeout(7200));
    wait::until("the new timeout", || nft(&site.node, "list ruleset").contains("saddr timeout 2h"));
    assert_eq!(choices(&site), chosen);
    // Clients that have moved off a removed endpoint do not return to it.
    site.endpoints("sticky", &[ready(Near)]);
    wait::until("every client to move", || choices(&site).iter().all(|choice| choice == "near"));
    site.endpoints("sticky", &[ready(Near), ready(Far)]);
    wait::until("the endpoint's return", || nft(&site.node, "list table ip6 vpc-node").contains("fd00:244:2::2"));
    assert!(choices(&site).iter().all(|choice| choice == "near"));
    site.patch(KUBE_SERVICE, "sticky", timeout(1));
    wait::until("the new timeout", || nft(&site.node, "list ruleset").contains("saddr timeout 1s"));
    choices(&site);
    wait::until("affinity to run out", || !nft(&site.node, "list table ip vpc-node").contains("expires"));

    // The proxy restores its rules even while the API server is down.
    site.cluster.api_server.kill();
    let damages = [
        "flush ruleset",
        "flush table ip vpc-node",
        "flush chain ip vpc-node pick",
        "flush map ip vpc-node endpoints",
        "add table ip vpc-node { flags dormant; }",
        "delete table ip vpc-node\ntable ip vpc-node { chain output { type filter hook input priority 0; }; }",
    ];
    for (earlier, damage) in damages.into_iter().enumerate() {
        site.node.nft(damage);
        wait::until_eq(earlier as u64 + 1, || proxy.metric(RESTORES));
        wait_for_service(&site, Family::V4, 21, "near");
    }
    site.cluster.restart_api_server();
    site.endpoints("web", &[ready(Far)]);
    wait_for_service(&site, Family::V4, 21, "far");

    proxy.process.terminate();
    site.node.nft("add table ip another");
    for _ in 0..2 {
        run(site.node.command(DATAPLANE).args(["node", "--cleanup"]));
        assert_eq!(nft(&site.node, "list tables"), "table ip another\n");
    }
    let unprivileged = ["--bounding-set=-net_admin", "--inh-caps=-net_admin", DATAPLANE, "node", "--cleanup"];
    assert!(try_run(site.node.command("setpriv").args(unprivileged)).unwrap_err().contains("NET_ADMIN"));
}

fn connections_outlast_segments_far_outside_the_window(site: &Site) {
    let open = |family| {
        let (internal, balanced) = ((CLUSTER_IPS.at(family, 21), 80), (LOAD_BALANCERS.at(family, 21), 80));
        let node_port = (LAN.at(family, 10), node_port(21));
        [(Pod, internal), (Node, internal), (Outsider, balanced), (Outsider, node_port)]
            .map(|(who, to)| site.probe(who, Tcp, to))
    };
    let connections: Vec<_> = FAMILIES.into_iter().flat_map(open).collect();
    let ask = |connection: &Probe| assert_eq!(connection.who(), "near");
    connections.iter().for_each(ask);
    let (hosts, ports) = ([Pod, Node, Outsider, Near].map(|who| site.host(who)), [80, node_port(21), TARGET_PORT]);
    strays::disturb(&hosts, &ports, connections.iter().map(|connection| move || ask(connection)));
    connections.iter().for_each(ask);

    // The replies bypass the node, so its conntrack considers all but the first packet invalid.
    assert_eq!(site.probe(Outsider, Tcp, (Far.address(Family::V4), TARGET_PORT)).who(), "far");
}
