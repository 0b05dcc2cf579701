//! The VPNs that the benchmark compares with. Each runs between two hosts with its default settings.

use std::{
    io::{Read, Write},
    net::IpAddr,
    os::unix::net::UnixStream,
    process::Command,
};

use boringtun::x25519::{PublicKey, StaticSecret};
use serde_json::json;

use crate::harness::{
    host::Host,
    process::{Process, run},
    sandbox::{self, scratch, tool},
    wait,
};

pub fn versions() -> String {
    let [gotatun, nebula] =
        [("gotatun", "--version"), ("nebula", "-version")].map(|(name, flag)| run(Command::new(tool(name)).arg(flag)));
    format!("{} and Nebula {}", gotatun.trim(), nebula.trim().trim_start_matches("Version: "))
}

/// Starts gotatun with the MTU that wg-quick would choose. Returns the second host's tunnel address.
pub fn gotatun(hosts: [&Host; 2]) -> (IpAddr, Vec<Process>) {
    let hex = |bytes: [u8; 32]| bytes.map(|byte| format!("{byte:02x}")).concat();
    let key = |side: usize| StaticSecret::from([side as u8 + 8; 32]);
    let start = |side: usize| {
        let (host, other) = (hosts[side], 1 - side);
        host.empty_run();
        let process = Process::start(
            "gotatun",
            host.command(tool("gotatun")).args(["--foreground", "--disable-drop-privileges", "wg0"]),
        );
        let socket = format!("/proc/{}/root/run/wireguard/wg0.sock", host.process_id());
        let (mut control, mut reply) =
            (wait::until_some("gotatun's socket", || UnixStream::connect(&socket).ok()), [0; 8]);
        let (own, peer) = (hex(key(side).to_bytes()), hex(PublicKey::from(&key(other)).to_bytes()));
        let peer = format!("public_key={peer}\nendpoint={}:51820\nallowed_ip=10.7.0.0/24", hosts[other].address);
        control.write_all(format!("set=1\nprivate_key={own}\nlisten_port=51820\n{peer}\n\n").as_bytes()).unwrap();
        control.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"errno=0\n");
        host.ip(&format!("address add 10.7.0.{}/24 dev wg0", side + 1));
        host.ip("link set wg0 mtu 1420 up");
        process
    };
    ([10, 7, 0, 2].into(), [0, 1].map(start).into())
}

pub fn nebula(hosts: [&Host; 2]) -> (IpAddr, Vec<Process>) {
    let certify =
        |arguments: &str| run(Command::new(tool("nebula-cert")).current_dir(scratch()).args(arguments.split(' ')));
    certify("ca -name bench");
    let start = |side: usize| {
        let (name, anything) = (format!("nebula-{side}"), json!([{"port": "any", "proto": "any", "host": "any"}]));
        certify(&format!("sign -name {name} -ip 10.8.0.{}/24", side + 1));
        let file = |name: String| scratch().join(name);
        let config = json!({
            "pki": {"ca": file("ca.crt".into()), "cert": file(format!("{name}.crt")), "key": file(format!("{name}.key"))},
            "static_host_map": {format!("10.8.0.{}", 2 - side): [format!("{}:4242", hosts[1 - side].address)]},
            "listen": {"host": "0.0.0.0", "port": 4242}, "firewall": {"inbound": anything, "outbound": anything},
        });
        let config = sandbox::write(&format!("{name}.yaml"), config.to_string());
        let process = Process::start("nebula", hosts[side].command(tool("nebula")).args(["-config", &config]));
        process.wait_for_log("interface is active");
        wait::until("Nebula's route", || hosts[side].ip("route").contains("10.8.0.0/24"));
        process
    };
    ([10, 8, 0, 2].into(), [0, 1].map(start).into())
}
