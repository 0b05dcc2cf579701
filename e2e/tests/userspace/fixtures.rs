//! Provides an agent without capabilities, and the servers and clients that tests use with it.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    process::Command,
    thread,
};

use crate::harness::{
    host::Host,
    process::{Process, try_run},
    wait::{self, TIMEOUT},
    world::{Credential, DATAPLANE},
};

/// Arguments for setpriv, with which even root gets no capability when it starts a program.
pub const WITHOUT_CAPABILITIES: [&str; 4] = ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs", "--"];
pub const PROXY: &str = "127.0.0.1:1080";

pub struct Member {
    pub host: Host,
    pub agent: Process,
}

pub fn agent_command(credential: &Credential, host: &Host, flags: &str) -> Command {
    let (usual, mut command) = (credential.agent_command(host), host.command("setpriv"));
    command.args(WITHOUT_CAPABILITIES).args(usual.get_args().skip_while(|argument| *argument != DATAPLANE));
    command.envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?)))).args(flags.split_whitespace());
    command
}

impl Member {
    /// Starts an agent on the portable packet loop, unless `variables` say otherwise. The userspace members and gateways
    /// of all other modules' tests run on Linux's own loop.
    pub fn start(credential: &Credential, name: &str, flags: &str, variables: &[(&str, &str)]) -> Self {
        let host = Host::new(name);
        let mut command = agent_command(credential, &host, flags);
        command.args(["--userspace", "--admin-addr", "127.0.0.1:9100"]).env("VPC_PORTABLE_IO", "true");
        command.envs(variables.iter().copied());
        let agent = Process::start(&format!("agent-{name}"), &mut command);
        Self { host, agent }
    }

    pub fn joined(self) -> Self {
        self.agent.wait_for_log("joined network");
        self
    }

    /// Returns the response's body whatever its status, or else curl's error message.
    pub fn curl(&self, arguments: &str) -> Result<String, String> {
        let mut curl = self.host.command("curl");
        try_run(curl.args(["--disable", "--silent", "--show-error", "--max-time", "60"]).args(arguments.split(' ')))
    }

    /// Returns the value of an agent's series, or `None` if the series is absent.
    pub fn metric(&self, series: &str) -> Option<u64> {
        let value = |line: &str| line.strip_prefix("vpc_agent_")?.strip_prefix(series)?.trim().parse().ok();
        self.host.fetch("http://127.0.0.1:9100/metrics").unwrap().lines().find_map(value)
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        for direction in ["inbound", "outbound", "direct"] {
            wait::until_eq(Some(0), || self.metric(&format!("userspace_connections{{direction=\"{direction}\"}}")));
        }
    }

    /// Sends `bytes` to the proxy, and returns everything that it answers until it closes the connection.
    pub fn say(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut stream, mut answer) = (connect(&self.host, PROXY).unwrap(), Vec::new());
        stream.write_all(bytes).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        answer
    }

    pub fn dial(&self, host: &str, port: u16) -> Result<TcpStream, u8> {
        dial(&self.host, host, port)
    }
}

/// Connects through the SOCKS5 proxy. The error is the SOCKS5 reply code.
pub fn dial(from: &Host, host: &str, port: u16) -> Result<TcpStream, u8> {
    let (mut stream, mut replies) = (connect(from, PROXY).unwrap(), [0; 12]);
    let request = [&[5, 1, 0, 5, 1, 0, 3, host.len() as u8], host.as_bytes(), &port.to_be_bytes()].concat();
    stream.write_all(&request).unwrap();
    stream.read_exact(&mut replies).unwrap();
    if replies[3] == 0 { Ok(stream) } else { Err(replies[3]) }
}

pub fn connect(host: &Host, address: impl ToString) -> io::Result<TcpStream> {
    let address: SocketAddr = address.to_string().parse().unwrap();
    let stream = host.enter(|| TcpStream::connect_timeout(&address, TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

pub fn listen(host: &Host, address: &str) -> TcpListener {
    let listener = host.enter(|| TcpListener::bind(address).unwrap());
    socket2::SockRef::from(&listener).listen(1024).unwrap();
    listener
}

fn serve(host: &Host, address: &str, converse: impl Fn(&TcpStream) -> io::Result<()> + Clone + Send + 'static) {
    let listener = listen(host, address);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let converse = converse.clone();
            thread::spawn(move || converse(&stream));
        }
    });
}

/// Sends everything back once the client has closed its side, so it works only if a half-close does.
pub fn serve_echo(host: &Host, address: &str) {
    serve(host, address, |mut stream| {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes)?;
        stream.write_all(&bytes)
    });
}

#[track_caller]
pub fn check_echo(mut stream: TcpStream, size: usize) {
    let (mut sent, mut received) = (vec![0; size], Vec::new());
    fastrand::fill(&mut sent);
    stream.write_all(&sent).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut received).unwrap();
    assert!(sent == received, "{size} bytes were sent, and {} others came back", received.len());
}

/// Answers with `name`, the request's head and its body, and keeps the connection. After an upgrade it echoes.
pub fn serve_mirror(host: &Host, address: &str, name: &'static str) {
    serve(host, address, move |mut stream| {
        let mut reader = BufReader::new(stream);
        loop {
            let head = read_head(&mut reader)?;
            if head.contains("upgrade: websocket") && head.contains("connection: upgrade") {
                write!(
                    stream,
                    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
                )?;
                return io::copy(&mut reader, &mut stream).map(drop);
            }
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut page = format!("{name}\n{head}");
            reader.by_ref().take(length.unwrap_or(0)).read_to_string(&mut page)?;
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{page}", page.len())?;
        }
    });
}

/// Reads an HTTP head, and returns it in lower case.
pub fn read_head(reader: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head.to_ascii_lowercase())
}

pub fn serve_udp_echo(host: &Host, address: &str) {
    let (socket, mut buffer) = (host.enter(|| UdpSocket::bind(address).unwrap()), vec![0; 1 << 16]);
    thread::spawn(move || {
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..length], client).ok();
        }
    });
}

/// Tells each client, over TCP and UDP, which address it comes from.
pub fn serve_source(host: &Host, address: &str) {
    serve(host, address, |mut stream| write!(stream, "{}", stream.peer_addr()?.ip().to_canonical()));
    let socket = host.enter(|| UdpSocket::bind(address).unwrap());
    thread::spawn(move || {
        while let Ok((_, client)) = socket.recv_from(&mut [0]) {
            socket.send_to(client.ip().to_canonical().to_string().as_bytes(), client).ok();
        }
    });
}

pub fn udp_client(host: &Host, server: impl ToString) -> UdpSocket {
    let server: SocketAddr = server.to_string().parse().unwrap();
    let socket = host.enter(|| UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap());
    socket.connect(server).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

#[track_caller]
pub fn check_udp_echo(socket: &UdpSocket, size: usize) {
    let mut sent = vec![0; size];
    fastrand::fill(&mut sent);
    assert!(exchange(socket, &sent).unwrap() == sent, "{size} bytes have come back changed");
}

/// Sends one datagram, and returns the reply.
pub fn exchange(socket: &UdpSocket, payload: &[u8]) -> Result<Vec<u8>, io::ErrorKind> {
    let mut buffer = vec![0; 1 << 16];
    socket.send(payload).unwrap();
    socket.recv(&mut buffer).map(|length| buffer[..length].to_vec()).map_err(|error| error.kind())
}
