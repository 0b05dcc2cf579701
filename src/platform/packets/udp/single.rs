//! Receives one datagram at a time.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
};

use tokio::{io::Interest, net::UdpSocket};

/// Receives the next datagram, of any size. The buffer is allocated only when one arrives, because most flows are idle.
pub async fn receive_from(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    loop {
        if socket.ready(Interest::READABLE | Interest::ERROR).await?.is_error() {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let mut datagram = Vec::with_capacity(1 << 16);
        match socket.try_recv_buf_from(&mut datagram) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // Windows reports a closed port as a reset.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return Err(ErrorKind::ConnectionRefused.into()),
            received => return received.map(|(_, sender)| (datagram, sender)),
        }
    }
}

/// Receives a server's next datagram. Windows also reports here that an earlier reply has found its client gone, which
/// does not concern the other clients.
pub async fn receive_from_client(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
    loop {
        match socket.recv_from(buffer).await {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            received => return received,
        }
    }
}
