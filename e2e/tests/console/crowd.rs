//! Tests the console with a large network, whose members are only Tunnels, and against those who may not use it.

use std::process::Command;

use serde_json::{Value, json};

use super::{Console, HOSTILE, add_policy, add_service};
use crate::harness::{
    api::TUNNEL,
    host::GATEWAY,
    process::{Process, run},
    sandbox, wait,
    world::World,
};

const APPS: [&str; 12] =
    ["web", "api", "worker", "db", "cache", "search", "queue", "billing", "auth", "metrics", "mail", "ci"];
const TEAMS: [&str; 5] = ["platform", "payments", "data", "support", "security"];

/// The first 300 are people's laptops, the next three routers, and the rest pods.
fn tunnel(number: usize) -> (String, Value) {
    let (name, mut labels, identity) = if number < 300 {
        let user = if number == 0 { HOSTILE.to_owned() } else { format!("user-{}@example.com", number % 240) };
        let identity = json!({"kind": "IdentityProvider", "issuer": "company", "user": user});
        (format!("laptop-{number}"), json!({"team": TEAMS[number % 5]}), identity)
    } else if number < 303 {
        (format!("edge-{number}"), json!({}), json!({"kind": "TunnelNode", "issuer": "office"}))
    } else {
        let app = APPS[(number * number / 7 % 40).min(number % APPS.len())];
        (
            format!("{app}-{number}"),
            json!({"app": app, "shard": number.to_string()}),
            json!({"kind": "ServiceAccount", "issuer": "prod/default"}),
        )
    };
    let stamped = json!({"vpc.apoxy.dev/network": "acme", "vpc.apoxy.dev/agent-instance": format!("{number:032x}")});
    json_patch::merge(&mut labels, &stamped);
    let mut spec = json!({"networkRef": {"name": "acme"}, "relayRef": {"name": "absent"}, "identity": identity});
    spec["identity"]["name"] = json!(name);
    let routes = Vec::from_iter((300..303).contains(&number).then(|| format!("10.{}.0.0/16", number - 299)));
    let addresses = [format!("fd00:{number:x}::/96"), format!("198.19.{}.{}/32", 1 + number / 250, 1 + number % 250)];
    let status = json!({"addresses": addresses, "advertisedRoutes": routes, "ready": ![777, 778].contains(&number)});
    (name, json!({"metadata": {"labels": labels}, "spec": spec, "status": status}))
}

pub fn it_stays_readable_at_a_thousand_members_and_keeps_strangers_out() {
    let world = World::start();
    // The Tunnels' relay does not exist, so a long grace period keeps the manager from deleting them.
    let (_manager, _relay) = (world.manager(&["--relay-grace-period=24h"]), world.relay("relay-1", &[]));
    world.network("acme", json!({"defaultAction": "Deny"}));
    world.create_all(TUNNEL, (0..1000).map(tunnel));
    APPS[..8].iter().for_each(|app| add_service(&world, app, 443));
    let services = |names: &[&str]| json!(Vec::from_iter(names.iter().map(|name| json!({"service": name}))));
    add_policy(&world, "support-tools", json!({"team": "support"}), services(&["web"]));
    add_policy(&world, "payments-team", json!({"team": "payments"}), services(&["billing", "web"]));
    add_policy(&world, "data-team", json!({"team": "data"}), services(&["db", "search"]));
    add_policy(&world, "office", json!({"team": "platform"}), json!([{"cidr": "10.0.0.0/8"}]));
    add_policy(&world, "frontend", json!({"app": "web"}), services(&["api", "cache"]));
    add_policy(&world, "backend", json!({"app": "api"}), services(&["db", "queue"]));

    let mut console = Console::start(&world);
    let page = &mut console.page;
    page.wait_for(".heading", "1,000 members");
    wait::until("every service and policy to be ready", || page.texts(".attention li").len() == 2);
    for name in ["app=web … machines", "team=data … 48 people", "10.3.0.0/16"] {
        page.wait_for(".box", name);
    }
    let is_within = "[...document.querySelectorAll('.box')].every(it => it.getBoundingClientRect().height > 40) && document.body.scrollHeight < 1.3 * innerHeight";
    assert!(page.texts(".box").len() <= 32 && page.evaluate(&format!("String({is_within})")) == "true");
    page.save_screenshot("map-1000");
    page.activate(".box", "team=data");
    page.wait_for(".heading", "48 results");
    page.activate("nav a", "Machines");
    page.wait_for("tbody tr:first-child", "NotReady … Failing");
    page.save_screenshot("machines-1000");
    page.press("/");
    page.type_text("shard=999");
    page.wait_for(".heading", "1 result.");
    console.assert_sound();

    let secret = format!("-HAuthorization: Bearer {}", console.url.split_once("token=").unwrap().1);
    let status = |path: &str, flags: &[&str]| {
        let mut curl = Command::new("curl");
        run(curl
            .args(["--disable", "-so", "/dev/null", "-w%{http_code}"])
            .args(flags)
            .arg(format!("http://127.0.0.1:6090/{path}")))
    };
    let refusals: [(&[&str], _); 7] = [
        (&[&secret, "-HHost: localhost:1234"], "200"),
        (&[], "401"),
        (&[&format!("{secret}x")], "401"),
        (&[&secret, "-HHost: 127.0.0.1.example.com:6090"], "403"),
        (&[&secret, "-HOrigin: http://127.0.0.1:8080"], "403"),
        (&[&secret, "-HOrigin: null"], "403"),
        (&[&secret, "-XPOST"], "405"),
    ];
    for (flags, code) in refusals {
        assert_eq!(["api/overview", "api/secret"].map(|path| status(path, flags)), [code; 2], "{flags:?}");
    }
    assert!(std::net::TcpStream::connect((GATEWAY, 6090)).is_err(), "it listens only on loopback");

    // Every user can read the browser's command line, so its token must be of no use to another.
    let script = sandbox::write("noting-browser", "#!/bin/sh\necho \"$1\" >\"$0.url\"\n");
    run(Command::new("chmod").args(["+x", &script]));
    let second = Process::start("ui", world.cluster.plugin_command("ui acme").env("BROWSER", &script));
    let (printed, noted) = (second.wait_for_log("http://"), format!("{script}.url"));
    let opened = wait::until_some("the browser's URL", || {
        std::fs::read_to_string(&noted).ok().filter(|url| url.ends_with("#/acme/map\n"))
    });
    let (origin, ticket) = opened.split('#').next().unwrap().split_once("/?token=").unwrap();
    let redeem = |user: &[&str], path: &str| {
        let request =
            ["curl", "--disable", "-s", &format!("-HAuthorization: Bearer {ticket}"), &format!("{origin}/api/{path}")]
                .map(str::to_owned);
        run(Command::new("setpriv").args(user).args(request))
    };
    assert!(!printed.contains(ticket) && !origin.ends_with(":6090") && redeem(&[], "overview").contains("error"));
    // Without root, the sandbox has only one user.
    if std::fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295") {
        assert!(redeem(&["--reuid=65534"], "secret").contains("error"));
    }
    assert_eq!([(); 2].map(|()| redeem(&[], "secret").contains(r#""secret":"#)), [true, false]);

    console.page.evaluate("localStorage.clear()");
    console.page.wait_for("main", "Start your console to see this page");
    console.page.call("Page.navigate", json!({"url": console.url}));
    console.page.wait_for(".heading", "1,000 members");
}
