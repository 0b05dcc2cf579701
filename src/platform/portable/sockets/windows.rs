//! Reads the sockets of all users from Windows' own tables.

use std::io;

use netstat2::{AddressFamilyFlags, ProtocolFlags, ProtocolSocketInfo, SocketInfo, TcpState};
use vpc_types::transport::Protocol;

use super::{Socket, State};

pub fn read() -> io::Result<Vec<Socket>> {
    let convert = |info: SocketInfo| {
        let (protocol, state) = match &info.protocol_socket_info {
            ProtocolSocketInfo::Udp(_) => (Protocol::Udp, State::Bound),
            ProtocolSocketInfo::Tcp(tcp) => match tcp.state {
                TcpState::Listen => (Protocol::Tcp, State::Bound),
                TcpState::Established | TcpState::FinWait1 | TcpState::FinWait2 => (Protocol::Tcp, State::Connected),
                _ => (Protocol::Tcp, State::Other),
            },
        };
        let process = info.associated_pids.first().copied().unwrap_or(0);
        Socket { protocol, local: (info.local_addr(), info.local_port()).into(), state, process }
    };
    let all = netstat2::get_sockets_info(AddressFamilyFlags::all(), ProtocolFlags::all());
    Ok(all.map_err(io::Error::other)?.into_iter().map(convert).collect())
}
