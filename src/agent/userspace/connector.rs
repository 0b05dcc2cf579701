//! Gives the agent's own checks access to userspace mode.

use std::{io, net::SocketAddr, sync::Arc};

use tokio::io::AsyncWriteExt;

use super::{
    destination::Destination, dialer::Dialer, inbound_ports::InboundPorts, local_server::Reach, metrics::Cause,
};
use crate::listening::Servers;
use crate::probe::Connect;

#[derive(Clone)]
pub struct Connector(pub(super) Arc<Dialer>);

impl Connector {
    pub fn for_probes(self) -> Connect {
        Arc::new(move |to| Box::pin(self.clone().connect(to)))
    }

    /// Connects as a client of the proxy would, and closes the connection.
    async fn connect(self, to: SocketAddr) -> io::Result<()> {
        let kind = |cause| match cause {
            Cause::Refused => io::ErrorKind::ConnectionRefused,
            Cause::Timeout => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::HostUnreachable,
        };
        let mut stream = self.0.connect(&Destination::Address(to)).await.map_err(|failure| kind(failure.cause))?;
        stream.shutdown().await.ok();
        Ok(())
    }

    /// Returns `None` for a Proxy's sidecar, whose own condition tells of its listeners.
    pub fn servers(&self) -> Option<Servers> {
        Some(match &self.0.inbound_ports {
            InboundPorts::Envoy(_) => return None,
            InboundPorts::Exposed(exposed) => {
                Servers::Exposed(exposed.iter().map(|(port, reach)| (*port, *reach != Reach::OwnAddress)).collect())
            }
            InboundPorts::Gateway(pools) => Servers::Backends(pools.clone(), self.0.suspects.clone()),
        })
    }
}
