//! Measures a device's throughput beside a plain WireGuard server, and one gateway's memory with 1,000 devices.

mod crowd;

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde_json::json;

use super::{load, median, packets::peers, setting, usage, verdict};
use crate::harness::{
    device::SESSIONS,
    host::Host,
    sandbox::tool,
    wait,
    world::{Role, World},
};

/// The links' MTU that gives the plain tunnel the 1280 of a device's file.
const LINK_MTU: usize = 1360;

pub fn run() {
    let (world, manager, _relay) = World::running();
    let network = world.network("red", json!({}));
    let [host, server, phone, client, plain] = ["gateway", "server", "phone", "client", "plain"].map(Host::new);
    let mut command = network.agent_command(&server);
    let _agent = Role::with_admin_address("server", command.env_remove("VPC_NO_DIRECT"), server.address.into()).ready();
    let (mut gateway, member) = (world.device_gateway(&host, &[]), world.addresses_of("server")[1]);

    let program = peers::wireguard_go_path().unwrap_or_else(|| tool("wireguard-go"));
    phone.install_wireguard_from(&program);
    phone.wg_quick_up(&world.cluster.add_device("phone --network red"));
    let mut processes = Vec::new();
    let far = peers::wireguard(&program, &["--foreground"], [&client, &plain], LINK_MTU, &mut processes);
    [&server, &phone, &client, &plain].into_iter().for_each(load::serve);
    let (own, near) = (world.addresses_of_device("phone")[1], IpAddr::from([10, 7, 0, 1]));
    wait::until("both tunnels", || {
        load::answers(&phone, (member, load::PORT).into()) && load::answers(&client, (far, load::PORT).into())
    });
    usage::wait_until_idle(manager.process.id());
    println!("\nA device with {}", peers::version_of(&program, "--version"));
    compare("Sending", [(&phone, member), (&client, far)]);
    compare("Receiving", [(&server, own), (&plain, near)]);

    gateway.process.terminate();
    phone.shell("ip link delete wg0");
    let (gateway, count) = (world.device_gateway(&host, &[]), setting("BENCH_DEVICES", 1000));
    crowd::connect(&world, count, member, || {
        let (connected, memory) = (gateway.metric(SESSIONS), usage::peak_megabytes(gateway.process.id()));
        println!(
            "One gateway's peak memory with {connected} devices that have each reached a member: {memory:.0} MB; the target is 100: {}",
            verdict(memory <= 100.0 && connected == count as u64)
        );
    });
}

/// Takes turns between a device and the plain tunnel, each given as a host that sends and the address that it sends to.
fn compare(direction: &str, ways: [(&Host, IpAddr); 2]) {
    let (rounds, time) = (setting("BENCH_ROUNDS", 11), Duration::from_millis(setting("BENCH_MILLIS", 1500) as u64));
    let turn = |_| ways.map(|(host, to)| load::stream(host, SocketAddr::new(to, load::PORT), time, || {}).0);
    let turns = Vec::from_iter((0..rounds).map(turn));
    let [ours, plain] = [0, 1].map(|way| median(turns.iter().map(|turn| turn[way]).collect()));
    let ratio = median(turns.iter().map(|[ours, plain]| ours / plain).collect());
    println!(
        "{direction}: {ours:.2} Gbit/s, and {plain:.2} with a plain server; the median ratio of {rounds} turns is {ratio:.2}; the target is 0.8: {}",
        verdict(ratio >= 0.8)
    );
}
