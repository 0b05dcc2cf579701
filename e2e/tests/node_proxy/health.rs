use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};

use super::{draining, ready, wait_for_service};
use crate::harness::{
    api::Kind,
    probe::Transport::Tcp,
    process::try_run,
    site::{
        FAMILIES, Family, KUBE_NODE, KUBE_SERVICE, KUBE_SLICE, LAN, Site,
        Who::{Far, Near, Outsider, Pod},
        add_address, node_port,
    },
    wait,
};

pub fn it_follows_its_node_and_reports_its_health() {
    let site = Site::start(&[]);
    let mut proxy = site.proxy(&["--node-port-cidr=192.0.2.0/24,2001:db8::/64,127.0.0.0/8"]);
    health_check_ports_count_ready_local_endpoints(&site);
    let stranded = "vpc_sync_proxy_rules_no_local_endpoints_total{ip_family=\"IPv6\",traffic_policy=\"external\"}";
    wait::until_eq(3, || proxy.metric(stranded));

    let hinted = |who, zone| (who, json!({"hints": {"forZones": [{"name": zone}]}}));
    site.service("zoned", 23, json!({}));
    site.endpoints("zoned", &[hinted(Near, "zone-a"), hinted(Far, "zone-b")]);
    wait_for_service(&site, Family::V4, 23, "near");
    site.patch(KUBE_NODE, "node-a", json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "zone-b"}}}));
    wait_for_service(&site, Family::V4, 23, "far");

    let later = LAN.at(Family::V4, 50);
    add_address(&site.node, "eth0", later);
    wait::until_eq("far", || site.glance(Outsider, Tcp, (later, node_port(23))).who());

    // An EndpointSlice moves to another Service.
    site.service("heir", 24, json!({}));
    let now = chrono::Utc::now().to_rfc3339();
    let (labels, annotations) = (
        json!({"kubernetes.io/service-name": "heir"}),
        json!({"endpoints.kubernetes.io/last-change-trigger-time": now}),
    );
    site.patch(KUBE_SLICE, "zoned-ipv4", json!({"metadata": {"labels": labels, "annotations": annotations}}));
    wait_for_service(&site, Family::V4, 24, "far");
    wait_for_service(&site, Family::V4, 23, "refused");
    wait::until_eq(1, || proxy.metric("vpc_network_programming_duration_seconds_count{ip_family=\"IPv4\"}"));

    let unallocated = || site.glance(Pod, Tcp, SocketAddr::from(([10, 97, 0, 9], 80))).who();
    site.far.ip("route add local 10.97.0.0/24 dev lo");
    wait::until_eq("untranslated", unallocated);
    site.create(Kind::v1("networking.k8s.io", "ServiceCIDR"), "more", json!({"spec": {"cidrs": ["10.97.0.0/24"]}}));
    wait::until_eq("dropped", unallocated);

    let health = |path| get(&site, SocketAddr::new(site.node.address.into(), 10256), path).unwrap();
    let (head, body) = health("/healthz");
    assert!(
        head.contains("200 ok") && body["nodeEligible"] == true && body["status"]["IPv6"]["healthy"] == true,
        "{body}"
    );
    site.patch(
        KUBE_NODE,
        "node-a",
        json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}}),
    );
    wait::until("the node to be ineligible", || health("/healthz").0.contains(" 503 "));
    assert!(health("/livez").0.contains("200 ok") && proxy.probe("/livez").starts_with("200 {"));
    assert_eq!(proxy.metric("vpc_proxy_healthz_total{code=\"503\"}"), 1);

    site.patch_status(KUBE_NODE, "node-a", json!({"addresses": [{"type": "InternalIP", "address": later}]}));
    assert_eq!(proxy.process.exit_status().code(), Some(1));
    proxy.process.wait_for_log("its addresses were");
    let mut proxy = site.proxy(&[]);
    assert_eq!(site.probe(Outsider, Tcp, (later, node_port(24))).who(), "far");
    assert_eq!(site.probe(Outsider, Tcp, (site.node.address, node_port(24))).who(), "refused");
    site.delete(KUBE_NODE, "node-a");
    assert_eq!(proxy.process.exit_status().code(), Some(1));
    proxy.process.wait_for_log("it was deleted");
}

fn health_check_ports_count_ready_local_endpoints(site: &Site) {
    let local = |port: u16| json!({"spec": {"externalTrafficPolicy": "Local", "healthCheckNodePort": port}});
    let squatter = site.node.enter(|| TcpListener::bind((site.node.address, 31_001)).unwrap());
    site.service("blocked", 22, local(31_001));
    site.wait_for_event("blocked", "FailedToStartServiceHealthcheck");
    site.service("web", 21, local(31_000));
    site.endpoints("web", &[ready(Near), ready(Pod), ready(Far)]);

    let check = |family, port| get(site, SocketAddr::new(LAN.at(family, 10), port), "/any/path");
    let expected = |name, count| json!({"service": {"namespace": "default", "name": name}, "localEndpoints": count, "serviceProxyHealthy": true});
    for family in FAMILIES {
        wait::until_eq(Some(expected("web", 2)), || Some(check(family, 31_000)?.1));
        let (head, _) = check(family, 31_000).unwrap();
        for part in ["200 ok", "content-type: application/json", "nosniff", "x-load-balancing-endpoint-weight: 2"] {
            assert!(head.contains(part), "{head}");
        }
    }
    site.endpoints("web", &[draining(Near), ready(Far)]);
    wait::until("a 503", || check(Family::V4, 31_000).unwrap().0.contains(" 503 "));

    drop(squatter);
    wait::until_eq(Some(expected("blocked", 0)), || Some(check(Family::V4, 31_001)?.1));
    site.patch(
        KUBE_SERVICE,
        "blocked",
        json!({"spec": {"externalTrafficPolicy": "Cluster", "healthCheckNodePort": null}}),
    );
    wait::until_eq(None, || check(Family::V4, 31_001));
    site.endpoints("web", &[ready(Far)]);
}

/// Sends a request from outside the cluster, and returns the response's head in lower case and its body.
fn get(site: &Site, address: SocketAddr, path: &str) -> Option<(String, Value)> {
    let mut curl = site.host(Outsider).command("curl");
    let response =
        try_run(curl.args(["--disable", "--silent", "--include", "--globoff", &format!("http://{address}{path}")]))
            .ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.to_lowercase(), serde_json::from_str(body).unwrap()))
}
