//! A running relay, without the sockets on which it listens.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use vpc_k8s::{Cluster, controller};
use vpc_runtime::{admin::Readiness, metrics::Metrics, tasks::Tasks};
use vpc_transport::{
    channel::{Receiver, Sender},
    pending::Handshakes,
};
use vpc_types::{labels, occupancy::Occupancy};

use super::{
    Options, Shared, drain,
    forward::forwarder::Forwarder,
    join::{addresses::Addresses, connection, handshake::HANDSHAKE_TIMEOUT, listener::MAX_CONNECTIONS, pods::Pods},
    members::{feed::Feed, roster::Roster},
    mesh::{failure_detector, inbound, outbound},
    objects::{endpoints::Endpoints, own_addresses, registration::Registration, tunnels::TunnelKeeper},
    rush::Rush,
};

pub struct Server {
    pub(crate) shared: Arc<Shared>,
    endpoints: Arc<Endpoints>,
    draining: watch::Sender<bool>,
}

impl Server {
    /// Lists the cluster's objects, registers the relay, and starts its tasks.
    pub async fn start(
        options: Options,
        cluster: &Cluster,
        forwarder: Arc<Forwarder>,
        metrics: &Metrics,
        readiness: &Readiness,
        tasks: &mut Tasks,
    ) -> Self {
        let ((drain, draining), switch) = (watch::channel(false), forwarder.switch.clone());
        let roster = Arc::new(Mutex::new(Roster::new(&options.name, switch.clone(), Instant::now())));
        let (members, counted) = (metrics.gauge("relay_members", "Connected members."), roster.clone());
        metrics.on_scrape(move || members.set(counted.lock().len() as i64));
        let relays = cluster.all().watch().start(cluster, tasks).await;
        let feed = Feed::start(cluster, &options, &roster, relays, metrics, readiness, tasks).await;
        let (claims, outage) = (feed.claims.clone(), crate::flows::outage_before_start(&feed, &options.name));
        let tunnels = cluster.all().watch().labelled(labels::RELAY, &options.name).packed().start(cluster, tasks).await;
        let own_addresses = own_addresses::follow(cluster, &options, readiness, tasks).await;
        let registration =
            Registration::start(cluster, &options, &feed, own_addresses.clone(), draining.clone(), readiness, tasks)
                .await;
        let rush = Arc::new(Rush::new(Instant::now()));
        let keeper = TunnelKeeper::new(
            &options.name,
            roster.clone(),
            tunnels,
            claims.clone(),
            feed.tunnel_nodes.clone(),
            registration.clone(),
            rush.clone(),
        );
        tasks.spawn("Tunnels", controller::run(cluster.clone(), keeper.clone()));

        let joins = metrics.counters("relay_joins_total", "Joins, by their result.", &["result"]);
        for result in
            ["Admitted", "BadCredential", "NotAllowed", "SessionEnded", "Unavailable", "LimitReached", "Overloaded"]
        {
            joins.with_label_values(&[result]);
        }
        let shared = Arc::new(Shared {
            pods: Pods::new(cluster, options.token_review_interval, metrics),
            addresses: Addresses::new(claims, options.max_claims_per_credential),
            recorder: Default::default(),
            flow_meters: crate::flows::Meters::new(metrics),
            audit: crate::audit::Audit::new(&options.name, metrics),
            keeper: keeper.clone(),
            registration: registration.clone(),
            options,
            roster,
            feed,
            switch,
            forwarder,
            own_addresses,
            draining,
            joins,
            rush,
        });
        outage.inspect(|gap| shared.audit.record_gap(gap));
        let reachability = outbound::Reachability::default();
        tasks.spawn("links to other relays", outbound::run(shared.clone(), reachability.clone(), metrics.clone()));
        tasks.spawn("the failure detector", failure_detector::run(shared.clone(), reachability));
        tasks.spawn("this relay's name", drain::follow_displacement(shared.clone()));
        Self { endpoints: Endpoints::start(&shared, cluster, metrics, tasks), shared, draining: drain }
    }

    /// Waits until the relay has a certificate, before which it accepts no connection.
    pub async fn certified(&self) -> anyhow::Result<()> {
        Ok(self.shared.feed.identity.clone().wait_for(Option::is_some).await.map(drop)?)
    }

    /// Serves an agent on a WebSocket that did not come through the relay's listener.
    pub async fn serve_agent(&self, network: String, socket: (Sender, Receiver), remote: SocketAddr) {
        let (deadline, pending) =
            (tokio::time::Instant::now() + HANDSHAKE_TIMEOUT, Handshakes::default().begin(remote.ip()));
        connection::serve(self.shared.clone(), network, socket, remote, deadline, &pending).await;
    }

    /// Serves another relay on such a WebSocket. The caller must have authenticated it.
    pub async fn serve_relay(&self, transit_to: Option<&str>, socket: (Sender, Receiver)) {
        inbound::serve(&self.shared, transit_to, socket).await;
    }

    /// Moves the members to other relays.
    pub async fn drain(&self) {
        drain::run(&self.shared, &self.draining, self.endpoints.clone()).await;
    }

    /// Deletes the relay's objects. Its tasks must have stopped, or they would write them again.
    pub async fn withdraw(&self) {
        self.shared.registration.withdraw(self.shared.keeper.delete_all()).await;
    }

    pub fn occupancy(&self) -> Vec<Occupancy> {
        let relays = self.shared.registration.relays.all().len().max(1);
        self.shared.roster.lock().occupancy(relays * MAX_CONNECTIONS)
    }
}
