//! Maintains a Tunnel and an AddressClaim for each connection, and deletes Tunnels that have no connection. Joins do
//! not wait for this controller.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{Resource, ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use serde_json::{Value, json};
use vpc_api::{
    claim::AddressClaim,
    common::NameRef,
    tunnel::{Identity, PodRef, Tunnel, TunnelSpec, TunnelStatus},
    tunnel_node::TunnelNode,
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    claims::{self, Claims},
    controller::{Next, Queue, Reconciler},
    objects::{self, ApiError, Only, Readable, Stored},
};
use vpc_protocol::control::{Diagnosis, MemberState, Reason, Refusal};
use vpc_types::{
    credential::{DEVICE, IDENTITY_PROVIDER, NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE},
    labels,
};

use super::registration::Registration;
use crate::{
    join::{
        addresses::{Claimed, check_enrolment, claim_for},
        admission::{Admission, Issuer, Pod},
    },
    members::{mailbox::Topic, member::MemberConnection, revocation::enrolment_deleted, roster::Roster},
    rush::Rush,
};

const RECHECK_WITHOUT_NAME: Duration = Duration::from_secs(2);
const RECHECK_IN_RUSH: Duration = Duration::from_secs(8);
const PARALLEL_DELETES: usize = 32;

pub struct TunnelKeeper {
    relay: String,
    roster: Arc<Mutex<Roster>>,
    tunnels: Arc<Cache<Tunnel>>,
    claims: Arc<Claims>,
    tunnel_nodes: Arc<Cache<TunnelNode>>,
    registration: Arc<Registration>,
    queue: OnceLock<Queue<Tunnel>>,
    rush: Arc<Rush>,
}

impl Reconciler for TunnelKeeper {
    type Primary = Tunnel;
    const NAME: &str = "tunnel";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Tunnel>) -> Vec<Subscription> {
        self.queue.set(queue.clone()).ok();
        self.roster.lock().everyone().for_each(|member| queue.push(&member.tunnel));
        vec![
            self.map(&self.tunnels, queue, |this, change, queue| {
                queue.push(change.name());
                change.new.iter().for_each(|tunnel| this.roster.lock().take_labels(change.name(), tunnel.labels()));
            }),
            self.map(&self.tunnel_nodes, queue, |this, change, queue| {
                let [old, new] = [&change.old, &change.new].map(|node| {
                    let spec = node.as_ref().and_then(|node| node.readable()).map(|node| &node.spec);
                    (spec.and_then(|spec| spec.max_agents), spec.and_then(|spec| spec.user.as_ref()))
                });
                if old != new {
                    this.roster
                        .lock()
                        .everyone()
                        .filter(|member| member.admission.tunnel_node() == Some(change.name()))
                        .for_each(|member| queue.push(&member.tunnel));
                }
            }),
            self.map(&self.claims, queue, |this, change, queue| {
                // A key that another relay has just enrolled may push one of ours over the TunnelNode's `maxAgents`.
                if let (None, Some(id)) =
                    (&change.old, change.new.as_ref().and_then(|new| new.readable()?.spec.credential.as_ref()))
                {
                    let roster = this.roster.lock();
                    if roster.tunnel_nodes.get(id).is_some_and(|node| node.max_agents.is_some()) {
                        roster
                            .everyone()
                            .filter(|member| member.admission.token_id == *id)
                            .for_each(|member| queue.push(&member.tunnel));
                    }
                }
                // A new claim affects a member that has another index under the same key, because it may have to move.
                let concerned = match change.sides().next().and_then(Readable::readable) {
                    Some(claim) if change.old.is_none() => this.claims.held_by(&claim.spec.holder),
                    claim => claim.cloned().into_iter().collect(),
                };
                for AddressClaim { spec, .. } in concerned {
                    if let (Some(network), Some(index)) = (&spec.holder.network, spec.index)
                        && let Some(member) = this.roster.lock().at(network, index)
                    {
                        queue.push(&member.tunnel);
                    }
                }
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let member = self.roster.lock().by_tunnel(name);
        let tunnel = self.tunnels.get(name);
        if !self.registration.owns_name() && (member.is_some() || tunnel.is_some()) {
            return Ok(Next::After(RECHECK_WITHOUT_NAME));
        }
        let staying = match member {
            Some(member) if self.ensure_claim(&member).await? => Some(member),
            _ => None,
        };
        match (staying, tunnel) {
            (None, None) => {}
            // Members need no Tunnel to talk, so the joins get the processor first.
            _ if self.rush.is_on(Instant::now()) => return Ok(Next::After(RECHECK_IN_RUSH)),
            (Some(member), _) => self.ensure_tunnel(&member).await?,
            (None, Some(tunnel)) => self.tunnels.delete(tunnel.meta(), Only::ThisObject).await?,
        }
        Ok(Next::AwaitChange)
    }
}

impl TunnelKeeper {
    pub fn new(
        relay: &str,
        roster: Arc<Mutex<Roster>>,
        tunnels: Arc<Cache<Tunnel>>,
        claims: Arc<Claims>,
        tunnel_nodes: Arc<Cache<TunnelNode>>,
        registration: Arc<Registration>,
        rush: Arc<Rush>,
    ) -> Arc<Self> {
        Arc::new(Self {
            relay: relay.to_owned(),
            roster,
            tunnels,
            claims,
            tunnel_nodes,
            registration,
            queue: OnceLock::new(),
            rush,
        })
    }

    pub fn refresh(&self, tunnel: &str) {
        self.queue.get().inspect(|queue| queue.push(tunnel));
    }

    pub async fn delete_all(&self) -> objects::Result<()> {
        let tunnels = stream::iter(self.tunnels.iter()).map(Ok);
        tunnels
            .try_for_each_concurrent(PARALLEL_DELETES, async |tunnel| {
                self.tunnels.api.delete(tunnel.meta(), Only::ThisObject).await
            })
            .await
    }

    /// Recreates or updates the member's claim, and returns whether the member may stay. A member whose address has
    /// gone to another is expelled, and rejoins for a new one. A deleted enrolment is not recreated, because deleting
    /// it is how an administrator ends it.
    async fn ensure_claim(&self, member: &MemberConnection) -> objects::Result<bool> {
        if member.admission.device().is_some() {
            return Ok(self.check_claim_of_device(member));
        }
        let wanted = claim_for(&member.admission, Claimed { index: member.index, named_since: member.named_since });
        let (is_enrolled, ranges) = (member.admission.tunnel_node().is_some(), member.admission.ranges);
        if ranges.ipv4_of(member.index).is_none()
            && self.claims.dual_stack_index_of(&wanted.spec.holder, ranges).is_some()
        {
            self.roster.lock().expel(member, Reason::AddressChanged.because("an IPv4 address is now free for it"));
            return Ok(false);
        }
        // Two relays that know the member by different names must not keep overwriting each other's claim.
        let has_other_names = member.is_silent()
            || self.roster.lock().directory().at(member.member_id()).any(|place| place.names != wanted.spec.names);
        let is_current = |claim: &Stored<AddressClaim>| {
            let Some(AddressClaim { spec, .. }) = claim.readable() else { return false };
            // The claim must record an enrolment. Any valid one will do, or two relays could keep overwriting it.
            spec.holder == wanted.spec.holder
                && (spec.revoked
                    || spec.named_since.is_some()
                        && (spec.names == wanted.spec.names || has_other_names)
                        && (!is_enrolled || self.is_enrolment(spec.credential.as_deref())))
        };
        let held = self.claims.get(&wanted.name_any()).is_some_and(|claim| is_current(&claim))
            || if is_enrolled { self.claims.renew(&wanted).await? } else { self.claims.acquire(&wanted).await? };
        let max_agents =
            self.roster.lock().tunnel_nodes.get(&member.admission.token_id).and_then(|node| node.max_agents);
        let lost = || match is_enrolled && self.claims.held_by(&wanted.spec.holder).is_empty() {
            true => Err(enrolment_deleted()),
            false => Err(address_lost()),
        };
        let verdict = if held { check_enrolment(&self.claims, &member.admission, max_agents) } else { lost() };
        Ok(verdict.map_err(|refusal| self.roster.lock().expel(member, refusal)).is_ok())
    }

    /// Expels a device whose address has gone to another. The manager restores a claim that is merely missing.
    fn check_claim_of_device(&self, member: &MemberConnection) -> bool {
        let wanted = claim_for(&member.admission, Claimed { index: member.index, named_since: member.named_since });
        let verdict = match self.claims.get(&wanted.name_any()) {
            Some(claim) if !claims::is_held_by(&claim, &wanted.spec.holder) => Err(address_lost()),
            _ => check_enrolment(&self.claims, &member.admission, None),
        };
        verdict.map_err(|refusal| self.roster.lock().expel(member, refusal)).is_ok()
    }

    fn is_enrolment(&self, credential: Option<&str>) -> bool {
        credential.is_some_and(|id| self.roster.lock().tunnel_nodes.get(id).is_some())
    }

    async fn ensure_tunnel(&self, member: &MemberConnection) -> objects::Result<()> {
        let node = member.admission.tunnel_node().and_then(|name| self.tunnel_nodes.get(name));
        let user_of_node = node.and_then(|node| node.readable()?.spec.user.clone());
        let (wanted, mut status) = describe(member, &self.relay, user_of_node);
        let mut tunnel = match self.tunnels.get(&member.tunnel) {
            Some(tunnel) => tunnel,
            None => Arc::new(match self.tunnels.create(&wanted).await {
                // The Tunnel exists, but has lost the label that our watch selects.
                Err(ApiError::Stale) => self.tunnels.api.get(&member.tunnel).await?.ok_or(ApiError::Stale)?,
                created => DeserializeGuard(Ok(created?)),
            }),
        };
        if let Some(patch) = repair(&tunnel, &wanted) {
            tunnel = Arc::new(self.tunnels.patch(tunnel.meta(), patch).await?);
        }
        let asked = member.probes.lock().follow(tunnel.annotations());
        asked.into_iter().for_each(|(id, to)| member.mailbox.post(Topic::Probe { id, to }));
        status.probes = member.probes.lock().results();
        if tunnel.readable().is_none_or(|tunnel| tunnel.status.clone().unwrap_or_default() != status) {
            self.tunnels.replace_status(tunnel.meta(), &status).await?;
        }
        Ok(())
    }
}

fn address_lost() -> Refusal {
    Reason::AddressChanged.because("its address has passed to another member")
}

/// Returns the merge patch that undoes any edits to the spec or to our labels. Labels that others add are kept.
fn repair(found: &Stored<Tunnel>, wanted: &Tunnel) -> Option<Value> {
    let is_surplus = |key: &&String| labels::reserved_domain(key).is_some() && !wanted.labels().contains_key(*key);
    let surplus: Vec<_> = found.labels().keys().filter(is_surplus).collect();
    let spec = found.readable().map(|found| &found.spec);
    if surplus.is_empty() && labels::contains(found.labels(), wanted.labels()) && spec == Some(&wanted.spec) {
        return None;
    }
    let mut patch = json!({"metadata": {"labels": wanted.labels()}, "spec": wanted.spec});
    surplus.into_iter().for_each(|key| patch["metadata"]["labels"][key] = Value::Null);
    for field in json!(spec).as_object().into_iter().flat_map(|spec| spec.keys()) {
        patch["spec"].as_object_mut()?.entry(field).or_insert(Value::Null);
    }
    for field in json!(spec)["identity"].as_object().into_iter().flat_map(|identity| identity.keys()) {
        patch["spec"]["identity"].as_object_mut()?.entry(field).or_insert(Value::Null);
    }
    Some(patch)
}

fn describe(member: &MemberConnection, relay: &str, user_of_node: Option<String>) -> (Tunnel, TunnelStatus) {
    let admission = &member.admission;
    let spec = TunnelSpec {
        network_ref: NameRef::to(&admission.network),
        relay_ref: Some(NameRef::to(relay)),
        public_key: Some(admission.key.to_string()),
        identity: Some(identity(admission, user_of_node)),
        pod_ref: labelled_pod(admission),
        zone: admission.zone.clone(),
        node_name: admission.node_name.clone(),
    };
    let mut tunnel = Tunnel::new(&member.tunnel, spec);
    tunnel.metadata.labels = Some(admission.tunnel_labels(relay));
    let prefixes = if member.is_silent() { Vec::new() } else { member.prefixes() };
    let addresses: Vec<_> = prefixes.iter().map(ToString::to_string).collect();
    let advertised_routes =
        if addresses.is_empty() { Vec::new() } else { admission.routes.iter().map(ToString::to_string).collect() };
    let (MemberState { ready, terminating, backends_version, backends_digest }, generation) = *member.state.lock();
    let state_generation = generation.filter(|_| !addresses.is_empty());
    let backends_version = backends_version.filter(|_| labels::is_gateway(&admission.labels) && !addresses.is_empty());
    let backends_digest = backends_version.and(backends_digest);
    let (ready, terminating) = ((!ready).then_some(false), terminating.then_some(true));
    let Diagnosis { cluster_node, closed_ports } = member.diagnosis.lock().clone();
    let status = TunnelStatus {
        advertised_domains: admission
            .domains
            .iter()
            .filter(|_| !addresses.is_empty())
            .map(ToString::to_string)
            .collect(),
        addresses,
        advertised_routes,
        ready,
        terminating,
        state_generation,
        backends_version,
        backends_digest,
        cluster_node,
        closed_ports,
        probes: Vec::new(),
    };
    (tunnel, status)
}

fn identity(admission: &Admission, user_of_node: Option<String>) -> Identity {
    let (kind, issuer, name) = match &admission.issuer {
        Issuer::Network => (NETWORK_TOKEN, admission.network.clone(), &admission.name),
        Issuer::TunnelNode(node) => (TUNNEL_NODE, node.clone(), &admission.name),
        Issuer::Account(pod, _) => (SERVICE_ACCOUNT, format!("{}/{}", pod.namespace, pod.account), &pod.name),
        Issuer::Provider(login) => (IDENTITY_PROVIDER, login.provider.clone(), &admission.name),
        Issuer::Device => (DEVICE, admission.name.clone(), &admission.name),
    };
    let (user, user_ref) =
        admission.login().map(|login| (login.user.name.clone(), NameRef::to(&login.user_id))).unzip();
    Identity { kind: kind.to_owned(), issuer, name: name.clone(), user: user.or(user_of_node), user_ref }
}

/// Returns the member's pod if it has the network label, because the manager watches only such pods.
fn labelled_pod(admission: &Admission) -> Option<PodRef> {
    let Issuer::Account(Pod { namespace, name, uid, .. }, offered) = admission.issuer.clone() else { return None };
    offered.contains_key(labels::NETWORK).then_some(PodRef { namespace, name, uid })
}
