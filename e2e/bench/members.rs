//! Measures one relay with 10,000 members, which all run in this process.

mod connection;
mod member;

use std::{
    collections::HashSet,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use self::member::Crowd;
use super::{setting, usage, verdict};
use crate::harness::{
    wait,
    world::{Role, World},
};

/// The members first join in groups of this size, since each needs a new address from the API server.
const GROUP: usize = 100;
const TUNNELS: &str = r#"vpc_watch_objects{kind="Tunnel",state="readable"}"#;

pub fn run() {
    let ((world, _manager, mut relay), count) = (World::running(), setting("BENCH_MEMBERS", 10_000));
    // With the usual range, the kernel's search for a free port would be a good part of the load.
    std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "10000 65000").unwrap();
    let mut crowd = Crowd::new(&world.network("crowd", json!({})));
    while crowd.len() < count {
        crowd.grow(GROUP.min(count - crowd.len()));
        wait::until("a group to join", || crowd.connected() == crowd.len());
        relay.wait_for_metric(TUNNELS, (crowd.len().saturating_sub(5 * GROUP)) as u64);
    }
    let writes = r#"vpc_reconciles_total{controller="tunnel",result="success"}"#;
    let wait_for_writes = |relay: &Role| {
        let mut before = None;
        while before.replace(relay.metric(writes)) != before || relay.metric(TUNNELS) != count as u64 {
            wait::until("progress with the Tunnels", || {
                thread::sleep(Duration::from_secs(1));
                before != Some(relay.metric(writes)) || relay.metric(TUNNELS) == count as u64
            });
        }
    };
    wait_for_writes(&relay);
    let (addresses, memory) = (crowd.addresses(), usage::peak_megabytes(relay.process.id()));
    assert_eq!(HashSet::<_>::from_iter(&addresses).len(), count);

    let joins = crowd.joins();
    relay.process.kill();
    let started = Instant::now();
    relay = world.relay("relay-1", &[]);
    wait::until("every member to be back", || crowd.joins() >= joins + count && crowd.connected() == count);
    let seconds = started.elapsed().as_secs_f64();
    wait_for_writes(&relay);
    let (recorded, restarted) = (started.elapsed().as_secs_f64(), usage::peak_megabytes(relay.process.id()));
    let kept = crowd.addresses().iter().zip(&addresses).filter(|(now, before)| now == before).count();
    println!("\nA relay with {count} members is killed and started again");
    println!(
        "All are back after {seconds:.1} s, {kept} with their addresses; the target is 30: {}",
        verdict(seconds <= 30.0 && kept == count)
    );
    let surplus = crowd.joins() - 2 * count;
    println!("Members that lost a running relay: {surplus}; the target is none: {}", verdict(surplus == 0));
    println!("Their new Tunnels are written after {recorded:.0} s");
    println!(
        "The relay's peak memory: {memory:.0} MB, and {restarted:.0} after the restart; the target is 300: {}",
        verdict(memory.max(restarted) <= 300.0)
    );
}
