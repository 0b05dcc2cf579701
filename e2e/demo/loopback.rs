//! The demo for machines without namespaces. Agents run in userspace mode, and everything listens on loopback.

use std::{
    env,
    fs::{self, Permissions},
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    os::unix::fs::PermissionsExt,
    process::{Command, ExitCode},
    thread,
};

use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::waitpid,
    },
    unistd::Pid,
};

use super::{kubectl, step, supervise};
use crate::harness::{
    api::{NETWORK, SECRET, SERVICE, text},
    cluster::{Cluster, Layout},
    process::{Process, try_run},
    sandbox::{self, scratch},
    wait,
    world::{DATAPLANE, MANAGER, secret_text},
};

pub const IN_FOLDER: &str = "--in-folder";
const ANY_PORT: &str = "127.0.0.1:0";

/// Runs the demo as a child process, then removes its processes and files, since no namespace does that here.
pub fn launch(obstacle: &str) -> ExitCode {
    if Command::new("curl").arg("--version").output().is_err() {
        eprintln!("curl is missing: install curl");
        return ExitCode::FAILURE;
    }
    println!("Falling back to userspace mode, on loopback. For the demo with TUN devices: {obstacle}");
    // Processes that the child leaves running are reparented to this one.
    prctl::set_child_subreaper(true).unwrap();
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("vpc-demo-").permissions(private).tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    sandbox::clean_environment(&mut command).arg(IN_FOLDER).arg(folder.path().canonicalize().unwrap());
    let code = supervise(command, drop);
    while let Some(child) = children().pop() {
        kill(child, Signal::SIGKILL).ok();
        waitpid(child, None).ok();
    }
    code
}

pub fn children() -> Vec<Pid> {
    let parent = format!("\nPPid:\t{}\n", std::process::id());
    let is_ours = |id: &i32| fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|text| text.contains(&parent));
    let ids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(is_ours).map(Pid::from_raw).collect()
}

pub fn demo() {
    let [api, etcd_clients, etcd_peers, relay, proxy] = free_addresses();
    step("Starting etcd and kube-apiserver, and installing the chart");
    let etcd_ports = [etcd_clients.port(), etcd_peers.port()];
    let cluster = Cluster::start_with(Layout { api, etcd_ports, ..Layout::at(Ipv4Addr::LOCALHOST) });
    cluster.install_chart();

    step("Starting the manager and a relay");
    let mut manager = Command::new(MANAGER);
    manager.envs(["HEALTH", "METRICS", "JWKS", "XDS"].map(|name| (format!("VPC_{name}_ADDR"), ANY_PORT)));
    let _manager = Process::start("manager", manager.env("KUBECONFIG", cluster.kubeconfig_of("vpc-manager")));
    let (relay, mut command) = (relay.to_string(), Command::new(DATAPLANE));
    command.args(["relay", "--name", "relay-1", "--listen", &relay, "--advertise", &relay]);
    let _relay = Process::start("relay-1", command.env("KUBECONFIG", cluster.kubeconfig_of("vpc-relay")));
    kubectl(&cluster, "apply -f examples/");

    let port = serve_page("hello from web-1\n").to_string();
    step(&format!("Joining two members: web-1 with the label app=web, which exposes port {port}, and laptop"));
    let network = cluster.api.wait_for_condition(NETWORK, "demo", "Ready", "True/Provisioned");
    let secret = cluster.api.get(SECRET, &text(&network["status"]["credentials"]["secretRef"]["name"]));
    let [token, ca] = ["token", "ca.crt"].map(|key| sandbox::write(key, secret_text(&secret, key)));
    let join = |name: &str, flags: &[&str]| {
        let mut command = Command::new(DATAPLANE);
        command.args(["agent", "--userspace", "--network", "demo", "--relay", &relay, "--name", name]).args(flags);
        command.args(["--token-file", &token, "--ca-file", &ca, "--state-dir"]).arg(scratch().join(name));
        let agent = Process::start(&format!("agent-{name}"), &mut command);
        agent.wait_for_log("joined network");
        agent
    };
    let _web = join("web-1", &["--label", "app=web", "--expose", &port]);
    let _laptop = join("laptop", &["--socks-addr", &proxy.to_string()]);
    wait::until_eq(1, || cluster.api.get(SERVICE, "web")["status"]["endpointCount"].take());
    kubectl(&cluster, "get vpcnetworks,vpcservices,relays,tunnels");

    let request = format!("--proxy socks5h://{proxy} http://web.demo.vpc.internal:{port}/");
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--fail", "--max-time", "10"]).args(request.split(' '));
    let page = wait::until_some("the page", || try_run(&mut curl).ok());
    print!("\nlaptop$ curl {request}\n{page}");
    assert_eq!(page, "hello from web-1\n");
    step("That worked. Everything that was started is now stopped, and its folder removed.");
}

/// Returns distinct addresses that are free for both TCP and UDP. The ports are below the kernel's ephemeral range,
/// where any connection could take one before its server starts.
fn free_addresses<const N: usize>() -> [SocketAddr; N] {
    let ports = fastrand::u16(20_000..30_000)..32_768;
    let mut free = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let is_free = |address: &SocketAddr| TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok();
    [(); N].map(|()| free.find(is_free).expect("a free port on loopback"))
}

fn serve_page(page: &'static str) -> u16 {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            write!(client, "HTTP/1.0 200 OK\r\n\r\n{page}").ok();
        }
    });
    port
}
