//! Measures eight TCP streams at once, through one relay and through one gateway, and how the work spreads over threads.

use std::{net::SocketAddr, thread, time::Duration};

use serde_json::json;

use super::{load, median, setting, usage, verdict};
use crate::harness::{
    api::SERVICE,
    host::Host,
    site::KUBE_SLICE,
    wait,
    world::{Role, World},
};

const PAIRS: usize = 8;

pub fn run() {
    let (world, manager, relay) = World::bridging();
    let network = world.network("pairs", json!({}));
    let [clients, servers] =
        ["client", "server"].map(|side| Vec::from_iter((0..PAIRS).map(|pair| Host::new(&format!("{side}-{pair}")))));
    let _agents = Vec::from_iter(clients.iter().chain(&servers).map(|host| network.join(host, &[])));
    let [backend, gateway_host] = ["backend", "gateway"].map(Host::new);
    servers.iter().chain([&backend]).for_each(load::serve);
    world.stand_in_service("pairs", &backend);
    world.patch(KUBE_SLICE, "db", json!({"ports": [{"name": "sql", "port": load::PORT}]}));
    world.service_ref("db", "pairs", json!({"namespace": "default", "name": "db", "port": "sql"}));
    let gateway = world.gateway(&gateway_host);
    let vip = &world.wait_for_condition(SERVICE, "db", "Ready", "True/EndpointsAvailable")["status"]["vips"][1];
    let service = SocketAddr::new(vip.as_str().unwrap().parse().unwrap(), 5432);
    clients.iter().for_each(|client| wait::until("the service", || load::connects(client, service)));
    usage::wait_until_idle(manager.process.id());

    let members = servers.iter().map(|server| SocketAddr::new(world.addresses_of(&server.name)[1], load::PORT));
    println!();
    measure("one relay", &relay, "forwarder", &clients, &Vec::from_iter(members));
    measure("one relay and one gateway", &gateway, "packets", &clients, &[service; PAIRS]);
}

/// Prints the streams' sum beside one stream's speed, and the shares of `role`'s threads of this name.
fn measure(way: &str, role: &Role, threads: &str, clients: &[Host], targets: &[SocketAddr]) {
    let (rounds, time) = (setting("BENCH_ROUNDS", 5), Duration::from_millis(setting("BENCH_MILLIS", 3000) as u64));
    let streams = |count: usize| -> Vec<f64> {
        thread::scope(|scope| {
            let start = |(client, to)| scope.spawn(move || load::stream(client, to, time, || {}).0);
            let running = Vec::from_iter(clients.iter().zip(targets.iter().copied()).take(count).map(start));
            running.into_iter().map(|stream| stream.join().unwrap()).collect()
        })
    };
    let mut busy = vec![Duration::ZERO; usage::thread_times(role.process.id(), threads).len()];
    let (mut sums, mut ratios, mut slowest) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let (alone, before) = (streams(1)[0], usage::thread_times(role.process.id(), threads));
        let speeds = streams(PAIRS);
        let spent = usage::thread_times(role.process.id(), threads).into_iter().zip(before);
        busy.iter_mut().zip(spent).for_each(|(busy, (after, before))| *busy += after - before);
        let sum: f64 = speeds.iter().sum();
        slowest.push(100.0 * speeds.into_iter().fold(f64::MAX, f64::min) * PAIRS as f64 / sum);
        ratios.push(sum / alone);
        sums.push(sum);
    }
    let [sum, ratio, slowest] = [sums, ratios, slowest].map(median);
    println!(
        "{PAIRS} streams through {way}: {sum:.2} Gbit/s, {ratio:.2} times one stream; the slowest gets {slowest:.0}% of an even share"
    );
    let total: Duration = busy.iter().sum();
    let shares = Vec::from_iter(busy.iter().map(|busy| 100.0 * busy.div_duration_f64(total)));
    let (working, cores) =
        (shares.iter().filter(|share| **share >= 5.0).count(), thread::available_parallelism().unwrap());
    println!(
        "Its packet threads' shares of the work: {shares:.0?}%; the target is work for {} threads: {}",
        cores.get().min(2),
        verdict(working >= cores.get().min(2))
    );
}
