//! Maintains this manager's entries in each Proxy's `status.replicas`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use vpc_api::proxy::{INTERNAL_ULA, MAX_REPLICAS, ProxyStatus, Replica};
use vpc_k8s::objects::{ApiError, Readable, Result};
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::ipv4::Ipv4Evidence;
use crate::{caches::Caches, presence};

pub struct Replicas {
    manager: String,
    /// The replicas by Proxy and stream ID, so that closing an old stream cannot remove a newer one of the same name.
    streams: Mutex<HashMap<String, BTreeMap<u64, Replica>>>,
    /// The key is the stream ID.
    ipv4_evidence: Mutex<HashMap<u64, Ipv4Evidence>>,
    next_stream: AtomicU64,
    changed: Notify,
}

/// A guard that keeps a replica listed until the guard is dropped.
pub struct Registration {
    replicas: Arc<Replicas>,
    proxy: String,
    stream: u64,
}

impl Replicas {
    pub fn new(manager: &str) -> Self {
        Self {
            manager: manager.to_owned(),
            streams: Mutex::default(),
            ipv4_evidence: Mutex::default(),
            next_stream: AtomicU64::new(0),
            changed: Notify::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.streams.lock().values().map(BTreeMap::len).sum()
    }

    /// Lists a replica. Returns `None` if the Proxy already has `MAX_REPLICAS` streams at this manager.
    pub fn register(self: &Arc<Self>, proxy: &str, replica: Replica) -> Option<Registration> {
        let (mut streams, stream) = (self.streams.lock(), self.next_stream.fetch_add(1, Ordering::Relaxed));
        let streams =
            Some(streams.entry(proxy.to_owned()).or_default()).filter(|streams| streams.len() < MAX_REPLICAS)?;
        streams.insert(stream, Replica { manager: self.manager.clone(), ..replica });
        self.changed.notify_one();
        Some(Registration { replicas: self.clone(), proxy: proxy.to_owned(), stream })
    }

    /// Applies `change` to the replicas with the same name and addresses as `like`. Returns whether there were any.
    pub fn update(&self, proxy: &str, like: &Replica, change: impl Fn(&mut Replica)) -> bool {
        let (mut streams, mut is_found) = (self.streams.lock(), false);
        let replicas = streams.get_mut(proxy).into_iter().flat_map(BTreeMap::values_mut);
        for replica in replicas.filter(|replica| is_same(replica, like)) {
            let before = replica.clone();
            change(replica);
            if *replica != before {
                self.changed.notify_one();
            }
            is_found = true;
        }
        is_found
    }

    /// Records which families work for the replicas that `update` would find. Returns whether that is news.
    pub fn record_families(&self, proxy: &str, like: &Replica, ipv4_works: bool, ipv6_works: bool) -> bool {
        let (streams, mut all, mut is_news) = (self.streams.lock(), self.ipv4_evidence.lock(), false);
        for (stream, _) in streams.get(proxy).into_iter().flatten().filter(|(_, replica)| is_same(replica, like)) {
            let evidence = all.entry(*stream).or_default();
            let before = *evidence;
            evidence.record(ipv4_works, ipv6_works);
            is_news |= *evidence != before;
        }
        is_news
    }

    /// Keeps the statuses up to date. Each pass visits every Proxy, even one with no stream here, so that no stale
    /// entry of this manager remains.
    pub async fn publish(self: Arc<Self>, caches: Caches) -> anyhow::Result<()> {
        let this = self.clone();
        let _subscription = caches.proxies.subscribe(move |_| this.changed.notify_one());
        let mut backoff = Backoff::new(Duration::from_millis(50), presence::RENEW_INTERVAL);
        let (mut renewed, mut log_once) = (None, LogOnce::default());
        loop {
            match self.write(&caches, &mut renewed).await {
                Ok(()) => {
                    backoff.reset();
                    timeout(presence::RENEW_INTERVAL / 4, self.changed.notified()).await.ok();
                }
                Err(ApiError::Stale) => backoff.wait().await,
                Err(error) => {
                    log_once.raise(&error.to_string());
                    backoff.wait().await;
                }
            }
        }
    }

    async fn write(&self, caches: &Caches, renewed: &mut Option<Instant>) -> Result<()> {
        let streams = self.streams.lock().clone();
        let mut result = Ok(());
        for proxy in caches.proxies.all().iter().filter_map(|proxy| proxy.readable()) {
            self.keep_lease(caches, renewed).await?;
            let connected = streams.get(&proxy.name_any()).into_iter().flat_map(BTreeMap::values);
            let replicas = merge(proxy.replicas(), connected, &self.manager);
            if replicas != proxy.replicas() {
                let status = ProxyStatus { replicas, ..proxy.status.clone().unwrap_or_default() };
                result = result.and(caches.proxies.replace_status(proxy.meta(), &status).await.map(drop));
            }
        }
        result
    }

    /// Renews this manager's Lease if due. It runs before each write, or the leader would remove our entries as stale.
    async fn keep_lease(&self, caches: &Caches, renewed: &mut Option<Instant>) -> Result<()> {
        let is_due = renewed.is_none_or(|time| time.elapsed() >= presence::RENEW_INTERVAL);
        if is_due && self.len() > 0 {
            presence::renew(&caches.managers.api, &self.manager).await?;
            *renewed = Some(Instant::now());
        }
        Ok(())
    }
}

fn is_same(one: &Replica, other: &Replica) -> bool {
    one.name == other.name && one.addresses == other.addresses
}

/// Merges this manager's connected replicas into the listed ones. Of two connections with the same name, the later one
/// is listed, and it keeps the earlier one's `InternalULA` address.
fn merge<'a>(listed: &[Replica], connected: impl Iterator<Item = &'a Replica>, manager: &str) -> Vec<Replica> {
    let foreign = listed.iter().filter(|replica| replica.manager != manager);
    let mut merged: BTreeMap<_, _> = foreign.map(|replica| (replica.name.clone(), replica.clone())).collect();
    for mut replica in connected.cloned() {
        let is_latest = match merged.get(&replica.name) {
            Some(other) => {
                other.manager == manager || (&replica.connected_at, manager) > (&other.connected_at, &other.manager)
            }
            None => merged.len() < MAX_REPLICAS,
        };
        if is_latest {
            let earlier = listed.iter().find(|earlier| earlier.name == replica.name);
            earlier
                .and_then(|earlier| earlier.address(INTERNAL_ULA))
                .inspect(|address| replica.set_address(INTERNAL_ULA, address));
            merged.insert(replica.name.clone(), replica);
        }
    }
    merged.into_values().collect()
}

impl Registration {
    pub fn ipv4_evidence(&self) -> Ipv4Evidence {
        self.replicas.ipv4_evidence.lock().get(&self.stream).copied().unwrap_or_default()
    }

    pub fn set_rejection(&self, rejection: Option<String>) {
        let mut streams = self.replicas.streams.lock();
        let Some(replica) = streams.get_mut(&self.proxy).and_then(|streams| streams.get_mut(&self.stream)) else {
            return;
        };
        if std::mem::replace(&mut replica.rejection, rejection) != replica.rejection {
            self.replicas.changed.notify_one();
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut streams = self.replicas.streams.lock();
        self.replicas.ipv4_evidence.lock().remove(&self.stream);
        if streams
            .get_mut(&self.proxy)
            .is_some_and(|streams| streams.remove(&self.stream).is_some() && streams.is_empty())
        {
            streams.remove(&self.proxy);
        }
        self.replicas.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};

    use super::*;

    fn replica(manager: &str, second: i64) -> Replica {
        let connected_at = Timestamp::from_second(second).ok().map(MicroTime);
        Replica { name: "a".into(), manager: manager.into(), connected_at, ..Replica::default() }
    }

    #[test]
    fn the_later_connection_wins_and_keeps_the_address_and_the_earlier_ones_end_changes_nothing() {
        let (mut old, new) = (replica("one", 1), replica("two", 2));
        old.set_address(INTERNAL_ULA, "fd00::1");
        let moved = merge(std::slice::from_ref(&old), [&new].into_iter(), "two");
        assert_eq!((moved[0].manager.as_str(), moved[0].address(INTERNAL_ULA)), ("two", Some("fd00::1")));
        assert_eq!(merge(&moved, [&old].into_iter(), "one"), moved);
        assert_eq!(merge(&moved, [].into_iter(), "one"), moved);
        assert_eq!(merge(&moved, [].into_iter(), "two"), []);
    }
}
