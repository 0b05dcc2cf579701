//! Wakes the xDS streams of one Proxy at a time, so that a change costs nothing in the streams that do not use it.

use std::{collections::HashMap, sync::Arc};

use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use vpc_k8s::{cache::Subscription, index::Key, slices};

use crate::caches::Caches;

#[derive(Clone, Default)]
pub struct Wakeups(Arc<Mutex<HashMap<String, watch::Sender<()>>>>);

impl Wakeups {
    pub fn subscribe(&self, proxy: &str) -> watch::Receiver<()> {
        let mut proxies = self.0.lock();
        proxies.retain(|_, streams| !streams.is_closed());
        proxies.entry(proxy.to_owned()).or_default().subscribe()
    }

    pub fn wake(&self, proxy: &str) {
        self.0.lock().get(proxy).inspect(|streams| streams.send_replace(()));
    }

    /// Wakes a Proxy's streams whenever it changes, or one of its services or their slices does, or its network's CA or Proxies.
    pub fn follow(&self, caches: &Caches) -> [Subscription; 4] {
        let (this, proxies) = (self.clone(), caches.proxies.clone());
        let wake_users = move |service: String| {
            proxies.iter_by(&Key::Service(service)).for_each(|proxy| this.wake(&proxy.name_any()));
        };
        let (this, for_slices) = (self.clone(), wake_users.clone());
        let (of_network, proxies) = (self.clone(), caches.proxies.clone());
        [
            caches.networks.subscribe(move |change| {
                if change.alters(|network| network.status.as_ref().map(|it| (it.ca_bundle.clone(), it.proxies.clone())))
                {
                    proxies
                        .iter_by(&Key::Network(change.name().to_owned()))
                        .for_each(|proxy| of_network.wake(&proxy.name_any()));
                }
            }),
            caches.proxies.subscribe(move |change| this.wake(change.name())),
            caches.services.subscribe(move |change| wake_users(change.name().to_owned())),
            caches.slices.subscribe(move |change| change.sides().filter_map(slices::service_of).for_each(&for_slices)),
        ]
    }
}
