//! The faults that a soak run injects, and the recovery from each.

use fastrand::Rng;
use nix::sys::signal::Signal;

use super::{
    model::{INHABITED, PRONE},
    stage::{MANAGERS, RELAYS, Stage, manager_api_port, relay_api_port, relay_port},
};
use crate::harness::{host, process::Process, wait};

/// The components that can fail, in the order in which they can recover.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Etcd,
    ApiServer,
    Manager,
    Relay,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    /// The process is killed. The API server then loses its watch history, which makes every watcher list again.
    Kill,
    Freeze,
    /// The component's packets are dropped.
    Partition,
    /// Only packets to the API server are dropped, so the component keeps serving from a stale cache.
    CutFromApi,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault(FaultKind, Part, usize);

/// A shuffled list of faults, in which every kind occurs once before any repeats.
#[derive(Default)]
pub struct FaultSchedule(Vec<(FaultKind, Part)>);

impl FaultSchedule {
    /// Returns up to two faults, in recovery order. They affect different components, so some relay always works.
    pub fn draw(&mut self, rng: &mut Rng) -> Vec<Fault> {
        if self.0.is_empty() {
            for part in [Part::Etcd, Part::ApiServer, Part::Manager, Part::Relay, Part::Agent] {
                self.0.extend([FaultKind::Kill, FaultKind::Freeze, FaultKind::Partition].map(|harm| (harm, part)));
            }
            self.0.push((FaultKind::CutFromApi, Part::Relay));
            rng.shuffle(&mut self.0);
        }
        let first = self.0.remove(0);
        let second = self.0.iter().position(|(_, part)| *part != first.1).map(|place| self.0.remove(place));
        let aim = |(harm, part)| {
            // The first manager and the first relay are never killed, so that their leaks accumulate.
            let first = usize::from(harm == FaultKind::Kill);
            let number = match part {
                Part::Etcd | Part::ApiServer => 0,
                Part::Manager => rng.usize(first..MANAGERS),
                Part::Relay => rng.usize(first..RELAYS),
                Part::Agent => rng.usize(..INHABITED.len()),
            };
            Fault(harm, part, number)
        };
        let mut faults: Vec<_> = [first].into_iter().chain(second).map(aim).collect();
        faults.sort_by_key(|fault| fault.1);
        faults
    }
}

impl Fault {
    pub fn spares_the_api(&self) -> bool {
        self.1 > Part::ApiServer
    }

    pub fn forces_relists(&self) -> bool {
        (self.0, self.1) == (FaultKind::Kill, Part::ApiServer)
    }

    pub fn strike(self, stage: &mut Stage) {
        match self.0 {
            FaultKind::Kill => self.process(stage).kill(),
            FaultKind::Freeze => self.process(stage).signal(Signal::SIGSTOP),
            FaultKind::Partition | FaultKind::CutFromApi => {
                let rules: String = self.lost_packets().iter().map(|packets| format!("{packets} drop; ")).collect();
                let chain = |hook| format!("chain on_{hook} {{ type filter hook {hook} priority 0; {rules} }}\n");
                // A drop in the output hook would return an error to a local sender. Only an agent needs that hook,
                // because its outgoing packets pass no input hook on its host.
                let outward = if self.1 == Part::Agent { chain("output") } else { String::new() };
                self.nft(stage, &format!("table inet cut{:?} {{\n{}{outward}}}", self.1, chain("input")));
            }
        }
    }

    pub fn heal(self, stage: &mut Stage) {
        let Self(harm, part, number) = self;
        match (harm, part) {
            (FaultKind::Kill, Part::Etcd) => stage.world.cluster.restart_etcd(),
            (FaultKind::Kill, Part::ApiServer) => stage.world.cluster.restart_api_server(),
            (FaultKind::Kill, Part::Manager) => stage.restart_manager(number),
            (FaultKind::Kill, Part::Relay) => stage.restart_relay(number),
            (FaultKind::Kill, Part::Agent) => stage.members.restart(&self.member()),
            (FaultKind::Freeze, _) => self.process(stage).signal(Signal::SIGCONT),
            (FaultKind::Partition | FaultKind::CutFromApi, _) => {
                self.nft(stage, &format!("delete table inet cut{part:?}"))
            }
        }
        if part == Part::ApiServer {
            wait::until("the API server", || stage.world.is_ready());
        }
    }

    fn member(self) -> String {
        format!("{}-{PRONE}", INHABITED[self.2])
    }

    fn process(self, stage: &mut Stage) -> &mut Process {
        match self.1 {
            Part::Etcd => &mut stage.world.cluster.etcd,
            Part::ApiServer => &mut stage.world.cluster.api_server,
            Part::Manager => &mut stage.managers[self.2].process,
            Part::Relay => &mut stage.relays[self.2].process,
            Part::Agent => &mut stage.members.agents.get_mut(&self.member()).unwrap().process,
        }
    }

    fn lost_packets(self) -> Vec<String> {
        let both_ways = |port: u16| format!("meta l4proto {{ tcp, udp }} ct original proto-dst {port}");
        match (self.0, self.1) {
            (_, Part::Etcd) => vec!["tcp dport 2379".to_owned(), "tcp sport 2379".to_owned()],
            (_, Part::ApiServer) => vec!["tcp dport 6443".to_owned()],
            (_, Part::Manager) => vec![both_ways(manager_api_port(self.2))],
            (FaultKind::CutFromApi, Part::Relay) => vec![both_ways(relay_api_port(self.2))],
            (_, Part::Relay) => {
                let port = relay_port(self.2);
                let own = ["dport", "sport"].map(|end| format!("meta l4proto {{ tcp, udp }} th {end} {port}"));
                own.into_iter().chain([both_ways(relay_api_port(self.2))]).collect()
            }
            (_, Part::Agent) => vec!["iifname eth0".to_owned(), "oifname eth0".to_owned()],
        }
    }

    /// Runs an nftables script. An agent's partition is applied on its host, so that it also cuts direct paths.
    fn nft(self, stage: &Stage, script: &str) {
        if self.1 == Part::Agent {
            stage.members.host(&self.member()).nft(script);
        } else {
            host::nft(script);
        }
    }
}
