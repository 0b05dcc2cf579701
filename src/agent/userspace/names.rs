//! Resolves names outside the network's zone for the proxy, and sends DNS queries through the stack.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{net::lookup_host, time::timeout};
use vpc_platform::{dns::resolver, hosts_file};

use super::{
    destination::Destination,
    dialer::Dialer,
    metrics::{Cause, Direction, Failure},
};
use crate::dns::{
    Exchange, Resolver, Transport, read_framed, write_framed,
    zone::{Found, Servers},
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

/// Resolves a name. The host's resolver never sees one that is meant for the network's DNS servers or an exit node.
pub async fn resolve(name: &str, resolver: &Resolver) -> Result<Vec<IpAddr>, Failure> {
    let bare = name.trim_end_matches('.');
    let (servers, is_searched) = {
        let zone = resolver.zone();
        (zone.servers(bare), zone.is_searched(bare))
    };
    // Searched names bypass the C library. Its error does not tell a failure from "no such name", and only the latter
    // lets a search continue.
    if servers == Servers::OfHost && !is_searched && (name != bare || overridden_expansions(name, resolver).is_empty())
    {
        return ask_host(name).await;
    }
    let listed = hosts_file::addresses_of(bare);
    if !listed.is_empty() {
        return Ok(listed);
    }
    // This applies the host's search domains as its resolver would. In a pod, `db` and `db.shop` are cluster names.
    let suffixes = if name == bare { resolver::search_domains() } else { Vec::new() };
    let expansions = suffixes.iter().map(|suffix| format!("{bare}.{suffix}"));
    let is_tried = |expanded: &String| {
        let zone = resolver.zone();
        zone.find(expanded) == Found::Outside && (!bare.contains('.') || zone.is_clusters(expanded))
    };
    for candidate in Vec::from_iter(expansions.filter(is_tried).chain([bare.to_owned()])) {
        let silent = || Direction::Outbound.failed(Cause::Unreachable, "the name's DNS servers fail or do not answer");
        let addresses = resolver.look_up_as_member(&candidate).await.ok_or_else(silent)?;
        if !addresses.is_empty() {
            return Ok(addresses);
        }
    }
    Err(Direction::Outbound.failed(Cause::Unresolved, "there is no such name"))
}

async fn ask_host(name: &str) -> Result<Vec<IpAddr>, Failure> {
    match timeout(LOOKUP_TIMEOUT, lookup_host((name, 0))).await {
        Ok(Ok(addresses)) => Ok(addresses.map(|address| address.ip()).collect()),
        Ok(Err(error)) => Err(Direction::Direct.failed(Cause::Unresolved, error.to_string())),
        Err(_) => Err(Direction::Direct.failed(Cause::Timeout, "the host's resolver does not answer")),
    }
}

/// Returns a DNS exchange that dials as a proxy client would, since the server may be a virtual IP or this member.
pub fn exchange_through(dialer: Weak<Dialer>) -> Exchange {
    Arc::new(move |server, transport, query| {
        let (dialer, server) = (dialer.upgrade(), Destination::Address(server));
        Box::pin(async move {
            let (dialer, failed) =
                (dialer.ok_or(io::ErrorKind::NotConnected)?, |it: Failure| io::Error::other(it.detail));
            if transport == Transport::Tcp {
                let mut stream = dialer.connect(&server).await.map_err(failed)?;
                write_framed(&mut stream, &query).await?;
                return read_framed(&mut stream).await;
            }
            let ((mut flow, _), _open) = dialer.open_flow(&server).await.map_err(failed)?;
            flow.send(&query).await?;
            flow.receive().await
        })
    })
}

/// Returns the names that the host's search domains make of this one, and that only the network may resolve. The C library
/// would show them to the host's servers.
pub fn overridden_expansions(name: &str, resolver: &Resolver) -> Vec<String> {
    let suffixes = if resolver.zone().overrides.is_empty() || name == "localhost" {
        Vec::new()
    } else {
        resolver::search_domains()
    };
    let expansions = suffixes.into_iter().map(|suffix| format!("{name}.{suffix}"));
    expansions.filter(|expanded| resolver.zone().override_of(expanded).is_some()).collect()
}
