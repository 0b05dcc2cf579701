//! The VPNs that the benchmark compares with. Each runs between two hosts with its default settings.

use std::{
    io::{Read, Write},
    net::IpAddr,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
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

/// Debian's build, which the tests use, has no offloads. So the benchmark takes a newer one from the caller.
pub fn wireguard_go_path() -> Option<PathBuf> {
    std::env::var_os("WIREGUARD_GO").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn wireguard_go_program() -> PathBuf {
    let path = wireguard_go_path().expect("WIREGUARD_GO must give the path of wireguard-go");
    assert!(path.is_file(), "WIREGUARD_GO is {}, which is not a file", path.display());
    path
}

pub fn version_of(program: &Path, flag: &str) -> String {
    run(Command::new(program).arg(flag)).lines().next().unwrap().to_owned()
}

pub fn versions(setups: &[&str]) -> String {
    let has = |peer: &&str| setups.iter().any(|setup| setup.starts_with(peer));
    let version = |peer| {
        let program = if peer == "wireguard-go" { wireguard_go_program() } else { tool(peer) };
        version_of(&program, if peer == "nebula" { "-version" } else { "--version" }).replace("Version:", "Nebula")
    };
    Vec::from_iter(["wireguard-go", "gotatun", "nebula"].into_iter().filter(has).map(version)).join(", ")
}

pub fn wireguard_go(hosts: [&Host; 2], link_mtu: usize, processes: &mut Vec<Process>) -> IpAddr {
    wireguard(&wireguard_go_program(), &["--foreground"], hosts, link_mtu, processes)
}

pub fn gotatun(hosts: [&Host; 2], link_mtu: usize, processes: &mut Vec<Process>) -> IpAddr {
    wireguard(&tool("gotatun"), &["--foreground", "--disable-drop-privileges"], hosts, link_mtu, processes)
}

/// Starts a WireGuard with the MTU that wg-quick would choose. Returns the second host's tunnel address.
pub fn wireguard(
    program: &Path,
    flags: &[&str],
    hosts: [&Host; 2],
    link_mtu: usize,
    processes: &mut Vec<Process>,
) -> IpAddr {
    let hex = |bytes: [u8; 32]| bytes.map(|byte| format!("{byte:02x}")).concat();
    let key = |side: usize| StaticSecret::from([side as u8 + 8; 32]);
    let start = |side: usize| {
        let (host, other) = (hosts[side], 1 - side);
        host.empty_run();
        let process = Process::start("wireguard", host.command(program).args(flags).arg("wg0"));
        let socket = format!("/proc/{}/root/run/wireguard/wg0.sock", host.process_id());
        let (mut control, mut reply) =
            (wait::until_some("WireGuard's socket", || UnixStream::connect(&socket).ok()), [0; 8]);
        let (own, peer) = (hex(key(side).to_bytes()), hex(PublicKey::from(&key(other)).to_bytes()));
        let peer = format!("public_key={peer}\nendpoint={}:51820\nallowed_ip=10.7.0.0/24", hosts[other].address);
        control.write_all(format!("set=1\nprivate_key={own}\nlisten_port=51820\n{peer}\n\n").as_bytes()).unwrap();
        control.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"errno=0\n");
        host.ip(&format!("address add 10.7.0.{}/24 dev wg0", side + 1));
        host.ip(&format!("link set wg0 mtu {} up", link_mtu - 80));
        process
    };
    processes.extend([0, 1].map(start));
    [10, 7, 0, 2].into()
}

pub fn nebula(hosts: [&Host; 2], processes: &mut Vec<Process>) -> IpAddr {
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
    processes.extend([0, 1].map(start));
    [10, 8, 0, 2].into()
}
