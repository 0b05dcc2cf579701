//! A member that validates nothing. It encrypts any packet that it is given, for a peer key that it reads from the API.

use std::{
    fs,
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use boringtun::noise::{Tunn, TunnResult};
use serde_json::json;
use tun_rs::checksum;

use super::{
    api::{TUNNEL, text},
    host::Host,
    member::{DATA, Member, header},
    wait,
    world::{Credential, World},
};

const KEY: u8 = 0x52;
const DIRECT: u8 = 5;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

pub struct Rogue {
    pub member: Member,
    udp: UdpSocket,
    /// The member's addresses, IPv6 first.
    addresses: Vec<IpAddr>,
}

/// A WireGuard session with one member. Replies always come through the relay.
pub struct Session<'a> {
    rogue: &'a Rogue,
    tunnel: Tunn,
    peer: u32,
    direct: Option<SocketAddr>,
}

impl Rogue {
    /// Joins as `rogue`, and sets this label on its Tunnel.
    pub fn join(world: &World, credential: &Credential, key: &str, value: &str) -> Self {
        let (member, udp) =
            Member::up_with(credential, "rogue", KEY, &json!({"capabilities": ["peer-removal", "policy"]}));
        udp.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        world.patch(
            TUNNEL,
            &text(&world.tunnel_of("rogue")["metadata"]["name"]),
            json!({"metadata": {"labels": {key: value}}}),
        );
        Self { member, udp, addresses: world.addresses_of("rogue") }
    }

    pub fn session(&self, world: &World, name: &str) -> Session<'_> {
        let key: [u8; 32] =
            BASE64_STANDARD.decode(text(&world.tunnel_of(name)["spec"]["publicKey"])).unwrap().try_into().unwrap();
        let tunnel = Tunn::new([KEY; 32].into(), key.into(), None, None, fastrand::u32(..1 << 24), None);
        Session { rogue: self, tunnel, peer: index_of(world.addresses_of(name)[1]), direct: None }
    }

    /// Builds an IP packet around `transport`, and fills in the checksum field that `transport` must include.
    pub fn packet(&self, to: IpAddr, protocol: u8, transport: &[u8]) -> Vec<u8> {
        let octets = |address: IpAddr| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (addresses, mut transport) =
            ([octets(self.addresses[usize::from(to.is_ipv4())]), octets(to)].concat(), transport.to_vec());
        let sum = !checksum(&transport, checksum(&addresses, u64::from(protocol) + transport.len() as u64).into());
        transport[if protocol == TCP { 16 } else { 6 }..][..2].copy_from_slice(&sum.to_be_bytes());
        let front: &[u8] = if to.is_ipv4() {
            &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0]
        } else {
            &[0x60, 0, 0, 0, 0, 0, protocol, 64]
        };
        finish([front, &addresses, &transport].concat())
    }

    pub fn syn(&self, to: SocketAddr) -> Vec<u8> {
        let ports = [fastrand::u16(20_000..).to_be_bytes(), to.port().to_be_bytes()].concat();
        self.packet(to.ip(), TCP, &[&ports[..], &[0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 0xff, 0xff, 0, 0, 0, 0]].concat())
    }
}

impl Session<'_> {
    pub fn initiate(&mut self) {
        if let TunnResult::WriteToNetwork(message) = self.tunnel.format_handshake_initiation(&mut [0; 256], true) {
            self.transmit(message);
        }
    }

    #[track_caller]
    pub fn established(mut self) -> Self {
        wait::until("a handshake", || {
            self.initiate();
            while self.receive().is_some() {}
            self.tunnel.time_since_last_handshake().is_some()
        });
        self
    }

    /// Sends later packets directly to the agent on `host`.
    pub fn go_direct(&mut self, host: &Host) {
        self.direct = Some(agent_socket(host));
    }

    pub fn send(&mut self, packet: &[u8]) {
        if let TunnResult::WriteToNetwork(message) = self.tunnel.encapsulate(packet, &mut [0; 2048]) {
            self.transmit(message);
        }
    }

    /// Sends `syn`, which must end with its TCP header, and returns `accepted` or `refused`.
    #[track_caller]
    pub fn send_syn(&mut self, syn: &[u8]) -> &'static str {
        let port = &syn[syn.len() - 20..][..2];
        wait::until_some("an answer to a SYN", || {
            self.send(syn);
            std::iter::from_fn(|| self.receive()).find_map(|packet| {
                let (protocol, tcp) =
                    if packet.first()? >> 4 == 4 { (packet[9], &packet[20..]) } else { (packet[6], &packet[40..]) };
                (protocol == TCP && tcp[2..4] == *port).then(|| if tcp[13] & 4 == 0 { "accepted" } else { "refused" })
            })
        })
    }

    /// Returns the next decrypted packet, an empty packet for any other message, or `None` on a timeout.
    fn receive(&mut self) -> Option<Vec<u8>> {
        let (mut datagram, mut packet) = ([0; 2048], [0; 2048]);
        let length = self.rogue.udp.recv(&mut datagram).ok()?;
        if datagram[6..9] != self.peer.to_be_bytes()[1..] {
            return self.receive();
        }
        Some(match self.tunnel.decapsulate(None, &datagram[16..length], &mut packet) {
            TunnResult::WriteToTunnelV4(packet, _) | TunnResult::WriteToTunnelV6(packet, _) => packet.to_vec(),
            TunnResult::WriteToNetwork(message) => {
                self.transmit(message);
                Vec::new()
            }
            _ => Vec::new(),
        })
    }

    fn transmit(&self, message: &[u8]) {
        let Member { index, session, .. } = self.rogue.member;
        match self.direct {
            Some(to) => UdpSocket::bind("0.0.0.0:0")
                .unwrap()
                .send_to(&[&header(DIRECT, index, self.peer, 0), message].concat(), to),
            None => self.rogue.udp.send(&[&header(DATA, 0, self.peer, session), message].concat()),
        }
        .unwrap();
    }
}

/// Returns the address of the agent's socket, which is the only UDP socket on `host` with an ephemeral port.
pub fn agent_socket(host: &Host) -> SocketAddr {
    let table = fs::read_to_string(format!("/proc/{}/net/udp6", host.process_id())).unwrap();
    let ports =
        table.lines().filter_map(|row| u16::from_str_radix(row.split_whitespace().nth(1)?.split_once(':')?.1, 16).ok());
    (host.address, ports.max().expect("an agent's socket")).into()
}

/// Returns the member index of an IPv4 address, in a network with the default `ipv4CIDR`.
pub fn index_of(address: IpAddr) -> u32 {
    let IpAddr::V4(address) = address else { panic!("{address} is no IPv4 address") };
    address.to_bits() & 0xffff
}

/// Sets the IP header's length field and, for IPv4, its checksum.
fn finish(mut packet: Vec<u8>) -> Vec<u8> {
    let length = packet.len() as u16;
    if packet[0] >> 4 == 4 {
        packet[2..4].copy_from_slice(&length.to_be_bytes());
        packet[10..12].fill(0);
        let sum = !checksum(&packet[..20], 0);
        packet[10..12].copy_from_slice(&sum.to_be_bytes());
    } else {
        packet[4..6].copy_from_slice(&(length - 40).to_be_bytes());
    }
    packet
}

/// Inserts an IPv6 extension header of this kind, which holds only padding.
pub fn behind_extension(mut packet: Vec<u8>, kind: u8) -> Vec<u8> {
    let next = std::mem::replace(&mut packet[6], kind);
    packet.splice(40..40, [next, 0, 1, 4, 0, 0, 0, 0]);
    finish(packet)
}

/// Splits the packet into two fragments after `cut` bytes of payload. `cut` must be a multiple of 8.
pub fn fragments(packet: &[u8], cut: usize) -> [Vec<u8>; 2] {
    let ((header, payload), [high, low]) =
        (packet.split_at(if packet[0] >> 4 == 4 { 20 } else { 40 }), fastrand::u16(..).to_be_bytes());
    [(0, &payload[..cut]), (cut as u8, &payload[cut..])].map(|(offset, part)| {
        let (mut header, has_more) = (header.to_vec(), u8::from(offset == 0));
        if header.len() == 20 {
            header[4..8].copy_from_slice(&[high, low, has_more << 5, offset / 8]);
        } else {
            let next = std::mem::replace(&mut header[6], 44);
            header.extend([next, 0, 0, offset | has_more, 0, 0, high, low]);
        }
        finish([&header, part].concat())
    })
}
