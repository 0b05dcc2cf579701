//! Draws a world, and rounds of faults and changes, from a seed. The whole plan is drawn first, so that leaving steps out
//! does not alter the others.

mod draw;

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;

pub use self::draw::SHORTEST_RESTORE;
use self::draw::{Draw, Round, STEPS_PER_ROUND, millis};
use crate::{
    faults::{Change, Fault, Step},
    model::{POLICIES, SERVICES},
    world::{Layout, Outcome, World},
};

/// Every seed that is a multiple of this has the largest world.
const LARGE_EVERY: u64 = 50;
const CONVERSATIONS: usize = 16;
/// An API outage on its own must interrupt no conversation for longer than this, which allows for loss.
const STATIC_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Summary {
    pub faults: usize,
    pub changes: usize,
    pub pairs_checked: usize,
    pub slowest_recovery: Duration,
}

pub struct Scenario {
    pub world: World,
    pub summary: Summary,
    /// The steps that have been taken, by their numbers.
    pub taken: Vec<(usize, Step)>,
    rounds: Vec<Round>,
    random: Rng,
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
