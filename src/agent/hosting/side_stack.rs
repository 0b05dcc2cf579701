//! A TCP/IP stack beside a hosted member's machine. Most members never need one, so it is made at its first use.

use std::{
    io,
    sync::{Arc, OnceLock},
    task::{Context, Waker},
    time::Duration,
};

use parking_lot::Mutex;

use super::Hosting;
use crate::{
    dns::{Exchange, Transport, read_framed, write_framed},
    probe::Connect,
    userspace::{
        inbound_ports::InboundPorts,
        metrics::ConnectionMetrics,
        own_addresses::OwnAddresses,
        stack::{Arrivals, Outbox, Places, Stack},
        stream::Stream,
    },
};

/// The connections, and the UDP flows, that one member may have here.
const MAX_PLACES: usize = 64;

#[derive(Clone)]
pub struct SideStack(Arc<Inner>);

struct Inner {
    stack: OnceLock<Stack>,
    own: Mutex<Option<OwnAddresses>>,
    metrics: ConnectionMetrics,
    /// This has the packet thread call `transmit`.
    waker: Waker,
}

impl SideStack {
    pub fn new(hosting: &Hosting, waker: Waker) -> Self {
        let (stack, own) = Default::default();
        Self(Arc::new(Inner { stack, own, metrics: hosting.connection_metrics.clone(), waker }))
    }

    pub fn set_addresses(&self, own: OwnAddresses) {
        *self.0.own.lock() = Some(own);
        self.0.stack.get().inspect(|stack| stack.set_addresses(own));
    }

    /// Returns the stack. If that has to be made first, it gets these ports, and `serve` gets their connections.
    pub fn get(&self, ports: impl FnOnce() -> InboundPorts, serve: impl FnOnce(Arrivals)) -> io::Result<&Stack> {
        let own = self.0.own.lock().ok_or(io::ErrorKind::NotConnected)?;
        let stack = self.0.stack.get_or_init(|| {
            let (stack, arrivals) = Stack::new(ports(), Places::few(MAX_PLACES), self.0.metrics.clone());
            stack.set_addresses(own);
            serve(arrivals);
            stack
        });
        self.0.waker.wake_by_ref();
        Ok(stack)
    }

    /// Gives the stack the packet if it belongs to one of the stack's connections, and returns whether it does.
    pub fn takes(&self, packet: &[u8]) -> bool {
        self.0.stack.get().filter(|stack| stack.expects(packet)).inspect(|stack| stack.receive(packet)).is_some()
    }

    pub fn until_due(&self) -> Duration {
        self.0.stack.get().map_or(Duration::MAX, Stack::until_due)
    }

    pub fn transmit(&self, each: impl FnMut(&mut [u8])) {
        let Some(stack) = self.0.stack.get() else { return };
        let mut outbox = Outbox::default();
        stack.transmit(&mut outbox);
        outbox.for_each(each);
        if stack.poll_stirred(&mut Context::from_waker(&self.0.waker)).is_ready() {
            self.0.waker.wake_by_ref();
        }
    }

    pub fn exchange(&self) -> Exchange {
        let this = self.clone();
        Arc::new(move |server, transport, query| {
            let stack = this.as_client();
            Box::pin(async move {
                if transport == Transport::Tcp {
                    let mut stream = Stream::overlay(stack?.connect(server).await?);
                    write_framed(&mut stream, &query).await?;
                    return read_framed(&mut stream).await;
                }
                let flow = stack?.open_flow(server)?;
                flow.send(&query)?;
                flow.inbox.pop().await
            })
        })
    }

    pub fn connect(&self) -> Connect {
        let this = self.clone();
        Arc::new(move |to| {
            let stack = this.as_client();
            Box::pin(async move { stack?.connect(to).await?.shutdown() })
        })
    }

    fn as_client(&self) -> io::Result<Stack> {
        self.get(|| InboundPorts::Exposed(Default::default()), drop).cloned()
    }
}
