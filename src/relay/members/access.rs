//! Caches each closed network's policy set, and notifies the members that a change affects.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use kube::ResourceExt;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::Notify;
use vpc_api::{network::VPCNetwork, policy::VPCPolicy, service::VPCService};
use vpc_k8s::{
    Cluster,
    cache::{Cache, Subscription},
    index::Key,
    objects::{Kind, Readable},
};
use vpc_policy::{PolicySet, Profile};
use vpc_protocol::link::MemberAttributes;
use vpc_runtime::{logging::Throttle, metrics::Metrics, tasks::Tasks};
use vpc_types::labels;

use super::{
    mailbox::{Change, Topic},
    roster::Roster,
};

/// Members hear of policy changes once their network has been quiet for this long, or at the latest after
/// `LONGEST_DELAY`. One `kubectl apply` makes many writes, and the states between them could end allowed connections.
const QUIET: Duration = Duration::from_millis(300);
const LONGEST_DELAY: Duration = Duration::from_millis(1200);
const TICK: Duration = Duration::from_millis(50);

/// A member's labels and routes, with its cached policy matches.
#[derive(Debug)]
pub struct MemberInfo {
    pub attributes: MemberAttributes,
    profile: Mutex<Option<(Weak<PolicySet>, Arc<Profile>)>>,
}

impl MemberInfo {
    pub fn new(attributes: MemberAttributes) -> Arc<Self> {
        Arc::new(Self { attributes, profile: Mutex::default() })
    }

    pub fn profile(&self, policy_set: &Arc<PolicySet>) -> Arc<Profile> {
        let mut known = self.profile.lock();
        known.take_if(|(under, _)| under.as_ptr() != Arc::as_ptr(policy_set));
        let MemberAttributes { labels, routes, domains, .. } = &self.attributes;
        known
            .get_or_insert_with(|| {
                (Arc::downgrade(policy_set), Arc::new(policy_set.profile_with_domains(labels, routes, domains)))
            })
            .1
            .clone()
    }
}

/// The policy and membership changes that members have not been notified of yet.
#[derive(Default)]
pub struct Backlog {
    /// The changed networks, each with the times of its first and its last change.
    networks: Mutex<HashMap<String, (Instant, Instant)>>,
    members: Mutex<Vec<Arc<MemberInfo>>>,
    noted: Notify,
}

impl Backlog {
    pub fn note_member(&self, member_info: Arc<MemberInfo>) {
        self.members.lock().push(member_info);
        self.noted.notify_one();
    }
}

pub struct Access {
    networks: Arc<Cache<VPCNetwork>>,
    policies: Arc<Cache<VPCPolicy>>,
    services: Arc<Cache<VPCService>>,
    policy_sets: Mutex<HashMap<String, Arc<PolicySet>>>,
    backlog: Arc<Backlog>,
    denials: IntCounter,
    log: Mutex<Throttle>,
}

impl Access {
    pub async fn start(
        cluster: &Cluster,
        networks: &Arc<Cache<VPCNetwork>>,
        services: &Arc<Cache<VPCService>>,
        roster: &Arc<Mutex<Roster>>,
        metrics: &Metrics,
        tasks: &mut Tasks,
    ) -> Arc<Self> {
        let policies = cluster.all::<VPCPolicy>().watch().trimmed(|policy| policy.status = None);
        let policies =
            policies.indexed(|policy| policy.readable().iter().map(|p| Key::Network(p.network().to_owned())).collect());
        let policies = policies.start(cluster, tasks).await;
        let access = Arc::new(Self {
            networks: networks.clone(),
            policies,
            services: services.clone(),
            policy_sets: Mutex::default(),
            backlog: roster.lock().backlog.clone(),
            denials: metrics.counter("relay_denied_lookups_total", "Times that a member was refused a peer by policy."),
            log: Mutex::default(),
        });
        let subscriptions = [
            access.follow(&access.policies, |policy| (policy.network().to_owned(), policy.spec.clone())),
            access.follow(services, |service| (service.network().to_owned(), (service.spec.clone(), service.ports()))),
            access.follow(networks, |network| (network.name_any(), (network.is_closed(), network.proxies().to_vec()))),
        ];
        let (this, roster) = (access.clone(), roster.clone());
        tasks.spawn("policies", async move {
            let _subscriptions = subscriptions;
            loop {
                this.backlog.noted.notified().await;
                tokio::time::sleep(TICK).await;
                this.announce(&roster.lock(), Instant::now());
            }
        });
        access
    }

    pub fn policy_set(&self, network: &str) -> Arc<PolicySet> {
        // The lock is held throughout, so that an invalidation cannot come between reading the caches and storing the
        // result.
        let mut policy_sets = self.policy_sets.lock();
        if let Some(policy_set) = policy_sets.get(network) {
            return policy_set.clone();
        }
        let key = Key::Network(network.to_owned());
        let (policies, services) = (self.policies.by(&key), self.services.by(&key));
        let services: HashMap<_, _> =
            services.iter().filter_map(|stored| Some((stored.name_any(), stored.readable()?))).collect();
        let (stored, policies) = (self.networks.get(network), policies.iter().filter_map(|policy| policy.readable()));
        let proxies = stored.as_deref().and_then(Readable::readable).map_or(&[][..], VPCNetwork::proxies);
        let policy_set = PolicySet::with_proxies(policies, |name| services.get(name).copied(), proxies);
        policy_sets.entry(network.to_owned()).or_insert(Arc::new(policy_set)).clone()
    }

    pub fn note_denial(&self, network: &str, from: &str, to: &str) {
        self.denials.inc();
        if let Some(unlogged) = self.log.lock().admit(Instant::now()) {
            tracing::warn!(network, from, to, unlogged, "denied: no VPCPolicy joins these two");
        }
    }

    /// Invalidates a network's policy set when an object in `cache` changes. `aspect` returns an object's network, and
    /// the parts of the object that the policy set depends on.
    fn follow<K: Kind, T: PartialEq + 'static>(
        self: &Arc<Self>,
        cache: &Cache<K>,
        aspect: fn(&K) -> (String, T),
    ) -> Subscription {
        let this = self.clone();
        cache.subscribe(move |change| {
            if change.alters(|object| Some(aspect(object))) {
                for (network, _) in change.sides().filter_map(Readable::readable).map(aspect) {
                    this.policy_sets.lock().remove(&network);
                    let now = Instant::now();
                    this.backlog.networks.lock().entry(network).or_insert((now, now)).1 = now;
                }
                this.backlog.noted.notify_one();
            }
        })
    }

    fn announce(&self, roster: &Roster, now: Instant) {
        let mut networks = self.backlog.networks.lock();
        for (network, _) in
            networks.extract_if(|_, (first, last)| now - *last >= QUIET || now - *first >= LONGEST_DELAY)
        {
            roster.members_of(&network).for_each(|member| member.mailbox.post(Topic::Access));
        }
        if !networks.is_empty() {
            self.backlog.noted.notify_one();
        }
        drop(networks);
        // The labels of a service's members determine who may see the service and each of its endpoints.
        let mut concerned = HashSet::new();
        for member_info in std::mem::take(&mut *self.backlog.members.lock()) {
            let labels = &member_info.attributes.labels;
            let Some(network) = labels.get(labels::NETWORK) else { continue };
            let has_it = |service: &VPCService| {
                service.selects(labels) || service.spec.service_ref.is_some() && labels::is_gateway(labels)
            };
            let services = self.services.by(&Key::Network(network.clone()));
            concerned.extend(
                services.iter().filter(|s| s.readable().is_some_and(has_it)).map(|s| (network.clone(), s.name_any())),
            );
        }
        for (network, service) in concerned {
            roster.members_of(&network).for_each(|member| member.mailbox.post_change(Change::Service(service.clone())));
        }
    }
}
