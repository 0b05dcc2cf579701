//! The members' hosts and agents. Each host sends its network's name to every address, and checks that it receives
//! datagrams only from its own network.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
    thread,
    time::Duration,
};

use ipnet::IpNet;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::{
    model::{IPV4_RANGE, Member},
    stage::{RELAYS, relay_port},
};
use crate::harness::{
    host::{GATEWAY, Host},
    sandbox::scratch,
    traffic::udp_socket,
    world::{Credential, Role},
};

const CALL_PORT: u16 = 7777;
const CALL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Members {
    credentials: [Credential; 2],
    /// A host outlives its member, and is reused for the next member with that name.
    hosts: BTreeMap<String, (Host, Member)>,
    pub agents: BTreeMap<String, Role>,
    pub calls: Arc<Mutex<Calls>>,
}

#[derive(Default)]
pub struct Calls {
    /// The IPv6 addresses that hosts in both networks send to, in addition to the whole IPv4 range.
    pub ipv6: Vec<IpAddr>,
    /// The sender and receiver of the datagrams that have arrived.
    pub heard: BTreeSet<(String, String)>,
}

impl Members {
    pub fn new(credentials: [Credential; 2]) -> Self {
        Self { credentials, hosts: BTreeMap::new(), agents: BTreeMap::new(), calls: Arc::default() }
    }

    pub fn host(&self, name: &str) -> &Host {
        &self.hosts[name].0
    }

    pub fn network_of(&self, name: &str) -> &'static str {
        self.hosts[name].1.network
    }

    /// Starts a member with a new key. It does not wait for the join, since a first join needs the API server.
    pub fn join(&mut self, name: &str, member: Member) {
        let host = self.hosts.remove(name).map_or_else(|| self.new_host(name, member.network), |(host, _)| host);
        self.hosts.insert(name.to_owned(), (host, member));
        fs::remove_dir_all(scratch().join(format!("state-{name}"))).ok();
        self.restart(name);
    }

    pub fn restart(&mut self, name: &str) {
        let (host, Member { network, app }) = &self.hosts[name];
        let credential = self.credentials.iter().find(|credential| credential.network == *network).unwrap();
        let mut command = credential.agent_command(host);
        // One network uses only relays, and the other uses direct paths.
        command.env("VPC_NO_DIRECT", (*network == self.credentials[0].network).to_string());
        command.args((0..RELAYS).map(|number| format!("--relay={GATEWAY}:{}", relay_port(number))));
        command.args([&format!("--label=app={app}"), "--drain-timeout=100ms"]);
        let agent = Role::with_admin_address(&format!("agent-{name}"), &mut command, host.address.into());
        self.agents.insert(name.to_owned(), agent);
    }

    pub fn leave(&mut self, name: &str) {
        let mut agent = self.agents.remove(name).unwrap();
        assert!(agent.process.is_running(), "the agent of {name} has ended by itself");
        agent.process.signal(Signal::SIGTERM);
        agent.process.exit_status();
    }

    fn new_host(&self, name: &str, network: &'static str) -> Host {
        let host = Host::new(name);
        let socket = Arc::new(udp_socket(&host, (Ipv6Addr::UNSPECIFIED, CALL_PORT)));
        let (caller, calls, call) = (socket.clone(), self.calls.clone(), format!("{network} {name}"));
        thread::spawn(move || {
            loop {
                let ipv6 = calls.lock().ipv6.clone();
                for address in IPV4_RANGE.parse::<IpNet>().unwrap().hosts().chain(ipv6) {
                    caller.send_to(call.as_bytes(), (address, CALL_PORT)).ok();
                }
                thread::sleep(CALL_INTERVAL);
            }
        });
        let (calls, name) = (self.calls.clone(), name.to_owned());
        thread::spawn(move || {
            let mut buffer = [0; 64];
            loop {
                let Ok(length) = socket.recv(&mut buffer) else { continue };
                let (origin, caller) = str::from_utf8(&buffer[..length]).unwrap().split_once(' ').unwrap();
                assert_eq!(origin, network, "a packet from {caller} has crossed to {name}");
                calls.lock().heard.insert((caller.to_owned(), name.clone()));
            }
        });
        host
    }
}
