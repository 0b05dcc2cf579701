//! Answers the DNS queries that a hosted member's machine sends to the network's resolver address.

use std::{sync::Arc, task::Waker, time::Duration};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::timeout};
use vpc_command_line::ports::Protocol;

use super::{Hosting, side_stack::SideStack};
use crate::{
    dns::{Audience, Resolver, Transport, read_framed, server::TCP_TIMEOUT, write_framed},
    userspace::{
        inbound_ports::InboundPorts,
        local_server::Reach,
        own_addresses::OwnAddresses,
        stack::{
            Arrival, Arrivals, PendingSyn,
            packet::{Datagram, Packet},
        },
        stream::Stream,
    },
};

const PORT: u16 = 53;
/// One member has at most this many queries over UDP under way.
const MAX_QUERIES: usize = 128;

pub struct NameServer {
    service: Service,
    /// This handles all but queries over UDP: TCP, pings, and closed ports.
    stack: SideStack,
    replies: Arc<Mutex<Vec<Vec<u8>>>>,
    waker: Waker,
    tasks: JoinSet<()>,
}

#[derive(Clone)]
struct Service {
    hosting: Arc<Hosting>,
    resolver: Resolver,
}

impl NameServer {
    pub fn new(hosting: &Arc<Hosting>, resolver: Resolver, waker: Waker) -> Self {
        let (service, stack) = (Service { hosting: hosting.clone(), resolver }, SideStack::new(hosting, waker.clone()));
        Self { service, stack, replies: Arc::default(), waker, tasks: JoinSet::new() }
    }

    pub fn receive(&mut self, own: OwnAddresses, packet: &[u8]) {
        let (service, runtime) = (self.service.clone(), &self.service.hosting.runtime);
        match Packet::parse(packet) {
            Packet::Udp { ends, payload } if ends.local.port() == PORT => {
                let (query, replies, waker) = (payload.to_vec(), self.replies.clone(), self.waker.clone());
                let answer = async move {
                    let reply = service.answer(&query, Transport::Udp).await;
                    replies.lock().extend(reply.map(|reply| Datagram::new(ends, &reply).to_vec()));
                    waker.wake();
                };
                if self.tasks.len() < MAX_QUERIES {
                    self.tasks.spawn_on(answer, runtime);
                }
            }
            Packet::Fragment => {}
            _ => {
                self.stack.set_addresses(own);
                let ports = || InboundPorts::Exposed([((Protocol::Tcp, PORT), Reach::OwnAddress)].into());
                let serve = |arrivals| drop(self.tasks.spawn_on(service.accept(arrivals), runtime));
                self.stack.get(ports, serve).inspect(|stack| stack.receive(packet)).ok();
            }
        }
    }

    pub fn until_due(&self) -> Duration {
        self.stack.until_due()
    }

    /// Passes `each` the packets for the machine.
    pub fn transmit(&mut self, mut each: impl FnMut(&mut [u8])) {
        while self.tasks.try_join_next().is_some() {}
        std::mem::take(&mut *self.replies.lock()).iter_mut().for_each(|reply| each(reply));
        self.stack.transmit(each);
    }
}

impl Service {
    async fn answer(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let _turn = self.hosting.dns_queries.try_acquire().ok()?;
        self.resolver.answer(query, transport, Audience::Device, usize::MAX).await
    }

    /// The stack limits the connections.
    async fn accept(self, mut arrivals: Arrivals) {
        let mut connections = JoinSet::new();
        while let Some(Arrival::Tcp(pending)) = arrivals.next().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(self.clone().converse(pending));
        }
    }

    async fn converse(self, pending: PendingSyn) -> Option<()> {
        let mut stream = Stream::overlay(timeout(TCP_TIMEOUT, pending.accept()).await.ok()?.ok()?);
        loop {
            let query = timeout(TCP_TIMEOUT, read_framed(&mut stream)).await.ok()?.ok()?;
            let reply = self.answer(&query, Transport::Tcp).await?;
            timeout(TCP_TIMEOUT, write_framed(&mut stream, &reply)).await.ok()?.ok()?;
        }
    }
}
