//! Runs the Windows programs under Wine, beside a Linux member. `make wine` starts it.

use std::{
    env,
    path::Path,
    process::{Command, ExitCode},
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::NODE,
    host::{GATEWAY, Host},
    process::{Process, run, try_run},
    sandbox::{self, scratch},
    traffic, wait,
    world::{DATAPLANE, RELAY_ADDRESS, World},
};

pub const SCENARIO: crate::Scenario = ("wine", check);
const PROGRAMS: &str = "WINDOWS_PROGRAMS";

pub fn launch(programs: &str) -> ExitCode {
    let passed = sandbox::command(SCENARIO.0).env(PROGRAMS, programs).status().is_ok_and(|status| status.success());
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the command for a Windows program on `host`. `line` starts with the program's name.
fn windows(host: &Host, line: &str) -> Command {
    let (mut words, mut wine) = (line.split(' '), host.command("wine"));
    wine.env("WINEPREFIX", scratch().join("wine")).env("WINEDEBUG", "-all");
    wine.arg(Path::new(&env::var_os(PROGRAMS).unwrap()).join(words.next().unwrap()).with_extension("exe")).args(words);
    wine
}

fn check() {
    let world = World::start_at(GATEWAY);
    let _roles = (world.manager(&[]), world.relay("relay-1", &[]));
    let (red, [pc, vm]) = (world.network("red", json!({})), ["pc", "vm"].map(Host::new));
    // Wine's server inherits the output of its first program, and would keep that pipe open.
    Process::start("wine", &mut windows(&pc, "vpc-dataplane --version")).exit_status();
    let mut command = red.agent_command(&vm);
    let _vm = Process::start("agent-vm", command.env_remove("VPC_NO_DIRECT").arg("--admin-addr=:9100"));
    traffic::serve_pages(&vm);

    let join =
        format!("--network red --relay {RELAY_ADDRESS} --token-file {} --ca-file {}", red.token_file, red.ca_file);
    for (line, cause) in [
        ("vpc-dataplane relay --name a".to_owned(), "needs Linux"),
        ("vpc-manager".to_owned(), "needs Linux"),
        (format!("vpc-dataplane agent {join}"), "a TUN device needs Linux: add --userspace"),
        (format!("vpc-dataplane agent {join} --userspace --route 10.0.0.0/8"), "--route needs Linux"),
    ] {
        let refusal = try_run(&mut windows(&pc, &line)).unwrap_err();
        assert!(refusal.contains(cause), "{line}: {refusal}");
    }

    let ports = "--socks-addr 127.0.0.1:1080 --forward 9000=vm.member.red.vpc.internal:9100 --expose 9100/tcp";
    let line = format!("vpc-dataplane agent {join} --name pc --userspace --admin-addr 127.0.0.1:9100 {ports}");
    let mut agent = Process::start("agent-pc", &mut windows(&pc, &line));
    agent.wait_for_log("joined network");
    assert!(
        try_run(&mut windows(&pc, &line.replace("9100 ", "9101 ").replace("1080", "1081").replace("9000", "9001")))
            .unwrap_err()
            .contains("another agent uses the state directory")
    );
    let mut curl = pc.command("curl");
    curl.args(["--disable", "-sS", "--proxy", "socks5h://127.0.0.1:1080", "http://vm.member.red.vpc.internal/"]);
    wait::until_eq(Ok("hello from vm\n".to_owned()), || try_run(&mut curl));
    assert_eq!(vm.fetch("http://pc.member.red.vpc.internal:9100/readyz").unwrap(), "ok\n");

    // The forwarded port serves a Windows program of the agent's user, and not a program that Windows does not know.
    assert_eq!(run(&mut windows(&pc, "vpc-dataplane ready 127.0.0.1:9000")).trim(), "ready");
    assert!(try_run(pc.command(DATAPLANE).args(["ready", "127.0.0.1:9000"])).is_err());
    agent.wait_for_log("refused another user");
    wait::until("a direct path", || run(&mut windows(&pc, "vpc-dataplane ping vm --count 1")).contains("direct"));
    assert!(run(&mut windows(&pc, "vpc-dataplane status")).contains("vm.member"));

    let plugin = |line: &str| windows(&pc, &format!("kubectl-vpc --kubeconfig {} {line}", world.cluster.kubeconfig));
    assert!(run(&mut plugin("status")).contains("pc.member"));
    agent.signal(Signal::SIGINT);
    assert!(agent.exit_status().success());
    let mut connect = Process::start("connect", &mut plugin("connect red --userspace --name laptop"));
    connect.wait_for_log("joined network");
    connect.signal_group(Signal::SIGINT);
    assert!(connect.exit_status().success() && world.get(NODE, "laptop").is_null());
    println!("the Windows programs work under Wine");
}
