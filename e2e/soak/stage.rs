//! The processes of a soak run.

use std::{fs, time::Duration};

use super::{
    members::Members,
    model::{Change, INHABITED, Model, STEADY, network_spec},
};
use crate::harness::{
    api::{NETWORK, SERVICE},
    conversation::Conversation,
    host::{self, GATEWAY},
    sandbox,
    world::{Role, World, start_manager, start_relay},
};

pub const MANAGERS: usize = 2;
pub const RELAYS: usize = 3;

pub struct Stage {
    pub world: World,
    pub managers: Vec<Role>,
    pub relays: Vec<Role>,
    pub members: Members,
    launcher: Launcher,
}

struct Launcher {
    manager_kubeconfig: String,
    relay_kubeconfig: String,
    quarantine: Duration,
}

/// Returns a manager's port for the API server. Each manager and relay has its own, so it can be cut off alone.
pub fn manager_api_port(number: usize) -> u16 {
    7000 + number as u16
}

pub fn relay_api_port(number: usize) -> u16 {
    7010 + number as u16
}

pub fn relay_port(number: usize) -> u16 {
    6081 + number as u16
}

pub fn relay_name(number: usize) -> String {
    format!("relay-{number}")
}

impl Stage {
    pub fn start(model: &Model, quarantine: Duration) -> Self {
        let world = World::start();
        host::nft(
            "table ip doors {
                chain out { type nat hook output priority -100; tcp dport 7000-7019 redirect to :6443; }
            }",
        );
        let [manager_kubeconfig, relay_kubeconfig] = ["vpc-manager", "vpc-relay"]
            .map(|account| fs::read_to_string(world.cluster.kubeconfig_of(account)).unwrap());
        let launcher = Launcher { manager_kubeconfig, relay_kubeconfig, quarantine };
        // The manager that faults can kill starts first, so that it becomes the leader.
        let mut managers: Vec<_> = (0..MANAGERS).rev().map(|number| launcher.manager(number).ready()).collect();
        managers.reverse();
        let relays = (0..RELAYS).map(|number| launcher.relay(number).ready()).collect();
        model
            .networks
            .iter()
            .for_each(|(name, ndots)| world.apply_with_retry(NETWORK, name, Some(&network_spec(*ndots))));
        let mut members = Members::new(INHABITED.map(|network| world.credential(network)));
        model.members.iter().for_each(|(name, member)| members.join(name, *member));
        Self { world, managers, relays, members, launcher }
    }

    /// Opens a connection between the `STEADY` members of each network, in each IP family.
    pub fn start_conversations(&self) -> Vec<Conversation> {
        let between = |network| {
            let [from, to] = STEADY.map(|name| self.members.host(&format!("{network}-{name}")));
            self.world.addresses_of(&to.name).into_iter().map(|address| Conversation::start(from, to, address))
        };
        INHABITED.into_iter().flat_map(between).collect()
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Network(name, ndots) => {
                self.world.apply_with_retry(NETWORK, name, ndots.map(network_spec).as_ref())
            }
            Change::Service(name, service) => {
                self.world.apply_with_retry(SERVICE, name, service.map(|it| it.spec()).as_ref())
            }
            Change::Member(name, Some(member)) => self.members.join(name, *member),
            Change::Member(name, None) => self.members.leave(name),
        }
    }

    pub fn restart_manager(&mut self, number: usize) {
        self.managers[number] = self.launcher.manager(number);
    }

    /// Restarts the relay and waits until it is ready. Otherwise the next fault could leave no working relay.
    pub fn restart_relay(&mut self, number: usize) {
        self.relays[number] = self.launcher.relay(number).ready();
    }
}

impl Launcher {
    fn manager(&self, number: usize) -> Role {
        let quarantine = format!("--claim-quarantine={}ms", self.quarantine.as_millis());
        let liveness = ["--relay-lease-duration=4s", "--relay-grace-period=2s", "--relay-lease-check-interval=500ms"];
        start_manager(
            &through(manager_api_port(number), &self.manager_kubeconfig),
            &[&liveness[..], &[&quarantine]].concat(),
        )
    }

    fn relay(&self, number: usize) -> Role {
        let port = relay_port(number);
        let (listen, advertise) = (format!("--listen=:{port}"), format!("--advertise={GATEWAY}:{port}"));
        let kubeconfig = through(relay_api_port(number), &self.relay_kubeconfig);
        start_relay(&kubeconfig, &relay_name(number), &[&listen, &advertise, "--lease-renew-interval=1s"])
    }
}

fn through(door: u16, kubeconfig: &str) -> String {
    sandbox::write(&format!("door-{door}.kubeconfig"), kubeconfig.replace(":6443", &format!(":{door}")))
}
