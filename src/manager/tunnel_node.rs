//! The TunnelNode controller, which maintains the token and the list of agents, and deletes a TunnelNode after its TTL.

mod plan;
mod token;

use std::{collections::HashMap, sync::Arc, time::Duration};

use chrono::Utc;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use vpc_api::{
    claim::{AGENT_HOLDER, Holder},
    condition::{self, Conditioned},
    tunnel_node::{Agent, FINALIZER, TunnelNode, TunnelNodeStatus, node_of_credential},
};
use vpc_k8s::{
    cache::Subscription,
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{Only, Readable, Stored},
    secrets::{self, Owner},
};
use vpc_types::labels::Labels;

use self::plan::{Facts, Timers};
use super::{
    Context,
    caches::tunnel_node_of,
    credential::{self, Credential},
    system,
};

/// Deadlines on the wall clock are checked at least this often, because that clock can jump.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

pub struct TunnelNodeReconciler {
    context: Arc<Context>,
    timers: Mutex<HashMap<String, Timers>>,
}

impl Reconciler for TunnelNodeReconciler {
    type Primary = TunnelNode;
    const NAME: &str = "tunnelnode";

    fn subscribe(self: &Arc<Self>, queue: &Queue<TunnelNode>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        vec![
            self.map(&caches.tunnel_nodes, queue, |this, change, queue| {
                if change.new.as_ref().map(|new| new.uid()) != change.old.as_ref().map(|old| old.uid()) {
                    this.timers.lock().remove(change.name());
                }
                queue.push(change.name());
            }),
            self.map(&caches.secrets, queue, |this, change, queue| match Owner::of(change.name()) {
                Some((Owner::TunnelNode, name)) => queue.push(name),
                _ if [secrets::AUTHORITY, secrets::SIGNING_KEYS].contains(&change.name()) => {
                    queue.push_all(this.context.caches.tunnel_nodes.all())
                }
                _ => {}
            }),
            self.map(&caches.tunnels, queue, |_, change, queue| {
                change.sides().filter_map(tunnel_node_of).for_each(|name| queue.push(name))
            }),
            self.map(&caches.networks, queue, |this, change, queue| {
                queue.push_all(this.context.caches.tunnel_nodes.by(&Key::Network(change.name().to_owned())));
            }),
            self.map(&caches.relays, queue, |this, _, queue| queue.push_all(this.context.caches.tunnel_nodes.all())),
            self.map(&caches.claims, queue, |_, change, queue| {
                if change.alters(|claim| Some((claim.spec.credential.clone(), claim.spec.revoked))) {
                    let ids = change.sides().filter_map(|claim| claim.readable()?.spec.credential.as_deref());
                    ids.filter_map(node_of_credential).for_each(|name| queue.push(name));
                }
                change
                    .old
                    .iter()
                    .filter_map(|claim| claim.readable()?.spec.holder.owner(AGENT_HOLDER))
                    .for_each(|name| queue.push(name));
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, options, events, clock, .. } = &*self.context;
        let credential = Credential::of(&self.context, Owner::TunnelNode, &caches.tunnel_nodes, name);
        let Some(stored) = credential.live_owner(FINALIZER, AGENT_HOLDER).await? else { return Ok(Next::AwaitChange) };
        let Some(node) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };

        let now = Utc::now().timestamp();
        let issued = token::ensure(&self.context, &credential, &stored, now).await;
        let (issued, refusal) = credential::or_else(issued, || token::cached(&credential, &stored))?;
        let (tunnels, network) = (
            caches.tunnels.by(&Key::TunnelNode(name.to_owned())),
            node.network().and_then(|name| caches.networks.get(name)),
        );
        let facts = Facts {
            network_exists: network.is_some(),
            network_allows_egress: network
                .as_ref()
                .and_then(|network| network.readable())
                .is_some_and(|network| network.allows_egress()),
            relay_addresses: network.map(|network| self.relay_addresses(network.labels())).unwrap_or_default(),
            has_enrolled: issued
                .credentials
                .as_ref()
                .and_then(|c| c.id.clone())
                .is_some_and(|id| caches.claims.count(&Key::Credential(id)) > 0),
            credentials: issued.credentials,
            can_issue: refusal.is_ok(),
            tunnels: tunnels.iter().filter_map(|tunnel| tunnel.readable()).collect(),
            grace: options.relay_grace_period,
            observed: clock.now(),
            wall_clock: now,
        };
        let mut plan =
            plan::plan(node, facts, self.timers.lock().entry(name.to_owned()).or_default(), &condition::timestamp());
        (plan.status.tokens_valid_from, plan.status.enrolments) = (issued.valid_from, issued.enrolments);
        if plan.collect {
            caches.tunnel_nodes.delete(stored.meta(), Only::ThisVersion).await?;
            events.normal(&stored, "Collected", "it has been disconnected for spec.ttlAfterDisconnect").await;
            return Ok(Next::AwaitChange);
        }
        // Relays learn of a revocation from the status write, so address allocation must not delay it. The write
        // triggers another reconcile, which does the rest.
        let id_in = |status: &TunnelNodeStatus| status.credentials.as_ref()?.id.clone();
        let is_revocation = node.status.as_ref().and_then(id_in).is_some_and(|old| Some(old) != id_in(&plan.status));
        for agent in plan.status.agents.iter_mut().filter(|_| !is_revocation) {
            self.give_addresses(name, agent).await?;
        }
        self.write_status(&stored, node, plan.status).await?;
        // Clearing the credential records that the token has already been replaced because of these revoked keys.
        for claim in issued.revoked {
            caches.claims.patch(claim.meta(), json!({"spec": {"credential": null}})).await?;
        }
        refusal?;
        let next = [plan.recheck, issued.reissue_in].into_iter().flatten().fold(LONGEST_WAIT, Duration::min);
        Ok(Next::After(next.max(SHORTEST_WAIT)))
    }
}

impl TunnelNodeReconciler {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, timers: Mutex::default() })
    }

    fn relay_addresses(&self, network_labels: &Labels) -> Vec<String> {
        let relays = self.context.caches.relays.all();
        let mut addresses: Vec<_> = relays
            .iter()
            .filter_map(|relay| relay.readable())
            .filter(|relay| relay.is_open_to(network_labels))
            .flat_map(|relay| relay.outside_addresses().cloned())
            .collect();
        addresses.sort();
        addresses.dedup();
        addresses
    }

    /// Gives an agent's entry addresses in the system network, unless it has an address of another network.
    async fn give_addresses(&self, node: &str, agent: &mut Agent) -> anyhow::Result<()> {
        let ranges = system::agent_ranges(self.context.options.overlay_prefix);
        let listed = agent.agent_address.as_deref().filter(|address| !address.is_empty());
        let known = listed.and_then(|address| ranges.owner_of(address.parse().ok()?));
        if listed.is_some() && known.is_none() {
            return Ok(());
        }
        let holder = Holder::entry(AGENT_HOLDER, node, &agent.name);
        let index = system::claim(&self.context.caches.claims, holder, known, ranges.dual_stack_indexes()).await?;
        if Some(index) != known {
            agent
                .agent_addresses
                .retain(|address| address.parse().ok().and_then(|address| ranges.owner_of(address)).is_none());
            agent.agent_addresses.extend(ranges.ipv4_of(index).map(|address| address.to_string()));
            agent.agent_address = Some(ranges.ipv6_of(index).to_string());
        }
        Ok(())
    }

    async fn write_status(
        &self,
        stored: &Stored<TunnelNode>,
        node: &TunnelNode,
        status: TunnelNodeStatus,
    ) -> anyhow::Result<()> {
        let Context { caches, events, .. } = &*self.context;
        if node.status.as_ref() != Some(&status) {
            caches.tunnel_nodes.replace_status(node.meta(), &status).await?;
            events.readiness(stored, node.conditions(), &status.conditions).await;
        }
        let is_gone = |name: &str| status.agents.iter().all(|agent| agent.name != name);
        Ok(system::release(&caches.claims, AGENT_HOLDER, &node.name_any(), is_gone).await?)
    }
}
