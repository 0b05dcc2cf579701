//! Answers queries for a whole host, which may be in several networks. As under systemd-resolved, each network resolves
//! its own names and those in its search domains.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
};

use hickory_proto::op::{Message, ResponseCode};
use vpc_platform::interfaces;

use super::{
    Audience, Resolver,
    message::Request,
    upstream::{Path, Upstream},
    zone::Servers,
};

/// The port on each network's DNS address at which agents query each other. It is privileged, so that an ordinary
/// program cannot listen there and answer for the whole host.
pub const AGENTS_PORT: u16 = 553;

/// The DNS addresses of this host's networks. All agents query them in this order, and so give the same answer.
#[derive(Clone, Default)]
pub(super) struct Agents {
    own: Option<IpAddr>,
    all: Vec<IpAddr>,
}

impl Resolver {
    pub fn set_agents(&self, own: Option<IpAddr>, mut all: Vec<IpAddr>) {
        all.extend(own.filter(|own| !all.contains(own)));
        *self.agents.lock() = Agents { own, all };
    }

    pub fn set_intercepted(&self, servers: Vec<SocketAddr>) {
        *self.upstreams.intercepted.lock() = servers;
    }

    /// Returns whether this agent serves DNS to its host at that address.
    pub fn listens_at(&self, server: &SocketAddr) -> bool {
        self.upstreams.is_us(server)
    }

    /// Offers the query to each network's agent in turn. Returns `None` if an intercepted query should go on to its
    /// original server.
    pub(super) async fn resolve_for_host(&self, request: &Request, name: &str, audience: Audience) -> Option<Message> {
        let Agents { own, all } = self.agents.lock().clone();
        for agent in all {
            let reply = if Some(agent) == own {
                self.resolve_claimed(request, name).await
            } else {
                self.ask_agent(agent, request).await
            };
            if reply.is_some() {
                return reply;
            }
        }
        let (has_exit, is_of_another_network) = {
            let zone = self.zone();
            (zone.routes.has_exit(), zone.is_of_another_network(name))
        };
        match audience {
            _ if is_of_another_network => Some(self.resolve_exactly(request, name).await),
            Audience::Intercepted { takes_all: false, .. } => None,
            Audience::Stub if !has_exit => Some(self.pass_on(request, Servers::OfHost).await),
            _ if name.contains('.') => Some(self.resolve(request, name).await),
            _ => Some(self.resolve_exactly(request, name).await),
        }
    }

    /// Resolves a name that this network claims. Returns `None` for any other name.
    pub(super) async fn resolve_claimed(&self, request: &Request, name: &str) -> Option<Message> {
        let candidates = self.zone().shared_search_candidates(name);
        let searched = self.search(request, candidates).await;
        if searched.is_some() || !self.zone().claims(name, interfaces::is_local) {
            return searched;
        }
        let reply = self.resolve_exactly(request, name).await;
        // Another agent would take REFUSED to mean that this network does not claim the name.
        Some(if reply.metadata.response_code == ResponseCode::Refused {
            request.failure(ResponseCode::ServFail)
        } else {
            reply
        })
    }

    async fn ask_agent(&self, agent: IpAddr, request: &Request) -> Option<Message> {
        let server = Upstream { address: (agent, AGENTS_PORT).into(), path: Path::Host { mark: None } };
        match self.upstreams.exchange(&request.message, server, request.transport).await {
            Ok(reply) => Some(reply).filter(|reply| reply.metadata.response_code != ResponseCode::Refused),
            // That agent has stopped, or it is a node's agent, which serves no DNS.
            Err(error) if error.kind() != ErrorKind::Other => None,
            Err(_) => Some(request.failure(ResponseCode::ServFail)),
        }
    }
}
