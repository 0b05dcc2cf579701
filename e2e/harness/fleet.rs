//! Several relays on one address: `relay-N` listens on port 6080 + N.

use super::{
    api::RELAY,
    host, wait,
    world::{Role, World},
};

pub struct Fleet<'a> {
    world: &'a World,
    /// The relays in order, starting with `relay-1`.
    pub relays: Vec<Role>,
}

impl World {
    pub fn numbered_relay(&self, number: usize) -> Role {
        let port = port_of(number);
        let flags = [format!("--listen=:{port}"), format!("--advertise=192.0.2.1:{port}")];
        self.relay(&format!("relay-{number}"), &flags.each_ref().map(String::as_str))
    }
}

impl<'a> Fleet<'a> {
    pub fn start(world: &'a World, size: usize) -> Self {
        Self { world, relays: (1..=size).map(|number| world.numbered_relay(number)).collect() }
    }

    /// Waits until all relays are connected to each other and each of these agents has a backup relay.
    #[track_caller]
    pub fn settle(&self, agents: &[Role]) {
        for (number, relay) in (1..).zip(&self.relays) {
            self.world.wait_for_condition(RELAY, &format!("relay-{number}"), "Ready", "True/LeaseRenewed");
            wait::until_eq(self.relays.len() as u64 - 1, || relay.metric(r#"vpc_relay_peers{state="connected"}"#));
        }
        let members = || self.relays.iter().map(|relay| relay.metric("vpc_relay_members")).sum::<u64>();
        wait::until("two relays for each agent", || {
            agents.iter().all(|agent| agent.metric("vpc_agent_relay_connections") == 2)
                && members() == 2 * agents.len() as u64
        });
    }

    /// Returns the number of the relay that sends the most bytes while `work` runs.
    pub fn busiest(&self, work: impl FnOnce()) -> usize {
        let sent = |relay: &Role| {
            let bytes = |path| relay.metric(&format!(r#"vpc_relay_sent_bytes_total{{path="{path}"}}"#));
            bytes("member") + bytes("relay") + bytes("websocket")
        };
        let before: Vec<_> = self.relays.iter().map(sent).collect();
        work();
        (1..=before.len()).max_by_key(|number| sent(&self.relays[number - 1]) - before[number - 1]).unwrap()
    }

    pub fn kill(&mut self, number: usize) {
        self.relays[number - 1].process.kill();
    }

    pub fn drain(&mut self, number: usize) {
        self.relays[number - 1].process.terminate();
    }

    pub fn start_again(&mut self, number: usize) {
        self.relays[number - 1] = self.world.numbered_relay(number);
    }

    /// Silently drops all packets to and from the relay's port.
    pub fn blackhole(&self, number: usize) {
        let port = port_of(number);
        host::nft(&format!(
            "table inet hole {{
                chain in {{ type filter hook input priority 0; meta l4proto {{ tcp, udp }} th dport {port} drop; }}
                chain out {{ type filter hook output priority 0; meta l4proto {{ tcp, udp }} th sport {port} drop; }}
            }}"
        ));
    }

    /// Silently drops the datagrams between two relays.
    pub fn cut_link(&self, one: usize, other: usize) {
        let ports = format!("{{ {}, {} }}", port_of(one), port_of(other));
        host::nft(&format!(
            "table inet cut {{ chain in {{ type filter hook input priority 0; udp sport {ports} udp dport {ports} drop; }}; }}"
        ));
    }

    pub fn close_blackhole(&self) {
        host::nft("delete table inet hole");
    }
}

fn port_of(number: usize) -> usize {
    6080 + number
}
