//! Reads the sockets from the open files of each process that this user may inspect, as macOS allows.

use std::io;

use listeners::{Listener, SocketState};
use vpc_types::transport::Protocol;

use super::{Socket, State};

pub fn read() -> io::Result<Vec<Socket>> {
    let convert = |Listener { process, socket, protocol, state }| {
        let (protocol, state) = match (protocol, state) {
            (listeners::Protocol::UDP, _) => (Protocol::Udp, State::Bound),
            (_, SocketState::Listen) => (Protocol::Tcp, State::Bound),
            (_, SocketState::Established | SocketState::FinWait1 | SocketState::FinWait2) => {
                (Protocol::Tcp, State::Connected)
            }
            _ => (Protocol::Tcp, State::Other),
        };
        Socket { protocol, local: socket, state, process: process.pid }
    };
    Ok(listeners::get_all().map_err(|error| io::Error::other(error.to_string()))?.into_iter().map(convert).collect())
}
