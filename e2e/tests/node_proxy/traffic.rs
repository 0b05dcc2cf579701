//! Tests kube-proxy and our proxy against one table of traffic and expected outcomes.

use std::{collections::BTreeSet, net::SocketAddr};

use serde_json::{Value, json};

use self::To::{ClusterIp, ExternalIp, LoadBalancer, NodePort};
use super::{draining, ready, wait_for_service};
use crate::harness::{
    probe::{self, Outcome, Probe, TRANSPORTS, Transport},
    process::Process,
    site::{
        CLUSTER_IPS, EXTERNAL_IPS, FAMILIES, Family, KUBE_SERVICE, LAN, LOAD_BALANCERS, POD_RANGES, Site,
        Who::{self, Far, Near, Node, Outsider, Pod, Stranger},
        add_address, nft, node_port,
    },
    wait,
};

const SPREAD: u8 = 21;
const EMPTY: u8 = 22;
/// A Service whose internal and external traffic policies are both Local.
const LOCAL: u8 = 23;
/// A Service like `LOCAL`, but with no endpoint on this node.
const REMOTE: u8 = 24;
const NEARBY: u8 = 25;
/// A Service whose source ranges include `Outsider` but not `Stranger`.
const GUARDED: u8 = 26;
/// A Service whose source ranges include the node.
const GUARDED_FOR_NODE: u8 = 27;
const DRAINING: u8 = 28;
const ZONED: u8 = 29;
const UNALLOCATED: u8 = 99;

#[derive(Clone, Copy, Debug)]
enum To {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

const EXTERNAL: &[To] = &[NodePort, LoadBalancer, ExternalIp];
const ANY: &[To] = &[ClusterIp, NodePort, LoadBalancer, ExternalIp];

/// The clients, the frontends, the Service, and all the outcomes that are expected for them.
type Row = (&'static [Who], &'static [To], u8, &'static str);

const PODS_KNOWN: &[Row] = &[
    (&[Pod, Node, Outsider], ANY, EMPTY, "refused"),
    (&[Pod], &[ClusterIp], SPREAD, "far, near"),
    (&[Pod], &[ClusterIp], LOCAL, "near"),
    (&[Pod, Node, Outsider], &[ClusterIp], REMOTE, "dropped"),
    (&[Node, Outsider], &[ClusterIp], SPREAD, "far masqueraded, near masqueraded"),
    (&[Node, Outsider], &[ClusterIp], LOCAL, "near masqueraded"),
    (&[Pod, Node, Outsider], EXTERNAL, SPREAD, "far masqueraded, near masqueraded"),
    (&[Pod], EXTERNAL, LOCAL, "far, near"),
    (&[Pod], EXTERNAL, REMOTE, "far"),
    (&[Node], EXTERNAL, LOCAL, "far masqueraded, near masqueraded"),
    (&[Node], EXTERNAL, REMOTE, "far masqueraded"),
    (&[Outsider], EXTERNAL, LOCAL, "near"),
    (&[Outsider], EXTERNAL, REMOTE, "dropped"),
    (&[Outsider], &[LoadBalancer], GUARDED, "near masqueraded"),
    (&[Stranger, Pod, Node], &[LoadBalancer], GUARDED, "dropped"),
    (&[Stranger], &[NodePort, ExternalIp], GUARDED, "near masqueraded"),
    (&[Near], ANY, NEARBY, "near masqueraded"),
    (&[Pod], &[ClusterIp], DRAINING, "far"),
    (&[Pod], &[ClusterIp], ZONED, "far"),
];

const PODS_UNKNOWN: &[Row] = &[
    (&[Pod, Node, Outsider], &[ClusterIp], NEARBY, "near"),
    (&[Near], &[ClusterIp], NEARBY, "near masqueraded"),
    (&[Pod, Outsider], EXTERNAL, LOCAL, "near"),
    (&[Pod], EXTERNAL, REMOTE, "dropped"),
    (&[Node], EXTERNAL, REMOTE, "far masqueraded"),
];

const MASQUERADE_ALL: &[Row] = &[
    (&[Pod, Node, Outsider], &[ClusterIp], SPREAD, "far masqueraded, near masqueraded"),
    (&[Pod], EXTERNAL, LOCAL, "far, near"),
    (&[Outsider], EXTERNAL, LOCAL, "near"),
];

pub fn every_kind_of_traffic_fares_as_with_kube_proxy() {
    let site = Site::start(&[]);
    create_services(&site, &json!({}));
    let (their_cidr, our_cidr) = (format!("--cluster-cidr={POD_RANGES}"), format!("--pod-cidr={POD_RANGES}"));
    let by_prefix = ["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod-"];
    let tcp = &TRANSPORTS[..1];
    let setups: [(&[&str], &[&str], _, _); 5] = [
        (&[&their_cidr], &[&our_cidr], PODS_KNOWN, &TRANSPORTS[..]),
        (&["--detect-local-mode=NodeCIDR"], &["--pod-cidr-from-node"], PODS_KNOWN, tcp),
        (&by_prefix, &["--pod-interface=pod-*"], PODS_KNOWN, tcp),
        (&[], &[], PODS_UNKNOWN, tcp),
        (&[&their_cidr, "--masquerade-all"], &[&our_cidr, "--masquerade-all"], MASQUERADE_ALL, tcp),
    ];
    for (theirs, ours, rows, transports) in setups {
        let kube_proxy = kube_proxy_that_knows_its_zone(&site, theirs);
        check(&site, &format!("kube-proxy {theirs:?}"), rows, transports);
        drop(kube_proxy);
        site.node.nft("flush ruleset");
        let _proxy = site.proxy(ours);
        check(&site, &format!("ours {ours:?}"), rows, transports);
    }

    let kube_proxy = kube_proxy_that_knows_the_service_ranges(&site, &[]);
    check_the_edges(&site);
    drop(kube_proxy);
    site.node.nft("flush ruleset");
    let _proxy = site.proxy(&[]);
    check_the_edges(&site);

    // With this source range, kube-proxy would admit every client.
    site.patch(KUBE_SERVICE, "guarded", json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/0"]}}));
    let from_stranger = |family| site.glance(Stranger, Transport::Tcp, address(LoadBalancer, GUARDED, family)).who();
    wait::until_eq(["near", "dropped"], || FAMILIES.map(from_stranger));
    let from_outsider = || site.glance(Outsider, Transport::Tcp, address(LoadBalancer, GUARDED, Family::V6));
    wait::until_eq(Outcome::Silence, from_outsider);
}

pub fn beside_kube_proxy_each_serves_its_own() {
    let site = Site::start(&[]);
    let labelled = |name| json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": name}}});
    create_services(&site, &labelled("vpc-operator"));
    for (name, number, patch) in [("theirs", 40, json!({})), ("neither", 41, labelled("another"))] {
        site.service(name, number, patch);
        site.endpoints(name, &[ready(Near)]);
    }
    let _kube_proxy = kube_proxy_that_knows_the_service_ranges(&site, &[&format!("--cluster-cidr={POD_RANGES}")]);
    let _proxy = site.start_proxy(&site.node, &["--pod-cidr", POD_RANGES]).ready();
    check(&site, "ours, beside kube-proxy", PODS_KNOWN, &TRANSPORTS[..2]);
    let theirs: &[Row] = &[
        (&[Pod], &[ClusterIp], 40, "near"),
        (&[Node, Outsider], ANY, 40, "near masqueraded"),
        (&[Pod], &[ClusterIp], 41, "dropped"),
    ];
    check(&site, "kube-proxy, beside ours", theirs, &TRANSPORTS[..2]);
    let ours = nft(&site.node, "list table ip vpc-node");
    assert!(ours.contains("10.96.0.21") && !ours.contains("10.96.0.40") && !ours.contains("10.96.0.41"), "{ours}");

    site.patch(KUBE_SERVICE, "theirs", labelled("vpc-operator"));
    site.endpoints("theirs", &[ready(Far)]);
    wait_for_service(&site, Family::V4, 40, "far");
    assert!(nft(&site.node, "list table ip vpc-node").contains("10.96.0.40"));
}

fn create_services(site: &Site, base: &Value) {
    let local = json!({"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"});
    let only = |number| {
        let [v4, v6] = LAN.both(number);
        json!({"loadBalancerSourceRanges": [format!("{v4}/32"), format!(" {v6}/128")]})
    };
    let hinted = |who, zone| (who, json!({"hints": {"forZones": [{"name": zone}]}}));
    let unready = (Near, json!({"conditions": {"ready": false, "serving": false}}));
    for (name, number, mut spec, endpoints) in [
        ("spread", SPREAD, json!({}), vec![ready(Near), ready(Far)]),
        ("empty", EMPTY, json!({}), vec![unready.clone()]),
        ("local", LOCAL, local.clone(), vec![ready(Near), ready(Far)]),
        ("remote", REMOTE, local, vec![ready(Far)]),
        ("nearby", NEARBY, json!({}), vec![ready(Near), draining(Far)]),
        ("guarded", GUARDED, only(12), vec![ready(Near)]),
        ("guarded-for-node", GUARDED_FOR_NODE, only(10), vec![ready(Near)]),
        ("draining", DRAINING, json!({}), vec![unready, draining(Far)]),
        ("zoned", ZONED, json!({}), vec![hinted(Near, "zone-b"), hinted(Far, "zone-a")]),
    ] {
        // A port that the API server picks could be one that a later Service asks for.
        if spec.get("externalTrafficPolicy").is_some() {
            spec["healthCheckNodePort"] = json!(node_port(number) + 1000);
        }
        let mut patch = base.clone();
        patch["spec"] = spec;
        site.service(name, number, patch);
        site.endpoints(name, &endpoints);
    }
}

/// Restarts kube-proxy until it follows hints. It sometimes starts without its Node's zone, and then ignores them.
fn kube_proxy_that_knows_its_zone(site: &Site, flags: &[&str]) -> Process {
    wait::until_some("kube-proxy to follow hints", || {
        let (kube_proxy, to) = (site.kube_proxy(flags), address(ClusterIp, ZONED, Family::V4));
        (0..24).all(|_| site.probe(Pod, Transport::Tcp, to).who() == "far").then_some(kube_proxy)
    })
}

/// Restarts kube-proxy until it has a rule for the ServiceCIDRs. It writes that rule only in its first sync, and only
/// if it has listed them by then.
fn kube_proxy_that_knows_the_service_ranges(site: &Site, flags: &[&str]) -> Process {
    wait::until_some("kube-proxy's rule for the ServiceCIDRs", || {
        let kube_proxy = site.kube_proxy(flags);
        let rules = nft(&site.node, "list ruleset");
        (rules.contains("10.96.0.0/16") && rules.contains("fd00:96::/112")).then_some(kube_proxy)
    })
}

fn check(site: &Site, proxy: &str, rows: &[Row], transports: &[Transport]) {
    for &(clients, frontends, service, expected) in rows {
        for (&client, &frontend) in clients.iter().flat_map(|client| frontends.iter().map(move |to| (client, to))) {
            for (family, &transport) in
                FAMILIES.into_iter().flat_map(|family| transports.iter().map(move |one| (family, one)))
            {
                let to = address(frontend, service, family);
                let found = outcomes(site, client, transport, to, expected);
                assert_eq!(found, expected, "{proxy}: {transport:?} from {client:?} to the {frontend:?} {to}");
            }
        }
    }
}

/// Connects at least 8 times, and continues until it has seen as many distinct outcomes as expected.
fn outcomes(site: &Site, client: Who, transport: Transport, to: SocketAddr, expected: &str) -> String {
    if expected == "dropped" {
        return site.glance(client, transport, to).who();
    }
    let mut seen = BTreeSet::new();
    for attempt in 1..64 {
        seen.insert(match site.probe(client, transport, to).ask() {
            Outcome::Answer { by, source_kept: false } => format!("{by} masqueraded"),
            outcome => outcome.who(),
        });
        let is_failure = seen.contains("refused") || seen.contains("dropped");
        if is_failure || attempt >= 8 && seen.len() >= expected.split(", ").count() {
            break;
        }
    }
    Vec::from_iter(seen).join(", ")
}

fn check_the_edges(site: &Site) {
    for family in FAMILIES {
        let wrong_port = SocketAddr::new(CLUSTER_IPS.at(family, SPREAD), 81);
        if nft(&site.node, "list tables").contains("kube-proxy") {
            add_address(&site.far, "lo", wrong_port.ip());
            probe::serve(&site.far, "untranslated", wrong_port);
        }
        for client in [Pod, Node, Outsider] {
            for transport in TRANSPORTS {
                assert_eq!(site.probe(client, transport, wrong_port).who(), "refused", "{transport:?} from {client:?}");
            }
            assert_eq!(site.glance(client, Transport::Tcp, address(ClusterIp, UNALLOCATED, family)).who(), "dropped");
        }
        assert_eq!(site.probe(Pod, Transport::Tcp, address(ExternalIp, UNALLOCATED, family)).who(), "untranslated");

        let loopback = ["127.0.0.1", "::1"][family as usize].parse().unwrap();
        assert_eq!(
            Probe::new(&site.node, loopback, Transport::Tcp, (loopback, node_port(SPREAD)).into()).who(),
            "refused"
        );

        let vip = address(LoadBalancer, GUARDED_FOR_NODE, family);
        add_address(&site.node, "lo", vip.ip());
        assert_eq!(Probe::new(&site.node, vip.ip(), Transport::Tcp, vip).who(), "near");
        site.node.ip(&format!("address delete {} dev lo", ipnet::IpNet::from(vip.ip())));
    }
}

fn address(frontend: To, service: u8, family: Family) -> SocketAddr {
    match frontend {
        ClusterIp => (CLUSTER_IPS.at(family, service), 80),
        NodePort => (LAN.at(family, 10), node_port(service)),
        LoadBalancer => (LOAD_BALANCERS.at(family, service), 80),
        ExternalIp => (EXTERNAL_IPS.at(family, service), 80),
    }
    .into()
}
