//! The packet thread's side of the links to relays, and the devices that each relay lists. It does no I/O.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use prometheus::IntGauge;
use tokio::sync::{mpsc, watch};
use vpc_protocol::{
    binder::{Binder, Datagram},
    devices::{Activity, Device, FromGateway},
    envelope::{DevicePath, Envelope},
    path_monitor::{Health, Pace},
};
use vpc_types::key::PublicKey;

/// A link that has worked is given up after this long without an answer, since its relay may be back elsewhere.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

/// The way to a device: the relay through which it has last come, and its path there.
#[derive(Clone, PartialEq)]
pub struct Way {
    pub relay: Arc<str>,
    pub path: DevicePath,
}

pub struct Relays {
    links: Vec<Link>,
    pub working: watch::Sender<usize>,
    gauge: IntGauge,
}

/// A device must be listed by the relay that it comes through, and be withdrawn by none. So a relay that has lost the API
/// cannot bring a removed one back.
pub struct Link {
    pub relay: Arc<str>,
    pub is_synced: bool,
    binder: Binder,
    last_worked: Option<Instant>,
    reports: mpsc::Sender<FromGateway>,
    by_name: HashMap<String, Arc<Device>>,
    by_key: HashMap<PublicKey, Arc<Device>>,
    /// The keys that this relay has stopped listing and another still lists, by the device's name.
    withdrawn: HashMap<String, PublicKey>,
}

impl Link {
    pub fn named(&self, name: &str) -> Option<&Arc<Device>> {
        self.by_name.get(name)
    }

    pub fn with_key(&self, key: PublicKey) -> Option<&Arc<Device>> {
        self.by_key.get(&key)
    }

    /// Replaces or removes a device, and returns what was listed before.
    pub fn set(&mut self, name: &str, device: Option<Arc<Device>>) -> Option<Arc<Device>> {
        let old = self.by_name.remove(name);
        // Another device may already have taken over the key.
        if let Some(old) = old.as_ref().filter(|old| self.by_key.get(&old.key).is_some_and(|it| it.name == name)) {
            self.by_key.remove(&old.key);
        }
        let key = device.as_ref().map(|device| device.key);
        self.withdrawn.extend(old.as_ref().filter(|old| Some(old.key) != key).map(|old| (name.to_owned(), old.key)));
        if key.is_some() && self.withdrawn.get(name) == key.as_ref() {
            self.withdrawn.remove(name);
        }
        if let Some(device) = device {
            self.by_key.insert(device.key, device.clone());
            self.by_name.insert(name.to_owned(), device);
        }
        old
    }

    /// A report that finds the queue full is lost only with the link, and a new link gets every report again.
    pub fn report(&self, activity: Activity, way: Option<&Way>, has_handshake: bool) {
        let path = way.filter(|way| way.relay == self.relay).map(|way| way.path);
        self.reports.try_send(FromGateway::Report { activity, path, has_handshake }).ok();
    }

    fn works(&self) -> bool {
        self.is_synced && self.binder.health() == Health::Works
    }
}

impl Relays {
    pub fn new(gauge: IntGauge) -> Self {
        Self { links: Vec::new(), working: watch::Sender::new(0), gauge }
    }

    pub fn add(&mut self, relay: &str, binder: Binder, reports: mpsc::Sender<FromGateway>) {
        let (by_name, by_key, withdrawn) = Default::default();
        self.links.push(Link {
            relay: relay.into(),
            is_synced: false,
            binder,
            last_worked: None,
            reports,
            by_name,
            by_key,
            withdrawn,
        });
    }

    pub fn remove(&mut self, relay: &str) {
        self.links.retain(|link| *link.relay != *relay);
    }

    pub fn is_withdrawn(&self, device: &Device) -> bool {
        self.links.iter().any(|link| link.withdrawn.get(&device.name) == Some(&device.key))
    }

    /// Forgets the withdrawals of the device's keys that no relay lists any more.
    pub fn settle(&mut self, name: &str) {
        let listed = Vec::from_iter(self.links.iter().filter_map(|link| Some(link.named(name)?.key)));
        for link in self.links.iter_mut().filter(|link| link.withdrawn.get(name).is_some_and(|it| !listed.contains(it)))
        {
            link.withdrawn.remove(name);
        }
    }

    pub fn all(&self) -> &[Link] {
        &self.links
    }

    pub fn named(&mut self, relay: &str) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| *link.relay == *relay)
    }

    /// Returns the link that a datagram has come on, if it is from a relay to the gateway itself.
    pub fn sender(&self, from: SocketAddr, session: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.binder.expects(from, session))
    }

    /// Handles a relay's reply to a probe, and returns the answer if it needs one.
    pub fn take_reply(&mut self, from: SocketAddr, session: u32, datagram: &[u8], now: Instant) -> Option<Datagram> {
        self.links.iter_mut().find(|link| link.binder.expects(from, session))?.binder.receive(from, datagram, now)
    }

    /// Returns the relay's address and the envelope for a device. If its relay is gone, another may still get through.
    pub fn address(&self, way: &Way) -> Option<(SocketAddr, Envelope)> {
        let own = self.links.iter().find(|link| link.relay == way.relay).map(|link| (link, way.path));
        let other =
            || self.links.iter().find(|link| link.works()).map(|link| (link, DevicePath { local: 0, ..way.path }));
        let (link, path) = own.or_else(other)?;
        Some((link.binder.relay()?, Envelope { session: link.binder.session, path }))
    }

    /// Returns the probes that are due, and passes `measured` each relay's latency. A relay takes the probes as the sign
    /// that the gateway can serve, so they start once its devices are known.
    pub fn probe(&mut self, now: Instant, measured: impl Fn(&str, Option<Duration>)) -> Vec<(SocketAddr, Datagram)> {
        self.links.retain(|link| link.last_worked.is_none_or(|time| now - time < GIVE_UP_AFTER) || link.works());
        let mut probes = Vec::new();
        for link in self.links.iter_mut().filter(|link| link.is_synced) {
            probes.extend(link.binder.probes(now, Pace::Busy));
            link.last_worked = link.works().then_some(now).or(link.last_worked);
            measured(&link.relay, link.binder.round_trip().filter(|_| link.works()));
        }
        self.set_working(self.links.iter().filter(|link| link.works()).count());
        probes
    }

    fn set_working(&self, count: usize) {
        self.gauge.add(count as i64 - self.working.send_replace(count) as i64);
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        self.set_working(0);
    }
}

#[cfg(test)]
mod tests {
    use vpc_auth::proof::MacKey;

    use super::*;

    #[test]
    fn a_key_that_one_relay_has_withdrawn_is_refused_while_another_still_lists_it() {
        let mut relays = Relays::new(IntGauge::new("a", "b").unwrap());
        let device = |key| {
            Arc::new(Device { name: "d".into(), network: "red".into(), key: PublicKey([key; 32]), exit_node: None })
        };
        for name in ["current", "stale"] {
            relays.add(name, Binder::new(1, MacKey::new(&[0; 32]), Vec::new(), Instant::now()), mpsc::channel(1).0);
        }
        let mut list = |relay, key: Option<u8>| {
            relays.named(relay).unwrap().set("d", key.map(device));
            relays.settle("d");
            relays.is_withdrawn(&device(1))
        };
        assert_eq!([list("current", Some(1)), list("stale", Some(1))], [false; 2]);
        assert_eq!([list("current", Some(2)), list("current", Some(1)), list("current", None)], [true, false, true]);
        assert!(!list("stale", None), "the entry has stayed for ever");
    }
}
