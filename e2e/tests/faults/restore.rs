//! Tests restoring an etcd snapshot while the programs keep running.

use std::{
    collections::HashSet,
    io::ErrorKind,
    net::IpAddr,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::harness::{
    api::{LEASE, NETWORK, SECRET, SERVICE, SLICE, TUNNEL, text},
    cluster::Cluster,
    host::Host,
    lan,
    site::{KUBE_NODE, KUBE_SERVICE, KUBE_SLICE},
    traffic, wait,
    world::{DATAPLANE, Role, World},
};

const LIMIT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_millis(500);

/// What becomes of etcd's revision when it is restored.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Revision {
    GoesBack,
    /// Other writes raise it past the old revision before a watcher returns, so the number does not reveal the restore.
    Overtakes,
    /// It is raised, as by `--bump-revision` and `--mark-compacted`.
    IsBumped,
}

fn restore(cluster: &mut Cluster, revision: Revision) {
    let write = |cluster: &Cluster| {
        let answer = cluster.call_etcd("put", json!({"key": BASE64_STANDARD.encode("filler")}));
        text(&answer["header"]["revision"]).parse::<u64>().unwrap()
    };
    let last = write(cluster);
    cluster.restore_etcd(|cluster| {
        let mut current = write(cluster);
        assert!(current < last);
        while revision != Revision::GoesBack && current < last + 20 {
            current = write(cluster);
        }
        if revision == Revision::IsBumped {
            cluster.call_etcd("compaction", json!({"revision": current}));
        }
    });
}

/// Starts the node's service proxy for all Services.
fn start_node(world: &World, host: &Host) -> Role {
    world.create(KUBE_NODE, "node-a", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    host.ip("route add 10.96.0.0/24 dev eth0");
    let mut command = host.command(DATAPLANE);
    command.env("KUBECONFIG", &world.cluster.kubeconfig).args(["node", "--node-name=node-a", "--services=all"]);
    Role::with_admin_address("node", &mut command, host.address.into()).ready()
}

pub fn after_an_etcd_restore_all_roles_follow_the_restored_state_within_ten_seconds() {
    let (mut world, mut manager, mut relay) = World::bridging();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    let [client, server, visitor, gateway, node, old, new] =
        ["client", "server", "visitor", "gateway", "node", "old", "new"].map(Host::new);
    lan::tell_source(&server, 80);
    [&old, &new].into_iter().for_each(traffic::serve_pages);
    world.stand_in_service("blue", &old);
    world.stand_in_pod("default", "db-new", &new.address.to_string(), json!({}));
    world.service_ref("db", "blue", json!({"namespace": "default", "name": "db", "port": "sql"}));
    let mut agents = [red.join(&client, &[]), red.join(&server, &[]), blue.join(&visitor, &[])];
    let cut_off = Host::new("cut-off");
    let _roles = (world.gateway(&gateway), world.gateway(&cut_off), start_node(&world, &node));
    let address = world.addresses_of("server")[0];
    let cluster_ip: IpAddr = text(&world.get(KUBE_SERVICE, "db")["spec"]["clusterIP"]).parse().unwrap();

    let is_open = |expected: bool| {
        let outcome = if expected { Ok(()) } else { Err(ErrorKind::ConnectionRefused) };
        wait::until_eq(outcome, || lan::source_seen(&client, (address, 80), TIMEOUT).map(drop));
    };
    let leads_to = |backend: &Host| {
        for (from, to) in [(&visitor, "db.blue.vpc.internal".to_owned()), (&node, cluster_ip.to_string())] {
            let curl = ["--disable", "--silent", "--max-time", "0.5", &format!("http://{to}:5432/")];
            wait::until_eq(format!("hello from {}\n", backend.name).as_str(), || {
                String::from_utf8(from.command("curl").args(curl).output().unwrap().stdout).unwrap()
            });
        }
    };
    // Applying these changes involves the manager, the relay, the gateway and the node.
    let set = |world: &World, action, (pod, backend): (&str, &Host)| {
        world.patch(NETWORK, "red", json!({"spec": {"defaultAction": action}}));
        let endpoint = json!({"addresses": [backend.address], "targetRef": {"kind": "Pod", "name": pod}});
        world.patch(KUBE_SLICE, "db", json!({"endpoints": [endpoint]}));
        is_open(action == "Allow");
        leads_to(backend);
    };
    let make_writes = |world: &World| {
        for count in 0..100 {
            world.patch(NETWORK, "red", json!({"metadata": {"annotations": {"count": count.to_string()}}}));
        }
    };

    for revision in [Revision::GoesBack, Revision::Overtakes, Revision::IsBumped] {
        set(&world, "Deny", ("db-0", &old));
        world.cluster.snapshot_etcd();
        if revision == Revision::IsBumped {
            // The snapshot then holds Leases of processes that have exited, and a certificate that the agents refuse.
            manager.process.terminate();
            manager = world.manager(&["--bridge=on"]);
            relay.process.terminate();
            relay = world.relay("relay-1", &[]);
            relay.wait_for_metric("vpc_relay_members", 5);
            world.delete(SECRET, "vpc-relay-tls");
            relay.wait_for_metric(r#"vpc_relay_joins_total{result="Admitted"}"#, 10);
        }
        make_writes(&world);
        world.service("later", "red", "web");
        set(&world, "Allow", ("db-new", &new));
        let holder = |world: &World| world.get(LEASE, "relay-relay-1")["spec"]["holderIdentity"].take();
        let running = holder(&world);

        if revision == Revision::GoesBack {
            let newest = || {
                world
                    .list(TUNNEL, "vpc.apoxy.dev/role")
                    .into_iter()
                    .map(|mut it| it["status"]["backendsVersion"].take())
            };
            wait::until("both gateways to acknowledge", || newest().collect::<HashSet<_>>().len() == 1);
            cut_off.nft("table ip api { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }");
        }
        restore(&mut world.cluster, revision);
        let restored = Instant::now();
        world.service(&format!("after-{}", revision as u8), "red", "web");
        world.wait_for_condition(SERVICE, &format!("after-{}", revision as u8), "Ready", "False/NoEndpoints");
        is_open(false);
        leads_to(&old);
        wait::until_eq(running, || holder(&world));
        assert!(restored.elapsed() < LIMIT, "{revision:?}: {:?}", restored.elapsed());
        if revision == Revision::GoesBack {
            a_gate_waits_for(&cut_off, &world);
        }
    }
    // This agent knows of the revocation, so it does not accept the restored certificate.
    agents[2].process.terminate();
    agents[2] = blue.join(&visitor, &[]);
}

/// Checks that a readiness gate waits for a gateway that has missed the restore, although the version that this gateway
/// has acknowledged is higher than the versions after the restore.
fn a_gate_waits_for(cut_off: &Host, world: &World) {
    world.add_gated_pod("db-1", "192.0.2.201");
    let backends = "endpointslice.kubernetes.io/managed-by=backends.vpc.apoxy.dev";
    let version = wait::until_some("the new backend", || {
        let slice = world.list(SLICE, backends).into_iter().find(|slice| slice.to_string().contains("db-1"))?;
        text(&slice["metadata"]["resourceVersion"]).parse::<u64>().ok()
    });
    wait::until("one gateway to acknowledge it, and the other a higher version", || {
        let gateways = world.list(TUNNEL, "vpc.apoxy.dev/role");
        let mut acknowledged: Vec<_> = gateways.iter().map(|it| it["status"]["backendsVersion"].as_u64()).collect();
        acknowledged.sort();
        matches!(acknowledged[..], [Some(current), Some(stale)] if current == version && stale > version)
    });
    // The reconcile pass that gates this pod has also evaluated the first pod.
    world.add_gated_pod("db-2", "192.0.2.202");
    assert_eq!(world.gate_of("db-1"), "False: a gateway has yet to acknowledge this pod, for VPCService db");
    cut_off.nft("flush ruleset");
    wait::until_eq("True: the gateways have this pod as a backend", || world.gate_of("db-1"));
}
