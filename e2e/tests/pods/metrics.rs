//! Tests a real Prometheus with the shipped scrape configuration and alerts.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};

use crate::harness::{api::text, pods::Pods, prometheus::Prometheus, sandbox::repository, wait};

/// These metrics exist only where there are devices.
const OF_DEVICES: &str = "vpc_device_";

pub fn every_role_is_scraped_and_every_named_metric_exists(pods: &Pods) {
    // The expiry metric exists only if there is a TunnelNode.
    pods.node("scraped", "demo", json!({}));
    let expected = [
        (r#"sum(up{job="vpc-manager"})"#, "2"),
        (r#"sum(up{job="vpc-node"})"#, "1"),
        ("sum(vpc_manager_leader)", "1"),
        (r#"sum(vpc_relay_peers{job="vpc-relay",state="connected"})"#, "2"),
        (r#"sum(vpc_agent_connected{job="vpc-agent",network="demo"})"#, "5"),
        ("min(up)", "1"),
        (r#"count(ALERTS{alertname="VPCAgentDisconnected",pod="stranger"})"#, "1"),
    ];
    assert!(check(pods, &expected, |name| !name.starts_with(OF_DEVICES)) > 30);
}

pub fn devices_are_scraped(pods: &Pods) {
    let expected = [
        (r#"sum(up{job="vpc-device-gateway"})"#, "2"),
        ("sum(vpc_device_gateway_sessions)", "1"),
        (r#"count(time() - max(vpc_device_last_handshake_timestamp_seconds{device="phone"}) < 180)"#, "1"),
        (r#"count(sum by (direction) (vpc_device_bytes_total{network="red",device="phone"}) > 8e6)"#, "2"),
        (r#"absent(ALERTS{job="vpc-device-gateway"})"#, "1"),
    ];
    assert!(check(pods, &expected, |name| name.starts_with(OF_DEVICES)) > 3);
}

/// Waits for the expressions' values, and for the named metrics that are `wanted`. Returns how many those are.
fn check(pods: &Pods, expected: &[(&str, &str)], wanted: fn(&String) -> bool) -> usize {
    let files = repository().join("charts/vpc-operator/files");
    let mut config: Value =
        serde_saphyr::from_str(&fs::read_to_string(files.join("scrape-config.yaml")).unwrap()).unwrap();
    config["global"].take();
    for job in config["scrape_configs"].as_array_mut().unwrap() {
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = json!(pods.cluster.kubeconfig);
    }
    let prometheus = Prometheus::start(config, &[&files.join("alerts.yaml")]);
    let value = |expression: &str| prometheus.query(expression).first().map(|sample| text(&sample["value"][1]));
    for (expression, expected) in expected {
        wait::until_eq(Some((*expected).to_owned()), || value(expression));
    }

    let named = Vec::from_iter(named_metrics(&files).into_iter().filter(wanted));
    let exists = |name: &&String| value(&format!("{name} or {name}_count")).is_some();
    wait::until_eq(Vec::<&String>::new(), || named.iter().filter(|name| !exists(name)).collect::<Vec<_>>());
    named.len()
}

/// Returns the metric names that appear in the files of `folder` and in the manual.
fn named_metrics(folder: &Path) -> BTreeSet<String> {
    let paths =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).chain(crate::tests::documents::pages());
    let texts: Vec<_> = paths.map(|path| fs::read_to_string(path).unwrap()).collect();
    let words = texts.iter().flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    // A word that ends in `_` is a prefix, not a metric name.
    let is_metric =
        |word: &&str| ["vpc_", "process_"].iter().any(|prefix| word.starts_with(prefix)) && !word.ends_with('_');
    words.filter(is_metric).map(str::to_owned).collect()
}
