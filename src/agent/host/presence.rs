//! Tells programs on this host, such as a Proxy's Envoy, that the host is on the network.

use std::{net::IpAddr, time::Duration};

use tokio::{io::AsyncWriteExt, net::TcpListener, task::JoinSet, time::sleep};
use vpc_command_line::flags::ListenAddr;
use vpc_protocol::presence::{PORT, greeting};

use crate::dns::Resolver;

const AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Presence {
    greeting: String,
    resolver: Resolver,
    listeners: JoinSet<()>,
}

impl Presence {
    pub fn new(network: &str, resolver: Resolver) -> Self {
        Self { greeting: greeting(network), resolver, listeners: JoinSet::new() }
    }

    /// Listens on these addresses instead of the earlier ones.
    pub async fn listen(&mut self, addresses: Vec<IpAddr>) {
        self.listeners.shutdown().await;
        for address in addresses {
            match ListenAddr::At((address, PORT).into()).tcp() {
                Ok(listener) => _ = self.listeners.spawn(greet(listener, self.greeting.clone(), self.resolver.clone())),
                Err(error) => tracing::warn!(
                    "cannot listen on port {PORT} of {address} ({error}), so an Envoy here counts as being on no network"
                ),
            }
        }
    }
}

async fn greet(listener: TcpListener, greeting: String, resolver: Resolver) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            sleep(AFTER_ERROR).await;
            continue;
        };
        // The greeting fits a new socket's buffer, so no client can block this write.
        if resolver.zone().connected {
            client.write_all(greeting.as_bytes()).await.ok();
        }
    }
}
