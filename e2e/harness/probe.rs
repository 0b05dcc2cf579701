//! Probes over TCP, UDP or SCTP that report which server answered and which source address it saw.

use std::{
    io::{self, ErrorKind, Read, Write},
    mem::MaybeUninit,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    os::fd::AsFd,
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Protocol, Socket, Type};

use super::{host::Host, wait};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Udp,
    /// An INIT answered by an INIT ACK. It uses raw sockets, so the kernel needs no SCTP support.
    Sctp,
}

pub const TRANSPORTS: [Transport; 3] = [Transport::Tcp, Transport::Udp, Transport::Sctp];

const SCTP_TAG: [u8; 4] = *b"init";
const SCTP_TEXT_OFFSET: usize = 36;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Answer { by: String, source_kept: bool },
    Refused,
    Reset,
    Silence,
}

/// Answers each message with `name` and the source it saw, for as long as the sandbox lasts.
pub fn serve(host: &Host, name: &'static str, at: SocketAddr) {
    let answer = move |peer: SocketAddr| format!("{name} {}", peer.ip().to_canonical());
    let (tcp, udp, sctp) =
        host.enter(|| (TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap(), open(Transport::Sctp, at)));
    thread::spawn(move || {
        while let Ok((mut stream, peer)) = tcp.accept() {
            thread::spawn(move || {
                while stream.read_exact(&mut [0]).is_ok() && stream.write_all(answer(peer).as_bytes()).is_ok() {}
            });
        }
    });
    thread::spawn(move || {
        while let Ok((_, peer)) = udp.recv_from(&mut [0; 16]) {
            udp.send_to(answer(peer).as_bytes(), peer).ok();
        }
    });
    thread::spawn(move || {
        while let Ok((_, peer)) = sctp.peek_from(&mut [MaybeUninit::uninit()]) {
            if let Ok(Some((port, _))) = read_sctp(&sctp, at) {
                let text = answer(peer.as_socket().unwrap());
                sctp.send_to(&sctp_packet(at.port(), port, Some(&text)), &peer).ok();
            }
        }
    });
}

/// A connection or flow that can be probed repeatedly.
pub struct Probe {
    socket: Socket,
    transport: Transport,
    from: SocketAddr,
    to: SocketAddr,
}

impl Probe {
    /// Opens a probe with a new source port, so that it matches no earlier probe's conntrack entry.
    pub fn new(host: &Host, source: IpAddr, transport: Transport, to: SocketAddr) -> Self {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let from = SocketAddr::new(source, (11_000 + OPENED.fetch_add(1, Ordering::Relaxed) % 54_000) as u16);
        let socket = host.enter(|| open(transport, from));
        socket.set_nonblocking(true).unwrap();
        if let Err(error) = socket.connect(&to.into()) {
            assert!(error.raw_os_error() == Some(nix::libc::EINPROGRESS), "cannot connect to {to}: {error}");
        }
        Self { socket, transport, from, to }
    }

    /// Sends a request that expects a response. `Silence` is a failure here, since it takes `wait::TIMEOUT`.
    pub fn ask(&self) -> Outcome {
        self.ask_within(wait::TIMEOUT, || {})
    }

    /// Sends a request that may be dropped, without waiting for a timeout. `marker` must send later packets along the
    /// same path and wait for their reply.
    pub fn ask_before(&self, marker: impl Fn()) -> Outcome {
        self.ask_within(Duration::ZERO, marker)
    }

    /// Returns the name of the server that answers, or else `refused`, `reset` or `dropped`.
    pub fn who(&self) -> String {
        self.ask().who()
    }

    fn ask_within(&self, patience: Duration, marker: impl Fn()) -> Outcome {
        let exchange = || {
            let mut patience = patience;
            if self.transport == Transport::Tcp {
                marker();
                self.wait_for(PollFlags::POLLOUT, patience)?;
                patience = wait::TIMEOUT;
            }
            self.send()?;
            marker();
            loop {
                self.wait_for(PollFlags::POLLIN, patience)?;
                if let Some(text) = self.receive()? {
                    return Ok::<_, io::Error>(text);
                }
            }
        };
        match exchange() {
            Ok(text) => {
                let (by, source) = text.trim_end_matches('\0').split_once(' ').expect("an answer");
                Outcome::Answer { by: by.to_owned(), source_kept: source == self.from.ip().to_string() }
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Outcome::Refused,
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Outcome::Reset,
            Err(error) if error.kind() == ErrorKind::TimedOut => Outcome::Silence,
            Err(error) => panic!("{:?} from {} to {}: {error}", self.transport, self.from, self.to),
        }
    }

    fn send(&self) -> io::Result<()> {
        let is_sctp = self.transport == Transport::Sctp;
        let message = if is_sctp { sctp_packet(self.from.port(), self.to.port(), None) } else { vec![0] };
        match self.socket.send(&message) {
            // The sender's own firewall blocked the packet. The next read shows whether it was rejected or dropped.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            result => result.map(drop),
        }
    }

    fn receive(&self) -> io::Result<Option<String>> {
        if self.transport == Transport::Sctp {
            return Ok(read_sctp(&self.socket, self.from)?.map(|(_, text)| text));
        }
        let mut buffer = [0; 128];
        let length = (&self.socket).read(&mut buffer)?;
        Ok(Some(String::from_utf8_lossy(&buffer[..length]).into_owned()))
    }

    fn wait_for(&self, event: PollFlags, patience: Duration) -> io::Result<()> {
        if poll(&mut [PollFd::new(self.socket.as_fd(), event)], PollTimeout::try_from(patience).unwrap())? == 0 {
            return Err(ErrorKind::TimedOut.into());
        }
        self.socket.take_error()?.map_or(Ok(()), Err)
    }
}

impl Outcome {
    pub fn who(self) -> String {
        match self {
            Self::Answer { by, .. } => by,
            Self::Refused => "refused".to_owned(),
            Self::Reset => "reset".to_owned(),
            Self::Silence => "dropped".to_owned(),
        }
    }
}

fn open(transport: Transport, at: SocketAddr) -> Socket {
    let (kind, protocol) = match transport {
        Transport::Tcp => (Type::STREAM, Protocol::TCP),
        Transport::Udp => (Type::DGRAM, Protocol::UDP),
        Transport::Sctp => (Type::RAW, Protocol::SCTP),
    };
    let socket = Socket::new(Domain::for_address(at), kind, Some(protocol)).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&at.into()).unwrap_or_else(|error| panic!("cannot bind {at}: {error}"));
    socket
}

/// Reads a packet. Returns its source port and text if it is addressed to `at` and its checksum is valid.
fn read_sctp(mut socket: &Socket, at: SocketAddr) -> io::Result<Option<(u16, String)>> {
    let mut buffer = [0; 256];
    let length = socket.read(&mut buffer)?;
    let packet = &buffer[if at.is_ipv4() { 20 } else { 0 }..length];
    let is_ours = packet[2..4] == at.port().to_be_bytes() && packet[8..12] == sctp_checksum(packet);
    let text = String::from_utf8_lossy(packet.get(SCTP_TEXT_OFFSET..).unwrap_or_default());
    Ok(is_ours.then(|| (u16::from_be_bytes([packet[0], packet[1]]), text.into_owned())))
}

/// Builds an INIT, or an INIT ACK whose cookie is `answer`.
fn sctp_packet(from: u16, to: u16, answer: Option<&str>) -> Vec<u8> {
    let cookie = answer.map(|text| [&[0, 7, 0, 68], format!("{text:\0<64}").as_bytes()].concat()).unwrap_or_default();
    let (tag, chunk_type) = if answer.is_some() { (SCTP_TAG, 2) } else { ([0; 4], 1) };
    let (chunk, window_streams_and_sequence) = ([chunk_type, 0, 0, 20 + cookie.len() as u8], [1; 12]);
    let ports = [from.to_be_bytes(), to.to_be_bytes()].concat();
    let mut packet = [&ports[..], &tag, &[0; 4], &chunk, &SCTP_TAG, &window_streams_and_sequence, &cookie].concat();
    let checksum = sctp_checksum(&packet);
    packet[8..12].copy_from_slice(&checksum);
    packet
}

/// Computes the CRC-32C, treating the checksum field as zero.
fn sctp_checksum(packet: &[u8]) -> [u8; 4] {
    let bytes = packet[..8].iter().chain(&[0; 4]).chain(&packet[12..]);
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    (!bytes.fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))).to_le_bytes()
}
