//! Detects Cilium's eBPF host routing, with which pods' packets bypass netfilter and so all of `vpc-node`'s rules.
//!
//! The setting is read from Cilium's ConfigMap, because a node reveals it only to a process that may control Cilium's
//! agent.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::{Resource, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use vpc_api::condition::{self, Condition, REACHABLE_FROM_PODS};
use vpc_k8s::{
    Cluster,
    cache::Cache,
    cache_task,
    objects::{Readable, Result, key_of},
};
use vpc_runtime::tasks::Tasks;

const CONFIGURATION: &str = "cilium-config";
const LEGACY_ROUTING: &str = "enable-host-legacy-routing";
const REPLACEMENT: &str = "kube-proxy-replacement";
const BPF_MASQUERADE: &str = "enable-bpf-masquerade";
const MASQUERADE: [(&str, &str); 2] =
    [("enable-ipv4", "enable-ipv4-masquerade"), ("enable-ipv6", "enable-ipv6-masquerade")];

#[derive(Clone)]
pub struct Cilium(pub Arc<Cache<ConfigMap>>);

impl Cilium {
    pub async fn start(cluster: &Cluster, tasks: &mut Tasks) -> Self {
        Self(cluster.across().watch().named(CONFIGURATION).trimmed(trim).start(cluster, tasks).await)
    }

    /// Returns the condition for a VPCService with `spec.publish`, if Cilium bypasses netfilter.
    pub fn for_published(&self) -> Option<Condition> {
        self.obstacle("pods cannot reach the published Service, but for those with hostNetwork")
    }

    /// Keeps the `ReachableFromPods` condition up to date on the DaemonSet in `daemon_sets`, if that exists.
    pub async fn report_on(self, daemon_sets: Arc<Cache<DaemonSet>>) -> anyhow::Result<()> {
        let changed = Arc::new(Notify::new());
        let _subscriptions = [self.0.notify(&changed), daemon_sets.notify(&changed)];
        cache_task::on_each_change(&changed, Duration::from_millis(200), || self.report(&daemon_sets)).await
    }

    async fn report(&self, daemon_sets: &Cache<DaemonSet>) -> Result<()> {
        let wanted = self.obstacle(
            "pods cannot reach the Services that vpc-node serves or publishes, but for those with hostNetwork",
        );
        for stored in daemon_sets.all() {
            let status = stored.readable().and_then(|daemon_sets| daemon_sets.status.as_ref());
            let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
            let found = conditions.find(|one| one.type_ == REACHABLE_FROM_PODS).and_then(|one| one.message.as_ref());
            if found != wanted.as_ref().map(|wanted| &wanted.message) {
                let stamped =
                    |wanted| json!(Condition { last_transition_time: Some(condition::timestamp()), ..wanted });
                let removal = || json!({"type": REACHABLE_FROM_PODS, "$patch": "delete"});
                daemon_sets.set_condition(stored.meta(), wanted.clone().map_or_else(removal, stamped)).await?;
            }
        }
        Ok(())
    }

    /// Returns a false condition if Cilium bypasses netfilter. It never returns a true one, because the configuration
    /// cannot prove that pods get through.
    fn obstacle(&self, consequence: &str) -> Option<Condition> {
        let stored = self.0.all();
        let bypassing = stored.iter().filter_map(|stored| stored.readable()).filter(|found| {
            // Any tenant can create a ConfigMap with this name, so the namespace must look like Cilium's.
            let is_ciliums = found.namespace().is_some_and(|name| name == "kube-system" || name.contains("cilium"));
            is_ciliums && found.data.as_ref().is_some_and(routes_in_bpf)
        });
        let source = bypassing.map(|found| key_of(&found.metadata)).min()?;
        let message = format!(
            "Cilium's eBPF host routing (ConfigMap {source}) bypasses netfilter, so {consequence}: \
             set Cilium's Helm value bpf.hostLegacyRouting=true and restart its agents, or give the pods a sidecar"
        );
        Some(Condition::new(REACHABLE_FROM_PODS, false, "NetfilterBypassed", message))
    }
}

/// Returns whether eBPF host routing is on. Cilium enables it by default when it replaces kube-proxy and does not
/// masquerade with iptables.
fn routes_in_bpf(settings: &BTreeMap<String, String>) -> bool {
    let is_on = |key: &str, default| {
        let value = settings.get(key).map(|value| value.trim().to_ascii_lowercase());
        value.map_or(default, |value| ["true", "t", "1", "strict"].contains(&value.as_str()))
    };
    let masquerades = MASQUERADE.into_iter().any(|(family, key)| is_on(family, true) && is_on(key, true));
    !is_on(LEGACY_ROUTING, false) && is_on(REPLACEMENT, false) && (is_on(BPF_MASQUERADE, false) || !masquerades)
}

fn trim(found: &mut ConfigMap) {
    let is_read = |key: &str| {
        [LEGACY_ROUTING, REPLACEMENT, BPF_MASQUERADE].contains(&key)
            || MASQUERADE.iter().any(|(family, masquerade)| key == *family || key == *masquerade)
    };
    found.data.iter_mut().for_each(|data| data.retain(|key, _| is_read(key)));
    (found.binary_data, found.metadata.annotations) = (None, None);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_on_with_kube_proxy_replaced_and_no_masquerading_by_iptables_unless_turned_off() {
        for (settings, expected) in [
            ("kube-proxy-replacement=true enable-bpf-masquerade=true", true),
            ("kube-proxy-replacement=strict enable-ipv4-masquerade=false enable-ipv6=false", true),
            ("kube-proxy-replacement=true enable-ipv4-masquerade=false enable-ipv6=true", false),
            ("kube-proxy-replacement=true", false),
            ("kube-proxy-replacement=false enable-bpf-masquerade=true", false),
            ("kube-proxy-replacement=true enable-bpf-masquerade=true enable-host-legacy-routing=True", false),
        ] {
            let pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            let data = Some(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect());
            let mut found = ConfigMap { data, ..ConfigMap::default() };
            trim(&mut found);
            assert_eq!(routes_in_bpf(&found.data.unwrap()), expected, "{settings}");
        }
    }
}
