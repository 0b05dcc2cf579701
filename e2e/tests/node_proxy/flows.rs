use std::{io::Write, net::SocketAddr, process::Stdio};

use serde_json::json;

use super::{draining, ready, wait_for_service};
use crate::harness::{
    probe::{self, Probe, Transport::Udp},
    sandbox::tool,
    site::{
        CLUSTER_IPS, EXTERNAL_IPS, FAMILIES, Family, KUBE_SERVICE, LAN, Site,
        Who::{Far, Near, Outsider, Pod},
        add_address, node_port,
    },
    wait,
};

const DELETED: &str = "vpc_conntrack_reconciler_deleted_entries_total{ip_family=\"IPv4\"}";

pub fn udp_flows_move_exactly_when_they_are_stale() {
    let site = Site::start(&[]);
    site.service("dns", 21, json!({}));
    site.endpoints("dns", &[ready(Near)]);
    let mut proxy = site.proxy(&[]);
    let flows_in = |family| {
        [
            site.probe(Pod, Udp, (CLUSTER_IPS.at(family, 21), 80)),
            site.probe(Outsider, Udp, (LAN.at(family, 10), node_port(21))),
        ]
    };
    let flows: Vec<_> = FAMILIES.into_iter().flat_map(flows_in).collect();
    let wait_for = |flow: &Probe, expected: &str| {
        wait::until_eq(expected, || flow.ask_before(|| site.send_markers(Pod, Family::V4)).who());
    };
    flows.iter().for_each(|flow| assert_eq!(flow.who(), "near"));
    // This flow uses a node port's number, but goes to another host.
    let elsewhere = SocketAddr::new(Far.address(Family::V4), node_port(21));
    probe::serve(&site.far, "elsewhere", elsewhere);
    assert_eq!(site.probe(Pod, Udp, elsewhere).who(), "elsewhere");

    site.endpoints("dns", &[draining(Near), ready(Far)]);
    FAMILIES.into_iter().for_each(|family| wait_for_service(&site, family, 21, "far"));
    flows.iter().for_each(|flow| assert_eq!(flow.who(), "near", "a flow stays while its endpoint serves"));

    site.endpoints("dns", &[ready(Far)]);
    flows.iter().for_each(|flow| wait_for(flow, "far"));
    wait::until_eq(2, || proxy.metric(DELETED));

    // This flow starts before its destination becomes a frontend.
    let [early, doomed] = [77, 78].map(|number| SocketAddr::new(EXTERNAL_IPS.at(Family::V4, number), 80));
    add_address(&site.far, "lo", early.ip());
    let early_flow = site.probe(Pod, Udp, early);
    early_flow.ask_before(|| site.send_markers(Pod, Family::V4));
    site.patch(KUBE_SERVICE, "dns", json!({"spec": {"externalIPs": [early.ip(), doomed.ip()]}}));
    wait_for(&early_flow, "far");
    wait::until_eq(3, || proxy.metric(DELETED));

    // While another program owns the table, every sync fails. The clean-up must not be forgotten meanwhile.
    let mut owner =
        site.node.command(tool("nft")).arg("-i").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    writeln!(owner.stdin.as_ref().unwrap(), "delete table ip vpc-node; add table ip vpc-node {{ flags owner; }}")
        .unwrap();
    wait::until("the failure to show", || proxy.probe("/readyz").contains("cannot program the IPv4 nftables table"));
    site.endpoints("dns", &[ready(Near)]);
    wait_for(&flows[2], "near");
    drop(owner.stdin.take());
    owner.wait().unwrap();
    wait_for(&flows[0], "near");
    assert!(proxy.metric("vpc_sync_proxy_rules_nftables_sync_failures_total{ip_family=\"IPv4\"}") > 0);

    // The next changes happen while the proxy is not running.
    let doomed_flow = site.probe(Pod, Udp, doomed);
    assert_eq!(doomed_flow.who(), "near");
    proxy = proxy.ready();
    proxy.process.kill();
    site.endpoints("dns", &[ready(Far)]);
    site.patch(KUBE_SERVICE, "dns", json!({"spec": {"externalIPs": null}}));
    let _proxy = site.proxy(&[]);
    flows.iter().for_each(|flow| wait_for(flow, "far"));
    wait_for(&doomed_flow, "dropped");

    site.endpoints("dns", &[]);
    flows.iter().for_each(|flow| wait_for(flow, "refused"));
    site.endpoints("dns", &[ready(Near)]);
    flows.iter().for_each(|flow| wait_for(flow, "near"));
    site.delete(KUBE_SERVICE, "dns");
    wait_for(&flows[0], "dropped");
    wait_for(&flows[1], "refused");
}
