//! The programs on the members' hosts. Clients send UDP datagrams, and every host echoes them.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use vpc_protocol::{access::UDP, ip::IpPacket};

use super::{Outcome, World};
use crate::{
    manifests,
    model::{Flow, SUBNETS},
    network::{Event, HostId},
};

/// Each conversation's client has a port of its own from this one on. No policy names these.
const CLIENT_PORTS: u16 = 40_000;

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    /// The address of this machine's member, which may be in another network.
    Member { host: HostId, prefers_ipv4: bool },
    /// A host in this subnet.
    Subnet(u8),
}

#[derive(Clone, Debug)]
pub struct Conversation {
    pub client: HostId,
    pub destination: Destination,
    pub port: u16,
    pub packet_bytes: usize,
    pub interval: Duration,
    /// When the latest request that has been answered was sent.
    pub last_answered: Option<Duration>,
    /// When the last answer arrived, and the longest time between two.
    pub last_answer: Option<Duration>,
    pub longest_pause: Duration,
}

/// What a packet says of itself, so that it can be judged where it arrives.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub sender: u32,
    /// The oldest version of the model that the sender may have been enforcing.
    pub oldest_version: usize,
    conversation: usize,
    requested: Duration,
}

impl Conversation {
    pub fn new(client: HostId, destination: Destination, port: u16, packet_bytes: usize, interval: Duration) -> Self {
        Self {
            client,
            destination,
            port,
            packet_bytes,
            interval,
            last_answered: None,
            last_answer: None,
            longest_pause: Duration::ZERO,
        }
    }
}

impl World {
    pub fn start_conversation(&mut self, conversation: Conversation) {
        self.network.schedule(
            self.network.now + conversation.interval.mul_f64(fastrand::f64()),
            Event::Traffic(self.conversations.len()),
        );
        self.conversations.push(conversation);
    }

    /// Returns the addresses that a conversation runs between, if both ends have one.
    pub(super) fn addresses_of(&self, conversation: &Conversation) -> Option<(IpAddr, IpAddr)> {
        let own = self.agent(conversation.client)?.addresses();
        let mut wanted = match conversation.destination {
            Destination::Member { host, .. } => self.agent(host)?.addresses(),
            Destination::Subnet(subnet) => manifests::subnet_range(subnet).hosts().take(1).collect(),
        };
        let prefers_ipv4 = matches!(conversation.destination, Destination::Member { prefers_ipv4: true, .. });
        wanted.sort_by_key(|address| address.is_ipv4() != prefers_ipv4);
        wanted.into_iter().find_map(|to| Some((*own.iter().find(|own| own.is_ipv4() == to.is_ipv4())?, to)))
    }

    pub(super) fn converse(&mut self, id: usize) -> Outcome {
        let Some(conversation @ Conversation { client, port, packet_bytes, interval, .. }) =
            self.conversations.get(id).cloned()
        else {
            return Ok(());
        };
        self.network.schedule(self.network.now + interval, Event::Traffic(id));
        let Some((from, to)) =
            self.addresses_of(&conversation).filter(|_| self.hosts[client].suspended_since.is_none())
        else {
            return Ok(());
        };
        self.network.enter(client);
        self.send(
            client,
            ((from, CLIENT_PORTS + id as u16).into(), (to, port).into()),
            id,
            self.network.now,
            packet_bytes,
        );
        self.run_agent(client)
    }

    /// Handles a packet that an agent has given to its host.
    pub(super) fn deliver(&mut self, host: HostId, packet: &[u8]) -> Outcome {
        // The others are the ICMP errors with which agents refuse packets.
        let Some((from, to, stamp)) = parse(packet) else { return Ok(()) };
        let (sender, Some((receiver, _))) = (self.members[stamp.sender as usize], &self.hosts[host].installed) else {
            return Ok(());
        };
        let is_request = to.port() < CLIENT_PORTS;
        let (client, server, served) = if is_request { (sender, *receiver, to) } else { (*receiver, sender, from) };
        let subnet = (0..SUBNETS).find(|subnet| manifests::subnet_range(*subnet).contains(&served.ip()));
        self.check_delivery(host, Flow { client, server, subnet, port: served.port() }, stamp)?;
        if is_request {
            self.send(host, (to, from), stamp.conversation, stamp.requested, packet.len());
        } else if let Some(conversation) = self.conversations.get_mut(stamp.conversation).filter(|it| it.client == host)
        {
            let pause = conversation.last_answer.replace(self.network.now).map(|last| self.network.now - last);
            conversation.longest_pause = conversation.longest_pause.max(pause.unwrap_or_default());
            conversation.last_answered = conversation.last_answered.max(Some(stamp.requested));
        }
        Ok(())
    }

    fn send(
        &mut self,
        host: HostId,
        ends: (SocketAddr, SocketAddr),
        conversation: usize,
        requested: Duration,
        bytes: usize,
    ) {
        let super::Host { agent: Some(agent), installed: Some((member, _)), knowledge, .. } = &mut self.hosts[host]
        else {
            return;
        };
        let stamp = Stamp { sender: member.id, oldest_version: knowledge.oldest_version, conversation, requested };
        agent.take_packet(&build(ends, stamp, bytes));
    }
}

/// Builds a UDP packet of `bytes` in all. It has no checksums, since only a kernel would read them.
fn build((from, to): (SocketAddr, SocketAddr), stamp: Stamp, bytes: usize) -> Vec<u8> {
    let [high, low] = (bytes as u16).to_be_bytes();
    let mut packet = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            [&[0x45, 0, high, low, 0, 0, 0x40, 0, 64, UDP, 0, 0][..], &from.octets(), &to.octets()].concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            [&[0x60, 0, 0, 0][..], &(bytes as u16 - 40).to_be_bytes(), &[UDP, 64], &from.octets(), &to.octets()]
                .concat()
        }
        _ => unreachable!("both addresses are of one family"),
    };
    let udp_header = [from.port(), to.port(), (bytes - packet.len()) as u16, 0];
    packet.extend(udp_header.into_iter().flat_map(u16::to_be_bytes));
    let fields = [
        stamp.sender.into(),
        stamp.oldest_version as u64,
        stamp.conversation as u64,
        stamp.requested.as_nanos() as u64,
    ];
    packet.extend(fields.into_iter().flat_map(u64::to_be_bytes));
    packet.append(&mut vec![0; bytes - packet.len()]);
    packet
}

fn parse(packet: &[u8]) -> Option<(SocketAddr, SocketAddr, Stamp)> {
    let ip = IpPacket::parse(packet).filter(|ip| ip.protocol == UDP)?;
    let port = |at: usize| u16::from_be_bytes([ip.payload[at], ip.payload[at + 1]]);
    let field = |at: usize| u64::from_be_bytes(*ip.payload[8 + 8 * at..].first_chunk().unwrap());
    let stamp = Stamp {
        sender: field(0) as u32,
        oldest_version: field(1) as usize,
        conversation: field(2) as usize,
        requested: Duration::from_nanos(field(3)),
    };
    Some(((ip.source, port(0)).into(), (ip.destination, port(2)).into(), stamp))
}
