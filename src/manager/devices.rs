//! Gives each VPCDevice its addresses, and keeps its status. Relays and gateways enforce removal and expiry by themselves.

mod endpoint;
mod plan;
mod recent;
mod routes;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::OptionFuture, stream};
use k8s_openapi::{api::core::v1::Service, jiff::Timestamp};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use vpc_api::{
    claim::{AddressClaim, DEVICE_HOLDER, Holder},
    condition::{self, Conditioned},
    device::VPCDevice,
    tunnel::Tunnel,
};
use vpc_auth::proof::PrivateKey;
use vpc_k8s::{
    Cluster,
    cache::{Cache, Subscription},
    claims::is_held_by,
    index::{Change, Key},
    objects::{ApiError, Kind, Readable, Result},
    secrets::DEVICE_GATEWAY,
};
use vpc_policy::PolicySet;
use vpc_runtime::{logging::LogOnce, retry::Backoff, tasks::Tasks};
use vpc_types::{
    address::{Index, Ranges},
    credential::{DEVICE, credential_of_device},
    key::seed_of,
    labels,
};

pub use self::plan::listed_index;
use self::{
    plan::{Facts, NetworkFacts},
    recent::Recent,
    routes::Router,
};
use super::{Context, authority, caches::Caches};

/// The pause between passes, which lets one pass handle a burst of changes.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
/// This bounds a wait for an expiry, during which the wall clock may be set.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A router or a gateway that has gone still counts for this long, and a relay's address for as long as its pod may take to
/// return.
const LINGER: Duration = Duration::from_secs(10);
const RELAY_LINGER: Duration = Duration::from_secs(120);
const PARALLEL_DEVICES: usize = 8;

/// What needs another look.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Everything,
    Network(String),
    /// The devices that have this public key.
    Key(String),
    Device(String),
}

#[derive(Clone, Default)]
struct Backlog {
    work: Arc<Mutex<BTreeSet<Work>>>,
    changed: Arc<Notify>,
}

struct Keeper {
    context: Arc<Context>,
    service: Option<Arc<Cache<Service>>>,
    backlog: Backlog,
    /// Work that falls due without any change, such as at an expiry.
    timers: BTreeMap<Work, Timestamp>,
    routers: HashMap<String, Recent<Router>>,
    gateways: Recent<()>,
    relays: Recent<endpoint::RelayAddresses>,
}

pub async fn keep(cluster: Cluster, context: Arc<Context>) -> anyhow::Result<()> {
    let (options, mut tasks) = (&context.options, Tasks::default());
    let watch = |name| cluster.within(&options.namespace).watch().named(name).start(&cluster, &mut tasks);
    let (service, backlog) =
        (OptionFuture::from(options.device_service.as_deref().map(watch)).await, Backlog::default());
    let _subscriptions = backlog.follow_all(&context.caches, service.as_deref());
    let (timers, routers, gateways, relays) = Default::default();
    let mut keeper = Keeper { context, service, backlog, timers, routers, gateways, relays };
    let (mut backoff, mut log_once) = (RETRY, LogOnce::default());
    loop {
        match keeper.pass().await {
            Ok(()) => backoff.reset(),
            Err(ApiError::Stale) => backoff.wait().await,
            Err(error) => {
                log_once.raise(&format!("cannot update a VPCDevice: {error}"));
                backoff.wait().await;
            }
        }
        sleep(PAUSE).await;
        let until = |due: &Timestamp| Timestamp::now().duration_until(*due).try_into().unwrap_or_default();
        let wait = keeper.timers.values().map(until).fold(LONGEST_WAIT, Duration::min);
        tokio::select! {
            _ = timeout(wait, keeper.backlog.changed.notified()) => {}
            error = tasks.failure() => return Err(error),
        }
    }
}

impl Backlog {
    fn add(&self, work: impl IntoIterator<Item = Work>) {
        for work in work {
            self.work.lock().insert(work);
            self.changed.notify_one();
        }
    }

    /// Adds the work that `concerns` names for both sides of each change that `matters`.
    fn follow<K: Kind>(
        &self,
        cache: &Cache<K>,
        matters: fn(&Change<K>) -> bool,
        concerns: fn(&K) -> Option<Work>,
    ) -> Subscription {
        let this = self.clone();
        cache.subscribe(move |change| {
            this.add(change.sides().filter(|_| matters(change)).filter_map(|it| concerns(it.readable()?)))
        })
    }

    fn follow_all(&self, caches: &Caches, service: Option<&Cache<Service>>) -> Vec<Subscription> {
        let mut subscriptions = vec![
            self.follow(&caches.devices, |_| true, |device| Some(Work::Key(device.spec.public_key.clone()))),
            self.follow(&caches.networks, |_| true, |network| Some(Work::Network(network.name_any()))),
            self.follow(
                &caches.policies,
                |change| change.alters(|policy| Some(policy.spec.clone())),
                |policy| Some(Work::Network(policy.network().to_owned())),
            ),
            self.follow(&caches.relays, |_| true, |_| Some(Work::Everything)),
            self.follow(&caches.secrets, |change| change.name() == DEVICE_GATEWAY, |_| Some(Work::Everything)),
            self.follow(
                &caches.claims,
                |_| true,
                |claim| (claim.spec.holder.kind == DEVICE_HOLDER).then(|| Work::Device(claim.spec.holder.name.clone())),
            ),
            self.follow(
                &caches.tunnels,
                |_| true,
                |tunnel| device_of(tunnel).map(|name| Work::Device(name.to_owned())),
            ),
            self.follow(
                &caches.tunnels,
                |change| change.alters(Router::of),
                |tunnel| Some(Work::Network(tunnel.network()?.to_owned())),
            ),
        ];
        subscriptions.extend(service.map(|service| self.follow(service, |_| true, |_| Some(Work::Everything))));
        subscriptions
    }
}

impl Keeper {
    async fn pass(&mut self) -> Result<()> {
        let (context, now) = (self.context.clone(), Timestamp::now());
        let (caches, mut work) = (&context.caches, std::mem::take(&mut *self.backlog.work.lock()));
        work.extend(self.timers.extract_if(.., |_, due| *due <= now).map(|(work, _)| work));
        self.routers.retain(|network, _| caches.devices.count(&Key::Network(network.clone())) > 0);

        let mut by_network = BTreeMap::<_, BTreeMap<_, _>>::new();
        let stored = work.into_iter().flat_map(|work| match work {
            Work::Everything => caches.devices.all(),
            Work::Network(network) => caches.devices.by(&Key::Network(network)),
            Work::Key(key) => caches.devices.by(&Key::PublicKey(key)),
            Work::Device(name) => Vec::from_iter(caches.devices.get(&name)),
        });
        for device in stored.filter_map(|device| device.readable().cloned()) {
            let expiry = device.spec.expires_at.as_ref().map(|time| time.0).filter(|time| *time > now);
            self.timers.extend(expiry.map(|time| (Work::Device(device.name_any()), time)));
            by_network.entry(device.network().to_owned()).or_default().insert(device.name_any(), device);
        }
        self.timers.retain(|work, _| !matches!(work, Work::Device(name) if caches.devices.get(name).is_none()));

        let mut outcome = Ok(());
        for (network, devices) in by_network {
            let facts = &self.facts_of(&network);
            let settle = async |device: VPCDevice| (settle(&context, &device, facts).await, device.name_any());
            let settled = Vec::from_iter(devices.into_values().map(settle));
            let mut results = stream::iter(settled).buffer_unordered(PARALLEL_DEVICES);
            while let Some((result, name)) = results.next().await {
                self.backlog.add(result.is_err().then_some(Work::Device(name)));
                outcome = outcome.and(result);
            }
        }
        outcome
    }

    fn facts_of(&mut self, name: &str) -> NetworkFacts {
        let (Context { caches, options, .. }, now) = (&*self.context, Instant::now().into_std());
        let relays = caches.relays.all();
        let relays = Vec::from_iter(relays.iter().filter_map(|relay| relay.readable()));
        let has_gateway = relays.iter().any(|relay| relay.is_ready() && relay.spec.device_gateway);
        let (gateways, gateway_review) = self.gateways.update(has_gateway.then_some(()), LINGER, now);
        let usable = relays.iter().filter(|relay| relay.is_ready() && (relay.spec.device_gateway || !has_gateway));
        let (relays, relay_review) =
            self.relays.update(usable.map(|it| endpoint::RelayAddresses::of(it)), RELAY_LINGER, now);
        let gateway_review = gateway_review.into_iter().chain(relay_review).min();
        let tunnels = caches.tunnels.by(&Key::Routers(name.to_owned()));
        let offered = tunnels.iter().filter_map(|tunnel| Router::of(tunnel.readable()?));
        let (routers, router_review) = self.routers.entry(name.to_owned()).or_default().update(offered, LINGER, now);
        for (work, review) in [(Work::Everything, gateway_review), (Work::Network(name.to_owned()), router_review)] {
            self.timers.extend(review.map(|after| (work, Timestamp::now() + after)));
        }

        let policies = caches.policies.by(&Key::Network(name.to_owned()));
        let service = self.service.as_ref().and_then(|cache| cache.all().first()?.readable().cloned());
        NetworkFacts {
            network: caches.networks.get(name).map(|network| network.readable().cloned()),
            gateway_key: caches
                .secrets
                .get(DEVICE_GATEWAY)
                .and_then(|secret| authority::gateway_key_in(&secret))
                .map(|key| (key.public(), key)),
            has_gateway: !gateways.is_empty(),
            endpoints: endpoint::Endpoints::find(options.device_endpoint.as_ref(), service.as_ref(), &relays),
            routers,
            // Only ranges matter here, so the policies' services are left out.
            policy_set: PolicySet::new(policies.iter().filter_map(|policy| policy.readable()), |_| None),
        }
    }
}

async fn settle(context: &Context, device: &VPCDevice, of_network: &NetworkFacts) -> Result<()> {
    tokio::task::consume_budget().await;
    let was_accepted = device.status.as_ref().is_some_and(|status| status.public_key.is_some());
    // Relays go on serving a network that cannot be read or has lost its status, and so must keep its devices.
    if device.metadata.deletion_timestamp.is_some() || of_network.is_unknown() && was_accepted {
        return Ok(());
    }
    let (caches, name) = (&context.caches, device.name_any());
    let key_problem = key_problem(caches, device, of_network.gateway_key.as_ref().map(|(_, key)| key));
    let index = match of_network.ranges() {
        Some(ranges) => claim(caches, device, ranges, key_problem.is_none()).await?,
        None => None,
    };
    let named =
        Key::Label { network: device.network().to_owned(), key: labels::AGENT_NAME.to_owned(), value: name.clone() };
    let is_up = |tunnel: &Tunnel| {
        device_of(tunnel).is_some() && tunnel.status.as_ref().is_some_and(|it| !it.addresses.is_empty())
    };
    let tunnels = caches.tunnels.by(&named);
    let tunnels = tunnels.iter().filter_map(|tunnel| tunnel.readable()).filter(|tunnel| is_up(tunnel));
    let answers = tunnels.map(|tunnel| tunnel.status.as_ref().is_some_and(|status| status.ready != Some(false))).max();

    let mut status = plan::status(device, of_network, Facts { key_problem, index, answers, now: Timestamp::now() });
    let old = device.conditions();
    status.conditions = condition::merge(old, status.conditions, device.metadata.generation, &condition::timestamp());
    if device.status.as_ref() != Some(&status) {
        let written = caches.devices.replace_status(&device.metadata, &status).await?;
        context.events.readiness(&written, old, &status.conditions).await;
    }
    Ok(())
}

/// Returns why the device may not have its key. Of several devices, the one that has it already keeps it. Its claim shows
/// that after a restore, which keeps neither statuses nor ages.
fn key_problem(caches: &Caches, device: &VPCDevice, gateway_key: Option<&PrivateKey>) -> Option<condition::Problem> {
    let is_sound =
        |key: &_| device.is_accepted() || gateway_key.is_none_or(|own| !own.finds_weak(*key) && own.public() != *key);
    let Some(key) = device.key().filter(is_sound) else {
        return Some((
            "InvalidKey",
            "spec.publicKey is not a device's key: give the one that `wg pubkey` prints".to_owned(),
        ));
    };
    let rivals = caches.devices.by(&Key::PublicKey(device.spec.public_key.clone()));
    let rank = |rival: &&VPCDevice| {
        let has_claim = caches.claims.count(&Key::Credential(credential_of_device(&rival.name_any(), key))) > 0;
        (!rival.is_accepted(), !has_claim, rival.creation_timestamp())
    };
    let holder = rivals.iter().filter_map(|rival| rival.readable()).min_by_key(rank)?.name_any();
    (holder != device.name_any())
        .then(|| ("KeyInUse", format!("VPCDevice {holder} has this key: give each device its own")))
}

/// Returns the device's index: the one in its status, else one that it has claimed, else a free one. A device whose key
/// is refused keeps its index, but gets no new one.
async fn claim(caches: &Caches, device: &VPCDevice, ranges: Ranges, is_accepted: bool) -> Result<Option<Index>> {
    let (claims, name) = (&caches.claims, device.name_any());
    let (holder, listed) = (Holder::device(device.network(), &name), listed_index(device, ranges));
    let Some(key) = device.key().filter(|_| is_accepted) else { return Ok(listed) };
    let credential = Some(credential_of_device(&name, key));
    let on = |index| AddressClaim::on(ranges.prefix.id(), Some(index), holder.clone(), credential.clone());
    let stored = listed.and_then(|index| claims.get(&on(index).name_any())).filter(|claim| is_held_by(claim, &holder));
    if stored.is_some_and(|claim| {
        claim.readable().is_some_and(|claim| claim.spec.credential == credential || claim.spec.revoked)
    }) {
        return Ok(listed);
    }
    let held = claims.held_by(&holder).into_iter().filter(|claim| claim.spec.network_id == ranges.prefix.id());
    let candidates = listed.into_iter().chain(held.filter_map(|claim| claim.spec.index));
    let candidates = candidates.chain(ranges.probe_order(seed_of(format!("device {name}").as_bytes())));
    Ok(claims.allocate(candidates.map(on)).await?.and_then(|claim| claim.spec.index))
}

fn device_of(tunnel: &Tunnel) -> Option<&str> {
    tunnel.spec.identity.as_ref().filter(|identity| identity.kind == DEVICE).map(|identity| identity.issuer.as_str())
}
