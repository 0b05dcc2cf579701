//! The traffic generator and its server.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use crate::{bench::median, harness::host::Host};

pub const PORT: u16 = 5201;
const BLOCK_BYTES: usize = 128 * 1024;
const SMALL_BYTES: usize = 64;
const ECHO: u8 = 1;

/// One counter is enough: all servers are threads of this process, and only one receives small packets at a time.
static SMALL_PACKETS: AtomicU64 = AtomicU64::new(0);

pub struct Figures {
    pub gigabits: f64,
    pub idle_micros: f64,
    pub loaded_micros: f64,
    /// Thousands of small packets received per second.
    pub kilopackets: f64,
}

/// Starts a server that replies with each TCP connection's byte count at its end, and echoes or counts datagrams.
pub fn serve(host: &Host) {
    let at = (Ipv4Addr::UNSPECIFIED, PORT);
    let (tcp, udp) = host.enter(|| (TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap()));
    let count = |mut stream: TcpStream| {
        let mut block = vec![0; BLOCK_BYTES];
        let total: usize = std::iter::from_fn(|| stream.read(&mut block).ok().filter(|length| *length > 0)).sum();
        stream.write_all(&total.to_be_bytes()).ok();
    };
    thread::spawn(move || tcp.incoming().flatten().for_each(|stream| drop(thread::spawn(move || count(stream)))));
    thread::spawn(move || {
        let mut datagram = [0; SMALL_BYTES];
        while let Ok((length, from)) = udp.recv_from(&mut datagram) {
            if datagram[0] == ECHO {
                _ = udp.send_to(&datagram[..length], from)
            } else {
                _ = SMALL_PACKETS.fetch_add(1, Relaxed)
            }
        }
    });
}

fn socket(host: &Host, to: SocketAddr) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap());
    socket.connect(to).and_then(|()| socket.set_read_timeout(Some(Duration::from_millis(200)))).unwrap();
    socket
}

/// Returns the round-trip time in microseconds. If the datagram is lost, `Err` holds the time spent waiting.
fn round_trip(socket: &UdpSocket) -> Result<f64, f64> {
    let (request, mut reply, sent) = ([&[ECHO][..], &fastrand::u64(..).to_be_bytes()].concat(), [0; 9], Instant::now());
    let is_answered = socket.send(&request).is_ok()
        && std::iter::from_fn(|| socket.recv(&mut reply).ok().map(|_| reply)).any(|reply| reply[..] == request);
    let micros = sent.elapsed().as_secs_f64() * 1e6;
    if is_answered { Ok(micros) } else { Err(micros) }
}

pub fn answers(host: &Host, to: SocketAddr) -> bool {
    round_trip(&socket(host, to)).is_ok()
}

pub fn connects(host: &Host, to: SocketAddr) -> bool {
    host.enter(|| TcpStream::connect_timeout(&to, Duration::from_secs(1)).is_ok())
}

fn round_trips(socket: &UdpSocket, time: Duration, pause: Duration) -> f64 {
    let started = Instant::now();
    let one = || {
        thread::sleep(pause);
        round_trip(socket).unwrap_or_else(|waited| waited)
    };
    median(
        std::iter::repeat_with(one)
            .enumerate()
            .take_while(|(n, _)| *n == 0 || started.elapsed() < time)
            .map(|(_, micros)| micros)
            .collect(),
    )
}

/// Returns the throughput in Gbit/s as counted by the receiver, and the result of `meanwhile`.
pub fn stream<T: Send>(host: &Host, to: SocketAddr, time: Duration, meanwhile: impl FnOnce() -> T + Send) -> (f64, T) {
    let (mut stream, block, mut total) =
        (host.enter(|| TcpStream::connect(to).unwrap()), vec![0; BLOCK_BYTES], [0; size_of::<usize>()]);
    thread::scope(|scope| {
        let (beside, started) = (scope.spawn(meanwhile), Instant::now());
        while started.elapsed() < time {
            stream.write_all(&block).unwrap();
        }
        stream.shutdown(Shutdown::Write).and_then(|()| stream.read_exact(&mut total)).unwrap();
        (usize::from_be_bytes(total) as f64 * 8e-9 / started.elapsed().as_secs_f64(), beside.join().unwrap())
    })
}

pub fn measure(host: &Host, to: SocketAddr, time: Duration) -> Figures {
    let socket = socket(host, to);
    let idle_micros = round_trips(&socket, time / 6, Duration::from_millis(1));
    let (gigabits, loaded_micros) =
        stream(host, to, time, || round_trips(&socket, time.mul_f64(0.9), Duration::from_millis(20)));
    let (before, started) = (SMALL_PACKETS.load(Relaxed), Instant::now());
    while started.elapsed() < time / 3 {
        (0..32).for_each(|_| _ = socket.send(&[0; SMALL_BYTES]));
    }
    let kilopackets = (SMALL_PACKETS.load(Relaxed) - before) as f64 / 1e3 / started.elapsed().as_secs_f64();
    crate::harness::wait::until("the queues to empty", || round_trip(&socket).is_ok());
    Figures { gigabits, idle_micros, loaded_micros, kilopackets }
}
