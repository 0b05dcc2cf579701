//! Tracks the device gateways that are connected here, and which of them has each device. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use vpc_auth::proof::MacKey;
use vpc_protocol::{
    control::{Reason, Refusal},
    devices::Activity,
    envelope::{DevicePath, GatewayTag},
};

use crate::forward::switch::{SharedSwitch, Standing};

pub const TICK: Duration = Duration::from_millis(100);
/// A gateway probes ten times a second. Silence is counted in ticks, so that a relay that was frozen blames nobody.
const SILENT_TICKS: u32 = 30;
/// Each adoption costs a handshake and a join, so a gateway takes on 250 devices a second.
const ADOPTIONS_PER_TICK: usize = 25;

/// What a gateway has yet to be told, in the order of sending. The message is built when it is sent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Trust,
    Relay(String),
    Device(String),
    Synced,
    Adopt(String),
}

#[derive(Default)]
pub struct Outbox {
    topics: Mutex<BTreeSet<Topic>>,
    pub arrived: Notify,
}

impl Outbox {
    pub fn post(&self, topic: Topic) {
        self.topics.lock().insert(topic);
        self.arrived.notify_one();
    }

    pub fn next(&self) -> Option<Topic> {
        self.topics.lock().pop_first()
    }
}

pub struct Gateways {
    switch: Arc<SharedSwitch>,
    /// The gateways, by their session ID.
    links: HashMap<u32, Link>,
    sightings: BTreeMap<String, Sighting>,
    /// Whether a device that comes through this relay may lack a serving gateway.
    may_have_orphans: bool,
    /// Whether any gateway answers.
    pub has_any: watch::Sender<bool>,
}

struct Link {
    tag: GatewayTag,
    instance: u32,
    outbox: Arc<Outbox>,
    standing: Standing,
    is_draining: bool,
    last_probe: Option<u64>,
    silent_ticks: u32,
}

struct Sighting {
    activity: Activity,
    tag: GatewayTag,
    /// This is `None` unless the device is connected through this relay.
    path: Option<DevicePath>,
}

impl Gateways {
    pub fn new(switch: Arc<SharedSwitch>) -> Self {
        let (links, sightings, has_any) = Default::default();
        Self { switch, links, sightings, may_have_orphans: false, has_any }
    }

    /// Adds a gateway, and returns its session ID. It replaces the same gateway's earlier connection.
    pub fn open(&mut self, tag: GatewayTag, instance: u32, key: MacKey, outbox: Arc<Outbox>) -> Result<u32, Refusal> {
        match self.links.iter().find(|(_, link)| link.tag == tag) {
            Some((&earlier, link)) if link.instance == instance => self.close(earlier),
            Some(_) => return Err(Reason::Duplicate.because("another gateway has picked the same tag")),
            None => {}
        }
        let (session, standing) = (self.switch.lock().open_for_gateway(tag, key), Standing::Silent);
        let link =
            Link { tag, instance, outbox, standing, is_draining: false, last_probe: None, silent_ticks: SILENT_TICKS };
        self.links.insert(session, link);
        Ok(session)
    }

    pub fn close(&mut self, session: u32) {
        self.links.remove(&session);
        self.switch.lock().devices.close(session);
        self.note_change();
    }

    pub fn drain(&mut self, session: u32) {
        self.links.entry(session).and_modify(|link| link.is_draining = true);
    }

    /// Checks that the gateway still probes, and has it adopt devices. Returns false if it has been replaced.
    pub fn tick(&mut self, session: u32) -> bool {
        let Some(link) = self.links.get_mut(&session) else { return false };
        let probe = self.switch.read().devices.last_probe_of(session);
        let has_probed = std::mem::replace(&mut link.last_probe, probe) != probe;
        link.silent_ticks = if has_probed { 0 } else { link.silent_ticks.saturating_add(1) };
        let standing = match link {
            _ if link.silent_ticks >= SILENT_TICKS => Standing::Silent,
            Link { is_draining: true, .. } => Standing::Draining,
            _ => Standing::Serving,
        };
        if std::mem::replace(&mut link.standing, standing) != standing {
            self.switch.lock().devices.set_standing(session, standing);
            self.note_change();
        }
        if standing == Standing::Serving && self.may_have_orphans {
            self.adopt(session);
        }
        true
    }

    /// Records a report on a known device. The gateway with the latest handshake has the device.
    pub fn report(&mut self, session: u32, activity: Activity, path: Option<DevicePath>, has_handshake: bool) {
        let Some(&Link { tag, standing, .. }) = self.links.get(&session) else { return };
        let new = || Sighting { activity: Activity::default(), tag, path: None };
        let sighting = self.sightings.entry(activity.name.clone()).or_insert_with(new);
        if sighting.tag == tag || has_handshake || activity.last_handshake > sighting.activity.last_handshake {
            sighting.assign(tag, path, &self.switch);
            self.may_have_orphans |= standing != Standing::Serving;
        }
        if sighting.tag == tag && activity.last_handshake > 0 {
            sighting.activity = activity;
        }
    }

    /// Tells every gateway that a device has changed or is gone.
    pub fn announce(&self, device: &str) {
        self.links.values().for_each(|link| link.outbox.post(Topic::Device(device.to_owned())));
    }

    pub fn forget(&mut self, device: &str) {
        self.sightings.remove(device).iter_mut().for_each(|sighting| sighting.assign(0, None, &self.switch));
    }

    pub fn path_of(&self, device: &str) -> Option<DevicePath> {
        self.sightings.get(device)?.path
    }

    /// Returns the activity of the devices whose names come after this one.
    pub fn activity_after(&self, name: &str) -> impl Iterator<Item = &Activity> {
        let later = self.sightings.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, sighting)| &sighting.activity).filter(|activity| activity.last_handshake > 0)
    }

    fn adopt(&mut self, session: u32) {
        let serving = self.links.values().filter(|link| link.standing == Standing::Serving);
        let (tags, Link { tag, outbox, .. }) =
            (BTreeSet::from_iter(serving.map(|link| link.tag)), &self.links[&session]);
        let mut orphans = self.sightings.iter_mut().filter(|(_, it)| it.path.is_some() && !tags.contains(&it.tag));
        for (name, sighting) in orphans.by_ref().take(ADOPTIONS_PER_TICK) {
            sighting.assign(*tag, sighting.path, &self.switch);
            outbox.post(Topic::Adopt(name.clone()));
        }
        self.may_have_orphans = orphans.next().is_some();
    }

    fn note_change(&mut self) {
        self.may_have_orphans = true;
        let has_any = self.links.values().any(|link| link.standing != Standing::Silent);
        self.has_any.send_if_modified(|before| std::mem::replace(before, has_any) != has_any);
    }
}

impl Sighting {
    fn assign(&mut self, tag: GatewayTag, path: Option<DevicePath>, switch: &SharedSwitch) {
        let before = (std::mem::replace(&mut self.tag, tag), std::mem::replace(&mut self.path, path));
        if before != (tag, path) && before.1.or(path).is_some() {
            let routes = &mut switch.lock().devices;
            before.1.inspect(|old| routes.set_holder(old.address, None));
            path.inspect(|new| routes.set_holder(new.address, Some(tag)));
        }
    }
}
