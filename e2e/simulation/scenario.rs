//! Draws a world, and rounds of faults and changes, from a seed. The whole plan is drawn first, so that leaving steps out
//! does not alter the others.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;

use crate::{
    faults::{Change, Fault, Incident, Setup},
    model::{CREDENTIALS, POLICIES, PORTS, Policy, ROLES, SERVICES, SUBNETS, Target},
    network::{HostId, nat::Nat},
    world::{Conversation, Destination, Layout, Outcome, World},
};

/// Every seed that is a multiple of this has the largest world.
const LARGE_EVERY: u64 = 50;
const CONVERSATIONS: usize = 16;
/// Nobody restores etcd and restarts the API server in less time, and the watches rely on that.
pub const SHORTEST_RESTORE: Duration = Duration::from_secs(4);
const STEPS_PER_ROUND: usize = 40;
/// An API outage on its own must interrupt no conversation for longer than this, which allows for loss.
const STATIC_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// A fault that ends after this long, or else stays while the world settles.
    Fault(Fault, Option<Duration>),
    Incident(Incident),
    Change(Change),
}

impl Step {
    /// Returns the hosts that the step names. One that names none may concern any host.
    pub fn hosts(self) -> Vec<HostId> {
        use Fault::*;
        match self {
            Self::Fault(OneWayPartition(one, other) | Partition(one, other) | UdpPartition(one, other), _) => {
                vec![one, other]
            }
            Self::Fault(
                Loss(host, _)
                | Duplication(host, _)
                | Delay(host, _)
                | Jitter(host, _)
                | SmallMtu(host, _)
                | WatchLag(host, _),
                _,
            )
            | Self::Fault(
                BlockedUdp(host) | Suspend(host) | Crash(host) | PowerCut(host) | Shutdown(host) | ApiPartition(host),
                _,
            )
            | Self::Incident(Incident::Roam(host) | Incident::ReplaceNat(host, ..) | Incident::ClockJump(host, _))
            | Self::Change(Change::RevokeKey(host) | Change::Reinstall(host, _)) => vec![host],
            _ => Vec::new(),
        }
    }
}

#[derive(Default)]
pub struct Summary {
    pub faults: usize,
    pub changes: usize,
    pub pairs_checked: usize,
    pub slowest_recovery: Duration,
}

struct Round {
    /// Each step with its number in the scenario, and the pause before it.
    steps: Vec<(usize, Duration, Step)>,
    ends_with_api_outage: bool,
}

pub struct Scenario {
    pub world: World,
    pub summary: Summary,
    /// The steps that have been taken, by their numbers.
    pub taken: Vec<(usize, Step)>,
    rounds: Vec<Round>,
    random: Rng,
}

fn millis(random: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(random.u64(range))
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_large = seed.is_multiple_of(LARGE_EVERY);
        let (relays, members, networks) = if is_large {
            (5, 200, 4)
        } else {
            (random.usize(1..=5).max(random.usize(1..=4)), random.usize(6..=14), 2)
        };
        let managers = random.usize(1..=2);
        let layout = Layout {
            relays,
            managers,
            networks,
            // The ranges are so small that addresses run out, and pass from member to member.
            ipv4_prefix: if is_large { 25 } else { random.u8(27..=28) },
            distances: (0..relays + managers + members)
                .map(|_| millis(&mut random, 0..25) + Duration::from_micros(100))
                .collect(),
            machines: (0..members).map(|place| (place % networks, random.u8(..4) > 0)).collect(),
        };
        let mut draw = Draw { random: random.fork(), layout: &layout };
        let rounds = (0..if is_large { 1 } else { 3 }).map(|round| draw.round(round * STEPS_PER_ROUND)).collect();
        Self {
            world: World::new(layout, random.fork()),
            summary: Summary::default(),
            taken: Vec::new(),
            rounds,
            random,
        }
    }

    pub fn run(&mut self, skipped: &BTreeSet<usize>) -> Outcome {
        self.populate()?;
        self.settle()?;
        for round in std::mem::take(&mut self.rounds) {
            self.world.renew_credentials();
            self.world.reinstall_revoked();
            self.inject(&round, skipped)?;
            let working = self.settle()?;
            if round.ends_with_api_outage {
                self.world.begin(usize::MAX, Fault::ApiOutage);
                self.world.run_for(STATIC_LIMIT)?;
                self.world.expect_talk(&working, STATIC_LIMIT)?;
                self.world.end(usize::MAX);
            }
            round.steps.iter().for_each(|(number, ..)| self.world.end(*number));
        }
        self.settle()?;
        self.world.check_clean_up(self.world.layout().members().start)
    }

    fn populate(&mut self) -> Outcome {
        self.world.run_for(Duration::from_secs(1))?;
        let mut draw = Draw { random: self.random.fork(), layout: self.world.layout() };
        let mut steps = Vec::new();
        for network in 0..draw.layout.networks {
            steps.extend((0..POLICIES).map(|slot| Step::Change(Change::Policy(network, slot, Some(draw.policy())))));
            steps.extend((0..SERVICES).map(|slot| Step::Change(Change::Service(network, slot, Some(draw.role())))));
            steps.push(Step::Change(Change::Closed(network, draw.random.bool())));
        }
        for host in draw.layout.members() {
            steps.extend([Step::Incident(draw.nat(host)), Step::Change(Change::Reinstall(host, draw.setup()))]);
        }
        let conversations = Vec::from_iter((0..CONVERSATIONS).map(|_| draw.conversation()));
        steps.into_iter().for_each(|step| self.take(0, step));
        conversations.into_iter().for_each(|conversation| self.world.start_conversation(conversation));
        Ok(())
    }

    fn inject(&mut self, round: &Round, skipped: &BTreeSet<usize>) -> Outcome {
        let mut endings = BTreeSet::<(Duration, usize)>::new();
        for &(number, pause, step) in &round.steps {
            let due = self.world.network.now + pause;
            for (at, ended) in endings.extract_if(..(due, 0), |_| true) {
                self.world.run_for(at.saturating_sub(self.world.network.now))?;
                self.world.end(ended);
            }
            self.world.run_for(due - self.world.network.now)?;
            if !skipped.contains(&number) {
                self.taken.push((number, step));
                *if let Step::Change(_) = step { &mut self.summary.changes } else { &mut self.summary.faults } += 1;
                self.take(number, step);
                self.world.audit()?;
                if let Step::Fault(_, Some(duration)) = step {
                    endings.insert((due + duration, number));
                }
            }
        }
        self.world.run_for(SHORTEST_RESTORE)?;
        endings.into_iter().for_each(|(_, number)| self.world.end(number));
        Ok(())
    }

    fn take(&mut self, number: usize, step: Step) {
        match step {
            Step::Fault(fault, _) => self.world.begin(number, fault),
            Step::Incident(incident) => self.world.suffer(incident),
            Step::Change(change) => self.world.change(change),
        }
    }

    fn settle(&mut self) -> Outcome<Vec<usize>> {
        // Half of the conversations move to pairs that are allowed now, so that later changes have something to end.
        let mut draw = Draw { random: self.random.fork(), layout: self.world.layout() };
        let allowed = (0..50 * CONVERSATIONS).map(|_| draw.conversation()).filter(|it| self.world.should_work(it));
        let allowed = Vec::from_iter(allowed.take(self.world.conversations.len() / 2));
        self.world.conversations.splice(..allowed.len(), allowed);
        let (took, working) = self.world.settle()?;
        self.summary.slowest_recovery = self.summary.slowest_recovery.max(took);
        self.summary.pairs_checked += working.len();
        Ok(working)
    }
}

struct Draw<'a> {
    random: Rng,
    layout: &'a Layout,
}

impl Draw<'_> {
    fn round(&mut self, first: usize) -> Round {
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

    fn conversation(&mut self) -> Conversation {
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

    fn policy(&mut self) -> Policy {
        let (from, port) = (self.role(), self.port());
        match self.random.u8(..5) {
            0 => Policy { from, to: Target::Subnet(self.random.u8(..SUBNETS)), port },
            1 => Policy { from, to: Target::Service(self.random.u8(..SERVICES)), port: PORTS[0] },
            _ => Policy { from, to: Target::Role(self.role()), port },
        }
    }

    fn setup(&mut self) -> Setup {
        let is_router = self.random.usize(..self.layout.machines.len()) < 3 * self.layout.networks;
        Setup {
            role: self.role(),
            subnet: is_router.then(|| self.random.u8(..SUBNETS)),
            credential: self.random.usize(..CREDENTIALS),
        }
    }

    fn nat(&mut self, member: HostId) -> Incident {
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

    fn role(&mut self) -> u8 {
        self.random.u8(..ROLES)
    }

    fn relay(&mut self) -> HostId {
        self.random.usize(..self.layout.relays)
    }

    fn member(&mut self) -> HostId {
        self.random.usize(self.layout.members())
    }
}
