//! Produces TCP segments far outside the window, as a faulty sender or middlebox does.

use std::thread;

use super::{host::Host, site::nft};

/// Runs the exchanges, each on its own open connection, which must use one of `ports` at each end. The first two data
/// segments in each direction get a wrong sequence number: one is 1 GiB too high, and the other 1 GiB too low.
#[track_caller]
pub fn disturb(hosts: &[&Host], ports: &[u16], exchanges: impl IntoIterator<Item = impl FnOnce() + Send>) {
    let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
    let shift = |set, bits| {
        let connection = "tcp sport . tcp dport";
        format!(
            "{connection} != @{set} add @{set} {{ {connection} }} tcp sequence set tcp sequence ^ {bits} counter accept"
        )
    };
    let table = format!(
        "table inet strays {{
            set once {{ type inet_service . inet_service; flags dynamic; }}
            set twice {{ type inet_service . inet_service; flags dynamic; }}
            chain shift {{ {}; {}; }}
            chain out {{
                type filter hook output priority raw
                tcp flags psh tcp sport {{ {ports} }} goto shift
                tcp flags psh tcp dport {{ {ports} }} goto shift
            }}
        }}",
        shift("once", "0x40000000"),
        shift("twice", "0xc0000000"),
    );
    hosts.iter().for_each(|host| drop(host.nft(&table)));
    let exchanges = Vec::from_iter(exchanges);
    let connections = exchanges.len();
    thread::scope(|scope| exchanges.into_iter().for_each(|exchange| drop(scope.spawn(exchange))));
    let shifted = |host: &&Host| -> usize {
        let rules = nft(host, "list chain inet strays shift");
        nft(host, "delete table inet strays");
        rules.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    };
    assert_eq!(hosts.iter().map(shifted).sum::<usize>(), 4 * connections);
}
