//! Keeps a VPCUser for each person or job that has a VPCSession, and deletes both once they are of no more use.

mod plan;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};
use vpc_api::{
    session::VPCSession,
    tunnel::Tunnel,
    user::{Machine, VPCUser, VPCUserStatus},
};
use vpc_k8s::{
    index::Key,
    objects::{self, ApiError, Only, Readable},
};
use vpc_runtime::logging::LogOnce;
use vpc_types::labels;

use super::caches::Caches;

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The users that need work, each with the machines that have just left.
#[derive(Default)]
struct Backlog {
    users: Mutex<BTreeMap<String, Vec<Machine>>>,
    changed: Notify,
}

impl Backlog {
    fn add(&self, user_id: String, left: impl IntoIterator<Item = Machine>) {
        let mut users = self.users.lock();
        let machines = users.entry(user_id).or_default();
        *machines = plan::latest(std::mem::take(machines).into_iter().chain(left));
        self.changed.notify_one();
    }
}

pub async fn keep(caches: Caches) -> anyhow::Result<()> {
    let (backlog, mut log_once) = (Arc::new(Backlog::default()), LogOnce::default());
    let [of_sessions, of_users, of_tunnels] = [(); 3].map(|()| backlog.clone());
    let _subscriptions = [
        caches.sessions.subscribe(move |change| {
            change.new.iter().filter_map(|it| it.readable()).for_each(|it| of_sessions.add(it.spec.user.id(), None));
        }),
        caches.users.subscribe(move |change| of_users.add(change.name().to_owned(), None)),
        caches.tunnels.subscribe(move |change| {
            let gone = change.old.as_ref().filter(|_| change.new.is_none()).and_then(|old| machine_of(old.readable()?));
            gone.into_iter().for_each(|(user_id, machine)| of_tunnels.add(user_id, Some(machine)));
        }),
    ];
    let mut next_sweep = Instant::now() + SWEEP_INTERVAL;
    loop {
        let due = std::mem::take(&mut *backlog.users.lock());
        let mut has_failed = false;
        for (user_id, left) in due {
            if let Err(error) = reconcile(&caches, &user_id, &left).await {
                if !matches!(error, ApiError::Stale) {
                    log_once.raise(&format!("cannot record a user: {error}"));
                }
                backlog.add(user_id, left);
                has_failed = true;
            }
        }
        if has_failed {
            sleep(RETRY_INTERVAL).await;
        }
        if timeout_at(next_sweep, backlog.changed.notified()).await.is_err() || Instant::now() >= next_sweep {
            next_sweep = Instant::now() + SWEEP_INTERVAL;
            caches.users.iter().for_each(|user| backlog.add(user.name_any(), None));
        }
    }
}

fn machine_of(tunnel: &Tunnel) -> Option<(String, Machine)> {
    let identity = tunnel.spec.identity.as_ref()?;
    let user_id = identity.user_ref.as_ref()?.name.clone();
    let machine = Machine {
        name: identity.name.clone(),
        network: tunnel.network()?.to_owned(),
        key_hash: tunnel.labels().get(labels::AGENT_INSTANCE)?.clone(),
        last_seen: Time(Timestamp::from_second(Timestamp::now().as_second()).ok()?),
    };
    Some((user_id, machine))
}

fn session_seconds(caches: &Caches, VPCSession { spec, .. }: &VPCSession) -> Option<i64> {
    let network = caches.networks.get(&spec.network)?;
    // Relays go on serving a network that cannot be read.
    let Some(network) = network.readable() else { return Some(i64::MAX) };
    let provider = network.spec.identity_providers.iter().find(|provider| provider.name == spec.provider)?;
    Some(provider.session_seconds())
}

async fn reconcile(caches: &Caches, user_id: &str, left: &[Machine]) -> objects::Result<()> {
    let Caches { users, sessions: records, .. } = caches;
    let (stored, now) = (records.by(&Key::User(user_id.to_owned())), Timestamp::now());
    let sessions = Vec::from_iter(stored.iter().filter_map(|session| session.readable()));
    let latest = sessions.iter().max_by_key(|session| session.spec.issued_at.0).map(|session| &session.spec.user);
    let record = match (users.get(user_id), latest) {
        (Some(record), _) => record,
        (None, Some(user)) => Arc::new(DeserializeGuard(Ok(users.create(&VPCUser::of(user.clone(), None)).await?))),
        (None, None) => return Ok(()),
    };
    let Some(user) = record.readable() else { return Ok(()) };
    // Each write wakes this task again, which then takes the next step.
    let machines = plan::machines(user, &sessions, left);
    if machines != user.machines() {
        return users.replace_status(user.meta(), &VPCUserStatus { machines }).await.map(drop);
    }
    if let Some(renamed) = latest.filter(|latest| latest.name != user.spec.user.name) {
        return users.patch(user.meta(), json!({"spec": {"name": renamed.name}})).await.map(drop);
    }
    for session in plan::useless(&sessions, |session| session_seconds(caches, session).unwrap_or(0), now) {
        records.delete(session.meta(), Only::ThisObject).await?;
    }
    if sessions.is_empty() && plan::is_forgotten(user, now) {
        users.delete(user.meta(), Only::ThisVersion).await?;
    }
    Ok(())
}
