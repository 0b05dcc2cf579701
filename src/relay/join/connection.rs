//! Serves one agent's control connection, from the WebSocket upgrade until it closes.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::bail;
use chrono::Utc;
use futures::future::OptionFuture;
use tokio::time::{Instant, timeout, timeout_at};
use vpc_auth::{
    proof::{PrivateKey, Transcript},
    token::Token,
};
use vpc_protocol::audit::Identity;
use vpc_protocol::control::{Join, Reason, Refusal, ToAgent, ToRelay, Welcome};
use vpc_transport::{
    channel::{Malformed, Receiver, Sender},
    pending::{Evicted, Pending, Stage},
};
use vpc_types::credential::{DEVICE, SERVICE_ACCOUNT, TUNNEL_NODE};

use super::{
    admission::{self, Admission, Bearer, Issuer, Pod},
    disclosure,
    logins::{self, Login, Offered},
    trail::{self, Presence},
};
use crate::{
    Shared,
    audit::{Event, Subject, Unverified},
    drain,
    flows::{self, Intake},
    members::{mailbox::Topic, member::MemberConnection, session::Session, view::View},
};

pub const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
/// A key's holder has this long to answer when another process joins with its key. A holder that was merely slow gets
/// the key back when it rejoins, and from then on has `DUPLICATE_TIMEOUT`.
const RESTART_TIMEOUT: Duration = Duration::from_millis(300);
const DUPLICATE_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn serve(
    shared: Arc<Shared>,
    network: String,
    (mut sender, mut receiver): (Sender, Receiver),
    remote: SocketAddr,
    deadline: Instant,
    pending: &Pending,
) {
    let mut subject = Box::new(Subject::new(&network, remote));
    let joined = pending
        .guard(Box::pin(join(&shared, &network, &mut subject, (&mut sender, &mut receiver), deadline, pending)))
        .await;
    let error = match joined.unwrap_or_else(|evicted| Err(evicted.into())) {
        Ok((member, token)) => {
            drop(subject);
            let presence = Presence::begin(&shared.audit, &member, remote);
            let (name, tunnel) = (&member.admission.name, &member.tunnel);
            shared.joins.with_label_values(&["Admitted"]).inc();
            let user = member.admission.login().map(|login| login.user.name.as_str());
            tracing::info!(network, name, tunnel, user, %remote, "joined");
            shared.rush.note_join(Instant::now().into_std());
            shared.keeper.refresh(tunnel);
            let (renewed, mut intake) = (Offered::default(), Intake::default());
            let review = async {
                match (&member.admission.issuer, token) {
                    (Issuer::Account(pod, _), Some(token)) => {
                        Box::pin(shared.pods.watch_over(pod, token, &renewed.token)).await
                    }
                    (Issuer::Provider(login), token) => {
                        *renewed.token.lock() = token;
                        *renewed.renews.lock() = login.renews;
                        Box::pin(logins::watch_over(&shared, &member, &renewed)).await
                    }
                    _ => std::future::pending().await,
                }
            };
            let error = tokio::select! {
                biased;
                refusal = member.mailbox.closed() => refusal.into(),
                Err(refusal) = review => {
                    shared.roster.lock().expel(&member, refusal.clone());
                    refusal.into()
                }
                Err(error) = listen(&shared, &member, &renewed, &mut intake, &mut receiver) => error,
                Err(error) = speak(&shared, &member, &mut sender) => error,
            };
            intake.end(&shared, &member);
            presence.end(&error);
            shared.roster.lock().leave(&member);
            shared.keeper.refresh(tunnel);
            tracing::info!(network, name, tunnel, "left: {error}");
            error
        }
        Err(error) => {
            // The metric records the real cause, although a caller without a credential is told less.
            let cause = error.root_cause().downcast_ref::<Refusal>().cloned().or_else(|| refusal_in(&error));
            let failure = if error.is::<Evicted>() { "Overloaded" } else { "HandshakeFailed" };
            if let Some(Refusal { reason, message }) = &cause {
                shared.audit.record(Event::Refusal, &subject, Some(*reason), Some(message));
            }
            let result = cause.map_or(failure.to_owned(), |refusal| format!("{:?}", refusal.reason));
            shared.joins.with_label_values(&[&result]).inc();
            // Anyone can trigger this line, so it is not logged by default. The agent gets the reason in its refusal.
            tracing::debug!(network, %remote, "refused: {result}");
            error
        }
    };
    if let Some(refusal) = refusal_in(&error) {
        pending.guard(timeout(FAREWELL_TIMEOUT, sender.send(&ToAgent::Refused(refusal)))).await.ok();
    }
}

fn refusal_in(error: &anyhow::Error) -> Option<Refusal> {
    let malformed =
        || error.downcast_ref::<Malformed>().map(|malformed| Reason::BadRequest.because(malformed.to_string()));
    error.downcast_ref::<Refusal>().cloned().or_else(malformed)
}

/// Runs the join handshake, and adds to `subject` what it learns. Returns the new member and its token.
async fn join(
    shared: &Shared,
    network: &str,
    subject: &mut Subject,
    (sender, receiver): (&mut Sender, &mut Receiver),
    deadline: Instant,
    pending: &Pending,
) -> anyhow::Result<(Arc<MemberConnection>, Option<Token>)> {
    let (relay, challenge) = (&shared.options.name, PrivateKey::generate());
    let key = challenge.public();
    let exchange = async {
        sender
            .send(&ToAgent::Challenge {
                relay: relay.clone(),
                key,
                capabilities: admission::CAPABILITIES.map(String::from).to_vec(),
            })
            .await?;
        loop {
            match receiver.receive().await? {
                ToRelay::Join(join) => return Ok(*join),
                ToRelay::Unknown => {}
                _ => bail!(Reason::BadRequest.because("the first message must be a join")),
            }
        }
    };
    let mut join = timeout_at(deadline, exchange).await??;
    subject.unverified = Some(Unverified::of(&join));
    // A device belongs to the gateway that it has come to last, so there the newest process has priority.
    let held_since = Utc::now().timestamp_millis() * if join.credential.kind == DEVICE { -1 } else { 1 };
    join.instance.iter_mut().for_each(|instance| _ = instance.held_since.get_or_insert(held_since));

    let ca = join.credential.ca.as_deref();
    if ca.is_some_and(|ca| !logins::anchors(shared).fingerprints().iter().any(|own| own == ca)) {
        bail!(Reason::BadProof.because("the agent has connected to a relay with another CA: check the link"));
    }
    let keys = Transcript { network, relay, ca, challenge: key, agent: join.public_key }.as_relay(&challenge);
    let keys = keys.ok().filter(|keys| keys.accepts(&join.proof));
    let keys = keys.ok_or_else(|| Reason::BadProof.because("the agent did not prove that it holds its key"))?;
    subject.identity.key = Some(join.public_key);
    let login = logins::identify(shared, network, &join.credential, join.public_key);
    login.iter().flatten().for_each(|login| trail::add_login(&mut subject.identity, login));
    let pod_token =
        join.credential.token.clone().filter(|_| join.credential.kind == SERVICE_ACCOUNT && login.is_none());
    if pod_token.is_some() {
        pending.advance(Stage::Review);
    }
    let pod = OptionFuture::from(pod_token.as_ref().map(|token| shared.pods.identify(token))).await.transpose()?;
    pod.as_ref().inspect(|pod| trail::add_pod(&mut subject.identity, pod));
    let (credential, agent) = (join.credential.clone(), Some(join.public_key));
    let (mut admission, max_agents) = authenticate(shared, network, join, pod.clone(), login, &mut subject.identity)
        .map_err(|cause| {
            let told = disclosure::refusal_of_stranger(shared, network, &credential, agent, pod.as_ref());
            told.into_iter().fold(anyhow::Error::from(cause), anyhow::Error::context)
        })?;
    pending.finish()?;
    if let Some(login) = admission.login() {
        admission.issuer = Issuer::Provider(Box::new(Box::pin(logins::spend(shared, &admission, login)).await?));
    }
    // This comes before the claim is renewed, which would write a clone's name into the claim.
    yield_to_holder(shared, &admission).await?;
    drain::check_name(shared)?;
    let index = shared.addresses.index_for(&admission, max_agents, shared.rush.is_on(now())).await?;
    drain::check_name(shared)?;
    let member = shared.roster.lock().join(admission, index, keys.binding, (now(), Utc::now().timestamp()))?;
    // Even a standby gets the trust bundle, because it may be the only connection that hears of a revoked certificate.
    member.mailbox.post(Topic::Trust);
    if member.admission.login().is_some() {
        member.mailbox.post(Topic::Session);
    }
    if *shared.draining.borrow() {
        member.mailbox.post(Topic::Drain);
    }
    Ok((member, credential.token))
}

/// Fails if another process has held the key for longer and answers a ping in time.
async fn yield_to_holder(shared: &Shared, admission: &Admission) -> Result<(), Refusal> {
    let Some((instance, index)) = admission.instance.zip(shared.addresses.held(admission)) else { return Ok(()) };
    let Some(verdict) = shared.roster.lock().contend((admission.network_tag, index), instance) else { return Ok(()) };
    let patience = if instance.is_patient { DUPLICATE_TIMEOUT } else { RESTART_TIMEOUT };
    timeout(patience, verdict).await.ok().and_then(Result::ok).map_or(Ok(()), Err)
}

/// Returns the admission, and the number of keys that its credential may enrol.
fn authenticate(
    shared: &Shared,
    network: &str,
    join: Join,
    pod: Option<Pod>,
    login: Option<Result<Login, Refusal>>,
    identity: &mut Identity,
) -> Result<(Admission, Option<usize>), Refusal> {
    let login = login.transpose()?.map(Box::new);
    let enrolled = shared.addresses.credentials_of(network, join.public_key);
    let (roster, now) = (shared.roster.lock(), Utc::now().timestamp());
    let token = join.credential.token.as_ref();
    let node = (join.credential.kind == TUNNEL_NODE && login.is_none())
        .then(|| roster.tunnel_nodes.identify(token, &enrolled, now))
        .transpose()?;
    node.inspect(|node| trail::add_tunnel_node(identity, &node.name));
    let device = (join.credential.kind == DEVICE && login.is_none())
        .then(|| roster.devices.identify(network, token.map_or("", Token::reveal), Some(join.public_key)))
        .transpose()?;
    // The network is looked up after the token check, so that the timing does not reveal whether the network exists.
    let config = roster.config(network)?;
    let bearer = node
        .map(Bearer::TunnelNode)
        .or(pod.map(Bearer::Pod))
        .or(login.map(Bearer::Login))
        .or(device.map(Bearer::Device))
        .unwrap_or(Bearer::Unchecked);
    let admission = admission::admit(network, config, bearer, join)?;
    *identity = admission.identity();
    roster.review(&admission, now)?;
    Ok((admission, node.and_then(|node| node.max_agents)))
}

/// Handles the agent's messages. It never waits for the writer, so an agent that is busy sending cannot cause a
/// deadlock.
async fn listen(
    shared: &Shared,
    member: &Arc<MemberConnection>,
    renewed: &Offered,
    intake: &mut Intake,
    receiver: &mut Receiver,
) -> anyhow::Result<Infallible> {
    let mut session = Session::new(member, &shared.roster, &shared.switch, now());
    loop {
        // Buffered messages need no I/O, so without this a flood of them would never yield to other tasks.
        tokio::task::consume_budget().await;
        let effects = match timeout_at(session.deadline().into(), receiver.next()).await {
            Ok(incoming) => session.on_frame(incoming?, now())?,
            Err(_) => session.on_timeout(now()),
        };
        if let Some(mut frame) = effects.datagrams {
            shared.forwarder.take_frame(member.session, &mut frame);
        }
        if let Some((token, renews)) = effects.renewed_token {
            (*renewed.token.lock(), *renewed.renews.lock()) = (Some(token), renews);
            renewed.arrived.notify_one();
        }
        if let Some(input) = effects.for_flow_log {
            intake.take(shared, member, input, now());
        }
        if effects.refreshes_tunnel {
            shared.keeper.refresh(&member.tunnel);
        }
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

async fn speak(shared: &Shared, member: &MemberConnection, sender: &mut Sender) -> anyhow::Result<Infallible> {
    let MemberConnection { admission, index, session, .. } = member;
    let (udp_addresses, held_since) =
        (shared.udp_addresses(), admission.instance.and_then(|instance| instance.held_since));
    let allowed_routes = (!admission.domains.is_empty()).then(|| admission.allowed_routes.clone());
    let (ranges, index, session) = (admission.ranges, *index, *session);
    let welcome = Welcome { ranges, index, session, udp_addresses, held_since, allowed_routes };
    sender.feed(&ToAgent::Welcome(welcome)).await?;
    let mut view = View::new(&shared.feed, member);
    loop {
        for item in view.sort(member.mailbox.take()) {
            for message in view.render(item) {
                if matches!(message, ToAgent::Network(_)) {
                    flows::note_settings_sent(shared, member);
                }
                sender.feed(&message).await?;
            }
            // Most items of a policy review send nothing, so without this the loop would not yield to other tasks.
            tokio::task::consume_budget().await;
        }
        sender.flush().await?;
        tokio::select! {
            () = member.mailbox.arrival() => {}
            () = member.challenged.notified() => sender.ping().await?,
            frames = member.spool.take() => sender.send_frames(frames).await?,
        }
    }
}
