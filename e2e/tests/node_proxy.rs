//! Tests `vpc-dataplane node` as the proxy for Kubernetes Services.

mod flows;
mod health;
mod rebuild;
mod resilience;
mod traffic;

use serde_json::{Value, json};

pub use self::{flows::*, health::*, rebuild::*, resilience::*, traffic::*};
use crate::harness::{
    probe::Transport,
    site::{CLUSTER_IPS, Family, Site, Who},
    wait,
};

fn ready(who: Who) -> (Who, Value) {
    (who, json!({}))
}

fn draining(who: Who) -> (Who, Value) {
    (who, json!({"conditions": {"ready": false, "serving": true, "terminating": true}}))
}

/// Waits until several new connections in a row, from a pod to a cluster IP, end as `expected`. One that opens just
/// before the rules are written reaches the host that answers untranslated packets, and is then reset.
#[track_caller]
fn wait_for_service(site: &Site, family: Family, number: u8, expected: &str) {
    let glance = || site.glance(Who::Pod, Transport::Tcp, (CLUSTER_IPS.at(family, number), 80)).who();
    wait::until_eq([expected; 16], || [(); 16].map(|()| glance()));
}
