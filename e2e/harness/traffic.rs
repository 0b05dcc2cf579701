//! Real traffic between hosts.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};

use super::{host::Host, wait};

/// The text that a `Transfer` sends repeatedly.
pub const PLAINTEXT: &[u8] = b"nobody on the way may read this sentence. ";

/// Answers every request on port 80 with `hello from <host>`, for as long as the sandbox lasts.
pub fn serve_pages(host: &Host) {
    serve_pages_on(host, 80);
}

pub fn serve_pages_on(host: &Host, port: u16) {
    let listener = host.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap());
    let page = format!("hello from {}\n", host.name);
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{page}", page.len()).ok();
        }
    });
}

/// A TCP transfer that runs until `finish` is called, and verifies every byte.
pub struct Transfer {
    received: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
    sender: JoinHandle<usize>,
    receiver: JoinHandle<()>,
}

impl Transfer {
    pub fn start(from: &Host, to: &Host, address: IpAddr) -> Self {
        let listener = to.enter(|| TcpListener::bind((address, 0)).unwrap());
        let mut outgoing =
            from.enter(|| TcpStream::connect_timeout(&listener.local_addr().unwrap(), wait::TIMEOUT).unwrap());
        let (mut incoming, _) = listener.accept().unwrap();
        incoming.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        let (received, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (count, stopped) = (received.clone(), stop.clone());
        // Each block carries its number, so the receiver detects a lost, duplicated or reordered block.
        let block = |number: usize| [&number.to_be_bytes(), PLAINTEXT.repeat(4000).as_slice()].concat();
        let sender = thread::spawn(move || {
            let blocks = (0..).take_while(|_| !stopped.load(Ordering::Relaxed)).map(block);
            let send = |block: Vec<u8>| {
                outgoing.write_all(&block).unwrap();
                // The pause leaves CPU time for the rest of the test.
                thread::sleep(Duration::from_millis(10));
                block.len()
            };
            blocks.map(send).sum()
        });
        let receiver = thread::spawn(move || {
            let (mut buffer, mut number) = (block(0), 0);
            while incoming.read_exact(&mut buffer).is_ok() {
                assert!(buffer == block(number), "block {number} arrived damaged");
                count.fetch_add(buffer.len(), Ordering::Relaxed);
                number += 1;
            }
        });
        Self { received, stop, sender, receiver }
    }

    /// Waits until more bytes have arrived than the buffers along the path can hold.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let goal = self.received.load(Ordering::Relaxed) + (8 << 20);
        wait::until("the transfer to go on", || self.received.load(Ordering::Relaxed) >= goal);
    }

    /// Stops the transfer, checks that every byte sent has arrived, and returns the byte count.
    #[track_caller]
    pub fn finish(self) -> usize {
        self.wait_for_progress();
        self.stop.store(true, Ordering::Relaxed);
        let sent = self.sender.join().unwrap();
        self.receiver.join().unwrap();
        assert_eq!(self.received.load(Ordering::Relaxed), sent);
        sent
    }
}

pub fn udp_socket(host: &Host, address: impl Into<SocketAddr> + Send) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(address.into()).unwrap());
    socket.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
    socket
}

/// Returns the next datagram's text and sender.
#[track_caller]
pub fn receive(socket: &UdpSocket) -> (String, IpAddr) {
    let mut buffer = [0; 2048];
    let (length, sender) = socket.recv_from(&mut buffer).expect("a datagram");
    (String::from_utf8_lossy(&buffer[..length]).into_owned(), sender.ip().to_canonical())
}

#[derive(Clone, Copy)]
pub enum Over {
    Udp,
    Tcp,
}

pub fn dns_query(host: &Host, server: &str, over: Over, name: &str, kind: RecordType) -> Message {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(format!("{name}.")).unwrap(), kind));
    let (query, mut reply) = (query.to_vec().unwrap(), vec![0; 1 << 16]);
    let length = match over {
        Over::Udp => {
            let socket = udp_socket(host, (Ipv6Addr::UNSPECIFIED, 0));
            socket.send_to(&query, server).unwrap();
            socket.recv(&mut reply).expect("a DNS reply")
        }
        Over::Tcp => {
            let mut stream = host.enter(|| TcpStream::connect(server).unwrap());
            stream.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
            stream.write_all(&[&(query.len() as u16).to_be_bytes(), query.as_slice()].concat()).unwrap();
            let mut length = [0; 2];
            stream.read_exact(&mut length).unwrap();
            let length = u16::from_be_bytes(length).into();
            stream.read_exact(&mut reply[..length]).unwrap();
            length
        }
    };
    Message::from_vec(&reply[..length]).unwrap()
}

/// Returns a reply's addresses in sorted order, or its error code, such as `NXDomain`.
pub fn outcome(reply: &Message) -> Result<Vec<IpAddr>, String> {
    let mut addresses: Vec<_> = reply.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
    addresses.sort();
    match format!("{:?}", reply.metadata.response_code) {
        code if code == "NoError" => Ok(addresses),
        code => Err(code),
    }
}

/// Queries the host's agent for A records. The network must have the default `ipv4CIDR`.
pub fn resolve(host: &Host, name: &str) -> Result<Vec<IpAddr>, String> {
    outcome(&dns_query(host, "198.19.0.1:53", Over::Udp, name, RecordType::A))
}
