//! Computes a Proxy's status. It does no I/O.

use vpc_api::{
    condition::{
        self, CONFIG_ACCEPTED, Condition, Conditioned, HOSTS_ACCEPTED, NOT_ON_NETWORK, ON_NETWORK, READY, RESOLVED_REFS,
    },
    network::Credentials,
    proxy::{EXTERNAL_IP, INTERNAL_IP, Proxy, ProxyStatus, Replica},
};

use crate::tls_secrets::Unusable;

pub struct Facts {
    pub credentials: Option<Credentials>,
    pub network_exists: bool,
    pub unresolved: Option<Unusable>,
    pub refused_host: Option<Unusable>,
    pub pods: Pods,
    pub replicas: Vec<Replica>,
}

pub enum Pods {
    Unmanaged,
    /// This holds the reason why no member can connect, if there is one.
    Managed(Option<Unusable>),
}

pub fn status(proxy: &Proxy, facts: Facts, now: &str) -> ProxyStatus {
    let resolved = match (proxy.network(), facts.unresolved) {
        (Some(network), _) if !facts.network_exists => Condition::network_not_found(RESOLVED_REFS, network),
        (_, Some((reason, message))) => Condition::new(RESOLVED_REFS, false, reason, message),
        _ => Condition::new(RESOLVED_REFS, true, "Resolved", "all that it names exists"),
    };
    let accepted = match facts.replicas.iter().find_map(|replica| Some((&replica.name, replica.rejection.as_ref()?))) {
        Some((replica, why)) => Condition::new(CONFIG_ACCEPTED, false, "Rejected", format!("replica {replica}: {why}")),
        None => Condition::new(CONFIG_ACCEPTED, true, "NoRejection", "no replica has rejected its configuration"),
    };
    let hosts = Condition::unless(facts.refused_host, HOSTS_ACCEPTED, ("Accepted", "no host is refused"));
    let is_managed = matches!(facts.pods, Pods::Managed(_));
    let on_network = proxy
        .network()
        .filter(|_| facts.network_exists && !is_managed)
        .and_then(|name| on_network(name, &facts.replicas));
    let all_off =
        on_network.as_ref().filter(|_| facts.replicas.iter().all(|replica| replica.on_network == Some(false)));
    let ready = match [&resolved, &hosts, &accepted].into_iter().chain(all_off).find(|condition| !condition.holds()) {
        _ if facts.credentials.is_none() => Condition::credential_unavailable(),
        Some(failed) => Condition::new(READY, false, &failed.reason, &failed.message),
        None if let Pods::Managed(obstacle) = facts.pods => {
            Condition::unless(obstacle, READY, ("Serving", "members can connect"))
        }
        None if facts.replicas.is_empty() && proxy.wants_pods() => Condition::new(
            READY,
            false,
            "NoReplicas",
            "no Envoy is connected, and the manager starts none: set the chart's proxy.enabled",
        ),
        None if facts.replicas.is_empty() => Condition::new(READY, false, "NoReplicas", "no Envoy is connected"),
        None => Condition::new(READY, true, "ReplicasConnected", "at least one Envoy is connected"),
    };
    let mut conditions = vec![ready, resolved, hosts, accepted];
    conditions.extend(on_network);
    conditions.extend(ignored_fields(proxy).map(|fields| Condition::ignored(&fields)));

    let reachable_at =
        |replica: &Replica| replica.address(EXTERNAL_IP).or(replica.address(INTERNAL_IP)).map(str::to_owned);
    let mut addresses: Vec<_> = facts.replicas.iter().filter_map(reachable_at).collect();
    addresses.sort();
    addresses.dedup();
    let conditions = condition::merge(proxy.conditions(), conditions, proxy.metadata.generation, now);
    ProxyStatus { addresses, replicas: facts.replicas, credentials: facts.credentials, conditions }
}

/// Returns the `OnNetwork` condition, or `None` if there are no replicas.
fn on_network(network: &str, replicas: &[Replica]) -> Option<Condition> {
    let with = |state| replicas.iter().find(|replica| replica.on_network == state).map(|replica| &replica.name);
    Some(match (with(Some(false)), with(None), with(Some(true))) {
        (Some(name), ..) => {
            let cure = "run an agent of that network in TUN mode on its host or in its pod, and see that agent's log";
            Condition::new(
                ON_NETWORK,
                false,
                NOT_ON_NETWORK,
                format!("the Envoy {name} is not on network {network}: {cure}"),
            )
        }
        (_, Some(name), _) => {
            let cure = "if that lasts, restart it with the hds_config of the current envoy.json";
            Condition::unknown(ON_NETWORK, "NotChecked", format!("the Envoy {name} has not reported: {cure}"))
        }
        (.., Some(_)) => Condition::new(ON_NETWORK, true, "AgentFound", "each Envoy has a connected agent on its host"),
        _ => return None,
    })
}

fn ignored_fields(proxy: &Proxy) -> Option<String> {
    let telemetry = proxy.spec.telemetry.as_ref()?;
    let fields = [
        ("contentLogs", &telemetry.content_logs),
        ("tracing", &telemetry.tracing),
        ("otelCollectorConfig", &telemetry.otel_collector_config),
        ("thirdPartySinks", &telemetry.third_party_sinks),
    ];
    let set: Vec<_> =
        fields.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| format!("spec.telemetry.{name}")).collect();
    (!set.is_empty()).then(|| set.join(", "))
}
