//! Keeps one thread's links: one to every relay, since a device may come through any.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, interval, sleep, timeout},
};
use vpc_agent::hosting::{Certificate, Link};
use vpc_auth::{
    proof::{PrivateKey, Transcript},
    random_bytes,
};
use vpc_protocol::{
    binder::Binder,
    control::{PING_INTERVAL, Reason, Refusal, RelayInfo},
    devices::{FromGateway, GATEWAY_PATH, PROOF_NETWORK, ToGateway},
    envelope::GatewayTag,
};
use vpc_runtime::{in_progress::InProgress, logging::LogOnce, retry::Backoff, tasks::Tasks};
use vpc_transport::channel::{Receiver, Sender};
use vpc_types::names::HostPort;

use crate::{
    Shared,
    packets::{self, MAX_SESSIONS, Order, Orders},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const MAX_RELAYS: usize = 256;
/// A relay that has gone from the lists is not worth a warning, so only a failure that has lasted this long is logged.
const QUIET_FOR: Duration = Duration::from_secs(15);

/// The addresses of the relays that one relay lists, by name.
type Listing = BTreeMap<String, Vec<HostPort>>;

/// One life of a thread's gateway, under one key and one tag.
struct Gateway {
    shared: Arc<Shared>,
    key: PrivateKey,
    tag: GatewayTag,
    instance: u32,
    orders: Orders,
    linked: InProgress<String>,
    /// What each linked relay lists, by that relay's name.
    listings: watch::Sender<BTreeMap<String, Listing>>,
}

#[derive(Debug, thiserror::Error)]
#[error("that relay is linked already")]
struct AlreadyLinked;

/// Runs the thread's gateway, and starts it anew when its key is replaced or its tag turns out to be another's.
pub async fn keep(shared: Arc<Shared>, thread: usize, topic: String) -> anyhow::Result<()> {
    let mut keys = shared.key.subscribe();
    loop {
        let (key, [tag], mut tasks) = (keys.borrow_and_update().clone(), random_bytes(), Tasks::default());
        let metrics = shared.metrics.labelled("thread", &thread.to_string());
        let (orders, working) = packets::start(&shared, key.clone(), tag, &metrics, &mut tasks)?;
        let (instance, (linked, listings)) = (u32::from_ne_bytes(random_bytes()), Default::default());
        let gateway = Arc::new(Gateway { shared: shared.clone(), key, tag, instance, orders, linked, listings });
        tokio::select! {
            () = gateway.steer(&topic, working) => {}
            Ok(()) = keys.changed() => {}
            error = tasks.failure() => return Err(error),
        }
        shared.readiness.wait(&topic, "starting again");
    }
}

impl Gateway {
    /// Dials the relays that are not linked. It returns if another gateway has the same tag.
    async fn steer(self: &Arc<Self>, topic: &str, working: watch::Receiver<usize>) {
        let (mut links, mut attempts, mut log_once) =
            (JoinSet::new(), HashMap::<_, Attempt>::new(), LogOnce::default());
        let mut last_problem = "starting".to_owned();
        loop {
            let (wanted, is_linked) = (self.unlinked(), !self.listings.borrow().is_empty());
            attempts.retain(|addresses, attempt| attempt.not_before.is_none() || wanted.contains(addresses));
            for addresses in wanted {
                let attempt = attempts.entry(addresses.clone()).or_insert_with(Attempt::new);
                if attempt.not_before.take_if(|time| *time <= Instant::now()).is_some() {
                    let this = self.clone();
                    links.spawn(async move { (this.link(&addresses).await, addresses) });
                }
            }
            match *working.borrow() {
                0 if is_linked => self.shared.readiness.wait(topic, "no relay answers over UDP, which a gateway needs"),
                0 => self.shared.readiness.wait(topic, &last_problem),
                _ => self.shared.readiness.done(topic),
            }
            let ended = tokio::select! {
                Some(Ok(ended)) = links.join_next() => Some(ended),
                () = sleep(REVIEW_INTERVAL) => None,
            };
            let Some(((has_lasted, problem), addresses)) = ended else { continue };
            let refusal = problem.downcast_ref::<Refusal>().map(|refusal| refusal.reason);
            if refusal == Some(Reason::Duplicate) {
                return;
            }
            let attempt = attempts.entry(addresses.clone()).or_insert_with(Attempt::new);
            if has_lasted {
                *attempt = Attempt::new();
            }
            attempt.not_before = Some(Instant::now() + attempt.backoff.next_delay());
            if !problem.is::<AlreadyLinked>() {
                last_problem = format!("no link to the relay at {}: {problem:#}", addresses[0]);
                if refusal.is_some() || self.listings.borrow().is_empty() || attempt.since.elapsed() >= QUIET_FOR {
                    log_once.raise(&last_problem);
                }
            }
        }
    }

    /// Returns the addresses of each listed relay that has no link or, without any link, each address that may lead to one.
    fn unlinked(&self) -> Vec<Vec<HostPort>> {
        let listings = self.listings.borrow();
        if listings.is_empty() {
            return self.shared.hosting.known_relays().into_iter().map(|address| vec![address]).collect();
        }
        let unlinked = listings.values().flatten().filter(|(name, _)| !listings.contains_key(*name));
        unlinked.map(|(_, addresses)| addresses.clone()).collect()
    }

    /// Runs one link. Returns whether it came about, and why it has ended.
    async fn link(&self, addresses: &[HostPort]) -> (bool, anyhow::Error) {
        let open = async {
            let mut link = self.shared.hosting.open(addresses, GATEWAY_PATH).await?;
            let joined = timeout(JOIN_TIMEOUT, self.join(&mut link)).await.ok().context("the join timed out")??;
            anyhow::Ok((link, joined))
        };
        let (Link { socket: (sender, receiver), certificate }, (relay, binder, _only_one)) = match Box::pin(open).await
        {
            Ok(opened) => opened,
            Err(problem) => return (false, problem),
        };
        let (reports, queued) = mpsc::channel(2 * MAX_SESSIONS);
        self.orders.send(Order::Linked { relay: relay.clone(), binder: Box::new(binder), reports }).await;
        self.listings.send_modify(|listings| drop(listings.insert(relay.clone(), Listing::new())));
        let Err(problem) = tokio::select! {
            ended = self.listen(&relay, receiver, &certificate) => ended,
            ended = self.speak(sender, queued) => ended,
            () = self.shared.hosting.revocation_of(&certificate) => Err(anyhow::anyhow!("its certificate is revoked")),
        };
        self.listings.send_modify(|listings| drop(listings.remove(&relay)));
        self.orders.send(Order::Unlinked { relay }).await;
        (true, problem)
    }

    async fn join(
        &self,
        Link { socket: (sender, receiver), .. }: &mut Link,
    ) -> anyhow::Result<(String, Binder, impl Send + use<>)> {
        let ToGateway::Challenge { relay, key: challenge } = receiver.receive().await? else {
            bail!("it sent no challenge")
        };
        let (only_one, public_key) = (self.linked.take(relay.clone(), 1).ok_or(AlreadyLinked)?, self.key.public());
        let transcript = Transcript { network: PROOF_NETWORK, relay: &relay, ca: None, challenge, agent: public_key };
        let keys = transcript.as_agent(&self.key)?;
        sender
            .send(&FromGateway::Join { public_key, proof: keys.proof(), tag: self.tag, instance: self.instance })
            .await?;
        match receiver.receive().await? {
            ToGateway::Welcome { session, udp_addresses } => {
                let candidates = self.shared.hosting.resolve(&udp_addresses).await;
                Ok((relay, Binder::new(session, keys.binding, candidates, Instant::now().into_std()), only_one))
            }
            ToGateway::Refused(refusal) => bail!(refusal),
            _ => bail!("it sent no welcome"),
        }
    }

    async fn listen(
        &self,
        relay: &str,
        mut receiver: Receiver,
        certificate: &Certificate,
    ) -> anyhow::Result<Infallible> {
        loop {
            match receiver.receive().await? {
                ToGateway::Refused(refusal) => bail!(refusal),
                ToGateway::Trust { bundle, generation } => {
                    self.shared.hosting.update_trust(&bundle, generation, certificate)
                }
                ToGateway::Relay { name, addresses } => {
                    self.list(relay, RelayInfo { name, addresses, shared_addresses: Vec::new() })
                }
                message => self.orders.send(Order::Message { relay: relay.to_owned(), message }).await,
            }
        }
    }

    fn list(&self, lister: &str, relay: RelayInfo) {
        let addresses = Vec::from_iter(relay.addresses.iter().filter_map(|address| address.parse().ok()));
        self.listings.send_modify(|listings| {
            let listing = listings.entry(lister.to_owned()).or_default();
            listing.remove(&relay.name);
            if !addresses.is_empty() && listing.len() < MAX_RELAYS {
                listing.insert(relay.name.clone(), addresses);
            }
        });
        self.shared.hosting.learn_relay(relay);
    }

    async fn speak(&self, mut sender: Sender, mut reports: mpsc::Receiver<FromGateway>) -> anyhow::Result<Infallible> {
        let (mut pings, mut is_draining) = (interval(PING_INTERVAL), self.shared.is_draining.subscribe());
        is_draining.mark_changed();
        loop {
            tokio::select! {
                report = reports.recv() => {
                    sender.feed(&report.context("it has stopped answering over UDP")?).await?;
                    if reports.is_empty() {
                        sender.flush().await?;
                    }
                }
                _ = pings.tick() => sender.ping().await?,
                Ok(()) = is_draining.changed() => {
                    if *is_draining.borrow() {
                        sender.send(&FromGateway::Drain).await?;
                    }
                }
            }
        }
    }
}

struct Attempt {
    backoff: Backoff,
    /// This is `None` while a dial or a link is under way.
    not_before: Option<Instant>,
    since: Instant,
}

impl Attempt {
    fn new() -> Self {
        Self { backoff: RETRY, not_before: Some(Instant::now()), since: Instant::now() }
    }
}
