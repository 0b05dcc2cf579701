//! Debounces the port checks, so that only lasting changes cause a write to the API. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
};

use vpc_command_line::ports::Protocol;
use vpc_types::closed_port::{ClosedPort, MAX_CLOSED_PORTS};

/// A server that is merely restarting is back in fewer rounds than this.
const ROUNDS_TO_CLOSE: u8 = 3;
const ROUNDS_TO_OPEN: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    pub protocol: Protocol,
    pub port: u16,
    /// On a gateway, the backend to which the port leads.
    pub backend: Option<SocketAddr>,
}

/// The closed backend, if the target is a backend, and the reason why it is closed.
type Cause = (Option<SocketAddr>, &'static str);

#[derive(Default)]
pub struct Findings(HashMap<Target, Finding>);

#[derive(Default)]
struct Finding {
    /// Why the target counts as closed, if it does.
    reason: Option<&'static str>,
    /// How many rounds in a row have disagreed with `reason`.
    dissent: u8,
}

impl Findings {
    /// Records a round, and returns one entry for each closed port. Targets that are not in the round are forgotten.
    pub fn update(&mut self, round: Vec<(Target, Option<&'static str>)>) -> Vec<ClosedPort> {
        let mut earlier = std::mem::take(&mut self.0);
        let mut closed = BTreeMap::<_, Vec<_>>::new();
        for (target, found) in round {
            let mut finding = earlier.remove(&target).unwrap_or_default();
            finding.dissent = if found == finding.reason { 0 } else { finding.dissent + 1 };
            if finding.dissent >= if found.is_some() { ROUNDS_TO_CLOSE } else { ROUNDS_TO_OPEN } {
                finding = Finding { reason: found, dissent: 0 };
            }
            if let Some(reason) = finding.reason {
                let protocol = if target.protocol == Protocol::Tcp { "TCP" } else { "UDP" };
                closed.entry((protocol, target.port)).or_default().push((target.backend, reason));
            }
            self.0.insert(target, finding);
        }
        let entry = |((protocol, port), causes): ((&str, u16), Vec<Cause>)| {
            let (backend, reason) = *causes.iter().min()?;
            let backends = backend.map(|_| causes.len() as u32);
            Some(ClosedPort { protocol: protocol.to_owned(), port, reason: reason.to_owned(), backend, backends })
        };
        closed.into_iter().filter_map(entry).take(MAX_CLOSED_PORTS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(backend: u8) -> Target {
        Target { protocol: Protocol::Tcp, port: 2000, backend: Some(([10, 0, 0, backend], 80).into()) }
    }

    #[test]
    fn a_port_that_comes_and_goes_changes_nothing() {
        let mut findings = Findings::default();
        let step = |round| match findings.update(vec![(at(1), (round == 'x').then_some("NoListener"))]).len() {
            0 => '.',
            _ => 'x',
        };
        assert_eq!("xx.xx.xxx.x.x..x".chars().map(step).collect::<String>(), "........xxxxxx..");
    }

    #[test]
    fn a_port_counts_its_closed_backends_and_forgets_those_that_are_gone() {
        let mut findings = Findings::default();
        let round = || vec![(at(3), Some("NoAnswer")), (at(2), Some("NoListener")), (at(1), None)];
        let closed = (0..3).map(|_| findings.update(round())).last().unwrap();
        let [ClosedPort { reason, backend, backends, .. }] = &closed[..] else { panic!("{closed:?}") };
        assert_eq!((reason.as_str(), *backend, *backends), ("NoListener", at(2).backend, Some(2)));
        assert_eq!(findings.update(vec![(at(1), None)]), []);
    }
}
