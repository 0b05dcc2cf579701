//! Tests a table of faults. Each entry says what breaks and what must then report it.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use super::{
    reach,
    site::{DEPLOYMENT, Site},
};
use crate::harness::{
    api::{Kind, PROXY, RELAY, SERVICE},
    host,
    process::Process,
    traffic, wait,
};

const CLUSTER_ROLE: Kind = Kind::v1("rbac.authorization.k8s.io", "ClusterRole");
const CONFIG_MAP: Kind = Kind::v1("", "ConfigMap").within("kube-system");

struct Fault {
    name: &'static str,
    cause: fn(&Site),
    /// The expected lines of `doctor`: each failure and its remedy.
    doctor: &'static [&'static str],
    /// Other commands, each with its expected exit code and lines.
    commands: &'static [(&'static str, i32, &'static [&'static str])],
    conditions: &'static [(Kind, &'static str, &'static str, &'static str)],
    /// Pairs of a program and a series that an alert uses. Each series must be above 0.
    metrics: &'static [(&'static str, &'static str)],
    mend: fn(&Site),
}

const NONE: Fault =
    Fault { name: "", cause: |_| {}, doctor: &[], commands: &[], conditions: &[], metrics: &[], mend: |_| {} };

/// Groups of faults that do not mask each other. A group's faults are caused together, so that their waits overlap.
const ROUNDS: &[&[Fault]] = &[
    &[
        Fault {
            name: "a member's server listens only on loopback",
            cause: |site| site.listen(&site.web, (Ipv4Addr::LOCALHOST, 8080).into()),
            doctor: &[
                "✗ VPCService web: … fails at all of its members … 8080/TCP listens only on loopback",
                "cure: have it listen on all",
            ],
            commands: &[
                ("status", 0, &["✗ web … NotListening"]),
                ("why web", 1, &["✗ web.member", "8080/UDP listens only on loopback"]),
                ("can-reach laptop web:80", 1, &["web.member has found … loopback"]),
            ],
            conditions: &[(SERVICE, "web", "Listening", "False/NotListening")],
            metrics: &[("manager", r#"vpc_objects_failing{kind="VPCService",reason="NotListening"}"#)],
            mend: |site| site.listen(&site.web, (Ipv6Addr::UNSPECIFIED, 8080).into()),
        },
        Fault {
            name: "nothing listens behind a userspace member's port",
            cause: |site| site.stop_listening(&site.laptop),
            doctor: &["✗ VPCService share: … nothing listens on 8080/TCP", "cure: start the server, or correct"],
            conditions: &[(SERVICE, "share", "Listening", "False/NotListening")],
            mend: |site| site.listen(&site.laptop, (Ipv6Addr::UNSPECIFIED, 8080).into()),
            ..NONE
        },
        Fault {
            name: "nothing listens at a Service's backend",
            cause: |site| {
                site.stop_listening(&site.db);
                // Only a client's datagram shows that a UDP port is closed.
                let vip: Ipv4Addr =
                    site.world.get(SERVICE, "stats")["status"]["vips"][1].as_str().unwrap().parse().unwrap();
                let refused = || site.db.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap());
                let before = no_ports(&refused());
                wait::until("a datagram to be refused", || {
                    traffic::udp_socket(&site.web, (Ipv4Addr::UNSPECIFIED, 0)).send_to(b"a", (vip, 8125)).unwrap();
                    no_ports(&refused()) > before
                });
            },
            doctor: &[
                "✗ VPCService sql: port 5432/TCP fails at all of its backends … nothing listens at the backend 192.0.2.11:80/TCP",
                "✗ VPCService stats: … nothing listens at the backend 192.0.2.11:80/UDP",
                "cure: correct the Service's targetPort",
            ],
            commands: &[("why sql", 1, &["✗ service sql … NotListening", "✓ gateway-1", "✓ gateway-2"])],
            conditions: &[(SERVICE, "sql", "Listening", "False/NotListening")],
            mend: |site| site.listen(&site.db, (Ipv6Addr::UNSPECIFIED, 80).into()),
            ..NONE
        },
        Fault {
            name: "an Envoy is on no network",
            cause: |site| site.terminate("edge"),
            doctor: &["✗ Proxy door: the Envoy 192.0.2.12 is not on network red", "cure: run an agent of that network"],
            commands: &[("status", 0, &["✗ door … 1 Envoy … NotOnNetwork"])],
            conditions: &[
                (PROXY, "door", "OnNetwork", "False/NotOnNetwork"),
                (PROXY, "door", "Ready", "False/NotOnNetwork"),
            ],
            metrics: &[("manager", r#"vpc_objects_failing{kind="Proxy",reason="NotOnNetwork"}"#)],
            mend: |site| site.start_agent(&site.edge, &[]),
        },
        Fault {
            name: "replicas share a node",
            cause: |site| ["manager", "relay"].into_iter().for_each(|role| site.place(role, 2, "node-a")),
            doctor: &[
                "✗ the managers manager-1, manager-2 share a node, node-a, although node-b has none",
                "✗ the relays relay-1, relay-2 share a node",
                "cure: … delete pod relay-2",
            ],
            mend: |site| ["manager", "relay"].into_iter().for_each(|role| site.place(role, 2, "node-b")),
            ..NONE
        },
        Fault {
            name: "the manager lacks a right for bridging",
            cause: |site| swap_resource(site, "pods/status", "pods/other"),
            doctor: &[
                "✗ … vpc-manager may not patch pods/status, which it needs for bridging",
                "cure: run `helm upgrade`",
            ],
            mend: |site| swap_resource(site, "pods/other", "pods/status"),
            ..NONE
        },
        Fault {
            name: "relays cannot reach each other",
            cause: |_| {
                host::nft(
                    "table inet wall { chain in { type filter hook input priority 0; udp sport 6081-6082 udp dport 6081-6082 drop; }; }",
                );
            },
            doctor: &[
                "✗ relay-1: it cannot reach relay relay-2 (no answer over UDP)",
                "cure: allow TCP and UDP to 192.0.2.1:6082",
            ],
            commands: &[("status", 0, &["! relay-2 … RelayUnreachable"])],
            conditions: &[(RELAY, "relay-1", "Linked", "False/RelayUnreachable")],
            metrics: &[("relay-1", r#"vpc_relay_peers{state="disconnected"}"#)],
            mend: |_| host::nft("delete table inet wall"),
        },
    ],
    &[
        Fault {
            name: "a gateway is dead, and Kubernetes has not noticed",
            cause: |site| site.kill("gateway-2"),
            doctor: &["✗ network red lacks 1 gateway, dead or cut off … gateway-2 on node-b", "cure: … logs gateway-2"],
            mend: |site| site.start_gateway(1),
            ..NONE
        },
        Fault {
            name: "Cilium takes pods' packets past vpc-node",
            cause: |site| {
                let data = json!({"kube-proxy-replacement": "true", "enable-bpf-masquerade": "true"});
                site.world.create(CONFIG_MAP, "cilium-config", json!({"data": data}));
            },
            doctor: &["✗ VPCService web: Cilium's", "✗ vpc-node: Cilium's", "cure: … bpf.hostLegacyRouting=true"],
            commands: &[("can-reach default/db-0 front:80", 1, &["bypasses netfilter"])],
            conditions: &[(SERVICE, "web", "ReachableFromPods", "False/NetfilterBypassed")],
            mend: |site| site.world.delete(CONFIG_MAP, "cilium-config"),
            ..NONE
        },
        Fault {
            name: "a gateway's pod is missing",
            cause: |site| site.world.patch(DEPLOYMENT, "vpc-gateway", json!({"spec": {"replicas": 3}})),
            doctor: &["✗ ready gateway pods: 2 of 3", "cure: … get events"],
            mend: |site| site.world.patch(DEPLOYMENT, "vpc-gateway", json!({"spec": {"replicas": 2}})),
            ..NONE
        },
    ],
    &[
        Fault {
            name: "all gateways are dead",
            cause: |site| {
                ["gateway-1", "gateway-2"].into_iter().for_each(|name| site.kill(name));
                site.set_ready("gateway-1", false);
            },
            doctor: &[
                "✗ VPCService sql: no gateway serves it",
                "✗ ready gateway pods: 1 of 2; gateway-1 on node-a is not ready",
            ],
            commands: &[("why sql", 1, &["✗ no gateway has joined"])],
            conditions: &[(SERVICE, "sql", "Ready", "False/NoGateway")],
            metrics: &[("manager", r#"vpc_objects_failing{kind="VPCService",reason="NoGateway"}"#)],
            mend: |site| (0..2).for_each(|place| site.start_gateway(place)),
        },
        Fault {
            name: "no node carries a published service",
            cause: |site| site.kill("node-a"),
            doctor: &["✗ no node is in network red", "cure: … node.networks"],
            commands: &[("can-reach default/db-0 front:80", 1, &["its node node-a is not in network red"])],
            mend: |site| site.start_node(),
            ..NONE
        },
    ],
    &[Fault {
        name: "no manager and no relay runs",
        cause: |site| {
            site.terminate("manager");
            ["relay-1", "relay-2"].into_iter().for_each(|name| site.kill(name));
        },
        doctor: &["✗ no manager leads", "cure: … logs deployment/vpc-manager", "✗ relay-1 is not ready (NotRunning"],
        commands: &[(
            "status",
            0,
            &[
                "✗ manager … out of date",
                "✗ network red … NoRelay",
                "✗ web … NoEndpoints",
                "✗ web.member … RelayDown",
                "✗ relay-2 … NotRunning",
            ],
        )],
        // No manager is left to correct the condition.
        conditions: &[(RELAY, "relay-1", "Ready", "True/LeaseRenewed")],
        mend: Site::start_control_plane,
        ..NONE
    }],
];

pub fn each_fault_of_the_table_is_named_and_all_is_green_before_and_after() {
    let site = Site::start();
    expect_green(&site);
    reach::a_healthy_site_is_shown_as_that_and_probes_agree_with_the_policies(&site);
    let watch = Process::start("watch", &mut site.world.cluster.plugin_command("status --watch"));
    for round in ROUNDS {
        round.iter().for_each(|fault| (fault.cause)(&site));
        for (kind, name, condition, expected) in round.iter().flat_map(|fault| fault.conditions) {
            site.world.wait_for_condition(*kind, name, condition, expected);
        }
        std::thread::scope(|scope| {
            let lines: Vec<_> = round.iter().flat_map(|fault| fault.doctor).copied().collect();
            scope.spawn(|| round.iter().for_each(|fault| expect_signs(&site, fault)));
            await_answer(&site, "doctor", 1, &lines);
        });
        if round.iter().any(|fault| fault.name.starts_with("no manager")) {
            watch.wait_for_log("NoManager");
        }
        round.iter().for_each(|fault| (fault.mend)(&site));
        expect_green(&site);
    }
}

fn expect_signs(site: &Site, fault: &Fault) {
    for (program, series) in fault.metrics {
        wait::until(&format!("{series}, when {}", fault.name), || site.metric(program, series) > 0);
    }
    for (command, code, lines) in fault.commands {
        await_answer(site, command, *code, lines);
    }
}

/// Waits until everything is healthy. It polls `status` first, because `doctor` takes a second or two.
fn expect_green(site: &Site) {
    let healthy = [
        "✓ web  ",
        "✓ share  ",
        "✓ sql  ",
        "✓ stats  ",
        "✓ door … 1 Envoy",
        "✓ node-a.member … node node-a",
        "✓ gateway-1",
        "✓ gateway-2",
    ];
    wait::until_eq(None, || {
        let status = site.world.cluster.plugin("status");
        (status.lacks(&healthy).is_some() || status.output.contains(['✗', '!'])).then_some(status.output)
    });
    await_answer(
        site,
        "doctor",
        0,
        &["0 failures and 0 warnings", "✓ 2 gateways are placed on 2 nodes", "✓ network red has 1 node"],
    );
}

pub fn await_answer(site: &Site, command: &str, code: i32, lines: &[&str]) {
    wait::until_eq(None, || {
        let answer = site.world.cluster.plugin(command);
        let lack = answer.lacks(lines);
        (answer.code != code || lack.is_some()).then(|| format!("{command} lacks {lack:?}: {answer:?}"))
    });
}

fn swap_resource(site: &Site, old: &str, new: &str) {
    let rules = site.world.get(CLUSTER_ROLE, "vpc-manager")["rules"].to_string().replace(old, new);
    site.world.patch(CLUSTER_ROLE, "vpc-manager", json!({"rules": serde_json::from_str::<Value>(&rules).unwrap()}));
}

/// Returns how many datagrams have arrived at a closed port, given the text of /proc/net/snmp.
fn no_ports(counters: &str) -> u64 {
    counters
        .lines()
        .filter(|line| line.starts_with("Udp:"))
        .find_map(|line| line.split(' ').nth(2)?.parse().ok())
        .unwrap()
}
