//! One binary holds the end-to-end tests, the demo and the benchmarks. Each scenario runs in its own sandbox.

mod bench;
mod demo;
mod harness;
mod soak;
mod tests;
mod wine;

use std::{env, panic, path::PathBuf, process::ExitCode, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use harness::{pods, process, sandbox, template};

type Scenario = (&'static str, fn());

const SHOWN_LOG_LINES: usize = 25;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [sandbox::INSIDE, name] => {
            sandbox::set_up();
            run_here(name)
        }
        [pods::node::AS_NODE, name, address, kubeconfig] => {
            pods::node::run(name, address.parse().unwrap(), kubeconfig);
            ExitCode::FAILURE
        }
        [demo::loopback::IN_FOLDER, folder] => {
            sandbox::use_plain_folder(folder);
            run_here("loopback-demo")
        }
        ["--demo"] => match sandbox::check().and_then(|()| sandbox::find_tool("ip")) {
            Ok(_) => demo::launch("demo"),
            Err(obstacle) => demo::loopback::launch(&obstacle),
        },
        _ if sandbox::check().inspect_err(|problem| eprintln!("{problem}")).is_err() => ExitCode::FAILURE,
        ["--bench"] => bench::launch(""),
        ["--bench", filter] => bench::launch(filter),
        ["--soak"] => soak::launch(),
        ["--wine", programs] => wine::launch(programs),
        ["--dev"] => demo::launch("dev"),
        _ => {
            let mut arguments = Arguments::from_args();
            let template = (arguments.filter.is_none() && !arguments.list).then(template::make).flatten();
            let trials = tests::ALL.iter().map(|(name, _)| {
                let folder = template.as_ref().map(|folder| folder.path().to_owned());
                Trial::ignorable_test(*name, || run_outside(name, folder))
            });
            // Scenarios spend much of their time waiting.
            arguments.test_threads.get_or_insert(thread::available_parallelism().map_or(1, usize::from) + 1);
            libtest_mimic::run(&arguments, trials.collect()).exit_code()
        }
    }
}

fn run_outside(name: &str, template: Option<PathBuf>) -> Result<Completion, Failed> {
    let output = sandbox::command(name).envs(template.map(|folder| (template::VARIABLE, folder))).output()?;
    pods::cgroups::remove_stale();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    match output.status.code() {
        Some(0) => Ok(Completion::Completed),
        Some(sandbox::SKIPPED) if env::var_os("CI").is_none() => {
            Ok(Completion::ignored_with(format!("SKIPPED: {}", text.trim())))
        }
        _ => Err(text.into()),
    }
}

fn run_here(name: &str) -> ExitCode {
    // A panic on any thread ends the scenario.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        for (file, log) in process::logs() {
            let lines: Vec<_> = log.lines().collect();
            let shown = if file.contains("etcd") || file.contains("apiserver") { 3 } else { SHOWN_LOG_LINES };
            lines[lines.len().saturating_sub(shown)..].iter().for_each(|line| eprintln!("{file}: {line}"));
        }
        report(panic);
        std::process::exit(1);
    }));
    let demos: [Scenario; 3] = [("loopback-demo", demo::loopback::demo), ("demo", demo::demo), ("dev", demo::dev)];
    let (_, scenario) = tests::ALL
        .iter()
        .chain(&demos)
        .chain(bench::ALL)
        .chain([&soak::LONG, &template::SCENARIO, &wine::SCENARIO])
        .find(|(known, _)| *known == name)
        .expect("a scenario of that name");
    scenario();
    ExitCode::SUCCESS
}
