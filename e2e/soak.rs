//! A soak test of seeded random changes and faults. The test suite runs a short one, and `make soak` a long one.

mod checks;
mod faults;
mod members;
mod model;
mod stage;

use std::{
    env,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use self::{
    checks::Baseline,
    faults::{Fault, FaultSchedule},
    model::Model,
    stage::Stage,
};
use crate::{Scenario, harness::sandbox};

pub const LONG: Scenario = ("soak", long);

pub struct Plan {
    pub seed: u64,
    pub steps: u64,
    /// The limit on a fault's duration in one step out of four. The other steps are limited to `BRIEF`.
    pub longest_fault: Duration,
}

pub const BRIEF: Duration = Duration::from_millis(1500);

pub fn launch() -> ExitCode {
    let passed = sandbox::command(LONG.0).status().is_ok_and(|status| status.success());
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn long() {
    let setting = |name: &str| {
        let text = env::var(name).ok().filter(|text| !text.is_empty())?;
        Some(text.parse().unwrap_or_else(|_| panic!("{name} is not a whole number")))
    };
    run(&Plan {
        seed: setting("SEED").unwrap_or_else(|| fastrand::u64(..1_000_000)),
        steps: setting("STEPS").unwrap_or(100),
        // The default exceeds both the leader's Lease duration and a control connection's idle timeout.
        longest_fault: Duration::from_secs(setting("FAULT_SECONDS").unwrap_or(30)),
    });
}

/// Runs the plan. The seed alone decides every change and fault, regardless of what the product does.
pub fn run(&Plan { seed, steps, longest_fault }: &Plan) {
    println!("SEED={seed} STEPS={steps}");
    let (started, mut rng) = (Instant::now(), Rng::with_seed(seed));
    let (mut model, mut deck) = (Model::new(), FaultSchedule::default());
    // A member keeps its address only if it is disconnected for less than the quarantine period.
    let mut stage = Stage::start(&model, 2 * longest_fault + Duration::from_secs(2));
    checks::wait_for(&model, &stage);
    let conversations = stage.start_conversations();
    let (baseline, mut has_forced_relists) = (Baseline::take(&stage), false);

    for step in 1..=steps {
        let faults = deck.draw(&mut rng);
        has_forced_relists |= faults.iter().any(Fault::forces_relists);
        let limit = if rng.u8(..4) == 0 { longest_fault } else { BRIEF };
        let length = limit.mul_f64(0.2 + 0.8 * rng.f64());
        println!("{:.0?} step {step}: {faults:?} for {length:.1?}", started.elapsed());
        let mut change = |stage: &mut Stage, has_api| {
            for _ in 0..3 {
                let change = model.change(&mut rng, has_api);
                println!("    {change}");
                stage.apply(&change);
            }
        };

        // These changes are still being processed when the faults start.
        change(&mut stage, true);
        faults.iter().for_each(|fault| fault.strike(&mut stage));
        let (end, has_api) = (Instant::now() + length, faults.iter().all(Fault::spares_the_api));
        change(&mut stage, has_api);
        loop {
            conversations.iter().for_each(|conversation| conversation.wait_for_rounds(2));
            checks::no_address_has_two_holders(&stage, has_api);
            if Instant::now() >= end {
                break;
            }
            thread::sleep(Duration::from_millis(200));
        }
        faults.iter().for_each(|fault| fault.heal(&mut stage));
        checks::no_address_has_two_holders(&stage, true);
    }

    println!("{:.0?} settling", started.elapsed());
    checks::wait_for(&model, &stage);
    checks::every_member_hears_its_network(&stage);
    conversations.iter().for_each(|conversation| conversation.wait_for_rounds(2));
    if has_forced_relists {
        checks::survivors_have_listed_again(&stage);
    }
    baseline.compare(&stage);
    println!("{:.0?} SEED={seed} STEPS={steps} passed", started.elapsed());
}
