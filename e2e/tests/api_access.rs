//! Tests how the programs connect to the API server, and compares each way with kubectl.

use std::{
    fs,
    net::TcpStream,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::harness::{
    api_proxy::{IN_URL, Proxies, busy_front},
    cluster::{Cluster, Layout},
    host::{self, GATEWAY, Host},
    plugin::{Answer, PLUGIN},
    process::Process,
    sandbox::{self, scratch, tool},
    site::KUBE_NODE,
    wait,
    world::{DATAPLANE, Role},
};

const OWN_CA: &str = "own-ca.test";
/// An API server URL that is reachable only through the proxies.
const BY_NAME: &str = "https://kubernetes.default.svc";

pub fn proxies_certificates_and_retries_work_as_for_kubectl_and_a_dead_connection_is_noticed() {
    host::make_bridge();
    let mut params = CertificateParams::new([OWN_CA.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    let own_ca = sandbox::write("own.crt", params.self_signed(&key).unwrap().pem());
    sandbox::write("own.key", key.serialize_pem());
    let flags = ["--tls-sni-cert-key=own.crt,own.key", "--bind-address=0.0.0.0"].map(String::from).into();
    let cluster = Cluster::start_with(Layout { flags, ..Layout::at(GATEWAY) });
    cluster.install_chart();
    let proxies = Proxies::start((GATEWAY, 6443).into());

    // All programs share the API client, so the node process represents all the long-running ones.
    let (machine, at) = (Host::new("machine"), proxies.address);
    let mut node = machine.command(DATAPLANE);
    node.env("KUBECONFIG", &cluster.kubeconfig).envs([("HTTPS_PROXY", "127.0.0.1:1"), ("NO_PROXY", "192.0.2.0/24")]);
    cluster.api.create(
        KUBE_NODE,
        "a",
        json!({"status": {"addresses": [{"type": "InternalIP", "address": machine.address}]}}),
    );
    let node = Role::with_admin_address("node", node.args(["node", "--node-name=a"]), machine.address.into()).ready();

    thread::scope(|scope| {
        scope.spawn(|| a_watch_whose_server_has_vanished_lists_again(&machine, &node));
        let [http, https, socks] = ["http", "https", "socks5"].map(|scheme| format!("{scheme}://{IN_URL}@{at}"));
        let bundle = fs::read_to_string(scratch().join("api.crt")).unwrap() + &proxies.certificate;
        let bundle = sandbox::write("bundle.crt", bundle);
        let (none, anonymous) = (|| json!({}), format!("http://me:wrong@{at}"));
        let through = |url: &str| json!({"server": BY_NAME, "proxy-url": url, "certificate-authority": bundle});
        let refusal = format!("the proxy http://{at} in HTTPS_PROXY fails … authorization required");
        let (_behind, front) = behind_a_busy_front(&cluster);
        for (changes, variables, expected) in [
            (none(), vec![("HTTPS_PROXY", &http[..])], Ok("http 192.0.2.1:6443")),
            (
                none(),
                vec![("https_proxy", &http[7..]), ("NO_PROXY", "10.0.0.0/8,192.0.2.1:443")],
                Ok("http 192.0.2.1:6443"),
            ),
            (none(), vec![("HTTPS_PROXY", &http), ("no_proxy", "a b/c, 192.0.2.0/28")], Ok("")),
            (none(), vec![("HTTPS_PROXY", "not a URL"), ("NO_PROXY", "*")], Ok("")),
            (none(), vec![("HTTPS_PROXY", &anonymous)], Err(&refusal[..])),
            (
                json!({"server": "https://127.0.0.1:6443", "tls-server-name": "192.0.2.1", "certificate-authority": bundle}),
                vec![("HTTPS_PROXY", &http)],
                Ok(""),
            ),
            (through(&http), vec![("HTTPS_PROXY", &socks), ("NO_PROXY", "*")], Ok("http kubernetes.default.svc:443")),
            (through(&https), vec![], Ok("https kubernetes.default.svc:443")),
            (through(&socks), vec![], Ok("socks5 kubernetes.default.svc:443")),
            (through("ftp://a"), vec![], Err("proxy-url must start with http://")),
            (json!({"tls-server-name": OWN_CA, "certificate-authority": own_ca}), vec![], Ok("")),
            (json!({"tls-server-name": OWN_CA}), vec![], Err("certificate")),
            (json!({"server": front}), vec![], Ok("")),
        ] {
            let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&cluster.kubeconfig).unwrap()).unwrap();
            json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &changes);
            let kubeconfig = sandbox::write("changed.kubeconfig", kubeconfig.to_string());
            let ask = |command: &mut Command| {
                let answer = Answer::of(command.env("KUBECONFIG", &kubeconfig).envs(variables.iter().copied()));
                (answer, proxies.take())
            };
            let (theirs, their_way) = ask(&mut cluster.kubectl_command(&["get", "--raw=/version"]));
            let (ours, our_way) = ask(Command::new(PLUGIN).args(["graph"]));
            let case = format!("{changes} with {variables:?}: {theirs:?}, {ours:?}");
            assert_eq!([theirs.code == 0, ours.code == 0], [expected.is_ok(); 2], "{case}");
            match expected {
                Ok(way) => assert_eq!([their_way, our_way], [way; 2], "{case}"),
                Err(cause) => assert!(ours.lacks(&[cause]).is_none() && !ours.errors.contains("wrong"), "{case}"),
            }
        }
    });
}

fn behind_a_busy_front(cluster: &Cluster) -> (Process, String) {
    let mut plain = Command::new(tool("kubectl"));
    let plain =
        Process::start("kubectl-proxy", plain.args(["proxy", "--port=8001", "--kubeconfig", &cluster.kubeconfig]));
    wait::until("kubectl proxy", || TcpStream::connect("127.0.0.1:8001").is_ok());
    (plain, format!("http://{}", busy_front("127.0.0.1:8001".parse().unwrap())))
}

/// Drops the packets of open connections but allows new ones, as when another server has taken over the address.
/// Both directions are dropped, since the old server's retransmissions would keep a connection alive for 13 s more.
fn a_watch_whose_server_has_vanished_lists_again(machine: &Host, node: &Role) {
    let lists = || node.metric("vpc_watch_lists_total{kind=\"Service\"}");
    let before = lists();
    host::nft(&format!(
        "table ip vanished {{
            set fresh {{ type inet_service; flags dynamic; }}
            chain in {{
                type filter hook input priority 0
                ip saddr {0} tcp dport 6443 tcp flags syn add @fresh {{ tcp sport }}
                ip saddr {0} tcp dport 6443 tcp sport != @fresh drop
            }}
            chain out {{
                type filter hook output priority 0
                ip daddr {0} tcp sport 6443 tcp dport != @fresh drop
            }}
        }}",
        machine.address
    ));
    let started = Instant::now();
    wait::until("a new list", || lists() > before);
    assert!(started.elapsed() < Duration::from_secs(10), "it took {:?}", started.elapsed());
}
