//! An agent's connection to a relay, from the dial on. It stands in for TCP, TLS and the WebSocket.

use std::{sync::Arc, time::Instant};

use anyhow::{bail, ensure};
use tokio_tungstenite::tungstenite::Message;
use vpc_agent::cores::{
    CONNECT_TIMEOUT, Command, Dial, Event, JOIN_TIMEOUT, Joined, LinkId, Liveness, Presented, Progress, Verdict,
};
use vpc_protocol::control::{SILENCE_LIMIT, ToRelay, connect_path};
use vpc_transport::spool::Spool;
use vpc_types::names::HostPort;

use crate::{
    network::{
        HostId, Network,
        streams::{End, Item},
    },
    trace,
};

pub struct Connection {
    pub id: LinkId,
    pub end: End,
    pub relay: HostId,
    phase: Phase,
    /// When the connection fails, unless something arrives.
    limit: Instant,
}

enum Phase {
    Joining { dial: Box<Dial>, presented: Presented, address: HostPort },
    Joined { liveness: Liveness, spool: Arc<Spool> },
}

/// What a connection has for the agent's cores.
pub enum Input {
    Control(Event),
    Packets(Command),
}

impl Connection {
    pub fn dial(host: HostId, dial: Box<Dial>, presented: Presented, network: &mut Network) -> Self {
        // A real dial tries its addresses 250 ms apart. Each simulated relay has one, and is also given to every member.
        let address = dial.addresses[0].clone();
        let relay = network.host_at(address.as_str().parse().unwrap()).expect("relays keep their addresses");
        let end = network.connect(host, relay, connect_path(dial.handshake.network()));
        Self {
            id: dial.id,
            end,
            relay,
            phase: Phase::Joining { dial, presented, address },
            limit: Instant::now() + CONNECT_TIMEOUT,
        }
    }

    pub fn liveness(&mut self) -> Option<&mut Liveness> {
        if let Phase::Joined { liveness, .. } = &mut self.phase { Some(liveness) } else { None }
    }

    pub fn send(&self, message: &ToRelay, network: &mut Network) {
        network.send(self.end, Item::Message(Message::text(serde_json::to_string(message).unwrap())));
    }

    /// Returns the event that tells the control core of this connection's failure.
    pub fn failure(&self, problem: anyhow::Error) -> Event {
        match self.phase {
            Phase::Joining { .. } => Event::Dialled(self.id, Err(problem)),
            Phase::Joined { .. } => Event::Lost(self.id, problem),
        }
    }

    pub fn receive(&mut self, item: Item, network: &mut Network) -> anyhow::Result<Option<Input>> {
        let now = Instant::now();
        self.limit = now + SILENCE_LIMIT.min(JOIN_TIMEOUT);
        self.liveness().map(|liveness| liveness.heard(now));
        let message = match item {
            Item::Closed => bail!("the connection was closed"),
            Item::Message(Message::Text(text)) => {
                trace::detail(format_args!(
                    "gets from {}: {text:.300}",
                    network.hosts[self.relay].name,
                    text = text.as_str()
                ));
                serde_json::from_str(&text)?
            }
            Item::Message(Message::Binary(frame)) => return Ok(Some(Input::Packets(Command::Frame(frame.into())))),
            Item::Message(Message::Ping(payload)) => {
                network.send(self.end, Item::Message(Message::Pong(payload)));
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let Phase::Joining { dial, presented, address } = &mut self.phase else {
            return Ok(Some(Input::Control(Event::Message(self.id, message))));
        };
        match dial.handshake.receive(message, presented)? {
            Progress::Wait => {}
            Progress::Send(message) => self.send(&message, network),
            Progress::Done(admitted) => {
                let udp_addresses =
                    admitted.welcome.udp_addresses.iter().map(|address| address.parse().unwrap()).collect();
                let (dialled, tcp_address, spool) =
                    (address.clone(), network.hosts[self.relay].endpoint(), Arc::<Spool>::default());
                self.phase = Phase::Joined { liveness: Liveness::new(now), spool: spool.clone() };
                let joined = Joined { admitted: *admitted, dialled, tcp_address, udp_addresses, spool };
                return Ok(Some(Input::Control(Event::Dialled(self.id, Ok(Box::new(joined))))));
            }
        }
        Ok(None)
    }

    /// Sends what is due. Returns an event if there is one, in which case it must be called again.
    pub fn poll(&mut self, now: Instant, network: &mut Network) -> anyhow::Result<Option<Event>> {
        ensure!(now < self.limit, "no answer");
        let Phase::Joined { liveness, spool } = &mut self.phase else { return Ok(None) };
        spool.drain().into_iter().for_each(|frame| network.send(self.end, Item::Message(Message::binary(frame))));
        loop {
            match liveness.poll(now) {
                Some(Verdict::Ping) => network.send(self.end, Item::Message(Message::Ping(Default::default()))),
                Some(Verdict::Report(answer)) => return Ok(Some(Event::Checked(self.id, answer))),
                None => return Ok(None),
            }
        }
    }

    pub fn deadline(&self) -> Instant {
        if let Phase::Joined { liveness, .. } = &self.phase { liveness.deadline().min(self.limit) } else { self.limit }
    }
}
