//! A second implementation of the agent's side of `docs/internals/protocol.md`. It shares no code with the product, so
//! it checks that the relay conforms to version 1, and it can send messages that the real agent never would.

use std::{
    io::Write,
    net::{TcpStream, UdpSocket},
    sync::Arc,
    thread,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use boringtun::x25519::{PublicKey, StaticSecret};
use parking_lot::Mutex;
use ring::{hkdf, hmac};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message, WebSocket};

use super::{
    api::text,
    wait,
    world::{Credential, RELAY_ADDRESS},
};

pub const DATA: u8 = 1;
pub const BIND: u8 = 2;
pub const CHALLENGE: u8 = 3;
pub const BOUND: u8 = 4;

type Socket = WebSocket<StreamOwned<ClientConnection, TcpStream>>;

/// A control connection to a relay. It sends pings to stay connected until it is dropped.
pub struct Member {
    socket: Arc<Mutex<Socket>>,
    /// A valid join request, which a test may change before `join` sends it.
    pub request: Value,
    binding_key: hmac::Key,
    pub index: u32,
    pub session: u32,
    counter: u64,
}

impl Member {
    /// Connects and reads the relay's challenge. The private key is the byte `key` repeated 32 times.
    pub fn connect(credential: &Credential, name: &str, key: u8) -> Self {
        Self::connect_under(None, credential, name, key)
    }

    /// Works like `connect`, but the join and its proof name the CA with this fingerprint.
    pub fn connect_under(ca: Option<&str>, credential: &Credential, name: &str, key: u8) -> Self {
        let mut socket = open(credential, &format!("/v1/networks/{}/connect", credential.network)).unwrap();
        let challenge: Value = serde_json::from_str(socket.read().unwrap().to_text().unwrap()).unwrap();
        socket.get_ref().sock.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        let socket = Arc::new(Mutex::new(socket));
        let pinged = Arc::downgrade(&socket);
        thread::spawn(move || {
            loop {
                thread::sleep(Duration::from_secs(5));
                let Some(socket) = pinged.upgrade() else { return };
                socket.lock().send(Message::Ping(Default::default())).ok();
            }
        });
        let ephemeral: [u8; 32] = BASE64_STANDARD.decode(text(&challenge["key"])).unwrap().try_into().unwrap();
        let private = StaticSecret::from([key; 32]);
        let public = PublicKey::from(&private).to_bytes();
        let shared = private.diffie_hellman(&ephemeral.into());
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"vpc-operator join v1").extract(shared.as_bytes());
        let derive = |purpose: &str| {
            let (ca, mut key) = (ca.map(|ca| format!("{ca}\0")).unwrap_or_default(), [0; 32]);
            let names = format!("{purpose}\0{}\0{}\0{ca}", credential.network, text(&challenge["relay"]));
            secret.expand(&[names.as_bytes(), &ephemeral, &public], hkdf::HKDF_SHA256).unwrap().fill(&mut key).unwrap();
            key
        };
        let request = json!({
            "type": "join",
            "credential": {"kind": if credential.token.contains('.') { "TunnelNode" } else { "NetworkToken" }, "token": credential.token, "ca": ca},
            "publicKey": BASE64_STANDARD.encode(public),
            "proof": BASE64_STANDARD.encode(derive("proof")),
            "name": name,
            "capabilities": ["peer-removal"],
        });
        Self {
            socket,
            request,
            binding_key: hmac::Key::new(hmac::HMAC_SHA256, &derive("binding")),
            index: 0,
            session: 0,
            counter: 0,
        }
    }

    /// Sends the join request. Returns the welcome message, or the reason and message of the refusal.
    pub fn join(&mut self) -> Result<Value, (String, String)> {
        self.send(self.request.clone());
        let answer = self.next();
        if answer["type"] == "refused" {
            return Err((text(&answer["reason"]), text(&answer["message"])));
        }
        (self.index, self.session) =
            (answer["index"].as_u64().unwrap() as u32, answer["session"].as_u64().unwrap() as u32);
        self.try_send([Message::text(json!({"type": "use", "generation": 0}).to_string())]);
        Ok(answer)
    }

    /// Joins, binds a UDP socket, and reports IPv4 and IPv6 as up.
    pub fn up(credential: &Credential, name: &str, key: u8) -> (Self, UdpSocket) {
        Self::up_with(credential, name, key, &json!({}))
    }

    /// Works like `up`, but merges `changes` into the join request.
    pub fn up_with(credential: &Credential, name: &str, key: u8, changes: &Value) -> (Self, UdpSocket) {
        // The relay learns of a new network slightly later than the test does.
        let mut member = wait::until_some("the relay to admit a member", || {
            let mut member = Self::connect(credential, name, key);
            json_patch::merge(&mut member.request, changes);
            member.join().ok().map(|_| member)
        });
        let udp = udp_to_relay();
        let challenge = member.exchange(&udp, [0; 16], CHALLENGE);
        member.exchange(&udp, challenge[24..40].try_into().unwrap(), BOUND);
        member.send(json!({"type": "up", "ipv4": true, "ipv6": true}));
        (member, udp)
    }

    pub fn send(&mut self, message: Value) {
        self.socket.lock().send(Message::text(message.to_string())).unwrap();
    }

    /// Returns whether all the messages were written to the connection.
    pub fn try_send(&mut self, messages: impl IntoIterator<Item = Message>) -> bool {
        let mut socket = self.socket.lock();
        messages.into_iter().all(|message| socket.write(message).is_ok()) && socket.flush().is_ok()
    }

    /// Sends only the header of a text frame.
    pub fn announce(&mut self, length: u64) {
        let mut socket = self.socket.lock();
        socket.get_mut().write_all(&[&[0x81, 0x80 | 127][..], &length.to_be_bytes(), &[0; 4]].concat()).unwrap();
        socket.get_mut().flush().unwrap();
    }

    /// Returns the next message of type `kind`, skipping any others.
    #[track_caller]
    pub fn expect(&mut self, kind: &str) -> Value {
        std::iter::repeat_with(|| self.next()).find(|message| message["type"] == kind).unwrap()
    }

    #[track_caller]
    pub fn next(&mut self) -> Value {
        wait::until_some("a message from the relay", || match self.socket.lock().read() {
            Ok(Message::Text(text)) => Some(serde_json::from_str(&text).unwrap()),
            _ => None,
        })
    }

    pub fn bind_request(&mut self, cookie: [u8; 16]) -> Vec<u8> {
        self.counter += 1;
        let signed = [header(BIND, 0, 0, self.session).as_slice(), &self.counter.to_be_bytes(), &cookie].concat();
        [&signed, &hmac::sign(&self.binding_key, &signed).as_ref()[..16]].concat()
    }

    /// Sends a Bind, and returns the reply after checking its type and its tag.
    #[track_caller]
    pub fn exchange(&mut self, udp: &UdpSocket, cookie: [u8; 16], expected: u8) -> [u8; 56] {
        udp.send(&self.bind_request(cookie)).unwrap();
        let mut reply = [0; 56];
        udp.recv(&mut reply).unwrap();
        assert_eq!((reply[1], &reply[16..24]), (expected, self.counter.to_be_bytes().as_slice()));
        assert_eq!(reply[40..], hmac::sign(&self.binding_key, &reply[..40]).as_ref()[..16]);
        reply
    }
}

pub fn header(kind: u8, source: u32, destination: u32, session: u32) -> Vec<u8> {
    [&[0x81, kind, 0, 0, 0, 0], &source.to_be_bytes()[1..], &destination.to_be_bytes()[1..], &session.to_be_bytes()]
        .concat()
}

pub fn udp_to_relay() -> UdpSocket {
    let udp = UdpSocket::bind("0.0.0.0:0").unwrap();
    udp.connect(RELAY_ADDRESS).unwrap();
    udp.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
    udp
}

pub fn open(credential: &Credential, path: &str) -> Result<Socket, String> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(credential.ca.as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "the provider that the product uses")]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config =
        builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
    let tls = ClientConnection::new(Arc::new(config), "relay.vpc.internal".try_into().unwrap()).unwrap();
    let tcp = TcpStream::connect(RELAY_ADDRESS).unwrap();
    tcp.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
    let request = ClientRequestBuilder::new(format!("wss://relay.vpc.internal{path}").parse().unwrap());
    let request = request.with_header("authorization", format!("Bearer {}", credential.token));
    let opened = tungstenite::client(request, StreamOwned::new(tls, tcp));
    opened.map(|(socket, _)| socket).map_err(|error| error.to_string())
}
