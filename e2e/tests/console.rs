//! Tests `kubectl vpc ui` in a real Chromium, by keyboard. The screenshots stay in `target/tmp/screenshots`.

mod crowd;

use std::{fs::File, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

pub use self::crowd::*;
use crate::harness::{
    api::{NETWORK, POLICY, SERVICE, text},
    browser::{Chromium, chromium_launcher},
    host::Host,
    identity_provider::IdentityProvider,
    lan,
    process::Process,
    sandbox, wait,
    world::{Credential, World},
};

const HOSTILE: &str = r#"<img src=x onerror="document.title='owned'"></a><script>document.title='owned'</script>"#;

struct Console {
    process: Process,
    /// The URL that was printed.
    url: String,
    page: Chromium,
}

impl Console {
    /// Lets the plugin open the browser.
    fn start(world: &World) -> Self {
        let process = Process::start("ui", world.cluster.plugin_command("ui").env("BROWSER", chromium_launcher()));
        let (url, mut page) =
            (process.wait_for_log("http://"), Chromium::attach_in(&File::open("/proc/self/ns/net").unwrap()));
        ["Runtime.enable", "Log.enable"].into_iter().for_each(|method| _ = page.call(method, json!({})));
        let window = json!({"width": 1360, "height": 860, "deviceScaleFactor": 1, "mobile": false});
        page.call("Emulation.setDeviceMetricsOverride", window);
        page.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        page.wait_for("#liveness", "Live");
        Self { process, url, page }
    }

    /// Checks that no script has failed or been injected, and that nothing has come from elsewhere.
    fn assert_sound(&mut self) {
        let elsewhere =
            "performance.getEntriesByType('resource').map(it => it.name).filter(it => !it.startsWith(location.origin))";
        assert_eq!(self.page.evaluate(&format!("JSON.stringify({elsewhere})")), "[]");
        assert_eq!(self.page.texts("main img, main script"), [""; 0]);
        assert_ne!(self.page.evaluate("document.title"), "owned");
        let is_fault = |event: &&Value| {
            event["method"] == "Runtime.exceptionThrown" || event["params"]["entry"]["source"] == "security"
        };
        assert_eq!(Vec::from_iter(self.page.events.iter().filter(is_fault)), [&Value::Null; 0]);
    }
}

fn add_policy(world: &World, name: &str, from: Value, to: Value) {
    let spec = json!({"networkRef": {"name": "acme"}, "from": [{"selector": {"matchLabels": from}}], "to": to});
    world.create(POLICY, name, json!({"spec": spec}));
}

fn add_service(world: &World, name: &str, port: u16) {
    let spec =
        json!({"networkRef": {"name": "acme"}, "selector": {"matchLabels": {"app": name}}, "ports": [{"port": port}]});
    world.create(SERVICE, name, json!({"spec": spec}));
}

pub fn it_shows_a_live_network_offers_a_policy_keeps_names_as_text_and_outlasts_the_api() {
    let (provider, (mut world, _manager, _relay)) = (IdentityProvider::start(), World::running());
    let mut console = Console::start(&world);
    let page = &mut console.page;
    page.wait_for("main", "There is no network yet");
    let acme =
        world.network("acme", json!({"defaultAction": "Deny", "identityProviders": [provider.entry(json!({}))]}));
    page.wait_for("main", "Nobody has joined yet");
    page.activate("nav a", "Flows");
    page.wait_for("main", "Flow logs are off … kubectl patch vpcnetwork acme");
    world.patch(NETWORK, "acme", json!({"spec": {"flowLogs": {"enabled": true}}}));
    page.wait_for("main", "No traffic yet");
    assert_eq!(page.evaluate("location.href"), "http://127.0.0.1:6090/#/acme/flows", "a link holds no secret");

    let [laptop, web, db, intruder] = ["laptop", "web", "db", "intruder"].map(Host::new);
    let _servers = [(&web, 443), (&db, 5432)].map(|(host, port)| {
        lan::tell_source(host, port);
        add_service(&world, &host.name, port);
        world.node(&host.name, "acme", json!({"labels": {"app": host.name}})).join(host, &[])
    });
    add_policy(&world, "developers-to-web", json!({"role": "developer"}), json!([{"service": "web"}]));
    add_policy(&world, "web-to-db", json!({"app": "web"}), json!([{"service": "db"}]));
    let log_in = |host: &Host, user: &str| {
        let token_file =
            sandbox::write(&format!("{}.token", host.name), provider.token(json!({"sub": host.name, "email": user})));
        Credential { token_file, ..acme.clone() }.join(host, &[])
    };
    let _person = log_in(&laptop, "dave@example.com");
    let [to_web, to_db] = [("web", 443), ("db", 5432)].map(|(name, port)| (world.addresses_of(name)[1], port));
    let reaches = |host, to| lan::source_seen(host, to, Duration::from_secs(20)).is_ok();
    wait::until("the policies", || reaches(&laptop, to_web) && reaches(&web, to_db));
    assert!((0..30).all(|_| reaches(&web, to_db)) && reaches(&laptop, to_web) && !reaches(&laptop, to_db));
    page.wait_for("tbody tr", "Denied … dave@example.com … db … 5432/TCP");
    page.wait_for("tbody tr", "Allowed … dave@example.com … 443/TCP … developers-to-web");
    page.wait_for("tbody tr", "Allowed … TunnelNode web … 5432/TCP … web-to-db");
    page.save_screenshot("flows");
    page.activate("nav a", "Map");
    for name in [
        "dave@example.com … 1 machine",
        "web-to-db … 31 connections",
        "Denied",
        "db … 1 endpoint",
        "relay-1 … 3 members",
    ] {
        page.wait_for(".box", name);
    }
    assert_eq!(
        ["traffic", "denied"]
            .map(|style| page.evaluate(&format!("'' + document.querySelectorAll('path.{style}').length"))),
        ["4", "2"]
    );
    page.save_screenshot("map-3");
    let background = "getComputedStyle(document.body).backgroundColor";
    let light = page.evaluate(background);
    page.call("Emulation.setEmulatedMedia", json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}));
    assert_ne!(page.evaluate(background), light);
    page.save_screenshot("map-3-dark");
    page.activate("#theme", "system");
    assert_eq!(page.evaluate(background), light);

    page.activate("nav a", "Can it reach?");
    page.wait_for("h1", "Can this reach that?");
    for (word, key) in [("dave@example.com", "Tab"), ("db", "Tab"), ("5432", "Enter")] {
        page.type_text(word);
        page.press(key);
    }
    let refused = world.cluster.plugin("can-reach dave@example.com db:5432 -o json").expect(1, &[]).json();
    page.wait_for(".verdict", &format!("No … cannot reach … {}", text(&refused["nearMisses"][0]["message"])));
    page.save_screenshot("reach");
    let question = page.evaluate("location.href");
    page.activate("nav a", "Flows");
    page.activate(".segments button", "Denied");
    wait::until("only denials", || page.texts("tbody tr").iter().all(|row| row.contains("Denied")));
    page.activate("tbody button", "Allow");
    page.wait_for("dialog", "kind: VPCPolicy … role: developer … service: db … port: 5432");
    page.save_screenshot("policy");
    let manifest = sandbox::write("offered.yaml", page.evaluate("document.querySelector('dialog pre').textContent"));
    page.press("Escape");
    world.cluster.kubectl(&["apply", "-f", &manifest]);
    wait::until("the offered policy to work", || reaches(&laptop, to_db));
    page.call("Page.navigate", json!({"url": question}));
    page.wait_for(".verdict", "Yes … developer-to-db-");

    add_service(&world, "cache", 6379);
    page.activate("nav a", "Health");
    let why = wait::until_some("the cause", || {
        Some(world.cluster.plugin("why cache -o json").json())
            .filter(|why| why["problems"][0]["reason"] == "NoEndpoints")
    });
    page.wait_for(
        ".finding",
        &format!("cache … NoEndpoints … {}", text(&why["nearMisses"][0]["problems"][0]["message"])),
    );
    page.wait_for(".finding", "leader: … renews its Lease");
    page.save_screenshot("health");
    page.activate("nav a", "Services");
    page.wait_for("tbody tr:first-child", "cache … Failing");
    page.activate("tbody a", "db");
    page.wait_for("main", "db.acme.vpc.internal … Served by … db.db.node … web-to-db … app=web → db … Recent flows");
    page.save_screenshot("service");

    let _intruder = log_in(&intruder, HOSTILE);
    wait::until("the intruder's connection", || reaches(&intruder, to_web));
    page.press("/");
    page.wait_for("h1", "Search");
    page.type_text("<IMG onerror");
    page.wait_for(".heading", "2 results");
    page.activate("tbody a", HOSTILE);
    page.wait_for("h1", HOSTILE);
    page.wait_for("tbody tr", &format!("Allowed … {HOSTILE}"));
    console.assert_sound();
    console.page.activate("nav a", "Map");
    console.page.wait_for(".box", HOSTILE);
    console.page.save_screenshot("hostile");
    console.assert_sound();
    console.page.evaluate(&format!("location.hash = '#/acme/item?kind=person&id=x' + {}", json!(HOSTILE)));
    console.page.wait_for("main", "It is not here now");
    console.page.activate("nav a", "Services");

    world.cluster.stop_api_server();
    console.page.wait_for("#banner", "The Kubernetes API cannot be read");
    console.page.wait_for("tbody tr", "cache");
    console.page.save_screenshot("outage");
    world.cluster.restart_api_server();
    add_service(&world, "later", 80);
    console.page.wait_for("tbody tr", "later");
    console.page.wait_for("#liveness", "Live");
    console.process.signal(Signal::SIGTERM);
    console.page.wait_for("#banner", "The console has stopped");
    console.assert_sound();
}
