//! A real etcd and kube-apiserver.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    api::{Admin, CRD, NAMESPACE, items, text},
    process::{Process, run, try_run},
    sandbox::{self, repository, scratch, tool},
    wait,
};

const ADMIN_TOKEN: &str = "admin-token";

/// The policy logs a call on arrival, before its effect is visible. It logs a watch once the server has accepted it.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseComplete]
rules:
  - {level: Metadata, userGroups: ['system:serviceaccounts'], verbs: [watch], omitStages: [RequestReceived]}
  - {level: Metadata, userGroups: ['system:serviceaccounts']}
  - {level: None}
";

/// The control plane's listen addresses and extra API server flags.
#[derive(Clone)]
pub struct Layout {
    pub api: SocketAddr,
    /// etcd's client port and peer port, both on loopback.
    pub etcd_ports: [u16; 2],
    /// Extra API server flags. They come last, so they override the defaults.
    pub flags: Vec<String>,
}

impl Layout {
    pub fn at(address: Ipv4Addr) -> Self {
        Self { api: (address, 6443).into(), etcd_ports: [2379, 2380], flags: Vec::new() }
    }
}

pub struct Cluster {
    layout: Layout,
    pub api: Admin,
    pub kubeconfig: String,
    pub etcd: Process,
    pub api_server: Process,
}

/// One request by the manager or a relay.
#[derive(Debug)]
pub struct Call {
    pub account: String,
    pub verb: String,
    pub group: String,
    /// The resource with its subresource, as in `relays/status`.
    pub resource: String,
    pub name: String,
    /// The HTTP status code, which is logged only for a watch.
    pub code: u64,
}

impl Call {
    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str())
    }
}

impl Cluster {
    /// Starts a cluster with nothing installed.
    pub fn start() -> Self {
        Self::start_with(Layout::at(Ipv4Addr::LOCALHOST))
    }

    pub fn start_with(layout: Layout) -> Self {
        let names = [&layout.api.ip().to_string(), "10.96.0.1", "kubernetes.default.svc"].map(String::from);
        let certified = rcgen::generate_simple_self_signed(names).unwrap();
        sandbox::write("api.crt", certified.cert.pem());
        sandbox::write("api.key", certified.signing_key.serialize_pem());
        sandbox::write("api.pub", certified.signing_key.public_key_pem());
        sandbox::write("tokens.csv", format!("{ADMIN_TOKEN},admin,admin,system:masters\n"));
        sandbox::write("audit.yaml", AUDIT_POLICY);
        let etcd = start_etcd(&layout);
        let kubeconfig = write_kubeconfig(layout.api, "admin", ADMIN_TOKEN);
        let api_server = start_api_server(&layout);
        let mut cluster = Self { api: Admin::new(&kubeconfig), kubeconfig, etcd, api_server, layout };
        cluster.wait_until_ready();
        cluster
    }

    /// Starts the API server of another cluster at this port, with its own objects and its own key for ServiceAccounts'
    /// tokens. Returns it with a kubeconfig. It shares only etcd's process and the TLS certificate.
    pub fn start_neighbour(&self, port: u16, issuer: &str) -> (Process, String) {
        let (key, api) = (rcgen::KeyPair::generate().unwrap(), SocketAddr::new(self.layout.api.ip(), port));
        let flags = vec![
            format!("--service-account-signing-key-file={}", sandbox::write("neighbour.key", key.serialize_pem())),
            format!("--service-account-jwks-uri=https://{api}/openid/v1/jwks"),
            "--etcd-prefix=/neighbour".to_owned(),
            "--audit-log-path=neighbour.jsonl".to_owned(),
        ];
        let accounts = [issuer, &sandbox::write("neighbour.pub", key.public_key_pem())];
        let process = start_api_server_for(accounts, &Layout { api, flags, ..self.layout.clone() });
        let kubeconfig = write_kubeconfig(api, "neighbour", ADMIN_TOKEN);
        let admin = Admin::new(&kubeconfig);
        wait::until("the second API server", || admin.is_ready());
        (process, kubeconfig)
    }

    pub fn install_chart(&self) {
        self.helm(&["install", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, "--create-namespace"]).unwrap();
        self.wait_for_crds();
    }

    /// Runs `helm` in the repository's root.
    pub fn helm(&self, arguments: &[&str]) -> Result<String, String> {
        let mut helm = Command::new(tool("helm"));
        helm.env("KUBECONFIG", &self.kubeconfig).env("HOME", scratch()).current_dir(repository());
        try_run(helm.args(arguments))
    }

    pub fn wait_for_crds(&self) {
        let established = |crd: &Value| {
            items(&crd["status"]["conditions"]).iter().any(|c| c["type"] == "Established" && c["status"] == "True")
        };
        wait::until("the CRDs", || self.api.list(CRD, "").iter().all(established));
    }

    pub fn stop_api_server(&mut self) {
        self.api_server.kill();
    }

    pub fn restart_api_server(&mut self) {
        self.api_server.kill();
        self.api_server = start_api_server(&self.layout);
        self.wait_until_ready();
    }

    /// Restarts etcd with its data, without waiting for the API server to reconnect.
    pub fn restart_etcd(&mut self) {
        self.etcd.kill();
        self.etcd = start_etcd(&self.layout);
    }

    /// Takes a point-in-time copy of etcd's data.
    pub fn snapshot_etcd(&self) {
        self.etcd.signal(Signal::SIGSTOP);
        run(Command::new("cp").current_dir(scratch()).args(["-R", "--sparse=always", "etcd", "etcd-snapshot"]));
        self.etcd.signal(Signal::SIGCONT);
    }

    /// Restores the snapshot. `prepare` runs before the API server restarts.
    pub fn restore_etcd(&mut self, prepare: impl FnOnce(&Self)) {
        self.api_server.kill();
        self.etcd.kill();
        fs::remove_dir_all(scratch().join("etcd")).unwrap();
        fs::rename(scratch().join("etcd-snapshot"), scratch().join("etcd")).unwrap();
        self.etcd = start_etcd(&self.layout);
        prepare(self);
        self.api_server = start_api_server(&self.layout);
        self.wait_until_ready();
    }

    /// Calls a method of etcd's key-value API directly, bypassing the API server.
    pub fn call_etcd(&self, method: &str, request: Value) -> Value {
        let url = format!("127.0.0.1:{}/v3/kv/{method}", self.layout.etcd_ports[0]);
        let answer =
            run(Command::new("curl").args(["--disable", "-sS", "--fail", "--data", &request.to_string(), &url]));
        serde_json::from_str(&answer).unwrap()
    }

    /// Stops this cluster and starts one at the same address, with none of its objects or keys.
    pub fn replace(self) -> Self {
        let layout = self.layout.clone();
        drop(self);
        fs::remove_dir_all(scratch().join("etcd")).unwrap();
        Self::start_with(layout)
    }

    /// Writes a kubeconfig for a ServiceAccount in `NAMESPACE` and returns its path.
    pub fn kubeconfig_of(&self, account: &str) -> String {
        let token = self.kubectl(&["create", "token", account, "--namespace", NAMESPACE, "--duration=8760h"]);
        write_kubeconfig(self.layout.api, account, token.trim())
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        run(&mut self.kubectl_command(arguments))
    }

    pub fn try_apply(&self, manifest: &Value) -> Result<String, String> {
        try_run(&mut self.kubectl_command(&["apply", "-f", &sandbox::write("manifest.json", manifest.to_string())]))
    }

    /// Returns the calls in the API server's audit log, in order.
    pub fn calls(&self) -> Vec<Call> {
        let log = fs::read_to_string(scratch().join("audit.jsonl")).unwrap_or_default();
        let call = |entry: Value| {
            let object = &entry["objectRef"];
            let resource = format!("{}/{}", text(&object["resource"]), text(&object["subresource"]));
            Call {
                account: text(&entry["user"]["username"]).rsplit(':').next().unwrap().to_owned(),
                verb: text(&entry["verb"]),
                group: text(&object["apiGroup"]),
                resource: resource.trim_end_matches('/').to_owned(),
                name: text(&object["name"]),
                code: entry["responseStatus"]["code"].as_u64().unwrap_or(0),
            }
        };
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).map(call).collect()
    }

    /// Returns the writes to `resource`, skipping the first `from` calls.
    pub fn writes(&self, from: usize, resource: &str) -> Vec<Call> {
        self.calls().into_iter().skip(from).filter(|call| call.is_write() && call.resource == resource).collect()
    }

    pub fn kubectl_command(&self, arguments: &[&str]) -> Command {
        let mut kubectl = Command::new(tool("kubectl"));
        kubectl.env("KUBECONFIG", &self.kubeconfig).env("HOME", scratch()).current_dir(repository()).args(arguments);
        kubectl
    }

    fn wait_until_ready(&mut self) {
        wait::until("the API server", || {
            assert!(self.etcd.is_running() && self.api_server.is_running(), "the control plane has ended");
            self.api.is_ready()
        });
    }
}

fn start_etcd(layout: &Layout) -> Process {
    let [clients, peers] = layout.etcd_ports;
    let mut etcd = Command::new(tool("etcd"));
    etcd.current_dir(scratch()).env("ETCD_UNSUPPORTED_ARCH", "arm64").args([
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        "--heartbeat-interval=10",
        "--election-timeout=100",
        &format!("--listen-client-urls=http://127.0.0.1:{clients}"),
        &format!("--advertise-client-urls=http://127.0.0.1:{clients}"),
        &format!("--listen-peer-urls=http://127.0.0.1:{peers}"),
    ]);
    let etcd = Process::start("etcd", &mut etcd);
    wait::until("etcd", || TcpStream::connect((Ipv4Addr::LOCALHOST, clients)).is_ok());
    etcd
}

fn start_api_server(layout: &Layout) -> Process {
    start_api_server_for(["https://kubernetes.default.svc", "api.pub"], layout)
}

/// The issuer of ServiceAccounts' tokens and their public key are apart from the layout, since those flags add up.
fn start_api_server_for([issuer, public_key]: [&str; 2], layout: &Layout) -> Process {
    let mut command = Command::new(tool("kube-apiserver"));
    // The API server starts faster when it collects garbage less often.
    command.current_dir(scratch()).env("GOGC", "400").args([
        &format!("--etcd-servers=http://127.0.0.1:{}", layout.etcd_ports[0]),
        &format!("--bind-address={}", layout.api.ip()),
        &format!("--secure-port={}", layout.api.port()),
        "--advertise-address=192.0.2.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--tls-cert-file=api.crt",
        "--tls-private-key-file=api.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--allow-privileged",
        &format!("--service-account-issuer={issuer}"),
        &format!("--service-account-key-file={public_key}"),
        "--service-account-signing-key-file=api.key",
        "--audit-policy-file=audit.yaml",
        "--audit-log-path=audit.jsonl",
    ]);
    Process::start("kube-apiserver", command.args(&layout.flags))
}

fn write_kubeconfig(server: SocketAddr, user: &str, token: &str) -> String {
    let cluster = json!({"server": format!("https://{server}"), "certificate-authority": scratch().join("api.crt")});
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "e2e",
        "clusters": [{"name": "e2e", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": user}}],
    });
    sandbox::write(&format!("{user}.kubeconfig"), kubeconfig.to_string())
}
