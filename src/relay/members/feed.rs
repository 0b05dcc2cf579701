//! Watches the cluster, and posts the changes to the members' mailboxes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::Utc;
use k8s_openapi::api::{core::v1::Secret, discovery::v1::EndpointSlice};
use kube::Resource;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{MissedTickBehavior, interval},
};
use vpc_api::{
    device::VPCDevice, network::VPCNetwork, relay::Relay, service::VPCService, session::VPCSession,
    tunnel_node::TunnelNode, user::VPCUser,
};
use vpc_auth::tls::RelayConfig;
use vpc_k8s::{
    Cluster,
    cache::{Cache, Subscription},
    claims::{self, Claims},
    index::Key,
    objects::Readable,
    secrets::{self, CA_CERT, GATEWAY_PUBLIC_KEY, JWKS, OBSERVER_ID, RELAY_CERTIFICATE, TLS_CERT, TLS_KEY},
    sessions, slices,
};
use vpc_runtime::{admin::Readiness, metrics::Metrics, tasks::Tasks};
use vpc_types::key::PublicKey;

use super::{
    access::Access,
    listing::published,
    mailbox::{Change, Topic},
    revocation::{follow_claims, follow_users},
    roster::Roster,
};
use crate::{Options, devices::gateways::Gateways, join::admission};

const CERTIFICATE_TOPIC: &str = "the certificate";

const EXPIRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Identity {
    pub tls: RelayConfig,
    pub bundle: String,
    pub gateway_key: Option<PublicKey>,
    /// The hash of the token with which the plugin asks what this relay observes.
    pub observer_id: Option<String>,
}

pub struct Feed {
    /// The last valid certificate and trust bundle. They stay in use if the Secret is deleted.
    pub identity: watch::Receiver<Option<Identity>>,
    pub networks: Arc<Cache<VPCNetwork>>,
    pub tunnel_nodes: Arc<Cache<TunnelNode>>,
    pub devices: Arc<Cache<VPCDevice>>,
    pub gateways: Arc<Mutex<Gateways>>,
    pub roster: Arc<Mutex<Roster>>,
    pub relays: Arc<Cache<Relay>>,
    pub services: Arc<Cache<VPCService>>,
    pub slices: Arc<Cache<EndpointSlice>>,
    pub claims: Arc<Claims>,
    pub sessions: Arc<Cache<VPCSession>>,
    pub users: Arc<Cache<VPCUser>>,
    pub access: Arc<Access>,
    _subscriptions: [Subscription; 9],
}

impl Feed {
    pub async fn start(
        cluster: &Cluster,
        options: &Options,
        roster: &Arc<Mutex<Roster>>,
        relays: Arc<Cache<Relay>>,
        metrics: &Metrics,
        readiness: &Readiness,
        tasks: &mut Tasks,
    ) -> Self {
        let networks = cluster.all::<VPCNetwork>().watch().start(cluster, tasks).await;
        let services = cluster.all::<VPCService>().watch().indexed(|service| {
            service.readable().map(|service| Key::Network(service.network().to_owned())).into_iter().collect()
        });
        let services =
            services.trimmed(|service| service.status.iter_mut().for_each(|status| status.endpoints = Vec::new()));
        let services = services.start(cluster, tasks).await;
        let access = Access::start(cluster, &networks, &services, roster, metrics, tasks).await;
        let tunnel_nodes = cluster
            .all::<TunnelNode>()
            .watch()
            .trimmed(|node| node.status.iter_mut().for_each(|status| status.agents = Vec::new()));
        let tunnel_nodes = tunnel_nodes.start(cluster, tasks).await;
        let devices = cluster.all::<VPCDevice>().watch().trimmed(|device| {
            device.metadata.annotations = None;
            device.status.iter_mut().for_each(|status| (status.config, status.conditions) = Default::default());
        });
        let devices = devices.packed().start(cluster, tasks).await;
        let gateways = Arc::new(Mutex::new(Gateways::new(roster.lock().switch.clone())));
        tasks.spawn("expiry", expire(roster.clone(), gateways.clone()));
        let claims = claims::watch(cluster).start(cluster, tasks).await;
        let sessions = sessions::watch(cluster).start(cluster, tasks).await;
        let users = cluster.all().watch().packed().start(cluster, tasks).await;
        let slices = slices::watch(cluster, &options.namespace).start(cluster, tasks).await;
        let secrets = cluster.within(&options.namespace).watch().named(RELAY_CERTIFICATE).start(cluster, tasks).await;

        let namespace = &options.namespace;
        let missing = format!(
            "there is no usable Secret {RELAY_CERTIFICATE} in {namespace}: start vpc-manager, or pass its --namespace"
        );
        readiness.wait(CERTIFICATE_TOPIC, &missing);
        if secrets.get(RELAY_CERTIFICATE).is_none() {
            tracing::warn!("{missing}");
        }
        let identity = watch::Sender::new(None);
        let feed = Self {
            identity: identity.subscribe(),
            _subscriptions: [
                follow_networks(&networks, options, roster.clone()),
                follow_tunnel_nodes(&tunnel_nodes, roster.clone()),
                follow_devices(&devices, roster.clone(), gateways.clone()),
                follow_claims(&claims, roster.clone()),
                follow_users(&users, claims.clone(), roster.clone()),
                follow_relays(&relays, roster.clone()),
                follow_services(&services, roster.clone()),
                follow_slices(&slices, roster.clone()),
                follow_certificate(&secrets, identity, roster.clone(), readiness.clone()),
            ],
            roster: roster.clone(),
            networks,
            tunnel_nodes,
            devices,
            gateways,
            relays,
            services,
            slices,
            claims,
            sessions,
            users,
            access,
        };
        // Members reconnect in any order, so an early one must not get the name of one that has yet to return.
        let claims = feed.claims.all();
        roster.lock().reserve_names(claims.iter().filter_map(|claim| claim.readable()), Instant::now());
        feed
    }
}

fn follow_networks(networks: &Cache<VPCNetwork>, options: &Options, roster: Arc<Mutex<Roster>>) -> Subscription {
    let selector = options.network_selector.clone();
    networks.subscribe(move |change| {
        let mut roster = roster.lock();
        let previous = roster.config(change.name()).ok();
        let config = change
            .new
            .as_deref()
            .filter(|stored| stored.meta().deletion_timestamp.is_none())
            .map(|stored| admission::config(stored, selector.as_ref(), previous));
        roster.set_network(change.name(), config);
    })
}

fn follow_tunnel_nodes(tunnel_nodes: &Cache<TunnelNode>, roster: Arc<Mutex<Roster>>) -> Subscription {
    tunnel_nodes.subscribe(move |change| {
        let (mut roster, now) = (roster.lock(), Utc::now().timestamp());
        let had_members = roster.tunnel_nodes.named(change.name()).is_some();
        match roster.tunnel_nodes.set(change.name(), change.new.as_deref()) {
            true if had_members => roster.review_nodes(now),
            true => roster.note_new_credential(),
            false => {}
        }
    })
}

fn follow_devices(
    devices: &Cache<VPCDevice>,
    roster: Arc<Mutex<Roster>>,
    gateways: Arc<Mutex<Gateways>>,
) -> Subscription {
    devices.subscribe(move |change| {
        let device = change.new.as_ref().and_then(|device| device.readable());
        if roster.lock().set_device(change.name(), device, Utc::now().timestamp()) {
            gateways.lock().announce(change.name());
        }
        if device.is_none() {
            gateways.lock().forget(change.name());
        }
    })
}

/// Expires reservations, remembered revocations, sessions, TunnelNodes and devices. It uses the relay's own clock, so it
/// needs neither the manager nor the API.
async fn expire(roster: Arc<Mutex<Roster>>, gateways: Arc<Mutex<Gateways>>) -> anyhow::Result<()> {
    let (mut checked, mut ticks) = (Utc::now().timestamp(), interval(EXPIRY_INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let (mut roster, now) = (roster.lock(), Utc::now().timestamp());
        roster.expire(Instant::now());
        if now != checked {
            roster.review_logins(now);
        }
        if roster.tunnel_nodes.any_expires_within(std::mem::replace(&mut checked, now), now) {
            roster.review_nodes(now);
        }
        while let Some(device) = roster.devices.expired(now) {
            roster.set_device(&device, None, now);
            gateways.lock().announce(&device);
        }
        roster.review_remote_members(now);
    }
}

fn follow_relays(relays: &Cache<Relay>, roster: Arc<Mutex<Roster>>) -> Subscription {
    relays.subscribe(move |change| {
        let [old, new] = [&change.old, &change.new]
            .map(|side| Some(&side.as_ref()?.readable().filter(|relay| relay.is_ready())?.spec));
        if old != new {
            roster.lock().everyone().for_each(|member| member.mailbox.post(Topic::Relays));
        }
    })
}

fn follow_services(services: &Cache<VPCService>, roster: Arc<Mutex<Roster>>) -> Subscription {
    services.subscribe(move |change| {
        // Most changes affect only the endpoints. They are skipped, because members get endpoints from the slices.
        if change.old.as_deref().and_then(published) != change.new.as_deref().and_then(published) {
            let networks = change.sides().filter_map(published).map(|(network, _)| network);
            announce(&roster, networks, &Change::Service(change.name().to_owned()));
        }
    })
}

fn follow_slices(slices: &Cache<EndpointSlice>, roster: Arc<Mutex<Roster>>) -> Subscription {
    slices.subscribe(move |change| {
        announce(&roster, change.sides().filter_map(slices::network_of), &Change::Slice(change.name().to_owned()));
    })
}

fn announce<'a>(roster: &Mutex<Roster>, networks: impl Iterator<Item = &'a str>, change: &Change) {
    let mut networks: Vec<_> = networks.collect();
    networks.dedup();
    let roster = roster.lock();
    for member in networks.into_iter().flat_map(|network| roster.members_of(network)) {
        member.mailbox.post_change(change.clone());
    }
}

fn follow_certificate(
    secrets: &Cache<Secret>,
    identity: watch::Sender<Option<Identity>>,
    roster: Arc<Mutex<Roster>>,
    readiness: Readiness,
) -> Subscription {
    secrets.subscribe(move |change| {
        let Some(secret) = &change.new else { return };
        if let Some(jwks) = secrets::json(secret, JWKS) {
            roster.lock().tunnel_nodes.jwks = jwks;
        }
        let bundle = secrets::text(secret, CA_CERT).unwrap_or_default();
        match RelayConfig::new(&secrets::pair(secret, TLS_CERT, TLS_KEY), &bundle) {
            Ok(tls) => {
                let gateway_key = secrets::text(secret, GATEWAY_PUBLIC_KEY).and_then(|key| key.try_into().ok());
                let observer_id = secrets::text(secret, OBSERVER_ID);
                identity.send_replace(Some(Identity { tls, bundle, gateway_key, observer_id }));
                readiness.done(CERTIFICATE_TOPIC);
                roster.lock().everyone().for_each(|member| member.mailbox.post(Topic::Trust));
            }
            Err(error) => tracing::warn!(
                "cannot use Secret {RELAY_CERTIFICATE} ({error}): delete it, and vpc-manager makes a new one"
            ),
        }
    })
}
