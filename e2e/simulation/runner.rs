//! Runs scenarios in processes of their own, and shortens the ones that fail.

use std::{
    env,
    process::{Command, ExitCode},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Failed, Trial};

use crate::directed;

pub const RUN: &str = "--run";
pub const DIRECTED: &str = "--directed";
/// The lines of a scenario's output that begin so name a step that it took, and what went wrong.
pub const STEP: &str = "step";
pub const VIOLATION: &str = "VIOLATION:";
/// This ends the line of a step that concerns a member which is not part of the violation.
pub const ELSEWHERE: &str = " (elsewhere)";

/// The seeds that `make test` runs. Every seed that has ever failed belongs here.
const SEEDS: &[u64] = &[18, 29, 54, 62];
const SHORTENING_TIME: Duration = Duration::from_secs(40);

struct Run {
    has_passed: bool,
    output: String,
}

impl Run {
    fn of(arguments: &[&str]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        // The programs' flags can also be set by variables.
        command.env_clear().envs(env::vars().filter(|(name, _)| ["TRACE", "RUST_BACKTRACE"].contains(&name.as_str())));
        let output = command.args(arguments).output().unwrap();
        Self {
            has_passed: output.status.success(),
            output: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
        }
    }

    fn of_seed(seed: u64, skipped: &[usize]) -> Self {
        Self::of(&[RUN, &seed.to_string(), &Vec::from_iter(skipped.iter().map(usize::to_string)).join(",")])
    }

    /// Returns the numbers of the steps whose lines end with `suffix`.
    fn steps(&self, suffix: &str) -> Vec<usize> {
        self.output
            .lines()
            .filter(|line| line.ends_with(suffix))
            .filter_map(|line| line.strip_prefix(STEP)?.split(':').next()?.trim().parse().ok())
            .collect()
    }

    /// Returns the violation's text without its details.
    fn kind(&self) -> Option<&str> {
        self.output.lines().find_map(|line| line.strip_prefix(VIOLATION)?.split([':', '{']).next())
    }
}

/// Leaves out as many steps of a failed scenario as it can in `SHORTENING_TIME`, while it still fails in the same way.
fn shorten(seed: u64, mut failed: Run) -> String {
    let (start, mut skipped) = (Instant::now(), Vec::new());
    let mut leave_out = |failed: &mut Run, steps: &[usize]| {
        let candidate = [&skipped, steps].concat();
        let run = Run::of_seed(seed, &candidate);
        let still_fails = run.kind().is_some() && run.kind() == failed.kind();
        if still_fails {
            (*failed, skipped) = (run, candidate);
        }
        still_fails
    };
    let elsewhere = failed.steps(ELSEWHERE);
    leave_out(&mut failed, &elsewhere);
    let (mut size, mut position) = (failed.steps("").len().div_ceil(2), 0);
    while size > 0 && start.elapsed() < SHORTENING_TIME {
        let steps = failed.steps("");
        if position >= steps.len() {
            (size, position) = (size / 2, 0);
        } else if !leave_out(&mut failed, &steps[position..steps.len().min(position + size)]) {
            position += size;
        }
    }
    format!(
        "seed {seed} has failed. Without {} of its steps, it goes:\n{}\nTo replay all of it: make simulate SEED={seed} TRACE=1\n",
        skipped.len(),
        failed.output
    )
}

/// Runs one seed, or a range such as `1-100` on all cores. Returns whether all have passed.
pub fn run_seeds(seeds: &str) -> bool {
    let (first, last) = seeds.split_once('-').unwrap_or((seeds, seeds));
    let (Ok(first), Ok(last)) = (first.parse::<u64>(), last.parse::<u64>()) else {
        eprintln!("SEED must be a whole number, or a range such as 1-100, and not {seeds:?}");
        return false;
    };
    let (next, failures, shortens) =
        (AtomicU64::new(0), AtomicUsize::new(0), first == last && env::var_os("TRACE").is_none());
    let work = || {
        while let Some(seed) = first.checked_add(next.fetch_add(1, Relaxed)).filter(|seed| *seed <= last) {
            let run = Run::of_seed(seed, &[]);
            failures.fetch_add((!run.has_passed).into(), Relaxed);
            print!("{}", if run.has_passed || !shortens { run.output } else { shorten(seed, run) });
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    if first > last {
        eprintln!("the range {seeds} has no seed");
    }
    first <= last && failures.into_inner() == 0
}

pub fn run_tests() -> ExitCode {
    let verdict = |run: Run| if run.has_passed { Ok(run.output) } else { Err(Failed::from(run.output)) };
    let seeds = SEEDS.iter().map(|&seed| {
        Trial::test(format!("seed_{seed}"), move || {
            let run = Run::of_seed(seed, &[]);
            if run.has_passed { Ok(()) } else { Err(shorten(seed, run).into()) }
        })
    });
    let directed =
        directed::ALL.iter().map(|(name, _)| Trial::test(*name, move || verdict(Run::of(&[DIRECTED, name])).map(drop)));
    let repeats = Trial::test("a_seed_gives_the_same_digest_again", move || {
        let (first, second) = (verdict(Run::of_seed(SEEDS[0], &[]))?, verdict(Run::of_seed(SEEDS[0], &[]))?);
        if first == second && first.contains("digest") {
            Ok(())
        } else {
            Err(format!("{first}differs from\n{second}").into())
        }
    });
    libtest_mimic::run(&Arguments::from_args(), seeds.chain([repeats]).chain(directed).collect()).exit_code()
}
