//! Proxies that tests place between a client and the API server.

use std::{
    collections::HashSet,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

/// The credential that the proxies require. `IN_URL` is its percent-encoded form.
const CREDENTIAL: &str = "me:s@cret";
pub const IN_URL: &str = "me:s%40cret";

/// HTTP, HTTPS and SOCKS5 proxies on one loopback port. Every tunnel goes to the API server, whatever its target.
pub struct Proxies {
    pub address: SocketAddr,
    /// The HTTPS proxy's certificate.
    pub certificate: String,
    tunnels: Arc<Mutex<HashSet<String>>>,
}

impl Proxies {
    pub fn start(api: SocketAddr) -> Self {
        let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::try_from(certified.signing_key.serialize_der()).unwrap();
        #[expect(deprecated, reason = "the provider that the product uses")]
        let tls =
            ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certified.cert.der().clone()], key);
        let (tls, tunnels) = (TlsAcceptor::from(Arc::new(tls.unwrap())), Arc::new(Mutex::new(HashSet::new())));
        let log = tunnels.clone();
        let address = serve(move |mut client| {
            let (tls, log) = (tls.clone(), log.clone());
            async move {
                let mut first = [0];
                client.peek(&mut first).await?;
                let (kind, target, mut client): (_, _, Box<dyn Stream>) = match first[0] {
                    5 => ("socks5", socks(&mut client).await?, Box::new(client)),
                    b'C' => ("http", connect(&mut client).await?, Box::new(client)),
                    _ => {
                        let mut client = tls.accept(client).await?;
                        ("https", connect(&mut client).await?, Box::new(client))
                    }
                };
                log.lock().unwrap().insert(format!("{kind} {target}"));
                copy_bidirectional(&mut client, &mut TcpStream::connect(api).await?).await.map(drop)
            }
        });
        Self { address, certificate: certified.cert.pem(), tunnels }
    }

    /// Returns the kind and target of each tunnel opened since the last call.
    pub fn take(&self) -> String {
        Vec::from_iter(self.tunnels.lock().unwrap().drain()).join(", ")
    }
}

/// Starts a plain HTTP proxy. It refuses the first request of a connection with `Retry-After`, and forwards that
/// request when it is retried.
pub fn busy_front(behind: SocketAddr) -> SocketAddr {
    let seen = Arc::new(Mutex::new(HashSet::new()));
    serve(move |mut client| {
        let seen = seen.clone();
        async move {
            let head = head(&mut client).await?;
            if seen.lock().unwrap().insert(head.clone()) {
                let refusal = "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close\r\n\r\n";
                return client.write_all(refusal.as_bytes()).await;
            }
            let mut server = TcpStream::connect(behind).await?;
            server.write_all(head.as_bytes()).await?;
            copy_bidirectional(&mut client, &mut server).await.map(drop)
        }
    })
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

fn serve<F: Future<Output = io::Result<()>> + Send + 'static>(
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(handle(client));
            }
        });
    });
    address
}

async fn head(client: &mut impl Stream) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    Ok(head)
}

async fn connect(client: &mut impl Stream) -> io::Result<String> {
    let head = head(client).await?;
    if !head.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(CREDENTIAL))) {
        client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(head.split(' ').nth(1).unwrap().to_owned())
}

/// Performs the server's side of a SOCKS5 handshake and returns the target, which must be a domain name.
async fn socks(client: &mut TcpStream) -> io::Result<String> {
    async fn counted(client: &mut TcpStream, after: usize) -> io::Result<String> {
        client.read_exact(&mut vec![0; after]).await?;
        let mut text = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut text).await?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
    counted(client, 1).await?;
    client.write_all(&[5, 2]).await?;
    let credential = format!("{}:{}", counted(client, 1).await?, counted(client, 0).await?);
    client.write_all(&[1, u8::from(credential != CREDENTIAL)]).await?;
    let target = format!("{}:{}", counted(client, 4).await?, client.read_u16().await?);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    Ok(target)
}
