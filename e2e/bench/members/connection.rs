//! A member's connection to the relay, from the dial on.

use std::{convert::Infallible, sync::Arc, time::Instant};

use anyhow::Context;
use rustls::ClientConfig;
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::{sleep_until, timeout},
};
use vpc_agent::cores::{
    CONNECT_TIMEOUT, Dial, Event, JOIN_TIMEOUT, Joined, LinkId, Liveness, Presented, Progress, Verdict,
};
use vpc_protocol::control::{ToRelay, connect_path};
use vpc_transport::{
    channel::{Incoming, Receiver, Sender},
    connect,
};

use super::member::Input;
use crate::harness::world::RELAY_ADDRESS;

pub enum Order {
    Send(ToRelay),
    Doubt,
    SetCarrier(bool),
}

#[derive(Clone)]
pub struct Credentials {
    pub tls: Arc<ClientConfig>,
    pub presented: Presented,
}

/// Joins, and then serves the connection until it fails or `orders` is closed.
pub async fn run(
    dial: Box<Dial>,
    credentials: Credentials,
    orders: UnboundedReceiver<Order>,
    member: UnboundedSender<Input>,
) {
    let (id, report) = (dial.id, |event| drop(member.send(Input::Control(event))));
    match Box::pin(join(*dial, &credentials)).await {
        Ok((joined, socket)) => {
            report(Event::Dialled(id, Ok(Box::new(joined))));
            let Err(problem) = serve(id, socket, orders, report).await;
            report(Event::Lost(id, problem));
        }
        Err(problem) => report(Event::Dialled(id, Err(problem))),
    }
}

async fn join(
    mut dial: Dial,
    Credentials { tls, presented }: &Credentials,
) -> anyhow::Result<(Joined, (Sender, Receiver))> {
    let (address, path) = (RELAY_ADDRESS.parse()?, connect_path(dial.handshake.network()));
    let stream = timeout(CONNECT_TIMEOUT, connect::tcp(vec![address], None)).await??;
    let caller = Some((&presented.token, dial.handshake.public_key()));
    let upgrade = connect::upgrade(stream, tls.clone(), &path, dial.relay.as_deref(), caller);
    let (mut sender, mut receiver) = timeout(CONNECT_TIMEOUT, upgrade).await??;
    let exchange = async {
        loop {
            match dial.handshake.receive(receiver.receive().await?, presented)? {
                Progress::Wait => {}
                Progress::Send(message) => sender.send(&message).await?,
                Progress::Done(admitted) => return anyhow::Ok(*admitted),
            }
        }
    };
    let (admitted, dialled) = (timeout(JOIN_TIMEOUT, exchange).await??, dial.addresses[0].clone());
    let joined =
        Joined { admitted, dialled, tcp_address: address, udp_addresses: vec![address], spool: Arc::default() };
    Ok((joined, (sender, receiver)))
}

async fn serve(
    id: LinkId,
    (mut sender, mut receiver): (Sender, Receiver),
    mut orders: UnboundedReceiver<Order>,
    report: impl Fn(Event),
) -> anyhow::Result<Infallible> {
    let mut liveness = Liveness::new(Instant::now());
    loop {
        tokio::select! {
            biased;
            incoming = receiver.next() => {
                liveness.heard(Instant::now());
                if let Incoming::Message(message) = incoming? {
                    report(Event::Message(id, message));
                }
            }
            order = orders.recv() => match order.context("closed")? {
                Order::Send(message) => sender.send(&message).await?,
                Order::Doubt => liveness.doubt(),
                Order::SetCarrier(is_carrier) => liveness.set_carrier(is_carrier),
            },
            () = sleep_until(liveness.deadline().into()) => {}
        }
        while let Some(verdict) = liveness.poll(Instant::now()) {
            match verdict {
                Verdict::Ping => sender.ping().await?,
                Verdict::Report(answer) => report(Event::Checked(id, answer)),
            }
        }
    }
}
