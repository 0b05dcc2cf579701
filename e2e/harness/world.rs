//! Runs the product on a cluster. The manager and relays use the chart's ServiceAccounts, and agents run on hosts.

use std::{
    collections::HashSet,
    io::{Read, Write},
    iter,
    net::{IpAddr, Ipv4Addr, TcpStream},
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    sync::{
        Mutex,
        atomic::{AtomicU16, Ordering},
    },
    thread,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    api::{Admin, NETWORK, NODE, SECRET, SERVICE, TUNNEL, items, text},
    cluster::{Cluster, Layout},
    host::{self, GATEWAY, Host},
    process::Process,
    sandbox::{self, scratch},
    template, wait,
};

pub const MANAGER: &str = env!("CARGO_BIN_EXE_vpc-manager");
pub const DATAPLANE: &str = env!("CARGO_BIN_EXE_vpc-dataplane");
pub const RELAY_ADDRESS: &str = "192.0.2.1:6081";

static INSTALLED: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Makes later managers, relays and agents start from the binaries in this folder instead of the built ones.
pub fn use_programs_in(folder: PathBuf) {
    *INSTALLED.lock().unwrap() = Some(folder);
}

/// Returns the program to start. The benchmarks are built with a profile of their own, and start the release build.
pub fn program(built: &str) -> PathBuf {
    let built = Path::new(built);
    let release = (!cfg!(debug_assertions)).then(|| built.ancestors().nth(2).unwrap().join("release"));
    let folder = INSTALLED.lock().unwrap().clone().or(release);
    folder.map_or(built.to_owned(), |folder| folder.join(built.file_name().unwrap()))
}

pub struct World {
    pub cluster: Cluster,
    manager_kubeconfig: String,
    relay_kubeconfig: String,
}

impl Admin {
    /// Asserts that `work` ends within `limit`. The time is counted in short pauses with an API call after each, so it
    /// slows down as much as a busy machine does, and never runs ahead of the clock.
    #[track_caller]
    pub fn assert_within(&self, limit: Duration, what: &str, work: impl FnOnce()) {
        const PAUSE: Duration = Duration::from_millis(20);
        let (done, is_done) = mpsc::channel::<()>();
        let counted = thread::scope(|scope| {
            let counter = scope.spawn(move || {
                let pauses = iter::from_fn(|| (is_done.recv_timeout(PAUSE) == Err(Timeout)).then(|| self.is_ready()));
                PAUSE * pauses.count() as u32
            });
            work();
            drop(done);
            counter.join().unwrap()
        });
        assert!(counted < limit, "{what} took at least {counted:?}");
    }
}

impl Deref for World {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.cluster.api
    }
}

/// A running process of the product, with its health and metrics addresses.
pub struct Role {
    pub process: Process,
    health: String,
    metrics: String,
    /// The address of the JWKS endpoint, which only a manager has.
    jwks: String,
}

/// The files that an agent joins with.
#[derive(Clone)]
pub struct Credential {
    pub network: String,
    pub token: String,
    pub ca: String,
    pub token_file: String,
    pub ca_file: String,
}

impl World {
    pub fn start() -> Self {
        Self::start_at(Ipv4Addr::LOCALHOST)
    }

    /// Starts a cluster whose API server listens on this address.
    pub fn start_at(address: Ipv4Addr) -> Self {
        host::make_bridge();
        let is_installed = template::copy_in();
        Self::on(Cluster::start_with(Layout::at(address)), is_installed)
    }

    /// Replaces the cluster with an empty one and installs the chart again. The hosts are kept.
    pub fn with_new_cluster(self) -> Self {
        Self::on(self.cluster.replace(), false)
    }

    fn on(cluster: Cluster, is_installed: bool) -> Self {
        if !is_installed {
            cluster.install_chart();
        }
        Self {
            manager_kubeconfig: cluster.kubeconfig_of("vpc-manager"),
            relay_kubeconfig: cluster.kubeconfig_of("vpc-relay"),
            cluster,
        }
    }

    /// Starts a cluster with a manager and a relay named `relay-1`.
    pub fn running() -> (Self, Role, Role) {
        let world = Self::start();
        let (manager, relay) = (world.manager(&[]), world.relay("relay-1", &[]));
        (world, manager, relay)
    }

    /// Starts a manager and waits until it is ready. A standby manager also reports ready.
    pub fn manager(&self, flags: &[&str]) -> Role {
        start_manager(&self.manager_kubeconfig, flags).ready()
    }

    pub fn relay(&self, name: &str, flags: &[&str]) -> Role {
        start_relay(&self.relay_kubeconfig, name, flags).ready()
    }
}

/// Helpers for the product's resources, which work wherever the manager runs.
impl Admin {
    pub fn network(&self, name: &str, spec: Value) -> Credential {
        self.create(NETWORK, name, json!({"spec": spec}));
        self.credential(name)
    }

    /// Finds the network's Secret as a user would, and writes its keys to files.
    pub fn credential(&self, network: &str) -> Credential {
        let status = &self.wait_for_condition(NETWORK, network, "Ready", "True/Provisioned")["status"];
        self.files(network, &text(&status["credentials"]["secretRef"]["name"]))
    }

    pub fn node(&self, name: &str, network: &str, mut spec: Value) -> Credential {
        spec["networkRef"] = json!({"name": network});
        self.create(NODE, name, json!({"spec": spec}));
        let status = &self.wait_for_condition(NODE, name, "Ready", "True/Provisioned")["status"];
        self.files(network, &text(&status["credentials"]["secretRef"]["name"]))
    }

    pub fn files(&self, network: &str, name: &str) -> Credential {
        let secret = wait::until_some("the network's Secret", || {
            Some(self.get(SECRET, name)).filter(|secret| !secret.is_null())
        });
        let [token, ca] = ["token", "ca.crt"].map(|key| secret_text(&secret, key));
        let (token_file, ca_file) =
            (sandbox::write(&format!("{name}.token"), &token), sandbox::write(&format!("{name}.crt"), &ca));
        Credential { network: network.to_owned(), token, ca, token_file, ca_file }
    }

    /// Creates a VPCService that selects `app=<app>`.
    pub fn service(&self, name: &str, network: &str, app: &str) {
        self.create(
            SERVICE,
            name,
            json!({"spec": {"networkRef": {"name": network}, "selector": {"matchLabels": {"app": app}}}}),
        );
    }

    /// Returns one of the member's Tunnels, once it has addresses and no Tunnel remains from an earlier connection to
    /// the same relay.
    pub fn tunnel_of(&self, member: &str) -> Value {
        wait::until_some(&format!("the Tunnel of {member}"), || {
            let tunnels = self.list(TUNNEL, &format!("tunnel.apoxy.dev/name={member}"));
            let relays: HashSet<_> = tunnels.iter().map(|tunnel| text(&tunnel["spec"]["relayRef"]["name"])).collect();
            let mut current = (relays.len() == tunnels.len()).then_some(tunnels)?.into_iter();
            current.find(|tunnel| !items(&tunnel["status"]["addresses"]).is_empty())
        })
    }

    /// Returns the member's addresses, IPv6 first.
    pub fn addresses_of(&self, member: &str) -> Vec<IpAddr> {
        let base = |prefix: &Value| text(prefix).split('/').next().unwrap().parse().unwrap();
        items(&self.tunnel_of(member)["status"]["addresses"]).iter().map(base).collect()
    }
}

pub fn secret_text(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

pub fn start_manager(kubeconfig: &str, flags: &[&str]) -> Role {
    let [health, metrics, jwks] = [(); 3].map(|()| free_address(GATEWAY.into()));
    let mut command = Command::new(program(MANAGER));
    command.env("VPC_XDS_ADDR", free_address(GATEWAY.into())).env("VPC_BRIDGE", "off");
    command
        .env("KUBECONFIG", kubeconfig)
        .args(["--health-addr", &health, "--metrics-addr", &metrics, "--jwks-addr", &jwks])
        .args(flags);
    Role { process: Process::start("manager", &mut command), health, metrics, jwks }
}

pub fn start_relay(kubeconfig: &str, name: &str, flags: &[&str]) -> Role {
    let mut command = Command::new(program(DATAPLANE));
    // Defaults are passed as environment variables, so that flags can override them.
    command
        .env("KUBECONFIG", kubeconfig)
        .env("VPC_ADVERTISE", RELAY_ADDRESS)
        .args(["relay", "--name", name])
        .args(flags);
    Role::with_admin_address(name, &mut command, GATEWAY.into())
}

impl Credential {
    /// Builds the command for an agent. The agent and its state directory are named after the host. Direct paths are
    /// off, so its traffic stays on the relay, where tests count packets.
    pub fn agent_command(&self, host: &Host) -> Command {
        // A profiler may run the agent.
        let wrapper = std::env::var("BENCH_AGENT_WRAPPER").unwrap_or_default();
        let mut words = wrapper.split_whitespace().map(PathBuf::from).chain([program(DATAPLANE)]);
        let mut command = host.command(words.next().unwrap());
        command.args(words).env("VPC_RELAY", RELAY_ADDRESS).env("VPC_NAME", &host.name).env("VPC_NO_DIRECT", "true");
        command.env("VPC_STATE_DIR", scratch().join(format!("state-{}", host.name)));
        command.args([
            "agent",
            "--network",
            &self.network,
            "--token-file",
            &self.token_file,
            "--ca-file",
            &self.ca_file,
        ]);
        command
    }

    pub fn start_agent(&self, host: &Host, flags: &[&str]) -> Role {
        Role::with_admin_address(
            &format!("agent-{}", host.name),
            self.agent_command(host).args(flags),
            host.address.into(),
        )
    }

    /// Starts an agent, and waits until it has joined and its host resolves the network's names.
    pub fn join(&self, host: &Host, flags: &[&str]) -> Role {
        let agent = self.start_agent(host, flags);
        agent.process.wait_for_log("joined network");
        agent.process.wait_for_log("now resolves");
        agent
    }
}

impl Role {
    pub fn with_admin_address(name: &str, command: &mut Command, address: IpAddr) -> Self {
        let address = free_address(address);
        Self {
            process: Process::start(name, command.args(["--admin-addr", &address])),
            health: address.clone(),
            metrics: address,
            jwks: String::new(),
        }
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        wait::until_eq("200 ok\n", || self.probe("/readyz"));
        self
    }

    /// Requests `path` from the health address, and returns the status code and the body.
    pub fn probe(&self, path: &str) -> String {
        http_get(&self.health, path).unwrap_or_default()
    }

    pub fn jwks(&self) -> String {
        http_get(&self.jwks, "/.well-known/jwks.json").unwrap_or_default()
    }

    pub fn scrape(&self) -> String {
        http_get(&self.metrics, "/metrics").unwrap_or_default()
    }

    /// Returns the value of a series, or 0 if the series is missing.
    pub fn metric(&self, series: &str) -> u64 {
        let value = |line: &str| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
        self.scrape().lines().find_map(value).unwrap_or(0)
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, at_least: u64) {
        wait::until(&format!("{series} to reach {at_least}"), || self.metric(series) >= at_least);
    }
}

fn free_address(address: IpAddr) -> String {
    static NEXT: AtomicU16 = AtomicU16::new(9000);
    format!("{address}:{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn http_get(address: &str, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.set_read_timeout(Some(wait::TIMEOUT)).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some(format!("{} {}", response.split(' ').nth(1)?, response.split_once("\r\n\r\n")?.1))
}
