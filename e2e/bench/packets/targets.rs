//! Prints the setups' figures, and their ratios beside the targets.

use std::collections::BTreeMap;

use crate::bench::{load::Figures, median, verdict};

/// Reads one figure, such that more is better.
type Merit = fn(&Figures) -> f64;

const SPEED: Merit = |figures| figures.gigabits;
const IDLE: Merit = |figures| 1.0 / figures.idle_micros;
const LOADED: Merit = |figures| 1.0 / figures.loaded_micros;
const SMALL: Merit = |figures| figures.kilopackets;

/// Each entry holds what is compared, the two setups, and the least ratio.
const TARGETS: [(&str, Merit, [&str; 2], f64); 9] = [
    ("Direct throughput", SPEED, ["direct", "wireguard-go"], 1.7),
    ("Relayed throughput", SPEED, ["relayed", "wireguard-go"], 1.4),
    ("Direct throughput at MTU 9,000", SPEED, ["direct-9000", "wireguard-go-9000"], 1.7),
    ("Relayed throughput at MTU 9,000", SPEED, ["relayed-9000", "wireguard-go-9000"], 1.4),
    ("Throughput over the WebSocket", SPEED, ["websocket", "relayed"], 0.5),
    ("Userspace throughput", SPEED, ["userspace", "gotatun"], 1.0),
    ("Idle round trips", IDLE, ["direct", "gotatun"], 1.0),
    ("Round trips under load", LOADED, ["direct", "gotatun"], 1.0),
    ("Small packets", SMALL, ["direct", "gotatun"], 1.0),
];
/// These stand in for the first two targets when wireguard-go is not at hand.
const WITHOUT_WIREGUARD_GO: [(&str, Merit, [&str; 2], f64); 2] = [
    ("Direct throughput", SPEED, ["direct", "gotatun"], 5.5),
    ("Relayed throughput", SPEED, ["relayed", "gotatun"], 4.5),
];
const MOST_LOADED_MICROS: f64 = 1500.0;

#[derive(Default)]
pub struct Samples(BTreeMap<&'static str, Vec<Figures>>);

impl Samples {
    pub fn add(&mut self, setup: &'static str, figures: Figures) {
        self.0.entry(setup).or_default().push(figures);
    }

    pub fn print(&self, setups: &[&str]) {
        println!("{:<18}{:>10}{:>18}{:>18}{:>16}", "", "Gbit/s", "Round trip, us", "Under load, us", "64 B, 1000/s");
        for setup in setups {
            let [speed, idle, loaded, small] = [SPEED, IDLE, LOADED, SMALL].map(|merit| self.median(setup, merit));
            println!("{setup:<18}{speed:>10.2}{:>18.0}{:>18.0}{small:>16.0}", 1.0 / idle, 1.0 / loaded);
        }
        let has_wireguard_go = setups.iter().any(|setup| setup.starts_with("wireguard-go"));
        if !has_wireguard_go {
            println!("wireguard-go is not measured: WIREGUARD_GO gives the path of a build from May 2025 or later.");
        }
        let substitutes = WITHOUT_WIREGUARD_GO.into_iter().filter(|_| !has_wireguard_go);
        for (what, merit, [ours, theirs], least) in substitutes.chain(TARGETS) {
            let Some(ratio) = self.ratio(merit, ours, theirs) else { continue };
            println!(
                "{what}: {ratio:.2} times as fast as {theirs}; the target is {least}: {}",
                verdict(ratio >= least)
            );
        }
        for setup in ["direct", "relayed"].into_iter().filter(|setup| setups.contains(setup)) {
            let micros = 1.0 / self.median(setup, LOADED);
            let verdict = verdict(micros <= MOST_LOADED_MICROS);
            println!("A {setup} round trip under load: {micros:.0} us; the target is {MOST_LOADED_MICROS}: {verdict}");
        }
    }

    fn median(&self, setup: &str, merit: Merit) -> f64 {
        median(self.0[setup].iter().map(merit).collect())
    }

    /// Returns the median of the turns' ratios, since the machine's speed drifts from turn to turn.
    fn ratio(&self, merit: Merit, ours: &str, theirs: &str) -> Option<f64> {
        let turns = self.0.get(ours)?.iter().zip(self.0.get(theirs)?);
        Some(median(turns.map(|(ours, theirs)| merit(ours) / merit(theirs)).collect()))
    }
}
