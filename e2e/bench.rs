//! `make bench` runs each benchmark in its own sandbox, together with the program that it is compared with.

mod control_plane;
mod crowd;
mod devices;
mod failover;
mod flow_logs;
mod load;
mod members;
mod packets;
mod pairs;
mod reactions;
mod service_proxy;
mod usage;

use std::process::ExitCode;

use crate::{Scenario, harness::sandbox};

pub const ALL: &[Scenario] = &[
    ("bench::packets", packets::run),
    ("bench::pairs", pairs::run),
    ("bench::flow_logs", flow_logs::run),
    ("bench::devices", devices::run),
    ("bench::reactions", reactions::run),
    ("bench::crowd", crowd::run),
    ("bench::members", members::run),
    ("bench::control_plane", control_plane::run),
    ("bench::large_cluster", control_plane::run_large),
    ("bench::failover", failover::run),
    ("bench::service_proxy", service_proxy::run),
];

/// Runs the benchmarks whose names contain `filter`, one after another.
pub fn launch(filter: &str) -> ExitCode {
    let names = || ALL.iter().map(|(name, _)| *name);
    let chosen: Vec<_> = names().filter(|name| name.contains(filter)).collect();
    if chosen.is_empty() {
        eprintln!("no benchmark has {filter:?} in its name; there are: {}", names().collect::<Vec<_>>().join(", "));
        return ExitCode::FAILURE;
    }
    if cfg!(debug_assertions) {
        println!("This is a debug build, so the figures mean nothing.");
    }
    let failures = chosen.iter().filter(|name| !sandbox::command(name).status().is_ok_and(|status| status.success()));
    if failures.count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Reads a number from the environment variable, or returns `default` if it is unset.
fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn millis_since(start: std::time::Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}
