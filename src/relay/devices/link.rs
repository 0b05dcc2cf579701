//! Serves one device gateway's control connection.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use anyhow::bail;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout, timeout_at};
use vpc_auth::proof::{PrivateKey, Transcript};
use vpc_k8s::objects::Readable;
use vpc_protocol::{
    control::{Reason, Refusal},
    devices::{FromGateway, PROOF_NETWORK, ToGateway},
};
use vpc_transport::{
    channel::{Receiver, Sender},
    pending::Pending,
};
use vpc_types::key::PublicKey;

use super::gateways::{Outbox, TICK, Topic};
use crate::{Shared, join::connection::FAREWELL_TIMEOUT, members::listing::describe_relay};

pub async fn serve(
    shared: &Shared,
    (mut sender, mut receiver): (Sender, Receiver),
    remote: SocketAddr,
    deadline: Instant,
    pending: &Pending,
) {
    let outbox = Arc::<Outbox>::default();
    let joining = timeout_at(deadline, join(shared, &mut sender, &mut receiver, &outbox, pending));
    let error = match pending.guard(joining).await {
        Ok(Ok(Ok((session, key)))) => {
            tracing::info!(%remote, "a device gateway has connected");
            let Err(error) = tokio::select! {
                ended = listen(shared, session, &mut receiver) => ended,
                ended = speak(shared, session, &outbox, &mut sender) => ended,
                ended = watch_over(shared, session, key, &outbox) => ended,
            };
            shared.feed.gateways.lock().close(session);
            tracing::info!(%remote, "a device gateway has left: {error}");
            error
        }
        Ok(Ok(Err(error))) => error,
        _ => return,
    };
    if let Ok(refusal) = error.downcast::<Refusal>() {
        pending.guard(timeout(FAREWELL_TIMEOUT, sender.send(&ToGateway::Refused(refusal)))).await.ok();
    }
}

/// Returns the gateway's session ID and key, once it has proved that it holds the gateways' key.
async fn join(
    shared: &Shared,
    sender: &mut Sender,
    receiver: &mut Receiver,
    outbox: &Arc<Outbox>,
    pending: &Pending,
) -> anyhow::Result<(u32, PublicKey)> {
    let (relay, challenge) = (&shared.options.name, PrivateKey::generate());
    sender.send(&ToGateway::Challenge { relay: relay.clone(), key: challenge.public() }).await?;
    let FromGateway::Join { public_key, proof, tag, instance } = receiver.receive().await? else {
        bail!(Reason::BadRequest.because("the first message must be a join"))
    };
    let transcript =
        Transcript { network: PROOF_NETWORK, relay, ca: None, challenge: challenge.public(), agent: public_key };
    let keys = transcript.as_relay(&challenge).ok().filter(|keys| keys.accepts(&proof));
    let keys = keys.ok_or_else(|| Reason::BadProof.because("the gateway did not prove that it holds its key"))?;
    check_key(shared, public_key)?;
    pending.finish()?;
    Ok((shared.feed.gateways.lock().open(tag, instance, keys.binding, outbox.clone())?, public_key))
}

fn check_key(shared: &Shared, key: PublicKey) -> Result<(), Refusal> {
    let current = shared.feed.identity.borrow().as_ref().and_then(|identity| identity.gateway_key);
    let cure = "copy private.key from the Secret vpc-device-gateway, which vpc-manager makes";
    let refusal = || Reason::BadCredential.because(format!("this is not the device gateways' key: {cure}"));
    (current == Some(key)).then_some(()).ok_or_else(refusal)
}

async fn listen(shared: &Shared, session: u32, receiver: &mut Receiver) -> anyhow::Result<Infallible> {
    loop {
        tokio::task::consume_budget().await;
        match receiver.receive().await? {
            FromGateway::Report { activity, path, has_handshake }
                if shared.roster.lock().devices.get(&activity.name).is_some() =>
            {
                shared.feed.gateways.lock().report(session, activity, path, has_handshake);
            }
            FromGateway::Drain => shared.feed.gateways.lock().drain(session),
            _ => {}
        }
    }
}

/// Runs the gateway's timers, and ends its connection once its key has been replaced.
async fn watch_over(shared: &Shared, session: u32, key: PublicKey, outbox: &Outbox) -> anyhow::Result<Infallible> {
    let (mut identity, mut ticks) = (shared.feed.identity.clone(), interval(TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    identity.mark_changed();
    loop {
        tokio::select! {
            _ = ticks.tick() => anyhow::ensure!(shared.feed.gateways.lock().tick(session), "it has connected again"),
            Ok(()) = identity.changed() => {
                check_key(shared, key)?;
                outbox.post(Topic::Trust);
            }
        }
    }
}

async fn speak(shared: &Shared, session: u32, outbox: &Arc<Outbox>, sender: &mut Sender) -> anyhow::Result<Infallible> {
    let of_relays = outbox.clone();
    let _relays = shared.feed.relays.subscribe(move |change| {
        if change.alters(|relay| Some(describe_relay(relay).addresses)) {
            of_relays.post(Topic::Relay(change.name().to_owned()));
        }
    });
    shared.roster.lock().devices.names().for_each(|name| outbox.post(Topic::Device(name.clone())));
    outbox.post(Topic::Synced);
    sender.feed(&ToGateway::Welcome { session, udp_addresses: shared.udp_addresses() }).await?;
    loop {
        while let Some(topic) = outbox.next() {
            if let Some(message) = render(shared, topic) {
                sender.feed(&message).await?;
            }
        }
        sender.flush().await?;
        outbox.arrived.notified().await;
    }
}

fn render(shared: &Shared, topic: Topic) -> Option<ToGateway> {
    Some(match topic {
        Topic::Trust => {
            let identity = shared.feed.identity.borrow();
            let identity = identity.as_ref()?;
            ToGateway::Trust { bundle: identity.bundle.clone(), generation: identity.tls.anchors.generation }
        }
        Topic::Relay(name) => {
            let listed = shared.feed.relays.get(&name).and_then(|relay| relay.readable().map(describe_relay));
            ToGateway::Relay { name, addresses: listed.map(|relay| relay.addresses).unwrap_or_default() }
        }
        Topic::Device(name) => match shared.roster.lock().devices.get(&name) {
            Some(device) => ToGateway::Device(device.listed.clone()),
            None => ToGateway::DeviceGone { name },
        },
        Topic::Synced => ToGateway::Synced,
        Topic::Adopt(name) => ToGateway::Adopt { path: shared.feed.gateways.lock().path_of(&name)?, name },
    })
}
