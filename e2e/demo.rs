//! Implements `make demo` and `make dev`.

mod console;
mod forward;
mod login;
pub mod loopback;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use nix::unistd::geteuid;
use tokio::signal::unix::{SignalKind, signal};

use crate::harness::{
    api::SERVICE,
    cluster::Cluster,
    host::Host,
    sandbox::{self, repository, scratch},
    traffic, wait,
    world::{DATAPLANE, Role, World},
};

const URL: &str = "http://web.demo.vpc.internal/";

/// Runs a scenario in a sandbox, with its output on the terminal, until it ends or is interrupted.
pub fn launch(scenario: &str) -> ExitCode {
    if scenario != "dev" {
        return supervise(sandbox::command(scenario), drop);
    }
    login::forward_from_machine();
    let mut command = sandbox::command(scenario);
    command.env(console::OUTER_PORT, console::forward_from_machine().to_string());
    let code = supervise(command, write_dev_scripts);
    fs::remove_dir_all(entrances()).ok();
    code
}

/// Runs the command until it exits or a signal makes this function kill it. `started` receives its process ID.
fn supervise(command: Command, started: fn(u32)) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let [mut interrupt, mut terminate, mut hang_up] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(|kind| signal(kind).unwrap());
        let mut child = tokio::process::Command::from(command).process_group(0).spawn().unwrap();
        started(child.id().unwrap());
        tokio::select! {
            status = child.wait() => return if status.unwrap().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE },
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
        child.kill().await.ok();
        ExitCode::from(130)
    })
}

struct Scene {
    world: World,
    laptop: Host,
    backends: [(Host, Role); 2],
    _rest: [Role; 3],
}

pub fn demo() {
    let mut scene = set_up();
    step("Stopping the backend web-1");
    scene.backends[0].1.process.terminate();
    let remaining = scene.world.addresses_of("web-2")[1];
    wait::until_eq(Ok(vec![remaining]), || traffic::resolve(&scene.laptop, "web.demo.vpc.internal"));
    wait::until_eq(1, || scene.world.get(SERVICE, "web")["status"]["endpointCount"].take());
    kubectl(&scene.world.cluster, "get vpcservices");
    assert_eq!(fetch(&scene.laptop), "hello from web-2\n");
    step("That worked. Everything that was started is gone with its namespaces.");
}

pub fn dev() {
    let scene = set_up();
    step("Starting an identity provider, and adding it to the network");
    let login = login::set_up(&scene.world);
    let newcomer = login.iter().map(|(_, newcomer)| newcomer);
    for host in scene.backends.iter().map(|(host, _)| host).chain([&scene.laptop]).chain(newcomer) {
        sandbox::write(&format!("{}.pid", host.name), host.process_id().to_string());
    }
    let console = console::set_up(&scene.world);
    match &console {
        Ok((_, url)) => step(&format!("The console is at {url}")),
        Err(obstacle) => step(&format!("There is no console: {obstacle}")),
    }
    step("It keeps running until Ctrl-C. In another terminal, from this folder:");
    println!("  .dev/kubectl get vpc                  the resources");
    println!("  .dev/on laptop curl -s http://web/    any command, on laptop, web-1 or web-2");
    println!("  .dev/logs                             follow the manager, the relay and the agents");
    match &login {
        Ok(_) => {
            println!("\nTo try a login on the machine newcomer, run this, and open the page that it prints:");
            println!("  .dev/on newcomer vpc-dataplane agent --join \"$(.dev/kubectl vpc invite demo)\"");
            println!(
                "Accept the certificate, and sign in as alice or bob, with any password. No rule admits carol. Then:"
            );
            println!("  .dev/on newcomer curl -s http://web/");
            println!("  .dev/on newcomer vpc-dataplane status");
            println!("  .dev/kubectl vpc users");
            println!("  .dev/kubectl vpc revoke --user alice@example.com");
        }
        Err(obstacle) => println!("\nThere is no login to try: {obstacle}"),
    }
    loop {
        std::thread::park();
    }
}

fn set_up() -> Scene {
    step("Starting etcd and kube-apiserver, and installing the chart");
    let world = World::start();
    step("Starting the manager and a relay");
    let (manager, relay) = (world.manager(&[]), world.relay("relay-1", &[]));
    kubectl(&world.cluster, "apply -f examples/");

    step("Joining three machines: web-1 and web-2 with the label app=web, and laptop");
    let credential = world.credential("demo");
    let backends = ["web-1", "web-2"].map(|name| {
        let host = Host::new(name);
        traffic::serve_pages(&host);
        let agent = credential.join(&host, &["--label", "app=web"]);
        (host, agent)
    });
    let laptop = Host::new("laptop");
    let agent = credential.join(&laptop, &[]);
    world.tunnel_of("laptop");
    wait::until_eq(Ok(2), || traffic::resolve(&laptop, "web.demo.vpc.internal").map(|addresses| addresses.len()));
    wait::until_eq(2, || world.get(SERVICE, "web")["status"]["endpointCount"].take());
    kubectl(&world.cluster, "get vpcnetworks,vpcservices,relays,tunnels");
    assert!(fetch(&laptop).starts_with("hello from web-"));
    Scene { world, laptop, backends, _rest: [manager, relay, agent] }
}

fn step(text: &str) {
    println!("\n== {text}");
}

fn kubectl(cluster: &Cluster, arguments: &str) {
    print!("\n$ kubectl {arguments}\n{}", cluster.kubectl(&arguments.split(' ').collect::<Vec<_>>()));
}

fn fetch(host: &Host) -> String {
    let page = host.fetch(URL).unwrap();
    print!("\n{}$ curl {URL}\n{page}", host.name);
    page
}

fn entrances() -> PathBuf {
    repository().join(".dev")
}

/// Writes scripts that run commands inside the sandbox. `holder` is the process ID of the sandbox's `unshare`.
fn write_dev_scripts(holder: u32) {
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let user = if geteuid().is_root() { "" } else { "--user --preserve-credentials" };
    let enter = format!("nsenter --target {holder} {user} --net --mount --pid=/proc/{holder}/ns/pid_for_children");
    let (scratch, kubectl) = (quoted(&scratch()), quoted(&sandbox::tool("kubectl")));
    let programs = quoted(Path::new(DATAPLANE).parent().unwrap());
    let scripts = [
        (
            "kubectl",
            format!(
                r#"cd "$VPC_DEV_FOLDER" && KUBECONFIG="$s/admin.kubeconfig" KUBECACHEDIR="$s/cache" exec {kubectl} "$@""#
            ),
        ),
        // The machine's browser cannot return to a host in here, so a login must use a code.
        (
            "on",
            r#"export VPC_NAME="$1" VPC_STATE_DIR="$s/state-$1" VPC_LOGIN_WITH=code
pid=$(cat "$s/$1.pid") && shift && exec nsenter --target "$pid" --net --mount -- "$@""#
                .to_owned(),
        ),
        ("logs", r#"cd "$s" && exec tail -n 20 -f ./*-manager.log ./*-relay-*.log ./*-agent-*.log"#.to_owned()),
    ];
    fs::create_dir_all(entrances()).unwrap();
    for (name, body) in scripts {
        let path = entrances().join(name);
        // The script enters the sandbox and then runs itself again there.
        let again = format!(r#"[ -n "$VPC_DEV_FOLDER" ] || VPC_DEV_FOLDER=$PWD exec {enter} {} "$@""#, quoted(&path));
        fs::write(&path, format!("#!/bin/sh\n{again}\ns={scratch}\nPATH={programs}:$PATH\n{body}\n")).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }
}
