//! Runs a listener for each server in /etc/resolv.conf. It answers the networks' names, and forwards other queries to
//! that server.

use std::net::SocketAddr;

use anyhow::Context;
use vpc_command_line::flags::ListenAddr;
use vpc_platform::interfaces;

use crate::dns::{Audience, Resolver, server::Server};

/// The C library uses three servers, and other resolvers use a few more.
const MAX_SERVERS: usize = 8;

#[derive(Default)]
pub struct Interception(Vec<(Wanted, Server)>);

#[derive(Clone, Copy, PartialEq)]
struct Wanted {
    server: SocketAddr,
    /// The host's source address towards the server, on which we listen. Loopback would not work for a client socket
    /// that is bound to an interface, as one for a link-local server is.
    source: SocketAddr,
    takes_all: bool,
}

impl Interception {
    pub async fn follow(&mut self, servers: &[SocketAddr], takes_all: bool, resolver: &Resolver) -> anyhow::Result<()> {
        let plan =
            |server: &SocketAddr| Some(Wanted { server: *server, source: interfaces::source_for(*server)?, takes_all });
        let wanted: Vec<_> = servers.iter().take(MAX_SERVERS).filter_map(plan).collect();
        for (_, listener) in Vec::from_iter(self.0.extract_if(.., |(known, _)| !wanted.contains(known))) {
            listener.stop().await;
        }
        let mut outcome = Ok(());
        for one in wanted {
            if self.0.iter().all(|(known, _)| *known != one) {
                let audience = Audience::Intercepted { server: one.server, takes_all };
                let listener = Server::start(&[ListenAddr::At(one.source)], audience, resolver);
                let started = listener.map(|listener| self.0.push((one, listener)));
                outcome =
                    outcome.and(started.with_context(|| format!("cannot intercept the queries for {}", one.server)));
            }
        }
        resolver.set_intercepted(self.0.iter().map(|(known, _)| known.server).collect());
        outcome
    }

    pub fn redirects(&self) -> Vec<(SocketAddr, SocketAddr)> {
        self.0.iter().map(|(known, listener)| (known.server, listener.addresses[0])).collect()
    }
}
