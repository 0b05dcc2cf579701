use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{
    api::items,
    host::Host,
    site::{CLUSTER_IPS, EXTERNAL_IPS, KUBE_SERVICE, KUBE_SLICE, POD_RANGES, Site, nft, node_port},
    wait,
};

const SERVICES: u8 = 5;

pub fn after_random_changes_the_kernel_holds_what_a_fresh_start_gives() {
    let site = Site::start(&[]);
    let (follower, fresh) = (site.proxy(&["--pod-cidr", POD_RANGES]), Host::new("fresh"));
    let mut rounds = 0;
    for seed in 0..4 {
        let mut random = Rng::with_seed(seed);
        for _ in 0..60 {
            if random.u8(..3) == 0 { change_a_service(&site, &mut random) } else { change_a_slice(&site, &mut random) }
        }
        fresh.nft("flush ruleset");
        let _proxy = site.start_proxy(&fresh, &["--services=all", "--pod-cidr", POD_RANGES]).ready();
        wait::until_eq(Vec::<String>::new(), || {
            let [followed, rebuilt] = [&site.node, &fresh].map(listing);
            let only_in =
                |a: &[String], b: &[String]| a.iter().filter(|one| !b.contains(one)).cloned().collect::<Vec<_>>();
            [only_in(&followed, &rebuilt), only_in(&rebuilt, &followed)].concat()
        });
        rounds += usize::from(nft(&fresh, "list ruleset").contains("chain affinity-"));
    }
    assert!(rounds > 0, "the seeds should lead to affinity chains");
    // A full sync would have hidden the failure of a partial one.
    for family in ["IPv4", "IPv6"] {
        let count = |name| follower.metric(&format!("vpc_sync_{name}{{ip_family=\"{family}\"}}"));
        let mishaps = ["sync_failures", "cleanup_failures", "restores"]
            .map(|name| count(format!("proxy_rules_nftables_{name}_total")));
        assert_eq!(mishaps, [0; 3]);
        assert!(count("partial_proxy_rules_duration_seconds_count".to_owned()) > 0);
    }
}

fn change_a_service(site: &Site, random: &mut Rng) {
    let number = 20 + random.u8(..SERVICES);
    let name = format!("service-{number}");
    let policies = [(); 2].map(|()| if random.bool() { "Local" } else { "Cluster" });
    let ranges = [json!(null), json!(["10.0.0.0/8"]), json!(["192.0.2.0/24", "2001:db8::/48"])];
    let is_sticky = random.bool();
    let patch = json!({"spec": {
        "internalTrafficPolicy": policies[0], "externalTrafficPolicy": policies[1],
        "healthCheckNodePort": (policies[1] == "Local").then(|| node_port(number) + 1000),
        "sessionAffinity": if is_sticky { "ClientIP" } else { "None" },
        "sessionAffinityConfig": is_sticky.then(|| json!({"clientIP": {"timeoutSeconds": random.u8(60..62)}})),
        // Services compete for these external IPs, and for each other's cluster IPs.
        "externalIPs": if random.bool() { EXTERNAL_IPS.both(random.u8(1..3)) } else { CLUSTER_IPS.both(20) },
        "loadBalancerSourceRanges": random.choice(ranges),
    }});
    match (site.exists(KUBE_SERVICE, &name), random.u8(..4)) {
        (false, _) => site.service(&name, number, patch),
        (true, 0) => site.delete(KUBE_SERVICE, &name),
        (true, _) => site.patch(KUBE_SERVICE, &name, patch),
    }
}

fn change_a_slice(site: &Site, random: &mut Rng) {
    let number = random.u8(..10);
    let name = format!("slice-{number}");
    if random.u8(..5) == 0 && site.exists(KUBE_SLICE, &name) {
        return site.delete(KUBE_SLICE, &name);
    }
    let (kind, prefix) = [("IPv4", "10.244.9."), ("IPv6", "fd00:244:9::")][usize::from(number % 2)];
    let owner = format!("service-{}", 20 + random.u8(..SERVICES));
    let endpoint = |_| {
        json!({
            "addresses": [format!("{prefix}{}", random.u8(1..8))],
            "conditions": {"ready": random.u8(..4) > 0, "serving": random.bool(), "terminating": random.bool()},
            "nodeName": random.choice([None, Some("node-a"), Some("node-b")]),
        })
    };
    let endpoints: Vec<_> = (0..number % 5 + 1).map(endpoint).collect();
    let ports = ["tcp", "udp"]
        .map(|name| json!({"name": name, "protocol": name.to_uppercase(), "port": random.u16(8080..8082)}));
    let metadata = json!({"labels": {"kubernetes.io/service-name": owner}});
    site.put(
        KUBE_SLICE,
        &name,
        json!({"metadata": metadata, "addressType": kind, "ports": ports, "endpoints": endpoints}),
    );
}

/// Lists each nftables object and element separately, without handles. A rule includes its position in its chain.
fn listing(host: &Host) -> Vec<String> {
    let ruleset: Value = serde_json::from_str(&nft(host, "--json list ruleset")).unwrap();
    let (mut lines, mut place) = (Vec::new(), (Value::Null, 0));
    for (kind, mut object) in items(&ruleset["nftables"]).iter().flat_map(|entry| entry.as_object().unwrap().clone()) {
        object["handle"].take();
        let elements = object["elem"].take();
        lines.extend(
            items(&elements).iter().map(|element| format!("{} {} {element}", object["family"], object["name"])),
        );
        if kind == "rule" {
            place = (object["chain"].clone(), if place.0 == object["chain"] { place.1 + 1 } else { 0 });
            object["place"] = json!(place.1);
        }
        lines.push(format!("{kind} {object}"));
    }
    lines
}
