//! Many devices in one thread, each with its own key and socket.

use std::{
    net::{IpAddr, Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use boringtun::{
    noise::{Tunn, TunnResult},
    x25519::{PublicKey, StaticSecret},
};
use serde_json::{Value, json};

use crate::harness::{
    api::{DEVICE, condition, text},
    wait,
    world::{RELAY_ADDRESS, World},
};

const KEEPALIVE_SECONDS: u16 = 25;
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// The crowd stays this long after all have been answered, so that each has sent a keepalive.
const STAY: Duration = Duration::from_secs(30);

struct Device {
    tunnel: Tunn,
    socket: UdpSocket,
    ping: Vec<u8>,
    next_ping: Instant,
    is_answered: bool,
}

/// Connects the devices all at once, has each ping `member` until that answers, and then calls `measure`.
pub fn connect(world: &World, count: usize, member: IpAddr, measure: impl FnOnce()) {
    let key =
        |number: usize| StaticSecret::from(<[u8; 32]>::try_from((number as u64).to_be_bytes().repeat(4)).unwrap());
    let spec = |number| json!({"networkRef": {"name": "red"}, "publicKey": BASE64_STANDARD.encode(PublicKey::from(&key(number)))});
    let manifest = |number| json!({"metadata": {"labels": {"crowd": "yes"}}, "spec": spec(number)});
    world.create_all(DEVICE, (1..=count).map(|number| (format!("d{number}"), manifest(number))));
    let objects = wait::until_some("every device to be accepted", || {
        thread::sleep(Duration::from_secs(1));
        Some(world.list(DEVICE, "crowd")).filter(|all| all.iter().all(|it| condition(it, "Ready") == "True/Accepted"))
    });
    let number = |object: &Value| text(&object["metadata"]["name"])[1..].parse().unwrap();
    let mut devices =
        Vec::from_iter(objects.iter().map(|object| Device::new(key(number(object)), &object["status"], member)));
    let started = Instant::now();
    wait::until("every device to be answered", || {
        devices.iter_mut().map(Device::poll).filter(|is| *is).count() == count
    });
    let answered = Instant::now();
    println!("{count} devices that start at once have all reached a member after {:.1?}", answered - started);
    wait::until("the stay to end", || devices.iter_mut().all(Device::poll) && answered.elapsed() > STAY);
    measure();
}

impl Device {
    fn new(key: StaticSecret, status: &Value, member: IpAddr) -> Self {
        let gateway =
            <[u8; 32]>::try_from(BASE64_STANDARD.decode(text(&status["config"]["gatewayKey"])).unwrap()).unwrap();
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect(RELAY_ADDRESS).and_then(|()| socket.set_nonblocking(true)).unwrap();
        let IpAddr::V4(member) = member else { panic!("the member has no IPv4 address") };
        Self {
            tunnel: Tunn::new(key, gateway.into(), None, Some(KEEPALIVE_SECONDS), 1, None),
            socket,
            ping: ping(text(&status["addresses"][1]).parse().unwrap(), member),
            next_ping: Instant::now(),
            is_answered: false,
        }
    }

    fn poll(&mut self) -> bool {
        let ([mut datagram, mut room], socket) = ([[0; 1500]; 2], &self.socket);
        // It returns whether the result is an echo reply.
        let send = |result: TunnResult| {
            if let TunnResult::WriteToNetwork(message) = &result {
                socket.send(message).ok();
            }
            matches!(result, TunnResult::WriteToTunnelV4(packet, _) if packet[20] == 0)
        };
        while let Ok(length) = socket.recv(&mut datagram) {
            self.is_answered |= send(self.tunnel.decapsulate(None, &datagram[..length], &mut room));
        }
        send(self.tunnel.update_timers(&mut room));
        if !self.is_answered && Instant::now() >= self.next_ping {
            self.next_ping += PING_INTERVAL;
            send(self.tunnel.encapsulate(&self.ping, &mut room));
        }
        self.is_answered
    }
}

/// Returns an ICMP echo request.
fn ping(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    let mut header = [&[0x45, 0, 0, 28, 0, 0, 0x40, 0, 64, 1, 0, 0][..], &from.octets(), &to.octets()].concat();
    let sum: u32 = header.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    header[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    [header, vec![8, 0, 0xf7, 0xff, 0, 0, 0, 0]].concat()
}
