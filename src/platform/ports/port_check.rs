//! Checks whether anything listens at an address.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use crate::{packets::udp, socket_options};

/// This allows for a SYN and its first retransmission.
const TCP_TIMEOUT: Duration = Duration::from_millis(1800);
const UDP_TIMEOUT: Duration = Duration::from_millis(300);

/// Probes a TCP port without completing the handshake, so the server sees no connection to log or to ban. With quick
/// ACKs off, Linux delays the final ACK for 200 ms, and closing with a zero linger time sends a reset instead.
pub async fn tcp(server: SocketAddr) -> io::Result<()> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket_options::delay_acks(&socket)?;
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    timeout(TCP_TIMEOUT, socket.connect(server)).await?.map(drop)
}

/// Probes a UDP port with an empty datagram. A server would receive it, so use this only if the port seems to have
/// none.
pub async fn udp(server: SocketAddr) -> io::Result<()> {
    let local: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((local, 0)).await?;
    socket.connect(server).await?;
    socket.send(&[]).await?;
    let received = timeout(UDP_TIMEOUT, udp::receive_from(&socket)).await;
    socket.take_error()?.or(received.ok().and_then(Result::err)).map_or(Ok(()), Err)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_listener_passes_without_getting_a_connection_and_a_closed_port_is_refused() {
        let listener = std::net::TcpListener::bind("127.83.0.11:0").unwrap();
        let address = listener.local_addr().unwrap();
        listener.set_nonblocking(true).unwrap();
        for _ in 0..10 {
            tcp(address).await.unwrap();
        }
        // A check that is delayed by 200 ms does complete its handshake, so a few connections are allowed.
        assert!(listener.incoming().map_while(Result::ok).count() < 5);
        drop(listener);
        assert_eq!(tcp(address).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);

        let socket = std::net::UdpSocket::bind("127.83.0.11:0").unwrap();
        let address = socket.local_addr().unwrap();
        udp(address).await.unwrap();
        drop(socket);
        assert_eq!(udp(address).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}
