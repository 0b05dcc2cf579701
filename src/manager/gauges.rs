//! Metrics that are computed from the caches at each scrape, so every replica has them and they cannot drift.

use kube::ResourceExt;
use prometheus::IntGaugeVec;
use vpc_api::condition::{
    self, Conditioned, NO_GATEWAY, NOT_LISTENING, NOT_ON_NETWORK, PARTLY_LISTENING, PROVIDER_UNREACHABLE,
    PROVIDER_UNUSABLE, READY,
};
use vpc_auth::certificates;
use vpc_k8s::{
    cache::Cache,
    objects::{Kind, Readable},
    secrets::{self, AUTHORITY, CA_CERT, Owner, RELAY_CERTIFICATE, TLS_CERT, WEBHOOK_CERTIFICATE, XDS_CERTIFICATE},
};
use vpc_runtime::metrics::Metrics;

use super::{authority, caches::Caches, credential::token_in};

pub fn export(metrics: &Metrics, caches: Caches) {
    let objects = metrics.gauges("objects", "Objects, by their Ready condition.", &["kind", "state"]);
    let addresses = metrics.gauges("network_ipv4_addresses", "A network's IPv4 addresses.", &["network", "state"]);
    let certificates =
        metrics.gauges("certificate_expiry_timestamp_seconds", "When a certificate expires.", &["certificate"]);
    let credentials = metrics.gauges("credential_expiry_timestamp_seconds", "When the first token expires.", &["kind"]);
    let failing = metrics.gauges("objects_failing", "Objects with a condition of this reason.", &["kind", "reason"]);
    metrics.on_scrape(move || {
        count_reasons(&failing, &caches.services, &[NO_GATEWAY, NOT_LISTENING, PARTLY_LISTENING]);
        count_reasons(&failing, &caches.networks, &[PROVIDER_UNREACHABLE, PROVIDER_UNUSABLE]);
        count_reasons(&failing, &caches.proxies, &[NOT_ON_NETWORK]);
        [&addresses, &certificates, &credentials].into_iter().for_each(IntGaugeVec::reset);
        count_states(&objects, &caches.networks);
        count_states(&objects, &caches.services);
        count_states(&objects, &caches.policies);
        count_states(&objects, &caches.relays);
        count_states(&objects, &caches.tunnel_nodes);
        count_states(&objects, &caches.proxies);
        count_states(&objects, &caches.devices);
        count_reasons(&failing, &caches.devices, &[NO_GATEWAY]);
        count_addresses(&addresses, &caches);
        let stored = [
            ("ca", AUTHORITY, CA_CERT),
            ("relay", RELAY_CERTIFICATE, TLS_CERT),
            ("xds", XDS_CERTIFICATE, TLS_CERT),
            ("webhook", WEBHOOK_CERTIFICATE, TLS_CERT),
        ];
        for (label, name, key) in stored {
            if let Some(expiry) =
                caches.secrets.get(name).and_then(|secret| certificates::expiry(&secrets::text(&secret, key)?))
            {
                certificates.with_label_values(&[label]).set(expiry);
            }
        }
        if let Some(expiry) = first_token_expiry(&caches) {
            credentials.with_label_values(&["TunnelNode"]).set(expiry);
        }
    });
}

fn count_states<K: Kind + Conditioned>(gauges: &IntGaugeVec, cache: &Cache<K>) {
    let objects = cache.all();
    let is_ready = |object: &K| condition::find(object.conditions(), READY).is_some_and(|ready| ready.holds());
    let ready = objects.iter().filter(|object| object.readable().is_some_and(is_ready)).count();
    for (state, count) in [("ready", ready), ("not_ready", objects.len() - ready)] {
        gauges.with_label_values(&[K::kind(&()).as_ref(), state]).set(count as i64);
    }
}

fn count_reasons<K: Kind + Conditioned>(gauges: &IntGaugeVec, cache: &Cache<K>, reasons: &[&str]) {
    let objects = cache.all();
    for reason in reasons {
        let has_it = |object: &K| object.conditions().iter().any(|condition| condition.reason == *reason);
        let count = objects.iter().filter(|object| object.readable().is_some_and(has_it)).count();
        gauges.with_label_values(&[K::kind(&()).as_ref(), reason]).set(count as i64);
    }
}

fn count_addresses(gauges: &IntGaugeVec, caches: &Caches) {
    for network in caches.networks.all().iter().filter_map(|network| network.readable()) {
        if let Some(ranges) = network.ranges() {
            let claimed = caches.claims.dual_stack_count(ranges);
            for (state, count) in [("claimed", claimed), ("free", ranges.dual_stack_indexes().len() - claimed)] {
                gauges.with_label_values(&[network.name_any().as_str(), state]).set(count as i64);
            }
        }
    }
}

/// Returns the earliest expiry time of any TunnelNode's token. A token that does not verify counts as expired.
fn first_token_expiry(caches: &Caches) -> Option<i64> {
    let jwks = authority::keyring(&caches.secrets)?.jwks().ok()?;
    let secrets = caches
        .tunnel_nodes
        .all()
        .into_iter()
        .filter_map(|node| caches.secrets.get(&Owner::TunnelNode.secret_name(&node.name_any())));
    secrets
        .map(|secret| token_in(&secret).and_then(|token| jwks.verify(&token, 0).ok()).map_or(0, |claims| claims.exp))
        .min()
}
