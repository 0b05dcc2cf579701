//! A SOCKS5 server (RFC 1928) that supports only CONNECT, without authentication.

use std::{io, net::IpAddr};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

use super::{destination::Destination, dialer::Dialer, listeners::HANDSHAKE_TIMEOUT, metrics::Cause, stream::Stream};

pub const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reply {
    Succeeded = 0,
    GeneralFailure = 1,
    NotAllowed = 2,
    NetworkUnreachable = 3,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    TtlExpired = 6,
    CommandNotSupported = 7,
    AddressTypeNotSupported = 8,
}

pub async fn serve(mut client: Stream, dialer: &Dialer) -> io::Result<()> {
    if !timeout(HANDSHAKE_TIMEOUT, greet(&mut client)).await?? {
        return client.shutdown().await;
    }
    let connected = match timeout(HANDSHAKE_TIMEOUT, read_request(&mut client)).await?? {
        Ok(destination) => dialer.connect(&destination).await.map_err(|failure| reply_for(failure.cause)),
        Err(reply) => Err(reply),
    };
    let reply = connected.as_ref().err().copied().unwrap_or(Reply::Succeeded);
    send_reply(&mut client, reply).await?;
    let Ok(server) = connected else { return client.shutdown().await };
    server.serve(|| client.move_here()).await;
    Ok(())
}

/// Refuses a client. It reads the request first, since only the reply to a request can say "not allowed".
pub async fn refuse(mut client: Stream) -> io::Result<()> {
    if greet(&mut client).await? {
        read_request(&mut client).await?.ok();
        send_reply(&mut client, Reply::NotAllowed).await?;
    }
    client.shutdown().await
}

async fn send_reply(client: &mut Stream, reply: Reply) -> io::Result<()> {
    client.write_all(&[VERSION, reply as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]).await
}

/// Negotiates the method, and returns whether the client can do without authentication.
async fn greet(client: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<bool> {
    let [_version] = read(client).await?;
    let is_agreed = read_counted(client).await?.contains(&NO_AUTHENTICATION);
    client.write_all(&[VERSION, if is_agreed { NO_AUTHENTICATION } else { NO_ACCEPTABLE_METHOD }]).await?;
    Ok(is_agreed)
}

/// Reads no further than the request, since data may follow it at once.
pub(super) async fn read_request(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Result<Destination, Reply>> {
    let [version, command, _, kind] = read(client).await?;
    let host = match kind {
        _ if version != VERSION => return Ok(Err(Reply::GeneralFailure)),
        IPV4 => IpAddr::from(read::<4>(client).await?).to_string(),
        IPV6 => IpAddr::from(read::<16>(client).await?).to_string(),
        NAME => String::from_utf8_lossy(&read_counted(client).await?).into_owned(),
        _ => return Ok(Err(Reply::AddressTypeNotSupported)),
    };
    let port = client.read_u16().await?;
    Ok(match command {
        CONNECT => Destination::new(&host, port).ok_or(Reply::HostUnreachable),
        _ => Err(Reply::CommandNotSupported),
    })
}

async fn read<const N: usize>(client: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_counted(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn reply_for(cause: Cause) -> Reply {
    match cause {
        Cause::Unresolved => Reply::HostUnreachable,
        Cause::Unreachable => Reply::NetworkUnreachable,
        Cause::Refused => Reply::ConnectionRefused,
        Cause::Timeout => Reply::TtlExpired,
        Cause::Limit => Reply::GeneralFailure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn request(mut bytes: &[u8]) -> Result<String, Reply> {
        read_request(&mut bytes).await.unwrap().map(|destination| format!("{destination} and {} more", bytes.len()))
    }

    #[tokio::test]
    async fn a_request_is_read_to_its_end_and_no_further() {
        assert_eq!(request(b"\x05\x01\0\x01\xc0\0\x02\x01\0\x50hi").await.unwrap(), "192.0.2.1:80 and 2 more");
        assert_eq!(request(b"\x05\x01\0\x03\x03Web\x01\0").await.unwrap(), "web:256 and 0 more");
        assert_eq!(request(b"\x05\x03\0\x01\0\0\0\0\0\0").await, Err(Reply::CommandNotSupported));
        assert_eq!(request(b"\x05\x01\0\x09").await, Err(Reply::AddressTypeNotSupported));
        assert_eq!(request(b"\x05\x01\0\x03\0\0\x50").await, Err(Reply::HostUnreachable));
        assert!(read_request(&mut &b"\x05\x01\0\x03\x09web"[..]).await.is_err());
    }
}
