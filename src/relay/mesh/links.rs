//! Keeps a link to every other relay, to learn its members and to send datagrams to them.
//!
//! The API is used only to find the relays to dial. A working link is kept even if its Relay object is deleted.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail, ensure};
use kube::ResourceExt;
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{MissedTickBehavior, interval, timeout},
};
use vpc_api::relay::Relay;
use vpc_auth::proof::MacKey;
use vpc_k8s::{cache::Cache, objects::Readable};
use vpc_platform::packets::udp::{Path, Socket};
use vpc_protocol::{
    binder::Binder,
    control::PING_INTERVAL,
    link::{self, Announcement},
    path_monitor::Health,
};
use vpc_runtime::{logging::LogOnce, metrics::Metrics, retry::Backoff};
use vpc_transport::connect::{self, Receiver, Sender};
use vpc_types::key::decode_key;

use super::outages::{self, LinkState};
use crate::{
    Shared,
    forward::switch::LinkId,
    join::{identity, listener::MAX_CONNECTIONS},
    members::{
        access::MemberInfo,
        directory::{Location, MemberId},
    },
};

const MAX_LINKS: usize = 256;
const RECONNECT: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const UDP_TIMEOUT: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(35);
/// A link must be down for this long before it is logged, so that a restart of the other relay causes no warning.
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);

pub struct Links {
    shared: Arc<Shared>,
    relays: Arc<Cache<Relay>>,
    socket: Arc<Socket>,
    /// The most recent link to each relay that this one dials.
    latest: Mutex<HashMap<String, Option<LinkId>>>,
    changed: watch::Sender<()>,
    connected: IntGauge,
    disconnected: IntGauge,
}

/// An open link. Dropping it removes the members that were learned through it.
struct Link<'a> {
    links: &'a Links,
    id: LinkId,
    /// The address that was dialled.
    address: String,
    members: HashSet<MemberId>,
    is_bound: bool,
    has_worked: bool,
}

impl Links {
    pub fn new(shared: Arc<Shared>, relays: Arc<Cache<Relay>>, socket: Arc<Socket>, metrics: &Metrics) -> Arc<Self> {
        let peers = metrics.gauges("relay_peers", "Other relays, by the state of the link to them.", &["state"]);
        let [connected, disconnected] = ["connected", "disconnected"].map(|state| peers.with_label_values(&[state]));
        Arc::new(Self {
            shared,
            relays,
            socket,
            latest: Mutex::default(),
            changed: watch::Sender::new(()),
            connected,
            disconnected,
        })
    }

    /// Returns the name of each other relay, and whether it currently answers over UDP.
    pub fn reachability(&self) -> Vec<(String, bool)> {
        let latest = self.latest.lock().clone();
        let works = |id| self.shared.switch.lock().link(id).is_some_and(|binder| binder.health() == Health::Works);
        latest.into_iter().map(|(name, id)| (name, id.is_some_and(works))).collect()
    }

    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let (notify, mut changed) = (self.changed.clone(), self.changed.subscribe());
        let _subscription = self.relays.subscribe(move |_| notify.send_replace(()));
        let (mut names, mut keepers) = (HashSet::new(), JoinSet::new());
        loop {
            for name in self.relays.all().iter().map(|relay| relay.name_any()) {
                if name != self.shared.options.name && names.len() < MAX_LINKS && names.insert(name.clone()) {
                    keepers.spawn(self.clone().keep_and_report(name));
                }
            }
            tokio::select! {
                _ = changed.changed() => {}
                Some(name) = keepers.join_next() => drop(names.remove(&name?)),
            }
        }
    }

    /// Maintains the link to one relay, and reports its outages. Returns the name once that relay is gone.
    async fn keep_and_report(self: Arc<Self>, name: String) -> String {
        let state = watch::Sender::new(LinkState::NoConnection("no answer".to_owned()));
        tokio::select! {
            () = self.keep(&name, &state) => {}
            never = outages::report(&self.shared.registration.outages, &name, &state) => match never {},
        }
        name
    }

    async fn keep(&self, name: &str, state: &watch::Sender<LinkState>) {
        let (mut backoff, mut log_once, mut worked) = (RECONNECT, LogOnce::default(), Instant::now());
        let mut changed = self.changed.subscribe();
        self.latest.lock().insert(name.to_owned(), None);
        self.disconnected.inc();
        while let Some(addresses) = self.addresses_of(name) {
            let started = Instant::now();
            let Err(problem) = self.attend(name, &addresses, state).await;
            if started.elapsed() > CONNECT_TIMEOUT + UDP_TIMEOUT {
                (backoff, log_once, worked) = (RECONNECT, LogOnce::default(), Instant::now());
            } else if worked.elapsed() > COMPLAIN_AFTER {
                log_once.raise(&format!("relay {name} and its members cannot be reached: {problem:#}"));
            }
            let moved = changed.wait_for(|()| self.addresses_of(name).as_ref() != Some(&addresses));
            timeout(backoff.next_delay(), async { drop(moved.await) }).await.ok();
        }
        self.disconnected.dec();
        self.latest.lock().remove(name);
    }

    fn addresses_of(&self, name: &str) -> Option<Vec<String>> {
        let relay = self.relays.get(name)?;
        let spec = relay.readable().map(|relay| &relay.spec);
        Some(spec.iter().flat_map(|spec| spec.internal_addresses.iter().chain(&spec.addresses)).cloned().collect())
    }

    async fn attend(
        &self,
        name: &str,
        addresses: &[String],
        state: &watch::Sender<LinkState>,
    ) -> anyhow::Result<Infallible> {
        ensure!(!addresses.is_empty(), "its Relay lists no address");
        let dial = connect::race(addresses.iter().map(|address| self.dial(name, address)));
        let dialled = timeout(CONNECT_TIMEOUT, dial).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
        let dialled = dialled.inspect_err(|cause| drop(state.send_replace(LinkState::NoConnection(cause.to_string()))));
        let (address, binder, mut sender, mut receiver) =
            dialled.map_err(|cause| anyhow!("{cause}: allow TCP and UDP to {}", addresses.join(" or ")))?;
        let id = self.shared.switch.lock().add_link(binder);
        self.latest.lock().insert(name.to_owned(), Some(id));
        let mut link = Link { links: self, id, address, members: HashSet::new(), is_bound: false, has_worked: false };

        let (mut tick, mut ping, mut bound) = (interval(TICK), interval(PING_INTERVAL), Instant::now());
        [&mut tick, &mut ping].into_iter().for_each(|timer| timer.set_missed_tick_behavior(MissedTickBehavior::Delay));
        loop {
            tokio::select! {
                announcement = receiver.receive() => link.learn(announcement?)?,
                _ = ping.tick() => sender.ping().await?,
                _ = tick.tick() => {
                    if link.keep_binding(name) {
                        bound = Instant::now();
                    }
                    let now = if link.is_bound { LinkState::Works } else { LinkState::NoUdp };
                    state.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
                    ensure!(bound.elapsed() < UDP_TIMEOUT, "no answer over UDP: allow it to {}", link.address);
                    let has_moved = self.addresses_of(name).is_some_and(|listed| !listed.contains(&link.address));
                    ensure!(!has_moved, "it has a new address");
                }
            }
        }
    }

    async fn dial(&self, name: &str, address: &str) -> anyhow::Result<(String, Binder, Sender, Receiver)> {
        let (tls, revocation) = identity::current(&self.shared)?;
        let resolved = connect::resolve(&[address]).await;
        ensure!(!resolved.is_empty(), "{address} does not resolve");
        let (_, sender, mut receiver) = connect::open(resolved, tls.client, link::PATH).await?;
        receiver.end_at(revocation);
        let Announcement::Welcome { relay, session, binding_key, udp_addresses } = receiver.receive().await? else {
            bail!("it sent no welcome");
        };
        ensure!(relay == name, "{address} leads to relay {relay}");
        let (key, candidates) = (MacKey::new(&decode_key(&binding_key)?), connect::resolve(&udp_addresses).await);
        Ok((address.to_owned(), Binder::new(session, key, candidates, Instant::now()), sender, receiver))
    }
}

impl Link<'_> {
    fn learn(&mut self, announcement: Announcement) -> anyhow::Result<()> {
        let (member_id, location) = match announcement {
            Announcement::Member {
                network_tag,
                index,
                session,
                key,
                names,
                addresses,
                age_millis,
                named_since,
                generation,
                attributes,
                instance,
            } => {
                self.members.insert((network_tag, index));
                ensure!(self.members.len() <= 2 * MAX_CONNECTIONS, "it announces more members than a relay can have");
                let since = Instant::now().checked_sub(Duration::from_millis(age_millis)).unwrap_or_else(Instant::now);
                (
                    (network_tag, index),
                    Some(Location {
                        link: Some(self.id),
                        session,
                        key,
                        names,
                        addresses,
                        since,
                        named_since,
                        generation,
                        member_info: MemberInfo::new(attributes),
                        instance,
                    }),
                )
            }
            Announcement::MemberGone { network_tag, index } => {
                self.members.remove(&(network_tag, index));
                ((network_tag, index), None)
            }
            Announcement::Revoked { network_tag, index, key } => {
                self.links.shared.roster.lock().learn_revocation((network_tag, index), key, self.id);
                return Ok(());
            }
            Announcement::Challenge { network_tag, index } => {
                self.links.shared.roster.lock().challenge_own((network_tag, index));
                return Ok(());
            }
            Announcement::Alive { network_tag, index, instance } => {
                self.links.shared.roster.lock().learn_alive((network_tag, index), instance);
                return Ok(());
            }
            Announcement::Welcome { .. } | Announcement::Unknown => return Ok(()),
        };
        self.links.shared.roster.lock().set_location(member_id, Some(self.id), location);
        Ok(())
    }

    /// Sends the probes that are due, and returns whether UDP gets through.
    fn keep_binding(&mut self, name: &str) -> bool {
        let (probes, is_bound) =
            self.links.shared.switch.lock().link(self.id).map_or_else(Default::default, |binder| {
                (binder.probes(Instant::now(), true), binder.health() == Health::Works)
            });
        for (remote, probe) in probes {
            self.links.socket.send(Path { remote, local: None }, &probe, probe.len());
        }
        if is_bound && !std::mem::replace(&mut self.has_worked, true) {
            tracing::info!("linked to relay {name}");
        }
        self.count_as(is_bound);
        is_bound
    }

    fn count_as(&mut self, is_bound: bool) {
        let change = i64::from(is_bound) - i64::from(std::mem::replace(&mut self.is_bound, is_bound));
        self.links.connected.add(change);
        self.links.disconnected.sub(change);
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        self.count_as(false);
        let mut roster = self.links.shared.roster.lock();
        self.members.drain().for_each(|member_id| roster.lose_location(member_id, self.id, Instant::now()));
        self.links.shared.switch.lock().remove_link(self.id);
    }
}
