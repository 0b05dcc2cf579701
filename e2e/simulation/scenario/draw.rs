//! Draws faults, changes and traffic at random.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    faults::{Change, Fault, Incident, Setup, Step},
    model::{CREDENTIALS, POLICIES, PORTS, Policy, ROLES, SERVICES, SUBNETS, Target},
    network::{HostId, nat::Nat},
    world::{Conversation, Destination, Layout},
};

/// Nobody restores etcd and restarts the API server in less time, and the watches rely on that.
pub const SHORTEST_RESTORE: Duration = Duration::from_secs(4);
pub const STEPS_PER_ROUND: usize = 40;

pub struct Round {
    /// Each step with its number in the scenario, and the pause before it.
    pub steps: Vec<(usize, Duration, Step)>,
    pub ends_with_api_outage: bool,
}

pub fn millis(random: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(random.u64(range))
}

pub struct Draw<'a> {
    pub random: Rng,
    pub layout: &'a Layout,
}

impl Draw<'_> {
    pub fn round(&mut self, first: usize) -> Round {
        // Half of the rounds leave the API alone, so that changes must be enforced within 2 s amid the other faults.
        let disturbs_api = self.random.bool();
        let steps = (first..first + STEPS_PER_ROUND).map(|number| {
            let step = match self.random.u8(..100) {
                0..25 => Step::Change(self.change()),
                25..40 if disturbs_api => self.api_fault(),
                40..50 => Step::Incident(self.incident()),
                _ => self.fault(),
            };
            (number, millis(&mut self.random, 0..700), step)
        });
        Round { steps: steps.collect(), ends_with_api_outage: self.random.u8(..5) == 0 }
    }

    fn fault(&mut self) -> Step {
        let (relay, member, other) = (self.relay(), self.member(), self.member());
        let host = if self.random.u8(..3) == 0 { relay } else { member };
        let ends = [(relay, self.relay()), (member, relay), (relay, member), (member, other)][self.random.usize(..4)];
        let fault = match self.random.u8(..20) {
            0 => Fault::Loss(host, 0.02),
            1 => return Step::Fault(Fault::Loss(host, self.random.f64() * 0.6), Some(self.duration())),
            2 => Fault::Duplication(host, 0.3),
            3 => Fault::Delay(host, millis(&mut self.random, 10..120)),
            4 => Fault::Jitter(host, millis(&mut self.random, 5..60)),
            5 => Fault::SmallMtu(host, [576, 1000, 1280][self.random.usize(..3)]),
            6 | 7 => Fault::BlockedUdp(host),
            8..=10 if ends.0 != ends.1 => Fault::OneWayPartition(ends.0, ends.1),
            11..=13 if ends.0 != ends.1 => Fault::Partition(ends.0, ends.1),
            14 => Fault::Suspend(host),
            15 => Fault::PowerCut(host),
            16 => return Step::Fault(Fault::Shutdown(relay), Some(self.duration())),
            17 | 18 if ends.0 != ends.1 => Fault::UdpPartition(ends.0, ends.1),
            _ => Fault::Crash(host),
        };
        Step::Fault(fault, (self.random.u8(..4) > 0).then(|| self.duration()))
    }

    fn api_fault(&mut self) -> Step {
        let (server, manager) = (
            self.random.usize(self.layout.servers()),
            self.random.usize(self.layout.relays..self.layout.servers().end),
        );
        let fault = match self.random.u8(..10) {
            0 => return Step::Fault(Fault::Restore, Some(SHORTEST_RESTORE + self.duration())),
            1 => Fault::ApiOutage,
            2 | 3 => Fault::ApiPartition(server),
            4 | 5 => Fault::WatchLag(server, millis(&mut self.random, 50..5000)),
            6 => Fault::Crash(manager),
            7 => Fault::Suspend(manager),
            8 => Fault::Shutdown(manager),
            _ => return Step::Incident(Incident::ClockJump(server, self.random.i64(-60..=60))),
        };
        Step::Fault(fault, Some(self.duration()))
    }

    fn incident(&mut self) -> Incident {
        let member = self.member();
        match self.random.u8(..3) {
            0 => Incident::Roam(member),
            1 => self.nat(member),
            _ => Incident::ClockJump(member, self.random.i64(-86_400..=86_400) / [1, 1000][self.random.usize(..2)]),
        }
    }

    fn change(&mut self) -> Change {
        let network = self.random.usize(..self.layout.networks);
        match self.random.u8(..16) {
            0 | 1 => Change::Closed(network, self.random.bool()),
            2..=6 => {
                Change::Policy(network, self.random.u8(..POLICIES), (self.random.u8(..4) > 0).then(|| self.policy()))
            }
            7 | 8 => {
                Change::Service(network, self.random.u8(..SERVICES), (self.random.u8(..4) > 0).then(|| self.role()))
            }
            9 | 10 => Change::Credential(network, self.random.usize(..CREDENTIALS), self.random.u8(..3) == 0),
            11 => Change::RevokeKey(self.member()),
            12 | 13 => Change::Reinstall(self.member(), self.setup()),
            _ => Change::Backup,
        }
    }

    pub fn conversation(&mut self) -> Conversation {
        let (client, networks) = (self.member(), self.layout.networks);
        let is_near = |host: &HostId| *host != client && (host.abs_diff(client)).is_multiple_of(networks);
        let (near, prefers_ipv4) = (Vec::from_iter(self.layout.members().filter(is_near)), self.random.bool());
        let destination = match self.random.u8(..10) {
            0 | 1 => Destination::Subnet(self.random.u8(..SUBNETS)),
            2 => Destination::Member {
                host: if client == self.layout.members().start { client + 1 } else { client - 1 },
                prefers_ipv4: true,
            },
            _ => Destination::Member { host: near[self.random.usize(..near.len())], prefers_ipv4 },
        };
        // At the longer interval, a member counts as idle between its packets.
        let (bytes, interval) = ([100, 1280][self.random.usize(..2)], [500, 2500][self.random.usize(..2)]);
        Conversation::new(client, destination, self.port(), bytes, Duration::from_millis(interval))
    }

    pub fn policy(&mut self) -> Policy {
        let (from, port) = (self.role(), self.port());
        match self.random.u8(..5) {
            0 => Policy { from, to: Target::Subnet(self.random.u8(..SUBNETS)), port },
            1 => Policy { from, to: Target::Service(self.random.u8(..SERVICES)), port: PORTS[0] },
            _ => Policy { from, to: Target::Role(self.role()), port },
        }
    }

    pub fn setup(&mut self) -> Setup {
        let is_router = self.random.usize(..self.layout.machines.len()) < 3 * self.layout.networks;
        Setup {
            role: self.role(),
            subnet: is_router.then(|| self.random.u8(..SUBNETS)),
            credential: self.random.usize(..CREDENTIALS),
        }
    }

    pub fn nat(&mut self, member: HostId) -> Incident {
        let timeout = Duration::from_secs([5, 30, 120][self.random.usize(..3)]);
        Incident::ReplaceNat(member, Nat::KINDS[self.random.usize(..Nat::KINDS.len())], timeout)
    }

    /// Most faults are brief, since races come with their ends.
    fn duration(&mut self) -> Duration {
        let longest = [500, 3000, 15_000][self.random.usize(..3)];
        millis(&mut self.random, 20..longest)
    }

    fn port(&mut self) -> u16 {
        PORTS[self.random.usize(..PORTS.len())]
    }

    pub fn role(&mut self) -> u8 {
        self.random.u8(..ROLES)
    }

    fn relay(&mut self) -> HostId {
        self.random.usize(..self.layout.relays)
    }

    fn member(&mut self) -> HostId {
        self.random.usize(self.layout.members())
    }
}
