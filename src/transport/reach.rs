//! Opens a TCP connection to a relay or an identity provider, through `HTTPS_PROXY` if that applies.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Context;
use tokio::{net::TcpStream, time::timeout};
use vpc_types::names::HostPort;

use super::{connect, https_proxy};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// How names are resolved and sockets opened. An agent must keep both out of its own tunnel.
pub trait Connector: Sync {
    /// Resolves `host:port`.
    fn look_up(&self, name: &str) -> impl Future<Output = Vec<SocketAddr>> + Send;
    /// `addresses` must not be empty.
    fn connect(&self, addresses: Vec<SocketAddr>) -> impl Future<Output = io::Result<TcpStream>> + Send;
}

/// Uses the host's resolver and routes.
pub struct HostConnector;

impl Connector for HostConnector {
    async fn look_up(&self, name: &str) -> Vec<SocketAddr> {
        connect::resolve(&[name]).await
    }

    async fn connect(&self, addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
        connect::tcp(addresses, None).await
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unreached {
    #[error("its name does not resolve")]
    Unresolved,
    #[error("no answer")]
    Silent,
    #[error("{0}")]
    Tcp(io::Error),
}

/// If the proxy fails, it tries a direct connection, since the variable may be meant for other programs and point at an
/// agent's own proxy. `explain` words the failure of a direct connection.
pub async fn reach(
    server: &HostPort,
    connector: &impl Connector,
    explain: fn(Unreached) -> anyhow::Error,
) -> anyhow::Result<TcpStream> {
    let direct = async {
        let addresses = connector.look_up(server.as_str()).await;
        if addresses.is_empty() {
            return Err(Unreached::Unresolved);
        }
        timeout(TIMEOUT, connector.connect(addresses)).await.or(Err(Unreached::Silent))?.map_err(Unreached::Tcp)
    };
    let Some(proxy) = https_proxy::for_address(server) else { return direct.await.map_err(explain) };
    match timeout(TIMEOUT, https_proxy::tunnel(&proxy, server, connector)).await.ok().context("no answer").flatten() {
        Ok(stream) => Ok(stream),
        Err(problem) => direct
            .await
            .map_err(explain)
            .with_context(|| format!("HTTPS_PROXY fails ({problem:#}), and so does going without")),
    }
}
