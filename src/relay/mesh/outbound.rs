//! Runs `Links`: opens the connections that it asks for, and feeds it what arrives on them.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Instant};

use anyhow::{anyhow, bail, ensure};
use kube::ResourceExt;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep_until},
};
use vpc_api::relay::Relay;
use vpc_auth::proof::MacKey;
use vpc_k8s::objects::{Readable, Stored};
use vpc_platform::packets::udp::Path;
use vpc_protocol::{
    binder::Binder,
    control::PING_INTERVAL,
    link::{self, Announcement, LAST_HOP},
};
use vpc_runtime::metrics::Metrics;
use vpc_transport::{
    channel::{Receiver, Sender},
    connect,
};
use vpc_types::key::decode_key;

use super::{
    link::{Opened, Tables},
    links::{Action, Dial, Event, Links},
    peer::ConnectionId,
};
use crate::{Shared, join::identity};

const MAX_QUEUED_EVENTS: usize = 256;

/// The name of each other relay, and whether its direct link currently works.
pub type Reachability = watch::Sender<Vec<(String, bool)>>;

pub async fn run(shared: Arc<Shared>, reachability: Reachability, metrics: Metrics) -> anyhow::Result<()> {
    let peers = metrics.gauges("relay_peers", "Other relays, by the state of the link to them.", &["state"]);
    let gauges =
        [("connected", true), ("disconnected", false)].map(|(state, works)| (peers.with_label_values(&[state]), works));
    let tables = Tables { roster: shared.roster.clone(), switch: shared.switch.clone() };
    let (mut links, relays) = (Links::new(&shared.options.name, tables, Instant::now()), &shared.registration.relays);
    let ((events, mut reported), changed) = (mpsc::channel(MAX_QUEUED_EVENTS), Arc::new(Notify::new()));
    let (_subscription, mut connections) = (relays.notify(&changed), HashMap::new());
    loop {
        tokio::select! {
            Some(event) = reported.recv() => links.handle(event, Instant::now()),
            () = changed.notified() => {
                let listed = relays.all().iter().map(|relay| (relay.name_any(), addresses_of(relay))).collect();
                links.handle(Event::Listed(listed), Instant::now());
            }
            () = sleep_until(links.deadline().into()) => {}
        }
        if let Some(status) = links.poll(Instant::now()) {
            for (gauge, works) in &gauges {
                gauge.set(status.relays.iter().filter(|(_, state)| state == works).count() as i64);
            }
            shared.registration.outages.send_if_modified(|known| std::mem::replace(known, status.outages) != *known);
            reachability.send_replace(status.relays);
        }
        while let Some(action) = links.next_action() {
            match action {
                Action::Dial(id, dial) => {
                    let (shared, events) = (shared.clone(), events.clone());
                    // Dropping the set ends its task.
                    connections.entry(id).or_insert_with(JoinSet::new).spawn(async move {
                        let Err(problem) = attend(&shared, id, &dial, &events).await;
                        events.send(Event::Failed(id, problem)).await.ok();
                    });
                }
                Action::Close(id) => drop(connections.remove(&id)),
                Action::Probe(remote, probe) => {
                    shared.forwarder.underlay.send(Path { remote, local: None }, &probe, probe.len());
                }
            }
        }
    }
}

fn addresses_of(relay: &Stored<Relay>) -> Vec<String> {
    let spec = relay.readable().map(|relay| &relay.spec);
    spec.iter().flat_map(|spec| spec.internal_addresses.iter().chain(&spec.addresses)).cloned().collect()
}

async fn attend(
    shared: &Shared,
    id: ConnectionId,
    dial: &Dial,
    events: &mpsc::Sender<Event>,
) -> anyhow::Result<Infallible> {
    ensure!(!dial.addresses.is_empty(), "its Relay lists no address");
    let (opened, mut sender, mut receiver) =
        connect::race(dial.addresses.iter().map(|address| open(shared, dial, address))).await?;
    let report = async |event| events.send(event).await.map_err(|_| anyhow!("the relay is shutting down"));
    report(Event::Opened(id, Box::new(opened))).await?;
    let mut ping = interval(PING_INTERVAL);
    ping.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            announcement = receiver.receive() => report(Event::Announced(id, Box::new(announcement?))).await?,
            _ = ping.tick() => sender.ping().await?,
        }
    }
}

async fn open(shared: &Shared, dial: &Dial, address: &str) -> anyhow::Result<(Opened, Sender, Receiver)> {
    let (tls, revocation) = identity::current(shared)?;
    let resolved = connect::resolve(&[address]).await;
    ensure!(!resolved.is_empty(), "{address} does not resolve");
    let path = dial.transit_to.as_deref().map_or(link::PATH.to_owned(), link::transit_path);
    let (sender, mut receiver) = shared.forwarder.underlay.connect(resolved, tls.client, path).await?;
    receiver.end_at(revocation);
    let Announcement::Welcome { relay, session, binding_key, udp_addresses, label } = receiver.receive().await? else {
        bail!("it sent no welcome");
    };
    ensure!(relay == dial.relay, "{address} leads to relay {relay}");
    let (key, candidates) = (MacKey::new(&decode_key(&binding_key)?), connect::resolve(&udp_addresses).await);
    let binder = Binder::new(session, key, candidates, Instant::now());
    Ok((Opened { address: address.to_owned(), binder, hop: label.unwrap_or(LAST_HOP) }, sender, receiver))
}
