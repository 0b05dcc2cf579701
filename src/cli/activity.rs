//! Asks the relays for devices' last handshakes and byte counts, which change too often to be kept in the API.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use axum::{
    body::Body,
    http::{Request, header},
};
use bytesize::ByteSize;
use futures::{FutureExt, future};
use k8s_openapi::{
    api::core::v1::{Pod, Secret},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;
use rustls::ClientConfig;
use serde::Serialize;
use tokio::time::timeout;
use vpc_api::relay::Relay;
use vpc_auth::{certificates::RELAY_NAME, tls};
use vpc_k8s::{
    Cluster,
    secrets::{self, CA_CERT, OBSERVER, TOKEN},
};
use vpc_protocol::devices::{ACTIVITY_PAGE, ACTIVITY_PATH, Activity, OBSERVER_HEADER};
use vpc_transport::{connect, https};
use vpc_types::names::{HostPort, is_dns_label};

/// This is short, since the rest of a report waits for it.
const PAGE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PAGES: usize = 64;
/// Every gateway reports to every relay, so a second one only fills in what the first has lost in a restart.
const MAX_RELAYS: usize = 4;

/// What is known of each device, by its name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activities {
    pub by_name: BTreeMap<String, Traffic>,
    /// Says why no relay could be asked.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    last_handshake: Time,
    sent_bytes: u64,
    received_bytes: u64,
}

struct Observer<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    token: String,
    trust: Arc<ClientConfig>,
}

pub async fn read(cluster: &Cluster, namespace: &str, relays: &[Relay]) -> Activities {
    let reports = async {
        let observer = Observer::new(cluster, namespace).await?;
        let ready = relays.iter().filter(|relay| relay.is_ready()).take(MAX_RELAYS);
        let reports = future::join_all(ready.map(|relay| observer.report_of(relay))).await;
        let either = |one: anyhow::Result<Vec<_>>, other| match (one, other) {
            (Ok(one), Ok(other)) => Ok([one, other].concat()),
            (one, other) => one.or(other),
        };
        reports.into_iter().reduce(either).context("no relay is ready")?
    };
    match reports.await {
        Ok(reports) => Activities { by_name: latest(reports), trouble: None },
        Err(error) => Activities::unknown(&error),
    }
}

impl Activities {
    pub fn unknown(cause: &anyhow::Error) -> Self {
        Self { trouble: Some(format!("devices' handshakes and bytes are not shown: {cause:#}")), ..Self::default() }
    }
}

fn latest(mut reports: Vec<Activity>) -> BTreeMap<String, Traffic> {
    reports.sort_by_key(|report| (report.last_handshake, report.sent_bytes, report.received_bytes));
    let entry = |Activity { name, last_handshake, sent_bytes, received_bytes }| {
        let last_handshake = Time(Timestamp::from_second(last_handshake).ok()?);
        Some((name, Traffic { last_handshake, sent_bytes, received_bytes }))
    };
    reports.into_iter().filter_map(entry).collect()
}

impl<'a> Observer<'a> {
    async fn new(cluster: &'a Cluster, namespace: &'a str) -> anyhow::Result<Self> {
        let secret = cluster.within::<Secret>(namespace).get(OBSERVER).await;
        let secret = secret.with_context(|| format!("they take the Secret {OBSERVER}"))?;
        let entries = secret.and_then(|secret| secrets::text(&secret, TOKEN).zip(secrets::text(&secret, CA_CERT)));
        let (token, bundle) = entries.with_context(|| format!("there is no Secret {OBSERVER} in {namespace}"))?;
        Ok(Self { cluster, namespace, token, trust: tls::client_config(&bundle)? })
    }

    async fn report_of(&self, relay: &Relay) -> anyhow::Result<Vec<Activity>> {
        let mut report = Vec::<Activity>::new();
        for _ in 0..MAX_PAGES {
            let after = report.last().map_or("", |last| &last.name);
            let path = format!("{ACTIVITY_PATH}?after={after}");
            let page = timeout(PAGE_TIMEOUT, self.get(relay, &path)).await.ok().context("no answer").flatten();
            let page = page.with_context(|| {
                format!("relay {} answers neither at its address nor through pods/proxy", relay.name_any())
            })?;
            let page: Vec<Activity> = serde_json::from_slice(&page)?;
            ensure!(page.iter().all(|entry| is_dns_label(&entry.name)), "a relay has listed a malformed name");
            let is_last = page.len() < ACTIVITY_PAGE;
            report.extend(page);
            if is_last {
                break;
            }
        }
        Ok(report)
    }

    /// Tries both ways at once: this machine may not reach the relay, and a relay on a VM has no pod.
    async fn get(&self, relay: &Relay, path: &str) -> anyhow::Result<Vec<u8>> {
        let direct = async {
            let addresses = connect::resolve(&relay.spec.addresses).await;
            ensure!(!addresses.is_empty(), "it has no address outside the cluster");
            let request = Request::get(path).header(header::HOST, RELAY_NAME).header(OBSERVER_HEADER, &self.token);
            let (stream, request) = (connect::tcp(addresses, None).await?, request.body(Body::empty())?);
            let explain = |error: &_| anyhow::anyhow!("{error}");
            let response = https::exchange(stream, (self.trust.clone(), RELAY_NAME), request, explain).await?.response;
            ensure!(response.status().is_success(), "it answers {}", response.status());
            Ok(response.into_body().to_vec())
        };
        let proxied = async {
            let internal = relay.spec.internal_addresses.iter().find_map(|address| address.parse::<HostPort>().ok());
            let port = internal.context("it does not run in a pod")?.parts().1;
            let pods = self.cluster.within::<Pod>(self.namespace);
            Ok(pods.get_from(&relay.name_any(), port, path, (OBSERVER_HEADER, &self.token)).await?.into_bytes())
        };
        future::select_ok([direct.boxed_local(), proxied.boxed_local()]).await.map(|(page, _)| page)
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (sent, received) = (ByteSize(self.sent_bytes), ByteSize(self.received_bytes));
        write!(f, "last handshake {}, sent {sent}, received {received}", self.last_handshake.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_several_relays_reports_the_latest_counts() {
        let report =
            |last_handshake, sent_bytes| Activity { name: "a".into(), last_handshake, sent_bytes, received_bytes: 1 };
        let merged = latest(vec![report(60, 2048), report(60, 5), report(30, 1 << 30)]);
        assert_eq!(merged["a"].to_string(), "last handshake 1970-01-01T00:01:00Z, sent 2.0 KiB, received 1 B");
    }
}
