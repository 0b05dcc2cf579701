//! Tests how soon a crash shows in services and in the discovery Service, with the default timing.

use std::time::{Duration, Instant};

use serde_json::json;

use super::discovery::listed;
use crate::harness::{
    api::{EVENT, RELAY, SERVICE, TUNNEL, condition},
    host::{self, GATEWAY, Host},
    wait,
    world::{DATAPLANE, Role, World},
};

const LIMIT: Duration = Duration::from_secs(10);

fn relay_on(world: &World, host: &Host) -> Role {
    let mut command = host.command(DATAPLANE);
    command.env("KUBECONFIG", world.cluster.kubeconfig_of("vpc-relay"));
    command.args(["relay", "--name", &host.name, "--endpoint-reconciler=lease"]);
    command.args([format!("--advertise={}:6081", host.address), format!("--endpoint-ip={}", host.address)]);
    Role::with_admin_address(&host.name, &mut command, host.address.into()).ready()
}

/// Silently drops the packets between `host` and the hosts in `from`.
fn separate(host: &Host, from: &[&Host]) {
    let others = from.iter().map(|other| other.address.to_string()).collect::<Vec<_>>().join(", ");
    host.nft(&format!(
        "table ip apart {{ chain in {{ type filter hook input priority 0; ip saddr {{ {others} }} drop; }}; }}"
    ));
}

/// Causes all of these faults at once:
///
/// | Relay | Fault | Expected state |
/// |---|---|---|
/// | `lost` | Its machine is lost, along with a member and the leading manager | Dead |
/// | `no-api` | It reaches neither the API server nor `no-peers` | Alive, because `healthy` reaches it |
/// | `no-peers` | It reaches no relay | Alive, because it answers through the API server |
pub fn a_lost_node_is_out_of_everything_within_ten_seconds_and_a_relay_that_is_only_cut_off_stays() {
    let world = World::start_at(GATEWAY);
    let mut leader = world.manager(&["--endpoint-service=vpc-relay"]);
    leader.wait_for_metric("vpc_manager_leader", 1);
    let _standby = world.manager(&["--endpoint-service=vpc-relay"]);
    let hosts = ["healthy", "lost", "no-api", "no-peers"].map(Host::new);
    let [healthy, lost, no_api, no_peers] = &hosts;
    let mut relays = hosts.each_ref().map(|host| relay_on(&world, host));
    // A relay that has left and come back must be connected and monitored like any other.
    relays.iter().for_each(|relay| relay.wait_for_metric(r#"vpc_relay_peers{state="connected"}"#, 3));
    relays[1].process.terminate();
    relays[0].wait_for_metric(r#"vpc_relay_peers{state="connected"}"#, 2);
    relays[0].wait_for_metric(r#"vpc_relay_peers{state="disconnected"}"#, 0);
    relays[1] = relay_on(&world, lost);
    let red = world.network("red", json!({}));
    world.service("web", "red", "web");

    let [dies, leaves, stays] = ["dies", "leaves", "stays"].map(Host::new);
    let join = |host: &Host, first: &Host, others: &[&Host]| {
        separate(host, others);
        red.join(host, &["--label=app=web", &format!("--relay={}:6081", first.address)])
    };
    let _dies = join(&dies, lost, &[no_api, no_peers]);
    let mut leaving = join(&leaves, lost, &[no_api, no_peers]);
    let _stays = join(&stays, no_api, &[healthy, lost, no_peers]);
    let state = || {
        let count = world.get(SERVICE, "web")["status"]["endpointCount"].as_u64().unwrap_or_default();
        (count, world.names(TUNNEL, "").len(), listed(&world))
    };
    let of = |hosts: &[&Host]| [(); 2].map(|()| hosts.iter().map(|host| host.address.to_string()).collect::<Vec<_>>());
    wait::until_eq((3, 5, of(&hosts.each_ref())), state);
    relays.iter().for_each(|relay| relay.wait_for_metric(r#"vpc_relay_peers{state="connected"}"#, 3));

    no_api.block("tcp", "6443");
    separate(no_peers, &[healthy, lost, no_api]);
    let from = world.cluster.calls().len();
    [lost, &dies].iter().for_each(|host| _ = host::ip(&format!("link set host{} down", host.address.octets()[3])));
    leader.process.kill();
    let crashed = Instant::now();
    leaving.process.kill();

    wait::until_eq(of(&[healthy, no_api, no_peers]), || listed(&world));
    println!("out of the discovery Service after {:?}", crashed.elapsed());
    wait::until_eq(1, || state().0);
    println!("out of the service after {:?}", crashed.elapsed());
    assert!(crashed.elapsed() < LIMIT, "{:?}", crashed.elapsed());
    let writes = world.cluster.writes(from, "leases").into_iter().filter(|call| call.account == "vpc-relay").count();
    println!("relays wrote Leases {writes} times");
    assert!(writes < 40, "{writes} writes");
    assert_eq!(condition(&world.get(RELAY, "lost"), "Ready"), "False/Unresponsive");

    host::ip(&format!("link set host{} up", lost.address.octets()[3]));
    world.wait_for_condition(RELAY, "lost", "Ready", "True/LeaseRenewed");
    wait::until_eq(of(&hosts.each_ref()), || listed(&world));
    let events = world.list(EVENT, "");
    let dead: Vec<_> =
        events.iter().filter(|it| it["reason"] == "Unresponsive").map(|it| &it["regarding"]["name"]).collect();
    assert_eq!(dead, ["lost"]);
}
