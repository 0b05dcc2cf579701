//! A laptop at home, an exit node, and a public server that both can reach.
//!
//! ```text
//! laptop ── home (NAT) ── bridge ── exit, server, the relay
//! ```

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use serde_json::json;

use super::{
    host::Host,
    lan,
    site::add_address,
    wait,
    world::{Credential, Role, World},
};

/// The server's public addresses, IPv6 first. They are not on-link for any other host.
pub const PUBLIC: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 9, 0, 0, 0, 0, 0x100)), IpAddr::V4(Ipv4Addr::new(203, 0, 113, 100))];
/// The server's private addresses, which simulate a company network beyond the default gateway.
pub const PRIVATE: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::new(0xfd09, 0, 0, 0, 0, 0, 0, 0x100)), IpAddr::V4(Ipv4Addr::new(10, 9, 0, 100))];
/// The laptop's default gateways.
pub const HOME: [&str; 2] = ["2001:db8:a::1", "10.0.0.1"];
pub const EXIT_ROUTES: &str = "--route=0.0.0.0/0,::/0";
pub const GLANCE: Duration = Duration::from_millis(300);

pub struct Internet {
    pub server: Host,
    pub exit: Host,
    pub home: Host,
    pub laptop: Host,
}

impl Internet {
    pub fn new() -> Self {
        let [server, exit, home] = ["server", "exit", "home"].map(Host::new);
        home.set("ipv6/conf/default/accept_dad", "0");
        let laptop = Host::behind_nat(&home, "laptop", "masquerade");
        let internet = Self { server, exit, home, laptop };
        let Self { server, exit, home, laptop } = &internet;
        add_ipv6(server);
        PUBLIC.into_iter().chain(PRIVATE).for_each(|address| add_address(server, "lo", address));
        lan::tell_source(server, 80);
        [exit, home].into_iter().for_each(|host| internet.connect(host));
        home.set("ipv6/conf/all/forwarding", "1");
        home.ip("address add 2001:db8:a::1/64 dev lan nodad");
        laptop.ip("address add 2001:db8:a::2/64 dev eth0 nodad");
        laptop.ip("route add default via 2001:db8:a::1");
        home.nft("table ip6 nat { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }");
        internet.wait_for(home, PUBLIC);
        internet
    }

    /// Gives a host on the bridge its default routes.
    pub fn connect(&self, host: &Host) {
        add_ipv6(host);
        addresses(&self.server).iter().for_each(|via| drop(host.ip(&format!("route add default via {via}"))));
    }

    /// Returns the source address that the server sees when the laptop connects to `address`.
    pub fn seen_at(&self, address: IpAddr) -> Result<IpAddr, ErrorKind> {
        lan::source_seen(&self.laptop, (address, 80), GLANCE)
    }

    /// Waits until the laptop's connections to these addresses of the server come from `via`.
    #[track_caller]
    pub fn wait_for(&self, via: &Host, server: [IpAddr; 2]) {
        for (address, source) in server.into_iter().zip(addresses(via)) {
            wait::until_eq(Ok(source), || self.seen_at(address));
        }
    }

    /// Starts counting the laptop's packets that reach the home router and match one of these nftables expressions.
    pub fn count_leaks(&self, matches: &[&str]) {
        let rules: String = matches.iter().map(|test| format!("iifname lan {test} counter name leaks;")).collect();
        self.home.nft(&format!(
            "table inet watch {{}}\ndelete table inet watch\ntable inet watch {{ counter leaks {{}}; chain in {{ type filter hook prerouting priority -400; {rules} }}; }}"
        ));
    }

    pub fn leaks(&self) -> u64 {
        let counter = self.home.nft("list counter inet watch leaks");
        counter.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    }

    /// Creates the network `red`, and starts the TunnelNode `edge` as its exit node.
    pub fn with_exit_node(&self, world: &World) -> (Credential, Role) {
        let red = world.network("red", json!({"egressGateway": {"enabled": true}}));
        let edge = world.node("edge", "red", json!({"egressGateway": {"enabled": true}}));
        (red, edge.start_agent(&self.exit, &[EXIT_ROUTES]).ready())
    }
}

/// Returns the host's addresses on the bridge, IPv6 first.
pub fn addresses(host: &Host) -> [IpAddr; 2] {
    [format!("2001:db8::{}", host.address.octets()[3]).parse().unwrap(), host.address.into()]
}

fn add_ipv6(host: &Host) {
    host.ip(&format!("address add {}/64 dev eth0 nodad", addresses(host)[0]));
}
