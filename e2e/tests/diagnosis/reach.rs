//! Tests `can-reach` from each kind of source, with real probes.

use std::io::Read;

use serde_json::json;

use super::{site::Site, table::await_answer};
use crate::harness::{
    api::{NETWORK, POLICY, TUNNEL, text},
    wait,
};

pub fn a_healthy_site_is_shown_as_that_and_probes_agree_with_the_policies(site: &Site) {
    let (world, plugin) = (&site.world, |line: &str| site.world.cluster.plugin(line));
    assert!(!plugin("why web").expect(0, &[]).output.contains("node-a"));
    assert_eq!(site.connections_at(&site.web).len(), 0, "the check of its port has disturbed the server");

    // The sources are a member in TUN mode, a member in userspace mode behind NAT, and an ordinary pod.
    for (from, to, note) in [
        ("edge", "web:80", "the target port is 8080/TCP, at 1 endpoint"),
        ("laptop", "web:80", "allows everything"),
        ("default/db-0", "front.default.svc:80", "it goes through the node node-a"),
    ] {
        plugin(&format!("can-reach {from} {to} --probe")).expect(0, &[note, "✓ connected to 198.19."]);
        let mut connection = wait::until_some("the probe's connection", || site.connections_at(&site.web).pop());
        assert_eq!(connection.read(&mut [0]).unwrap_or(0), 0, "the probe from {from} has sent data");
    }
    plugin("can-reach laptop sql:5432 --probe").expect(0, &["80/TCP, at its backends … 2 gateways", "✓ connected"]);
    plugin("can-reach laptop web.member:22").expect(0, &[]);
    plugin("can-reach laptop web.member:22 --probe").expect(1, &["the probe has failed", "✗ no connection … refused"]);
    plugin("can-reach default/db-0 share:80").expect(1, &["no: pod default/db-0", "not published"]);
    plugin("can-reach default/nobody front:80").expect(2, &["there is no pod nobody in namespace default"]);
    plugin("can-reach laptop web:53/udp --probe").expect(2, &["--probe needs a TCP port"]);
    wait::until("no trace of the probes", || {
        let tunnels = world.list(TUNNEL, "");
        tunnels.iter().all(|tunnel| tunnel["metadata"]["annotations"].is_null() && tunnel["status"]["probes"].is_null())
    });

    only_who_may_patch_tunnels_probes_and_only_into_the_network(site);

    let closed = |action| {
        let token = json!({"allowedLabels": {"app": ["*"]}});
        world.patch(NETWORK, "red", json!({"spec": {"defaultAction": action, "networkToken": token}}));
    };
    let from = json!([{"selector": {"matchLabels": {"app": "edge"}}}]);
    let to = json!([{"service": "web", "ports": [{"port": 80}]}]);
    world.create(POLICY, "edge", json!({"spec": {"networkRef": {"name": "red"}, "from": from, "to": to}}));
    closed("Deny");
    let denial = ["edge  WrongSource … it has app=laptop, and the selector wants app=edge", "✗ no connection"];
    await_answer(site, "can-reach laptop web:80 --probe", 1, &denial);
    await_answer(site, "can-reach edge web:80 --probe", 0, &["VPCPolicy edge allows it", "✓ connected"]);
    plugin("can-reach edge web.member:22").expect(1, &["edge  WrongPort: it allows only the target ports 8080/TCP"]);
    closed("Allow");
    world.delete(POLICY, "edge");
}

fn only_who_may_patch_tunnels_probes_and_only_into_the_network(site: &Site) {
    let world = &site.world;
    // The manager's ServiceAccount may read everything that the verdict needs.
    let line = format!("can-reach edge web:80 --kubeconfig {}", world.cluster.kubeconfig_of("vpc-manager"));
    world.cluster.plugin(&line).expect(0, &[]);
    world.cluster.plugin(&format!("{line} --probe")).expect(2, &["no permission to patch tunnels"]);

    // Both probe targets are the test's own server, which this member's host can reach outside the overlay.
    let tunnel = text(&world.tunnel_of("web")["metadata"]["name"]);
    let annotate = |value| {
        world.patch(TUNNEL, &tunnel, json!({"metadata": {"annotations": {"probe.vpc.apoxy.dev/a": value}}}));
    };
    annotate(Some(format!("127.0.0.1:8080,{}:8080", site.web.address)));
    wait::until_eq("NotRouted", || world.get(TUNNEL, &tunnel)["status"]["probes"][0]["outcome"].clone());
    assert_eq!(site.connections_at(&site.web).len(), 0);
    annotate(None);
}
