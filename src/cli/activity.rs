//! Asks the relays for devices' last handshakes and byte counts, which change too often to be kept in the API.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use futures::future;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::Serialize;
use vpc_api::relay::Relay;
use vpc_k8s::Cluster;
use vpc_protocol::devices::{ACTIVITY_PAGE, ACTIVITY_PATH, Activity};
use vpc_types::names::is_dns_label;

use crate::observer::Observer;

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

pub async fn read(cluster: &Cluster, namespace: &str, relays: &[Relay]) -> Activities {
    let reports = async {
        let observer = Observer::new(cluster, namespace).await?;
        let ready = relays.iter().filter(|relay| relay.is_ready()).take(MAX_RELAYS);
        let reports = future::join_all(ready.map(|relay| report_of(&observer, relay))).await;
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

async fn report_of(observer: &Observer, relay: &Relay) -> anyhow::Result<Vec<Activity>> {
    let mut report = Vec::<Activity>::new();
    for _ in 0..MAX_PAGES {
        let after = report.last().map_or("", |last| &last.name);
        let page: Vec<Activity> = observer.ask(relay, &format!("{ACTIVITY_PATH}?after={after}"), PAGE_TIMEOUT).await?;
        ensure!(page.iter().all(|entry| is_dns_label(&entry.name)), "a relay has listed a malformed name");
        let is_last = page.len() < ACTIVITY_PAGE;
        report.extend(page);
        if is_last {
            break;
        }
    }
    Ok(report)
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
