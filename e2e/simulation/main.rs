//! Simulates whole networks in one process, in virtual time. See docs/internals/simulation.md.
//!
//! A process runs one scenario, so that nothing but the seed decides what happens. All other commands start processes.

mod agent;
mod api;
mod directed;
mod faults;
mod manifests;
mod model;
mod network;
mod runner;
mod scenario;
mod server;
mod system;
mod trace;
mod world;

use std::{collections::BTreeSet, env, process::ExitCode, sync::mpsc, thread, time::Duration};

use self::{scenario::Scenario, world::Violation};

const SHOWN_LINES: usize = 40;
/// Virtual time stands still while code runs, so code that polls the clock never ends. This limit is in real time.
const LONGEST_RUN: Duration = Duration::from_secs(150);
/// The futures of a build without optimisation are large.
const STACK_BYTES: usize = 64 << 20;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let succeeded = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [runner::RUN, seed, skipped] => {
            let (seed, skipped) =
                (seed.parse().unwrap(), skipped.split(',').filter_map(|step| step.parse().ok()).collect());
            simulate(seed, move || run_seed(seed, &skipped))
        }
        [runner::DIRECTED, name] => {
            let (_, scenario) =
                *directed::ALL.iter().find(|(known, _)| *known == name).expect("a scenario of that name");
            simulate(1, move || scenario().map(|measured| println!("{measured}")).inspect_err(print_violation).is_ok())
        }
        ["--seed", seeds] => runner::run_seeds(seeds),
        _ => return runner::run_tests(),
    };
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs a scenario on a new thread, which has not used any randomness yet.
fn simulate(seed: u64, scenario: impl FnOnce() -> bool + Send + 'static) -> bool {
    // A panic in a task would otherwise end only that task.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        println!("{} a panic: {}", runner::VIOLATION, panic.payload_as_str().unwrap_or_default());
        report(panic);
        std::process::exit(1);
    }));
    let is_verbose = env::var_os("TRACE").is_some();
    let (finished, verdict) = mpsc::channel();
    let run = move || {
        system::seed(seed);
        trace::start(is_verbose);
        finished.send(scenario())
    };
    thread::Builder::new().stack_size(STACK_BYTES).spawn(run).unwrap();
    let stuck = |_: &_| println!("{} a loop waits for time to pass: TRACE=1 shows where", runner::VIOLATION);
    verdict.recv_timeout(LONGEST_RUN).inspect_err(stuck).unwrap_or(false)
}

fn run_seed(seed: u64, skipped: &BTreeSet<usize>) -> bool {
    let mut scenario = Scenario::new(seed);
    let outcome = scenario.run(skipped);
    let Scenario { world, summary, taken, .. } = &scenario;
    if let Err(violation) = &outcome {
        let is_involved = |host: &_| !world.layout().members().contains(host) || violation.hosts.contains(host);
        for (number, step) in taken {
            let mark = if step.hosts().iter().all(is_involved) { "" } else { runner::ELSEWHERE };
            println!("{} {number}: {step:?}{mark}", runner::STEP);
        }
        print_violation(violation);
    }
    println!(
        "seed {seed}: {} relays, {} members, {} faults, {} changes, {} recoveries, the slowest in {:.1?}",
        world.layout().relays,
        world.layout().machines.len(),
        summary.faults,
        summary.changes,
        summary.pairs_checked,
        summary.slowest_recovery,
    );
    println!("digest {}", trace::digest());
    outcome.is_ok()
}

/// Prints the last log lines of the hosts that are involved, and of the relays that are not about other members.
fn print_violation(Violation { hosts, text }: &Violation) {
    let is_involved = |word: &str| {
        word.strip_prefix("member-").is_none_or(|number| hosts.iter().any(|host| host.to_string() == number))
    };
    let lines = trace::tail(usize::MAX, is_involved);
    let lines = Vec::from_iter(lines.iter().filter(|line| line.split('"').skip(1).step_by(2).take(2).all(is_involved)));
    lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().for_each(|line| println!("{line}"));
    println!("{} {text}", runner::VIOLATION);
}
