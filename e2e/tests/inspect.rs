//! Tests `vpc-dataplane status` and `ping`.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    host::Host,
    plugin::Answer,
    process::{Process, run},
    sandbox::scratch,
    wait,
    world::{Credential, DATAPLANE, World},
};

fn ask(host: &Host, line: &str) -> Answer {
    Answer::of(host.command(DATAPLANE).args(line.split(' ')))
}

/// Starts an agent with the default state directory, in a /var/lib that is private to this host.
fn start(credential: &Credential, host: &Host, flags: &[&str]) -> Process {
    let mut command = credential.agent_command(host);
    let agent = Process::start(
        &format!("agent-{}", host.name),
        command.env_remove("VPC_STATE_DIR").env_remove("VPC_NO_DIRECT").args(flags),
    );
    agent.wait_for_log("joined network");
    agent
}

#[track_caller]
fn wait_for_reply(host: &Host, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let reply = || ask(host, &format!("ping {name} --count 1 -o json")).json()["reply"].take();
    wait::until_some(&format!("a fitting reply from {name}"), || Some(reply()).filter(&holds))
}

/// Polls `status`, because on a busy machine a peer may answer too late for a single call.
#[track_caller]
fn wait_for_status(host: &Host, lines: &[&str]) {
    wait::until_eq((0, None), || {
        let status = ask(host, "status");
        (status.code, status.lacks(lines))
    });
}

pub fn status_and_ping_show_direct_relayed_and_tcp_paths() {
    let (world, _manager, _relay) = World::running();
    let [red, blue] = ["red", "blue"].map(|name| world.network(name, json!({})));
    world.service("web", "red", "web");
    let hosts = ["a", "near", "far", "walled"].map(Host::new);
    hosts.iter().for_each(|host| drop(run(host.command("mount").args(["-t", "tmpfs", "tmpfs", "/var/lib"]))));
    let [a, near, far, walled] = &hosts;
    ask(a, "status").expect(2, &["no agent runs … /var/lib/vpc-operator"]);
    walled.block("udp", "1-65535");
    let mut agent = start(&red, a, &["--accept-routes"]);
    let _others = [start(&red, near, &["--route=10.1.0.0/16"]), start(&red, walled, &["--userspace"])];
    let far_agent = start(&world.node("edge", "red", json!({})), far, &["--no-direct", "--threads=2"]);

    let direct = wait_for_reply(a, "near", |reply| reply["path"] == "direct");
    assert!(direct["endpoint"].as_str().unwrap().starts_with(&format!("{}:", near.address)), "{direct}");
    assert!(
        (0.001..1000.0).contains(&direct["roundTripMillis"].as_f64().unwrap()) && direct["mtu"] == 1280,
        "{direct}"
    );
    wait_for_reply(a, "edge", |reply| reply["path"] == "relayed" && reply["name"] == "far.edge.node");
    wait_for_reply(walled, "a.member.red.vpc.internal", |reply| reply["path"] == "tcp");
    let [own, far_address] = ["a", "far"].map(|name| world.addresses_of(name)[1]);
    let pings = ask(a, &format!("ping {far_address} -c 2 --interval 10ms"))
        .expect(0, &["✓ far.edge.node … relayed … ms … MTU 1280"]);
    assert_eq!(pings.output.lines().count(), 2);
    wait_for_status(
        a,
        &[
            &format!("✓ a in network red … {own}"),
            "✓ relay-1  192.0.2.1:6081  in use  UDP … ms",
            "✓ near.member … direct to … ms … MTU 1280",
            "✓ far.edge.node … relayed … ms",
            "10.1.0.0/16 via near.member",
        ],
    );
    wait_for_status(walled, &["! relay-1 … TCP, as UDP gets no answer", "✓ a.member … relayed over TCP"]);

    ["a", "near", "walled"].iter().for_each(|name| drop(wait_for_reply(far, name, |reply| reply["path"] == "relayed")));
    assert_eq!(ask(far, "status -o json").json()["peerCount"], 3, "from all of its threads");

    far.nft("table inet narrow { chain in { type filter hook input priority 0; udp length > 1000 drop; }; }");
    wait_for_reply(a, "edge", |reply| reply["datagramBytes"].as_u64().is_some_and(|bytes| bytes < 1000));
    far_agent.signal(Signal::SIGSTOP);
    ask(a, "ping edge -c 1").expect(1, &["✗ no answer from edge"]);
    for (name, complaint) in [
        ("nobody", "none named nobody"),
        ("web", "is a service"),
        ("a", "is this member"),
        ("10.1.0.1", "no member's address"),
    ] {
        ask(a, &format!("ping {name}")).expect(2, &[complaint]);
    }

    // This path is too long for the address of a Unix socket.
    let deep = scratch().join("d".repeat(120)).display().to_string();
    let refused = Credential { token_file: red.token_file.clone(), ..blue.clone() }
        .start_agent(near, &["--userspace", "--state-dir", &deep]);
    refused.process.wait_for_log("cannot join");
    ask(near, &format!("status --state-dir {deep}"))
        .expect(1, &["✗ near in network blue", "the token is not the current one"]);
    let mut second = start(&blue, a, &["--userspace"]);
    ask(a, "status").expect(2, &["several agents … blue … red … --network"]);
    assert_eq!(ask(a, "status --network blue -o json").json()["network"], "blue");
    second.kill();
    ask(a, "status").expect(0, &["a in network red"]);
    agent.terminate();
    assert!(!fs::exists(format!("/proc/{}/root/var/lib/vpc-operator/red/agent.sock", a.process_id())).unwrap());
}
