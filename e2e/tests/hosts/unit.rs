//! Tests the shipped systemd unit under a real systemd.

use serde_json::json;

use crate::harness::{
    host::{GATEWAY, Host},
    internet::GLANCE,
    lan::{self, Lan},
    pods::{cgroups, isolation::require_root},
    process::{Process, run},
    sandbox::{repository, scratch, tool},
    software::DOCKER_RULES,
    wait,
    world::{DATAPLANE, RELAY_ADDRESS, World},
};

/// A script that boots systemd as a container's first process, with only the agent to start and with no access to the
/// machine's devices and settings.
const BOOT: &str = r#"
    mount --bind /proc/sys/net /proc/sys/net; mount --rbind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys
    mount -o remount,bind,ro /sys
    mkdir /run/dev; mount -t tmpfs -o mode=755 tmpfs /run/dev; mkdir /run/dev/net
    for node in null zero full random urandom net/tun; do cp -a /dev/$node /run/dev/$node; done
    mount --bind /run/dev /dev;
    exec env -i container=other SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none \
        SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none "$1" --system --log-target=console --unit=vpc-agent@red.service"#;

pub fn the_shipped_unit_runs_a_router_beside_docker_and_resolves_names() {
    require_root();
    cgroups::confine();
    let (world, _manager, _relay) = World::running();
    let (red, [router, client]) = (world.network("red", json!({})), ["router", "client"].map(Host::new));
    let office = Lan::new(1, &[&router]);
    router.own_file_system();
    router.install("ufw");
    let (unit, log) = (repository().join("deploy/systemd/vpc-agent@.service"), "/run/agent.log");
    router.shell(&format!(
        "ln -sf xtables-legacy-multi /usr/sbin/iptables; echo nameserver {GATEWAY} >/etc/resolv.conf
         mkdir -p /run/units/vpc-agent@.service.d /etc/vpc-operator/networks/red /usr/local/bin; cp {unit} /run/units/
         for name in sysinit basic; do echo [Unit] >/run/units/$name.target; done
         printf '[Service]\\nStandardOutput=append:{log}\\n' >/run/units/vpc-agent@.service.d/log.conf
         touch /usr/local/bin/vpc-dataplane; mount --bind {DATAPLANE} /usr/local/bin/vpc-dataplane
         cd /etc/vpc-operator/networks/red; cp {token} token; cp {ca} ca.crt; touch {shown} {log}; mount --bind {shown} {log}
         printf 'VPC_RELAY={RELAY_ADDRESS}\\r\\nVPC_NAME=router\\nVPC_LABEL=\\nVPC_ROUTE={ranges}\\n' >agent.env",
        unit = unit.display(),
        token = red.token_file,
        ca = red.ca_file,
        ranges = office.ranges(),
        shown = scratch().join("unit.log").display(),
    ));
    DOCKER_RULES.into_iter().for_each(|rule| drop(router.shell(&format!("/usr/sbin/iptables {rule}"))));
    let mut boot = router.command("unshare");
    boot.args([
        "--pid",
        "--uts",
        "--ipc",
        "--mount",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-ec",
        BOOT,
        "sh",
    ]);
    let systemd = Process::start("systemd", boot.arg(std::fs::canonicalize(tool("systemd")).unwrap()));
    let _client = red.join(&client, &["--accept-routes"]);
    let reaches_office = || {
        for (server, beside) in office.addresses(100).into_iter().zip(office.addresses(1)) {
            wait::until_eq(Ok(beside), || lan::source_seen(&client, (server, 80), GLANCE));
        }
    };
    reaches_office();
    wait::until_eq(Some(world.addresses_of("client")[1]), || router.look_up("client.member.red.vpc.internal"));
    wait::until("the stub's line", || router.resolv_conf().contains("127.0.0.154"));

    let first = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", systemd.id())).unwrap();
    let systemctl = |verb| {
        run(std::process::Command::new("nsenter").args([
            "--all",
            "--target",
            first.trim(),
            "systemctl",
            verb,
            "vpc-agent@red",
        ]))
    };
    systemctl("restart");
    reaches_office();
    systemctl("stop");
    assert_eq!(router.resolv_conf(), format!("nameserver {GATEWAY}\n"));
    assert_eq!(router.shell("cat /proc/sys/net/ipv4/ip_forward; nft list tables"), "0\n");
    assert!(!router.shell("/usr/sbin/iptables -S").contains("vpc"));
}
