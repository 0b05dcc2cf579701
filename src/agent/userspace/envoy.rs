//! The sidecar of a managed Proxy. It hands members' connections to Envoy, tells Envoy who may do what, and connects Envoy
//! to the members behind it.

mod authorization;
mod callers;
mod upstream;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::{io::AsyncWriteExt, net::TcpStream};
use vpc_protocol::envoy::{Caller, MEMBER_FIELD, USER_FIELD, listener_address};
use vpc_runtime::tasks::unless;

pub use self::{authorization::serve as serve_authorization, callers::Callers, upstream::serve as serve_upstream};
use super::{
    dialer::Dialer,
    inbound::in_time,
    metrics::{Cause, Direction},
    stack::PendingSyn,
    stream::{Stream, splice},
};

pub async fn carry(syn: PendingSyn, callers: &Arc<Callers>, dialer: &Dialer) -> Result<(), Cause> {
    let [client, server] = syn.ends();
    let mut envoy = Stream::host(in_time(TcpStream::connect(listener_address(server.port()))).await?);
    let (connection, caller) = callers.admit([client, server], &dialer.resolver).await.ok_or(Cause::Unreachable)?;
    in_time(envoy.write_all(&proxy_header(client, server, &caller))).await?;
    let member =
        Stream::overlay(in_time(syn.accept()).await?).holding(dialer.connection_metrics.opened(Direction::Inbound));
    unless(connection.until_forbidden(), splice(member, envoy)).await;
    Ok(())
}

/// Returns the header of version 2 of the PROXY protocol, for a TCP connection.
fn proxy_header(client: SocketAddr, server: SocketAddr, caller: &Caller) -> Vec<u8> {
    const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21";
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let sized = |kind: u8, value: &[u8]| [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat();
    let mut body =
        [octets(client), octets(server), client.port().to_be_bytes().into(), server.port().to_be_bytes().into()]
            .concat();
    body.extend(sized(MEMBER_FIELD, caller.name.as_bytes()));
    body.extend(caller.user.iter().flat_map(|user| sized(USER_FIELD, user.as_bytes())));
    [SIGNATURE, &sized(if client.is_ipv4() { 0x11 } else { 0x21 }, &body)].concat()
}
