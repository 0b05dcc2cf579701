//! Imitates a relay of another release, with the relay certificate, a Lease and a discovery document.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::harness::{
    api::{LEASE, RELAY, SECRET},
    world::{World, secret_text},
};

pub const NAME: &str = "next";
pub const LEASE_NAME: &str = "relay-next";
const ADDRESS: &str = "192.0.2.1:6099";

/// A fake relay that answers a request with that request's head. On a WebSocket it sends the head and then closes.
pub struct StandIn {
    /// The versions in the discovery document. Null makes requests for the document fail.
    versions: Arc<Mutex<Value>>,
}

impl StandIn {
    pub fn start(world: &World) -> Self {
        let secret = world.get(SECRET, "vpc-relay-tls");
        let [chain, key] = ["tls.crt", "tls.key"].map(|key| secret_text(&secret, key).into_bytes());
        let chain = CertificateDer::pem_slice_iter(&chain).map(Result::unwrap).collect();
        #[expect(deprecated, reason = "the provider that the product uses")]
        let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(builder.with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key).unwrap()).unwrap());

        let (listener, versions) = (TcpListener::bind(ADDRESS).unwrap(), Arc::new(Mutex::new(json!([]))));
        let served = versions.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
                let versions = served.lock().clone();
                thread::spawn(move || answer(stream, versions).ok());
            }
        });
        world.create(LEASE, LEASE_NAME, json!({"spec": {"holderIdentity": "a", "leaseDurationSeconds": 3600}}));
        world.create(RELAY, NAME, json!({"spec": {"addresses": [ADDRESS]}}));
        Self { versions }
    }

    pub fn advertise(&self, versions: Value) {
        *self.versions.lock() = versions;
    }
}

fn answer(mut stream: StreamOwned<ServerConnection, TcpStream>, versions: Value) -> io::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    let (code, body) = match head.split(' ').nth(1) {
        Some("/discovery/local") if versions.is_null() => (500, String::new()),
        Some("/discovery/local") => (200, json!({"relay": NAME, "versions": versions, "news": 1}).to_string()),
        Some("/v1/relays/connect") => (404, String::new()),
        _ => (200, head.clone()),
    };
    match head.lines().find_map(|line| line.strip_prefix("sec-websocket-key: ")) {
        Some(key) if code == 200 => {
            let accept = derive_accept_key(key.as_bytes());
            let upgrade = "HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket";
            // The head and the first frame are sent in one write, so that the proxy reads them together.
            let frame = [&[0x81, 126][..], &(body.len() as u16).to_be_bytes(), body.as_bytes()].concat();
            stream.write_all(
                &[format!("{upgrade}\r\nsec-websocket-accept: {accept}\r\n\r\n").into_bytes(), frame].concat(),
            )
        }
        _ => write!(stream, "HTTP/1.1 {code} X\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
    }
}
