//! Tests the agent on its host.

use std::{fs, process::Command};

use hickory_proto::rr::RecordType;
use serde_json::json;

use crate::harness::{
    api::{CLAIM, SECRET, TUNNEL},
    host::{self, Host},
    member::Member,
    process::{Process, try_run},
    sandbox::{self, scratch},
    traffic::{self, Over, dns_query, outcome},
    wait,
    world::{Credential, DATAPLANE, World, secret_text},
};

pub fn its_address_lasts_as_long_as_its_key_and_it_leaves_nothing_behind() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&["--claim-quarantine=1s"]), world.relay("relay-1", &[]));
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    let host_state = || (host.ip("-brief link").lines().count(), host.ip("route show table all").contains("vpc"));
    let before = host_state();
    let run_once = |stop: fn(&mut Process)| {
        let mut agent = red.start_agent(&host, &[]).ready();
        let addresses = world.addresses_of("a");
        assert!(addresses.iter().all(|address| host.tunnel_addresses().contains(address)));
        stop(&mut agent.process);
        wait::until_eq(before, host_state);
        wait::until_eq(0, || world.list(TUNNEL, "").len());
        addresses
    };
    let first = run_once(Process::terminate);
    assert_eq!(run_once(Process::kill), first);
    wait::until_eq(["network-1"], || world.names(CLAIM, ""));
    assert_eq!(run_once(Process::terminate), first);
    assert_eq!(host.resolv_conf(), "");

    let key = fs::read(scratch().join("state-a/private.key")).unwrap();
    fs::remove_dir_all(scratch().join("state-a")).unwrap();
    run_once(Process::terminate);
    assert_ne!(fs::read(scratch().join("state-a/private.key")).unwrap(), key);

    // A second claim for one member can appear when two relays admit a new key at the same time.
    let _agent = red.join(&host, &[]);
    let claims =
        wait::until_some("one member's claim", || Some(world.names(CLAIM, "")).filter(|names| names.len() == 2));
    let mut spec = world.get(CLAIM, &claims[1])["spec"].take();
    spec["index"] = json!(100_000);
    world.create(CLAIM, "network-1-index-100000", json!({"spec": spec}));
    wait::until_eq(claims, || world.names(CLAIM, ""));
}

pub fn a_wrong_token_network_or_certificate_is_one_line_and_it_keeps_trying() {
    let (world, _manager, relay) = World::running();
    let red = world.network("red", json!({}));
    let stranger = rcgen::generate_simple_self_signed(["relay.vpc.internal".to_owned()]).unwrap().cert.pem();
    let cases = [
        (
            Credential { token_file: sandbox::write("wrong.token", "wrong"), ..red.clone() },
            "BadCredential",
            "the token is not the current one of network red: check --network",
        ),
        (
            Credential { network: "blue".into(), ..red.clone() },
            "UnknownNetwork",
            "network blue: check --network and that the network exists",
        ),
        (
            Credential { ca_file: sandbox::write("wrong.crt", stranger), ..red.clone() },
            "HandshakeFailed",
            "its certificate is not trusted: --ca-file must hold",
        ),
    ];
    // Once this join succeeds, the relay knows the network.
    Member::up(&red, "witness", 1);
    let hosts = ["a", "b", "c"].map(Host::new);
    let agents: Vec<_> =
        cases.iter().zip(&hosts).map(|((credential, ..), host)| credential.start_agent(host, &[])).collect();
    for (agent, (_, result, line)) in agents.iter().zip(cases) {
        relay.wait_for_metric(&format!(r#"vpc_relay_joins_total{{result="{result}"}}"#), 4);
        agent.process.wait_for_log(line);
        assert_eq!(agent.process.log().lines().count(), 1, "{}", agent.process.log());
        assert!(agent.probe("/readyz").starts_with("503 ") && agent.probe("/readyz").contains(line));
    }

    // The files get a byte order mark and CRLF line endings, as when Windows saves them.
    sandbox::write("wrong.token", format!("\u{feff} {}\t\r\n\r\n", red.token));
    sandbox::write("wrong.crt", format!("\u{feff}\r\n  {}", red.ca.replace('\n', " \r\n  ")));
    for name in ["a", "c"] {
        world.tunnel_of(name);
    }
}

pub fn a_problem_on_its_host_ends_it_with_one_line() {
    host::make_bridge();
    let host = Host::new("a");
    let ca = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    let (token_file, ca_file) = (sandbox::write("token", "token"), sandbox::write("ca.crt", &ca));
    let good = Credential { network: "red".into(), token: String::new(), ca, token_file, ca_file };
    let fails_with = |command: &mut Command, words: &str| {
        let mut agent = Process::start("agent", command);
        assert_eq!(agent.exit_status().code(), Some(1));
        assert!(agent.log().lines().count() == 1 && agent.log().contains(words), "{}", agent.log());
    };
    let with_token =
        |token_file: &str| Credential { token_file: token_file.into(), ..good.clone() }.agent_command(&host);
    fails_with(&mut with_token("/nowhere"), "cannot use --token-file /nowhere (No such file");
    fails_with(&mut with_token(&sandbox::write("empty", "\n")), "it is empty");
    fails_with(&mut with_token(&good.ca_file), "it holds more than one word");
    fails_with(&mut with_token("/dev/zero"), "larger than 1 MiB");
    fails_with(
        &mut Credential { ca_file: good.token_file.clone(), ..good.clone() }.agent_command(&host),
        "it holds no PEM certificate",
    );
    fails_with(good.agent_command(&host).arg("--label=vpc.apoxy.dev/network=blue"), "only relays may set");

    let mut powerless = host.command("setpriv");
    powerless.args(["--bounding-set=-net_admin", DATAPLANE, "agent", "--network=red", "--relay=192.0.2.1:6081"]);
    fails_with(
        powerless.args(["--token-file", &good.token_file, "--ca-file", &good.ca_file]),
        "needs the NET_ADMIN capability: run as root",
    );

    let mut first = good.start_agent(&host, &[]);
    first.process.wait_for_log("check --relay, and that the relay runs");
    fails_with(&mut good.agent_command(&host), "another agent uses the state directory");
    host.ip("link delete vpc0");
    first.process.wait_for_log("the device vpc0 was deleted, and is made again");
    wait::until("the device", || host.ip("link").contains("vpc0"));
    first.process.terminate();

    let mut command = good.agent_command(&host);
    command
        .envs(["VPC_LABEL", "VPC_ROUTE", "VPC_THREADS", "VPC_LOG_LEVEL", "VPC_ACCEPT_ROUTES"].map(|name| (name, "")));
    command.envs([("VPC_EDIT_RESOLV_CONF", "false"), ("VPC_NO_MASQUERADE", "0"), ("VPC_USERSPACE", "1")]);
    let agent = Process::start("agent", &mut command);
    agent.wait_for_log("check --relay, and that the relay runs");
    assert!(!host.ip("link").contains("vpc0"));
    for (name, value, complaint) in [
        ("VPC_LABEL", "app", "(VPC_LABEL sets --label)"),
        ("VPC_ACCEPT_ROUTES", "maybe", "(VPC_ACCEPT_ROUTES sets --accept-routes)"),
        ("VPC_EDIT_RESOLV_CONF", "true", "VPC_EDIT_RESOLV_CONF sets --edit-resolv-conf"),
        ("VPC_ROUTE", "10.1.0.0/24", "(VPC_ROUTE sets --route)"),
        ("VPC_LOG_LEVEL", "loud", "(VPC_LOG_LEVEL sets --log-level)"),
    ] {
        let error = try_run(good.agent_command(&host).arg("--userspace").env(name, value)).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

pub fn it_leaves_out_a_family_that_overlaps_its_host_or_is_turned_off() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let [overlapping, old, server] = ["overlapping", "old", "server"].map(Host::new);
    overlapping.ip("address add 198.19.7.1/24 dev eth0");
    old.set("ipv6/conf/default/disable_ipv6", "1");
    let agents = [&overlapping, &old, &server].map(|host| red.join(host, &[]));
    agents[0]
        .process
        .wait_for_log("running IPv6-only: the network's range 198.19.0.0/16 overlaps this host's route 198.19.7.0/24");
    agents[1].process.wait_for_log("running IPv4-only");
    let families = |name| world.addresses_of(name).iter().map(|address| address.is_ipv4()).collect::<Vec<_>>();
    assert_eq!(["overlapping", "old", "server"].map(families), [vec![false], vec![true], vec![false, true]]);
    assert!(!overlapping.ip("-4 route").contains("vpc0"));

    traffic::serve_pages(&server);
    for host in [&overlapping, &old] {
        assert_eq!(host.fetch("http://server.member.red.vpc.internal/").unwrap(), "hello from server\n");
    }
    let dns = "[fd61:706f:7879:0:100:1::]:53";
    assert_eq!(
        outcome(&dns_query(&overlapping, dns, Over::Udp, "server.member.red.vpc.internal", RecordType::A)),
        Ok(vec![])
    );
}

pub fn it_stores_a_new_ca_and_trusts_it_after_a_restart() {
    let (world, _manager, _relay) = World::running();
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    let mut agent = red.join(&host, &[]);
    world.delete(SECRET, "vpc-ca");
    wait::until("the agent to store the new CA", || scratch().join("state-a/trust.json").exists());
    wait::until("the new CA to be published", || {
        secret_text(&world.get(SECRET, "vpc-network-red"), "ca.crt") != red.ca
    });
    agent.process.terminate();
    red.join(&host, &[]);
    let newcomer = Host::new("newcomer");
    red.start_agent(&newcomer, &[]).process.wait_for_log("its certificate is not trusted");
}
