//! Tests `kubectl vpc` on a healthy cluster.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    api::{NETWORK, NODE, POLICY, RELAY, SERVICE, TUNNEL, items, text},
    host::Host,
    plugin::{PLUGIN, path_with_programs},
    process::{Process, run},
    sandbox::{self, scratch},
    traffic, wait,
    world::{Credential, Role, World, http_get},
};

pub fn each_command_does_its_job_on_a_working_cluster() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}});
    world.create(SERVICE, "web", json!({"spec": spec}));
    world.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed");
    let watch = Process::start("watch", &mut world.cluster.plugin_command("status red --watch"));
    watch.wait_for_log("0 endpoints  NoEndpoints: no connected member matches the selector");

    let [server, client] = ["server", "client"].map(Host::new);
    traffic::serve_pages(&server);
    let server_agent = join_gives_a_command_that_works_and_holds_no_secret(&world, &server);
    let client_agent = red.join(&client, &["--label=app=client"]);
    watch.wait_for_log("✓ web  web.red.vpc.internal  1 endpoint");
    drop(watch);

    status_and_graph_show_the_network(&world);
    kubectls_flags_colour_and_completions_work(&world);
    world.cluster.plugin("why web").expect(0, &["✓ server.shop.node", "client.member … WrongLabel"]);
    world.cluster.plugin("doctor").expect(0, &["answers over TCP", "answers over UDP", "leads", "0 failures"]);
    connect_joins_and_cleans_up(&world);
    can_reach_agrees_with_the_packets(&world, &client);
    rotate_and_revoke_end_access(&world, &red, &client_agent, &server_agent);
}

fn join_gives_a_command_that_works_and_holds_no_secret(world: &World, host: &Host) -> Process {
    let joined =
        world.cluster.plugin("join red --name shop --label app=web --route 10.1.0.0/16 --ttl 2h --expires-in 720h");
    let joined =
        joined.expect(0, &["admits 1 machine to network red until", "scp -rp ./shop", "for the first time before 2"]);
    let mut spec = world.get(NODE, "shop")["spec"].take();
    assert!(spec.as_object_mut().unwrap().remove("expiresAt").is_some());
    let bounds = json!({
        "networkRef": {"name": "red"}, "labels": {"app": "web"}, "allowedRoutes": ["10.1.0.0/16"],
        "maxAgents": 1, "ttlAfterDisconnect": "2h",
    });
    assert_eq!(spec, bounds);
    let token = scratch().join("shop/token");
    assert_eq!(fs::metadata(&token).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!format!("{joined:?}").contains(fs::read_to_string(token).unwrap().trim()));

    world.cluster.plugin("join red --name shop --dir other").expect(2, &["shop exists already"]);
    assert!(!scratch().join("other/shop").exists());
    world.cluster.plugin("join blue").expect(2, &["there is no VPCNetwork blue"]);
    world.cluster.plugin("join red --label vpc.apoxy.dev/role=gateway").expect(2, &["only relays may set"]);

    let line = joined.output.lines().find_map(|line| line.trim().strip_prefix("sudo ")).unwrap();
    let mut shell = host.command("sh");
    shell
        .env("PATH", path_with_programs())
        .env("VPC_NAME", &host.name)
        .env("VPC_STATE_DIR", scratch().join("state-shop"));
    let agent = Process::start("joined", shell.args(["-c", &format!(r#"cd "$0" && exec {line}"#)]).arg(scratch()));
    agent.wait_for_log("joined network red");
    agent
}

fn status_and_graph_show_the_network(world: &World) {
    let address = world.addresses_of("client")[1].to_string();
    world.cluster.plugin("status").expect(
        0,
        &[
            "✓ network red … /72, 198.19.0.0/16",
            &format!("✓ client.member … {address} … app=client … via relay-1"),
            "✓ server.shop.node … routes 10.1.0.0/16",
            "shop  1 agent  until",
            "✓ relay-1  192.0.2.1:6081  2 members",
        ],
    );
    world.cluster.plugin("status blue").expect(2, &["there is no VPCNetwork blue"]);
    let status = world.cluster.plugin("status red -o json").json();
    assert_eq!(status["networks"][0]["members"][0]["addresses"][1], address);
    let yaml: Value = serde_saphyr::from_str(&world.cluster.plugin("-o yaml status red").output).unwrap();
    assert_eq!(yaml["networks"][0]["members"], status["networks"][0]["members"]);

    world.cluster.plugin("graph").expect(0, &["flowchart LR", "service web<br>web.red.vpc.internal", "-->|selects|"]);
    world.cluster.plugin("graph red --format dot").expect(0, &["digraph", r"client.member\napp=client"]);
    let graph = world.cluster.plugin("graph -o json").json();
    let name = |id: &Value| text(&graph["nodes"][id.as_u64().unwrap() as usize]["name"]);
    let edges = items(&graph["edges"])
        .iter()
        .map(|edge| format!("{} {} {}", name(&edge["from"]), text(&edge["relation"]), name(&edge["to"])));
    let expected = [
        "client.member via relay-1",
        "server.shop.node via relay-1",
        "server.shop.node routes 10.1.0.0/16",
        "web selects server.shop.node",
    ];
    assert_eq!(edges.collect::<Vec<_>>(), expected);
}

fn kubectls_flags_colour_and_completions_work(world: &World) {
    let mut config: Value = serde_json::from_str(&fs::read_to_string(&world.cluster.kubeconfig).unwrap()).unwrap();
    config["current-context"] = json!("gone");
    let file = sandbox::write("other.kubeconfig", config.to_string());
    world.cluster.plugin(&format!("status --kubeconfig {file}")).expect(2, &["no access to Kubernetes … gone"]);
    let piped = world.cluster.plugin(&format!("status --kubeconfig {file} --context e2e")).expect(0, &["network red"]);

    let on_terminal = |no_color| {
        let mut script = Command::new("script");
        script.envs([
            ("KUBECONFIG", world.cluster.kubeconfig.as_str()),
            ("TERM", "xterm"),
            ("SHELL", "/bin/sh"),
            ("NO_COLOR", no_color),
        ]);
        run(script.env("PATH", path_with_programs()).args([
            "--quiet",
            "--return",
            "--command",
            "kubectl-vpc status",
            "/dev/null",
        ]))
    };
    assert_eq!(
        [piped.output, on_terminal(""), on_terminal("1")].map(|shown| shown.contains('\x1b')),
        [false, true, false]
    );

    symlink(PLUGIN, scratch().join("kubectl_complete-vpc")).unwrap();
    for (words, expected) in
        [(&["wh"][..], "why\n:4\n"), (&["why", ""], "web\n:4\n"), (&["status", "--output=y"], "yaml\n:4\n")]
    {
        let mut kubectl = world.cluster.kubectl_command(&[&["__complete", "vpc"], words].concat());
        assert_eq!(run(kubectl.env("PATH", path_with_programs())), expected);
    }
    let script = sandbox::write("completion.bash", world.cluster.plugin("completion bash").output);
    let ask = r#"source "$0"; COMP_WORDS=(kubectl-vpc can-reach --net); COMP_CWORD=2
        $(complete -p kubectl-vpc | sed 's/.*-F \([^ ]*\).*/\1/') kubectl-vpc --net can-reach; echo "${COMPREPLY[*]}""#;
    assert_eq!(run(Command::new("bash").args(["-c", ask, &script])), "--network\n");
}

fn connect_joins_and_cleans_up(world: &World) {
    let is_clean = || world.names(NODE, "") == ["shop"] && fs::read_dir(scratch().join("visits")).unwrap().count() == 0;
    let line = "connect red --state-dir visits --userspace --forward 8080=web.red.vpc.internal:80 --label app=laptop -- --name laptop";
    let mut connect = Process::start("connect", &mut world.cluster.plugin_command(line));
    wait::until_eq(Some("200 hello from server\n".to_owned()), || http_get("127.0.0.1:8080", "/"));
    assert_eq!(world.tunnel_of("laptop")["metadata"]["labels"]["app"], "laptop");
    connect.signal(Signal::SIGINT);
    assert!(connect.exit_status().success(), "{}", connect.log());
    wait::until("no trace of the visit", || is_clean() && world.list(TUNNEL, "app=laptop").is_empty());

    world
        .cluster
        .plugin("connect red --state-dir visits -- --no-such-flag")
        .expect(2, &["--no-such-flag", "the agent has ended"]);
    wait::until("no trace of the attempt", is_clean);
}

fn can_reach_agrees_with_the_packets(world: &World, client: &Host) {
    let url = format!("http://{}/", world.addresses_of("server")[1]);
    let agree = |code, reason| {
        wait::until_eq(code == 0, || client.fetch(&url).is_ok());
        world
            .cluster
            .plugin("can-reach client web:80")
            .expect(code, &["client.member … service web on 80/TCP", reason]);
    };
    agree(0, "allows everything");
    world.patch(
        NETWORK,
        "red",
        json!({"spec": {"defaultAction": "Deny", "networkToken": {"allowedLabels": {"app": ["client"]}}}}),
    );
    agree(1, "no VPCPolicy allows this");
    let to = json!([{"service": "web", "ports": [{"port": 80}]}, {"cidr": "10.1.2.0/24"}]);
    let spec =
        json!({"networkRef": {"name": "red"}, "from": [{"selector": {"matchLabels": {"app": "client"}}}], "to": to});
    world.create(POLICY, "clients", json!({"spec": spec}));
    agree(0, "VPCPolicy clients allows it");
    world
        .cluster
        .plugin("can-reach client shop.node:22")
        .expect(1, &["no: client.member cannot reach server.shop.node"]);
    world.cluster.plugin("can-reach client 10.1.2.3:53/udp").expect(0, &["10.1.0.0/16 is routed by server.shop.node"]);
    assert_eq!(world.cluster.plugin("can-reach client web:80 -o json").json()["policies"], json!(["clients"]));
    world.cluster.plugin("can-reach nobody web:80").expect(2, &["no device or connected member is named nobody"]);
    world.cluster.plugin("graph").expect(0, &["policy clients", "-->|allows|"]);
    world.cluster.plugin("status").expect(0, &["denies by default", "clients"]);
}

fn rotate_and_revoke_end_access(world: &World, old: &Credential, by_token: &Role, by_node: &Process) {
    let rotated = world
        .cluster
        .plugin("rotate red")
        .expect(0, &["Secret vpc-system/vpc-network-red", "1 member disconnected", "client.member"]);
    by_token.process.wait_for_log("revoked");
    let new = world.credential("red");
    assert!(new.token != old.token && !rotated.output.contains(&new.token));
    assert!(by_node.lines_with("lost relay").is_empty());

    world.cluster.plugin("revoke shop").expect(0, &["TunnelNode shop is revoked", "server.shop.node"]);
    assert!(!world.exists(NODE, "shop"));
    by_node.wait_for_log("lost relay");
    world.cluster.plugin("revoke shop").expect(2, &["there is no TunnelNode shop"]);
}
