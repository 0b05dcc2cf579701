//! A server on a network of its own, which members reach only through routers.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use super::{host::Host, site::add_address, wait::TIMEOUT};

/// A LAN in which the server has host number 100 in both ranges, and router N has host number N. The server has no
/// route to any member.
pub struct Lan {
    pub server: Host,
    number: u8,
}

impl Lan {
    pub fn new(number: u8, routers: &[&Host]) -> Self {
        let lan = Self { server: Host::unplugged(&format!("lan-{number}")), number };
        lan.server.set("ipv6/conf/default/accept_dad", "0");
        lan.server.ip("link add lan up type bridge");
        lan.plug(&lan.server, "lan", 100);
        for (place, router) in (1..).zip(routers) {
            let link = format!("lan{number}");
            router.set("ipv6/conf/default/accept_dad", "0");
            router.ip(&format!("link add {link} up type veth peer name port{place} netns {}", lan.server.process_id()));
            lan.server.ip(&format!("link set port{place} master lan up"));
            lan.plug(router, &link, place);
        }
        [22, 80].into_iter().for_each(|port| tell_source(&lan.server, port));
        lan
    }

    /// Returns the addresses with this host number, IPv6 first.
    pub fn addresses(&self, host: u8) -> [IpAddr; 2] {
        [format!("fd10:{}::{host}", self.number), format!("10.{}.0.{host}", self.number)]
            .map(|text| text.parse().unwrap())
    }

    pub fn ranges(&self) -> String {
        format!("fd10:{0}::/64,10.{0}.0.0/24", self.number)
    }

    fn plug(&self, host: &Host, link: &str, place: u8) {
        for (address, range) in self.addresses(place).into_iter().zip(self.ranges().split(',')) {
            add_address(host, link, address);
            host.ip(&format!("route add {range} dev {link}"));
        }
    }
}

/// Starts a server that answers each TCP byte and each datagram with a line that holds the source address.
pub fn tell_source(host: &Host, port: u16) {
    let at = (Ipv6Addr::UNSPECIFIED, port);
    let (tcp, udp) = host.enter(|| (TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap()));
    let line = |peer: SocketAddr| format!("{}\n", peer.ip().to_canonical());
    thread::spawn(move || {
        while let Ok((mut stream, peer)) = tcp.accept() {
            thread::spawn(move || {
                while stream.read_exact(&mut [0]).is_ok() && stream.write_all(line(peer).as_bytes()).is_ok() {}
            });
        }
    });
    thread::spawn(move || {
        loop {
            udp.recv_from(&mut [0; 16]).and_then(|(_, peer)| udp.send_to(line(peer).as_bytes(), peer)).ok();
        }
    });
}

/// Opens a connection to a `tell_source` server and returns the source address that the server sees.
pub fn source_seen(host: &Host, to: impl Into<SocketAddr>, patience: Duration) -> Result<IpAddr, std::io::ErrorKind> {
    let to = to.into();
    host.enter(|| TcpStream::connect_timeout(&to, patience))
        .and_then(|mut stream| ask(&mut stream, patience))
        .map_err(|error| error.kind())
}

pub fn ask(stream: &mut TcpStream, patience: Duration) -> std::io::Result<IpAddr> {
    let mut line = [0; 64];
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(b"?")?;
    let length = stream.read(&mut line)?;
    String::from_utf8_lossy(&line[..length]).trim().parse().map_err(|_| std::io::ErrorKind::UnexpectedEof.into())
}

/// Works like `source_seen`, but connects through a userspace agent's SOCKS5 proxy.
pub fn through_proxy(host: &Host, to: impl Into<SocketAddr>) -> Option<IpAddr> {
    let (mut proxy, to) = (host.enter(|| TcpStream::connect("127.0.0.1:1080").unwrap()), to.into());
    let address = match to.ip() {
        IpAddr::V4(address) => [&[1][..], &address.octets()].concat(),
        IpAddr::V6(address) => [&[4][..], &address.octets()].concat(),
    };
    proxy.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut answers = [0; 12];
    proxy.write_all(&[5, 1, 0]).and_then(|()| proxy.read_exact(&mut answers[..2])).unwrap();
    proxy.write_all(&[&[5, 1, 0][..], &address, &to.port().to_be_bytes()].concat()).unwrap();
    proxy.read_exact(&mut answers[2..]).ok().filter(|()| answers[3] == 0)?;
    ask(&mut proxy, TIMEOUT).ok()
}
